"""The prefixes that sequences have in common.

The sequences lie end to end in `keys`, which has an integer for each token: sequence `i` is
`keys[bounds[i] : bounds[i + 1]]`. Two tokens are the same token if their sequences agree up to and including them. A
caller for whom more than the token's id must agree, such as its position, folds that into the key.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.runs import ranges
from infeed.arrays.types import Ints


class Prefixes(NamedTuple):
    """Sequences in lexicographic order, where equal ones keep the order that they came in."""

    order: Ints  # [sequences] which sequence comes at each place
    shared: Ints  # [sequences] how many tokens the one at each place has in common with the one before it
    lengths: Ints  # [sequences] how many tokens the one at each place has

    @property
    def distinct(self) -> int:
        """The number of tokens, with each common prefix counted once."""
        return int(self.lengths.sum() - self.shared.sum())

    def in_common(self, earlier: Ints, later: Ints) -> Ints:
        """How many tokens the sequence at each of the `earlier` places has in common with that at the `later` one."""
        common, least, width = np.empty(len(earlier), np.int64), self.shared[1:], 1
        while width < len(self.shared):  # `least[i]` is what the places from `i` to `i + width` have in common.
            now = np.flatnonzero((later - earlier) // width == 1)
            common[now] = np.minimum(least[earlier[now]], least[later[now] - width])
            least, width = np.minimum(least[:-width], least[width:]), 2 * width
        return common


@dataclass(frozen=True)
class Trie:
    """A node for each distinct token, numbered depth first, so that a parent comes before its children."""

    index: Ints  # [tokens] the node of each token
    firsts: Ints  # [nodes] where in the keys each node is, in the first sequence of the sorted order that has it
    parents: Ints  # [nodes] the node before each node, or -1 at the start of a sequence


def sort_by_prefix(keys: Ints, bounds: Ints) -> Prefixes:
    """Sort the sequences. A token of a common prefix is compared once, however many sequences there are."""
    if keys.ndim != 1 or bounds.ndim != 1 or keys.dtype.kind not in "iu" or not len(bounds):
        raise ValueError("Sequences need a flat array of integer keys, and one bound more than there are sequences.")
    bounds = bounds.astype(np.int64)
    lengths = bounds[1:] - bounds[:-1]
    if bounds[0] != 0 or bounds[-1] != len(keys) or (lengths < 0).any():
        raise ValueError(f"The bounds of sequences must rise from 0 to the number of keys, which is {len(keys):,}.")
    keys = np.ascontiguousarray(keys).view()
    keys.flags.writeable = False  # Numba would compile for writeable keys and for others.

    order, shared = np.arange(len(lengths), dtype=np.int64), np.zeros(len(lengths), np.int64)
    merged_order, merged_shared = np.empty_like(order), np.empty_like(shared)
    width = 1
    while width < len(order):
        _merge_neighbours(keys, bounds, width, order, shared, merged_order, merged_shared)
        order, shared, merged_order, merged_shared = merged_order, merged_shared, order, shared
        width *= 2
    return Prefixes(order, shared, lengths[order])


def trie(keys: Ints, bounds: Ints) -> Trie:
    order, shared, lengths = sort_by_prefix(keys, bounds)
    starts = bounds[order].astype(np.int64)
    firsts = ranges(starts + shared, lengths - shared)
    nodes = np.empty(len(keys), np.int64)
    nodes[firsts] = np.arange(len(firsts))
    for place in np.flatnonzero(shared).tolist():
        start, before, count = starts[place], starts[place - 1], shared[place]
        nodes[start : start + count] = nodes[before : before + count]
    parents = nodes[firsts - 1]
    parents[nodes[starts[lengths > 0]]] = -1
    return Trie(nodes, firsts, parents)


@kernel
def _merge_neighbours(
    keys: Ints, bounds: Ints, width: int, order: Ints, shared: Ints, merged_order: Ints, merged_shared: Ints
) -> None:
    """One pass of a merge sort, from sorted runs of `width` sequences to runs of twice as many.

    `shared` at the head of a run is kept as what that sequence has in common with the one merged last. The head with
    more in common is the smaller, so keys are compared only on a tie, and from there on.
    """
    for first in range(0, len(order), 2 * width):
        middle, end = min(first + width, len(order)), min(first + 2 * width, len(order))
        left, right = first, middle
        for place in range(first, end):
            if left == middle or right == end:
                takes_left = right == end
            elif shared[left] != shared[right]:
                takes_left = shared[left] > shared[right]
            else:
                a, b = bounds[order[left]], bounds[order[right]]
                length = bounds[order[left] + 1] - a
                both = min(length, bounds[order[right] + 1] - b)
                common = shared[left]
                while common < both and keys[index(a + common)] == keys[index(b + common)]:
                    common += 1
                takes_left = common == length or (common < both and keys[a + common] < keys[b + common])
                shared[right if takes_left else left] = common
            taken = left if takes_left else right
            merged_order[place], merged_shared[place] = order[taken], shared[taken]
            if takes_left:
                left += 1
            else:
                right += 1
