"""The `Buckets` policy, and dealing examples into its shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from infeed.arrays.random import derive, permutation, shuffle
from infeed.arrays.runs import even_split, ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.buckets.shapes import JointSearch, first_holding, least_emitted
from infeed.planning.buckets.tails import Bucket, Share, carried_tails, dropped_tails, padded_tails
from infeed.planning.layout import EpochRandom, Layout, check_cells, longest, padded_layout
from infeed.planning.padded import Budgeted, ListedShapes
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, Cost, Fit, FrozenShapes, Tail
from infeed.planning.seating import ShapeLimits, seat
from infeed.planning.sizes import MAX_SIZE, UNFIT, Histogram, bounded
from infeed.planning.table import NO_KEYS, PieceTable, order_by, runs_of

_CROWD = 16  # examples of the largest length in a sample, from which the data is taken to end there
_SAMPLE = 1 << 16  # pieces in the steps that are tried
_WEIGHT = 64  # of what those steps need, against the sizes as they are
_MOST_SHAPES = 2048  # that are listed, or that one dimension has lengths for
_MOST_JOINT_SHAPES = 256  # likewise, fitted to several dimensions


@dataclass(frozen=True, repr=False)
class Buckets(Budgeted):
    """A few shapes, one for each step. For XLA, `torch.compile` and CUDA graphs.

    Args:
        budget: The most that `rows * cost(*lengths)` may be in a shard. May be None if `shapes` is a list.
        shapes: How many shapes to fit to the data at most, or a list of `(rows, *lengths)` to try in order.
        multiple_of: Fitted lengths are multiples of this; a tuple gives one for each dimension.
    """

    budget: int | None
    shapes: int | Sequence[Sequence[int]] = 8
    multiple_of: int | Sequence[int] = 8

    fixed_shapes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = isinstance(self.shapes, list | tuple | np.ndarray)
        self._check("budget", optional=listed)
        self._check("multiple_of", per_dimension=True)
        self._check_list() if listed else self._check("shapes", most=1 << 16)

    def _check_list(self) -> None:
        assert not isinstance(self.shapes, int)
        bounded("The number of shapes", len(self.shapes), least=0, most=_MOST_SHAPES)
        ranks = {len(shape) if np.ndim(shape) == 1 else 0 for shape in self.shapes}
        if len(ranks) != 1 or min(ranks) < 2:
            raise ValueError(f"shapes must list (rows, *lengths), as in [(64, 128), (16, 512)]; got {self.shapes}.")
        shapes = tuple(tuple(bounded("An entry of shapes", size) for size in shape) for shape in self.shapes)
        object.__setattr__(self, "shapes", shapes)
        for shape in shapes:
            check_cells(shape[0] * max(shape[1:]), f"The shape {shape}")
            if (allowed := self._rows(np.array([shape[1:]]))[0]) < shape[0]:
                raise ValueError(
                    f"The shape {shape} has more rows than the {allowed} that budget={self.budget} and "
                    f"max_rows={self.max_rows} allow. Give it fewer, or raise the limit."
                )

    def _listed(self, dims: int) -> Ints:
        shapes = np.array(self.shapes, np.int64)
        if shapes.shape[1] != 1 + dims:
            raise ValueError(f"The sizes have {dims} dimension(s), so each shape needs rows and {dims} length(s).")
        return shapes

    def clip(self, sizes: Ints) -> Ints:
        if isinstance(self.shapes, int):
            return super().clip(sizes)
        sizes = np.minimum(sizes, self._each("max_length", sizes.shape[1]))
        lengths = self._listed(sizes.shape[1])[:, 1:]
        if (over := first_holding(sizes, lengths) == len(lengths)).any():  # Keep the most by cost, and then by size.
            best, most = np.zeros_like(sizes[over]), np.full(over.sum(), -1.0)
            for shape in lengths:
                clipped = np.minimum(sizes[over], shape)
                costs = self.costs(np.maximum(clipped, 1))
                better = (costs > most) | (costs == most) & (clipped.sum(axis=1) > best.sum(axis=1))
                best[better], most[better] = clipped[better], costs[better]
            sizes[over] = best
        return sizes

    def limits(self) -> str:
        if isinstance(self.shapes, int):
            return super().limits()
        return (f"max_length={self.max_length} and " if self.max_length else "") + f"shapes={list(self.shapes)}"

    def _fitted(self, histogram: Histogram, most: int, shards: int, keep_cover: bool) -> Ints:
        """The best `(rows, *lengths)`, cheapest first."""
        lengths = self._padded(histogram.sizes)
        steering = self._steering(lengths)
        padded, _ = histogram.merged(np.where(steering, lengths, lengths.max(axis=0)))
        if min(most, len(padded.counts)) > (limit := _MOST_SHAPES if steering.sum() == 1 else _MOST_JOINT_SHAPES):
            raise ValueError(
                f"shapes={most} is more than the limit of {limit:,} that can be fitted to these sizes. Ask for fewer, "
                "or use Dynamic, which gives every shard a shape of its own."
            )
        if steering.sum() == 1:
            costs, rows = self.costs(padded.sizes), self._rows(padded.sizes)
            if (np.diff(costs) < 0).any():
                raise ValueError("cost falls as the length grows. It must be monotone.")
            lengths = padded.sizes[least_emitted(padded.counts, costs, rows, most, shards)]
        else:
            lengths = JointSearch(padded, self.costs, self._rows, shards, most).fit(keep_cover)
        return np.column_stack([self._rows(lengths), lengths])

    def fill_histogram(self, histogram: Histogram, shards: int, tail: Tail) -> Fit:
        if isinstance(self.shapes, int):
            shapes = self._fitted(histogram, self.shapes, shards, keep_cover=tail == "drop")
        else:
            shapes = self._listed(histogram.sizes.shape[1])
        chosen = first_holding(histogram.sizes, shapes[:, 1:])
        costs = self.costs(shapes[:, 1:])
        # Cheapest first, up to the first that holds everything and is no earlier than any that is chosen.
        sequence = np.lexsort((*shapes[:, 1:].T, costs))
        bucket_of = np.argsort(sequence)[chosen]
        holds_all = (shapes[sequence, 1:] >= shapes[np.unique(chosen), 1:].max(axis=0)).all(axis=1)
        holds_all[: bucket_of.max()] = False
        sequence = sequence[: holds_all.argmax() + 1 if holds_all.any() else None]
        exact = not isinstance(self.shapes, int)
        buckets = [Bucket(tuple(shapes[s, 1:].tolist()), float(costs[s]), int(shapes[s, 0]), exact) for s in sequence]
        counts = np.bincount(bucket_of, histogram.counts, len(buckets)).astype(np.int64).tolist()
        if tail == "drop" and (shares := dropped_tails(buckets, counts, shards)):
            lost = histogram.total - sum(share.kept for share in shares)
        else:
            shares, lost = (carried_tails if tail == "carry" else padded_tails)(buckets, counts, shards), 0
        return _BucketsFit(self, bucket_of, buckets, shares, lost, shards)

    def _fitted_to_steps(self, histogram: Histogram, most: int, shards: int, per_step: int) -> Ints:
        padded, _ = histogram.merged(self._padded(histogram.sizes))
        needed = _needed_by_steps(padded, self._grid(padded.sizes), self.costs(padded.sizes), shards, per_step)
        shapes = self._fitted(needed, most, 1, keep_cover=True)
        shapes[:, 0] = np.minimum(shapes[:, 0], -(-per_step // shards))
        return shapes

    def fill_pieces(self, pieces: Pieces, shards: int, per_step: int | None) -> Arranger:
        histogram = pieces.histogram
        if not isinstance(self.shapes, int):
            shapes = self._listed(histogram.sizes.shape[1])
        elif per_step:
            shapes = self._fitted_to_steps(histogram, self.shapes, shards, min(per_step, len(pieces)))
        else:
            shapes = self._fitted(histogram, self.shapes, shards, keep_cover=False)
            shapes[:, 0] = _rows_to_fill(pieces, first_holding(histogram.sizes, shapes[:, 1:]), shapes[:, 0], shards)
        frozen = {"shapes": shapes.tolist()} if isinstance(self.shapes, int) else {}
        shapes = shapes[np.argsort(shapes[:, 0] * self.costs(shapes[:, 1:]), kind="stable")] if per_step else shapes
        return ListedShapes(shapes, self.costs(np.maximum(histogram.sizes, 1)), per_step is not None, frozen)

    @property
    def known_shapes(self) -> list[tuple[int, ...]]:
        return [] if isinstance(self.shapes, int) else list(map(tuple, self.shapes))

    def with_dimensions(self, dims: int, cost: Cost) -> Self:
        shapes = [(shape[0], *shape[1:] * dims) for shape in self.known_shapes if len(shape) == 2]
        return replace(self, shapes=shapes or self.shapes, cost=self.cost or cost)

    def _piece_load(self, sizes: Ints) -> Array:
        if isinstance(self.shapes, int):
            return super()._piece_load(sizes)
        shapes = self._listed(sizes.shape[1])
        return np.asarray(1 / shapes[first_holding(sizes, shapes[:, 1:]), 0])

    def frozen_shapes(self, sample: Histogram, shards: int, per_step: int | None) -> FrozenShapes:
        if not isinstance(self.shapes, int):
            return {}
        # Larger examples may come, so one shape is kept for the limit: always if that is `max_length`, and for
        # the budget's only if the sample thins out at its top, since a crowd there shows a limit of its own.
        limit = self.clip(np.full((1, sample.sizes.shape[1]), MAX_SIZE))
        lengths = self._padded(sample.sizes)
        thins_out = self.shapes > 1 and sample.counts[(lengths == lengths.max(axis=0)).all(axis=1)].sum() < _CROWD
        if (limit != UNFIT).all() and (self.max_length or thins_out):
            sizes = np.vstack([sample.sizes, limit])
            sample = Histogram(sizes, np.append(sample.counts, 1)).merged(sizes)[0]
        if per_step:
            return {"shapes": self._fitted_to_steps(sample, self.shapes, shards, per_step).tolist()}
        return {"shapes": self._fitted(sample, self.shapes, 1, keep_cover=True).tolist()}


def _needed_by_steps(histogram: Histogram, limits: ShapeLimits, costs: Array, shards: int, per_step: int) -> Histogram:
    """The sizes that examples are padded to in random steps, if each round may have any shape.

    Every real size stays, with little weight, so that shapes which hold these hold all.
    """
    total, rising = histogram.total, np.argsort(costs, kind="stable")
    count = min(max(_SAMPLE, min(per_step, 16 * _SAMPLE)), 16 * total if per_step < total else total)
    ranks = permutation(count, derive("steps")).astype(np.int64) * total // count
    size_classes = rising[np.searchsorted(np.cumsum(histogram.counts[rising]), ranks, side="right")]
    steps, groups = np.arange(count) // per_step, np.zeros_like(size_classes)
    table = PieceTable(size_classes, size_classes, steps, groups, NO_KEYS, groups[:0]).falling(costs)
    round_of = seat(table, limits._replace(rows=np.maximum(limits.rows, 1) * shards), 1, even=False)[0]
    order = order_by(round_of)
    starts = runs_of(round_of[order])
    sizes = np.vstack([histogram.sizes, longest(histogram, table.size_classes[order], starts)])
    counts = np.append(histogram.counts, np.diff(starts) * _WEIGHT * total // count)
    return Histogram(sizes, counts).merged(sizes)[0]


def _rows_to_fill(pieces: Pieces, bucket_of: Ints, rows: Ints, shards: int) -> Ints:
    """For each bucket, the fewest rows that take no more steps than `rows` do under the constraints."""
    chosen = np.flatnonzero(pieces.live)
    table = PieceTable.of(pieces, chosen, bucket_of[pieces.size_classes[chosen]])
    table = table.take(order_by(table.parts, table.groups))
    runs = runs_of(table.parts, table.groups)
    buckets, counts, commonest = table.parts[runs[:-1]], np.diff(runs), table.commonest(runs)

    def steps(rows: Ints) -> Array:
        return -(-np.bincount(buckets, np.maximum(-(-counts // rows[buckets]), commonest), len(rows)) // shards)

    fewest, too_few = steps(rows), np.zeros_like(rows)
    while (rows - too_few > 1).any():
        middle = (rows + too_few + 1) // 2
        enough = steps(middle) <= fewest
        rows, too_few = np.where(enough, middle, rows), np.where(enough, too_few, middle)
    return rows


@dataclass(frozen=True)
class _BucketsFit:
    policy: Buckets
    bucket_of: Ints  # of each size class
    buckets: list[Bucket]
    shares: list[Share]
    lost: int  # examples, drawn from all buckets alike
    shards: int

    def _shapes(self) -> list[tuple[int, ...]]:
        return [(share.rows, *bucket.lengths) for bucket, share in zip(self.buckets, self.shares, strict=True)]

    def frozen_shapes(self) -> FrozenShapes:
        used = [shape for shape, share in zip(self._shapes(), self.shares, strict=True) if share.steps]
        return {"shapes": list(map(list, used))} if isinstance(self.policy.shapes, int) else {}

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        pool, starts, _ = pieces.grouped(self.bucket_of, len(self.buckets), None)
        kept = starts_of(np.array([share.kept for share in self.shares]))
        if self.lost:
            gone = np.sort(permutation(len(pool), random.always("dropped"))[: self.lost])
            pool, starts = np.delete(pool, gone), starts - np.searchsorted(gone, starts)
        received: list[list[Ints]] = [[] for _ in self.shares]
        counts = []
        for index, share in enumerate(self.shares):
            end = kept[index]  # The members move up to those kept so far, into the room of those passed on.
            for part in (pool[starts[index] : starts[index + 1]], *received[index]):
                pool[end : end + len(part)], end = part, end + len(part)
            members = shuffle(pool[kept[index] : end], random.key(f"bucket {index}"))
            if share.target is not None:
                received[share.target].append(members[share.kept :].copy())
            counts.append(even_split(even_split(share.kept, share.steps), self.shards).ravel())
        steps = np.array([share.steps for share in self.shares])
        shapes = np.repeat(np.array(self._shapes()), steps * self.shards, axis=0)
        # Unshuffled, the largest shape comes first, so that a lack of memory shows at once.
        sequence = ranges(starts_of(steps)[-2::-1], steps[::-1])[permutation(steps.sum(), random.key("steps"))]
        sequence = ranges(sequence * self.shards, np.full(len(sequence), self.shards))
        starts = starts_of(np.concatenate(counts))
        return padded_layout(pieces, pool[: kept[-1]], starts, shapes[:, 0], shapes[:, 1:], sequence)
