import gc
import mmap
import os
import sys

import numpy as np
import pyarrow as pa
import pytest
from corpora import assert_same_items, examples, heavy_tailed

import infeed
from infeed.arrays import paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux is asked for pages")


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read_by(work):
    before = paging._bytes_read()
    work()
    return paging._bytes_read() - before


@pytest.fixture
def on_disk(tmp_path):
    path = tmp_path / "bytes"
    path.write_bytes(bytes(1 << 20))
    evict(path)
    if not bytes_read_by(path.read_bytes):
        pytest.skip("This file system counts no reads")
    return path


def test_data_counts_as_paged_once_it_was_read_more_than_whole_and_until_the_reading_stops(on_disk, monkeypatch):
    monkeypatch.setattr(paging, "_SMALL", 0)
    watch, verdicts = paging.Watch(2_900_000), []
    for _ in range(4):
        evict(on_disk)
        on_disk.read_bytes()
        verdicts.append(watch.is_paged())
    assert verdicts == [False, False, True, True]
    assert not all(watch.is_paged() for _ in range(200))


def test_a_batch_of_paged_data_reads_only_its_own_pages(on_disk, monkeypatch):
    path, rows, length = on_disk.with_name("tokens.arrow"), 20_000, 500
    ids = pa.ListArray.from_arrays(np.arange(rows + 1) * length, np.arange(rows * length, dtype=np.int32))
    with pa.ipc.new_file(path, (table := pa.table({"input_ids": ids})).schema) as writer:
        writer.write(table)
    monkeypatch.setattr(paging.Watch, "is_paged", lambda _: True)
    next(iter(infeed.Loader(table, infeed.Fixed(100), prefetch=0)))  # Kernels are files too.
    loader = infeed.Loader(pa.ipc.open_file(pa.memory_map(str(path))).read_all(), infeed.Fixed(100), prefetch=0)
    evict(path)
    items = []
    assert 0 < bytes_read_by(lambda: items.append(next(iter(loader)))) <= 100 * 3 * mmap.PAGESIZE
    np.testing.assert_array_equal(items[0]["input_ids"], loader.plan[0][0].ids * length + np.arange(length))


def test_asking_for_pages_changes_no_item(monkeypatch):
    texts = [{**example, "loss_mask": example["input_ids"] % 2, "name": "a"} for example in examples(heavy_tailed(99))]
    graphs = [{"x": np.ones((n + 2, 3)), "edges": [[0, 1]] * (n + 1), "label": n} for n in range(30)]

    def items():
        return [
            *infeed.Loader(texts, infeed.Buckets(256, oversize="split")),
            *infeed.Loader(texts, infeed.Pack(64, oversize="split"), collate=infeed.CausalLM()),
            *infeed.Loader(graphs, infeed.Pack((64, 64)), collate=infeed.Graphs()),
        ]

    expected = items()
    monkeypatch.setattr(paging.Watch, "is_paged", lambda _: True)
    assert_same_items(items(), expected)


def test_a_rank_that_goes_by_blocks_reads_little_more_than_its_share_from_the_disk(on_disk):
    table = pa.table({"input_ids": list(np.ones((8000, 500), np.int32))})
    folder = infeed.prepare(table, on_disk.with_name("prepared"))

    def epoch():
        shards = infeed.Shards(rank=1, world_size=8)
        with infeed.Loader(infeed.load(folder), infeed.Fixed(10), shuffle="blocks", shards=shards) as loader:
            assert sum(1 for _ in loader) == 100

    epoch()  # Compile.
    gc.collect()  # Mapped pages cannot be evicted.
    for path in folder.glob("*.arrow"):
        evict(path)
    assert 0.9 < bytes_read_by(epoch) / (table.nbytes / 2 / 8) < 1.25


def test_a_file_opens_whatever_its_name_and_size(tmp_path):
    for content in (b"", b"abc"):
        (path := tmp_path / os.fsdecode(b"caf\xe9")).write_bytes(content)
        assert paging.mapped(path).to_pybytes() == content
