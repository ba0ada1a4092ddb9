"""A task of converting data: reading one piece of it, tokenising that, and writing its part files. Any process can."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.readers.input import Input
from infeed.readers.records import Records
from infeed.readers.reporting import Findings, ProgressLine
from infeed.sources.as_input import SourceInput, with_exact
from infeed.sources.expected import ExpectedSchema, sample_of
from infeed.sources.options import Options
from infeed.store.arrow_types import is_json
from infeed.store.column import Measured
from infeed.store.exact import is_exact
from infeed.store.from_arrow import measure
from infeed.store.manifest import RECORDS, Json
from infeed.store.targets import SPANS
from infeed.store.writer import Target, Writer
from infeed.text.records import Tokenised
from infeed.text.tokenising import Seen, Tokenising

_TASK_BITS, _TABLE_BITS = 40, 16  # below the number of a task, and of one of its tables, in that of a record


class _Storable(NamedTuple):
    table: pa.Table
    where: str  # names the first example
    varies: dict[str, list[bool]] | None  # for each axis of each field, unless some may yet be unfolded
    findings: Findings
    records: Ints | None = None  # the record of each example, if some share one


@dataclass(frozen=True)
class _Storing:
    """Turns tokenised records into the table to store, without the bad examples if those are skipped."""

    has_text: bool
    exact: Mapping[str, pa.DataType]  # the fields that Arrow's own types would change
    expected: ExpectedSchema | None = None  # if bad examples are skipped

    @classmethod
    def of(cls, found: Input, tokenising: Tokenising, options: Options) -> "_Storing":
        plain = cls(options.text is not None, found.exact if isinstance(found, SourceInput) else {})
        if not options.read.skips:
            return plain
        first = tokenising.first
        sample = _decoded(tokenising.alone(first.take(sample_of(first.rows))).examples)
        dimensions = tokenising.dimensions(options.declared(None)[0]).picking(None, lenient=True)
        expected = ExpectedSchema.among(sample.rows, lambda rows: plain._measured(sample.take(rows))[1], dimensions)
        return replace(plain, expected=expected)

    def _measured(self, records: Records) -> tuple[pa.Table, dict[str, Measured]]:
        table = with_exact(records, self.exact).to_arrow()
        names = [name for name in table.column_names if not (self.has_text and name == SPANS)]
        return table, {name: measure(name, table[name], None, records.place) for name in names}

    def sound(self, made: Tokenised) -> tuple[Ints, tuple[pa.Table, dict[str, Measured]] | None]:
        """Which examples to keep and, if there are any, their table and its columns."""
        records = made.examples
        if not records.rows or (expected := self.expected) is None:
            return np.arange(records.rows), self._measured(records) if records.rows else None
        records = _decoded(records)
        return expected.sound(
            lambda some: self._measured(records.only(some)), records.rows, records.place, made.findings
        )

    def __call__(self, made: Tokenised) -> _Storable:
        kept, found = self.sound(made)
        if found is None:
            return _Storable(pa.table({}), "", {}, made.findings)
        table, measured = found
        varies = {name: [not isinstance(size, int) for size in shape] for name, (_, shape) in measured.items()}
        is_nested = any(pa.types.is_struct(kind) or is_json(kind) or is_exact(kind) for kind in table.schema.types)
        rows = kept if made.rows is None else made.rows[kept]
        shared = rows if (rows[1:] == rows[:-1]).any() and RECORDS not in table.column_names else None
        return _Storable(table, made.examples.place(int(kept[0])), None if is_nested else varies, made.findings, shared)


def _decoded(records: Records) -> Records:
    """A column that is JSON text for the sake of a few odd values has a type again once those are gone."""
    names = [name for name, values in records.columns.items() if not isinstance(values, list) and is_json(values.type)]
    return replace(records, columns=records.columns | {name: records.values(name) for name in names})


class Task(NamedTuple):
    number: int  # which its files are named after
    key: str  # of its piece and the options
    piece: Input
    is_first: bool


class Done(NamedTuple):
    """What a task has written, and what it showed."""

    shards: list[Json]  # as a `Writer` has them
    yields: list[int]  # how many examples each table of records gave
    findings: Findings
    seen: Seen
    starts: list[str | None]  # of the piece


class Progress:
    """Of so many `tasks`, which are finished in turn."""

    def __init__(self, line: ProgressLine, tasks: int) -> None:
        self._line, self._tasks, self._finished, self._examples = line, tasks, 0, 0

    def tell(self, examples: int, share: float) -> None:
        """Of the first task that is not finished."""
        self._line.update(self._examples + examples, (self._finished + share) / self._tasks)

    def finish(self, examples: int) -> None:
        self._finished, self._examples = self._finished + 1, self._examples + examples
        self.tell(0, 0)


class Converter:
    """What the first records of the data settle for all its tasks. A copy in another process does them in the same way.

    Attributes:
        progress: Is told how far a task in this process has come.
    """

    def __init__(self, found: Input, options: Options) -> None:
        self.tokenising = Tokenising(found.read(), found.name, options.text, found.aligned, options.read.skips)
        self.storing = _Storing.of(found, self.tokenising, options)
        self._dimensions = None if isinstance(found, SourceInput) else options.declared(None)[0]
        self._begun: Input | None = found
        self.progress: Progress | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_begun": None, "progress": None}

    @property
    def key(self) -> str:
        return self.tokenising.key() + (self.storing.expected.key if self.storing.expected else "")

    def write(self, target: Target, task: Task) -> Done:
        """Do what is left of the task."""
        with Writer(target, task.number, task.key) as writer:
            if "starts" not in writer.progress:
                self._go_on(task, writer)
        done = writer.progress
        return Done(writer.shards, done["yields"], Findings(**done["findings"]), Seen(**done["seen"]), done["starts"])

    def _go_on(self, task: Task, writer: Writer) -> None:
        piece, tokenising, before = task.piece, self.tokenising, writer.progress
        yields, noted, seen = (
            before.get("yields", []),
            Findings(**before.get("findings", {})),
            Seen(**before.get("seen", {})),
        )
        parts = tokenising.parts if piece is self._begun else tokenising.with_paths(piece.read())
        self._begun, examples = None, sum(yields)
        with closing(tokenising.each(parts, self.storing, seen, len(yields))) as results:
            for stored, _, done in results:
                if len(table := stored.table):
                    # Data without a dimension is refused at its first table, and not after all the work.
                    if self._dimensions and task.is_first and stored.varies is not None and not examples:
                        self._dimensions.bind(stored.varies)
                    if stored.records is not None:
                        first = (task.number << _TASK_BITS) + (len(yields) << _TABLE_BITS)
                        table = table.append_column(RECORDS, [first + stored.records.astype(np.int64)])
                    writer.add(table, stored.where)
                yields.append(len(table))
                examples += len(table)
                noted.add(stored.findings)
                progress = {"yields": yields, "findings": vars(noted), "seen": vars(seen)}
                writer.checkpoint(progress, may_close=not piece.is_span)
                if self.progress:
                    self.progress.tell(examples, done)
        (findings := piece.findings).add(noted)
        writer.finish({"yields": yields, "findings": vars(findings), "seen": vars(seen), "starts": piece.starts})
