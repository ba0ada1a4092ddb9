"""Plans for those who cannot make a batch of nothing: a collate function, and a DataLoader."""

from dataclasses import replace

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.planning.layout import Layout


def without_last_step(layout: Layout, shards: int) -> Layout:
    """For a window that others follow. What it keeps back lets the very last one fill its shards."""
    count = max(0, len(layout.firsts) - shards)
    row_starts = None if layout.row_starts is None else layout.row_starts[: count * layout.shapes[:1, 0].sum() + 1]
    firsts, ends, shapes = layout.firsts[:count], layout.ends[:count], layout.shapes[:count]
    return replace(layout, firsts=firsts, ends=ends, shapes=shapes, row_starts=row_starts)


def occupied(layout: Layout) -> Layout:
    """Each shard that holds only filler takes a piece from the fullest."""
    firsts, ends, shapes = layout.firsts.copy(), layout.ends.copy(), layout.shapes.copy()
    if not len(empty := np.flatnonzero(firsts == ends)):
        return layout
    if (examples := int((ends - firsts).sum())) < len(firsts):
        raise ValueError(
            f"{examples} examples cannot fill {len(firsts)} batches, and neither a collate function nor a DataLoader "
            'can make one of filler. Use fewer shards, remainder="drop", or a Loader with a built-in collate.'
        )
    for shard in empty:
        fullest = (ends - firsts).argmax()
        ends[fullest] -= 1
        firsts[shard], ends[shard], shapes[shard] = ends[fullest], ends[fullest] + 1, shapes[fullest]
    if layout.row_starts is None:
        return replace(layout, firsts=firsts, ends=ends, shapes=shapes)
    rows, count = int(shapes[0, 0]), len(layout.row_starts) - 1
    row_of = np.arange(count).repeat(np.diff(layout.row_starts))
    row_of[firsts[empty]] = empty * rows
    starts, order = starts_of(np.bincount(row_of, minlength=count)), layout.order[ranges(firsts, ends - firsts)]
    return replace(layout, order=order, firsts=starts[:-1:rows], ends=starts[rows::rows], row_starts=starts)
