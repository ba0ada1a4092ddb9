"""Packing on the histogram: cheap methods first, and dearer ones only while a lower bound leaves room."""

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.planning.histogram import Histogram
from infeed.planning.pack.best_fit import best_fit_decreasing
from infeed.planning.pack.bounds import lower_bound
from infeed.planning.pack.columns import generate
from infeed.planning.pack.exact_fill import exact_fill
from infeed.planning.pack.patterns import Patterns, Problem
from infeed.planning.pack.squeeze import squeeze

# A method is skipped when the rows are already within one part in this many of the bound.
_GAP = 4_000
_MINIATURE_GAP = 500

_SEARCH_PIECES = 100_000  # in a miniature
_SEARCH_LIMIT = 2_000_000  # pieces that local search can take at all


def solve(histogram: Histogram, limits: Ints, max_segments: int | None) -> tuple[Patterns, int]:
    """Patterns that hold every piece, and a number of rows that no packing can beat."""
    segments = min(max_segments or histogram.total, histogram.total)
    empty = histogram.sizes.sum(axis=1) == 0
    whole = Problem(histogram.sizes, histogram.counts, limits, segments)
    problem, kinds = whole.with_counts(np.where(empty, 0, histogram.counts))
    patterns, bound = _search(problem) if len(kinds) else (Patterns.joined([]), 0)
    patterns = patterns.renamed(kinds)
    if empty[0]:
        fewest = -(-histogram.total // segments)
        patterns, bound = _with_empty(patterns, int(histogram.counts[0]), fewest), max(bound, fewest)
    return patterns, bound


def _search(problem: Problem) -> tuple[Patterns, int]:
    bound = lower_bound(problem)
    best = _greedy(problem, bound)
    if len(problem.limits) == 1 and best.rows > bound and problem.counts.sum() <= _SEARCH_PIECES:
        best = squeeze(problem, best, bound, briefly=True)
    if len(problem.limits) == 1 and best.rows > _near(bound, _GAP):
        most, bound = generate(problem, best, bound)
        rest, kinds = problem.with_counts(problem.counts - most.counts(len(problem.counts)))
        rounded = Patterns.joined([most, _greedy(rest, 0).renamed(kinds)]) if len(kinds) else most
        best = min(best, rounded, key=lambda patterns: patterns.rows)
    return _squeezed(problem, best, bound), bound


def _near(bound: int, gap: int) -> int:
    """The rows that count as meeting `bound`: within one part in `gap`."""
    return bound + bound // gap


def _greedy(problem: Problem, bound: int) -> Patterns:
    best = best_fit_decreasing(problem)
    other = exact_fill(problem) if best.rows > bound and len(problem.limits) == 1 else None
    return other if other and other.rows < best.rows else best


def _squeezed(problem: Problem, start: Patterns, bound: int) -> Patterns:
    """Local search works on single pieces, so a large problem is solved in miniature and the answer repeated."""
    goal, total = _near(bound, _GAP), int(problem.counts.sum())
    if start.rows <= goal:
        return start
    copies = total // _SEARCH_PIECES
    miniature, kinds = problem.with_counts(problem.counts // max(1, copies))
    if copies < 2 or 2 * copies * miniature.counts.sum() < total:
        return squeeze(problem, start, goal) if total <= _SEARCH_LIMIT else start
    if len(problem.limits) == 1 and start.rows <= _near(bound, _MINIATURE_GAP):
        return start
    small = squeeze(miniature, best_fit_decreasing(miniature), lower_bound(miniature)).renamed(kinds)
    full = np.argsort(small.sums((problem.sizes * 1024 // problem.limits).sum(axis=1)), kind="stable")[1:]
    most = small.select(full, small.repeats[full] * copies)  # The emptiest pattern is not worth repeating.
    rest, kinds = problem.with_counts(problem.counts - most.counts(len(problem.counts)))
    others = best_fit_decreasing(rest)
    others = squeeze(rest, others, lower_bound(rest)) if rest.counts.sum() <= _SEARCH_LIMIT else others
    return min(start, Patterns.joined([most, others.renamed(kinds)]), key=lambda patterns: patterns.rows)


def _with_empty(patterns: Patterns, count: int, fewest_rows: int) -> Patterns:
    """Add `count` pieces of kind 0, which take no room, to the rows that have the fewest pieces."""
    new_rows = np.array([max(0, fewest_rows - patterns.rows)])
    patterns = Patterns.joined([patterns, Patterns(np.empty(0, np.int64), np.array([0]), new_rows)])
    lengths, repeats = patterns.lengths, patterns.repeats
    level, too_high = 0, int(lengths.max()) + count + 1  # find the highest level that all rows can be raised to
    while too_high - level > 1:
        middle = (level + too_high) // 2
        enough = (np.maximum(middle - lengths, 0) * repeats).sum() <= count
        level, too_high = (middle, too_high) if enough else (level, middle)
    added = np.maximum(level - lengths, 0)
    able = np.where(lengths <= level, repeats, 0)
    higher = np.clip(count - (added * repeats).sum() - starts_of(able)[:-1], 0, able)  # rows that get one more
    repeats, added = np.append(repeats - higher, higher), np.append(added, added + 1)
    used = np.flatnonzero(repeats)
    patterns, added = patterns.select(used % len(lengths), repeats[used]), added[used]
    kinds = np.insert(patterns.kinds, np.repeat(starts_of(patterns.lengths)[1:], added), 0)
    return Patterns(kinds, patterns.lengths + added, patterns.repeats)
