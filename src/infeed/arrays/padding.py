"""The one padding routine: copy ragged arrays to their places in a new array and fill the gaps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.kernels import address_of, copy_bytes, int64, kernel, prefetch, set_bytes
from infeed.arrays.memory import empty
from infeed.arrays.ragged import Ragged
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints

_AHEAD = 16  # runs between asking for memory and copying it
_SHORT = 512  # bytes for each run, padding included
_LEAD = 8192  # bytes
_LINE = 64  # bytes in a cache line


@dataclass(slots=True)
class Places:
    """Where a part of each of `m` arrays goes. The output is a series of frames, and counts in cells."""

    cells: int  # in the whole output
    origins: Ints  # [m]: where the frame that holds array i begins
    frames: Ints | None  # [m, r]: that frame's shape; needed only if r > 1
    extents: Ints  # [m, r]: the shape of the part
    corners: Ints | None = None  # [m, r]: where the part lies in the frame, if not at its start
    skips: Ints | None = None  # [m, r]: where the part lies in the array, if not at its start


@kernel
def _scatter(out: int, cells: int, width: int, fill: Array, sources: Ints, targets: Ints, counts: Ints) -> bool:
    """Copy run i, `counts[i]` cells of `width` bytes at `sources[i]`, to cell `targets[i]` of `out`.

    `fill` is one byte, or a pattern to repeat. Returns False if runs overlap or overflow.
    """
    # Long runs are written once. Among short ones, filling well ahead of them is quicker than filling each gap.
    lead = _LEAD // max(1, width) if cells * width < _SHORT * len(sources) else 0
    done = filled = 0
    for i in range(len(sources) + 1):
        target, count = (targets[i], counts[i]) if i < len(sources) else (cells, 0)
        if target < done or count < 0 or target + count > cells:
            return False
        if i + _AHEAD < len(sources):
            for line in range(0, 4 * _LINE, _LINE):
                prefetch(sources[i + _AHEAD] + line)
        if target > filled and target > done:
            start, filled = max(done, filled) * width, min(cells, target + lead)
            if len(fill) == 1:
                set_bytes(out + start, fill[0], filled * width - start)
            for at in range(start, filled * width if len(fill) > 1 else start, len(fill)):
                copy_bytes(out + at, int64(fill.ctypes.data), min(len(fill), filled * width - at))
        if count:
            copy_bytes(out + target * width, sources[i], count * width)
        done = target + count
    return True


def _runs(ragged: Ragged, places: Places) -> tuple[Ints, Ints, Ints]:
    """Break the parts into runs along their last ragged axis: source address, target cell, cell count."""
    sizes, extents, corners, skips = ragged.sizes, places.extents, places.corners, places.skips
    reach = extents if skips is None else skips + extents
    if reach is not sizes and (reach > sizes).any():
        raise IndexError("A part to be copied reaches beyond its array.")
    if sizes.shape[1] == 1:
        sources = ragged.addresses if skips is None else ragged.addresses + skips[:, 0] * ragged.cell_bytes
        return sources, places.origins if corners is None else places.origins + corners[:, 0], extents[:, 0]
    assert places.frames is not None
    corners = np.zeros_like(extents) if corners is None else corners
    skips = np.zeros_like(extents) if skips is None else skips
    array, source, target = np.arange(len(sizes)), skips[:, 0], corners[:, 0]
    for axis in range(1, sizes.shape[1]):
        lines = extents[array, axis - 1]
        array = np.repeat(array, lines)
        source = ranges(source, lines) * sizes[array, axis] + skips[array, axis]
        target = ranges(target, lines) * places.frames[array, axis] + corners[array, axis]
    target = places.origins[array] + target
    order = np.flatnonzero(extents[array, -1])
    order = order[np.argsort(target[order], kind="stable")]
    array = array[order]
    return ragged.addresses[array] + source[order] * ragged.cell_bytes, target[order], extents[array, -1]


def fill_value(value: Any, dtype: np.dtype[Any]) -> Array:
    """`value` as one element of `dtype`, or ValueError if that would change it. None is zero, False or ""."""
    if value is None:
        return np.zeros(1, dtype)
    try:
        with np.errstate(over="raise", invalid="raise"):
            cast = np.array([value]).astype(dtype)
        if cast.shape == (1,) and (dtype.kind not in "biuUS" or cast[0] == value):
            return cast
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise ValueError(f"The padding value {value!r} cannot be stored as {dtype}. Choose one that can.")


def pad(ragged: Ragged, places: Places, fill: Any = None) -> Array:
    """A new array `[places.cells, *ragged.cell]` with the parts in their places and `fill` between them."""
    if ragged.dtype.hasobject:
        raise TypeError("Python objects cannot be copied as bytes.")
    pattern = fill_value(fill, ragged.dtype).tobytes()
    pattern = pattern[:1] if len(set(pattern)) == 1 else pattern * 256
    out = empty((places.cells, *ragged.cell), ragged.dtype)
    runs = [np.ascontiguousarray(part, np.int64) for part in _runs(ragged, places)]
    if not _scatter(address_of(out), places.cells, ragged.cell_bytes, np.frombuffer(pattern, np.uint8), *runs):
        raise IndexError("Parts to be copied overlap, or reach beyond the output.")
    return out


def concatenate(ragged: Ragged) -> tuple[Array, Ints]:
    """All the cells, with no padding, and where each array's begin."""
    starts = starts_of(ragged.sizes.prod(axis=1))
    return pad(ragged, Places(int(starts[-1]), starts[:-1], ragged.sizes, ragged.sizes)), starts


def pad_and_stack(ragged: Ragged, shape: Sequence[int], fill: Any = None) -> Array:
    """Pad each array's ragged axes at their ends to `shape`, and stack: `[m, *shape, *ragged.cell]`."""
    count, cells = len(ragged.sizes), math.prod(shape)
    frames = np.broadcast_to(np.array(shape or (1,), np.int64), ragged.sizes.shape)
    if (ragged.sizes > frames).any():
        raise ValueError(f"Sizes up to {ragged.sizes.max(axis=0).tolist()} do not fit in {list(shape)}.")
    places = Places(count * cells, np.arange(count) * cells, frames, ragged.sizes)
    return pad(ragged, places, fill).reshape(count, *shape, *ragged.cell)
