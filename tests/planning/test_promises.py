"""What holds for every policy."""

import itertools
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from corpora import heavy_tailed, name_of, planned_ids, policies, size_lists
from hypothesis import given, reject
from hypothesis import strategies as st
from plan_checks import assert_within_limits, pieces_of

import infeed
from infeed import Buckets, Dynamic, Fixed, Pack

pytestmark = pytest.mark.filterwarnings("ignore:Every example has the size 0")

MODES = st.sampled_from(["drop", "truncate", "split"])
SHARDS = st.sampled_from([1, 2, 3, 8])


def plan_or_reject(*args, **options):
    try:
        return infeed.plan(*args, **options)
    except ValueError as error:
        if "empty" not in str(error):
            raise
    reject()


@pytest.mark.parametrize("policy", policies(60), ids=name_of)
@given(size_lists(), SHARDS, st.booleans())
def test_each_example_comes_once_within_the_limits(policy, sizes, shards, shuffle):
    plan = infeed.plan(sizes, policy, shards=shards, shuffle=shuffle)
    assert sorted(pieces_of(plan)) == [(i, 0, size) for i, size in enumerate(sizes)]
    assert_within_limits(plan, policy, shards)


@pytest.mark.parametrize("which", range(4))
@given(size_lists(), SHARDS, MODES, st.sampled_from(["pad", "drop"]))
def test_cells_in_equal_cells_out_plus_losses(which, sizes, shards, oversize, remainder):
    policy = policies(20, oversize=oversize)[which]
    plan = plan_or_reject(sizes, policy, shards=shards, remainder=remainder)
    report, pieces = plan.report(), pieces_of(plan)
    assert_within_limits(plan, policy, shards)
    expected = {
        (i, offset, min(20, size - offset))
        for i, size in enumerate(sizes)
        for offset in range(0, max(1, size) if oversize == "split" else 1, 20)
    }
    assert len(set(pieces)) == len(pieces)
    assert set(pieces) <= expected
    assert report.dropped == len(expected) - len(pieces)
    too_long = sum(size > 20 for size in sizes)
    assert (report.truncated, report.split) == (too_long * (oversize == "truncate"), too_long * (oversize == "split"))
    assert remainder == "drop" or report.dropped == too_long * (oversize == "drop")
    assert report.real_cells == sum(size for *_, size in pieces)
    assert sum(sizes) == report.real_cells + report.dropped_cells + report.truncated_cells
    emitted = sum(np.prod(shard.shape) for step in plan for shard in step)
    assert emitted == report.real_cells + report.padding_cells + report.filler_cells
    assert report.fill == report.real_cells / emitted
    assert report.rows_lower_bound <= report.rows


@pytest.mark.parametrize("policy", policies(60), ids=name_of)
@given(size_lists(), SHARDS, st.sampled_from(["pad", "drop"]))
def test_steps_and_promised_shapes_are_the_same_in_every_epoch(policy, sizes, shards, remainder):
    first, later = (plan_or_reject(sizes, policy, shards=shards, seed=e, epoch=e, remainder=remainder) for e in (0, 5))
    assert len(first) == len(later)
    if isinstance(policy, Buckets | Pack):
        assert Counter((s[0].shape, s[0].ids.shape) for s in first) == Counter(
            (s[0].shape, s[0].ids.shape) for s in later
        )


@pytest.mark.parametrize("policy", policies(60), ids=name_of)
@given(size_lists(), SHARDS)
def test_drop_leaves_no_filler_and_loses_less_than_a_step(policy, sizes, shards):
    plan = plan_or_reject(sizes, policy, shards=shards, remainder="drop")
    padded = infeed.plan(sizes, policy, shards=shards)
    most = max((shard.ids >= 0).sum() for step in infeed.plan(sizes, policy) for shard in step)
    assert plan.report().filler_rows == 0
    assert plan.report().dropped < shards * max(most, 2 * padded[0][0].ids.shape[1])


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_drop_favours_no_size(policy):
    sizes, lost = heavy_tailed(1013), []
    for epoch in range(200):
        plan = infeed.plan(sizes, policy, shards=7, epoch=epoch, remainder="drop")
        lost += np.setdiff1d(np.arange(len(sizes)), plan.layout.held_by(slice(None))).tolist()
    assert len(lost) >= 200
    for bound in np.quantile(sizes, [0.25, 0.5, 0.9]):
        assert (sizes[lost] <= bound).mean() == pytest.approx((sizes <= bound).mean(), abs=0.08)


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_padding_spreads_real_rows_over_all_shards(policy):
    for step in infeed.plan(heavy_tailed(333), policy, shards=4):
        real = [(shard.ids >= 0).any(axis=1).sum() for shard in step]
        assert min(real) > 0 if isinstance(policy, Dynamic) else max(real) - min(real) <= 1


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_sorted_data_shows_no_trend_across_steps(policy):
    plan = infeed.plan(np.sort(heavy_tailed(20_000)), policy)
    means = [shard.sizes[shard.ids >= 0].mean() for (shard,) in plan]
    assert abs(np.corrcoef(np.arange(len(means)), means)[0, 1]) < 0.1


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_seed_and_epoch_each_change_the_plan_unless_unshuffled(policy):
    def distinct(shuffle):
        plans = [
            infeed.plan(heavy_tailed(300), policy, seed=s, epoch=e, shuffle=shuffle) for s in (0, 1) for e in (0, 1)
        ]
        assert len({plan.fingerprint for plan in plans}) == len({tuple(planned_ids(plan)) for plan in plans})
        return len({plan.fingerprint for plan in plans})

    assert (distinct(True), distinct(False)) == (4, 1)


def test_fixed_keeps_source_order_unshuffled():
    plan = infeed.plan([1, 9, 2, 5], Fixed(2, max_length=4, oversize="split"), shards=2, shuffle=False)
    assert pieces_of(plan) == [(0, 0, 1), (1, 0, 4), (1, 4, 4), (1, 8, 1), (2, 0, 2), (3, 0, 4), (3, 4, 1)]


def test_plans_are_equal_in_another_process_and_leave_global_random_state_alone():
    code = """
import numpy as np, infeed
sizes = np.arange(3000) ** 2 % 97 + 90
policies = infeed.Fixed(4), infeed.Dynamic(400), infeed.Buckets(400), infeed.Pack(400, cost=lambda n: n * n)
prints = [infeed.plan(sizes, policy, shards=2, seed=3).fingerprint for policy in policies]
"""
    before, here = (random.getstate(), np.random.get_state()[1].tolist()), {}
    exec(code, here)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert subprocess.check_output([sys.executable, "-c", code + "print(*prints)"], text=True).split() == here["prints"]


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_recurrence_is_the_share_of_pairs_that_meet_again(policy):
    def pairs(plan):
        groups = [g for (s,) in plan for g in (s.ids if isinstance(policy, Pack) else s.ids.T)]
        return {pair for group in groups for pair in itertools.combinations(sorted(group[group >= 0]), 2)}

    now, later = (infeed.plan(heavy_tailed(300), policy, epoch=epoch) for epoch in (0, 1))
    assert now.report().recurrence == pytest.approx(len(pairs(now) & pairs(later)) / len(pairs(now)))


AREA = {"cost": lambda height, width: height * width}


@pytest.mark.parametrize(
    "policy",
    [
        Fixed(3),
        Dynamic(100, multiple_of=(4, 1)),
        Dynamic(2000, **AREA),
        Buckets(200, 5, multiple_of=2),
        Buckets(4000, 3, **AREA),
        Buckets(200, [(8, 10, 10), (4, 40, 10), (4, 10, 40), (2, 40, 40)]),
        Pack((64, 48), rows=2, max_segments=5),
    ],
    ids=name_of,
)
@given(
    st.lists(st.tuples(*[st.integers(0, 40)] * 2), min_size=1, max_size=120), SHARDS, st.sampled_from(["pad", "drop"])
)
def test_several_dimensions_keep_the_same_promises(policy, sizes, shards, remainder):
    plan = plan_or_reject(sizes, policy, shards=shards, remainder=remainder)
    pieces = pieces_of(plan)
    assert len(set(pieces)) == len(pieces) == len(sizes) - plan.report().dropped
    assert all((first, second) == sizes[i] for i, _, _, first, second in pieces)
    assert remainder == "drop" or len(pieces) == len(sizes)
    assert_within_limits(plan, policy, shards)


def test_dynamic_pads_little_in_one_dimension_and_in_two():
    first, second = heavy_tailed(20_000), heavy_tailed(20_000, seed=1)
    for sizes, fill in ((first, 0.96), (np.column_stack([first, second]), 0.9)):
        report = infeed.plan(sizes, Dynamic(1000)).report()
        assert report.fill > fill
        assert report.real_cells / (1000 * report.steps) > fill - 0.08


def test_max_rows_and_max_length_cap_the_shapes():
    for policy in (Dynamic, Buckets):
        plan = infeed.plan(
            heavy_tailed(500), policy(4000, multiple_of=8, max_length=77, max_rows=6, oversize="truncate")
        )
        assert np.max(plan.shapes, axis=0).tolist() == [6, 77]


def test_without_max_length_the_budget_sets_the_limit():
    assert pieces_of(infeed.plan([250], Buckets(100, oversize="truncate"))) == [(0, 0, 96)]


def test_a_plan_does_not_change_with_the_array_it_was_made_from():
    sizes = np.array([3, 4], np.int32)
    plan = infeed.plan(sizes, Fixed(2), shuffle=False)
    sizes[:] = 9
    assert plan[-1][0].sizes.ravel().tolist() == [3, 4]


def test_a_policy_prints_as_the_call_that_makes_it():
    for policy in [*policies(oversize="drop"), Buckets(None, [(2, 8)]), Pack((4, 5), max_segments=2)]:
        assert eval(repr(policy), {type(policy).__name__: type(policy)}) == policy


@pytest.mark.parametrize("policy", policies(20, oversize="truncate", keep="end"), ids=name_of)
def test_truncation_can_keep_the_end(policy):
    plan = infeed.plan([5, 50, 21], policy)
    assert sorted(pieces_of(plan)) == [(0, 0, 5), (1, 30, 20), (2, 1, 20)]
    assert plan.fingerprint != infeed.plan([5, 50, 21], replace(policy, keep="start")).fingerprint
    assert eval(repr(policy), {type(policy).__name__: type(policy)}) == policy
    with pytest.raises(ValueError, match="needs oversize"):
        replace(policy, oversize="drop")


@pytest.mark.parametrize("kind", [Dynamic, Buckets])
@pytest.mark.parametrize("per_step", [None, 200])
def test_a_dimension_that_cost_ignores_changes_no_shape_of_the_others(kind, per_step):
    paid, free = heavy_tailed(2000), heavy_tailed(2000, seed=1) * 30
    alone = infeed.plan(paid, kind(1000), per_step=per_step)
    both = infeed.plan(np.column_stack([free, paid]), kind(1000, cost=lambda free, paid: paid), per_step=per_step)
    assert [s.shape[::2] for step in both for s in step] == [s.shape for step in alone for s in step]
    assert_within_limits(both, both.settings.policy, 1)


def test_truncating_to_listed_shapes_goes_by_cost_and_spares_what_fits():
    shapes = [(1, 90, 2), (1, 30, 30), (1, 30, 40)]
    assert pieces_of(infeed.plan([(99, 20)], Buckets(None, shapes, oversize="truncate", **AREA)))[0][3:] == (30, 20)
    policy = Buckets(None, shapes, oversize="truncate", cost=lambda height, width: height)
    assert pieces_of(infeed.plan([(20, 35)], policy))[0][3:] == (20, 35)


def test_a_dimension_with_room_to_spare_costs_pack_no_steps():
    paid, free = heavy_tailed(2000), heavy_tailed(2000, seed=1)
    alone = infeed.plan(paid, Pack(1000))
    both = infeed.plan(np.column_stack([paid, free]), Pack((1000, 100_000), cost=lambda paid, free: paid))
    assert len(both) <= len(alone) + 1
    assert both.shapes == ((1, 1000, 100_000),)
