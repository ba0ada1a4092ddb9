"""Arrow columns as our columns, over the same buffers."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place
from infeed.store.arrow_types import decoded, is_json, odd_rows, texts_of
from infeed.store.column import Column, Faults, Measured, Objects
from infeed.store.dimensions import ALWAYS_USED, TARGETS
from infeed.store.numbers import UNKNOWN, Chunk, Numbers
from infeed.store.targets import SPANS, holds_spans, span_runs, spans_of

WIDE_TEXT = {
    pa.string(): pa.large_string(),
    pa.large_string(): pa.large_string(),
    pa.binary(): pa.large_binary(),
    pa.large_binary(): pa.large_binary(),
}


def measure_table(table: pa.Table, rows: Ints | None, place: Place) -> dict[str, Measured]:
    """Our view of `table`, or of those `rows` of it. Only the rows in use need be sound."""
    table = plain_types(table)
    return {name: measure(name, table[name], rows, place) for name in table.column_names}


def stored_targets(table: pa.Table, rows: Ints | None, place: Place) -> dict[str, Measured]:
    """The targets of a table that is, or was copied from, the shards of prepared data. Else nothing."""
    names = table.column_names
    if SPANS not in names or TARGETS in names or not holds_spans(table[SPANS].type):
        return {}
    cuts, starts = span_runs(table[SPANS].combine_chunks())
    before = np.append(0, cuts[:-1])
    before[starts[:-1][np.diff(starts) > 0]] = 0
    if (odd := cuts < before).any():
        row = int(np.searchsorted(starts, odd.argmax(), side="right")) - 1
        where = place(row) if rows is None else f"Row {row} of the table"
        cause = f"field {SPANS!r} has spans that overlap or run backwards"
        raise BadExample(where, "spans out of order", cause, "Put them in order.", row if rows is None else None)
    return {TARGETS: (Column(spans_of(cuts.astype(np.int32), starts), rows), [])}


def plain_types(table: pa.Table) -> pa.Table:
    """`table` without dictionaries, views or run-end encoding. Only the columns that have these are copied."""
    for index, column in enumerate(table.columns):
        if (kind := _plain_type(column.type)) != column.type:
            chunks = [_plain_array(chunk) for chunk in column.chunks]
            table = table.set_column(index, table.column_names[index], pa.chunked_array(chunks, kind))
    return table


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _plain_type(kind.value_type)
    is_view = pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind)
    if is_view or (_is_list(kind) and _plain_type(kind.value_type) != kind.value_type):
        return pa.large_list(_plain_type(kind.value_type))
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _plain_array(array: pa.Array) -> pa.Array:
    kind = _plain_type(array.type)
    if kind == array.type:
        return array
    if pa.types.is_dictionary(array.type):
        return _plain_array(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        return _plain_array(pc.run_end_decode(array))
    if not pa.types.is_large_list(kind):
        return array.cast(kind)
    starts = starts_of(pc.list_value_length(array).fill_null(0).to_numpy())
    return pa.LargeListArray.from_arrays(starts, _plain_array(array.flatten()), mask=array.is_null())


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def number_type(kind: pa.DataType) -> np.dtype[Any] | None:
    """The dtype at the bottom of any nested lists, if it is numeric."""
    while _is_list(kind := _storage(kind)):
        kind = kind.value_type
    if pa.types.is_null(kind):  # as in a column of empty lists
        return np.dtype(np.int64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind))
    return None


def _buffer(array: pa.Array, index: int, dtype: Any) -> Array:
    raw = np.frombuffer(array.buffers()[index] or b"", np.uint8)
    return np.asarray(raw[: len(raw) - len(raw) % np.dtype(dtype).itemsize].view(dtype))


def _offsets(array: pa.Array) -> Ints:
    large = pa.types.is_large_list(array.type) or array.type in (pa.large_string(), pa.large_binary())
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
    faults: list[Array] = field(default_factory=list)  # masks of the rows with nulls, or with lists that are no array

    def bounds(self) -> Ints:
        if self.offsets is not None:
            return self.offsets
        return np.arange(self.rows + 1) * (len(self.level) // max(1, self.rows))

    def note_nulls(self) -> None:
        if isinstance(self.level, pa.ExtensionArray):
            self.level = self.level.storage
        if self.level.null_count:
            nulls_before = starts_of(self.level.is_null().to_numpy(zero_copy_only=False))
            self.faults.append(np.diff(nulls_before[self.bounds()]) > 0)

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
            self.faults.append(changes[first] != changes[last])
            self.shape.append(np.where(bounds[1:] > first, lengths[first], UNKNOWN).astype(np.int32))
            self.offsets = inner[bounds]
        self.level = self.level.values

    def finish(self, dtype: np.dtype[Any]) -> Chunk:
        self.note_nulls()
        while _is_list(self.level.type):
            self.enter_fixed_list() if pa.types.is_fixed_size_list(self.level.type) else self.enter_list()
            self.note_nulls()
        return Chunk(self.rows, self.offsets, _values(self.level, dtype))


def numbers_chunk(array: pa.Array, dtype: np.dtype[Any]) -> Chunk:
    """Without measuring it. Flat lists, the usual case, are spared the walk."""
    if isinstance(array, pa.ListArray | pa.LargeListArray) and isinstance(leaf := array.values, pa.NumericArray):
        return Chunk(len(array), _offsets(array), _buffer(leaf, 1, dtype)[leaf.offset : leaf.offset + len(leaf)])
    return _Descent(array, len(array)).finish(dtype)


def _values(leaf: pa.Array, dtype: np.dtype[Any]) -> Array:
    if pa.types.is_null(leaf.type):
        return np.zeros(len(leaf), dtype)
    if pa.types.is_boolean(leaf.type):  # Arrow packs these into bits, so they are the one copy made.
        return np.asarray(leaf.fill_null(False).to_numpy(zero_copy_only=False))
    return _buffer(leaf, 1, dtype)[leaf.offset : leaf.offset + len(leaf)]


def measure(name: str, column: pa.ChunkedArray, rows: Ints | None, place: Place) -> Measured:
    """Our view of a column of `plain_types`. Nulls, lists that are not arrays and odd types are its faults."""
    mask: Array | None
    if is_json(column.type):
        held = _objects(column)
        mask, numbers = odd_rows(texts_of(column))
        values, shape, _ = (held, [], None) if numbers is None else _measure(name, numbers, rows)
    else:
        values, shape, mask = _measure(name, column, rows)
    if mask is None or not (mask if rows is None else mask[rows]).any():
        return Column(values, rows), shape
    faults = Faults.of(name, mask, held.take if is_json(column.type) else partial(_take_any, column))
    if name in ALWAYS_USED:
        faults.refuse_unless_jagged(rows, place)
    return Column(values, rows, faults), shape


def _measure(
    name: str, column: pa.ChunkedArray, rows: Ints | None
) -> tuple[Numbers | Objects, list[int | Ints], Array | None]:
    def selected(parts: list[Array]) -> Array:
        joined = np.concatenate(parts)
        return joined if rows is None else joined[rows]

    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType) and (kind.permutation or []) != sorted(kind.permutation or []):
        raise ValueError(
            f"Field {name!r} holds tensors with permuted axes. Store them in row-major order, as from "
            "numpy.ascontiguousarray."
        )
    arrays = column.chunks or [pa.nulls(0, column.type)]
    dtype = number_type(column.type)
    if dtype is None:
        return _objects(column), [], column.is_null().to_numpy() if column.null_count else None
    walks = [_Descent(array, len(array)) for array in arrays]
    chunks = [walk.finish(dtype) for walk in walks]
    mask = None
    if any(walk.faults for walk in walks):
        mask = np.concatenate([np.any([np.zeros(walk.rows, bool), *walk.faults], axis=0) for walk in walks])
    shape = [
        size if isinstance(size, int) else selected([np.asarray(walk.shape[axis]) for walk in walks])
        for axis, size in enumerate(walks[0].shape)
    ]
    if isinstance(kind, pa.FixedShapeTensorType):
        shape = list(kind.shape)
    return Numbers(chunks, dtype), shape, mask


def _objects(column: pa.ChunkedArray) -> Objects:
    """Strings are gathered as bytes by our kernels: Arrow's `take` would first join all the chunks."""
    if is_json(column.type):
        return Objects(len(column), partial(decoded, _objects(texts_of(column)).take), None)
    if not any(column.type == kind for kind in WIDE_TEXT):
        return Objects(len(column), partial(_take_any, column), None)
    return text_objects(Numbers([text_chunk(array) for array in column.chunks], np.dtype(np.uint8)), column.type)


def text_chunk(array: pa.Array) -> Chunk:
    return Chunk(len(array), _offsets(array), _buffer(array, 2, np.uint8))


def text_objects(encoded: Numbers, kind: pa.DataType) -> Objects:
    wide = WIDE_TEXT[kind]
    return Objects(len(encoded), partial(_take_text, encoded, wide), "" if wide == pa.large_string() else b"")


def _take_text(encoded: Numbers, kind: pa.DataType, rows: Ints) -> Array:
    data, offsets = concatenate(encoded.locate(rows))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return np.asarray(pa.Array.from_buffers(kind, len(rows), buffers).to_numpy(zero_copy_only=False))


def _take_any(column: pa.ChunkedArray, rows: Ints) -> Array:
    return np.fromiter((column[row].as_py() for row in rows.tolist()), object, len(rows))
