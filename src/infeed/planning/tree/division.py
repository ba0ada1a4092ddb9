"""Dividing the sequences of one step into passes: first the fewest rounds, and then the least work at any one place.

A *round* is a pass at each of `shards` places. Filling is quick, so it is tried in several *ways*: under several rules,
and both on the tree as it is and on one whose branches are its `clusters`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from infeed.arrays.prefixes import Prefixes
from infeed.arrays.types import Ints
from infeed.planning.balance import in_even_places
from infeed.planning.tree.clusters import clusters
from infeed.planning.tree.filling import Division, PrefixTree, Rule, fill

_WORTHS = 32.0, 6.0, 2.0, 0.75, 0.0  # from passes that seldom part a branch to those that are as full as can be
_EVEN = 1.01  # the slowest place over the mean, at which the search ends
_UNEVEN = 1.05  # and above which a division is passed over, if another keeps to this and to its overhead
_PRECISION = 512  # The least load of the slowest place is sought to one part in so many.


def _apart(prefixes: Prefixes, labels: Ints) -> Prefixes:
    """Sorted sequences by their `labels`, sharing nothing with those of another. `order` is their former places."""
    order = np.argsort(labels, kind="stable")
    follows, shared = np.flatnonzero(np.diff(labels[order]) == 0), np.zeros_like(order)
    shared[follows + 1] = prefixes.in_common(order[follows], order[follows + 1])
    return Prefixes(order, shared, prefixes.lengths[order])


class _Sequences(NamedTuple):
    """Sorted sequences in a tree, which may have them in another order."""

    tree: PrefixTree
    places: Ints  # of each, in the tree's order

    def filled(self, rule: Rule, rounds: int, shards: int) -> Division:
        pass_of, tokens = fill(self.tree, rule, rounds, shards)
        return Division(pass_of[self.places], tokens)


def _clustered(prefixes: Prefixes, tree: PrefixTree, budget: int) -> _Sequences:
    """With a branch for each cluster, below what all sequences have in common."""
    order, shared, lengths = _apart(prefixes, clusters(tree, budget))
    shared[1:] = np.maximum(shared[1:], prefixes.shared[1:].min(initial=budget))
    return _Sequences(PrefixTree.of(shared, lengths), np.argsort(order))


@dataclass(frozen=True)
class _Search:
    """For the best division into a given number of rounds."""

    prefixes: Prefixes
    rounds: int
    shards: int
    max_tokens: float  # in all passes

    def placed(self, division: Division) -> Division:
        """With its passes at the places that make them most even. Any beyond the last round are empty."""
        tokens = np.append(division.tokens, np.zeros(self.shards, np.int64))[: self.rounds * self.shards]
        order = in_even_places(tokens, np.array([0, len(tokens)]), self.shards)
        return Division(np.argsort(order)[division.pass_of], tokens[order])

    def slowest(self, division: Division) -> int:
        return int(division.tokens.reshape(-1, self.shards).sum(axis=0).max())

    def is_within(self, division: Division, imbalance: float) -> bool:
        return bool(self.slowest(division) * self.shards <= imbalance * division.tokens.sum())

    def misses_a_bound(self, division: Division) -> bool:
        return bool(division.tokens.sum() > self.max_tokens) or not self.is_within(division, _UNEVEN)

    def rank(self, division: Division) -> tuple[bool, int, int]:
        """The least is the best."""
        return self.misses_a_bound(division), self.slowest(division), int(division.tokens.sum())

    def _bisected(self, best: Division, low: int, high: int, attempt: Callable[[int], Division]) -> Division:
        """Lower a limit for as long as the `attempt` under it still finds room for every sequence."""
        limit = high - 1 - low // _PRECISION  # Most ways are no better than the best, and fail here already.
        while high - low > 1 + low // _PRECISION and not self.is_within(best, _EVEN):
            if (division := attempt(limit)).pass_of.min() < 0:
                low = limit
            else:
                best, high = min(best, self.placed(division), key=self.rank), limit
            limit = (low + high) // 2
        return best

    def with_smaller_clusters(self, best: Division, tree: PrefixTree, rule: Rule) -> Division:
        """Even out the passes. This parts a deep tree where that repeats least."""

        def attempt(budget: int) -> Division:
            sequences = _clustered(self.prefixes, tree, budget)
            return sequences.filled(rule._replace(budget=budget), self.rounds, self.shards)

        least = max(self.prefixes.lengths.max(), best.tokens.mean())
        return self._bisected(best, int(least), rule.budget, attempt)

    def with_less_load(self, best: Division, sequences: _Sequences, rule: Rule) -> Division:
        """Even out the places. A greater load than that of `best` is worth trying if that misses a bound."""

        def attempt(load: int) -> Division:
            return sequences.filled(rule._replace(max_load=load), self.rounds, self.shards)

        most = int(self.max_tokens * _UNEVEN / self.shards) if self.misses_a_bound(best) else 0
        return self._bisected(best, self.prefixes.distinct // self.shards, max(most, self.slowest(best)), attempt)


def divide(
    prefixes: Prefixes, budget: int, shards: int = 1, *, max_rows: int | None = None, overhead: float = 1.2
) -> Division:
    """Put one or more sequences into the fewest rounds of `shards` passes, even across the places.

    Args:
        budget: The most distinct tokens in a pass. A longer sequence is alone in its pass, and counts as just so long.
        max_rows: The most sequences in a pass.
        overhead: Passes are saved only while they hold at most this many times the distinct tokens, or else as few as
            in any division that was found.
    """
    order, shared, lengths = prefixes
    count, budget = len(order), max(1, min(budget, int(lengths.sum())))
    is_over = lengths > budget  # Cut to the budget, two of these must still differ.
    shared = np.where(is_over | np.roll(is_over, 1), np.minimum(shared, budget - 1), shared)
    prefixes = Prefixes(order, shared.astype(np.int64), np.minimum(lengths, budget).astype(np.int64))

    tree = PrefixTree.of(prefixes.shared, prefixes.lengths)
    rules = [Rule(budget, min(max_rows or count, count), worth) for worth in _WORTHS]
    ways = list(product((_Sequences(tree, np.arange(count)), _clustered(prefixes, tree, budget)), rules))
    filled = [sequences.filled(rule, count, 1) for sequences, rule in ways]
    totals, needs = np.array([(one.tokens.sum(), one.pass_of.max() // shards + 1) for one in filled]).T
    max_tokens = max(overhead * prefixes.distinct, totals.min())
    rounds = int(needs[totals <= max_tokens].min())

    search, usable = _Search(prefixes, rounds, shards, max_tokens), np.flatnonzero(needs <= rounds)
    best = min((search.placed(filled[at]) for at in usable), key=search.rank)
    best = search.with_smaller_clusters(best, tree, rules[0])
    for sequences, rule in (ways[at] for at in usable):
        for spreads in (True, False) if rounds > 1 else (True,):
            best = search.with_less_load(best, sequences, rule._replace(spreads=spreads))

    # The sequences of two clusters may have more in common than their tree shows.
    places, shared, lengths = _apart(prefixes, best.pass_of)
    tokens = np.bincount(best.pass_of[places], lengths - shared, rounds * shards).astype(np.int64)
    return Division(best.pass_of[np.argsort(order)], tokens)
