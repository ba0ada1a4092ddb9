"""Where a loader is in its data: an epoch, a window of it, and a batch of that."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple

from infeed.feed.progress import Count, Progress
from infeed.feed.ranks import RankSlice
from infeed.feed.state import VERSION, SavedState, SavedWindow, check_kind, checked_version, read_state, write_state
from infeed.feed.supplier import Supplier
from infeed.feed.upgrade.states import upgraded
from infeed.feed.window import BatchRange, Ranges, SizedWindow, Window
from infeed.parallel.threads import Check, never_cancel
from infeed.planning.plan import EmptyPlan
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
class Epoch:
    supplier: Supplier
    origin: Progress  # its start, or where it was last planned anew
    last: Window | None = None  # once its steps have been counted


class Point(NamedTuple):
    """A position. It is replaced as a whole, so an interrupt cannot leave it half moved."""

    epoch: Epoch
    link: _Link  # the window of the last batch handed out
    batches: BatchRange | None = None  # of a stretch of that window, likewise
    batch: int = 0  # the next in that stretch


class Position:
    """It moves only as batches are handed out, so neither work done ahead nor any query shows in a state."""

    def __init__(
        self,
        supplier: Supplier,
        rank_slice: RankSlice,
        other: Callable[[], Supplier] | None = None,
        sees_steps: bool = True,
    ) -> None:
        """A source can be planned whole or by blocks. `other` makes the supplier to finish a saved epoch of the other
        way with. Every epoch that begins here is `supplier`'s. Unless its batches need to see their whole steps, a
        process may plan only its own shards."""
        self._home, self._other, self._slice = supplier, other, rank_slice
        self._lanes = None if sees_steps or len(rank_slice.own) == rank_slice.width else rank_slice.lanes
        self.point = Point(Epoch(supplier, Progress()), _Link(Progress()))
        # Re-entrant, since Ctrl-C can come just before it is released.
        self._lock, self._process = threading.RLock(), os.getpid()
        if supplier.has_length:  # An empty plan is an error now, and the shapes are settled wherever the run goes.
            self.point.link.start = self.point.epoch.origin = Progress(shapes=self.window()[0].frozen)
            if isinstance(self.window()[0], SizedWindow):  # So is a first step that cannot be divided.
                self.current()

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
        while not (link.next and link.next.window and link.next.window.steps):
            with self._locked():
                latest = link.next or link
                if link.next and latest.window and latest.window.steps:  # by another thread
                    break
                if (latest.window and latest.window.final) or not (window := supplier.window(latest.end, check)):
                    return None
                link.next = _Link(window.start, window)
        return link.next

    def _windows(self, point: Point, check: Check) -> Iterator[tuple[Window, int]]:
        """Those that have the rest of the epoch, each with the first step of the stretch to go on in."""
        supplier, link, step = (
            point.epoch.supplier,
            point.link,
            point.batches.stretch.first_step if point.batches else 0,
        )
        del point  # Its link leads to every later window.
        while True:
            if link.window:
                yield link.window, step
            following = self._after(supplier, link, check)
            self._publish_losses(link)
            if following is None:
                break
            link, step = following, 0
        if link.window is None and not link.start.has_begun:
            raise _why_empty(link.start, link.next.window if link.next else None)

    def ahead(self, check: Check) -> Ranges:
        """The rest of the epoch as of this call. It may be iterated on another thread."""
        return self._onward(self.point, check)

    def _onward(self, point: Point, check: Check) -> Ranges:
        in_hand, windows = point.batches and point.batches._replace(first=point.batch), self._windows(point, check)
        del point
        for window, step in windows:
            while step < window.steps:
                batches, in_hand = in_hand or self._from_step(window, step), None
                step = batches.stretch.end_step
                yield batches

    def _publish_losses(self, link: _Link) -> None:
        """A stream and a mixture show what has been lost, as far as windows have been planned."""
        if not isinstance(data := self._home.data, Source):
            data.dropped, data.truncated = (link.next or link).end.losses

    def window(self) -> tuple[Window, int]:
        """The one that holds the next batch, or that held the last if the next is not read yet, and a step there."""
        return next(self._windows(self.point, never_cancel))

    def current(self) -> BatchRange:
        """Likewise, the batches to come of a stretch."""
        return next(self.ahead(never_cancel))

    def window_with(self, step: int, epoch: Epoch, near: Window, error: type[Exception] = ValueError) -> Window:
        """The epoch's window that has this step, or else its last. Those on the way are drawn, and none is kept."""
        if step < epoch.origin.count.steps:
            raise error(
                f"Step {step:,} was made under other settings or of other data: these hold from step "
                f"{epoch.origin.count.steps:,} on. Load a state from before that step, with the settings of its run."
            )
        window = near if step >= near.start.count.steps else epoch.supplier.window(epoch.origin, never_cancel)
        assert window is not None
        return _last_window(epoch.supplier, window, step)

    def length(self) -> Count:
        """Of the epoch."""
        return self._last(self.point.epoch, self.window()[0]).after

    def _last(self, epoch: Epoch, window: Window) -> Window:
        epoch.last = epoch.last or _last_window(epoch.supplier, window)
        return epoch.last

    def step_count(self, epoch: Epoch | None = None, window: Window | None = None) -> int:
        """As `length().steps`, but no step of the epoch's last window is divided into shards for it."""
        return self._last(epoch or self.point.epoch, window or self.window()[0]).end_step

    def step_counts(self, is_constant: bool) -> Iterator[int]:
        """Of this epoch and each after it. If it `is_constant` for a whole source, only one more is planned."""
        supplier, last = self.supplier, self._last(self.point.epoch, self.window()[0])
        yield last.end_step
        while True:
            epoch, link = self._start_of(last.epoch + 1, supplier, last.end)[:2]
            supplier = epoch.supplier
            if not (first := supplier.window(link.start, never_cancel)):
                raise _why_empty(link.start, None)
            last = _last_window(supplier, first)
            yield from repeat(last.end_step) if is_constant and supplier.is_whole else [last.end_step]

    # Steps and batches

    def _from_step(self, window: Window, step: int) -> BatchRange:
        """The batches from a step of the window to the end of its stretch, which are none from `window.steps`."""
        data, stretch, has_all = window.planned(min(step, window.steps - 1), self._lanes)
        part = self._slice if has_all else self._slice.alone()
        first, end = (stretch.first_shard(one) // part.width for one in (step, stretch.end_step))
        return BatchRange(window, data, stretch, part, first, end)

    def _step_in(self, point: Point) -> int:
        """The whole steps of the window in hand that have been handed out."""
        if point.batches is None:
            return 0
        layout, first_step = point.batches.stretch
        return first_step + int(layout.steps.searchsorted(point.batch * point.batches.part.width, side="right")) - 1

    @property
    def is_between_steps(self) -> bool:
        batches = (point := self.point).batches
        return batches is None or batches.stretch.first_shard(self._step_in(point)) == point.batch * batches.part.width

    def steps_done(self) -> int:
        """The whole steps that the epoch has handed out."""
        point = self.point
        return point.link.start.count.steps + self._step_in(point)

    def shards_done(self) -> int:
        _, link, batches, batch = self.point
        earlier = batches.window.shards_before(batches.stretch.first_step) if batches else 0
        return link.start.count.shards + earlier + batch * self._slice.width

    # Moving

    def _start_of(self, epoch: int, supplier: Supplier, progress: Progress) -> Point:
        if supplier.is_whole != self._home.is_whole:
            supplier, progress = self._home, Progress()
        supplier, progress = supplier.at_epoch(epoch, progress)
        return Point(Epoch(supplier, progress), _Link(progress))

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
            self.point = Point(epoch, link if link.window is window else link.next or link, batches, end)

    def _inside(self, epoch: Epoch, window: Window, step: int) -> Point:
        batches = self._from_step(window, step)
        return Point(epoch, _Link(window.start, window), batches, batches.first)

    def at_step(self, step: int) -> Point:
        """A step of the epoch, or the next epoch if it has just so many."""
        window = self.window_with(step, epoch := self.point.epoch, self.window()[0])
        if step > window.end_step:
            raise ValueError(f"There is no step {step}: the plan has {window.end_step}. Use set_epoch() to go on.")
        if step == window.end_step:
            return self._start_of(window.epoch + 1, epoch.supplier, window.end)
        return self._inside(epoch, window, step - window.start.count.steps)

    # Saving and restoring

    def progress(self) -> Progress:
        """After the last whole step."""
        point = self.point
        if window := point.link.window:
            return window.progress_at(self._step_in(point))
        # After `set_epoch`, drawing the first window is what moves the bookmarks.
        return self.window()[0].start if point.link.start.skip else point.link.start

    def state(self, settings: dict[str, Any]) -> dict[str, Any]:
        point = self.point
        supplier, window, step = point.epoch.supplier, point.link.window, self._step_in(point)
        saved = replace(supplier.saved(window.progress_at(step) if window else point.link.start), settings=settings)
        if window:
            origin = point.epoch.origin
            is_earlier = supplier.has_length and origin.count.steps < window.start.count.steps
            saved = replace(
                saved, window=SavedWindow(window.start, window.fingerprint, step, origin if is_earlier else None)
            )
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
        if saved.window and saved.progress.has_begun:
            start, fingerprint, step, origin = saved.window
            if (window := supplier.window(start, never_cancel)) and window.steps and window.fingerprint == fingerprint:
                return self._inside(Epoch(supplier, origin or start), window, step)
            del window
        supplier, progress = supplier.going_on(saved.progress)
        if not progress.has_begun:
            return self._start_of(progress.epoch, supplier, progress)
        link = _Link(progress)
        if self._after(supplier, link, never_cancel):
            return Point(Epoch(supplier, progress), link)
        if link.next:
            warnings.warn(
                f"What is left of epoch {progress.epoch} makes no step under this policy, so it ends here.",
                stacklevel=4,
            )
        return self._start_of(progress.epoch + 1, supplier, (link.next or link).end)


def _last_window(supplier: Supplier, window: Window, step: float = math.inf) -> Window:
    """Of the epoch that `window` lies in, or the one that has this step."""
    with ProgressLine("Counting steps") as line:
        while not window.final and window.end_step <= step and (following := supplier.window(window.end, never_cancel)):
            window = following
            line.update(*supplier.extent(window))
    return window


def _why_empty(start: Progress, last: Window | None) -> EmptyPlan:
    """For an epoch without a step. Its `last` window has all the examples that were not dropped."""
    if last is None:
        return EmptyPlan.of()
    fitting, dropped = last.why_empty()
    return EmptyPlan.of(fitting, last.start.losses.dropped - start.losses.dropped + dropped)
