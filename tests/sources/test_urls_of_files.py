"""Raw files at a URL give what local ones give, and `prepare` writes to one safely."""

import gzip
import io
import json
import re
import shutil
import struct
import traceback
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

import infeed

RECORDS = [{"text": "a" * i, "n": i} for i in range(1, 30)]
TEXT = {"tokenizer": "bytes"}
SECRETS = ("hunter22", "t0ken-1234")


class Store(LocalFileSystem):
    """Local files under `store://`, which `Store.hook` sees before each is opened, put or removed."""

    protocol = "store"

    def __init__(self, token=None):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^store://[^/]*", "", str(path)))

    def _open(self, path, mode="rb", **options):
        return self.hook("open", Path(path)) or super()._open(path, mode)

    def put_file(self, local, path, **options):
        return self.hook("put", Path(path)) or super().put_file(local, path)

    def rm_file(self, path):
        return self.hook("remove", Path(path)) or super().rm_file(path)


@pytest.fixture(autouse=True)
def hook(monkeypatch):
    fsspec.register_implementation("store", Store, clobber=True)

    def install(function):
        monkeypatch.setattr(Store, "hook", staticmethod(function), raising=False)

    install(lambda verb, path: None)
    return install


@pytest.fixture
def files(write, tmp_path):
    lines = write("in/a.jsonl", RECORDS).read_bytes()
    write("in/b.jsonl.gz", gzip.compress(lines))
    write("in/c.csv", "text,n\n" + "".join(f"{r['text']},{r['n']}\n" for r in RECORDS))
    write("in/d.json", json.dumps(RECORDS))
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "in/e.parquet")
    feather.write_feather(pa.Table.from_pylist(RECORDS), tmp_path / "in/f.arrow")
    return tmp_path / "in"


NAMES = ["a.jsonl", "b.jsonl.gz", "c.csv", "d.json", "e.parquet", "f.arrow"]


@pytest.mark.parametrize("name", [*NAMES, "", "?.*", "**/*.jsonl"])
def test_a_file_a_folder_and_a_glob_are_read_as_local_ones(name, files, examples):
    remote, local = infeed.load(f"store://{files}/{name}", **TEXT), infeed.load(f"{files}/{name}", **TEXT)
    assert examples(remote) == examples(local)
    assert remote.fingerprint == local.fingerprint


def test_lists_aligned_files_and_megatron_are_read(files, write):
    assert len(infeed.load([f"store://{files}/c.csv", files / "d.json", f"store://{files}/d.json"], **TEXT)) == 87
    pair = {name: f"store://{write(f'{name}.txt', text)}" for name, text in [("en", "a\nbb\n"), ("de", "ccc\nd\n")]}
    assert infeed.load(pair, **TEXT).sizes.tolist() == [[1, 3], [2, 1]]
    write("m.bin", np.arange(5, dtype="<u2").tobytes())
    index = write("m.idx", struct.pack("<9sQBQQ2i2q", b"MMIDIDX\0\0", 1, 8, 2, 0, 2, 3, 0, 4))
    for suffix in ("", ".bin", ".idx"):
        source = infeed.load(f"store://{index.with_suffix(suffix)}")
        assert [example["input_ids"].tolist() for example in source] == [[0, 1], [2, 3, 4]]


def test_splits_partitions_and_logs_mean_what_they_do_locally(write, tmp_path):
    for name in ("lang=de/train", "lang=en/train", "lang=en/test"):
        write(f"table/{name}.jsonl", [{"text": name}])
    source = infeed.load(f"store://{tmp_path}/table/", split="train", **TEXT)
    assert [example["lang"] for example in source] == ["de", "en"]
    write("table/_delta_log/0.json", "{}")
    with pytest.raises(ValueError, match=r"store://.*table/? is a Delta table"):
        infeed.load(f"store://{tmp_path}/table/", split="train", **TEXT)


def test_files_are_read_from_an_archive(files, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", files)
    assert len(infeed.load(f"zip://*.json*::file://{archive}", **TEXT)) == 3 * len(RECORDS)


def test_a_list_of_web_addresses_is_text():
    assert infeed.load(["https://a.invalid/b", "https://a.invalid"], **TEXT).sizes.tolist() == [19, 17]


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"store://.*absent\.jsonl"):
        infeed.load(f"store://{tmp_path}/absent.jsonl")


class Failing(io.BytesIO):
    def read(self, size=-1):
        raise ConnectionError(f"refused {SECRETS[1]} of me:{SECRETS[0]}")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fault", ["short", "failed"])
def test_any_read_that_fails_or_is_short_raises_with_the_url(name, fault, files, hook, monkeypatch, tmp_path):
    url, options = f"store://me:{SECRETS[0]}@{files}/{name}", {"storage_options": {"token": SECRETS[1]}, **TEXT}
    opened, expected = [], infeed.load(files / name, **TEXT).fingerprint
    hook(lambda verb, path: opened.append(path))
    infeed.prepare(url, tmp_path / "whole", **options)
    for fatal in range(len(opened)):
        turns = iter(range(len(opened)))

        def spoil(verb, path, turns=turns, fatal=fatal):
            if next(turns, None) == fatal:
                return io.BytesIO(path.read_bytes()[:3]) if fault == "short" else Failing()

        hook(spoil)
        with pytest.raises(OSError, match=f"Cannot read store://{files}/{name}") as caught:
            infeed.prepare(url, tmp_path / str(fatal), on_error="skip", **options)
        assert not any(secret in "".join(traceback.format_exception(caught.value)) for secret in SECRETS)
    assert infeed.load(url, **options).fingerprint == expected


@pytest.mark.filterwarnings("ignore:Skipped")
def test_credentials_are_stored_nowhere_and_decide_no_key(write, tmp_path, cache_folder):
    path = write("in/a.jsonl", [*RECORDS, 5])
    url, options = f"store://me:{SECRETS[0]}@{tmp_path}", {"on_error": "skip", **TEXT}
    source = infeed.load(f"{url}/in/*.jsonl", storage_options={"token": SECRETS[1]}, **options)
    infeed.load(f"store://you:other@{path}", storage_options={"token": "another"}, **options)
    infeed.prepare(f"{url}/in", f"{url}/out", storage_options={"token": SECRETS[1]}, **options)
    assert source.skipped[0].place == f"store://{path}, line 30"
    assert len(list((cache_folder / "data").iterdir())) == 1
    stored = [p.read_bytes() + bytes(p) for top in (cache_folder, tmp_path) for p in top.rglob("*") if p.is_file()]
    stored.append(json.dumps(infeed.Loader(source, infeed.Fixed(2)).state_dict()).encode())
    assert not any(secret.encode() in content for content in stored for secret in SECRETS)


def test_options_under_a_protocol_go_to_that_protocol_alone(files, tmp_path):
    infeed.prepare(
        f"store://{files}/d.json",
        f"file://{tmp_path}/out",
        storage_options={"store": {"token": "x"}, "file": {"auto_mkdir": True}},
        **TEXT,
    )
    assert len(infeed.load(tmp_path / "out")) == len(RECORDS)


def test_a_folder_at_a_url_is_that_of_a_local_run_and_is_written_once(
    files, tmp_path, hook, cache_folder, small_blocks
):
    local, url = infeed.prepare(files / "a.jsonl", tmp_path / "local", **TEXT), f"store://{tmp_path}/out"
    assert infeed.prepare(files / "a.jsonl", url, **TEXT) == url
    expected = {path.name: path.read_bytes() for path in local.glob("[!.]*")}
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")} == expected
    assert not list(cache_folder.rglob("*.arrow"))
    changes = []
    hook(lambda verb, path: verb != "open" and changes.append(path))
    infeed.prepare(files / "a.jsonl", url, **TEXT)
    assert not changes
    shard = tmp_path / "out" / "shard-00000_0001.arrow"
    shard.write_bytes(
        shard.read_bytes().replace(b"a\0\0\0", b"b\0\0\0").replace(b"a\0a\0", b"b\0b\0").replace(b"aaaa", b"bbbb")
    )
    assert shard.read_bytes() != expected[shard.name]
    infeed.prepare(files / "a.jsonl", url, **TEXT)
    assert shard.read_bytes() == expected[shard.name]


def test_an_upload_that_is_interrupted_anywhere_leaves_the_old_data_or_the_new(
    files, write, tmp_path, hook, small_blocks
):
    url, other = f"store://{tmp_path}/out", write("other.jsonl", RECORDS[:8])
    for fatal in range(1, 99):
        hook(lambda verb, path: None)
        infeed.prepare(files / "a.jsonl", url, **TEXT)
        changes = []

        def interrupt(verb, path, changes=changes, fatal=fatal):
            if verb != "open":
                if len(changes) == fatal:
                    raise ConnectionError("lost")
                changes.append((verb, path.name))

        hook(interrupt)
        try:
            infeed.prepare(other, url, **TEXT)
            break
        except OSError:
            hook(lambda verb, path: None)
            is_new = ("put", "infeed.json") in changes
            assert len(list(infeed.load(url))) == (8 if is_new else len(RECORDS))
    assert fatal > 5
    assert infeed.load(url).sizes.tolist() == list(range(1, 9))
    assert not (tmp_path / "out" / "shard-00000_0002.arrow").exists()


def test_a_url_that_holds_other_files_is_refused(files):
    for url in (f"store://{files}", f"store://{files}/c.csv"):
        with pytest.raises(ValueError, match="does not hold prepared data"):
            infeed.prepare(files / "d.json", url, **TEXT)
