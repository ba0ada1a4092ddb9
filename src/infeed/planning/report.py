"""Where a plan's cells go."""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.types import Ints
from infeed.planning.layout import Layout
from infeed.planning.policy import Policy
from infeed.planning.sizes import count

_SAMPLE = 1 << 21  # pieces whose row-mates are followed into the next epoch


@dataclass(frozen=True)
class Report:
    """One epoch in numbers. Cells in equal `real_cells + dropped_cells + truncated_cells`."""

    examples: int  # in the source
    steps: int
    shapes: int
    fill: float  # real cells / all cells emitted
    rows: int  # that hold an example
    rows_lower_bound: int  # no arrangement of the same pieces has fewer
    filler_rows: int
    dropped: int  # examples, or parts of split ones, lost to oversize="drop" or remainder="drop"
    truncated: int  # examples cut short
    split: int  # examples cut into several pieces
    imbalance: float  # the cost of each step's costliest place over that of its mean place, through the epoch
    recurrence: float  # the share of row-mates, or unless packed shard-mates, that meet again next epoch
    real_cells: int
    padding_cells: int  # unused, in rows that hold an example
    filler_cells: int  # in rows that hold none
    dropped_cells: int
    truncated_cells: int


def _pairs(counts: Ints) -> int:
    return int((counts.astype(np.int64) * (counts - 1)).sum()) // 2


def _recurrence(handed: Ints, layout: Layout, following: Layout) -> float:
    now, later = layout.company, following.company
    now = now[: np.searchsorted(np.cumsum(now), _SAMPLE) + 1]
    group = np.full(len(layout.pieces), -1, np.int32)
    group[following.held_by(slice(None))] = np.repeat(np.arange(len(later), dtype=np.int32), later)
    first, second = np.repeat(np.arange(len(now)), now), group[handed[: now.sum()]]
    together = np.unique((first * len(later) + second)[second >= 0], return_counts=True)[1]
    return _pairs(together) / max(1, _pairs(now))


def make_report(layout: Layout, following: Layout | None, policy: Policy, shards: int, shapes: int) -> Report:
    """Describe `layout`. `following` is the next epoch's, if that has the same examples."""
    pieces, histogram, oversized = layout.pieces, layout.pieces.histogram, layout.pieces.oversized
    handed = layout.held_by(slice(None))
    size_classes = pieces.size_classes[handed]
    counts, cells = count(size_classes, len(histogram.counts)), policy.cells(histogram.sizes)
    real_rows = layout.company
    if layout.row_starts is not None:
        real_rows = np.count_nonzero(real_rows.reshape(len(layout.firsts), -1), axis=1)
    filler_rows, row_cells = layout.shapes[:, 0] - real_rows, policy.cells(layout.shapes[:, 1:].astype(np.int64))
    real, used, filler = (
        round((a * b).sum()) for a, b in [(counts, cells), (real_rows, row_cells), (filler_rows, row_cells)]
    )
    costs = np.add.reduceat(layout.costs(policy.costs).reshape(-1, shards), layout.steps[:-1] // shards)
    return Report(
        examples=pieces.examples,
        steps=len(costs),
        shapes=shapes,
        fill=real / max(1, used + filler),
        rows=int(real_rows.sum()),
        rows_lower_bound=max(1, int(real_rows.sum()) - layout.spare_rows),
        filler_rows=int(filler_rows.sum()),
        dropped=oversized.dropped + histogram.total - len(handed),
        truncated=oversized.truncated,
        split=oversized.split,
        imbalance=float(costs.max(axis=1).sum() / costs.mean(axis=1).sum()) if costs.any() else 1.0,
        recurrence=_recurrence(handed, layout, following) if following else 0.0,
        real_cells=real,
        padding_cells=used - real,
        filler_cells=filler,
        dropped_cells=oversized.dropped_cells + round(((histogram.counts - counts) * cells).sum()),
        truncated_cells=oversized.truncated_cells,
    )
