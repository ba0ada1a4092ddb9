"""`Dynamic`: as many examples of similar size as the budget allows, each shard in a shape of its own."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar

import numpy as np

from infeed.arrays.random import permutation
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.balance import in_even_places, rounded_up
from infeed.planning.layout import EpochRandom, Layout, longest, padded_layout
from infeed.planning.padded import Budgeted, dealt, longest_in_rounds, with_lengths
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, Fit, FrozenShapes, Tail
from infeed.planning.seating import ShapeLimits, seat
from infeed.planning.sizes import MAX_NUMBER, Histogram, band_tops
from infeed.planning.table import PieceTable, order_by, runs_of

# Under constraints, shards are made smaller until the whole plan has this fill, or less if `spread` is wide.
_FILL = 0.905
# To that end a shard refuses a piece that would take its own fill below a share of that. These are tried in turn.
_STRICTNESS = np.array([0, 0.8, 0.9, 0.95, 0.98, 1, 1.03])


@dataclass(frozen=True, repr=False)
class Dynamic(Budgeted):
    """As many examples as fit in `budget`, drawn from bands of similar size. For eager PyTorch and inference.

    Args:
        budget: The most that `rows * cost(*lengths)` may be in a shard, padding included.
        multiple_of: Lengths are rounded up to this; a tuple gives one for each dimension.
        spread: How wide a band is, as a share of its smallest size. Wider bands mix more and pad more.
    """

    budget: int
    multiple_of: int | Sequence[int] = 1
    spread: float = 0.05

    same_shape: ClassVar[bool] = False
    strain_limit: ClassVar[float] = 3  # More shards make smaller batches, but no filler.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("budget")
        self._check("multiple_of", per_dimension=True)
        if isinstance(self.spread, int) and abs(self.spread) > MAX_NUMBER:
            raise ValueError("spread is beyond the limit of 10**308. It is a share, such as 0.05.")
        if not isinstance(self.spread, Real) or not self.spread >= 0:
            raise ValueError(f"spread must be a number of at least 0, such as 0.05; got {self.spread!r}.")

    @property
    def pads_to_longest(self) -> bool:
        return self.multiple_of == 1

    def _bands(self, histogram: Histogram) -> tuple[Ints, Ints, Ints]:
        """The bands, lined up: the place of each size class's, and the lengths and count of each."""
        lengths = self._padded(histogram.sizes)
        steering = lengths.T[self._steering(lengths)]
        bands, band_of = histogram.merged(np.column_stack([band_tops(column, self.spread) for column in steering]))
        tops = np.zeros((len(bands.counts), lengths.shape[1]), np.int64)
        np.maximum.at(tops, band_of, lengths)
        sequence = _along_curve(bands.sizes)[::-1]
        return np.argsort(sequence)[band_of], tops[sequence], bands.counts[sequence]

    def fill_histogram(self, histogram: Histogram, shards: int, tail: Tail) -> Fit:
        band_of, tops, members = self._bands(histogram)
        counts = self._cut(tops, members)
        if tail == "pad":
            counts = _divide(counts, -len(counts) % shards)
        return _DynamicFit(self, band_of, len(tops), counts.astype(np.int32), shards)

    def fill_pieces(self, pieces: Pieces, shards: int, per_step: int | None) -> Arranger:
        if per_step:
            lengths = self._padded(pieces.histogram.sizes)
            return _OwnShapes(self, self._grid(lengths), self.costs(lengths), None)
        band_of, tops, _ = self._bands(pieces.histogram)
        grid = self._grid(tops)
        fill = _FILL / max(1, (1 + self.spread) / (1 + Dynamic.spread))
        return _OwnShapes(self, grid._replace(sizes=grid.sizes[band_of]), -band_of, fill)

    def _cut(self, tops: Ints, counts: Ints) -> Ints:
        """Cut the line of bands into shards that are within budget whichever members they get."""
        ends, rows = np.cumsum(counts), np.maximum(self._rows(tops), 1)
        shards: list[tuple[int, int]] = []  # rows, and how many such shards
        at = 0
        while at < ends[-1]:
            first = int(np.searchsorted(ends, at, side="right"))
            if inside := int((ends[first] - at) // rows[first]):
                shards.append((int(rows[first]), inside))
            else:
                reach = slice(first, int(np.searchsorted(ends, at + rows[first])) + 1)
                allowed = self._rows(np.maximum.accumulate(tops[reach]))
                shards.append((int(np.minimum(ends[reach] - at, allowed).max()), 1))
            at += shards[-1][0] * shards[-1][1]
        return np.repeat(*np.array(shards).T)


def _along_curve(points: Ints) -> Ints:
    """Order points along a Hilbert curve, on which neighbours are close in every dimension (Skilling, 2004)."""
    if points.shape[1] == 1:
        return np.argsort(points[:, 0], kind="stable")
    x = list(points.T.copy())
    bits = [1 << power for power in range(int(points.max()).bit_length())][::-1]
    for bit in bits[:-1]:
        for axis in x:
            is_set = (axis & bit) > 0
            exchanged = np.where(is_set, 0, (x[0] ^ axis) & (bit - 1))
            x[0] ^= np.where(is_set, bit - 1, exchanged)
            axis ^= exchanged
    # Read level by level, the bits are now the Gray code of the distance along the curve.
    digits = np.logical_xor.accumulate([(axis & bit) > 0 for bit in bits for axis in x])
    return np.lexsort(np.packbits(digits, axis=0)[::-1])


def _divide(counts: Ints, extra: int) -> Ints:
    """Make `extra` more shards by dividing those with the most rows."""
    parts = np.ones(len(counts), np.int64)
    heap = [(-float(counts[s]), s) for s in np.argsort(-counts, kind="stable")[:extra].tolist()]
    for _ in range(extra):
        shard = heap[0][1]
        parts[shard] += 1
        heapq.heapreplace(heap, (-counts[shard] / parts[shard], shard))
    return np.asarray((np.repeat(counts, parts) + ranges(0, parts)) // np.repeat(parts, parts))


@dataclass(frozen=True)
class _DynamicFit:
    policy: Dynamic
    band_of: Ints  # of each size class
    bands: int
    counts: Ints  # of each shard, along the line of bands
    shards: int

    def frozen_shapes(self) -> FrozenShapes:
        return {}

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        order, _, size_classes = pieces.grouped(self.band_of, self.bands, random.key("pieces"), with_size_classes=True)
        starts = starts_of(self.counts)
        lengths = self.policy._padded(longest(pieces.histogram, size_classes, starts).astype(np.int64))
        # Shards left over are dropped at random, so every example runs the same risk.
        sequence = permutation(len(self.counts), random.always("shards"))[len(self.counts) % self.shards :]
        sequence = sequence if random.shuffle else np.sort(sequence)
        return padded_layout(pieces, order, starts, np.maximum(self.counts, 1), lengths, sequence)


@dataclass(frozen=True)
class _OwnShapes(Arranger):
    """Each shard is as large as its examples make it."""

    policy: Dynamic
    limits: ShapeLimits
    weights: Array  # of each size class; the greatest go first
    fill: float | None  # to be reached, even if that takes more shards. With None, the fewest shards are made even.

    def interchangeable(self, pieces: Pieces) -> Ints:
        return np.asarray(np.unique(self.weights, return_inverse=True)[1])

    def tightened(self, layout: Layout, shards: int) -> Layout:
        return with_lengths(layout, self.policy._padded(longest_in_rounds(layout, 1)))

    def _lengths(self, pieces: Pieces, size_classes: Ints, starts: Ints) -> Ints:
        return self.policy._padded(longest(pieces.histogram, size_classes, starts).astype(np.int64))

    def _shards(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool) -> tuple[PieceTable, Ints, Array]:
        """The table shard by shard, where each starts, and what each costs."""
        wanted = self.policy.costs(self.policy._padded(pieces.histogram.sizes))[table.size_classes].sum()
        for least in (0.0,) if quick or self.fill is None else self.fill * _STRICTNESS:
            shard_of = seat(table, self.limits._replace(least=least), shards, even=self.fill is None)[0]
            order = order_by(shard_of)
            starts = runs_of(shard_of[order])
            costs = np.diff(starts) * self.policy.costs(self._lengths(pieces, table.size_classes[order], starts))
            if wanted >= (self.fill or 0) * costs.sum():
                break
        return table.take(order), starts, costs

    def arrange(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool = False) -> Layout:
        table, runs, costs = self._shards(pieces, table.falling(self.weights), shards, quick)
        counts, steps = np.diff(runs), runs_of(table.parts[runs[:-1]])
        parts = rounded_up(np.ones_like(counts), costs, counts, steps, shards)
        table, starts = dealt(table, runs, parts)
        rows, lengths = np.maximum(np.diff(starts), 1), self._lengths(pieces, table.size_classes, starts)
        steps = starts_of(parts)[steps]
        sequence = in_even_places(rows * self.policy.costs(lengths), steps, shards)
        layout = padded_layout(pieces, table.pieces.astype(np.int32), starts, rows, lengths, sequence)
        return replace(layout, steps=steps)
