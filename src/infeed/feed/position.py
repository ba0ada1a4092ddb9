"""Where a loader is in its data: an epoch, a window of it, and an item of that."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from infeed.feed.shards import RankSlice
from infeed.feed.state import describe, opened, saved_masks, sealed, window_fields
from infeed.feed.supplier import Supplier
from infeed.feed.window import Content, Losses, Window, WindowPlanner
from infeed.planning.plan import EmptyPlan, Plan


@dataclass
class _Link:
    """Windows that are read ahead wait in a chain, so none is lost when a pass stops, or read twice."""

    window: Window | None  # None before an epoch's first
    next: "_Link | None" = None


class Stretch(NamedTuple):
    """The items of a window from `first` up to its `end`."""

    window: Window
    plan: Plan
    first: int
    end: int


class Point(NamedTuple):
    """A position. It is replaced as a whole, so an interrupt cannot leave it half moved."""

    supplier: Supplier
    link: _Link  # the window of the last item handed out
    item: int  # the next in that window
    has_begun: bool  # whether an item was ever handed out, and so every rank has settled the shapes


class Position:
    """It moves only as items are handed out, so that work done ahead is never lost from a state."""

    def __init__(self, supplier: Supplier, planner: WindowPlanner, rank_slice: RankSlice) -> None:
        self.planner, self._slice = planner, rank_slice
        self.point = Point(supplier, _Link(None), 0, False)
        # Re-entrant, since Ctrl-C can come just before it is released.
        self._lock, self._process = threading.RLock(), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock(), _process=os.getpid())

    @property
    def epoch(self) -> int:
        return self.point.supplier.epoch

    def start(self, epoch: int) -> None:
        """Go to the beginning of an epoch."""
        self.point = Point(self.point.supplier.at(epoch), _Link(None), 0, self.point.has_begun)

    def _after(self, supplier: Supplier, link: _Link, check: Callable[[], None]) -> _Link | None:
        """The next window that makes a step. Others are only a way to it."""
        if self._process != os.getpid():
            if not (self._lock.acquire(blocking=False) or supplier.is_whole):
                raise RuntimeError(
                    "This process was forked while its stream was being read. Make the Loader in it anew."
                )
            self._lock, self._process = threading.RLock(), os.getpid()
        with self._lock:
            while not (link.next and link.next.window and link.next.window.plan):
                previous = (link.next or link).window
                if (previous and previous.content.final) or not (content := supplier.after(previous, check)):
                    return None
                link.next = _Link(window := self.planner.plan(content, supplier.epoch))
                supplier.planned(window)
        return link.next

    def _onward(self, supplier: Supplier, link: _Link, first: int, check: Callable[[], None]) -> Iterator[Stretch]:
        while True:
            if link.window and (plan := link.window.plan):
                yield Stretch(link.window, plan, first, self.first_item(plan, len(plan)))
            if (following := self._after(supplier, link, check)) is None:
                break
            link, first = following, 0
        if link.window is None:
            raise EmptyPlan("The stream gave no examples, or too few for a step, or only ones that were dropped.")

    def ahead(self, check: Callable[[], None]) -> Iterator[Stretch]:
        """The rest of the epoch as of this call. May be iterated on another thread; `check` raises to cancel that."""
        return self._onward(*self.point[:3], check)

    def current(self) -> Stretch:
        """The window that holds the next item, or that held the last if the next is not read yet."""
        if (stretch := next(self.ahead(lambda: None), None)) is None:
            self.start(self.epoch + 1)
        return stretch or self.current()

    def first_item(self, plan: Plan, step: int) -> int:
        return int(plan.layout.steps[step]) // self._slice.width

    def step_of(self, plan: Plan, item: int) -> int:
        return int(plan.layout.steps.searchsorted(item * self._slice.width, side="right")) - 1

    @property
    def is_between_steps(self) -> bool:
        _, link, item, _ = self.point
        plan = link.window and link.window.plan
        return not plan or self.first_item(plan, self.step_of(plan, item)) == item

    def handed_out(self, stretch: Stretch, end: int) -> None:
        """Note that the items of `stretch` before `end` are with the caller."""
        supplier, link, _, _ = self.point
        if end == stretch.end and stretch.window.content.final:
            self.point = Point(supplier.at(supplier.epoch + 1), _Link(None), 0, True)
        else:
            self.point = Point(supplier, link if link.window is stretch.window else link.next or link, end, True)

    def state(self) -> dict[str, Any]:
        supplier, link, item, has_begun = self.point
        window = self.current().window if supplier.is_whole else link.window
        fields = {"epoch": supplier.epoch} | supplier.saved(window, has_begun)
        if not supplier.is_whole:
            fields |= {
                "policy": describe(self.planner.settings.policy),
                "held": self.planner.held if has_begun else None,
            }
        if window:
            fields |= window_fields(window, self.step_of(window.plan, item) if window.plan else 0)
        return sealed(supplier.kind, **fields)

    def restore(self, state: Any) -> None:
        """Go to a saved position, or raise and change nothing."""
        saved = opened(state, self.point.supplier.kind)
        same_policy = saved.get("policy") == describe(self.planner.settings.policy)
        planner = replace(self.planner, held=saved["held"] if same_policy else None)
        with self.point.supplier.finding(saved) as (supplier, content):
            window, step = _resumed(planner, content, saved) if content else (None, 0)
            if window and not window.plan and supplier.is_whole:
                warnings.warn(
                    f"What is left of epoch {supplier.epoch} makes no step under this policy, so it ends here.",
                    stacklevel=3,
                )
                supplier, window = supplier.at(supplier.epoch + 1), None
        item = self.first_item(window.plan, step) if window and window.plan else 0
        self.planner, self.point = planner, Point(supplier, _Link(window), item, bool(window or saved.get("fields")))


def _resumed(planner: WindowPlanner, content: Content, saved: Mapping[str, Any]) -> tuple[Window, int]:
    """The saved window and step; or if its plan would now differ, a window of what was not yet handed out."""
    base, seen = saved_masks(saved, content.source, planner.pieces(content))
    window, step = planner.plan(content, saved["epoch"], base), saved["step"]
    if not window.plan or window.plan.fingerprint != saved["plan"]:
        window, step = planner.plan(content, saved["epoch"], seen), 0
    return replace(window, losses=Losses(*saved.get("losses", ()))), step
