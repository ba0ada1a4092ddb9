"""Truncating tokenised text as its tokenizer would: special tokens stay, and a pair's longer text is cut first."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from infeed.arrays.padding import Ragged, concatenate
from infeed.arrays.runs import ranges
from infeed.arrays.types import Array, Ints
from infeed.readers.records import SIDE_IDS
from infeed.sources.schema import End, Schema
from infeed.sources.source import Source
from infeed.store.dimensions import MEDIA, TOKENS
from infeed.store.table import Field, Table
from infeed.text.media.files import Medium, unpacked
from infeed.text.records import TextInfo


def tokenised_dims(schema: Schema, fields: Mapping[str, Field]) -> set[tuple[str | int, ...]]:
    """The axes of the texts that were tokenised. Labels that are apart only by their lengths are the user's."""
    names = {TOKENS, *schema.dimensions.separate} - {*SIDE_IDS, schema.objection and "labels"}
    return {field.ragged for name, field in fields.items() if name in names and field.dtype.kind in "iu"}


def kept_specials(source: Source, ids: Ints, end: End) -> Ints:
    """How many special tokens each example keeps where it is cut. One that `load` appended goes with the text."""
    counts = source.specials_of(ids, end)
    return counts - source.specials_of(ids, "appended") if end == "closing" and source.schema.text.appended else counts


def media_of(table: Table, with_content: bool = False) -> list[list[Medium]]:
    """Those of each example. Text that is mixed in has none."""
    media: list[list[Medium]] = [[] for _ in range(len(table))]
    if MEDIA in table.fields:
        present = np.flatnonzero(table.present(MEDIA))
        for example, field in zip(present.tolist(), table.select(present).objects(MEDIA)[0], strict=True):
            media[example] = unpacked(field, with_content)
    return media


def between_media(table: Table, room: Ints, whole: Ints, keeps_end: bool) -> Ints:
    """The `room` for each example's `whole` tokens, less the part of an image or a clip that it would cut through."""
    if MEDIA not in table.fields or not len(cut := np.flatnonzero(room < whole)):
        return room
    room = room.copy()
    for example, media in zip(cut.tolist(), media_of(table.select(cut)), strict=True):
        place = whole[example] - room[example] if keeps_end else room[example]
        for start, end in (medium.tokens for medium in media if medium.tokens[0] < place < medium.tokens[1]):
            room[example] = whole[example] - end if keeps_end else start
    return room


@dataclass(frozen=True)
class Truncation:
    """The `m` pieces of a bundle, some of which have lost their end, or with `keeps_end` their start.

    They are from the examples `ids`, for each of which `table` has a row. `lengths`, `[m, k]`, is how much is kept.
    """

    source: Source
    table: Table
    ids: Ints
    lengths: Ints
    keeps_end: bool

    def mend(self, flat: Array, name: str, starts: Ints, pieces: Ints) -> None:
        """`flat` has the field `name` of `pieces` at their `starts`, each simply cut. Make that a tokenizer's cut."""
        text, fields, axes = self.source.schema.text, self.table.fields, self.table.fields[name].ragged
        end: End = "opening" if self.keeps_end else "closing"
        has_specials = getattr(text, end) and axes in tokenised_dims(self.source.schema, fields)
        has_pairs = text.between and text.closing and TOKENS in fields and axes == fields[TOKENS].ragged
        if not (has_specials or has_pairs):
            return
        kept, whole = (self.table.along(axes, sizes)[:, 0] for sizes in (self.lengths, self.table.sizes))
        if not len(cut := pieces[kept[pieces] < whole[pieces]]):
            return
        table, starts, kept = self.table.select(cut), starts[cut], kept[cut]
        values = table.ragged(name)
        if has_specials:
            self._restore(flat, values, starts, kept, kept_specials(self.source, self.ids[cut], end))
        if has_pairs:
            pairs, places = _kept_of_pairs(table.ragged(TOKENS), kept, text, self.keeps_end)
            flat[ranges(starts[pairs], kept[pairs])] = concatenate(values)[0][places]

    def _restore(self, flat: Array, values: Ragged, starts: Ints, kept: Ints, counts: Ints) -> None:
        """Give each the `counts` special tokens that the whole one had where it was cut."""
        counts = np.where(kept > counts, counts, 0)
        if self.keeps_end:
            flat[ranges(starts, counts)] = concatenate(values.parts(np.zeros_like(counts), counts))[0]
        else:
            specials = values.parts(values.sizes[:, 0] - counts, counts)
            flat[ranges(starts + kept - counts, counts)] = concatenate(specials)[0]


def _kept_of_pairs(tokens: Ragged, lengths: Ints, text: TextInfo, keeps_end: bool) -> tuple[Ints, Ints]:
    """Which of these examples are pairs of texts, and the places of the `lengths` tokens that each of those keeps.

    Places count on through all the examples. The first text ends at the token that also closes the second.
    """
    ids, starts = concatenate(tokens)
    firsts, closings = starts[:-1] + text.opening, starts[1:] - text.closing
    separators = np.flatnonzero(ids == ids[closings].repeat(np.diff(starts)))
    seams = np.append(separators, len(ids))[np.searchsorted(separators, firsts)]
    room = lengths - text.opening - text.between - text.closing
    pairs = np.flatnonzero((seams + text.between <= closings) & (room > 0))
    firsts, seams, closings, room = firsts[pairs], seams[pairs], closings[pairs], room[pairs]
    seconds = seams + text.between
    first, second = seams - firsts, closings - seconds
    shorter = np.minimum(np.minimum(first, second), room // 2)
    of_first = np.where(first <= second, shorter, room - shorter)
    runs = [
        (firsts - text.opening, text.opening),
        (seams - of_first if keeps_end else firsts, of_first),
        (seams, text.between),
        (closings - (room - of_first) if keeps_end else seconds, room - of_first),
        (closings, text.closing),
    ]
    return pairs, ranges(*(np.stack(np.broadcast_arrays(*column), 1).ravel() for column in zip(*runs, strict=True)))
