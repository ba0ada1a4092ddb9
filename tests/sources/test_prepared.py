"""Prepared data and the cache: built once, continued after a kill, and never wrong."""

import json
import pickle
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import infeed
from infeed.store import cache
from infeed.store.writer import Writer
from infeed.text.tokenizer import Bytes

FIXTURE = Path(__file__).parents[1] / "fixtures" / "prepared_v1"
PAIRS = [
    {"prompt": f"{i}?", "response": "é" * (i % 7) or "e", "id": f"00{i}", "edges": [[i, 0]] * (i % 3)}
    for i in range(40)
]

# Prepares with three lines to a block, prints a line for each response tokenised, and dies at the one given.
SCRIPT = """
import os, resource, signal, sys
import infeed, infeed.readers.lines
from infeed.text.tokenizer import Bytes
infeed.readers.lines.ROWS_AT_ONCE = 3
path, folder, fatal, room = sys.argv[1:]

class Watched(Bytes):
    def encode(self, texts):
        if fatal in texts:
            os.kill(os.getpid(), signal.SIGKILL)
        os.write(1, b"".join(b"tokenised\\n" for text in texts if text.endswith("?")))
        return super().encode(texts)

if room:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), int(room)))
if folder:
    print(infeed.load(infeed.prepare(path, folder, tokenizer=Watched())).fingerprint)
else:
    print(infeed.load(path, tokenizer=Watched()).fingerprint)
"""


def start(path, folder="", fatal="none", room=""):
    command = [sys.executable, "-B", "-c", SCRIPT, *map(str, (path, folder, fatal, room))]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def pairs(write, small_blocks):
    return write("pairs.jsonl", PAIRS)


@pytest.fixture(scope="module")
def expected():
    return infeed.load(PAIRS, tokenizer="bytes")


def without_targets(records):
    return [{name: value for name, value in record.items() if name != "target_turns"} for record in records]


def test_the_part_files_are_plain_arrow(pairs, tmp_path, expected, examples):
    folder = infeed.prepare(pairs, tmp_path / "out", tokenizer="bytes")
    shards = sorted(folder.glob("*.arrow"))
    table = pa.concat_tables(pa.ipc.open_file(path).read_all() for path in shards)
    assert len(shards) > 1
    assert table.drop_columns("target_spans").to_pylist() == without_targets(examples(expected))
    assert table["target_spans"][2].as_py() == [{"start": 2, "end": 6}]
    pairs.unlink()
    for source in (infeed.load(folder), pickle.loads(pickle.dumps(infeed.load(folder)))):
        assert (examples(source), source.fingerprint) == (examples(expected), expected.fingerprint)
    assert list(infeed.load(folder, columns=["input_ids"])[0]) == ["input_ids", "target_turns"]


def test_version_1_of_the_format_opens_with_its_fingerprint(examples):
    source = infeed.load(FIXTURE)
    assert without_targets(examples(source)) == [
        {"input_ids": [49, 63, 97], "id": "007", "edges": [[0, 1]], "score": 0.5},
        {"input_ids": [50, 63, 195, 169], "id": "NA", "edges": [], "score": 2.0},
    ]
    assert source[1]["target_turns"].tolist() == [0, 0, 1, 1]
    assert source.fingerprint == "9b5d8821f24f6644071b8ab8188b7134"
    records = [
        {"prompt": "1?", "response": "a", "id": "007", "edges": [[0, 1]], "score": 0.5},
        {"prompt": "2?", "response": "é", "id": "NA", "edges": [], "score": 2.0},
    ]
    assert infeed.load(records, tokenizer="bytes").fingerprint == source.fingerprint


def test_a_later_version_is_refused_and_left_alone(pairs, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "out")
    manifest = json.dumps({**json.loads((folder / "infeed.json").read_text()), "version": 3})
    (folder / "infeed.json").write_text(manifest)
    for attempt in (lambda: infeed.load(folder), lambda: infeed.prepare(pairs, folder, tokenizer="bytes")):
        with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
            attempt()
    assert (folder / "infeed.json").read_text() == manifest


def test_the_key_covers_content_tokenizer_template_and_options(write):
    def word_level(**vocabulary):
        return tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))

    chat = [{"messages": [{"role": "user", "content": "a"}], "x": 1}]
    loads = [
        (write("a.txt", "a"), {"tokenizer": "bytes"}),
        (write("b.txt", "b"), {"tokenizer": "bytes"}),
        (write("a.txt", "a"), {"tokenizer": word_level(a=0)}),
        (write("a.txt", "a"), {"tokenizer": word_level(a=1)}),
        (write("a.txt", "a"), {"tokenizer": "bytes", "tokenize": "text"}),
        (write("a.jsonl", chat), {"tokenizer": "bytes"}),
        (write("a.jsonl", chat), {"tokenizer": "bytes", "columns": ["messages"]}),
        (write("a.jsonl", chat), {"tokenizer": "bytes", "chat_template": "1{{ messages[0].content }}"}),
        (write("a.jsonl", chat), {"tokenizer": "bytes", "chat_template": "2{{ messages[0].content }}"}),
        (pa.table({"text": pa.array(["c"]).dictionary_encode()}), {"tokenizer": "bytes"}),
        (pa.table({"text": pa.array(["d"]).dictionary_encode()}), {"tokenizer": "bytes"}),
    ]
    assert len({infeed.load(data, **options).fingerprint for data, options in loads}) == len(loads)
    infeed.load(write("moved.txt", "a"), tokenizer="bytes")
    assert len(cache.entries()) == len(loads)


def test_eight_processes_that_start_together_build_it_once(pairs, expected):
    outputs = [process.communicate()[0].split() for process in [start(pairs) for _ in range(8)]]
    assert [output[-1] for output in outputs] == [expected.fingerprint] * 8
    assert sorted(output.count("tokenised") for output in outputs) == [0] * 7 + [len(PAIRS)]


def test_a_killed_run_gives_no_data_and_is_continued(pairs, tmp_path, expected):
    killed = start(pairs, tmp_path / "out", fatal="36?")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match="Run `infeed prepare` again"):
        infeed.load(tmp_path / "out")
    *work, fingerprint = start(pairs, tmp_path / "out").communicate()[0].split()
    assert (len(work), fingerprint) == (len(PAIRS) - 18, expected.fingerprint)  # Two shards were finished.


@pytest.mark.parametrize("spoiled", [None, "shard-00000.arrow", ".task-*"])
@pytest.mark.parametrize("stop", [3, 4, 6, 9])
def test_a_run_stopped_at_any_table_ends_as_an_unbroken_one(write, small_blocks, tmp_path, monkeypatch, stop, spoiled):
    """One table is skipped whole, and the ids widen twice, which ends a file early."""
    ids = [*[None] * 12, *range(6), *[0.5] * 12]
    path = write("a.jsonl", [{"text": None if i in (3, 4, 5, 10) else "a" * i, "id": ids[i]} for i in range(30)])
    add, added = Writer.add, count(1)

    def prepared(name):
        with pytest.warns(UserWarning, match="Skipped 4"):
            source = infeed.load(infeed.prepare(path, tmp_path / name, tokenizer="bytes", on_error="skip"))
        return source.fingerprint, source.skipped, [example["id"] for example in source]

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "add", lambda *given: 1 / 0 if next(added) == stop else add(*given))
        with pytest.raises(ZeroDivisionError):
            infeed.prepare(path, tmp_path / "stopped", tokenizer="bytes", on_error="skip")
    if spoiled:
        next((tmp_path / "stopped").glob(spoiled)).write_bytes(b"{}")
    assert prepared("stopped") == prepared("unbroken")


def test_sizes_are_right_when_the_index_outgrows_what_a_process_keeps(pairs, tmp_path, expected, monkeypatch):
    monkeypatch.setattr("infeed.store.index._MOST_BYTES", 1000)
    source = infeed.load(infeed.prepare(pairs, tmp_path / "out", tokenizer="bytes"))
    for ids in np.random.default_rng(0).integers(0, len(PAIRS), (30, 5)):
        assert source.sizes_of(ids).tolist() == expected.sizes_of(ids).tolist()


def test_a_full_disk_is_an_error_and_the_next_run_is_right(pairs, tmp_path, expected):
    assert "Make room" in start(pairs, tmp_path / "out", room=5000).communicate()[1].splitlines()[-1]
    assert not list((tmp_path / "out").rglob("*draft*"))
    with pytest.raises(ValueError, match="damaged or missing"):
        infeed.load(tmp_path / "out")
    assert infeed.load(infeed.prepare(pairs, tmp_path / "out", tokenizer="bytes")).fingerprint == expected.fingerprint


def test_a_file_that_changes_while_it_is_read_is_not_kept(write):
    path = write("a.txt", "a\n")

    class Meddling(Bytes):
        def encode(self, texts):
            path.write_text("b\n")
            return super().encode(texts)

    with pytest.raises(ValueError, match="changed while it was being read"):
        infeed.load(path, tokenizer=Meddling())


@given(st.data())
def test_fuzz_damage_to_any_byte_of_any_file_is_an_error_and_never_a_wrong_example(tmp_path_factory, data):
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("damaged"), dirs_exist_ok=True)
    path = data.draw(st.sampled_from(sorted(folder.glob("[!.]*"))))
    content = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    content[at] ^= data.draw(st.sampled_from([1, 0x10, 0x80, 0xFF]))
    path.write_bytes(content[:at] if data.draw(st.booleans()) else content)
    with pytest.raises(ValueError, match=r"is damaged|Upgrade"):
        list(infeed.load(folder))


def spoil(folder):
    """Change a token of the last example."""
    path = max(folder.glob("*.arrow"))
    content = path.read_bytes()
    (tokens,) = (ids for kind in ("<i4", "<u2") if (ids := np.array(list(b"39?"), kind).tobytes()) in content)
    assert content.count(tokens) == 1
    path.write_bytes(content.replace(tokens, bytes(len(tokens))))


def test_opening_reads_no_tokens_and_damage_shows_before_a_batch_does(pairs, tmp_path, expected, examples):
    folder = infeed.prepare(pairs, tmp_path / "out", tokenizer="bytes")
    spoil(folder)
    source = infeed.load(folder)
    assert (source.fingerprint, source[0]["id"]) == (expected.fingerprint, "000")
    with pytest.raises(ValueError, match=r"shard-00000_0002\.arrow is damaged"):
        list(infeed.Loader(source, infeed.Fixed(4)))
    assert examples(infeed.load(infeed.prepare(pairs, folder, tokenizer="bytes"))) == examples(expected)


def test_a_damaged_cache_entry_is_built_anew(pairs, expected, examples):
    infeed.load(pairs, tokenizer="bytes")
    (entry,) = cache.entries()
    spoil(entry)
    assert examples(infeed.load(pairs, tokenizer="bytes")) == examples(expected)
    manifest = entry / "infeed.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"version": 2', b'"version": 9'))
    assert examples(infeed.load(pairs, tokenizer="bytes")) == examples(expected)
    (entry / "index.bin").write_bytes(b"")
    assert examples(infeed.load(pairs, tokenizer="bytes")) == examples(expected)


@given(st.data())
def test_fuzz_damage_to_any_byte_of_a_cache_entry_is_mended(write, examples, data):
    path = write("a.jsonl", [{"prompt": "a", "response": "b", "id": 1}, {"prompt": "c", "response": "d", "id": "x"}])
    sound = examples(infeed.load(path, tokenizer="bytes"))
    file = data.draw(st.sampled_from(sorted(cache.entries()[0].glob("[!.]*"))))
    content = bytearray(file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    file.write_bytes(content)
    assert examples(infeed.load(path, tokenizer="bytes")) == sound


def test_damage_to_a_cache_entry_in_use_is_an_error_and_the_next_load_is_right(pairs, expected, examples):
    sent = pickle.dumps(infeed.load(pairs, tokenizer="bytes"))
    spoil(*cache.entries())
    with pytest.raises(ValueError, match="load again"):
        list(pickle.loads(sent))
    assert examples(infeed.load(pairs, tokenizer="bytes")) == examples(expected)


def test_version_1_1_of_the_format_opens_with_its_irregular_fields(examples):
    source = infeed.load(FIXTURE.with_name("prepared_v1_1"))
    assert examples(source) == [
        {"input_ids": [97], "id": 1, "url": None, "meta": {"title": "Dune"}, "marks": [[1], [2, 3]]},
        {"input_ids": [98, 99], "id": "b2", "url": "u", "meta": {"title": 1984}, "marks": [[4]]},
    ]
    assert source.fingerprint == "4f34b134c3096c30eee5ca8db364dc3b"


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.parametrize("options", [{}, {"fixed": ["id"]}], ids=["by the index", "whole"])
def test_version_1_3_of_the_format_opens(prefix, options):
    source = infeed.load(f"{prefix}{FIXTURE.with_name('prepared_v1_3')}", **options)
    assert dict(zip(source.dims, source.sizes.T.tolist(), strict=True)) == {
        "audio": [12, 22, 32],
        "input_ids": [2, 3, 4],
    }
    assert [example["target_turns"].tolist() for example in source] == [[0, 0], [0, 0, 1], [0, 0, 1, 1]]
    assert [example["url"] for example in source] == ["u", "u", None]
    assert [example["meta"] for example in source] == [{"at": (n, b"a")} for n in range(3)]
    assert options or source.fingerprint == "108a71f35a1dcb272d4d17db2ddd19bc"


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.parametrize("options", [{}, {"dims": {"tokens": "input_ids"}}], ids=["by the index", "whole"])
@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [("", "8dda49600921a56ccfcd33cb657d3157"), ("_in_parts", "eab0827f1ad0b58e1076d58bbb2d8ef1")],
)
def test_version_2_of_the_format_opens(name, fingerprint, prefix, options, examples):
    source = infeed.load(f"{prefix}{FIXTURE.with_name('prepared_v2')}{name}", **options)
    assert examples(source) == [
        {"input_ids": list(b"1?a"), "url": "u", "target_turns": [0, 0, 1]},
        {"input_ids": list(b"2?bc"), "url": "v", "target_turns": [0, 0, 1, 1]},
        {"input_ids": list(b"33?d"), "url": None, "target_turns": [0, 0, 0, 1]},
    ]
    assert options or source.fingerprint == fingerprint


def test_the_input_is_known_whatever_tokenising_makes_of_it(pairs, write, tmp_path, monkeypatch):
    def known(data=pairs, **options):
        return infeed.load(data, tokenizer="bytes", **options).input_fingerprint

    source = infeed.load(pairs, tokenizer="bytes")
    for number, data in enumerate([source, pairs]):
        folder = infeed.prepare(data, tmp_path / str(number), **{"tokenizer": "bytes"} if number else {})
        assert infeed.load(folder).input_fingerprint == known()
    others = [known(write("other.jsonl", PAIRS[::-1])), known(columns=["prompt", "response"]), known(unplanned="edges")]
    assert len({known(), infeed.load(folder, columns=["input_ids"]).input_fingerprint, *others}) == 5
    encode = Bytes.encode
    monkeypatch.setattr(Bytes, "encode", lambda self, texts: encode(self, [text.replace("?", "!") for text in texts]))
    monkeypatch.setattr("infeed.sources.convert._RECIPE", -1)
    corrected = infeed.load(pairs, tokenizer="bytes")
    assert (corrected.fingerprint != source.fingerprint, corrected.input_fingerprint) == (
        True,
        source.input_fingerprint,
    )


def test_preparing_into_a_folder_of_an_earlier_version_leaves_none_of_its_files(pairs, tmp_path):
    for number, prefix in enumerate(["", "file://"]):
        folder = shutil.copytree(FIXTURE, tmp_path / str(number))
        assert len(infeed.load(infeed.prepare(pairs, f"{prefix}{folder}", tokenizer="bytes"))) == len(PAIRS)
        assert not list(folder.glob("*.npy"))


def test_prepare_replaces_only_its_own_files_and_only_on_success(pairs, write, tmp_path):
    with pytest.raises(ValueError, match="does not hold prepared data"):
        infeed.prepare(pairs, tmp_path, tokenizer="bytes")
    folder = infeed.prepare(pairs, tmp_path / "out", tokenizer="bytes")
    write("out/notes.md", "mine")
    with pytest.raises(ValueError, match="line 1"):
        infeed.prepare(write("bad.jsonl", "{"), folder, tokenizer="bytes")
    assert len(infeed.load(folder)) == len(PAIRS)
    assert len(infeed.load(infeed.prepare(write("a.txt", "a"), folder, tokenizer="bytes"))) == 1
    assert {path.name for path in folder.glob("[!.]*")} == {
        "infeed.json",
        "notes.md",
        "shard-00000-2.arrow",
        "index-2.bin",
    }
