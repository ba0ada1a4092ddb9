"""Where a loader is in its data: an epoch, a window of it, and a batch of that."""

import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any, NamedTuple

from infeed.feed.progress import Count, Progress
from infeed.feed.ranks import RankSlice
from infeed.feed.state import VERSION, SavedState, SavedWindow, check_kind, checked_version, read_state, write_state
from infeed.feed.supplier import Supplier
from infeed.feed.upgrade.states import upgraded
from infeed.feed.window import BatchRange, Ranges, Window
from infeed.parallel.threads import Check, never_cancel
from infeed.planning.plan import EmptyPlan, Plan, Stretch
from infeed.readers.reporting import ProgressLine
from infeed.sources.source import Source


@dataclass
class _Link:
    """Windows that are read ahead wait in a chain, so none is lost when an iteration stops, or read twice."""

    start: Progress
    window: Window | None = None  # drawn from there. None at the head of a chain, before any batch is handed out.
    next: "_Link | None" = None

    @property
    def end(self) -> Progress:
        return self.window.end if self.window else self.start


@dataclass
class _Epoch:
    supplier: Supplier
    length: Count | None = None  # once it has been counted


class Point(NamedTuple):
    """A position. It is replaced as a whole, so an interrupt cannot leave it half moved."""

    epoch: _Epoch
    link: _Link  # the window of the last batch handed out
    stretch: Stretch | None = None  # of that window's plan, likewise
    batch: int = 0  # the next in that stretch


class Position:
    """It moves only as batches are handed out, so neither work done ahead nor any query shows in a state."""

    def __init__(self, supplier: Supplier, rank_slice: RankSlice, other: Callable[[], Supplier] | None = None) -> None:
        """A source can be planned whole or by blocks. `other` makes the supplier to finish a saved epoch of the other
        way with. Every epoch that begins here is `supplier`'s."""
        self._home, self._other, self._slice = supplier, other, rank_slice
        self.point = Point(_Epoch(supplier), _Link(Progress()))
        # Re-entrant, since Ctrl-C can come just before it is released.
        self._lock, self._process = threading.RLock(), os.getpid()
        if supplier.has_length:  # An empty plan is an error now, and the shapes are settled wherever the run goes.
            self.point.link.start = Progress(shapes=self.current().window.end.shapes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock(), _process=os.getpid())

    @property
    def supplier(self) -> Supplier:
        return self.point.epoch.supplier

    @property
    def epoch(self) -> int:
        return self.point.link.start.epoch

    # The windows to come

    def _locked(self) -> AbstractContextManager[Any]:
        """Suppliers are asked by one thread at a time."""
        if self._process != os.getpid():
            if not (self._lock.acquire(blocking=False) or self.supplier.has_length):
                raise RuntimeError("This process was forked while its stream was being read. Make the Loader anew.")
            self._lock, self._process = threading.RLock(), os.getpid()
        return self._lock

    def _after(self, supplier: Supplier, link: _Link, check: Check) -> _Link | None:
        """The next window that makes a step. If there is none, `link.next` is the epoch's last."""
        while not (link.next and link.next.window and link.next.window.plan):
            with self._locked():
                latest = link.next or link
                if link.next and latest.window and latest.window.plan:  # by another thread
                    break
                if (latest.window and latest.window.data.final) or not (window := supplier.window(latest.end, check)):
                    return None
                link.next = _Link(window.start, window)
        return link.next

    def ahead(self, check: Check) -> Ranges:
        """The rest of the epoch as of this call. It may be iterated on another thread."""
        return self._onward(self.point, check)

    def _onward(self, point: Point, check: Check) -> Ranges:
        supplier, link, first = point.epoch.supplier, point.link, point.batch
        step = point.stretch.first_step if point.stretch else 0
        while True:
            while link.window and (plan := link.window.plan) and step < len(plan):
                batches = self._from_step(link.window, plan, step)
                yield batches._replace(first=first)
                step, first = batches.stretch.end_step, 0
            following = self._after(supplier, link, check)
            self._publish_losses(link)
            if following is None:
                break
            link, step = following, 0
        if link.window is None and not link.start.has_begun:
            raise _why_empty(link.start, link.next.window if link.next else None)

    def _publish_losses(self, link: _Link) -> None:
        """A stream and a mixture show what has been lost, as far as windows have been planned."""
        if not isinstance(data := self._home.data, Source):
            data.dropped, data.truncated = (link.next or link).end.losses

    def current(self) -> BatchRange:
        """The window that holds the next batch, or that held the last if the next is not read yet."""
        return next(self.ahead(never_cancel))

    def length(self) -> Count:
        """Of the epoch. The windows to come are planned for it, once, and none is kept."""
        epoch = self.point.epoch
        if epoch.length is None:
            epoch.length = _last_window(epoch.supplier, self.current().window).after
        return epoch.length

    def step_count(self) -> int:
        """As `length().steps`, but no step of the epoch's last window is divided into shards for it."""
        window, plan = self.current()[:2]
        return window.start.count.steps + len(plan) if window.data.final else self.length().steps

    def step_counts(self, is_constant: bool) -> Iterator[int]:
        """Of this epoch and each after it. If it `is_constant` for a whole source, only one more is planned."""
        yield self.step_count()
        supplier = self.supplier
        last = _last_window(supplier, self.current().window)
        while True:
            epoch, link = self._start_of(last.epoch + 1, supplier, last.end)[:2]
            supplier = epoch.supplier
            if not (first := supplier.window(link.start, never_cancel)):
                raise _why_empty(link.start, None)
            last = _last_window(supplier, first)
            count = last.start.count.steps + len(last.plan or ())
            yield from repeat(count) if is_constant and supplier.is_whole else [count]

    # Steps and batches

    def _first_batch(self, stretch: Stretch, step: int) -> int:
        return stretch.first_shard(step) // self._slice.width

    def _from_step(self, window: Window, plan: Plan, step: int) -> BatchRange:
        """The batches from a step of the window to the end of its stretch, which are none from `len(plan)`."""
        stretch = plan.stretch(min(step, len(plan) - 1))
        first, end = (self._first_batch(stretch, one) for one in (step, stretch.end_step))
        return BatchRange(window, plan, stretch, first, end)

    def _step_in(self, point: Point) -> int:
        """The whole steps of the window in hand that have been handed out."""
        if point.stretch is None:
            return 0
        layout, first_step = point.stretch
        return first_step + int(layout.steps.searchsorted(point.batch * self._slice.width, side="right")) - 1

    @property
    def is_between_steps(self) -> bool:
        point = self.point
        return point.stretch is None or self._first_batch(point.stretch, self._step_in(point)) == point.batch

    def steps_done(self) -> int:
        """The whole steps that the epoch has handed out."""
        point = self.point
        return point.link.start.count.steps + self._step_in(point)

    def shards_done(self) -> int:
        _, link, stretch, batch = self.point
        plan = link.window and link.window.plan
        earlier = int(plan.layout.steps[stretch.first_step]) if plan and stretch else 0
        return link.start.count.shards + earlier + batch * self._slice.width

    # Moving

    def _start_of(self, epoch: int, supplier: Supplier, progress: Progress) -> Point:
        if supplier.is_whole != self._home.is_whole:
            supplier, progress = self._home, Progress()
        supplier, progress = supplier.at_epoch(epoch, progress)
        return Point(_Epoch(supplier), _Link(progress))

    def start(self, epoch: int) -> None:
        """Go to the beginning of an epoch."""
        self.point = self._start_of(epoch, self.supplier, self.point.link.end)

    def finish_epoch(self) -> None:
        """Go on from an epoch that has turned out to have no more steps."""
        link = self.point.link
        self.point = self._start_of(self.epoch + 1, self.supplier, (link.next or link).end)

    def handed_out(self, batches: BatchRange, end: int) -> None:
        """Note that those of `batches` before `end` are with the caller."""
        (epoch, link, _, _), window = self.point, batches.window
        if end == batches.end and batches.ends_epoch:
            self.point = self._start_of(window.epoch + 1, epoch.supplier, window.end)
        else:
            self.point = Point(epoch, link if link.window is window else link.next or link, batches.stretch, end)

    def seek(self, step: int) -> None:
        """Go to a step of the epoch, or to the next epoch if it has just so many."""
        if step < self.current().window.start.count.steps:
            self.start(self.epoch)
        ahead: BatchRange | None = self.current()
        while ahead:
            window, plan = ahead[:2]
            within = min(step - window.start.count.steps, len(plan))
            batches = self._from_step(window, plan, within)
            self.handed_out(batches, batches.first)
            if within < len(plan) or window.data.final:
                break
            ahead = next(islice(self.ahead(never_cancel), 1, None), None)

    # Saving and restoring

    def progress(self) -> Progress:
        """After the last whole step."""
        point = self.point
        if window := point.link.window:
            return window.progress_at(self._step_in(point))
        # After `set_epoch`, drawing the first window is what moves the bookmarks.
        return self.current().window.start if point.link.start.skip else point.link.start

    def state(self) -> dict[str, Any]:
        point = self.point
        supplier, window, step = point.epoch.supplier, point.link.window, self._step_in(point)
        saved = supplier.saved(window.progress_at(step) if window else point.link.start)
        if window:
            saved = replace(saved, window=SavedWindow(window.start, window.fingerprint, step))
        return write_state(saved, point.link.start.count.steps + step)

    def restore(self, state: Any, same_data: Collection[str]) -> None:
        """Go to a saved position, or raise and change nothing."""
        version = checked_version(state)
        with self.supplier.reopened() as supplier:
            saved = read_state(state) if version == VERSION else upgraded(state, supplier, same_data)
            check_kind(saved.kind, supplier.kind)
            if saved.is_whole != supplier.is_whole and self._other:
                supplier = self._home if saved.is_whole == self._home.is_whole else self._other()
            point = self._resumed(*supplier.restored(saved))
        self._publish_losses(point.link)
        self.point = point

    def _resumed(self, supplier: Supplier, saved: SavedState) -> Point:
        """Inside the saved window, if that is drawn and planned as it was. Else before a window of what is left."""
        progress = saved.progress
        if not progress.has_begun:
            return self._start_of(progress.epoch, supplier, progress)
        if saved.window:
            window = supplier.window(saved.window.start, never_cancel)
            if window and window.plan and window.fingerprint == saved.window.fingerprint:
                batches = self._from_step(window, window.plan, saved.window.step)
                return Point(_Epoch(supplier), _Link(window.start, window), batches.stretch, batches.first)
            del window
        link = _Link(progress)
        if self._after(supplier, link, never_cancel):
            return Point(_Epoch(supplier), link)
        if link.next:
            warnings.warn(
                f"What is left of epoch {progress.epoch} makes no step under this policy, so it ends here.",
                stacklevel=4,
            )
        return self._start_of(progress.epoch + 1, supplier, (link.next or link).end)


def _last_window(supplier: Supplier, window: Window) -> Window:
    """Of the epoch that `window` lies in."""
    with ProgressLine("Counting steps") as line:
        while not window.data.final and (following := supplier.window(window.end, never_cancel)):
            window = following
            line.update(*supplier.extent(window))
    return window


def _why_empty(start: Progress, last: Window | None) -> EmptyPlan:
    """For an epoch without a step. Its `last` window has all the examples that were not dropped."""
    if last is None:
        return EmptyPlan.of()
    dropped = last.start.losses.dropped - start.losses.dropped + last.pieces.oversized.dropped
    return EmptyPlan.of(last.pieces.histogram.total, dropped)
