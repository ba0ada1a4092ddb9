"""Packing on the histogram: cheap methods first, and dearer ones only while a lower bound leaves room."""

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.planning.histogram import Histogram
from infeed.planning.pack.best_fit import best_fit_decreasing
from infeed.planning.pack.bounds import lower_bound
from infeed.planning.pack.exact_fill import exact_fill
from infeed.planning.pack.patterns import Patterns, Problem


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
    best, bound = best_fit_decreasing(problem), lower_bound(problem)
    if best.rows > bound and len(problem.limits) == 1 and (other := exact_fill(problem)) and other.rows < best.rows:
        best = other
    return best, bound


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
