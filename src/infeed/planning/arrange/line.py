"""The pieces to be arranged, with what the kernels need to know of each."""

from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.planning.pieces import Pieces


def runs_of(*labels: Ints) -> Ints:
    """Where each run starts in which none of `labels` changes, and where the last ends."""
    changes = np.ones(len(labels[0]) + 1, bool)
    changes[1:-1] = np.logical_or.reduce([label[1:] != label[:-1] for label in labels])
    return np.flatnonzero(changes)


class Line(NamedTuple):
    """All are int64 `[m]`."""

    pieces: Ints
    kinds: Ints
    steps: Ints  # ascending, from 0, with none left out
    groups: Ints  # all 0 if there are none
    keys: Ints  # no two groups share one; empty if there are none

    @classmethod
    def of(cls, pieces: Pieces, chosen: Ints, steps: Ints) -> Self:
        examples = pieces.origins(chosen)[0]
        groups = np.zeros_like(examples) if pieces.groups is None else pieces.groups.codes[examples]
        keys = examples[:0] if pieces.keys is None else pieces.keys.codes[examples]
        if pieces.groups is not None and pieces.keys is not None:
            keys = np.unique(groups << 32 | keys, return_inverse=True)[1]
        return cls(*(part.astype(np.int64, copy=False) for part in (chosen, pieces.kinds[chosen], steps, groups, keys)))

    def take(self, places: Ints) -> Self:
        return type(self)(*(part.take(places) if len(part) else part for part in self))

    def falling(self, weights: Array, by_group: bool = False) -> Self:
        """Inside each step, or each group of it, the kinds of greatest weight come first."""
        ranks = np.unique(-weights, return_inverse=True)[1]
        line = self.take(np.argsort(self.steps << 32 | ranks[self.kinds], kind="stable"))
        return line.take(np.argsort(line.steps << 32 | line.groups, kind="stable")) if by_group else line

    def commonest(self, cells: Ints) -> Ints:
        """How often the commonest key occurs in each of these runs."""
        most = np.ones(len(cells) - 1, np.int64)
        if len(self.keys):
            pairs, counts = np.unique(np.arange(len(most)).repeat(np.diff(cells)) << 32 | self.keys, return_counts=True)
            np.maximum.at(most, pairs >> 32, counts)
        return most
