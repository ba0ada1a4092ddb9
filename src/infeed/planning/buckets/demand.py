"""What shapes are needed for, when steps are given or constraints hold."""

import numpy as np

from infeed.arrays.random import derive, permutation
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.first_fit import first_fit
from infeed.planning.arrange.line import Line, order_by, runs_of
from infeed.planning.arrange.room import Room
from infeed.planning.histogram import Histogram
from infeed.planning.layout import longest
from infeed.planning.pieces import Pieces

_SAMPLE = 1 << 16  # pieces in the steps that are tried
_WEIGHT = 64  # of what those steps need, against the sizes as they are


def needed_by_steps(histogram: Histogram, room: Room, costs: Array, shards: int, per_step: int) -> Histogram:
    """The sizes that examples are padded to in random steps, if each round may have any shape.

    Every real size stays, with little weight, so that shapes which hold these hold all.
    """
    total, rising = histogram.total, np.argsort(costs, kind="stable")
    count = min(max(_SAMPLE, min(per_step, 16 * _SAMPLE)), 16 * total if per_step < total else total)
    ranks = permutation(count, derive("steps")).astype(np.int64) * total // count
    kinds = rising[np.searchsorted(np.cumsum(histogram.counts[rising]), ranks, side="right")]
    line = Line(kinds, kinds, np.arange(count) // per_step, np.zeros_like(kinds), kinds[:0]).falling(costs)
    round_of = first_fit(line, room._replace(rows=np.maximum(room.rows, 1) * shards), 1, even=False)[0]
    order = order_by(round_of)
    starts = runs_of(round_of[order])
    sizes = np.vstack([histogram.sizes, longest(histogram, line.kinds[order], starts)])
    counts = np.append(histogram.counts, np.diff(starts) * _WEIGHT * total // count)
    return Histogram(sizes, counts).merged(sizes)[0]


def rows_to_fill(pieces: Pieces, bucket_of: Ints, rows: Ints, shards: int) -> Ints:
    """For each bucket, the fewest rows that take no more steps than `rows` do under the constraints."""
    chosen = np.flatnonzero(pieces.kinds < len(bucket_of))
    line = Line.of(pieces, chosen, bucket_of[pieces.kinds[chosen]])
    line = line.take(order_by(line.steps, line.groups))
    cells = runs_of(line.steps, line.groups)
    buckets, counts, commonest = line.steps[cells[:-1]], np.diff(cells), line.commonest(cells)

    def steps(rows: Ints) -> Array:
        return -(-np.bincount(buckets, np.maximum(-(-counts // rows[buckets]), commonest), len(rows)) // shards)

    fewest, too_few = steps(rows), np.zeros_like(rows)
    while (rows - too_few > 1).any():
        middle = (rows + too_few + 1) // 2
        enough = steps(middle) <= fewest
        rows, too_few = np.where(enough, middle, rows), np.where(enough, too_few, middle)
    return rows
