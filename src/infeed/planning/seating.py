"""Filling shards that have one example a row: each piece joins the earliest shard of its group that takes it."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.kernels import int64, kernel
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.sizes import band_tops
from infeed.planning.table import PieceTable, order_by, runs_of

_GRID = 1 << 14  # points, if several dimensions vary
_REFUSALS = 64  # pieces that a shard may turn away for their size before it is closed
_HALVINGS = 12  # of the range in which the least cost of a step's costliest shard lies

_COUNT, _ROWS, _NEXT, _PATIENCE, _ROUND, _TOP = range(6)  # what is kept for each shard; `_TOP` has a column a dimension


class ShapeLimits(NamedTuple):
    """What a shard may hold, as tables, since a kernel cannot call `cost`.

    Either `shapes` are listed, or a shard grows over a grid of lengths for as long as the budget allows.
    """

    sizes: Ints  # [size classes, k]; on a grid, the index along each dimension times its stride
    shapes: Ints  # [shapes, 1 + k], in order of preference
    rows: Ints  # that the budget allows at each point of the grid
    costs: Array  # of one row there
    least: float = 0.0  # the least fill, in cost, of a shard on the grid
    fewest: bool = True  # whether a round takes the shape that holds most pieces, and not the first that fits

    @classmethod
    def listed(cls, sizes: Ints, shapes: Ints, fewest: bool) -> Self:
        no_grid = np.zeros(0, np.int64), np.zeros(0)
        return cls(np.ascontiguousarray(sizes), np.ascontiguousarray(shapes), *no_grid, fewest=fewest)

    @classmethod
    def grid(cls, lengths: Ints, rows: Callable[[Ints], Ints], costs: Callable[[Ints], Array]) -> Self:
        """For size classes of these `lengths`. Several dimensions are rounded up until the grid is small."""
        ticks, spread = [np.unique(column) for column in lengths.T], 0.01
        while sum(len(tick) > 1 for tick in ticks) > 1 and math.prod(map(len, ticks)) > _GRID:
            ticks, spread = [np.unique(band_tops(column, spread)) for column in lengths.T], spread * 1.5
        extent = np.array([len(tick) for tick in ticks])
        strides, points = np.cumprod(extent) // extent, np.arange(extent.prod())
        grid = np.column_stack([tick[points // s % len(tick)] for tick, s in zip(ticks, strides, strict=True)])
        sizes = np.column_stack([np.searchsorted(tick, column) for tick, column in zip(ticks, lengths.T, strict=True)])
        return cls(np.ascontiguousarray(sizes * strides), np.zeros((0, 0), np.int64), rows(grid), costs(grid).copy())


class _Work(NamedTuple):
    """The arrays that the kernels work in."""

    shards: Ints
    firsts: Ints  # of each group: its first shard that may be open
    lasts: Ints  # of each group
    latest: Ints  # of each key: the last shard that holds it
    rounds: Ints  # [shapes, 2]: the first shard of the latest round in that shape, and how many it still lacks
    shard_of: Ints  # of each piece, counted within its part
    round_of: Ints  # likewise the first shard of its round
    shape_of: Ints
    spent: Array  # in each shard: the cost of its pieces, each on its own


@kernel
def _takes(limits: ShapeLimits, shard: Ints, spent: float, size_class: int, cap: float) -> bool:
    point = own = 0
    for d in range(limits.sizes.shape[1]):
        if len(limits.shapes) and limits.sizes[size_class, d] > shard[_TOP + d]:
            return False
        point, own = point + max(limits.sizes[size_class, d], shard[_TOP + d]), own + limits.sizes[size_class, d]
    if len(limits.shapes):
        return True
    cost = (shard[_COUNT] + 1) * limits.costs[point]
    return bool(shard[_COUNT] < limits.rows[point] and cost <= cap and spent + limits.costs[own] >= limits.least * cost)


@kernel
def _next_shape(limits: ShapeLimits, rounds: Ints, size_class: int, left: int, width: int) -> int:
    """A shape whose round lacks a shard, or else the first of those whose round takes most of what is `left`."""
    best, most = 0, 0
    for shape in range(len(limits.shapes)):
        fits = True
        for d in range(limits.sizes.shape[1]):
            fits &= limits.sizes[size_class, d] <= limits.shapes[shape, 1 + d]
        if fits and rounds[shape, 1]:
            return shape
        if fits and (limits.fewest or not most) and min(left, limits.shapes[shape, 0] * width) > most:
            best, most = shape, min(left, limits.shapes[shape, 0] * width)
    return best


@kernel
def _still_open(shards: Ints, s: int) -> int:
    """The first open shard from `s` on in its group, or else the group's last. Shortens the way for later calls."""
    while s >= 0 and not shards[s, _PATIENCE] and shards[s, _NEXT] >= 0:
        following = shards[s, _NEXT]
        if not shards[following, _PATIENCE] and shards[following, _NEXT] >= 0:
            shards[s, _NEXT] = shards[following, _NEXT]
        s = shards[s, _NEXT]
    return s


@kernel
def _fill(table: PieceTable, first: int, end: int, limits: ShapeLimits, width: int, cap: float, work: _Work) -> int:
    """Seat the pieces of one part, and return the number of shards. A key only ever moves on to later shards."""
    shards, fields, count = work.shards, table.keys.shape[1], 0
    for at in range(first, end):
        work.firsts[table.groups[at]] = -1
        for field in range(fields):
            work.latest[table.keys[at, field]] = -1
    for shape in range(len(work.rounds)):
        work.rounds[shape, 1] = 0
    for at in range(first, end):
        size_class, group = table.size_classes[at], table.groups[at]
        s = work.firsts[group] = _still_open(shards, work.firsts[group])
        for field in range(fields):
            if work.latest[table.keys[at, field]] >= s >= 0:
                s = _still_open(shards, shards[work.latest[table.keys[at, field]], _NEXT])
        while s >= 0 and not (shards[s, _PATIENCE] and _takes(limits, shards[s], work.spent[s], size_class, cap)):
            # Along one dimension sizes only fall, so a shard that refuses a piece will refuse the rest.
            shards[s, _PATIENCE] = max(0, shards[s, _PATIENCE] - 1) if limits.sizes.shape[1] > 1 else 0
            s = _still_open(shards, shards[s, _NEXT])
        if s < 0:
            s, count = count, count + 1
            shards[s, _COUNT], shards[s, _NEXT], shards[s, _PATIENCE], shards[s, _ROWS] = 0, -1, _REFUSALS, end
            if work.firsts[group] < 0:
                work.firsts[group] = s
            else:
                shards[work.lasts[group], _NEXT] = s
            work.lasts[group], work.spent[s] = s, 0.0
            shape = _next_shape(limits, work.rounds, size_class, end - at, width)
            for d in range(limits.sizes.shape[1]):
                shards[s, _TOP + d] = limits.shapes[shape, 1 + d] if len(limits.shapes) else 0
            if len(limits.shapes):
                if not work.rounds[shape, 1]:
                    work.rounds[shape, 0], work.rounds[shape, 1] = s, width
                work.rounds[shape, 1] -= 1
                shards[s, _ROWS], shards[s, _ROUND] = limits.shapes[shape, 0], work.rounds[shape, 0]
                work.shape_of[first + s] = shape
        shards[s, _COUNT] += 1
        if shards[s, _COUNT] == shards[s, _ROWS]:
            shards[s, _PATIENCE] = 0
        own = 0
        for d in range(limits.sizes.shape[1]):
            shards[s, _TOP + d] = max(shards[s, _TOP + d], limits.sizes[size_class, d])
            own += limits.sizes[size_class, d]
        if limits.least:
            work.spent[s] += limits.costs[own]
        for field in range(fields):
            work.latest[table.keys[at, field]] = s
        work.shard_of[at], work.round_of[at] = first + s, first + shards[s, _ROUND]
    return count


@kernel
def _fill_parts(table: PieceTable, starts: Ints, limits: ShapeLimits, width: int, halvings: int, work: _Work) -> None:
    for part in range(len(starts) - 1):
        first, end = starts[part], starts[part + 1]
        count = _fill(table, first, end, limits, width, np.inf, work)
        low, high, allowed = 0.0, 0.0, (count + width - 1) // width * width
        if halvings and allowed > 1:  # Find the least cap on a shard's cost that needs no further round.
            for s in range(count):
                point = int64(0)
                for d in range(limits.sizes.shape[1]):
                    point += work.shards[s, _TOP + d]
                high = max(high, work.shards[s, _COUNT] * limits.costs[point])
            for _ in range(halvings):
                middle = (low + high) / 2
                fits = _fill(table, first, end, limits, width, middle, work) <= allowed
                low, high = (low, middle) if fits else (middle, high)
            _fill(table, first, end, limits, width, high, work)


def _deal_by_key(table: PieceTable, starts: Ints, limits: ShapeLimits, width: int, work: _Work) -> None:
    """Deal the keys of a step around shards that each hold any of its pieces, where that takes fewer rounds.

    First fit can be left with equal keys for its last shard.
    """
    firsts, tops = starts[:-1], np.maximum.reduceat(limits.sizes[table.size_classes], starts[:-1])
    rows, shapes = np.zeros((2, len(firsts)), np.int64)
    for index, shape in enumerate(limits.shapes):
        better = (tops <= shape[1:]).all(axis=1) & (shape[0] > rows)
        rows[better], shapes[better] = shape[0], index
    if len(limits.shapes):
        rounds = np.add.reduceat(np.bincount(work.round_of, minlength=starts[-1]) > 0, firsts, dtype=np.int64)
    else:
        rows, rounds = limits.rows[tops.sum(axis=1)], (np.maximum.reduceat(work.shard_of, firsts) - firsts) // width + 1
    hopeful = np.flatnonzero((np.diff(starts) <= rows * width * (rounds - 1))[table.parts])
    if not len(hopeful):
        return
    order = hopeful[order_by(table.parts[hopeful], table.groups[hopeful], table.first_keys[hopeful])]
    table = PieceTable(*(column[order] if len(column) else column for column in table))
    runs = runs_of(table.parts, table.groups)
    counts, steps = np.diff(runs), table.parts[runs[:-1]]
    parts = np.maximum(-(-counts // rows[steps]), table.commonest(runs))
    before = starts_of(parts)[:-1]
    shard_of = (before - before[steps.searchsorted(steps)]).repeat(counts) + ranges(0, counts) % parts.repeat(counts)
    fewer = (np.bincount(steps, parts, len(rounds)) <= width * (rounds - 1))[table.parts]
    order, shard_of, steps = order[fewer], shard_of[fewer], table.parts[fewer]
    work.shard_of[order], work.round_of[order] = firsts[steps] + shard_of, firsts[steps] + shard_of // width * width
    work.shape_of[work.round_of[order]] = shapes[steps]


def seat(table: PieceTable, limits: ShapeLimits, width: int, even: bool) -> tuple[Ints, Ints, Ints]:
    """A number for each piece's shard and one for its round, both rising with the parts, and the shape of each number.

    A *round* is up to `width` shards in one of the listed shapes. On a grid, `even` lowers the costliest shard of each
    part for as long as that takes no further multiple of `width`.
    """
    starts, (shard_of, round_of, shape_of) = runs_of(table.parts), np.zeros((3, len(table.size_classes)), np.int64)
    work = _Work(
        np.zeros((np.diff(starts).max(), _TOP + limits.sizes.shape[1]), np.int64),
        np.empty(table.groups.max() + 1, np.int64),
        np.empty(table.groups.max() + 1, np.int64),
        np.empty(table.keys.max(initial=0) + 1, np.int64),
        np.empty((len(limits.shapes), 2), np.int64),
        shard_of,
        round_of,
        shape_of,
        np.empty(len(table.size_classes)),
    )
    _fill_parts(table, starts, limits, width, _HALVINGS * even, work)
    if table.keys.shape[1] == 1 and (limits.fewest if len(limits.shapes) else even):
        _deal_by_key(table, starts, limits, width, work)
    return shard_of, round_of, shape_of
