"""Arranging several examples a row."""

from dataclasses import dataclass, replace

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.keyset import slots_for_keys
from infeed.planning.arrange.line import Line, runs_of
from infeed.planning.arrange.rows import Cell, first_fit, level, reset, spread, squeeze
from infeed.planning.arrange.shares import check_rows, in_even_places, rounded_up
from infeed.planning.layout import Layout, packed_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Held

_PATIENCE = 16  # failed tries in a row, for each piece of a cell, that end a search
_MOST_PATIENCE = 1 << 20


@kernel
def _cell(whole: Cell, first: int, end: int) -> Cell:
    table = whole.table[: slots_for_keys(end - first) if len(whole.keys) else 0]
    sizes, weights, costs = whole.sizes[first:end], whole.weights[first:end], whole.costs[first:end]
    keys, row_of = whole.keys[first:end], whole.row_of[first:end]
    return Cell(sizes, weights, costs, keys, row_of, whole.limits, whole.rows, whole.room, table)


@kernel
def _patience(cell: Cell) -> int:
    return min(_PATIENCE * len(cell.row_of), _MOST_PATIENCE)


@kernel
def _fewest(whole: Cell, cells: Ints, shards: Ints, width: int, tree: Array, beyond: Ints, best: Ints) -> bool:
    """Raise `shards`, from a lower bound for each cell, to a multiple of `width` in which `best` packs it.

    False if `whole.room` has too few rows.
    """
    for c in range(len(shards)):
        cell, kept = _cell(whole, cells[c], cells[c + 1]), best[cells[c] : cells[c + 1]]
        leaves, used = 1, 0
        while not used:
            leaves *= 2
            if leaves > len(whole.room):
                return False
            if leaves >= shards[c] * cell.rows:
                reset(cell, leaves, kept[:0])
                used = first_fit(cell, shards[c], tree[: 2 * leaves], beyond)
        target, stride = (used + width - 1) // width * width, used
        least, packed = shards[c], True
        while stride:
            if packed:
                shards[c] = target
                for piece in range(len(kept)):
                    kept[piece] = cell.row_of[piece]
            else:
                reset(cell, leaves, kept)
            stride = min(stride if packed else stride // 4, ((shards[c] - least) // width + 1) // 2)
            target = shards[c] - stride * width
            packed = stride > 0 and squeeze(cell, target * cell.rows, 2 * _patience(cell))
    return True


@kernel
def _even(whole: Cell, cells: Ints, shards: Ints, widths: Ints, packed: Ints, indices: Ints, loads: Array) -> None:
    """Even out each cell among its places, afresh if that succeeds and else from the rows in `packed`."""
    for c in range(len(shards)):
        cell, kept, rows = _cell(whole, cells[c], cells[c + 1]), packed[cells[c] : cells[c + 1]], shards[c] * whole.rows
        reset(cell, rows, kept[:0])
        if not spread(cell, shards[c], indices[0][: widths[c]], loads[0], indices[1], loads[1]):
            reset(cell, rows, kept)
        level(cell, shards[c], loads[0][: widths[c]], indices[1], _patience(cell))


@dataclass(frozen=True)
class PackedRows:
    limits: Ints
    rows: int
    segments: int
    costs: Array  # of each kind

    def held(self) -> Held:
        return {"max_segments": self.segments}

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        table, grouped = pieces.histogram.sizes, pieces.groups is not None
        weights = (table / self.limits).max(axis=1)
        line = line.falling(weights, by_group=grouped)
        cells, limits = runs_of(line.steps, line.groups), np.append(self.limits, self.segments)
        counts, steps = np.diff(cells), runs_of(line.steps[cells[:-1]])
        sizes = np.column_stack([table, np.ones(len(table), np.int64)]).take(line.kinds, axis=0)
        costs = (self.costs + (self.costs.max() or 1) * 1e-9)[line.kinds]  # Pieces that cost nothing are spread too.
        halves = np.add.reduceat(2 * sizes > limits, cells[:-1], dtype=np.int64)
        least_rows = np.maximum(-(-np.add.reduceat(sizes, cells[:-1]) // limits), halves).max(axis=1)
        width = 1 if grouped else shards  # The groups of a step make up its rounds together.
        least = -(-np.maximum(-(-least_rows // self.rows), line.commonest(cells)) // width) * width
        check_rows(least.sum(dtype=float) * self.rows)

        def with_room(rows: int) -> Cell:
            check_rows(rows // 4)
            room = np.empty((rows, len(limits)), np.int64)
            slots = np.empty(slots_for_keys(counts.max()) if len(line.keys) else 0, np.int64)
            row_of = np.empty(len(sizes), np.int64)
            return Cell(sizes, weights[line.kinds], costs, line.keys, row_of, limits, self.rows, room, slots)

        packed, beyond = np.empty(len(sizes), np.int64), np.empty(line.keys.max(initial=0) + 1, np.int64)
        room, parts = 4 * int(least.max()) * self.rows, least.copy()
        while not _fewest(with_room(room), cells, parts, width, np.empty(2 * room), beyond, packed):
            room, parts = 2 * room, least.copy()
        parts = rounded_up(parts, np.add.reduceat(costs, cells[:-1]), counts, steps, shards)
        check_rows(parts.sum(dtype=float) * self.rows)
        whole = with_room(room := int(parts.max()) * self.rows)
        widths = parts if grouped else np.full_like(parts, shards)
        _even(whole, cells, parts, widths, packed, np.empty((2, room), np.int64), np.empty((2, room)))
        firsts = starts_of(parts)
        row_of = whole.row_of + (firsts[:-1] * self.rows).repeat(counts)
        if grouped:
            sequence = in_even_places(np.bincount(row_of // self.rows, costs, firsts[-1]), firsts[steps], shards)
            row_of = ranges(np.argsort(sequence) * self.rows, np.full(len(sequence), self.rows))[row_of]
        lengths = np.bincount(row_of, minlength=firsts[-1] * self.rows)
        order = line.pieces[np.argsort(row_of, kind="stable")].astype(np.int32)
        spare = int(np.count_nonzero(lengths) - least_rows.sum())
        layout = packed_layout(pieces, order, starts_of(lengths), self.rows, self.limits, self.segments, spare)
        return replace(layout, steps=firsts[steps])
