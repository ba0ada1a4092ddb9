"""`Dynamic`: as many examples of similar size as the budget allows, each shard in a shape of its own."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np

from infeed.arrays.random import permutation
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.planning.arrange.padded import OwnShapes
from infeed.planning.histogram import Histogram, class_tops
from infeed.planning.layout import EpochRandom, Layout, longest, padded_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, Budgeted, Fit, FrozenShapes, Tail
from infeed.planning.sizes import MAX_NUMBER

_FILL = 0.905  # that is worth more shards under constraints, with a `spread` up to the default


@dataclass(frozen=True, repr=False)
class Dynamic(Budgeted):
    """As many examples as fit in `budget`, drawn from size classes. For eager PyTorch and inference.

    Args:
        budget: The most that `rows * cost(*lengths)` may be in a shard, padding included.
        multiple_of: Lengths are rounded up to this; a tuple gives one for each dimension.
        spread: How wide a size class is, as a share of its smallest size. Wider classes mix more and pad more.
    """

    budget: int
    multiple_of: int | Sequence[int] = 1
    spread: float = 0.05

    same_shape: ClassVar[bool] = False
    slack: ClassVar[float] = 3  # More shards make smaller batches, but no filler.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("budget")
        self._check("multiple_of", per_dimension=True)
        if isinstance(self.spread, int) and abs(self.spread) > MAX_NUMBER:
            raise ValueError("spread is beyond the limit of 10**308. It is a share, such as 0.05.")
        if not isinstance(self.spread, Real) or not self.spread >= 0:
            raise ValueError(f"spread must be a number of at least 0, such as 0.05; got {self.spread!r}.")

    def _line(self, histogram: Histogram) -> tuple[Ints, Ints, Ints]:
        """The size classes, lined up: the place of each kind's, and the lengths and count of each."""
        lengths = self._padded(histogram.sizes)
        steering = lengths.T[self._steering(lengths)]
        classes, class_of = histogram.merged(np.column_stack([class_tops(column, self.spread) for column in steering]))
        tops = np.zeros((len(classes.counts), lengths.shape[1]), np.int64)
        np.maximum.at(tops, class_of, lengths)
        sequence = _along_curve(classes.sizes)[::-1]
        return np.argsort(sequence)[class_of], tops[sequence], classes.counts[sequence]

    def fit(self, histogram: Histogram, shards: int, tail: Tail) -> Fit:
        class_of, tops, members = self._line(histogram)
        counts = self._cut(tops, members)
        if tail == "pad":
            counts = _divide(counts, -len(counts) % shards)
        return _DynamicFit(self, class_of, len(tops), counts.astype(np.int32), shards)

    def arranger(self, pieces: Pieces, shards: int, per_step: int | None) -> Arranger:
        if per_step:
            lengths = self._padded(pieces.histogram.sizes)
            return OwnShapes(self, self._grid(lengths), self.costs(lengths), self._padded, None)
        class_of, tops, _ = self._line(pieces.histogram)
        room = self._grid(tops)
        fill = _FILL / max(1, (1 + self.spread) / (1 + Dynamic.spread))
        return OwnShapes(self, room._replace(sizes=room.sizes[class_of]), -class_of, self._padded, fill)

    def _cut(self, tops: Ints, counts: Ints) -> Ints:
        """Cut the line of classes into shards that are within budget whichever members they get."""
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
    class_of: Ints  # of each kind
    classes: int
    counts: Ints  # of each shard, along the line of classes
    shards: int

    def held(self) -> FrozenShapes:
        return {}

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        order, _, kinds = pieces.grouped(self.class_of, self.classes, random.key("pieces"), with_kinds=True)
        starts = starts_of(self.counts)
        lengths = self.policy._padded(longest(pieces.histogram, kinds, starts).astype(np.int64))
        # Shards left over are dropped at random, so every example runs the same risk.
        sequence = permutation(len(self.counts), random.always("shards"))[len(self.counts) % self.shards :]
        sequence = sequence if random.shuffle else np.sort(sequence)
        return padded_layout(pieces, order, starts, np.maximum(self.counts, 1), lengths, sequence)
