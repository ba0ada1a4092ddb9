"""Examples held by column, with their sizes along each dimension; and `bind`, which makes such a table."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from infeed.arrays.padding import Ragged, concatenate
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place, example_number, naming
from infeed.store.column import Column, Faults, Measured, Objects, Spans, field_fault
from infeed.store.dimensions import TARGETS, TOKENS, Dimensions
from infeed.store.numbers import UNKNOWN, Numbers
from infeed.store.targets import Turns, turn_numbers

Record: TypeAlias = dict[str, Any]
T_co = TypeVar("T_co", covariant=True)

_LABELS = ("label", "labels")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")  # Codes such as "007" and "+44" are names.


class Summary(NamedTuple):
    """The sum and the maximum of the sizes of many examples, for each dimension."""

    totals: Ints
    largest: Ints

    @classmethod
    def of(cls, sizes: Ints) -> "Summary":
        return cls(sizes.sum(axis=0, dtype=np.int64), sizes.max(axis=0, initial=0).astype(np.int64))


class Blocks(Protocol[T_co]):
    """Examples that lie in blocks: runs of neighbours that are cheap to fetch together.

    This is all that a shuffle by blocks asks of its data, so data that is too large to open whole answers it without
    doing so. A storage format is `Blocks[tuple[Table, Ints]]`: it gives a table, and the sizes to plan it with. Every
    Source is `Blocks[Source]`. `ids` are valid indices of examples, and None stands for all.
    """

    @property
    def block_starts(self) -> Ints:
        """The first example of each block, and last the number of examples."""

    @property
    def summary(self) -> Summary: ...

    def sizes_of(self, ids: Ints | None) -> Ints:
        """int32 `[m, k]`: the sizes to plan with. No block is read for them, and the caller must not change them."""

    def fetch(self, ids: Ints | None) -> T_co:
        """These examples over just their blocks, in time and memory that go with their number and not with the rest."""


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


def _prefetch_among(prefetch: Callable[[Ints], None], examples: Ints, some: Ints) -> None:
    prefetch(examples[some])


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
        prefetch = prefetch and partial(_prefetch_among, prefetch, examples)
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
        return Ragged(flat.addresses, sizes, field.cell, field.dtype, flat.owner, flat.paged)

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


class LabelsDiffer(BadExample):
    """An example's `labels` are not as long as the other fields of their dimension, as those of a translation."""


def bind(
    measured: Mapping[str, Measured],
    count: int,
    dimensions: Dimensions,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
) -> Table:
    """A table of `count` examples. Axes that are no dimension get their size from the fields in `like`, if given."""
    plain = {name: found for name, found in measured.items() if name != TARGETS}
    used = dimensions.used
    lenient = dimensions.lenient and any(shape and name in used for name, (_, shape) in plain.items())
    for name, (column, shape) in plain.items():
        varying = not all(isinstance(size, int) for size in shape)
        if varying and lenient and name not in used:
            is_dimension = dimensions.names is None or name in dimensions.names or dimensions.is_unplanned(name)
            plain[name] = _tolerated(name, plain[name], is_dimension, like[name] if like else None)
        elif column.faulty and (varying or name in used):
            if not dimensions.is_optional(name):
                column.faulty.refuse(column.rows, place)
            elif (absent := column.faulty.absent(column.stored(np.arange(count)), place)).any():
                plain[name] = column, [n if isinstance(n, int) else np.where(absent, UNKNOWN, n) for n in shape]
    varies = {name: [not isinstance(size, int) for size in shape] for name, (_, shape) in plain.items()}
    dims, bound = dimensions.bind(varies)
    binder, fields = _Binder(dims, count, place), {}
    for name, (column, shape) in plain.items():
        axes = tuple(
            binder.shared_size(name, axis, sizes, like[name].axes[axis] if like else None)
            if dim is None
            else binder.join(dim, name, sizes)
            for axis, (dim, sizes) in enumerate(zip(bound[name], shape, strict=True))
        )
        assert not isinstance(column.values, Spans)
        fields[name] = Field(np.dtype(object) if isinstance(column.values, Objects) else column.values.dtype, axes)
    if TARGETS in measured and TOKENS in fields and (dim := (bound[TOKENS] or (None,))[0]):  # Else they mark nothing.
        (values, *_), shape = measured[TARGETS]
        if isinstance(values, Objects) or len(shape) != (not isinstance(values, Spans)):
            raise ValueError(
                f"{TARGETS!r} must hold a number for each token: that of its turn, or 0 if it is no target."
            )
        for sizes in shape:
            binder.join(dim, TARGETS, sizes)
        fields[TARGETS] = Field(np.dtype(np.int32) if isinstance(values, Spans) else values.dtype, (dim,))
    columns = {name: plain.get(name, measured[name])[0] for name in fields}
    table = Table(dims, fields, columns, binder.finish(), place)
    for d, dim in enumerate(dims if dimensions.unplanned else ()):
        if (length := dimensions.length_of(dim)) and (over := table.sizes[:, d] > length).any():
            index, sizes = int(over.argmax()), table.sizes[:, d]
            cause = f"has {sizes[index]} entries along {dim!r}, more than the {length} that unplanned= states"
            remedy = f"State at least {sizes.max()}, or cut the example."
            raise BadExample(place(index), f"too long along {dim!r}", cause, remedy, index, " ")
    return table


def _shared_size(sizes: Ints, expected: str | int | None) -> tuple[int, Array]:
    """The size of an axis that is no dimension, and the examples that have another."""
    known = sizes != UNKNOWN
    size = int(expected if expected is not None else sizes[known.argmax()] if known.any() else 0)
    return size, known & (sizes != size)


def _other_size(name: str, axis: int, found: int, size: int, dim: str) -> BadExample:
    member = f"{name}:{axis}" if axis else name
    cause = f"has {found} entries along axis {axis} of {name!r}, where others have {size}"
    remedy = (
        f"If that axis varies, make it a dimension or add it to one in load, as in dims={{{dim!r}: [{member!r}, ...]}}"
        f", and give it sizes if they are declared. To have it padded and no more, pass unplanned=[{member!r}]."
    )
    return BadExample("", f"another size along {member!r}", cause, remedy, joint=" ")


def _tolerated(name: str, measured: Measured, is_dimension: bool, like: Field | None) -> Measured:
    """Lists of numbers that nothing names. If irregular they pass as objects, unless `like` has settled their axes."""
    column, shape = measured
    usual, odd = {}, np.zeros(len(column.values) if column.rows is None else len(column.rows), bool)
    for axis, sizes in enumerate(shape):
        if not isinstance(sizes, int) and (axis or not is_dimension):
            usual[axis], others = _shared_size(sizes, like.axes[axis] if like else None)
            odd |= others
    if odd.any():
        rows, faulty = column.stored(np.arange(len(odd))), column.faulty
        mask, shapes = np.zeros(len(column.values), bool), np.zeros((len(column.values), len(shape)), np.int32)
        mask[rows], shapes[rows] = odd, np.column_stack(np.broadcast_arrays(*shape))
        assert isinstance(column.values, Numbers)
        held = faulty.held if faulty else partial(_lists, column.values, shapes)
        cause = partial(_cause, name, shapes, usual, faulty)
        column = column._replace(faulty=Faults(mask | faulty.mask if faulty else mask, held, cause))
    if not column.faulty:
        return measured
    if not like:
        return column.as_held(), []
    return column, [size if isinstance(size, int) else np.where(odd, UNKNOWN, size) for size in shape]


def _lists(values: Numbers, shapes: Ints, rows: Ints) -> Array:
    lists = (values.row(row).reshape(np.maximum(shapes[row], 0)).tolist() for row in rows.tolist())
    return np.fromiter(lists, object, len(rows))


def _cause(name: str, shapes: Ints, usual: dict[int, int], earlier: Faults | None, row: int) -> BadExample:
    if earlier and earlier.mask[row]:
        return earlier.cause(row)
    axis = next(axis for axis, size in usual.items() if shapes[row, axis] not in (size, UNKNOWN))
    return _other_size(name, axis, shapes[row, axis], usual[axis], name)


class _Binder:
    """Collects the sizes of the examples along each dimension, and checks that all its fields agree on them."""

    def __init__(self, dims: tuple[str, ...], count: int, place: Place) -> None:
        self._dims, self._place = dims, place
        self._sizes = np.full((count, len(dims)), UNKNOWN, np.int32)
        self._measured_by: dict[str, str] = {}

    def shared_size(self, name: str, axis: int, sizes: int | Ints, expected: str | int | None) -> int:
        if isinstance(sizes, int):
            return sizes
        size, odd = _shared_size(sizes, expected)
        if odd.any():
            index = int(odd.argmax())
            raise _other_size(name, axis, sizes[index], size, (*self._dims, name)[0]).at(self._place(index), index)
        return size

    def join(self, dim: str, name: str, given: int | Ints) -> str:
        held = self._sizes[:, self._dims.index(dim)]
        sizes = np.broadcast_to(given, len(held)) if isinstance(given, int) else given
        if dim in self._measured_by and (odd := (held != sizes) & (np.minimum(held, sizes) != UNKNOWN)).any():
            i, other = int(odd.argmax()), self._measured_by[dim]
            cause = (
                f"has {sizes[i]} entries in {name!r} but {held[i]} in {other!r}, and they share the dimension {dim!r}"
            )
            remedy = f"Mend the example, or give the field a dimension of its own: dims={{{name!r}: [{name!r}]}}."
            remedy = "Cut or extend the targets with their tokens." if name == TARGETS else remedy
            error = LabelsDiffer if "labels" in (name, other) else BadExample
            raise error(self._place(i), f"another length in {name!r}", cause, remedy, i, " ")
        np.maximum(held, sizes, out=held)
        self._measured_by.setdefault(dim, name)
        return dim

    def finish(self) -> Ints:
        for dim in self._measured_by:
            sizes = self._sizes[:, self._dims.index(dim)]
            np.maximum(sizes, 0, out=sizes)
        return self._sizes
