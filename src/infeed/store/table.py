"""Examples held by column, with their sizes along each dimension."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.ragged import Ragged
from infeed.arrays.types import Array, Ints
from infeed.errors import Place, example_number
from infeed.store.column import Column, Objects, Spans
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.targets import Turns, turn_numbers

Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Field:
    """The type of a field. Values that are not numbers have the dtype `object` and no axes."""

    dtype: np.dtype[Any]
    axes: tuple[str | int, ...]  # a dimension, or a size that all examples share

    @cached_property
    def ragged(self) -> tuple[str | int, ...]:
        """The axes up to the last dimension."""
        return self.axes[: max((a + 1 for a, axis in enumerate(self.axes) if isinstance(axis, str)), default=0)]

    @cached_property
    def cell(self) -> tuple[int, ...]:
        """The axes after the last dimension."""
        return tuple(int(axis) for axis in self.axes[len(self.ragged) :])


class Whole(NamedTuple):
    """A field as the examples have it, which the table holds as several others."""

    column: Column  # of objects
    parts: tuple[str, ...]


def _among(place: Place, examples: Ints, index: int) -> str:
    return place(int(examples[index]))


def place_among(place: Place, examples: Ints) -> Place:
    """Names each of `examples` as `place` does."""
    return partial(_among, place, examples)


class Table:
    """Columns whose axes are bound to dimensions. Made by `bind`, which checks that they agree."""

    def __init__(
        self,
        dims: tuple[str, ...],
        fields: dict[str, Field],
        columns: dict[str, Column],
        sizes: Ints,
        place: Place,
        chosen: Ints | None = None,
    ) -> None:
        """If some rows of `sizes` are `chosen`, they are gathered only when asked for."""
        self.dims, self.fields, self.columns, self.place = dims, fields, columns, place
        self._all_sizes, self._chosen = sizes, chosen
        self.wholes: Mapping[str, Whole] = {}

    @cached_property
    def sizes(self) -> Ints:
        """int32 `[examples, k]`. A column of it is UNKNOWN throughout if no field has that dimension."""
        return self._all_sizes if self._chosen is None else self._all_sizes.take(self._chosen, axis=0)

    @property
    def measured_dims(self) -> tuple[str, ...]:
        """The dimensions that some field has."""
        return tuple(dim for dim in self.dims if any(dim in field.axes for field in self.fields.values()))

    def __len__(self) -> int:
        return len(self._all_sizes if self._chosen is None else self._chosen)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "place": example_number}

    def select(self, examples: Ints | None) -> "Table":
        """These examples, or all, over the same memory."""
        if examples is None:
            return self
        rows: dict[int, Ints] = {}  # Most columns share theirs.
        columns = {}
        for name, column in self.columns.items():
            if id(column.rows) not in rows:
                rows[id(column.rows)] = column.stored(examples)
            columns[name] = Column(column.values, rows[id(column.rows)], column.faulty)
        chosen = examples if self._chosen is None else self._chosen[examples]
        table = Table(self.dims, self.fields, columns, self._all_sizes, place_among(self.place, examples), chosen)
        if self.wholes:
            table.wholes = {
                name: Whole(column._replace(rows=column.stored(examples)), parts)
                for name, (column, parts) in self.wholes.items()
            }
        return table

    def beside(self, other: "Table") -> "Table":
        """With the fields of `other`, which has the same examples, in place of any of the same name."""
        fields, columns = self.fields | other.fields, self.columns | other.columns
        if not (added := [dim for dim in other.measured_dims if dim not in self.dims]):
            return Table(self.dims, fields, columns, self._all_sizes, self.place, self._chosen)
        sizes = np.hstack([self.sizes, other.sizes[:, [other.dims.index(dim) for dim in added]]])
        return Table((*self.dims, *added), fields, columns, sizes, self.place)

    def along(self, axes: tuple[str | int, ...], by_dimension: Ints, others: int | None = None) -> Ints:
        """Rearrange `[m, k]` numbers to `axes`. An axis of fixed size gets that size, or `others`."""
        if axes == self.dims:
            return by_dimension
        if len(axes) == 1 and isinstance(axes[0], str):
            return by_dimension[:, self.dims.index(axes[0]), None]
        result = np.empty((len(by_dimension), len(axes)), np.int64)
        for a, axis in enumerate(axes):
            fixed = axis if others is None else others
            result[:, a] = by_dimension[:, self.dims.index(axis)] if isinstance(axis, str) else fixed
        return result

    def _rows(self, name: str) -> Ints:
        """Where a field's values are stored, unless one of them is faulty."""
        _, rows, faulty = self.columns[name]
        rows = np.arange(len(self)) if rows is None else rows
        if faulty is not None:
            faulty.refuse(rows, self.place)
        return rows

    def present(self, name: str) -> Array:
        """bool: the examples that have an optional field."""
        column = self.columns[name]
        if column.faulty is None:
            return np.ones(len(self), bool)
        return ~column.faulty.absent(column.stored(np.arange(len(self))), self.place)

    def ragged(self, name: str, sizes: Ints | None = None) -> Ragged:
        """The values of a numeric field. `sizes` are those of the examples, if the caller has them at hand."""
        values, field = self.columns[name].values, self.fields[name]
        assert not isinstance(values, Objects)
        sizes = self.along(field.ragged or (1,), self.sizes if sizes is None else sizes)
        if isinstance(values, Spans):
            return Ragged.over(self.turns().numbers(sizes[:, 0]), sizes)
        flat = values.locate(self._rows(name))
        cells = sizes[:, 0] if sizes.shape[1] == 1 else sizes.prod(axis=1)
        if (odd := flat.sizes[:, 0] != (cells.astype(np.int64) * math.prod(field.cell) if field.cell else cells)).any():
            raise ValueError(
                f"{self.place(int(odd.argmax()))} no longer has the size in {name!r} that it had "
                "when the data was opened. Load it again, and leave its files unchanged while in use."
            )
        return Ragged(flat.addresses, sizes, field.cell, field.dtype, flat.owner, flat.paged)

    def objects(self, name: str) -> tuple[Array, Any]:
        """The values of a field that is not numeric, and what stands for filler in it."""
        values = self.columns[name].values
        assert isinstance(values, Objects)
        return values.take(self._rows(name)), values.blank

    def turns(self) -> Turns:
        """Where the field of targets has its turns."""
        if isinstance(values := self.columns[TARGETS].values, Spans):
            return Turns.stored(values.cuts.locate(self._rows(TARGETS)))
        return Turns.numbered(*concatenate(self.ragged(TARGETS)))

    def turns_or_whole(self) -> Turns:
        """Without that field, all of each example's tokens are one turn."""
        if TARGETS in self.fields:
            return self.turns()
        lengths = self.along(self.fields[TOKENS].axes[:1], self.sizes)[:, 0]
        return Turns(np.arange(len(self)), np.zeros_like(lengths), lengths)

    def example(self, index: int) -> Record:
        """One example, as copies that the caller may change. A faulty value is what its record held, or None."""
        at = index if self._chosen is None else self._chosen[index]
        sizes = dict(zip(self.dims, self._all_sizes[at].tolist(), strict=True))
        example: Record = {}
        for name, (values, rows, faulty) in self.columns.items():
            row = index if rows is None else int(rows[index])
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in self.fields[name].axes]
            if faulty is not None and faulty.mask[row]:
                example[name] = faulty.held(np.array([row]))[0]
            elif isinstance(values, Objects):
                example[name] = values.take(np.array([row]))[0]
            elif isinstance(values, Spans):
                example[name] = turn_numbers(values.cuts.row(row).tolist(), shape[0])
            else:
                example[name] = values.row(row).reshape(shape).copy() if shape else values.row(row)[0]
        for name, (column, parts) in self.wholes.items():
            assert isinstance(column.values, Objects)
            whole = copy.deepcopy(column.values.take(column.stored(np.array([index])))[0])
            example = {name if key in parts else key: whole if key in parts else one for key, one in example.items()}
        return example


def typed_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """The fields that all examples must have alike: all but the targets, which plain text lacks."""
    return {name: field for name, field in fields.items() if name != TARGETS}
