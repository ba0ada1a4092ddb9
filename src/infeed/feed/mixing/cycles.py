"""A source as an endless series of positions: pass after pass over its examples. Positions are given in order."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from infeed.arrays.types import Ints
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
    def __init__(
        self,
        name: str,
        source: Source,
        key: int | None,
        group: int | None,
        first_pass: int = 0,
        starts: list[int] | None = None,
    ) -> None:
        """Without a `group` of blocks to read at a time, a pass is a full shuffle. Without a `key`, it is in order."""
        self.name, self.source, self._group, self._first_pass = name, source, group, first_pass
        self._starts = starts
        blocks = np.array(starts) if starts else source.block_starts if group else np.array([0, len(source)])
        self._order = SourceOrder(blocks, group or 1, key)

    @property
    def sample(self) -> Source:
        return self.source

    @property
    def summary(self) -> tuple[int, Summary]:
        return len(self.source), self.source.summary

    def sizes(self, positions: Ints, check: Check) -> Ints:
        return self.source.sizes_of(self._order.locate(positions, self._first_pass).ids)

    def passes(self, positions: Ints) -> Ints:
        return positions // len(self.source)

    def examples(self, positions: Ints) -> tuple[Source, Located]:
        located = self._order.locate(positions, self._first_pass)
        are_scattered = not self._group and self._order.key is not None and len(positions) >= _SCATTERED
        return (self.source.select if are_scattered else self.source.fetch)(located.ids), located

    @cached_property
    def saved(self) -> SavedSource:
        return SavedSource.of(
            self.source, SavedOrder(self._order.key, self._group, derived(self._order.block_starts), self._starts)
        )

    def restored(self, saved: SavedSource, first_pass: int = 0) -> "SourceCycle":
        """The same source in the order of a saved run. Raises unless it is the same data."""
        saved.check(self.source, self.name)
        assert saved.order is not None
        if saved.order == self.saved.order and first_pass == self._first_pass:
            return self
        cycle = SourceCycle(self.name, self.source, saved.order.key, saved.order.group, first_pass, saved.order.starts)
        if cycle.saved.order != saved.order:
            raise other_data(
                self.name, "has the same examples, but stored in other blocks, which were shuffled as such"
            )
        return cycle
