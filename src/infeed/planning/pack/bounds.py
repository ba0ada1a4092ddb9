"""Quick lower bounds on the number of rows. All are exact integer arithmetic."""

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.planning.pack.patterns import Problem


def lower_bound(problem: Problem) -> int:
    bounds = [-(-int(problem.counts.sum()) // problem.segments)]
    for sizes, length in zip(problem.sizes.T, problem.limits.tolist(), strict=True):
        order = np.argsort(sizes, kind="stable")
        bounds.append(_by_threshold(sizes[order], problem.counts[order], length))
        bounds.append(_by_count(sizes[order], problem.counts[order], length))
        bounds.extend(_by_parts(sizes, problem.counts, length, parts) for parts in range(1, 17))
    return max(bounds)


def _by_threshold(sizes: Ints, counts: Ints, length: int) -> int:
    """Ignore pieces below a threshold; then one that leaves less room than that fills its row (Martello and Toth)."""
    thresholds = np.append(0, sizes[2 * sizes <= length])
    first, alone = np.searchsorted(sizes, thresholds), np.searchsorted(sizes, length - thresholds, side="right")
    cells, pieces = starts_of(sizes * counts), starts_of(counts)
    return int((pieces[-1] - pieces[alone] - (cells[first] - cells[alone]) // length).max())


def _by_count(sizes: Ints, counts: Ints, length: int) -> int:
    """A row holds `length // size` pieces at most of that size or larger, which settles sizes that are all alike."""
    as_large, real = counts[::-1].cumsum()[::-1], sizes > 0
    return int((-(-as_large[real] // (length // sizes[real]))).max(initial=0))


def _by_parts(sizes: Ints, counts: Ints, length: int, parts: int) -> int:
    """Count a piece as the whole (parts + 1)-ths of a row that it exceeds; a row holds `parts` of those at most."""
    exceeded = np.maximum(sizes * (parts + 1) - 1, 0) // length
    return -(-int((exceeded * counts).sum()) // parts)
