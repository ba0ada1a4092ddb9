"""Every format, as programs and as people save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tempfile
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from corpora import megatron
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import infeed
from infeed.errors import BadExample
from infeed.readers.formats import FORMATS, Files
from infeed.readers.input import File, Format, ReadOptions
from infeed.readers.records import MAX_RECORD, Records

RECORDS = [
    {"id": "007", "text": 'Héllo, "you"; two\nlines', "label": 1, "score": 0.5},
    {"id": "NA", "text": "42", "label": 0, "score": 2.0},
    {"id": "2024-01-02", "text": "NA", "label": -3, "score": 1234.25},
]
IDS = [[1, 2, 3], [65000], [4, 5]]


def delimited(records=RECORDS, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([records[0], *(r.values() for r in records)])
    return out.getvalue()


def serialised(save, records=RECORDS, **options):
    sink = pa.BufferOutputStream()
    save(pa.Table.from_pylist(records), sink, **options)
    return sink.getvalue().to_pybytes()


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


CSV, JSONL = delimited(), "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PARQUET, ARROW = serialised(pq.write_table), serialised(pa.feather.write_feather, compression="uncompressed")
SAVED = {
    "a.jsonl": JSONL,
    "bom-crlf-blank.JSONL": "\ufeff\r\n" + JSONL.replace("\n", "\r\n \r\n").rstrip(),
    "case.ndjson": JSONL.replace('"text"', '"Text"'),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS),
    "pretty.json": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "two-marks.jsonl": "\ufeff" * 2 + json.dumps(RECORDS),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "two-members.JSONL.GZ": gzip.compress(JSONL[:50].encode()) + gzip.compress(JSONL[50:].encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.lzma": lzma.compress(JSONL.encode(), lzma.FORMAT_ALONE),
    "a.jsonl.lz4": pa.compress(JSONL.encode(), "lz4", asbytes=True),
    "a.csv.zip": zipped({"a.csv": CSV, "__MACOSX/._a.csv": "x"}),
    "a.parquet.zip": zipped({"a.parquet": PARQUET}),
    "a.csv": CSV,
    "joined.csv": delimited(RECORDS[:1]) + "\ufeff" + delimited(RECORDS[1:]),
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",,,\r\n",
    "semicolons.csv": delimited(delimiter=";"),
    "decimal-comma.csv": "sep=;\n" + delimited(delimiter=";").replace(".", ","),
    "all-quoted.csv": delimited(quoting=csv.QUOTE_ALL).rstrip(),
    "case.csv": CSV.replace("id,text,label,score", "ID,Text ,LABEL,Score"),
    "title.csv": 'Survey, May 3, 2024, "final" copy\n\n' + CSV,
    "padded-title.csv": "Survey,,,\n,,,\n" + CSV,
    "trailing-delimiter.csv": delimited(lineterminator=",\n"),
    "quoted.tsv": delimited(delimiter="\t"),
    "tabs.csv.gz": gzip.compress(delimited(delimiter="\t").encode()),
    "a.parquet": PARQUET,
    "a.parquet.gzip": serialised(pq.write_table, compression="gzip"),
    "a.arrow": ARROW,
    "a.arrow.gz": gzip.compress(ARROW),
    "a.feather": serialised(pa.feather.write_feather, compression="zstd"),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_is_saved_a_file_gives_the_same_examples_and_fingerprint(name, write, examples):
    source, expected = (infeed.load(data, tokenizer="bytes") for data in (write(name, SAVED[name]), RECORDS))
    assert examples(source) == examples(expected)
    assert source.fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff1 2  3\r\n\r\n 65000\t\r\n4 5"),
        ("a.ids.gz", gzip.compress(b"1 2 3\n65000\n4 5\n")),
        ("a.jsonl", IDS),
        ("a.json", json.dumps(IDS)),
        ("a.csv", 'input_ids\n"[1, 2, 3]"\n65000\n4 5\n'),
        ("a.parquet", serialised(pq.write_table, [{"Input_IDs": ids} for ids in IDS])),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_token_ids_are_read_from_any_format(name, content, write):
    source = infeed.load(write(name, content))
    assert [example["input_ids"].tolist() for example in source] == IDS
    assert source.fingerprint == infeed.load(IDS).fingerprint


def test_text_is_read_by_line_and_stays_text(write):
    path = write("a.corpus", "\ufeff007\r\n\r\n a\u2028b \x0c\r\nNA")
    source = infeed.load(path, tokenizer="bytes", format="text")
    assert [bytes(e["input_ids"].tolist()).decode() for e in source] == ["007", " a\u2028b \x0c", "NA"]


def test_quotes_in_plain_tsv_are_text(write):
    texts = ['"Yes," he said', '"Whole"', '"open', 'close"']
    for some in (texts, texts[1:]):
        source = infeed.load(write("a.tsv", "n\ttext\n" + "".join(f"1\t{t}\n" for t in some)), tokenizer="bytes")
        assert [bytes(e["input_ids"].tolist()).decode() for e in source] == some


def test_a_column_is_numeric_only_if_it_is_so_in_every_file(write, small_blocks):
    files = [write("a.csv", "text,id,x\n" + "a,1,1\n" * 7), write("b.csv", "x,id,text\n1.5,007,b\n")]
    source = infeed.load(files, tokenizer="bytes")
    assert [(e["id"], e["x"]) for e in source] == [("1", 1.0)] * 7 + [("007", 1.5)]


def test_types_may_widen_late_in_a_file(write, small_blocks, examples):
    early = {"input_ids": [], "score": 1, "meta": {"b": 1}}
    late = {"input_ids": [3], "score": 0.5, "meta": {"a": "x", "b": 2}}
    source = infeed.load(write("a.jsonl", [early] * 9 + [late] + [early] * 5))
    filled = {**early, "meta": {"a": None, "b": 1}}
    assert examples(source) == [filled] * 9 + [late] + [filled] * 5


def test_aligned_files_keep_their_lines_together(write):
    files = {"input_ids": write("t.en", "a\n\n\nbc\n\n\n"), "labels": write("t.de", "\ufeffx\r\nyy\r\n\r\nzzz")}
    source = infeed.load(files, tokenizer="bytes")
    assert (source.dims, source.sizes.tolist()) == (("input_ids", "labels"), [[1, 1], [0, 2], [2, 3]])
    ids = infeed.load({"input_ids": write("a", "1 2\n\n"), "labels": write("b", "3\n4\n")})
    assert ids.sizes.tolist() == [[2, 1], [0, 1]]
    with pytest.raises(ValueError, match=r"t\.de has a line 2, but .*short ends at line 1\. Aligned files need"):
        infeed.load({**files, "input_ids": write("short", "a\n")}, tokenizer="bytes")
    with pytest.raises(ValueError, match=r"t\.en, line 1 has 'a', which is not a token id"):
        infeed.load({"a": write("c", "1\n2\n3\n4\n"), "b": files["input_ids"]})


def test_folders_and_globs_are_sorted_and_lists_keep_their_order(write, tmp_path):
    paths = {i: write(f"data/{name}.jsonl", [[i]]) for i, name in [(2, "b/a"), (0, "a"), (3, "c"), (1, "b/0")]}
    for name in ("README.md", "LICENSE.txt", "_SUCCESS", ".a.jsonl.crc", "empty.jsonl"):
        write(f"data/{name}", "" if "empty" in name else "not data")
    infeed.prepare(paths[0], tmp_path / "data" / "prepared")

    def order(data):
        return [example["input_ids"][0] for example in infeed.load(data)]

    assert order(tmp_path / "data") == [0, 1, 2, 3]
    assert order(f"{tmp_path}/data/*.jsonl") == [0, 3]
    assert order([str(paths[3]), str(paths[0]), str(paths[3])]) == [3, 0, 3]
    write("data/more.xyz", "1")
    with pytest.raises(ValueError, match=r"more\.xyz may be data.*start its name with _"):
        order(tmp_path / "data")
    (tmp_path / "data/more.xyz").rename(tmp_path / "data/_more.xyz")
    assert order(tmp_path / "data") == [0, 1, 2, 3]
    assert order(f"{tmp_path}/data/{{c,a}}.jsonl") == [3, 0]
    assert order([write("{a,b}.jsonl", [[4]]), write("{.jsonl", [[5]])]) == [4, 5]


@pytest.mark.parametrize("count", [1, 2, 100])
def test_strings_are_all_paths_or_all_texts_and_a_mix_names_the_remedies(count, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("my data/a.txt", "abc")
    texts, paths = ["See either/or in notes.txt"] * count, ["my data/*.txt"] * count
    assert infeed.load(texts, tokenizer="bytes").sizes.tolist() == [26] * count
    assert infeed.load([*paths, "my data", "my data/*"], tokenizer="bytes").sizes.tolist() == [3] * (count + 2)
    for mix in ([*texts, "notes.txt"], [*paths, "typo.jsnol"], ["hello", *paths]):
        with pytest.raises(ValueError, match=r'looks like a path.*Path objects.*\{"text": text\}'):
            infeed.load(mix, tokenizer="bytes")
        assert len(infeed.load([{"text": text} for text in mix], tokenizer="bytes")) == len(mix)
    with pytest.raises(FileNotFoundError, match=r"typo\.jsnol"):
        infeed.load([*paths, Path("typo.jsnol")], tokenizer="bytes")


def test_a_new_format_is_a_reader_and_an_entry_in_the_table(write, tmp_path, cache_folder, monkeypatch):
    def table(file, options=None):
        stored, stream = file.open()
        with stored:
            return pa.table({"input_ids": [list(word) for word in stream.read().split()]})

    def read(file, reading):
        words = table(file)
        yield Records({"input_ids": words["input_ids"]}, len(words), file.row)

    write("toys/a.toy", "ab c")
    write("toys/b.TOY.gz", gzip.compress(b"def"))
    monkeypatch.setitem(FORMATS, "toy", Format((".toy",), read, table))
    assert infeed.load(tmp_path / "toys").sizes.tolist() == [2, 1, 3]
    assert not list(cache_folder.iterdir())
    monkeypatch.setitem(FORMATS, "toy", Format((".toy",), read))
    assert infeed.load([f"{tmp_path}/toys/*.toy"], columns={"x": "input_ids"})[1]["x"].tolist() == [99]
    assert len(infeed.load(infeed.prepare(write("plain", "a b"), tmp_path / "out", format="toy"))) == 2
    for data, options in [
        (tmp_path / "plain", {}),
        (tmp_path / "plain", {"format": "x"}),
        (write("e/_", "").parent, {}),
    ]:
        with pytest.raises(ValueError, match=r"(one of|extensions are) .*toy"):
            infeed.load(data, **options)


def test_a_flat_file_of_ids_is_told_from_megatrons_and_the_remedy_works(write):
    path = write("train.bin", np.array([1, 2, 50256, 3, 50256], "<u2").tobytes())
    for data in (path, path.parent):
        with pytest.raises(FileNotFoundError, match=r"no train\.idx.*nanoGPT") as caught:
            infeed.load(data)
    options = eval(f"dict({re.search(r'format=.*[0-9]', str(caught.value))[0]})")
    assert [example["input_ids"].tolist() for example in infeed.load(path, **options)] == [[1, 2, 50256], [3, 50256]]


def test_fairseqs_index_is_read_as_megatrons_is(write):
    write("a.bin", np.concatenate(IDS).astype("<u2").tobytes())
    index = megatron(IDS)
    source = infeed.load(write("a.idx", index[:26] + index[34 : 34 + 12 * len(IDS)]))
    assert [example["input_ids"].tolist() for example in source] == IDS


def test_arrow_and_megatron_open_in_place(write, tmp_path, cache_folder):
    dataset = datasets.Dataset.from_dict({"input_ids": IDS})
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    write("m.bin", np.concatenate(IDS).astype("<u2").tobytes())
    write("m.idx", megatron(IDS))
    shard = write("part.arrow", serialised(pa.feather.write_feather, dataset.to_list(), compression="uncompressed"))
    for data in (tmp_path / "saved", shard, tmp_path / "m", tmp_path / "m.bin", [f"{tmp_path}/m"], f"{tmp_path}/m.*"):
        assert [example["input_ids"].tolist() for example in infeed.load(data)] == IDS
    assert not list(cache_folder.iterdir())
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "splits")
    with pytest.raises(ValueError, match=r"splits \['test', 'train'\]"):
        infeed.load(tmp_path / "splits")


def test_a_column_beyond_2_to_the_31_tokens_is_read_to_its_end(write, tmp_path):
    write("big.idx", megatron([range(1 << 20)] * 2050 + [range(3)]))
    with (tmp_path / "big.bin").open("wb") as sparse:
        sparse.seek(2 * (2050 << 20))
        sparse.write(np.array([7, 8, 9], "<u2").tobytes())
    source = infeed.load(tmp_path / "big")
    assert source.sizes.sum(dtype=np.int64) > 2**31
    (batch,) = infeed.Loader(source, infeed.Fixed(1, max_length=8, oversize="drop"))
    assert batch["input_ids"].tolist() == [[7, 8, 9]]


GOOD = '{"input_ids": [1], "x": 1}\n'
BROKEN = {
    "malformed.jsonl": (GOOD + "\n{oops}\n", r"line 3 is not valid JSON.*Mend or remove it"),
    "cut.jsonl": (GOOD + GOOD[:-5], r"line 2 is not valid JSON.*cut off"),
    "cut.json": ("[\n" + GOOD + "," + GOOD, r"line 4 lacks the comma or \].*cut off"),
    "malformed.json": ("[\n" + GOOD + ',{\n"a": nope}]' + " " * 99, r"line 4 is not valid JSON"),
    "number.jsonl": (GOOD + "5\n", r"line 2 holds 5, not a record"),
    "null.jsonl": (GOOD * 4 + '{"input_ids": [1], "x": null}', r"line 5: field 'x' has a null or missing value"),
    "missing.jsonl": (GOOD * 4 + '{"x": 1}', r"line 5: field 'input_ids' has a null or missing value"),
    "late-missing.jsonl": (GOOD * 3 + '{"x": 1}', r"line 4 has the fields \['x'\]"),
    "type.jsonl": (GOOD * 4 + '{"input_ids": [1], "x": "a"}', r"line 5: field 'x' changes type"),
    "late-type.jsonl": (GOOD * 6 + '{"input_ids": [1], "x": "a"}', r"line 7: field 'x' changes type"),
    "bool.jsonl": ('{"input_ids": [1], "x": 0.5}\n{"input_ids": [1], "x": true}', r"line 2: field 'x' changes type"),
    "huge.jsonl": (GOOD + f'{{"input_ids": [{2**70}], "x": 1}}', r"line 2: field 'input_ids' .*too large"),
    "unequal.jsonl": (
        '{"input_ids": [1], "loss_mask": [1]}\n' * 4 + '{"input_ids": [1], "loss_mask": []}',
        r"line 5 has 0",
    ),
    "deep.jsonl": (GOOD + '{"input_ids": [1], "x": ' + "[" * 40 + "]" * 40 + "}", r"line 2: .*limit of 32 levels"),
    "keys.jsonl": (
        GOOD + json.dumps({"input_ids": [1], "x": dict.fromkeys(range(5000))}),
        r"line 2: .*4,096 different",
    ),
    "fields.jsonl": (GOOD + json.dumps(dict.fromkeys(range(5000))), r"line 2: .*4,096 different keys"),
    "deeper.json": ("[" * 10**6, r"line 1 is nested deeper than the limit"),
    "latin1.txt": ((b"1 " * 150 + b"\n") * 90 + b"\xe9\n", r"line 91 is not UTF-8.*Save the file as UTF-8"),
    "utf16.jsonl": (GOOD.encode("utf-16"), r"line 1 is not UTF-8"),
    "utf16le.csv": ("input_ids\n1\n".encode("utf-16-le"), r"line 1 is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 99)[:-6], r"line \d+ cannot be read.*cut off"),
    "cut.txt.zst": (pa.compress(b"1 2\n" * 99, "zstd", asbytes=True)[:-3], r"line \d+ cannot be read.*cut off"),
    "cut.txt.xz": (lzma.compress(b"1 2\n" * 99)[:-9], r"line \d+ cannot be read.*cut off"),
    "cut.csv.zip": (zipped({"a.csv": CSV})[:-9], r"cannot be unpacked"),
    "two.csv.zip": (zipped({"a.csv": CSV, "b.csv": CSV}), r"holds 2 files.*Unzip"),
    "fence.jsonl": (f"```jsonl\n{GOOD}```\n", r"line 1 is a Markdown code fence"),
    "late-fence.jsonl": (f"{GOOD}```\n", r"line 2 is a Markdown code fence"),
    "fence.json": (f"Here it is:\n\n```json\n[{GOOD}]\n```\n", r"line 3 is a Markdown code fence"),
    "fence.csv": ("~~~csv\ninput_ids\n1\n~~~\n", r"line 1 is a Markdown code fence"),
    "packed.json": (b"\x1f\x8b\x08\x08\n", r"line 1 is not UTF-8.*compressed"),
    "a.npy": ("1", r"format \.npy, which has no reader"),
    "large.txt": ("1\n\n2 2147483648\n", r"line 3 has '2147483648', which is too large for a token id of int32"),
    "negative.txt": ("1\n-2\n", r"line 2 has '-2', which is negative"),
    "words.txt": ("hello\n", r"line 1 has 'hello'.*pass tokenizer="),
    "cells.csv": ('input_ids,x\n"1\n2",1\n3\n', r"line 4 has 1 cell\(s\), but the header on line 1 has 2"),
    "quote.csv": ('input_ids,x\n1,1\n2,"open\n3,1\n', r"line 3 has broken quoting"),
    "twice.csv": ("input_ids,x,X\n1,1,1\n", r"line 1 is the header, and two columns share a name"),
    "blank.csv": ("input_ids,x\n1,1\n2,\n", r"line 3: field 'x' has a null"),
    "thousands.csv": ("input_ids;x\n1;5\n2;1,234\n", r"line 3: column 'x' has '1,234'.*more than one way"),
    "totals.csv": ("x,input_ids\na,1\nTotal,1\n", r"line 3 looks like a row of totals.*Remove it"),
    "stray.csv": ("input_ids,x\n" + "1,0.5\n" * 30 + "1,#DIV/0!\n", r"line 32: field 'x' has a null"),
    "header.csv": ("input_ids,x\n", r"has no examples"),
    "empty.jsonl": ("", r"has no examples"),
    "cut.parquet": (PARQUET[:-9], r"is cut off, damaged or not Parquet"),
    "cut.arrow": (ARROW[:-9], r"is cut off, damaged or not Arrow"),
    "null.parquet": (serialised(pq.write_table, [{"x": [1]}, {"x": None}]), r"row 1: field 'x' has a null"),
    "a.xyz": ("1", r"Pass format="),
    "wide.csv": ((",".join(f"c{i}" for i in range(5000)) + "\n") * 3, r"line 1 has more than the limit of 4,096"),
}
BROKEN_IF_NAMED = [
    "null.jsonl",
    "type.jsonl",
    "late-type.jsonl",
    "bool.jsonl",
    "blank.csv",
    "thousands.csv",
    "stray.csv",
]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_line_cause_and_remedy(name, write, small_blocks):
    content, message = BROKEN[name]
    path = write(name, content)
    columns = ["input_ids", "x"] if name in BROKEN_IF_NAMED else None
    for _ in range(2):  # What the first attempt left in the cache changes nothing.
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            infeed.load(path, columns=columns)


class OnlyTokens(infeed.Collate):
    def collate(self, bundle):
        return {"input_ids": bundle.split(bundle.field("input_ids"), "input_ids")}


@pytest.mark.filterwarnings("ignore:.*more than one way")
@pytest.mark.parametrize("name", BROKEN_IF_NAMED)
def test_a_broken_field_that_nothing_names_fails_in_the_batch_that_needs_it(name, write, small_blocks):
    content, message = BROKEN[name]
    source = infeed.load(write(name, content))
    assert len(list(infeed.Loader(source, infeed.Fixed(1), collate=OnlyTokens()))) == len(source)
    with pytest.raises(ValueError, match=f"{name}, {message.partition(':')[0]}: field 'x'"):
        list(infeed.Loader(source, infeed.Fixed(1)))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '"'), ("a.json", '["'), ("a.txt", ""), ("a.csv", "text\n")])
def test_a_record_past_the_limit_is_refused_without_reading_it_all(name, start, write):
    path = write(f"{name}.gz", gzip.compress(start.encode()) + gzip.compress(b"a" * (MAX_RECORD // 8), 1) * 64)
    with pytest.raises(ValueError, match=r"line \d is longer than the limit"):
        infeed.load(path, tokenizer="bytes")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=8,
)


@settings(suppress_health_check=list(HealthCheck))
@given(st.lists(JSON_VALUES, min_size=1, max_size=6), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 40))
def test_fuzz_a_json_array_reads_as_the_json_module_reads_it(monkeypatch, write, values, indent, escape, window):
    monkeypatch.setattr("infeed.readers.json_records.BYTES_AT_ONCE", window)
    text = json.dumps([{"x": value} for value in values], indent=indent, ensure_ascii=escape)

    def read(text):
        return list(Files([File(write("a.json", text), "json")], ReadOptions()).read())

    assert read(text)[0].values("x") == values
    with pytest.raises(ValueError, match=r"a\.json, line \d+"):
        read(text[: 1 + window * 7 % (len(text) - 1)])


@given(
    st.lists(st.tuples(*[st.text('ab,;|\t"\n é', max_size=6).map("x".__add__)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_fuzz_what_a_csv_writer_saves_is_read_back(write, rows, delimiter, quoting):
    content = delimited([{"name": name, "text": text} for name, text in rows], delimiter=delimiter, quoting=quoting)
    source = infeed.load(write("a.csv", content), tokenizer="bytes")
    assert [(e["name"], bytes(e["input_ids"].tolist()).decode()) for e in source] == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([{"input_ids": ids, "e": [ids], "m": {"a": "b"}} for ids in ([1], [22])]).encode()),
        ("a.jsonl", json.dumps({"messages": [{"role": "assistant", "content": "b"}], "x": 1.5}).encode()),
        ("a.csv", CSV.encode()),
        ("a.ids", b"1 2 3\n40 50\n"),
        ("a.idx", megatron(IDS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 200), st.integers(0, 2), st.binary(max_size=2) | st.sampled_from([b'"', b"[", b"-", b"\n"])
        ),
        min_size=1,
        max_size=3,
    )
)
def test_fuzz_a_damaged_file_is_read_or_refused_with_a_message(name, content, edits):
    for at, removed, added in edits:
        at %= len(content)
        content = content[:at] + added + content[at + removed :]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.bin").write_bytes(np.concatenate(IDS).astype("<u2").tobytes())
        Path(folder, name).write_bytes(content)
        try:
            source = infeed.load(Path(folder, name), tokenizer="bytes" if name in ("a.jsonl", "a.csv") else None)
            found = [[len(example[dim]) for dim in source.dims] for example in source]
        except ValueError as error:
            found = error
        if isinstance(found, ValueError):
            assert type(found) in (ValueError, BadExample)
            assert name in str(found) or "nothing to size" in str(found)
        else:
            assert found == source.sizes.reshape(len(source), -1).tolist()
