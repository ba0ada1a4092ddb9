"""A mixture's window: putting it together from positions, and telling from its plan how far each source has got."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.feed.mixing.draws import Draw, ranges_among, sizes_left
from infeed.feed.mixing.weights import MixtureWeights
from infeed.feed.progress import (
    NO_POSITIONS,
    NO_RANGES,
    Bookmark,
    Carried,
    Consumed,
    Count,
    Losses,
    Progress,
    mask_before,
    merged_ranges,
)
from infeed.feed.window import HandedOut, SizedWindow, WindowData
from infeed.planning.policy import FrozenShapes, Policy
from infeed.sources.concat import Concat
from infeed.sources.mixture import STRIDE
from infeed.sources.source import Source
from infeed.store.fingerprint import derived

_GOLDEN = 0.6180339887498949  # Its multiples are spread evenly round a circle.


class Lanes(NamedTuple):
    """Each shard of a step is a *lane*. An example goes to one, so that a rank needs only its own blocks."""

    of_examples: Ints
    by_block: Ints  # the examples in the order in which their blocks were shuffled


@dataclass(frozen=True, eq=False)
class Gathered:
    """The examples of a window. They lie by source, and then by position."""

    data: WindowData
    draw: Draw
    names: Sequence[str]  # of the bookmarks
    sources: Ints  # of each example, by number
    positions: Ints
    waited: Ints  # how many windows each example has been left out of
    done: Ints  # the token ranges of them that were handed out before
    lanes: Lanes | None


def joined_sources(weights: MixtureWeights, parts: Sequence[Source], sources: Ints) -> Source:
    """Some examples of each source as one, given the source of each."""
    source = parts[0] if len(parts) == 1 else Concat(parts, [cycle.called for cycle in weights.cycles])
    return source.assign(**{weights.mixture.field: sources}) if weights.mixture.field else source


def gather(weights: MixtureWeights, draw: Draw, lanes: int, names: tuple[str, ...]) -> Gathered:
    """The examples that were carried or drawn. `names` is empty for a mixture of one, whose passes are its epochs."""
    cycles = weights.cycles
    marks = [draw.after.bookmark(cycle.name) for cycle in cycles]
    each, waits, done, first = [], [], [NO_RANGES], 0
    for mark, drawn in zip(marks, draw.positions, strict=True):
        positions = np.concatenate([mark.carried.positions, drawn])
        order = np.argsort(positions, kind="stable") if len(mark.carried.positions) else slice(None)
        each.append(positions[order])
        waits.append(np.concatenate([mark.carried.waited, np.zeros_like(drawn)])[order])
        if len(mark.done):
            done.append(ranges_among(each[-1], mark.done)[0] + [first, 0, 0])
        first += len(positions)
    parts, located = zip(*(cycle.examples(some) for cycle, some in zip(cycles, each, strict=True)), strict=True)
    ids, groups, slots = map(np.concatenate, zip(*located, strict=True))
    sources, waited = np.arange(len(cycles)).repeat(list(map(len, each))), np.concatenate(waits)
    source = joined_sources(weights, parts, sources)
    passes = np.concatenate([cycle.passes(some) for cycle, some in zip(cycles, each, strict=True)]) if names else None
    data = WindowData(source, sources * STRIDE + ids, passes, names)
    ranges, dealt = np.concatenate(done), None
    if lanes > 1:
        segments = np.cumsum((np.diff(sources, prepend=0) != 0) | (np.diff(groups, prepend=0) != 0))
        by_block, kept = np.argsort(segments << 42 | slots), np.full(len(ids), -1)
        if len(carried := np.concatenate([mark.carried.lanes for mark in marks])) == np.count_nonzero(waited):
            kept[by_block[waited[by_block] > 0]] = carried % lanes
        loads = weights.policy.load(sizes_left(source.sizes_of(None), ranges)) + 1e-9
        dealt = Lanes(deal_lanes(by_block, segments, slots, sources * _GOLDEN, loads, kept, lanes), by_block)
    return Gathered(data, draw, [cycle.name for cycle in cycles], sources, np.concatenate(each), waited, ranges, dealt)


def deal_lanes(
    by_block: Ints, segments: Ints, slots: Ints, phases: Array, loads: Array, lanes: Ints, count: int
) -> Ints:
    """Complete `lanes`, which is -1 for new examples, so that all `count` of them get about the same load.

    A *segment* is a group of one source's blocks, and an example's *slot* is its place among the blocks of its pass.
    Each segment is cut among all the lanes, so a lane has every source's share and few blocks. The cut starts at its
    `phases` of the way round, so that segments of a few examples do not all go to the same lanes.

    Windows are samples of a segment, so their cuts differ, and a lane needs every block that any of them gives it. They
    differ least if each is turned until its load has its centre in the same place among the slots, which all share.
    """
    held = np.bincount(lanes[lanes >= 0], loads[lanes >= 0], count)
    new = by_block[lanes[by_block] < 0]
    if not len(new):
        return lanes
    room = np.maximum(loads.sum() / count - held, 0)
    running, firsts = np.cumsum(loads[new]), np.flatnonzero(np.diff(segments[new], prepend=-1))
    before, lengths = (running - loads[new])[firsts], np.diff(firsts, append=len(new))
    totals = np.diff(before, append=running[-1])
    way = (running - loads[new] / 2 - before.repeat(lengths)) / totals.repeat(lengths) + phases[new]
    along = slots[new] - slots[new[firsts]].repeat(lengths)
    centres = np.add.reduceat(along * loads[new], firsts) / totals / np.maximum(along[firsts + lengths - 1], 1)
    way += (centres - 0.5).repeat(lengths)
    lanes = lanes.copy()
    lanes[new] = np.searchsorted(np.cumsum(room[:-1]) / room.sum(), way % 1, side="right")
    return lanes


@dataclass(frozen=True, eq=False)
class MixtureWindow(SizedWindow):
    gathered: Gathered
    drawn: Progress  # with the bookmarks past all its examples, and the shapes and the streams as it has left them
    policy: Policy  # with its shapes frozen
    counted: Array  # a mask of the dimensions whose cells are tokens
    by_tokens: bool  # whether the clock counts those, or examples
    drops: bool  # whether what fills no step is lost, and not carried

    @property
    def final(self) -> bool:
        return self.gathered.draw.final

    @property
    def frozen(self) -> FrozenShapes | None:
        return self.drawn.shapes

    @cached_property
    def fingerprint(self) -> str:
        return derived(self.plan and self.plan.fingerprint, self.data.ids, self.gathered.positions)

    def shapes(self) -> list[tuple[int, ...]]:
        known = [] if self.policy.packs else self.policy.known_shapes
        return known or list(self.plan.shapes if self.plan else ())

    def progress_at(self, step: int) -> Progress:
        handed_out, gathered = self.handed_out(step), self.gathered
        progress = self._after(handed_out)
        if self.by_tokens:
            unseen = self._tokens(self.pieces.live & ~handed_out.pieces)
        else:
            unseen = self._count(handed_out.waiting)
        # The clock goes back by what is put back, so each source is owed that, less its share of the whole.
        owed = (unseen - gathered.draw.shares * unseen.sum()).tolist()
        bookmarks = dict(progress.bookmarks)
        for name, positions, more in zip(
            gathered.names, self._split(gathered.positions, ~handed_out.finished), owed, strict=True
        ):
            mark = bookmarks[name]
            backlog = np.sort(np.append(positions, mark.backlog_positions)) if len(mark.backlog) else positions
            bookmarks[name] = replace(mark, backlog=mask_before(mark.next, backlog), owed=mark.owed + more)
        clock = progress.clock - int(unseen.sum()) if self.data.names else 0.0
        return replace(progress, bookmarks=bookmarks, clock=clock, count=Count(self.start.count.steps + step))

    @cached_property
    def end(self) -> Progress:
        handed_out, gathered = self.handed_out(len(self.plan or ())), self.gathered
        waiting, dropped = handed_out.waiting, self.pieces.oversized.dropped
        if self.drops:
            progress = self._after(handed_out._replace(done=NO_RANGES))
            dropped += int(np.count_nonzero(self.pieces.live & ~handed_out.pieces))
        else:
            progress = self._after(handed_out)
            # A window that makes no step is only a part of the next, so nothing has waited through it.
            waited = gathered.waited + 1 if self.plan else np.maximum(gathered.waited, 1)
            lanes = [NO_POSITIONS] * len(gathered.names)
            if gathered.lanes:
                lanes = self._split(
                    gathered.lanes.of_examples[gathered.lanes.by_block], waiting[gathered.lanes.by_block]
                )
            carried = map(Carried, self._split(gathered.positions, waiting), self._split(waited, waiting), lanes)
            moved = {
                name: replace(progress.bookmarks[name], carried=some)
                for name, some in zip(gathered.names, carried, strict=True)
            }
            progress = replace(progress, bookmarks={**progress.bookmarks, **moved}, count=self.after)
        if self.final:
            progress = replace(progress, epoch=self.epoch + 1, count=Count(), epoch_start=None)
        return replace(progress, losses=Losses(progress.losses.dropped + dropped, progress.losses.truncated))

    def _after(self, handed_out: HandedOut) -> Progress:
        """With what was handed out counted, and its token ranges noted. The examples that are left are in no place."""
        gathered, bookmarks, done = self.gathered, dict(self.drawn.bookmarks), handed_out.done
        counts = zip(self._count(handed_out.finished).tolist(), self._tokens(handed_out.pieces).tolist(), strict=True)
        cuts = np.searchsorted(done[:, 0], self._firsts).tolist()
        done = np.column_stack([gathered.positions[done[:, 0]], done[:, 1:]])
        for number, (name, (examples, tokens)) in enumerate(zip(gathered.names, counts, strict=True)):
            mark, own = bookmarks[name], done[cuts[number] : cuts[number + 1]]
            if len(mark.done):  # Some may be of examples that are still in the backlog.
                others = ranges_among(gathered.positions[slice(*self._firsts[number : number + 2])], mark.done)[1]
                own = merged_ranges(np.concatenate([own, others]))
            consumed = Consumed(mark.consumed.examples + examples, mark.consumed.tokens + tokens)
            bookmarks[name] = Bookmark(mark.next, mark.backlog, Carried(), own, mark.owed, consumed)
        losses = self.drawn.losses
        if self.pieces.oversized.truncated:
            finished = np.flatnonzero(handed_out.finished)
            are_cut = (self.pieces.sizes(finished) != self.data.source.sizes_of(finished)).any(axis=1)
            losses = Losses(losses.dropped, losses.truncated + int(are_cut.sum()))
        return replace(self.drawn, bookmarks=bookmarks, losses=losses)

    @cached_property
    def _firsts(self) -> Ints:
        """Where each source's examples start, and last where they end."""
        return starts_of(np.bincount(self.gathered.sources, minlength=len(self.gathered.names)))

    def _split(self, values: Ints, chosen: Array) -> list[Ints]:
        """The chosen of `values`, which has one for each example, source by source."""
        places = np.flatnonzero(chosen)
        return np.split(values[places], np.searchsorted(places, self._firsts[1:-1]))

    def _count(self, examples: Array) -> Ints:
        """How many of each source a mask of examples marks."""
        return np.bincount(self.gathered.sources[examples], minlength=len(self.gathered.names))

    def _tokens(self, pieces: Array) -> Ints:
        """The tokens of each source in the pieces that a mask marks."""
        count, chosen = len(self.gathered.names), np.flatnonzero(pieces)
        tokens = (self.pieces.histogram.sizes @ self.counted)[self.pieces.size_classes[chosen]]
        return np.bincount(self.gathered.sources[self.pieces.origins(chosen)[0]], tokens, count).astype(np.int64)
