"""The table of pieces that a policy fills shards from, when it works piece by piece."""

from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.pieces import Codes, Pieces
from infeed.planning.sizes import classify

NO_KEYS = np.zeros((0, 0), np.int64)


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
def _count_keys(keys: Ints, runs: Ints, counts: Ints, repeats: Ints) -> None:
    for r in range(len(runs) - 1):
        for at in range(runs[r], runs[r + 1]):
            counts[keys[at]] += 1
        for at in range(runs[r], runs[r + 1]):
            repeats[at] = counts[keys[at]]
        for at in range(runs[r], runs[r + 1]):
            counts[keys[at]] = 0


def _keys_of(fields: tuple[Codes, ...], examples: Ints, groups: Ints) -> Ints:
    """The column `keys` of a table."""
    firsts = starts_of(np.array([len(field.labels) for field in fields]))
    keys = np.column_stack([field.codes[examples] for field in fields]) + firsts[:-1]
    if groups.any():
        keys = classify(np.column_stack([groups.repeat(len(fields)), keys.ravel()]))[1].reshape(keys.shape)
    if len(fields) > 1:
        keys = np.take_along_axis(keys, np.argsort(-np.bincount(keys.ravel())[keys], axis=1, kind="stable"), axis=1)
    return np.asarray(keys)


class PieceTable(NamedTuple):
    """A line for each piece, in int64 columns. A *part* is a set of pieces that gets shards of its own."""

    pieces: Ints
    size_classes: Ints
    parts: Ints  # ascending: the step or the lane
    groups: Ints  # A shard holds one of these. All are 0 if there are none.
    # [pieces, fields], or NO_KEYS. A shard holds no key twice, and no two fields or groups share one. A piece's first
    # key is its commonest, and is the one that orders go by.
    keys: Ints
    turns: Ints  # Pieces of turn 0 are placed before those of turn 1. Empty if none has to go first.

    @classmethod
    def of(cls, pieces: Pieces, chosen: Ints, parts: Ints) -> Self:
        """The table of the `chosen` pieces, which are in these `parts`."""
        chosen = chosen.astype(np.int64, copy=False)
        examples = pieces.origins(chosen)[0] if pieces.is_constrained else chosen
        groups = np.zeros(len(chosen), np.int64) if pieces.groups is None else pieces.groups.codes[examples]
        keys = _keys_of(pieces.keys, examples, groups) if pieces.keys else NO_KEYS
        columns = chosen, pieces.size_classes[chosen], parts, groups, keys, chosen[:0]
        return cls(*(column.astype(np.int64, copy=False) for column in columns))

    def take(self, lines: Ints) -> Self:
        """The table with all its lines in another order. A column that is all 0 needs no moving."""
        return type(self)(*(column.take(lines, axis=0) if column.any() else column for column in self))

    @property
    def first_keys(self) -> Ints:
        """Empty if there are no keys."""
        return self.keys[:, :1].ravel()

    def falling(self, weights: Array, by_group: bool = False) -> Self:
        """Within each part, turn and perhaps group, sort so that the greatest `weights`, by size class, come first."""
        ranks = np.sort(-weights).searchsorted(-weights)
        labels = [self.parts, *[self.groups] * by_group, *[self.turns] * bool(len(self.turns))]
        return self.take(order_by(*labels, ranks[self.size_classes]))

    def repeats(self, runs: Ints) -> Ints:
        """For each of `keys`, how often it occurs in its own of these runs."""
        keys, repeats = self.keys.ravel(), np.empty(self.keys.size, np.int64)
        _count_keys(keys, runs * self.keys.shape[1], np.zeros(keys.max() + 1, np.int64), repeats)
        return repeats.reshape(self.keys.shape)

    def commonest(self, runs: Ints) -> Ints:
        """How often the commonest key occurs in each of these runs."""
        if not len(self.keys):
            return np.ones(len(runs) - 1, np.int64)
        return np.asarray(np.maximum.reduceat(self.repeats(runs), runs[:-1]).max(axis=1))
