"""The order in which a source is read when it is not planned whole: a pure function from positions to examples.

Positions count through one pass after another. A pass shuffles the source's blocks and cuts them into groups, and takes
the examples of one group after another in a random order. Nothing as large as a group is ever held.

A state holds positions, so this function must never change. It shares no code with the plans' shuffles, which may.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.kernels import int64, kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints


@kernel
def _feistel(values: Ints, count: int, bits: int, key: int, inverts: bool) -> None:
    """Map each of `values` through a permutation of `range(2**bits)`, again and again until it is below `count`."""
    low_bits, stride = np.uint64(bits // 2), np.uint64(0x9E3779B97F4A7C15)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    one, other, half = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB), np.uint64(32)
    for i in range(len(values)):
        value = np.uint64(values[i])
        while True:
            high, low = value >> low_bits, value & low_mask
            for turn in range(6):
                step = 5 - turn if inverts else turn
                salt = np.uint64(key) + np.uint64(step // 2) * stride
                if step % 2:
                    mixed = (high ^ salt) * other
                    low ^= ((mixed ^ (mixed >> half)) * one >> half) & low_mask
                else:
                    mixed = (low + salt) * one
                    high ^= ((mixed ^ (mixed >> half)) * other >> half) & high_mask
            value = high << low_bits | low
            if int64(value) < count:
                break
        values[i] = value


def permuted(values: Ints, count: int, *key: int | None, inverts: bool = False) -> Ints:
    """Where a random permutation of `range(count)` takes `values`, or has them from. With no first key, they stay."""
    values = values.astype(np.int64)
    if key[0] is not None:
        number = xxhash.xxh3_64_intdigest(repr(key).encode()) >> 1
        _feistel(values, count, max(6, (count - 1).bit_length()), number, inverts)
    return values


class Located(NamedTuple):
    ids: Ints
    groups: Ints  # counted on through the passes
    slots: Ints  # the place of each among its pass's blocks


class Pass(NamedTuple):
    """The blocks of one pass, in their order. A *slot* is a place among their examples."""

    gaps: IdSet  # the examples that it leaves out
    blocks: Ints  # the number of each in the source. One that is all gaps is not among them.
    firsts: Ints  # the first example of each, counted without the gaps
    starts: Ints  # the first slot of each, and last where they end
    groups: Ints  # the first of each group, and last where they end

    def ids_at(self, slots: Ints) -> Ints:
        block = np.searchsorted(self.starts[1:], slots, side="right")
        return self.gaps.others_at(self.firsts[block] + slots - self.starts[block])

    def ids_in(self, chosen: slice | Ints) -> IdSet:
        """The examples of some of the blocks, with the gaps among them."""
        firsts, counts = self.firsts[chosen], np.diff(self.starts)[chosen]
        return IdSet.of(self.gaps.others_at(firsts), self.gaps.others_at(firsts + counts - 1) + 1)


@dataclass(eq=False)
class SourceOrder:
    block_starts: Ints  # last, where they end. With one block, a pass is a full shuffle.
    group: int  # blocks in a group, about
    key: int | None  # None keeps the source's order
    first_pass: int = 0  # The passes are numbered from 0 here, and shuffled as if from this.
    out: IdSet = NOTHING  # the examples that no pass has
    seen: tuple[IdSet, ...] = ()  # those that the first passes do not have: the others, and what an earlier order gave
    _passes: dict[int, Pass] = field(default_factory=dict, init=False)  # those in use

    @cached_property
    def count(self) -> int:
        """The examples of a whole pass."""
        return int(self.block_starts[-1]) - len(self.out)

    @cached_property
    def _short_starts(self) -> Ints:
        return starts_of(np.array([self.block_starts[-1] - len(gaps) for gaps in self.seen], np.int64))

    def start_of(self, number: int) -> int:
        """The first position of a pass."""
        short = min(number, len(self.seen))
        return int(self._short_starts[short]) + (number - short) * self.count

    def passes(self, positions: Ints) -> Ints:
        """The number of the pass that each position lies in."""
        if not self.seen:
            return positions // self.count
        beyond = np.maximum(positions - self._short_starts[-1], 0)
        return np.asarray(np.searchsorted(self._short_starts[1:], positions, side="right") + beyond // self.count)

    def pass_of(self, position: int) -> int:
        return int(self.passes(np.array([position]))[0])

    def gaps(self, number: int) -> IdSet:
        return self.seen[number] if number < len(self.seen) else self.out

    def pass_at(self, number: int) -> Pass:
        if (found := self._passes.get(number)) is None:
            starts = (gaps := self.gaps(number)).others_before(self.block_starts)
            blocks = np.flatnonzero(np.diff(starts)) if gaps else np.arange(len(starts) - 1)
            count, groups = len(blocks), max(1, round(len(blocks) / self.group))
            blocks = blocks[permuted(np.arange(count), count, self.key, self.first_pass + number)]
            bounds = np.arange(groups + 1) * count // groups
            found = Pass(gaps, blocks, starts[blocks], starts_of(np.diff(starts)[blocks]), bounds)
            kept = {other: one for other, one in self._passes.items() if abs(other - number) == 1}
            self._passes = kept | {number: found}
        return found

    def locate(self, positions: Ints) -> Located:
        """`positions` ascend."""
        ids, groups, slots = np.empty((3, len(positions)), np.int64)
        at = 0
        while at < len(positions):
            number = self.pass_of(int(positions[at]))
            one, first = self.pass_at(number), self.start_of(number)
            bounds = one.starts[one.groups]
            group = int(np.searchsorted(bounds, positions[at] - first, side="right")) - 1
            start, end = bounds[group : group + 2].tolist()
            some = slice(at, int(np.searchsorted(positions, first + end)))
            within = permuted(positions[some] - first - start, end - start, self.key, self.first_pass + number, group)
            slots[some], groups[some] = start + within, number * len(bounds) + group
            blocks = slice(one.groups[group], one.groups[group + 1])  # Fewer to search among.
            ids[some] = one._replace(firsts=one.firsts[blocks], starts=one.starts[blocks]).ids_at(slots[some])
            at = some.stop
        return Located(ids, groups, slots)

    def positions_of(self, ids: Ints, number: int) -> Ints:
        """Where a pass has these examples."""
        one = self.pass_at(number)
        places, by_first = one.gaps.others_before(ids), np.argsort(one.firsts)
        blocks = by_first[np.searchsorted(one.firsts[by_first], places, side="right") - 1]
        slots, bounds = one.starts[blocks] + places - one.firsts[blocks], one.starts[one.groups]
        groups = np.searchsorted(bounds, slots, side="right") - 1
        for group in np.unique(groups).tolist():
            (start, end), key = bounds[group : group + 2].tolist(), (self.key, self.first_pass + number, group)
            slots[groups == group] = start + permuted(slots[groups == group] - start, end - start, *key, inverts=True)
        return np.asarray(self.start_of(number) + slots)

    def before(self, position: int, number: int) -> IdSet:
        """The examples that a pass has before this position, and those that it leaves out."""
        one, first = self.pass_at(number), self.start_of(number)
        place = min(max(0, position - first), int(one.starts[-1]))
        blocks = one.groups[np.searchsorted(one.starts[one.groups], place, side="right") - 1]
        begun = self.locate(first + np.arange(one.starts[blocks], place)).ids
        return one.gaps | one.ids_in(slice(blocks)) | IdSet.of(begun)
