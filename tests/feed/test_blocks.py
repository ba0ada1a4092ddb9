"""shuffle="blocks", with windows, groups and blocks made small."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
from corpora import assert_same_items, heavy_tailed, name_of, policies

import infeed
from infeed import Loader, Pack, Shards
from infeed.feed.mixing.window import deal_lanes
from infeed.sources.order import SourceOrder

SIZES = 1 + heavy_tailed(12_000, most=63)
STARTS = np.append(0, np.cumsum(SIZES))
TABLE = pa.table({"input_ids": pa.ListArray.from_arrays(STARTS, 1 + np.arange(STARTS[-1]))})
BLOCK = 32


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("infeed.sources.source._BLOCK_EXAMPLES", BLOCK)
    monkeypatch.setattr("infeed.feed.mixing.supplier._GROUP", 8)
    monkeypatch.setattr("infeed.feed.mixing.draws._MOST", 1500)


def over(policy, shuffle="blocks", **options):
    return Loader(infeed.load(TABLE), policy, shuffle=shuffle, **options)


def ids_of(loader, batches=None):
    return [i for ids, _ in itertools.islice(loader.with_ids(), batches) for i in ids[ids >= 0].tolist()]


@pytest.mark.parametrize("count", [1, 2, 63, 1000])
def test_each_pass_is_another_permutation(count):
    order = SourceOrder(np.append(np.arange(0, count, 7), count), 4, key=5)
    passes = order.locate(np.arange(3 * count)).ids.reshape(3, count)
    assert (np.sort(passes) == np.arange(count)).all()
    assert count < 3 or len(set(map(tuple, passes))) == 3
    assert (order.locate(np.arange(1, 3 * count, 5)).ids == passes.ravel()[1::5]).all()


def test_a_full_shuffle_favours_no_place():
    places = SourceOrder(np.array([0, 10]), 1, key=0).locate(np.arange(20_000)).ids.reshape(-1, 10)
    counts = np.array([np.bincount(column) for column in places.T])
    assert ((counts - 200) ** 2 / 200).sum() < 135  # Chi-squared with 81 degrees of freedom passes it once in 6,000.


@pytest.mark.parametrize("policy", policies(64), ids=name_of)
def test_ranks_see_each_example_once_in_equal_steps_and_touch_little_but_their_own_blocks(policy):
    ranks = [over(policy, shards=Shards(rank=rank, world_size=4)) for rank in range(4)]
    length, each = len(ranks[0]), [list(rank.with_ids()) for rank in ranks]
    seen = [np.concatenate([ids[ids >= 0] for ids, _ in batches]) for batches in each]
    assert {len(batches) for batches in each} == {length}
    assert sorted(np.concatenate(seen)) == list(range(12_000))
    assert max(len(np.unique(own // BLOCK)) for own in seen) * BLOCK < 1.25 * 12_000 / 4
    assert length * 4 < 1.05 * len(over(policy, True, shards=4))
    if not isinstance(policy, infeed.Dynamic):
        assert all(len({batch["input_ids"].shape for _, batch in step}) == 1 for step in zip(*each, strict=True))


@pytest.mark.parametrize("policy", policies(64), ids=name_of)
def test_a_run_resumes_bit_for_bit_or_on_other_ranks_or_with_a_full_shuffle(policy):
    loader, same = over(policy, shards=4), over(policy, shards=4)
    seen = ids_of(loader, len(loader) // 12 * 4)
    state = json.loads(json.dumps(loader.state_dict()))
    same.load_state_dict(state)
    assert_same_items(list(itertools.islice(same, 600)), list(itertools.islice(loader, 600)))
    for shards, shuffle, batches in ((3, "blocks", 150), (1, True, 100), (7, "blocks", None)):
        loader = over(Pack(64), shuffle, shards=shards, seed=shards)
        loader.load_state_dict(state)
        seen += ids_of(loader, batches)
        state = loader.state_dict()
    assert sorted(seen) == list(range(12_000))
    fresh = over(Pack(64), shards=7, seed=7)
    fresh.set_epoch(1)
    assert sorted(ids_of(loader, 700)) != sorted(seen[: len(ids_of(fresh, 700))])


def test_a_state_of_a_full_shuffle_finishes_its_epoch_and_goes_on_by_blocks():
    whole, blocks = over(Pack(64), True), over(Pack(64))
    seen = ids_of(whole, 100)
    blocks.load_state_dict(whole.state_dict())
    assert sorted(seen + ids_of(blocks)) == list(range(12_000))
    fresh = over(Pack(64))
    fresh.set_epoch(1)
    assert ids_of(blocks, 100) == ids_of(fresh, 100)


def test_seek_and_map_work_across_windows():
    loader = over(Pack(64), shards=2)
    batches = list(over(Pack(64), shards=2))
    for step in (900, 3):
        loader.seek(step)
        assert_same_items(list(itertools.islice(loader, 4)), batches[2 * step : 2 * step + 4])
    assert over(infeed.Dynamic(999)).map(lambda batch: batch["input_ids"][:, 0]) == (1 + STARTS[:-1]).tolist()


def test_a_corpus_above_the_limit_goes_by_blocks_of_itself(monkeypatch):
    monkeypatch.setattr("infeed.feed.mixing.supplier.WHOLE_LIMIT", 20_000)
    part = infeed.load(TABLE)
    loader = Loader(infeed.concat([part, part.split(0.1)[0]]), Pack(64, rows=8))
    assert loader.plan.report().examples < 2000
    assert sorted(ids_of(loader)) == list(range(22_800))


def test_the_borders_between_lanes_hardly_move_from_window_to_window():
    """Cut from a fixed start, the middle border of 16 lanes would wander by 0.0078 of the segment."""
    rng, count, borders = np.random.default_rng(0), 4096, []
    for _ in range(100):
        slots = np.sort(rng.choice(1_000_000, count, replace=False))
        nothing = np.zeros(count, np.int64)
        lanes = deal_lanes(np.arange(count), nothing, slots, nothing, np.ones(count), nothing - 1, 16)
        assert np.ptp(np.bincount(lanes)) <= 1
        borders.append(slots[lanes == 8].min() / 1e6)
    assert np.std(borders) < 0.0055


def test_any_epoch_has_an_order_of_its_own():
    loader, orders = over(Pack(64, rows=8)), []
    for epoch in (10**17, 10**300):
        loader.set_epoch(epoch)
        orders.append(ids_of(loader, 100))
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert sorted(orders[-1] + ids_of(loader)) == list(range(12_000))
    assert set(orders[0]) != set(orders[1])


def test_a_last_step_that_a_collate_function_cannot_fill_is_refused_at_the_start():
    with pytest.raises(ValueError, match="12,000 examples cannot fill 12,005 batches"):
        over(infeed.Fixed(1), shards=7, collate=len)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_last_examples_of_a_collate_function_join_batches_of_their_own_group(monkeypatch):
    monkeypatch.setattr("infeed.feed.mixing.draws._MOST", 40)
    source = infeed.load([{"input_ids": [n] * 30, "task": n % 5} for n in range(123)]).group_by("task")
    batches = list(infeed.Loader(source, infeed.Dynamic(32), collate=list, shards=4, shuffle="blocks"))
    assert sorted(one["input_ids"][0] for batch in batches for one in batch) == list(range(123))
    assert (len(batches), {len({one["task"] for one in batch}) for batch in batches}) == (120, {1})
