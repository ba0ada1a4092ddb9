"""Best fit decreasing, on groups of like rows. Its time depends on the number of kinds, not of examples."""

import heapq
from typing import Any

import numpy as np

from infeed.planning.pack.patterns import Patterns, Problem

_SCALE = 1 << 30


def best_fit_decreasing(problem: Problem) -> Patterns:
    """Put each piece, largest first, in the row with the least room that takes it.

    With several dimensions, a piece counts as its largest share of any limit, which is safe along all of them.
    """
    if len(problem.limits) == 1:
        sizes, length = problem.sizes[:, 0], int(problem.limits[0])
    else:
        sizes, length = (-(-problem.sizes * _SCALE // problem.limits)).max(axis=1), _SCALE
    # A group is (-room, serial, rows, places left, contents); contents are linked: (earlier, kind, copies).
    # Sizes only fall, so groups that become able have less room than all that are, and these form a stack.
    able: list[tuple[int, int, int, int, Any]] = []
    waiting: list[tuple[int, int, int, int, Any]] = []  # a heap, most room first
    serial = 0
    order = np.argsort(-sizes, kind="stable")
    for kind, size, left in zip(order.tolist(), sizes[order].tolist(), problem.counts[order].tolist(), strict=True):
        while waiting and -waiting[0][0] >= size:
            able.append(heapq.heappop(waiting))
        while left:
            is_new = not able
            minus_room, _, rows, places, contents = (-length, 0, left, problem.segments, None) if is_new else able.pop()
            copies = min(-minus_room // size, places, left)
            filled = min(rows, left // copies)
            left -= filled * copies
            if filled < rows and not is_new:
                able.append((minus_room, 0, rows - filled, places, contents))
            serial += 1
            room = -minus_room - copies * size if copies < places else 0
            group = (-room, serial, filled, places - copies, (contents, kind, copies))
            able.append(group) if room >= size else heapq.heappush(waiting, group)

    entries, lengths = [], []
    for *_, places, contents in able + waiting:
        lengths.append(problem.segments - places)
        while contents:
            entries.append(contents[1:])
            contents = contents[0]
    kinds, copies_of = np.array(entries, np.int64).reshape(-1, 2).T
    repeats = [group[2] for group in able + waiting]
    return Patterns(np.repeat(kinds, copies_of), np.array(lengths, np.int64), np.array(repeats, np.int64))
