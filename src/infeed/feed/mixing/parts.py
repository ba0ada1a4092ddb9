"""A source of a mixture as an endless line of positions: pass after pass over its examples."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.feed.state import recognises
from infeed.feed.window import naming_by
from infeed.sources.concat import Concat
from infeed.sources.order import Located, SourceOrder
from infeed.sources.sequences import open_sequence
from infeed.sources.source import Source
from infeed.sources.stream import Cursor, Mark, Stream, snapshot
from infeed.store.fingerprint import derived, digest, table_digests
from infeed.store.table import typed_fields

_CHUNK = 1024  # examples of a stream that are read and tokenised at once
_MANY = 1024


class Part(ABC):
    """Positions are given in ascending order."""

    name: str

    @property
    @abstractmethod
    def sample(self) -> Source:
        """All its examples, or if those are not known, its first."""

    @abstractmethod
    def passes(self, positions: Ints) -> Ints:
        """Of positions whose sizes were asked for."""

    @abstractmethod
    def sizes(self, positions: Ints) -> Ints: ...

    @abstractmethod
    def examples(self, positions: Ints) -> tuple[Source, Located]: ...

    def forget_before(self, position: int) -> None:  # noqa: B027
        """Earlier positions are unlikely to be asked for again."""

    @abstractmethod
    def saved(self, held: Source | None, end: int) -> dict[str, Any]:
        """What `restored` needs, as JSON values. `held` are the examples in hand, and none from `end` on was drawn."""

    @abstractmethod
    def restored(self, saved: Mapping[str, Any], held: Ints) -> "Part":
        """The same source with the positions of a saved run. Raises unless it is the same data."""

    def _changed(self, how: str) -> ValueError:
        return ValueError(
            f"This state is for other data: {self.name} {how}. Load the same data with the same tokenizer and options; "
            "or, in a mixture, give the source a new name, so that it starts afresh."
        )


class SourcePart(Part):
    def __init__(self, name: str, source: Source, key: int | None, group: int | None) -> None:
        """Without a `group` of blocks to read at a time, a pass is a full shuffle."""
        self.name, self._source, self._group = name, source, group
        self._order = SourceOrder(source.block_starts if group else np.array([0, len(source)]), group or 1, key)

    @property
    def sample(self) -> Source:
        return self._source

    def passes(self, positions: Ints) -> Ints:
        return positions // len(self._source)

    def sizes(self, positions: Ints) -> Ints:
        return self._source.sizes_of(self._order.locate(positions).ids)

    def examples(self, positions: Ints) -> tuple[Source, Located]:
        located = self._order.locate(positions)
        # Many examples of a full shuffle lie all over the source, which is then better opened once and for all.
        are_scattered = not self._group and self._order.key is not None and len(positions) >= _MANY
        return (self._source.select if are_scattered else self._source.excerpt)(located.ids), located

    def saved(self, held: Source | None, end: int) -> dict[str, Any]:
        order = {"key": self._order.key, "group": self._group, "blocks": derived(self._order.block_starts)}
        return {"examples": len(self._source), "source": self._source.fingerprint, **order}

    def restored(self, saved: Mapping[str, Any], held: Ints) -> Part:
        source = self._source
        if saved.get("examples") != len(source) or not recognises(saved, source):
            raise self._changed(
                f"has changed. It has {len(source):,} examples and the fingerprint {source.fingerprint}"
            )
        part = SourcePart(self.name, source, saved["key"], saved["group"])
        if part.saved(None, 0)["blocks"] != saved["blocks"]:
            raise self._changed("has the same examples, but stored in other blocks, which were shuffled as such")
        return part


class StreamPart(Part):
    """Read in order, and from its start again once it ends. What was read is held until it is forgotten."""

    def __init__(self, name: str, stream: Stream, starts: tuple[int, ...] = (0,)) -> None:
        self.name, self._stream, self._starts = name, stream, list(starts)  # where each pass so far has begun
        self._chunks: list[tuple[int, Source]] = []  # consecutive, each with its first position
        self._reading: tuple[Cursor, int] | None = None  # and its pass
        self._sample: Source | None = None
        self._digested: tuple[Source | None, str] = None, ""

    @property
    def sample(self) -> Source:
        if self._sample is None:
            self._chunks = [self._read(0)]
            self._sample = self._chunks[0][1]
        return self._sample

    def passes(self, positions: Ints) -> Ints:
        return np.searchsorted(self._starts, positions, side="right") - 1

    def _end(self) -> int:
        return self._chunks[-1][0] + len(self._chunks[-1][1])

    def _hold(self, first: int, end: int) -> None:
        _ = self.sample  # It settles the fields, wherever a run begins.
        if not self._chunks[0][0] <= first <= self._end():
            self._chunks = [self._read(first)]
        while self._end() < end:
            self._chunks.append(self._read(self._end()))

    def _read(self, position: int) -> tuple[int, Source]:
        """The chunk that holds `position`, replaying the stream up to it if need be."""
        turn = bisect_right(self._starts, position) - 1
        length = min(_CHUNK, self._stream.window)
        first = (position - self._starts[turn]) // length * length
        # Taken out meanwhile: an iterator that has raised may go on to claim that it is finished.
        reading, self._reading = self._reading, None
        is_usable = reading and reading[1] == turn and reading[0].position <= first
        cursor = reading[0] if reading and is_usable else self._stream.open(turn, Mark(0))
        examples = list(map(snapshot, islice(cursor, first - cursor.position, first - cursor.position + length)))
        if len(examples) < length and turn + 1 == len(self._starts) and cursor.position:
            self._starts.append(self._starts[turn] + cursor.position)
        if self._starts[turn] + first + len(examples) <= position:
            if bisect_right(self._starts, position) - 1 == turn or self._starts[turn + 1] < position:
                raise ValueError(
                    f"The stream of {self.name} ended after {cursor.position:,} examples, sooner than it must."
                )
            return self._read(position)
        options = self._stream.options
        with naming_by(np.arange(first, first + length)):
            like = self._sample and typed_fields(self._sample.schema.fields)
            source = open_sequence(examples, replace(options, like=like or None))
        self._reading = cursor, turn
        return self._starts[turn] + first, source

    def _held(self, positions: Ints) -> Source:
        if not len(positions):
            return self.sample[:0]
        self._hold(int(positions[0]), int(positions[-1]) + 1)
        firsts = [first for first, _ in self._chunks]
        chunks = self._chunks[bisect_right(firsts, positions[0]) - 1 : bisect_right(firsts, positions[-1])]
        return Concat([source for _, source in chunks]).select(positions - chunks[0][0])

    def sizes(self, positions: Ints) -> Ints:
        return self._held(positions).sizes_of(None)

    def examples(self, positions: Ints) -> tuple[Source, Located]:
        source, passes = self._held(positions), self.passes(positions)
        return source, Located(positions - np.array(self._starts)[passes], passes, positions)

    def forget_before(self, position: int) -> None:
        while len(self._chunks) > 1 and self._chunks[1][0] <= position:
            del self._chunks[0]

    def saved(self, held: Source | None, end: int) -> dict[str, Any]:
        if held and self._digested[0] is not held:
            self._digested = held, digest(held.sizes_of(None), *table_digests(held.columns_of(None)))
        starts = [start for start in self._starts if start < max(1, end)]
        return {"starts": starts, "held": self._digested[1] if held else None}

    def restored(self, saved: Mapping[str, Any], held: Ints) -> Part:
        if "starts" not in saved:
            raise self._changed("was no stream")
        part = StreamPart(self.name, self._stream, tuple(saved["starts"]))
        if self._sample is not None and part._starts == self._starts[: len(part._starts)]:
            part = self  # A generator cannot be opened twice.
        if saved.get("held") and part.saved(part._held(held), 0)["held"] != saved["held"]:
            raise self._changed("gives other examples than it did. A stream must give the same each time")
        return part
