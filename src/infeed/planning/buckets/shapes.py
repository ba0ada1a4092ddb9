"""Fitting a few shapes to a histogram.

In one dimension, dynamic programming finds the best lengths. In several, a local search replaces one shape at a time by
the best that there is on a grid.
"""

import math
from collections.abc import Callable

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.buckets.tails import slots_for
from infeed.planning.sizes import Histogram

_EXACT_WORK = 1 << 26  # buckets * candidates ** 2 in the search that counts filler
_GRID = 1 << 14  # candidate shapes
_JOINT_WORK = 1 << 28  # candidates * shapes * replacements
_MOST_DIMENSIONS = 32
_MOST_CANDIDATES = 1 << 20
_PATIENCE = 64  # shapes beyond those allowed that are counted for the message
_REMEDY = "List the shapes, raise the budget, or use Dynamic."


@kernel
def _add_bucket(before: Array, below: Ints, costs: Array, after: Array, choice: Ints) -> None:
    """`after[j]` = the least `before[i] + (below[j] - below[i]) * costs[j - 1]` over `i <= j`.

    The best `i` never falls as `j` grows, so each `j` looks only between the answers of two solved neighbours.
    """
    last, stride = len(costs), 1
    while 2 * stride <= last:
        stride *= 2
    while stride:
        for j in range(stride, last + 1, 2 * stride):
            for i in range(choice[j - stride], min(j, choice[j + stride] if j + stride <= last else j) + 1):
                spent = before[i] + (below[j] - below[i]) * costs[j - 1]
                if i == choice[j - stride] or spent < after[j]:
                    after[j], choice[j] = spent, i
        stride //= 2


def _trace(choices: Ints) -> Ints:
    """The lengths that end the buckets, from each round's best start for each end."""
    ends = [choices.shape[1] - 1]
    for choice in choices[::-1]:
        ends.append(choice[ends[-1]])
    return np.asarray(np.setdiff1d(ends, [0]) - 1)


def least_padding(counts: Ints, costs: Array, buckets: int) -> Ints:
    """Which of the ascending lengths should end the buckets, for the least total cost with no filler. Exact."""
    if buckets >= len(counts):
        return np.arange(len(counts))
    below, costs = starts_of(counts), np.array(costs, np.float64)
    spent, choices = below * np.append(0.0, costs), np.zeros((buckets, len(below)), np.int32)
    for choice in choices[1:]:
        before, spent = spent, np.zeros(len(below))
        _add_bucket(before, below, costs, spent, choice)
    return _trace(choices)


def least_emitted(counts: Ints, costs: Array, rows: Ints, buckets: int, shards: int) -> Ints:
    """The same, with each bucket's filler counted.

    Exact up to a few thousand lengths. Beyond, it chooses among a sample that includes the answer of
    `least_padding`, and so is never worse than that.
    """
    buckets = min(buckets, len(counts))
    candidates, most = np.arange(len(counts)), math.isqrt(_EXACT_WORK // buckets)
    if len(counts) > most:
        candidates = least_padding(counts, costs, buckets)
        if buckets > most:
            return candidates
        evenly = np.arange(0, len(counts), 1 + 2 * len(counts) // most)
        quantiles = np.searchsorted(np.cumsum(counts), np.arange(most // 2) * counts.sum() // (most // 2))
        candidates = np.unique(np.concatenate([candidates, evenly, quantiles]))
    below = np.append(0, np.cumsum(counts)[candidates])
    # spent[b, j] is the least cost of the first j candidates in at most b buckets.
    spent, choices = np.full((buckets + 1, len(below)), np.inf), np.zeros((buckets, len(below)), np.int64)
    spent[:, 0] = 0
    for j, end in enumerate(candidates, 1):
        options = spent[:-1, :j] + slots_for(below[j] - below[:j], rows[end], shards) * costs[end]
        choices[:, j] = options.argmin(axis=1)
        spent[1:, j] = options[np.arange(buckets), choices[:, j]]
    return candidates[_trace(choices)]


def _too_few(needed: int | str, most: int) -> ValueError:
    return ValueError(
        f"It takes {needed} shapes to hold these examples within the budget, because some are "
        f"large along one dimension and some along another. Raise shapes={most} or the budget."
    )


def first_holding(sizes: Ints, shapes: Ints) -> Ints:
    """For each size, the first of `shapes` that holds it, or `len(shapes)`."""
    chosen = np.full(len(sizes), len(shapes))
    for index in reversed(range(len(shapes))):
        chosen[(sizes <= shapes[index]).all(axis=1)] = index
    return chosen


class JointSearch:
    """Fits at most `most` shapes to a histogram of padded lengths, each of which the budget allows on its own."""

    def __init__(
        self, histogram: Histogram, costs: Callable[[Ints], Array], rows: Callable[[Ints], Ints], shards: int, most: int
    ) -> None:
        self._histogram, self._costs, self._rows, self._shards = histogram, costs, rows, shards
        self._most = most
        if (dims := histogram.sizes.shape[1]) > _MOST_DIMENSIONS:
            raise ValueError(
                f"The sizes have {dims} dimensions, and shapes are fitted to at most {_MOST_DIMENSIONS}. {_REMEDY}"
            )
        self._cover = self._covering(most)
        ticks = [self._ticks(axis, room) for axis, room in enumerate(self._room())]
        self._extent = tuple(map(len, ticks))
        if math.prod(self._extent) > _MOST_CANDIDATES:
            raise ValueError(
                f"These examples are large along so many different dimensions that the search would pass its limit "
                f"of {_MOST_CANDIDATES:,} candidate shapes. {_REMEDY}"
            )
        self._grid = np.stack(np.meshgrid(*ticks, indexing="ij"), axis=-1).reshape(-1, len(ticks))
        self._grid_costs, self._allowed = costs(self._grid), rows(self._grid) > 0
        indices = [np.searchsorted(tick, column) for tick, column in zip(ticks, histogram.sizes.T, strict=True)]
        points, which = np.unique(np.ravel_multi_index(indices, self._extent), return_inverse=True)
        self._points, self._counts = points, np.bincount(which, histogram.counts)
        self._sizes = np.zeros((len(points), len(ticks)), np.int64)  # the largest at each grid point
        np.maximum.at(self._sizes, which, histogram.sizes)

    def _covering(self, most: int) -> Ints:
        """Few shapes that hold everything within the budget: one, unless the extremes are too large together."""
        left = self._histogram.sizes
        cover: list[Ints] = []
        while len(left):
            if len(cover) == most + _PATIENCE:
                raise _too_few(f"more than {len(cover)}", most)
            shape, able = left[-1], left
            while len(able := able[(able > shape).any(axis=1) & (self._rows(np.maximum(able, shape)) > 0)]):
                whole = np.maximum(able.max(axis=0), shape)
                shape = whole if self._rows(whole[None])[0] else np.maximum(shape, able[-1])
            cover.append(shape)
            left = left[(left > shape).any(axis=1)]
        if len(cover) > most:
            raise _too_few(len(cover), most)
        return np.array(cover)

    def _room(self) -> list[int]:
        """Candidate lengths for each axis. What an axis with few lengths does not need goes to the others."""
        distinct = [len(np.unique(column)) for column in self._histogram.sizes.T]
        room, left = [0] * len(distinct), _GRID
        for done, axis in enumerate(np.argsort(distinct, kind="stable").tolist()):
            share = 1
            while (share + 1) ** (len(distinct) - done) <= left:
                share += 1
            room[axis] = min(distinct[axis], share)
            left //= room[axis]
        return room

    def _ticks(self, axis: int, room: int) -> Ints:
        marginal, _ = self._histogram.merged(self._histogram.sizes[:, [axis]])
        lengths = marginal.sizes[:, 0]
        return np.union1d(lengths[least_padding(marginal.counts, lengths, room)], self._cover[:, axis])

    def _by_cost(self, shapes: Ints) -> Ints:
        return shapes[np.lexsort((*shapes.T, self._costs(shapes)))]

    def _best_addition(self, shapes: Ints) -> tuple[Ints, float] | None:
        """The shape that lowers the total cost most and leaves nothing without a shape, and that total."""
        shapes = self._by_cost(shapes)
        owners, costs = first_holding(self._sizes, shapes), self._costs(shapes)
        totals, allowed = np.zeros(len(self._grid)), self._allowed
        for owner in np.unique(owners).tolist():
            mine, held = owners == owner, np.zeros(self._extent)
            held.flat[self._points[mine]] = self._counts[mine]
            for axis in range(held.ndim):
                np.cumsum(held, axis=axis, out=held)
            within, members = held.ravel(), held.flat[-1]  # how many of them each candidate would hold
            if owner == len(shapes):
                totals, allowed = totals + members * self._grid_costs, allowed & (within == members)
            else:
                totals += members * costs[owner] - within * np.maximum(costs[owner] - self._grid_costs, 0)
        best = int(np.where(allowed, totals, np.inf).argmin())
        return (self._grid[best], float(totals[best])) if allowed[best] else None

    def _emitted(self, shapes: Ints) -> float:
        """The cost of all rows, filler included, for shapes in order of cost."""
        counts = np.bincount(first_holding(self._sizes, shapes), self._counts, len(shapes) + 1).astype(np.int64)
        slots = slots_for(counts[:-1], self._rows(shapes), self._shards)
        return np.inf if counts[-1] else float((slots * self._costs(shapes)).sum())

    def fit(self, keep_cover: bool) -> Ints:
        """The shapes, cheapest first. With `keep_cover`, the shapes that hold everything stay."""
        shapes, total = self._cover, np.inf
        while len(shapes) < self._most and (found := self._best_addition(shapes)) and found[1] < total:
            shapes, total = np.vstack([shapes, found[0]]), found[1]
        kept = len(self._cover) if keep_cover else 0
        unchanged, movable = 0, len(shapes) - kept
        for turn in range(_JOINT_WORK // (len(self._grid) * len(shapes))):
            if unchanged >= movable:
                break
            index, unchanged = kept + turn % movable, unchanged + 1
            if (found := self._best_addition(np.delete(shapes, index, axis=0))) and found[1] < total:
                shapes[index], total, unchanged = found[0], found[1], 1
        return self._tightened(self._pruned(self._by_cost(shapes), keep_cover), keep_cover)

    def _pruned(self, shapes: Ints, keep_cover: bool) -> Ints:
        """Give up the shapes whose filler costs more than they save."""
        emitted = self._emitted(shapes)
        for index in reversed(range(len(shapes) - keep_cover)):
            fewer = np.delete(shapes, index, axis=0)
            if len(fewer) and self._emitted(fewer) <= emitted:
                shapes, emitted = fewer, self._emitted(fewer)
        return shapes

    def _tightened(self, shapes: Ints, keep_cover: bool) -> Ints:
        """Shrink each shape from the grid to the examples that it holds."""
        tight = np.zeros_like(shapes)
        np.maximum.at(tight, first_holding(self._histogram.sizes, shapes), self._histogram.sizes)
        if keep_cover:
            tight[-1] = shapes[-1]
        return self._by_cost(tight[tight.any(axis=1)])
