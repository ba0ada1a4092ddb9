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
from infeed.collate.fields import ATTENTION
from infeed.planning.layout import PlannedPieces
from infeed.sources.schema import End
from infeed.sources.source import Source
from infeed.store.dimensions import TARGETS
from infeed.store.numbers import UNKNOWN
from infeed.store.table import Table
from infeed.store.targets import Turns
from infeed.store.unfolding import table_from_records

IGNORED = -100  # the label of a token that is no target

_CELLS_AT_ONCE = 1 << 22
_ANY_LENGTH = 1 << 31


class Parts(NamedTuple):
    """Part `i` is `kept[i]` tokens from `offsets[i]` of an example that has `whole[i]`, after `shifts[i]` others."""

    offsets: Ints
    kept: Ints
    whole: Ints
    shifts: Ints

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
        turns: Whether, without labels, it must lie in a response or an assistant's turn.
        last: Whether only the last run of an example counts.
        context: Tokens at the start of a part that nothing predicts.
        framed: Whether special tokens that truncation moves are no targets: the text does not start or end there.
        keeps_end: Whether truncation cuts the start off.
    """

    dim: str
    marks: tuple[str, ...]
    labels: str = "labels"
    turns: bool = False
    last: bool = False
    context: int = 0
    framed: bool = False
    keeps_end: bool = False

    def _reads(self, fields: Container[str]) -> list[str]:
        """Those of `fields` that bear on the targets."""
        names = (*self.marks, TARGETS) if self.turns and self.labels not in fields else self.marks
        return [name for name in names if name in fields]

    def runs(self, table: Table, parts: Parts) -> Runs:
        """The targets of `parts`, one of each example of `table`."""
        marks = [name for name in self._reads(table.fields) if name != TARGETS]
        turns = _known_turns(table) if TARGETS in self._reads(table.fields) else None
        if marks:
            owners, starts, ends = self._marked(table, marks, turns, parts)
        elif turns is not None:
            owners, starts, ends = turns
        else:
            owners, starts, ends = np.arange(len(parts.whole)), np.zeros_like(parts.whole), parts.whole
        if self.last:
            chosen = np.flatnonzero(ends > starts)
            chosen = chosen[np.diff(owners[chosen], append=-1) != 0]
            owners, starts, ends = owners[chosen], starts[chosen], ends[chosen]
        offsets, kept = parts.offsets[owners], parts.kept[owners]
        starts = np.minimum(np.maximum(starts - offsets, self.context), kept)
        return Runs(owners, starts + parts.shifts[owners], np.maximum(np.minimum(ends - offsets, kept) - starts, 0))

    def _marked(self, table: Table, marks: list[str], turns: Turns | None, parts: Parts) -> tuple[Ints, Ints, Ints]:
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
            whole = table.ragged(name)
            part = replace(whole, addresses=whole.addresses + skips * whole.cell_bytes, sizes=lengths[:, None])
            passes = concatenate(part)[0] != (IGNORED if name == self.labels else 0)
            marked &= passes
            if name == ATTENTION:  # A masked token predicts nothing.
                marked[1:] &= passes[:-1]
        if turns is not None:
            owners, *cuts = turns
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

    def _parts(self, source: Source, ids: Ints, offsets: Ints | None, room: Ints, whole: Ints) -> Parts:
        starts = np.zeros(len(ids), np.int64) if offsets is None else np.minimum(offsets[:, 0], whole)
        kept, moved = np.minimum(room, whole - starts), np.zeros_like(starts)
        end: End = "opening" if self.keeps_end else "closing"
        if self.framed and getattr(source.schema.text, end) and offsets is None:
            cut = np.flatnonzero(kept < whole)
            moved[cut] = source.specials_of(ids[cut], end)
            moved *= kept > moved
            kept -= moved
        return Parts(whole - kept, kept, whole, moved) if self.keeps_end else Parts(starts, kept, whole, 0 * moved)

    def parts_of(self, block: Block) -> Parts:
        """The pieces of `block`, as they have turned out."""
        d, pieces = block.dims.index(self.dim), block.pieces
        offsets = None if self.dim in block.unplanned else pieces.offsets
        return self._parts(block.source, pieces.ids, offsets, pieces.sizes[:, d], block.whole[:, d])

    def count(
        self, source: Source, d: int, ids: Ints, offsets: Ints | None, room: Ints, fields: Container[str] = ()
    ) -> Ints:
        """The targets of pieces before any transform. `d` is the tokens' column in the sizes.

        Examples are read only if they have `fields` that bear on the targets and that are not held in columns.
        """
        table, schema = source.columns_of(ids), source.schema
        if self.dim in table.measured_dims:
            whole = table.along((self.dim,), table.sizes)[:, 0]
        else:
            sizes = source.sizes_of(ids)
            whole = sizes[:, d] if d < sizes.shape[1] else 0 * room  # Of an unplanned one, only reading tells.
        parts = self._parts(source, ids, offsets, room, whole)
        must_read = not schema.complete and any(name not in schema.fields for name in self._reads(fields))
        if not must_read and set(self._reads(schema.fields)) <= {TARGETS}:
            return self.runs(table, parts).counts(len(ids))
        known = _KNOWN.setdefault(source, {})
        if self not in known:
            known[self] = np.full(len(source), UNKNOWN, np.int32)
        uncut = parts.kept == whole
        counts = np.where(uncut, known[self][ids], UNKNOWN).astype(np.int64)
        missing = np.flatnonzero(counts == UNKNOWN)
        if must_read:
            for i in missing:
                one = slice(i, i + 1)
                counts[i] = self._read_and_count(source, ids[one], None if offsets is None else offsets[one], room[one])
        elif len(missing):
            rounds = np.cumsum((whole if self.last else parts.kept)[missing]) // _CELLS_AT_ONCE
            for some in np.split(missing, np.flatnonzero(np.diff(rounds)) + 1):
                counts[some] = self.runs(table.select(some), parts.take(some)).counts(len(some))
        known[self][ids[uncut]] = counts[uncut]
        return counts

    def _read_and_count(self, source: Source, ids: Ints, offsets: Ints | None, room: Ints) -> int:
        with suppress(Exception):  # The rank that owns the example reports it, or makes filler of it.
            table = table_from_records([source[ids[0]]], replace(source.schema.dimensions, names=None))
            parts = self._parts(source, ids, offsets, room, table.sizes[:, table.dims.index(self.dim)])
            return int(self.runs(table, parts).lengths.sum())
        return 0

    def step_totals(self, block: Block, own: Ints, collate: str, read: bool = False) -> Ints:
        """[items]: the targets in each item's step, and at least 1. `own` is the count for each piece of `block`.

        Unless they may be `read`, examples that are not held in columns are taken to be targets throughout.
        """
        d, is_unplanned = block.dims.index(self.dim), self.dim in block.unplanned
        fields = block.fields if read or is_unplanned else ()

        def expected(pieces: PlannedPieces) -> Ints:
            if is_unplanned:
                return self.count(block.source, d, pieces.ids, None, np.full(len(pieces.ids), _ANY_LENGTH), fields)
            return self.count(block.source, d, pieces.ids, pieces.offsets, pieces.sizes[:, d], fields)

        if block.is_whole_steps:
            return np.maximum(np.bincount(block.items, own, len(block)).astype(np.int64), 1)
        if not block.is_stored:
            _check_counts(block, own, expected, collate)
        return np.maximum(block.step_sums(expected), 1)


# The targets of whole examples, for the rules that have to read marks to find them.
_KNOWN: WeakKeyDictionary[Source, dict[Rule, Ints]] = WeakKeyDictionary()


def _known_turns(table: Table) -> Turns:
    turns = table.turns()
    if (lost := turns.starts < 0).any():
        owner, before, after = (int(column[lost.argmax()]) for column in turns)
        raise ValueError(
            f"{table.place(owner)} has {after} tokens after its transform and {~before} before, so it is no longer "
            f'known which are the response. Cut or extend {TARGETS!r} alike, return "labels" too, or pass '
            'train_on="all".'
        )
    return turns


def _check_counts(block: Block, own: Ints, expected: Callable[[PlannedPieces], Ints], collate: str) -> None:
    counted = expected(block.pieces)
    if (odd := own != counted).any():
        i = int(odd.argmax())
        raise ValueError(
            f"{block.place(i)} has {own[i]} targets, but the other shards of its step count on the {counted[i]} that "
            "the source shows, so num_items_in_batch would be wrong. Declare exact sizes and keep the number of "
            f"targets in a transform, or pass {collate}(count=False) and count the step's labels yourself, as "
            "infeed's Trainer does."
        )
