"""Arrays of different sizes, and the one routine that pads them: it copies each to its place and fills the gaps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from infeed.arrays.kernels import (
    address_of,
    copy_bytes,
    inlined,
    int64,
    kernel,
    prefetch,
    read_int32,
    read_int64,
    read_uint16,
)
from infeed.arrays.memory import empty
from infeed.arrays.paging import request
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints

# Runs between asking for memory and copying it. The first line takes longest, as its page has to be looked up.
_FAR, _NEAR = 24, 8
_LINE = 64  # bytes in a cache line
_LONG = 2048  # bytes from which the C library copies faster than a loop
_FILLER = 1 << 13  # bytes that gaps are copied from
_MISPLACED = "Parts to be copied overlap, or reach beyond the output."


@dataclass(slots=True)
class Ragged:
    """`m` C-contiguous arrays of one dtype. Array `i` has the shape `(*sizes[i], *cell)`."""

    addresses: Ints  # [m]
    sizes: Ints  # [m, r], r >= 1: the leading axes, which may differ between arrays
    cell: tuple[int, ...]  # the trailing axes, which all share
    dtype: np.dtype[Any]
    owner: object  # keeps the memory alive
    paged: bool = False  # whether it is likely to be out on disk, and so worth a request before it is read
    narrow: Array | None = None  # bool [m]: the arrays of int32 or int64, with one ragged axis, that lie as uint16

    @property
    def cell_bytes(self) -> int:
        return math.prod(self.cell) * self.dtype.itemsize

    @property
    def widths(self) -> Ints | int:
        """The bytes that a cell of each array takes where it lies."""
        return (
            self.cell_bytes if self.narrow is None else np.where(self.narrow, 2 * math.prod(self.cell), self.cell_bytes)
        )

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

    def parts(self, skips: Ints, lengths: Ints) -> Self:
        """Of arrays with one ragged axis: `lengths[i]` cells of array `i`, after its first `skips[i]`."""
        return replace(self, addresses=self.addresses + skips * self.widths, sizes=lengths[:, None])


@dataclass(slots=True)
class CopyMap:
    """Where a part of each of `m` arrays goes. The output is a series of frames, and counts in cells."""

    cells: int  # in the whole output
    origins: Ints  # [m]: where the frame that holds array i begins
    frames: Ints | None  # [m, r]: that frame's shape; needed only if r > 1
    extents: Ints  # [m, r]: the shape of the part
    corners: Ints | None = None  # [m, r]: where the part lies in the frame, if not at its start
    skips: Ints | None = None  # [m, r]: where the part lies in the array, if not at its start

    def only(self, kept: Ints) -> "CopyMap":
        """For some of the arrays, in the same output."""
        frames, corners, skips = (
            None if part is None else part[kept] for part in (self.frames, self.corners, self.skips)
        )
        return CopyMap(self.cells, self.origins[kept], frames, self.extents[kept], corners, skips)


@inlined
def _ask_ahead(sources: Ints, counts: Ints, width: int, i: int) -> None:
    """Start loading the runs that come soon after run `i`.

    Shuffled examples lie where the processor cannot guess, and short ones take a sixth longer without this.
    """
    if i + _FAR < len(sources):
        prefetch(sources[i + _FAR])
        for line in range(_LINE, 6 * _LINE, _LINE):
            prefetch(sources[i + _NEAR] + min(line, counts[i + _NEAR] * width - 1))


@kernel
def _scatter(out: int, cells: int, width: int, fill: Array, sources: Ints, targets: Ints, counts: Ints) -> bool:
    """Copy run i, `counts[i]` cells of `width` bytes at `sources[i]`, to cell `targets[i]` of `out`.

    `fill` is the bytes of many filler values, at least a line of them. Returns False if runs overlap or overflow.
    Copies of a whole line compile to a few moves, where any other size calls the C library.
    """
    filler, done, end = int64(fill.ctypes.data), 0, cells * width
    for i in range(len(sources) + 1):
        target, size = (targets[i] * width, counts[i] * width) if i < len(sources) else (end, 0)
        if target < done or size < 0 or target + size > end:
            return False
        _ask_ahead(sources, counts, width, i)
        if target - done <= _LINE <= end - done:  # What goes beyond the gap is overwritten next.
            copy_bytes(out + done, filler, _LINE)
        else:
            for at in range(done, target, len(fill)):
                copy_bytes(out + at, filler, min(len(fill), target - at))
        if _LINE <= size < _LONG:
            for at in range(0, size - _LINE, _LINE):
                copy_bytes(out + target + at, sources[i] + at, _LINE)
            copy_bytes(out + target + size - _LINE, sources[i] + size - _LINE, _LINE)
        elif size:
            copy_bytes(out + target, sources[i], size)
        done = target + size
    return True


@kernel
def _scatter_wider(out: Ints, fill: int, width: int, narrow: Array, sources: Ints, targets: Ints, counts: Ints) -> bool:
    """`_scatter` from integers of `width` bytes, or of two in the `narrow` runs, to those of `out`.

    So tokens go from how they are stored to how models take them, which saves a pass over the batch.
    """
    done = 0
    for i in range(len(sources)):
        if targets[i] < done or counts[i] < 0 or targets[i] + counts[i] > len(out):
            return False
        own = 2 if len(narrow) and narrow[i] else width
        _ask_ahead(sources, counts, own, i)
        gap, run, source = out[done : targets[i]], out[targets[i] : targets[i] + counts[i]], sources[i]
        for at in range(len(gap)):
            gap[at] = fill
        if own == 2:
            for at in range(len(run)):
                run[at] = read_uint16(source + 2 * at)
        elif own == 4:
            for at in range(len(run)):
                run[at] = read_int32(source + 4 * at)
        else:
            for at in range(len(run)):
                run[at] = read_int64(source + 8 * at)
        done = targets[i] + counts[i]
    for at in range(done, len(out)):
        out[at] = fill
    return True


def _runs(ragged: Ragged, places: CopyMap) -> tuple[Ints, Ints, Ints]:
    """Break the parts into runs along their last ragged axis: source address, target cell, cell count."""
    sizes, extents, corners, skips = ragged.sizes, places.extents, places.corners, places.skips
    reach = extents if skips is None else skips + extents
    if reach is not sizes and (reach > sizes).any():
        raise IndexError("A part to be copied reaches beyond its array.")
    if sizes.shape[1] == 1:
        sources = ragged.addresses if skips is None else ragged.addresses + skips[:, 0] * ragged.widths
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


@lru_cache(maxsize=64)
def _filler(value: bytes) -> Array:
    return np.frombuffer(value * (1 + _FILLER // len(value)), np.uint8)


def pad(ragged: Ragged, places: CopyMap, fill: Any = None) -> Array:
    """A new array `[places.cells, *ragged.cell]` with the parts in their places and `fill` between them."""
    if ragged.dtype.hasobject:
        raise TypeError("Python objects cannot be copied as bytes.")
    if ragged.narrow is not None:
        return pad_wider(ragged, places, int(fill_value(fill, ragged.dtype)[0]), ragged.dtype)
    value = b"\0" if fill is None else fill_value(fill, ragged.dtype).tobytes()
    out, runs = empty((places.cells, *ragged.cell), ragged.dtype), _requested_runs(ragged, places)
    if not _scatter(address_of(out), places.cells, ragged.cell_bytes, _filler(value), *runs):
        raise IndexError(_MISPLACED)
    return out


def pad_wider(ragged: Ragged, places: CopyMap, fill: int, dtype: Any = np.int64) -> Array:
    """As `pad`, from int32 or int64 to a `dtype` that holds them."""
    if ragged.dtype not in (np.int32, np.int64):
        raise TypeError(f"These are no lists of int32 or int64, but of {ragged.dtype}.")
    out, (sources, targets, counts) = empty((places.cells, *ragged.cell), dtype), _requested_runs(ragged, places)
    if ragged.cell:
        targets, counts = targets * math.prod(ragged.cell), counts * math.prod(ragged.cell)
    narrow = np.zeros(0, bool) if ragged.narrow is None else ragged.narrow
    if not _scatter_wider(out.reshape(-1), fill, ragged.dtype.itemsize, narrow, sources, targets, counts):
        raise IndexError(_MISPLACED)
    return out


def _requested_runs(ragged: Ragged, places: CopyMap) -> list[Ints]:
    """`_runs` as the kernels take them. If they are out on disk, they are asked for all at once."""
    runs = [np.ascontiguousarray(part, np.int64) for part in _runs(ragged, places)]
    if ragged.paged:
        request(runs[0], runs[2] * ragged.widths)
    return runs


@kernel
def _mark(out: Array, targets: Ints, counts: Ints, values: Array) -> bool:
    """Write `values[i]` to run `i`, and 0 to the gaps. Returns False if runs overlap or overflow."""
    done = 0
    for i in range(len(targets) + 1):
        target, count = (targets[i], counts[i]) if i < len(targets) else (len(out), 0)
        if target < done or count < 0 or target + count > len(out):
            return False
        gap, run, done = out[done:target], out[target : target + count], target + count
        for at in range(len(gap)):
            gap[at] = 0
        if count:
            value = values[i]
            for at in range(len(run)):
                run[at] = value
    return True


def mask(cells: int, targets: Ints, counts: Ints, values: Array | None = None) -> Array:
    """`[cells]`: True, or one of `values` each, in the runs of `counts` cells from `targets`, which ascend. Else 0."""
    values = np.ones(len(targets), bool) if values is None else values
    out = empty((cells,), values.dtype)
    if not _mark(out, np.ascontiguousarray(targets, np.int64), np.ascontiguousarray(counts, np.int64), values):
        raise IndexError(_MISPLACED)
    return out


@kernel
def _count_up(out: Ints, shapes: Ints, starts: Ints, lengths: Ints, period: int) -> None:
    at = end = run = 0
    for frame in range(len(shapes)):
        for _ in range(shapes[frame, 0]):
            end += shapes[frame, 1]
            while at < end:
                if run < len(starts) and starts[run] <= at:
                    length, run = lengths[run], run + 1
                else:
                    length = min((min(starts[run], end) if run < len(starts) else end) - at, period)
                cells = out[at : at + length]
                for position in range(len(cells)):
                    cells[position] = position
                at += length


def count_up(shapes: Ints, starts: Ints, lengths: Ints, period: int) -> Array:
    """int64 0, 1, 2, ... along each run of `lengths` cells from `starts`, which ascend, in frames of these `shapes`.

    A frame is `[rows, length]`. Gaps are counted along too: anew in each row, and after every `period` cells.
    """
    shapes, starts, lengths = (np.ascontiguousarray(part, np.int64) for part in (shapes, starts, lengths))
    out = empty((int(shapes[:, 0] @ shapes[:, 1]),), np.int64)
    _count_up(out, shapes, starts, lengths, max(period, 1))
    return out


def concatenate(ragged: Ragged) -> tuple[Array, Ints]:
    """All the cells, with no padding, and where each array's begin."""
    starts = starts_of(ragged.sizes.prod(axis=1))
    return pad(ragged, CopyMap(int(starts[-1]), starts[:-1], ragged.sizes, ragged.sizes)), starts


def pad_and_stack(ragged: Ragged, shape: Sequence[int], fill: Any = None) -> Array:
    """Pad each array's ragged axes at their ends to `shape`, and stack: `[m, *shape, *ragged.cell]`."""
    count, cells = len(ragged.sizes), math.prod(shape)
    frames = np.broadcast_to(np.array(shape or (1,), np.int64), ragged.sizes.shape)
    if (ragged.sizes > frames).any():
        raise ValueError(f"Sizes up to {ragged.sizes.max(axis=0).tolist()} do not fit in {list(shape)}.")
    places = CopyMap(count * cells, np.arange(count) * cells, frames, ragged.sizes)
    return pad(ragged, places, fill).reshape(count, *shape, *ragged.cell)
