"""Which tokens are targets, and how many of them a whole step has.

Ranks do not talk to each other, so each counts the other ranks' targets from the source, and checks that its own
come out as the others will have counted them.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from infeed.arrays.kernels import address_of
from infeed.arrays.padding import CopyMap, Ragged, concatenate, pad
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.bundle import Bundle
from infeed.errors import BadExample
from infeed.planning.layout import PlannedPieces
from infeed.sources.schema import End
from infeed.sources.source import Source
from infeed.store.dimensions import TARGETS
from infeed.store.errors import is_outage
from infeed.store.numbers import UNKNOWN
from infeed.store.table import Table
from infeed.store.targets import Turns
from infeed.store.unfolding import table_from_records

ATTENTION = "attention_mask"
IGNORED = -100  # the label of a token that is no target

_CELLS_AT_ONCE = 1 << 22
_ANY_LENGTH = 1 << 31


class Parts(NamedTuple):
    """The tokens of some pieces. Part `i` is `kept[i]` tokens from `offsets[i]` of an example that has `whole[i]`.

    In its piece it comes after `shifts[i]` special tokens, which truncation has moved there.
    """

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
        """The targets in each of so many parts."""
        return np.bincount(self.parts, self.lengths, parts).astype(np.int64)

    def labels(self, values: Array, starts: Ints, shift: bool = False) -> Array:
        """The flat `values` in the runs and -100 elsewhere, given where each part `starts`.

        With `shift`, each label lies one place earlier, at the token that predicts it.
        """
        runs = Runs(*(column[self.lengths > 0] for column in self)) if shift else self
        at, lengths = starts[runs.parts] + runs.starts, runs.lengths[:, None]
        ragged = Ragged(address_of(values) + at * values.itemsize, lengths, (), values.dtype, values)
        return pad(ragged, CopyMap(len(values), at - shift, lengths, lengths), IGNORED)


@dataclass(frozen=True)
class TargetRule:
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
        else:  # All tokens are learnt.
            starts = np.minimum(parts.kept, self.context)
            return Runs(np.arange(len(starts)), starts + parts.shifts, parts.kept - starts)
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
            values = concatenate(table.ragged(name).parts(skips, lengths))[0]
            passes = values != (IGNORED if name == self.labels else 0)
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
        """Of pieces with `room` for so many tokens, whose examples `ids` have `whole` tokens."""
        starts = np.zeros(len(ids), np.int64) if offsets is None else np.minimum(offsets[:, 0], whole)
        kept, moved = np.minimum(room, whole - starts), np.zeros_like(starts)
        end: End = "opening" if self.keeps_end else "closing"
        if self.framed and getattr(source.schema.text, end) and offsets is None:
            cut = np.flatnonzero(kept < whole)
            moved[cut] = source.specials_of(ids[cut], end)
            moved *= kept > moved
            kept -= moved
        return Parts(whole - kept, kept, whole, moved) if self.keeps_end else Parts(starts, kept, whole, 0 * moved)

    def runs_in(self, bundle: Bundle) -> Runs:
        """The targets of the pieces of `bundle`, as they have turned out."""
        d, pieces = bundle.dims.index(self.dim), bundle.pieces
        offsets = None if self.dim in bundle.unplanned else pieces.offsets
        parts = self._parts(bundle.source, pieces.ids, offsets, pieces.sizes[:, d], bundle.whole[:, d])
        return self.runs(bundle.table, parts)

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
        if not schema.complete and any(name not in schema.fields for name in self._reads(fields)):
            return self._remembered(source, ids, parts, lambda some: self._read(source, ids, offsets, room, some))
        if set(self._reads(schema.fields)) <= {TARGETS}:
            return self.runs(table, parts).counts(len(ids))
        return self._remembered(source, ids, parts, lambda some: self._scan(table.select(some), parts.take(some)))

    def _remembered(self, source: Source, ids: Ints, parts: Parts, count: Callable[[Ints], Ints]) -> Ints:
        """The targets of `parts`. `count` is asked for those of them that are cut, or were never counted before."""
        known = _KNOWN.setdefault(source, {})
        if self not in known:
            known[self] = np.full(len(source), UNKNOWN, np.int32)
        uncut = parts.kept == parts.whole
        counts = np.where(uncut, known[self][ids], UNKNOWN).astype(np.int64)
        if len(missing := np.flatnonzero(counts == UNKNOWN)):
            counts[missing] = count(missing)
        known[self][ids[uncut]] = counts[uncut]
        return np.maximum(counts, 0)

    def _scan(self, table: Table, parts: Parts) -> Ints:
        """The targets that stored fields mark, counted in rounds so that the memory stays small."""
        rounds = np.cumsum(parts.whole if self.last else parts.kept) // _CELLS_AT_ONCE
        each = np.split(np.arange(len(table)), np.flatnonzero(np.diff(rounds)) + 1)
        return np.concatenate([self.runs(table.select(some), parts.take(some)).counts(len(some)) for some in each])

    def _read(self, source: Source, ids: Ints, offsets: Ints | None, room: Ints, chosen: Ints) -> Ints:
        """The targets of the `chosen` pieces, by reading their examples. UNKNOWN for an example that is at fault."""
        counts, dimensions = np.full(len(chosen), UNKNOWN), replace(source.schema.dimensions, names=None)
        for at, one in enumerate(chosen[:, None]):
            try:
                table = table_from_records([source[ids[one][0]]], dimensions)
                whole = table.sizes[:, table.dims.index(self.dim)]
                parts = self._parts(source, ids[one], None if offsets is None else offsets[one], room[one], whole)
                counts[at] = self.runs(table, parts).lengths.sum()
            except Exception as error:  # The rank that has the example reports it, or makes filler of it.
                if is_outage(error):
                    raise
        return counts

    def step_totals(self, bundle: Bundle, own: Ints, collate: str, read: bool = False) -> Ints:
        """[batches]: the targets in each batch's step, and at least 1. `own` is the count for each piece of `bundle`.

        Unless they may be `read`, examples that are not held in columns are taken to be targets throughout.
        """
        d, is_unplanned = bundle.dims.index(self.dim), self.dim in bundle.unplanned
        # Plain text and filler have no turns, where the other shards may.
        fields = {*bundle.fields, *[TARGETS] * bundle.has_targets} if read or is_unplanned else ()

        def expected(pieces: PlannedPieces) -> Ints:
            if is_unplanned:
                return self.count(bundle.source, d, pieces.ids, None, np.full(len(pieces.ids), _ANY_LENGTH), fields)
            return self.count(bundle.source, d, pieces.ids, pieces.offsets, pieces.sizes[:, d], fields)

        if bundle.is_whole_steps:
            return np.maximum(_sums(own, bundle.counts), 1)
        if not bundle.is_stored:
            _check_counts(bundle, own, expected(bundle.pieces), collate)
        return np.maximum(bundle.step_sums(expected), 1)


# The targets of whole examples, for the rules that have to read marks to find them.
_KNOWN: WeakKeyDictionary[Source, dict[TargetRule, Ints]] = WeakKeyDictionary()


def _sums(values: Ints, counts: Ints) -> Ints:
    """The totals of consecutive groups of `values`, which have `counts` members."""
    return np.diff(starts_of(values)[starts_of(counts)])


def _known_turns(table: Table) -> Turns:
    turns = table.turns()
    if (lost := turns.starts < 0).any():
        owner, before, after = (int(column[lost.argmax()]) for column in turns)
        raise BadExample(
            table.place(owner),
            "targets that do not fit the tokens",
            f"has {after} tokens after its transform and {~before} before, so it is no longer known which are the "
            "response",
            f'Cut or extend {TARGETS!r} alike, return "labels" too, or pass train_on="all".',
            joint=" ",
        )
    return turns


def _check_counts(bundle: Bundle, own: Ints, counted: Ints, collate: str) -> None:
    if (odd := own != counted).any():
        i = int(odd.argmax())
        raise bundle.bad_example(
            i,
            "another number of targets than the source shows",
            f"has {own[i]} targets, but the other shards of its step count on the {counted[i]} that the source shows, "
            "so num_items_in_batch would be wrong",
            f"Declare exact sizes and keep the number of targets in a transform, or pass {collate}(count=False) and "
            "count the step's labels yourself, as infeed's Trainer does.",
        )


def examples_in_step(bundle: Bundle) -> Ints:
    """[batches]: the pieces in each batch's step, and at least 1."""
    totals = bundle.counts if bundle.is_whole_steps else bundle.step_sums(lambda pieces: np.ones_like(pieces.ids))
    return np.maximum(totals.astype(np.int64), 1)


def loss_weights(bundle: Bundle, own: Ints, totals: Ints) -> dict[str, Sequence[Any]]:
    """The `totals` of each batch's step, and each shard's share of them. `own` is what each piece adds to them."""
    shards = _sums(own, bundle.pieces.counts).reshape(len(bundle), bundle.joined)
    return {"num_items_in_batch": list(totals), "loss_weight": list((shards / totals[:, None]).astype(np.float32))}
