"""Binding the axes of columns to dimensions, and checking that they agree."""

from collections.abc import Mapping

import numpy as np

from infeed.arrays.types import Ints
from infeed.store.column import Measured, Objects, Spans
from infeed.store.dimensions import TARGETS, TOKENS, Dimensions
from infeed.store.numbers import UNKNOWN
from infeed.store.table import Field, Place, Table, example_number


class Disagreement(ValueError):
    """Some examples have another length in `field` than in the others of its dimension."""

    def __init__(self, message: str, field: str = "", count: int = 0) -> None:
        super().__init__(message)
        self.field, self.count = field, count


def bind(
    measured: Mapping[str, Measured],
    count: int,
    dimensions: Dimensions,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
) -> Table:
    """A table of `count` examples. Axes that are no dimension get their size from the fields in `like`, if given."""
    plain = {name: found for name, found in measured.items() if name != TARGETS}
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
    return Table(dims, fields, {name: measured[name][0] for name in fields}, binder.finish(), place)


class _Binder:
    def __init__(self, dims: tuple[str, ...], count: int, place: Place) -> None:
        self._dims, self._place = dims, place
        self._sizes = np.full((count, len(dims)), UNKNOWN, np.int32)
        self._measured_by: dict[str, str] = {}

    def shared_size(self, name: str, axis: int, sizes: int | Ints, expected: str | int | None) -> int:
        if isinstance(sizes, int):
            return sizes
        known = sizes != UNKNOWN
        size = int(expected if expected is not None else sizes[known.argmax()] if known.any() else 0)
        if (odd := known & (sizes != size)).any():
            member = f"{name}:{axis}" if axis else name
            raise ValueError(
                f"{self._place(int(odd.argmax()))} has {sizes[odd.argmax()]} entries along axis {axis} of "
                f"{name!r}, where others have {size}. If that axis varies, make it a dimension or add it to "
                f"one in load, as in dims={{{(*self._dims, name)[0]!r}: [{member!r}, ...]}}, and give it sizes if they "
                "are declared."
            )
        return size

    def join(self, dim: str, name: str, given: int | Ints) -> str:
        held = self._sizes[:, self._dims.index(dim)]
        sizes = np.broadcast_to(given, len(held)) if isinstance(given, int) else given
        if dim in self._measured_by and (odd := (held != sizes) & (np.minimum(held, sizes) != UNKNOWN)).any():
            i = int(odd.argmax())
            remedy = f"Mend the example, or give the field a dimension of its own: dims={{{name!r}: [{name!r}]}}."
            raise Disagreement(
                f"{self._place(i)} has {sizes[i]} entries in {name!r} but {held[i]} in "
                f"{self._measured_by[dim]!r}, and they share the dimension {dim!r}. "
                + ("Cut or extend the targets with their tokens." if name == TARGETS else remedy),
                name,
                int(odd.sum()),
            )
        np.maximum(held, sizes, out=held)
        self._measured_by.setdefault(dim, name)
        return dim

    def finish(self) -> Ints:
        for dim in self._measured_by:
            sizes = self._sizes[:, self._dims.index(dim)]
            np.maximum(sizes, 0, out=sizes)
        return self._sizes
