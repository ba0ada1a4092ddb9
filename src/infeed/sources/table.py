"""Examples held by column, with their sizes along each dimension."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from infeed.arrays.ragged import Ragged
from infeed.arrays.types import Array, Ints
from infeed.sources.column import UNKNOWN, Measured, Numbers, Objects
from infeed.sources.dimensions import Dimensions
from infeed.sources.fingerprint import column_digests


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


def example_number(index: int) -> str:
    return f"Example {index}"


class Table:
    """Columns whose axes are bound to dimensions, and checked to agree.

    `rows` maps examples to rows of the columns, if they differ. `place` names an example in a message.
    """

    def __init__(
        self,
        measured: Mapping[str, Measured],
        count: int,
        dimensions: Dimensions,
        *,
        rows: Ints | None = None,
        place: Callable[[int], str] = example_number,
        like: Mapping[str, Field] | None = None,
    ) -> None:
        varies = {name: [not isinstance(size, int) for size in shape] for name, (_, shape) in measured.items()}
        self.dims, bound = dimensions.bind(varies)
        self._columns = {name: column for name, (column, _) in measured.items()}
        self._rows, self._place = rows, place
        self.fields: dict[str, Field] = {}
        # [count, k]. A column of it is UNKNOWN throughout if no field has that dimension.
        self.sizes = np.full((count, len(self.dims)), UNKNOWN, np.int32)
        self._measured_by: dict[str, str] = {}
        for name, (column, shape) in measured.items():
            axes: list[str | int] = []
            for axis, (dim, sizes) in enumerate(zip(bound[name], shape, strict=True)):
                if dim is None:
                    axes.append(self._shared_size(name, axis, sizes, like[name].axes[axis] if like else None))
                else:
                    axes.append(self._join(dim, name, np.broadcast_to(sizes, count)))
            dtype = column.dtype if isinstance(column, Numbers) else np.dtype(object)
            self.fields[name] = Field(dtype, tuple(axes))
        for dim in self._measured_by:
            sizes = self.sizes[:, self.dims.index(dim)]
            np.maximum(sizes, 0, out=sizes)

    def _shared_size(self, name: str, axis: int, sizes: int | Ints, expected: str | int | None) -> int:
        if isinstance(sizes, int):
            return sizes
        known = sizes != UNKNOWN
        size = int(expected if expected is not None else sizes[known.argmax()] if known.any() else 0)
        if (odd := known & (sizes != size)).any():
            member = f"{name}:{axis}" if axis else name
            raise ValueError(
                f"{self._place(int(odd.argmax()))} has {sizes[odd.argmax()]} entries along axis {axis} of "
                f"{name!r}, where others have {size}. If that axis varies, make it a dimension or add it to "
                f"one in load, as in dims={{{self.dims[0]!r}: [{member!r}, ...]}}."
            )
        return size

    def _join(self, dim: str, name: str, sizes: Ints) -> str:
        held = self.sizes[:, self.dims.index(dim)]
        if dim in self._measured_by and (odd := (held != sizes) & (np.minimum(held, sizes) != UNKNOWN)).any():
            i = int(odd.argmax())
            raise ValueError(
                f"{self._place(i)} has {sizes[i]} entries in {name!r} but {held[i]} in "
                f"{self._measured_by[dim]!r}, and they share the dimension {dim!r}. Mend the example, or give "
                f"the field a dimension of its own: dims={{{name!r}: [{name!r}]}}."
            )
        np.maximum(held, sizes, out=held)
        self._measured_by.setdefault(dim, name)
        return dim

    @property
    def measured_dims(self) -> tuple[str, ...]:
        """The dimensions that some field has."""
        return tuple(self._measured_by)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_place": example_number}

    def column_digests(self) -> dict[str, str]:
        return column_digests(self._columns, len(self), self._rows)

    def _stored(self, examples: Ints) -> Ints:
        return examples if self._rows is None else self._rows[examples]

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

    def ragged(self, name: str, examples: Ints, sizes: Ints | None = None) -> Ragged:
        """The values of a numeric field. `sizes` are those of the examples, if the caller has them at hand."""
        column, field = self._columns[name], self.fields[name]
        assert isinstance(column, Numbers)
        flat = column.locate(self._stored(examples))
        sizes = self.along(field.ragged or (1,), self.sizes.take(examples, axis=0) if sizes is None else sizes)
        cells = sizes[:, 0] if sizes.shape[1] == 1 else sizes.prod(axis=1)
        if (odd := flat.sizes[:, 0] != (cells.astype(np.int64) * math.prod(field.cell) if field.cell else cells)).any():
            raise ValueError(
                f"{self._place(int(examples[odd.argmax()]))} no longer has the size in {name!r} that it had "
                "when the data was opened. Load it again, and leave its files unchanged while in use."
            )
        return Ragged(flat.addresses, sizes, field.cell, field.dtype, column, flat.paged)

    def objects(self, name: str, examples: Ints) -> tuple[Array, Any]:
        """The values of a field that is not numeric, and what stands for filler in it."""
        column = self._columns[name]
        assert isinstance(column, Objects)
        return column.take(self._stored(examples)), column.blank

    def example(self, index: int) -> dict[str, Any]:
        """One example, as copies that the caller may change."""
        row = index if self._rows is None else int(self._rows[index])
        sizes = dict(zip(self.dims, self.sizes[index].tolist(), strict=True))
        example = {}
        for name, column in self._columns.items():
            if isinstance(column, Objects):
                example[name] = column.take(np.array([row]))[0]
            else:
                shape = [sizes[axis] if isinstance(axis, str) else axis for axis in self.fields[name].axes]
                example[name] = column.row(row).reshape(shape).copy() if shape else column.row(row)[0]
        return example
