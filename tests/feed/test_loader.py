import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pytest
from corpora import all_tokens, assert_same_items, examples, heavy_tailed, name_of, policies, tokens_of

import infeed
from infeed import Fixed, Loader, Pack

SIZES = heavy_tailed(120)
DATA = examples(SIZES)


def failing_at(label, error):
    def transform(example, rng):
        if example["label"] == label:
            raise error
        return example

    return transform


def noisy(example, rng):
    return example | {"noise": rng.random()}


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_output_is_the_same_for_any_prefetch_and_workers(policy):
    for transform in (None, noisy):
        expected = list(Loader(DATA, policy, transform=transform, prefetch=0))
        for prefetch, workers in ((1, 0), (8, 0), (0, 3), (2, 1), (2, 7)):
            assert_same_items(
                list(Loader(DATA, policy, transform=transform, prefetch=prefetch, workers=workers)), expected
            )


@pytest.mark.parametrize(("count", "width"), [(600, 512), (20_000, 1)], ids=["large", "small"])
def test_batches_made_on_two_threads_come_in_order(count, width, our_threads):
    data = infeed.load([{"audio": np.full((n, width), i, np.float32)} for i, n in enumerate(heavy_tailed(count))])
    two, one = (Loader(data, Pack(256), prefetch=prefetch) for prefetch in (2, 0))
    for _ in range(3):  # Later epochs start with long runs.
        assert_same_items(list(two), list(one))
    assert not our_threads()


@pytest.mark.parametrize("bad", [0, 1, 40, 700, 1499])
def test_an_error_on_either_thread_comes_in_its_turn_and_nothing_is_skipped(bad, our_threads):
    graphs = [{"x": [i, i], "edges": [[0, 2 if i == bad else 1]]} for i in range(1500)]
    loader, seen = Loader(graphs, Fixed(1), collate=infeed.Graphs(), shuffle=False), []
    batches = iter(loader)
    while len(seen) < bad:  # A run fails as a whole, but each new try begins with a single batch.
        with suppress(ValueError):
            seen.append(next(batches)["x"][0])
    assert seen == list(range(bad))
    for _ in range(2):
        with pytest.raises(ValueError, match=f"Example {bad} has 2 nodes"):
            next(batches)
    assert not our_threads()


def test_a_transforms_randomness_depends_on_seed_epoch_and_id_alone():
    def noise(policy, seed=0, epoch=0):
        loader = Loader(DATA, policy, transform=noisy, seed=seed)
        loader.set_epoch(epoch)
        return loader.map(lambda batch: batch["noise"]) if not epoch else [n for i in loader for n in i["noise"]]

    assert noise(Fixed(4)) == noise(Pack(200))
    assert len({*noise(Fixed(4)), *noise(Fixed(4), seed=1), *noise(Fixed(4), epoch=1)}) == 3 * len(DATA)


@pytest.mark.parametrize("sizes", [None, SIZES])
def test_a_transform_that_works_in_place_does_not_change_the_data(sizes):
    def negate(example, rng):
        example["input_ids"] *= -1
        return example

    loader = Loader(infeed.load(examples(SIZES), sizes=sizes), Fixed(4), transform=negate)
    assert sorted(tokens_of(loader)) == sorted(tokens_of(loader)) == sorted(-token for token in all_tokens(DATA))


def test_a_transform_can_read_what_the_sizes_describe():
    source = infeed.load([{"path": f"{n}.wav"} for n in (3, 1)], sizes={"audio": [4, 4]})
    (batch,) = Loader(source, Fixed(2), shuffle=False, transform=lambda e, _: {"audio": np.ones(int(e["path"][0]))})
    assert batch["audio_mask"].sum(axis=1).tolist() == [3, 1]


def test_empty_lists_in_the_first_batch_do_not_decide_the_types():
    source = infeed.load([{"edges": []}, {"edges": [[0.5, 1]]}], sizes=[0, 1])
    assert [(i["edges"].shape, i["edges"].dtype) for i in Loader(source, Fixed(1), shuffle=False)] == [
        ((1, 1, 2), float)
    ] * 2


def test_batches_are_the_callers_to_keep_and_change():
    loader, kept = Loader(DATA, Fixed(4), shuffle=False), []
    for batch in loader:
        kept.append({key: array.copy() for key, array in batch.items()})
        for array in batch.values():
            array[...] = 1
    assert_same_items(list(loader), kept)


def test_the_epoch_rolls_with_its_last_batch_and_a_break_keeps_the_place(our_threads):
    loader = Loader(DATA, Fixed(4))
    first = list(itertools.islice(loader, 7))
    loader.set_epoch(0)
    first += itertools.islice(loader, len(loader) - 7)
    assert loader.epoch == 1
    assert not our_threads()
    assert sorted(tokens_of(first)) == all_tokens(DATA)
    assert tokens_of(loader) != tokens_of(first)
    loader.set_epoch(0)
    assert_same_items(list(loader), first)


def test_a_pickled_loader_goes_on_from_the_same_place():
    iterator = iter(loader := Loader(DATA, Pack(200)))
    next(iterator)
    assert_same_items(list(pickle.loads(pickle.dumps(loader))), list(iterator))


def test_seek_goes_to_a_step():
    loader = Loader(DATA, Fixed(4), shards=2)
    expected = list(Loader(DATA, Fixed(4), shards=2))
    loader.seek(5)
    assert_same_items(list(loader), expected[10:])
    loader.seek(len(loader.plan))
    assert loader.epoch == 2
    with pytest.raises(ValueError, match="no step 99"):
        loader.seek(99)


@pytest.mark.parametrize("move", [lambda x: x.seek(0), lambda x: x.set_epoch(3), Loader.close, lambda x: next(iter(x))])
def test_an_iterator_that_was_overtaken_says_so(move):
    loader = Loader(DATA, Fixed(4))
    iterator = iter(loader)
    next(iterator)
    move(loader)
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(iterator)


@pytest.mark.parametrize("options", [{"prefetch": 0}, {}, {"workers": 2}, {"workers": 1, "processes": True}])
@pytest.mark.parametrize(("error", "raised"), [(KeyError("gone"), KeyError), (StopIteration(), RuntimeError)])
def test_an_error_in_a_transform_names_the_example_and_never_looks_like_the_end(options, error, raised, our_threads):
    iterator = iter(Loader(DATA, Fixed(4), transform=failing_at(17, error), shuffle=False, **options))
    assert len(list(itertools.islice(iterator, 4))) == 4
    for _ in range(2):
        with pytest.raises(raised, match="transform of example 17"):
            next(iterator)
    assert not our_threads()


def test_no_thread_is_left_after_a_break_or_an_exception(our_threads):
    loader = Loader(DATA, Fixed(1), transform=noisy, workers=3)
    for _ in loader:
        assert len(our_threads()) == 4
        break
    assert not our_threads()
    with pytest.raises(ZeroDivisionError):
        [1 / 0 for _ in loader]
    loader.close()
    assert not our_threads()


def test_an_error_that_is_kept_keeps_no_thread_that_plans_ahead(our_threads, monkeypatch):
    monkeypatch.setattr("infeed.feed.mixing.draws._MOST", 30)
    loader = Loader(infeed.mix({"a": DATA}), Fixed(1), transform=failing_at(17, KeyError("gone")), shuffle=False)
    with pytest.raises(KeyError, match="xample 17") as kept:
        list(loader)
    assert (our_threads(), kept.type) == ([], KeyError)


HANGS = """
import os, sys, time, infeed
def slow(example, rng):
    if example["input_ids"][0] > 1:
        print(os.getpid(), file=sys.stderr, flush=True)
        time.sleep(600)
    return example
iterator = iter(infeed.Loader([[i] for i in range(9)], infeed.Fixed(1), transform=slow, shuffle=False, {options}))
{rest}
"""


def is_running(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout[:1] not in "Z"


@pytest.mark.parametrize("options", ["", "workers=1", "workers=1, processes=True"])
def test_ctrl_c_ends_the_process_even_when_a_read_hangs(options):
    code = HANGS.format(options=options, rest="list(iterator)")
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as process:
        try:
            worker = int(process.stderr.readline())
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert not is_running(worker)


def test_the_process_exits_with_an_unfinished_iterator():
    code = HANGS.format(options="workers=2", rest="next(iterator)").replace("600", "0.01")
    assert subprocess.run([sys.executable, "-c", code], timeout=60, capture_output=True).returncode == 0


def test_worker_threads_really_overlap_even_with_one_example_a_batch():
    barrier = threading.Barrier(4, timeout=30)
    loader = Loader(DATA, Fixed(1), transform=lambda example, rng: (barrier.wait(), example)[1], workers=4)
    assert sorted(tokens_of(loader)) == all_tokens(DATA)


@pytest.mark.parametrize("sizes", [None, SIZES])
def test_worker_processes_give_the_same_output(sizes):
    def transform(example, rng):
        print("this must not disturb the replies")
        return example | {"noise": rng.random(), "pid": os.getpid()}

    source = infeed.load(DATA, sizes=sizes)
    found = list(Loader(source, Fixed(4), transform=transform, workers=2, processes=True))
    pids = {int(pid) for batch in found for pid in batch.pop("pid")}
    assert_same_items(found, list(Loader(source, Fixed(4), transform=noisy)))
    assert os.getpid() not in pids
    assert not any(map(is_running, pids))


def test_a_killed_worker_raises_in_the_caller():
    def transform(example, rng):
        time.sleep(0.01)
        return example | {"pid": os.getpid()}

    iterator = iter(Loader(DATA, Fixed(2), transform=transform, workers=2, processes=True, on_error="filler"))
    os.kill(next(iterator)["pid"][0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match="died"):
        list(iterator)


class Corrupt(Sequence):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        if index % 10 == 0:
            raise OSError("bad header")
        return DATA[index]


@pytest.mark.parametrize("policy", [Fixed(1), Pack(200)], ids=name_of)
def test_unreadable_examples_become_counted_filler(policy):
    loader = Loader(infeed.load(Corrupt(), sizes=SIZES), policy, on_error="filler", workers=2, shuffle=False)
    with pytest.warns(UserWarning, match="became filler: OSError: bad header"):
        ids, batches = zip(*loader.with_ids(), strict=True)
    assert len(batches) == len(loader)
    assert sorted(error.id for error in loader.errors) == list(range(0, 120, 10))
    assert sorted(tokens_of(batches)) == all_tokens(example for example in DATA if example["label"] % 10)
    assert all(((some >= 0) == batch["example_mask"]).all() for some, batch in zip(ids, batches, strict=True))
    with pytest.raises(OSError, match="Reading example 0 failed"):
        list(Loader(infeed.load(Corrupt(), sizes=SIZES), Fixed(1), shuffle=False))


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_map_returns_outputs_in_source_order_and_keeps_the_place(policy):
    loader = Loader(DATA, policy, to="torch")
    first = next(iter(loader))
    outputs = loader.map(lambda batch: {"twice": 2 * batch["label"], "list": batch["label"].tolist()})
    assert outputs == [{"twice": 2 * i, "list": i} for i in range(len(DATA))]
    assert sorted(tokens_of([first, *loader])) == all_tokens(DATA)


def test_map_refuses_what_it_cannot_put_in_order():
    for policy in (Pack(8, oversize="split"), Pack(8, oversize="drop")):
        with pytest.raises(ValueError, match="once and whole"):
            Loader(DATA, policy).map(len)
    with pytest.raises(ValueError, match="one output for each place"):
        Loader(DATA, Fixed(4)).map(lambda batch: batch["label"].sum())


@pytest.mark.parametrize("policy", policies(), ids=name_of)
@pytest.mark.parametrize("to", [None, "torch", "jax"])
def test_specs_describe_the_batches(policy, to):
    def described(batch):
        return tuple((key, tuple(value.shape), str(value.dtype)) for key, value in batch.items())

    loader = Loader(DATA, policy, to=to, transform=noisy)
    assert {described(specs) for specs in loader.specs()} == {described(batch) for batch in loader}


@pytest.mark.parametrize(
    "options",
    [
        {"collate": infeed.CausalLM},
        {"transform": 3},
        {"to": "gpu0"},
        {"to": 3},
        {"prefetch": -1},
        {"on_error": "skip"},
        {"processes": True},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Loader(DATA, Fixed(4), **options)
