"""Packing on the histogram: cheap methods first, and dearer ones only while a lower bound leaves room."""

import numpy as np

from infeed.arrays.random import derive, permutation
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.planning.pack.columns import generate
from infeed.planning.pack.patterns import Patterns, Problem, best_fit_decreasing, exact_fill, lower_bound
from infeed.planning.packing_state import PackingState
from infeed.planning.sizes import Histogram
from infeed.planning.swaps import squeeze

# A method is skipped when the rows are already within one part in this many of the bound.
_GAP = 4_000
_MINIATURE_GAP = 500

_SEARCH_PIECES = 100_000  # in a miniature
_SEARCH_LIMIT = 2_000_000  # pieces that local search can take at all
_WORK = 40_000_000  # swaps that it tries
_WORK_PER_PIECE = 10_000


def solve(histogram: Histogram, limits: Ints, max_segments: int | None) -> tuple[Patterns, int]:
    """Patterns that hold every piece, and a number of rows that no packing can beat."""
    segments = min(max_segments or histogram.total, histogram.total)
    empty = histogram.sizes.sum(axis=1) == 0
    whole = Problem(histogram.sizes, histogram.counts, limits, segments)
    problem, size_classes = whole.with_counts(np.where(empty, 0, histogram.counts))
    patterns, bound = _search(problem) if len(size_classes) else (Patterns.joined([]), 0)
    patterns = patterns.renamed(size_classes)
    if empty[0]:
        fewest = -(-histogram.total // segments)
        patterns, bound = _with_empty(patterns, int(histogram.counts[0]), fewest), max(bound, fewest)
    return patterns, bound


def _search(problem: Problem) -> tuple[Patterns, int]:
    bound = lower_bound(problem)
    best = _greedy(problem, bound)
    if len(problem.limits) == 1 and best.rows > bound and problem.counts.sum() <= _SEARCH_PIECES:
        best = _fewer_rows(problem, best, bound, briefly=True)
    if len(problem.limits) == 1 and best.rows > _near(bound, _GAP):
        most, bound = generate(problem, best, bound)
        rest, size_classes = problem.with_counts(problem.counts - most.counts(len(problem.counts)))
        rounded = Patterns.joined([most, _greedy(rest, 0).renamed(size_classes)]) if len(size_classes) else most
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
    miniature, size_classes = problem.with_counts(problem.counts // max(1, copies))
    if copies < 2 or 2 * copies * miniature.counts.sum() < total:
        return _fewer_rows(problem, start, goal) if total <= _SEARCH_LIMIT else start
    if len(problem.limits) == 1 and start.rows <= _near(bound, _MINIATURE_GAP):
        return start
    small = _fewer_rows(miniature, best_fit_decreasing(miniature), lower_bound(miniature)).renamed(size_classes)
    full = np.argsort(small.sums((problem.sizes * 1024 // problem.limits).sum(axis=1)), kind="stable")[1:]
    most = small.select(full, small.repeats[full] * copies)  # The emptiest pattern is not worth repeating.
    rest, size_classes = problem.with_counts(problem.counts - most.counts(len(problem.counts)))
    others = best_fit_decreasing(rest)
    others = _fewer_rows(rest, others, lower_bound(rest)) if rest.counts.sum() <= _SEARCH_LIMIT else others
    return min(start, Patterns.joined([most, others.renamed(size_classes)]), key=lambda patterns: patterns.rows)


def _fewer_rows(problem: Problem, start: Patterns, goal: int, *, briefly: bool = False) -> Patterns:
    """Take the emptiest rows away and squeeze their pieces into the others, while that succeeds, down to `goal`."""
    each = start.select(np.repeat(np.arange(len(start.repeats)), start.repeats), np.ones(start.rows, np.int64))
    order = np.argsort(-each.size_classes, kind="stable")
    size_classes, row_of = each.size_classes[order], np.repeat(np.arange(start.rows), each.lengths)[order]
    state = PackingState.of(problem.sizes, size_classes, problem.limits, problem.segments)
    loads, best, stride = (problem.sizes / problem.limits).sum(axis=1)[size_classes], start.rows, start.rows
    work, failures = min(_WORK, _WORK_PER_PIECE * (20 + len(size_classes))) // (8 if briefly else 1), 0
    while best > goal and work > 0 and failures < 2 + 1000 // len(size_classes):
        stride = max(1, min(stride, (best - goal + 1) // 2))
        fullest_first = np.argsort(np.argsort(-np.bincount(row_of, loads), kind="stable"))
        target, key, state.row_of[:] = best - stride, derive("squeeze", work), fullest_first[row_of]
        homeless = np.flatnonzero(state.row_of >= target)
        state.row_of[homeless] = target - 1 - permutation(len(homeless), key) % target
        rows, most, patience = np.array([[target], [work], [20_000 + 20 * len(size_classes)]])
        tries = int(squeeze(state, np.array([0, len(size_classes)]), rows, most, patience, key)[0])
        work -= abs(tries) + 8 * len(size_classes)
        if tries < 0:
            stride, failures = stride // 3, failures + (stride == 1)
        else:
            row_of, best = state.row_of.copy(), target
    if best == start.rows:
        return start
    lengths = np.bincount(row_of)
    lengths = lengths[lengths > 0]
    return Patterns(size_classes[np.argsort(row_of, kind="stable")], lengths, np.ones_like(lengths))


def _with_empty(patterns: Patterns, count: int, fewest_rows: int) -> Patterns:
    """Add `count` pieces of size class 0, which take no room, to the rows that have the fewest pieces."""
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
    size_classes = np.insert(patterns.size_classes, np.repeat(starts_of(patterns.lengths)[1:], added), 0)
    return Patterns(size_classes, patterns.lengths + added, patterns.repeats)
