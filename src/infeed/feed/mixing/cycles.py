"""A source as an endless series of positions: pass after pass over its examples. Positions are given in order."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.types import Ints
from infeed.feed.mixing.dealing import Dealer, out_before
from infeed.feed.mixing.line import Line, Out
from infeed.feed.progress import NO_RANGES, Bookmark, Consumed, merged_ranges, ranges_without
from infeed.feed.state import SavedOrder, SavedSource, other_data
from infeed.parallel.threads import Check
from infeed.sources.order import Located, SourceOrder
from infeed.sources.source import Source
from infeed.store.fingerprint import derived
from infeed.store.table import Summary

_SCATTERED = 1024  # From so many examples of a full shuffle on, the source is better opened once and for all.


class Cycle(ABC):
    name: str  # in its mixture

    @property
    def called(self) -> str:
        """What a message calls it."""
        return f"the source {self.name!r}" if self.name else "the source"

    @property
    @abstractmethod
    def sample(self) -> Source:
        """Some of its examples, or all, which show its fields and dimensions."""

    @property
    @abstractmethod
    def summary(self) -> tuple[int, Summary]:
        """A number of its examples, which is all of them if they are known, and what their sizes come to."""

    @abstractmethod
    def sizes(self, positions: Ints, check: Check) -> Ints: ...

    @abstractmethod
    def passes(self, positions: Ints) -> Ints:
        """The pass that each position lies in. Their sizes must have been asked for."""

    @abstractmethod
    def examples(self, positions: Ints) -> tuple[Source, Located]: ...


class SourceCycle(Cycle):
    """Its order is that of a saved run if it was `restored`, and may then be `outdated`: of the source as it was."""

    def __init__(self, name: str, source: Source, order: SourceOrder, by_blocks: bool) -> None:
        self.name, self.source, self.order, self.by_blocks = name, source, order, by_blocks
        self._line: tuple[object, Line] | None = None
        self._dealer: Dealer | None = None

    @classmethod
    def of(cls, name: str, source: Source, key: int | None, group: int | None, first_pass: int = 0) -> "SourceCycle":
        """Without a `group` of blocks to read at a time, a pass is a full shuffle. Without a `key`, it is in order."""
        blocks = source.block_starts if group else np.array([0, len(source)])
        return cls(name, source, SourceOrder(blocks, group or 1, key, first_pass, source.left_out), bool(group))

    @property
    def sample(self) -> Source:
        return self.source

    @cached_property
    def _summary(self) -> tuple[int, Summary]:
        source, (totals, largest) = self.source, self.source.summary
        gone = Summary.of(source.sizes_of(source.left_out.ids())).totals if source.left_out else 0
        return len(source) - len(source.left_out), Summary(totals - gone, largest)

    @property
    def summary(self) -> tuple[int, Summary]:
        """The largest sizes may be those of examples that are left out."""
        return self._summary

    def sizes(self, positions: Ints, check: Check) -> Ints:
        return self.source.sizes_of(self.order.locate(positions).ids)

    def passes(self, positions: Ints) -> Ints:
        return self.order.passes(positions) + self.order.first_pass

    def fetched(self, ids: Ints) -> Source:
        are_scattered = not self.by_blocks and self.order.key is not None and len(ids) >= _SCATTERED
        return (self.source.with_all.select if are_scattered else self.source.fetch)(ids)

    def examples(self, positions: Ints) -> tuple[Source, Located]:
        located = self.order.locate(positions)
        return self.fetched(located.ids), located

    # As a line of cells

    def line(self, done: Ints, charge: int) -> Line:
        key = derived(done), charge
        if (kept := self._line) is None or kept[0] != key:
            starts, own = self.order.block_starts, self.source.block_starts if self.by_blocks else None
            totals = None
            if own is not None:
                is_own = np.array_equal(starts, own[: len(starts)])
                totals = self.source.block_totals[: len(starts) - 1] if is_own else self.source.totals_between(starts)
            kept = self._line = key, Line(self.source, self.order, totals, done, charge)
        return kept[1]

    def _out(self, bookmark: Bookmark) -> tuple[Line, Out]:
        mark = bookmark.mark
        assert mark is not None
        line, dealer = self.line(bookmark.done, mark.charge), self._dealer
        if mark.deal is None:
            return line, out_before(line, mark.cell)
        if dealer is None or dealer.line is not line or dealer.deal != mark.deal:
            dealer = self._dealer = Dealer(line, mark.deal)
        return line, dealer.out(mark.steps)

    def consumed(self, bookmark: Bookmark) -> Consumed:
        more = self._out(bookmark)[1].consumed if bookmark.mark else Consumed()
        return Consumed(bookmark.consumed.examples + more.examples, bookmark.consumed.tokens + more.tokens)

    # Saving and restoring

    @cached_property
    def saved(self) -> SavedSource:
        order, group = self.order, self.order.group if self.by_blocks else None
        is_own = not group or np.array_equal(order.block_starts, self.source.block_starts)
        starts, gaps = None if is_own else order.block_starts.tolist(), (order.out, *order.seen)
        return SavedSource.of(
            self.source, SavedOrder(order.key, group, derived(order.block_starts), starts, order.first_pass, gaps)
        )

    @property
    def outdated(self) -> bool:
        return bool(self.order.block_starts[-1] != len(self.source) or self.order.out != self.source.left_out)

    def restored(self, saved: SavedSource, bookmark: Bookmark, first_pass: int | None) -> "SourceCycle":
        """The same source in the order of a saved run. Raises unless it is that data, or has gained or lost some."""
        head, order = saved.head_of(self.source, self.name), saved.order
        assert order is not None
        if bookmark.mark and head.schema.text.tokenizer and head.fingerprint != saved.fingerprint:
            how = "has other tokens for the same text, and the state counts its place in tokens"
            raise other_data(
                self.name, how, "Prepare it with the versions of infeed and the tokenizer that the run had"
            )
        blocks = np.array(order.starts or [0, len(head)])
        if order.group and not order.starts:
            blocks = self.source.block_starts[self.source.block_starts <= len(head)]
            blocks = blocks if derived(blocks) == order.blocks else head.block_starts
        if derived(blocks) != order.blocks:
            raise other_data(
                self.name, "has the same examples, but stored in other blocks, which were shuffled as such"
            )
        first_pass, (out, *seen) = order.first_pass if first_pass is None else first_pass, order.gaps
        if len(head) == len(self.source) and order == self.saved.order and first_pass == self.order.first_pass:
            return self
        restored = SourceOrder(blocks, order.group or 1, order.key, first_pass, out, tuple(seen))
        return SourceCycle(self.name, self.source, restored, bool(order.group))

    def _unfinished(self, bookmark: Bookmark) -> tuple[int, list[tuple[IdSet, Ints]]]:
        """The first pass that is unfinished. For it and any later one that is begun: its gaps and its ranges, by id."""
        order = self.order
        if bookmark.mark:
            line, out = self._out(bookmark)
            later = [(order.gaps(number), line.done_in(number)) for number in range(out.number + 1, len(order.seen))]
            return out.number, [(line.seen(out), out.done), *later]
        waiting, done, passes = np.sort(bookmark.waiting), bookmark.done, []
        first, ranges = (
            order.pass_of(int(waiting.min(initial=bookmark.next))),
            np.column_stack([order.locate(done[:, 0]).ids, done[:, 1:]]),
        )
        for number in range(first, max(first + 1, order.pass_of(max(0, bookmark.next - 1)) + 1, len(order.seen))):
            left = IdSet.of(order.locate(waiting[order.passes(waiting) == number]).ids)
            passes.append((order.before(bookmark.next, number) - left, ranges[order.passes(done[:, 0]) == number]))
        return first, passes

    def rebased(
        self, bookmark: Bookmark, fresh: "SourceCycle", gone: IdSet = NOTHING
    ) -> tuple["SourceCycle", Bookmark]:
        """The same place as the start of a new order, which is that of `fresh` without what has been handed out.

        The ids of its source have closed up over the examples that are `gone`.
        """
        first, passes = self._unfinished(bookmark)
        passes = [(gaps.closed_over(gone), ranges_without(ranges, gone)) for gaps, ranges in passes]
        seen = tuple(gaps | fresh.order.out for gaps, _ in passes)
        order, done = replace(fresh.order, first_pass=self.order.first_pass + first, seen=seen), [NO_RANGES]
        for number, (gaps, (_, ranges)) in enumerate(zip(seen, passes, strict=True)):
            ranges = ranges[~gaps.has(ranges[:, 0])]
            done.append(np.column_stack([order.positions_of(ranges[:, 0], number), ranges[:, 1:]]))
        consumed, owed = self.consumed(bookmark), bookmark.owed
        if bookmark.mark:  # The clock has counted its rows as if all were equally full.
            owed += bookmark.mark.counted - (consumed.tokens - bookmark.consumed.tokens)
        moved = Bookmark(done=merged_ranges(np.concatenate(done)), owed=owed, consumed=consumed)
        return SourceCycle(self.name, fresh.source, order, fresh.by_blocks), moved
