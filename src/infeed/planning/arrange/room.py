"""What a padded shard may hold, as tables, since a kernel cannot call `cost`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.planning.histogram import class_tops

_GRID = 1 << 14  # points, if several dimensions vary


class Room(NamedTuple):
    """Either `shapes` are listed, or a shard grows over a grid of lengths."""

    sizes: Ints  # [kinds, k]; on a grid, the index along each dimension times its stride
    shapes: Ints  # [shapes, 1 + k], in order of preference
    rows: Ints  # that the budget allows at each point of the grid
    costs: Array  # of one row there
    least: float = 0.0  # the least fill, in cost, of a shard on the grid
    fewest: bool = True  # whether a round takes the shape that holds most pieces, and not the first that fits


def listed(sizes: Ints, shapes: Ints, fewest: bool) -> Room:
    no_grid = np.zeros(0, np.int64), np.zeros(0)
    return Room(np.ascontiguousarray(sizes), np.ascontiguousarray(shapes), *no_grid, fewest=fewest)


def grid_of(lengths: Ints, rows: Callable[[Ints], Ints], costs: Callable[[Ints], Array]) -> Room:
    """For kinds of these `lengths`. Several dimensions are rounded up until the grid is small."""
    ticks, spread = [np.unique(column) for column in lengths.T], 0.01
    while sum(len(tick) > 1 for tick in ticks) > 1 and math.prod(map(len, ticks)) > _GRID:
        ticks, spread = [np.unique(class_tops(column, spread)) for column in lengths.T], spread * 1.5
    extent = np.array([len(tick) for tick in ticks])
    strides, points = np.cumprod(extent) // extent, np.arange(extent.prod())
    grid = np.column_stack([tick[points // s % len(tick)] for tick, s in zip(ticks, strides, strict=True)])
    sizes = np.column_stack([np.searchsorted(tick, column) for tick, column in zip(ticks, lengths.T, strict=True)])
    return Room(np.ascontiguousarray(sizes * strides), np.zeros((0, 0), np.int64), rows(grid), costs(grid).copy())
