"""Arrow tables, Hugging Face datasets and Python sequences."""

import gc
import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import infeed

DTYPES = ["bool", "float16", "float32", "float64"] + [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
RECORDS = [{"input_ids": list(range(i % 5)), "label": i, "name": f"é{i}"} for i in range(12)]


class Counted:
    def __init__(self, records):
        self.records, self.reads = records, 0

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.reads += 1
        return self.records[index]


@pytest.mark.parametrize(
    "kind", [list, tuple, Counted, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame, datasets.Dataset.from_list]
)
def test_every_kind_of_data_gives_back_its_examples(kind, examples):
    source = infeed.load(kind(RECORDS))
    assert examples(source) == RECORDS
    assert source.dims == ("input_ids",)
    assert source.sizes.tolist() == [i % 5 for i in range(12)]
    assert source[-1]["label"] == 11
    with pytest.raises(IndexError, match="no example 12"):
        source[12]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["list", "table", "prepared"])
def test_every_numeric_dtype_is_kept(dtype, form, tmp_path):
    arrays = [(np.arange(2 * n) % 3).astype(dtype).reshape(n, 2) for n in (3, 0, 2)]
    data = [{"x": array, "y": array.dtype.type(1)} for array in arrays]
    if form != "list":
        pairs = pa.FixedSizeListArray.from_arrays(np.concatenate(arrays).ravel(), 2)
        data = pa.table({"x": pa.ListArray.from_arrays([0, 3, 3, 5], pairs), "y": np.ones(3, dtype)})
    source = infeed.load(infeed.prepare(data, tmp_path) if form == "prepared" else data)
    for example, array in zip(source, arrays, strict=True):
        np.testing.assert_array_equal(example["x"], array, strict=True)
        assert example["y"].dtype == dtype
    (batch,) = infeed.Loader(source, infeed.Fixed(3), shuffle=False)
    assert batch["x"].dtype == dtype
    np.testing.assert_array_equal(batch["x"][batch["x_mask"]], np.concatenate(arrays))


@given(st.lists(st.tuples(st.integers(0, 4), st.text(max_size=3)), min_size=1, max_size=20), st.data())
def test_slicing_and_chunking_change_neither_examples_nor_fingerprint(rows, data):
    records = [{"edges": [[i, j] for j in range(n)], "name": name, "i": i} for i, (n, name) in enumerate(rows)]
    records.append({"edges": [[1, 2]], "name": "", "i": -1})
    whole = pa.Table.from_pylist([records[-1], *records, records[-1]])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(records)), max_size=4)))
    parts = [whole.slice(1 + a, b - a) for a, b in zip([0, *cuts], [*cuts, len(records)], strict=True)]
    source = infeed.load(pa.concat_tables(parts))
    assert [{**e, "edges": e["edges"].tolist()} for e in source] == records
    assert source.fingerprint == infeed.load(records).fingerprint


@pytest.mark.parametrize(
    "kind", [pa.list_view(pa.int32()), pa.large_list_view(pa.int32()), pa.large_list(pa.int32())], ids=str
)
def test_views_and_dictionaries_read_as_their_values(kind, examples):
    table = pa.Table.from_pylist(RECORDS)
    ids = pa.array(table["input_ids"].to_pylist(), kind).take(np.arange(12)[::-1]).take(np.arange(12)[::-1])
    for names in (table["name"].dictionary_encode(), table["name"].cast(pa.string_view())):
        odd = pa.table({"input_ids": ids, "label": table["label"].dictionary_encode(), "name": names})
        assert examples(infeed.load(odd.slice(2))) == RECORDS[2:]


def test_fixed_shape_tensors_are_read_unless_permuted(tmp_path):
    images = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    table = pa.table({"input_ids": [[1], [2, 3]], "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    for data in (table, infeed.prepare(table, tmp_path)):
        np.testing.assert_array_equal(infeed.load(data)[1]["image"], images[1])
    turned = pa.FixedShapeTensorArray.from_numpy_ndarray(images.transpose(0, 2, 1))
    with pytest.raises(ValueError, match="'image' holds tensors with permuted axes"):
        infeed.load(table.set_column(1, "image", turned))


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.select([7, 2, 2, 9]),
        lambda d: d.select(range(3, 8)),
        lambda d: d.shuffle(seed=1),
        lambda d: d.filter(lambda e: e["label"] % 3 == 1),
        lambda d: d.shuffle(seed=1).select(range(5)).sort("label"),
        lambda d: datasets.concatenate_datasets([d.select([5, 1]), d]),
    ],
)
def test_a_dataset_is_read_as_it_presents_itself(change, examples):
    dataset = change(datasets.Dataset.from_list(RECORDS))
    source = infeed.load(dataset)
    assert examples(source) == dataset.to_list()
    assert source.fingerprint == infeed.load(dataset.to_list()).fingerprint
    texts = infeed.load(dataset, tokenizer="bytes", columns={"text": "name"})
    assert [bytes(e["input_ids"]).decode() for e in examples(texts)] == list(dataset["name"])


def test_rows_filtered_out_need_not_be_sound():
    dataset = datasets.Dataset.from_dict({"input_ids": [[1], None, [2, 3]]})
    assert infeed.load(dataset.select([2, 0])).sizes.tolist() == [2, 1]


def test_a_datasets_transform_is_honoured():
    dataset = datasets.Dataset.from_list(RECORDS).with_transform(lambda b: {"x": [[n] * n for n in b["label"]]})
    assert infeed.load(dataset).sizes.tolist() == list(range(12))


def test_tuples_and_bare_arrays_get_names():
    assert list(infeed.load([(np.zeros(3), 1)])[0]) == ["field_0", "field_1"]
    assert infeed.load([np.zeros(3), np.zeros(1)]).dims == ("input_ids",)


def test_dimensions_come_from_the_schema_and_not_from_values_that_agree():
    source = infeed.load([{"input_ids": [1, 2], "labels": [1, 2], "other": [1, 2]}])
    assert source.dims == ("input_ids", "other")
    assert infeed.load([{"input_ids": [1], "other": [1, 2]}], fixed=["other"]).dims == ("input_ids",)
    images = [{"image": np.zeros((2, 5, 3))}, {"image": np.zeros((4, 1, 3))}]
    assert infeed.load(images, dims={"h": ["image"], "w": ["image:1"]}).sizes.tolist() == [[2, 5], [4, 1]]


def test_declared_sizes_spare_reading_the_data():
    data = Counted(RECORDS)
    source = infeed.load(data, sizes=np.full(12, 9))
    assert (source.sizes.tolist(), len(source.fingerprint), data.reads) == ([9] * 12, 32, 0)


def test_an_example_is_the_callers_to_change():
    source = infeed.load(pa.Table.from_pylist(RECORDS))
    source[4]["input_ids"][:] = 99
    assert source[4]["input_ids"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
def test_a_pickled_source_outlives_the_original(kind, examples):
    source = infeed.load(kind(RECORDS))
    fingerprint, copy = source.fingerprint, pickle.loads(pickle.dumps(infeed.load(kind(RECORDS))))
    del source
    gc.collect()
    assert (examples(copy), copy.fingerprint) == (RECORDS, fingerprint)


@pytest.mark.parametrize("change", [{"input_ids": [0, 9]}, {"input_ids": [0]}, {"label": 3}, {"name": "x"}])
def test_the_fingerprint_notices_any_change(change):
    changed = [*RECORDS[:2], {**RECORDS[2], **change}, *RECORDS[3:]]
    assert infeed.load(changed).fingerprint != infeed.load(RECORDS).fingerprint


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"input_ids": None, "x": [[1]]}, r"Example 2: field 'input_ids' has a null or missing value\. Fill it in"),
        ({"input_ids": [1, None], "x": [[1]]}, r"Example 2: field 'input_ids' has a null"),
        ({"input_ids": [1]}, r"Example 2.*'x'"),
        ({"input_ids": [1], "x": [[1], [2, None]]}, r"Example 2: field 'x' has a null"),
        ({"input_ids": [1], "x": [[1, 2]]}, r"Example 2 has 2 entries along axis 1 of 'x'.*dims="),
    ],
)
def test_a_bad_example_is_named_with_cause_and_remedy(kind, bad, message):
    with pytest.raises(ValueError, match=message):
        infeed.load(kind([{"input_ids": [1], "x": [[1]]}] * 2 + [bad]))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (RECORDS[:2], {"sizes": [1, -1]}, "Example 1 has the size -1, which is negative"),
        (RECORDS[:2], {"sizes": [1, 2.5]}, "Example 1 has the size 2.5, which is not a whole number"),
        (RECORDS[:2], {"sizes": [1]}, "there are 2 examples"),
        ([{"input_ids": [1], "loss_mask": [1, 1]}], {}, "Example 0 has 2 entries in 'loss_mask' but 1 in 'input_ids'"),
        ([], {}, "no examples"),
        (pa.table({"input_ids": pa.array([], pa.list_(pa.int32()))}), {}, "no examples"),
        ([{"text": "a"}], {}, "pass tokenizer="),
        (pa.Table.from_pylist(RECORDS), {"columns": ["ids"]}, r"columns names \['ids'\]"),
        (RECORDS, {"eos": True}, "need a tokenizer"),
        (iter(RECORDS), {}, "use infeed.stream"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), {}, "one split"),
    ],
)
def test_bad_arguments_are_explained(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        infeed.load(data, **options)


@pytest.mark.parametrize("index", [[2, 0, 1], [10, 20, 30], ["a", "b", "c"]])
def test_a_pandas_series_is_read_by_position(index):
    series = pd.Series([np.full((n, 2), n, np.float32) for n in (1, 2, 3)], index=index)
    source = infeed.load(series)
    assert (source.sizes.tolist(), source[2]["input_ids"].dtype) == ([1, 2, 3], np.float32)
    assert infeed.load(pd.Series(["a", "bb", "ccc"], index=index), tokenizer="bytes").sizes.tolist() == [1, 2, 3]
    assert list(infeed.Loader(series, infeed.Fixed(1), collate=lambda some: len(some[0]), shuffle=False)) == [1, 2, 3]


def test_in_pandas_nan_is_a_number_among_numbers_and_else_missing(examples):
    frame = pd.DataFrame({"x": [[np.nan], [1.0, 2.0]], "y": [0.5, np.nan], "url": ["a", np.nan], "id": [1, "b"]})
    source = infeed.load(frame)
    np.testing.assert_equal(
        examples(source),
        [{"x": [np.nan], "y": 0.5, "url": "a", "id": 1}, {"x": [1.0, 2.0], "y": np.nan, "url": None, "id": "b"}],
    )
    np.testing.assert_array_equal(source.column("y"), [0.5, np.nan])


def test_a_polars_series_is_a_sequence_of_examples():
    assert next(iter(infeed.Loader(pl.Series([[1], [2, 3]]), infeed.Fixed(2), shuffle=False)))[
        "input_ids"
    ].tolist() == [[1, 0], [2, 3]]
    assert infeed.load(pl.Series(["a", "bc"]), tokenizer="bytes").sizes.tolist() == [1, 2]
