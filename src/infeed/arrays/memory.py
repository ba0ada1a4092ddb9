"""Memory for batches."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Array, Ints

_SMALL = 1 << 16  # bytes


def empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """`np.empty`, from Arrow's pool if it is large.

    The C library hands large blocks back to the system when they are freed. Faulting their pages in again for the
    next batch takes several times as long as filling them; the pool keeps them for a while.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.empty(shape, dtype) if size < _SMALL else np.ndarray(shape, dtype, pa.allocate_buffer(size))


def cut(flat: Array, starts: Ints, shapes: Ints) -> list[Array]:
    """Views of the consecutive parts of contiguous `flat` along its first axis, which becomes their `shapes`."""
    count, cell = len(shapes), flat.shape[1:]
    axes = shapes.T.tolist() + [[size] * count for size in cell]  # A list for each part would wake the collector.
    if all(sizes.count(sizes[0]) == count for sizes in axes):
        return list(flat.reshape(count, *(sizes[0] for sizes in axes)))
    if flat.dtype.hasobject:
        return list(map(np.reshape, np.split(flat, starts[1:-1]), zip(*axes, strict=True)))
    # One call for each view takes half the time of slicing and reshaping.
    dtype, offsets = flat.dtype, (starts[:-1] * (math.prod(cell) * flat.itemsize)).tolist()
    return [np.ndarray(shape, dtype, flat, at) for shape, at in zip(zip(*axes, strict=True), offsets, strict=True)]
