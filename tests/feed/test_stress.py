"""Interrupts, forks, and streams that are not kind."""

import array
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from corpora import examples, heavy_tailed

import infeed
from infeed import Fixed, Loader, Pack

DATA = examples(heavy_tailed(200))


def labels(batches):
    return [int(label) for batch in batches for label in batch["label"][batch["example_mask"]]]


def interrupted(batches, line):
    """`next(batches)`, or None if Ctrl-C came at that line of the feed's code. It cannot come before the first call."""
    lines = itertools.count(-3)

    def trace(frame, event, _):
        if f"infeed{os.sep}feed" not in frame.f_code.co_filename or frame.f_code.co_name == "stop":
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        return next(batches)
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("streamed", [False, True])
def test_ctrl_c_at_any_line_of_next_loses_no_batch_and_no_thread(streamed, prefetch, our_threads):
    data, longest = infeed.stream(DATA[:10], window=4) if streamed else infeed.load(DATA[:10]), 0
    for line in itertools.count(0, 1 if prefetch else 3):
        loader, seen, hit = Loader(data, Fixed(3), prefetch=prefetch), [], False
        batches = iter(loader)
        while len(seen) < 4:
            batch = interrupted(batches, line)
            hit |= batch is None
            seen.append(next(batches) if batch is None else batch)
        assert sorted(labels([*seen, *batches])) == list(range(10))
        assert not our_threads()
        if not hit:
            break
        longest = line
    assert longest > 20


FORKING = """
import os, signal, infeed
options = {"transform": lambda example, rng: example, %s}
batches = iter(infeed.Loader([[i] for i in range(2000)], infeed.Fixed(2), **options))
seen = next(batches)["input_ids"].ravel().tolist()
child = os.fork()
signal.alarm(100)
if child:
    assert os.waitpid(child, 0)[1] == 0
print(sorted(seen + [i for batch in batches for i in batch["input_ids"].ravel()]) == list(range(2000)))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("options", ['"workers": 2', '"workers": 1, "processes": True'])
def test_a_pass_goes_on_in_both_processes_after_a_fork(options):
    printed = subprocess.check_output([sys.executable, "-c", FORKING % options], text=True, timeout=200)
    assert printed.split() == ["True", "True"]


@pytest.mark.parametrize("make", [list, np.array, torch.tensor, lambda ids: array.array("q", ids), bytearray])
def test_a_generator_may_fill_the_same_dict_and_buffer_again(make):
    def generate():
        example = {"input_ids": make([0, 0]), "about": {}}
        for number in range(30):
            example["input_ids"][1] = example["about"]["number"] = number
            yield example

    loader, resumed = (Loader(infeed.stream(generate, window=16), Fixed(5)) for _ in "ab")
    batches = [next(iter(loader))]
    resumed.load_state_dict(loader.state_dict())
    batches += resumed
    assert sorted(number for batch in batches for number in batch["input_ids"][:, 1]) == list(range(30))
    assert sorted(about["number"] for batch in batches for about in batch["about"]) == list(range(30))


def test_a_step_that_spans_many_windows_loads_each_example_only_a_few_times():
    class Counted:
        conversions = 0

        def __array__(self, *_, **__):
            Counted.conversions += 1
            return np.ones(4, int)

    stream = infeed.stream(lambda: ({"input_ids": Counted()} for _ in range(6000)), window=10)
    assert sum(batch["example_mask"].sum() for batch in Loader(stream, Pack(4000), shards=2)) == 6000
    assert Counted.conversions < 5 * 6000


@pytest.mark.parametrize("steps", [1, 12, 21])
def test_losses_are_counted_across_a_resume(steps):
    def run(state=None, batches=None, oversize="drop"):
        stream = infeed.stream(DATA, window=32)
        loader = Loader(stream, Fixed(7, max_length=30, oversize=oversize), remainder="drop")
        if state:
            loader.load_state_dict(state)
        list(itertools.islice(loader, batches))
        return loader.state_dict(), (stream.dropped, stream.truncated)

    for oversize in ("drop", "truncate"):
        end, losses = run(oversize=oversize)
        assert run(run(None, steps, oversize)[0], None, oversize) == (end, losses)
        assert run(end, 0, oversize)[1] == losses != (0, 0)


@pytest.mark.parametrize("taken", [0, 3])
def test_a_refused_state_leaves_a_loader_over_a_generator_whole(taken):
    other = Loader(infeed.stream(DATA[::-1], window=50), Fixed(5))
    list(itertools.islice(other, 14))
    loader = Loader(infeed.stream((example for example in DATA), window=50), Fixed(5))
    before = list(itertools.islice(loader, taken))
    with pytest.raises((ValueError, RuntimeError), match=r"other data|has been used"):
        loader.load_state_dict(other.state_dict())
    assert sorted(labels([*before, *loader])) == list(range(200))
