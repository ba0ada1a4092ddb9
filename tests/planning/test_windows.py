"""Windows: lanes, carried examples, the order by source, and the ranges that an earlier run handed out."""

import numpy as np
import pytest
from corpora import heavy_tailed, name_of, policies, size_lists
from hypothesis import given
from hypothesis import strategies as st
from plan_checks import assert_within_limits, examples_by_step, pieces_of

from infeed import Buckets, Dynamic, Fixed, Pack
from infeed.errors import BadExample
from infeed.planning.lanes import ExampleOrigins
from infeed.planning.pieces import cut
from infeed.planning.plan import EmptyPlan, Plan, Planner, Settings, frozen_shapes

pytestmark = pytest.mark.filterwarnings("ignore:Every example has the size 0")


def origins_of(count, sources=None, carried=None, lanes=None):
    sources = np.zeros(count, np.int64) if sources is None else sources
    return ExampleOrigins(sources, np.zeros(count, bool) if carried is None else carried, lanes, np.array([True]))


def window(sizes, policy, origins, shards=1, tail="pad", filler=True, per_step=None):
    pieces = cut(np.array(sizes, np.int32)[:, None], policy)
    settings = Settings(policy, shards, 0, True, "pad", filler, per_step)
    try:
        return Plan(Planner(pieces, settings, frozen_shapes(pieces, settings), tail, origins), 0)
    except EmptyPlan:
        return []


def attention(size):
    return size + size * size / 100


ALL = [*policies(40, oversize="split"), Pack(40, rows=2, cost=attention, oversize="split")]


@pytest.mark.parametrize("policy", ALL, ids=name_of)
@given(size_lists(), st.sampled_from([1, 3]), st.sampled_from(["pad", "drop", "carry", "flush"]), st.integers(0, 9))
def test_any_window_keeps_its_limits_and_repeats_nothing(policy, sizes, shards, tail, seed):
    rng, count = np.random.default_rng(seed), len(sizes)
    lanes = rng.integers(0, shards, count) if shards > 1 and seed % 3 else None
    origins = origins_of(count, rng.integers(0, 3, count), rng.random(count) < 0.1, lanes)
    plan = window(sizes, policy, origins, shards, tail)
    every = {(i, at, min(40, size - at)) for i, size in enumerate(sizes) for at in range(0, max(1, size), 40)}
    pieces = pieces_of(plan)
    assert len(set(pieces)) == len(pieces)
    assert set(pieces) == every if tail == "pad" else set(pieces) <= every
    if plan:
        assert_within_limits(plan, policy, shards)


@pytest.mark.parametrize("policy", [*policies(), Pack(200, rows=2, cost=attention)], ids=name_of)
@pytest.mark.parametrize("tail", ["pad", "carry", "flush"])
def test_every_example_stays_in_its_lane(policy, tail):
    lanes = np.arange(8000) % 4
    plan = window(heavy_tailed(8000), policy, origins_of(8000, lanes=lanes), 4, tail)
    assert len(pieces_of(plan)) > 7000
    assert all((lanes[shard.ids[shard.ids >= 0]] == at).all() for step in plan for at, shard in enumerate(step))


@pytest.mark.parametrize("rows", [1, 4])
def test_cost_evens_out_the_steps_of_lanes(rows):
    sizes, origins = heavy_tailed(20_000), origins_of(20_000, lanes=np.arange(20_000) % 8)

    def imbalance(cost):
        plan = window(sizes, Pack(200, rows, cost=cost), origins, 8)
        costs = np.array([[attention(shard.sizes).sum() for shard in step] for step in plan])
        return costs.max(axis=1).sum() / costs.mean(axis=1).sum()

    assert imbalance(None) > 1.15
    assert imbalance(attention) < 1.07


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_lanes_together_drop_less_than_a_step(policy):
    sizes, lanes = heavy_tailed(3000), np.random.default_rng(0).choice(4, 3000, p=[0.3, 0.25, 0.25, 0.2])
    report = window(sizes, policy, origins_of(3000, lanes=lanes), 4, "drop").report()
    assert report.dropped_cells < 4 * (4 * 200 if policy.examples_per_shard else 400)
    assert report.filler_rows == 0


@pytest.mark.parametrize("lanes", [None, np.arange(4000) % 2], ids=["one lane", "two lanes"])
@pytest.mark.parametrize(
    ("policy", "per_step"),
    [(Fixed(8), None), (Pack(400), None), (Pack(200, 2, cost=attention), None), (Dynamic(400), 16)],
    ids=name_of,
)
def test_what_a_flush_leaves_is_in_the_first_step_of_the_next_window(policy, per_step, lanes):
    sizes, sources = 1 + heavy_tailed(4000, most=150), np.arange(4000) // 2000
    first = window(
        sizes[:1999],
        policy,
        origins_of(1999, lanes=lanes if lanes is None else lanes[:1999]),
        2,
        "flush",
        True,
        per_step,
    )
    carried = np.arange(4000) < 1999
    carried[[piece[0] for piece in pieces_of(first)]] = False
    second = window(sizes, policy, origins_of(4000, sources, carried, lanes), 2, "carry", True, per_step)
    assert carried.any()
    assert set(np.flatnonzero(carried)) <= set(examples_by_step(second)[0])


@pytest.mark.parametrize("policy", [Dynamic(400), Buckets(400, max_length=200)], ids=name_of)
def test_a_flush_leaves_nothing_where_carried_examples_cannot_go_first(policy):
    assert len(pieces_of(window(heavy_tailed(500), policy, origins_of(500), 3, "flush"))) == 500


@pytest.mark.parametrize("policy", [Fixed(2), Dynamic(40), Pack(20)], ids=name_of)
@pytest.mark.parametrize("per_step", [None, 6])
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), st.sampled_from(["carry", "flush"]), st.booleans())
def test_without_filler_a_window_waits_rather_than_fails(policy, per_step, sizes, tail, in_lanes):
    origins = origins_of(len(sizes), lanes=np.arange(len(sizes)) % 3 if in_lanes else None)
    plan = window(sizes, policy, origins, 4, tail, False, per_step and 4 * per_step)
    assert all((shard.ids >= 0).any() for step in plan for shard in step)


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_every_stretch_of_steps_has_the_shares(policy):
    sizes = np.append(100 + heavy_tailed(4000, most=100), 1 + heavy_tailed(20_000, most=30))
    sources = (np.arange(24_000) >= 4000).astype(np.int64)
    owed = sizes * (sources - sizes[4000:].sum() / sizes.sum())
    steps = [owed[ids].sum() for ids in examples_by_step(window(sizes, policy, origins_of(24_000, sources)))]
    assert np.abs(np.cumsum(steps)).max() < 4000  # A random order strays by about 10,000 tokens.


def test_an_example_that_fits_no_frozen_shape_is_named():
    policy, sizes = Buckets(400), np.array([[8], [90], [8]], np.int32)
    with pytest.raises(BadExample, match=r"Example 1 has the size \[90\], and fits none") as raised:
        Planner(cut(sizes, policy), Settings(policy, 1, 0, True, "pad"), {"shapes": [[4, 16]]})
    assert raised.value.index == 1


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=30), min_size=1, max_size=8), st.integers(1, 40))
def test_cutting_after_ranges_were_handed_out_gives_just_the_other_tokens(is_done, length):
    edges = [np.flatnonzero(np.diff([False, *mask, False])).reshape(-1, 2) for mask in is_done]
    done = np.array([(i, *span) for i, spans in enumerate(edges) for span in spans], np.int64).reshape(-1, 3)
    sizes = np.array([[len(mask)] for mask in is_done], np.int32)
    pieces = cut(sizes, Pack(length, oversize="split"), done=done)
    live = np.flatnonzero(pieces.live)
    (ids, offsets), lengths = pieces.origins(live), pieces.sizes(live)[:, 0]
    starts = np.zeros_like(ids) if offsets is None else offsets[:, 0]
    tokens = [(i, at) for i, start, size in zip(ids, starts, lengths, strict=True) for at in range(start, start + size)]
    assert sorted(tokens) == [(i, at) for i, mask in enumerate(is_done) for at, seen in enumerate(mask) if not seen]
    assert ((lengths > 0) & (lengths <= length)).all()
