"""The search that moves pieces between rows: to save rows, to even out cost, and to bring new row-mates together.

It has two moves. A *swap* exchanges two pieces, or hands one over. A *resplit* pools the pieces of two rows and divides
them anew by subset sum, which finds exchanges between rows that are too full for any swap. `squeeze` and `level` run
one descent over those moves, with different aims. `mix_rows` and `shuffle_places` make them at random.

Every limit on the work is a count of tries, never a time, so all ranks get the same result. Numba compiles a callee
again inside each of its callers, so the kernels here are few, for the sake of a first run's start.
"""

from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.kernels import index, inlined, int64, kernel, prefetch
from infeed.arrays.random import below, derive, permutation
from infeed.arrays.types import Array, Ints
from infeed.planning.packing_state import Limits, PackingState, emptied, expect_key, put, swap_keys

_KICKS = 32  # swaps for the worse, to leave a dead end, before `squeeze` gives up
_HALF = 11  # A resplit searches twice this many pieces at most, and meets in the middle.
_RESPLIT_WORK = 32  # the tries that a resplit counts for, beside one for each of its pieces
_EVEN, _EVEN_IF_TIGHT = 1.00002, 1.002  # Places that cost no more than this times their mean are left alone.
_LISTING = 16  # tries for each row, after which the costly places are listed anew
_PROGRESS = 0.0005  # Where resplits are tried, a move of less than this share of a load does not renew the patience.
_AHEAD = 6  # swaps between asking for memory and using it
_NEXT, _PREVIOUS = 0, 1


@inlined
def _overflow_from(state: PackingState, units: Limits, piece: int, other: int, own: int, row: int) -> int:
    """By how much the overflow would grow if `piece` went from `own` to `row` and `other`, unless -1, came back."""
    change = 0
    for d in range(len(units)):
        moved = state.sizes[index(piece), d] - (other >= 0) * state.sizes[index(max(other, 0)), d]
        here, there = state.room[index(own), d], state.room[index(row), d]
        change += units[d] * (min(0, here) + min(0, there) - min(0, here + moved) - min(0, there - moved))
    return change


@inlined
def _move(state: PackingState, piece: int, own: int, row: int) -> None:
    state.row_of[index(piece)] = row
    for d in range(len(state.limits)):
        state.room[index(own), d] += state.sizes[index(piece), d]
        state.room[index(row), d] -= state.sizes[index(piece), d]


class _Rings(NamedTuple):
    """During a search, the pieces of each row are linked in a ring."""

    links: Ints  # [pieces, 2]: to the next and the previous
    heads: Ints  # of each row: any one of its pieces, or -1

    @classmethod
    def of(cls, state: PackingState, rows: int) -> Self:
        return cls(np.empty((len(state.row_of), 2), np.int32), np.full(rows, -1, np.int32))


@inlined
def _link(rings: _Rings, piece: int, row: int) -> None:
    links, heads = rings.links, rings.heads
    if heads[index(row)] < 0:
        heads[index(row)] = links[index(piece), _PREVIOUS] = piece
    head = heads[index(row)]
    last = links[index(head), _PREVIOUS]
    links[index(last), _NEXT] = links[index(head), _PREVIOUS] = piece
    links[index(piece), _NEXT], links[index(piece), _PREVIOUS] = head, last


@inlined
def _unlink(rings: _Rings, piece: int, row: int) -> None:
    after, before = rings.links[index(piece), _NEXT], rings.links[index(piece), _PREVIOUS]
    rings.links[index(before), _NEXT], rings.links[index(after), _PREVIOUS] = after, before
    rings.heads[index(row)] = after if after != piece else -1


class _Pool(NamedTuple):
    """The arrays that a resplit works in."""

    pieces: Ints  # of two rows
    side: Ints  # a mark on those that go to the first
    sums: Ints  # [3, subsets]

    @classmethod
    def of(cls, state: PackingState) -> Self:
        pieces, side = np.empty((2, min(2 * state.limits[-1], len(state.row_of))), np.int32)
        return cls(pieces, side, np.empty((3, 1 << _HALF), np.int64))


@inlined
def _gather(rings: _Rings, pool: Ints, a: int, b: int, key: int) -> int:
    """Put the pieces of two rows in `pool`, in a random order, and return their number."""
    count = int64(0)
    for second in range(2):
        piece = head = rings.heads[b if second else a]
        while piece >= 0:
            at = below(key, count, count + 1)
            pool[count] = pool[at]
            pool[at], count, piece = piece, count + 1, rings.links[piece, _NEXT]
            if piece == head:
                break
    return count


@inlined
def _subset_sums(pool: Ints, first: int, end: int, sizes: Ints, out: Ints, spare: Ints) -> None:
    """List every subset of `pool[first:end]` as `sum << _HALF | members`, ascending.

    Each piece doubles the list, by a merge. Only the lower half is merged, since the upper holds its complements.
    """
    count, whole, out[0] = 1, 0, 0
    for at in range(first, end):
        extra, plain = (int64(sizes[pool[at], 0]) << _HALF) + (1 << (at - first)), 0
        whole += extra
        for i in range(count):
            spare[index(i)] = out[index(i)]
        for i in range(count):
            without, added = spare[index(plain)], spare[index(i - plain)] + extra
            least, plain = min(without, added), plain + (without < added)
            out[index(i)], out[index(2 * count - 1 - i)] = least, whole - least
        count *= 2


@inlined
def _resplit(state: PackingState, arrays: _Pool, count: int, key: int) -> bool:
    """Mark in `side` a random part of the pool that fits in a row, and whose rest does too. False if none is found.

    The search is along the first dimension, and the others are only checked. Neither side is empty.
    """
    sizes, limits, pool, side, sums = state.sizes, state.limits, arrays.pieces, arrays.side, arrays.sums
    lower, upper, total, limit = sums[0], sums[1], 0, limits[0]
    for at in range(count):
        total += sizes[pool[at], 0]
    searched = 6  # enough pieces that their sums are dense; those before them go to the lighter side
    while searched < 2 * _HALF and count << (searched - 6) < total:
        searched += 1
    first, load, other = max(0, count - searched), 0, 0
    for at in range(first):
        side[at], size = load <= other, sizes[pool[at], 0]
        load, other = load + side[at] * size, other + (1 - side[at]) * size
    middle = (first + count) // 2
    for half in range(2):
        _subset_sums(pool, middle if half else first, count if half else middle, sizes, sums[half], sums[2])
    start = end = 1 << (count - middle)
    seen, members = 0, 0
    # `upper[start:end]` are the subsets that complete `lower[i]`. One pair is drawn from all.
    for i in range(1 << (middle - first)):
        so_far = load + (lower[i] >> _HALF)
        while end > 0 and so_far + (upper[index(end - 1)] >> _HALF) > limit:
            end -= 1
        while start > 0 and so_far + (upper[index(start - 1)] >> _HALF) >= total - limit:
            start -= 1
        if end > start:
            seen += end - start
            drawn = below(key, count + i, seen)
            if drawn < end - start:
                mask = (1 << _HALF) - 1
                members = (lower[i] & mask) | (upper[start + drawn] & mask) << (middle - first)
    for at in range(first, count):
        side[at] = (members >> (at - first)) & 1
    for d in range(len(limits)):
        load, other = 0, 0
        for at in range(count):
            size = sizes[pool[at], d]
            load, other = load + side[at] * size, other + (1 - side[at]) * size
        if max(load, other) > limits[d]:
            return False
    return load > 0 and other > 0


@inlined
def _adopt(state: PackingState, rings: _Rings, pool: _Pool, count: int, a: int, b: int) -> None:
    """Give row `a` the marked pieces of the pool, and `b` the others."""
    rings.heads[a] = rings.heads[b] = -1
    for at in range(count):
        piece, row = int64(pool.pieces[at]), a if pool.side[at] else b
        _move(state, piece, int64(state.row_of[piece]), row)
        _link(rings, piece, row)


@inlined
def _marked_cost(pool: _Pool, count: int, costs: Array) -> float:
    cost = 0.0
    for at in range(count):
        cost += pool.side[at] * costs[pool.pieces[at]]
    return cost


@inlined
def _shed(
    state: PackingState, rings: _Rings, pool: _Pool, costs: Array, own: int, row: int, gap: float, key: int
) -> tuple[float, int]:
    """Move some cost, but less than `gap`, from `own` to `row`. Returns how much, and the tries that this counts for.

    The two rows may do as they are, exchanged whole. Otherwise they are resplit.
    """
    count, both, work = _gather(rings, pool.pieces, own, row, key), 0.0, 0
    for at in range(count):
        pool.side[at], both = state.row_of[pool.pieces[at]] == row, both + costs[pool.pieces[at]]
    theirs = _marked_cost(pool, count, costs)
    moved = both - 2 * theirs
    if not 0 < moved < gap and rings.heads[row] >= 0:
        work = _RESPLIT_WORK + count
        if _resplit(state, pool, count, key):
            marked = _marked_cost(pool, count, costs)
            moved = both - theirs - marked
            if abs(2 * (marked - theirs) - gap) < abs(2 * moved - gap):
                own, row, moved = row, own, marked - theirs
    if not 0 < moved < gap:
        return 0.0, work
    _adopt(state, rings, pool, count, own, row)
    return moved, work


class _Places(NamedTuple):
    """What a descent needs in order to even out cost."""

    counts: Ints  # of the places in each run
    costs: Array  # of each piece
    of_row: Ints
    loads: Array  # the cost at each place
    tolerance: float
    opens_rows: bool


@inlined
def _load_places(places: _Places, run: int, costs: Array, row_of: Ints, rows: int, shard_rows: int) -> float:
    """Add up the cost at each place of a run, and return the goal: a load with which a place is left alone."""
    mean = dearest = 0.0
    for row in range(rows):
        places.of_row[row], places.loads[row] = row // shard_rows % places.counts[run], 0.0
    for piece in range(len(row_of)):
        places.loads[places.of_row[row_of[piece]]] += costs[piece]
        mean, dearest = mean + costs[piece] / places.counts[run], max(dearest, costs[piece])
    return max(mean, dearest) * places.tolerance


@inlined
def _needs_relief(room: Ints, units: Limits, places: _Places | None, bar: float, row: int) -> bool:
    if places is not None:
        return bool(places.loads[index(places.of_row[index(row)])] > bar)
    overflows = False
    for d in range(len(units)):
        overflows |= room[index(row), d] < 0
    return overflows


@kernel
def _descend(
    whole: PackingState,
    runs: Ints,
    places: _Places | None,
    pool: _Pool | None,
    units: Limits,
    rings: _Rings,
    listing: Ints,
    key: int,
) -> None:
    """In each run, move pieces out of the rows that need relief, until none does.

    Without `places`, those are the rows that overflow, and a swap must not add to that. With them, they are the
    rows of the places that are nearer the costliest than the goal, and a move must bring two places closer in cost.
    Resplits are tried if there is a `pool`. Numba compiles only the branches that the arguments leave open.

    A line of `runs` is where its pieces start and end, the rows, the tries and the patience. Its tries become
    those used, negated if the search gave up.
    """
    heads, listed, is_listed, room = rings.heads, listing[0], listing[1], whole.room
    for run in range(len(runs)):
        first, end, rows, tries, patience = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3], runs[run, 4]
        if not rows:
            continue
        state = emptied(whole, first, end, rows)
        row_of = state.row_of
        for row in range(rows):
            heads[row] = -1
        for piece in range(end - first):
            put(state, piece, int64(row_of[piece]))
            _link(rings, piece, int64(row_of[piece]))
        goal = bar = moved = 0.0
        if places is not None:
            costs = places.costs[first:end]
            goal = _load_places(places, run, costs, row_of, rows, state.shard_rows)
        used = stalled = overflow = lowest = count = int64(0)  # `overflow` is counted from that at the start.
        next_kick, next_listing, is_done = patience // _KICKS, tries + 1, False
        while used <= tries and stalled <= patience and not is_done:
            used += 1
            if not count or used > next_listing:  # List the rows that need relief.
                count = 0
                if places is not None:
                    bar, next_listing = goal, used + _LISTING * rows  # The bar falls, and places rise above it.
                    for place in range(places.counts[run]):
                        bar = max(bar, (places.loads[place] + goal) / 2)
                for row in range(rows):
                    is_listed[row] = heads[row] >= 0 and _needs_relief(room, units, places, bar, row)
                    listed[count] = row
                    count += is_listed[row]
                used, is_done = used + rows // 8, not count
                continue
            entry = index(below(key + run, 2 * used, count))
            own = int64(listed[entry])
            piece = int64(heads[index(own)])
            if piece < 0 or not _needs_relief(room, units, places, bar, own):
                count -= 1
                listed[entry], is_listed[index(own)] = listed[index(count)], 0
                continue

            # The partner is any row, any piece, or most often a smaller piece, at any order of distance.
            heads[index(own)], stalled = rings.links[index(piece), _NEXT], stalled + 1  # Its pieces take turns.
            bits = below(key + run, 2 * used + 1, int64(1 << 32))
            scale, share, pieces = bits >> 28, bits & 0xFFFFFFF, end - first
            smaller = piece + 1 + (share * (2 + ((pieces - piece) >> max(scale - 5, 0))) >> 28)
            other = smaller if scale >= 5 else share * pieces >> 28
            swaps = (scale >= 2) & (other < pieces)  # This is left to chance, so arithmetic is quicker than branches.
            row = swaps * row_of[index(swaps * other)] + (1 - swaps) * (share * rows >> 28)
            other = swaps * (other + 1) - 1
            change = _overflow_from(state, units, piece, other, own, row)
            if places is not None:
                here, there = index(places.of_row[index(own)]), index(places.of_row[index(row)])
                gap = places.loads[here] - places.loads[there]
                moved = costs[index(piece)] - swaps * costs[index(swaps * other)]
                helps = (change <= 0) & (moved > 0) & (moved < gap) & (places.opens_rows | (heads[index(row)] >= 0))
                if pool is not None and not helps and scale < 5 and gap > 0:
                    moved, work = _shed(state, rings, pool, costs, own, row, gap, key ^ bits << 31)
                    places.loads[here] -= moved
                    places.loads[there] += moved
                    used, stalled = used + work, (stalled + work) * (moved < goal * _PROGRESS)
                if not helps:
                    continue
            elif row == own:
                continue
            elif change > 0:
                if stalled < next_kick:
                    continue
                next_kick += patience // _KICKS
            if not swap_keys(state.keys, piece, other, own, row):
                continue

            for mover, source, target in ((piece, own, row), (other, row, own)):
                if mover >= 0:
                    _unlink(rings, mover, source)
                    _move(state, mover, source, target)
                    _link(rings, mover, target)
            if not is_listed[index(row)]:
                listed[index(count)], is_listed[index(row)], count = row, 1, count + 1
            overflow += change
            if places is not None:
                places.loads[here] -= moved
                places.loads[there] += moved
                stalled *= pool is not None and moved < goal * _PROGRESS
            elif overflow < lowest:
                lowest, stalled, next_kick = overflow, 0, patience // _KICKS
        runs[run, 3] = used if is_done else -used


def _descent(
    state: PackingState, starts: Ints, effort: list[Ints], places: _Places | None, pool: _Pool | None, key: int
) -> Ints:
    """`effort` is the rows, the tries and the patience of each run. Returns the tries used."""
    runs, rows = np.array([starts[:-1], starts[1:], *effort], np.int64).T.copy(), int(effort[0].max())
    listing = np.empty((2, rows + 1), np.int32)
    _descend(state.with_rows(rows), runs, places, pool, state.units, _Rings.of(state, rows), listing, key)
    return runs[:, 3]


def squeeze(state: PackingState, starts: Ints, rows: Ints, tries: Ints, patience: Ints, key: int) -> Ints:
    """Swap the pieces of each run, all of which are in its first `rows` rows, until none of those overflows.

    Returns the tries that each run used, negated if it gave up: after its `tries` in all, or its `patience` without
    progress. A run with 0 `rows` is left as it is.
    """
    return _descent(state, starts, [rows, tries, patience], None, None, key)


def level(
    state: PackingState,
    starts: Ints,
    shards: Ints,
    places: Ints,
    costs: Array,
    tries: Ints,
    is_tight: bool,
    opens_rows: bool,
) -> None:
    """In each run, move cost from the costliest places to cheaper ones. Its shard `s` is at the place `s % places`.

    A packing that `is_tight` leaves little room for swaps, so it gets resplits too, which are slow and ignore keys.
    Unless the search `opens_rows`, no more rows hold a piece afterwards.
    """
    rows = shards * state.shard_rows
    of_row, loads = np.empty(rows.max(), np.int32), np.empty(rows.max())
    aim = _Places(places, costs, of_row, loads, _EVEN_IF_TIGHT if is_tight else _EVEN, opens_rows)
    _descent(state, starts, [rows, tries, tries // 8], aim, _Pool.of(state) if is_tight else None, 0)


@kernel
def _mix(state: PackingState, rings: _Rings, pool: _Pool, pairings: Ints, key: int) -> None:
    for piece in range(len(state.row_of)):
        _link(rings, int64(piece), int64(state.row_of[piece]))
    for i in range(1, len(pairings), 2):
        a, b, pair_key = int64(pairings[i - 1]), int64(pairings[i]), key ^ (below(key, i, int64(1 << 31)) << 31) ^ i
        if rings.heads[a] >= 0 and rings.heads[b] >= 0:
            count = _gather(rings, pool.pieces, a, b, pair_key)
            if _resplit(state, pool, count, pair_key):
                _adopt(state, rings, pool, count, a, b)


def mix_rows(state: PackingState, rows: int, rounds: int, key: int) -> None:
    """Resplit random pairs of the `rows` rows, each row `rounds` times. This is for pieces without keys."""
    pairings = np.concatenate([permutation(rows, derive(key, turn))[: rows - rows % 2] for turn in range(rounds)])
    _mix(state.with_rows(rows), _Rings.of(state, rows), _Pool.of(state), pairings, key)


@kernel
def _shuffle(whole: PackingState, units: Limits, runs: Ints, ends: Ints, alike: int, key: int) -> None:
    """It asks for memory ahead of need, without which an epoch with keys takes up to two fifths longer."""
    state, last = emptied(whole, int64(0), len(whole.row_of), len(whole.room)), len(whole.row_of) - 1
    for piece in range(last + 1):
        soon = min(piece + 2 * _AHEAD, last)
        expect_key(state.keys, soon, int64(state.row_of[soon]), soon)
        put(state, piece, int64(state.row_of[piece]))
    for run in range(len(runs)):
        for piece in range(runs[run], ends[run] - 1):
            soon, later = piece + _AHEAD, piece + 2 * _AHEAD
            if later < ends[run]:
                later += below(key + run, later, ends[run] - later)
                prefetch(int64(state.row_of.ctypes.data) + 4 * later)
                pair = soon, soon + below(key + run, soon, ends[run] - soon)
                for both in range(4):
                    expect_key(state.keys, pair[both & 1], int64(state.row_of[pair[both >> 1]]), later)
            other = piece + below(key + run, piece, ends[run] - piece)
            own, row = int64(state.row_of[piece]), int64(state.row_of[other])
            fits = row != own and (run < alike or _overflow_from(state, units, piece, other, own, row) <= 0)
            if fits and swap_keys(state.keys, piece, other, own, row):
                _move(state, piece, own, row)
                _move(state, other, row, own)


def shuffle_places(state: PackingState, rows: int, passes: list[Ints], are_alike: bool, key: int) -> None:
    """Shuffle the places of the pieces in each run, but for the swaps that break a limit or repeat a key.

    Each of the `passes` says where its runs start. Those of the first are not checked if their pieces `are_alike`.
    """
    firsts, ends = (np.concatenate([starts[side] for starts in passes]) for side in (slice(-1), slice(1, None)))
    _shuffle(state.with_rows(rows), state.units, firsts, ends, are_alike * (len(passes[0]) - 1), key)
