"""Dividing the sequences of one step into passes: first the fewest rounds, and then the least work at any one place.

A *round* is a pass at each of `shards` places. Filling is quick, so it is tried under several rules.
"""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.prefixes import Prefixes
from infeed.planning.balance import in_even_places
from infeed.planning.tree.filling import Division, PrefixTree, Rule, fill

_WORTHS = 32.0, 6.0, 2.0, 0.75, 0.0  # from passes that seldom part a branch to those that are as full as can be
_EVEN = 1.01  # the slowest place over the mean, at which the search ends
_UNEVEN = 1.05  # and above which a division is passed over, if another keeps to this and to its overhead
_PRECISION = 512  # The least load of the slowest place is sought to one part in so many.


@dataclass(frozen=True)
class _Search:
    """For the best division of a tree into a given number of rounds."""

    tree: PrefixTree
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

    def rank(self, division: Division) -> tuple[bool, int, int]:
        """The least is the best."""
        total = int(division.tokens.sum())
        return total > self.max_tokens or not self.is_within(division, _UNEVEN), self.slowest(division), total

    def improved(self, best: Division, rule: Rule) -> Division:
        """Bisect the least load of a place with which `rule` still finds room for every sequence."""
        low, high = int(self.tree.tokens[0]) // self.shards, min(self.rounds * rule.budget, 2 * self.slowest(best))
        while high - low > 1 + low // _PRECISION and not self.is_within(best, _EVEN):
            load = (low + high) // 2
            division = fill(self.tree, rule._replace(max_load=load), self.rounds, self.shards)
            if division.pass_of.min() < 0:
                low = load
            else:
                best, high = min(best, self.placed(division), key=self.rank), load
        return best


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
    is_over = lengths > budget
    shared = np.where(is_over | np.roll(is_over, 1), np.minimum(shared, budget - 1), shared)
    tree = PrefixTree.of(shared.astype(np.int64), np.minimum(lengths, budget).astype(np.int64))

    rules = [Rule(budget, min(max_rows or count, count), worth) for worth in _WORTHS]
    filled = {rule: fill(tree, rule, count, 1) for rule in rules}
    needs = {rule: int(division.pass_of.max()) // shards + 1 for rule, division in filled.items()}
    max_tokens = max(overhead * tree.tokens[0], min(division.tokens.sum() for division in filled.values()))
    rounds = min(needs[rule] for rule in rules if filled[rule].tokens.sum() <= max_tokens)

    search, rules = _Search(tree, rounds, shards, max_tokens), [rule for rule in rules if needs[rule] <= rounds]
    best = min((search.placed(filled[rule]) for rule in rules), key=search.rank)
    for rule in rules:
        for spreads in (True, False)[:rounds]:
            best = search.improved(best, rule._replace(spreads=spreads))
    return Division(best.pass_of[np.argsort(order)], best.tokens)
