"""Reading a stream's windows, one after another, and finding a saved one again."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from infeed.feed.window import Content, Window, WindowPlanner
from infeed.planning.pieces import cut
from infeed.sources.source import Source
from infeed.sources.stream import Cursor, Mark

_NOTHING_DONE = np.zeros((0, 2), np.int64)


@dataclass
class Link:
    """Windows that are read ahead wait in a chain, so none is lost when a pass stops, or read twice."""

    window: Window | None  # None before the first
    next: "Link | None" = None


class WindowReader:
    """The windows of one epoch that make steps. After an error it can be asked again."""

    def __init__(self, planner: WindowPlanner, epoch: int, last: Window | None = None, cursor: Cursor | None = None):
        self._planner, self._epoch, self._last = planner, epoch, last
        self.cursor = cursor  # None if the stream has to be opened, and replayed up to here
        self._fresh: list[Any] = []  # read since the last window
        self._lock = threading.Lock()

    def after(self, link: Link, check: Callable[[], None]) -> Link | None:
        with self._lock:
            while link.next is None and (window := self._next(check)):
                link.next = Link(window) if window.plan else None
        return link.next

    def _next(self, check: Callable[[], None]) -> Window | None:
        last, planner, stream = self._last, self._planner, self._planner.stream
        if last and last.content.final:
            return None
        start = last.content.marks[-1].position if last else 0
        end = self._read(start, start + stream.window, check)
        final = end.position < start + stream.window
        if last:
            content = last.followed_by(self._fresh, end, final)
        else:
            content = Content(self._fresh, np.arange(end.position), 0, [Mark(0), end], final, _NOTHING_DONE)
        if not content.examples:
            return None
        source = planner.load(content)
        policy, pieces = planner.cut(content, source)
        window = planner.plan(content, source, policy, pieces, self._epoch)
        if self._fresh:
            oversized = cut(source._sizes[-len(self._fresh) :], policy).oversized
            stream.dropped, stream.truncated = (
                stream.dropped + oversized.dropped,
                stream.truncated + oversized.truncated,
            )
        stream.dropped += window.left_over if final else 0
        self._last, self._fresh = window, []
        return window

    def _read(self, start: int, end: int, check: Callable[[], None]) -> Mark:
        if self.cursor is None:
            self.cursor, self._fresh = self._planner.stream._open(self._epoch, Mark(0)), []
        cursor = self.cursor
        while cursor.position < end:
            check()
            try:
                example = next(cursor)
            except StopIteration:
                break
            except BaseException:  # An iterator that has raised may go on to claim that it is finished.
                self.cursor = None
                raise
            if cursor.position > start:
                self._fresh.append(example)
        if cursor.position < start:
            raise RuntimeError(
                f"Read again, the stream ended after {cursor.position:,} examples, not {start:,} or more."
            )
        return cursor.mark()


def whereabouts(content: Content) -> dict[str, Any]:
    """What `find_again` needs, as JSON values."""
    return {
        "marks": [mark.position for mark in content.marks],
        "iterable": content.marks[0].state,
        "carried": content.ids[content.ids < content.start].tolist(),
        "start": content.start,
        "final": content.final,
    }


def find_again(
    planner: WindowPlanner, epoch: int, saved: Mapping[str, Any], fingerprint: str
) -> tuple[Content, Source, Cursor]:
    """Read a saved window, through the iterable's own state if that gives the same examples, and else by replay."""

    def read_from(mark: Mark) -> Iterator[tuple[Content, Source, Cursor]]:
        cursor, carried, examples, marks = planner.stream._open(epoch, mark), set(saved["carried"]), [], []
        for position in saved["marks"]:
            for example in islice(cursor, position - cursor.position):
                if cursor.position > saved["start"] or cursor.position - 1 in carried:
                    examples.append(example)
            marks.append(mark if position == mark.position else cursor.mark())
        ids = np.append(np.array(saved["carried"], np.int64), np.arange(saved["start"], saved["marks"][-1]))
        content = Content(examples, ids, saved["start"], marks, saved["final"], _NOTHING_DONE)
        if len(examples) == len(ids) and (source := planner.load(content)).fingerprint == fingerprint:
            yield content, source, cursor

    if saved["iterable"] is not None:
        # A state may not survive JSON, or may be inexact: a Hugging Face dataset's omits its shuffle buffer.
        with suppress(Exception):
            return next(read_from(Mark(saved["marks"][0], saved["iterable"])))
    for found in read_from(Mark(0)):
        return found
    raise ValueError(
        f"This state is for other data: examples {saved['start']:,} to {saved['marks'][-1]:,} of the stream are not "
        "what they were. A stream must give the same examples in the same order each time, so fix its seed."
    )
