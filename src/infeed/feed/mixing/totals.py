"""Windows that are drawn from the sources' totals, for a policy that can fill any given rows.

Such a window may be a whole epoch long, as its steps are counted without a size being read, and none of it is planned
before it is needed. Nothing is left over for the next. `dealing.py` says what each lane has of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.feed.mixing.cycles import SourceCycle
from infeed.feed.mixing.dealing import Dealer, cell_after, out_before, paths, rows_between
from infeed.feed.mixing.line import Line, Parts
from infeed.feed.mixing.weights import MixtureWeights
from infeed.feed.mixing.window import joined_sources
from infeed.feed.progress import DENSITY_ROWS, Consumed, Count, Deal, Losses, Mark, Progress
from infeed.feed.window import PlannedSteps, Window, WindowData
from infeed.planning.layout import Layout, packed_layout
from infeed.planning.pack.given_rows import likely_fill
from infeed.planning.pieces import Pieces
from infeed.planning.plan import GivenLayout, Plan, Settings, Stretch
from infeed.planning.policy import GivenRows
from infeed.planning.sizes import classify
from infeed.planning.table import order_by
from infeed.sources.concat import Concat
from infeed.sources.mixture import STRIDE
from infeed.sources.source import Source
from infeed.store.fingerprint import derived, scattered

_MOST_ROWS = 1 << 30  # in a window, about, so that the product of two counts fits 64 bits
_LOOKS, _FEWEST_STEPS = 256, 1024  # A schedule is looked at in so many parts of an epoch, or of this many steps.
_SAMPLED_BLOCKS, _SAMPLE = 8, 1024  # of a source, and the sizes from them that show how it packs
_ROUND_CELLS, _ROUND_STEPS = 1 << 26, 1 << 17  # of a lane. At each round's end, a lane goes on in another block.
# A parcel has this many examples, since one is cut at its end, and else as few as shuffle so many blocks in all lanes.
_LEAST_EXAMPLES, _LEAST_ROWS, _BLOCKS, _MOST_EXAMPLES = 256, 12, 256, 1 << 18
_STRETCH_CELLS, _STRETCH_ROWS = 1 << 21, 64  # that are planned at a time, and the least for each source


class _Packing(NamedTuple):
    """How a source is packed: the fields of a `Deal` that hold for all windows."""

    density: int
    least_rows: int
    parcel_rows: int


def _sample(cycle: SourceCycle) -> Ints:
    starts = cycle.source.block_starts
    blocks = scattered(len(starts) - 1, _SAMPLED_BLOCKS)
    counts = np.diff(starts)[blocks].tolist()
    ids = [
        first + scattered(count, _SAMPLE // len(blocks)) for first, count in zip(starts[blocks], counts, strict=True)
    ]
    return np.asarray(cycle.source.sizes_of(np.concatenate(ids))[:, 0])


class TotalsDrawer:
    """Args:
    names: Of a mixture's sources. Without any, an epoch is the first pass over the one source.
    """

    def __init__(self, weights: MixtureWeights, settings: Settings, rows: GivenRows, names: tuple[str, ...]) -> None:
        self.weights, self.settings, self.rows, self.names = weights, settings, rows, names
        self.cycles = [cycle for cycle in weights.cycles if isinstance(cycle, SourceCycle)]
        samples = list(map(_sample, self.cycles))
        self.places = max(map(self._places, self.cycles, samples))
        self._packings = list(map(self._packing, self.cycles, samples, weights.shares(0, weights.total).tolist()))

    def _places(self, cycle: SourceCycle, sample: Ints) -> int:
        """In a row: enough for the sample, and twice what the block with the shortest examples needs."""
        policy, (_, length, multiple) = self.weights.policy, self.rows
        histogram = classify(np.minimum(sample, length)[:, None])[0]
        cells = np.maximum(cycle.source.block_totals, length)
        crowded = math.ceil(2 * length * (np.diff(cycle.source.block_starts) / cells).max())
        return max(policy.frozen_shapes(histogram, 1, None)["max_segments"], min(crowded, length // multiple))

    def _packing(self, cycle: SourceCycle, sample: Ints, share: float) -> _Packing:
        (_, length, multiple), (count, (totals, _)) = self.rows, cycle.summary
        density = min(likely_fill(sample, length, multiple, self.places) * length, length - multiple + 1)
        mean, blocks = totals[0] / count, len(cycle.source.block_starts) - 1
        least = max(_LEAST_ROWS, round(_LEAST_EXAMPLES * min(mean / length, 1)))
        mixed = min(_BLOCKS * totals[0] / blocks, _MOST_EXAMPLES * mean) * min(1, 4 * share) if cycle.by_blocks else 0
        return _Packing(int(density * DENSITY_ROWS), least, max(2 * least, int(mixed / length / self.settings.shards)))

    def _lines(self, progress: Progress) -> list[tuple[Line, Mark]]:
        marks = [progress.bookmark(cycle.name) for cycle in self.cycles]
        start = Mark(0, self.rows.multiple - 1)
        return [
            (one.line(mark.done, start.charge), mark.mark or start)
            for one, mark in zip(self.cycles, marks, strict=True)
        ]

    def _owed(self, progress: Progress, shares: Array, amount: float) -> Array:
        """The tokens of each source, once the clock has gone so much further."""
        owed = np.array([progress.bookmark(cycle.name).owed for cycle in self.cycles]) * bool(self.names)
        return np.asarray(np.maximum(owed + shares * amount, 0) * (shares > 0))

    def window(self, progress: Progress) -> "TotalsWindow":
        weights, lines, clock = self.weights, self._lines(progress), progress.clock
        began = clock if progress.epoch_start is None else progress.epoch_start
        left, step = max(0, began + weights.total - clock), self.settings.shards * self.rows.rows
        if not self.names:
            ((line, mark),) = lines
            left = line.tokens_between(mark.cell, line.start_of(1))
        in_a_row = np.array(
            [one.density * line.tokens_in_a_cell for one, (line, _) in zip(self._packings, lines, strict=True)]
        )
        in_a_row /= DENSITY_ROWS
        amount = min(left, _MOST_ROWS * in_a_row.min())
        if weights.fixed_shares is None:
            amount = weights.steady(
                clock, min(amount, max(weights.total / _LOOKS, _FEWEST_STEPS * step * self.rows.length))
            )
        amount = max(amount, step * in_a_row.min())
        is_final = left < amount + step * self.rows.length
        shares = weights.shares(clock, amount := left if is_final else amount)
        owed, each = self._owed(progress, shares, amount), list(zip(lines, self._packings, strict=True))
        if is_final:
            ends = self._ends(lines, owed)
            rows = [
                rows_between(line, mark.cell, end, one.density)
                for ((line, mark), one), end in zip(each, ends, strict=True)
            ]
        else:  # Its last step must be full.
            wanted = np.cumsum((owed if owed.any() else shares) / in_a_row)
            rows = np.diff(
                np.round(wanted / wanted[-1] * max(1, wanted[-1] // step) * step).astype(int), prepend=0
            ).tolist()
            ends = [
                cell_after(line, mark.cell, n, one.density) for ((line, mark), one), n in zip(each, rows, strict=True)
            ]
        round_steps = min(_ROUND_STEPS, max(1, _ROUND_CELLS // (self.rows.rows * self.rows.length)))
        common = sum(rows), self.settings.shards, *self.rows, self.places, round_steps
        dealers = [
            Dealer(line, Deal(mark.cell, end, count, path, *common, *one))
            for ((line, mark), one), end, count, path in zip(each, ends, rows, paths(rows), strict=True)
        ]
        return TotalsWindow(progress, self, dealers, shares, began, is_final)

    def _ends(self, lines: list[tuple[Line, Mark]], tokens: Array) -> list[int]:
        return [line.cell_past(mark.cell, n) for (line, mark), n in zip(lines, tokens.tolist(), strict=True)]

    def moved(self, progress: Progress, ends: Sequence[int], shares: Array, clock: float | None = None) -> Progress:
        """With each source at its cell of `ends`. The clock goes on by their tokens, or else to this time."""
        lines = self._lines(progress)
        tokens = [line.tokens_between(mark.cell, end) for (line, mark), end in zip(lines, ends, strict=True)]
        clock, bookmarks = progress.clock + sum(tokens) if clock is None else clock, dict(progress.bookmarks)
        for cycle, (_, mark), end, own, share in zip(self.cycles, lines, ends, tokens, shares.tolist(), strict=True):
            old, mark = progress.bookmark(cycle.name), mark._replace(cell=end, counted=mark.counted + own)
            bookmarks[cycle.name] = replace(old, mark=mark, owed=old.owed + share * (clock - progress.clock) - own)
        return replace(progress, bookmarks=bookmarks, clock=clock)

    def skipped(self, progress: Progress) -> Progress:
        """`progress`, a window or a leap nearer to the start of its epoch. What is passed over counts as consumed."""
        if (shares := self.weights.fixed_shares) is None:
            after = (window := self.window(progress)).drawn
            return replace(after, epoch_start=None, skip=after.skip - 1) if window.final else after
        began = progress.clock if progress.epoch_start is None else progress.epoch_start
        clock = max(progress.clock, began + progress.skip * self.weights.total)
        ends = self._ends(self._lines(progress), self._owed(progress, shares, clock - progress.clock))
        return replace(self.moved(progress, ends, shares, clock), epoch_start=None, skip=0)


@dataclass(frozen=True, eq=False)
class TotalsWindow(Window):
    drawer: TotalsDrawer
    dealers: list[Dealer]  # of each source
    shares: Array
    began: float  # the clock at the start of the epoch
    is_final: bool
    _planned: dict[tuple[int, tuple[int, ...]], PlannedSteps] = field(default_factory=dict, init=False)  # the latest

    @property
    def final(self) -> bool:
        return self.is_final

    @cached_property
    def steps(self) -> int:
        deal = self.dealers[0].deal
        whole, rest = divmod(deal.all_rows, deal.lanes * deal.shard_rows)
        return whole + bool(rest and self.drawer.settings.remainder == "pad")

    @property
    def shards(self) -> int:
        return self.steps * self.drawer.settings.shards

    @cached_property
    def source(self) -> Source:
        sources = [cycle.source for cycle in self.drawer.cycles]
        return sources[0] if len(sources) == 1 else Concat(sources)

    @cached_property
    def fingerprint(self) -> str:
        orders = [(cycle.source.fingerprint, cycle.order.key, cycle.order.first_pass) for cycle in self.drawer.cycles]
        return derived(orders, [dealer.deal for dealer in self.dealers], self.steps)

    def shapes(self) -> list[tuple[int, ...]]:
        return self.drawer.weights.policy.known_shapes

    def why_empty(self) -> tuple[int, int]:
        return sum(dealer.out(1).consumed.examples for dealer in self.dealers), 0

    # Planning

    def _placed(self, first: int, end: int, lanes: Ints) -> tuple[Ints, Ints, Ints, Parts]:
        """The parts that these lanes have in these steps, source by source: the source, pass and row of each."""
        found = [
            (np.full(len(parts.ids), source), np.full(len(parts.ids), number), rows.repeat(counts), parts)
            for source, dealer in enumerate(self.dealers)
            if dealer.deal.rows
            for rows, counts, number, parts in dealer.rows_of(first, end, lanes)
        ]
        sources, passes, rows = (np.concatenate([np.zeros(0, np.int64), *(one[n] for one in found)]) for n in range(3))
        return sources, passes, rows, Parts.joined([one[3] for one in found])

    def _layout(self, steps: int, lanes: int, rows: Ints, parts: Parts) -> Layout:
        """Each part is an example of its own."""
        (count, length, multiple), split = self.drawer.rows, len(np.unique(parts.ids[parts.sizes < parts.wholes]))
        pieces, numbers = Pieces.of_parts(parts.offsets, parts.sizes, split, length)
        lengths, order = np.bincount(rows, minlength=steps * lanes * count), numbers[order_by(rows)].astype(np.int32)
        places, spare = (
            max(self.drawer.places, int(lengths.max())),
            np.count_nonzero(lengths) + -parts.sizes.sum() // length,
        )
        layout = packed_layout(
            pieces, order, starts_of(lengths), count, np.array([length]), places, multiple, int(spare)
        )
        return replace(layout, steps=np.arange(steps + 1) * lanes)

    def _span(self, step: int, lanes: int) -> tuple[int, int]:
        """The steps that are planned together with this one."""
        deal = self.dealers[0].deal
        rows = max(_STRETCH_CELLS // deal.length, _STRETCH_ROWS * len(self.dealers))
        rows = max(rows, lanes * sum(dealer.deal.parcel_rows for dealer in self.dealers) // 8)
        length, within = max(1, min(rows, 1 << 16) // (lanes * deal.shard_rows)), step % deal.round_steps
        first = step - within % length
        return first, min(first + length, step - within + deal.round_steps, self.steps)

    def planned(self, step: int, lanes: Sequence[int] | None = None) -> PlannedSteps:
        drawer, own = self.drawer, np.arange(self.drawer.settings.shards) if lanes is None else np.array(lanes)
        first, end = self._span(step, len(own))
        if (found := self._planned.get(key := (first, tuple(lanes or ())))) is None:
            sources, passes, rows, parts = self._placed(first, end, own)
            bounds = np.searchsorted(sources, np.arange(len(drawer.cycles) + 1))
            each = [
                cycle.fetched(parts.ids[a:b]) for cycle, a, b in zip(drawer.cycles, bounds, bounds[1:], strict=False)
            ]
            passes += np.array([cycle.order.first_pass for cycle in drawer.cycles])[sources] if drawer.names else 0
            source = joined_sources(drawer.weights, each, sources)
            data = WindowData(source, sources * STRIDE + parts.ids, passes if drawer.names else None, drawer.names)
            layout = self._layout(end - first, len(own), rows, parts)
            found = PlannedSteps(data, Stretch(layout, first), lanes is None)
            for older in list(self._planned)[:-1]:
                self._planned.pop(older, None)
            self._planned[key] = found
        return found

    def plan_around(self, step: int) -> tuple[WindowData, Plan]:
        data, stretch, _ = self.planned(step)
        policy = self.drawer.weights.policy
        return data, Plan(GivenLayout(stretch.layout, replace(self.drawer.settings, policy=policy)), self.epoch)

    def step_at(self, step: int) -> tuple[Stretch, Ints | None]:
        sources, _, rows, parts = self._placed(step, step + 1, np.arange(lanes := self.drawer.settings.shards))
        return Stretch(self._layout(1, lanes, rows, parts), step), sources * STRIDE + parts.ids

    # Progress

    def progress_at(self, step: int) -> Progress:
        rows = [int(dealer.rows_before(np.array([step]))[0][0]) for dealer in self.dealers]
        deals = [dealer.deal for dealer in self.dealers]
        ends = [
            deal.start + (deal.end - deal.start) * n // max(1, deal.rows) for deal, n in zip(deals, rows, strict=True)
        ]
        progress = self.drawer.moved(self.start, ends, self.shares)
        bookmarks = dict(progress.bookmarks)
        for cycle, deal in zip(self.drawer.cycles, deals, strict=True):
            mark = bookmarks[cycle.name].mark
            assert mark is not None
            mark = mark._replace(cell=deal.start, deal=deal if deal.rows else None, steps=step)
            bookmarks[cycle.name] = replace(bookmarks[cycle.name], mark=mark)
        return replace(
            progress, bookmarks=bookmarks, epoch_start=self.began, count=Count(self.start.count.steps + step)
        )

    @cached_property
    def drawn(self) -> Progress:
        """With the bookmarks past all its rows."""
        start, ends = self.start, [dealer.deal.end for dealer in self.dealers]
        clock = max(start.clock, self.began + self.drawer.weights.total) if self.final else None
        return replace(self.drawer.moved(start, ends, self.shares, clock), epoch_start=self.began)

    @cached_property
    def end(self) -> Progress:
        if not self.final:
            return replace(self.drawn, count=self.after)
        bookmarks, (dropped, truncated) = dict(self.drawn.bookmarks), self.start.losses
        for name, dealer in zip(self.drawer.names, self.dealers, strict=False):
            if dealer.rows_before(np.array([self.steps]))[0][0] < dealer.deal.rows:  # The last step is dropped.
                lost = np.subtract(out_before(dealer.line, dealer.deal.end).consumed, dealer.out(self.steps).consumed)
                consumed, dropped = Consumed(*(bookmarks[name].consumed - lost).tolist()), dropped + int(lost[0])
                bookmarks[name] = replace(bookmarks[name], consumed=consumed)
        return replace(
            self.drawn,
            epoch=self.epoch + 1,
            count=Count(),
            bookmarks=bookmarks,
            epoch_start=None,
            losses=Losses(dropped, truncated),
        )
