"""Digests that tell one dataset from another, whatever its path, file format, chunking and width of numbers.

Loader states and prepared data store these digests, so what goes into them must stay as it is.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from infeed.arrays.padding import concatenate
from infeed.arrays.types import Ints
from infeed.store.column import Column, Mixed, Objects, Spans
from infeed.store.dimensions import TARGETS
from infeed.store.numbers import Numbers
from infeed.store.table import Table

_VALUES = 1 << 25  # of a numeric field; beyond this, evenly spaced examples stand for the rest
_TEXT, _STRUCTURE = 1 << 26, 1 << 21  # characters of JSON for a field of text, or of other objects, likewise
_BLOCK = 1 << 18  # values gathered at a time


def _plain(value: Any) -> Any:
    """What JSON cannot hold. An arbitrary object's text may hold its address, so only its type counts."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.hex()
    return value.isoformat() if hasattr(value, "isoformat") else type(value).__name__


def _numbers(column: Numbers | Mixed, count: int, stored: Callable[[Ints], Ints]) -> str:
    counts = column.locate(stored(np.arange(0, count, 1 + count // 1024))).sizes
    mean = 1 + int(counts.sum()) // max(1, len(counts))
    stride = 1 + count * mean // _VALUES
    step = stride * max(1, _BLOCK // mean)
    wide = {"b": "<i8", "i": "<i8", "u": "<i8", "f": "<f8"}.get(column.dtype.kind, column.dtype)
    hasher = xxhash.xxh3_128()
    for first in range(0, count, step):
        values = concatenate(column.locate(stored(np.arange(first, min(count, first + step), stride))))[0]
        hasher.update(values.astype(wide).tobytes())
    return str(hasher.hexdigest())


def _dumped(values: list[Any]) -> bytes:
    return json.dumps(values, default=_plain, skipkeys=True).encode()


def _in_order(values: list[Any]) -> bytes:
    """With the keys of dicts sorted. They are sorted as text, since they may be of several types."""
    return json.dumps(json.loads(_dumped(values)), sort_keys=True).encode()


def as_bytes(values: list[Any]) -> bytes:
    """All of `values`, for a digest. Texts, the usual case, are spared the escaping of JSON."""
    if set(map(type, values)) != {str}:
        return _dumped(values)
    return np.fromiter(map(len, values), "<i8").tobytes() + "".join(values).encode(errors="surrogatepass")


def _sampled(column: Objects, count: int, stored: Callable[[Ints], Ints]) -> Iterator[list[Any]]:
    def taken(examples: Ints) -> list[Any]:
        return list(column.take(stored(examples)))

    sample = taken(np.arange(0, count, 1 + count // 16))
    mean = 128 + len(_dumped(sample)) // max(1, len(sample))
    stride = 1 + count * mean // (_TEXT if all(isinstance(value, str) for value in sample) else _STRUCTURE)
    for first in range(0, count, stride * 256):
        yield taken(np.arange(first, min(count, first + stride * 256), stride))


def column_digest(column: Column, count: int) -> str:
    """Of the values of `count` examples."""
    values = column.values.cuts if isinstance(column.values, Spans) else column.as_held().values
    if isinstance(values, Numbers | Mixed):
        return _numbers(values, count, column.stored)
    assert isinstance(values, Objects)
    hasher = xxhash.xxh3_128()
    for some in _sampled(values, count, column.stored):
        hasher.update(_in_order(some) if values.blank is None else _dumped(some))
    return str(hasher.hexdigest())


def table_digests(table: Table, without: Collection[str] = ()) -> list[dict[str, str]]:
    """A digest of each column. Targets that are held as spans stand apart."""
    digests = {name: column_digest(column, len(table)) for name, column in table.columns.items() if name not in without}
    if TARGETS in digests and isinstance(table.columns[TARGETS].values, Spans):
        return [digests, {"spans": digests.pop(TARGETS)}]
    return [digests]


def digest(sizes: Ints, *columns: Mapping[str, str]) -> str:
    """Cover every size, and the names and digests of the columns."""
    hasher = xxhash.xxh3_128(str(sizes.shape).encode())
    hasher.update(np.ascontiguousarray(sizes, "<i4").data)
    hasher.update(json.dumps([sorted((str(name), value) for name, value in c.items()) for c in columns]).encode())
    return str(hasher.hexdigest())


def derived(*parts: Any) -> str:
    """The fingerprint of a view: of its kind, its sources' fingerprints, and its arrays of ids or JSON values."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        is_ids = isinstance(part, np.ndarray)
        hasher.update(np.ascontiguousarray(part, "<i8").data if is_ids else json.dumps(part, sort_keys=True).encode())
    return str(hasher.hexdigest())
