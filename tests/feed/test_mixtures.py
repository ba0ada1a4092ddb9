import itertools
import json
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from corpora import OnDemand, assert_same_items, heavy_tailed, name_of, policies
from feed.stored_runs import Resumable
from hypothesis import given, settings
from hypothesis import strategies as st

import infeed
from infeed import CausalLM, Fixed, Loader, Pack, Shards

pytestmark = pytest.mark.filterwarnings("ignore:An epoch will repeat")


def rows(number, sizes):
    """A token tells its source, its example and its place there."""
    return [{"input_ids": number * 10**8 + i * 1000 + 1 + np.arange(size)} for i, size in enumerate(sizes)]


SIZES = {"a": 1 + heavy_tailed(300, 1, 60), "b": 1 + heavy_tailed(70, 2, 9), "c": 20 + heavy_tailed(40, 3, 40)}
ROWS = {name: rows(number, sizes) for number, (name, sizes) in enumerate(SIZES.items())}
SOURCES = {name: infeed.load(some) for name, some in ROWS.items()}
WEIGHTS = {"a": 0.6, "b": 0.3, "c": 0.1}


def mixed(weights=WEIGHTS, total=12_000, **options):
    return infeed.mix({name: SOURCES[name] for name in weights}, weights, total=total, **options)


def tokens_by_step(steps):
    return [np.concatenate([batch["input_ids"][batch["input_ids"] > 0] for batch in step]) for step in steps]


def shares_of(tokens):
    return np.bincount(np.concatenate(tokens) // 10**8, minlength=3) / sum(map(len, tokens))


def assert_pass_after_pass(steps, slack=0):
    """After any step, each source's tokens have all come equally often, or some once more."""
    counts = Counter()
    every = [np.concatenate([row["input_ids"] for row in some]).tolist() for some in ROWS.values()]
    for number, tokens in enumerate(steps, 1):
        counts.update(tokens.tolist())
        for own in every if not slack or number == len(steps) else ():
            assert max(map(counts.__getitem__, own)) - min(map(counts.__getitem__, own)) <= 1


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("policy", policies(64), ids=name_of)
def test_shares_are_met_and_no_example_repeats_before_its_pass_ends(policy, shards):
    loader = Loader(mixed(), policy, shards=shards)
    length, first = len(loader), tokens_by_step(loader.steps())
    assert (length, loader.epoch) == (shards * len(first), 1)
    assert abs(sum(map(len, first)) - 12_000) < 60
    np.testing.assert_allclose(shares_of(first), [0.6, 0.3, 0.1], atol=0.003)
    both = first + tokens_by_step(loader.steps())
    assert_pass_after_pass(both)
    counted = np.bincount(np.concatenate(both) // 10**8).tolist()
    assert [consumed.tokens for consumed in loader.consumed().values()] == counted


def test_packed_rows_are_full_and_any_thousand_have_the_shares():
    rng = np.random.default_rng(0)
    sizes = [
        np.minimum(rng.lognormal(mean, 1, count), 256).astype(int)
        for mean, count in ((4, 9000), (3, 20_000), (1, 9000))
    ]
    sources = {name: infeed.load(range(len(some)), sizes=some) for name, some in zip("abc", sizes, strict=True)}
    mixture = infeed.mix(sources, WEIGHTS, total=2_000_000)
    loader, amounts = Loader(mixture, Pack(256), collate=len, shards=1), []
    for ids, _ in loader.with_ids():
        numbers, indices = mixture.origin(ids)
        amounts.append([sizes[number][indices[numbers == number]].sum() for number in range(3)])
    running = np.cumsum(amounts, axis=0)
    spans = running[1000:] - running[:-1000]
    assert running[-1].sum() / 256 / len(amounts) > 0.995
    assert np.abs(running[-1] / running[-1].sum() - [0.6, 0.3, 0.1]).max() < 0.001
    assert np.abs(spans / spans.sum(axis=1, keepdims=True) - [0.6, 0.3, 0.1]).max() < 0.01


@pytest.mark.parametrize("by", ["tokens", "examples"])
@pytest.mark.parametrize("oversize", ["split", "truncate", "drop"])
def test_by_default_an_epoch_has_each_example_once(by, oversize):
    loader = Loader(infeed.mix(SOURCES, by=by), Pack(32, oversize=oversize))
    alone = sorted(
        np.concatenate(tokens_by_step(Loader(infeed.concat(SOURCES.values()), Pack(32, oversize=oversize)).steps()))
    )
    for _ in range(2):
        assert sorted(np.concatenate(tokens_by_step(loader.steps()))) == alone


def test_by_examples_an_epoch_has_just_the_total_and_a_field_tells_the_source():
    batches = list(Loader(mixed(total=1001, by="examples", field="source"), Fixed(7)))
    numbers = np.concatenate([batch["source"][batch["example_mask"]] for batch in batches])
    assert len(numbers) == 1001
    np.testing.assert_allclose(np.bincount(numbers), [600.6, 300.3, 100.1], atol=1)
    assert all((batch["input_ids"][:, 0] // 10**8 == batch["source"]).all() for batch in batches)
    assert all(batch["example_mask"].all() for batch in batches)


def test_a_schedule_is_followed_across_epochs():
    def weights(done):
        return {"a": 1, "b": 0, "c": 0} if done < 3000 else {"a": max(0, 9000 - done), "b": done - 3000, "c": 0}

    loader = Loader(infeed.mix(SOURCES, weights, total=6000), Pack(64))
    numbers = np.concatenate(tokens_by_step([*loader.steps(), *loader.steps()])) // 10**8
    assert not numbers[:2900].any()
    assert numbers[9100:].all()
    assert numbers[3000:6000].mean() == pytest.approx(0.25, abs=0.03)
    assert numbers.mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("policy", policies(24, oversize="split"), ids=name_of)
def test_a_restore_at_any_step_continues_bit_for_bit(policy, shuffle):
    def make():
        return Loader(mixed(total=2500), policy, shards=2, shuffle=shuffle)

    loader, steps, states, lengths = make(), [], [], []
    for step in itertools.chain([[]], loader.steps(), loader.steps()):
        steps.append(step)
        states.append(json.loads(json.dumps(loader.state_dict())))
        lengths.append((len(loader), loader.items_done, loader.consumed()))
    for count in range(0, len(states) - 1, 5):
        resumed = make()
        resumed.load_state_dict(states[count])
        assert (len(resumed), resumed.items_done, resumed.consumed()) == lengths[count]
        assert resumed.state_dict() == states[count]
        assert_same_items(
            [batch for _ in range(2 - resumed.epoch) for batch in resumed], [*itertools.chain(*steps[count + 1 :])]
        )


LEGS = st.tuples(
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 3), min_size=1),
    st.sampled_from([policy for length in (9, 24) for policy in policies(length, oversize="split")]),
    st.integers(1, 3),
    st.sampled_from([True, "blocks"]),
    st.integers(0, 40),
)


@settings(max_examples=25)
@given(st.lists(LEGS, min_size=2, max_size=4))
def test_any_change_at_a_resume_repeats_and_skips_nothing(legs):
    steps, state = [], None
    for leg, (weights, policy, shards, shuffle, count) in enumerate([*legs, (WEIGHTS, *legs[0][1:4], None)]):
        # In every other leg, the sources without a weight are taken out.
        mixture = mixed(weights if leg % 2 else dict.fromkeys("cba", 0) | weights, total=9000)
        loader = Loader(mixture, policy, shards=shards, shuffle=shuffle, seed=leg)
        if state:
            loader.load_state_dict(state)
        steps += itertools.islice(loader.steps(), count)
        state = json.loads(json.dumps(loader.state_dict()))
    tokens = tokens_by_step(steps)
    assert_pass_after_pass(tokens, slack=1)
    counted = np.bincount(np.concatenate(tokens) // 10**8, minlength=3).tolist()
    assert [loader.consumed()[name].tokens for name in "abc"] == counted


def test_new_weights_hold_at_once_and_a_source_that_comes_back_goes_on_from_where_it_was():
    steps, state = [], None
    for weights, expected in (({"a": 1, "b": 1}, [0.5, 0.5, 0]), ({"c": 1, "a": 3}, [0.75, 0, 0.25]), (WEIGHTS, None)):
        loader = Loader(mixed(weights, total=50_000), Pack(64), shards=2)
        if state:
            loader.load_state_dict(state)
        steps += tokens_by_step(itertools.islice(loader.steps(), 33))
        state = loader.state_dict()
        np.testing.assert_allclose(shares_of(steps[-33:]), expected or [0.6, 0.3, 0.1], atol=0.04)
    assert_pass_after_pass(steps)
    assert abs(sum(map(len, steps + tokens_by_step(loader.steps()))) - 50_000) < 100


def test_a_source_whose_data_has_changed_is_named_and_nothing_moves():
    loader = Loader(mixed(), Pack(64))
    next(iter(loader))
    other = Loader(infeed.mix(SOURCES | {"b": SOURCES["b"][::-1]}, WEIGHTS, total=12_000), Pack(64))
    before = other.state_dict()
    with pytest.raises(ValueError, match="the source 'b' has changed"):
        other.load_state_dict(loader.state_dict())
    assert other.state_dict() == before


def test_set_epoch_goes_where_the_run_would_have_come():
    run, jumped = (Loader(mixed(total=3000), Pack(64)) for _ in "ab")
    epochs = [list(run) for _ in range(3)]
    for epoch in (2, 0, 1):
        jumped.set_epoch(epoch)
        assert_same_items(list(itertools.islice(jumped, 20)), epochs[epoch][:20])


@pytest.mark.parametrize("policy", policies(64), ids=name_of)
def test_ranks_stay_in_step_and_per_step_holds(policy):
    ranks = [list(Loader(mixed(total=4000), policy, shards=Shards(rank=rank, world_size=2))) for rank in range(2)]
    together = list(Loader(mixed(total=4000), policy, shards=2))
    assert_same_items([batch for step in zip(*ranks, strict=True) for batch in step], together)
    loader = Loader(mixed(total=4000), policy, per_step=16, shards=2)
    count, steps = loader.step_count, list(loader.steps())
    assert {sum(batch["example_mask"].sum() for batch in step) for step in steps[:-1]} == {16}
    assert len(steps) == count
    assert_pass_after_pass(tokens_by_step(steps))


def test_streams_and_data_read_on_demand_mix_and_resume():
    def make():
        sources = {
            "a": infeed.stream(lambda: iter(ROWS["a"]), window=50),
            "b": infeed.stream(ROWS["b"]),
            "c": OnDemand(ROWS["c"]),
        }
        return Loader(infeed.mix(sources, WEIGHTS), Pack(64, rows=2))

    loader, resumed = make(), make()
    steps = list(itertools.islice(loader.steps(), 90))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    rest = list(itertools.islice(resumed.steps(), 60))
    assert_same_items([*itertools.chain(*rest)], list(itertools.islice(loader, 60)))
    assert_pass_after_pass(tokens_by_step(steps + rest))
    np.testing.assert_allclose(shares_of(tokens_by_step(steps + rest)), [0.6, 0.3, 0.1], atol=0.01)
    with pytest.raises(TypeError, match="length"):
        len(loader)


def test_each_source_keeps_its_targets_and_a_repeated_example_gets_fresh_randomness():
    pairs = infeed.load([{"prompt": "qq", "response": "aa"}] * 3, tokenizer="bytes")
    mixture = infeed.mix({"pairs": pairs, "texts": infeed.load(["ttt"] * 5, tokenizer="bytes")}, total=270)
    options = {"collate": CausalLM(keep="noise"), "transform": lambda e, rng: e | {"noise": rng.random()}, "shards": 2}
    batches = list(Loader(mixture, Pack(8), **options))
    assert Counter(chr(t) for batch in batches for t in batch["labels"].ravel() if t > 0) == {"a": 60, "t": 100}
    assert len({noise for batch in batches for noise in batch["noise"].ravel() if noise}) == 80


def test_graphs_mix_with_their_spare_node():
    rings = [{"x": np.ones((n, 1)), "edges": [[i, (i + 1) % n] for i in range(n)]} for n in range(2, 30)]
    loader = Loader(
        infeed.mix({"a": rings, "b": rings[:9]}, by="examples"), Pack((64, 64), max_segments=4), collate=infeed.Graphs()
    )
    assert sum(batch["graph_mask"].sum() for batch in loader) == 37


def test_many_repeats_are_warned_of_with_their_number():
    with warnings.catch_warnings(action="error"):
        Loader(mixed({"a": 1, "c": 0}), Pack(64))
        with pytest.raises(UserWarning, match=rf"'b' {12_000 * 0.3 / SIZES['b'].sum():.1f} times"):
            Loader(mixed(), Pack(64))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: infeed.mix([SOURCES["a"]]), "dict of sources"),
        (lambda: infeed.mix(SOURCES, {"a": 1}), r"differs in \['b', 'c'\]"),
        (lambda: mixed({"a": -1}), "weight -1"),
        (lambda: mixed({"a": float("nan")}), "weight nan"),
        (lambda: mixed({"a": 0}), "0 for every source"),
        (lambda: mixed(total=0), "total must be at least 1"),
        (lambda: mixed(by="rows"), "by must be"),
        (lambda: infeed.mix({"a": infeed.stream(ROWS["a"])}), "Give mix the weights"),
        (lambda: infeed.mix({"a": SOURCES["a"][:0]}), "'a' has no examples"),
        (lambda: infeed.mix(SOURCES | {"d": [{"audio": [1]}]}), "dimensions of 'd'"),
        (lambda: Loader(mixed(), Pack(30)), r"Example \d+ of the source 'a' .* too large"),
        (
            lambda: Loader(infeed.mix({"s": infeed.stream([]), "c": SOURCES["c"]}, {"s": 1, "c": 1}), Pack(30)),
            r"Example \d+ of the source 'c' .* too large",
        ),
        (lambda: Loader(mixed(), Pack(64)).set_epoch(10**17), "cannot count"),
        (lambda: Loader(mixed(), Pack(10, oversize="drop")), "No tokens of the source 'c' fit"),
        (lambda: Loader(mixed(), Pack(64)).map(len), "not a mixture"),
        (lambda: Loader(SOURCES["a"], Pack(64)).consumed(), "infeed.mix"),
        (lambda: Loader(SOURCES["a"], Pack(64), shuffle="block"), "shuffle must be"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("policy", [Pack(64, 2), Fixed(7)], ids=name_of)
@pytest.mark.parametrize("kind", ["mixture", "blocks"])
def test_a_stored_state_of_version_1_resumes(kind, policy):
    """It holds positions, so this also pins the order of a pass and the blocks of data in memory."""
    fixture = json.loads((Path(__file__).parents[1] / "fixtures" / "mixture_states_v1.json").read_text())[kind]
    loader = Loader(stored_kinds()[kind], policy, shuffle="blocks")
    loader.load_state_dict(fixture["state"])
    ids = [*fixture["ids_before"], *(i for ids, _ in loader.with_ids() for i in ids[ids >= 0].tolist())]
    assert sorted(ids) == fixture["ids"]


def stored_kinds():
    few, many = (infeed.load([[1] * (1 + i % 40) for i in range(count)]) for count in (150, 300))
    blocks = infeed.concat([many[first : first + 30] for first in range(0, 300, 30)])
    return {"mixture": infeed.mix({"few": few, "many": blocks}, {"few": 1, "many": 1}, total=4000), "blocks": blocks}


@pytest.mark.parametrize("kind", ["mixture", "blocks"])
def test_a_state_is_plain_enough_for_torch_to_load(kind, tmp_path):
    import torch

    loader = Loader(stored_kinds()[kind], Pack(64), shuffle="blocks")
    for _ in itertools.islice(loader, 3):
        pass
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == loader.state_dict()


def test_windows_that_join_the_same_sources_share_what_is_known_of_their_blocks():
    def joined(names, ids):
        return infeed.concat([SOURCES[name].select(ids) for name in names]).columns_of(None)

    first, second, other = joined("ab", [0, 1]), joined("ab", [5]), joined("ba", [5])
    assert first.columns["input_ids"].values is second.columns["input_ids"].values
    assert [table.example(0)["input_ids"][0] for table in (first, second, other)] == [1, 5001, 10**8 + 5001]


def books_and_pages(weight, total=60_000):
    sources = {
        "pages": [{"input_ids": [1] * (3 + i % 11)} for i in range(6000)],
        "books": [{"input_ids": [2] * 400}] * 90,
    }
    return infeed.mix(sources, {"pages": 1 - weight, "books": weight}, total=total)


@pytest.mark.parametrize(
    ("weight", "total", "length"), [(0.3, 70_000, 16), (0.1, 60_000, 16), (0, 50_000, 16), (0.3, 60_000, 48)]
)
def test_amid_split_documents_new_shares_hold_at_once_and_the_epoch_keeps_its_total(weight, total, length):
    first = Loader(books_and_pages(0.3), Pack(16, rows=8, oversize="split"))
    before = np.concatenate(tokens_by_step(itertools.islice(first.steps(), 60)))
    second = Loader(books_and_pages(weight, total), Pack(length, rows=8, oversize="split"))
    second.load_state_dict(first.state_dict())
    assert second.consumed() == first.consumed()
    after = tokens_by_step(second.steps())
    assert (np.concatenate(after[:40]) == 2).mean() == pytest.approx(weight, abs=0.04 if weight else 0)
    assert len(before) + sum(map(len, after)) == pytest.approx(total, abs=210)
    assert second.consumed()["books"].tokens == (np.concatenate([before, *after]) == 2).sum()


@pytest.mark.parametrize("lengths", [(8, 40), (40, 8)])
def test_consumed_counts_what_was_handed_out_whatever_is_truncated_later(lengths):
    first, second = (Loader(mixed(), Pack(length, oversize="truncate")) for length in lengths)
    steps = list(itertools.islice(first.steps(), 50))
    second.load_state_dict(first.state_dict())
    for more in (0, 70):
        steps += itertools.islice(second.steps(), more)
        counted = np.bincount(np.concatenate(tokens_by_step(steps)) // 10**8).tolist()
        assert [consumed.tokens for consumed in second.consumed().values()] == counted


@pytest.mark.parametrize("per_step", [None, 5])
@pytest.mark.parametrize("policy", policies(12, oversize="split"), ids=name_of)
def test_no_part_of_a_split_example_repeats_before_its_pass_ends(policy, per_step):
    loader = Loader(mixed({"a": 1, "c": 2}, total=300, by="examples"), policy, per_step=per_step)
    assert_pass_after_pass(tokens_by_step([*loader.steps(), *loader.steps()]))


@pytest.mark.parametrize("remainder", ["pad", "drop"])
@pytest.mark.parametrize("total", [5000, 5900, 7100])
def test_a_collate_function_gets_examples_in_every_batch_of_the_epoch(total, remainder):
    loader = Loader(mixed(total=total), infeed.Dynamic(200), shards=7, collate=len, remainder=remainder)
    assert min(counts := list(loader)) > 0
    assert sum(counts) == sum(consumed.examples for consumed in loader.consumed().values())


def test_a_mixture_that_begins_with_a_dataset_can_be_truncated():
    mixture = infeed.mix({"a": OnDemand(ROWS["a"]), "b": SOURCES["b"]})
    tokens = tokens_by_step(Loader(mixture, Pack(8, oversize="truncate"), collate=CausalLM()).steps())
    assert sum(map(len, tokens)) == np.minimum(np.append(SIZES["a"], SIZES["b"]), 8).sum()


@pytest.mark.parametrize("options", [{"total": 3000}, {"total": 101, "by": "examples"}])
@pytest.mark.parametrize("oversize", ["split", "drop"])
def test_set_epoch_leaps_to_where_the_run_would_have_come(oversize, options):
    run, leaping = (Loader(mixed(**options), Pack(40, rows=4, oversize=oversize)) for _ in "ab")
    for _ in range(9):
        list(run)
    leaping.set_epoch(9)
    assert leaping.consumed() == run.consumed()
    assert_same_items(list(leaping), list(run))
    leaping.set_epoch(10**9)
    list(leaping)
    amounts = [getattr(consumed, options.get("by", "tokens")) for consumed in leaping.consumed().values()]
    np.testing.assert_allclose(amounts, np.array([0.6, 0.3, 0.1]) * options["total"] * (10**9 + 1), atol=60, rtol=0)


def test_the_passes_of_many_sources_end_in_few_windows():
    sources = {f"s{i}": infeed.load(np.ones((100 + i, 4), np.int32)) for i in range(100)}
    loader = Loader(infeed.mix(sources, dict.fromkeys(sources, 1)), Pack(256, rows=4))
    assert len({loader.plan.fingerprint for _ in loader if loader.epoch == 0}) < 10
    assert {consumed.examples for consumed in loader.consumed().values()} <= {149, 150}


def test_a_stream_resumes_by_its_own_state_and_its_passes_do_not_grow_the_state():
    def make(iterable):
        sources = {"a": SOURCES["a"], "b": infeed.stream(iterable, window=10)}
        return Loader(infeed.mix(sources, {"a": 1, "b": 1}), Pack(64))

    loader, sizes = make(Resumable(ROWS["b"])), []
    for steps in (30, 600):
        list(itertools.islice(loader, steps))
        sizes.append(len(json.dumps(loader.state_dict())))
    assert sizes[1] < 1.2 * sizes[0]
    while loader.consumed()["b"].examples % 70 < 55:
        next(iter(loader))
    resumed = make(iterable := Resumable(ROWS["b"]))
    resumed.load_state_dict(loader.state_dict())
    assert iterable.read[0] > 0
    assert_same_items(list(itertools.islice(resumed, 30)), list(itertools.islice(loader, 30)))


def test_an_error_in_a_stream_names_the_source_and_the_index():
    broken = infeed.stream([*ROWS["b"][:23], {"input_ids": None}], window=10)
    with pytest.raises(ValueError, match="Example 23 of the source 'b'"):
        list(Loader(infeed.mix({"a": SOURCES["a"], "b": broken}, {"a": 1, "b": 1}), Pack(64)))


def test_examples_that_are_too_few_for_the_last_batches_of_a_collate_function_open_the_next_epoch():
    loader = Loader(mixed({"c": 1}, total=103, by="examples"), Fixed(1), shards=4, collate=len)
    assert [sum(loader) for _ in range(4)] == [100, 104, 104, 104]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("is_mixed", [True, False])
def test_the_steps_of_later_epochs_are_counted_without_moving(is_mixed, shuffle):
    data = [{"input_ids": [1] * (1 + n * n % 37)} for n in range(150)]
    data = infeed.mix({"a": data, "b": data[:9]}, lambda n: {"a": 2000, "b": n}, total=1000) if is_mixed else data
    loader = infeed.Loader(data, infeed.Dynamic(80), collate=list, shards=2, shuffle=shuffle)
    next(loader.steps())
    state, counts = loader.state_dict(), list(itertools.islice(loader.step_counts(), 4))
    assert loader.state_dict() == state
    assert [len(list(loader.steps())) + (epoch == 0) for epoch in range(4)] == counts
