"""Arrow columns as our columns, over the same buffers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.padding import concatenate
from infeed.arrays.ragged import Ragged
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.sources.column import UNKNOWN, Chunk, Measured, Numbers, Objects
from infeed.sources.dimensions import Dimensions
from infeed.sources.table import Table, example_number

_NULL = "a null or missing value. Fill it in, remove the example, or leave the field out with columns="
_JAGGED = "inner lists of different lengths, so it is not an array. Flatten it, or leave it out with columns="

_WIDE_TEXT = {
    pa.string(): pa.large_string(),
    pa.large_string(): pa.large_string(),
    pa.binary(): pa.large_binary(),
    pa.large_binary(): pa.large_binary(),
}


def table_from_arrow(
    table: pa.Table,
    dimensions: Dimensions,
    *,
    rows: Ints | None = None,
    place: Callable[[int], str] = example_number,
) -> Table:
    """Our view of `table`, or of those `rows` of it. Only the rows in use need be sound."""
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError(f"Two columns share a name in {table.column_names}. Rename one.")
    measured = {name: _measure(name, table[name], rows, place) for name in table.column_names}
    return Table(measured, table.num_rows if rows is None else len(rows), dimensions, rows=rows, place=place)


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _number_type(kind: pa.DataType) -> np.dtype[Any] | None:
    """The dtype at the bottom of any nested lists, if it is numeric."""
    while _is_list(kind := _storage(kind)):
        kind = kind.value_type
    if pa.types.is_null(kind):  # as in a column of empty lists
        return np.dtype(np.int64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.asarray(pa.array([], kind).to_numpy(zero_copy_only=False)).dtype
    return None


def _buffer(array: pa.Array, index: int, dtype: Any) -> Array:
    raw = np.frombuffer(array.buffers()[index] or b"", np.uint8)
    return np.asarray(raw[: len(raw) - len(raw) % np.dtype(dtype).itemsize].view(dtype))


def _offsets(array: pa.Array) -> Ints:
    large = pa.types.is_large_list(array.type) or array.type in _WIDE_TEXT.values()
    if len(array) == 0:
        return np.zeros(1, np.int64)
    return _buffer(array, 1, np.int64 if large else np.int32)[array.offset : array.offset + len(array) + 1]


@dataclass
class _Descent:
    """A walk from the rows of one chunk down through its nested lists to the numbers."""

    level: pa.Array
    rows: int
    offsets: Ints | None = None  # where each row's entries of `level` start; None if they share them equally
    shape: list[int | Ints] = field(default_factory=list)
    faults: list[tuple[str, Array]] = field(default_factory=list)  # a cause, and the rows that have it

    def bounds(self) -> Ints:
        if self.offsets is not None:
            return self.offsets
        return np.arange(self.rows + 1) * (len(self.level) // max(1, self.rows))

    def note_nulls(self) -> None:
        if isinstance(self.level, pa.ExtensionArray):
            self.level = self.level.storage
        if self.level.null_count:
            nulls_before = starts_of(self.level.is_null().to_numpy(zero_copy_only=False))
            self.faults.append((_NULL, np.diff(nulls_before[self.bounds()]) > 0))

    def enter_fixed_list(self) -> None:
        size = self.level.type.list_size
        self.shape.append(size)
        self.offsets = None if self.offsets is None else self.offsets.astype(np.int64) * size
        self.level = self.level.values.slice(self.level.offset * size, len(self.level) * size)

    def enter_list(self) -> None:
        if not self.shape:
            self.offsets = _offsets(self.level)
            self.shape.append(np.diff(self.offsets))
        else:
            bounds = self.bounds()
            inner = _offsets(self.level.slice(bounds[0], bounds[-1] - bounds[0]))
            bounds = bounds - bounds[0]
            lengths = np.append(np.diff(inner), UNKNOWN)
            changes = starts_of(lengths[1:] != lengths[:-1])
            first, last = bounds[:-1], np.maximum(bounds[:-1], bounds[1:] - 1)
            self.faults.append((_JAGGED, changes[first] != changes[last]))
            self.shape.append(np.where(bounds[1:] > first, lengths[first], UNKNOWN).astype(np.int32))
            self.offsets = inner[bounds]
        self.level = self.level.values

    def finish(self, dtype: np.dtype[Any]) -> Chunk:
        self.note_nulls()
        while _is_list(self.level.type):
            self.enter_fixed_list() if pa.types.is_fixed_size_list(self.level.type) else self.enter_list()
            self.note_nulls()
        leaf = self.level
        if pa.types.is_null(leaf.type):
            values = np.zeros(len(leaf), dtype)
        elif pa.types.is_boolean(leaf.type):  # Arrow packs these into bits, so they are the one copy made.
            values = leaf.fill_null(False).to_numpy(zero_copy_only=False)
        else:
            values = _buffer(leaf, 1, dtype)[leaf.offset : leaf.offset + len(leaf)]
        return Chunk(self.rows, self.offsets, values)


def _measure(name: str, column: pa.ChunkedArray, rows: Ints | None, place: Callable[[int], str]) -> Measured:
    def selected(parts: list[Array]) -> Array:
        joined = np.concatenate(parts)
        return joined if rows is None else joined[rows]

    def refuse(cause: str, faulty: list[Array]) -> None:
        if (found := selected(faulty)).any():
            raise ValueError(f"{place(int(found.argmax()))}: field {name!r} has {cause}.")

    kind = column.type
    if pa.types.is_dictionary(kind):
        column = column.cast(kind.value_type)
    arrays = column.chunks or [pa.nulls(0, column.type)]
    dtype = _number_type(column.type)
    if dtype is None:
        if column.null_count:
            refuse(_NULL, [array.is_null().to_numpy(zero_copy_only=False) for array in arrays])
        return (_text(column) if column.type in _WIDE_TEXT else _opaque(column)), []
    walks = [_Descent(array, len(array)) for array in arrays]
    chunks = [walk.finish(dtype) for walk in walks]
    for cause in (_NULL, _JAGGED):
        found = [[faulty for why, faulty in walk.faults if why is cause] for walk in walks]
        if any(found):
            refuse(
                cause,
                [np.any([np.zeros(w.rows, bool), *f], axis=0) for w, f in zip(walks, found, strict=True)],
            )
    shape = [
        size if isinstance(size, int) else selected([np.asarray(walk.shape[axis]) for walk in walks])
        for axis, size in enumerate(walks[0].shape)
    ]
    if isinstance(kind, pa.FixedShapeTensorType):
        shape = list(kind.shape)
    return Numbers(chunks, dtype), shape


def _text(column: pa.ChunkedArray) -> Objects:
    """Strings are gathered as bytes by our kernels: Arrow's `take` would first join all the chunks."""
    chunks = [Chunk(len(array), _offsets(array), _buffer(array, 2, np.uint8)) for array in column.chunks]
    encoded, kind = Numbers(chunks, np.dtype(np.uint8)), _WIDE_TEXT[column.type]

    def take(rows: Ints) -> Array:
        addresses, counts = encoded.locate(rows)
        data, offsets = concatenate(Ragged(addresses, counts[:, None], (), encoded.dtype, encoded))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        return np.asarray(pa.Array.from_buffers(kind, len(rows), buffers).to_numpy(zero_copy_only=False))

    return Objects(take, "" if kind == pa.large_string() else b"")


def _opaque(column: pa.ChunkedArray) -> Objects:
    return Objects(lambda rows: np.fromiter((column[r].as_py() for r in rows.tolist()), object, len(rows)), None)
