"""Runs that go by totals, with the limits made small so that little data has all their stages."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from corpora import assert_same_items
from hypothesis import given, settings
from hypothesis import strategies as st

import infeed
from infeed import CausalLM, Loader, Pack, Shards
from infeed.feed.mixing.totals import TotalsWindow

pytestmark = pytest.mark.filterwarnings("ignore:An epoch will repeat")

FIXTURE = Path(__file__).parents[1] / "fixtures" / "totals_states_v2.json"
SOURCE = 10**7  # between the tokens of two sources


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("infeed.sources.source._BLOCK_EXAMPLES", 16)
    monkeypatch.setattr("infeed.feed.mixing.supplier._SIZED", 0)
    monkeypatch.setattr("infeed.feed.mixing.supplier._SIZED_IN_LANES", 0)


@pytest.fixture
def tiny(monkeypatch):
    for name, value in {"ROUND_STEPS": 23, "LEAST_ROWS": 3, "LEAST_EXAMPLES": 8, "BLOCKS": 4}.items():
        monkeypatch.setattr(f"infeed.feed.mixing.totals._{name}", value)
    monkeypatch.setattr("infeed.feed.mixing.totals._STRETCH_CELLS", 1)
    monkeypatch.setattr("infeed.feed.mixing.totals._STRETCH_ROWS", 7)
    monkeypatch.setattr("infeed.feed.mixing.line._POSITIONS", 16)


def table(number, sizes):
    """Every token occurs once, and tells its source."""
    starts = np.append(0, np.cumsum(sizes))
    return pa.table({"input_ids": pa.ListArray.from_arrays(starts, number * SOURCE + 1 + np.arange(starts[-1]))})


def lengths(seed, count, median, spread=1.0):
    return np.random.default_rng(seed).lognormal(np.log(median), spread, count).astype(int)


SIZES = {"a": lengths(0, 400, 6), "b": lengths(1, 90, 3), "c": 40 + lengths(2, 12, 50)}
SOURCES = {name: infeed.load(table(number, sizes)) for number, (name, sizes) in enumerate(SIZES.items())}
WEIGHTS = {"a": 0.6, "b": 0.3, "c": 0.1}


def mixed(weights=WEIGHTS, total=9000, sources=SOURCES):
    return infeed.mix({name: sources[name] for name in weights}, weights, total=total)


def split(length=24, rows=1, **options):
    return Pack(length, rows, oversize="split", **options)


def tokens_by_step(steps):
    return [np.concatenate([batch["input_ids"][batch["input_ids"] > 0] for batch in step]) for step in steps]


def tokens_of(source):
    return np.concatenate([example["input_ids"] for example in source])


def assert_pass_after_pass(steps, sources=SOURCES):
    """After any step, each source's tokens have all come equally often, or some once more."""
    counts, every = Counter(), [tokens_of(source).tolist() for source in sources.values()]
    for number, tokens in enumerate(steps):
        counts.update(tokens.tolist())
        for own in every if number % 7 == 0 or number == len(steps) - 1 else ():
            assert max(map(counts.__getitem__, own)) - min(map(counts.__getitem__, own)) <= 1


def goes_by_totals(loader):
    return isinstance(loader._position.window()[0], TotalsWindow)


def resumed(loader, earlier):
    loader.load_state_dict(json.loads(json.dumps(earlier.state_dict())))
    return loader


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize(("shards", "rows", "multiple"), [(1, 1, 1), (3, 2, 1), (7, 1, 2), (40, 3, 1)])
def test_an_epoch_has_its_total_in_its_shares_pass_after_pass(shards, rows, multiple, shuffle, tiny):
    loader = Loader(mixed(), split(24, rows, multiple_of=multiple), shards=shards, shuffle=shuffle)
    assert goes_by_totals(loader)
    count, steps, finished = loader.step_count, [], Counter()
    for step in itertools.chain(loader.steps(), loader.steps()):
        steps += tokens_by_step([step])
        finished.update(steps[-1].tolist())
        if len(steps) % 11 == 0 or len(steps) == count:
            counted = np.bincount(np.concatenate(steps) // SOURCE, minlength=3).tolist()
            assert [consumed.tokens for consumed in loader.consumed().values()] == counted
            whole = sum(min(map(finished.__getitem__, one["input_ids"].tolist())) for one in SOURCES["c"])
            assert loader.consumed()["c"].examples == whole
    assert_pass_after_pass(steps)
    amounts = np.bincount(np.concatenate(steps[:count]) // SOURCE)
    np.testing.assert_allclose(amounts, [5400, 2700, 900], atol=1 if multiple == 1 else 50)


@pytest.mark.parametrize("multiple", [1, 2])
@pytest.mark.parametrize("data", [SOURCES["a"], infeed.mix(SOURCES)], ids=["one source", "mixture"])
def test_by_default_an_epoch_has_each_example_once(data, multiple, tiny):
    loader = Loader(data, split(multiple_of=multiple), shards=3, shuffle="blocks")
    sources = [data] if data is SOURCES["a"] else list(SOURCES.values())
    assert goes_by_totals(loader)
    for _ in range(3):
        found = list(loader.with_ids())
        assert sorted(np.concatenate(tokens_by_step([[one for _, one in found]]))) == sorted(
            tokens_of(infeed.concat(sources))
        )
        assert len({i for ids, _ in found for i in ids[ids >= 0]}) == sum(map(len, sources))  # The empty ones too.


@pytest.mark.parametrize("collate", [None, CausalLM(), CausalLM(count=False)], ids=["Arrays", "count", "no count"])
def test_ranks_that_plan_only_their_own_lanes_make_the_same_steps(collate, tiny):
    def over(shards):
        return Loader(mixed(), split(rows=2), shards=shards, collate=collate, shuffle="blocks")

    ranks, together = [over(Shards(6, rank=rank, world_size=3)) for rank in range(3)], over(6)
    batches = [batch for turn in zip(*(itertools.islice(rank, 40) for rank in ranks), strict=True) for batch in turn]
    assert_same_items(batches, list(itertools.islice(together, 120)))
    assert all(rank.state_dict() == together.state_dict() for rank in ranks)
    assert {(len(rank), rank.items_done, rank.steps_done) for rank in ranks} == {(len(together) // 3, 40, 20)}


def ramp(tokens):
    return {"a": max(0, 6000 - tokens), "b": 1 + tokens, "c": 2000 * (tokens > 4000)}


@pytest.mark.parametrize("by_totals", [True, False])
@pytest.mark.parametrize(
    "data", [SOURCES["a"], mixed(), infeed.mix(SOURCES, ramp, total=9000)], ids=["one", "mix", "ramp"]
)
def test_any_step_is_found_by_its_number(data, by_totals, tiny, monkeypatch):
    monkeypatch.setattr("infeed.feed.mixing.draws._MOST", 60)

    def make():
        return Loader(data, split(max_segments=None if by_totals else 24), shards=2, shuffle="blocks")

    loader, other = make(), make()
    loader.set_epoch(2)
    list(other), list(other)
    assert goes_by_totals(loader) == by_totals
    plan, count, expected = loader.plan, loader.step_count, list(other.with_ids())
    assert len(plan) == count == len(expected) // 2
    sources = list(SOURCES.values())
    for step in (count - 1, 3, count // 2, 0, 40):
        for shard, (ids, batch) in zip(plan[step], expected[2 * step :], strict=False):
            assert (shard.ids == ids).all()
            parts = zip(ids[ids >= 0].tolist(), shard.offsets[ids >= 0, 0], shard.sizes[ids >= 0, 0], strict=True)
            tokens = [t for i, at, n in parts for t in sources[i // 10**12][i % 10**12]["input_ids"][at : at + n]]
            assert tokens == batch["input_ids"][batch["input_ids"] > 0].tolist()
        loader = resumed(make(), loader)
        loader.seek(step)
        assert loader.steps_done == step
        assert_same_items(list(itertools.islice(loader, 1)), [expected[2 * step][1]])
    with pytest.raises(IndexError, match="no step"):
        plan[count]
    loader.seek(count)
    assert_same_items(list(loader), list(other))


@pytest.mark.parametrize("multiple", [1, 4])
@pytest.mark.parametrize("steps", [3, 20, 45])
def test_the_default_total_is_still_one_pass_after_other_settings_and_new_parts(steps, multiple, tiny):
    first = Loader(infeed.mix({"a": SOURCES["a"]}), split(32, multiple_of=2), shards=2, shuffle="blocks")
    before = tokens_by_step(itertools.islice(first.steps(), steps))
    grown = infeed.concat([SOURCES["a"], SOURCES["c"]])
    policy = split(96, multiple_of=multiple)
    second = resumed(Loader(infeed.mix({"a": grown}), policy, shards=3, shuffle="blocks"), first)
    assert goes_by_totals(second)
    assert sorted(np.concatenate(before + tokens_by_step(second.steps()))) == sorted(tokens_of(grown))


def test_a_schedule_is_followed(tiny):
    loader = Loader(infeed.mix(SOURCES, ramp, total=9000), split())
    numbers = np.concatenate(tokens_by_step(loader.steps())) // SOURCE
    assert len(numbers) == pytest.approx(9000, abs=50)
    assert (numbers[:3950] < 2).all()
    assert numbers[6100:].all()
    assert (numbers[:3000] == 1).mean() == pytest.approx(0.25, abs=0.02)


def test_a_trillion_tokens_are_counted_and_reached_without_a_walk():
    loader = Loader(mixed(total=10**12), split(32, 4), shards=3, shuffle="blocks")
    assert 10**12 / 384 < loader.step_count < 1.03 * 10**12 / 384
    loader.seek(loader.step_count - 5)
    before = sum(consumed.tokens for consumed in loader.consumed().values())
    assert before + sum(map(len, tokens_by_step(loader.steps()))) == 10**12
    loader.set_epoch(1000)
    assert [consumed.tokens for consumed in loader.consumed().values()] == pytest.approx([6e14, 3e14, 1e14], abs=2)


LEGS = st.tuples(
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 3), min_size=1),
    st.sampled_from(
        [split(9), split(), split(32, 3, multiple_of=2), split(max_segments=24), infeed.Dynamic(40, oversize="split")]
    ),
    st.integers(1, 5),
    st.sampled_from([True, "blocks"]),
    st.integers(0, 30),
    st.sets(st.integers(0, 199), max_size=3),
)


@settings(max_examples=25)
@given(st.lists(LEGS, min_size=2, max_size=4))
def test_any_change_at_a_resume_repeats_and_skips_nothing(tiny, legs):
    """The source "a" gains parts and loses examples. It is too large to come twice before it is whole."""
    parts = [infeed.load(table(0, lengths(5, 1600, 6)).slice(first, 400)) for first in range(0, 1600, 400)]
    steps, loader, gone = [], None, set()
    for leg, (weights, policy, shards, shuffle, count, bad) in enumerate(
        [*legs, (WEIGHTS, *legs[0][1:4], None, set())]
    ):
        gone |= bad
        sources = SOURCES | {"a": infeed.concat(parts[: 4 if count is None else leg + 1]).without(sorted(gone))}
        weights = weights if leg % 2 else dict.fromkeys("cba", 0) | weights
        if (
            "a" in weights
            and count
            and count * shards * 96 > 3000 - sum(np.count_nonzero(one < SOURCE) for one in steps)
        ):
            count = 1
        mixture = mixed(weights, 32_000, sources)
        loader, earlier = Loader(mixture, policy, shards=shards, shuffle=shuffle, seed=leg), loader
        loader = resumed(loader, earlier) if earlier else loader
        assert loader.steps_done == len(steps)
        steps += (new := tokens_by_step(itertools.islice(loader.steps(), count)))
        assert not np.isin(np.concatenate([[], *new]), [t for i in gone for t in parts[0][i]["input_ids"]]).any()
    assert_pass_after_pass([np.concatenate(steps)], sources)
    counted = np.bincount(np.concatenate(steps) // SOURCE, minlength=3).tolist()
    assert [loader.consumed()[name].tokens for name in "abc"] == counted
    assert sum(counted) == pytest.approx(32_000, abs=500)


@pytest.mark.parametrize("by_totals", [True, False])
@pytest.mark.parametrize(("shards", "rows"), [(1, 1), (2, 8), (17, 1), (64, 1), (500, 1)])
def test_new_shares_hold_over_any_300_rows_from_the_first(shards, rows, by_totals, monkeypatch):
    monkeypatch.setattr("infeed.sources.source._BLOCK_EXAMPLES", 256)
    sizes = [lengths(0, 20_000, 12), lengths(1, 9000, 4), np.full(200, 1280)]
    sources = {
        name: infeed.load(table(number, some)) for number, (name, some) in enumerate(zip("abc", sizes, strict=True))
    }
    policy = split(48, rows, max_segments=None if by_totals else 48)
    first = Loader(mixed(WEIGHTS, 400_000, sources), split(64, 4), shards=3, shuffle="blocks")
    list(itertools.islice(first.steps(), 50))
    for weights in ({"a": 0.78, "b": 0.02, "c": 0.2}, {"a": 0.5, "b": 0.5, "c": 0}):
        loader = resumed(Loader(mixed(weights, 300_000, sources), policy, shards=shards, shuffle="blocks"), first)
        tokens = np.concatenate([batch["input_ids"] for batch in itertools.islice(loader, 2000 // rows)])
        running = np.cumsum([[0] * 3, *(np.bincount(row[row > 0] // SOURCE, minlength=3) for row in tokens)], axis=0)
        spans = running[300:] - running[:-300]
        assert np.abs(spans / spans.sum(axis=1, keepdims=True) - list(weights.values())).max() < 0.03
        assert weights["c"] or not running[-1, 2]


@pytest.mark.parametrize(("book", "snippets", "total"), [(30_000, 30, 10**6), (3000, 10, 10**6), (9000, 3000, 90_000)])
def test_shares_hold_in_a_short_run_with_documents_of_many_rows(book, snippets, total, monkeypatch):
    monkeypatch.setattr("infeed.feed.mixing.supplier._SIZED", 10**9)
    sizes = {"a": lengths(0, 8000, 50), "b": lengths(1, 12, book, 0.3), "c": lengths(2, snippets, 40)}
    sources = {name: infeed.load(table(number, some)) for number, (name, some) in enumerate(sizes.items())}
    rows = [batch["input_ids"] for batch in itertools.islice(Loader(mixed(WEIGHTS, total, sources), split(64)), 3000)]
    running = np.cumsum([[0] * 3, *(np.bincount(row[row > 0] // SOURCE, minlength=3) for row in rows)], axis=0)
    spans = running[300:] - running[:-300]
    assert np.abs(spans / spans.sum(axis=1, keepdims=True) - list(WEIGHTS.values())).max() < 0.03


@pytest.mark.parametrize(("length", "median"), [(2048, 200), (2048, 700), (512, 30), (512, 900)])
@pytest.mark.parametrize("shards", [1, 64])
def test_rows_are_full_and_hardly_an_example_that_fits_is_cut(shards, length, median, monkeypatch):
    monkeypatch.setattr("infeed.sources.source._BLOCK_EXAMPLES", 256)
    sizes = 1 + lengths(0, 12_000_000 // median if median > 500 else 60_000, median)
    source = infeed.load(range(len(sizes)), sizes=sizes)
    plan = Loader(source, split(length, 16), shards=shards, shuffle="blocks").plan
    shards = [shard for step in plan for shard in step]
    pieces = np.bincount(np.concatenate([shard.ids[shard.ids >= 0] for shard in shards]))
    assert sum(shard.sizes.sum() for shard in shards) == sizes.sum()
    assert sizes.sum() / length / sum((shard.ids[:, 0] >= 0).sum() for shard in shards) > 0.99
    assert (pieces[sizes <= length] > 1).mean() < 0.01
    assert len({shard.ids.shape for shard in shards}) == 1


def test_a_dropped_last_step_is_not_counted_as_consumed(tiny):
    mixture = mixed()
    loader = Loader(mixture, split(rows=3), shards=7, remainder="drop")
    steps = list(loader.steps())
    assert all(batch["example_mask"].any(axis=1).all() for batch in steps[-1])
    counted = np.bincount(np.concatenate(tokens_by_step(steps)) // SOURCE).tolist()
    assert [consumed.tokens for consumed in loader.consumed().values()] == counted
    assert 0 < 9000 - sum(counted) < 7 * 3 * 24
    assert mixture.dropped > 0


def test_steps_from_before_a_change_cannot_be_gone_back_to():
    first = Loader(mixed(), split())
    list(itertools.islice(first, 30))
    loader = resumed(Loader(mixed(), split(48), shards=2), first)
    expected = list(itertools.islice(loader, 20))
    loader = resumed(Loader(mixed(), split(48), shards=2), loader)
    loader.seek(30)
    assert_same_items(list(itertools.islice(loader, 20)), expected)
    assert len(list(loader.plan)) == loader.step_count - 30 == len(loader) // 2
    with pytest.raises(ValueError, match="hold from step 30 on"):
        loader.seek(29)


@pytest.mark.parametrize("name", ["full shuffle", "blocks"])
def test_a_stored_state_resumes(name):
    """It holds no list of what was handed out, so this pins the line, the dealing and the packing.

    Its run took 19 steps of 3 shards under `split()`, and 19 more under `split(32, 2, multiple_of=2)`.
    """
    stored, sources = json.loads(FIXTURE.read_text())[name], SOURCES | {"a": SOURCES["a"].without([3, 77])}
    loader = Loader(mixed(total=14_000, sources=sources), infeed.Dynamic(40, oversize="split"))
    loader.load_state_dict(stored["state"])
    before = np.concatenate([np.arange(first, first + count) for first, count in stored["handed_out"]])
    assert_pass_after_pass([before, *tokens_by_step(loader.steps())], sources)
