"""Examples held by column, with their sizes along each dimension."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.padding import Ragged, concatenate
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place, example_number, naming
from infeed.store.column import Column, Objects, Spans, field_fault
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.numbers import Numbers
from infeed.store.targets import Turns, turn_numbers

Record: TypeAlias = dict[str, Any]

_LABELS = ("label", "labels")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")  # Codes such as "007" and "+44" are names.


class Summary(NamedTuple):
    """The sum and the maximum of the sizes of many examples, for each dimension."""

    totals: Ints
    largest: Ints

    @classmethod
    def of(cls, sizes: Ints) -> "Summary":
        return cls(sizes.sum(axis=0, dtype=np.int64), sizes.max(axis=0, initial=0).astype(np.int64))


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


def _among(function: Callable[[Any], Any], examples: Ints, some: Any) -> Any:
    return function(examples[some] if np.ndim(some) else int(examples[some]))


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
        prefetch: Callable[[Ints], None] | None = None,
    ) -> None:
        """If some rows of `sizes` are `chosen`, they are gathered only when asked for.

        `prefetch` starts to fetch the remote blocks of some of the table's examples, and returns at once.
        """
        self.dims, self.fields, self.columns, self.place = dims, fields, columns, place
        self._all_sizes, self._chosen, self._prefetch = sizes, chosen, prefetch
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
        return {**vars(self), "place": example_number, "_prefetch": None}

    def prefetch(self, examples: Ints | None = None) -> None:
        """Start to fetch these examples, or all, which will be read in this order. Returns at once."""
        if self._prefetch is not None:
            self._prefetch(np.arange(len(self)) if examples is None else examples)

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
        place, prefetch = place_among(self.place, examples), self._prefetch
        prefetch = prefetch and partial(_among, prefetch, examples)
        table = Table(self.dims, self.fields, columns, self._all_sizes, place, chosen, prefetch)
        if self.wholes:
            table.wholes = {
                name: Whole(column._replace(rows=column.stored(examples)), parts)
                for name, (column, parts) in self.wholes.items()
            }
        return table

    def beside(self, other: "Table") -> "Table":
        """With the fields of `other`, which has the same examples, in place of any of the same name."""
        replaced = {part for name, whole in self.wholes.items() if name in other.fields for part in whole.parts}
        fields = {name: field for name, field in self.fields.items() if name not in replaced} | other.fields
        columns = {name: (other if name in other.fields else self).columns[name] for name in fields}
        dims, sizes, chosen = self.dims, self._all_sizes, self._chosen
        if added := [dim for dim in other.measured_dims if dim not in dims]:
            sizes = np.hstack([self.sizes, other.sizes[:, [other.dims.index(dim) for dim in added]]])
            dims, chosen = (*dims, *added), None
        table = Table(dims, fields, columns, sizes, self.place, chosen, self._prefetch)
        table.wholes = {name: whole for name, whole in self.wholes.items() if name not in other.fields}
        return table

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
        rows = self._rows(name)
        if isinstance(values, Numbers):
            flat = values.locate(rows)
        else:
            with naming(self.place):
                flat = values.locate(rows)
        cells = sizes[:, 0] if sizes.shape[1] == 1 else sizes.prod(axis=1)
        if (odd := flat.sizes[:, 0] != (cells.astype(np.int64) * math.prod(field.cell) if field.cell else cells)).any():
            raise ValueError(
                f"{self.place(int(odd.argmax()))} no longer has the size in {name!r} that it had "
                "when the data was opened. Load it again, and leave its files unchanged while in use."
            )
        return Ragged(flat.addresses, sizes, field.cell, field.dtype, flat.owner, flat.paged, flat.narrow)

    def objects(self, name: str, for_batch: bool = False) -> tuple[Array, Any]:
        """The values of a field that is not numeric, and what stands for filler in it.

        A label that is a number in quotes is refused `for_batch`, where it would pass as text that no loss can use.
        """
        values = self.columns[name].values
        assert isinstance(values, Objects)
        taken = values.take(self._rows(name))
        for index, value in enumerate(taken if for_batch and name in _LABELS else ()):
            if isinstance(value, str) and _NUMBER.fullmatch(value):
                raise _quoted_label(name, value).at(self.place(index), index)
        return taken, values.blank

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


def _quoted_label(name: str, value: str) -> BadExample:
    remedy = (
        f"Write it as a number, or convert the field: data.assign({name}=data.column({name!r}).astype("
        f"{'float' if '.' in value else 'int'})). To keep it as text, give it another name with columns="
    )
    return field_fault(name, "a number in quotes", f"is {value!r:.40}, which is text and not a number", remedy)


def typed_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """The fields that all examples must have alike: all but the targets, which plain text lacks."""
    return {name: field for name, field in fields.items() if name != TARGETS}
