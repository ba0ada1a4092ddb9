"""Digests that tell one dataset from another, whatever its path, file format, chunking and width of numbers.

Loader states and prepared data store these digests, so what goes into them must stay as it is.

A column's digest starts with that of its evenly spaced examples, which is all that version 0.1.0 went by. If those are
not all of its examples, a `+` and a digest of all follow. Only of a very large file that is read in place, where that
would hold up the start, the second digest is of scattered examples too.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash

from infeed.arrays.padding import concatenate
from infeed.arrays.types import Array, Ints
from infeed.store.column import Column, Mixed, Objects, Spans
from infeed.store.content import ArrowDigest
from infeed.store.dimensions import TARGETS
from infeed.store.numbers import Numbers
from infeed.store.table import Table

Digests: TypeAlias = list[dict[str, str]]  # of a table's columns, by name

_VALUES = 1 << 25  # of a numeric field, in its evenly spaced examples
_TEXT, _STRUCTURE = 1 << 26, 1 << 21  # characters of JSON for a field of text, or of other objects, likewise
_MOST_IN_PLACE = 8  # times as much, beyond which a file is not read whole
_BLOCK = 1 << 18  # values gathered at a time


def scattered(count: int, some: int) -> Ints:
    """About `some` rows from all over, in order. Their steps are uneven, since every other row may differ."""
    if some >= count:
        return np.arange(count)
    return np.unique((np.arange(some) * 0.6180339887498949 % 1 * count).astype(np.int64))


def _plain(value: Any) -> Any:
    """What JSON cannot hold. An arbitrary object's text may hold its address, so only its type counts."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.hex()
    return value.isoformat() if hasattr(value, "isoformat") else type(value).__name__


def _in_pieces(count: int, stride: int, step: int) -> Iterator[Ints]:
    """Every `stride`-th example, `step` of them at a time."""
    return (np.arange(first, min(count, first + stride * step), stride) for first in range(0, count, stride * step))


def _further(count: int, stride: int, step: int, in_place: bool) -> Iterable[Ints]:
    """The examples of a column's second digest."""
    if not in_place or stride <= _MOST_IN_PLACE:
        return _in_pieces(count, 1, step)
    examples = scattered(count, 1 + count // stride // _MOST_IN_PLACE)
    return np.split(examples, range(step, len(examples), step))


def _numbers(values: Numbers | Mixed, column: Column, count: int, in_place: bool) -> str:
    counts = values.locate(column.stored(np.arange(0, count, 1 + count // 1024))).sizes
    mean = 1 + int(counts.sum()) // max(1, len(counts))
    stride, step = 1 + count * mean // _VALUES, max(1, _BLOCK // mean)
    wide = {"b": "<i8", "i": "<i8", "u": "<i8", "f": "<f8"}.get(values.dtype.kind, values.dtype)

    def hashed(pieces: Iterable[Ints], form: Callable[[Array], Array]) -> str:
        hasher = xxhash.xxh3_128()
        for examples in pieces:
            hasher.update(form(concatenate(values.locate(column.stored(examples)))[0]).view(np.uint8).data)
        return str(hasher.hexdigest())

    found = hashed(_in_pieces(count, stride, step), lambda some: some.astype(wide, copy=False))
    return found if stride == 1 else f"{found}+{hashed(_further(count, stride, step, in_place), _narrowest)}"


def _narrowest(values: Array) -> Array:
    """The same for the same numbers in any dtype, and quicker to digest than the widest."""
    if values.dtype.kind in "biu":
        low, high = int(values.min(initial=0)), int(values.max(initial=0))
        return values.astype(
            "<u2" if low >= 0 and high < 2**16 else "<i4" if low >= -(2**31) and high < 2**31 else "<i8", copy=False
        )
    return values.astype("<f8", copy=False) if values.dtype.kind == "f" else values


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


def _objects(values: Objects, column: Column, count: int, in_place: bool, array: pa.ChunkedArray | None) -> str:
    def taken(examples: Ints) -> list[Any]:
        return list(values.take(column.stored(examples)))

    sample = taken(np.arange(0, count, 1 + count // 16))
    mean = 128 + len(_dumped(sample)) // max(1, len(sample))
    stride = 1 + count * mean // (_TEXT if all(isinstance(value, str) for value in sample) else _STRUCTURE)
    hasher, further, first = xxhash.xxh3_128(), ArrowDigest(), 0
    for some in map(taken, _in_pieces(count, stride, 256)):
        hasher.update(_in_order(some) if values.blank is None else _dumped(some))
    if stride == 1:
        return str(hasher.hexdigest())
    pieces = _further(count, stride, max(1, _BLOCK // mean), in_place)
    for piece in map(taken, pieces) if array is None else array.chunks:
        further.add(piece, first)
        first += len(piece)
    return f"{hasher.hexdigest()}+{further.hexdigest()}"


def column_digest(column: Column, count: int, in_place: bool = False, array: pa.ChunkedArray | None = None) -> str:
    """Of the values of `count` examples. If they are those of an Arrow `array`, that is quicker to go through."""
    values = column.values.cuts if isinstance(column.values, Spans) else column.as_held().values
    if isinstance(values, Numbers | Mixed):
        return _numbers(values, column, count, in_place)
    assert isinstance(values, Objects)
    return _objects(values, column, count, in_place, array)


def table_digests(table: Table, without: Collection[str] = (), in_place: bool = False) -> Digests:
    """A digest of each column. Targets that are held as spans stand apart."""
    columns = {name: column for name, column in table.columns.items() if name not in without}
    digests = {name: column_digest(column, len(table), in_place) for name, column in columns.items()}
    if TARGETS in digests and isinstance(table.columns[TARGETS].values, Spans):
        return [digests, {"spans": digests.pop(TARGETS)}]
    return [digests]


def sampled(digests: Digests) -> Digests:
    """As version 0.1.0 gave them."""
    return [{name: digest.partition("+")[0] for name, digest in some.items()} for some in digests]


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
