"""Distinct sizes and their counts. Fitting reads nothing else."""

import math
from dataclasses import dataclass

import numpy as np

from infeed.arrays.types import Ints

_BLOCK = 1 << 16  # examples at a time, so that NumPy's int64 temporaries stay in the cache


@dataclass(frozen=True)
class Histogram:
    """A *kind* is a line of this table. Kinds ascend by size, first dimension first."""

    sizes: Ints  # int64 [kinds, k]
    counts: Ints  # int64 [kinds]

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def merged(self, sizes: Ints) -> tuple["Histogram", Ints]:
        """The histogram if each kind had these `sizes` instead, and what each kind becomes in it."""
        distinct, kinds = classify(sizes)
        counts = np.zeros(len(distinct.counts), np.int64)
        np.add.at(counts, kinds, self.counts)
        return Histogram(distinct.sizes, counts), kinds.astype(np.int64)


def count(labels: Ints, bins: int) -> Ints:
    """`np.bincount`, without a copy of all the labels."""
    counts, block = np.zeros(bins, np.int64), max(_BLOCK, bins)
    for first in range(0, len(labels), block):
        counts += np.bincount(labels[first : first + block], minlength=bins)
    return counts


def relabel(labels: Ints, table: Ints) -> Ints:
    """`table[labels]`, in two bytes each where the table's values allow it."""
    table = table.astype(np.uint16 if table.max(initial=0) < 1 << 16 else np.int32)
    out = np.empty(len(labels), table.dtype)
    for first in range(0, len(labels), _BLOCK):
        table.take(labels[first : first + _BLOCK], out=out[first : first + _BLOCK], mode="clip")
    return out


def classify(sizes: Ints) -> tuple[Histogram, Ints]:
    """The histogram of `sizes`, `[n, k]` and not negative, and the kind of each."""
    extent = [int(column.max(initial=0)) + 1 for column in sizes.T]
    if math.prod(extent) >= 1 << 62 or len(extent) >= 32:  # `ravel_multi_index` takes no more
        distinct, kinds, counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
        return Histogram(distinct.astype(np.int64), counts), relabel(kinds.ravel(), np.arange(len(counts)))
    keys = sizes[:, 0] if len(extent) == 1 else np.ravel_multi_index(tuple(sizes.T), extent)
    if math.prod(extent) <= max(_BLOCK, len(sizes)):
        counts = count(keys, math.prod(extent))
        distinct = np.flatnonzero(counts)
        kinds, counts = relabel(keys, np.cumsum(counts > 0) - 1), counts[distinct]
    else:
        distinct, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
        kinds = relabel(kinds, np.arange(len(counts)))
    return Histogram(np.stack(np.unravel_index(distinct, extent), axis=1), counts), kinds


def class_tops(lengths: Ints, spread: float) -> Ints:
    """For each length, the largest in its class. A class is `spread` times as wide as its smallest."""
    distinct, tops, first = np.unique(lengths).astype(np.float64), [], 0
    while first < len(distinct):
        first = int(np.searchsorted(distinct, distinct[first] * (1 + spread), side="right"))
        tops.append(int(distinct[first - 1]))
    return np.array(tops)[np.searchsorted(tops, lengths)]
