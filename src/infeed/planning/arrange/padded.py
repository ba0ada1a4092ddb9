"""Arranging one example a row: in shards that each have their own shape, or in rounds that share one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.first_fit import first_fit
from infeed.planning.arrange.line import Line, order_by, runs_of
from infeed.planning.arrange.room import Room, listed
from infeed.planning.arrange.shares import in_even_places, rounded_up
from infeed.planning.histogram import classify
from infeed.planning.layout import Layout, longest, padded_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import FrozenShapes, Policy

_STRICTNESS = np.array(
    [0, 0.8, 0.9, 0.95, 0.98, 1, 1.03]
)  # the least fill of one shard, in turn, over that wanted of all


def _dealt(line: Line, blocks: Ints, parts: Ints) -> tuple[Line, Ints]:
    """Deal each run of `blocks` around its `parts` shards. Gives the line shard by shard, and where each starts.

    Equal keys are dealt one after another, so they part unless they outnumber the shards.
    """
    counts = np.diff(blocks)
    if len(line.keys):
        line = line.take(order_by(np.arange(len(counts)).repeat(counts), line.keys))
    shard_of = starts_of(parts)[:-1].repeat(counts) + ranges(0, counts) % parts.repeat(counts)
    return line.take(order_by(shard_of)), starts_of(np.bincount(shard_of, minlength=parts.sum()))


def _longest(layout: Layout, shards: int) -> Ints:
    """For each shard, the largest size in its round. The shards must follow one another in `order`."""
    kinds, starts = layout.pieces.kinds[layout.order], np.append(layout.firsts, len(layout.order))
    return longest(layout.pieces.histogram, kinds, starts[::shards]).repeat(shards, axis=0).astype(np.int64)


def _with_lengths(layout: Layout, lengths: Ints) -> Layout:
    return replace(layout, shapes=np.column_stack([layout.shapes[:, 0], lengths]).astype(np.int32))


@dataclass(frozen=True)
class OwnShapes:
    """Each shard is as large as its examples make it."""

    policy: Policy
    room: Room
    weights: Array  # of each kind; the greatest go first
    padded: Callable[[Ints], Ints]
    fill: float | None  # that is worth more shards. Without one, the fewest shards are made even.

    def held(self) -> FrozenShapes:
        return {}

    def classes(self, pieces: Pieces) -> Ints:
        return np.asarray(np.unique(self.weights, return_inverse=True)[1])

    def tightened(self, layout: Layout, shards: int) -> Layout:
        return _with_lengths(layout, self.padded(_longest(layout, 1)))

    def _lengths(self, pieces: Pieces, kinds: Ints, starts: Ints) -> Ints:
        return self.padded(longest(pieces.histogram, kinds, starts).astype(np.int64))

    def _shards(self, pieces: Pieces, line: Line, shards: int) -> tuple[Line, Ints, Array]:
        """The line shard by shard, where each starts, and what each costs."""
        wanted = self.policy.costs(self.padded(pieces.histogram.sizes))[line.kinds].sum()
        for least in (0.0,) if self.fill is None else self.fill * _STRICTNESS:
            shard_of = first_fit(line, self.room._replace(least=least), shards, even=self.fill is None)[0]
            order = order_by(shard_of)
            starts = runs_of(shard_of[order])
            costs = np.diff(starts) * self.policy.costs(self._lengths(pieces, line.kinds[order], starts))
            if wanted >= (self.fill or 0) * costs.sum():
                break
        return line.take(order), starts, costs

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        line, blocks, costs = self._shards(pieces, line.falling(self.weights), shards)
        counts, steps = np.diff(blocks), runs_of(line.steps[blocks[:-1]])
        parts = rounded_up(np.ones_like(counts), costs, counts, steps, shards)
        line, starts = _dealt(line, blocks, parts)
        rows, lengths = np.maximum(np.diff(starts), 1), self._lengths(pieces, line.kinds, starts)
        steps = starts_of(parts)[steps]
        sequence = in_even_places(rows * self.policy.costs(lengths), steps, shards)
        layout = padded_layout(pieces, line.pieces.astype(np.int32), starts, rows, lengths, sequence)
        return replace(layout, steps=steps)


@dataclass(frozen=True)
class ListedShapes:
    """The shards of a round have the same one of `shapes`."""

    shapes: Ints  # [shapes, 1 + k], in order of preference
    weights: Array  # of each kind; the greatest go first
    fewest: bool  # whether to save shards at the price of padding
    holding: FrozenShapes = field(default_factory=dict)

    def held(self) -> FrozenShapes:
        return self.holding

    def classes(self, pieces: Pieces) -> Ints:
        columns = zip(self.shapes[:, 1:].T, pieces.histogram.sizes.T, strict=True)
        return classify(np.column_stack([np.searchsorted(np.unique(ticks), sizes) for ticks, sizes in columns]))[1]

    def tightened(self, layout: Layout, shards: int) -> Layout:
        return layout

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        line, room = line.falling(self.weights), listed(pieces.histogram.sizes, self.shapes, self.fewest)
        shard_of, round_of, shape_of = first_fit(line, room, shards, even=False)
        order = order_by(round_of, line.groups)
        line, round_of = line.take(order), round_of[order]
        blocks = runs_of(round_of, line.groups)  # A group's pieces in one round are spread evenly over its shards.
        counts, rounds = np.diff(blocks), runs_of(round_of[blocks[:-1]])
        block_of = np.full(len(order), len(counts))  # of each shard
        block_of[shard_of[order]] = np.arange(len(counts)).repeat(counts)
        parts = rounded_up(np.bincount(block_of)[: len(counts)], counts, counts, rounds, shards)
        heads = blocks[rounds[:-1]]
        shapes, steps = self.shapes[shape_of[round_of[heads]]].repeat(shards, axis=0), runs_of(line.steps[heads])
        line, starts = _dealt(line, blocks, parts)
        layout = padded_layout(pieces, line.pieces.astype(np.int32), starts, shapes[:, 0], shapes[:, 1:])
        return replace(layout, steps=steps * shards, all_shapes=self.shapes)


@dataclass(frozen=True)
class FixedRows(ListedShapes):
    """One shape that holds everything, which each round shortens to its longest example."""

    def tightened(self, layout: Layout, shards: int) -> Layout:
        return _with_lengths(layout, np.maximum(_longest(layout, shards), 1))

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        return replace(self.tightened(super().arrange(pieces, line, shards), shards), all_shapes=None)
