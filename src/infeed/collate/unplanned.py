"""The lengths of dimensions that no plan has seen."""

from dataclasses import replace

import numpy as np

from infeed.arrays.types import Array
from infeed.planning.layout import PlannedPieces
from infeed.store.dimensions import Dimensions
from infeed.store.table import Table

_LEAST = 8  # of a length that is rounded


def rounded(lengths: Array) -> Array:
    """Up to a power of two, so that few shapes occur."""
    return np.asarray(1 << np.frexp(np.maximum(lengths, _LEAST) - 1)[1].astype(np.int64))


def inner_dims(table: Table, planned: int) -> Array:
    """bool `[k]`: the unplanned dimensions that are no field's first. The examples of a packed row share them."""
    firsts = {field.axes[0] for field in table.fields.values() if field.axes}
    return np.array([d >= planned and dim not in firsts for d, dim in enumerate(table.dims)])


def widened(pieces: PlannedPieces, table: Table, dimensions: Dimensions, joined: int, rounds: bool) -> PlannedPieces:
    """With sizes and shapes for the unplanned dimensions of `table`, which has a row for each piece."""
    planned, items = pieces.sizes.shape[1], pieces.counts.reshape(-1, joined).sum(axis=1)
    sizes = np.maximum(table.sizes[:, planned:], 0).astype(pieces.sizes.dtype)
    needed = np.zeros((pieces.rows.max(initial=0) + 1, sizes.shape[1]), np.int64)
    np.add.at(needed, pieces.rows, sizes)
    needed = np.where(inner_dims(table, planned)[planned:], sizes, needed[pieces.rows])
    lengths = np.zeros((len(items), sizes.shape[1]), np.int64)
    np.maximum.at(lengths, np.arange(len(items)).repeat(items), needed)
    lengths = rounded(lengths) if rounds else np.maximum(lengths, 1)
    for d, dim in enumerate(table.dims[planned:]):
        if stated := dimensions.length_of(dim):
            if (over := needed[:, d] > stated).any():
                raise ValueError(
                    f"{table.place(int(over.argmax()))} is in a row with {needed[over.argmax(), d]} entries along "
                    f"{dim!r}, more than the {stated} that unplanned= states. State more, or let Pack plan it too."
                )
            lengths[:, d] = stated
    return replace(
        pieces,
        sizes=np.hstack([pieces.sizes, sizes]),
        offsets=None if pieces.offsets is None else np.hstack([pieces.offsets, np.zeros_like(sizes)]),
        shapes=np.hstack([pieces.shapes, lengths.repeat(joined, axis=0)]),
    )
