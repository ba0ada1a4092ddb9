"""Sizes: checking those that everything else trusts, and counting them in a histogram."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Ints, whole
from infeed.errors import BadExample, example_number

MAX_SIZE = 2**31 - 1  # of one example, and the number of examples
MAX_DIMENSIONS = 256
MAX_NUMBER = 10**308  # of any argument, which must fit a float
UNFIT = -1  # the clipped size of an example that no cut would make fit

_CHUNK = 1 << 16  # examples at a time, so that NumPy's int64 temporaries stay in the cache


def bounded(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
    """`whole`, with a limit for the arguments that have none of their own."""
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        raise ValueError(f"{name} is beyond the limit of 10**308.")
    return whole(name, value, least, most)


def as_sizes(values: Any) -> Ints:
    """`values`, of shape `[n]` or `[n, k]`, as contiguous int32 `[n, k]`. Copies only if it has to."""
    try:
        sizes = np.asarray(values)
    except ValueError:
        raise ValueError("Every example needs the same number of sizes: pass an array [n] or [n, k].") from None
    if sizes.ndim not in (1, 2) or sizes.shape[1:] == (0,):
        raise ValueError(f"sizes must have the shape [n] or [n, k], got {list(sizes.shape)}.")
    if len(sizes) > MAX_SIZE:
        raise ValueError(f"{len(sizes):,} examples are more than the limit of {MAX_SIZE:,}. Use infeed.stream.")
    sizes = sizes[:, None] if sizes.ndim == 1 else sizes
    if sizes.shape[1] > MAX_DIMENSIONS:
        raise ValueError(
            f"The sizes have {sizes.shape[1]:,} dimensions, more than the limit of {MAX_DIMENSIONS}. "
            "Pass an array [n, k] with a line for each example."
        )

    def refuse(bad: Any, cause: str) -> None:
        if bad.any():
            example, axis = np.argwhere(bad)[0].tolist()
            raise BadExample(
                example_number(example),
                f"a size that is {cause}",
                f"has the size {sizes[example, axis]}, which is {cause}",
                f"Sizes count tokens, frames or the like: give whole numbers from 0 to {MAX_SIZE:,}.",
                example,
                joint=" ",
            )

    if sizes.dtype.kind == "O":
        refuse(np.equal(sizes, None), "missing")  # type: ignore[call-overload]
    elif sizes.dtype.kind not in "iuf":
        raise TypeError(f"sizes must be whole numbers, got an array of {sizes.dtype}.")
    if sizes.min(initial=0) < 0:
        refuse(sizes < 0, "negative")
    if sizes.dtype != np.int32 and float(sizes.max(initial=0)) > MAX_SIZE:
        refuse(sizes.astype(np.float64) > MAX_SIZE, "too large")
    if sizes.dtype.kind not in "iu":
        with np.errstate(invalid="ignore"):
            refuse(sizes % 1 != 0, "not a whole number")
    return np.ascontiguousarray(sizes, np.int32)


@dataclass(frozen=True)
class Histogram:
    """The distinct sizes and their counts. A *size class* is a line of this table, and the lines ascend by size."""

    sizes: Ints  # int64 [size classes, k]
    counts: Ints  # int64 [size classes]

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def merged(self, sizes: Ints) -> tuple["Histogram", Ints]:
        """The histogram if each size class had these `sizes` instead, and what each size class becomes in it."""
        distinct, size_classes = classify(sizes)
        counts = np.zeros(len(distinct.counts), np.int64)
        np.add.at(counts, size_classes, self.counts)
        return Histogram(distinct.sizes, counts), size_classes.astype(np.int64)


def count(labels: Ints, bins: int) -> Ints:
    """`np.bincount`, without a copy of all the labels."""
    counts, chunk = np.zeros(bins, np.int64), max(_CHUNK, bins)
    for first in range(0, len(labels), chunk):
        counts += np.bincount(labels[first : first + chunk], minlength=bins)
    return counts


def relabel(labels: Ints, table: Ints) -> Ints:
    """`table[labels]`, in two bytes each where the table's values allow it."""
    table = table.astype(np.uint16 if table.max(initial=0) < 1 << 16 else np.int32)
    out = np.empty(len(labels), table.dtype)
    for first in range(0, len(labels), _CHUNK):
        table.take(labels[first : first + _CHUNK], out=out[first : first + _CHUNK], mode="clip")
    return out


def classify(sizes: Ints) -> tuple[Histogram, Ints]:
    """The histogram of `sizes`, `[n, k]` and not negative, and the size class of each."""
    extent = [int(column.max(initial=0)) + 1 for column in sizes.T]
    if math.prod(extent) >= 1 << 62 or len(extent) >= 32:  # `ravel_multi_index` takes no more
        distinct, size_classes, counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
        return Histogram(distinct.astype(np.int64), counts), relabel(size_classes.ravel(), np.arange(len(counts)))
    keys = sizes[:, 0] if len(extent) == 1 else np.ravel_multi_index(tuple(sizes.T), extent)
    if math.prod(extent) <= max(_CHUNK, len(sizes)):
        counts = count(keys, math.prod(extent))
        distinct = np.flatnonzero(counts)
        size_classes, counts = relabel(keys, np.cumsum(counts > 0) - 1), counts[distinct]
    else:
        distinct, size_classes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        size_classes = relabel(size_classes, np.arange(len(counts)))
    return Histogram(np.stack(np.unravel_index(distinct, extent), axis=1), counts), size_classes


def band_tops(lengths: Ints, spread: float) -> Ints:
    """For each length, the largest in its band. A band is `spread` times as wide as its smallest."""
    distinct, tops, first = np.unique(lengths).astype(np.float64), [], 0
    while first < len(distinct):
        first = int(np.searchsorted(distinct, distinct[first] * (1 + spread), side="right"))
        tops.append(int(distinct[first - 1]))
    return np.array(tops)[np.searchsorted(tops, lengths)]
