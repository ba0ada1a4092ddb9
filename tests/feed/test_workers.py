"""Worker processes."""

import gc
import itertools
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from corpora import assert_same_items, examples, heavy_tailed

import infeed
from infeed import Fixed, Loader

DATA = examples(heavy_tailed(60))
IN_PROCESSES = {"workers": 2, "processes": True}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def is_running(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout[:1] not in "Z"


def shared_memory():
    """The maps and descriptors that this process holds."""
    gc.collect()
    names = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return [name for name in names + Path("/proc/self/maps").read_text().splitlines() if "memfd:infeed" in name]


def frames_loader(**options):
    class Frames:
        scale, broken = 1, None

        def __len__(self):
            return 40

        def __getitem__(self, index):
            if index == self.broken:
                raise OSError("bad header")
            return np.full((50 + index, 80), index * self.scale, np.float32)

    def collate(frames):
        return {"frames": np.concatenate(frames), "pid": os.getpid()}

    frames = Frames()
    return frames, Loader(frames, Fixed(2), collate=collate, shuffle=False, **IN_PROCESSES | options)


def test_processes_last_across_epochs_and_breaks_and_see_changes_to_the_dataset():
    frames, loader = frames_loader()
    first = list(loader)  # All are kept, so their memory must not be used again.
    pids = {batch["pid"] for batch in first}
    next(iter(loader))
    loader.set_epoch(2)
    frames.scale = 3
    for number, batch in enumerate(loader):
        assert batch["pid"] in pids
        np.testing.assert_array_equal(batch["frames"], 3 * first[number]["frames"])
        batch["frames"][:] = -1
    assert [batch["frames"][0, 0] for batch in first] == list(range(0, 40, 2))
    assert len(pids - {os.getpid()}) == 2


@on_linux
@pytest.mark.parametrize("end", ["close", "drop", "error"])
def test_large_arrays_come_through_shared_memory_and_nothing_is_left_behind(end):
    frames, loader = frames_loader(workers=1)
    (pid,) = {batch["pid"] for batch in loader}
    assert 0 < len(shared_memory()) < 40
    if end == "close":
        loader.close()
    elif end == "drop":
        del loader
    else:
        frames.broken = 7
        with pytest.raises(OSError, match="Reading example 7 failed"):
            list(loader)
    assert not is_running(pid)
    assert not shared_memory()


ORPHANING = """
import os, sys, time, infeed
def hang(examples):
    print(os.getpid(), file=sys.stderr, flush=True)
    time.sleep(600)
list(infeed.Loader(range(9), infeed.Fixed(1), collate=hang, workers=1, processes=True))
"""


def test_a_busy_worker_ends_with_a_parent_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", ORPHANING], stderr=subprocess.PIPE, text=True) as parent:
        try:
            worker = int(parent.stderr.readline())
        finally:
            parent.kill()
    deadline = time.monotonic() + 30
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    if alive := is_running(worker):
        os.kill(worker, signal.SIGKILL)
    assert not alive


DYING = """
import ctypes, os, resource, signal, sys, numpy as np, infeed
def limit(kind, value):
    resource.setrlimit(getattr(resource, kind), (value, value))
def use_up_descriptors():
    limit("RLIMIT_NOFILE", 64)
    try:
        while True:
            os.dup(2)
    except OSError:
        pass
limit("RLIMIT_CORE", 0)
def collate(examples):
    {}
    return np.ones({}, np.float32)
with infeed.Loader(range(8), infeed.Fixed(2), collate=collate, workers=1, processes=True) as loader:
    try:
        list(loader)
        collate.__dict__["table"] = np.ones(1 << 16)
        list(loader)
    except Exception as error:
        print(error)
"""


@on_linux
@pytest.mark.parametrize(
    ("code", "size", "cause"),
    [
        ("limit('RLIMIT_FSIZE', 1 << 20)", 1 << 20, "shared memory for a worker process: File too large"),
        ("use_up_descriptors()", 1 << 20, "shared memory for a worker process: Too many open files"),
        ("use_up_descriptors()", 1, "(?s)died .*Too many open files"),
        ("sys.exit('no such folder')", 1, "SystemExit: no such folder"),
        ("ctypes.string_at(0)", 1, "(?s)Segmentation fault.* in collate"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "status -9.*memory ran out"),
        ("os._exit(3)", 1, "status 3.*ended the process"),
    ],
)
def test_a_worker_never_fails_without_its_cause(code, size, cause):
    printed = subprocess.check_output([sys.executable, "-c", DYING.format(code, size)], text=True, timeout=120)
    assert re.search(cause, printed), printed


def test_a_worker_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "cloudpickle.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"(?s)died .*a broken installation"):
        list(frames_loader(workers=1)[1])


def test_any_change_to_a_dataset_reaches_the_next_pass_and_without_one_a_worker_keeps_its_copy():
    class Rows:
        def __init__(self):
            self.rows, self.reads = [{"n": 0} for _ in range(20_000)], 0

        def __len__(self):
            return 1

        def __getitem__(self, index):
            self.reads += 1
            return self.rows[12_345]["n"], self.reads

    with Loader(rows := Rows(), Fixed(1), collate=list, workers=1, processes=True) as loader:
        ((_, reads),) = next(iter(loader))
        assert next(iter(loader)) == [(0, reads + 1)]
        rows.rows[12_345]["n"] = 7
        assert next(iter(loader)) == [(7, reads)]


def test_global_generators_give_each_example_its_own_numbers_whatever_the_workers_and_batches():
    def augment(example, rng):
        if example["label"] < 9:  # Nothing is drawn, nor torch imported, until well into the epoch.
            return example | {"noise": np.zeros(3)}
        import torch

        return example | {"noise": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}

    def noise(policy, workers):
        options = {"transform": augment, "workers": workers, "processes": True, "shuffle": False}
        with Loader(DATA, policy, **options) as loader:
            first = loader.map(lambda batch: batch["noise"])
            loader.set_epoch(1)
            return np.array(first)[9:], [batch["noise"][batch["example_mask"]] for batch in loader]

    (one, later), (two, _) = noise(Fixed(3), 1), noise(Fixed(7), 2)
    np.testing.assert_array_equal(one, two)
    assert len(np.unique([one, np.concatenate(later)[9:]])) == 2 * one.size


def test_every_kind_of_source_gives_the_same_batches_in_processes(tmp_path):
    def noisy(example, rng):
        return example | {"noise": rng.random()}

    pairs = pa.Table.from_pylist([{"prompt": "q" * i, "response": "a" * (1 + i % 5)} for i in range(30)])
    prepared = infeed.load(infeed.prepare(pairs, tmp_path / "prepared", tokenizer="bytes"))
    view = infeed.concat([prepared[::2], str(tmp_path / "prepared" / "*.arrow")])
    assert len(pickle.dumps(prepared)) < 2000
    options = {"collate": infeed.CausalLM(keep="noise"), "transform": noisy, "shards": 2}
    for data in (view.assign(target_spans=np.zeros(45)), infeed.stream(pairs.to_pylist(), window=9, tokenizer="bytes")):
        with Loader(data, infeed.Pack(40), workers=1, processes=True, **options) as loader:
            assert_same_items(list(loader), list(Loader(data, infeed.Pack(40), **options)))


@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"workers": 20}, IN_PROCESSES])
def test_the_first_batch_settles_the_dtypes_whoever_finishes_first(options):
    source = infeed.load([{"input_ids": [1], "score": 0.5 if i == 0 else i} for i in range(40)], sizes=[1] * 40)
    batches = list(Loader(source, Fixed(4), shuffle=False, **options))
    assert {batch["score"].dtype for batch in batches} == {np.dtype(float)}
    assert list(itertools.chain(*(batch["score"] for batch in batches))) == [0.5, *range(1, 40)]


def test_what_cannot_be_sent_is_named():
    with open(__file__) as file, pytest.raises(TypeError, match="cannot be sent to a worker process"):
        list(Loader(DATA, Fixed(4), transform=lambda example, rng, raw=file.buffer.raw: example, **IN_PROCESSES))
