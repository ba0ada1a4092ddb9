"""The memory that batches lie in: a pool of large buffers, and views that cut one array into those of many batches.

The pool stays because no allocator at hand does as well. With NumPy's, or with Arrow's after a pause of a second,
padded batches of short sentences come a quarter to a third more slowly.
"""

import math
import weakref
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Array, Ints

_SMALL = 1 << 16  # bytes
_KEPT = 1 << 26  # the most bytes in buffers that wait to be used again

# By size, a power of two. A buffer is given back on any thread and at any moment, so there is no lock to wait for.
_spare: dict[int, list[pa.Buffer]] = {1 << power: [] for power in range(_SMALL.bit_length() - 1, _KEPT.bit_length())}


def _give_back(buffer: pa.Buffer) -> None:
    if buffer.size + sum(size * len(buffers) for size, buffers in _spare.items()) <= _KEPT:
        _spare[buffer.size].append(buffer)


def empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """`np.empty`, in memory that was in use before if it is large.

    The C library hands large buffers back to the system when they are freed, and Arrow's pool does after a second.
    Faulting their pages in again takes several times as long as filling them. So some buffers are kept, once the last
    array, view or tensor over them is gone.
    """
    size = int(math.prod(shape)) * np.dtype(dtype).itemsize
    if size < _SMALL:
        return np.empty(shape, dtype)
    if size > _KEPT:
        return np.ndarray(shape, dtype, pa.allocate_buffer(size))
    room = 1 << (size - 1).bit_length()
    try:
        buffer = _spare[room].pop()
    except IndexError:
        buffer = pa.allocate_buffer(room)
    lease = np.frombuffer(buffer, np.uint8, size)  # Views keep their base alive, which is this and not the buffer.
    weakref.finalize(lease, _give_back, buffer).atexit = False
    return np.ndarray(shape, dtype, lease)


def as_int64(values: Array) -> Array:
    """`values` as int64, in such memory if that takes a copy."""
    if values.dtype == np.int64:
        return values
    wide = empty(values.shape, np.int64)
    wide[...] = values
    return wide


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
