"""Arranging several examples a row."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.cell import Cell, cell_of, reset, with_rows
from infeed.planning.arrange.keyset import slots_for_keys
from infeed.planning.arrange.line import Line, order_by, runs_of
from infeed.planning.arrange.rows import deal_by_key, first_fit, level, spread, squeeze
from infeed.planning.arrange.shares import check_rows, in_even_places, rounded_up
from infeed.planning.layout import Layout, packed_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import FrozenShapes

_PATIENCE = 16  # failed tries in a row, for each piece of a cell, that end a search
_MOST_PATIENCE = 1 << 20  # for all the cells of a step
_WORK = 1 << 18  # pieces of a step * tries at saving shards. The more pieces, the less first fit leaves to save.


@kernel
def _cell(whole: Cell, first: int, end: int) -> Cell:
    table = whole.table[: slots_for_keys(end - first) if len(whole.keys) else 0]
    sizes, weights, costs = whole.sizes[first:end], whole.weights[first:end], whole.costs[first:end]
    keys, row_of = whole.keys[first:end], whole.row_of[first:end]
    return Cell(sizes, weights, costs, keys, row_of, whole.limits, whole.rows, whole.room, table)


@kernel
def _patience(cell: Cell, step: int) -> int:
    """For a cell of a step that has so many pieces."""
    return min(_PATIENCE * len(cell.row_of), _MOST_PATIENCE * len(cell.row_of) // step)


class _Cells(NamedTuple):
    starts: Ints
    common: Ints  # by cell, the pieces whose key needs over a third of the shards, counted within their cell
    common_starts: Ints
    step: int  # the most pieces that a step has


def _cells_of(line: Line, weights: Array, starts: Ints, shards: Ints) -> _Cells:
    """Common keys go first, since the early shards would otherwise fill up without them.

    They take turns within each octave of weight, so that the last key's long pieces do not find the rows full.
    """
    repeats = line.repeats(starts)
    common = np.flatnonzero(repeats > np.maximum(shards // 3, 1).repeat(np.diff(starts)))
    owners = starts.searchsorted(common, side="right") - 1
    octaves = 1 - np.frexp(weights[common] + 1e-9)[1]
    order = order_by(owners, octaves, repeats.max() - repeats[common], line.keys[common])
    step = int(np.diff(runs_of(line.steps)).max())
    return _Cells(starts, (common - starts[owners])[order], common.searchsorted(starts), step)


@kernel
def _fewest(whole: Cell, cells: _Cells, shards: Ints, width: int, tree: Array, spare: Ints, best: Ints) -> bool:
    """Raise `shards`, from a lower bound for each cell, to a multiple of `width` in which `best` packs it.

    False if `whole.room` has too few rows. `spare` has room for a number a key, and for one a shard.
    """
    for c in range(len(shards)):
        first, end = cells.starts[c], cells.starts[c + 1]
        common = cells.common[cells.common_starts[c] : cells.common_starts[c + 1]]
        cell, kept = _cell(whole, first, end), best[first:end]
        leaves, used = 1, 0
        while not used:
            leaves *= 2
            if leaves > len(whole.room):
                return False
            if leaves >= shards[c] * cell.rows:
                reset(cell, leaves, kept[:0])
                deal_by_key(cell, common, spare[: shards[c]], tree)
                used = first_fit(cell, shards[c], tree[: 2 * leaves], spare)
        target, stride = (used + width - 1) // width * width, used
        least, packed, left = shards[c], True, _WORK // cells.step
        while stride:
            if packed:
                shards[c] = target
                for piece in range(len(kept)):
                    kept[piece] = cell.row_of[piece]
            else:
                reset(cell, leaves, kept)
            stride = min(stride if packed else stride // 4, ((shards[c] - least) // width + 1) // 2)
            stride, left = stride if left else 0, left - 1
            target = shards[c] - stride * width
            packed = stride > 0 and squeeze(cell, target * cell.rows, 2 * _patience(cell, cells.step))
    return True


@kernel
def _even(whole: Cell, cells: _Cells, shards: Ints, widths: Ints, packed: Ints, indices: Ints, loads: Array) -> None:
    """Even out each cell among its places, afresh if that succeeds and else from the rows in `packed`."""
    for c in range(len(shards)):
        first, end = cells.starts[c], cells.starts[c + 1]
        common = cells.common[cells.common_starts[c] : cells.common_starts[c + 1]]
        cell, kept, rows = _cell(whole, first, end), packed[first:end], shards[c] * whole.rows
        reset(cell, rows, kept[:0])
        deal_by_key(cell, common, indices[0][: shards[c]], loads[0])
        afresh = spread(cell, shards[c], indices[0][: widths[c]], loads[0], indices[1], loads[1])
        if not (afresh and squeeze(cell, rows, _patience(cell, cells.step))):
            reset(cell, rows, kept)
        level(cell, shards[c], loads[0][: widths[c]], indices[1], _patience(cell, cells.step))


@dataclass(frozen=True)
class PackedRows:
    """A shard is `rows` rows, each of which holds `limits` and `segments`."""

    limits: Ints
    rows: int
    segments: int
    costs: Array  # of each kind
    weights: Array  # of each kind: its largest share of a limit
    exact: bool  # whether a layout has just `segments` places in a row, and not as many as it needs

    def held(self) -> FrozenShapes:
        return {"max_segments": self.segments}

    def classes(self, pieces: Pieces) -> Ints:
        return np.argsort(np.argsort(self.weights, kind="stable"))

    def tightened(self, layout: Layout, shards: int) -> Layout:
        return layout

    def _cell(self, pieces: Pieces, line: Line) -> Cell:
        """All of `line`, as yet without rows."""
        costs = self.costs + (self.costs.max() or 1) * 1e-9  # Pieces that cost nothing are spread too.
        cell = cell_of(pieces.histogram.sizes, line, np.append(self.limits, self.segments), self.rows)
        return cell._replace(weights=self.weights[line.kinds], costs=costs[line.kinds])

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        grouped = pieces.groups is not None
        line = line.falling(self.weights, by_group=grouped)
        cells, whole = runs_of(line.steps, line.groups), self._cell(pieces, line)
        halves = np.add.reduceat(2 * whole.sizes > whole.limits, cells[:-1], dtype=np.int64)
        least_rows = np.maximum(-(-np.add.reduceat(whole.sizes, cells[:-1]) // whole.limits), halves).max(axis=1)
        width = 1 if grouped else shards  # The groups of a step make up its rounds together.
        least = -(-np.maximum(-(-least_rows // self.rows), line.commonest(cells)) // width) * width
        check_rows(least.sum(dtype=float) * self.rows)
        listed = _cells_of(line, whole.weights, cells, least)
        packed, spare = np.empty_like(line.kinds), np.empty(max(line.keys.max(initial=0) + 1, least.max()), np.int64)
        room, parts = 2 * int(least.max()) * self.rows, least.copy()
        while not _fewest(with_rows(whole, room), listed, parts, width, np.empty(2 * room), spare, packed):
            room, parts = 2 * room, least.copy()
        steps = np.arange(len(cells))
        if grouped:
            steps = runs_of(line.steps[cells[:-1]])
            parts = rounded_up(parts, np.add.reduceat(whole.costs, cells[:-1]), np.diff(cells), steps, shards)
        check_rows(parts.sum(dtype=float) * self.rows)
        firsts = starts_of(parts)
        row_of = _evened(whole, listed, parts, parts if grouped else np.full_like(parts, shards), packed)
        if grouped:
            costs = np.bincount(row_of // self.rows, whole.costs, firsts[-1])
            moved = np.argsort(in_even_places(costs, firsts[steps], shards))
            row_of = moved[row_of // self.rows] * self.rows + row_of % self.rows
        return replace(self._layout(pieces, line, row_of, firsts[-1], least_rows.sum()), steps=firsts[steps])

    def evened(self, layout: Layout, shards: int, least_rows: int) -> Layout:
        """`layout`, with the same examples in each step and its shards even in cost."""
        assert layout.row_starts is not None
        pieces, count, per_step = layout.pieces, len(layout.firsts), shards * self.rows
        rows, row_of = np.arange(count * self.rows), np.empty(len(pieces), np.int64)
        owners = rows.repeat(np.diff(layout.row_starts))
        costs = np.bincount(owners, self.costs[pieces.kinds[layout.order]], len(rows))
        turns = np.argsort(in_even_places(costs, np.arange(0, len(rows) + 1, per_step), shards))  # Whole rows go first.
        steps, turns = np.divmod(turns, per_step)
        row_of[layout.order] = (steps * per_step + turns % shards * self.rows + turns // shards)[owners]
        line = Line.of(pieces, layout.order, row_of[layout.order] // per_step).falling(self.weights)
        parts, packed = np.full(count // shards, shards), row_of[line.pieces] % per_step
        whole = self._cell(pieces, line)
        row_of = _evened(whole, _cells_of(line, whole.weights, runs_of(line.steps), parts), parts, parts, packed)
        return self._layout(pieces, line, row_of, count, least_rows)

    def _layout(self, pieces: Pieces, line: Line, row_of: Ints, shards: int, least_rows: int) -> Layout:
        lengths = np.bincount(row_of, minlength=shards * self.rows)
        order = line.pieces[order_by(row_of)].astype(np.int32)
        spare = int(np.count_nonzero(lengths) - least_rows)
        segments = self.segments if self.exact else int(lengths.max())
        return packed_layout(pieces, order, starts_of(lengths), self.rows, self.limits, segments, spare)


def _evened(whole: Cell, cells: _Cells, shards: Ints, widths: Ints, packed: Ints) -> Ints:
    """The row of each piece, counted through all cells."""
    room = int(shards.max()) * whole.rows
    _even(with_rows(whole, room), cells, shards, widths, packed, np.empty((2, room), np.int64), np.empty((2, room)))
    return np.asarray(whole.row_of + (starts_of(shards)[:-1] * whole.rows).repeat(np.diff(cells.starts)))
