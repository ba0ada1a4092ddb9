"""Which tokens are targets, and how many of them a whole step has.

Ranks do not talk to each other, so each counts the other ranks' targets from the source, and checks that its own
come out as the others will have counted them.
"""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.collate.block import Block
from infeed.collate.fields import ATTENTION, place
from infeed.planning.layout import Placed
from infeed.sources.column import UNKNOWN
from infeed.sources.from_python import table_from_records
from infeed.sources.source import Source, Stored
from infeed.sources.table import Table

IGNORED = -100  # the label of a token that is no target

_CELLS_AT_ONCE = 1 << 22


class Parts(NamedTuple):
    """Part `i` is `kept[i]` tokens from `offsets[i]`, of example `ids[i]`, which has `whole[i]`."""

    ids: Ints
    offsets: Ints
    kept: Ints
    whole: Ints

    @classmethod
    def of(cls, ids: Ints, offsets: Ints | None, room: Ints, whole: Ints, closing: int) -> "Parts":
        """The `closing` tokens that truncation moves forward are left out: the text does not end there."""
        starts = np.zeros(len(ids), np.int64) if offsets is None else np.minimum(offsets[:, 0], whole)
        kept = np.minimum(room, whole - starts)
        if closing and offsets is None:
            kept = kept - closing * ((kept < whole) & (kept > closing))
        return cls(ids, starts, kept, whole)

    def take(self, chosen: Ints) -> "Parts":
        return Parts(*(column[chosen] for column in self))


class Runs(NamedTuple):
    """Run `j` is `lengths[j]` consecutive targets from `starts[j]` in part `parts[j]`. In order; may be empty."""

    parts: Ints
    starts: Ints
    lengths: Ints

    def counts(self, parts: int) -> Ints:
        return np.bincount(self.parts, self.lengths, parts).astype(np.int64)


@dataclass(frozen=True)
class Rule:
    """What makes a token a target.

    Args:
        dim: The dimension of the tokens.
        marks: Fields that must all mark it: the labels by not being -100, masks by not being 0.
        labels: The field of labels.
        spans: Whether, without labels, it must lie in a response or an assistant's turn.
        last: Whether only the last run of an example counts.
        context: Tokens at the start of a part that nothing predicts.
        closing: As `Tokens.closing`.
    """

    dim: str
    marks: tuple[str, ...]
    labels: str = "labels"
    spans: bool = False
    last: bool = False
    context: int = 0
    closing: int = 0

    def has_marks(self, fields: Container[str]) -> bool:
        return any(name in fields for name in self.marks)

    def runs(self, source: Source, table: Table | None, index: Ints, parts: Parts) -> Runs:
        """The targets of `parts`, which are the examples `index` of `table`."""
        marks = [name for name in self.marks if table is not None and name in table.fields]
        spans = source._tokens.targets if self.spans and source._tokens and self.labels not in marks else None
        if table is not None and marks:
            owners, starts, ends = self._marked(table, marks, spans, index, parts)
        elif spans is not None:
            owners, starts, ends = _spans(spans, parts.ids)
        else:
            owners, starts, ends = np.arange(len(parts.ids)), np.zeros_like(parts.whole), parts.whole
        if self.last:
            chosen = np.flatnonzero(ends > starts)
            chosen = chosen[np.diff(owners[chosen], append=-1) != 0]
            owners, starts, ends = owners[chosen], starts[chosen], ends[chosen]
        offsets, kept = parts.offsets[owners], parts.kept[owners]
        starts = np.minimum(np.maximum(starts - offsets, self.context), kept)
        return Runs(owners, starts, np.maximum(np.minimum(ends - offsets, kept) - starts, 0))

    def _marked(
        self, table: Table, marks: list[str], spans: Table | None, index: Ints, parts: Parts
    ) -> tuple[Ints, Ints, Ints]:
        """The part, start and end of each run that the fields mark."""
        skips, lengths = (np.zeros_like(parts.offsets), parts.whole) if self.last else (parts.offsets, parts.kept)
        bounds = starts_of(lengths)
        marked = np.ones(bounds[-1], bool)
        for name in marks:
            if table.fields[name].axes != (self.dim,):
                raise ValueError(
                    f"{name!r} must have one entry for each token. Put it in the tokens' dimension, "
                    f"dims={{{self.dim!r}: [..., {name!r}]}}, or leave it out with columns=."
                )
            whole = table.ragged(name, index)
            part = replace(whole, addresses=whole.addresses + skips * whole.cell_bytes, sizes=lengths[:, None])
            passes = concatenate(part)[0] != (IGNORED if name == self.labels else 0)
            marked &= passes
            if name == ATTENTION:  # A masked token predicts nothing.
                marked[1:] &= passes[:-1]
        if spans is not None:
            owners, *cuts = _spans(spans, parts.ids)
            starts, ends = (bounds[owners] + np.clip(cut - skips[owners], 0, lengths[owners]) for cut in cuts)
            depth = np.bincount(starts, minlength=len(marked) + 1) - np.bincount(ends, minlength=len(marked) + 1)
            marked &= np.cumsum(depth[:-1]) > 0
        opens, closes = marked.copy(), marked.copy()
        opens[1:] &= ~marked[:-1]
        closes[:-1] &= ~marked[1:]
        firsts, lasts = bounds[:-1][lengths > 0], bounds[1:][lengths > 0] - 1
        opens[firsts], closes[lasts] = marked[firsts], marked[lasts]
        starts, ends = np.flatnonzero(opens), np.flatnonzero(closes) + 1
        owners = np.searchsorted(bounds, starts, side="right") - 1
        shift = (skips - bounds[:-1])[owners]
        return owners, starts + shift, ends + shift

    def parts_of(self, block: Block) -> Parts:
        """The pieces of `block`, as they have turned out."""
        d, placed = block.table.dims.index(self.dim), block.placed
        return Parts.of(placed.ids, placed.offsets, placed.sizes[:, d], block.table.sizes[block.index, d], self.closing)

    def count(self, source: Source, d: int, ids: Ints, offsets: Ints | None, room: Ints, read: bool = False) -> Ints:
        """The targets of pieces before any transform. `d` is the tokens' column in the sizes.

        A source that is read on demand is taken to have its declared sizes and no marks, unless `read`.
        """
        whole = source._sizes[ids, d]
        if isinstance(source, Stored):
            measured = source._table.sizes[ids, d]
            whole = np.where(measured == UNKNOWN, whole, measured)
            read = self.has_marks(source._table.fields)
        parts = Parts.of(ids, offsets, room, whole, self.closing)
        if not read:
            return self.runs(source, None, ids, parts).counts(len(ids))
        known = _KNOWN.setdefault(source, {})
        if self not in known:
            known[self] = np.full(len(source), UNKNOWN, np.int32)
        uncut = parts.kept == whole
        counts = np.where(uncut, known[self][ids], UNKNOWN).astype(np.int64)
        missing = np.flatnonzero(counts == UNKNOWN)
        if isinstance(source, Stored):
            rounds = np.cumsum((whole if self.last else parts.kept)[missing]) // _CELLS_AT_ONCE
            for some in np.split(missing, np.flatnonzero(np.diff(rounds)) + 1) if len(missing) else ():
                runs = self.runs(source, source._table_for(ids[some]), ids[some], parts.take(some))
                counts[some] = runs.counts(len(some))
        else:
            for i in missing:
                one = slice(i, i + 1)
                counts[i] = self._read_and_count(source, ids[one], None if offsets is None else offsets[one], room[one])
        known[self][ids[uncut]] = counts[uncut]
        return counts

    def _read_and_count(self, source: Source, ids: Ints, offsets: Ints | None, room: Ints) -> int:
        with suppress(Exception):  # The rank that owns the example reports it, or makes filler of it.
            table = table_from_records([source._read(int(ids[0]))], replace(source._dimensions, names=None))
            parts = Parts.of(ids, offsets, room, table.sizes[:, table.dims.index(self.dim)], self.closing)
            return int(self.runs(source, table, np.zeros(1, np.int64), parts).lengths.sum())
        return 0

    def step_totals(self, block: Block, own: Ints, collate: str, read: bool = False) -> Ints:
        """[items]: the targets in each item's step, and at least 1. `own` is the count for each piece of `block`."""
        source, d = block.source, block.table.dims.index(self.dim)

        def expected(placed: Placed) -> Ints:
            return self.count(source, d, placed.ids, placed.offsets, placed.sizes[:, d], read)

        if block.steps.shards == block.joined:
            return np.maximum(np.bincount(block.items, own, len(block)).astype(np.int64), 1)
        if not (isinstance(source, Stored) and block.table is source._table):
            _check_counts(block, own, expected, collate)
        return np.maximum(block.step_sums(expected), 1)


# The targets of whole examples, for the rules that have to read marks to find them.
_KNOWN: WeakKeyDictionary[Source, dict[Rule, Ints]] = WeakKeyDictionary()


def _spans(table: Table, ids: Ints) -> tuple[Ints, Ints, Ints]:
    """The place in `ids`, start and end of each response or assistant's turn."""
    cuts, bounds = concatenate(table.ragged("spans", ids))
    return np.repeat(np.arange(len(ids)), np.diff(bounds) // 2), cuts[::2].astype(np.int64), cuts[1::2].astype(np.int64)


def _check_counts(block: Block, own: Ints, expected: Callable[[Placed], Ints], collate: str) -> None:
    counted = expected(block.placed)
    if (odd := own != counted).any():
        i = int(odd.argmax())
        raise ValueError(
            f"{place(block, i)} has {own[i]} targets, but the other shards of its step count on the {counted[i]} that "
            "the source shows, so num_items_in_batch would be wrong. Declare exact sizes and keep the number of "
            f"targets in a transform, or pass {collate}(count=False) and count the step's labels yourself, as "
            "infeed's Trainer does."
        )
