"""The order in which a source is read when it is not planned whole: a pure function from positions to examples.

Position `p` lies in pass `p // len(source)`. A pass shuffles the source's blocks and cuts them into groups, and takes
the examples of one group after another in a random order. Nothing as large as a group is ever held.

A state holds positions, so this function must never change. It shares no code with the plans' shuffles, which may.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from infeed.arrays.kernels import int64, kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints


@kernel
def _feistel(values: Ints, count: int, bits: int, key: int) -> None:
    """Map each of `values` through a permutation of `range(2**bits)`, again and again until it is below `count`."""
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    one, other, half = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB), np.uint64(32)
    for i in range(len(values)):
        value = np.uint64(values[i])
        while True:
            high, low, salt = value >> low_bits, value & low_mask, np.uint64(key)
            for _ in range(3):
                mixed = (low + salt) * one
                high ^= ((mixed ^ (mixed >> half)) * other >> half) & high_mask
                mixed = (high ^ salt) * other
                low ^= ((mixed ^ (mixed >> half)) * one >> half) & low_mask
                salt += np.uint64(0x9E3779B97F4A7C15)
            value = high << low_bits | low
            if int64(value) < count:
                break
        values[i] = value


def _permuted(values: Ints, count: int, *key: int | None) -> Ints:
    """Where a random permutation of `range(count)` takes `values`. With no first key, they stay."""
    values = values.astype(np.int64)
    if key[0] is not None:
        _feistel(values, count, max(6, (count - 1).bit_length()), xxhash.xxh3_64_intdigest(repr(key).encode()) >> 1)
    return values


class Located(NamedTuple):
    ids: Ints
    groups: Ints  # counted on through the passes
    slots: Ints  # the place of each in its pass's line of blocks


@dataclass(eq=False)
class SourceOrder:
    block_starts: Ints  # last, where they end. With one block, a pass is a full shuffle.
    group: int  # blocks in a group, about
    key: int | None  # None keeps the source's order
    _lines: dict[int, tuple[Ints, Ints, Ints]] = field(default_factory=dict, init=False)  # of the passes in use

    @property
    def count(self) -> int:
        return int(self.block_starts[-1])

    def locate(self, positions: Ints, first_pass: int = 0) -> Located:
        """`positions` ascend, and count from the start of `first_pass`."""
        ids, groups, slots = np.empty((3, len(positions)), np.int64)
        at = 0
        while at < len(positions):
            turn, place = divmod(int(positions[at]), self.count)
            firsts, starts, bounds = self._line(first_pass + turn)
            group = int(np.searchsorted(starts[bounds], place, side="right")) - 1
            blocks = slice(bounds[group], bounds[group + 1])
            start, count = int(starts[blocks.start]), int(starts[blocks.stop] - starts[blocks.start])
            some = slice(at, int(np.searchsorted(positions, turn * self.count + start + count)))
            within = positions[some] - turn * self.count - start
            slots[some] = start + _permuted(within, count, self.key, first_pass + turn, group)
            block = blocks.start + np.searchsorted(starts[blocks][1:], slots[some], side="right")
            ids[some], groups[some] = firsts[block] + slots[some] - starts[block], turn * len(bounds) + group
            at = some.stop
        return Located(ids, groups, slots)

    def _line(self, turn: int) -> tuple[Ints, Ints, Ints]:
        """A pass's blocks: the first example of each, where each starts in the line, and each group's first block."""
        if (line := self._lines.get(turn)) is None:
            count = len(self.block_starts) - 1
            blocks, groups = _permuted(np.arange(count), count, self.key, turn), max(1, round(count / self.group))
            starts = starts_of(np.diff(self.block_starts)[blocks])
            line = self.block_starts[blocks], starts, np.arange(groups + 1) * count // groups
            self._lines = {other: kept for other, kept in self._lines.items() if abs(other - turn) == 1} | {turn: line}
        return line
