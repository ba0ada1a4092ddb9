"""What the policies with one example a row share: their limits, and filling shards piece by piece."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.balance import rounded_up
from infeed.planning.layout import Layout, longest, padded_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, Cost, FrozenShapes, PerDimension, Policy
from infeed.planning.seating import ShapeLimits, seat
from infeed.planning.sizes import MAX_SIZE, UNFIT, classify
from infeed.planning.table import PieceTable, order_by, runs_of


@dataclass(frozen=True, kw_only=True, repr=False)
class Padded(Policy):
    """A policy with one example a row."""

    max_length: PerDimension = None
    max_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("max_length", optional=True, per_dimension=True)
        self._check("max_rows", optional=True)

    def clip(self, sizes: Ints) -> Ints:
        return np.minimum(sizes, self._each("max_length", sizes.shape[1]))

    def limits(self) -> str:
        return f"max_length={self.max_length}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Budgeted(Padded):
    """A policy that keeps `rows * cost(*lengths) <= budget` after padding."""

    cost: Cost | None = None

    if TYPE_CHECKING:  # Subclasses declare these, each in the order of its own arguments.

        @property
        def budget(self) -> int | None: ...

        @property
        def multiple_of(self) -> int | Sequence[int]: ...

    @property
    def _cost(self) -> Cost | None:
        return self.cost

    def cells(self, sizes: Ints) -> Array:
        """With several dimensions, `cost` is what says whether they add up, or multiply as an image's do."""
        return self.costs(sizes) if self.cost and sizes.shape[1] > 1 else super().cells(sizes)

    def with_dimensions(self, dims: int, cost: Cost) -> Self:
        return replace(self, cost=self.cost or cost)

    def _piece_load(self, sizes: Ints) -> Array:
        return 1 / np.maximum(self._rows(self._padded(sizes)), 1)

    def _steering(self, lengths: Ints) -> Array:
        """A mask of the dimensions to group by: all but those along which `cost` is the same for every length."""
        paid = np.ones(lengths.shape[1], bool)
        for d in range(len(paid)) if self.cost and len(paid) > 1 else ():
            least, most = lengths.copy(), lengths.copy()
            least[:, d], most[:, d] = lengths[:, d].min(), lengths[:, d].max()
            paid[d] = least[0, d] == most[0, d] or (self.costs(least) != self.costs(most)).any()
        return paid | ~paid.any()

    def _grid(self, lengths: Ints) -> ShapeLimits:
        return ShapeLimits.grid(np.where(self._steering(lengths), lengths, lengths.max(axis=0)), self._rows, self.costs)

    def _padded(self, sizes: Ints) -> Ints:
        """The least lengths that hold `sizes`: positive multiples, or `max_length` where that is less."""
        multiple = self._each("multiple_of", sizes.shape[1])
        lengths: Ints = -(-np.maximum(sizes, 1) // multiple) * multiple
        return np.minimum(lengths, self._each("max_length", sizes.shape[1]))

    def _rows(self, lengths: Ints) -> Ints:
        """How many rows of each of `lengths` the budget allows, which may be 0."""
        costs, budget = self.costs(lengths), float(self.budget or np.inf)
        most = min(self.max_rows or MAX_SIZE, MAX_SIZE)
        with np.errstate(divide="ignore"):
            rows = np.minimum(np.floor(budget / costs), most)
        return np.asarray(rows - (rows * costs > budget), np.int64)

    def clip(self, sizes: Ints) -> Ints:
        clipped = super().clip(sizes)
        over = self._rows(self._padded(clipped)) < 1
        if over.any() and sizes.shape[1] == 1 and self.max_length is None:
            fits, too_long = 0, int(clipped[over].min())
            while too_long - fits > 1:
                middle = (fits + too_long) // 2
                allowed = self._rows(self._padded(np.array([[middle]])))[0]
                fits, too_long = (middle, too_long) if allowed else (fits, middle)
            clipped[over] = fits or UNFIT
        else:
            clipped[over] = UNFIT
        return clipped

    def limits(self) -> str:
        rounding = f" after rounding up to multiple_of={self.multiple_of}" if self.multiple_of != 1 else ""
        return (f"{super().limits()} and " if self.max_length else "") + f"budget={self.budget}{rounding}"


def dealt(table: PieceTable, runs: Ints, shards: Ints) -> tuple[PieceTable, Ints]:
    """Deal each of the `runs` around its number of `shards`. Gives the table shard by shard, and where each starts.

    Equal first keys are dealt one after another, so they part unless they outnumber the shards.
    """
    counts = np.diff(runs)
    if len(table.keys):
        table = table.take(order_by(np.arange(len(counts)).repeat(counts), table.first_keys))
    shard_of = starts_of(shards)[:-1].repeat(counts) + ranges(0, counts) % shards.repeat(counts)
    return table.take(order_by(shard_of)), starts_of(np.bincount(shard_of, minlength=shards.sum()))


def longest_in_rounds(layout: Layout, shards: int) -> Ints:
    """For each shard, the largest size in its round. The shards must follow one another in `order`."""
    size_classes, starts = layout.pieces.size_classes[layout.order], np.append(layout.firsts, len(layout.order))
    return longest(layout.pieces.histogram, size_classes, starts[::shards]).repeat(shards, axis=0).astype(np.int64)


def with_lengths(layout: Layout, lengths: Ints) -> Layout:
    return replace(layout, shapes=np.column_stack([layout.shapes[:, 0], lengths]).astype(np.int32))


@dataclass(frozen=True)
class ListedShapes(Arranger):
    """The shards of a round have the same one of `shapes`."""

    shapes: Ints  # [shapes, 1 + k], in order of preference
    weights: Array  # of each size class; the greatest go first
    fewest: bool  # whether to save shards at the price of padding
    frozen: FrozenShapes = field(default_factory=dict)

    def frozen_shapes(self, layout: Layout | None) -> FrozenShapes:
        return self.frozen

    def interchangeable(self, pieces: Pieces) -> Ints:
        columns = zip(self.shapes[:, 1:].T, pieces.histogram.sizes.T, strict=True)
        return classify(np.column_stack([np.searchsorted(np.unique(ticks), sizes) for ticks, sizes in columns]))[1]

    def arrange(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool = False) -> Layout:
        table = table.falling(self.weights)
        limits = ShapeLimits.listed(pieces.histogram.sizes, self.shapes, self.fewest)
        shard_of, round_of, shape_of = seat(table, limits, shards, even=False)
        # A group's pieces in one round are spread evenly over its shards, unless that could bring keys together.
        pools = table.groups if table.keys.shape[1] <= 1 else shard_of
        order = order_by(round_of, pools)
        table, round_of = table.take(order), round_of[order]
        runs = runs_of(round_of, pools[order])
        counts, rounds = np.diff(runs), runs_of(round_of[runs[:-1]])
        run_of = np.full(len(order), len(counts))  # of each shard
        run_of[shard_of[order]] = np.arange(len(counts)).repeat(counts)
        parts = rounded_up(np.bincount(run_of)[: len(counts)], counts, counts, rounds, shards)
        heads = runs[rounds[:-1]]
        shapes, steps = self.shapes[shape_of[round_of[heads]]].repeat(shards, axis=0), runs_of(table.parts[heads])
        table, starts = dealt(table, runs, parts)
        layout = padded_layout(pieces, table.pieces.astype(np.int32), starts, shapes[:, 0], shapes[:, 1:])
        return replace(layout, steps=steps * shards, all_shapes=self.shapes)
