"""`group_by` and `unique_by`: who may share a shard."""

import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from corpora import heavy_tailed, name_of, policies, size_lists
from hypothesis import given, reject
from hypothesis import strategies as st
from plan_checks import assert_within_limits, examples_by_step, pieces_of

import infeed
from infeed import Buckets, Dynamic, Fixed, Pack
from infeed.planning.pieces import Codes, Constraints
from infeed.planning.plan import EmptyPlan, Plan, Planner, Settings

pytestmark = pytest.mark.filterwarnings("ignore:(unique_by|group_by|Every example)")

SHARDS, PER_STEP = st.sampled_from([1, 2, 3, 8]), st.sampled_from([None, None, 7, 40])
# How many groups there are, and how many keys in each field.
VALUES = st.sampled_from([(3,), (0, 2), (0, 40), (3, 10), (50, 3), (0, 3, 30), (0, 20, 20), (2, 9, 2, 30)])


def codes(name, values):
    return Codes(name, values, [f"{name} {value}" for value in range(max(values) + 1)])


def constraints_of(count, groups, *keys):
    rng = np.random.default_rng(count)
    return Constraints(
        codes("g", rng.integers(0, groups, count)) if groups else None,
        tuple(codes("k", rng.integers(0, values, count)) for values in keys),
    )


def planner_of(sizes, policy, constraints, shards=1, per_step=None, shuffle=True, remainder="pad", filler=True):
    return Planner.create(sizes, Settings(policy, shards, 0, shuffle, remainder, filler, per_step), constraints)


def assert_obeyed(plan, policy, constraints):
    assert_within_limits(plan, policy, plan.settings.shards)
    for ids in (shard.ids[shard.ids >= 0] for step in plan for shard in step):
        assert constraints.groups is None or len(set(constraints.groups.codes[ids])) <= 1
        assert all(len(set(field.codes[ids])) == len(ids) for field in constraints.keys)


@pytest.mark.parametrize("policy", policies(40, oversize="split"), ids=name_of)
@given(size_lists(), VALUES, SHARDS, PER_STEP, st.booleans())
def test_constraints_hold_and_each_piece_comes_once(policy, sizes, values, shards, per_step, shuffle):
    constraints = constraints_of(len(sizes), *values)
    planner = planner_of(sizes, policy, constraints, shards, per_step, shuffle)
    plan, later = Plan(planner, 0), Plan(planner, 1)
    free = infeed.plan(sizes, policy, per_step=per_step, shuffle=shuffle)
    assert_obeyed(plan, policy, constraints)
    assert sorted(pieces_of(plan)) == sorted(pieces_of(free))
    assert plan.report().real_cells == sum(sizes)
    assert len(plan) == len(later)
    assert not per_step or examples_by_step(plan) == examples_by_step(free)
    if isinstance(policy, Buckets | Pack):
        assert (plan.shapes, plan.layout.segments) == (later.shapes, later.layout.segments)
        assert len(plan.shapes) <= 4


@pytest.mark.parametrize(
    "policy",
    [
        Fixed(3),
        Dynamic(2000, cost=np.multiply),
        Buckets(200, 5, multiple_of=2),
        Buckets(200, [(8, 10, 10), (4, 40, 10), (4, 10, 40), (2, 40, 40)]),
        Pack((64, 48), rows=2, max_segments=5, cost=np.multiply),
    ],
    ids=name_of,
)
@given(st.lists(st.tuples(*[st.integers(0, 40)] * 2), min_size=1, max_size=120), VALUES, SHARDS, PER_STEP)
def test_constraints_hold_in_several_dimensions(policy, sizes, values, shards, per_step):
    constraints = constraints_of(len(sizes), *values)
    plan = Plan(planner_of(sizes, policy, constraints, shards, per_step), 0)
    assert_obeyed(plan, policy, constraints)
    assert sorted(pieces_of(plan)) == [(i, 0, 0, *size) for i, size in enumerate(sizes)]


@pytest.mark.parametrize("policy", policies(60), ids=name_of)
@given(size_lists(), VALUES, SHARDS, PER_STEP, st.sampled_from(["pad", "drop", "carry"]))
def test_the_rest_of_an_epoch_obeys_them_in_the_same_shapes(policy, sizes, values, shards, per_step, tail):
    constraints = constraints_of(len(sizes), *values)
    planner = planner_of(sizes, policy, constraints, 2, per_step)
    whole, seen = Plan(planner, 0), np.zeros(len(sizes), bool)
    seen[whole.layout.held_by(slice(whole.layout.steps[len(whole) // 2]))] = True
    settings, frozen = replace(planner.settings, shards=shards), planner.frozen_shapes()
    try:
        rest = Plan(Planner(planner.pieces.without(seen), settings, frozen, tail), 0)
    except EmptyPlan:
        assert tail != "pad"
        reject()
    assert_obeyed(rest, policy, constraints)
    ids = [piece[0] for piece in pieces_of(rest)]
    assert len(set(ids)) == len(ids) == (~seen).sum() - rest.report().dropped
    assert not seen[ids].any()
    assert tail != "pad" or not rest.report().dropped
    assert not isinstance(policy, Pack) or rest.layout.segments == whole.layout.segments
    assert not isinstance(policy, Buckets) or set(rest.shapes) <= set(map(tuple, frozen["shapes"]))


@pytest.mark.parametrize("policy", policies(), ids=name_of)
@pytest.mark.parametrize("per_step", [None, 50])
def test_no_shard_is_empty_for_a_collate_function(policy, per_step):
    constraints = constraints_of(203, 3, 30)
    plan = Plan(planner_of(heavy_tailed(203), policy, constraints, 8, per_step, filler=False), 0)
    shards = [shard.ids[shard.ids >= 0] for step in plan for shard in step]
    assert sorted(np.concatenate(shards)) == list(range(203))
    for ids in shards:
        assert (len(set(constraints.groups.codes[ids])), len(set(constraints.keys[0].codes[ids]))) == (1, len(ids))


@pytest.mark.parametrize(
    ("policy", "fill"), [(Dynamic(1000), 0.9), (Buckets(1000), 0.65), (Pack(512, 2), 0.97)], ids=name_of
)
def test_constraints_that_can_be_met_cost_little_and_company_changes(policy, fill):
    sizes = heavy_tailed(20_000) + 8
    with warnings.catch_warnings(action="error"):
        report = Plan(planner_of(sizes, policy, constraints_of(20_000, 7, 500), 4), 0).report()
    assert report.fill > fill
    assert report.steps < 1.3 * len(infeed.plan(sizes, policy, shards=4))
    assert report.recurrence < 0.5


@pytest.mark.parametrize("policy", [Fixed(32), Dynamic(4000), Buckets(4000), Pack(2048, 2)], ids=name_of)
def test_keys_in_several_fields_cost_little_though_they_link_all_examples(policy):
    sizes, constraints = heavy_tailed(8000) + 8, constraints_of(8000, 0, 2000, 1500)
    plan = Plan(planner_of(sizes, policy, constraints, 2), 1)
    assert_obeyed(plan, policy, constraints)
    assert len(plan) < 1.1 * len(Plan(planner_of(sizes, policy, Constraints(keys=constraints.keys[1:]), 2), 1))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60), st.integers(1, 8))
def test_fixed_takes_the_fewest_shards_that_keys_allow_in_a_step(keys, rows):
    plan = Plan(planner_of(heavy_tailed(len(keys)), Fixed(rows), Constraints(keys=(codes("k", keys),)), per_step=60), 0)
    assert len(plan[0]) == max(-(-len(keys) // rows), *Counter(keys).values())


def test_dropping_leaves_full_batches_and_loses_other_examples_each_epoch():
    constraints = Constraints(keys=(codes("k", np.arange(1003) % 50),))
    planner = planner_of(heavy_tailed(1003), Fixed(10), constraints, remainder="drop")
    plans = [Plan(planner, epoch) for epoch in range(3)]
    assert {(plan.report().filler_rows, plan.report().dropped) for plan in plans} == {(0, 3)}
    assert len({frozenset(piece[0] for piece in pieces_of(plan)) for plan in plans}) == 3


@pytest.mark.parametrize("policy", policies(), ids=name_of)
@pytest.mark.parametrize("per_step", [None, 100])
def test_a_value_that_forces_filler_is_named(policy, per_step):
    keys = codes("id", np.arange(1000)), codes("query", np.where(np.arange(1000) % 10, 7, np.arange(1000)))
    with pytest.warns(UserWarning, match=r"unique_by\('query'\): the value 'query 7' occurs"):
        planner_of([10] * 1000, policy, Constraints(keys=keys), per_step=per_step)
    with pytest.warns(UserWarning, match=r"group_by\('task'\): the value 'task \d+' has only 1 example"):
        planner_of([10] * 1000, policy, Constraints(groups=codes("task", np.arange(1000))), per_step=per_step)


def test_codes_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="3 values for 2 examples"):
        planner_of([1, 2], Fixed(2), Constraints(codes("task", [0, 1, 1])))
    with pytest.raises(ValueError, match="index into its labels"):
        Codes("task", [0, -1], ["a"])


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("keys", ["few", "one common", "zipf", "nearly enough"])
def test_pack_takes_about_as_many_shards_as_the_sizes_or_the_commonest_key_need(keys, rows):
    rng, sizes = np.random.default_rng(0), heavy_tailed(8000)
    values = {
        "few": rng.integers(0, 12, 8000),
        "one common": np.where(rng.random(8000) < 0.1, 0, np.arange(8000)),
        "nearly enough": np.arange(8000) % 24,
        "zipf": rng.zipf(1.5, 8000) % 1000,
    }[keys]
    policy, constraints = Pack(int(sizes.mean() * 16) // rows, rows, oversize="truncate"), codes("k", values)
    plan = Plan(planner_of(sizes, policy, Constraints(keys=(constraints,))), 0)
    assert_obeyed(plan, policy, Constraints(keys=(constraints,)))
    assert len(plan) <= 1.04 * max(np.bincount(values).max(), len(infeed.plan(sizes, policy)))


@pytest.mark.parametrize("policy", [Dynamic(16 * 64), Buckets(16 * 64, [(16, 64)]), Fixed(16)], ids=name_of)
def test_keys_that_fit_the_shards_of_a_step_cost_no_further_round(policy):
    sizes, keys = np.random.default_rng(0).integers(61, 65, 640), codes("k", np.arange(640) // 4)
    plan = Plan(planner_of(sizes, policy, Constraints(keys=(keys,)), shards=4, per_step=64, shuffle=False), 0)
    assert_obeyed(plan, policy, Constraints(keys=(keys,)))
    assert [len(step) for step in plan] == [4] * 10
