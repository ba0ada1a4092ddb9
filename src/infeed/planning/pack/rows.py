"""Packing piece by piece: first fit decreasing, a squeeze while a bound leaves a round to save, and evening out.

The kernels work on one *run* of the table at a time: the pieces of one part and one group.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import index, inlined, int64, kernel
from infeed.arrays.random import below
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.balance import in_even_places, rounded_up
from infeed.planning.heaps import first_at_least, heapify, set_value, sink
from infeed.planning.layout import Layout, check_rows, packed_layout
from infeed.planning.packing_state import PackingState, clashes, emptied, put
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, FrozenShapes
from infeed.planning.swaps import level, mix_rows, squeeze
from infeed.planning.table import PieceTable, order_by, runs_of

_LOOKS = 32  # at rows, or at places, that might take a piece
_PATIENCE = 16  # failed tries in a row, for each piece of a run, that end a search
_MOST_PATIENCE = 1 << 20  # for all the runs of a part
_SQUEEZES = 1 << 18  # pieces of a part * tries at saving shards. The more pieces, the less first fit leaves to save.
_MOST_LEFT_OUT = 4096  # pieces of an even spread, to be squeezed in afterwards
_BALANCE_WORK = 1 << 27  # tries at evening out the steps of a whole layout
_ROW_TRIES, _SHARD_TRIES = 1 << 8, 1 << 15  # the least of those for each row, and the most for each shard
_MOST_TRIES = 1 << 20  # for one step, unless its rows need more
_SPARE = 1 / 32  # the share of empty rows from which evening out may use them


@inlined
def _free_share(state: PackingState, row: int) -> float:
    """The largest share of every limit that is sure to fit in `row`."""
    free = 1.0 if state.room[index(row), len(state.limits) - 1] > 0 else -1.0
    for d in range(len(state.limits) - 1):
        free = min(free, state.room[index(row), d] / state.limits[d])
    return free


@inlined
def _row_at(turn: int, shards: int, rows: int) -> int:
    """Rows are tried across the first `shards` shards, so that each gets some of the long pieces."""
    return turn % shards * rows + turn // shards if rows > 1 and turn < shards * rows else turn


@inlined
def _first_fit(state: PackingState, weights: Array, keys: Ints, shards: int, tree: Array, beyond: Ints) -> int:
    """Put each piece without a row in the first that takes it. Returns the shards used, or 0 if `tree` is too small.

    A piece that meets its key too often goes on from `beyond[key]`, where the last such search ended.
    """
    last, rows = 0, state.shard_rows
    for node in range(len(tree)):
        tree[node] = 1.0
    for turn in range(shards * rows):
        set_value(tree, turn, _free_share(state, _row_at(turn, shards, rows)))
    for key in keys:
        beyond[key] = 0
    for piece in range(len(state.row_of)):
        start = looks = int64(0)
        while state.row_of[piece] < 0:
            turn, looks = first_at_least(tree, weights[piece], start), looks + 1
            if turn < 0:
                return 0
            row = _row_at(turn, shards, rows)
            if not clashes(state.keys, piece, row):
                put(state, piece, row)
                set_value(tree, turn, _free_share(state, row))
                break
            start = turn + 1 if turn < shards * rows else (turn // rows + 1) * rows
            if looks >= _LOOKS:
                start = beyond[keys[piece]] = max(start, beyond[keys[piece]])
        last = max(last, state.row_of[piece])
    return int64(last // rows + 1)


@inlined
def _deal_by_key(state: PackingState, weights: Array, keys: Ints, pieces: Ints, heap: Ints, loads: Array) -> None:
    """Begin a run: give each of `pieces` to the emptiest of `len(heap)` shards that lacks its key, if it fits there.

    Through a run of one key, the shards that have it stay out of the heap. No key may outnumber the shards.
    """
    left, rows = 0, state.shard_rows
    for piece in range(len(state.row_of)):
        state.row_of[piece] = -1
    for shard in range(len(heap)):
        heap[shard], loads[shard] = shard, 0.0
    for at, piece in enumerate(pieces):
        if not at or keys[piece] != keys[pieces[at - 1]]:
            left = len(heap)
            heapify(heap, loads)
        while clashes(state.keys, piece, heap[0] * rows):
            left -= 1
            heap[0], heap[left] = heap[left], heap[0]
            sink(heap[:left], int64(0), loads)
        best, least = int64(-1), 2.0
        for look in range(min(rows, _LOOKS)):  # The fullest row leaves the others to long pieces.
            row = heap[0] * rows + (look if rows <= _LOOKS else below(piece, look, rows))
            if weights[piece] <= _free_share(state, row) < least:
                best, least = row, _free_share(state, row)
        if best >= 0:
            put(state, piece, best)
            loads[heap[0]] += weights[piece]


@inlined
def _spread(
    state: PackingState, costs: Array, shards: int, places: Ints, loads: Array, heaps: Ints, taken: Array
) -> bool:
    """Give each piece without a row to the cheapest place, and there to the emptiest row. False if many find no room.

    Shard `s` is at the place `s % len(places)`. `places` and each place's run of `heaps` are heaps.
    """
    width, each, left_out = len(places), shards // len(places) * state.shard_rows, 0
    for place in range(width):
        places[place], loads[place] = place, 0.0
        for at in range(each):
            row = (at % (shards // width) * width + place) * state.shard_rows + at // (shards // width)
            heaps[place * each + at], taken[row] = row, 1 - _free_share(state, row)
    placed = False
    for piece in range(len(state.row_of)):
        if state.row_of[piece] >= 0:
            loads[state.row_of[piece] // state.shard_rows % width] += costs[piece]
            placed = True
    if placed:
        heapify(places, loads)
        for place in range(width):
            heapify(heaps[place * each : (place + 1) * each], taken)
    for piece in range(len(state.row_of)):
        for look in range(min(width, 2 * _LOOKS) if state.row_of[piece] < 0 else 0):
            place = places[look]
            heap = heaps[place * each : (place + 1) * each]
            for at in range(min(each, _LOOKS)):
                row, fits = heap[at], True
                for d in range(len(state.limits)):
                    fits &= state.sizes[piece, d] <= state.room[row, d]
                if fits and not clashes(state.keys, piece, row):
                    put(state, piece, row)
                    taken[row], loads[place] = 1 - _free_share(state, row), loads[place] + costs[piece]
                    sink(heap, at, taken)
                    sink(places, look, loads)
                    break
            if state.row_of[piece] >= 0:
                break
        left_out += state.row_of[piece] < 0
        if left_out > min(_LOOKS + len(state.row_of) // 8, _MOST_LEFT_OUT):
            return False
    return True


class _Runs(NamedTuple):
    """The runs of a table, each of which is packed on its own."""

    starts: Ints
    weights: Array  # of each piece: its largest share of a limit
    keys: Ints  # of each piece, if there are any
    common: Ints  # run by run, the pieces whose key needs over a third of the shards, counted within their run
    common_starts: Ints
    patience: Ints  # for each run, the failed tries in a row that end a search
    squeezes: int  # tries at saving shards, for each run


def _runs_of_table(table: PieceTable, weights: Array, starts: Ints, shards: Ints) -> _Runs:
    """Common keys go first, since the early shards would otherwise fill up without them.

    They take turns within each octave of weight, so that the last key's long pieces do not find the rows full.
    """
    part = int(np.diff(runs_of(table.parts) if table.groups.any() else starts).max())
    effort = np.diff(starts) * min(_PATIENCE * part, _MOST_PATIENCE) // part, _SQUEEZES // part
    if not len(table.keys):
        return _Runs(starts, weights, table.keys, table.keys, np.zeros_like(starts), *effort)
    repeats = table.repeats(starts)
    common = np.flatnonzero(repeats > np.maximum(shards // 3, 1).repeat(np.diff(starts)))
    owners = starts.searchsorted(common, side="right") - 1
    octaves = 1 - np.frexp(weights[common] + 1e-9)[1]
    order = order_by(owners, octaves, repeats.max() - repeats[common], table.keys[common])
    return _Runs(starts, weights, table.keys, (common - starts[owners])[order], common.searchsorted(starts), *effort)


@kernel
def _fill_runs(whole: PackingState, runs: _Runs, across: Ints, used: Ints, tree: Array, spare: Ints) -> bool:
    """Pack each run by first fit, across so many shards at first, and note how many it `used`.

    False if `whole` has too few rows. `spare` has room for a number a key, and for one a shard.
    """
    for r in range(len(used)):
        first, end = runs.starts[r], runs.starts[r + 1]
        common = runs.common[runs.common_starts[r] : runs.common_starts[r + 1]]
        weights, keys, least, leaves = runs.weights[first:end], runs.keys[first:end], used[r], 1
        used[r] = 0
        while not used[r]:
            leaves *= 2
            if leaves > len(whole.room):
                return False
            if leaves >= least * whole.shard_rows:
                state = emptied(whole, first, end, leaves)
                _deal_by_key(state, weights, keys, common, spare[: across[r]], tree)
                used[r] = _first_fit(state, weights, keys, across[r], tree[: 2 * leaves], spare)
    return True


@kernel
def _spread_runs(
    whole: PackingState, runs: _Runs, costs: Array, shards: Ints, places: Ints, indices: Ints, loads: Array
) -> None:
    """Spread each run over its `shards`, which become 0 if too many pieces find no room."""
    for r in range(len(shards)):
        first, end = runs.starts[r], runs.starts[r + 1]
        common = runs.common[runs.common_starts[r] : runs.common_starts[r + 1]]
        state = emptied(whole, first, end, shards[r] * whole.shard_rows)
        _deal_by_key(state, runs.weights[first:end], runs.keys[first:end], common, indices[0][: shards[r]], loads[0])
        if not _spread(state, costs[first:end], shards[r], indices[0][: places[r]], loads[0], indices[1], loads[1]):
            shards[r] = 0


@kernel
def _crowd_runs(whole: PackingState, starts: Ints, rows: Ints, key: int) -> None:
    """Put each piece that is outside its run's `rows` in the emptiest of a few of them, even if that overflows.

    The `rows` of a run become 0 if a piece finds its key in all of those.
    """
    for r in range(len(rows)):
        count = rows[r]
        state = emptied(whole, starts[r], starts[r + 1], count)
        for piece in range(len(state.row_of)):
            if 0 <= state.row_of[piece] < count:
                put(state, piece, int64(state.row_of[piece]))
        for piece in range(len(state.row_of) if count else 0):
            if not 0 <= state.row_of[piece] < count:
                best = int64(-1)
                for look in range(_LOOKS):
                    row = below(key + piece, look, count)
                    if not clashes(state.keys, piece, row) and (
                        best < 0 or _free_share(state, row) > _free_share(state, best)
                    ):
                        best = row
                if best < 0:
                    rows[r] = 0
                    break
                put(state, piece, best)


def _least_rows(state: PackingState, starts: Ints) -> Ints:
    """For each run, a bound from its total size and from its pieces of more than half a row."""
    totals = np.add.reduceat(state.sizes, starts[:-1], dtype=np.int64)
    halves = np.add.reduceat(state.sizes > np.array(state.limits) // 2, starts[:-1], dtype=np.int64)
    return np.asarray(np.maximum(-(-totals // state.limits), halves).max(axis=1))


def _fill(state: PackingState, runs: _Runs, least: Ints, across: Ints) -> Ints:
    """Pack by first fit, and return the shards that each run takes. It needs `least` at least."""
    spare = np.empty(max(runs.keys.max(initial=0) + 1, least.max()), np.int64)
    rows, used = 2 * int(least.max()) * state.shard_rows, least.copy()
    while not _fill_runs(state.with_rows(rows), runs, across, used, np.empty(2 * rows), spare):
        rows, used = 2 * rows, least.copy()
    return used


def _squeezed(state: PackingState, runs: _Runs, shards: Ints, patience: Ints, fallback: Ints, key: int) -> Array:
    """Squeeze each run into so many `shards`, or else give it the rows of `fallback`. Returns where it succeeded."""
    rows = shards * state.shard_rows
    _crowd_runs(state.with_rows(int(rows.max())), runs.starts, rows, key)
    tries = squeeze(state, runs.starts, rows, 16 * patience, patience, key)
    if not (succeeded := (rows > 0) & (tries > 0)).all():
        np.copyto(state.row_of, fallback, where=~succeeded.repeat(np.diff(runs.starts)))
    return np.asarray(succeeded)


def _save_shards(state: PackingState, runs: _Runs, shards: Ints, least: Ints, width: int) -> Ints:
    """Lower each run's `shards` towards its `least`, by multiples of `width`, and return what they become."""
    strides = shards
    for turn in range(runs.squeezes):
        if not (strides := np.minimum(strides, ((shards - least) // width + 1) // 2)).any():
            break
        fewer = (shards - strides * width) * (strides > 0)
        succeeded = _squeezed(state, runs, fewer, 2 * runs.patience, state.row_of.copy(), turn << 32)
        shards, strides = np.where(succeeded, fewer, shards), np.where(succeeded, strides, strides // 4)
    return shards


def _spread_anew(state: PackingState, runs: _Runs, costs: Array, shards: Ints, places: Ints) -> None:
    """Replace each run's rows by an even spread over its places, where such a spread can be made to fit."""
    packed, shards, rows = state.row_of.copy(), shards.copy(), int(shards.max()) * state.shard_rows
    _spread_runs(state.with_rows(rows), runs, costs, shards, places, np.empty((2, rows), np.int64), np.empty((2, rows)))
    if state.row_of.min() < 0:
        _squeezed(state, runs, shards, runs.patience, packed, 0)


@dataclass(frozen=True)
class PackedRows(Arranger):
    """A shard is `rows` rows, each of which holds `limits` and `segments`."""

    limits: Ints
    rows: int
    segments: int
    spare: tuple[int, ...]  # cells that a row has beyond its limits. If there are any, it has one more place too.
    costs: Array  # of each size class
    weights: Array  # of each size class: its largest share of a limit
    exact: bool  # whether a layout has just `segments` places in a row, and not as many as it needs

    def frozen_shapes(self, layout: Layout | None) -> FrozenShapes:
        return {"max_segments": layout.segments if layout else self.segments + bool(self.spare)}

    def interchangeable(self, pieces: Pieces) -> Ints:
        return np.argsort(np.argsort(self.weights, kind="stable"))

    def layout(self, pieces: Pieces, order: Ints, row_starts: Ints, spare_rows: int) -> Layout:
        """The layout whose rows are these runs of `order`."""
        segments = (self.segments if self.exact else int(np.diff(row_starts).max())) + bool(self.spare)
        lengths = self.limits + (self.spare or 0)
        return packed_layout(pieces, order, row_starts, self.rows, lengths, segments, spare_rows)

    def _state(self, pieces: Pieces, table: PieceTable) -> PackingState:
        sizes = pieces.histogram.sizes
        return PackingState.of(sizes, table.size_classes, self.limits, self.segments, self.rows, table.keys)

    def _costs(self, table: PieceTable) -> Array:
        """Pieces that cost nothing are spread too."""
        return np.asarray((self.costs + (self.costs.max() or 1) * 1e-9)[table.size_classes])

    def _layout(self, pieces: Pieces, chosen: Ints, row_of: Ints, shards: int, least_rows: int) -> Layout:
        lengths = np.bincount(row_of, minlength=shards * self.rows)
        order = chosen[order_by(row_of)].astype(np.int32, copy=False)
        return self.layout(pieces, order, starts_of(lengths), int(np.count_nonzero(lengths) - least_rows))

    def arrange(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool = False) -> Layout:
        grouped = pieces.groups is not None
        table = table.falling(self.weights, by_group=grouped)
        starts, state = runs_of(table.parts, *[table.groups] * grouped), self._state(pieces, table)
        least_rows = _least_rows(state, starts)
        width = 1 if grouped else shards  # The groups of a step make up its rounds together.
        least = -(-np.maximum(-(-least_rows // self.rows), table.commonest(starts)) // width) * width
        check_rows(least.sum(dtype=float) * self.rows)
        runs = _runs_of_table(table, self.weights[table.size_classes], starts, least)
        counts = -(-_fill(state, runs, least, across=least * (not quick)) // width) * width  # the shards of each run
        parts = runs_of(table.parts[starts[:-1]]) if grouped else np.arange(len(starts))
        if not quick:
            counts, costs = _save_shards(state, runs, counts, least, width), self._costs(table)
            if grouped:
                counts = rounded_up(counts, np.add.reduceat(costs, starts[:-1]), np.diff(starts), parts, shards)
            check_rows(counts.sum(dtype=float) * self.rows)
            places = counts if grouped else np.full_like(counts, shards)
            _spread_anew(state, runs, costs, counts, places)
            level(state, starts, counts, places, costs, 8 * runs.patience, is_tight=False, opens_rows=True)
        firsts = starts_of(counts)
        row_of = state.row_of + (firsts[:-1] * self.rows).repeat(np.diff(starts))
        if grouped:
            shard_costs = np.bincount(row_of // self.rows, self._costs(table), firsts[-1])
            moved = np.argsort(in_even_places(shard_costs, firsts[parts], shards))
            row_of = moved[row_of // self.rows] * self.rows + row_of % self.rows
        return replace(self._layout(pieces, table.pieces, row_of, firsts[-1], least_rows.sum()), steps=firsts[parts])

    def evened(self, layout: Layout, shard_starts: Ints, quick: bool) -> Layout:
        """`layout`, with the shards of each run even in cost.

        The pieces keep to as many rows as they have, unless the empty ones are so many that it matters to the whole.
        """
        assert layout.row_starts is not None
        pieces, lengths, counts = layout.pieces, np.diff(layout.row_starts), np.diff(shard_starts)
        first_rows, row_of = shard_starts * self.rows, np.empty(len(layout.pieces), np.int32)
        row_of[layout.order] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        starts = layout.row_starts[first_rows].astype(np.int64)
        table = PieceTable.of(pieces, layout.order, np.arange(len(counts)).repeat(np.diff(starts)))
        table = table.falling(self.weights)
        bases = first_rows[table.parts].astype(np.int32)
        state, costs, opens_rows = self._state(pieces, table), self._costs(table), bool((lengths == 0).mean() > _SPARE)
        state.row_of[:] = row_of[table.pieces] - bases
        if opens_rows:
            runs = _runs_of_table(table, self.weights[table.size_classes], starts, counts)
            _spread_anew(state, runs, costs, counts, counts)
        each = max(_ROW_TRIES * self.rows, 0 if quick else min(_SHARD_TRIES, _BALANCE_WORK // len(layout.firsts)))
        tries = np.minimum(each * counts, np.maximum(_MOST_TRIES, _ROW_TRIES * self.rows * counts))
        level(state, starts, counts, counts, costs, tries, is_tight=True, opens_rows=opens_rows)
        least_rows = int(np.count_nonzero(lengths)) - layout.spare_rows
        return self._layout(pieces, table.pieces, state.row_of + bases, len(layout.firsts), least_rows)

    def mixed(self, layout: Layout, rounds: int, key: int) -> Layout:
        """`layout` after resplitting random pairs of rows, each row `rounds` times."""
        assert layout.row_starts is not None
        pieces, lengths = layout.pieces, np.diff(layout.row_starts)
        state = PackingState.of(pieces.histogram.sizes, pieces.size_classes[layout.order], self.limits, self.segments)
        state.row_of[:] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        mix_rows(state, len(lengths), rounds, key)
        least_rows = int(np.count_nonzero(lengths)) - layout.spare_rows
        return self._layout(pieces, layout.order, state.row_of, len(layout.firsts), least_rows)
