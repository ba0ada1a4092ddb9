"""Plans in which no shard is all filler, since neither a collate function nor a DataLoader can make a batch of that.

A *span* is a run of shards among which pieces may move: a step under `per_step`, and else the whole plan.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import Layout, longest, padded_layout
from infeed.planning.pieces import Pieces

_MOST_KEPT = 8  # steps of a window that wait for the next


class TooFewExamples(ValueError):
    """Some shard would hold nothing but filler."""


def too_few(examples: int, batches: int) -> TooFewExamples:
    return TooFewExamples(
        f"{examples:,} examples cannot fill {batches:,} batches, and neither a collate function nor a DataLoader can "
        'make one of filler. Use fewer shards, or a Loader with a built-in collate. Or use remainder="drop" if the '
        "data has more than one step, and make any per_step a multiple of the shards."
    )


def _pieces_in(layout: Layout, spans: Ints) -> Ints:
    return np.diff(starts_of(layout.ends - layout.firsts)[spans])


def without_last_steps(layout: Layout, shards: int) -> Layout:
    """A window keeps some steps back, so that the epoch's last has pieces to spare for its empty shards."""
    spare = np.cumsum((_pieces_in(layout, layout.steps) - np.diff(layout.steps))[::-1][:_MOST_KEPT])
    steps = layout.steps[: -1 - int(np.minimum(spare, shards - 1).argmax())]
    return replace(layout.select(np.arange(steps[-1])), steps=steps)


def without_empty_shards(layout: Layout, spans: Ints, width: int) -> Layout:
    """Each shard that holds only filler takes a piece from the fullest in its span. `spans` are where they start.

    A round of `width` shards that share a shape keeps it if the piece fits, or else takes the lender's if that holds
    them all.
    """
    firsts, ends, shapes = layout.firsts.copy(), layout.ends.copy(), layout.shapes.copy()
    if not len(empty := np.flatnonzero(firsts == ends)):
        return layout
    examples, batches = _pieces_in(layout, spans), np.diff(spans)
    if (short := examples < batches).any():
        raise too_few(examples[short][0], batches[short][0])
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


def _may_join(pieces: Pieces, piece: int, others: Ints) -> bool:
    """Whether `group_by` and `unique_by` allow it."""
    examples = pieces.origins(np.append(others, piece))[0]
    if pieces.groups and np.ptp(pieces.groups.codes[examples]):
        return False
    return all(field.codes[examples[-1]] not in field.codes[examples[:-1]] for field in pieces.keys)


def crowded(layout: Layout, spans: Ints, shards: int, cost: Callable[[Ints], Array]) -> Layout:
    """A span with more shards than pieces gives up its lightest, whose pieces join the lightest that stay.

    Those then hold more than the policy allows. It is the last resort of a run that is under way, where the only other
    ways out are to lose or repeat examples, or to leave a rank without a batch.
    """
    pieces, held, counts = layout.pieces, layout.held_by(slice(None)), layout.ends - layout.firsts
    examples, batches = _pieces_in(layout, spans), np.diff(spans)
    surplus = np.maximum(batches - examples // shards * shards, 0)
    shard_of, costs = np.arange(len(counts)).repeat(counts), layout.costs(cost) * (counts > 0)
    stays = np.ones(len(counts), bool)
    for span in np.flatnonzero(surplus):
        lightest = spans[span] + np.argsort(costs[spans[span] : spans[span + 1]], kind="stable")
        leaving, hosts = lightest[: surplus[span]], lightest[surplus[span] :].tolist()
        stays[leaving] = False
        for at in np.flatnonzero(np.isin(shard_of, leaving)):
            host = next((one for one in hosts if _may_join(pieces, held[at], held[shard_of == one])), None)
            if host is None:
                raise too_few(examples[span], batches[span])
            shard_of[at] = hosts.pop(hosts.index(host))
            hosts.append(host)
    warnings.warn(
        "Too few examples are left to give each shard a batch, and a collate function cannot make one of filler. So "
        "they join other batches, which then hold more than the policy allows. A built-in collate never needs that.",
        stacklevel=2,
    )
    order, counts = held[np.argsort(shard_of, kind="stable")], np.bincount(shard_of, minlength=len(stays))[stays]
    starts, steps = starts_of(counts), np.unique(starts_of(stays)[layout.steps] // shards * shards)
    lengths = longest(pieces.histogram, pieces.size_classes[order], starts)
    return replace(padded_layout(pieces, order, starts, counts, lengths), steps=steps)
