"""`Fixed`: a set number of random rows, padded to the longest."""

from dataclasses import dataclass, replace

import numpy as np

from infeed.arrays.runs import even_split
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import EpochRandom, Layout, check_cells, longest, padded_layout
from infeed.planning.padded import ListedShapes, Padded, longest_in_rounds, with_lengths
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, Fit, FrozenShapes, Tail
from infeed.planning.sizes import Histogram
from infeed.planning.table import PieceTable


@dataclass(frozen=True, repr=False)
class Fixed(Padded):
    """`rows` random examples a shard, padded to the longest in their step. The baseline.

    With `shuffle=False` the examples keep the order of the source.
    """

    rows: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("rows")

    def _rows(self) -> int:
        rows = min(self.rows, self.max_rows or self.rows)
        check_cells(rows, "A batch")
        return rows

    def fill_histogram(self, histogram: Histogram, shards: int, tail: Tail) -> Fit:
        return _FixedFit(self._rows(), shards, tail != "pad")

    def fill_pieces(self, pieces: Pieces, shards: int, per_step: int | None) -> Arranger:
        sizes, by_size = pieces.histogram.sizes, per_step is not None
        return _FixedRows(np.append(self._rows(), sizes.max(axis=0))[None], self.costs(sizes) * by_size, fewest=by_size)

    @property
    def needs_sizes(self) -> bool:
        return self.max_length is not None

    @property
    def pads_to_longest(self) -> bool:
        return True

    @property
    def examples_per_shard(self) -> int:
        return self._rows()

    def _piece_load(self, sizes: Ints) -> Array:
        return np.full(len(sizes), 1 / self._rows())


@dataclass(frozen=True)
class _FixedFit:
    rows: int
    shards: int
    drop: bool

    def frozen_shapes(self) -> FrozenShapes:
        return {}

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        histogram = pieces.histogram
        order, _, size_classes = pieces.grouped(
            np.zeros_like(histogram.counts), 1, random.key("pieces"), with_size_classes=True
        )
        if not random.shuffle and len(pieces.further):
            order = pieces.in_order(None)
            size_classes = pieces.size_classes[order]
        rest = len(order) % (self.rows * self.shards)
        starts = np.arange(0, len(order) - rest + 1, self.rows)
        if rest and not self.drop:
            starts = np.append(starts, starts[-1] + np.cumsum(even_split(rest, self.shards)))
        lengths = np.maximum(longest(histogram, size_classes, starts[:: self.shards]), 1)
        return padded_layout(pieces, order, starts, self.rows, lengths.repeat(self.shards, axis=0))


@dataclass(frozen=True)
class _FixedRows(ListedShapes):
    """One shape that holds everything, which each round shortens to its longest example."""

    def tightened(self, layout: Layout, shards: int) -> Layout:
        return with_lengths(layout, np.maximum(longest_in_rounds(layout, shards), 1))

    def arrange(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool = False) -> Layout:
        return replace(self.tightened(super().arrange(pieces, table, shards), shards), all_shapes=None)
