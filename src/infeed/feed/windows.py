"""Where a loader is in a stream."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infeed.collate.base import Collate
from infeed.feed.course import Course, check_split_length, seen_after
from infeed.feed.items import Stretch
from infeed.feed.shards import Share
from infeed.feed.state import decode_mask, describe, encode_mask, opened, sealed
from infeed.feed.window import Window, WindowPlanner, names
from infeed.feed.window_reader import Link, WindowReader, find_again, whereabouts
from infeed.planning.plan import EmptyPlan, Settings
from infeed.sources.stream import Cursor, Stream
from infeed.sources.table import Field


class Windows(Course):
    """Over a Stream, with a plan for each window. Every rank reads the whole stream, and so makes the same plans."""

    def __init__(self, stream: Stream, settings: Settings, collate: Collate, share: Share) -> None:
        self._planner, self._share = WindowPlanner(stream, settings, collate), share
        self._has_begun = False  # whether an item was ever handed out, and so every rank has settled the shapes
        self.start(0)

    def start(self, epoch: int) -> None:
        self.epoch, self._reader = epoch, WindowReader(self._planner, epoch)
        self._link, self._item = Link(None), 0  # the window of the last item handed out, and the next item in it

    def _stretch(self, link: Link, first: int) -> Stretch | None:
        if link.window is None or link.window.plan is None:
            return None
        end = len(link.window.plan) * self._share.accumulation
        return Stretch(link.window.source, link.window.plan, self.epoch, first, end, link.window.content.ids)

    def ahead(self, check: Callable[[], None]) -> Iterator[Stretch]:
        return self._onward(self._reader, self._link, self._item, check)

    def _onward(self, reader: WindowReader, link: Link, first: int, check: Callable[[], None]) -> Iterator[Stretch]:
        while True:
            if stretch := self._stretch(link, first):
                yield stretch
            if (following := reader.after(link, check)) is None:
                break
            link, first = following, 0
        if link.window is None:
            raise EmptyPlan("The stream gave no examples, or too few for a step, or only ones that were dropped.")

    def current(self) -> Stretch:
        if (stretch := next(self.ahead(lambda: None), None)) is None:
            self.start(self.epoch + 1)
        return stretch or self.current()

    def handed_out(self, stretch: Stretch, end: int) -> None:
        if self._link.window is None or self._link.window.plan is not stretch.plan:
            assert self._link.next is not None
            self._link = self._link.next
        self._item, self._has_begun = end, True
        if end == stretch.end and self._link.window and self._link.window.content.final:
            self.start(self.epoch + 1)

    def shapes(self) -> Sequence[tuple[int, ...]]:
        shapes = self.current().plan.shapes
        listed = (self._planner.held or {}).get("shapes") or getattr(self._planner.settings.policy, "shapes", None)
        return list(map(tuple, listed)) if isinstance(listed, Sequence) else shapes

    def state(self) -> dict[str, Any]:
        planner, window, step = self._planner, self._link.window, self._item // self._share.accumulation
        fields = (planner.fields or {}) if self._has_begun else {}
        saved = {
            "epoch": self.epoch,
            "policy": describe(planner.settings.policy),
            "held": planner.held if self._has_begun else None,
            "fields": [[name, field.dtype.name, list(field.axes)] for name, field in fields.items()],
        }
        if window is None:
            return sealed("stream", **saved, window=None)
        return sealed(
            "stream",
            **saved,
            window=whereabouts(window.content),
            source=window.source.fingerprint,
            plan=window.plan.fingerprint if window.plan else None,
            step=step,
            split_length=window.pieces.oversized.split_length,
            seen=encode_mask(seen_after(window.plan, step, window.base) if window.plan else window.base),
            base=encode_mask(window.base),
        )

    def restore(self, state: Any) -> None:
        saved = opened(state, "stream")
        fields = {name: Field(np.dtype(dtype), tuple(axes)) for name, dtype, axes in saved["fields"]}
        same_policy = saved["policy"] == describe(self._planner.settings.policy)
        planner = replace(self._planner, held=saved["held"] if same_policy else None, fields=fields or None)
        window, step, cursor = None, 0, None
        if saved["window"] is not None:
            self._reader.cursor = None  # The iterable may be about to move under it.
            window, step, cursor = _resumed(planner, saved)
        self._planner, self._has_begun, self.epoch = planner, bool(fields), saved["epoch"]
        self._reader = WindowReader(planner, self.epoch, window, cursor)
        self._link, self._item = Link(window), step * self._share.accumulation


def _resumed(planner: WindowPlanner, saved: Mapping[str, Any]) -> tuple[Window, int, Cursor]:
    """The saved window and step; or if the plan would now differ, a window of what was not yet handed out."""
    content, source, cursor = find_again(planner, saved["epoch"], saved["window"], saved["source"])
    policy, pieces = planner.cut(content, source)
    check_split_length(saved["split_length"], pieces)

    def without(key: str) -> Window:
        done = names(pieces, content.ids)[decode_mask(saved[key], len(pieces))]
        return planner.plan(replace(content, done=done), source, policy, pieces, saved["epoch"])

    window = without("base")
    if window.plan and window.plan.fingerprint == saved["plan"]:
        return window, saved["step"], cursor
    return without("seen"), 0, cursor
