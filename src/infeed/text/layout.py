"""What every layout of records does: replace some fields by token ids."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.errors import BadExample
from infeed.readers.blocks import MAX_RECORD, RecordBlock, Values
from infeed.readers.findings import Findings
from infeed.readers.sifting import sift
from infeed.text.options import TextOptions
from infeed.text.tokenizer import Runs


def list_array(runs: Runs) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(runs[1], pa.int32()), pa.array(runs[0]))


def bad_record(block: RecordBlock, row: int, kind: str, cause: str, remedy: str, joint: str = ": ") -> BadExample:
    return BadExample(block.place(row), kind, cause, remedy, row, joint)


def check_text(block: RecordBlock, row: int, text: Any, what: str, joint: str = ": ") -> None:
    """Refuse a record whose `text` cannot be tokenised. `what` names the text in the message."""
    if text is None:
        kind = cause = f"{what} is null or missing"
        remedy = "Fill it in, or remove the example."
    elif not isinstance(text, str):
        kind, cause, remedy = f"{what} is not text", f"{what} is {text!r:.60}, not text", "Mend or remove the example."
    elif len(text) > MAX_RECORD:
        kind = cause = f"{what} is longer than the limit of {MAX_RECORD:,} characters"
        remedy = "Cut it into several records."
    else:
        try:
            text.encode()
            return
        except UnicodeEncodeError as error:
            kind, remedy = f"{what} holds half a character", "Remove it."
            cause = f"{kind}, {text[error.start]!r}"
    raise bad_record(block, row, kind, cause, remedy, joint)


@dataclass
class Encoded:
    columns: dict[str, dict[str, Values]]  # the new ones, under the name of the column whose place they take
    findings: Findings = field(default_factory=Findings)
    rows: Ints | None = None  # the record of each example, unless there is one for each


@dataclass(frozen=True)
class Tokenised:
    block: RecordBlock
    findings: Findings
    records: int  # how many it was made from
    rows: Ints | None = None  # as in Encoded


class RecordLayout(ABC):
    """Replaces the fields `consumed` by token ids."""

    opening = closing = 0  # special tokens at the start and at the end of every example
    between = 0  # and between its two texts
    ends_with_eos: bool | None = None

    def __init__(self, options: TextOptions, consumed: list[str]) -> None:
        self._options, self._tokenizer, self.consumed = options, options.tokenizer, consumed
        self.separate: list[str] = []  # fields that must each have their own dimension

    def drafted(self, blocks: Iterator[RecordBlock]) -> Generator[tuple[RecordBlock, Any], None, None]:
        """Each block, with the result of whatever work on it threads cannot share: lists by row, end to end."""
        for block in blocks:
            yield block, None

    @abstractmethod
    def _encode(self, block: RecordBlock, draft: Any) -> Encoded: ...

    def apply(self, block: RecordBlock, draft: Any, skips: bool = False) -> Tokenised:
        """If it `skips` bad records, no example may be left."""

        def attempt(rows: Ints) -> Tokenised:
            starts = range(0, len(draft or ()), block.rows)
            part = draft and [draft[start + row] for start in starts for row in rows.tolist()]
            return self._applied(block.only(rows, self.consumed), part)

        if not skips:
            return self._applied(block, draft)
        rows, made = sift(attempt, block.rows, block.place, findings := Findings())
        if made is None:
            return Tokenised(block.take(rows), findings, block.rows, rows)
        made.findings.add(findings)
        if len(rows) == block.rows:
            return made
        return replace(made, records=block.rows, rows=rows if made.rows is None else rows[made.rows])

    def _applied(self, block: RecordBlock, draft: Any) -> Tokenised:
        try:
            made = self._encode(block, draft)
        except Exception as error:
            if type(error) is not Exception:  # That is all that `tokenizers` raises.
                raise
            cause = f"or one of the {block.rows - 1:,} after it, " * (block.rows > 1) + f"cannot be tokenised ({error})"
            remedy, joint = "Mend the text or the tokenizer.", ", " if block.rows > 1 else " "
            raise bad_record(block, 0, "cannot be tokenised", cause, remedy, joint) from error
        others = replace(block, columns={n: v for n, v in block.columns.items() if n not in self.consumed})
        others = others if made.rows is None else others.take(made.rows, block.columns)
        columns: dict[str, Values] = {}
        for name in block.columns:
            if name in others.columns:
                columns[name] = others.columns[name]
            columns |= made.columns.get(name, {})
        for new in made.columns.values():
            for name in new.keys() & others.columns.keys():
                if (filled := np.flatnonzero([value is not None for value in others.values(name)])).size:
                    row = int(filled[0] if made.rows is None else made.rows[filled[0]])
                    cause = f"field {name!r} is one that tokenising makes"
                    remedy = "Remove it, or pick the fields to tokenise with columns= (--column)."
                    raise bad_record(block, row, cause, cause, remedy)
            columns |= new
        return Tokenised(replace(others, columns=columns), made.findings, block.rows, made.rows)
