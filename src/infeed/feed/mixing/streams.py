"""A stream as a series of positions: reading it, holding what a run needs of it, and finding a saved place in it."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import naming
from infeed.feed.mixing.cycles import Cycle
from infeed.feed.progress import NO_POSITIONS, Bookmark, StreamMark, StreamProfile, StreamProgress, Witness
from infeed.feed.reading import ExampleReader, Wanted
from infeed.feed.state import other_data
from infeed.parallel.threads import Check, Closed, never_cancel
from infeed.sources.concat import Concat
from infeed.sources.measuring import measure_fields
from infeed.sources.mixture import STRIDE, example_name
from infeed.sources.order import Located
from infeed.sources.schema import Schema
from infeed.sources.sequences import open_sequence
from infeed.sources.source import Source
from infeed.sources.stream import Cursor, Stream, snapshot
from infeed.store.dimensions import NothingToSize
from infeed.store.table import Summary, typed_fields

_CHUNK = 1024  # examples of a stream in a mixture that are read and tokenised at once
_GIVEN_BACK = 1 << 18  # the most examples of a generator that are kept, so that it can be read once more


@dataclass(frozen=True, eq=False)
class _Chunk:
    """Examples of one pass over a stream that were read together, or those of them that are still needed."""

    mark: StreamMark  # where the reading of them began
    positions: Ints
    records: list[Any]
    open: Callable[[list[Any], Ints, int], Source]

    @property
    def offsets(self) -> Ints:
        """The index of each in its pass."""
        return np.asarray(self.positions - self.mark.position + self.mark.offset)

    @cached_property
    def source(self) -> Source:
        return self.open(self.records, self.offsets, self.mark.turn)

    @property
    def span(self) -> tuple[int, int]:
        return int(self.positions[0]), int(self.positions[-1]) + 1

    @property
    def fingerprints(self) -> tuple[str, str]:
        return self.source.fingerprint, self.source.input_fingerprint

    def thinned(self, needed: Ints) -> Self:
        """Those that stay must be tokenised again, so nothing goes unless half of them can."""
        kept = np.flatnonzero(np.isin(self.positions, needed))
        if 2 * len(kept) > len(self.records):
            return self
        return replace(self, positions=self.positions[kept], records=[self.records[i] for i in kept.tolist()])


class _EndedEarly(RuntimeError):
    """Read again, a stream had fewer examples than before."""


class StreamCycle(Cycle):
    """A stream is read in order, a chunk at a time, and what was read is held for as long as it is needed.

    Every rank reads all of it, and so makes the same plans. In a mixture it starts again once it ends.
    """

    def __init__(self, stream: Stream, reader: ExampleReader, names: tuple[str, ...] = (), number: int = 0) -> None:
        """`names` are those of the mixture's sources, if there is one, and `number` is this stream's among them."""
        self.name, self.stream, self._reader = names[number] if names else "", stream, reader
        self._names, self._first_id = names, number * STRIDE
        self._chunk_length = min(_CHUNK, stream.window) if names else stream.window
        self.profile: StreamProfile | None = None
        self._log: list[Any] | None = None  # all that was read from a generator, while that is little
        self._is_on_trial = False
        self._start_at(None)

    def _start_at(self, mark: StreamMark | None) -> None:
        self._mark = mark  # where the last chunk ends. None until `go_to` says where to read.
        self._chunks: list[_Chunk] = []
        self._whole_from = mark.position if mark else 0  # All later positions up to the mark are held.
        self._cursor: Cursor | None = None  # None if the stream has to be replayed up to the mark
        self._pending: list[Any] = []  # read beyond the mark
        self._has_ended = False

    @property
    def _end(self) -> int:
        assert self._mark is not None
        return self._mark.position

    # Reading

    def _open(self, mark: StreamMark) -> Cursor:
        cursor = self.stream.open(mark.turn, mark.offset, mark.state)
        self._log = [] if self.stream.is_one_shot else None
        return cursor

    def _read_chunk(self, count: int, check: Check) -> None:
        """Read so many examples, or up to the end of the pass."""
        mark, records = self._mark, self._pending
        assert mark is not None
        cursor = self._cursor = self._cursor or self._open(mark._replace(state=None))
        try:
            for record in islice(cursor, mark.offset + len(records) - cursor.position):  # The stream is replayed.
                if self._log is not None:
                    self._add_to_log([snapshot(record)])
                check()
            for record in islice(cursor, max(0, count - len(records))):
                records.append(snapshot(record))
                check()
            state = cursor.state()
        except Closed:
            raise
        except BaseException:  # An iterator that has raised may go on to claim that it is finished.
            self._cursor = None
            raise
        if cursor.position < mark.offset + len(records):
            raise _EndedEarly(
                f"Read again, the stream ended after {cursor.position:,} examples, not {mark.offset:,} or more."
            )
        end, is_short = mark.position + len(records), len(records) < count
        following = StreamMark(end, mark.turn, cursor.position, state)
        if is_short and self._names:
            if not cursor.position:
                raise ValueError(f"The stream of {self.called} has no examples. Leave it out, or give it the weight 0.")
            following, self._cursor = StreamMark(end, mark.turn + 1), None
        chunks = self._chunks + [_Chunk(mark, np.arange(mark.position, end), records, self.opened)] * bool(records)
        # This is one statement, so that Ctrl-C cannot come between its parts.
        self._chunks, self._mark, self._pending, self._has_ended = chunks, following, [], is_short and not self._names
        self._add_to_log(records)

    def _add_to_log(self, records: list[Any]) -> None:
        if self._log is not None and len(self._log) + len(records) <= _GIVEN_BACK:
            self._log += records
        else:
            self._log = None

    def read_to(self, end: int, check: Check) -> int:
        """Hold the positions up to `end`. Returns it, or where a stream that is in no mixture ends before that."""
        while self._end < end and not self._has_ended:
            self._read_chunk(self._chunk_length if self._names else end - self._end, check)
        return min(end, self._end)

    def opened(self, records: list[Any], offsets: Ints, turn: int) -> Source:
        """Records of pass `turn` as a source, with the fields of the stream's first."""
        options, ids = replace(self.stream.options, like=self.profile and self.profile.fields), self._first_id + offsets
        with naming(lambda index: example_name(int(ids[index]), self._names)):
            try:
                source = open_sequence(records, options)
            except NothingToSize:
                if self._reader.transform is None or self._reader.raw or self._reader.as_filler:
                    raise
                source = self._sized_by_transform(records, ids, turn)
        if self.profile is None:
            totals, largest = (part.tolist() for part in source.summary)
            self.profile = StreamProfile(typed_fields(source.schema.fields), len(source), totals, largest)
        return source

    def _sized_by_transform(self, records: list[Any], ids: Ints, turn: int) -> Source:
        """Its `rng` depends on the pass and the id alone, so it gives the same sizes again."""
        warnings.warn(
            "The stream's examples have nothing to size, so every rank transforms each once more, to measure it. "
            'If a field holds the size, name it: stream(..., sizes={"audio": "samples"}).',
            stacklevel=2,
        )
        options = self.stream.options
        unsized = open_sequence(records, replace(options, sizes=np.ones(len(records), np.int32)))

        def read(index: int) -> Any:
            return self._reader.read(
                unsized, Wanted(turn, [index], [int(ids[index])], None, self._names), never_cancel
            )[0]

        sizes, schema = measure_fields(read, len(records), Schema(options.dimensions))
        return open_sequence(records, replace(options, sizes=dict(zip(schema.dims, sizes.T, strict=True))))

    # What is held

    def _chunks_of(self, positions: Ints) -> tuple[list[_Chunk], Ints]:
        """The chunks that these held positions lie in, and where each lies among the examples of those."""
        firsts = [chunk.span[0] for chunk in self._chunks]
        chunks = self._chunks[bisect_right(firsts, positions[0]) - 1 : bisect_right(firsts, positions[-1])]
        return chunks, np.searchsorted(np.concatenate([chunk.positions for chunk in chunks]), positions)

    def records(self, positions: Ints) -> list[Any]:
        chunks, places = self._chunks_of(positions)
        records = [record for chunk in chunks for record in chunk.records]
        return [records[place] for place in places.tolist()]

    @property
    def sample(self) -> Source:
        if not self._chunks:
            self.read_to(self._end + 1, never_cancel)
        return self._chunks[-1].source

    @property
    def summary(self) -> tuple[int, Summary]:
        _ = self.profile or self.sample
        assert self.profile is not None
        return self.profile.examples, Summary(np.array(self.profile.totals), np.array(self.profile.largest))

    def sizes(self, positions: Ints, check: Check) -> Ints:
        self.read_to(int(positions[-1]) + 1, check)
        return self.examples(positions)[0].sizes_of(None)

    def passes(self, positions: Ints) -> Ints:
        firsts, turns = np.array([(chunk.span[0], chunk.mark.turn) for chunk in self._chunks]).T
        return np.asarray(turns[np.searchsorted(firsts, positions, side="right") - 1])

    def examples(self, positions: Ints) -> tuple[Source, Located]:
        if not len(positions):
            return self.sample.select(NO_POSITIONS), Located(NO_POSITIONS, NO_POSITIONS, NO_POSITIONS)
        chunks, places = self._chunks_of(positions)
        source = chunks[0].source if len(chunks) == 1 else Concat([chunk.source for chunk in chunks])
        offsets = np.concatenate([chunk.offsets for chunk in chunks])[places]
        groups = self.passes(positions) if self._names else np.zeros_like(positions)
        return source if len(places) == len(source) else source.select(places), Located(offsets, groups, positions)

    def keep(self, start: Bookmark, end: int) -> StreamProgress:
        """Hold little but a window drawn from `start` up to `end`. Returns what it takes to read that again."""
        _ = self.summary
        if start.next and not self._is_on_trial:
            self._log = None
        self._thin(start.waiting, max(0, min(start.next, end - 1)))
        if not (chunks := [chunk for chunk in self._chunks if chunk.span[0] < end]):
            return StreamProgress(profile=self.profile)
        return StreamProgress(chunks[0].mark, self.profile, [one for one in chunks if one.span[1] > self._whole_from])

    def _thin(self, needed: Ints, before: int) -> None:
        thinned = (chunk.thinned(needed) if chunk.span[1] <= before else chunk for chunk in self._chunks)
        self._whole_from, self._chunks = before, [chunk for chunk in thinned if chunk.records]

    # Going to a point of a run

    def go_to(self, saved: StreamProgress, bookmark: Bookmark, check: Check, more: Ints = NO_POSITIONS) -> None:
        """Hold what a run needs that is at `bookmark`, and `more`. Nothing is read if it has just come there."""
        waiting = np.append(bookmark.waiting, more)
        held = np.concatenate([NO_POSITIONS, *(chunk.positions for chunk in self._chunks if len(waiting))])
        if not (self._mark and self._whole_from <= bookmark.next <= self._end and np.isin(waiting, held).all()):
            self.find(saved, waiting, bookmark.next, partial(self._shows, saved.witnesses), check)

    def find(self, saved: StreamProgress, needed: Ints, end: int, is_right: Callable[[], bool], check: Check) -> None:
        """Read the stream again up to `end`, and hold the `needed` positions. Raise unless they are then right.

        The iterable's own state is tried first. It may not have survived JSON, or may be inexact, as that of a Hugging
        Face dataset omits its shuffle buffer. Then the stream is replayed from the start of its pass.
        """
        self.give_back()
        self.profile = saved.profile or self.profile
        try:
            if saved.mark.state is not None:
                with suppress(Exception):
                    self._start_at(saved.mark)
                    self._cursor = self._open(saved.mark)
                    if self._read_again(saved.witnesses, needed, end, check) and is_right():
                        return
            self._start_at(saved.mark)
            with suppress(_EndedEarly):
                if self._read_again(saved.witnesses, needed, end, check) and is_right():
                    return
            raise other_data(
                self.name,
                f"is a stream, and its examples up to number {end - saved.mark.position + saved.mark.offset:,} are not "
                "what they were",
                "A stream must give the same examples in the same order each time, so fix its seed",
            )
        except BaseException:
            self.give_back()
            self._start_at(None)
            raise

    def _read_again(self, witnesses: Sequence[Witness], needed: Ints, end: int, check: Check) -> bool:
        """Read each witness as one chunk. Returns whether the stream reaches `end`."""
        whole_from, stop = (witnesses[0].span[0],) * 2 if witnesses else (max(0, end - 1), end)
        while self._end < stop and not self._has_ended:
            self._read_chunk(min(self._chunk_length, stop - self._end), check)
            self._thin(needed, min(whole_from, self._end))
        for _, stop in (witness.span for witness in witnesses):
            while self._end < stop and not self._has_ended:
                self._read_chunk(stop - self._end, check)
        return self._end >= end

    def _shows(self, witnesses: Sequence[Witness]) -> bool:
        chunks = {chunk.span: chunk for chunk in self._chunks}
        return all(
            one.span in chunks and any(map(str.__eq__, one.fingerprints, chunks[one.span].fingerprints))
            for one in witnesses
        )

    def give_back(self) -> None:
        """Let the stream be opened again. A generator gets back what was read from it, if all of that was kept."""
        if self._log is not None:
            self.stream.put_back(self._log + self._pending)
            self._log = None
            self._start_at(None)
        elif not self.stream.is_one_shot:
            self._cursor = None

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """While a state is tried. If it is refused, a generator gets back what was read from it."""
        self._is_on_trial = True
        try:
            yield
        except BaseException:
            self.give_back()
            raise
        finally:
            self._is_on_trial = False
