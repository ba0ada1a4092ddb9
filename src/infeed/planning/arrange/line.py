"""The pieces to be arranged, with what the kernels need to know of each."""

from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.types import Array, Ints
from infeed.planning.histogram import classify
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


@kernel
def _count_keys(keys: Ints, cells: Ints, counts: Ints, repeats: Ints) -> None:
    for c in range(len(cells) - 1):
        for at in range(cells[c], cells[c + 1]):
            counts[keys[at]] += 1
        for at in range(cells[c], cells[c + 1]):
            repeats[at] = counts[keys[at]]
        for at in range(cells[c], cells[c + 1]):
            counts[keys[at]] = 0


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
            keys = classify(np.column_stack([groups, keys]))[1]
        return cls(*(part.astype(np.int64, copy=False) for part in (chosen, pieces.kinds[chosen], steps, groups, keys)))

    def take(self, places: Ints) -> Self:
        """In another order. Steps and groups that are all 0 need no moving."""
        return type(self)(*(part.take(places) if part.any() else part for part in self))

    def falling(self, weights: Array, by_group: bool = False) -> Self:
        """Inside each step, or each group of it, the kinds of greatest weight come first."""
        ranks = np.sort(-weights).searchsorted(-weights)
        return self.take(order_by(self.steps, *[self.groups] * by_group, ranks[self.kinds]))

    def repeats(self, cells: Ints) -> Ints:
        """For each piece, how often its key occurs in its own of these runs."""
        repeats = np.ones_like(self.kinds)
        if len(self.keys):
            _count_keys(self.keys, cells, np.zeros(self.keys.max() + 1, np.int64), repeats)
        return repeats

    def commonest(self, cells: Ints) -> Ints:
        """How often the commonest key occurs in each of these runs."""
        return np.asarray(np.maximum.reduceat(self.repeats(cells), cells[:-1]))
