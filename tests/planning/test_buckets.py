import itertools

import numpy as np
import pytest
from corpora import heavy_tailed
from hypothesis import given
from hypothesis import strategies as st

from infeed import Buckets, plan
from infeed.planning.buckets.shapes import least_padding


def boundary_choices(lengths, shapes):
    distinct = sorted(set(lengths))
    return [(*lower, distinct[-1]) for n in range(shapes) for lower in itertools.combinations(distinct[:-1], n)]


def emitted(result):
    return sum(np.prod(shard.shape) for step in result for shard in step)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(1, 4), st.sampled_from([1, 4]))
def test_boundaries_equal_brute_force(sizes, shapes, multiple):
    lengths = [-(-size // multiple) * multiple for size in sizes]
    best = min(sum(min(b for b in ends if b >= n) for n in lengths) for ends in boundary_choices(lengths, shapes))
    result = plan(sizes, Buckets(10_000, shapes, multiple))
    assert emitted(result) == best
    assert len(result.shapes) <= shapes
    assert all(length % multiple == 0 for _, length in result.shapes)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60), st.integers(1, 3), st.integers(1, 5))
def test_with_filler_counted_no_boundaries_do_better(sizes, shapes, shards):
    def cells(ends):
        counts = np.bincount(np.searchsorted(ends, sizes))
        steps = -(-counts // (48 // np.array(ends) * shards))
        return (-(-counts // (steps * shards)) * steps * shards * ends).sum()

    assert emitted(plan(sizes, Buckets(48, shapes, 1), shards=shards)) <= min(
        map(cells, boundary_choices(sizes, shapes))
    )


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 9)), min_size=1, max_size=11), st.integers(1, 6))
def test_the_search_for_many_classes_is_exact_too(classes, buckets):
    counts, costs = np.array(classes).T
    costs = np.cumsum(costs)

    def total(ends):
        return (counts * np.array(ends)[np.searchsorted(ends, costs)]).sum()

    assert total(costs[least_padding(counts, costs, buckets)]) == min(map(total, boundary_choices(costs, buckets)))


def test_tens_of_thousands_of_distinct_lengths_get_the_least_padding():
    sizes = np.random.default_rng(0).permutation(80_000) + 1
    assert plan(sizes, Buckets(800_000, 8, 1)).report().fill == pytest.approx(8 / 9, abs=5e-4)


def test_many_shards_cost_far_less_than_padding_each_tail():
    sizes, policy = heavy_tailed(5000), Buckets(800, 8)
    ends = np.array([length for _, length in plan(np.tile(sizes, 100), policy).shapes])
    per_step = 800 // ends * 64
    each_alone = (-(-np.bincount(np.searchsorted(ends, sizes)) // per_step) * per_step * ends).sum()
    assert emitted(plan(sizes, policy, shards=64)) < 0.5 * each_alone


def test_leftovers_move_up_only_when_that_is_cheaper():
    shapes = [(4, 8), (2, 16)]
    assert emitted(plan([8] * 5 + [16], Buckets(32, shapes))) == 64
    assert emitted(plan([8] * 7 + [16] * 2, Buckets(32, shapes))) == 96


def test_listed_shapes_are_tried_in_order_and_kept_as_given():
    assert plan([3] * 6, Buckets(None, [(3, 20), (6, 5)])).shapes == ((3, 20),)
    assert plan([3] * 5, Buckets(None, [(6, 5), (3, 20)])).shapes == ((6, 5),)


def test_joint_shapes_find_the_clusters():
    centres = np.array([[8, 64], [64, 8], [24, 24], [64, 64]])
    result = plan(np.repeat(centres, 500, axis=0), Buckets(1280, 4))
    assert {shape[1:] for shape in result.shapes} == set(map(tuple, centres.tolist()))


def test_each_example_gets_its_cheapest_shape_but_for_tails():
    sizes = np.column_stack([heavy_tailed(20_000), heavy_tailed(20_000, seed=1)])
    result = plan(sizes, Buckets(800, 12))
    lengths = np.array(result.shapes)[:, 1:]
    cheapest = np.where((sizes[:, None] <= lengths).all(axis=2), lengths.sum(axis=1), 9999).min(axis=1)
    dearer = sum((cheapest[shard.ids[shard.ids >= 0]] < sum(shard.shape[1:])).sum() for (shard,) in result)
    assert len(lengths) == 12
    assert dearer < sum(shape[0] for shape in result.shapes)


def test_extremes_that_are_too_large_together_get_shapes_of_their_own():
    sizes = [(size, 100 - size) for size in range(10, 91)]
    assert all(rows * (a + b) <= 130 for rows, a, b in plan(sizes, Buckets(130, 4, 1)).shapes)
