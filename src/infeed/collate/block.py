"""A block: consecutive items whose arrays are built together, so that the Python work is shared among them.

A block's array for a field is flat: item after item, row after row. `Block.split` cuts it into the items' arrays.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from infeed.arrays.kernels import address_of, index, kernel
from infeed.arrays.memory import cut, empty
from infeed.arrays.padding import Places, mask, pad, pad_and_stack
from infeed.arrays.ragged import Ragged
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import Placed, check_cells
from infeed.planning.pieces import Oversized
from infeed.sources.column import UNKNOWN
from infeed.sources.dimensions import TOKENS
from infeed.sources.source import Source
from infeed.sources.table import Table

Side: TypeAlias = Literal["left", "right"]
Axes: TypeAlias = tuple[str | int, ...]  # the ragged axes of an array; () for one value an example


@kernel
def _number_segments(out: Ints, targets: Ints, lengths: Ints, slots: Ints) -> None:
    done = 0
    for i in range(len(targets) + 1):
        gap = out[done : targets[i] if i < len(targets) else len(out)]
        for at in range(len(gap)):
            gap[at] = 0
        if i < len(targets):
            done = targets[i] + lengths[i]
            run, number = out[targets[i] : done], slots[i] + 1
            for at in range(len(run)):
                run[at] = number


@kernel
def _row_origins(shapes: Ints, row_cells: Ints, counts: Ints, rows: Ints, starts: Ints, origins: Ints) -> None:
    """Find the first cell of each item, and of each piece's row. `rows` count on through the items."""
    done = rows_before = starts[0] = 0
    for item in range(len(counts)):
        start, width, height = starts[item], row_cells[item], shapes[item, 0]
        for piece in range(done, done + counts[item]):
            origins[index(piece)] = start + (rows[index(piece)] - rows_before) * width
        starts[item + 1] = start + height * width
        done, rows_before = done + counts[item], rows_before + height


@dataclass(frozen=True, slots=True)
class Steps:
    """The whole steps that a block's items belong to, on all ranks."""

    of_item: Ints  # [items], counting from the block's first step
    shards: int  # in a step
    placed: Callable[[], Placed]  # their pieces; sizes only, no data


@dataclass(frozen=True, slots=True)
class _Grid:
    """Where the pieces go in arrays with given ragged axes."""

    places: Places
    starts: Ints  # of each item
    shapes: Ints  # of each item
    largest: int  # the cells of the largest item


class Block:
    """The `m` pieces of some items, with their data. Piece `i` is example `index[i]` of `table`."""

    def __init__(
        self, placed: Placed, joined: int, source: Source, table: Table, index: Ints, steps: Steps, oversized: Oversized
    ) -> None:
        self.placed, self.source, self.table, self.index, self.steps = placed, source, table, index, steps
        self.joined = joined  # shards in an item
        self.packed = placed.slots is not None
        self.shapes = placed.shapes[::joined].copy()  # [items, 1 + k]
        self.shapes[:, 0] *= joined
        self.counts = placed.counts.reshape(-1, joined).sum(axis=1)  # [items]: of pieces
        # [m, k]: how much of each piece there is, which is less than planned if its declared size was generous.
        self.lengths = self._whole = placed.sizes
        if oversized.truncated or oversized.split or source._sizes.base is not table.sizes:
            self._whole = self._example_sizes()
            taken = self._whole if placed.offsets is None else np.maximum(self._whole - placed.offsets, 0)
            self.lengths = np.minimum(taken, placed.sizes)
        has_closing = oversized.truncated and TOKENS in table.fields
        self._closing = source._tokens.closing if has_closing and source._tokens else 0
        self._grids: dict[tuple[Axes, Side], _Grid] = {}

    def _example_sizes(self) -> Ints:
        actual = self.table.sizes.take(self.index, axis=0)
        if self.source._sizes.base is self.table.sizes:
            return actual
        declared = self.source._sizes[self.placed.ids]
        if (actual > declared).any():
            i, d = np.argwhere(actual > declared)[0]
            raise ValueError(
                f"{self.table._place(int(self.index[i]))} has the size {actual[i, d]} along {self.table.dims[d]!r}, "
                f"more than the {declared[i, d]} that was planned for. Sizes are upper bounds, also on what a "
                "transform returns: declare larger ones with load(..., sizes=)."
            )
        return np.where(actual == UNKNOWN, declared, actual)

    def __len__(self) -> int:
        return len(self.shapes)

    @cached_property
    def items(self) -> Ints:
        """[m]: the item of each piece."""
        return np.arange(len(self)).repeat(self.counts)

    @cached_property
    def before(self) -> Ints:
        """[m, k]: how much of its row is taken by earlier pieces."""
        if self.placed.slots is None:
            return np.zeros_like(self.lengths)
        running = np.cumsum(self.lengths, axis=0) - self.lengths
        opens = np.diff(self.placed.rows, prepend=-1) > 0
        return np.asarray(running - np.maximum.accumulate(running * opens[:, None], axis=0))

    def _corners(self, side: Side) -> Ints | None:
        if side == "right":
            return self.before if self.packed else None
        last = np.searchsorted(self.placed.rows, self.placed.rows, side="right") - 1
        return np.asarray(self.shapes[self.items, 1:] - (self.before + self.lengths)[last] + self.before)

    def _grid(self, axes: Axes, side: Side) -> _Grid:
        if (axes, side) in self._grids:
            return self._grids[axes, side]
        if axes:
            frames, extents = self.table.along(axes, self.shapes[:, 1:]), self.table.along(axes, self.lengths)
            corners = self._corners(side)
            corners = None if corners is None else self.table.along(axes, corners, 0)
        else:
            frames, extents = np.full((len(self), 1), self.placed.segments), np.ones((len(self.index), 1), np.int64)
            corners = None if self.placed.slots is None else self.placed.slots[:, None]
        row_cells = frames.prod(axis=1)
        check_cells(largest := int((row_cells * self.shapes[:, 0]).max()), "A batch")
        starts, origins = np.empty(len(self) + 1, np.int64), np.empty(len(self.index), np.int64)
        _row_origins(self.shapes, row_cells, self.counts, self.placed.rows, starts, origins)
        places = Places(int(starts[-1]), origins, frames[self.items] if len(axes) > 1 else None, extents, corners)
        shapes = np.concatenate([self.shapes[:, :1], frames], 1) if axes or self.packed else self.shapes[:, :1]
        grid = self._grids[axes, side] = _Grid(places, starts, shapes, largest)
        return grid

    def targets(self, axes: Axes, side: Side = "right") -> Ints:
        """[m]: where each piece starts in a flat array with one axis, or with one value an example."""
        places = self._grid(axes, side).places
        return places.origins if places.corners is None else places.origins + places.corners[:, 0]

    def split(self, flat: Array, axes: Axes, side: Side = "right") -> list[Array]:
        """Each item's `[rows, *axes, ...]`; for no axes `[rows, ...]`, or if packed `[rows, segments, ...]`."""
        grid = self._grid(axes, side)
        return cut(flat, grid.starts, grid.shapes)

    def ragged(self, name: str) -> Ragged:
        """A numeric field's values, of the whole examples that the pieces are from."""
        return self.table.ragged(name, self.index, self._whole)

    def field(self, name: str, fill: Any = None, side: Side = "right") -> Array:
        """A field's values in their places, and `fill` around them."""
        field = self.table.fields[name]
        if field.dtype.hasobject:
            return self.each(*self.table.objects(name, self.index))
        ragged, grid = self.ragged(name), self._grid(field.ragged, side)
        check_cells(grid.largest * math.prod(field.cell), f"The array of {name!r}")
        places = grid.places
        if field.ragged and self.placed.offsets is not None:
            places = replace(
                places, skips=self.table.along(field.ragged, np.minimum(self.placed.offsets, self._whole), 0)
            )
        flat = pad(ragged, places, fill)
        if self._closing and len(field.ragged) == 1 and field.ragged == self.table.fields[TOKENS].ragged:
            self._restore_closing(flat, ragged, field.ragged, side)
        return flat

    def _restore_closing(self, flat: Array, ragged: Ragged, axes: Axes, side: Side) -> None:
        """End each truncated example with the special tokens that ended the whole one."""
        kept, count = self.table.along(axes, self.lengths)[:, 0], self._closing
        cut = np.flatnonzero((kept < ragged.sizes[:, 0]) & (kept > count))
        addresses = ragged.addresses[cut] + (ragged.sizes[cut, 0].astype(np.int64) - count) * ragged.cell_bytes
        closing = pad_and_stack(replace(ragged, addresses=addresses, sizes=np.full((len(cut), 1), count)), [count])
        flat[(self.targets(axes, side) + kept)[cut, None] + np.arange(-count, 0)] = closing

    def each(self, values: Array, fill: Any) -> Array:
        """One of `values`, `[m, ...]`, for each piece, and `fill` for filler."""
        flat = np.full((self._grid((), "right").places.cells, *values.shape[1:]), fill, values.dtype)
        flat[self.targets(())] = values
        return flat

    def _mask(self, axes: Axes, side: Side) -> Array:
        places = self._grid(axes, side).places
        return mask(places.cells, self.targets(axes, side), places.extents[:, 0])

    def example_mask(self) -> Array:
        """bool: True for each piece, False for filler."""
        return self._mask((), "right")

    def mask(self, dim: str, side: Side = "right") -> Array:
        """bool: True where an example is."""
        return self._mask((dim,), side)

    def positions(self, dim: str, side: Side = "right", dtype: Any = np.int32) -> Array:
        """The place of each cell in its piece, from 0; 0 on padding."""
        places = self._grid((dim,), side).places
        counting = np.arange(places.extents.max(initial=0), dtype=dtype)
        addresses = np.full(len(self.index), address_of(counting))
        return pad(Ragged(addresses, places.extents, (), counting.dtype, counting), places)

    def segment_ids(self, dim: str, side: Side = "right") -> Array:
        """int32: the number of each cell's piece in its row, from 1; 0 on padding."""
        places = self._grid((dim,), side).places
        flat = empty((places.cells,), np.int32)
        slots = np.zeros_like(self.placed.rows) if self.placed.slots is None else self.placed.slots
        _number_segments(flat, self.targets((dim,), side), np.ascontiguousarray(places.extents[:, 0]), slots)
        return flat

    def step_sums(self, weigh: Callable[[Placed], Ints]) -> Ints:
        """[items]: the total of `weigh`, a count for each piece, over the whole step of each item."""
        placed = self.steps.placed()
        totals = np.diff(starts_of(weigh(placed))[starts_of(placed.counts)[:: self.steps.shards]])
        return totals[self.steps.of_item]
