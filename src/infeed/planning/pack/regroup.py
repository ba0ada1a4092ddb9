"""Moving pieces between rows without adding a row: for fresh company, and for shards of even cost.

Both rest on one move, which pools the pieces of two rows and splits them anew by subset sum. Rows are linked lists
while it runs: `heads[row]` is a row's first piece and `links[piece]` the next, or -1. A piece is a place in `order`.
"""

import numpy as np

from infeed.arrays.kernels import int64, kernel
from infeed.arrays.random import below, derive, permutation
from infeed.arrays.types import Array, Ints

_HALF = 11  # the subset sum searches twice this many pieces at most, and meets in the middle
_EVEN = 1.002  # a step whose costliest shard is within this of the mean is left alone
_PATIENCE = 40  # failed tries in a row, for each shard, after which a step is as even as it gets
_BALANCE_WORK = 1 << 21  # tries in an epoch


@kernel
def _subset_sums(pool: Ints, first: int, end: int, sizes: Ints, out: Ints, spare: Ints) -> int:
    """List every subset of `pool[first:end]` as `sum << _HALF | members`, ascending. Returns how many."""
    count, out[0] = 1, 0
    for at in range(first, end):
        extra, plain, added = (sizes[pool[at], 0] << _HALF) + (1 << (at - first)), 0, 0
        for i in range(count):
            spare[i] = out[i]
        for i in range(2 * count):
            is_plain = plain < count and spare[plain] < spare[added] + extra
            out[i] = spare[plain] if is_plain else spare[added] + extra
            plain, added = plain + is_plain, added + (not is_plain)
        count *= 2
    return count


@kernel
def _resplit(a: int, b: int, heads: Ints, links: Ints, sizes: Ints, limits: Ints, work: Ints, key: int) -> int:
    """Draw a new split of rows `a` and `b`. Returns their number of pieces, or 0 if it breaks a limit.

    `work[0]` then lists the pieces and `work[1]` marks those of one side. The last column of `sizes` is all ones,
    and its limit is the number of segments. The search is along the first column, and the others are checked.
    """
    pool, side, lower, upper = work[0], work[1], work[2], work[3]
    count = total = int64(0)
    for row in range(2):
        piece = heads[b if row else a]
        while piece >= 0:
            at = below(key, count, count + 1)
            pool[count] = pool[at]
            pool[at], total, count, piece = piece, total + sizes[piece, 0], count + 1, links[piece]
    searched = 6  # enough pieces that their sums are dense; those before them go to the lighter side
    while searched < 2 * _HALF and count << (searched - 6) < total:
        searched += 1
    first, load, other = max(0, count - searched), 0, 0
    for at in range(first):
        side[at] = load <= other
        load, other = load + side[at] * sizes[pool[at], 0], other + (1 - side[at]) * sizes[pool[at], 0]
    middle = (first + count) // 2
    lows = _subset_sums(pool, first, middle, sizes, lower, work[4])
    start = end = _subset_sums(pool, middle, count, sizes, upper, work[4])
    seen, members = 0, 0
    for i in range(lows):  # upper[start:end] are the subsets that complete lower[i]; one pair is drawn from all
        so_far = load + (lower[i] >> _HALF)
        while end > 0 and so_far + (upper[end - 1] >> _HALF) > limits[0]:
            end -= 1
        while start > 0 and so_far + (upper[start - 1] >> _HALF) >= total - limits[0]:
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
            load, other = load + side[at] * sizes[pool[at], d], other + (1 - side[at]) * sizes[pool[at], d]
        if max(load, other) > limits[d]:
            return 0
    return count if load and other else 0


@kernel
def _adopt(a: int, b: int, heads: Ints, links: Ints, work: Ints, count: int) -> None:
    """Give row `a` the marked pieces of the last split, and `b` the others."""
    heads[a] = heads[b] = -1
    for at in range(count):
        row = a if work[1, at] else b
        links[work[0, at]], heads[row] = heads[row], work[0, at]


@kernel
def _mix(rows: Ints, heads: Ints, links: Ints, sizes: Ints, limits: Ints, work: Ints, key: int) -> None:
    for i in range(1, len(rows), 2):
        a, b = rows[i - 1], rows[i]
        if heads[a] >= 0 and heads[b] >= 0:
            count = _resplit(a, b, heads, links, sizes, limits, work, key ^ (below(key, i, int64(1 << 31)) << 31) ^ i)
            if count:
                _adopt(a, b, heads, links, work, count)


@kernel
def _balance(
    row_costs: Array,
    loads: Array,
    costs: Array,
    heads: Ints,
    links: Ints,
    sizes: Ints,
    limits: Ints,
    work: Ints,
    tries: int,
    key: int,
) -> None:
    """Even out each step of `row_costs`, `[steps, shards, rows]`, by exchanging rows and by splitting them anew."""
    steps, shards, rows = row_costs.shape
    draw = int64(0)
    for step in range(steps):
        own, mean = row_costs[step], 0.0
        for s in range(shards):
            loads[s] = 0
            for r in range(rows):
                loads[s] += own[s, r]
            mean += loads[s] / shards
        s, threshold, turns, failed = 0, 0.0, 0, 0
        for _ in range(tries):
            while turns == 0:  # Move on to the next shard that is nearer the costliest than the mean.
                s = (s + 1) % shards
                if s == 1:
                    threshold = mean
                    for t in range(shards):
                        threshold = max(threshold, (loads[t] + mean) / 2)
                    if 2 * threshold - mean <= mean * _EVEN:
                        turns = -1
                if turns == 0 and loads[s] >= threshold:
                    turns = 8
            if turns < 0 or failed > _PATIENCE * shards:
                break
            turns, draw, failed = turns - 1, draw + 4, failed + 1
            t, i, j = below(key, draw, shards), below(key, draw + 1, rows), below(key, draw + 2, rows)
            a, b, gap = (step * shards + s) * rows + i, (step * shards + t) * rows + j, loads[s] - loads[t]
            moved = own[s, i] - own[t, j]
            if 0 < moved < gap:
                heads[a], heads[b] = heads[b], heads[a]
            elif gap > 0 and heads[a] >= 0 and heads[b] >= 0:
                count = _resplit(
                    a, b, heads, links, sizes, limits, work, key ^ (below(key, draw + 3, int64(1 << 31)) << 31)
                )
                marked = 0.0
                for at in range(count):
                    marked += work[1, at] * costs[work[0, at]]
                moved, mirrored = own[s, i] - marked, marked - own[t, j]
                if abs(2 * mirrored - gap) < abs(2 * moved - gap):
                    a, b, moved = b, a, mirrored
                if count == 0 or not 0 < moved < gap:
                    continue
                _adopt(a, b, heads, links, work, count)
            else:
                continue
            own[s, i], own[t, j] = own[s, i] - moved, own[t, j] + moved
            loads[s], loads[t], failed = loads[s] - moved, loads[t] + moved, 0


@kernel
def _flatten(heads: Ints, links: Ints, places: Ints, starts: Ints) -> None:
    at = 0
    for row in range(len(heads)):
        piece = heads[row]
        while piece >= 0:
            places[at], piece, at = piece, links[piece], at + 1
        starts[row + 1] = at


class Regrouping:
    """Rows, given by their `starts` among pieces of these `sizes`, open to change."""

    def __init__(self, starts: Ints, sizes: Ints, limits: Ints, segments: int) -> None:
        tightest_first = np.argsort(-sizes.sum(axis=0) / limits, kind="stable")
        self._sizes = np.ones((len(sizes), len(limits) + 1), np.int64)
        self._sizes[:, :-1] = sizes[:, tightest_first]
        self._limits = np.append(limits[tightest_first], segments)
        real = np.diff(starts) > 0
        self._heads, self._links = np.where(real, starts[:-1], -1).astype(np.int64), np.arange(1, len(sizes) + 1)
        self._links[starts[1:][real] - 1] = -1
        self._work = np.zeros((5, max(1 << _HALF, 2 * min(segments, len(sizes))) + 1), np.int64)

    def mix(self, rounds: int, key: int) -> None:
        """Split random pairs of rows anew, each row `rounds` times."""
        for turn in range(rounds):
            rows = permutation(len(self._heads), derive(key, "pairs", turn)).astype(np.int64)
            _mix(rows, self._heads, self._links, self._sizes, self._limits, self._work, derive(key, turn))

    def balance(self, costs: Array, shards: int, rows: int, key: int) -> None:
        """Even out the `costs` of the pieces among the shards of each step."""
        places, starts = self.finish()
        row_costs = np.diff(np.append(0.0, np.cumsum(costs[places]))[starts]).reshape(-1, shards, rows)
        tries = shards * min(400, max(4 * rows, _BALANCE_WORK // (len(row_costs) * shards)))
        lists = self._heads, self._links, self._sizes, self._limits, self._work
        _balance(row_costs, np.zeros(shards), costs, *lists, tries, key)

    def finish(self) -> tuple[Ints, Ints]:
        """The pieces, row after row, and where each row starts."""
        places, starts = np.empty(len(self._links), np.int32), np.zeros(len(self._heads) + 1, np.int32)
        _flatten(self._heads, self._links, places, starts)
        return places, starts
