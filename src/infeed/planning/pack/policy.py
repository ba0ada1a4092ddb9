"""The `Pack` policy, and dealing examples into its patterns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from infeed.arrays.kernels import copy_bytes, index, int64, kernel, prefetch
from infeed.arrays.random import shuffle
from infeed.arrays.runs import even_split, rounded_to, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import EpochRandom, Layout, check_cells, check_rows
from infeed.planning.pack.patterns import Patterns
from infeed.planning.pack.rows import PackedRows
from infeed.planning.pack.solve import solve
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Cost, Fit, FrozenShapes, GivenRows, Policy, Tail
from infeed.planning.sizes import MAX_SIZE, Histogram

_STRIDE = 8  # size classes that are copied at a time
_STICKY = 0.08  # the share of recurring row-mates above which rows are mixed
_HEADROOM = 8  # a window's rows have places for this many times the usual number of pieces
_MIX_WORK = 1 << 18  # pieces * rounds
_MOST_ROUNDED = 16  # Totals must allow for rounding, which costs too much if it may add more than this part of a row.


@dataclass(frozen=True, repr=False)
class Pack(Policy):
    """One shape, with as many examples in a row as fit. For language models and graphs.

    Args:
        length: Of a row; a tuple gives one for each dimension.
        rows: In a shard.
        max_segments: The most examples in a row, and the width of per-example arrays. By default, what is needed.
        cost: The cost of an example from its sizes. If given, the shards of each step are evened out by it.
        multiple_of: Each example starts at a multiple of this in its row, as context parallelism needs.
    """

    length: int | Sequence[int]
    rows: int = 1
    max_segments: int | None = None
    cost: Cost | None = field(default=None, kw_only=True)
    multiple_of: int = field(default=1, kw_only=True)
    # The cells of each row that stay empty, along each dimension. If there are any, one place stays empty too.
    spare: tuple[int, ...] = field(default=(), kw_only=True, repr=False)

    fixed_shapes: ClassVar[bool] = True
    packs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("length", per_dimension=True)
        self._check("rows")
        self._check("max_segments", optional=True)
        lengths = self.length if isinstance(self.length, Sequence) else (self.length,)
        self._check("multiple_of")
        if self.multiple_of > 1 and (len(lengths) > 1 or lengths[0] % self.multiple_of):
            raise ValueError(f"multiple_of={self.multiple_of} needs one length, which it divides; got {self.length}.")
        check_cells(self.rows * max(self.max_segments or 1, *lengths, 1), "A batch")

    def lengths(self, dims: int) -> Ints:
        if dims > 1 and isinstance(self.length, int):
            raise ValueError(
                f"The sizes have {dims} dimensions, so length must be a tuple with a length for each. If the fields "
                'all have an entry for each token, say so: load(..., dims={"tokens": ["input_ids", "other"]}).'
            )
        return self._each("length", dims)

    def _room(self, dims: int) -> Ints:
        """The cells of a row that examples may take."""
        return self.lengths(dims) - (self.spare or 0)

    @property
    def _places(self) -> int | None:
        """The places of a row that examples may take, if they are limited."""
        return self.max_segments and self.max_segments - bool(self.spare)

    @property
    def _cost(self) -> Cost | None:
        return self.cost

    def clip(self, sizes: Ints) -> Ints:
        return np.minimum(sizes, self._room(sizes.shape[1]))

    @property
    def known_shapes(self) -> list[tuple[int, ...]]:
        return [(self.rows, *(self.length if isinstance(self.length, Sequence) else (self.length,)))]

    @property
    def given_rows(self) -> GivenRows | None:
        """A cost needs the other ranks' sizes, and no total shows whether few segments will do."""
        is_free = self.oversize == "split" and not (self.cost or self.max_segments or self.spare)
        if is_free and isinstance(self.length, int) and (self.multiple_of - 1) * _MOST_ROUNDED <= self.length:
            return GivenRows(self.rows, self.length, self.multiple_of)
        return None

    def with_dimensions(self, dims: int, cost: Cost) -> Self:
        return replace(self, length=(self.length,) * dims) if isinstance(self.length, int) else self

    def with_spare(self, cells: tuple[int, ...]) -> Self:
        """The joined examples are one row, which is as long as all the rows of this policy together."""
        if self.multiple_of > 1:
            raise ValueError("multiple_of aligns the tokens of a row, and graphs have none. Leave it out.")
        lengths = self.lengths(len(cells)) * self.rows
        places = self.max_segments and self.max_segments * self.rows
        if places == 1 or (lengths <= cells).any():
            raise ValueError(
                f"{self} has no room for a graph beside the spare node and the spare graph that hold the padding. "
                "Allow at least 2 nodes and 2 segments."
            )
        return replace(self, length=tuple(lengths.tolist()), rows=1, max_segments=places, spare=cells)

    def limits(self) -> str:
        return f"length={self.length}" + ", of which one node is spare" * bool(self.spare)

    def _weights(self, sizes: Ints) -> Array:
        return np.asarray((rounded_to(sizes, self.multiple_of) / self._room(sizes.shape[1])).max(axis=1))

    def _piece_load(self, sizes: Ints) -> Array:
        return np.maximum(self._weights(sizes), 1 / (self._places or np.inf)) / self.rows

    def _packed_rows(self, sizes: Ints, segments: int, exact: bool = True) -> PackedRows:
        room = self._room(sizes.shape[1])
        costs, weights = self.costs(sizes), self._weights(sizes)
        return PackedRows(room, self.rows, segments, self.spare, costs, weights, exact, self.multiple_of)

    def fill_pieces(self, pieces: Pieces, shards: int, per_step: int | None) -> PackedRows:
        histogram = pieces.histogram
        room = self._room(histogram.sizes.shape[1])
        segments = self._places or min(per_step or len(pieces), _most_in_a_row(histogram, room))
        return self._packed_rows(histogram.sizes, segments, exact=bool(self._places or per_step))

    def fill_histogram(self, histogram: Histogram, shards: int, tail: Tail) -> Fit:
        check_rows(shards * self.rows)
        sizes, (histogram, becomes) = histogram.sizes, histogram.merged(rounded_to(histogram.sizes, self.multiple_of))
        patterns, bound = solve(histogram, self._room(sizes.shape[1]), self._places)
        rows = self._packed_rows(sizes, self._places or int(patterns.lengths.max()))
        spare_rows, rounds = patterns.rows - bound, _mixing_rounds(patterns, histogram)
        if tail == "carry":  # The emptiest rows wait for better company.
            order = np.argsort(patterns.sums(histogram.sizes.sum(axis=1)), kind="stable")
            waiting = 1 + (patterns.rows - 1) % (shards * self.rows)
            repeats = np.diff(np.maximum(starts_of(patterns.repeats[order]) - waiting, 0))
            patterns = patterns.select(order, repeats)
        return _PackFit(rows, patterns, becomes, spare_rows, rounds, shards, tail == "drop")

    @property
    def balances(self) -> bool:
        return self.cost is not None

    def evened(self, layout: Layout, runs: Ints, quick: bool = False) -> Layout:
        rows = self._packed_rows(layout.pieces.histogram.sizes, layout.segments - bool(self.spare))
        return rows.evened(layout, runs, quick)

    def frozen_shapes(self, sample: Histogram, shards: int, per_step: int | None) -> FrozenShapes:
        if self.max_segments:
            return {}
        room, order = self._room(sample.sizes.shape[1]), np.argsort(self._weights(sample.sizes), kind="stable")

        def in_a_row(counts: Ints) -> int:
            return int((room // np.maximum(counts @ sample.sizes[order] // counts.sum(), 1)).min())

        # Packed largest first, the smallest tenth of the pieces end up together, and need places enough to fill a row.
        smallest = np.diff(np.minimum(starts_of(sample.counts[order]), 1 + sample.total // 10))
        places = max(_HEADROOM * (in_a_row(sample.counts[order]) + 1), in_a_row(smallest))
        return {"max_segments": min(places, int(room.max()), per_step or MAX_SIZE) + bool(self.spare)}


def _most_in_a_row(histogram: Histogram, limits: Ints) -> int:
    """No row can hold more pieces than this."""
    most = histogram.total
    for column, limit in zip(histogram.sizes.T, limits.tolist(), strict=True):
        order = np.argsort(column, kind="stable")
        sizes, counts = column[order], histogram.counts[order]
        cells = starts_of(sizes * counts)
        if (last := int(np.searchsorted(cells, limit, side="right")) - 1) < len(sizes):
            most = min(most, int(counts[:last].sum() + (limit - cells[last]) // sizes[last]))
    return most


def _mixing_rounds(patterns: Patterns, histogram: Histogram) -> int:
    """Dealing shuffles only among equal sizes, which frees row-mates only where sizes are common."""
    recurrence = patterns.recurrence(histogram.counts)
    # A round parts up to half of the mates in each of two epochs. Small data can afford more.
    needed = sum(recurrence > _STICKY * 4**rounds for rounds in range(3))
    return needed and max(needed, min(15, _MIX_WORK // histogram.total))


@kernel
def _fill_rows(rows: Ints, size_classes: Ints, starts: Ints, pool: Ints, cursors: Ints, order: Ints) -> None:
    """Give each row the next pieces of its size classes. Its entry in `rows`, its pattern, becomes its start.

    The classes are first copied `_STRIDE` at a time, which spares a mispredicted branch for each short row. So
    `size_classes` and `order` need that much room at their ends. Without that and the prefetch, dealing a large plan
    takes half as long again.
    """
    at, target, source = 0, int64(order.ctypes.data), int64(size_classes.ctypes.data)
    for row in range(len(rows)):
        first = starts[index(rows[row])]
        count, rows[row] = starts[index(rows[row] + 1)] - first, at
        for done in range(0, count, _STRIDE):
            copy_bytes(target + 4 * (at + done), source + 4 * (first + done), 4 * _STRIDE)
        at += count
    for i in range(at):
        size_class = index(order[i])
        cursor = cursors[size_class]
        cursors[size_class], order[i] = cursor + 1, pool[index(cursor)]
        prefetch(int64(pool.ctypes.data) + 4 * cursor + 128)  # The processor cannot follow so many size classes.


@dataclass(frozen=True)
class _PackFit:
    packing: PackedRows
    patterns: Patterns
    size_classes: Ints  # which of the patterns' each size class of the pieces is, once its size is rounded
    spare_rows: int
    mixing_rounds: int
    shards: int
    drop: bool

    def frozen_shapes(self) -> FrozenShapes:
        return self.packing.frozen_shapes(None)

    def _row_patterns(self, random: EpochRandom) -> Ints:
        """The pattern of every row of whole steps, and then that of filler once more."""
        filler, per_step = len(self.patterns.repeats), self.shards * self.packing.rows
        count, rest = self.patterns.rows, self.patterns.rows % per_step
        spare = 0 if self.drop else -count % per_step
        rows = np.repeat(np.arange(filler + 1, dtype=np.int32), np.append(self.patterns.repeats, spare + 1))
        if self.drop:  # Rows left over are dropped at random, so every example runs the same risk.
            shuffle(rows[:count], random.always("rows"))
            return rows[rest:] if random.shuffle else np.sort(rows[rest:])
        shuffle(rows[:count], random.key("rows"))
        if rest:  # The last step's rows are spread over its shards.
            last = np.full((self.shards, self.packing.rows), filler, np.int32)
            last[np.arange(self.packing.rows) < even_split(rest, self.shards)[:, None]] = rows[count - rest : count]
            rows[count - rest : -1] = last.ravel()
        return rows

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        starts = self._row_patterns(random)
        pool, cursors, _ = pieces.grouped(self.size_classes, int(self.size_classes.max()) + 1, random.key("pieces"))
        order = np.empty(len(pool) + _STRIDE, np.int32)
        slots = starts_of(np.append(self.patterns.lengths, 0))  # The last pattern is that of filler.
        size_classes = np.append(self.patterns.size_classes, np.zeros(_STRIDE, int)).astype(np.int32)
        _fill_rows(starts, size_classes, slots, pool, cursors, order)
        layout = self.packing.layout(pieces, order[: starts[-1]], starts, self.spare_rows)
        if starts[-1] and self.mixing_rounds and random.shuffle:
            return self.packing.mixed(layout, self.mixing_rounds, random.always("company"))
        return layout
