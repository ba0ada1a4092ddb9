"""Column generation for one dimension (Gilmore and Gomory): near-optimal patterns, and a bound that proves it.

The linear programme sees *levels*: sizes rounded up to a few hundred values on a grid of a few thousand cells.
So its patterns are valid for the real sizes. The bound is worked out apart, from sizes rounded down.
"""

from typing import Any

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.buckets.shapes import least_padding
from infeed.planning.pack.patterns import Patterns, Problem

_LEVELS = 384
_GRID = 8192
_LAYERS = 12  # a limit on segments up to this is part of the pricing; a higher one only rejects patterns
_ROUNDS = 60
_WORK = 300_000_000  # simplex pivots * entries in the matrix
_ONE = 1 << 30  # the price of a row; prices are integers, so that the bound is exact


@kernel
def _knapsack(sizes: Ints, prices: Ints, best: Ints) -> None:
    """`best[p, room]` = the most that `p` pieces are worth in `room`. With one layer, any number of pieces."""
    layers = len(best)
    for layer in range(min(1, layers - 1), layers):
        here, fewer = best[layer], best[max(0, layer - 1)]
        for i in range(len(sizes)):
            grown, price = here[sizes[i] :], prices[i]
            for room in range(len(grown) if price > 0 else 0):
                grown[room] = max(grown[room], fewer[room] + price)


@kernel
def _completions(sizes: Ints, prices: Ints, best: Ints, out: Ints) -> None:
    """`out[i]` counts the pieces of the most valuable row that has a piece `i`."""
    for first in range(len(sizes)):
        piece, room, layer = first, best.shape[1] - 1, len(best) - 1
        while piece >= 0:
            out[first, piece] += 1
            room, layer, piece = room - sizes[piece], max(0, layer - 1), -1
            for i in range(len(sizes) if best[layer, room] > 0 else 0):
                rest = room - sizes[i]
                if rest >= 0 and prices[i] > 0 and best[max(0, layer - 1), rest] + prices[i] == best[layer, room]:
                    piece = i


def _worth(sizes: Ints, prices: Ints, length: int, segments: int) -> Ints:
    """The knapsack table. A piece is worth trying only if it is dearer than all smaller ones."""
    best = np.zeros((segments + 1 if segments <= _LAYERS else 1, length + 1), np.int64)
    useful = prices > np.maximum.accumulate(np.append(0, prices[:-1]))
    _knapsack(sizes[useful], prices[useful], best)
    return best


def _levels(sizes: Ints, counts: Ints, length: int) -> Ints:
    """Sizes to round up to at the least loss, and never past a half, a third, ... of a row."""
    distinct, which = np.unique(sizes, return_inverse=True)
    ends = least_padding(np.bincount(which, counts).astype(np.int64), distinct, _LEVELS)
    fractions = np.searchsorted(distinct, length // np.arange(2, 17), side="right") - 1
    return np.asarray(distinct[np.union1d(ends, fractions[fractions >= 0])])


class _Master:
    """Use the fewest rows that give every level its places. A place may take a piece of any smaller level."""

    def __init__(self, demand: Ints) -> None:
        import highspy  # Most packings never get this far, and need not wait for the import.

        self._highs, self._optimal = highspy.Highs(), highspy.HighsModelStatus.kOptimal
        for option, value in {
            "output_flag": False,
            "solver": "simplex",
            "simplex_strategy": 4,
            "presolve": "off",
        }.items():
            self._highs.setOptionValue(option, value)
        count, none = len(demand), np.zeros(0, np.int32)
        self._highs.addRows(count, demand.astype(np.float64), np.full(count, np.inf), 0, none, none, np.zeros(0))
        self._add(np.eye(count - 1, count) - np.eye(count - 1, count, 1), cost=0.0)
        self.columns = np.zeros((0, count), np.int64)
        self._work = _WORK

    def _add(self, columns: Array, cost: float) -> None:
        (which, index), count = np.nonzero(columns), len(columns)
        starts = np.searchsorted(which, np.arange(count)).astype(np.int32)
        values, bounds = columns[which, index].astype(np.float64), (np.zeros(count), np.full(count, np.inf))
        self._highs.addCols(count, np.full(count, cost), *bounds, len(index), starts, index.astype(np.int32), values)

    def solve_with(self, columns: Ints) -> tuple[Array, Array] | None:
        """How often each column is used and each level's price, or None once the work limit is reached."""
        self._add(columns, cost=1.0)
        self.columns = np.vstack([self.columns, columns])
        entries = int(np.count_nonzero(self.columns))
        self._highs.setOptionValue("simplex_iteration_limit", max(1, self._work // entries))
        self._highs.run()
        self._work -= self._highs.getInfo().simplex_iteration_count * entries
        if self._highs.getModelStatus() != self._optimal:
            return None
        solution: Any = self._highs.getSolution()
        return np.array(solution.col_value[self.columns.shape[1] - 1 :]), np.array(solution.row_dual)


def generate(problem: Problem, start: Patterns, bound: int) -> tuple[Patterns, int]:
    """Patterns for nearly all the pieces (rounding leaves a few out), and a lower bound of at least `bound`."""
    sizes, limit = problem.sizes[:, 0], int(problem.limits[0])
    cell = -(-limit // _GRID)
    length = limit // cell
    rounded = np.minimum(-(-sizes // cell), length)  # A piece that fills the grid is alone in its row anyway.
    levels = _levels(rounded, problem.counts, length)
    level_of = np.searchsorted(levels, rounded)
    demand = np.bincount(level_of, problem.counts).astype(np.int64)
    master = _Master(demand)
    columns = np.diag(np.minimum(length // levels, problem.segments))
    columns = np.vstack([columns, _as_columns(start, level_of, levels, length)])
    uses, prices = np.zeros(0), np.zeros(len(levels), np.int64)
    for _ in range(_ROUNDS):
        if not len(columns) or (solution := master.solve_with(columns)) is None:
            break
        uses, prices = solution[0], np.maximum(solution[1] * _ONE, 0).astype(np.int64)
        best, columns = _worth(levels, prices, length, problem.segments), np.zeros((len(levels),) * 2, np.int64)
        if np.floor(uses.sum() + 0.5) <= max(bound, uses.sum() * _ONE / max(1, best[-1, -1]) * 1.00005):
            break
        _completions(levels, prices, best, columns)
        gains = (columns @ prices > _ONE + 1024) & (columns.sum(axis=1) <= problem.segments)
        columns = np.unique(columns[gains], axis=0)
    repeats = np.floor(uses + 1e-6).astype(np.int64)
    patterns = _seat(problem, level_of, master.columns[: len(uses)][repeats > 0], repeats[repeats > 0])
    return patterns, max(bound, _price_bound(problem, cell, levels, prices))


def _as_columns(patterns: Patterns, level_of: Ints, levels: Ints, length: int) -> Ints:
    """The most used of `patterns` that still fit when rounded up."""
    fitting = np.flatnonzero(patterns.sums(levels[level_of]) <= length)
    chosen = fitting[np.argsort(-patterns.repeats[fitting], kind="stable")[: 2 * _LEVELS]]
    patterns, columns = patterns.select(chosen, chosen), np.zeros((len(chosen), len(levels)), np.int64)
    np.add.at(columns, (np.repeat(np.arange(len(chosen)), patterns.lengths), level_of[patterns.size_classes]), 1)
    return np.unique(columns, axis=0)


def _seat(problem: Problem, level_of: Ints, columns: Ints, repeats: Ints) -> Patterns:
    """Give the places of the columns, largest first, the largest real pieces that they can take."""
    ends = np.cumsum(problem.counts[::-1])  # Pieces are ranked from the largest.
    larger = problem.counts.sum() - starts_of(problem.counts)[np.searchsorted(level_of, level_of, side="right")]
    first_that_fits = dict(zip(level_of.tolist(), larger.tolist(), strict=True))
    ranks: list[list[int]] = [[] for _ in columns]  # for each place, the piece that it takes in the first row
    rank = 0
    for which, column in np.argwhere(columns.T)[::-1].tolist():
        rank = max(rank, first_that_fits[which])
        for _ in range(columns[column, which]):
            ranks[column].append(rank)
            rank += repeats[column]
    parts = []
    for firsts, repeat in zip(map(np.array, ranks), repeats.tolist(), strict=True):
        changes = [ends[slice(*np.searchsorted(ends, [first, first + repeat]))] - first for first in firsts]
        cuts = np.unique(np.concatenate([[0, repeat], *changes]))  # the rows at which some place changes size class
        size_classes = len(ends) - 1 - np.searchsorted(ends, cuts[:-1, None] + firsts, side="right")
        lengths = (size_classes >= 0).sum(axis=1)
        parts.append(Patterns(size_classes[size_classes >= 0], lengths[lengths > 0], np.diff(cuts)[lengths > 0]))
    return Patterns.joined(parts)


def _price_bound(problem: Problem, cell: int, levels: Ints, prices: Ints) -> int:
    """Under any prices, the rows number at least the worth of all pieces over that of the dearest row (Farley)."""
    sizes, which = np.unique(problem.sizes[:, 0] // cell, return_inverse=True)
    counts, bounds = np.bincount(which, problem.counts).astype(np.int64), []
    # A size between two levels takes the price of the one below, or a price between theirs.
    stepped = np.append(0, prices)[np.searchsorted(levels, sizes, side="right")]
    sloped = np.interp(sizes, np.append(0, levels), np.append(0, prices)).astype(np.int64)
    for guess in (stepped, sloped):
        dearest = int(_worth(sizes, guess, int(problem.limits[0]) // cell, problem.segments)[-1, -1])
        bounds.append(-(-int((guess * counts).sum()) // max(1, dearest)))
    return max(bounds)
