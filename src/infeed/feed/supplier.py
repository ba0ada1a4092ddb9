"""Where an epoch's windows come from, and the supplier of a source that is planned whole. `mixing/` has the other."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, TypeAlias

import numpy as np

from infeed.feed.progress import NO_RANGES, Bookmark, Consumed, Count, Progress
from infeed.feed.state import DataKind, SavedSource, SavedState
from infeed.feed.window import SizedWindow, Window, WindowData
from infeed.parallel.threads import Check
from infeed.planning.plan import EmptyPlan, Planner, Settings
from infeed.planning.policy import Policy
from infeed.sources.mixture import Mixture
from infeed.sources.source import Source
from infeed.sources.stream import Stream

PolicyFor: TypeAlias = Callable[[Source], Policy]  # the policy to plan some data with, once the collate has had its say
_FEW = 1 << 12  # remote examples, whose blocks are opened without the rest of their source


class Supplier(ABC):
    """Makes the window that follows any point of a run. Every rank's makes the same."""

    data: Source | Stream | Mixture
    plans_ahead = False  # whether the next window is planned, and fetched, while one is in use
    is_whole: ClassVar[bool] = False  # whether an epoch is one window
    has_length = True  # whether an epoch's windows can be planned without reading any example

    @property
    def kind(self) -> DataKind:
        return "source" if isinstance(self.data, Source) else "stream" if isinstance(self.data, Stream) else "mixture"

    @abstractmethod
    def window(self, progress: Progress, check: Check) -> Window | None:
        """None if the epoch has no example left. After an error, it may be asked for the same one again."""

    @abstractmethod
    def at_epoch(self, epoch: int, progress: Progress) -> "tuple[Supplier, Progress]":
        """What goes on from the start of `epoch`, in a run that has come as far as `progress`. It reads nothing."""

    @abstractmethod
    def saved(self, progress: Progress) -> SavedState: ...

    @abstractmethod
    def restored(self, saved: SavedState) -> "tuple[Supplier, SavedState]":
        """The supplier that goes on from a state, and as much of the state as still holds. Raises for other data."""

    def going_on(self, progress: Progress) -> "tuple[Supplier, Progress]":
        """What draws a new window from a restored point of a run, and that point in its terms."""
        return self, progress

    def consumed(self, progress: Progress) -> dict[str, Consumed]:
        """Of each source of a mixture."""
        return {}

    def reopened(self) -> AbstractContextManager["Supplier"]:
        """The same supplier, to try a state on. If the block raises, this one and the data are as they were."""
        return nullcontext(self)

    def extent(self, window: Window) -> tuple[int, float]:
        """For a progress line: the examples up to the end of `window`, and what share of the epoch that is."""
        return len(window.source), 1.0


def check_can_split(bookmark: Bookmark, policy: Policy) -> None:
    if len(bookmark.done) and policy.oversize != "split":
        raise ValueError(
            "In the saved epoch, some examples were split and only parts of them were handed out, but this policy "
            'takes no parts. Keep oversize="split", at any length, until the epoch ends.'
        )


@dataclass(frozen=True, eq=False)
class _WholeWindow(SizedWindow):
    planner: Planner  # of all the examples

    @property
    def final(self) -> bool:
        return True

    def progress_at(self, step: int) -> Progress:
        handed_out, before = self.handed_out(step), self.start.bookmark("")
        backlog = ~handed_out.finished & before.backlog if before.next else ~handed_out.finished
        bookmarks = {"": Bookmark(len(backlog), backlog, done=handed_out.done)}
        return Progress(self.epoch, Count(self.start.count.steps + step), bookmarks, epoch_start=0.0)

    @property
    def end(self) -> Progress:
        return Progress(self.epoch + 1)

    @property
    def fingerprint(self) -> str:
        return self.plan.fingerprint if self.plan else ""

    def shapes(self) -> list[tuple[int, ...]]:
        plans = [self.plan, self.data.plan(self.planner, self.epoch) if self.start.has_begun else None]
        return list(dict.fromkeys(shape for plan in plans if plan for shape in plan.shapes))


class WholeSupplier(Supplier):
    """An epoch is one window. After a resume under other settings, it has the examples that were not handed out."""

    data: Source
    is_whole = True

    def __init__(self, source: Source, settings: Settings, policy_for: PolicyFor) -> None:
        self.data, self._settings, self._policy_for = source, settings, policy_for
        if source.schema.remote and len(source) <= _FEW and not source.left_out:  # as a held-out part of a corpus is
            source = source.fetch(np.arange(len(source)))
            source.fingerprint = self.data.fingerprint
        self._examples = WindowData(source)

    @cached_property
    def _planner(self) -> Planner:
        """The examples are cut and fitted once, for all epochs."""
        if len(self._examples.source) == len(self._examples.source.left_out):
            raise EmptyPlan.of()
        policy = self._policy_for(self._examples.source)
        return Planner(self._examples.cut(policy), replace(self._settings, policy=policy))

    def window(self, progress: Progress, check: Check) -> Window:
        planner, bookmark = self._planner, progress.bookmark("")
        if not progress.has_begun:
            whole = self._examples.plan(planner, progress.epoch)
            return _WholeWindow(progress, self._examples, NO_RANGES, planner.pieces, whole, planner)
        pieces = self._examples.cut(planner.settings.policy, bookmark.done) if len(bookmark.done) else planner.pieces
        pieces = pieces.without(~np.append(bookmark.backlog, bookmark.backlog[pieces.further[:, 0]]))
        try:
            plan = self._examples.plan(Planner(pieces, planner.settings, planner.frozen_shapes()), progress.epoch)
        except EmptyPlan:
            plan = None
        return _WholeWindow(progress, self._examples, bookmark.done, pieces, plan, planner)

    def at_epoch(self, epoch: int, progress: Progress) -> tuple[Supplier, Progress]:
        return self, Progress(epoch)

    def saved(self, progress: Progress) -> SavedState:
        return SavedState("source", {"": SavedSource.of(self.data)}, progress)

    def restored(self, saved: SavedState) -> tuple[Supplier, SavedState]:
        source, bookmark = self.data, saved.progress.bookmark("")
        gained = len(source) - len(saved.sources[""].head_of(source))
        check_can_split(bookmark, policy := self._settings.policy)
        if gained and bookmark.next:
            bookmark = replace(bookmark, next=len(source), backlog=np.append(bookmark.backlog, np.ones(gained, bool)))
            return self, replace(saved, progress=replace(saved.progress, bookmarks={"": bookmark}), window=None)
        if saved.window and len(saved.window.start.bookmark("").done) and policy.oversize != "split":
            return self, replace(saved, window=None)
        return self, saved
