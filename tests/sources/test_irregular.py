"""A field that nothing uses refuses no data. It fails, by example and field, in the batch that needs it."""

import json
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from corpora import OnDemand
from hypothesis import given
from hypothesis import strategies as st

import infeed

MISSING = object()
# What most records hold, and what one does.
FAULTS = {
    "null text": ("a", None),
    "null number": (1, None),
    "missing": (0.5, MISSING),
    "number then text": (1, "b2"),
    "text then number": ("a", 2),
    "number then list": (1, [1, 2]),
    "null list": ([1, 2], None),
    "null in a list": ([1, 2], [1, None]),
    "list then text": ([1, 2], "none"),
    "jagged": ([[1]], [[1], [2, 3]]),
    "other width": ([[1]], [[1, 2]]),
    "null dict": ({"a": 1}, None),
}


def records_with(values):
    return [{"text": f"text {i}"} | ({} if x is MISSING else {"x": x}) for i, x in enumerate(values)]


def texts(data):
    loader = infeed.Loader(data, infeed.Fixed(1), collate=infeed.CausalLM(), shuffle=False, prefetch=0)
    return [bytes(item["input_ids"][0].tolist()).decode() for item in loader]


@pytest.fixture
def opened(write, tmp_path, small_blocks):
    def open_as(kind, records):
        if kind == "stream":
            return infeed.stream(records, window=3, tokenizer="bytes")
        if kind == "prepared":
            return infeed.load(infeed.prepare(write("a.jsonl", records), tmp_path / "out", tokenizer="bytes"))
        data = {"file": lambda: write("a.jsonl", records), "list": lambda: records, "demand": lambda: OnDemand(records)}
        return infeed.load(data[kind](), tokenizer="bytes")

    return open_as


@pytest.mark.parametrize("kind", ["file", "prepared", "list", "demand", "stream"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("at", [1, 7])
def test_a_faulty_field_stops_only_the_batch_that_needs_it(kind, fault, at, opened):
    usual, odd = FAULTS[fault]
    records = records_with([odd if i == at else usual for i in range(9)])
    data = opened(kind, records)
    assert texts(data) == [record["text"] for record in records]
    items = iter(infeed.Loader(data, infeed.Fixed(1), shuffle=False, prefetch=0))
    for _ in range(at):
        assert "x" in next(items)
    where = {"file": f"line {at + 1}", "stream": r"Example \d"}.get(kind, f"Example {at}")
    with pytest.raises(ValueError, match=rf"{where}\b.*'x'"):
        next(items)
    if kind != "stream":
        assert data.dims == ("input_ids",)
        for source in (data, pickle.loads(pickle.dumps(infeed.load(data))) if kind != "file" else data):
            assert source[at].get("x") == records[at].get("x")
            assert np.array(source[0]["x"]).tolist() == usual


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("kind", ["file", "list", "stream"])
@given(values=st.lists(JSON_VALUES | st.just(MISSING), min_size=1, max_size=8))
def test_fuzz_whatever_a_field_holds_the_text_is_read(kind, opened, values):
    records = records_with(values)
    assert texts(opened(kind, records)) == [record["text"] for record in records]


@pytest.mark.parametrize("later", [0.5, "a", [1], {"a": 1}, True])
def test_types_that_clash_between_blocks_keep_their_values(later, opened):
    for values in ([2**60 + 1] * 9 + [later] * 3, [later] * 3 + [2**60 + 1] * 9):
        assert [np.array(example["x"]).tolist() for example in opened("file", records_with(values))] == values


def test_a_list_that_turns_out_irregular_late_is_no_dimension():
    source = infeed.load(OnDemand(records_with([[1, 2]] * 70 + [None] + [[3]] * 70)), tokenizer="bytes")
    assert source.dims == ("input_ids",)
    assert len(texts(source)) == 141


def test_the_sound_examples_of_a_faulty_field_make_batches(opened):
    source = opened("file", records_with([1, "b2", 3, None])).filter(lambda example: example["x"] in (1, 3))
    assert next(iter(infeed.Loader(source, infeed.Fixed(2), shuffle=False)))["x"].tolist() == [1, 3]
    assert source.column("x").dtype == np.int64


@pytest.mark.parametrize("kind", ["file", "list"])
@pytest.mark.parametrize("named", [{"columns": ["text", "x"]}, {"dims": {"n": ["x"]}}, {"fixed": ["x"]}], ids=str)
def test_a_field_that_is_named_fails_at_load(kind, named, write):
    records = records_with([[1], None])
    with pytest.raises(ValueError, match=r"(line 2|Example 1): field 'x' has a null"):
        infeed.load(write("a.jsonl", records) if kind == "file" else records, tokenizer="bytes", **named)


def test_tables_and_their_files_may_have_nulls_and_differ_in_their_fields(tmp_path, examples):
    first = pa.table({"input_ids": [[1], [2]], "year": [2001, None], "words": [[None, 0], [1]], "id": [1, 2]})
    second = pa.table({"input_ids": [[3]], "id": ["c"], "note": ["n"]})
    for extension, save in [("parquet", pq.write_table), ("arrow", pa.feather.write_feather)]:
        for number, table in enumerate([first, second]):
            save(
                table,
                tmp_path / f"{number}.{extension}",
                compression=None if extension == "parquet" else "uncompressed",
            )
        source = infeed.load(f"{tmp_path}/*.{extension}")
        assert [list(example.values()) for example in examples(source)] == [
            [[1], 2001, [None, 0], 1, None],
            [[2], None, [1], 2, None],
            [[3], None, None, "c", "n"],
        ]
    assert infeed.load(first.drop_columns("words"))[1]["year"] is None
    assert infeed.load(datasets.Dataset(first).select([1, 0]))[1]["words"] == [None, 0]


def test_a_part_of_a_concatenation_keeps_its_faults(opened):
    both = infeed.concat([opened("list", records_with([1, 2])), opened("list", records_with([3, "d"]))])
    with pytest.raises(ValueError, match=r"Example 3 .*field 'x' is not numeric"):
        both.column("x")


@pytest.mark.parametrize("nested", [True, False])
def test_sparse_keys_are_stored_in_proportion(nested, write, tmp_path):
    counts = [{f"k{i}": i} for i in range(5000)]
    path = write("a.jsonl", [{"input_ids": [1]} | ({"counts": one} if nested else one) for one in counts])
    folder = infeed.prepare(path, tmp_path / "out")
    assert sum(file.stat().st_size for file in folder.iterdir()) < 2 * path.stat().st_size
    assert infeed.load(folder).column("counts" if nested else "rare_fields").tolist() == counts


def test_keys_that_differ_from_block_to_block_do_not_add_up(write, tmp_path, small_blocks):
    path = write("a.jsonl", [{"input_ids": [1], "x": {f"{i // 3}.{k}": 1 for k in range(30)}} for i in range(90)])
    folder = infeed.prepare(path, tmp_path / "out")
    assert sum(file.stat().st_size for file in folder.iterdir()) < 5 * path.stat().st_size
    assert infeed.load(folder)[89]["x"] == json.loads(path.read_text().splitlines()[89])["x"]


def test_the_order_of_nested_keys_is_not_in_the_fingerprint(write):
    one, other = ([{"input_ids": [1], "x": [{"m": dict.fromkeys(keys, 1)}]}] for keys in ("ab", "ba"))
    sources = [infeed.load(data) for data in (one, other, write("1.jsonl", one), write("2.jsonl", other))]
    assert len({source.fingerprint for source in sources}) == 1
