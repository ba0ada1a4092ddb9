"""A bundle: consecutive batches whose arrays are built together, so that the Python work is shared among them.

A bundle's array for a field is flat: batch after batch, row after row. `Bundle.split` cuts it into the batches' arrays.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from infeed.arrays.kernels import address_of, index, kernel
from infeed.arrays.memory import as_int64, cut
from infeed.arrays.padding import CopyMap, Ragged, concatenate, count_up, mask, pad, pad_wider
from infeed.arrays.runs import rounded_to, starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.truncation import Truncation, between_media, tokenised_dims
from infeed.collate.unplanned import UnplannedLengths, inner_dims
from infeed.errors import BadExample
from infeed.planning.layout import Layout, PlannedPieces, check_cells
from infeed.readers.records import SIDE_IDS
from infeed.sources.schema import Schema
from infeed.sources.sizes import too_large
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS
from infeed.store.numbers import UNKNOWN
from infeed.store.table import Table

Side: TypeAlias = Literal["left", "right"]
Axes: TypeAlias = tuple[str | int, ...]  # the ragged axes of an array; () for one value an example

PADDING_SEGMENT = 128  # The most cells of a packed row's padding that a model is shown as one sequence.


@kernel
def _row_origins(shapes: Ints, row_cells: Ints, counts: Ints, rows: Ints, starts: Ints, origins: Ints) -> None:
    """Find the first cell of each batch, and of each piece's row. `rows` count on through the batches."""
    done = rows_before = starts[0] = 0
    for batch in range(len(counts)):
        start, width, height = starts[batch], row_cells[batch], shapes[batch, 0]
        for piece in range(done, done + counts[batch]):
            origins[index(piece)] = start + (rows[index(piece)] - rows_before) * width
        starts[batch + 1] = start + height * width
        done, rows_before = done + counts[batch], rows_before + height


@kernel
def _add_up_rows(rows: Ints, lengths: Ints, before: Ints) -> None:
    """Add to `before`, which is zeros, the `lengths` of the earlier pieces in each piece's row."""
    for d in range(lengths.shape[1]):
        for piece in range(1, len(rows)):
            if rows[piece] == rows[piece - 1]:
                before[piece, d] = before[piece - 1, d] + lengths[piece - 1, d]


@dataclass(frozen=True, slots=True)
class _Grid:
    """Where the pieces go in arrays with given ragged axes."""

    places: CopyMap
    starts: Ints  # of each batch
    shapes: Ints  # of each batch
    largest: int  # the cells of the largest batch


class Bundle:
    """Some consecutive batches, which are `m` pieces of examples, with their data. What a `Collate` is given.

    Attributes:
        fields: The `.dtype` and `.axes` of each field. An axis is the name of a dimension, or a size.
        dims: The names of the dimensions. Those that are `unplanned` come last.
        packed: Whether a row may hold several pieces.
        lengths: `[m, k]`: how much of each piece there is, which is less than planned if its size was generous.
        counts: `[batches]`: the pieces in each.
        text: The tokenizer's `.pad_id` and `.eos_id`, or None for each.
    """

    def __init__(
        self,
        layout: Layout,
        shards: Ints,
        joined: int,
        pieces: PlannedPieces,
        source: Source,
        table: Table,
        schema: Schema | None,
        unplanned_lengths: UnplannedLengths,
        seeds: Callable[[], Ints],
        pads_to_longest: bool,
    ) -> None:
        """`pieces` are those of `shards`, of which `joined` make a batch. `table` has the example of each piece.

        It is what reading and transforming gave, and has this `schema`. Without one, it is the source's own columns.
        `pads_to_longest` says that nothing relies on a batch being longer than its longest piece.
        """
        self.source, self.joined, self.table, self.is_stored = source, joined, table, schema is None
        self.has_targets = source.schema.has_targets or bool(schema and schema.has_targets)  # in any example
        self.fields, self.dims, self.text = table.fields, table.dims, source.schema.text
        self._layout, self._shards, self._planned = layout, shards, pieces.sizes.shape[1]
        self.unplanned, self.unplanned_lengths = self.dims[self._planned :], unplanned_lengths
        if self.unplanned:
            pieces = unplanned_lengths.added_to(pieces, table, joined)
        self.pieces = pieces
        self._seeds, self._pads_to_longest = seeds, pads_to_longest
        self.packed, self.multiple = pieces.slots is not None, layout.multiple
        self.shapes = pieces.shapes[::joined].copy()  # [batches, 1 + k]
        self.shapes[:, 0] *= joined
        self.counts = pieces.counts.reshape(-1, joined).sum(axis=1)
        self.lengths = self.whole = pieces.sizes  # `whole` are the sizes of the examples that the pieces are from.
        oversized, is_exact = layout.pieces.oversized, self.is_stored and source.schema.exact
        if oversized.truncated or oversized.split or not is_exact:
            self.whole = self.table.sizes if is_exact else self._checked_sizes()
            taken = self.whole if pieces.offsets is None else np.maximum(self.whole - pieces.offsets, 0)
            self.lengths = np.minimum(taken, pieces.sizes)
        self.ends = self.whole  # where the examples end, as far as they are used
        self.keeps_end = oversized.keeps_end  # whether it is their start that truncated examples lose
        for d in range(self._planned) if oversized.truncated and self.text.media else ():
            if self.dims[d] in (self.main_dim, *SIDE_IDS):
                self.lengths[:, d] = between_media(table, self.lengths[:, d], self.whole[:, d], self.keeps_end)
        self._truncation = None
        if oversized.truncated and (self.text.opening or self.text.closing):
            self._truncation = Truncation(source, self.table, pieces.ids, self.lengths, self.keeps_end)
        self._grids: dict[tuple[Axes, Side], _Grid] = {}

    def without_end_token(self, *dims: str) -> "Bundle":
        """Without the end token that `load` appends to a text by default, along `dims`. Only a decoder writes one."""
        texts = tokenised_dims(self.source.schema, self.source.schema.fields) if self.text.appended else ()
        if not (dims := tuple(dim for dim in dims if (dim,) in texts)):
            return self
        other, appended = copy.copy(self), self.source.specials_of(self.pieces.ids, "appended")
        other.ends, other.lengths, other.shapes = self.ends.copy(), self.lengths.copy(), self.shapes.copy()
        other._grids = {}
        vars(other).pop("before", None)
        for dim in dims:
            lists = [name for name, field in self.fields.items() if field.axes == (dim,)]
            if (name := next((name for name in (TOKENS, dim, *lists) if name in lists), None)) is None:
                continue
            d = self.dims.index(dim)
            some = np.flatnonzero(appended & (self.whole[:, d] > 0))
            lasts = self.table.select(some).ragged(name).parts(self.whole[some, d] - 1, np.ones_like(some))
            other.ends[some[concatenate(lasts)[0] == self.text.eos_id], d] -= 1  # A transform may have cut it off.
            offsets = 0 if self.pieces.offsets is None else self.pieces.offsets[:, d]
            other.lengths[:, d] = np.clip(other.ends[:, d] - offsets, 0, self.lengths[:, d])
            if self._pads_to_longest:
                other.shapes[:, 1 + d] = np.maximum(self.shapes[:, 1 + d] - 1, 1)
                np.maximum.at(other.shapes[:, 1 + d], self.batch_of, other.lengths[:, d])
        other._truncation = self._truncation and replace(self._truncation, lengths=other.lengths)
        return other

    def _checked_sizes(self) -> Ints:
        actual, declared = self.table.sizes, self.source.sizes_of(self.pieces.ids)
        if self.unplanned:
            declared = np.hstack([declared, self.pieces.sizes[:, self._planned :]])
        if (actual > declared).any():
            i, d = np.argwhere(actual > declared)[0]
            place, schema = self.place(int(i)), self.source.schema
            raise too_large(place, schema, d, self.dims[d], int(actual[i, d]), int(declared[i, d]))
        return np.where(actual == UNKNOWN, declared, actual)

    def bad_example(self, piece: int, kind: str, cause: str, remedy: str) -> BadExample:
        """The error for the example that a piece is from. `cause` starts with a verb."""
        return BadExample(self.place(piece), kind, cause, remedy, joint=" ")

    def present(self, name: str) -> Array | None:
        """bool `[m]`: the pieces that have a field, if it is optional."""
        return self.table.present(name) if self.source.schema.dimensions.is_optional(name) else None

    def place(self, piece: int) -> str:
        """The example that a piece is from, for a message."""
        return self.table.place(piece)

    def seeds(self) -> Ints:
        """[m]: a random number for each piece's example, which depends on `(seed, epoch, id)` alone."""
        return self._seeds()

    def __len__(self) -> int:
        return len(self.shapes)

    @cached_property
    def batch_of(self) -> Ints:
        """[m]: the batch of each piece."""
        return np.arange(len(self)).repeat(self.counts)

    @property
    def _taken(self) -> Ints:
        """[m, k]: the `lengths`, with the padding that makes the next piece start at a multiple."""
        if self.multiple == 1:
            return self.lengths
        return np.column_stack([rounded_to(self.lengths[:, 0], self.multiple), self.lengths[:, 1:]])

    @cached_property
    def before(self) -> Ints:
        """[m, k]: how much of its row is taken by earlier pieces."""
        before = np.zeros(self.lengths.shape, np.int64)
        if self.packed:
            _add_up_rows(self.pieces.rows, np.ascontiguousarray(self._taken, np.int64), before)
        return self._outer(before)

    def _outer(self, corners: Ints) -> Ints:
        """`corners` with 0 along the inner dimensions, where the pieces of a row do not follow each other."""
        return corners * ~inner_dims(self.table, self._planned) if self.unplanned else corners

    def _corners(self, side: Side) -> Ints | None:
        """[m, k]: where each piece starts in its row, or None if all start at 0."""
        if side == "right":
            return self.before if self.packed else None
        last = np.searchsorted(self.pieces.rows, self.pieces.rows, side="right") - 1
        return self._outer(self.shapes[self.batch_of, 1:] - (self.before + self._taken)[last] + self.before)

    def _grid(self, axes: Axes, side: Side) -> _Grid:
        if (axes, side) in self._grids:
            return self._grids[axes, side]
        if axes:
            frames, extents = self.table.along(axes, self.shapes[:, 1:]), self.table.along(axes, self.lengths)
            corners = self._corners(side)
            corners = None if corners is None else self.table.along(axes, corners, 0)
        else:
            frames, extents = np.full((len(self), 1), self.pieces.segments), np.ones((len(self.lengths), 1), np.int64)
            corners = None if self.pieces.slots is None else self.pieces.slots[:, None]
        row_cells = frames.prod(axis=1)
        check_cells(largest := int((row_cells * self.shapes[:, 0]).max()), "A batch")
        starts, origins = np.empty(len(self) + 1, np.int64), np.empty(len(self.lengths), np.int64)
        _row_origins(self.shapes, row_cells, self.counts, self.pieces.rows, starts, origins)
        places = CopyMap(int(starts[-1]), origins, frames[self.batch_of] if len(axes) > 1 else None, extents, corners)
        shapes = np.concatenate([self.shapes[:, :1], frames], 1) if axes or self.packed else self.shapes[:, :1]
        grid = self._grids[axes, side] = _Grid(places, starts, shapes, largest)
        return grid

    def starts(self, axes: Axes, side: Side = "right") -> Ints:
        """[m]: where each piece starts in a flat array with one axis, or with one value an example."""
        places = self._grid(axes, side).places
        return places.origins if places.corners is None else places.origins + places.corners[:, 0]

    def split(self, flat: Array, axes: str | Axes = (), side: Side = "right") -> list[Array]:
        """Each batch's `[rows, *axes, ...]`; for no axes `[rows, ...]`, or if packed `[rows, segments, ...]`."""
        grid = self._grid((axes,) if isinstance(axes, str) else axes, side)
        if len(flat) != grid.places.cells:
            raise ValueError(
                f"The array has {len(flat)} entries, but the batches have {grid.places.cells} along {axes!r}."
            )
        flat = np.ascontiguousarray(flat)
        return cut(flat, grid.starts, grid.shapes)

    def field(self, name: str, fill: Any = None, side: Side = "right", present: Array | None = None) -> Array:
        """A field's values in their places, and `fill` around them. A mask of the pieces may say which have one."""
        pieces = None if present is None else np.flatnonzero(present)
        if self.fields[name].dtype.hasobject:
            return self.each(*self.table.select(pieces).objects(name, for_batch=True), pieces)
        return self._padded(name, pad, fill, side, pieces)

    def int64_field(self, name: str, fill: int) -> Array:
        """As `field`, for a list of integers in any dtype, which need not hold `fill`."""
        field = self.fields[name]
        if field.dtype in (np.int32, np.int64):
            return self._padded(name, pad if field.dtype == np.int64 else pad_wider, fill, "right", None)
        if np.iinfo(field.dtype).min <= fill <= np.iinfo(field.dtype).max:
            return as_int64(self.field(name, fill))
        return np.where(self._mask(field.axes, "right"), self.field(name).astype(np.int64), fill)

    def _padded(
        self, name: str, copy: Callable[[Ragged, CopyMap, Any], Array], fill: Any, side: Side, pieces: Ints | None
    ) -> Array:
        """A numeric field of these `pieces`, or of all, which `copy` puts in its places."""
        field, table = self.fields[name], self.table.select(pieces)
        grid = self._grid(field.ragged, side)
        check_cells(grid.largest * math.prod(field.cell), f"The array of {name!r}")
        places = grid.places
        if field.ragged and self.pieces.offsets is not None:
            places = replace(places, skips=table.along(field.ragged, np.minimum(self.pieces.offsets, self.whole), 0))
        elif field.ragged and self.keeps_end:
            places = replace(places, skips=table.along(field.ragged, self.ends - self.lengths, 0))
        whole, places = (self.whole, places) if pieces is None else (self.whole[pieces], places.only(pieces))
        flat = copy(table.ragged(name, whole), places, fill)
        if self._truncation and len(field.ragged) == 1:
            pieces = np.arange(len(self.lengths)) if pieces is None else pieces
            self._truncation.mend(flat, name, self.starts(field.ragged, side), pieces)
        return flat

    def each(self, values: Array, fill: Any, pieces: Ints | None = None) -> Array:
        """One of `values`, `[m, ...]`, for each piece, or each of `pieces`, and `fill` for filler."""
        flat = np.full((self._grid((), "right").places.cells, *values.shape[1:]), fill, values.dtype)
        flat[self.starts(()) if pieces is None else self.starts(())[pieces]] = values
        return flat

    def _mask(self, axes: Axes, side: Side, values: Array | None = None) -> Array:
        places = self._grid(axes, side).places
        return mask(places.cells, self.starts(axes, side), places.extents[:, 0], values)

    def covered(self, axes: Axes, side: Side, present: Array | None) -> Array:
        """bool: the cells of an array with these ragged `axes` that the pieces take, or those that are `present`."""
        places = self._grid(axes, side).places
        places = places if present is None else places.only(np.flatnonzero(present))
        ones = np.ones(places.extents.prod(axis=1).max(initial=0), bool)
        return pad(Ragged(np.full(len(places.origins), address_of(ones)), places.extents, (), ones.dtype, ones), places)

    def example_mask(self) -> Array:
        """bool: True for each piece, False for filler."""
        return self._mask((), "right")

    def mask(self, dim: str, side: Side = "right") -> Array:
        """bool: True where an example is."""
        return self._mask((dim,), side)

    def positions(self, dim: str, side: Side = "right") -> Array:
        """int32: the place of each cell in its piece, from 0; 0 on padding."""
        places = self._grid((dim,), side).places
        counting = np.arange(places.extents.max(initial=0), dtype=np.int32)
        addresses = np.full(len(self.lengths), address_of(counting))
        return pad(Ragged(addresses, places.extents, (), counting.dtype, counting), places)

    @cached_property
    def padding_segment(self) -> int:
        """`PADDING_SEGMENT`, or less if all examples are shorter: the model may have no further positions."""
        return max(min(PADDING_SEGMENT, int(self.source.summary.largest.max())) // self.multiple, 1) * self.multiple

    def position_ids(self, dim: str, starts: Ints, lengths: Ints) -> Array:
        """int64: the place of each cell in its segment, given where those start in a flat array and their lengths.

        Attention kernels take each 0 for the start of a sequence and need memory for each, so padding counts up too.
        That which fills up a multiple is part of the segment before it.
        """
        if self.multiple > 1:
            ends = np.minimum(
                rounded_to(starts + lengths, self.multiple), np.append(starts[1:], np.iinfo(np.int64).max)
            )
            lengths = (ends - starts) * (lengths > 0)
        return count_up(self._grid((dim,), "right").shapes, starts, lengths, self.padding_segment)

    @property
    def main_dim(self) -> str:
        """That of the tokens, or else the first."""
        tokens = self.source.schema.dimensions.of_tokens
        return tokens if tokens in self.dims else self.dims[0]

    def owners(self, dim: str, side: Side = "right") -> list[Array]:
        """Each batch's `[rows, length]`: the piece that each cell is of, or -1."""
        return self.split(self._mask((dim,), side, np.arange(1, len(self.lengths) + 1)) - 1, dim, side)

    def segment_ids(self, dim: str, side: Side = "right") -> Array:
        """int32: the number of each cell's piece in its row, from 1; 0 on padding."""
        slots = np.zeros_like(self.pieces.rows) if self.pieces.slots is None else self.pieces.slots
        return self._mask((dim,), side, (slots + 1).astype(np.int32))

    @cached_property
    def _steps(self) -> Ints:
        """[batches]: the step of each."""
        return np.searchsorted(self._layout.steps, self._shards[:: self.joined], side="right") - 1

    @property
    def is_whole_steps(self) -> bool:
        """Whether each batch is all of its step, so that no other batch or rank shares its loss."""
        return bool((self._layout.steps[self._steps + 1] - self._layout.steps[self._steps] == self.joined).all())

    def step_sums(self, weigh: Callable[[PlannedPieces], Ints]) -> Ints:
        """[batches]: the total of `weigh`, a count for each piece, over the whole step of each batch, on all ranks."""
        bounds = self._layout.steps[self._steps[0] : self._steps[-1] + 2]
        pieces = self._layout.take(np.arange(bounds[0], bounds[-1]))
        totals = np.diff(starts_of(weigh(pieces))[starts_of(pieces.counts)[bounds - bounds[0]]])
        return np.asarray(totals[self._steps - self._steps[0]])
