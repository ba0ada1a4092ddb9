"""Which tokens are targets, and how many of them a whole step has.

Ranks do not talk to each other, so each counts the other ranks' targets from the source, and checks that its own
come out as the others will have counted them.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.collate.bundle import Bundle
from infeed.collate.marks import IGNORED, Marks, Parts, Runs
from infeed.collate.truncation import between_media, kept_specials, tokenised_dims
from infeed.planning.layout import PlannedPieces
from infeed.sources.schema import End
from infeed.sources.source import Source
from infeed.store.dimensions import TARGETS
from infeed.store.errors import is_outage
from infeed.store.numbers import UNKNOWN
from infeed.store.table import Table
from infeed.store.unfolding import table_from_records

_CELLS_AT_ONCE = 1 << 22
_ANY_LENGTH = 1 << 31


@dataclass(frozen=True, kw_only=True)
class TargetRule:
    """What makes a token a target: here, a label that is not negative. For another rule, override `reads` and `runs`.

    Args:
        dim: The dimension of the tokens.
        labels: The field of labels.
        masks: Fields that rule a token out with a 0.
        weighed: Fields that may hold other numbers than 0 and 1, such as weights that the batch passes on.
        framed: Whether special tokens that truncation moves are no targets: the text does not start or end there.
        keeps_end: Whether truncation cuts the start off.
        has_end_token: Whether the end token that `load` appends by default stays.
    """

    dim: str
    labels: str = "labels"
    masks: tuple[str, ...] = ()
    weighed: tuple[str, ...] = ()
    framed: bool = False
    keeps_end: bool = False
    has_end_token: bool = True

    def reads(self, fields: Container[str]) -> list[str]:
        """Those of `fields` that bear on the targets."""
        return [name for name in (self.labels, *self.masks) if name in fields]

    def runs(self, marks: Marks) -> Runs:
        """The targets of some parts. All tokens are, if the labels are yet to be read or made."""
        if self.labels not in marks.table.fields:
            return Runs(np.arange(len(marks.table)), marks.parts.shifts, marks.parts.kept)
        return marks.runs(marks.passing(self.masks, self.weighed) & (marks.read(self.labels, IGNORED) >= 0))

    def counts(self, table: Table, parts: Parts | None = None) -> Ints:
        """The targets in `parts`, one of each example of `table`, or else in the whole examples."""
        parts = parts or Parts.uncut(table.along((self.dim,), table.sizes)[:, 0])
        return self.runs(Marks(table, self.dim, parts)).counts(len(table))

    def _parts(self, source: Source, table: Table, ids: Ints, offsets: Ints | None, room: Ints, whole: Ints) -> Parts:
        """Of pieces with `room` for so many tokens, whose examples `ids` are in `table` and have `whole` tokens."""
        room = between_media(table, room, whole, self.keeps_end) if source.schema.text.media else room
        starts = np.zeros(len(ids), np.int64) if offsets is None else np.minimum(offsets[:, 0], whole)
        kept, moved = np.minimum(room, whole - starts), np.zeros_like(starts)
        end: End = "opening" if self.keeps_end else "closing"
        if self.framed and getattr(source.schema.text, end) and offsets is None:
            cut = np.flatnonzero(kept < whole)
            moved[cut] = kept_specials(source, ids[cut], end)
            moved *= kept > moved
            kept -= moved
        return Parts(whole - kept, kept, whole, moved) if self.keeps_end else Parts(starts, kept, whole, 0 * moved)

    def _ends(self, source: Source, ids: Ints, whole: Ints) -> Ints:
        """How many of their `whole` tokens these examples have without an end token that is to be left out."""
        schema = source.schema
        if self.has_end_token or not schema.text.appended or (self.dim,) not in tokenised_dims(schema, schema.fields):
            return whole
        return np.asarray(np.maximum(whole - source.specials_of(ids, "appended"), 0))

    def marks_in(self, bundle: Bundle) -> Marks:
        """For the pieces of `bundle`, as they have turned out."""
        d, pieces = bundle.dims.index(self.dim), bundle.pieces
        offsets = None if self.dim in bundle.unplanned else pieces.offsets
        parts = self._parts(bundle.source, bundle.table, pieces.ids, offsets, pieces.sizes[:, d], bundle.ends[:, d])
        return Marks(bundle.table, self.dim, parts)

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
        parts = self._parts(source, table, ids, offsets, room, self._ends(source, ids, whole))
        if not schema.complete and any(name not in schema.fields for name in self.reads(fields)):
            return self._remembered(source, ids, parts, lambda some: self._read(source, ids, offsets, room, some))
        if set(self.reads(schema.fields)) <= {TARGETS}:
            return self.counts(table, parts)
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
        rounds = np.cumsum(parts.whole) // _CELLS_AT_ONCE
        each = np.split(np.arange(len(table)), np.flatnonzero(np.diff(rounds)) + 1)
        return np.concatenate([self.counts(table.select(some), parts.take(some)) for some in each])

    def _read(self, source: Source, ids: Ints, offsets: Ints | None, room: Ints, chosen: Ints) -> Ints:
        """The targets of the `chosen` pieces, by reading their examples. UNKNOWN for an example that is at fault."""
        counts, dimensions = np.full(len(chosen), UNKNOWN), replace(source.schema.dimensions, names=None)
        for at, one in enumerate(chosen[:, None]):
            try:
                table = table_from_records([source[ids[one][0]]], dimensions)
                whole = self._ends(source, ids[one], table.sizes[:, table.dims.index(self.dim)])
                offset = None if offsets is None else offsets[one]
                parts = self._parts(source, table, ids[one], offset, room[one], whole)
                counts[at] = self.counts(table, parts)[0]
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
