import tracemalloc

import numpy as np
import pytest
from corpora import heavy_tailed, planned_ids
from hypothesis import given
from hypothesis import strategies as st
from plan_checks import assert_within_limits, examples_by_step

from infeed import Pack, plan
from infeed.planning.pack.columns import generate
from infeed.planning.pack.patterns import Problem, best_fit_decreasing
from infeed.planning.pack.solve import solve
from infeed.planning.sizes import classify


def fewest_rows(sizes, length, segments):
    """Exact: grow the sets of pieces that r rows can hold."""
    members = np.arange(1 << len(sizes))[:, None] >> np.arange(len(sizes)) & 1
    one_row = np.flatnonzero((members @ sizes <= length).all(axis=1) & (members.sum(axis=1) <= (segments or 99)))
    held, rows = np.array([0]), 0
    while len(members) - 1 not in held:
        held, rows = np.unique(held[:, None] | one_row), rows + 1
    return rows


def plain_best_fit(sizes, length):
    rooms = []
    for size in sorted(sizes, reverse=True):
        room = min((room for room in rooms if room >= size), default=None)
        rooms.append(length - size) if room is None else (rooms.remove(room), rooms.append(room - size))
    return len(rooms)


def problem_of(sizes, length, segments=None):
    histogram, _ = classify(np.array(sizes)[:, None])
    return Problem(histogram.sizes, histogram.counts, np.array([length]), segments or len(sizes))


def assert_sound(patterns, sizes, counts, limits, segments):
    assert (patterns.counts(len(counts)) <= counts).all()
    assert all((patterns.sums(column) <= limit).all() for column, limit in zip(sizes.T, limits, strict=True))
    assert (patterns.lengths <= (segments or counts.sum())).all()


SEGMENTS = st.sampled_from([None, 1, 2, 3])


@given(
    st.integers(1, 2).flatmap(lambda k: st.lists(st.tuples(*[st.integers(0, 30)] * k), min_size=1, max_size=10)),
    SEGMENTS,
)
def test_small_inputs_get_the_exact_optimum_and_a_true_bound(sizes, segments):
    result = plan(sizes, Pack((40,) * len(sizes[0]), max_segments=segments))
    assert result.report().rows_lower_bound <= fewest_rows(np.array(sizes), 40, segments) == result.report().rows
    assert segments is None or result[0][0].ids.shape == (1, segments)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=200))
def test_never_worse_than_best_fit_decreasing(sizes):
    assert best_fit_decreasing(problem_of(sizes, 100)).rows == plain_best_fit(sizes, 100)
    assert plan(sizes, Pack(100)).report().rows <= plain_best_fit(sizes, 100)


@pytest.mark.parametrize("length", [50, 1_000_003])
@given(st.lists(st.floats(0.02, 1), min_size=1, max_size=9), SEGMENTS)
def test_column_generation_gives_valid_rows_and_a_true_bound(length, shares, segments):
    sizes = [round(share * length) for share in shares]
    problem = problem_of(sizes, length, segments)
    patterns, bound = generate(problem, best_fit_decreasing(problem), 0)
    assert_sound(patterns, problem.sizes, problem.counts, [length], segments)
    assert 0 < bound <= fewest_rows(np.array(sizes)[:, None], length, segments)


@pytest.mark.parametrize(
    ("low", "high", "count", "length", "segments"),
    [
        (250, 500, 300_000, 1000, None),
        (36, 200, 200_000, 384, 3),
        (200_000, 500_000, 6000, 1 << 20, None),
        (9000, 11_000, 300_000, 1 << 20, None),
        (0, 60, 400_000, 512, 17),
        ((5, 5), (60, 70), 300_000, (1024, 1104), 128),
    ],
)
def test_hard_inputs_come_within_a_third_of_a_percent_of_the_bound(low, high, count, length, segments):
    limits = np.atleast_1d(length)
    histogram, _ = classify(np.random.default_rng(0).integers(low, high, (count, len(limits))))
    patterns, bound = solve(histogram, limits, segments)
    assert_sound(patterns, histogram.sizes, histogram.counts, limits, segments)
    assert (patterns.counts(len(histogram.counts)) == histogram.counts).all()
    assert bound <= patterns.rows <= 1.003 * bound


def test_empty_examples_are_spread_over_the_rows():
    assert plan([10] * 50 + [0] * 100, Pack(10))[0][0].ids.shape == (1, 3)


def test_rare_sizes_meet_fresh_company_in_as_few_rows():
    sizes = np.minimum(np.random.default_rng(0).lognormal(6.5, 1, 3000).astype(int), 30_000)
    mixed, frozen = (plan(sizes, Pack(32_768), shuffle=shuffle).report() for shuffle in (True, False))
    assert mixed.rows == frozen.rows
    assert mixed.recurrence < 0.05


def test_cost_evens_out_the_shards_of_each_step_and_moves_nothing_between_steps():
    def cost(size):
        return size + size * size / 100

    sizes = heavy_tailed(12_000)
    plain, even = (plan(sizes, Pack(200, rows=4, cost=given), shards=8) for given in (None, cost))

    def imbalance(result):
        costs = np.array([[cost(shard.sizes).sum() for shard in step] for step in result])
        return costs.max(axis=1).sum() / costs.mean(axis=1).sum()

    assert imbalance(plain) > 1.15
    assert even.report().imbalance == pytest.approx(imbalance(even))
    assert imbalance(even) < 1.04
    assert even.report().rows == plain.report().rows
    for before, after in zip(plain, even, strict=True):
        assert sorted(planned_ids([before])) == sorted(planned_ids([after]))
        assert all(shard.sizes.sum(axis=1).max() <= 200 for shard in after)


def test_long_rows_take_memory_in_proportion_to_their_examples():
    plan([3] * 64, Pack(64))
    tracemalloc.start()
    packed = plan([3] * 50_000, Pack(1 << 16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(packed), peak < 400 * 50_000) == (3, True)


def test_hundreds_of_shards_are_balanced_within_their_steps():
    sizes = heavy_tailed(20_000)
    plain, even = (plan(sizes, Pack(256, 2, cost=cost), shards=256) for cost in (None, lambda n: n + n * n / 200))
    assert examples_by_step(even) == examples_by_step(plain)
    assert_within_limits(even, even.settings.policy, 256)
    assert even.report().imbalance < 1.15
    assert even.report().rows_lower_bound == plain.report().rows_lower_bound


def test_sizes_that_are_all_alike_need_no_search(monkeypatch):
    """102 of 40 fill a row of 4,096 but for 16 cells, which a bound from the total would hope to use."""
    for method in ("_fewer_rows", "generate"):
        monkeypatch.setattr(f"infeed.planning.pack.solve.{method}", None)
    report = plan([40] * 30_600, Pack(4096)).report()
    assert report.rows == report.rows_lower_bound == 300
