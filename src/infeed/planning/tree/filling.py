"""Filling passes with the branches of a prefix tree, one pass after another.

A pass starts on the heaviest branch that is left, and takes the heaviest whole branches that fit, nearest first. Where
no more fit, it may take a part of one. The prefix of such a branch is then computed again in a later pass.
"""

from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.kernels import inlined, int64, kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.heaps import first_at_least, set_value

_LOOKS = 16  # branches that one pass may look at in vain
_ANY = 1 << 62  # more tokens than a branch has


@kernel
def _grow(shared: Ints, lengths: Ints, parents: Ints, depths: Ints, firsts: Ints, ends: Ints) -> int:
    """Add a leaf for each sequence to a root, and a node where it parts from the one before. Returns the nodes."""
    count, fork, parents[0] = 1, 0, -1
    for place in range(len(lengths)):
        below = count - 1  # the latest leaf, and then its highest ancestor that this sequence does not reach
        while depths[fork] > shared[place]:
            ends[fork], below, fork = place, fork, parents[fork]
        if depths[fork] < shared[place]:
            parents[count], depths[count], firsts[count] = fork, shared[place], firsts[below]
            parents[below], fork, count = count, count, count + 1
        parents[count], depths[count], firsts[count], ends[count] = fork, lengths[place], place, place + 1
        count += 1
    while fork >= 0:
        ends[fork], fork = len(lengths), parents[fork]
    return count


class PrefixTree(NamedTuple):
    """Sorted sequences as a tree, with a leaf for each and a node wherever they part. Node 0 is the root.

    A node's *branch* is all that hangs from it, with the tokens that lead to it from its parent. The children of a
    node have consecutive numbers, heaviest branch first.
    """

    parents: Ints
    children: Ints  # [nodes, 2]: where they start and end
    depths: Ints  # in tokens
    sequences: Ints  # [nodes, 2]: where those of its branch start and end in the sorted order
    tokens: Ints  # the distinct tokens of its branch

    @classmethod
    def of(cls, shared: Ints, lengths: Ints) -> Self:
        """`shared` and `lengths` are as in `Prefixes`, for at least one sequence."""
        nodes = np.zeros((4, 2 * len(lengths)), np.int64)
        parents, depths, firsts, ends = nodes[:, : _grow(shared, lengths, *nodes)]
        before = starts_of(lengths - shared)
        tokens = before[ends] - before[firsts] + shared[firsts] - depths[np.maximum(parents, 0)]
        order = np.lexsort((-tokens, parents))
        parents, number = parents[order], np.append(np.argsort(order), -1)
        children = np.column_stack([parents.searchsorted(order, side) for side in ("left", "right")])
        return cls(number[parents], children, depths[order], np.column_stack([firsts, ends])[order], tokens[order])


class Rule(NamedTuple):
    """How passes are filled."""

    budget: int  # distinct tokens in a pass. No sequence may be longer.
    max_rows: int  # sequences in a pass
    worth: float  # A pass takes a part of a branch if it can gain this many tokens for each that is computed again.
    max_load: int = _ANY  # tokens in all the passes at one place
    spreads: bool = False  # whether a place shares that out among its passes, or fills the first ones first


class Division(NamedTuple):
    """Sequences in passes. Pass `p` runs at the place `p % shards`."""

    pass_of: Ints  # of each sequence
    tokens: Ints  # the distinct tokens of each pass


class _Left(NamedTuple):
    """What no pass has taken yet, for each branch."""

    tokens: Ints
    rows: Ints
    lightest: Array  # a max tree of `-tokens`, in which a branch that is gone has minus infinity


@inlined
def _first_child(tree: PrefixTree, left: _Left, node: int, start: int, most: int) -> int:
    """The first child of `node` from `start` on of which something is left, and at most so many tokens. Else -1."""
    child = first_at_least(left.lightest, -float(most), start) if start < tree.children[node, 1] else -1
    return child if child < tree.children[node, 1] else -1


@inlined
def _first_fitting(tree: PrefixTree, left: _Left, node: int, tokens: int, rows: int) -> int:
    """The first child of `node` that fits in so many tokens and rows, or -1 if none is soon found."""
    child = tree.children[node, 0] - 1
    for _ in range(_LOOKS if rows else 0):
        child = _first_child(tree, left, node, child + 1, tokens)
        if child < 0 or left.rows[child] <= rows:
            return child
    return -1


@inlined
def _detach(left: _Left, child: int, parent: int) -> None:
    left.tokens[parent] -= left.tokens[child]
    left.rows[parent] -= left.rows[child]
    set_value(left.lightest, child, -np.inf)


@inlined
def _attach(left: _Left, child: int, parent: int) -> None:
    if left.rows[child]:
        left.tokens[parent] += left.tokens[child]
        left.rows[parent] += left.rows[child]
        set_value(left.lightest, child, -float(left.tokens[child]))


@inlined
def _fill_pass(tree: PrefixTree, left: _Left, rule: Rule, budget: int, number: int, pass_of: Ints) -> int:
    """Take up to `budget` tokens for the pass with this `number`, and return how many.

    The walk detaches a branch while it is inside it. The pass has the first `paid` tokens of the way to `node` already.
    """
    node = paid = spent = rows = looks = int64(0)
    untried = tree.children[0, 0]  # the first child of `node` that the walk has not tried to take a part of
    while node >= 0:
        whole = _first_fitting(tree, left, node, budget - spent - (tree.depths[node] - paid), rule.max_rows - rows)
        part = _first_child(tree, left, node, untried, int64(_ANY)) if looks < _LOOKS and rows < rule.max_rows else -1
        if whole >= 0 and (rows or not 0 <= part < whole):  # An empty pass starts inside a heavier branch.
            spent, paid = spent + tree.depths[node] - paid + left.tokens[whole], tree.depths[node]
            rows += left.rows[whole]
            _detach(left, whole, node)
            for place in range(tree.sequences[whole, 0], tree.sequences[whole, 1]):
                if pass_of[place] < 0:
                    pass_of[place] = number
        elif part >= 0:
            again = tree.depths[part] - paid
            gain = min(budget - spent - again, left.tokens[part] * (rule.max_rows - rows) / left.rows[part])
            if left.rows[part] > 1 and gain >= (rule.worth * again if rows else 0):
                _detach(left, part, node)
                node, untried = part, tree.children[part, 0]
            else:
                untried, looks = part + 1, looks + 1
        else:
            node, child = tree.parents[node], node
            if node >= 0:
                _attach(left, child, node)
                untried, looks, paid = child + 1, looks + (paid < tree.depths[child]), min(paid, tree.depths[node])
    return spent


@kernel
def _fill(tree: PrefixTree, left: _Left, rule: Rule, pass_of: Ints, tokens: Ints, loads: Ints) -> None:
    for node in range(len(tree.tokens)):
        left.tokens[node], left.rows[node] = tree.tokens[node], tree.sequences[node, 1] - tree.sequences[node, 0]
        set_value(left.lightest, node, -float(tree.tokens[node]))
    for number in range(len(tokens)):
        if not left.rows[0]:
            break
        place, rounds_left = number % len(loads), len(tokens) // len(loads) - number // len(loads)
        budget = min(rule.budget, (rule.max_load - loads[place]) // (rounds_left if rule.spreads else 1))
        tokens[number] = _fill_pass(tree, left, rule, budget, number, pass_of)
        loads[place] += tokens[number]


def fill(tree: PrefixTree, rule: Rule, rounds: int, shards: int) -> Division:
    """Fill so many rounds of `shards` passes. The sequences are in sorted order, and -1 marks those that are left."""
    nodes = len(tree.tokens)
    left = _Left(np.empty(nodes, np.int64), np.empty(nodes, np.int64), np.full(2 << nodes.bit_length(), -np.inf))
    division = Division(np.full(tree.sequences[0, 1], -1, np.int64), np.zeros(rounds * shards, np.int64))
    _fill(tree, left, rule, *division, np.zeros(shards, np.int64))
    return division
