"""`per_step`: the steps are a plain random draw, and the policy only arranges them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from corpora import heavy_tailed, name_of, policies, size_lists
from hypothesis import given, reject
from hypothesis import strategies as st
from plan_checks import assert_within_limits, examples_by_step, pieces_of

import infeed
from infeed import Buckets, Dynamic, Fixed, Pack
from infeed.planning.plan import EmptyPlan, Plan, Planner, Settings

pytestmark = pytest.mark.filterwarnings("ignore:Every example has the size 0")

SHARDS, PER_STEP = st.sampled_from([1, 2, 3, 8]), st.sampled_from([1, 5, 16, 50])
AREA = {"cost": lambda height, width: height * width}


def planner_of(sizes, policy, shards, per_step, filler=True):
    return Planner.create(sizes, Settings(policy, shards, 0, True, "pad", filler, per_step))


@pytest.mark.parametrize("which", range(4))
@given(size_lists(), SHARDS, PER_STEP, st.sampled_from(["drop", "truncate", "split"]), st.booleans())
def test_steps_have_the_same_examples_under_any_policy(which, sizes, shards, per_step, oversize, shuffle):
    options = {"per_step": per_step, "shuffle": shuffle, "seed": 3, "epoch": 1}
    plain = examples_by_step(infeed.plan([1] * len(sizes), Fixed(per_step), **options))
    assert [len(step) for step in plain[:-1]] == [per_step] * ((len(sizes) - 1) // per_step)
    assert shuffle or list(itertools.chain(*plain)) == list(range(len(sizes)))
    kept = [[i for i in step if oversize != "drop" or sizes[i] <= 20] for step in plain]
    if not any(kept):
        reject()
    policy = policies(20, oversize=oversize)[which]
    plan = infeed.plan(sizes, policy, shards=shards, **options)
    assert examples_by_step(plan) == [step for step in kept if step]
    assert_within_limits(plan, policy, shards)
    report, pieces = plan.report(), pieces_of(plan)
    assert len(set(pieces)) == len(pieces)
    assert (report.steps, report.real_cells) == (len(plan), sum(size for *_, size in pieces))
    assert sum(sizes) == report.real_cells + report.dropped_cells + report.truncated_cells
    assert report.rows_lower_bound <= report.rows


@pytest.mark.parametrize(
    "policy",
    [
        Fixed(3),
        Dynamic(2000, **AREA),
        Buckets(200, 5, multiple_of=2),
        Buckets(200, [(8, 10, 10), (4, 40, 10), (4, 10, 40), (2, 40, 40)]),
        Pack((64, 48), rows=2, max_segments=5),
    ],
    ids=name_of,
)
@given(st.lists(st.tuples(*[st.integers(0, 40)] * 2), min_size=1, max_size=120), SHARDS, PER_STEP)
def test_several_dimensions_are_arranged_within_the_limits(policy, sizes, shards, per_step):
    plan = infeed.plan(sizes, policy, shards=shards, per_step=per_step)
    assert sorted(pieces_of(plan)) == [(i, 0, 0, *size) for i, size in enumerate(sizes)]
    assert_within_limits(plan, policy, shards)


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        yield from ([*rest[:i], [items[0], *part], *rest[i + 1 :]] for i, part in enumerate(rest))


@pytest.mark.parametrize(
    ("policy", "fits"),
    [
        (Fixed(3), lambda part: len(part) <= 3),
        (Dynamic(40), lambda part: len(part) * max(part) <= 40),
        (Buckets(None, [(4, 8), (2, 20)]), lambda part: len(part) <= (4 if max(part) <= 8 else 2)),
        (Pack(24), lambda part: sum(part) <= 24),
    ],
    ids=["Fixed", "Dynamic", "Buckets", "Pack"],
)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=7))
def test_a_step_takes_the_fewest_shards(policy, fits, sizes):
    fewest = min(len(parts) for parts in partitions(sizes) if all(map(fits, parts)))
    assert len(infeed.plan(sizes, policy, per_step=7)[0]) == fewest


def test_packed_passes_are_near_the_bound_and_places_even_in_cost():
    sizes, policy = heavy_tailed(8192), Pack(1024, cost=lambda n: n + n * n / 500)
    plan = infeed.plan(sizes, policy, shards=4, per_step=512)
    bound = sum(-(-sizes[step].sum() // (4 * 1024)) for step in examples_by_step(plan))
    assert sum(len(step) // 4 for step in plan) <= 1.02 * bound
    places = np.array([[sum(policy.cost(s.sizes).sum() for s in step[p::4]) for p in range(4)] for step in plan])
    assert plan.report().imbalance == pytest.approx(places.max(axis=1).sum() / places.mean(axis=1).sum())
    assert plan.report().imbalance < 1.001
    assert infeed.plan(sizes, Dynamic(2048), shards=4, per_step=512).report().imbalance < 1.03


def test_promised_shapes_are_the_same_in_every_epoch():
    for policy in (Buckets(1024, 3), Pack(512, rows=2)):
        plans = [infeed.plan(heavy_tailed(500), policy, shards=2, per_step=40, epoch=epoch) for epoch in range(4)]
        assert len({(plan.shapes, plan.layout.segments) for plan in plans}) == 1
        assert len(plans[0].shapes) <= 3
        assert len({plan.fingerprint for plan in plans}) == 4


@pytest.mark.parametrize("policy", policies(oversize="split"), ids=name_of)
@pytest.mark.parametrize("filler", [True, False])
def test_what_is_left_of_an_epoch_keeps_its_steps_on_other_shards(policy, filler):
    planner = planner_of(heavy_tailed(300) * 2, policy, 2, 32, filler)
    whole = Plan(planner, 1)
    seen = np.zeros(len(planner.pieces), bool)
    seen[whole.layout.held_by(slice(whole.layout.steps[3]))] = True
    settings = replace(planner.settings, shards=3)
    rest = Plan(Planner(planner.pieces.without(seen), settings, planner.frozen_shapes()), 1)
    assert examples_by_step(rest) == examples_by_step(whole)[3:]
    assert not isinstance(policy, Buckets | Pack) or set(rest.shapes) <= set(whole.shapes)


@pytest.mark.parametrize("tail", ["drop", "carry"])
def test_only_the_incomplete_step_is_dropped_or_carried(tail):
    planner = planner_of(heavy_tailed(100), Pack(512), 2, 32)
    plan = Plan(Planner(planner.pieces, planner.settings, tail=tail), 0)
    assert examples_by_step(plan) == examples_by_step(Plan(planner, 0))[:3]
    with pytest.raises(EmptyPlan):
        infeed.plan([1, 2], Pack(512), per_step=3, remainder="drop")


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_without_filler_a_short_step_joins_its_neighbour_and_no_other_changes(policy):
    steps = examples_by_step(infeed.plan(heavy_tailed(98), policy, per_step=24))
    plan = Plan(planner_of(heavy_tailed(98), policy, 4, 24, filler=False), 0)
    assert examples_by_step(plan) == [*steps[:3], sorted(steps[3] + steps[4])]
    assert all((shard.ids >= 0).any() for step in plan for shard in step)
    assert_within_limits(plan, policy, 4)


def test_a_batch_sampler_tells_where_its_steps_end():
    from infeed.integrations.torch import BatchSampler

    sizes = heavy_tailed(200)
    sampler = BatchSampler(sizes, Dynamic(600), per_step=32)
    for epoch in range(3):
        length, counts, batches = len(sampler), sampler.batches_per_step(), iter(list(sampler))
        steps = [sorted(itertools.chain(*itertools.islice(batches, count))) for count in counts]
        assert length == sum(counts)
        assert steps == examples_by_step(infeed.plan(sizes, Fixed(1), per_step=32, epoch=epoch))
