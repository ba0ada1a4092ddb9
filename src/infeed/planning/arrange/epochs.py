"""A whole epoch under constraints. It is arranged once, and each deal makes swaps that keep it valid.

So the number of steps and their shapes hold for every epoch, as they do without constraints.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from infeed.arrays.kernels import int64, kernel, prefetch
from infeed.arrays.random import below, derive, permutation, shuffle_runs
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.planning.arrange.cell import Cell, cell_of, overflow_from, reset, swap, with_rows
from infeed.planning.arrange.keyset import expect
from infeed.planning.arrange.line import Line, order_by, runs_of
from infeed.planning.histogram import classify
from infeed.planning.layout import EpochRandom, Layout, no_layout, packed_layout, padded_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, FrozenShapes, Tail
from infeed.planning.sizes import MAX_SIZE

_AHEAD = 6  # swaps between asking for memory and using it
_NEAR = 8  # pieces, next to each other by size, among which packed ones try to swap
_NEAR_WORK = 1 << 19  # pieces * rounds of that


@kernel
def _mix(cell: Cell, runs: Ints, key: int, alike: bool) -> None:
    """Shuffle the places of the pieces in each run, but for the swaps that break a limit or repeat a key.

    Pieces that are `alike` break no limit by changing places.
    """
    for run in range(len(runs) - 1):
        for piece in range(runs[run], runs[run + 1] - 1):
            soon, later = piece + _AHEAD, piece + 2 * _AHEAD
            if len(cell.keys) and later < runs[run + 1]:
                later += below(key, later, runs[run + 1] - later)
                prefetch(int64(cell.row_of.ctypes.data) + 8 * later)
                prefetch(int64(cell.keys.ctypes.data) + 8 * later)
                pair = soon, soon + below(key, soon, runs[run + 1] - soon)
                for one in pair:
                    for other in pair:
                        expect(cell.table, cell.row_of[one] // cell.rows, cell.keys[other])
            other = piece + below(key, piece, runs[run + 1] - piece)
            row = cell.row_of[other]
            if row != cell.row_of[piece] and (alike or overflow_from(cell, piece, other, row) <= 0):
                swap(cell, piece, other, row)


def _keys_apart(line: Line) -> Line:
    """The line in an order that looks random, with each key at even distances, so that none piles up at its end."""
    line = line.take(permutation(len(line.pieces), derive("line")))
    if not len(line.keys):
        return line
    order = order_by(line.keys)
    runs = runs_of(line.keys[order])
    counts = np.diff(runs)
    phases = permutation(len(counts), derive("phases")) / len(counts)
    shares = (ranges(0, counts) + phases.repeat(counts)) / counts.repeat(counts)
    return line.take(order[order_by((shares * (1 << 16)).astype(np.int64))])


def _rows_of(layout: Layout) -> tuple[Ints, int]:
    """How many pieces each packed row has, and the rows in a shard. A padded shard counts as one row."""
    if layout.row_starts is None:
        return layout.ends - layout.firsts, 1
    return np.diff(layout.row_starts), int(layout.shapes[0, 0])


@dataclass(frozen=True)
class ConstrainedFit:
    arranger: Arranger
    base: Layout
    line: Line  # by group, class and key, with the class in place of the step
    row_of: Ints  # of each piece of the line, in `base`
    shards: int
    tail: Tail

    @classmethod
    def of(cls, arranger: Arranger, pieces: Pieces, shards: int, tail: Tail, shuffle: bool) -> Self:
        chosen = np.flatnonzero(pieces.kinds < len(pieces.histogram.counts))
        chosen = chosen[order_by(pieces.origins(chosen)[0])]
        line = Line.of(pieces, chosen, np.zeros_like(chosen))
        seated = _keys_apart(line) if shuffle else line
        base = arranger.arrange(pieces, seated, shards if tail == "pad" else 1)
        if base.all_shapes is not None and tail != "pad":  # Listed shapes come in rounds, none fair to drop.
            base, tail = arranger.arrange(pieces, seated, shards), "carry" if tail == "carry" else "pad"
        counts, row_of = _rows_of(base)[0], np.empty(len(pieces), np.int64)
        row_of[base.held_by(slice(None))] = np.arange(len(counts)).repeat(counts)
        line = line._replace(steps=arranger.classes(pieces)[line.kinds].astype(np.int64))
        line = line.take(order_by(line.groups, line.steps, *[line.keys] * bool(len(line.keys))))
        return cls(arranger, base, line, row_of[line.pieces], shards, tail)

    def held(self) -> FrozenShapes:
        return self.arranger.held() if self.base.row_starts is None else {"max_segments": self.base.segments}

    def _mixed(self, pieces: Pieces, key: int) -> Ints:
        """The row of each piece of the line, in one epoch."""
        line, base, row_of = self.line, self.base, self.row_of.astype(np.int32)
        keys, packed = (line.keys,) if len(line.keys) else (), base.row_starts is not None
        shuffle_runs(row_of, runs_of(line.groups, line.steps, *keys), derive(key, "alike"))
        passes = [runs_of(line.groups, line.steps)] * len(keys)
        for turn in range(min(_NEAR, _NEAR_WORK // len(row_of)) if packed else 0):  # for sizes that are rare
            passes.append(runs_of(line.groups, (np.arange(len(row_of)) + derive(key, turn) % _NEAR) // _NEAR))
        if not passes:
            return row_of
        (counts, rows), dims = _rows_of(base), slice(None if packed else 0)
        cell = cell_of(pieces.histogram.sizes[:, dims], line, np.append(base.shapes[0, 1:][dims], MAX_SIZE), rows)
        cell = with_rows(cell._replace(limits=cell.limits.astype(np.int64)), len(counts))
        reset(cell, len(counts), row_of.astype(np.int64))
        for turn, runs in enumerate(passes):
            _mix(cell, runs, derive(key, "pass", turn), turn < len(keys))
        return cell.row_of

    def _sequence(self, random: EpochRandom) -> Ints:
        """The shards of `base` that the epoch has, in their order."""
        base, (counts, rows) = self.base, _rows_of(self.base)
        real = counts if base.row_starts is None else np.count_nonzero(counts.reshape(-1, rows), axis=1)
        filler = base.shapes[:, 0] - real
        shape_of = np.zeros(len(real), np.int64) if base.all_shapes is None else classify(base.shapes)[1]
        sequence = permutation(len(real), random.always("shards"))
        if self.tail != "pad":  # Each shape leaves out a step at most: shards with most filler, and else any.
            sequence = sequence[np.lexsort((-filler[sequence], shape_of[sequence]))]
            runs = runs_of(shape_of[sequence])
            lost = np.diff(runs) % self.shards
            lost[(lost == 0) & (filler[sequence[runs[:-1]]] > 0) & (self.tail == "carry" or self.shards == 1)] = (
                self.shards
            )
            sequence = np.delete(sequence, ranges(runs[:-1], lost))
            sequence = sequence[permutation(len(sequence), random.always("kept"))]
        sequence = sequence if random.shuffle else np.sort(sequence)
        steps = sequence[np.argsort(shape_of[sequence], kind="stable")].reshape(-1, self.shards)
        return np.asarray(steps[permutation(len(steps), random.key("steps"))].ravel())

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        base, sequence, key = self.base, self._sequence(random), random.key("pieces")
        if not len(sequence):
            return no_layout(pieces)
        row_of, (counts, rows) = self.row_of if key is None else self._mixed(pieces, key), _rows_of(base)
        order = self.line.pieces[order_by(row_of)].astype(np.int32)
        chosen = ranges(sequence.astype(np.int64) * rows, np.full(len(sequence), rows))
        order, starts = order[ranges(starts_of(counts)[chosen], counts[chosen])], starts_of(counts[chosen])
        if base.row_starts is not None:
            return packed_layout(pieces, order, starts, rows, base.shapes[0, 1:], base.segments, base.spare_rows)
        shapes = base.shapes[sequence]
        return self.arranger.tightened(padded_layout(pieces, order, starts, shapes[:, 0], shapes[:, 1:]), self.shards)
