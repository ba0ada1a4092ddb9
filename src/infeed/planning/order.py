"""The last stage: ordering the rows or steps of a mixture, so that every stretch of them has the sources' shares.

Filling puts examples of like size together, and sources differ in size, so a row or a step is often of one source.
"""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.random import below
from infeed.arrays.runs import ranges
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import Layout
from infeed.planning.pieces import Pieces

_CHOICES = 8  # units looked at for each place


@kernel
def _deal_evenly(
    units: Ints,
    cursors: Ints,
    free: Ints,
    ends: Ints,
    grid: Ints,
    contents: tuple[Ints, Ints, Array],
    sums: Array,
    key: int,
) -> None:
    """Fill `grid`, `[steps, lanes, places]`, with each lane's `units[cursors[lane] : ends[lane]]`, and -1 after them.

    Those before `free[lane]` come first, and the last comes last. For each place, a few are drawn, and the one is taken
    that does most to even the shares. `sums` is each source's share, and a line of zeros. Without a `key`, none moves.
    """
    (starts, sources, amounts), shares, handed = contents, sums[0], sums[1]
    total = weighted = square = 0.0
    for source in range(len(shares)):
        square += shares[source] ** 2
    for step in range(grid.shape[0]):
        for lane in range(grid.shape[1]):
            for place in range(grid.shape[2]):
                at = cursors[lane]
                if at == ends[lane]:
                    grid[step, lane, place] = -1
                    continue
                best, least, end = at, np.inf, free[lane] if at < free[lane] else ends[lane] - 1
                for choice in range((_CHOICES if len(shares) > 1 else 1) if key and at < end else 0):
                    drawn, push = at + below(key, at * _CHOICES + choice, end - at), 0.0
                    for i in range(starts[units[drawn]], starts[units[drawn] + 1]):
                        source = sources[index(i)]
                        push += amounts[index(i)] * (handed[source] - (shares[source] - square) * total - weighted)
                    if push < least:
                        best, least = drawn, push
                unit, units[best], cursors[lane] = units[best], units[at], at + 1
                grid[step, lane, place] = unit
                for i in range(starts[unit], starts[unit + 1]):
                    handed[sources[i]] += amounts[i]
                    total, weighted = total + amounts[i], weighted + amounts[i] * shares[sources[i]]


@dataclass(frozen=True)
class SourceShares:
    """What each piece adds to the share of its source."""

    sources: Ints  # the number of each example's source
    counted: Array | None  # bool, for each dimension: whether shares count it. None if they count examples.

    @property
    def is_mixed(self) -> bool:
        return bool(self.sources.min() < self.sources.max())

    def dealt(
        self, pieces: Pieces, order: Ints, starts: Ints, lanes: Ints, free: Ints, shape: tuple[int, ...], key: int
    ) -> Ints:
        """Deal *units*, which are these runs of `order`, into a grid of `shape`, `[steps, lanes, places]`.

        `lanes` says where each lane's units start. Those before its `free` come first, and its last comes last. The
        grid has -1 where a lane has run out.
        """
        sources, amounts = np.zeros(0, np.int64), np.zeros(0)
        if self.is_mixed:
            sizes = pieces.histogram.sizes
            each = np.ones(len(sizes)) if self.counted is None else sizes @ self.counted.astype(float)
            sources = self.sources[pieces.origins(order)[0]].astype(np.int64, copy=False)
            amounts = each[pieces.size_classes[order]]
        totals = np.bincount(sources, amounts).astype(float)
        sums, grid = np.stack([totals / max(1.0, totals.sum()), np.zeros_like(totals)]), np.empty(shape, np.int64)
        contents = starts.astype(np.int64) * self.is_mixed, sources, amounts
        _deal_evenly(np.arange(lanes[-1]), lanes[:-1].copy(), free, lanes[1:].copy(), grid, contents, sums, key)
        return grid

    def ordered(self, layout: Layout, shards: int, fixed: int, key: int) -> Layout:
        """`layout` with its steps in an even order, which is otherwise random. The first `fixed` and the last stay."""
        steps = len(layout.firsts) // shards
        starts = np.append(0, np.cumsum(layout.ends - layout.firsts)[shards - 1 :: shards])
        order, lanes = layout.held_by(slice(None)), np.array([0, steps])
        turns = self.dealt(layout.pieces, order, starts, lanes, np.array([fixed]), (steps, 1, 1), key).ravel()
        return layout.select(ranges(turns * shards, np.full(steps, shards)))
