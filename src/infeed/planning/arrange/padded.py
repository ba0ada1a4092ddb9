"""Arranging one example a row: in shards that each have their own shape, or in rounds that share one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.first_fit import Room, first_fit
from infeed.planning.arrange.line import Line, runs_of
from infeed.planning.arrange.shares import in_even_places, rounded_up
from infeed.planning.layout import Layout, longest, padded_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Held, Policy


def _dealt(line: Line, blocks: Ints, parts: Ints) -> tuple[Line, Ints]:
    """Deal each run of `blocks` around its `parts` shards. Gives the line shard by shard, and where each starts.

    Equal keys are dealt one after another, so they part unless they outnumber the shards.
    """
    counts = np.diff(blocks)
    if len(line.keys):
        line = line.take(np.argsort(np.arange(len(counts)).repeat(counts) << 32 | line.keys, kind="stable"))
    shard_of = starts_of(parts)[:-1].repeat(counts) + ranges(0, counts) % parts.repeat(counts)
    return line.take(np.argsort(shard_of, kind="stable")), starts_of(np.bincount(shard_of, minlength=parts.sum()))


@dataclass(frozen=True)
class OwnShapes:
    """Each shard is as large as its examples make it."""

    policy: Policy
    room: Room
    weights: Array  # of each kind; the greatest go first
    padded: Callable[[Ints], Ints]
    even: bool

    def held(self) -> Held:
        return {}

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        line = line.falling(self.weights)
        shard_of = first_fit(line, self.room, shards, self.even)[0]
        order = np.argsort(shard_of, kind="stable")
        line, blocks = line.take(order), runs_of(shard_of[order])
        counts, steps = np.diff(blocks), runs_of(line.steps[blocks[:-1]])
        costs = counts * self.policy.costs(self._lengths(pieces, line.kinds, blocks))
        parts = rounded_up(np.ones_like(counts), costs, counts, steps, shards)
        line, starts = _dealt(line, blocks, parts)
        rows, lengths = np.maximum(np.diff(starts), 1), self._lengths(pieces, line.kinds, starts)
        steps = starts_of(parts)[steps]
        sequence = in_even_places(rows * self.policy.costs(lengths), steps, shards)
        return replace(
            padded_layout(pieces, line.pieces.astype(np.int32), starts, rows, lengths, sequence), steps=steps
        )

    def _lengths(self, pieces: Pieces, kinds: Ints, starts: Ints) -> Ints:
        return self.padded(longest(pieces.histogram, kinds, starts).astype(np.int64))


@dataclass(frozen=True)
class SharedShapes:
    """The shards of a round have one of the listed `shapes`."""

    shapes: Ints  # [shapes, 1 + k], cheapest first
    weights: Array  # of each kind; the greatest go first
    tight: bool = False  # whether a round is only as long as its longest example
    holding: Held = field(default_factory=dict)

    def held(self) -> Held:
        return self.holding

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        line, sizes = line.falling(self.weights), np.ascontiguousarray(pieces.histogram.sizes)
        room = Room(sizes, self.shapes, np.zeros(0, np.int64), np.zeros(0), 0.0)
        shard_of, round_of, shape_of = first_fit(line, room, shards, even=False)
        order = np.argsort(round_of << 32 | line.groups, kind="stable")
        line, round_of = line.take(order), round_of[order]
        blocks = runs_of(round_of, line.groups)  # A group's pieces in one round are spread evenly over its shards.
        counts, rounds = np.diff(blocks), runs_of(round_of[blocks[:-1]])
        block_of = np.full(len(order), len(counts))  # of each shard
        block_of[shard_of[order]] = np.arange(len(counts)).repeat(counts)
        parts = rounded_up(np.bincount(block_of)[: len(counts)], counts, counts, rounds, shards)
        heads = blocks[rounds[:-1]]
        shapes, steps = self.shapes[shape_of[round_of[heads]]], runs_of(line.steps[heads]) * shards
        line, starts = _dealt(line, blocks, parts)
        if self.tight:
            shapes[:, 1:] = np.maximum(longest(pieces.histogram, line.kinds, starts[::shards]), 1)
        shapes = shapes.repeat(shards, axis=0)
        layout = padded_layout(pieces, line.pieces.astype(np.int32), starts, shapes[:, 0], shapes[:, 1:])
        return replace(layout, steps=steps, all_shapes=None if self.tight else self.shapes)
