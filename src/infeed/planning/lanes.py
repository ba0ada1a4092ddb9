"""The second stage for a window of a mixture, or of a shuffle by blocks: dividing its pieces among lanes.

A *lane* is the examples that go to one shard of every step, so that a rank has to fetch only its own blocks. The policy
fills each lane on its own, and a step then takes one shard from each. A window without lanes is a single wide one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from infeed.arrays.random import permutation
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import EpochRandom, Layout, packed_like, padded_layout
from infeed.planning.order import SourceShares
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, Fit, FrozenShapes, Policy, Tail
from infeed.planning.sizes import classify
from infeed.planning.table import PieceTable, order_by


@dataclass(frozen=True)
class ExampleOrigins:
    """What a window's plan must know of its examples beside their sizes."""

    sources: Ints  # the number of each example's source
    carried: Array  # bool: whether it was left over from the window before
    lanes: Ints | None  # the shard of each step that it goes to
    counted: Array | None  # bool, for each dimension: whether shares count it. None if they count examples.

    @property
    def shares(self) -> SourceShares:
        return SourceShares(self.sources, self.counted)


def takes_any_rows(policy: Policy) -> bool:
    """Whether any rows can make a shard. Carried pieces can then fill the first rows, at no cost in padding."""
    return policy.packs or policy.examples_per_shard is not None


@dataclass(frozen=True)
class LanesFit:
    policy: Policy
    arranger: Arranger
    origins: ExampleOrigins
    shards: int
    tail: Tail
    filler: bool  # whether a shard may hold nothing else
    without_lanes: Callable[[Pieces], Fit]

    def frozen_shapes(self) -> FrozenShapes:
        return self.arranger.frozen_shapes(None)

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        """Lanes end unevenly. Where that would cost too much, what fills no step of them is planned together."""
        filled, lanes = self._filled(pieces, random)
        steps_of = self._steps_of_rows if takes_any_rows(self.policy) else self._steps_of_shards
        if self.origins.lanes is None:
            return steps_of(filled, lanes, self.tail, random)
        if self.tail != "drop":  # Together, the ends of the lanes are more than the one step that may be dropped.
            layout = steps_of(filled, lanes, self.tail, random)
            if self._is_acceptable(layout, filled):
                return layout
        layout, is_taken = steps_of(filled, lanes, "carry", random), np.zeros(len(pieces), bool)
        is_taken[layout.order] = True
        rest = pieces.without(is_taken)
        return layout.followed_by(self.without_lanes(rest).deal(rest, random)) if rest.histogram.total else layout

    def _is_acceptable(self, layout: Layout, filled: Layout) -> bool:
        """Not if too few examples are left for the shards, or if the lanes are too unlike in their shapes."""
        if not self.filler and len(layout.order) < len(layout.firsts):
            return False
        shapes, steps = 1 if filled.all_shapes is None else len(filled.all_shapes), len(filled.firsts) / self.shards
        return takes_any_rows(self.policy) or abs(len(layout.firsts) / self.shards - steps) <= 2 * shapes + steps / 4

    def _filled(self, pieces: Pieces, random: EpochRandom) -> tuple[Layout, Ints]:
        """The shards of one lane after another, and the lane of each."""
        chosen = pieces.in_order(random.key("pieces"))
        examples, lanes = pieces.origins(chosen)[0], np.zeros(len(chosen), np.int64)
        if self.origins.lanes is not None:
            order = order_by(self.origins.lanes[examples])
            chosen, examples = chosen[order], examples[order]
            lanes = self.origins.lanes[examples]
        table = PieceTable.of(pieces, chosen, lanes)
        if takes_any_rows(self.policy) and self.origins.carried.any():
            table = table._replace(turns=(~self.origins.carried[examples]).astype(np.int64))
        filled = self.arranger.arrange(pieces, table, 1, quick=True)
        return filled, np.flatnonzero(np.bincount(lanes)).repeat(np.diff(filled.steps))

    def _steps_of_rows(self, filled: Layout, lanes: Ints, tail: Tail, random: EpochRandom) -> Layout:
        """Deal each lane's rows into its shards, those with carried pieces first, and the others by their sources."""
        pieces, order, rows = filled.pieces, filled.held_by(slice(None)), int(filled.shapes[0, 0])
        starts = np.arange(len(order) + 1) if filled.row_starts is None else np.unique(filled.row_starts)
        lane_of = lanes[starts_of(filled.ends - filled.firsts).searchsorted(starts[:-1], side="right") - 1]
        count = 1 if self.origins.lanes is None else self.shards
        have, places = np.bincount(lane_of, minlength=count), self.shards // count * rows
        firsts = starts_of(have)
        free = firsts[:-1].copy()
        waited = starts.searchsorted(np.flatnonzero(self.origins.carried[pieces.origins(order)[0]]), side="right") - 1
        np.maximum.at(free, lane_of[waited], waited + 1)

        most = -(-int(have.max()) // places)
        # A lane's last packed row is seldom full, so it waits for better company if it can.
        steps = most if tail == "pad" else max(0, int(have.min()) - (self.policy.packs and tail != "drop")) // places
        if tail == "flush":  # What is left must fit in the next window's first step.
            steps = max(steps, most - 1)
        shape, key = (steps, count, places), random.always("rows") * (random.shuffle or self.policy.packs)
        grid = self.origins.shares.dealt(pieces, order, starts, firsts, free, shape, key)
        if steps and grid[-1].min() < 0:  # The last step's rows are spread over its shards.
            grid[-1] = grid[-1].reshape(count, rows, -1).transpose(0, 2, 1).reshape(count, places)

        lengths = np.append(np.diff(starts), 0)[grid.ravel()]
        order, starts = order[ranges(starts[grid.ravel()], lengths)], starts_of(lengths)
        if filled.row_starts is not None:
            limits, sizes = filled.shapes[0, 1:], pieces.histogram.sizes
            cells = np.bincount(pieces.size_classes[order], minlength=len(sizes)) @ sizes
            spare_rows = int(np.count_nonzero(lengths) - (-(-cells // limits)).max())
            return packed_like(filled, pieces, order, starts, spare_rows)
        layout = padded_layout(
            pieces, order, starts[::rows], rows, filled.shapes[:1, 1:].repeat(steps * self.shards, 0)
        )
        return self.arranger.tightened(layout, self.shards)

    def _steps_of_shards(self, filled: Layout, lanes: Ints, tail: Tail, random: EpochRandom) -> Layout:
        """Make steps of one shard from each lane. If shapes are listed, those of a step have the same one."""
        shards = permutation(len(lanes), random.key("shards")).astype(np.int64)
        if tail != "pad":  # A lane's last shard is seldom full.
            shards = shards[np.diff(lanes, append=-1)[shards] == 0]
        shape_of = np.zeros_like(lanes) if filled.all_shapes is None else classify(filled.shapes)[1].astype(np.int64)
        cells = shape_of[shards] * self.shards + lanes[shards]
        have = np.bincount(cells, minlength=(shape_of.max() + 1) * self.shards).reshape(-1, self.shards)
        steps, turns = have.max(axis=1) if tail == "pad" else have.min(axis=1), np.empty_like(cells)
        turns[np.argsort(cells, kind="stable")] = ranges(0, have.ravel())
        is_taken, grid = turns < steps[shape_of[shards]], np.full((steps.sum(), self.shards), -1)
        shards, turns = shards[is_taken], turns[is_taken]
        grid[starts_of(steps)[shape_of[shards]] + turns, lanes[shards]] = shards
        grid = grid[permutation(len(grid), random.key("steps"))]
        shaped = np.where(grid >= 0, grid, grid.max(axis=1, keepdims=True, initial=0))  # Filler copies a neighbour.
        layout = replace(filled.select(shaped.ravel(), grid.ravel() >= 0), all_shapes=None)
        return self.arranger.tightened(layout, self.shards)
