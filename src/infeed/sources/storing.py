"""A tokenised block as the table to store, without its bad examples if those are skipped."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.readers.blocks import RecordBlock
from infeed.readers.findings import Findings
from infeed.readers.sifting import sift
from infeed.sources.options import Options
from infeed.sources.usual import Usual, sample_of
from infeed.store.column import Measured
from infeed.store.from_arrow import measure
from infeed.store.json_text import is_json
from infeed.store.targets import SPANS
from infeed.text.layout import Tokenised
from infeed.text.tokenising import Tokenising


class Storable(NamedTuple):
    table: pa.Table
    where: str  # names the first example
    varies: dict[str, list[bool]] | None  # for each axis of each field, unless some may yet be unfolded
    findings: Findings
    is_one_to_one: bool  # whether each record gave one example


@dataclass(frozen=True)
class Storing:
    has_text: bool
    usual: Usual | None = None  # if bad examples are skipped

    @classmethod
    def of(cls, tokenising: Tokenising, options: Options) -> "Storing":
        plain = cls(options.text is not None)
        if not options.read.skips:
            return plain
        first = tokenising.first
        sample = _decoded(tokenising.convert.alone(first.take(sample_of(first.rows))).block)
        dimensions = options.declared(None)[0].apart(tokenising.separate).picking(None, lenient=True)
        return cls(
            plain.has_text, Usual.among(sample.rows, lambda rows: plain._measured(sample.take(rows))[1], dimensions)
        )

    def _measured(self, block: RecordBlock) -> tuple[pa.Table, dict[str, Measured]]:
        table = block.to_arrow()
        names = [name for name in table.column_names if not (self.has_text and name == SPANS)]
        return table, {name: measure(name, table[name], None, block.place) for name in names}

    def sound(self, made: Tokenised) -> tuple[RecordBlock, tuple[pa.Table, dict[str, Measured]] | None]:
        """The examples to keep and, if there are any, their table and its columns."""
        if not made.block.rows:
            return made.block, None
        if (usual := self.usual) is None:
            return made.block, self._measured(made.block)
        block = _decoded(made.block)

        def attempt(rows: Ints) -> tuple[pa.Table, dict[str, Measured]]:
            table, measured = self._measured(some := block.only(rows))
            usual.check(measured, some.rows, some.place)
            return table, measured

        rows, found = sift(attempt, block.rows, block.place, made.findings)
        return block.only(rows), found

    def __call__(self, made: Tokenised) -> Storable:
        block, found = self.sound(made)
        if found is None:
            return Storable(pa.table({}), "", {}, made.findings, False)
        varies = {name: [not isinstance(size, int) for size in shape] for name, (_, shape) in found[1].items()}
        is_nested = any(pa.types.is_struct(kind) or is_json(kind) for kind in found[0].schema.types)
        is_one_to_one = made.rows is None and block.rows == made.block.rows
        return Storable(found[0], block.place(0), None if is_nested else varies, made.findings, is_one_to_one)


def _decoded(block: RecordBlock) -> RecordBlock:
    """A column that is JSON text for the sake of a few odd values has a type again once those are gone."""
    names = [name for name, values in block.columns.items() if not isinstance(values, list) and is_json(values.type)]
    return replace(block, columns=block.columns | {name: block.values(name) for name in names})
