"""Plans for those who cannot make a batch of nothing: a collate function, and a DataLoader."""

from dataclasses import replace

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.planning.layout import Layout


def without_last_step(layout: Layout) -> Layout:
    """For a window that others follow. What it keeps back lets the very last one fill its shards."""
    steps = layout.steps[: max(1, len(layout.steps) - 1)]
    count = steps[-1]
    row_starts = None if layout.row_starts is None else layout.row_starts[: count * layout.shapes[:1, 0].sum() + 1]
    firsts, ends, shapes = layout.firsts[:count], layout.ends[:count], layout.shapes[:count]
    return replace(layout, firsts=firsts, ends=ends, shapes=shapes, row_starts=row_starts, steps=steps)


def occupied(layout: Layout, spans: Ints, width: int) -> Layout:
    """Each shard that holds only filler takes a piece from the fullest in its span. `spans` are where they start.

    A round of `width` shards that share a shape keeps it if the piece fits, or else takes the lender's if that holds
    them all.
    """
    firsts, ends, shapes = layout.firsts.copy(), layout.ends.copy(), layout.shapes.copy()
    if not len(empty := np.flatnonzero(firsts == ends)):
        return layout
    examples, batches = np.diff(starts_of(ends - firsts)[spans]), np.diff(spans)
    if (short := examples < batches).any():
        raise ValueError(
            f"{examples[short][0]} examples cannot fill {batches[short][0]} batches, and neither a collate function "
            'nor a DataLoader can make one of filler. Use fewer shards, remainder="drop", or a Loader with a '
            "built-in collate."
        )
    for shard, span in zip(empty, np.searchsorted(spans, empty, side="right"), strict=True):
        first, end = spans[span - 1 : span + 1]
        fullest = first + (ends[first:end] - firsts[first:end]).argmax()
        ends[fullest] -= 1
        firsts[shard], ends[shard] = ends[fullest], ends[fullest] + 1
        mates = slice(shard - shard % width, shard - shard % width + width)
        if width == 1 or (shapes[mates] != shapes[shard]).any():
            shapes[shard] = shapes[fullest]
        elif (layout.pieces.sizes(layout.order[firsts[shard]]) > shapes[shard, 1:]).any():
            needed = np.append((ends[mates] - firsts[mates]).max(), shapes[shard, 1:])
            shapes[mates if (needed <= shapes[fullest]).all() else shard] = shapes[fullest]
    if layout.row_starts is None:
        return replace(layout, firsts=firsts, ends=ends, shapes=shapes)
    rows, count = int(shapes[0, 0]), len(layout.row_starts) - 1
    row_of = np.arange(count).repeat(np.diff(layout.row_starts))
    row_of[firsts[empty]] = empty * rows
    starts, order = starts_of(np.bincount(row_of, minlength=count)), layout.order[ranges(firsts, ends - firsts)]
    return replace(layout, order=order, firsts=starts[:-1:rows], ends=starts[rows::rows], row_starts=starts)
