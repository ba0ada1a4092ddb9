import numpy as np
import pytest

from infeed import Buckets, Dynamic, Fixed, Pack, plan


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([1, -2], "Example 1 has the size -2, which is negative"),
        ([1, 2, 2.5], "Example 2 has the size 2.5, which is not a whole number"),
        ([np.nan], "Example 0 has the size nan"),
        ([1, np.inf], "Example 1 has the size inf, which is too large"),
        ([1, 2**40], "Example 1 .* too large"),
        ([1, 2**80], "Example 1 .* too large"),
        ([1, None], "Example 1 .* missing"),
        ([[1, 2], [3]], "same number of sizes"),
        ([[[1]]], r"\[n\] or \[n, k\]"),
        (["7"], "whole numbers"),
        ([], "empty"),
    ],
)
def test_bad_sizes_are_named(sizes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan(sizes, Fixed(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plan([1, 50, 60], Pack(10)), "Example 1 has the size 50, too large for length=10.*1 more.*oversize="),
        (lambda: plan([1, 50], Fixed(2, max_length=10)), "Example 1 .*max_length=10.*truncate"),
        (lambda: plan([1, 50], Dynamic(10)), "Example 1 .*budget=10.*Raise"),
        (lambda: plan([3], Buckets(4, oversize="truncate")), "multiple_of=8.*too small for one row"),
        (lambda: plan([90], Dynamic(50, max_length=64, oversize="truncate")), "too small for one row"),
        (lambda: plan([[9, 9]], Dynamic(10, oversize="truncate")), "max_length"),
        (lambda: plan([[9, 9]], Pack((4, 4), oversize="split")), "several dimensions"),
        (lambda: plan([[9, 9]], Pack(40)), "tuple"),
        (lambda: plan([9], Pack((40, 40))), "1 dimension"),
        (lambda: plan([[9, 1], [1, 9]], Buckets(10, 1, multiple_of=1)), "takes 2 shapes"),
        (lambda: plan([9], Buckets(None, [(2, 8)])), "Example 0 .*shapes="),
        (lambda: plan([9], Pack(4, oversize="drop")), "empty"),
        (lambda: plan([1, 2], Fixed(4), remainder="drop"), "empty"),
        (lambda: plan([1], Fixed(4), remainder="keep"), "remainder"),
        (lambda: plan([1], Fixed(4), shards=0), "shards must be at least 1"),
        (lambda: plan([1], Fixed), "policy must be"),
        (lambda: plan([8, 16], Buckets(99, cost=lambda n: 20 - n)), "monotone"),
        (lambda: plan([8], Dynamic(99, cost=lambda n: -n)), "at least 0"),
        (lambda: plan([8], Dynamic(99, cost=lambda h, w: h * w)), "cost must take 1"),
        (lambda: plan([2**30], Fixed(64)), "limit"),
        (lambda: Pack(2**20, rows=2**20), "limit"),
        (lambda: Buckets(100, [(4, 32)]), "more rows than the 3"),
        (lambda: Buckets(100, [16, 32]), r"\(rows, \*lengths\)"),
        (lambda: Dynamic(100.5), "budget must be a whole number"),
        (lambda: Dynamic(100, spread=-1), "spread"),
        (lambda: Pack(8, oversize="cut"), "oversize must be one of"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "absurd",
    [
        lambda: Dynamic(10**400),
        lambda: Dynamic(8, spread=10**400),
        lambda: Fixed(10**5000),
        lambda: Pack(8, max_segments=10**12),
        lambda: Buckets(8, shapes=10**6),
        lambda: Buckets(None, [(1, 8)] * 10**5),
        lambda: Buckets(None, [(1, 10**5000)]),
        lambda: plan(range(5000), Buckets(10**5, 5000, 1)),
        lambda: plan([[1] * 40], Buckets(10**5)),
        lambda: plan([[1] * 1000], Fixed(1)),
        lambda: plan([1], Fixed(1), seed=-(10**5000)),
        lambda: plan([1], Fixed(1), epoch=10**5000),
        lambda: plan([1], Fixed(1), per_step=10**30),
        lambda: plan([1], Pack(1, rows=2**30), shards=2**20),
        lambda: plan([1] * 1000, Dynamic(1), shards=2**20, per_step=1),
    ],
)
def test_absurd_arguments_are_refused_with_the_limit(absurd):
    with pytest.raises(ValueError, match=r"limit (of|is) \d|at most \d"):
        absurd()


def test_large_arguments_that_cost_nothing_are_taken():
    for policy in (Dynamic(10**30), Buckets(10**30, 10_000), Fixed(10**30, max_rows=4)):
        assert len(plan([1, 2, 3], policy, seed=2**200)) == 1
    assert len(plan([[1] * 100] * 2, Dynamic(100))) == 2


def test_sizes_that_are_all_zero_get_a_warning():
    with pytest.warns(UserWarning, match="Every example has the size 0"):
        plan([0, 0, 0], Dynamic(8))
