"""Sizes that have to be measured: in parallel, and kept."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pyarrow as pa
import pytest

import infeed

SIZES = [1 + n * 7 % 50 for n in range(400)]


class Logged:
    """Notes the process of each reading in a file."""

    def __init__(self, log, sizes=SIZES):
        self.log, self.sizes = log, sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        with self.log.open("a") as file:
            print(os.getpid(), file=file)
        return {"audio": np.ones(self.sizes[index], np.float32), "labels": [1] * (index % 3)}

    def size_of(self, clip):
        return len(self[clip["number"]]["audio"])

    def readers(self):
        """Since the last call."""
        found = self.log.read_text().split() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return found


@pytest.fixture
def dataset(tmp_path):
    """A worker cannot import this module."""
    cloudpickle.register_pickle_by_value(module := sys.modules[__name__])
    yield Logged(tmp_path / "log")
    cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(params=["list", "table", "file"])
def manifest(request, tmp_path):
    def of(numbers):
        clips = [{"number": n} for n in numbers]
        (path := tmp_path / "clips.jsonl").write_text("".join(json.dumps(clip) + "\n" for clip in clips))
        return {"list": clips, "table": pa.Table.from_pylist(clips), "file": path}[request.param]

    return of


@pytest.fixture
def impatient(monkeypatch):
    """A few hundred examples count as many."""
    monkeypatch.setattr("infeed.sources.measuring._MANY", 256)
    monkeypatch.setattr("infeed.readers.reporting._QUIET", 0)


def test_few_examples_are_read_once_and_start_no_process(dataset):
    assert infeed.load(dataset).sizes[:, 0].tolist() == SIZES
    assert dataset.readers() == [str(os.getpid())] * len(SIZES)


def test_many_examples_go_to_processes_and_show_their_progress(dataset, impatient, capsys):
    found = infeed.load(dataset)
    assert len(set(dataset.readers())) > 2
    assert "Measuring: " in capsys.readouterr().err
    expected = infeed.load(dataset, sizes=infeed.measure(workers=0))
    assert (found.dims, found.fingerprint) == (expected.dims, expected.fingerprint)


def test_a_function_runs_in_processes_and_the_loaders_workers_do_not_repeat_it(dataset, tmp_path):
    (path := tmp_path / "clips.jsonl").write_text("".join(f'{{"number": {n}}}\n' for n in range(len(SIZES))))
    data = infeed.load(path, sizes={"audio": infeed.measure(dataset.size_of, workers=1)})
    assert len(set(dataset.readers())) == 2
    assert pickle.loads(pickle.dumps(data)).sizes.tolist() == SIZES
    assert dataset.readers() == []


@pytest.mark.parametrize("burden", ["lock", "map"])
def test_a_dataset_that_cannot_be_sent_is_measured_here(dataset, impatient, tmp_path, burden):
    dataset.held = threading.Lock() if burden == "lock" else np.memmap(tmp_path / "huge", mode="w+", shape=1 << 30)
    assert infeed.load(dataset).sizes[:, 0].tolist() == SIZES
    assert set(dataset.readers()) == {str(os.getpid())}


def test_sizes_that_rest_on_this_process_are_not_taken_from_another():
    ours = os.getpid()
    with pytest.warns(UserWarning, match="gives other results there"):
        data = infeed.load([{}] * 200, sizes=infeed.measure(lambda clip: 1 + (os.getpid() != ours), workers=1))
    assert data.sizes.tolist() == [1] * 200


def test_a_module_that_loads_its_data_on_import_starts_no_processes_in_a_worker(tmp_path):
    (tmp_path / "corpus.py").write_text(
        "import os, infeed\n"
        "depth = os.environ['DEPTH'] = os.environ['DEPTH'] + '+'\n"
        "print(depth, file=open('depths', 'a'), flush=True)\n"
        "def size(clip): return 3\n"
        "data = infeed.load([{}] * 99, sizes=infeed.measure(size, workers=int(len(depth) < 4)))\n"
    )
    command = [sys.executable, "-c", "import corpus; assert corpus.data.sizes.sum() == 297"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"DEPTH": ""}, check=True, timeout=100)
    assert (tmp_path / "depths").read_text().split() == ["+", "++"]


def test_an_error_in_a_worker_names_its_example():
    with pytest.raises(ZeroDivisionError) as caught:
        infeed.load([{"n": n} for n in range(200)], sizes=infeed.measure(lambda c: abs(1 / (c["n"] - 150)), workers=1))
    assert "for example 150" in caught.value.__notes__[0]


def test_a_function_may_give_several_dimensions(manifest):
    named = infeed.load(manifest([1, 2]), sizes=infeed.measure(lambda c: {"height": c["number"], "width": 2.5}))
    bare = infeed.load(manifest([1, 2]), sizes=infeed.measure(lambda c: (c["number"], 3)))
    assert (named.dims, named.sizes.tolist(), bare.sizes.tolist()) == (("height", "width"), *[[[1, 3], [2, 3]]] * 2)


@pytest.mark.parametrize(
    ("odd", "message"),
    [(None, "Example 70: .* gives None"), ((1, 2), "Example 70: .* other dimensions"), (-1, "Example 70 has the size")],
)
def test_what_is_no_size_is_refused_with_its_example(odd, message):
    with pytest.raises((TypeError, ValueError), match=message):
        infeed.load([{"n": n} for n in range(99)], sizes=infeed.measure(lambda clip: odd if clip["n"] == 70 else 1))


def test_kept_sizes_spare_the_next_run_the_reading(dataset, tmp_path):
    first = infeed.load(dataset, sizes=infeed.measure(keep=tmp_path / "kept"))
    dataset.readers()
    second = infeed.load(dataset, sizes=infeed.measure(keep=tmp_path / "kept"))
    assert len(dataset.readers()) == 64
    assert (second.dims, second.fingerprint) == (first.dims, first.fingerprint)


@pytest.mark.parametrize("change", ["nothing", "one record", "fewer", "function", "damage"])
def test_kept_sizes_are_measured_again_once_they_do_not_match(manifest, dataset, tmp_path, change):
    def load(numbers, function):
        return infeed.load(manifest(numbers), sizes={"audio": infeed.measure(function, keep=kept)}).sizes.tolist()

    kept, numbers, factor = tmp_path / "deep" / "kept", list(range(len(SIZES))), 1 + (change == "function")
    load(numbers, dataset.size_of)
    numbers = {"one record": [0, 9, *numbers[2:]], "fewer": numbers[:-1]}.get(change, numbers)
    if change == "damage":
        kept.write_bytes(kept.read_bytes()[:-8] + bytes(8))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert load(numbers, lambda clip: factor * SIZES[clip["number"]]) == [factor * SIZES[n] for n in numbers]
    assert ["measured again" in str(one.message) for one in caught] == [True] * (change != "nothing")


def test_a_change_that_the_check_misses_raises_at_its_batch(dataset, tmp_path):
    infeed.load(dataset, sizes=infeed.measure(keep=tmp_path / "kept"))
    dataset.sizes = [SIZES[0], 99, *SIZES[2:]]
    with pytest.raises(ValueError, match="Example 1 has the size 99"):
        list(infeed.Loader(infeed.load(dataset, sizes=infeed.measure(keep=tmp_path / "kept")), infeed.Fixed(100)))


def test_another_file_is_never_overwritten(dataset, tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="Choose another keep="):
        infeed.load(dataset, sizes=infeed.measure(keep=path))
    assert path.read_text() == "mine"


@pytest.mark.parametrize("version", [1, 2])
def test_sizes_kept_in_each_version_are_read(dataset, tmp_path, version):
    kept = shutil.copy(Path(__file__).parents[1] / "fixtures" / f"kept_v{version}.sizes", tmp_path)
    assert infeed.load(dataset, sizes=infeed.measure(keep=kept)).sizes[:, 0].tolist() == SIZES
    assert len(dataset.readers()) == 64


def test_a_stream_is_measured_by_a_function_but_keeps_nothing(tmp_path):
    clips = infeed.stream([{"n": n} for n in (3, 5)], sizes={"audio": infeed.measure(lambda clip: clip["n"])})
    items = infeed.Loader(clips, infeed.Fixed(1), transform=lambda clip, rng: {"audio": np.ones(clip["n"])})
    assert sorted(item["audio"].shape[1] for item in items) == [3, 5]
    with pytest.raises(ValueError, match="cannot be kept"):
        infeed.stream([], sizes=infeed.measure(len, keep=tmp_path / "kept"))
