"""Dividing a deep tree from its leaves up, which repeats fewer tokens than filling one pass after another does.

A *cluster* is some sequences that fit in a pass. At each node whose branch does not, the clusters below it are joined
by first fit decreasing. Each join saves the tokens that lead to the node, so the longest prefixes are saved first.
"""

import numpy as np

from infeed.arrays.kernels import int64, kernel
from infeed.arrays.types import Array, Ints
from infeed.planning.heaps import first_at_least, set_value
from infeed.planning.tree.filling import PrefixTree


@kernel
def _first_fit(sizes: Ints, rooms: Array, bins: Ints) -> None:
    """`rooms` is a max tree of the room in each bin."""
    for at in range(len(sizes)):
        bins[at] = first_at_least(rooms, float(sizes[at]), int64(0))
        set_value(rooms, bins[at], rooms[len(rooms) // 2 + bins[at]] - sizes[at])


def clusters(tree: PrefixTree, budget: int) -> Ints:
    """A number for the cluster of each sequence, in sorted order."""
    alone = tree.tokens + np.append(tree.depths, 0)[tree.parents]
    fits = alone <= budget
    whole = np.flatnonzero(fits & ~np.append(fits, False)[tree.parents])
    # Of each cluster, which has the number of a place in its branch.
    tokens = np.full(tree.sequences[0, 1], -1, np.int64)
    tokens[tree.sequences[whole, 0]] = alone[whole]
    cluster_of = np.maximum.accumulate(np.arange(len(tokens)) * (tokens >= 0))

    over = np.flatnonzero(~fits)
    over = over[np.argsort(-tree.depths[over], kind="stable")]
    for depth, (first, end) in zip(tree.depths[over].tolist(), tree.sequences[over].tolist(), strict=True):
        below = tokens[first:end]
        falling = np.flatnonzero(below >= 0)
        falling = falling[np.argsort(-below[falling], kind="stable")]
        sizes, bins, joins = below[falling] - depth, np.empty_like(falling), np.empty_like(below)
        _first_fit(sizes, np.full(2 << len(sizes).bit_length(), float(budget - depth)), bins)
        joins[falling] = first + bins
        cluster_of[first:end] = joins[cluster_of[first:end] - first]
        below[:] = -1
        below[: bins.max() + 1] = depth + np.bincount(bins, sizes)
    return cluster_of
