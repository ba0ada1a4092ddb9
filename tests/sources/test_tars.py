"""WebDataset's tar shards."""

import errno
import gzip
import io
import json
import os
import pickle
import tarfile
import warnings
from itertools import islice

import fsspec
import numpy as np
import pytest
from stores import watching
from webdataset import tariterators

import infeed
from infeed import Dynamic, Fixed, Loader
from infeed.cli import main


def packed(members, format=tarfile.PAX_FORMAT):
    """A content of None makes a directory, and a string a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return buffer.getvalue()


def clip(n):
    return np.full(10 + n * 37 % 900, n, np.int16)


def members_of(numbers):
    for n in numbers:
        yield f"{n:04}.pcm", clip(n).tobytes()
        yield f"{n:04}.json", json.dumps({"samples": len(clip(n)), "language": "de" if n % 3 else "en"}).encode()
        yield f"{n:04}.txt", f"clip {n}".encode()
        yield f"{n:04}.cls", b"%d\n" % n


def decode(example, rng):
    return {"audio": np.frombuffer(example["pcm"], np.int16), "cls": example["cls"]}


def clips_in(items):
    """The numbers of the clips, each checked."""
    found = []
    for item in items:
        for row in np.flatnonzero(item["example_mask"]):
            found.append(int(item["cls"][row]))
            np.testing.assert_array_equal(item["audio"][row][item["audio_mask"][row]], clip(found[-1]))
    return found


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for shard in range(3):
        (folder / f"shard-{shard:03}.tar").write_bytes(packed(members_of(range(10 * shard, 10 * shard + 10))))
    return folder


def saved(tmp_path, content, name="one.tar"):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else packed(content))
    return path


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_samples_are_those_of_webdataset(tmp_path, format):
    long = "d" * 120 + "/" + "n" * (60 if format == tarfile.USTAR_FORMAT else 300)
    names = ["__meta__/a.bin", "a.JPG", "a.seg.png", "v1.0/b.jpg", "./c.jpg", "./c.pth", f"{long}.jpg", "é ü.jpg"]
    members = [("v1.0", None), *((name, name.encode() * n * 40) for n, name in enumerate(names)), ("a.JPG", b"")]
    with (path := saved(tmp_path, packed(members, format))).open("rb") as stream:
        files = tariterators.tar_file_expander([{"url": "", "stream": stream}])
        theirs = [{k: v for k, v in one.items() if k != "__url__"} for one in tariterators.group_by_keys(files)]
    data = infeed.load(path)
    assert [{name: value for name, value in one.items() if value is not None} for one in data] == theirs
    assert data.sizes.tolist() == [sum(len(v) for k, v in one.items() if k != "__key__") for one in theirs]


def test_every_way_to_name_the_shards_gives_the_same_data(shards, tmp_path):
    paths, memory = sorted(shards.iterdir()), fsspec.filesystem("memory")
    for path in paths:
        memory.pipe(f"/named/{path.name}", path.read_bytes())
    squeezed = [
        saved(tmp_path, gzip.compress(paths[n].read_bytes()), f"{n}.{e}") for n, e in enumerate(["tgz", "tar.gz"])
    ]
    names = [shards, f"{shards}/*.tar", paths, f"{shards}/shard-{{000..002}}.tar", [*squeezed, paths[2]]]
    names += ["memory://named/shard-{000..002}.tar", "memory://named/*.tar"]
    sources = [infeed.load(name, sizes={"audio": "samples"}) for name in names]
    assert len({source.fingerprint for source in sources}) == 1
    for source in sources:
        assert sorted(clips_in(Loader(source, Dynamic(2000), transform=decode))) == list(range(30))
    with pytest.raises(FileNotFoundError, match=r"shard-003\.tar"):
        infeed.load(f"{shards}/shard-{{000..999}}.tar")


def test_metadata_serves_as_columns(shards, capsys):
    data = infeed.load(shards, tokenizer="bytes", sizes={"audio": "samples"})
    assert dict(zip(data.dims, data.sizes[12], strict=True)) == {"audio": len(clip(12)), "input_ids": len("clip 12")}
    assert (data[12]["__key__"], data[12]["cls"], json.loads(data[12]["json"])["language"]) == ("0012", 12, "en")
    for languages in Loader(data.group_by("language"), Fixed(4), collate=lambda some: {e["language"] for e in some}):
        assert len(languages) == 1
    picked = infeed.load(shards, columns={"sound": "pcm"}, sizes=lambda c: [len(one) // 2 for one in c["sound"]])
    assert (picked[7], picked.sizes[7]) == ({"sound": clip(7).tobytes()}, len(clip(7)))
    with pytest.raises(SystemExit):
        main(["plan", str(shards), "--tokenizer", "bytes"])
    assert "30 examples" in capsys.readouterr().out


def test_shards_are_indexed_once_and_not_copied(tmp_path, cache_folder, monkeypatch):
    path = saved(tmp_path, [(f"{n}.bin", os.urandom(1 << 18)) for n in range(8)])
    first = infeed.load(path)
    assert sum(file.stat().st_size for file in cache_folder.rglob("*")) < 1 << 17
    monkeypatch.delattr(tarfile, "TarFile")
    assert list(infeed.load(path)) == list(first) == list(pickle.loads(pickle.dumps(first)))


def test_views_joins_and_mixtures_read_the_right_members(shards):
    first, second = (infeed.load(f"{shards}/shard-00{n}.tar", sizes={"audio": "samples"}) for n in ("{0..1}", 2))
    joined = infeed.concat([second, first[5:].filter(lambda example: example["cls"] % 2)])
    expected = [*range(20, 30), *range(5, 20, 2)]
    assert clips_in(Loader(joined, Fixed(4), transform=decode, shuffle=False)) == expected
    assert joined.column("pcm").tolist() == [clip(n).tobytes() for n in expected]
    mixture = infeed.mix({"first": first, "second": second}, by="examples")
    assert sorted(clips_in(Loader(mixture, Dynamic(2000), transform=decode))) == list(range(30))


def test_worker_processes_resume_after_the_shards_have_moved(shards, tmp_path):
    def by_value(example, rng):  # A worker cannot import this module.
        return {"audio": np.frombuffer(example["pcm"], np.int16), "cls": example["cls"]}

    first = Loader(infeed.load(shards, sizes={"audio": "samples"}), Dynamic(2000), transform=decode)
    seen = clips_in(islice(first, 3))
    state, moved = first.state_dict(), shards.rename(tmp_path / "moved")
    data = infeed.load(moved, sizes={"audio": "samples"})
    second = Loader(data, Dynamic(2000), transform=by_value, workers=1, processes=True)
    second.load_state_dict(state)
    assert sorted(seen + clips_in(second)) == list(range(30))


def test_prepared_shards_need_their_tar_files_no_more(shards, tmp_path):
    source = infeed.load(shards, tokenizer="bytes")
    expected = [(example["pcm"], example["input_ids"].tolist()) for example in source]
    folders = infeed.prepare(shards, tmp_path / "a", tokenizer="bytes"), infeed.prepare(source, tmp_path / "b")
    for path in shards.iterdir():
        path.unlink()
    for folder in folders:
        assert [(example["pcm"], example["input_ids"].tolist()) for example in infeed.load(folder)] == expected


def test_a_folder_packed_as_it_lies_on_a_mac_gives_the_clean_samples(tmp_path):
    members = list(members_of(range(4)))
    litter = [("d", None), ("d/.DS_Store", b"x"), ("._d", b"x"), ("__MACOSX/d/._0001.txt", b"\xff")]
    littered = [
        (f"d/{mark}{name}", b"\0\5\x16\7" if mark else content) for name, content in members for mark in ("._", "")
    ]
    clean = infeed.load(saved(tmp_path, [(f"d/{name}", content) for name, content in members], "clean.tar"))
    with warnings.catch_warnings(action="error"):
        found = infeed.load(saved(tmp_path, litter + sorted(littered, key=lambda one: one[0][-3:])))
    assert list(found) == list(clean)


def test_links_give_their_files_and_no_member_is_left_out(tmp_path):
    members = [("d/a.jpg", "b.jpg"), ("d/b.jpg", b"1"), ("README", b"x"), ("e/c.jpg", "../d/b.jpg")]
    assert infeed.load(saved(tmp_path, members)).column("jpg").tolist() == [b"1"] * 3
    (folder := tmp_path / "twice").mkdir()
    (folder / "a.txt").write_text("same")
    os.link(folder / "a.txt", folder / "b.txt")
    with tarfile.open(tmp_path / "hard.tar", "w") as archive:
        archive.add(folder, "twice")
    assert infeed.load(tmp_path / "hard.tar").column("txt").tolist() == ["same"] * 2
    for member, cause in [(("b.jpg", "/far/b.jpg"), "is a link to"), (("0001", b"x"), "'0001'.*has no extension")]:
        with pytest.raises(ValueError, match=cause):
            infeed.load(saved(tmp_path, [("a.jpg", b"1"), member]))


def test_a_tar_file_beside_other_data_is_refused_unless_that_was_unpacked_from_it(tmp_path):
    saved(tmp_path, b"1 2 3\n", "unpacked.ids")
    saved(tmp_path, gzip.compress(packed([("./unpacked.ids", b"1 2 3\n")])), "download.tgz")
    assert infeed.load(tmp_path).sizes.tolist() == [3]
    saved(tmp_path, [("a.jpg", b"1")], "download.tgz").rename(tmp_path / "one.tar")
    with pytest.raises(ValueError, match=r'one\.tar lies beside.*format="tar"'):
        infeed.load(tmp_path)
    assert infeed.load(tmp_path, format="tar")[0]["jpg"] == b"1"
    assert infeed.load(f"{tmp_path}/*.ids").sizes.tolist() == [3]


@pytest.mark.parametrize("options", [{"columns": {"text": "caption", "jpg": "jpg"}}, {"tokenize": "caption"}])
def test_a_member_that_is_tokenised_is_a_text(tmp_path, options):
    (example,) = infeed.load(
        saved(tmp_path, [("0.caption", b"kite"), ("0.jpg", b"\xff")]), tokenizer="bytes", **options
    )
    assert (bytes(example.get("input_ids", example.get("caption")).tolist()), example["jpg"]) == (b"kite", b"\xff")


def test_a_missing_member_is_none_until_it_is_needed(tmp_path):
    path = saved(tmp_path, [("a.txt", b"no picture"), ("b.jpg", b"12"), ("b.txt", b"yes"), ("c.jpg", b"")])
    assert [(one["jpg"], one["txt"]) for one in infeed.load(path)] == [
        (None, "no picture"),
        (b"12", "yes"),
        (b"", None),
    ]
    with pytest.raises(ValueError, match=r"sample 'a'.*'jpg' has a null or missing"):
        infeed.load(path, columns=["jpg", "txt"])
    with pytest.warns(UserWarning, match="Skipped 2"):
        assert list(infeed.load(path, columns=["jpg", "txt"], on_error="skip")) == [{"jpg": b"12", "txt": "yes"}]


@pytest.mark.parametrize(("name", "cause"), [("b.json", "is not JSON"), ("b.txt", "is not UTF-8")])
def test_bad_metadata_names_its_sample_or_is_skipped(tmp_path, name, cause):
    path = saved(tmp_path, [("a.jpg", b"1"), (name, b"{" if "JSON" in cause else b"\xe9"), ("c.jpg", b"3")])
    with pytest.raises(ValueError, match=f"one.tar, sample 'b': its .* {cause}"):
        infeed.load(path)
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert infeed.load(path, on_error="skip").column("jpg").tolist() == [b"1", b"3"]


def test_a_shard_that_is_cut_off_anywhere_is_refused(tmp_path):
    whole = packed([("a.jpg", b"1" * 700), ("n" * 200 + ".jpg", b"2"), ("c.txt", b"3" * 600)])
    for end in [*range(0, len(whole.rstrip(b"\0")) + 900, 128), 1, 511]:
        with pytest.raises(ValueError, match=r"one\.tar is cut off"):
            infeed.load(saved(tmp_path, whole[:end]))


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("one.tar", gzip.compress, "not a tar file.*compressed"),
        ("one.tar", lambda whole: whole[:1024] + b"x" + whole[1025:], "damaged at byte 1,024"),
        ("one.tar", lambda whole: whole + whole, "several tar files in one"),
        ("one.tar", lambda whole: whole[:1024] + whole, "'a.jpg' in .* is the second 'jpg'"),
        ("one.tar", lambda whole: packed([]), "no examples"),
        ("one.tar.gz", lambda whole: gzip.compress(whole)[:-20], "cut off"),
    ],
)
def test_a_bad_shard_is_refused_with_its_cause(tmp_path, name, spoil, cause):
    with pytest.raises(ValueError, match=cause):
        infeed.load(saved(tmp_path, spoil(packed([("a.jpg", b"1"), ("b.jpg", b"2")])), name))


@pytest.mark.parametrize("protocol", ["", "memory://"])
@pytest.mark.parametrize("size", [1, 600])
def test_a_changed_shard_stops_its_readers_and_is_indexed_anew(tmp_path, protocol, size):
    def write(members):
        with fsspec.open(name, "wb") as file:
            file.write(packed(members))

    name = f"{protocol}{tmp_path}/one.tar"
    write([("a.jpg", b"1"), ("b.jpg", b"2")])
    data = infeed.load(name)
    write([("a.jpg", b"1" * size), ("b.jpg", b"3")])
    with pytest.raises(ValueError, match=r"one\.tar has changed"):
        list(Loader(data, Fixed(2), collate=list, on_error="filler"))
    assert infeed.load(name)[1]["jpg"] == b"3"
    assert infeed.load(name).fingerprint != data.fingerprint


@pytest.mark.parametrize(
    "names",
    [
        [f"clip{i}.{i}s.wav" for i in range(100)],
        [f"lecture.{i:03}.{end}" for i in range(2) for end in ("wav", "txt")],
        [f"{talk}.{i}.{end}" for talk in "ab" for i in range(3) for end in ("wav", "json")],
        [f"{name}.{end}" for name in ("ann.lee", "bob.ray") for end in ("wav", "txt")],
        [f"www.{site}.org.wav" for site in "abcdef"],
        ["plain.wav", "take.1.wav", "take.2.wav"],
    ],
)
def test_dots_that_would_merge_samples_are_refused_with_a_remedy_that_works(tmp_path, names):
    path, kinds = saved(tmp_path, [(name, b"1") for name in names]), sorted({name.split(".")[-1] for name in names})
    with pytest.raises(ValueError, match="several dots") as refusal:
        infeed.load(path)
    assert f"columns={kinds}" in str(refusal.value)
    keys = infeed.load(path, columns=["__key__", *kinds]).column("__key__")
    assert keys.tolist() == list(dict.fromkeys(name.rpartition(".")[0] for name in names))


@pytest.mark.parametrize(
    "ends",
    [[f"{n}.jpg" for n in range(100)], ["jpg", "seg.png"], ["left.png", "right.png"], ["0.jpg", "1.jpg", "json"]],
)
def test_fields_may_have_dots(tmp_path, ends):
    path = saved(tmp_path, [(f"sample{i}.{end}", b"1") for i in range(3) for end in ends])
    assert infeed.load(path).sizes.tolist() == [len(ends)] * 3
    assert list(infeed.load(path, columns=ends)[2]) == ends


@pytest.mark.parametrize("where", ["store", "disk"])
def test_an_outage_raises_and_makes_no_filler(tmp_path, monkeypatch, where):
    def fail(*_):
        raise ConnectionResetError("reset") if where == "store" else OSError(errno.EIO, "Input/output error")

    (path := tmp_path / "a.tar").write_bytes(packed(members_of(range(12))))
    watch = watching()
    data = infeed.load(f"watched://{path}" if where == "store" else path, sizes={"audio": "samples"})
    loader = Loader(data, Fixed(4), transform=decode, on_error="filler", prefetch=0)
    found = clips_in(islice(loader, 1))
    with monkeypatch.context() as patch:
        patch.setattr(*(watch, "spoil") if where == "store" else (type(path), "open"), fail)
        with pytest.raises(OSError, match=r"a\.tar"):
            next(iter(loader))
    assert sorted(found + clips_in(loader)) == list(range(12))
