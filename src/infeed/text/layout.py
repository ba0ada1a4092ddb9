"""What every layout of records does: replace some fields by token ids."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.readers.blocks import MAX_RECORD, TOO_LONG, RecordBlock, Values
from infeed.text.findings import Findings
from infeed.text.options import TextOptions
from infeed.text.tokenizer import Runs


def list_array(runs: Runs) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(runs[1], pa.int32()), pa.array(runs[0]))


def check_text(text: Any, what: str) -> None:
    if text is None:
        raise ValueError(f"{what} is null or missing. Fill it in, or remove the example")
    if not isinstance(text, str):
        raise ValueError(f"{what} is {text!r:.60}, not text. Mend or remove the example")
    if len(text) > MAX_RECORD:
        raise ValueError(f"{what} {TOO_LONG}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} holds half a character, {text[error.start]!r}. Remove it") from None


@dataclass
class Encoded:
    columns: dict[str, dict[str, Values]]  # the new ones, under the name of the column whose place they take
    findings: Findings = field(default_factory=Findings)
    rows: Ints | None = None  # the record of each example, unless there is one for each


@dataclass(frozen=True)
class Tokenised:
    block: RecordBlock
    findings: Findings
    records: RecordBlock  # what it was made from
    rows: Ints | None = None  # as in Encoded


class RecordLayout(ABC):
    """Replaces the fields `consumed` by token ids."""

    opening = closing = 0  # special tokens at the start and at the end of every example

    def __init__(self, options: TextOptions, consumed: list[str]) -> None:
        self._options, self._tokenizer, self.consumed = options, options.tokenizer, consumed
        self.separate: list[str] = []  # fields that must each have their own dimension

    def drafted(self, blocks: Iterator[RecordBlock]) -> Generator[tuple[RecordBlock, Any], None, None]:
        """Each block, with the result of whatever work on it threads cannot share."""
        for block in blocks:
            yield block, None

    @abstractmethod
    def _encode(self, block: RecordBlock, draft: Any) -> Encoded: ...

    def apply(self, block: RecordBlock, draft: Any) -> Tokenised:
        try:
            made = self._encode(block, draft)
        except Exception as error:
            if type(error) is not Exception:  # That is all that `tokenizers` raises.
                raise
            where = f"{block.place(0)}, or one of the {block.rows - 1:,} after it,"
            raise ValueError(f"{where} cannot be tokenised ({error}). Mend the text or the tokenizer.") from error
        columns: dict[str, Values] = {}
        for name, values in block.columns.items():
            if name not in self.consumed:
                columns[name] = values if made.rows is None else _taken(values, made.rows)
            columns |= made.columns.get(name, {})
        if (rows := made.rows) is None:
            return Tokenised(replace(block, columns=columns), made.findings, block)
        repeated = replace(block, columns=columns, rows=len(rows), place=lambda i: block.place(int(rows[i])))
        return Tokenised(repeated, made.findings, block, rows)


def _taken(values: Values, rows: Ints) -> Values:
    return [values[row] for row in rows.tolist()] if isinstance(values, list) else values.take(rows)
