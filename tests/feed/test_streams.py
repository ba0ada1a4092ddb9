import gc
import itertools
import json
import weakref
from pathlib import Path

import datasets
import numpy as np
import pytest
from corpora import all_tokens, assert_same_items, examples, heavy_tailed, name_of, policies, tokens_of
from feed.stored_runs import Resumable

import infeed

DATA = examples(heavy_tailed(400))


def over(policy, window=64, data=DATA, **options):
    return infeed.Loader(infeed.stream(lambda: iter(data), window=window), policy, **options)


@pytest.mark.parametrize("window", [1, 7, 100, 400, 1000])
@pytest.mark.parametrize("policy", policies(24, oversize="split"), ids=name_of)
def test_every_token_comes_once_in_each_epoch(policy, window):
    data = DATA[:60] if window == 1 else DATA
    loader = over(policy, window, data, shards=3)
    for epoch in range(2):
        assert loader.epoch == epoch
        batches = list(loader)
        assert len(batches) % 3 == 0
        assert sorted(tokens_of(batches)) == all_tokens(data)


def test_ids_are_positions_in_the_stream():
    for ids, batch in over(infeed.Pack(200), transform=lambda example, rng: example, workers=2).with_ids():
        assert (ids[ids >= 0] == batch["label"][ids >= 0]).all()


def test_a_stream_has_no_length():
    loader = over(infeed.Fixed(4))
    for call in (lambda: len(loader), lambda: len(infeed.stream(DATA)), lambda: loader.seek(0)):
        with pytest.raises(TypeError, match="length"):
            call()


def test_shapes_are_held_even_when_later_examples_are_longer():
    data = examples(np.sort(heavy_tailed(600)))
    for policy in (infeed.Buckets(400, shapes=3, max_length=200), infeed.Pack(200)):
        loader = over(policy, 100, data)
        known = [{key: spec.shape for key, spec in specs.items()} for specs in loader.specs()]
        assert len(known) <= 3
        assert all({key: array.shape for key, array in batch.items()} in known for batch in loader)


def test_an_example_that_fits_no_held_shape_is_named():
    with pytest.raises(ValueError, match=r"Example 150 has the size \[90\].*max_length"):
        list(over(infeed.Buckets(400, oversize="truncate"), 100, examples([8] * 150 + [90])))


def test_errors_name_the_position_in_the_stream():
    with pytest.raises(ValueError, match="Example 130: field 'input_ids' has a null"):
        list(over(infeed.Fixed(5), data=[*DATA[:130], {"input_ids": None, "label": 0}]))


def test_fields_keep_the_types_of_the_first_window():
    data = [{"input_ids": [1], "score": 0.5}] * 8 + [{"input_ids": [1], "score": 1}] * 8
    assert {batch["score"].dtype for batch in over(infeed.Fixed(2), 4, data)} == {np.dtype(np.float64)}


def test_an_endless_stream_holds_few_examples_and_delays_none_for_ever():
    class Example(dict):
        pass

    alive = []

    def endless():
        for position in itertools.count():
            example = Example(input_ids=np.ones(100 if position == 3 else 8, int))
            alive.append(weakref.ref(example))
            yield example

    loader = infeed.Loader(infeed.stream(endless, window=50), infeed.Buckets(None, [(4, 8), (4, 100)]))
    seen = np.concatenate([ids for ids, _ in itertools.islice(loader.with_ids(), 500)])
    gc.collect()
    assert sum(ref() is not None for ref in alive) < 400
    assert set(range(1000)) <= set(seen.tolist())


def test_leftovers_are_carried_so_fill_matches_the_full_plan():
    sizes = heavy_tailed(8000)
    for policy in (infeed.Pack(200, rows=4), infeed.Buckets(1600, 6, max_length=200)):
        cells = sum(batch["input_ids"].size for batch in over(policy, 1000, examples(sizes)))
        assert sizes.sum() / cells > infeed.plan(sizes, policy).report().fill - 0.02


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_ranks_stay_in_step(policy):
    ranks = [list(over(policy, shards=infeed.Shards(rank=rank, world_size=3))) for rank in range(3)]
    assert_same_items([batch for step in zip(*ranks, strict=True) for batch in step], list(over(policy, shards=3)))


def test_losses_are_counted():
    source = infeed.stream(DATA, window=64)
    batches = list(infeed.Loader(source, infeed.Fixed(7, max_length=30, oversize="drop"), remainder="drop"))
    assert all(batch["example_mask"].all() for batch in batches)
    assert source.dropped == len(DATA) - 7 * len(batches)
    source = infeed.stream(DATA, window=64)
    list(infeed.Loader(source, infeed.Pack(30, rows=3, oversize="truncate")))
    assert source.truncated == sum(len(example["input_ids"]) > 30 for example in DATA)


@pytest.mark.parametrize("policy", policies(64, oversize="split"), ids=name_of)
def test_a_restore_at_any_step_continues_bit_for_bit(policy):
    loader, batches, states = over(policy, 40, DATA[:130]), [], []
    for _ in range(2):
        states.append(loader.state_dict()) if not states else None
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    for k, state in enumerate(states[:-1]):
        resumed = over(policy, 40, DATA[:130])
        resumed.load_state_dict(state)
        rest = [batch for _ in range(2 - resumed.epoch) for batch in resumed]
        assert_same_items(rest, batches[k:])


def test_a_restore_with_other_settings_still_gives_each_token_once():
    first, second, third = policies(32, oversize="split")[1:]
    loader = over(first, shards=2)
    batches = list(itertools.islice(loader, 60))
    for policy, window, shards, count in ((second, 50, 3, 45), (third, 90, 1, None)):
        state, loader = loader.state_dict(), over(policy, window, shards=shards)
        loader.load_state_dict(state)
        batches += itertools.islice(loader, count)
    assert sorted(tokens_of(batches)) == all_tokens(DATA)


def test_the_iterables_own_state_spares_the_replay():
    iterable = Resumable(DATA)
    loader, resumed = (
        infeed.Loader(infeed.stream(it, window=50), infeed.Fixed(5)) for it in (Resumable(DATA), iterable)
    )
    list(itertools.islice(loader, 53))
    resumed.load_state_dict(loader.state_dict())
    assert_same_items(list(resumed), list(loader))
    assert min(iterable.read) == 250
    assert sorted(tokens_of(resumed)) == all_tokens(DATA)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_resumes_exactly_even_with_a_shuffle_buffer(shuffled):
    def make():
        texts = datasets.Dataset.from_dict({"text": [f"{i}" * (1 + i % 7) for i in range(300)]})
        iterable = texts.to_iterable_dataset(3)
        iterable = iterable.shuffle(seed=1, buffer_size=20) if shuffled else iterable
        return infeed.Loader(infeed.stream(iterable, window=40, tokenizer="bytes"), infeed.Pack(64))

    loader, resumed = make(), make()
    list(itertools.islice(loader, 25))
    resumed.load_state_dict(loader.state_dict())
    for _ in range(2):
        assert_same_items(list(resumed), list(loader))


def test_a_state_for_another_stream_is_refused_and_changes_nothing():
    other, loader = over(infeed.Fixed(4), data=DATA[::-1]), over(infeed.Fixed(4))
    next(iter(other))
    batches = list(itertools.islice(loader, 20))
    with pytest.raises(ValueError, match="other data"):
        loader.load_state_dict(other.state_dict())
    assert_same_items([*batches, *loader], list(over(infeed.Fixed(4))))


def test_a_failing_stream_never_looks_finished():
    failures = [OSError("connection lost")] * 2

    def flaky():
        for position, example in enumerate(DATA):
            if position == 150 and failures:
                raise failures.pop()
            yield example

    iterator, batches = iter(infeed.Loader(infeed.stream(flaky, window=64), infeed.Fixed(4))), []
    for _ in range(2):
        with pytest.raises(OSError, match="connection lost"):
            batches.extend(iterator)
    assert sorted(tokens_of([*batches, *iterator])) == all_tokens(DATA)


def test_a_used_up_generator_is_an_error_not_an_empty_epoch():
    loader = infeed.Loader(infeed.stream(example for example in DATA), infeed.Fixed(4))
    assert sorted(tokens_of([next(iter(loader)), *loader])) == all_tokens(DATA)
    with pytest.raises(RuntimeError, match="cannot start again"):
        list(loader)
    with pytest.raises(ValueError, match="no examples"):
        list(over(infeed.Fixed(4), data=[]))


def test_a_version_1_state_opens():
    fixture = json.loads((Path(__file__).parents[1] / "fixtures" / "stream_state_v1.json").read_text())
    loader = over(infeed.Pack(16, rows=2, oversize="split"), 20, examples(fixture["sizes"]))
    loader.load_state_dict(fixture["state"])
    assert sorted(fixture["tokens_before"] + tokens_of(loader)) == all_tokens(examples(fixture["sizes"]))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "There are no examples"),
        (examples([3] * 9), {"remainder": "drop"}, "9 examples do not fill one step"),
        (examples([30] * 9), {}, "All 9 examples are too large"),
    ],
)
def test_an_epoch_without_a_step_says_why(data, options, message):
    with pytest.raises(ValueError, match=message):
        list(over(infeed.Fixed(10, max_length=8, oversize="drop"), 4, data, **options))


def test_a_url_is_refused_without_its_password():
    with pytest.raises(TypeError, match=r"bucket.*infeed\.load") as raised:
        infeed.stream("memory://me:hunter2@bucket/data?token=hunter2")
    assert "hunter2" not in str(raised.value)


def test_a_generator_that_was_only_looked_at_can_still_be_restored():
    loader, resumed = (infeed.Loader(infeed.stream(iter(DATA), window=50), infeed.Pack(200)) for _ in "ab")
    list(itertools.islice(loader, 20))
    resumed.specs()
    resumed.load_state_dict(loader.state_dict())
    assert_same_items(list(resumed), list(loader))


def _batches_of_a_function(sizes, policy, **options):
    records = [{"input_ids": [number] * size} for number, size in enumerate(sizes)]
    loader = infeed.Loader(infeed.stream(records, window=24), policy, collate=list, shards=4, **options)
    steps = [[[one["input_ids"][0] for one in batch] for batch in step] for step in loader.steps()]
    assert all(step and len(step) % 4 == 0 and all(step) for step in steps)
    batches = [batch for step in steps for batch in step]
    assert sorted(number for batch in batches for number in batch) == list(range(len(sizes)))
    return batches


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", range(72, 80))
def test_a_collate_function_gets_a_streams_last_step_within_the_budget(count):
    sizes = [4 if number % 4 == 0 else 30 for number in range(count)]
    for batch in _batches_of_a_function(sizes, infeed.Dynamic(32)):
        assert len(batch) * max(sizes[number] for number in batch) <= 32


@pytest.mark.parametrize("per_step", [None, 8])
@pytest.mark.parametrize("policy", [infeed.Fixed(1), infeed.Dynamic(32), infeed.Pack(32)], ids=repr)
@pytest.mark.parametrize("count", [7, 73, 75])
def test_examples_that_make_no_last_step_for_a_collate_function_join_other_batches(count, policy, per_step):
    with pytest.warns(UserWarning, match="join other batches"):
        batches = _batches_of_a_function([30] * count, policy, per_step=per_step)
    assert sorted(map(len, batches))[::-1] == [2] * (count % 4) + [1] * (len(batches) - count % 4)
