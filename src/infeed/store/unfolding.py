"""Values that are no array, as several columns that are: dicts, lists of lists of different lengths, sparse arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.sparse import as_sparse, is_scipy, is_sparse
from infeed.store.binding import bind
from infeed.store.column import Column, Measured, Objects
from infeed.store.dimensions import INNER_MASK, KIN, SPARSE_PARTS, TARGETS, TOKENS, Dimensions
from infeed.store.faults import Faults
from infeed.store.from_python import measure_records, measure_values
from infeed.store.numbers import UNKNOWN, Chunk, Numbers
from infeed.store.table import Field, Place, Record, Table, Whole, example_number, place_among

_JAGGED_SHARE = 0.5  # In a smaller share of the examples, inner lists of different lengths are taken for damage.


def table_from_records(
    records: Sequence[Record],
    dimensions: Dimensions,
    *,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
    borrow: bool = False,
) -> Table:
    """Copy `records` into columns. With `like` those are the fields, and there may be no records.

    A table that is used up before the records could change may `borrow` their large arrays.
    """
    return unfold_and_bind(measure_records(records, place, like, borrow), len(records), dimensions, place, like)[0]


def unfold_and_bind(
    measured: Mapping[str, Measured],
    count: int,
    dimensions: Dimensions,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
) -> tuple[Table, Dimensions]:
    """The table, and `dimensions` with those of the columns that were made."""
    unfolding = _Unfolding(measured, count, dimensions, place, like)
    columns: dict[str, Measured] = {}
    wholes = {}
    for name, found in measured.items():
        if (parts := unfolding.parts(name, found)) is None:
            columns.setdefault(name, found)
        else:
            if like is None and (taken := [part for part in parts if part != name and part in measured]):
                raise ValueError(f"The field {taken[0]!r} has the name of a part of {name!r}. Rename it: columns=.")
            wholes[name] = Whole(unfolding.originals[name], tuple(parts))
            columns |= parts
    table = bind(columns, count, unfolding.dimensions, place, like)
    table.wholes = wholes
    return table, unfolding.dimensions


def _is_jagged(value: Any) -> bool:
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "dtype", object) != object:  # noqa: E721
        return False
    return all(hasattr(row, "__len__") and not isinstance(row, str | bytes | Mapping) for row in value) and (
        len(set(map(len, value))) > 1
    )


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
        self.originals: dict[str, Column] = {}
        lists = [name for name, (_, shape) in measured.items() if shape and name != TARGETS]
        self._is_bare = not (lists or dimensions.sized or dimensions.count)  # with nothing else to size
        self._is_lenient = dimensions.lenient and not dimensions.used.isdisjoint(lists)

    def parts(self, name: str, measured: Measured) -> dict[str, Measured] | None:
        """The columns that stand for this one, if any do."""
        column, shape = measured
        dimensions, like = self.dimensions, self._like
        if self._count and (name + INNER_MASK in like if like else f"{name}:1" in dimensions.unplanned):
            return self._lists(name, self._values(name, measured))
        if not (self._count and (column.faulty or isinstance(column.values, Objects))):
            return None
        if like and not any(part.startswith(f"{name}.") for part in like):
            return None
        is_wanted = bool(like) or self._is_bare or dimensions.mentions(name)
        if column.faulty and not like and (is_wanted or not self._is_lenient) and self._is_mostly_jagged(name, column):
            return self._lists(name, self._values(name, measured))
        if shape or getattr(column.values, "blank", 0) is not None:  # numbers or text
            return None
        first = self._first(column)
        if is_sparse(first) or (is_scipy(first) and is_wanted) or (like and f"{name}.{SPARSE_PARTS[2]}" in like):
            return self._sparse(name, self._values(name, measured))
        if (isinstance(first, Mapping) and is_wanted) or (like and name not in like):
            return self._entries(name, self._values(name, measured))
        return None

    def _first(self, column: Column) -> Any:
        sound = np.zeros(1, np.int64)
        if column.faulty:
            sound = np.flatnonzero(~column.faulty.mask[column.stored(np.arange(self._count))])[:1]
        assert isinstance(column.values, Objects)
        return next(iter(column.values.take(column.stored(sound))), None)

    def _is_mostly_jagged(self, name: str, column: Column) -> bool:
        assert column.faulty
        rows = column.stored(np.arange(self._count))
        rows = rows[column.faulty.mask[rows]]
        seen = column.faulty.held(rows[:: 1 + len(rows) // 64])
        share = sum(map(_is_jagged, seen)) / max(1, len(seen)) * len(rows) / self._count
        return share >= _JAGGED_SHARE or (share > 0 and self.dimensions.is_unplanned(name))

    def _values(self, name: str, measured: Measured) -> list[Any]:
        """What each example holds."""
        column, shape = measured
        rows, held = column.stored(np.arange(self._count)), column.as_held().values
        if isinstance(held, Objects):
            values = list(held.take(rows))
        else:
            assert isinstance(held, Numbers)
            shapes = np.maximum(np.column_stack([np.broadcast_to(size, self._count) for size in shape or [1]]), 0)
            values = [held.row(row).reshape(one) for row, one in zip(rows.tolist(), shapes, strict=True)]
        self.originals[name] = Column(Objects(len(values), np.fromiter(values, object, len(values)).take, None))
        return values

    def _measured(self, name: str, values: list[Any], parts: Callable[[Any], Record]) -> dict[str, Measured]:
        """The fields that `parts` makes of each value."""
        records = []
        for index, value in enumerate(values):
            try:
                records.append({} if value is None else {f"{name}.{key}": part for key, part in parts(value).items()})
            except (TypeError, ValueError) as error:
                raise ValueError(f"{self._place(index)}: field {name!r} cannot be read. {error}") from None
        like = self._like and {part: field for part, field in self._like.items() if part.startswith(f"{name}.")}
        return measure_records(records, self._place, like)

    def _entries(self, name: str, values: list[Any]) -> dict[str, Measured]:
        parts: dict[str, Measured] = {}
        for key, found in self._measured(name, values, _as_mapping).items():
            inner = self.parts(key, found)
            parts = ({key: found} | parts if key in parts else parts | {key: found}) if inner is None else parts | inner
        lists, tokens = [key for key, (_, shape) in parts.items() if shape], f"{name}.{TOKENS}"
        kin = [key for key in lists if key.removeprefix(f"{name}.") in KIN - {"labels"} and tokens in lists]
        self._declare(kin, self.dimensions.declared.get((tokens, 0), tokens))
        self.dimensions = self.dimensions.picking(lists if self.dimensions.lenient else (), False)
        return parts

    def _declare(self, names: list[str], dim: str) -> None:
        declared = {(name, 0): dim for name in names} | self.dimensions.declared
        self.dimensions = replace(self.dimensions, declared=declared)

    def _sparse(self, name: str, values: list[Any]) -> dict[str, Measured]:
        """Their stored cells are a dimension, which is planned only if nothing else is."""
        parts = self._measured(name, values, lambda value: dict(zip(SPARSE_PARTS, as_sparse(value), strict=True)))
        *listed, dense_shape = (f"{name}.{part}" for part in SPARSE_PARTS)
        self._declare(listed, name)
        self.dimensions = replace(self.dimensions, fixed=self.dimensions.fixed | {dense_shape})
        if not (self._is_bare or name in (self.dimensions.names or self.dimensions.sized)):
            self.dimensions = self.dimensions.without_planning(name)
        return parts

    def _lists(self, name: str, values: list[Any]) -> dict[str, Measured]:
        """Each example's lists, padded to its longest, and a mask of their entries."""
        counts, lists = np.zeros(len(values), np.int64), []
        for index, value in enumerate(values):
            if isinstance(value, str | bytes | Mapping) or not (value is None or hasattr(value, "__len__")):
                raise ValueError(f"{self._place(index)}: field {name!r} is no list of lists. Mend the example.")
            if value is not None:
                counts[index] = len(value)
                lists += list(value)
        owners = np.arange(len(values)).repeat(counts)
        place, like = place_among(self._place, owners), self._like and self._like[name]
        like = replace(like, axes=like.axes[1:]) if like else None
        inner = measure_values(name, lists, place, like)
        if not inner[1]:
            raise ValueError(f"{place(0)}: field {name!r} is no list of lists of numbers. Mend the example.")
        table = bind({name: inner}, len(lists), Dimensions(names=(name,)), place, {name: like} if like else None)
        cells, lengths = concatenate(table.ragged(name))[0], table.sizes[:, 0]
        widths = np.zeros(len(values), np.int64)
        np.maximum.at(widths, owners, lengths)
        starts = starts_of(counts * widths)
        at = ranges(starts[owners] + ranges(0, counts) * widths[owners], lengths)
        dense, mask = np.zeros((starts[-1], *cells.shape[1:]), cells.dtype), np.zeros(starts[-1], bool)
        dense[at], mask[at] = cells, True
        absent = np.array([value is None for value in values])
        faults = Faults.of(name, absent, self.originals[name].values.take) if absent.any() else None  # type: ignore[union-attr]
        shape = [np.where(absent, UNKNOWN, sizes).astype(np.int32) for sizes in (counts, widths)]
        column = partial(_column, starts, faults)
        self._declare_inner(name)
        return {name: (column(dense), [*shape, *cells.shape[1:]]), name + INNER_MASK: (column(mask), [*shape])}

    def _declare_inner(self, name: str) -> None:
        dimensions, mask = self.dimensions, name + INNER_MASK
        outer, inner = (dimensions.declared.get((name, axis), dim) for axis, dim in enumerate([name, f"{name}:1"]))
        declared = {(name, 0): outer, (name, 1): inner, (mask, 0): outer, (mask, 1): inner}
        optional = dimensions.optional | {mask} if name in dimensions.optional else dimensions.optional
        dimensions = replace(dimensions, declared=dimensions.declared | declared, optional=optional)
        self.dimensions = dimensions.without_planning(inner) if inner == f"{name}:1" else dimensions


def _column(starts: Any, faults: Faults | None, cells: Any) -> Column:
    offsets = starts * int(np.prod(cells.shape[1:]))
    return Column(Numbers([Chunk(len(starts) - 1, offsets, cells.ravel())], cells.dtype), None, faults)


def _as_mapping(value: Any) -> Record:
    if not isinstance(value, Mapping):
        raise TypeError(f"It is {value!r:.40}, where other examples have a dict.")
    return dict(value)
