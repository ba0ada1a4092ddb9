"""Prepared data at a URL: little is fetched, nothing is lost, and no credential shows."""

import errno
import gc
import json
import pickle
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from stores import watching

import infeed
from infeed.cli.folders import clear_cache, print_cache
from infeed.store.cache import cached, taking_turns
from infeed.store.checksums import checksum
from infeed.store.fetched import KEY, through_cache
from infeed.store.manifest import read_manifest, sealed

COUNT = 600


def prepared(folder, count):
    """An example's first token is its number, and the others are 1."""
    starts = np.append(0, np.random.default_rng(0).integers(100, 500, count).cumsum())
    tokens = np.ones(starts[-1], np.int32)
    tokens[starts[:-1]] = np.arange(count)
    ids = pa.ListArray.from_arrays(starts, tokens)
    return infeed.prepare(pa.table({"input_ids": ids}), folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("remote") / "data", COUNT)


@pytest.fixture
def watch():
    return watching()


def loader(data, **options):
    return infeed.Loader(infeed.load(data), infeed.Fixed(8), **options)


def seen(batches):
    return [number for batch in batches for number in batch["input_ids"][batch["input_ids"][:, 1] == 1, 0].tolist()]


def cached_bytes(cache_folder):
    return sum(path.stat().st_size for path in cache_folder.rglob("*.range"))


def unchanged(example, rng):
    return example


def test_opening_fetches_the_manifest_alone(folder, watch):
    source = infeed.load(f"watched://{folder}")
    assert (len(source), source.dims, source.fingerprint) == (COUNT, ("input_ids",), infeed.load(folder).fingerprint)
    assert source.summary.totals[0] == infeed.load(folder).sizes.sum()
    assert [name for name, _, _ in watch.requests] == ["infeed.json"]


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_url_gives_the_batches_of_the_folder_and_is_fetched_once_and_ahead(folder, watch, shuffle):
    watch.delay = 0.02
    expected = seen(loader(folder, shuffle=shuffle and "blocks"))
    assert sorted(expected) == list(range(COUNT))
    assert seen(loader(f"watched://{folder}", shuffle=shuffle)) == expected
    assert len(set(watch.requests)) == len(watch.requests)
    assert watch.most_at_once > 2
    watch.requests.clear()
    assert seen(loader(f"watched://{folder}", shuffle=shuffle)) == expected
    assert not [name for name, _, _ in watch.requests if name.endswith(".arrow")]


def test_a_rank_fetches_little_more_than_its_share(tmp_path, monkeypatch):
    folder, numbers = prepared(tmp_path / "data", 12_000), []
    share = sum(path.stat().st_size for path in folder.glob("*.arrow")) / 16
    for rank in range(16):
        monkeypatch.setenv("INFEED_CACHE", str(tmp_path / f"machine-{rank}"))
        watch = watching()
        numbers += seen(loader(f"watched://{folder}", shards=infeed.Shards(rank=rank, world_size=16)))
        assert watch.bytes < 1.25 * share
    assert sorted(numbers) == list(range(12_000))


def test_a_folder_that_is_opened_whole_is_fetched_by_blocks_too(tmp_path, watch):
    manifest = read_manifest(path := prepared(tmp_path / "data", 3000) / "infeed.json")
    manifest["binding"] = None
    path.write_bytes(sealed(manifest))
    shards = infeed.Shards(rank=1, world_size=4)
    expected = seen(loader(path.parent, shards=shards, shuffle="blocks"))
    assert seen(loader(f"watched://{path.parent}", shards=shards)) == expected
    assert watch.bytes < 1.25 * sum(part["size"] for part in manifest["parts"]) / 4


def refuse(content):
    raise ConnectionError("reset by peer")


@pytest.mark.parametrize("options", [{}, {"transform": unchanged, "on_error": "filler"}], ids=["gathered", "filler"])
@pytest.mark.parametrize("victim", ["shard-00000.arrow", "index.bin"])
@pytest.mark.parametrize("fault", [refuse, lambda content: content[:-1], lambda content: content[::-1]])
def test_a_bad_read_raises_with_the_url_and_asking_again_continues(folder, watch, monkeypatch, fault, victim, options):
    for name, value in {"supplier._GROUP": 3, "supplier._GROUP_FOR_A_LANE": 1, "draws._MOST": 64}.items():
        monkeypatch.setattr(f"infeed.feed.mixing.{name}", value)  # so that the fault comes in mid-epoch
    monkeypatch.setattr("infeed.store.ranges._GAP", 0)
    batches, numbers = loader(f"watched://{folder}", **options), []
    watch.spoil = lambda name, content: fault(content) if name == victim else content
    with pytest.raises(ValueError, match=f"watched://{folder}/{victim}"):
        numbers.extend(number for batch in batches for number in seen([batch]))
    watch.spoil = lambda name, content: content
    assert numbers + seen(batches) == seen(loader(folder, shuffle="blocks"))


def test_a_damaged_copy_in_the_cache_is_fetched_again(folder, watch, cache_folder):
    expected = seen(loader(f"watched://{folder}"))
    gc.collect()
    for path in cache_folder.rglob("*.range"):
        path.write_bytes(bytes(100))
    assert seen(loader(f"watched://{folder}")) == expected


@pytest.mark.parametrize(("bound", "most"), [("300KB", 300_000), ("0", 0)])
def test_the_cache_keeps_to_its_bound(folder, watch, cache_folder, monkeypatch, bound, most):
    monkeypatch.setenv("INFEED_FETCH_CACHE", bound)
    assert sorted(seen(loader(f"watched://{folder}"))) == list(range(COUNT))
    assert bool(most) <= cached_bytes(cache_folder) <= most
    assert len(set(watch.requests)) == len(watch.requests)


def test_a_bound_that_is_no_size_is_refused(folder, watch, monkeypatch):
    monkeypatch.setenv("INFEED_FETCH_CACHE", "plenty")
    with pytest.raises(ValueError, match=r"INFEED_FETCH_CACHE is 'plenty'"):
        infeed.load(f"watched://{folder}")


def test_those_who_want_a_range_together_fetch_it_once():
    calls = []

    def ask(_):
        return through_cache("key", checksum(b"abc"), lambda: calls.append(1) or b"abc", 1000).to_pybytes()

    with ThreadPoolExecutor(8) as pool:
        assert (list(pool.map(ask, range(8))), calls) == ([b"abc"] * 8, [1])


SHARER = """
import sys
from concurrent.futures import ThreadPoolExecutor
from infeed.store.checksums import checksum
from infeed.store.fetched import through_cache

def is_right(number):
    content = bytes([number]) * 10_000
    return through_cache(str(number), checksum(content), lambda: content, 200_000).to_pybytes() == content

print(flush=True)
input()
sys.exit(not all(ThreadPoolExecutor(8).map(is_right, [i * int(sys.argv[1]) % 101 for i in range(200)])))
"""


def test_processes_share_a_small_cache_within_its_bound(cache_folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    processes = [subprocess.Popen([sys.executable, "-c", SHARER, step], **pipes) for step in "117"]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert [(process.communicate()[0], process.returncode) for process in processes] == [(b"", 0)] * 3
    assert 0 < cached_bytes(cache_folder) <= 200_000


SUSPENDED = """
import sys
from filelock import FileLock

with FileLock(sys.argv[1]), FileLock(sys.argv[2]):
    print(flush=True)
    input()
"""


def test_a_process_that_stops_in_the_middle_of_a_fetch_holds_up_no_other(cache_folder, monkeypatch):
    monkeypatch.setattr("infeed.store.fetched._FETCH_WAIT", 0.1)
    monkeypatch.setattr("infeed.store.fetched._LEDGER_WAIT", 0.1)
    (entry := cache_folder / KEY).mkdir(parents=True)
    command = [sys.executable, "-c", SUSPENDED, entry / "a.lock", entry / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert [through_cache(key, checksum(b"abc"), lambda: b"abc", 1000).to_pybytes() for key in "ab"] == [b"abc"] * 2
        holder.communicate(b"\n")
    through_cache("a", checksum(b"abc"), lambda: b"abc", 1000)
    assert cached_bytes(cache_folder) == 3


def test_a_process_that_waits_long_for_another_to_convert_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("infeed.store.cache._QUIET", 0.01)
    with ThreadPoolExecutor(1) as pool:
        with taking_turns(tmp_path / ".lock", "the first"):
            built = pool.submit(
                cached, tmp_path, lambda to: (to / "a").write_text("b"), lambda at: (at / "a").read_text()
            )
            while not (caplog.text or built.done()):
                time.sleep(0.01)
        assert built.result() == "b"
    assert f"Waiting for another process that is writing {tmp_path}" in caplog.text


def test_a_block_that_a_full_disk_cuts_short_is_not_left_in_the_cache(cache_folder, monkeypatch):
    def write_half(path, content):
        path.write_text("a")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert through_cache("a", checksum(b"abc"), lambda: b"abc", 1000).to_pybytes() == b"abc"
    assert not cached_bytes(cache_folder)


@pytest.mark.parametrize("chain", ["simplecache", "filecache", "blockcache", "zip"])
def test_a_chained_url_gives_the_batches_of_the_folder(folder, tmp_path, chain):
    url, options = f"{chain}::file://{folder}", {chain: {"cache_storage": str(tmp_path / "copies")}}
    if chain == "zip":
        url, options = f"zip://data::file://{shutil.make_archive(tmp_path / 'all', 'zip', folder.parent)}", None
    batches = infeed.Loader(infeed.load(url, storage_options=options), infeed.Fixed(8))
    assert seen(batches) == seen(loader(folder, shuffle="blocks"))


def test_reading_goes_on_where_no_cache_can_be_written(folder, watch, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("INFEED_CACHE", str(tmp_path / "file" / "cache"))
    assert sorted(seen(loader(f"watched://{folder}"))) == list(range(COUNT))


def test_the_cache_is_listed_and_can_be_cleared_while_in_use(folder, watch, cache_folder, capsys):
    source = infeed.load(f"watched://{folder}")
    source[0]
    print_cache(as_json=True)
    (entry,) = json.loads(capsys.readouterr().out)
    assert (entry["source"], entry["bytes"] > 25_000) == ("(fetched from URLs)", True)
    clear_cache([])
    assert not cached_bytes(cache_folder)
    assert [example["input_ids"][0] for example in source] == list(range(COUNT))


def test_a_sweep_through_remote_data_holds_only_the_latest_blocks(folder, watch, monkeypatch):
    monkeypatch.setattr("infeed.store.blocks._MOST_HELD", 2)
    monkeypatch.setattr("infeed.store.numbers._FEWEST_HELD", 1)
    source = infeed.load(f"watched://{folder}")
    assert [example["input_ids"][0] for example in [*source, *source]] == 2 * list(range(COUNT))
    values = source.columns_of(None).columns["input_ids"].values
    assert len(values._memory.chunks) <= 6 < len(values.chunks)


def test_worker_processes_read_from_the_url(folder):
    assert pickle.loads(pickle.dumps(infeed.load(f"file://{folder}")))[5]["input_ids"][0] == 5
    with loader(f"file://{folder}", transform=lambda example, rng: example, workers=1, processes=True) as batches:
        assert seen(batches) == seen(loader(folder, shuffle="blocks"))


def test_credentials_reach_no_state_file_name_or_message(folder, watch, cache_folder):
    url = f"watched://me:hidden1@host{folder}?token=hidden2"
    source = infeed.load(url, storage_options={"client": {"secret": "hidden3"}})
    batches = infeed.Loader(source, infeed.Fixed(8))
    list(batches)
    shown = [repr(source), json.dumps(batches.state_dict()), *map(str, cache_folder.rglob("*"))]

    def leak(name, content):
        raise ConnectionError(f"{url} refused hidden3") from ValueError(url)

    clear_cache([])
    unread = pickle.loads(pickle.dumps(source))
    with pytest.raises(ValueError, match="tokens are settled") as settled:
        infeed.load(url, tokenizer="bytes")
    watch.spoil = leak
    with pytest.raises(OSError, match=f"watched://host{folder}/index.bin.*refused") as failed:
        unread[0]
    for error in (settled.value, failed.value):
        while error:
            shown += traceback.format_exception_only(error)
            error = error.__cause__ or error.__context__
    assert not [text for text in shown if "hidden" in text]


def test_a_missing_package_is_named(monkeypatch):
    from fsspec.registry import known_implementations

    monkeypatch.setitem(known_implementations, "absent", {"class": "absentfs.FileSystem", "err": "Not found"})
    with pytest.raises(ImportError, match=r"absent://bucket/data.* needs the package absentfs"):
        infeed.load("absent://bucket/data")


def test_an_upload_that_lacks_its_manifest_is_no_data(tmp_path, watch):
    (prepared(tmp_path / "data", 3) / "infeed.json").unlink()
    with pytest.raises(ValueError, match=r"watched://.*infeed\.json is damaged or missing"):
        infeed.load(f"watched://{tmp_path / 'data'}")


def test_the_ranks_of_a_machine_share_the_sizes_that_they_fetch(folder, watch):
    for rank in range(2):
        watch.requests.clear()
        shards = infeed.Shards(rank=rank, world_size=2)
        assert list(infeed.Loader(infeed.load(f"watched://{folder}"), infeed.Pack(1024), shards=shards))
        assert any(name == "index.bin" for name, *_ in watch.requests) == (rank == 0)
