"""Columns that have no one Arrow type, or would be mostly empty in it, held as a JSON text for each example."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.types import Array, Ints

JSON = pa.opaque(pa.large_string(), "json", "infeed")

# A value's kind shows in its first character. Numbers, which include NaN and Infinity, are kind 0.
_KINDS = {"t": 1, "f": 1, '"': 2, "[": 3, "{": 4}
_NULL = 5


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and bool(kind == JSON)


def is_sparse(cells: int, filled: int) -> bool:
    """Whether a cell for every key in every row is out of proportion to those that hold something."""
    return cells > 64 + 8 * filled


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def as_json(values: Iterable[Any]) -> pa.Array:
    encode = json.JSONEncoder(separators=(",", ":"), default=_plain, skipkeys=True).encode
    texts = pa.array([None if value is None else encode(value) for value in values], JSON.storage_type)
    return pa.ExtensionArray.from_storage(JSON, texts)


def texts_of(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pa.chunked_array([chunk.storage for chunk in column.chunks], JSON.storage_type)


def decoded(take: Callable[[Ints], Array], rows: Ints) -> Array:
    return np.fromiter((json.loads(text or "null") for text in take(rows)), object, len(rows))


def _kinds(texts: pa.Array | pa.ChunkedArray) -> Array:
    initials = pc.index_in(pc.utf8_slice_codeunits(texts, 0, 1), pa.array(_KINDS, texts.type))
    kinds: Array = np.array([*_KINDS.values(), 0])[initials.fill_null(len(_KINDS)).to_numpy()]
    kinds[texts.is_null().to_numpy(zero_copy_only=False)] = _NULL
    return kinds


def numbers_among(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """With 0 for each that is no number."""
    return pc.if_else(pa.array(_kinds(texts) != 0), "0", texts)


def odd_rows(texts: pa.ChunkedArray) -> tuple[Array, pa.ChunkedArray | None]:
    """The rows that are null or not of the commonest kind. If that is numbers, also those, with 0 in the odd rows."""
    kinds = _kinds(texts)
    counts = np.bincount(kinds, minlength=_NULL + 1)
    counts[_NULL] = 0
    usual = kinds[counts[kinds].argmax()]
    odd = (kinds != usual) | (kinds == _NULL)
    if usual != 0:
        return odd, None
    numbers = numbers_among(texts)
    try:
        return odd, numbers.cast(
            pa.float64() if pc.any(pc.match_substring_regex(numbers, "[.eNI]")).as_py() else pa.int64()
        )
    except pa.ArrowInvalid:  # too large
        return odd, None
