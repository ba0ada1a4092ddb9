"""A greedy packing for one dimension: the longest piece, then a subset that fills its row as fully as can be."""

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.types import Ints
from infeed.planning.pack.patterns import Patterns, Problem

_WORK = 1 << 29  # sums looked at; a sixteenth of it in rows whose tables outgrow the cache
_CACHED = 1 << 14
_PATTERN_WORK = 1 << 13
_LONGEST = 1 << 22


@kernel
def _complete(sizes: Ints, left: Ints, top: int, room: int, places: int, sums: Ints, last: Ints, used: Ints) -> int:
    """Find the sums up to `room` that the pieces left can make, larger pieces first, until `room` itself is one.

    `last[s]` is the kind that completed the sum `s`, and `used[s]` its pieces and its copies of that kind. `sums`
    lists those found. Returns how many there are. `sums[-1]` counts down the work that is left.
    """
    found = 1
    for kind in range(top, -1, -1):
        size, at = sizes[kind], 0
        sums[-1] -= 1
        if left[kind] == 0 or size > room:
            continue
        while at < found:
            old, new = sums[at], sums[at] + size
            at += 1
            if new <= room and last[new] < 0 and used[old, 0] < places:
                copies = used[old, 1] + 1 if last[old] == kind else 1
                if copies <= left[kind]:
                    last[new], used[new, 0], used[new, 1], sums[found] = kind, used[old, 0] + 1, copies, new
                    found += 1
        sums[-1] -= found
        if last[room] >= 0 or sums[-1] < 0:
            break
    return found


def exact_fill(problem: Problem) -> Patterns | None:
    """None if the work limit is reached first."""
    sizes, left, length = np.ascontiguousarray(problem.sizes[:, 0]), problem.counts.copy(), int(problem.limits[0])
    if length > _LONGEST:
        return None
    sums, last, used = np.zeros(length + 2, np.int64), np.full(length + 1, -1), np.zeros((length + 1, 2), np.int64)
    sums[-1] = _WORK if length <= _CACHED else _WORK // 16
    patterns: list[list[int]] = []
    repeats, top = [], len(sizes) - 1
    while top >= 0:
        sums[-1] -= _PATTERN_WORK
        if sums[-1] < 0:
            return None
        # Most of a long row is taken without a search, which is needed only for the last few pieces.
        copies = max(1, min(left[top], length // sizes[top] - 4, problem.segments - 4))
        pattern, room = [top] * copies, length - copies * int(sizes[top])
        left[top] -= copies
        found = _complete(sizes, left, top, room, problem.segments - copies, sums, last, used) if room else 1
        left[top] += copies
        total = int(sums[:found].max())
        while total:
            pattern.append(int(last[total]))
            total -= int(sizes[pattern[-1]])
        last[sums[:found]] = -1
        kinds, needed = np.unique(pattern, return_counts=True)
        patterns.append(pattern)
        repeats.append(int((left[kinds] // needed).min()))
        left[kinds] -= repeats[-1] * needed
        while top >= 0 and not left[top]:
            top -= 1
    return Patterns(np.concatenate(patterns), np.array([len(p) for p in patterns]), np.array(repeats))
