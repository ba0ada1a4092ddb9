"""Files that are rewritten, replaced, touched or deleted while they are read in place."""

import io
import os
import pickle
import shutil
import struct
import tarfile
import time

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pytest

import infeed
from infeed import Fixed, Loader

WIDTH = 64


def table_of(token, rows):
    ids = pa.FixedSizeListArray.from_arrays(np.full(rows * WIDTH, token, np.int32), WIDTH)
    return pa.table({"input_ids": ids.cast(pa.list_(pa.int32()))})


def arrow(folder, token, rows):
    feather.write_feather(table_of(token, rows), folder / "a.arrow", compression="uncompressed", chunksize=500)


def megatron(folder, token, rows):
    (folder / "a.bin").write_bytes(np.full(rows * WIDTH, token, "<i4").tobytes())
    arrays = np.full(rows, WIDTH, "<i4"), np.arange(rows) * WIDTH * 4, np.arange(rows + 1)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, rows, rows + 1)
    (folder / "a.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def tar(folder, token, rows):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for row in range(rows // 20):
            (member := tarfile.TarInfo(f"{row}.bin")).size = 4096
            archive.addfile(member, io.BytesIO(bytes([token]) * 4096))


def saved_dataset(folder, token, rows):
    datasets.Dataset(table_of(token, rows)).save_to_disk(folder)


def prepared(folder, token, rows):
    infeed.prepare(table_of(token, rows), folder)


def written(write, folder, token, rows):
    folder.mkdir()
    write(folder, token, rows)
    return sorted(folder.glob("[!.]*"))


def opened(write, folder):
    return infeed.load(datasets.load_from_disk(folder) if write is saved_dataset else folder)


def tokens_in(batches):
    return {int(token) for batch in batches for token in (batch["bin"][0] if "bin" in batch else batch["input_ids"][0])}


FORMATS = pytest.mark.parametrize("write", [arrow, megatron, tar, saved_dataset, prepared])


@FORMATS
@pytest.mark.parametrize(("rows", "later"), [(200, 200), (5000, 5000), (5000, 100)], ids=["small", "large", "shorter"])
def test_a_file_that_is_written_again_is_an_error_that_names_it(write, rows, later, tmp_path):
    old, new = written(write, tmp_path / "old", 1, rows), written(write, tmp_path / "new", 2, later)
    source = opened(write, tmp_path / "old")
    ways = [{}, {"transform": lambda example, rng: example}, {"shuffle": "blocks"}]
    loaders = [Loader(data, Fixed(2), prefetch=0, **way) for way in ways for data in (source, infeed.concat([source]))]
    loaders.append(Loader(source, Fixed(2), prefetch=0, collate=list))
    for loader in loaders:
        next(iter(loader))
    for path, other in zip(old, new, strict=True):
        path.write_bytes(other.read_bytes())
    for read in [*(loader.__iter__ for loader in loaders), source.__iter__, lambda: pickle.loads(pickle.dumps(source))]:
        with pytest.raises(ValueError, match=r"old.*has changed"):
            list(read())


@pytest.mark.parametrize("write", [arrow, megatron, prepared])
def test_one_changed_token_is_noticed(write, tmp_path):
    path = max(written(write, tmp_path / "old", 1, 9000), key=lambda path: path.stat().st_size)
    loader = Loader(tmp_path / "old", Fixed(64), prefetch=0)
    list(loader)
    time.sleep(0.02)  # File times tick coarsely, and within a tick of the first read a write looks like `touch`.
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(b"\2")
    with pytest.raises(ValueError, match=rf"{path.name}.*has changed"):
        list(loader)


@FORMATS
@pytest.mark.parametrize("change", ["touched", "replaced", "deleted"])
def test_a_file_that_keeps_its_content_ends_no_run(write, change, tmp_path):
    old, new = written(write, tmp_path / "old", 1, 5000), written(write, tmp_path / "new", 2, 100)
    source = opened(write, tmp_path / "old")
    loader = Loader(source, Fixed(50), prefetch=0)
    next(iter(loader))
    for path, other in zip(old, new, strict=True):
        os.utime(path)
        path.chmod(0o600)
        if change != "touched":
            other.replace(path) if change == "replaced" else path.unlink()
    assert tokens_in(loader) == {1}
    if write is not saved_dataset or change == "touched":
        assert tokens_in(Loader(pickle.loads(pickle.dumps(source)), Fixed(50))) == {1}


def test_worker_processes_read_what_was_loaded_or_say_that_it_has_changed(tmp_path):
    for write in (arrow, megatron, prepared):
        written(write, tmp_path / write.__name__, 1, 100)
    source = infeed.concat([tmp_path / name for name in ("arrow", "megatron", "prepared")])
    loader = Loader(source, Fixed(10), transform=lambda example, rng: example, workers=1, processes=True)
    shutil.rmtree(tmp_path / "prepared")
    (tmp_path / "arrow/a.arrow").unlink()
    arrow(tmp_path / "arrow", 2, 100)
    assert tokens_in(loader) == {1}
    megatron(tmp_path / "megatron", 2, 100)
    with pytest.raises(ValueError, match=r"a\.bin has changed"):
        list(loader)
    loader.close()


def test_any_of_very_many_files_is_noticed_and_they_do_not_use_up_descriptors(tmp_path):
    for number in range(200):
        feather.write_feather(table_of(number, 2), tmp_path / f"{number}.arrow", compression="uncompressed")
    before = len(os.listdir("/dev/fd"))
    loader = Loader(tmp_path, Fixed(8), prefetch=0)
    assert len(os.listdir("/dev/fd")) - before < 150
    (tmp_path / "99.arrow").write_bytes(b"")
    with pytest.raises(ValueError, match=r"99\.arrow has changed"):
        list(loader)
