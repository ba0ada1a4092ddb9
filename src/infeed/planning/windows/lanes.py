"""A padded policy for a window whose examples are dealt to lanes: each lane is planned alone, and their shards meet."""

from dataclasses import dataclass, replace

import numpy as np

from infeed.arrays.random import derive, permutation
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.planning.buckets.policy import Buckets
from infeed.planning.dynamic import Dynamic
from infeed.planning.histogram import classify
from infeed.planning.layout import EpochRandom, Layout
from infeed.planning.pieces import Oversized, Pieces
from infeed.planning.policy import FrozenShapes, Policy, Tail


@dataclass(frozen=True)
class LanesFit:
    policy: Policy  # with its shapes held
    lanes: Ints  # of each example
    shards: int
    tail: Tail

    def held(self) -> FrozenShapes:
        return {}

    def _apart(self, pieces: Pieces, random: EpochRandom) -> tuple[Ints, Ints]:
        """The pieces, shard by shard, and a line for each shard: its lane, its count of pieces and its shape."""
        live = np.flatnonzero(pieces.kinds < len(pieces.histogram.counts)).astype(np.int32)
        lanes, orders, lines = self.lanes[pieces.origins(live)[0]], [], []
        by_lane = np.split(live[np.argsort(lanes, kind="stable")], np.cumsum(np.bincount(lanes))[:-1])
        for lane, own in enumerate(by_lane):
            if len(own):
                histogram, kinds = classify(pieces.sizes(own).astype(np.int32))
                alone = Pieces(len(own), histogram, kinds, pieces.further[:0], Oversized())
                fit = self.policy.fit(histogram, 1, "pad" if self.tail == "pad" else "carry")
                layout = fit.deal(alone, replace(random, seed=derive(random.seed, lane)))
                orders.append(own[layout.held_by(slice(None))])
                lines.append(
                    np.column_stack([np.full_like(layout.ends, lane), layout.ends - layout.firsts, layout.shapes])
                )
        return np.concatenate(orders), np.concatenate(lines).astype(np.int64)

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        order, lines = self._apart(pieces, random)
        lanes, counts, shapes = lines[:, 0], lines[:, 1], lines[:, 2:]
        # Shards of one sort can share a step.
        sorts = (
            np.unique(shapes, axis=0, return_inverse=True)[1].ravel() if isinstance(self.policy, Buckets) else 0 * lanes
        )
        cells = sorts * self.shards + lanes
        have = np.bincount(cells, minlength=(sorts.max(initial=0) + 1) * self.shards).reshape(-1, self.shards)
        steps, mean = have.max(axis=1) if self.tail == "pad" else have.min(axis=1), len(lines) / self.shards
        if abs(steps.sum() - mean) > 2 * len(have) + mean / 4:  # The lanes are too unlike, so all fetch all instead.
            return self.policy.fit(pieces.histogram, self.shards, self.tail).deal(pieces, random)
        turns = np.empty_like(cells)
        turns[np.argsort(cells, kind="stable")] = ranges(0, have.ravel())
        taken, grid = np.flatnonzero(turns < steps[sorts]), np.full((steps.sum(), self.shards), -1)
        grid[starts_of(steps)[sorts[taken]] + turns[taken], lanes[taken]] = taken
        grid = grid[permutation(len(grid), random.key("steps"))]
        is_real = grid >= 0
        grid = np.where(is_real, grid, grid.max(axis=1, keepdims=True, initial=0))  # Filler takes a neighbour's shape.
        shapes = shapes[grid]
        if not isinstance(self.policy, Dynamic):
            shapes[:] = shapes.max(axis=1, keepdims=True, initial=0)
        firsts = starts_of(counts)[grid].ravel()
        return Layout(
            pieces,
            order,
            firsts,
            firsts + (counts[grid] * is_real).ravel(),
            shapes.reshape(grid.size, lines.shape[1] - 2),
        )
