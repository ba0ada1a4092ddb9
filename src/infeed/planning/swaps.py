"""The search that moves pieces between rows: to save rows, to even out cost, and to bring new row-mates together.

It has two moves. A *swap* exchanges two pieces, or hands one over. A *resplit* pools the pieces of two rows and divides
them anew by subset sum, which finds exchanges between rows that are too full for any swap. `squeeze` and `level` run
one descent over those moves, with different aims. `mix_rows` and `shuffle_places` make them at random.

Every limit on the work is a count of tries, never a time, so all ranks get the same result.
"""

from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.kernels import index, inlined, int64, kernel
from infeed.arrays.random import below
from infeed.arrays.types import Array, Ints

LOOKS = 32  # at rows that might take a piece
_UNIT = 1 << 31  # an overflow of one whole row
_KICKS = 32  # swaps for the worse, to leave a dead end, before `squeeze` gives up
_HALF = 11  # A resplit searches twice this many pieces at most, and meets in the middle.
_RESPLITS = 4  # One try in this many is a resplit, where those are allowed.
_RESPLIT_WORK = 32  # the tries that a resplit counts for, beside one for each of its pieces
_NEXT, _PREVIOUS = 0, 1
_NO_KEYS = np.zeros(0, np.int64)


@kernel
def slots_for_keys(count: int) -> int:
    """How long `PackingState.key_set` is for so many keys."""
    slots = 4
    while slots < 2 * count:
        slots *= 2
    return slots


class PackingState(NamedTuple):
    """Pieces, and the rows that they are in. `squeeze` and `level` want the pieces largest first."""

    sizes: Ints  # int32 [pieces, k + 1]. The last column is all ones, and its limit is the number of segments.
    costs: Array  # of each piece; only `level` reads them
    keys: Ints  # A shard holds none of these twice. Empty if there are none.
    row_of: Ints  # int32; -1 while a piece has no row
    links: Ints  # int32 [pieces, 2]: during a search, the next and the previous piece in a ring of the row's pieces
    key_set: Ints  # which shards hold which keys: a hash set with linear probing, in which a free slot is 0
    limits: Ints  # [k + 1]
    units: Ints  # what a cell of overflow counts for, along each dimension
    shard_rows: int  # Row `r` belongs to the shard `r // shard_rows`.
    room: Ints  # [rows, k + 1]: what each row has left, which is negative if it overflows
    heads: Ints  # int32 [rows]: during a search, a piece of each row's ring, or -1
    scratch: Ints  # int32 [3, rows], for the descent
    pool: Ints  # int32 [2, pieces that two rows can hold], for a resplit: the pieces, and a mark on those of one side
    sums: Ints  # [3, subsets], for a resplit

    @classmethod
    def of(
        cls, sizes: Ints, size_classes: Ints, limits: Ints, segments: int, shard_rows: int = 1, keys: Ints = _NO_KEYS
    ) -> Self:
        """Pieces of these `size_classes`, which have these `sizes`. There are no rows until `with_rows`."""
        count, table = len(size_classes), np.ones((len(sizes), len(limits) + 1), np.int32)
        tightest_first = np.arange(len(limits))  # A resplit searches along the first dimension.
        if len(limits) > 1:
            tightest_first = np.argsort(
                -(np.bincount(size_classes, minlength=len(sizes)) @ sizes) / limits, kind="stable"
            )
        table[:, :-1] = sizes[:, tightest_first]
        limits, no_rows = np.array([*limits[tightest_first], segments], np.int64), np.empty((3, 0), np.int32)
        return cls(
            sizes=table.take(size_classes, axis=0),
            costs=np.empty(0),
            keys=keys,
            row_of=np.empty(count, np.int32),
            links=np.empty((count, 2), np.int32),
            key_set=np.empty(slots_for_keys(len(keys)) if len(keys) else 0, np.int64),
            limits=limits,
            units=_UNIT // limits,
            shard_rows=shard_rows,
            room=np.empty((0, len(limits)), np.int64),
            heads=no_rows[0],
            scratch=no_rows,
            pool=np.empty((2, min(2 * segments, count)), np.int32),
            sums=np.empty((3, 1 << _HALF), np.int64),
        )

    def with_rows(self, rows: int) -> Self:
        """With space for so many rows, which `reset` must clear."""
        room, numbers = np.empty((rows, len(self.limits)), np.int64), np.empty((4, rows), np.int32)
        return self._replace(room=room, heads=numbers[0], scratch=numbers[1:])


class Leeway(NamedTuple):
    """What `level` may do."""

    tolerance: float  # Places that cost no more than this times their mean are left alone.
    opens_rows: bool  # whether more rows may hold a piece afterwards
    resplits: bool  # whether to try these as well as swaps. They are slow, and only very full rows need them.


@kernel
def part_of(whole: PackingState, first: int, end: int) -> PackingState:
    """The state of a run of the pieces. All such parts use the same rows, one after another."""
    return PackingState(
        whole.sizes[first:end],
        whole.costs[first:end],
        whole.keys[first:end],
        whole.row_of[first:end],
        whole.links[first:end],
        whole.key_set[: slots_for_keys(end - first)],
        whole.limits,
        whole.units,
        whole.shard_rows,
        whole.room,
        whole.heads,
        whole.scratch,
        whole.pool,
        whole.sums,
    )


@inlined
def _entry(state: PackingState, piece: int, row: int) -> int:
    """What stands in the key set if the shard of `row` holds the key of `piece`."""
    return int64((row // state.shard_rows + 1) << 32 | state.keys[piece])


@inlined
def _home(key_set: Ints, entry: int) -> int:
    mixed = np.uint64(entry) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return int64(mixed >> np.uint64(32)) & (len(key_set) - 1)


@inlined
def _slot(key_set: Ints, entry: int) -> int:
    """Where `entry` is, or else where it would go."""
    at = _home(key_set, entry)
    while key_set[at] and key_set[at] != entry:
        at = (at + 1) & (len(key_set) - 1)
    return at


@kernel
def _remove(key_set: Ints, entry: int) -> None:
    """Later entries move back into the gap, if their search passes it."""
    gap, mask = _slot(key_set, entry), len(key_set) - 1
    at = (gap + 1) & mask
    while key_set[at]:
        if (at - _home(key_set, key_set[at])) & mask >= (at - gap) & mask:
            key_set[gap], gap = key_set[at], at
        at = (at + 1) & mask
    key_set[gap] = 0


@inlined
def clashes(state: PackingState, piece: int, row: int) -> bool:
    """Whether the shard of `row` holds the key of `piece`."""
    return len(state.keys) > 0 and bool(state.key_set[_slot(state.key_set, _entry(state, piece, row))] != 0)


@inlined
def free_share(state: PackingState, row: int) -> float:
    """The largest share of every limit that is sure to fit in `row`."""
    free = 1.0 if state.room[index(row), len(state.limits) - 1] > 0 else -1.0
    for d in range(len(state.limits) - 1):
        free = min(free, state.room[index(row), d] / state.limits[d])
    return free


@inlined
def move(state: PackingState, piece: int, row: int) -> None:
    """Take a piece from its row, if it has one, to `row`, unless that is -1."""
    old, state.row_of[index(piece)] = int64(state.row_of[index(piece)]), row
    for d in range(len(state.limits)):
        if old >= 0:
            state.room[index(old), d] += state.sizes[index(piece), d]
        if row >= 0:
            state.room[index(row), d] -= state.sizes[index(piece), d]
    if len(state.keys) and old >= 0:
        _remove(state.key_set, _entry(state, piece, old))
    if len(state.keys) and row >= 0:
        entry = _entry(state, piece, row)
        state.key_set[_slot(state.key_set, entry)] = entry


@kernel
def reset(state: PackingState, rows: int, row_of: Ints) -> None:
    """Empty so many rows, and put the pieces in `row_of`, if that has any entries."""
    for row in range(rows):
        for d in range(len(state.limits)):
            state.room[row, d] = state.limits[d]
    for slot in range(len(state.key_set)):
        state.key_set[slot] = 0
    for piece in range(len(state.row_of)):
        state.row_of[piece] = -1
        if len(row_of):
            move(state, piece, int64(row_of[piece]))


@inlined
def _link(state: PackingState, piece: int) -> None:
    """Add a piece to the ring of its row."""
    links, row = state.links, index(state.row_of[index(piece)])
    if state.heads[row] < 0:
        state.heads[row] = links[index(piece), _PREVIOUS] = piece
    head = state.heads[row]
    last = links[index(head), _PREVIOUS]
    links[index(last), _NEXT] = links[index(head), _PREVIOUS] = piece
    links[index(piece), _NEXT], links[index(piece), _PREVIOUS] = head, last


@inlined
def _unlink(state: PackingState, piece: int, row: int) -> None:
    after, before = state.links[index(piece), _NEXT], state.links[index(piece), _PREVIOUS]
    state.links[index(before), _NEXT], state.links[index(after), _PREVIOUS] = after, before
    state.heads[index(row)] = after if after != piece else -1


@kernel
def _link_all(state: PackingState, rows: int) -> None:
    for row in range(rows):
        state.heads[row] = -1
    for piece in range(len(state.row_of)):
        _link(state, piece)


@inlined
def _overflow_from(state: PackingState, piece: int, other: int, own: int, row: int) -> int:
    """By how much the overflow would grow if `piece` went from `own` to `row` and `other`, unless -1, came back."""
    change = 0
    for d in range(len(state.limits)):
        moved = state.sizes[index(piece), d] - (state.sizes[index(other), d] if other >= 0 else 0)
        here, there = state.room[index(own), d], state.room[index(row), d]
        change += state.units[d] * (min(0, here) + min(0, there) - min(0, here + moved) - min(0, there - moved))
    return change


@inlined
def _swap(state: PackingState, piece: int, other: int, own: int, row: int) -> bool:
    """Make that exchange, unless a shard would then hold a key twice."""
    safe = not len(state.keys) or own // state.shard_rows == row // state.shard_rows
    safe = safe or (other >= 0 and state.keys[other] == state.keys[piece])
    if not safe and (clashes(state, piece, row) or (other >= 0 and clashes(state, other, own))):
        return False
    move(state, piece, int64(-1))
    if other >= 0:
        move(state, other, own)
    move(state, piece, row)
    return True


@kernel
def _gather(state: PackingState, a: int, b: int, key: int) -> int:
    """Put the pieces of two rows in the pool, in a random order, and return their number."""
    pool, count = state.pool[0], int64(0)
    for row in (a, b):
        piece = head = state.heads[row]
        while piece >= 0:
            at = index(below(key, count, count + 1))
            pool[index(count)] = pool[at]
            pool[at], count, piece = piece, count + 1, state.links[index(piece), _NEXT]
            if piece == head:
                break
    return count


@kernel
def _subset_sums(pool: Ints, first: int, end: int, sizes: Ints, out: Ints, spare: Ints) -> int:
    """List every subset of `pool[first:end]` as `sum << _HALF | members`, ascending. Returns how many."""
    count, out[0] = 1, 0
    for at in range(first, end):
        extra, plain, added = (int64(sizes[pool[at], 0]) << _HALF) + (1 << (at - first)), 0, 0
        for i in range(count):
            spare[i] = out[i]
        for i in range(2 * count):
            is_plain = plain < count and spare[index(plain)] < spare[index(added)] + extra
            out[i] = spare[index(plain)] if is_plain else spare[index(added)] + extra
            plain, added = plain + is_plain, added + (not is_plain)
        count *= 2
    return count


@kernel
def _resplit(state: PackingState, count: int, key: int) -> bool:
    """Mark a random part of the pool that fits in a row, and whose rest does too. False if none is found.

    The search is along the first dimension, and the others are only checked. Neither side is empty.
    """
    pool, side, lower, upper, sizes = state.pool[0], state.pool[1], state.sums[0], state.sums[1], state.sizes
    total, limit = 0, state.limits[0]
    for at in range(count):
        total += sizes[index(pool[at]), 0]
    searched = 6  # enough pieces that their sums are dense; those before them go to the lighter side
    while searched < 2 * _HALF and count << (searched - 6) < total:
        searched += 1
    first, load, other = max(0, count - searched), 0, 0
    for at in range(first):
        side[at], size = load <= other, sizes[index(pool[at]), 0]
        load, other = load + side[at] * size, other + (1 - side[at]) * size
    middle = (first + count) // 2
    lows = _subset_sums(pool, first, middle, sizes, lower, state.sums[2])
    start = end = _subset_sums(pool, middle, count, sizes, upper, state.sums[2])
    seen, members = 0, 0
    for i in range(lows):  # upper[start:end] are the subsets that complete lower[i]; one pair is drawn from all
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
    for d in range(len(state.limits)):
        load, other = 0, 0
        for at in range(count):
            size = sizes[index(pool[at]), d]
            load, other = load + side[at] * size, other + (1 - side[at]) * size
        if max(load, other) > state.limits[d]:
            return False
    return load > 0 and other > 0


@kernel
def _adopt(state: PackingState, a: int, b: int, count: int) -> None:
    """Give row `a` the marked pieces of the pool, and `b` the others. This is for pieces without keys."""
    state.heads[a] = state.heads[b] = -1
    for d in range(len(state.limits)):
        state.room[a, d] = state.room[b, d] = state.limits[d]
    for at in range(count):
        piece, row = int64(state.pool[0, at]), a if state.pool[1, at] else b
        state.row_of[index(piece)] = row
        for d in range(len(state.limits)):
            state.room[index(row), d] -= state.sizes[index(piece), d]
        _link(state, piece)


@kernel
def _shift_cost(state: PackingState, a: int, b: int, gap: float, key: int) -> tuple[float, int]:
    """Move less than `gap` of cost from row `a` to `b`, by exchanging them whole or else by a resplit.

    Returns the cost that moved, and the number of their pieces.
    """
    count, pool, side, own, other = _gather(state, a, b, key), state.pool[0], state.pool[1], 0.0, 0.0
    for at in range(count):
        side[at], cost = state.row_of[index(pool[at])] == b, state.costs[index(pool[at])]
        own, other = own + (1 - side[at]) * cost, other + side[at] * cost
    moved = own - other
    if not 0 < moved < gap:
        if state.heads[b] < 0 or not _resplit(state, count, key):
            return 0.0, count
        marked = 0.0
        for at in range(count):
            marked += side[at] * state.costs[index(pool[at])]
        moved, mirrored = own - marked, marked - other
        if abs(2 * mirrored - gap) < abs(2 * moved - gap):
            a, b, moved = b, a, mirrored
    if not 0 < moved < gap:
        return 0.0, count
    _adopt(state, a, b, count)
    return moved, count


@inlined
def _partner(state: PackingState, piece: int, rows: int, bits: int) -> tuple[int, int]:
    """A piece to swap with and its row, or -1 and any row. It is mostly a smaller one, at any order of distance."""
    count, scale, share = len(state.row_of), bits >> 28, bits & 0xFFFFFFF
    other = share * count >> 28 if scale < 5 else piece + 1 + (share * (2 + ((count - piece) >> (scale - 5))) >> 28)
    return (-1, share * rows >> 28) if scale < 2 or other >= count else (other, int64(state.row_of[index(other)]))


@inlined
def _needs_relief(state: PackingState, row: int, loads: Array, bar: float) -> bool:
    if len(loads):
        return bool(loads[index(state.scratch[2, index(row)])] > bar and state.heads[index(row)] >= 0)
    overflows = False
    for d in range(len(state.limits)):
        overflows |= state.room[index(row), d] < 0
    return overflows


@kernel
def _descend(
    state: PackingState, rows: int, loads: Array, goal: float, leeway: Leeway, tries: int, patience: int, key: int
) -> int:
    """Move pieces out of the rows that need relief, until none does.

    Without `loads`, those are the rows that overflow, and a swap must not add to the overflow. With them, they are the
    rows of the places that are nearer the costliest than the `goal`, and a move must bring two places closer in cost.
    Returns the tries used, negated on giving up: after `tries` in all, or `patience` without progress.
    """
    listed, is_listed, place_of = state.scratch[0], state.scratch[1], state.scratch[2]
    used = stalled = overflow = lowest = count = int64(0)  # `overflow` is counted from that at the start
    next_kick, bar = patience // _KICKS, 0.0
    _link_all(state, rows)
    while used <= tries and stalled <= patience:
        if not count:
            bar = goal
            for load in loads:
                bar = max(bar, (load + goal) / 2)
            for row in range(rows):
                is_listed[row] = _needs_relief(state, row, loads, bar)
                listed[count] = row
                count += is_listed[row]
            used += rows // 8 + 1
            if not count:
                return used
        used += 1
        entry = index(below(key, 2 * used, count))
        own = int64(listed[entry])
        if not _needs_relief(state, own, loads, bar):
            count -= 1
            listed[entry], is_listed[index(own)] = listed[index(count)], 0
            continue
        piece, bits, stalled = int64(state.heads[index(own)]), below(key, 2 * used + 1, int64(1 << 32)), stalled + 1
        state.heads[index(own)] = state.links[index(piece), _NEXT]  # A row's pieces take turns.
        if leeway.resplits and not len(state.keys) and bits % _RESPLITS == 0:
            row = (bits >> 4) * rows >> 28
            here, there = index(place_of[index(own)]), index(place_of[index(row)])
            if loads[here] > loads[there]:
                moved, pooled = _shift_cost(state, own, row, loads[here] - loads[there], key ^ bits << 31)
                loads[here], loads[there] = loads[here] - moved, loads[there] + moved
                used, stalled = used + _RESPLIT_WORK + pooled, 0 if moved else stalled + _RESPLIT_WORK + pooled
            continue
        other, row = _partner(state, piece, rows, bits)
        if row == own:
            continue
        change, moved, here, there = _overflow_from(state, piece, other, own, row), 0.0, index(0), index(0)
        if len(loads):
            here, there = index(place_of[index(own)]), index(place_of[index(row)])
            moved = state.costs[index(piece)] - (state.costs[index(other)] if other >= 0 else 0.0)
            may_enter = change <= 0 and (leeway.opens_rows or state.heads[index(row)] >= 0)
            if not (may_enter and 0 < moved < loads[here] - loads[there]):
                continue
        elif change > 0:
            if stalled < next_kick:
                continue
            next_kick += patience // _KICKS
        if not _swap(state, piece, other, own, row):
            continue
        _unlink(state, piece, own)
        if other >= 0:
            _unlink(state, other, row)
            _link(state, other)
        _link(state, piece)
        if not is_listed[index(row)]:
            listed[index(count)], is_listed[index(row)], count = row, 1, count + 1
        overflow += change
        if len(loads):
            loads[here], loads[there], stalled = loads[here] - moved, loads[there] + moved, 0
        elif overflow < lowest:
            lowest, stalled, next_kick = overflow, 0, patience // _KICKS
    return -used


@kernel
def squeeze(state: PackingState, rows: int, tries: int, patience: int, key: int) -> int:
    """Crowd all pieces into the first `rows` rows, and swap them until none overflows.

    Returns the tries used, negated on giving up: after `tries` in all, or `patience` without progress.
    """
    for piece in range(len(state.row_of)):
        if not 0 <= state.row_of[piece] < rows:
            best = int64(-1)
            for look in range(LOOKS):
                row = below(key ^ piece, look, rows)
                if not clashes(state, piece, row) and (best < 0 or free_share(state, row) > free_share(state, best)):
                    best = row
            if best < 0:
                return -1
            move(state, piece, best)
    return _descend(state, rows, state.costs[:0], 0.0, Leeway(1.0, True, False), tries, patience, key)


@kernel
def level(state: PackingState, rows: int, loads: Array, leeway: Leeway, tries: int, patience: int) -> None:
    """Move cost from the costliest places to cheaper ones. Shard `s` is at the place `s % len(loads)`."""
    place_of, mean, dearest = state.scratch[2], 0.0, 0.0
    for row in range(rows):
        place_of[row] = row // state.shard_rows % len(loads)
    for place in range(len(loads)):
        loads[place] = 0.0
    for piece in range(len(state.row_of)):
        loads[place_of[state.row_of[piece]]] += state.costs[piece]
        mean, dearest = mean + state.costs[piece] / len(loads), max(dearest, state.costs[piece])
    _descend(
        state, rows, loads, max(mean, dearest) * leeway.tolerance, leeway, tries, patience, int64(len(state.row_of))
    )


@kernel
def mix_rows(state: PackingState, starts: Ints, pairings: Ints, key: int) -> None:
    """Start from rows that are these runs of the pieces. Resplit each two rows that are neighbours in `pairings`."""
    for row in range(len(starts) - 1):
        for piece in range(starts[row], starts[row + 1]):
            state.row_of[piece] = row
    _link_all(state, len(starts) - 1)
    for i in range(1, len(pairings), 2):
        a, b, pair_key = int64(pairings[i - 1]), int64(pairings[i]), key ^ (below(key, i, int64(1 << 31)) << 31) ^ i
        if state.heads[a] >= 0 and state.heads[b] >= 0:
            count = _gather(state, a, b, pair_key)
            if _resplit(state, count, pair_key):
                _adopt(state, a, b, count)


@kernel
def shuffle_places(state: PackingState, runs: Ints, key: int, alike: bool) -> None:
    """Shuffle the places of the pieces in each run, but for the swaps that break a limit or repeat a key.

    Pieces that are `alike` break no limit by changing places.
    """
    for run in range(len(runs) - 1):
        for piece in range(runs[run], runs[run + 1] - 1):
            other = piece + below(key, piece, runs[run + 1] - piece)
            own, row = int64(state.row_of[piece]), int64(state.row_of[other])
            if row != own and (alike or _overflow_from(state, piece, other, own, row) <= 0):
                _swap(state, piece, other, own, row)
