"""What an error advises works."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import infeed

IDS = [{"input_ids": [1, 2]}, {"input_ids": [3]}]


def having(name, *values):
    return [row | {name: value} for row, value in zip(IDS, values, strict=True)]


ONLY_IDS = "columns=", {"columns": ["input_ids"]}
CASES = {
    "a null": (having("y", 1, None), {}, [("optional=['y']", {"optional": ["y"]}), ONLY_IDS]),
    "a missing field": ([IDS[0] | {"y": 1}, IDS[1]], {}, [("optional=['y']", {"optional": ["y"]}), ONLY_IDS]),
    "missing labels": ([IDS[0] | {"labels": [1, 2]}, IDS[1]], {}, [ONLY_IDS]),
    "another type": (having("y", 1, "a"), {}, [ONLY_IDS]),
    "a rounded number": (having("y", 0.5, 2**60 + 1), {}, [ONLY_IDS]),
    "another length": (
        having("loss_mask", [1], [1]),
        {},
        [("dims={'loss_mask': ['loss_mask']}", {"dims": {"loss_mask": ["loss_mask"]}})],
    ),
    "another width": (
        having("x", [[1, 2]], [[1]]),
        {"dims": {"x": ["x"]}},
        [("unplanned=['x:1']", {"unplanned": ["x:1"]}), ("dims=", {"dims": {"x": ["x"], "width": ["x:1"]}})],
    ),
    "three ragged levels": (
        having("x", [[[1], [1, 2]], [[1]]], [[[1]]]),
        {"unplanned": ["x:1"]},
        [("columns=", {"columns": ["input_ids"], "unplanned": ()})],
    ),
    "too long": (having("x", [1], [1, 2, 3]), {"unplanned": {"x": 2}}, [("at least 3", {"unplanned": {"x": 3}})]),
    "too few sizes": (
        having("x", [1], [2]),
        {"sizes": [2, 1]},
        [("a dict", {"sizes": {"input_ids": [2, 1], "x": [1, 1]}}), ("fixed=", {"fixed": ["x"]})],
    ),
    "too small a size": (IDS, {"sizes": [1, 1]}, [("margin=1", {"margin": 1})]),
    "no size": ([{"text": "a"}, {"text": "b"}], {}, [("tokenizer=", {"tokenizer": "bytes"})]),
    "a quoted label": (
        having("label", "1", "0"),
        {},
        [("another name", {"columns": {"input_ids": "input_ids", "y": "label"}})],
    ),
}


@pytest.mark.parametrize("in_file", [False, True], ids=["list", "file"])
@pytest.mark.parametrize("case", CASES)
def test_the_options_that_an_error_names_mend_it(case, in_file, write):
    rows, options, remedies = CASES[case]

    def examples(**more):
        source = infeed.load(write("a.jsonl", rows) if in_file else rows, **options | more)
        return sum(batch["example_mask"].sum() for batch in infeed.Loader(source, infeed.Fixed(2), prefetch=0))

    with pytest.raises(ValueError, match=r"\w") as refusal:
        examples()
    for advice, mended in remedies:
        assert advice in str(refusal.value)
        assert examples(**mended) == 2


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_columns_lead_into_dicts_and_lists_in_every_form(on_error, write, tmp_path, examples):
    rows = [{"Doc": {"ids": [n, n], "answers": [{"text": f"a{n}"}]}, "a.b": n} for n in range(3)]
    table, columns = pa.Table.from_pylist(rows), {"input_ids": "Doc.ids", "y": "Doc.answers.0.text", "z": "a.b"}
    pq.write_table(table, tmp_path / "a.parquet")
    forms = [rows, table, pd.DataFrame(rows), datasets.Dataset(table), write("a.jsonl", rows), tmp_path / "a.parquet"]
    for data in forms:
        found = examples(infeed.load(data, columns=columns, on_error=on_error))
        assert found == [{"input_ids": [n, n], "y": f"a{n}", "z": n} for n in range(3)]
        with pytest.raises(ValueError, match="null or missing"):
            infeed.load(data, columns={"input_ids": "Doc.idz"}, on_error=on_error)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipping_never_keeps_a_rarer_form_because_it_came_first(write, small_blocks):
    rare, common = [{"input_ids": [1], "labels": [1]}] * 4, [{"input_ids": [2]}] * 9
    with pytest.raises(ValueError, match=r"keep 4 of one and leave out 9 of another, such as .*line 5.*columns="):
        infeed.load(write("a.jsonl", rare + common), on_error="skip")
    assert len(infeed.load(write("a.jsonl", rare + common), on_error="skip", columns=["input_ids"])) == 13
    assert len(infeed.load(write("a.jsonl", common + rare), on_error="skip")) == 9
    assert len(infeed.load(write("a.jsonl", rare + [{"input_ids": None}] * 9), on_error="skip")) == 4


def test_a_field_is_either_among_the_rare_ones_throughout_or_never(write, monkeypatch):
    monkeypatch.setattr("infeed.readers.lines.ROWS_AT_ONCE", 200)
    plain = [{"input_ids": [1], "score": 1}] * 200
    sparse = [{"input_ids": [1], f"key{n}": n} for n in range(199)] + [{"input_ids": [1], "score": 2, "late": 3}]
    path = write("a.jsonl", "".join(json.dumps(row) + "\n" for row in plain + sparse + [{"input_ids": [1], "late": 4}]))
    source = infeed.load(path, optional=["score"])
    assert source.column("score")[399] == 2
    assert [source[index]["rare_fields"]["late"] for index in (399, 400)] == [3, 4]
    with pytest.raises(ValueError, match="late"):
        source.column("late")
