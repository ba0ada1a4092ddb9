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


def order_by(*labels: Ints) -> Ints:
    """A stable order by the first of `labels`, then the next. All are below 2**31, and none is negative.

    NumPy sorts 16 bits by radix, which even twice is quicker than comparing.
    """
    order = None
    for label in labels[::-1]:
        label = label if order is None else label.take(order)
        if (label[1:] < label[:-1]).any():
            places = np.argsort(label.astype(np.uint16), kind="stable")
            if label.max() >> 16:
                places = places.take(np.argsort((label >> 16).astype(np.uint16).take(places), kind="stable"))
            order = places if order is None else order.take(places)
    return np.arange(len(labels[0])) if order is None else order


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
        """In another order. Steps and groups that are all 0 need no moving."""
        return type(self)(*(part.take(places) if part.any() else part for part in self))

    def falling(self, weights: Array, by_group: bool = False) -> Self:
        """Inside each step, or each group of it, the kinds of greatest weight come first."""
        ranks = np.sort(-weights).searchsorted(-weights)
        return self.take(order_by(self.steps, *[self.groups] * by_group, ranks[self.kinds]))

    def commonest(self, cells: Ints) -> Ints:
        """How often the commonest key occurs in each of these runs."""
        most = np.ones(len(cells) - 1, np.int64)
        if len(self.keys) and len(most) == 1:
            most[0] = np.bincount(self.keys).max()
        elif len(self.keys):
            pairs, counts = np.unique(np.arange(len(most)).repeat(np.diff(cells)) << 32 | self.keys, return_counts=True)
            np.maximum.at(most, pairs >> 32, counts)
        return most
