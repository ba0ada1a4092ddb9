"""Columns over a shelf of blocks, of which nothing is read until it is gathered."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Array, Ints
from infeed.store.column import Column, Objects
from infeed.store.faults import Faults
from infeed.store.from_arrow import WIDE_TEXT, numbers_chunk, text_chunk, text_objects
from infeed.store.json_text import decoded, is_json, numbers_among
from infeed.store.numbers import Chunk, Deferred, Numbers
from infeed.store.shelf import Shelf


def deferred_column(
    shelf: Shelf, name: str, dtype: np.dtype[Any], rows: Ints | None = None, faulty: Array | None = None
) -> Column:
    """The column `name` as numbers of `dtype`, or as objects. `faulty` is a mask of the shelf's rows."""
    kind, count = shelf.shards.schema.field(name).type, int(shelf.firsts[-1])
    values: Numbers | Objects
    held = partial(_take, shelf, name)
    if is_json(kind):
        texts = text_objects(_numbers(shelf, partial(_text, name), np.dtype(np.uint8)), kind.storage_type)
        held = partial(decoded, texts.take)
    if not dtype.hasobject:
        values = _numbers(shelf, partial(_json_numbers if is_json(kind) else _plain_numbers, name, dtype), dtype)
    elif any(kind == text for text in WIDE_TEXT):
        values = text_objects(_numbers(shelf, partial(_text, name), np.dtype(np.uint8)), kind)
    else:
        values = Objects(count, held, None)
    return Column(values, rows, None if faulty is None else Faults.of(name, faulty, held))


def _numbers(shelf: Shelf, make: "partial[Chunk]", dtype: np.dtype[Any]) -> Numbers:
    rows, sizes = shelf.spots["rows"].tolist(), (shelf.spots["end"] - shelf.spots["start"]).tolist()
    key = repr((make.func.__name__, make.args))
    return Numbers([Deferred(rows[n], size, shelf, n, make, key) for n, size in enumerate(sizes)], dtype)


def _plain_numbers(name: str, dtype: np.dtype[Any], batch: pa.RecordBatch) -> Chunk:
    return numbers_chunk(batch.column(name), dtype)


def _json_numbers(name: str, dtype: np.dtype[Any], batch: pa.RecordBatch) -> Chunk:
    return numbers_chunk(numbers_among(batch.column(name).storage).cast(pa.from_numpy_dtype(dtype)), dtype)


def _text(name: str, batch: pa.RecordBatch) -> Chunk:
    array = batch.column(name)
    return text_chunk(getattr(array, "storage", array))


def _take(shelf: Shelf, name: str, rows: Ints) -> Array:
    owners = np.searchsorted(shelf.firsts, rows, side="right") - 1
    numbers = sorted(set(owners.tolist()))
    arrays = {number: batch.column(name) for number, batch in zip(numbers, shelf.batches(numbers), strict=True)}
    places = zip(owners.tolist(), (rows - shelf.firsts[owners]).tolist(), strict=True)
    return np.fromiter((arrays[number][row].as_py() for number, row in places), object, len(rows))
