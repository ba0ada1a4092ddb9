"""`on_error="skip"` gives what the data without its bad records gives, and says what it left out."""

import gzip
import json
import warnings
from collections import UserList

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import infeed


def skipping(data, **options):
    """The source, and the one warning about skipping."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        source = infeed.load(data, on_error="skip", **options)
    (told,) = [str(one.message) for one in caught if "Skipped" in str(one.message)] or [""]
    return source, told


def numbers(source):
    return [int(one.place.rpartition(" ")[2]) for one in source.skipped]


def chat(*replies):
    pairs = ([{"role": "user", "content": "q"}, {"role": "assistant", "content": reply}] for reply in replies)
    return {"messages": [message for pair in pairs for message in pair]}


def line(record):
    return json.dumps(record).encode()


TEXT = {"tokenizer": "bytes"}
# The file's name, the options, its header, a sound line for a number, and bad lines.
FILES = {
    "texts": (
        "a.jsonl",
        TEXT,
        b"",
        lambda i: line({"text": "é" * i, "id": i}),
        [
            b"{oops",
            b'{"text": "\xff"}',
            b"7",
            b"{}",
            b'{"text": null}',
            b'{"text": 5, "id": "x"}',
            b'{"other": 1}',
            b"[1, 2]",
            line(chat("a")),
            b'{"text": "\\ud800"}',
        ],
    ),
    "renamed": (
        "a.jsonl",
        {**TEXT, "columns": {"text": "body", "label": "y"}},
        b"",
        lambda i: line({"body": "a" * i, "y": i}),
        [b'{"y": 1}', b'{"body": "a"}', b'{"body": "a", "y": "high"}', b'{"body": "a", "y": true}'],
    ),
    "ids": (
        "a.jsonl",
        {},
        b"",
        lambda i: line({"input_ids": [1] * i, "labels": [2] * i}),
        [
            line({"input_ids": ids, "labels": [1, 2]})
            for ids in (None, "1 2", [1, None], [1], [[1], [2]], [1, "a"], [2**70, 1], 3)
        ]
        + [b'{"input_ids": [1]}', b'{"input_ids": [1], "labels": [1], "attention_mask": [1]}'],
    ),
    "chats": (
        "a.jsonl",
        {**TEXT, "each_turn": True},
        b"",
        lambda i: line(chat(*"abc"[: 1 + i % 3])),
        [b'{"messages": "hi"}', b'{"messages": [{"content": "x"}]}', b'{"messages": null}', b'"hello"'],
    ),
    "pairs of chats": (
        "a.jsonl",
        TEXT,
        b"",
        lambda i: line({"prompt": chat("a")["messages"][:1], "completion": chat("b" * i)["messages"][1:]}),
        [b'{"prompt": null, "completion": "a"}', b'{"prompt": [3], "completion": []}'],
    ),
    "preferences": (
        "a.jsonl",
        TEXT,
        b"",
        lambda i: line({"chosen": chat("a" * i)["messages"], "rejected": chat("no")["messages"]}),
        [line({"chosen": chat("a")["messages"], "rejected": None}), b'{"chosen": 1, "rejected": 2}'],
    ),
    "csv": (
        "a.csv",
        TEXT,
        b"text,score\n",
        lambda i: b'"a, %d",%d' % (i, i),
        [b"a,b,c", b"alone", b"\xe9,1", b'"a"b,1'],
    ),
    "quoted tsv": ("a.tsv", TEXT, b"text\tn\n", lambda i: b'"say ""%d"""\t1' % i, [b"a\tb\tc", b"alone"]),
    "csv of ids": ("a.csv", {}, b"input_ids,n\n", lambda i: b"%d 2,%d" % (i, i), [b"1 x,1", b"-4,2"]),
    "lines": ("a.txt", TEXT, b"", lambda i: b"a" * i, [b"caf\xe9"]),
    "lines of ids": ("a.ids", {}, b"", lambda i: b"%d 2" % i, [b"1 x", b"-1", b"99999999999", b"1 \xff"]),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_what_it_would_without_its_bad_lines(kind, write, examples, monkeypatch):
    name, options, header, sound, bad = FILES[kind]
    lines = [bad[0], *map(sound, range(1, 8))]
    for i, one in enumerate(bad, 1):
        lines += [sound(i), one]
    lines += [bad[-1]] * 2
    clean = infeed.load(write(f"clean/{name}", header + b"\n".join(x for x in lines if x not in bad)), **options)
    for rows in (1000, 4):
        monkeypatch.setattr("infeed.readers.lines.ROWS_AT_ONCE", rows)
        path = write(f"{rows}/{name}", header + b"\n".join(lines) + b"\n" * (1 + rows % 3 + rows // 1000))
        source, told = skipping(path, **options)
        assert examples(source) == examples(clean)
        assert source.fingerprint == clean.fingerprint
        assert numbers(source) == [i for i, x in enumerate(lines, 1 + bool(header)) if x in bad]
        assert f"Skipped {len(bad) + 3} bad" in told
        with pytest.raises(ValueError, match="line"):
            infeed.load(path, **options)


def test_the_warning_counts_by_cause_and_comes_again_from_the_cache_and_the_folder(write, tmp_path):
    path = write("a.jsonl", b'{"text": "a"}\n{"text": 1}\nnot json\n{"text": [2]}\n{"text": "b"\n{"text": 3}\n')
    source, told = skipping(path, **TEXT)
    assert f"3 like {path}, line 2: field 'text' is 1, not text." in told
    assert f"Then {path}, line 4; {path}, line 6" in told
    assert f"2 like {path}, line 3: is not valid JSON" in told
    assert source.skipped[0] == (f"{path}, line 2", "field 'text' is 1, not text. Mend or remove the example.")
    again, told_again = skipping(path, **TEXT)
    assert (again.skipped, told_again) == (source.skipped, told)
    with pytest.warns(UserWarning, match="Skipped 5"):
        infeed.prepare(path, tmp_path / "out", on_error="skip", **TEXT)
    with pytest.warns(UserWarning, match="Skipped 5"):
        assert infeed.load(tmp_path / "out").skipped == source.skipped
    with pytest.raises(ValueError, match=r'line 3 is not valid JSON.*on_error="skip"'):
        infeed.load(path, **TEXT)


def test_a_copy_of_a_file_is_named_as_itself(write):
    for path in (write("a.jsonl", ["a", 1]), write("b.jsonl", ["a", 1])):
        assert skipping(path, **TEXT)[0].skipped[0].place == f"{path}, line 2"


@pytest.mark.filterwarnings("ignore:Skipped")
def test_what_a_list_lost_is_kept_when_its_source_is_prepared(tmp_path):
    source, _ = skipping(["a", None, "b"], **TEXT)
    assert numbers(infeed.load(infeed.prepare(source, tmp_path / "out"))) == [1]


def test_sound_data_is_the_same_and_warns_of_nothing(write):
    path = write(
        "a.jsonl", [{"input_ids": [1] * i, "labels": [1] * (i + 2), "tags": ["x"] * (i % 2)} for i in range(9)]
    )
    source, told = skipping(path)
    assert (source.fingerprint, source.skipped, told) == (infeed.load(path).fingerprint, (), "")


def test_the_list_is_bounded_and_the_count_is_not(write):
    source, told = skipping(write("a.jsonl", b"x\n" * 10_500 + b'"a"\n'), **TEXT)
    assert numbers(source) == list(range(1, 10_001))
    assert "Skipped 10,500" in told
    assert len(told) < 2000


def test_entries_of_a_json_array_and_aligned_lines_are_skipped_whole(write):
    source, _ = skipping(write("a.json", b'[{"text": "a"},\n3,\n{"text": "\xff"},\n{"text": "bc"}]'), **TEXT)
    assert (source.sizes.tolist(), numbers(source)) == ([1, 2], [2, 3])
    files = {"en": write("en.txt", b"a\nb\nccc\ndddd\n"), "de": write("de.ids", b"1\n\xff\nx\n1 2\n")}
    source, _ = skipping(files, **TEXT)
    assert source.sizes.tolist() == [[1, 1], [4, 2]]
    assert [one.place for one in source.skipped] == [f"{files['de']}, line 2", f"{files['de']}, line 3"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', {}, "line 2.*cut off"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], {}, "cut off"),
        ("a.json", b'[{"text": "a"}, {"text": ', {}, "cut off"),
        ("a.csv", b'text,n\na,1\n"b,2\nc,3\n', {}, "line 3 has broken quoting"),
        ("a.csv", b"text,n\na,1\nb", {}, "line 3 has 1 cell"),
        ("a.jsonl", b"text,n\na,1\n", {}, "None of the 2 record.* as jsonl"),
        ("a.txt", "ab\n".encode("utf-16"), {}, "not UTF-8"),
        ("a.jsonl", b'{"text": null}\nx\n', {}, "all 2 record.s. are bad"),
        ("a.jsonl", b'{"body": "a"}\n', {}, "no layout"),
        ("a.jsonl", b'{"text": "a"}\n', {"columns": ["txet"]}, "columns names"),
        ("a.jsonl", b'{"text": "a"}\n', {"dims": {"d": ["absent"]}}, "names no field"),
    ],
)
def test_faults_of_a_file_or_of_the_options_still_raise(name, content, options, message, write):
    with pytest.raises(ValueError, match=message):
        infeed.load(write(name, content), on_error="skip", **TEXT, **options)


def test_unknown_ways_of_working_are_refused(tmp_path):
    with pytest.raises(ValueError, match="on_error must be"):
        infeed.load([[1]], on_error="ignore")
    with pytest.raises(ValueError, match="engine must be"):
        infeed.prepare(pa.table({"input_ids": [[1]]}), tmp_path, engine="spark")


@pytest.mark.parametrize("form", ["list", "lazy", "table", "frame", "dataset", "parquet"])
@pytest.mark.parametrize("has_text", [False, True])
def test_tables_and_sequences_are_skipped_alike(form, has_text, tmp_path):
    lengths = [None, 1, 2, 5, 3, None, 4]
    records = [
        {"labels": [0] * (1 if n == 5 else n or 1), "n": i}
        | ({"text": n and "a" * n} if has_text else {"input_ids": n and [7] * n})
        for i, n in enumerate(lengths)
    ]
    table = pa.Table.from_pylist(records)
    pq.write_table(table, tmp_path / "a.parquet")
    data = {
        "list": lambda: records,
        "lazy": lambda: UserList(records),
        "table": lambda: table,
        "frame": lambda: pd.DataFrame(records),
        "dataset": lambda: pytest.importorskip("datasets").Dataset(table),
        "parquet": lambda: tmp_path / "a.parquet",
    }[form]()
    source, told = skipping(data, **(TEXT if has_text else {}))
    assert [(int(example["n"]), len(example["input_ids"])) for example in source] == [(1, 1), (2, 2), (4, 3), (6, 4)]
    assert (source.sizes.tolist(), numbers(source)) == ([1, 2, 3, 4], [0, 3, 5])
    assert "Skipped 3" in told


def test_a_frame_may_hold_a_text_among_its_ids():
    source, _ = skipping(pd.DataFrame({"input_ids": [np.arange(2), "n/a", [1, 2, 3]]}))
    assert (source.sizes.tolist(), numbers(source)) == ([2, 3], [1])


def test_declared_dimensions_and_sizes_hold():
    records = [
        {"a": np.zeros((n, width)), "b": [0] * m} for n, width, m in [(1, 4, 1), (2, 3, 2), (3, 4, 1), (2, 4, 2)]
    ]
    source, _ = skipping(records, dims={"frames": ["a", "b"]})
    assert (source.sizes.tolist(), numbers(source)) == ([1, 2], [1, 2])
    source, _ = skipping(["a", None, "bc"], sizes={"audio": [10, 20, 30]}, **TEXT)
    assert dict(zip(source.dims, source.sizes.T.tolist(), strict=True)) == {"audio": [10, 30], "input_ids": [1, 2]}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["a", "bb", "ccc", None, 4, float("nan"), {"text": [1]}, {"x": 1}]), max_size=40))
def test_exactly_the_bad_entries_of_a_list_go(texts):
    texts = [*texts, *["z"] * (1 + len(texts))]
    source, _ = skipping(texts, **TEXT)
    assert source.sizes.tolist() == [len(text) for text in texts if isinstance(text, str)]
    assert numbers(source) == [i for i, text in enumerate(texts) if not isinstance(text, str)]


def test_a_run_that_was_stopped_continues_with_what_it_had_skipped(write, tmp_path, small_blocks, monkeypatch):
    bad = {1, 3, 4, 5, 10, 28}
    path = write("a.jsonl", [{"text": None if i in bad else "a" * i} for i in range(30)])
    add, added = infeed.store.writer.Writer.add, []

    def add_six(writer, table, where):
        added.append(where)
        if len(added) == 7:
            raise KeyboardInterrupt
        add(writer, table, where)

    monkeypatch.setattr(infeed.store.writer.Writer, "add", add_six)
    with pytest.raises(KeyboardInterrupt):
        infeed.prepare(path, tmp_path / "out", on_error="skip", **TEXT)
    with pytest.warns(UserWarning, match="Skipped 6"):
        source = infeed.load(infeed.prepare(path, tmp_path / "out", on_error="skip", **TEXT))
    assert added.count(f"{path}, line 1") == 1
    assert source.sizes.tolist() == [i for i in range(30) if i not in bad]
    assert numbers(source) == [i + 1 for i in sorted(bad)]


@pytest.mark.parametrize("skips", [False, True])
def test_a_late_error_names_the_line_of_its_record(skips, write, small_blocks):
    records = [{**chat("a", "b", "c"), "n": None if i == 7 else i} for i in range(9)]
    if skips:
        records[1] = records[6] = {"messages": None}
    path = write("a.jsonl", records)
    options = {**TEXT, "each_turn": True}
    source = skipping(path, **options)[0] if skips else infeed.load(path, **options)
    with pytest.raises(ValueError, match=r"line 8.*field 'n'"):
        list(infeed.Loader(source, infeed.Fixed(2)))
