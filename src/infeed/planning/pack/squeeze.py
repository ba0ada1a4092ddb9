"""Local search for any number of dimensions: take rows away, then swap pieces until nothing overflows."""

import numpy as np

from infeed.arrays.kernels import int64, kernel
from infeed.arrays.random import below, derive, permutation
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.planning.pack.patterns import Patterns, Problem

_WORK = 40_000_000  # swaps tried in all
_WORK_PER_PIECE = 10_000
_BLANKS = 2  # free places in each row; to swap a piece with one is to move it
_KICKS = 32  # swaps for the worse, to leave a dead end, before giving up
_UNIT = 1 << 31  # an overflow of one whole row


@kernel
def _repair(
    sizes: Ints,  # [pieces, dimensions], ascending
    rows: Ints,  # of each piece
    starts: Ints,  # `members[starts[r] : starts[r + 1]]` are the pieces of row `r`
    members: Ints,
    places: Ints,  # of each piece in `members`
    excess: Ints,  # [rows, dimensions]: load - limit
    crowded: Ints,  # lists the rows that may overflow; at first, all
    is_listed: Ints,  # for each row
    weights: Ints,  # of an overflow along each dimension
    tries: int,
    patience: int,
    key: int,
) -> int:
    """Swap pieces out of overflowing rows whenever the total overflow does not grow.

    Returns the tries used: negated on giving up, after `tries` in all or `patience` without progress.
    """
    (count, dims), listed = sizes.shape, len(excess)
    used = stalled = level = lowest = 0  # `level` follows the total overflow
    next_kick = patience // _KICKS
    while listed:
        used, stalled = used + 1, stalled + 1
        if used > tries or stalled > patience:
            return -used
        entry = below(key, 3 * used, listed)
        a, overflows = crowded[entry], False
        for d in range(dims):
            overflows |= excess[a, d] > 0
        if not overflows:
            listed -= 1
            crowded[entry], is_listed[a], stalled = crowded[listed], 0, stalled - 1
            continue
        draw = below(key, 3 * used + 1, int64(1 << 32))
        i = members[starts[a] + ((draw & 0xFFFFFF) * (starts[a + 1] - starts[a]) >> 24)]
        # The partner is any piece, or one somewhat smaller, at a distance of any order of magnitude.
        scale = draw >> 28
        j = below(key, 3 * used + 2, count) if scale < 4 else i - below(key, 3 * used + 2, 2 + (i >> (scale - 4)))
        if j < 0 or rows[j] == a:
            continue
        b, change = rows[j], 0
        for d in range(dims):
            moved = sizes[i, d] - sizes[j, d]
            after = max(0, excess[a, d] - moved) + max(0, excess[b, d] + moved)
            change += weights[d] * (after - max(0, excess[a, d]) - max(0, excess[b, d]))
        if change > 0:
            if stalled < next_kick:
                continue
            next_kick += patience // _KICKS
        for d in range(dims):
            excess[a, d] -= sizes[i, d] - sizes[j, d]
            excess[b, d] += sizes[i, d] - sizes[j, d]
        members[places[i]], members[places[j]] = j, i
        rows[i], rows[j], places[i], places[j] = b, a, places[j], places[i]
        if not is_listed[b]:
            crowded[listed], is_listed[b], listed = b, 1, listed + 1
        level += change
        if level < lowest:
            lowest, stalled, next_kick = level, 0, patience // _KICKS
    return used


def _attempt(problem: Problem, kinds: Ints, rows: Ints, target: int, tries: int, key: int) -> tuple[Ints | None, int]:
    """Try to put the pieces, of these `kinds` and now in these `rows`, in `target` rows. Also gives the work done."""
    loads = np.bincount(rows, (problem.sizes / problem.limits).sum(axis=1)[kinds])
    rows = np.argsort(np.argsort(-loads, kind="stable"))[rows]  # fullest first
    homeless = np.flatnonzero(rows >= target)
    rows[homeless] = target - 1 - permutation(len(homeless), key) % target
    blanks = _BLANKS * target
    rows = np.append(np.arange(blanks) % target, rows)
    sizes = np.zeros((len(rows), len(problem.limits) + 1), np.int64)
    sizes[blanks:, :-1], sizes[blanks:, -1] = problem.sizes[kinds], 1
    starts, members = starts_of(np.bincount(rows)), np.argsort(rows, kind="stable")
    limits, patience = np.append(problem.limits, problem.segments), 20_000 + 20 * len(kinds)
    excess = np.add.reduceat(sizes[members], starts[:-1]) - limits
    arrangement = (
        sizes,
        rows,
        starts,
        members,
        np.argsort(members),
        excess,
        np.arange(target),
        np.ones(target, np.int64),
    )
    used = _repair(*arrangement, _UNIT // limits, tries, patience, key)
    return rows[blanks:] if used > 0 else None, abs(used) + 8 * len(rows)


def squeeze(problem: Problem, start: Patterns, goal: int, *, briefly: bool = False) -> Patterns:
    """Fewer rows than `start` if a bounded search finds them, and no fewer than `goal`."""
    each = start.select(np.repeat(np.arange(len(start.repeats)), start.repeats), np.ones(start.rows, np.int64))
    order = np.argsort(each.kinds, kind="stable")
    kinds, rows = each.kinds[order], np.repeat(np.arange(start.rows), each.lengths)[order]
    best, stride = start.rows, start.rows
    work, failures = min(_WORK, _WORK_PER_PIECE * (20 + len(kinds))) // (8 if briefly else 1), 0
    while best > goal and work > 0 and failures < 2 + 1000 // len(kinds):
        stride = max(1, min(stride, (best - goal + 1) // 2))
        found, done = _attempt(problem, kinds, rows, best - stride, work, derive("squeeze", work))
        work -= done
        if found is None:
            stride, failures = stride // 3, failures + (stride == 1)
        else:
            rows, best = found, best - stride
    if best == start.rows:
        return start
    lengths = np.bincount(rows)
    lengths = lengths[lengths > 0]
    return Patterns(kinds[np.argsort(rows, kind="stable")], lengths, np.ones_like(lengths))
