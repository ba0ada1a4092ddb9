"""The supplier of a mixture, and of its two cases of one source: a stream, and a source that is shuffled by blocks."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from infeed.arrays.random import derive
from infeed.errors import naming
from infeed.feed.agreement import describe
from infeed.feed.mixing.cycles import Cycle, SourceCycle
from infeed.feed.mixing.draws import Draw, Drawer
from infeed.feed.mixing.streams import StreamCycle
from infeed.feed.mixing.totals import TotalsDrawer
from infeed.feed.mixing.weights import MixtureWeights
from infeed.feed.mixing.window import Gathered, MixtureWindow, gather
from infeed.feed.progress import NO_POSITIONS, Consumed, Count, Progress, StreamMark, StreamProgress
from infeed.feed.reading import ExampleReader
from infeed.feed.state import SavedSource, SavedState, other_data
from infeed.feed.supplier import PolicyFor, Supplier, check_can_split
from infeed.feed.window import Window
from infeed.parallel.threads import Check, never_cancel
from infeed.planning.filler import TooFewExamples, too_few
from infeed.planning.lanes import ExampleOrigins
from infeed.planning.plan import EmptyPlan, Plan, Planner, Settings, frozen_shapes
from infeed.planning.policy import GivenRows, Tail
from infeed.sources.mixture import MOST_COUNTED, Mixture
from infeed.sources.source import Source
from infeed.sources.stream import Stream
from infeed.store.fingerprint import derived

WHOLE_LIMIT = 1 << 27  # examples, above which shuffle=True goes by blocks
# Blocks that are shuffled together. More mix better, and take more of the cache. A lane gets two that others have too.
_GROUP, _GROUP_FOR_A_LANE = 256, 32
# Once an example has waited through so many windows, all that wait go out, with filler if need be. That bounds both its
# delay and how far back a restore has to read.
_PATIENCE = 16
# A window of a stream that makes no step grows by `window` examples. From this many times on it doubles instead, so
# that the work stays in proportion.
_GROWTHS = 8
# Examples in an epoch, above which it goes by totals if it can: with lanes, and without. That cuts a few more of them.
_SIZED_IN_LANES, _SIZED = 1 << 16, 1 << 21
_STEADY_ROWS = 300  # over which a mixture's shares must hold. If whole examples would sway them, it goes by totals too.


def goes_by_blocks(source: Source | Stream, shuffle: object) -> bool:
    if isinstance(source, Stream) or not shuffle:
        return False
    return shuffle == "blocks" or source.schema.remote or len(source) > WHOLE_LIMIT


class MixtureSupplier(Supplier):
    """The sources go on from epoch to epoch, each with its share of a clock."""

    def __init__(
        self,
        data: Mixture | Source | Stream,
        settings: Settings,
        policy_for: PolicyFor,
        shuffle: object,
        reader: ExampleReader,
    ) -> None:
        self.data, self.plans_ahead = data, not isinstance(data, Stream)
        mixture = data if isinstance(data, Mixture) else Mixture({"": data}, None, None, "examples", None)
        self._mixture, self._settings, self._policy_for, self._reader = mixture, settings, policy_for, reader
        self._names = mixture.names if mixture is data else ()  # what messages and ids tell sources apart by
        self.has_length = not mixture.has_streams
        by_blocks = {name: goes_by_blocks(source, shuffle) for name, source in mixture.sources.items()}
        sized = ((name, one) for name, one in mixture.sources.items() if isinstance(one, Source))
        blocks = sum(len(source.block_starts) - 1 for name, source in sized if by_blocks[name])
        self._lanes = settings.shards if blocks >= settings.shards and not settings.per_step else 1
        group = max(_GROUP, _GROUP_FOR_A_LANE * settings.shards)
        self._orders = {  # the key and the group of each source that no state has an order for
            name: (derive("order", settings.seed, name) if settings.shuffle else None, group if goes else None)
            for name, goes in by_blocks.items()
        }
        self._retired: Mapping[str, SavedSource] = {}  # the sources that only an earlier run had
        self._cycles = self._new_cycles()
        self._check()

    def _new_cycles(self, first_pass: int = 0) -> list[Cycle]:
        return [
            StreamCycle(source, self._reader, self._names, number)
            if isinstance(source, Stream)
            else self._fresh(name, source, first_pass)
            for number, (name, source) in enumerate(self._mixture.sources.items())
        ]

    def _fresh(self, name: str, source: Source, first_pass: int = 0) -> SourceCycle:
        return SourceCycle.of(name, source, *self._orders[name], first_pass)

    def _with(self, cycles: list[Cycle]) -> Self:
        other = copy.copy(self)
        other._cycles = cycles
        for name in ("_weights", "_drawer", "_by_totals") if cycles != self._cycles else ():
            vars(other).pop(name, None)
        return other

    def _check(self) -> None:
        """Refuse what can be refused before anything is read. The dimensions have the order of the first source's."""
        sized = [cycle for cycle in self._cycles if isinstance(cycle, SourceCycle)]
        if self.has_length:
            self._weights.check_sizes()
            if self.kind == "mixture":
                self._weights.warn_of_repeats()
        elif sized and (sized[0] is self._cycles[0] or len(sized[0].source.summary.largest) == 1):
            MixtureWeights(self._mixture, sized, self._policy_for(sized[0].source.fetch(NO_POSITIONS))).check_sizes()

    @property
    def streams(self) -> dict[str, StreamCycle]:
        return {cycle.name: cycle for cycle in self._cycles if isinstance(cycle, StreamCycle)}

    @cached_property
    def _weights(self) -> MixtureWeights:
        """With a stream, the streams must have been told where the run is."""
        return MixtureWeights(self._mixture, self._cycles, self._policy_for(self._cycles[0].sample.fetch(NO_POSITIONS)))

    @cached_property
    def _drawer(self) -> Drawer:
        return Drawer(self._weights, self._settings, self._lanes)

    @cached_property
    def _given_rows(self) -> GivenRows | None:
        """Those of the policy, if the run goes by totals."""
        settings, schemas = self._settings, [cycle.sample.schema for cycle in self._cycles if self.has_length]
        if not schemas or not settings.shuffle or settings.per_step or any(s.group_by or s.unique_by for s in schemas):
            return None
        weights = self._weights
        has_tokens = all(cycle.summary[1].totals.all() for cycle in self._cycles)
        if (self._names and not weights.by_tokens) or len(weights.counted) > 1 or not has_tokens:
            return None
        examples = weights.total * (weights.shares(0, weights.total) / weights.means).sum()
        rows, is_long = weights.policy.given_rows, examples > (_SIZED_IN_LANES if self._lanes > 1 else _SIZED)
        return rows if rows and (is_long or self._drawer.sways(_STEADY_ROWS * rows.length)) else None

    @cached_property
    def _by_totals(self) -> TotalsDrawer | None:
        return self._given_rows and TotalsDrawer(self._weights, self._settings, self._given_rows, self._names)

    # Windows

    def _kept(self, start: Progress, after: Progress) -> Progress:
        """`after`, with what it takes to read again what the streams have given since `start`."""
        kept = {name: one.keep(start.bookmark(name), after.bookmark(name).next) for name, one in self.streams.items()}
        return replace(after, streams={**after.streams, **kept})

    def _draw(self, progress: Progress, check: Check) -> Draw:
        return self._drawer.draw(progress, check)

    def window(self, progress: Progress, check: Check) -> Window | None:
        start = progress
        if drawer := self._by_totals:
            while start.skip:
                check()
                start = drawer.skipped(start)
            return drawer.window(start)
        for name, stream in self.streams.items():
            stream.go_to(start.streams.get(name, StreamProgress()), start.bookmark(name), check)
        while start.skip:
            start = self._kept(start, self._drawer.skipped(start, check))
        carries = any(len(start.bookmark(cycle.name).carried.positions) for cycle in self._cycles)
        draw = self._draw(start, check)
        while not (carries or any(map(len, draw.positions))):
            if draw.final:
                return None
            draw = self._draw(draw.after, check)
        draw = draw._replace(after=self._kept(start, draw.after))
        return self._planned(gather(self._weights, draw, self._lanes, self._names), replace(start, streams={}))

    def _planned(self, gathered: Gathered, start: Progress) -> Window:
        data, shapes, origins, is_final = gathered.data, start.shapes, self._origins(gathered), gathered.draw.final
        policy = self._policy_for(data.source)
        seed = derive(self._settings.seed, sum(start.bookmark(name).next for name in gathered.names))
        settings, pieces = replace(self._settings, policy=policy, seed=seed), data.cut(policy, gathered.done)
        # A stream that is one window is planned like a whole source, in the shapes that suit it best.
        if shapes is None and pieces.histogram.total and (origins or not is_final):
            shapes = frozen_shapes(pieces, settings, self._weights.largest if origins else None)

        def planned(tail: Tail | None, crowds_from: int) -> Plan | None:
            with naming(data.name_of), suppress(EmptyPlan):
                return data.plan(Planner(pieces, settings, shapes, tail, origins, crowds_from), start.epoch)
            return None

        tail = self._tail(gathered)
        try:
            plan = planned(tail, start.epoch + 1)
        except TooFewExamples:
            if not (start.has_begun or start.epoch) and (self.has_length or not is_final):  # before the first batch
                raise
            plan = planned("drop" if self._names and is_final else tail, 0)  # A mixture's wait for its next epoch.
        counted, by_tokens = self._weights.counted, self._weights.by_tokens
        drops = is_final and settings.remainder == "drop"
        drawn, policy = replace(gathered.draw.after, shapes=shapes), replace(policy, **shapes or {})
        return MixtureWindow(
            start, data, gathered.done, pieces, plan, gathered, drawn, policy, counted, by_tokens, drops
        )

    def _origins(self, gathered: Gathered) -> ExampleOrigins | None:
        lanes, counted = gathered.lanes, self._weights.counted if self._weights.by_tokens else None
        return ExampleOrigins(gathered.sources, gathered.waited > 0, lanes and lanes.of_examples, counted)

    def _tail(self, gathered: Gathered) -> Tail | None:
        """What becomes of the examples that fill no step."""
        draw = gathered.draw
        if draw.final:
            return None
        is_urgent = draw.ends_pass or gathered.waited.max() >= _PATIENCE
        # A collate function takes no filler, so enough examples must be kept back for the last step's shards.
        may_keep_nothing = self._settings.filler or self._settings.shards == 1 or draw.steps_left >= 2
        return "flush" if is_urgent and may_keep_nothing else "carry"

    def extent(self, window: Window) -> tuple[int, float]:
        end = window.end
        done = 1.0 if end.epoch_start is None else (end.clock - end.epoch_start) / self._weights.total
        return sum(mark.consumed.examples for mark in end.bookmarks.values()), done

    # Going elsewhere

    def at_epoch(self, epoch: int, progress: Progress) -> tuple[Supplier, Progress]:
        if self.has_length and epoch > MOST_COUNTED // self._weights.total:
            raise ValueError(
                f"Epoch {epoch} would start after more than {MOST_COUNTED:,} {self._mixture.by}, which a mixture "
                "cannot count. Use a smaller number, or another seed for another order."
            )
        skip = progress.skip + epoch - progress.epoch
        if skip < (progress.epoch_start is not None):
            cycles = [
                self._fresh(one.name, one.source) if isinstance(one, SourceCycle) and one.order.seen else one
                for one in self._cycles
            ]
            return self._with(cycles), Progress(epoch, skip=epoch, shapes=progress.shapes, losses=progress.losses)
        return self, replace(progress, epoch=epoch, count=Count(), skip=skip)

    def _shares_at(self, clock: float) -> dict[str, float]:
        mixture = self._mixture
        shares = self._weights.shares(clock, 0) if mixture.weights is None else mixture.shares_at(max(0.0, clock))
        return dict(zip(mixture.names, shares.tolist(), strict=True))

    @cached_property
    def _shapes_for(self) -> str:
        sized = (cycle.source.summary.largest.tolist() for cycle in self._cycles if isinstance(cycle, SourceCycle))
        return derived(describe(self._settings.policy), *sized)

    def consumed(self, progress: Progress) -> dict[str, Consumed]:
        marks = [(cycle, progress.bookmark(cycle.name)) for cycle in self._cycles]
        return {one.name: one.consumed(mark) if isinstance(one, SourceCycle) else mark.consumed for one, mark in marks}

    def saved(self, progress: Progress) -> SavedState:
        sources = {name: source for name, source in self._retired.items() if name in progress.bookmarks}
        sources |= {cycle.name: cycle.saved for cycle in self._cycles if isinstance(cycle, SourceCycle)}
        shares = self._shares_at(progress.clock) if self.kind == "mixture" else None
        return SavedState(self.kind, sources, progress, None, self._shapes_for, self._mixture.by, shares)

    @contextmanager
    def reopened(self) -> Iterator[Supplier]:
        other = self._with(self._new_cycles()) if self.streams else self
        with ExitStack() as stack:
            for old, new in zip(self.streams.values(), other.streams.values(), strict=True):
                old.give_back()
                stack.enter_context(new.on_trial())
            yield other

    def _restored_cycle(self, cycle: Cycle, saved: SavedState) -> Cycle:
        source = saved.sources.get(cycle.name)
        if isinstance(cycle, SourceCycle) and source:
            first_pass = None if self.kind == "mixture" else saved.progress.epoch
            return cycle.restored(source, saved.progress.bookmark(cycle.name), first_pass)
        if source or (isinstance(cycle, SourceCycle) and cycle.name in saved.progress.streams):
            raise other_data(cycle.name, "was no stream" if source else "was a stream")
        return self._fresh(cycle.name, cycle.source) if isinstance(cycle, SourceCycle) else cycle

    def _suits(self, cycle: SourceCycle, progress: Progress) -> bool:
        """Whether a window can be drawn from its bookmark as that is."""
        bookmark, rows = progress.bookmark(cycle.name), self._given_rows
        if (mark := bookmark.mark) is None:
            return not (cycle.outdated or (rows and bookmark.next))
        return bool(rows and not (cycle.outdated or mark.deal) and mark.charge == rows.multiple - 1)

    def going_on(self, progress: Progress) -> tuple[Self, Progress]:
        cycles, bookmarks = list(self._cycles), dict(progress.bookmarks)
        for number, cycle in enumerate(cycles):
            if isinstance(cycle, SourceCycle) and not self._suits(cycle, progress):
                fresh = self._fresh(cycle.name, cycle.source)
                cycles[number], bookmarks[cycle.name] = cycle.rebased(progress.bookmark(cycle.name), fresh)
                check_can_split(bookmarks[cycle.name], self._settings.policy)
        return self._with(cycles), replace(progress, bookmarks=bookmarks)

    def restored(self, saved: SavedState) -> tuple[Supplier, SavedState]:
        other = self._with([self._restored_cycle(cycle, saved) for cycle in self._cycles])
        other._retired = {name: source for name, source in saved.sources.items() if name not in self._mixture.sources}
        progress, window = saved.progress, saved.window
        for name in self._mixture.names:
            check_can_split(progress.bookmark(name), self._settings.policy)
        has_same_weights = self.kind != "mixture" or (
            saved.by == self._mixture.by and saved.shares == other._shares_at(progress.clock)
        )
        if not has_same_weights:
            other, progress = other.going_on(progress)  # It counts what was handed out.
            progress = _reweighed(progress, saved.by, self._mixture.by)
        if not (has_same_weights and saved.shapes_for == self._shapes_for):
            progress, window = replace(progress, shapes=None), None
        sized = [cycle for cycle in other._cycles if isinstance(cycle, SourceCycle)]
        if window and not all(other._suits(cycle, window.start) for cycle in sized):
            window = None
        if window:
            window = window._replace(start=replace(window.start, streams=progress.streams))
        for name, stream in other.streams.items():  # They are read once, for both points of the run.
            waiting = window.start.bookmark(name).waiting if window else NO_POSITIONS
            stream.go_to(progress.streams.get(name, StreamProgress()), progress.bookmark(name), never_cancel, waiting)
        return other, replace(saved, progress=progress, window=window)


def _reweighed(progress: Progress, old_by: str, by: str) -> Progress:
    """Under other weights, no source is owed anything, and the clock shows what has been handed out."""
    marks = progress.bookmarks
    consumed = np.sum([(0, 0), *(mark.consumed for mark in marks.values())], axis=0).tolist()
    before, now = (consumed[unit == "tokens"] for unit in (old_by, by))
    rate = now / before if before else 1.0
    return replace(
        progress,
        bookmarks={name: replace(mark, owed=0.0) for name, mark in marks.items()},
        clock=float(round(rate * round(progress.clock - sum(mark.owed for mark in marks.values())))),
        epoch_start=progress.epoch_start and float(round(rate * progress.epoch_start)),
    )


class OneSourceSupplier(MixtureSupplier):
    """A stream, or a source that is shuffled by blocks. An epoch is one pass over it, so there is no clock to keep."""

    def _check(self) -> None:
        super()._check()
        settings, shards = self._settings, self._settings.shards
        needs_one_each = settings.policy.examples_per_shard == 1 and not settings.filler and settings.remainder == "pad"
        if needs_one_each and self.has_length and (count := self._cycles[0].summary[0]) % shards:
            raise too_few(count, count + -count % shards)

    def _draw(self, progress: Progress, check: Check) -> Draw:
        (cycle,), mark = self._cycles, progress.bookmark("")
        backlog = len(mark.backlog_positions)
        if isinstance(cycle, StreamCycle):
            count, carried = cycle.stream.window, len(mark.carried.positions)
            count *= carried // count if carried >= _GROWTHS * count else 1
            read = backlog + cycle.read_to(mark.next + count - backlog, check) - mark.next
            count, final, steps_left = read, read < count, 0.0
        else:
            assert isinstance(cycle, SourceCycle)
            step, length = self._drawer.lengths(np.ones(1))
            left = backlog + cycle.order.start_of(1) - mark.next
            count = left if left < 1.25 * length else math.ceil(length)
            final, steps_left = count == left, (left - count) / step
        after = replace(progress, bookmarks={"": mark.after_drawing(count)}, epoch_start=0.0)
        return Draw([mark.coming(0, count)], after, final, steps_left)

    def _origins(self, gathered: Gathered) -> ExampleOrigins | None:
        return super()._origins(gathered) if self.has_length else None

    def extent(self, window: Window) -> tuple[int, float]:
        drawn = window.end.bookmark("").next
        return drawn, drawn / len(self._cycles[0].sample)

    def at_epoch(self, epoch: int, progress: Progress) -> tuple[Supplier, Progress]:
        profile = progress.streams.get("", StreamProgress()).profile
        streams = {name: StreamProgress(StreamMark(turn=epoch), profile) for name in self.streams}
        start = Progress(epoch, streams=streams, shapes=progress.shapes, losses=progress.losses)
        return self._with(self._new_cycles(epoch)), start
