"""Who can read the cache, and what it keeps."""

import gzip
import os
import stat
import subprocess
import sys
import time

import fsspec
import pytest
from sources.test_tars import packed

import infeed
from infeed.store import cache


def load(data, **options):
    return infeed.load(data, tokenizer="bytes", **options)


def held(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def open_to_others(folder):
    """The files that another user can read, if they can enter `folder`."""

    def allows(path, modes):
        return path.stat().st_mode & modes

    files = (path for path in folder.rglob("*") if path.is_file() and allows(path, stat.S_IRGRP | stat.S_IROTH))
    above = lambda path: (one for one in path.parents if folder in one.parents)  # noqa: E731
    return [path for path in files if all(allows(one, stat.S_IXGRP | stat.S_IXOTH) for one in above(path))]


def test_nothing_in_the_cache_is_open_to_others_and_a_prepared_folder_follows_the_umask(write, tmp_path, cache_folder):
    before, path = os.umask(0), write("a.jsonl", [{"text": "a", "name": "Ann"}])
    try:
        sources = [load(path), load(write("a.tgz", gzip.compress(packed([("a.txt", b"Ann")]))))]
        list(infeed.load(infeed.prepare(path, f"memory://{tmp_path}/tokens", tokenizer="bytes")))
        fsspec.filesystem("memory").rm(f"{tmp_path}/tokens", recursive=True)
        with pytest.raises(ValueError, match="line 2"):
            infeed.prepare(write("b.jsonl", '{"text": "a"}\n{'), f"memory://{tmp_path}/other", tokenizer="bytes")
        folder = infeed.prepare(path, tmp_path / "out", tokenizer="bytes")
    finally:
        os.umask(before)
    assert (len(sources), b"Ann" in held(cache_folder), open_to_others(cache_folder)) == (2, True, [])
    assert folder / "index.bin" in open_to_others(tmp_path)


def test_each_user_of_a_shared_cache_has_a_part_of_it(write, cache_folder, monkeypatch):
    load(path := write("a.txt", "a"))
    own = cache.entries()
    monkeypatch.setattr(os, "geteuid", lambda: cache_folder.stat().st_uid + 1)
    load(path)
    (other,) = cache.entries()
    assert (other.name, other.parents[2], open_to_others(cache_folder)) == (own[0].name, cache_folder, [])
    assert cache.is_cached(other)


@pytest.mark.parametrize("name", ["a.jsonl", "folder", "a.tgz"])
def test_only_the_latest_version_of_a_file_is_kept(name, write, tmp_path, cache_folder):
    load(write("other.txt", "kept"))
    for version in range(4):
        rows = [{"text": "a", "note": f"version {version}"}]
        if name == "a.tgz":
            write(name, gzip.compress(packed([("a.txt", b"a"), ("a.cls", b"version %d" % version)])))
        else:
            write("folder/a.jsonl" if name == "folder" else name, rows)
        load(tmp_path / name, **{"tokenize": "text"} if version == 1 and name != "a.tgz" else {})
    assert [b"version %d" % version in held(cache_folder) for version in range(4)] == [False] * 3 + [True]
    assert len(cache.entries()) == (3 if name == "a.tgz" else 2)


def test_a_version_is_kept_while_another_file_has_it_or_a_process_uses_it(write):
    def entries_after(text):
        load(write("a.txt", text))
        return len(cache.entries())

    load(write("copy.txt", "one"))
    assert (entries_after("one"), entries_after("two")) == (1, 2)
    script = "import sys, infeed; data = infeed.load(sys.argv[1], tokenizer='bytes'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, write("a.txt", "two")], **pipes) as other:
        other.stdout.readline()
        here = load(write("a.txt", "three"))
        assert entries_after("four") == 4
        other.kill()
    del here
    assert entries_after("five") == 2


def test_an_entry_that_was_not_opened_for_long_goes(write, cache_folder):
    kept = load(write("a.txt", "a"))
    load(write("b.txt", "b"))
    for path in cache_folder.rglob("*"):
        os.utime(path, (time.time() - 3e6,) * 2)
    cache._drop_unused.cache_clear()
    load(write("c.txt", "c"))
    assert sorted(infeed.load(entry)[0]["input_ids"][0] for entry in cache.entries()) == [kept[0]["input_ids"][0], 99]
