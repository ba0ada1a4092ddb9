"""The lengths to which batches are padded along the dimensions that no plan has seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample
from infeed.planning.layout import PlannedPieces
from infeed.store.dimensions import Dimensions
from infeed.store.table import Table

_LEAST = 8  # of a length that is rounded


def inner_dims(table: Table, planned: int) -> Array:
    """bool `[k]`: the unplanned dimensions that are no field's first. The examples of a packed row share them."""
    firsts = {field.axes[0] for field in table.fields.values() if field.axes}
    return np.array([d >= planned and dim not in firsts for d, dim in enumerate(table.dims)])


@dataclass(frozen=True)
class UnplannedLengths:
    """A batch is as long as `unplanned=` states, or else as its longest row needs.

    A list that a transform adds may well have one length in all examples, as an embedding has, and a model then relies
    on that length. So a batch whose examples all have the list's *usual* length keeps it, as does a batch of filler.

    Args:
        rounds: Whether lengths are rounded up to a power of two, so that few shapes occur.
        ahead: What needs the lengths to be known before the examples are read, if anything does. For a message.
        usual: The usual length along a dimension, or None if it has none.
    """

    dimensions: Dimensions
    rounds: bool
    ahead: str | None
    usual: Callable[[str], int | None]

    def rounded(self, lengths: Array) -> Array:
        if not self.rounds:
            return lengths
        return np.asarray(1 << np.frexp(np.maximum(lengths, _LEAST) - 1)[1].astype(np.int64))

    def added_to(self, pieces: PlannedPieces, table: Table, joined: int) -> PlannedPieces:
        """`pieces` with sizes and shapes for the unplanned dimensions of `table`, which has a row for each piece."""
        planned, counts = pieces.sizes.shape[1], pieces.counts.reshape(-1, joined).sum(axis=1)
        sizes = np.maximum(table.sizes[:, planned:], 0).astype(pieces.sizes.dtype)
        lengths = np.empty((len(counts), sizes.shape[1]), np.int64)
        for d, is_inner in enumerate(inner_dims(table, planned)[planned:]):
            own = sizes[:, d]
            in_row = own if is_inner else np.bincount(pieces.rows, own).astype(np.int64)[pieces.rows]
            places = 1 if is_inner else pieces.segments
            lengths[:, d] = self._along(table.dims[planned + d], table, own, in_row, counts, places)
        return replace(
            pieces,
            sizes=np.hstack([pieces.sizes, sizes]),
            offsets=None if pieces.offsets is None else np.hstack([pieces.offsets, np.zeros_like(sizes)]),
            shapes=np.hstack([pieces.shapes, lengths.repeat(joined, axis=0)]),
        )

    def _along(self, dim: str, table: Table, sizes: Ints, in_row: Ints, counts: Ints, places: int) -> Ints | int:
        """The length of each batch, which has `counts` pieces. A row has room for so many `places` along `dim`.

        `sizes` are those of the pieces, and `in_row` is the total in the row of each.
        """
        if stated := self.dimensions.length_of(dim):
            remedy = "State more, or let Pack plan it too."
            return _holding(stated, in_row, table, dim, "that unplanned= states", remedy)
        if self.ahead:
            remedy = f"{self.ahead} need a length for each unplanned dimension. State it: unplanned={{{dim!r}: 64}}."
            if not (usual := self.usual(dim)):
                raise ValueError(remedy)
            return _holding(usual * places, in_row, table, dim, "that the first examples need", remedy)
        batch_of = np.arange(len(counts)).repeat(counts)
        longest = _largest(in_row, batch_of, len(counts))
        lengths = self.rounded(np.maximum(longest, 1))
        largest = _largest(sizes, batch_of, len(counts))
        is_even = np.bincount(batch_of, sizes != largest[batch_of], len(counts)) == 0
        is_filler, is_rounded = counts == 0, is_even & self.rounds
        if (is_filler | is_rounded).any() and (usual := self.usual(dim)):
            lengths[is_filler | (is_rounded & (largest == usual))] = usual * places
        return lengths


def _largest(values: Ints, batch_of: Ints, batches: int) -> Ints:
    largest = np.zeros(batches, np.int64)
    np.maximum.at(largest, batch_of, values)
    return largest


def _holding(length: int, in_row: Ints, table: Table, dim: str, why: str, remedy: str) -> int:
    """`length`, unless a row needs more."""
    if (over := in_row > length).any():
        i = int(over.argmax())
        cause = f"is in a row with {in_row[i]} entries along {dim!r}, more than the {length} {why}"
        raise BadExample(table.place(i), f"too many entries along {dim!r}", cause, remedy, joint=" ")
    return length
