"""Truncating tokenised text as its tokenizer would: special tokens stay, and a pair's longer text is cut first."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.ragged import Ragged
from infeed.arrays.runs import ranges
from infeed.arrays.types import Array, Ints
from infeed.collate.pairs import kept_of_pairs
from infeed.readers.names import SIDE_IDS
from infeed.sources.schema import End
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS
from infeed.store.table import Table


@dataclass(frozen=True)
class Framing:
    """Of `m` pieces of the examples `ids`, of which `lengths`, `[m, k]`, are kept. `table` has a row for each."""

    source: Source
    table: Table
    ids: Ints
    lengths: Ints
    keeps_end: bool

    @cached_property
    def _texts(self) -> set[tuple[str | int, ...]]:
        """The axes of the texts that were tokenised. Labels that are apart only by their lengths are the user's."""
        schema = self.source.schema
        names = {TOKENS, *schema.dimensions.separate} - {*SIDE_IDS, schema.objection and "labels"}
        return {field.ragged for name, field in self.table.fields.items() if name in names and field.dtype.kind in "iu"}

    def mend(self, flat: Array, name: str, starts: Ints, pieces: Ints) -> None:
        """`flat` has the field `name` of these `pieces`, each plainly cut, at their `starts`."""
        text, fields, axes = self.source.schema.text, self.table.fields, self.table.fields[name].ragged
        end: End = "opening" if self.keeps_end else "closing"
        has_specials = getattr(text, end) and axes in self._texts
        has_pairs = text.between and text.closing and TOKENS in fields and axes == fields[TOKENS].ragged
        if not (has_specials or has_pairs):
            return
        kept, whole = (self.table.along(axes, sizes)[:, 0] for sizes in (self.lengths, self.table.sizes))
        if not len(cut := pieces[kept[pieces] < whole[pieces]]):
            return
        table, starts, kept = self.table.select(cut), starts[cut], kept[cut]
        values = table.ragged(name)
        if has_specials:
            self._restore(flat, values, starts, kept, self.source.specials_of(self.ids[cut], end))
        if has_pairs:
            pairs, places = kept_of_pairs(table.ragged(TOKENS), kept, text, self.keeps_end)
            flat[ranges(starts[pairs], kept[pairs])] = concatenate(values)[0][places]

    def _restore(self, flat: Array, values: Ragged, starts: Ints, kept: Ints, counts: Ints) -> None:
        """Give each the `counts` special tokens that the whole one had where it was cut."""
        counts = np.where(kept > counts, counts, 0)
        skips, into = (0, 0) if self.keeps_end else (values.sizes[:, 0] - counts, kept - counts)
        specials = replace(values, addresses=values.addresses + skips * values.cell_bytes, sizes=counts[:, None])
        flat[ranges(starts + into, counts)] = concatenate(specials)[0]
