"""CSV and TSV. The `csv` module splits the cells; here we find the header and the dialect."""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from infeed.readers.blocks import BLOCK_BYTES, MAX_RECORD, TOO_LONG, RecordBlock
from infeed.readers.cells import Parse, Spellings
from infeed.readers.find import File
from infeed.readers.findings import Findings
from infeed.readers.lines import Lines, note_carriage_returns, record_blocks, with_ids
from infeed.readers.names import plain_name
from infeed.store.dimensions import KIN
from infeed.store.schemas import MAX_FIELDS
from infeed.store.table import Record

_SAMPLE = 40  # rows among which the header is sought
_TOO_WIDE = f"has more than the limit of {MAX_FIELDS:,} different columns. Put such values in one column, as a list"
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_LIST_MARKS = str.maketrans("[],", "   ")


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    header: int = 0  # its line
    spaced: bool = False  # whether a space follows each delimiter


def _rows(lines: Lines, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """The rows from the header on that are not blank, each with its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    text = (line for line in lines if lines.number >= dialect.header)
    quote = '"' if dialect.quoted else None
    start = max(1, dialect.header)
    rows = csv.reader(text, delimiter=dialect.delimiter, quotechar=quote, skipinitialspace=dialect.spaced, strict=True)
    while True:
        try:
            if (row := next(rows, None)) is None:
                return
            if any(map(str.strip, row)):
                yield start, row
        except csv.Error as error:
            cause = (
                f"has broken quoting ({error}). Close the quote, and double the quotes inside a quoted cell; if the "
                "file is cut off, fetch it again"
            )
            # Over several lines, there is no telling how many records an open quote has swallowed.
            if "expected after" not in str(error) or not dialect.header < start == lines.number:
                raise lines.fault(TOO_LONG if "limit" in str(error) else cause, start) from None
            lines.reject("broken quoting", cause)
        start = lines.number + 1


def _find_header(opened: Callable[[], Lines], format: str, expected: Collection[str]) -> _Dialect:
    """The header is the first row that names an expected column; failing that, the first full row."""
    best, best_score = _Dialect(","), (False, False, False, 0)
    for delimiter in "\t,;|" if format == "tsv" else ",;\t|":
        sample: list[tuple[int, list[str]]] = []
        size = 0
        with suppress(ValueError):  # Another delimiter may do better. If none does, reading reports the fault.
            for line, row in islice(_rows(opened(), _Dialect(delimiter, quoted=delimiter != "\t")), _SAMPLE):
                sample.append((line, row[: MAX_FIELDS + 1]))
                if (size := size + len(row) + sum(map(len, row))) > 4 * BLOCK_BYTES and len(sample) > 1:
                    break
        if not sample:
            continue
        width = Counter(len(row) for _, row in reversed(sample)).most_common(1)[0][0]
        known = [(n, row) for n, row in sample if any(plain_name(cell.strip('"')) in expected for cell in row)]
        filled = [sum(bool(cell.strip()) for cell in row) for _, row in sample]
        full = [
            r for r, cells in zip(sample, filled, strict=True) if len(r[1]) == width and cells >= min(2, max(filled))
        ]
        line, row = (known or full or sample)[0]
        score = (True, bool(known), len(row) == width and width > 1, len(row))
        if score > best_score:
            spaced = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
            best, best_score = _Dialect(delimiter, header=line, spaced=spaced), score
    return best


class Sheet:
    """One file, whose header is sought among the `expected` names."""

    def __init__(self, file: File, expected: Collection[str], skipped: Findings | None = None) -> None:
        self._file, self._skipped = file, skipped
        self._dialect = _find_header(self._preview, file.format, expected)
        line, header = next(
            _rows(self._preview(), replace(self._dialect, quoted=self._dialect.delimiter != "\t")), (0, [])
        )
        if len(header) > MAX_FIELDS:
            raise Lines(file).fault(_TOO_WIDE, line)
        if self._dialect.delimiter == "\t":
            self._dialect = replace(self._dialect, quoted=self._has_quoting())

    def _preview(self) -> Lines:
        """For the readings before the last, which alone counts the bad records."""
        return Lines(self._file, self._skipped and Findings())

    def survey(self, spellings: Spellings, notes: Findings) -> None:
        """Read the file once, to note how the cells of each column are spelt."""
        lines = self._preview()
        record: Record = {}
        line = 0
        for line, _, record in self._records(lines):
            spellings.note(record, self._file, line, decimal_comma=self._dialect.delimiter == ";")
        if len(record) > 1 and _TOTAL.fullmatch(next(iter(record.values()))):
            notes.remark(
                "last row",
                f"{self._file}, line {line} looks like a row of totals, and is read as an example. If it is none, "
                "remove it.",
            )
        if len(record) == 1:  # With more columns, a row that is cut in two is an error.
            note_carriage_returns(notes, lines)

    def _has_quoting(self) -> bool:
        """Spreadsheets quote cells in TSV, but in most TSV a quote is a character like any other."""

        def faults(quoted: bool) -> float:
            """How many rows would be skipped."""
            try:
                lines = self._preview()
                widths = Counter(len(row) for _, row in _rows(lines, replace(self._dialect, quoted=quoted)))
            except ValueError:
                return math.inf
            odd = widths.total() - max(widths.values(), default=0) + (lines.skipped.left_out if lines.skipped else 0)
            return odd if self._skipped or not odd else math.inf

        opening = shows_quoting = False
        for line, row in _rows(self._preview(), replace(self._dialect, quoted=False)):
            for cell in row:
                if cell.startswith('"'):
                    opening = True
                    shows_quoting |= line == self._dialect.header or '""' in cell or (len(row) == 1 and cell[-1] != '"')
        if not opening or (if_quoted := faults(quoted=True)) == math.inf:
            return False
        return (shows_quoting and not if_quoted) or if_quoted < faults(quoted=False) + shows_quoting

    def _records(self, lines: Lines) -> Iterator[tuple[int, int, Record]]:
        rows = _rows(lines, self._dialect)
        line, header = next(rows, (0, []))
        if not lines.is_text("".join(header), line):
            raise lines.fault("is the header, and is not UTF-8 text. Save the file as UTF-8", line)
        names = [plain_name(cell) or f"unnamed_{i}" for i, cell in enumerate(header)]
        if len(set(names)) < len(names):
            raise lines.fault(f"is the header, and two columns share a name in {header}. Rename one", line)
        named = max((i + 1 for i, cell in enumerate(header) if cell.strip()), default=0)
        for number, row in rows:
            if len(row) < named or any(map(str.strip, row[len(names) :])):
                lines.reject(
                    "number of cells",
                    f"has {len(row)} cell(s), but the header on line {line} has {len(names)}. Quote cells that hold "
                    f"{self._dialect.delimiter!r} or a line break; if the file is cut off, fetch it again",
                    number,
                    is_cut=len(row) < named,
                )
                continue
            if lines.skipped and not lines.is_text("".join(row), number):
                continue
            row += [""] * (len(names) - len(row))
            if (size := sum(map(len, row))) > MAX_RECORD:
                raise lines.fault(TOO_LONG, number)
            yield number, size, dict(zip(names, row, strict=False))

    def blocks(self, types: Mapping[str, Parse], textual: Collection[str], ids: str) -> Iterator[RecordBlock]:
        """Columns in `textual` stay text, and the column `ids` holds lists."""
        lines = Lines(self._file, self._skipped)
        for block in record_blocks(lines, self._records(lines)):
            for name in list(block.columns):
                cells, kind = block.values(name), types.get(name, str)
                if name in textual:
                    continue
                if name.startswith("unnamed_") and name not in types:
                    del block.columns[name]
                elif name == ids or (name in KIN and kind is str and ids in block.columns):
                    block.columns[name] = [cell.translate(_LIST_MARKS) for cell in cells]
                    block = with_ids(block, name, block.place, self._skipped, least=0 if name == ids else -(2**31))
                    if not block.rows:
                        break
                elif kind is not str:
                    block.columns[name] = [kind(cell) if cell.strip() else None for cell in cells]
            yield block
