"""A stream's windows: reading them one after another, and finding a saved one again.

Every rank reads the whole stream, and so makes the same plans.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.feed.reading import ExampleReader, Wanted
from infeed.feed.state import recognises
from infeed.feed.supplier import Found, Supplier, Tally
from infeed.feed.window import Content, LeftOver, Losses, Window, naming_by
from infeed.parallel.buffer import Closed
from infeed.sources.on_demand import measure
from infeed.sources.sequences import open_sequence
from infeed.sources.source import Source
from infeed.sources.stream import Cursor, Mark, Stream, UsedUp, snapshot
from infeed.store.dimensions import NothingToSize
from infeed.store.table import Field, typed_fields

# Once an example has waited through this many windows, all that wait go out with filler. That bounds both its
# delay and how far back a restore has to read.
_PATIENCE = 16
# A window without a step is merged with the next. From this many on it doubles instead, so that the work stays linear.
_MERGED = 8
_KEPT = 1 << 18  # the most examples of a generator that a restore holds, to put them back if it is refused


@dataclass(frozen=True)
class _Notes:
    examples: list[Any]
    marks: list[Mark]  # where each window began, from that of the oldest example to this one; then where this ends
    start: int  # the position of the first that is new in this window


@dataclass
class _Settled:
    """What outlasts an epoch."""

    tally: Tally
    reader: ExampleReader
    fields: dict[str, Field] | None = None  # of the first window


class StreamSupplier(Supplier):
    kind, has_length = "stream", False

    def __init__(self, stream: Stream, epoch: int, settled: _Settled) -> None:
        self._stream, self.epoch, self._settled = stream, epoch, settled
        self._losses = self._settled.tally.losses  # before this epoch
        self._cursor: Cursor | None = None  # None if the stream has to be opened, and replayed up to here
        self._fresh: tuple[int, list[Any]] = 0, []  # a position, and the examples that have been read from there on

    @classmethod
    def first(cls, stream: Stream, reader: ExampleReader) -> "StreamSupplier":
        return cls(stream, 0, _Settled(Tally(stream), reader))

    def at(self, epoch: int, window: Window | None) -> Supplier:
        return StreamSupplier(self._stream, epoch, self._settled)

    def after(self, previous: Window | None, check: Callable[[], None]) -> Content | None:
        carried, examples, ids, marks = LeftOver(*np.zeros((2, 0), np.int64)), [], np.zeros(0, np.int64), [Mark(0)]
        start, count = 0, self._stream.window
        if previous:
            carried, notes = previous.left_over(), previous.content.notes
            assert previous.content.ids is not None
            examples, ids = (
                [notes.examples[i] for i in carried.examples.tolist()],
                previous.content.ids[carried.examples],
            )
            start = notes.marks[-1].position
            marks = notes.marks if previous.plan else notes.marks[:-1]  # Merging does not count as time waited.
            marks = marks[sum(mark.position <= (ids[0] if len(ids) else start) for mark in marks) - 1 :]
            if not previous.plan and len(examples) >= _MERGED * count:
                count *= len(examples) // count
        fresh, end = self._read(start, start + count, check)
        if not (examples or fresh):
            return None
        notes, ids = _Notes(examples + fresh, [*marks, end], start), np.append(ids, np.arange(start, end.position))
        content = self._content(notes, ids, final=len(fresh) < count)
        carried = LeftOver(np.arange(len(examples)), carried.done.reshape(-1, 2))
        return replace(content, carried=carried, losses=previous.losses if previous else self._losses)

    def _read(self, start: int, end: int, check: Callable[[], None]) -> tuple[list[Any], Mark]:
        if self._cursor is None or self._fresh[0] != start:
            self._fresh = start, []
        if self._cursor is None:
            self._cursor = self._stream.open(self.epoch, Mark(0))
        cursor, fresh = self._cursor, self._fresh[1]
        try:
            for example in islice(cursor, end - cursor.position):
                if cursor.position > start:
                    fresh.append(snapshot(example))
                check()
        except Closed:
            raise
        except BaseException:  # An iterator that has raised may go on to claim that it is finished.
            self._cursor = None
            raise
        if cursor.position < start:
            raise RuntimeError(
                f"Read again, the stream ended after {cursor.position:,} examples, not {start:,} or more."
            )
        return fresh, cursor.mark()

    def _content(self, notes: _Notes, ids: Ints, final: bool) -> Content:
        options, fields = self._stream.options, self._settled.fields
        if fields and "labels" in fields and fields["labels"].ragged == ("labels",):
            options = options.apart(["labels"])
        with naming_by(ids):
            try:
                source = open_sequence(notes.examples, replace(options, like=fields))
            except NothingToSize:
                if (reader := self._settled.reader).transform is None or reader.raw or reader.as_filler:
                    raise
                source = self._sized_by_transform(notes.examples, ids)
        self._settled.fields = fields or typed_fields(source.schema.fields)
        overdue = len(notes.marks) > _PATIENCE + 1
        return Content(source, final, ids, notes.marks[-1].position, overdue=overdue, notes=notes)

    def _sized_by_transform(self, examples: list[Any], ids: Ints) -> Source:
        """Its `rng` depends on the id alone, so it gives the same sizes again."""
        warnings.warn(
            "The stream's examples have nothing to size, so every rank transforms each once more, to measure it. "
            'If a field holds the size, name it: stream(..., sizes={"audio": "samples"}).',
            stacklevel=2,
        )
        options = self._stream.options
        unsized = open_sequence(examples, replace(options, sizes=np.ones(len(examples), np.int32)))

        def read(index: int) -> Any:
            return self._settled.reader.read(
                unsized, Wanted(self.epoch, [index], [int(ids[index])], None), lambda: None
            )[0]

        sizes, dimensions = measure(read, len(examples), options.dimensions)
        return open_sequence(examples, replace(options, sizes=dict(zip(dimensions.names or (), sizes.T, strict=True))))

    def planned(self, window: Window) -> None:
        self._settled.tally.note(window)

    def saved(self, window: Window | None, step: int, has_begun: bool) -> dict[str, Any]:
        fields = (self._settled.fields or {}) if has_begun else {}
        saved = {
            "fields": [[name, field.dtype.name, list(field.axes)] for name, field in fields.items()],
            "losses": list(window.losses if window else self._losses),
            "window": None,
        }
        if window is None:
            return saved
        notes, ids = window.content.notes, window.content.ids
        assert ids is not None
        where = {
            "marks": [mark.position for mark in notes.marks],
            "iterable": notes.marks[0].state,
            "carried": ids[ids < notes.start].tolist(),
            "start": notes.start,
            "final": window.content.final,
        }
        return saved | {"window": where, "source": window.content.source.fingerprint}

    @contextmanager
    def finding(self, saved: Mapping[str, Any]) -> Iterator[Found]:
        fields = {name: Field(np.dtype(dtype), tuple(axes)) for name, dtype, axes in saved["fields"]}
        stream, losses = self._stream, Losses(*saved.get("losses", ()))
        found = StreamSupplier(
            stream, saved["epoch"], _Settled(Tally(stream, losses), self._settled.reader, fields or None)
        )
        can_put_back = stream.is_one_shot and saved["window"] and saved["window"]["marks"][-1] <= _KEPT
        replayed: list[Any] | None = [] if can_put_back else None
        try:
            yield Found(found, found._find(saved, replayed) if saved["window"] else None)
        except UsedUp:
            raise
        except BaseException:
            if saved["window"]:
                self._cursor = None  # The iterable may have moved under it.
            if replayed is not None:
                stream.put_back(replayed)
            raise
        found._settled.tally.publish()

    def _find(self, saved: Mapping[str, Any], replayed: list[Any] | None) -> Content:
        """Through the iterable's own state if that gives the same examples, and else by replay."""
        where = saved["window"]
        if where["iterable"] is not None and replayed is None:
            # A state may not survive JSON, or may be inexact: a Hugging Face dataset's omits its shuffle buffer.
            with suppress(Exception):
                content = self._read_from(Mark(where["marks"][0], where["iterable"]), where, None)
                if content and content.source.fingerprint == saved["source"]:
                    return content
        if (content := self._read_from(Mark(0), where, replayed)) and recognises(saved, content.source):
            return content
        raise ValueError(
            f"This state is for other data: examples {where['start']:,} to {where['marks'][-1]:,} of the stream are "
            "not what they were. A stream must give the same examples in the same order each time, so fix its seed."
        )

    def _read_from(self, mark: Mark, where: Mapping[str, Any], replayed: list[Any] | None) -> Content | None:
        cursor = self._cursor = self._stream.open(self.epoch, mark)
        carried, examples, marks = set(where["carried"]), [], []
        for position in where["marks"]:
            for example in islice(cursor, position - cursor.position):
                if replayed is not None:
                    replayed.append(snapshot(example))
                if cursor.position > where["start"] or cursor.position - 1 in carried:
                    examples.append(snapshot(example))
            marks.append(mark if position == mark.position else cursor.mark())
        ids = np.append(np.array(where["carried"], np.int64), np.arange(where["start"], where["marks"][-1]))
        return (
            self._content(_Notes(examples, marks, where["start"]), ids, where["final"])
            if len(examples) == len(ids)
            else None
        )
