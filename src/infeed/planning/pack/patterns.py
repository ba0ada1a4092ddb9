"""Packings on the histogram, two greedy ways to make one, and bounds that none can beat.

A *pattern* says which size classes share a row, and many rows can follow one. So the time that these take depends
on the number of distinct sizes, and not on the number of examples.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints

_SAMPLE = 32  # places whose row-mates are looked at
_SCALE = 1 << 30  # a whole row, where sizes are shares of one
_WORK = 1 << 29  # sums that `exact_fill` looks at; a sixteenth of it in rows whose tables outgrow the cache
_CACHED = 1 << 14  # the longest row whose tables do not
_PATTERN_WORK = 1 << 13  # what each pattern counts for, beside its sums
_LONGEST = 1 << 22  # of the rows that it tries at all


@dataclass(frozen=True)
class Patterns:
    """A packing."""

    size_classes: Ints  # of all the patterns, one after another
    lengths: Ints  # [patterns]: how many pieces each has
    repeats: Ints  # [patterns]: how many rows follow it

    @property
    def rows(self) -> int:
        return int(self.repeats.sum())

    def counts(self, size_classes: int) -> Ints:
        """How many pieces of each size class are packed."""
        return np.bincount(self.size_classes, np.repeat(self.repeats, self.lengths), size_classes).astype(np.int64)

    def sums(self, values: Ints) -> Ints:
        """Add up `values`, given by size class, in each pattern."""
        return np.diff(starts_of(values[self.size_classes])[starts_of(self.lengths)])

    def recurrence(self, counts: Ints) -> float:
        """The share of row-mates that two deals would have in common, from a sample of places."""
        starts, owners = starts_of(self.lengths), np.repeat(np.arange(len(self.lengths)), self.lengths)
        pairs = np.cumsum(((self.lengths - 1) * self.repeats)[owners])
        shares = []
        for place in (
            np.searchsorted(pairs, np.arange(1, 2 * _SAMPLE, 2) * pairs[-1] / (2 * _SAMPLE)) if pairs[-1] else ()
        ):
            size_class, pattern = self.size_classes[place], owners[place]
            sharing, copies = np.unique(owners[self.size_classes == size_class], return_counts=True)
            meetings = self.select(sharing, self.repeats[sharing] * copies).counts(len(counts))  # with each size class
            mates = np.delete(self.size_classes[starts[pattern] : starts[pattern + 1]], place - starts[pattern])
            shares.append((meetings[mates] / counts[mates]).sum() / counts[size_class] / len(mates))
        return float(sum(shares)) / _SAMPLE

    def select(self, which: Ints, repeats: Ints) -> Self:
        size_classes = self.size_classes[ranges(starts_of(self.lengths)[which], self.lengths[which])]
        return type(self)(size_classes, self.lengths[which], repeats)

    def renamed(self, size_classes: Ints) -> Self:
        return type(self)(size_classes[self.size_classes], self.lengths, self.repeats)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        def join(name: str) -> Ints:
            return np.concatenate([np.empty(0, np.int64), *(getattr(part, name) for part in parts)])

        return cls(join("size_classes"), join("lengths"), join("repeats"))


@dataclass(frozen=True)
class Problem:
    """Pieces to be packed. No size class is zero along every dimension."""

    sizes: Ints  # [size classes, k], ascending
    counts: Ints  # [size classes]
    limits: Ints  # [k]
    segments: int  # the most pieces in a row

    def with_counts(self, counts: Ints) -> tuple["Problem", Ints]:
        """The problem with these counts instead, less the size classes that have none, and which remain."""
        size_classes = np.flatnonzero(counts)
        return Problem(self.sizes[size_classes], counts[size_classes], self.limits, self.segments), size_classes


def best_fit_decreasing(problem: Problem) -> Patterns:
    """Put each piece, largest first, in the row with the least room that takes it.

    With several dimensions, a piece counts as its largest share of any limit, which is safe along all of them.
    """
    if len(problem.limits) == 1:
        sizes, length = problem.sizes[:, 0], int(problem.limits[0])
    else:
        sizes, length = (-(-problem.sizes * _SCALE // problem.limits)).max(axis=1), _SCALE
    # A group is (-room, serial, rows, places left, contents); contents are linked: (earlier, size class, copies).
    # Sizes only fall, so groups that become able have less room than all that are, and these form a stack.
    able: list[tuple[int, int, int, int, Any]] = []
    waiting: list[tuple[int, int, int, int, Any]] = []  # a heap, most room first
    serial = 0
    order = np.argsort(-sizes, kind="stable")
    for size_class, size, left in zip(
        order.tolist(), sizes[order].tolist(), problem.counts[order].tolist(), strict=True
    ):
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
            group = (-room, serial, filled, places - copies, (contents, size_class, copies))
            able.append(group) if room >= size else heapq.heappush(waiting, group)

    entries, lengths = [], []
    for *_, places, contents in able + waiting:
        lengths.append(problem.segments - places)
        while contents:
            entries.append(contents[1:])
            contents = contents[0]
    size_classes, copies_of = np.array(entries, np.int64).reshape(-1, 2).T
    repeats = [group[2] for group in able + waiting]
    return Patterns(np.repeat(size_classes, copies_of), np.array(lengths, np.int64), np.array(repeats, np.int64))


@kernel
def _complete(sizes: Ints, left: Ints, top: int, room: int, places: int, sums: Ints, last: Ints, used: Ints) -> int:
    """Find the sums up to `room` that the pieces left can make, larger pieces first, until `room` itself is one.

    `last[s]` is the size class that completed the sum `s`, and `used[s]` its pieces and its copies of that class.
    `sums` lists those found. Returns how many there are. `sums[-1]` counts down the work that is left.
    """
    found = 1
    for size_class in range(top, -1, -1):
        size, at = sizes[size_class], 0
        sums[-1] -= 1
        if left[size_class] == 0 or size > room:
            continue
        while at < found:
            old, new = sums[at], sums[at] + size
            at += 1
            if new <= room and last[new] < 0 and used[old, 0] < places:
                copies = used[old, 1] + 1 if last[old] == size_class else 1
                if copies <= left[size_class]:
                    last[new], used[new, 0], used[new, 1], sums[found] = size_class, used[old, 0] + 1, copies, new
                    found += 1
        sums[-1] -= found
        if last[room] >= 0 or sums[-1] < 0:
            break
    return found


def exact_fill(problem: Problem) -> Patterns | None:
    """In one dimension: the longest piece, then a subset that fills its row best. None if that is too much work."""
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
        size_classes, needed = np.unique(pattern, return_counts=True)
        patterns.append(pattern)
        repeats.append(int((left[size_classes] // needed).min()))
        left[size_classes] -= repeats[-1] * needed
        while top >= 0 and not left[top]:
            top -= 1
    return Patterns(np.concatenate(patterns), np.array([len(p) for p in patterns]), np.array(repeats))


def lower_bound(problem: Problem) -> int:
    """A number of rows that no packing can beat, in exact integer arithmetic."""
    bounds = [-(-int(problem.counts.sum()) // problem.segments)]
    for sizes, length in zip(problem.sizes.T, problem.limits.tolist(), strict=True):
        order = np.argsort(sizes, kind="stable")
        bounds.append(_by_threshold(sizes[order], problem.counts[order], length))
        bounds.append(_by_count(sizes[order], problem.counts[order], length))
        bounds.extend(_by_parts(sizes, problem.counts, length, parts) for parts in range(1, 17))
    return max(bounds)


def _by_threshold(sizes: Ints, counts: Ints, length: int) -> int:
    """Ignore pieces below a threshold; then one that leaves less room than that fills its row (Martello and Toth)."""
    thresholds = np.append(0, sizes[2 * sizes <= length])
    first, alone = np.searchsorted(sizes, thresholds), np.searchsorted(sizes, length - thresholds, side="right")
    cells, pieces = starts_of(sizes * counts), starts_of(counts)
    return int((pieces[-1] - pieces[alone] - (cells[first] - cells[alone]) // length).max())


def _by_count(sizes: Ints, counts: Ints, length: int) -> int:
    """A row holds `length // size` pieces at most of that size or larger, which settles sizes that are all alike."""
    as_large, real = counts[::-1].cumsum()[::-1], sizes > 0
    return int((-(-as_large[real] // (length // sizes[real]))).max(initial=0))


def _by_parts(sizes: Ints, counts: Ints, length: int, parts: int) -> int:
    """Count a piece as the whole (parts + 1)-ths of a row that it exceeds; a row holds `parts` of those at most."""
    exceeded = np.maximum(sizes * (parts + 1) - 1, 0) // length
    return -(-int((exceeded * counts).sum()) // parts)
