"""Arrays of different sizes, referred to where they lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from infeed.arrays.kernels import address_of
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints


@dataclass(slots=True)
class Ragged:
    """`m` C-contiguous arrays of one dtype. Array `i` has the shape `(*sizes[i], *cell)`."""

    addresses: Ints  # [m]
    sizes: Ints  # [m, r], r >= 1: the leading axes, which may differ between arrays
    cell: tuple[int, ...]  # the trailing axes, which all share
    dtype: np.dtype[Any]
    owner: object  # keeps the memory alive
    paged: bool = False  # whether it is likely to be out on disk, and so worth a request before it is read

    @property
    def cell_bytes(self) -> int:
        return math.prod(self.cell) * self.dtype.itemsize

    @classmethod
    def over(cls, values: Array, sizes: Ints, cell: tuple[int, ...] = ()) -> Self:
        """The arrays that lie one after another in `values`."""
        values = np.ascontiguousarray(values)
        starts = starts_of(sizes.prod(axis=1) * math.prod(cell))
        if starts[-1] != values.size or sizes.min(initial=0) < 0:
            raise ValueError(f"The sizes describe {starts[-1]} values, but there are {values.size}.")
        return cls(address_of(values) + starts[:-1] * values.itemsize, sizes, cell, values.dtype, values)

    @classmethod
    def of(cls, arrays: Sequence[Array]) -> Self:
        """A copy of one or more `arrays` of one rank, in their common dtype. Scalars get the size 1."""
        sizes = np.array([array.shape or (1,) for array in arrays], np.int64)
        return cls.over(np.concatenate(arrays, axis=None), sizes)
