"""Where every piece goes, as flat arrays. The stages of planning hand these to each other, and feeding reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.random import derive
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.pieces import Pieces
from infeed.planning.sizes import Histogram

MAX_CELLS = 2**31  # in one array of a batch
MAX_ROWS = 1 << 27  # shards, or packed rows, in one layout that is made piece by piece


def check_rows(count: float) -> None:
    if count > MAX_ROWS:
        raise ValueError(
            f"The plan would have {count:,.0f} shards or packed rows, nearly all filler, and the limit is "
            f"{MAX_ROWS:,}. Use fewer shards or rows, or with per_step a larger one."
        )


def check_cells(cells: int, what: str) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"{what} would have {cells:,} cells, more than the limit of {MAX_CELLS:,} for one array. "
            "Use fewer rows, a smaller budget or a shorter length."
        )


@dataclass(frozen=True)
class EpochRandom:
    """The randomness of one epoch."""

    seed: int
    epoch: int
    shuffle: bool

    def always(self, purpose: str) -> int:
        """A key for a choice that must look random even when nothing is shuffled."""
        return derive(purpose, self.seed, self.epoch) if self.shuffle else derive(purpose)

    def key(self, purpose: str) -> int | None:
        return self.always(purpose) if self.shuffle else None


@dataclass(slots=True)
class PlannedPieces:
    """The `m` pieces of a series of shards, shard by shard and row by row."""

    ids: Ints  # [m]
    sizes: Ints  # [m, k]
    offsets: Ints | None  # [m, 1], if any example is split
    rows: Ints  # [m]: the row of each piece, counting on through all the shards
    slots: Ints | None  # [m]: its place in that row, if packed
    counts: Ints  # [shards]: the pieces in each
    shapes: Ints  # [shards, 1 + k]
    segments: int  # places in a row

    def only(self, kept: Array) -> "PlannedPieces":
        """With filler in place of the pieces that the mask `kept` does not mark."""
        offsets, slots = (None if part is None else part[kept] for part in (self.offsets, self.slots))
        counts = np.diff(starts_of(kept)[starts_of(self.counts)])
        return PlannedPieces(
            self.ids[kept], self.sizes[kept], offsets, self.rows[kept], slots, counts, self.shapes, self.segments
        )


@dataclass(frozen=True)
class Layout:
    """Shard `s`, counted through all steps, holds the pieces `order[firsts[s] : ends[s]]`."""

    pieces: Pieces
    order: Ints
    firsts: Ints
    ends: Ints
    shapes: Ints  # [shards, 1 + k]: rows and lengths
    # Only if packed. Row `r`, counted through all shards, is `order[row_starts[r] : row_starts[r + 1]]`.
    row_starts: Ints | None = None
    segments: int = 1
    spare_rows: int = 0  # at most this many rows could be saved by a better packing
    # [steps + 1]: the first shard of each step, and where they end. The planner adds these if all steps are alike.
    steps: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    all_shapes: Ints | None = None  # those of every epoch, if this one may lack some
    distinct: Ints | None = None  # the distinct tokens of each shard, if the policy has read them
    multiple: int = 1  # at which each piece starts in a packed row

    def used_shapes(self) -> Ints:
        """Every shape that occurs, perhaps more than once."""
        if self.all_shapes is not None:
            return self.all_shapes
        return self.shapes if self.row_starts is None else self.shapes[:1]

    @property
    def company(self) -> Ints:
        """How many pieces are together in each packed row, or else in each shard."""
        return self.ends - self.firsts if self.row_starts is None else np.diff(self.row_starts)

    def held_by(self, shards: Ints | slice) -> Ints:
        """The pieces of these shards."""
        firsts = self.firsts[shards]
        return self.order.take(ranges(firsts, self.ends[shards] - firsts))

    def costs(self, cost: Callable[[Ints], Array]) -> Array:
        """Of each shard: that of its shape, of its pieces if it is packed, or its distinct tokens if they are known."""
        if self.distinct is not None:
            return self.distinct
        if self.row_starts is None:
            return np.asarray(self.shapes[:, 0] * cost(self.shapes[:, 1:].astype(np.int64)))
        each = cost(self.pieces.histogram.sizes)[self.pieces.size_classes[self.held_by(slice(None))]]
        return np.diff(np.append(0.0, np.cumsum(each))[starts_of(self.ends - self.firsts)])

    def select(self, shards: Ints, is_real: Array | None = None) -> Self:
        """These shards, in this order. One that the mask `is_real` does not mark gives only its shape, to filler."""
        kept = np.ones(len(shards), bool) if is_real is None else is_real
        counts, row_starts = (self.ends - self.firsts)[shards] * kept, self.row_starts
        if row_starts is not None and len(self.firsts):
            row_starts = starts_of((np.diff(row_starts).reshape(len(self.firsts), -1)[shards] * kept[:, None]).ravel())
        order, starts = self.order.take(ranges(self.firsts[shards], counts)), starts_of(counts)
        shapes = self.shapes[shards]
        return replace(self, order=order, firsts=starts[:-1], ends=starts[1:], shapes=shapes, row_starts=row_starts)

    def followed_by(self, other: "Layout") -> Self:
        """These shards and then those of `other`, which has some of the same pieces, and rows of the same sort."""
        if not len(other.firsts):
            return self
        count, row_starts = len(self.order), self.row_starts
        if row_starts is not None and other.row_starts is not None:
            row_starts = np.append(row_starts, other.row_starts[1:] + count)
        return replace(
            self,
            order=np.append(self.order, other.order),
            firsts=np.append(self.firsts, other.firsts + count),
            ends=np.append(self.ends, other.ends + count),
            shapes=np.vstack([self.shapes, other.shapes]),
            row_starts=row_starts,
            segments=max(self.segments, other.segments),
            spare_rows=self.spare_rows + other.spare_rows + 1,
        )

    def take(self, shards: Ints) -> PlannedPieces:
        shapes, firsts = self.shapes[shards].astype(np.int64), self.firsts[shards].astype(np.int64)
        counts = lengths = self.ends[shards] - firsts
        if self.row_starts is None:  # A run is a shard, and a place in it is a row.
            bases = starts_of(shapes[:, 0])
        else:  # A run is a row.
            lines = ranges(shards * shapes[:, 0], shapes[:, 0])
            firsts, bases = self.row_starts[lines].astype(np.int64), np.zeros_like(lines)
            lengths = self.row_starts[lines + 1] - firsts
        table = np.ascontiguousarray(self.pieces.histogram.sizes)
        listed = np.empty((3, counts.sum()), np.int64)
        sizes = np.empty((listed.shape[1], table.shape[1]), np.int64)
        _list_runs(self.order, firsts, lengths, bases, self.pieces.size_classes, table, listed, sizes)
        ids, offsets = self.pieces.origins(listed[0])
        rows, slots = (listed[2], None) if self.row_starts is None else (listed[1], listed[2])
        return PlannedPieces(ids, sizes, offsets, rows, slots, counts, shapes, self.segments)


@kernel
def _list_runs(
    order: Ints, firsts: Ints, lengths: Ints, bases: Ints, size_classes: Ints, table: Ints, listed: Ints, sizes: Ints
) -> None:
    """Fill `listed` with the pieces in some runs of `order`, the run of each, and its place from the run's base."""
    pieces, runs, places, done = listed[0], listed[1], listed[2], 0
    for run in range(len(firsts)):
        for place in range(lengths[run]):
            at = index(done + place)
            pieces[at], runs[at], places[at] = order[index(firsts[run] + place)], run, bases[run] + place
        done += lengths[run]
    for d in range(sizes.shape[1]):
        for at in range(len(pieces)):
            sizes[at, d] = table[index(size_classes[index(pieces[at])]), d]


@kernel
def _longest(size_classes: Ints, starts: Ints, sizes: Ints, out: Ints) -> None:
    for run in range(len(out)):
        own = size_classes[starts[run] : starts[run + 1]]
        for d in range(sizes.shape[1]):
            longest = 0
            for at in range(len(own)):
                longest = max(longest, sizes[index(own[at]), d])
            out[run, d] = longest


def longest(histogram: Histogram, size_classes: Ints, starts: Ints) -> Ints:
    """The largest size along each dimension, in each run of `size_classes`."""
    sizes = np.ascontiguousarray(histogram.sizes)
    out = np.empty((len(starts) - 1, sizes.shape[1]), np.int32)
    _longest(size_classes, np.ascontiguousarray(starts, np.int64), sizes, out)
    return out


def padded_layout(
    pieces: Pieces, order: Ints, starts: Ints, rows: Ints | int, lengths: Ints, sequence: Ints | None = None
) -> Layout:
    """The layout whose shards are these runs of `order`, in these shapes, in turn or in the given `sequence`."""
    table = np.empty((len(lengths), 3 + lengths.shape[1]), np.int32)  # A shard's numbers are fetched together.
    table[:, 0], table[:, 1], table[:, 2], table[:, 3:] = starts[:-1], starts[1:], rows, lengths
    table = table if sequence is None else table.take(sequence, axis=0)
    return Layout(pieces, order, table[:, 0], table[:, 1], table[:, 2:])


def packed_layout(
    pieces: Pieces, order: Ints, row_starts: Ints, rows: int, lengths: Ints, segments: int, multiple: int, spare: int
) -> Layout:
    """The layout whose rows are these runs of `order`, `rows` to a shard. `spare` is its `spare_rows`."""
    shapes = np.broadcast_to(np.append(rows, lengths), ((len(row_starts) - 1) // rows, 1 + len(lengths)))
    firsts, ends = row_starts[:-1:rows], row_starts[rows::rows]
    return Layout(pieces, order, firsts, ends, shapes, row_starts, segments, spare, multiple=multiple)


def packed_like(other: Layout, pieces: Pieces, order: Ints, row_starts: Ints, spare: int) -> Layout:
    """Likewise, with the rows and shards of `other`."""
    rows, lengths = int(other.shapes[0, 0]), other.shapes[0, 1:]
    return packed_layout(pieces, order, row_starts, rows, lengths, other.segments, other.multiple, spare)


def joined_steps(steps: list[Layout]) -> Layout:
    """The layouts of single steps, which are padded and know their `distinct` tokens, as one."""
    counts, shapes, distinct = map(
        np.concatenate, zip(*((step.ends - step.firsts, step.shapes, step.distinct) for step in steps), strict=True)
    )
    order = np.concatenate([step.held_by(slice(None)) for step in steps])
    layout = padded_layout(steps[0].pieces, order, starts_of(counts), shapes[:, 0], shapes[:, 1:])
    return replace(layout, steps=starts_of(np.array([len(step.firsts) for step in steps])), distinct=distinct)


def no_layout(pieces: Pieces) -> Layout:
    """The layout without a shard."""
    return padded_layout(pieces, np.zeros(0, np.int32), np.zeros(1, np.int32), 1, pieces.histogram.sizes[:0])
