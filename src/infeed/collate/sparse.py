"""A sparse field of a block, as one sparse array for each item."""

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.sparse import Sparse
from infeed.arrays.types import Array
from infeed.collate.block import Block
from infeed.collate.unplanned import rounded
from infeed.store.dimensions import SPARSE_PARTS


def sparse_names(block: Block) -> list[str]:
    return [dim for dim in block.dims if f"{dim}.{SPARSE_PARTS[2]}" in block.fields]


def joined_sparse(block: Block, name: str, present: Array | None) -> tuple[list[Sparse], list[Array]]:
    """Each item's array, whose leading axes are those of `example_mask`, and the shapes of its examples."""
    if (block.lengths != block.whole)[:, block.dims.index(name)].any():
        raise ValueError(f'{name!r} is sparse, so it cannot be cut. Allow more entries, or pass oversize="drop".')
    *listed, dense_shape = (f"{name}.{part}" for part in SPARSE_PARTS)
    pieces = np.arange(len(block.table)) if present is None else np.flatnonzero(present)
    (indices, starts), (values, _) = map(concatenate, map(block.table.select(pieces).ragged, listed))
    shapes = block.split(block.field(dense_shape, present=present))
    firsts = starts_of(np.array([one[..., 0].size for one in shapes]))  # of each item's places for examples
    places = (block.starts(()) - firsts[block.items])[pieces].repeat(np.diff(starts))
    bounds = starts[np.searchsorted(block.items[pieces], np.arange(len(block) + 1))]
    stated, joined = block.source.schema.dimensions.length_of(name), []
    for item, own in enumerate(shapes):
        cells, leading = slice(bounds[item], bounds[item + 1]), own.shape[:-1]
        at = np.column_stack([*np.unravel_index(places[cells], leading), indices[cells]])
        shape = np.array([*leading, *own.reshape(-1, own.shape[-1]).max(axis=0, initial=1)], np.int64)
        count = stated * leading[0] if stated else int(rounded(np.array(len(at)))) if block.rounds else len(at)
        joined.append(_padded(Sparse(at, values[cells], shape), count))
    return joined, shapes


def _padded(sparse: Sparse, count: int) -> Sparse:
    """With zeros at its last index, which change nothing once they are added to it."""
    indices, values, shape = sparse
    more, last = count - len(values), indices[-1:] if len(values) else np.zeros((1, len(shape)), np.int64)
    zeros = np.zeros(more, values.dtype)
    return Sparse(np.vstack([indices, last.repeat(more, axis=0)]), np.append(values, zeros), shape)
