"""`prepare` as tasks: the spans of files, workers that write their own shards, and files that come later."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import Noting

import infeed
from infeed.text.tokenizer import Bytes

TEXTS = [f"text {i} " + "é" * (i % 7) for i in range(300)]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("infeed.readers.input._LEAST_SPAN", 64)
    monkeypatch.setattr("infeed.readers.lines.BYTES_AT_ONCE", 64)


@pytest.fixture(params=[0, 1 << 27], ids=["described apart", "described at once"])
def described(request, monkeypatch):
    monkeypatch.setattr("infeed.sources.convert._MOST_AT_ONCE", request.param)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "windows.txt", "a.parquet", "table"])
def test_the_spans_of_a_file_give_what_the_file_does(name, described, write, tmp_path, examples):
    if name.endswith(".txt"):
        data = write(name, "\n".join(TEXTS) if name == "a.txt" else "\ufeff" + "\r\n".join(TEXTS) + "\r\n")
    elif name == "a.jsonl":
        data = write(name, [{"prompt": "?", "response": text, "n": i or None} for i, text in enumerate(TEXTS)])
    elif (data := pa.table({"text": TEXTS})) and name != "table":
        pq.write_table(data, data := tmp_path / name, row_group_size=20)
    folder = infeed.prepare(data, tmp_path / "out", tokenizer="bytes")
    assert len({path.name[:11] for path in folder.glob("*.arrow")}) > 3
    for options in ({}, {"dims": {"tokens": "input_ids"}}):
        assert examples(infeed.load(folder, **options)) == examples(infeed.load(data, tokenizer="bytes"))
    assert infeed.load(folder).input_fingerprint == infeed.load(data, tokenizer="bytes").input_fingerprint


VALUES = st.sampled_from([None, 1, 2**60, 0.5, "a", [], [1], [[1], [2, 3]], [[1.5]], {"a": 1}, {"b": "c"}])


@given(st.lists(st.lists(VALUES, min_size=1, max_size=3), min_size=2, max_size=4), st.booleans())
def test_files_whose_fields_differ_give_what_one_reading_does(described, tmp_path_factory, examples, values, is_wide):
    root = tmp_path_factory.mktemp("differing")
    for number, some in enumerate(values):
        records = [{"input_ids": [number, 70_000 * is_wide * number], "x": value} for value in some]
        (root / f"{number}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    expected = infeed.load(root)
    source = infeed.load(infeed.prepare(root, tmp_path_factory.mktemp("out")))
    assert (examples(source), source.dims) == (examples(expected), expected.dims)
    assert source.sizes.tolist() == expected.sizes.tolist()


def test_small_tables_are_joined_into_the_blocks_of_a_large_corpus(write, tmp_path, examples, monkeypatch):
    monkeypatch.setattr("infeed.readers.input._LEAST_SPAN", 1 << 30)
    monkeypatch.setattr("infeed.readers.lines.BYTES_AT_ONCE", 1 << 13)
    monkeypatch.setattr("infeed.sources.prepare._LEAST_BLOCK", 1 << 20)
    path = write("a.jsonl", [text * 100 for text in TEXTS])
    source = infeed.load(infeed.prepare(path, tmp_path / "out", tokenizer="bytes"))
    assert examples(source) == examples(infeed.load(path, tokenizer="bytes"))
    assert len(source.block_starts) - 1 == 2


def test_a_bad_record_of_a_later_span_is_named_by_its_line(write, tmp_path):
    path = write("a.jsonl", [{"text": 3 if i in (100, 250) else text} for i, text in enumerate(TEXTS)])
    with pytest.raises(ValueError, match=r"a\.jsonl, line 101: field 'text' is 3"):
        infeed.prepare(path, tmp_path / "out", tokenizer="bytes")
    with pytest.warns(UserWarning, match="Skipped 2"):
        source = infeed.load(infeed.prepare(path, tmp_path / "out", tokenizer="bytes", on_error="skip"))
    assert [one.place for one in source.skipped] == [f"{path}, line {n}" for n in (101, 251)]


def test_a_file_that_repeats_another_is_refused(write, tmp_path):
    for name in ("in/a.jsonl", "in/a (1).jsonl"):
        write(name, TEXTS)
    with pytest.raises(ValueError, match="would come twice"):
        infeed.prepare(tmp_path / "in", tmp_path / "out", tokenizer="bytes")


def test_the_turns_of_a_chat_stay_one_record(described, write, tmp_path):
    chats = [[{"role": role, "content": text} for role in ("user", "assistant") * 2] for text in TEXTS[:40]]
    options = {"tokenizer": "bytes", "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    path = write("a.jsonl", [{"messages": chat} for chat in chats])
    source = infeed.load(infeed.prepare(path, tmp_path / "out", each_turn=True, **options))
    assert source.record_numbers().tolist() == np.repeat(np.arange(0, 80, 2), 2).tolist()


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_only_files_that_are_new_or_changed_are_prepared(prefix, described, write, tmp_path, examples):
    tokenizer = Noting(tmp_path / "log")

    def prepared():
        source = infeed.load(infeed.prepare(tmp_path / "in", f"{prefix}{tmp_path}/out", tokenizer=tokenizer))
        assert examples(source) == examples(infeed.load(tmp_path / "in", tokenizer="bytes"))
        listed = json.loads((tmp_path / "out" / "infeed.json").read_bytes())
        assert files_of(tmp_path / "out").keys() == {"infeed.json"} | {
            entry["file"] for entry in listed["parts"] + listed["indexes"]
        }
        return sorted(text for _, text in tokenizer.taken())

    for name, texts in [("b", TEXTS[:100]), ("c", TEXTS[100:200]), ("a", TEXTS[200:]), ("b", TEXTS[:50])]:
        write(f"in/{name}.jsonl", texts)
        assert prepared() == sorted(texts)
    (tmp_path / "in" / "c.jsonl").unlink()
    assert prepared() == []


def test_a_file_that_is_taken_away_leaves_no_trace_in_the_types(write, tmp_path, examples):
    write("in/a.jsonl", [{"input_ids": [1], "n": 1}])
    other = write("in/b.jsonl", [{"input_ids": [70_000], "n": 0.5}])
    infeed.prepare(tmp_path / "in", tmp_path / "out")
    other.unlink()
    (example,) = examples(infeed.load(infeed.prepare(tmp_path / "in", tmp_path / "out")))
    assert repr(example) == "{'input_ids': [1], 'n': 1}"


@pytest.mark.parametrize(("largest", "stored"), [(65_535, pa.uint16()), (65_536, pa.int32()), (-1, pa.int32())])
@pytest.mark.parametrize("collate", [infeed.Arrays(), infeed.CausalLM()], ids=["Arrays", "CausalLM"])
def test_ids_take_two_bytes_where_all_fit_and_come_back_as_they_were(largest, stored, collate, tmp_path):
    ids = [list(range(i, 2 * i + 2)) for i in range(40)] + [[3, largest]]
    table = pa.table({"input_ids": pa.array(ids, pa.list_(pa.int32()))})
    folder = infeed.prepare(table, tmp_path / "out")
    assert {pa.ipc.open_file(path).schema[0].type.value_type for path in folder.glob("*.arrow")} == {stored}
    if largest > 0:
        wide = infeed.load([{"input_ids": np.array([70_000] * 3, np.int32)}])
        loaders = [
            infeed.Loader(infeed.concat([infeed.load(data), wide]), infeed.Pack(16, oversize="split"), collate=collate)
            for data in (folder, table)
        ]
        for batch, expected in zip(*loaders, strict=True):
            np.testing.assert_array_equal(batch["input_ids"], expected["input_ids"], strict=True)


def test_local_workers_write_what_this_process_would_and_a_killed_one_loses_its_task(
    described, write, tmp_path, monkeypatch
):
    for number in range(12):
        write(f"in/{number:02}.jsonl", TEXTS[25 * number :][:25])
    monkeypatch.setattr("infeed.readers.input._LEAST_SPAN", 1 << 20)
    monkeypatch.setattr("infeed.readers.lines.BYTES_AT_ONCE", 1 << 20)
    monkeypatch.chdir(tmp_path)
    tokenizer = Noting(tmp_path / "log", TEXTS[260])
    expected = files_of(infeed.prepare("in", "here", tokenizer=Noting(tmp_path / "unread")))
    monkeypatch.setattr("infeed.sources.prepare._LEAST_SHARED", 0)
    with pytest.raises(RuntimeError, match=r"Worker process \d+ died"):
        infeed.prepare("in", "out", tokenizer=tokenizer)
    tokenizer.taken()
    assert files_of(infeed.prepare("in", "out", tokenizer=tokenizer)) == expected
    processes, texts = zip(*tokenizer.taken(), strict=True)
    assert str(os.getpid()) not in processes
    assert set(TEXTS[250:275]) <= set(texts) <= set(TEXTS[250:])


class Unimportable(Bytes):
    """No other process finds this module."""


@pytest.mark.parametrize(("prefix", "tokenizer"), [("memory://", "bytes"), ("", Unimportable())])
def test_work_that_other_processes_cannot_do_is_done_here(prefix, tokenizer, write, tmp_path, monkeypatch):
    monkeypatch.setattr("infeed.sources.prepare._LEAST_SHARED", 0)
    folder = infeed.prepare(write("a.jsonl", TEXTS), f"{prefix}{tmp_path}/out", tokenizer=tokenizer)
    assert infeed.load(folder).sizes.tolist() == [len(text.encode()) for text in TEXTS]
