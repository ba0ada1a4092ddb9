"""Where a loader is in its data: an epoch, a window of it, and an item of that."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from infeed.feed.shards import RankSlice
from infeed.feed.state import describe, opened, saved_masks, sealed, window_fields
from infeed.feed.stretches import Stretch, expected
from infeed.feed.supplier import Supplier
from infeed.feed.window import Content, Count, Losses, Window, WindowPlanner
from infeed.planning.plan import EmptyPlan, Plan
from infeed.readers.progress import Progress

T = TypeVar("T")


@dataclass
class _Link:
    """Windows that are read ahead wait in a chain, so none is lost when a pass stops, or read twice."""

    window: Window | None  # None before an epoch's first
    next: "_Link | None" = None


class Point(NamedTuple):
    """A position. It is replaced as a whole, so an interrupt cannot leave it half moved."""

    supplier: Supplier
    link: _Link  # the window of the last item handed out
    item: int  # the next in that window
    has_begun: bool  # whether an item was ever handed out, and so every rank has settled the shapes


class Position:
    """It moves only as items are handed out, so that work done ahead is never lost from a state."""

    def __init__(self, suppliers: Mapping[str, Callable[[], Supplier]], planner: WindowPlanner, rank_slice: RankSlice):
        """`suppliers` make one of each kind whose states suit this data. The first is for every epoch begun here."""
        self.planner, self._slice, self._suppliers = planner, rank_slice, suppliers
        self._home = next(iter(suppliers.values()))()
        self.point = Point(self._home, _Link(None), 0, False)
        self._counted: tuple[Supplier | None, Count] = None, Count()
        # Re-entrant, since Ctrl-C can come just before it is released.
        self._lock, self._process = threading.RLock(), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock(), _process=os.getpid())

    @property
    def epoch(self) -> int:
        return self.point.supplier.epoch

    def _at(self, epoch: int, window: Window | None) -> Supplier:
        supplier = self.point.supplier
        return supplier.at(epoch, window) if supplier.kind == self._home.kind else self._home.at(epoch, None)

    def start(self, epoch: int) -> None:
        """Go to the beginning of an epoch."""
        self.point = Point(self._at(epoch, self.point.link.window), _Link(None), 0, self.point.has_begun)

    def _locked(self) -> AbstractContextManager[Any]:
        """Suppliers are asked by one thread at a time."""
        if self._process != os.getpid():
            if not (self._lock.acquire(blocking=False) or self.point.supplier.has_length):
                raise RuntimeError("This process was forked while its stream was being read. Make the Loader anew.")
            self._lock, self._process = threading.RLock(), os.getpid()
        return self._lock

    def _following(self, supplier: Supplier, previous: Window | None, check: Callable[[], None]) -> Window | None:
        if (previous and previous.content.final) or not (content := supplier.after(previous, check)):
            return None
        return replace(self.planner.plan(content, supplier.epoch), before=previous.after if previous else Count())

    def _after(self, supplier: Supplier, link: _Link, check: Callable[[], None]) -> _Link | None:
        """The next window that makes a step. Others are only a way to it."""
        while not (link.next and link.next.window and link.next.window.plan):
            with self._locked():
                if (latest := (link.next or link).window) and latest.plan and link.next:  # by another thread
                    break
                if not (window := self._following(supplier, latest, check)):
                    return None
                link.next = _Link(window)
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
            raise EmptyPlan("The data gave no examples, or too few for a step, or only ones that were dropped.")

    def ahead(self, check: Callable[[], None]) -> Iterator[Stretch]:
        """The rest of the epoch as of this call. May be iterated on another thread; `check` raises to cancel that."""
        stretches = self._onward(*self.point[:3], check)
        return expected(stretches, self._slice) if self.point.supplier.plans_ahead else stretches

    def current(self) -> Stretch:
        """The window that holds the next item, or that held the last if the next is not read yet."""
        if (stretch := next(self._onward(*self.point[:3], _go_on), None)) is None:
            self.start(self.epoch + 1)
        return stretch or self.current()

    def first_item(self, plan: Plan, step: int) -> int:
        return int(plan.layout.steps[step]) // self._slice.width

    def step_of(self, plan: Plan | None, item: int) -> int:
        return int(plan.layout.steps.searchsorted(item * self._slice.width, side="right")) - 1 if plan else 0

    @property
    def is_between_steps(self) -> bool:
        _, link, item, _ = self.point
        plan = link.window and link.window.plan
        return not plan or self.first_item(plan, self.step_of(plan, item)) == item

    def done(self) -> Count:
        """The whole steps, and the shards, that the epoch has handed out."""
        _, link, item, _ = self.point
        before, plan = (link.window.before, link.window.plan) if link.window else (Count(), None)
        return Count(before.steps + self.step_of(plan, item), before.shards + item * self._slice.width)

    def length(self) -> Count:
        """Of the epoch. The windows to come are planned for it, once, and none is kept."""
        last = self.current().window
        if self._counted[0] is not (supplier := self.point.supplier):
            with Progress("Counting steps") as progress:
                while window := self._following(supplier, last, _go_on):
                    last = window
                    progress.update(*supplier.extent(window))
            self._counted = supplier, last.after
        return self._counted[1]

    def seek(self, step: int) -> None:
        """Go to a step of the epoch, or to the next epoch if it has just so many."""
        if step < self.current().window.before.steps:
            self.start(self.epoch)
        for stretch in self._onward(*self.point[:3], _go_on):
            within = min(step - stretch.window.before.steps, len(stretch.plan))
            self.handed_out(stretch, self.first_item(stretch.plan, within))
            if within < len(stretch.plan):
                break

    def handed_out(self, stretch: Stretch, end: int) -> None:
        """Note that the items of `stretch` before `end` are with the caller."""
        supplier, link, _, _ = self.point
        if end == stretch.end and stretch.window.content.final:
            self.point = Point(self._at(supplier.epoch + 1, stretch.window), _Link(None), 0, True)
        else:
            self.point = Point(supplier, link if link.window is stretch.window else link.next or link, end, True)

    def asked(self, question: Callable[[Any, Window | None, int], T]) -> T:
        """`question(supplier, window in hand, step of it)`. Without a window, the supplier may have work to do."""
        supplier, link, item, _ = self.point
        if window := self.current().window if supplier.is_whole else link.window:
            return question(supplier, window, self.step_of(window.plan, item))
        with self._locked() if supplier.plans_ahead else nullcontext():
            return question(supplier, None, 0)

    def state(self) -> dict[str, Any]:
        return self.asked(self._state)

    def _state(self, supplier: Supplier, window: Window | None, step: int) -> dict[str, Any]:
        has_begun, planner = self.point.has_begun, self.planner
        fields = {"epoch": supplier.epoch} | supplier.saved(window, step, has_begun)
        if not supplier.is_whole:
            fields |= {"policy": describe(planner.settings.policy), "held": planner.held if has_begun else None}
            fields |= {"before": list(window.before)} if window else {}
        return sealed(supplier.kind, **fields, **window_fields(window, step) if window else {})

    def restore(self, state: Any) -> None:
        """Go to a saved position, or raise and change nothing."""
        saved, current = opened(state, list(self._suppliers)), self.point.supplier
        same_policy = saved.get("policy") == describe(self.planner.settings.policy)
        planner = replace(self.planner, held=saved["held"] if same_policy else None)
        finder = current if current.kind == saved["kind"] else self._suppliers[saved["kind"]]()
        with finder.finding(saved) as (supplier, content, is_saved):
            window, step = None, 0
            if content and is_saved:
                window, step = _resumed(planner, content, saved)
            elif content:
                planner.held = None  # New sources may have other sizes.
                window = replace(planner.plan(content, supplier.epoch), losses=content.losses)
            if window and not window.plan and supplier.is_whole:
                warnings.warn(
                    f"What is left of epoch {supplier.epoch} makes no step under this policy, so it ends here.",
                    stacklevel=3,
                )
                supplier, window = supplier.at(supplier.epoch + 1, None), None
        if window is None and supplier.kind != self._home.kind:
            supplier = self._home.at(supplier.epoch, None)
        item = self.first_item(window.plan, step) if window and window.plan else 0
        has_begun = bool(window or saved.get("held") is not None or saved.get("fields"))
        self.planner, self.point = planner, Point(supplier, _Link(window), item, has_begun)


def _go_on() -> None:
    """Nothing cancels the work."""


def _resumed(planner: WindowPlanner, content: Content, saved: Mapping[str, Any]) -> tuple[Window, int]:
    """The saved window and step; or if its plan would now differ, a window of what was not yet handed out."""
    base, seen = saved_masks(saved, content.source, planner.pieces(content))
    window, step, before = planner.plan(content, saved["epoch"], base), saved["step"], saved.get("before", ())
    if not window.plan or window.plan.fingerprint != saved["plan"]:
        window, step, before = planner.plan(content, saved["epoch"], seen), 0, ()
    return replace(window, losses=Losses(*saved.get("losses", ())), before=Count(*before)), step
