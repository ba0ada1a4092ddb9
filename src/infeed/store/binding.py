"""Making a table of columns: binding their axes to dimensions, and checking that they agree on each example's sizes."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place, example_number
from infeed.store.column import Faults, Measured, Objects, Spans
from infeed.store.dimensions import TARGETS, TOKENS, Dimensions
from infeed.store.numbers import UNKNOWN, Numbers
from infeed.store.table import Field, Table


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
