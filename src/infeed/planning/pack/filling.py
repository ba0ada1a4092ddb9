"""Filling packed rows piece by piece: first fit decreasing, a squeeze to save shards, and an even spread.

All of it works on one *run* of a table at a time: the pieces of one part and one group.
"""

from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import index, inlined, int64, kernel
from infeed.arrays.random import below
from infeed.arrays.types import Array, Ints
from infeed.planning.heaps import first_at_least, heapify, set_value, sink
from infeed.planning.packing_state import PackingState, clashes, emptied, put
from infeed.planning.swaps import squeeze
from infeed.planning.table import PieceTable, order_by, runs_of

_LOOKS = 32  # at rows, or at places, that might take a piece
_PATIENCE = 16  # failed tries in a row, for each piece of a run, that end a search
_MOST_PATIENCE = 1 << 20  # for all the runs of a part
_SQUEEZES = 1 << 18  # pieces of a part * tries at saving shards. The more pieces, the less first fit leaves to save.
_MOST_LEFT_OUT = 4096  # pieces of an even spread, to be squeezed in afterwards


@inlined
def _free_share(state: PackingState, row: int) -> float:
    """The largest share of every limit that is sure to fit in `row`."""
    free = 1.0 if state.room[index(row), len(state.limits) - 1] > 0 else -1.0
    for d in range(len(state.limits) - 1):
        free = min(free, state.room[index(row), d] / state.limits[d])
    return free


@inlined
def _clashes(state: PackingState, piece: int, row: int) -> bool:
    return clashes(state.keys, piece, row, int64(-1))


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
            if not _clashes(state, piece, row):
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

    Through a run of one key, the shards that refuse a piece stay out of the heap.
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
        while left and _clashes(state, piece, int64(heap[0] * rows)):
            left -= 1
            heap[0], heap[left] = heap[left], heap[0]
            sink(heap[: max(left, 1)], int64(0), loads)
        best, least = int64(-1), 2.0
        for look in range(min(rows, _LOOKS) if left else 0):  # The fullest row leaves the others to long pieces.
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
                if fits and not _clashes(state, piece, row):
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


class Runs(NamedTuple):
    """The runs of a table, each of which is packed on its own."""

    starts: Ints
    weights: Array  # of each piece: its largest share of a limit
    keys: Ints  # the first of each piece, if there are any
    common: Ints  # run by run, the pieces whose key needs over a third of the shards, counted within their run
    common_starts: Ints
    patience: Ints  # for each run, the failed tries in a row that end a search
    squeezes: int  # tries at saving shards, for each run


def runs_of_table(table: PieceTable, weights: Array, starts: Ints, shards: Ints) -> Runs:
    """The runs that begin at `starts`, each of which needs so many `shards` at least.

    Common keys go first, since the early shards would otherwise fill up without them. They take turns within each
    octave of weight, so that the last key's long pieces do not find the rows full.
    """
    part = int(np.diff(runs_of(table.parts) if table.groups.any() else starts).max())
    effort = np.diff(starts) * min(_PATIENCE * part, _MOST_PATIENCE) // part, _SQUEEZES // part
    if not len(keys := table.first_keys):
        return Runs(starts, weights, keys, keys, np.zeros_like(starts), *effort)
    repeats = table.repeats(starts)[:, 0]
    common = np.flatnonzero(repeats > np.maximum(shards // 3, 1).repeat(np.diff(starts)))
    owners = starts.searchsorted(common, side="right") - 1
    octaves = 1 - np.frexp(weights[common] + 1e-9)[1]
    order = order_by(owners, octaves, repeats.max() - repeats[common], keys[common])
    return Runs(starts, weights, keys, (common - starts[owners])[order], common.searchsorted(starts), *effort)


@kernel
def _fill_runs(whole: PackingState, runs: Runs, across: Ints, used: Ints, tree: Array, spare: Ints) -> bool:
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
    whole: PackingState, runs: Runs, costs: Array, shards: Ints, places: Ints, indices: Ints, loads: Array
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
                    is_emptier = best < 0 or _free_share(state, row) > _free_share(state, best)
                    if is_emptier and not _clashes(state, piece, row):
                        best = row
                if best < 0:
                    rows[r] = 0
                    break
                put(state, piece, best)


def fewest_rows(state: PackingState, starts: Ints) -> Ints:
    """For each run, a bound from its total size and from its pieces of more than half a row."""
    totals = np.add.reduceat(state.sizes, starts[:-1], dtype=np.int64)
    halves = np.add.reduceat(state.sizes > np.array(state.limits) // 2, starts[:-1], dtype=np.int64)
    return np.asarray(np.maximum(-(-totals // state.limits), halves).max(axis=1))


def fill(state: PackingState, runs: Runs, least: Ints, across: Ints) -> Ints:
    """Pack by first fit, and return the shards that each run takes. It needs `least` at least."""
    spare = np.empty(max(runs.keys.max(initial=0) + 1, least.max()), np.int64)
    rows, used = 2 * int(least.max()) * state.shard_rows, least.copy()
    while not _fill_runs(state.with_rows(rows), runs, across, used, np.empty(2 * rows), spare):
        rows, used = 2 * rows, least.copy()
    return used


def _squeezed(state: PackingState, runs: Runs, shards: Ints, patience: Ints, fallback: Ints, key: int) -> Array:
    """Squeeze each run into so many `shards`, or else give it the rows of `fallback`. Returns where it succeeded."""
    rows = shards * state.shard_rows
    _crowd_runs(state.with_rows(int(rows.max())), runs.starts, rows, key)
    tries = squeeze(state, runs.starts, rows, 16 * patience, patience, key)
    if not (succeeded := (rows > 0) & (tries > 0)).all():
        np.copyto(state.row_of, fallback, where=~succeeded.repeat(np.diff(runs.starts)))
    return np.asarray(succeeded)


def save_shards(state: PackingState, runs: Runs, shards: Ints, least: Ints, width: int) -> Ints:
    """Lower each run's `shards` towards its `least`, by multiples of `width`, and return what they become."""
    strides = shards
    for turn in range(runs.squeezes):
        if not (strides := np.minimum(strides, ((shards - least) // width + 1) // 2)).any():
            break
        fewer = (shards - strides * width) * (strides > 0)
        succeeded = _squeezed(state, runs, fewer, 2 * runs.patience, state.row_of.copy(), turn << 32)
        shards, strides = np.where(succeeded, fewer, shards), np.where(succeeded, strides, strides // 4)
    return shards


def spread_anew(state: PackingState, runs: Runs, costs: Array, shards: Ints, places: Ints) -> None:
    """Replace each run's rows by an even spread over its places, where such a spread can be made to fit."""
    packed, shards, rows = state.row_of.copy(), shards.copy(), int(shards.max()) * state.shard_rows
    _spread_runs(state.with_rows(rows), runs, costs, shards, places, np.empty((2, rows), np.int64), np.empty((2, rows)))
    if state.row_of.min() < 0:
        _squeezed(state, runs, shards, runs.patience, packed, 0)
