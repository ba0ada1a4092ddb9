"""Values that are no array, as several columns that are: dicts, lists of lists of different lengths, sparse arrays.

The table keeps each such value whole as well, so that `source[i]` gives it as the data has it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.sparse import as_sparse, is_scipy, is_sparse
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place, example_number
from infeed.store.binding import bind
from infeed.store.column import (
    Column,
    Faults,
    Measured,
    Objects,
    field_fault,
    is_jagged,
    is_list,
    is_nested,
    too_ragged,
)
from infeed.store.dimensions import ALWAYS_USED, INNER_MASK, KIN, SPARSE_PARTS, TARGETS, TOKENS, Dimensions
from infeed.store.from_python import is_typed, measure_records, measure_values
from infeed.store.numbers import UNKNOWN, Chunk, Numbers
from infeed.store.table import Field, Record, Table, Whole, place_among

_AT_ONCE = 256  # objects that are taken from a column together, to see what it holds

_Unfold: TypeAlias = Callable[[str, Array], dict[str, Measured]]  # a field's name and values -> its parts


def table_from_records(records: Sequence[Record], dimensions: Dimensions) -> Table:
    """Copy `records` into columns, with whatever fields they have."""
    return unfold_and_bind(measure_records(records, example_number), len(records), dimensions)[0]


def unfold_and_bind(
    measured: Mapping[str, Measured],
    count: int,
    dimensions: Dimensions,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
) -> tuple[Table, Dimensions]:
    """The table, and `dimensions` with those of the columns that were made."""
    unfolding = _Unfolding(measured, count, dimensions, place, like)
    columns, wholes = unfolding.columns(measured)
    table = bind(columns, count, unfolding.dimensions, place, like)
    table.wholes = wholes
    return table, unfolding.dimensions


def lists_of_lists(measured: Mapping[str, Measured], count: int, dimensions: Dimensions) -> list[str]:
    """The fields that `unfold_and_bind` would pad, with a mask, because their inner lists have different lengths."""
    unfolding = _Unfolding(measured, count, dimensions, example_number, None)
    return [name for name, found in measured.items() if unfolding.is_lists_of_lists(name, found)]


class _Unfolding:
    """Dicts and SciPy's matrices beside other lists pass as objects, unless an option names them."""

    def __init__(
        self,
        measured: Mapping[str, Measured],
        count: int,
        dimensions: Dimensions,
        place: Place,
        like: Mapping[str, Field] | None,
    ) -> None:
        self.dimensions, self._count, self._place, self._like = dimensions, count, place, like
        self._lists = [name for name, (_, shape) in measured.items() if shape and name != TARGETS]
        self._names = measured.keys()
        self._is_bare = not (self._lists or dimensions.sized or dimensions.count)  # with nothing else to size

    def columns(self, measured: Mapping[str, Measured]) -> tuple[dict[str, Measured], dict[str, Whole]]:
        columns: dict[str, Measured] = {}
        wholes = {}
        for name, found in measured.items():
            if not self._count or (unfold := self._way(name, found, measured)) is None:
                columns.setdefault(name, found)  # With `like`, a part comes as missing beside its whole.
                continue
            parts = unfold(name, values := _values(found, self._count))
            if not self._like and (taken := [part for part in parts if part != name and part in measured]):
                raise ValueError(f"The field {taken[0]!r} has the name of a part of {name!r}. Rename it: columns=.")
            wholes[name] = Whole(Column(Objects(len(values), values.take, None)), tuple(parts))
            columns |= parts
        return columns, wholes

    def _way(self, name: str, measured: Measured, beside: Mapping[str, Measured]) -> _Unfold | None:
        (column, shape), dimensions, mask = measured, self.dimensions, f"{name}{INNER_MASK}"
        if len(shape) > 1 and mask in beside and not ((faulty := beside[mask][0].faulty) and faulty.mask.all()):
            self._declare_inner(name)  # It was unfolded before it was stored.
            return None
        if like := self._like:
            if name in like:
                return self._jagged if mask in like else None
            if not any(str(part).startswith(f"{name}.") for part in like):
                return None
            return self._sparse if f"{name}.{SPARSE_PARTS[2]}" in like else self._entries
        if self.is_lists_of_lists(name, measured):
            return self._jagged
        if shape or not isinstance(column.values, Objects) or column.values.blank is not None:
            return None
        # The first value shows what the field holds. Metadata that no option names is not searched to its end for one.
        is_named, rows = dimensions.mentions(name), column.stored(np.arange(self._count))
        rows = rows[~column.faulty.mask[rows]] if column.faulty else rows
        typed = (value for value in _each(column.values.take, rows if is_named else rows[:_AT_ONCE]) if is_typed(value))
        if not (seen := list(islice(typed, _AT_ONCE))):
            return None
        if is_sparse(seen[0]) or ((is_named or self._is_bare) and is_scipy(seen[0])):
            return self._sparse
        if is_named and (isinstance(seen[0], Mapping) or _is_records(seen[0])):
            return self._entries
        return self._entries if self._is_bare and any(map(_has_list, seen)) else None

    def is_lists_of_lists(self, name: str, measured: Measured) -> bool:
        """Whether an option says so, or any example has inner lists of different lengths, however few do."""
        (column, shape), dimensions = measured, self.dimensions
        leader = dimensions.leader(name, self._names) if len(shape) > 1 or column.faulty else name
        if f"{leader}:1" in dimensions.unplanned or (f"{name}{INNER_MASK}", 0) in dimensions.declared:
            return True
        may_be_metadata = dimensions.lenient and not dimensions.used.isdisjoint(self._lists)
        if not column.faulty or (may_be_metadata and not (name in ALWAYS_USED or dimensions.mentions(name))):
            return False
        rows = column.stored(np.arange(self._count))
        is_faulty, held = column.faulty.mask[rows], column.faulty.held
        # The sound values all have one form. Beside those of another, inner lists are a fault and no format.
        sound = (value for value in _each(held, rows[~is_faulty]) if is_typed(value))
        return all(map(is_nested, islice(sound, 1))) and any(map(is_jagged, _each(held, rows[is_faulty])))

    def _declare_inner(self, name: str) -> None:
        self.dimensions = self.dimensions.nesting(name, self.dimensions.leader(name, self._names))

    def _jagged(self, name: str, values: Array) -> dict[str, Measured]:
        self._declare_inner(name)
        return padded_lists(name, values, self._place, self._like[name] if self._like else None)

    def _measured(self, name: str, values: Array, parts: Callable[[Any], Mapping[str, Any]]) -> dict[str, Measured]:
        """The fields that `parts` makes of each value."""
        records = []
        for index, value in enumerate(values):
            try:
                records.append({} if value is None else {f"{name}.{key}": part for key, part in parts(value).items()})
            except (TypeError, ValueError) as error:
                fault = field_fault(name, "an unreadable value", "cannot be read", str(error).removesuffix("."))
                raise fault.at(self._place(index), index) from None
        like = self._like and {part: field for part, field in self._like.items() if str(part).startswith(f"{name}.")}
        return measure_records(records, self._place, like)

    def _entries(self, name: str, values: Array) -> dict[str, Measured]:
        """A list of dicts is a dict of lists, which share a dimension. So do tokens and their kin."""
        listed = [value for value in values if isinstance(value, list | tuple)]
        keys = dict.fromkeys(key for value in listed if _is_records(value) for entry in value for key in entry)
        if self._like and not keys:
            keys = dict.fromkeys(key.removeprefix(f"{name}.") for key in self._like if key.startswith(f"{name}."))
        parts = self.columns(self._measured(name, values, partial(_as_mapping, keys)))[0]
        lists, tokens = [key for key, (_, shape) in parts.items() if shape], f"{name}.{TOKENS}"
        if listed:
            self.dimensions = self.dimensions.declaring({(key, 0): name for key in lists})
        elif tokens in lists:
            kin = [key for key in lists if key.removeprefix(f"{name}.") in KIN - {"labels"}]
            dim = self.dimensions.declared.get((tokens, 0), tokens)
            self.dimensions = self.dimensions.declaring({(key, 0): dim for key in kin})
        self.dimensions = self.dimensions.picking(lists, lenient=False)
        return parts

    def _sparse(self, name: str, values: Array) -> dict[str, Measured]:
        """Their stored cells are a dimension, which is planned only if nothing else is."""
        *listed, dense_shape = (f"{name}.{part}" for part in SPARSE_PARTS)
        self.dimensions = self.dimensions.declaring({(part, 0): name for part in listed})
        self.dimensions = replace(self.dimensions, fixed=self.dimensions.fixed | {dense_shape})
        if not (self._is_bare or name in (self.dimensions.names or self.dimensions.sized)):
            self.dimensions = self.dimensions.without_planning(name)
        return self._measured(name, values, lambda value: dict(zip(SPARSE_PARTS, as_sparse(value), strict=True)))


def _values(measured: Measured, count: int) -> Array:
    """What each example holds, as objects."""
    column, shape = measured
    rows, held = column.stored(np.arange(count)), column.as_held().values
    if isinstance(held, Objects):
        return held.take(rows)
    assert isinstance(held, Numbers)
    shapes = zip(*(np.broadcast_to(np.maximum(size, 0), count).tolist() for size in shape), strict=True)
    return np.fromiter((held.row(row).reshape(next(shapes, ())) for row in rows.tolist()), object, count)


def _each(take: Callable[[Ints], Array], rows: Ints) -> Iterator[Any]:
    """The objects in these rows. The first is taken alone, since it often settles the question."""
    yield from take(rows[:1])
    for first in range(1, len(rows), _AT_ONCE):
        yield from take(rows[first : first + _AT_ONCE])


def _is_records(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(entry, Mapping) for entry in value)


def _has_list(value: Any) -> bool:
    """Whether it is a dict with a list of numbers somewhere in it."""

    def holds_list(entry: Any) -> bool:
        if isinstance(entry, list | tuple):
            return bool(entry) and (isinstance(entry[0], int | float | np.number) or holds_list(entry[0]))
        return getattr(entry, "ndim", 0) > 0 or _has_list(entry)

    return isinstance(value, Mapping) and any(map(holds_list, value.values()))


def _as_mapping(keys: Iterable[str], value: Any) -> Mapping[str, Any]:
    if _is_records(value):
        return {key: [entry.get(key) for entry in value] for key in keys}
    if not isinstance(value, Mapping):
        raise TypeError(f"It is {value!r:.40}, where other examples have a dict.")
    return value


def padded_lists(name: str, values: Array, place: Place, like: Field | None) -> dict[str, Measured]:
    """The field with each example's inner lists padded to its longest, and the mask of their entries."""
    absent = np.array([value is None for value in values], bool)
    for index in np.flatnonzero(~absent).tolist():
        if not is_nested(values[index]):
            raise field_fault(name, "other axes", "is no list of lists", "Mend the example").at(place(index), index)
    counts = np.zeros(len(values), np.int64)
    counts[~absent] = list(map(len, values[~absent]))
    owners, lists = np.arange(len(values)).repeat(counts), [inner for value in values[~absent] for inner in value]
    try:
        table = _inner_lists(name, lists, place_among(place, owners), like)
    except BadExample as error:
        raise error.at(error.place, int(owners[error.index or 0])) from None
    cells, lengths = concatenate(table.ragged(name))[0], table.sizes[:, 0]
    widths = np.zeros(len(values), np.int64)
    np.maximum.at(widths, owners, lengths)
    starts = starts_of(counts * widths)
    at = ranges(starts[owners] + ranges(0, counts) * widths[owners], lengths)
    dense, mask = np.zeros((starts[-1], *cells.shape[1:]), cells.dtype), np.zeros(starts[-1], bool)
    dense[at], mask[at] = cells, True
    faults = Faults.of(name, absent, values.take) if absent.any() else None
    shape = [np.where(absent, UNKNOWN, sizes).astype(np.int32) for sizes in (counts, widths)]

    def column(array: Array) -> Measured:
        chunk = Chunk(len(values), starts * math.prod(array.shape[1:]), array.ravel())
        return Column(Numbers([chunk], array.dtype), None, faults), [*shape, *array.shape[1:]]

    return {name: column(dense), name + INNER_MASK: column(mask)}


def _inner_lists(name: str, lists: list[Any], place: Place, like: Field | None) -> Table:
    """A table with each inner list as an example."""
    inner = {name: replace(like, axes=like.axes[1:])} if like else None
    for index, entries in enumerate(lists):
        if len(entries) and is_list(entries[0]) and is_jagged(entries):
            raise too_ragged(name).at(place(index), index)
    column, shape = measure_values(name, lists, place, inner[name] if inner else None)
    if not shape:
        cause = "holds lists of something other than numbers"
        raise field_fault(name, "another type", cause, "Mend the example").at(place(0), 0)
    try:
        return bind({name: (column, shape)}, len(lists), Dimensions(names=(name,)), place, inner)
    except BadExample as error:  # All that can differ here is the length of the innermost lists.
        raise too_ragged(name).at(error.place, error.index) from None
