"""The best bucket lengths for one dimension, by dynamic programming on the histogram."""

import math

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.buckets.capacity import slots_for

_WORK = 1 << 26  # buckets * candidates ** 2 in the search that counts filler


@kernel
def _add_bucket(before: Array, below: Ints, costs: Array, after: Array, choice: Ints) -> None:
    """`after[j]` = the least `before[i] + (below[j] - below[i]) * costs[j - 1]` over `i <= j`.

    The best `i` never falls as `j` grows, so each `j` looks only between the answers of two solved neighbours.
    """
    last, stride = len(costs), 1
    while 2 * stride <= last:
        stride *= 2
    while stride:
        for j in range(stride, last + 1, 2 * stride):
            for i in range(choice[j - stride], min(j, choice[j + stride] if j + stride <= last else j) + 1):
                spent = before[i] + (below[j] - below[i]) * costs[j - 1]
                if i == choice[j - stride] or spent < after[j]:
                    after[j], choice[j] = spent, i
        stride //= 2


def _trace(choices: Ints) -> Ints:
    """The classes that end the buckets, from each round's best start for each end."""
    ends = [choices.shape[1] - 1]
    for choice in choices[::-1]:
        ends.append(choice[ends[-1]])
    return np.asarray(np.setdiff1d(ends, [0]) - 1)


def least_padding(counts: Ints, costs: Array, buckets: int) -> Ints:
    """Which of the ascending classes should end the buckets, for the least total cost with no filler. Exact."""
    if buckets >= len(counts):
        return np.arange(len(counts))
    below, costs = starts_of(counts), np.array(costs, np.float64)
    spent, choices = below * np.append(0.0, costs), np.zeros((buckets, len(below)), np.int32)
    for choice in choices[1:]:
        before, spent = spent, np.zeros(len(below))
        _add_bucket(before, below, costs, spent, choice)
    return _trace(choices)


def least_emitted(counts: Ints, costs: Array, rows: Ints, buckets: int, shards: int) -> Ints:
    """The same, with each bucket's filler counted.

    Exact up to a few thousand classes. Beyond, it chooses among a sample that includes the answer of
    `least_padding`, and so is never worse than that.
    """
    buckets = min(buckets, len(counts))
    candidates, most = np.arange(len(counts)), math.isqrt(_WORK // buckets)
    if len(counts) > most:
        candidates = least_padding(counts, costs, buckets)
        if buckets > most:
            return candidates
        evenly = np.arange(0, len(counts), 1 + 2 * len(counts) // most)
        quantiles = np.searchsorted(np.cumsum(counts), np.arange(most // 2) * counts.sum() // (most // 2))
        candidates = np.unique(np.concatenate([candidates, evenly, quantiles]))
    below = np.append(0, np.cumsum(counts)[candidates])
    # spent[b, j] is the least cost of the first j candidates in at most b buckets.
    spent, choices = np.full((buckets + 1, len(below)), np.inf), np.zeros((buckets, len(below)), np.int64)
    spent[:, 0] = 0
    for j, end in enumerate(candidates, 1):
        options = spent[:-1, :j] + slots_for(below[j] - below[:j], rows[end], shards) * costs[end]
        choices[:, j] = options.argmin(axis=1)
        spent[1:, j] = options[np.arange(buckets), choices[:, j]]
    return candidates[_trace(choices)]
