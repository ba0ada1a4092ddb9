"""A packing on the histogram: which kinds share a row, and how many rows are alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints

_SAMPLE = 32


@dataclass(frozen=True)
class Patterns:
    kinds: Ints  # of all the patterns, one after another
    lengths: Ints  # [patterns]: how many pieces each has
    repeats: Ints  # [patterns]: how many rows follow it

    @property
    def rows(self) -> int:
        return int(self.repeats.sum())

    def counts(self, kinds: int) -> Ints:
        """How many pieces of each kind are packed."""
        return np.bincount(self.kinds, np.repeat(self.repeats, self.lengths), kinds).astype(np.int64)

    def sums(self, values: Ints) -> Ints:
        """Add up `values`, given by kind, in each pattern."""
        return np.diff(starts_of(values[self.kinds])[starts_of(self.lengths)])

    def recurrence(self, counts: Ints) -> float:
        """The share of row-mates that two deals would have in common, from a sample of places."""
        starts, owners = starts_of(self.lengths), np.repeat(np.arange(len(self.lengths)), self.lengths)
        pairs = np.cumsum(((self.lengths - 1) * self.repeats)[owners])
        shares = []
        for place in (
            np.searchsorted(pairs, np.arange(1, 2 * _SAMPLE, 2) * pairs[-1] / (2 * _SAMPLE)) if pairs[-1] else ()
        ):
            kind, pattern = self.kinds[place], owners[place]
            sharing, copies = np.unique(owners[self.kinds == kind], return_counts=True)
            meetings = self.select(sharing, self.repeats[sharing] * copies).counts(len(counts))  # with each kind
            mates = np.delete(self.kinds[starts[pattern] : starts[pattern + 1]], place - starts[pattern])
            shares.append((meetings[mates] / counts[mates]).sum() / counts[kind] / len(mates))
        return float(sum(shares)) / _SAMPLE

    def select(self, which: Ints, repeats: Ints) -> Self:
        kinds = self.kinds[ranges(starts_of(self.lengths)[which], self.lengths[which])]
        return type(self)(kinds, self.lengths[which], repeats)

    def renamed(self, kinds: Ints) -> Self:
        return type(self)(kinds[self.kinds], self.lengths, self.repeats)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        def join(name: str) -> Ints:
            return np.concatenate([np.empty(0, np.int64), *(getattr(part, name) for part in parts)])

        return cls(join("kinds"), join("lengths"), join("repeats"))


@dataclass(frozen=True)
class Problem:
    """Pieces to be packed. No kind is zero along every dimension."""

    sizes: Ints  # [kinds, k], ascending
    counts: Ints  # [kinds]
    limits: Ints  # [k]
    segments: int  # the most pieces in a row

    def with_counts(self, counts: Ints) -> tuple["Problem", Ints]:
        """The problem with these counts instead, less the kinds that have none, and which kinds remain."""
        kinds = np.flatnonzero(counts)
        return Problem(self.sizes[kinds], counts[kinds], self.limits, self.segments), kinds
