"""Whatever a source is made of, its prepared folder gives the same examples and the same batches."""

import datetime
import json
import pickle
from decimal import Decimal
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from corpora import OnDemand

import infeed
from infeed.ops import Sparse


def numbers(rng, most=4, least=0):
    return rng.integers(1, 99, rng.integers(least, most + 1)).tolist()


def matrix(rng):
    return (rng.random((rng.integers(1, 4), 3)) > 0.5) * np.float32(2.5)


def maybe(rng, value):
    return value if rng.random() < 0.6 else None


# For each field: how to make a value, and the options of `load` that it needs. Those in JSON can be in a file too.
IN_JSON = {
    "label": (lambda rng: int(rng.integers(5)), {}),
    "name": (lambda rng: "é" * rng.integers(3), {}),
    "meta": (lambda rng: {"abc"[rng.integers(3)]: [1, 2.5, "x"][rng.integers(3)]}, {}),
    "score": (lambda rng: maybe(rng, float(rng.random())), {"optional": ["score"]}),
    "note": (lambda rng: maybe(rng, "text"), {"optional": ["note"]}),
    "marks": (lambda rng: maybe(rng, numbers(rng, least=1)), {"optional": ["marks"], "unplanned": ["marks"]}),
    "box": (lambda rng: rng.random(2).tolist(), {"fixed": ["box"]}),
    "frames": (lambda rng: numbers(rng, least=1), {}),
    "words": (lambda rng: [numbers(rng, least=1) for _ in numbers(rng, least=1)], {"unplanned": ["words", "words:1"]}),
    "lines": (lambda rng: [numbers(rng, least=1) for _ in numbers(rng, least=1)], {"unplanned": ["lines:1"]}),
    "target": (lambda rng: {"area": [1, 0.5][rng.integers(2)], "ids": numbers(rng)}, {"unplanned": ["target"]}),
    "deep": (lambda rng: {"inner": {"ids": numbers(rng, least=1)}, "tag": "t"}, {"unplanned": ["deep"]}),
    "things": (lambda rng: [{"kind": n, "at": [n, 1]} for n in numbers(rng, 2)], {"unplanned": ["things"]}),
    "extra": (
        lambda rng: maybe(rng, {"ids": numbers(rng, least=1)}),
        {"optional": ["extra"], "unplanned": ["extra"]},
    ),
}
FIELDS = IN_JSON | {
    "weight": (lambda rng: maybe(rng, np.float32(rng.random())), {"optional": ["weight"]}),
    "pixels": (lambda rng: maybe(rng, matrix(rng)), {"optional": ["pixels"], "unplanned": ["pixels"]}),
    "arrays": (lambda rng: {"boxes": matrix(rng), "id": np.int16(3), "pair": (1, 2)}, {"unplanned": ["arrays"]}),
    "chunks": (
        lambda rng: [np.array(numbers(rng, least=1), np.uint8) for _ in numbers(rng, least=1)],
        {"unplanned": ["chunks", "chunks:1"]},
    ),
    "cells": (lambda rng: Sparse.from_scipy(scipy.sparse.coo_array(matrix(rng))), {}),
    "counts": (lambda rng: scipy.sparse.csr_matrix(matrix(rng)), {"unplanned": ["counts"]}),
    "origin": (lambda rng: {"raw": b"\xff", 7: ("a", None)}, {}),
}


def random_source(rng, folder):
    kind = rng.choice(["list", "file", "on demand"])
    names = rng.choice(list(IN_JSON if kind == "file" else FIELDS), rng.integers(1, 4), replace=False).tolist()
    options = {}
    for name in names:
        for option, values in FIELDS[name][1].items():
            options[option] = [*options.get(option, ()), *values]

    def part(number):
        rows = [{"input_ids": numbers(rng, 9, 1), **{n: FIELDS[n][0](rng) for n in names}} for _ in range(24)]
        if kind == "file":
            (path := folder / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            return infeed.load(path, **options)
        return infeed.load(OnDemand(rows) if kind == "on demand" else rows, **options)

    source = part(0)
    for number, view in enumerate(rng.choice(["concat", "select", "assign", "none"], 2, replace=False), 1):
        if view == "concat" and "rank" not in source[0]:
            source = infeed.concat([source, part(number)])
        elif view == "select":  # A few examples of a dataset on demand would not show its types to any Loader.
            source = source.select(rng.permutation(len(source))[: 20 if kind == "on demand" else rng.choice([2, 20])])
        elif view == "assign":
            source = source.assign(rank=np.arange(len(source)))
    return source


def plain(value, typed):
    """Comparable with `==`. Unless `typed`, an array equals the list of its values."""
    if scipy.sparse.issparse(value):
        return type(value).__name__, plain(value.toarray(), typed)
    if isinstance(value, dict):
        return {key: plain(inner, typed) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner, typed) for inner in value]
    if isinstance(value, np.ndarray | np.generic):
        values = plain(value.tolist(), typed)
        return (str(value.dtype), value.shape, values) if typed else values
    return value


def batches(source, **options):
    return plain(list(infeed.Loader(source, infeed.Fixed(24), shuffle=False, **options)), typed=True)


@pytest.mark.parametrize("seed", range(40))
def test_a_prepared_source_has_the_same_examples_and_batches(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    source = random_source(rng, tmp_path)
    if seed % 2:  # The fields then differ from one table to the next.
        monkeypatch.setattr("infeed.sources.as_input.BYTES_AT_ONCE", 100)
    folder = infeed.prepare(source, tmp_path / "prepared")
    for found in (infeed.load(folder), pickle.loads(pickle.dumps(infeed.load(f"file://{folder}")))):
        assert (found.dims, found.sizes.tolist()) == (source.dims, source.sizes.tolist())
        assert plain(list(found), typed=False) == plain(list(source), typed=False)
        assert batches(found) == batches(source)
    assert batches(found, transform=lambda example, rng: example) == batches(
        source, transform=lambda example, rng: example
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [list, OnDemand])
def test_prepared_graphs_are_joined_as_their_source_is(tmp_path, wrap):
    import torch
    from torch_geometric.data import Data

    def graph(nodes):
        edges = torch.tensor([list(range(nodes - 1)), list(range(1, nodes))], dtype=torch.int64)
        return Data(x=torch.rand(nodes, 3), edge_index=edges, edge_attr=torch.rand(nodes - 1), y=torch.tensor([nodes]))

    source = infeed.load(wrap([graph(1 + n % 5) for n in range(12)]))[::-1]
    found = infeed.load(infeed.prepare(source, tmp_path / "out"))
    assert plain(list(found), typed=False) == plain(list(source), typed=False)
    assert batches(found, collate=infeed.Graphs()) == batches(source, collate=infeed.Graphs())


def test_the_lists_of_a_dataset_with_declared_sizes_are_only_padded(tmp_path):
    def decode(clip, rng):
        return {"audio": np.ones(clip["samples"], np.float32), "input_ids": clip["input_ids"], "box": clip["box"]}

    clips = [{"samples": 5 + n, "input_ids": [n] * (1 + n % 3), "box": [n, 1]} for n in range(9)]
    source = infeed.load(OnDemand(clips), sizes={"audio": [clip["samples"] for clip in clips]})
    found = infeed.load(infeed.prepare(source, tmp_path / "out"))
    assert (found.dims, plain(list(found), typed=False)) == (("audio",), clips)
    assert batches(found, transform=decode) == batches(source, transform=decode)


def test_values_that_arrow_would_change_come_back_with_their_types(tmp_path):
    import torch

    values = [
        {"a": (1, [2.0, True]), 3: {4}, "b": b"\0", "big": 2**70},
        {"when": datetime.datetime(2020, 1, 2, 3), "day": datetime.date(2020, 1, 2), "long": datetime.timedelta(1.5)},
        {"price": Decimal("1.10"), "file": Path("a/b"), "nothing": None},
        {"half": np.ones((1, 2), ml_dtypes.bfloat16), "names": np.array(["a", "bc"]), "one": np.uint8(1)},
        {"tensor": torch.ones(2, dtype=torch.float16), "matrix": scipy.sparse.csc_array(np.eye(2))},
    ]
    source = infeed.load([{"input_ids": [1], "meta": value} for value in values])
    assert repr([example["meta"] for example in infeed.load(infeed.prepare(source, tmp_path / "out"))]) == repr(values)


def test_a_value_that_cannot_be_stored_is_refused_by_name(tmp_path):
    source = infeed.load([{"input_ids": [1], "meta": {"tool": value}} for value in ("a", object())])
    with pytest.raises(ValueError, match=r"Example 1: field 'meta' cannot be stored: it holds a object.*columns="):
        infeed.prepare(source, tmp_path / "out")
    assert len(infeed.load(infeed.prepare(source, tmp_path / "out", columns=["input_ids"]))) == 2


@pytest.mark.parametrize("when", ["prepare", "load"])
def test_a_nested_field_can_be_renamed_or_left_out(tmp_path, when):
    rows = [{"input_ids": [1], "target": {"ids": [2] * n}, "words": [[1] * n, [2]], "n": n or None} for n in range(3)]
    source = infeed.load(rows, unplanned=["target", "words", "words:1"], optional="n")
    chosen = {"columns": {"input_ids": "input_ids", "goal": "target"}}
    folder = infeed.prepare(source, tmp_path / "out", **chosen if when == "prepare" else {})
    found = infeed.load(folder, **chosen if when == "load" else {})
    assert (found.dims, found[2]["goal"]) == (("input_ids",), {"ids": [2, 2]})
    assert next(iter(infeed.Loader(found, infeed.Fixed(3), shuffle=False)))["goal.ids"].tolist()[1] == [2, 0]


def test_chats_with_different_keys_are_tokenised_as_they_are_prepared(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"messages": turns}, {"messages": [turns[0] | {"name": "x"}, turns[1]]}]
    folder = infeed.prepare(infeed.load(rows, sizes={"n": [1, 1]}), tmp_path / "out", tokenizer="bytes")
    expected = infeed.load(rows, tokenizer="bytes")
    assert [one["input_ids"].tolist() for one in infeed.load(folder)] == [one["input_ids"].tolist() for one in expected]
