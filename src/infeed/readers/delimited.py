"""CSV and TSV: finding the header and the delimiter, and telling columns of numbers from columns of text."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from infeed.readers.input import File, Format, Reading
from infeed.readers.lines import FENCE, FENCED, Lines, is_utf8, with_ids
from infeed.readers.records import BYTES_AT_ONCE, KNOWN_NAMES, MAX_RECORD, TEXT_NAMES, TOO_LONG, Records, plain_name
from infeed.readers.reporting import Findings
from infeed.store.arrow_types import MAX_FIELDS
from infeed.store.dimensions import KIN, TOKENS
from infeed.store.table import Record
from infeed.store.urls import Location

SHEETS = ("csv", "tsv")  # the names of these formats

_Parse: TypeAlias = Callable[[str], Any]

_TOP = 41  # The header and the row below it are among the first so many rows.
_PLAINLY_TEXT = 100  # words more than numbers
_EXACT = 2**53  # Below this, a float holds every whole number.
_TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|sum)( ?\(.*\))? ?:?|(gesamt|summe|suma|somme|totale|totaal|итого|合计|合計) ?:?",
    re.IGNORECASE,
)
_LIST_MARKS = str.maketrans("[],", "   ")
_ALWAYS_NUMBERS = KIN | {"label"}

# Numbers as programs write them. "007" and "+44" are names, and so is a run of digits too long for int64.
_WHOLE = "(?:0|[1-9][0-9]{0,17})"
_GROUPED = r"[1-9][0-9]{0,2}(?:[,.'\s][0-9]{3})+(?:[.,][0-9]+)?"
_UNSIGNED = rf"(?:{_GROUPED}|{_WHOLE}(?:[.,][0-9]+)?)"
_SIGN = "[%$€£¥]"
_SPELLING = re.compile(
    rf"(?P<whole>-?{_WHOLE})"
    rf"|(?P<point>-?{_WHOLE}(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?|[eE][-+][0-9]+)|[-+]?\.[0-9]+|\+{_WHOLE}\.[0-9]+)"
    r"|(?P<comma_or_thousands>-?[1-9][0-9]{0,2},[0-9]{3})"
    rf"|(?P<comma>-?{_WHOLE},[0-9]+)"
    rf"|(?P<local>[-\u2212]?{_UNSIGNED}-?|\({_UNSIGNED}\))"
    r"|(?P<special>(?i:[-+]?(?:nan|inf|infinity)))"
    r"|(?P<missing>(?i:n/?a|n\.a\.|null|none|nil|<na>|\\N|[-\u2013\u2014?.]+|#[a-z/0]+[!?]?))"
    rf"|(?P<amount>-?{_SIGN}\s?-?{_UNSIGNED}|-?{_UNSIGNED}\s?{_SIGN})"
    r"|(?P<name>\+?[0-9]+)"
)
# With a mark between the thousands that cannot be the decimal one, as in "1.234,5" and "1 234".
_PLAINLY_GROUPED = re.compile(
    r"-?[0-9]{1,3}(?=(?P<mark>.))(?:(?:['\s][0-9]{3})+(?:[.,][0-9]+)?|(?:,[0-9]{3})+\.[0-9]+|(?:\.[0-9]{3})+,[0-9]+)"
)
_UNCLEAR = ("local", "comma_or_thousands", "comma")  # numbers that can be read in more than one way
_NUMBERS = ("whole", "point", *_UNCLEAR)
_WORDS = ("text", "amount", "list")


def _spelling(cell: str) -> str:
    return str(match.lastgroup) if (match := _SPELLING.fullmatch(cell)) else "text"


def _fraction(cell: str) -> float:
    """With a decimal point or comma. A whole number that a float would round stays whole."""
    number = float(cell.replace(",", "."))
    return int(cell) if abs(number) >= _EXACT and _spelling(cell.strip()) == "whole" else number


def as_number(text: str) -> float | None:
    """What a text means where one number is asked for. None if it is no number, or is one like "1,234"."""
    spelling = _spelling(text := text.strip())
    if spelling == "local" and (grouped := _PLAINLY_GROUPED.fullmatch(text)):
        return as_number(text.replace(grouped["mark"], "").replace(",", "."))
    return int(text) if spelling == "whole" else _fraction(text) if spelling in ("point", "comma") else None


def as_numbers(values: list[Any]) -> list[Any]:
    """With `as_number` of each text. "1,250" is a fraction too, if others show that the comma is the decimal mark."""
    spellings = {_spelling(value.strip()) for value in values if isinstance(value, str)}
    has_commas = "comma" in spellings and "point" not in spellings

    def number(text: str) -> float | None:
        return _fraction(text) if has_commas and _spelling(text.strip()) == "comma_or_thousands" else as_number(text)

    return [number(value) if isinstance(value, str) else value for value in values]


def _has_number(cells: list[str]) -> bool:
    return any(_spelling(cell.strip()) in _NUMBERS for cell in cells)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    header: int = 0  # its line
    spaced: bool = False  # whether a space follows each delimiter


class _Row(NamedTuple):
    line: int  # its first
    cells: list[str]


def _rows(lines: Lines, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """The rows from the header on that are not blank, each with its first line."""
    start, size, is_over = max(1, dialect.header), 0, False

    def text() -> Iterator[str]:
        nonlocal size, is_over
        for line in lines:
            if lines.number >= dialect.header:
                if (size := size + len(line)) > MAX_RECORD:
                    raise lines.fault(TOO_LONG, line=start)
                yield line
        is_over = True

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    quote = '"' if dialect.quoted else None
    rows = csv.reader(
        text(), delimiter=dialect.delimiter, quotechar=quote, skipinitialspace=dialect.spaced, strict=True
    )
    while True:
        try:
            if (row := next(rows, None)) is None:
                return
            if any(map(str.strip, row)):
                yield start, row
        except csv.Error as error:
            cause = f"has broken quoting ({error})"
            remedy = (
                "Close the quote, and double the quotes inside a quoted cell; if the file is cut off, fetch it again."
            )
            # Over several lines, there is no telling how many records an open quote has swallowed.
            if is_over or not dialect.header < start == lines.number:
                raise lines.fault(cause, remedy, start) from None
            lines.reject("broken quoting", cause, remedy)
        start, size = lines.number + 1, 0


def _top_rows(file: File, delimiter: str) -> list[_Row]:
    found, size = [], 0
    with suppress(ValueError):  # Another delimiter may do better. If none does, reading reports the fault.
        for line, row in islice(_rows(Lines(file, Findings()), _Dialect(delimiter, delimiter != "\t")), _TOP):
            found.append(_Row(line, row[: MAX_FIELDS + 1]))
            if (size := size + len(row) + sum(map(len, row))) > 4 * BYTES_AT_ONCE and len(found) > 1:
                break
    return found


def _header_among(rows: list[_Row], expected: Collection[str]) -> tuple[_Row, bool, int]:
    """The header; whether it names an expected column; and how many rows of several columns it heads.

    It is the first row that names an expected column, unless that is a row of data, with numbers. Failing that, it is
    the first row of a table, which is several filled rows of one width: of the longest with names above numbers, or
    else of the first.
    """
    tables = defaultdict[int, list[_Row]](list)
    for row in rows:
        if len(row.cells) in tables or sum(bool(cell.strip()) for cell in row.cells) > 1:
            tables[len(row.cells)].append(row)
    for row in rows:
        table = tables.get(len(row.cells), [row])
        is_data = table[0].line < row.line and not _has_number(table[0].cells) and _has_number(row.cells)
        if not is_data and any(plain_name(cell.strip('"')) in expected for cell in row.cells):
            return row, True, sum(below.line > row.line for below in table)
    whole = [table for table in tables.values() if len(table) > 1]
    numeric = [one for one in whole if not _has_number(one[0].cells) and any(_has_number(row.cells) for row in one)]
    header, *below = max(numeric or whole[:1] or [rows[:1]], key=len)
    return header, False, len(below)


def _find_dialect(file: File, expected: Collection[str]) -> _Dialect:
    """The delimiter is the one whose header names an expected column, then heads most rows, then is widest."""
    best, best_score = _Dialect(","), (False, 0, 0)
    for delimiter in "\t,;|" if file.format == "tsv" else ",;\t|":
        if rows := _top_rows(file, delimiter):
            (line, cells), is_named, height = _header_among(rows, expected)
            for fence in (row for row in rows if row.line <= line and FENCE.match(row.cells[0])):
                raise Lines(file).fault(*FENCED, fence.line)
            if (score := (is_named, height, len(cells))) > best_score:
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                best, best_score = _Dialect(delimiter, header=line, spaced=spaced), score
    return replace(best, quoted=_has_quoting(file, best)) if best.delimiter == "\t" else best


def _has_quoting(file: File, dialect: _Dialect) -> bool:
    """Spreadsheets quote cells in TSV, but in most TSV a quote is a character like any other.

    A file has quoting if that spoils no row, and either mends one or shows in the header or in a doubled quote.
    """

    def rows(quoted: bool, skipped: Findings) -> Iterator[tuple[int, list[str]]]:
        return _rows(Lines(file, skipped), replace(dialect, quoted=quoted))

    opens = shows = False
    width, spoilt = 0, set[int]()  # the lines that are not a whole row without quoting
    for line, row in rows(False, Findings()):
        if len(row) != (width := width or len(row)):
            spoilt.add(line)
        for cell in row:
            if cell.startswith('"'):
                opens = True
                shows |= line == dialect.header or '""' in cell or (len(row) == 1 and cell[-1] != '"')
    if not opens:
        return False
    broken = Findings()
    try:
        widths = ((line, len(row)) for line, row in rows(True, broken))
        width = next(widths)[1]
        still = {line for line, cells in widths if cells != width}
    except ValueError:
        return False
    faults = len(still) + broken.left_out
    return still <= spoilt and (faults < len(spoilt) or (shows and faults == len(spoilt)))


class _Sheet:
    """One file, whose header is sought among the `expected` names."""

    def __init__(self, file: File, expected: Collection[str]) -> None:
        self.file, self.dialect = file, _find_dialect(file, expected)

    def records(self, lines: Lines) -> Iterator[tuple[int, int, Record]]:
        """The cells of each example as text, with its line and size."""
        held = None  # The last row waits, since it may be one of totals.
        for found in self._rows(lines):
            if held:
                yield held
            held = found
        if held and not _are_totals(list(held[2].values())):
            yield held
        elif held:
            remedy = "Remove it; if it is an example, move it up from the end of the file."
            lines.reject("totals", "looks like a row of totals", remedy, held[0])

    def _rows(self, lines: Lines) -> Iterator[tuple[int, int, Record]]:
        rows = _rows(lines, self.dialect)
        line, header = next(rows, (0, []))
        if len(header) > MAX_FIELDS:
            cause = f"has more than the limit of {MAX_FIELDS:,} different columns"
            raise lines.fault(cause, "Put such values in one column, as a list.", line)
        if not is_utf8("".join(header)):
            raise lines.fault("is not UTF-8 text", "Save the file as UTF-8.", line)
        names = [plain_name(cell) or f"unnamed_{i}" for i, cell in enumerate(header)]
        if len(set(names)) < len(names):
            raise lines.fault(f"is the header, and two columns share a name in {header}", "Rename one.", line)
        named = max((i + 1 for i, cell in enumerate(header) if cell.strip()), default=0)
        words, longest = list(map(plain_name, header[:named])), 2 * max(map(len, header), default=0)
        for number, row in rows:
            # Files that were joined repeat their header. In a single column, the same word may well be an example.
            if named > 1 and len(row[0]) <= longest and plain_name(row[0]) in words:
                if (found := list(map(plain_name, row[:named]))) == words:
                    continue
                if sorted(found) == sorted(words):
                    cause = f"is a header whose columns are in another order than on line {line}"
                    raise lines.fault(cause, "Save the rows from there on as a file of their own.", number)
            if len(row) < named or any(map(str.strip, row[len(names) :])):
                cause = f"has {len(row)} cell(s), but the header on line {line} has {len(names)}"
                remedy = (
                    f"Quote cells that hold {self.dialect.delimiter!r} or a line break; if the file is cut off, fetch "
                    "it again."
                )
                lines.reject("number of cells", cause, remedy, number, is_cut=len(row) < named)
            elif lines.is_text(text := "".join(row), number):
                row += [""] * (len(names) - len(row))
                yield number, len(text), dict(zip(names, row, strict=False))

    def cells(self, skipped: Findings | None = None) -> Iterator[Records]:
        lines = Lines(self.file, skipped)
        for held, numbers in lines.gathered(self.records(lines)):
            yield Records.of(held, lines.place(numbers), lines.done)


def _are_totals(cells: list[str]) -> bool:
    """Whether a row has the word "Total", then numbers, and no other word."""
    first, *rest = [cell.strip() for cell in cells if cell.strip()]
    return bool(_TOTAL.fullmatch(first) and rest) and all(_spelling(cell) != "text" for cell in rest)


def text_cells(path: Location, format: str, expected: Collection[str]) -> Iterator[Records]:
    """The records of a file in one of the `SHEETS` formats, with every cell as text."""
    return _Sheet(File(path, format), expected).cells()


class _Column:
    """How the cells of one column are spelt, over all files."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, tuple[File, int, str]] = {}  # the first cell of each spelling

    def count(self, *spellings: str) -> int:
        return sum(self.counts[spelling] for spelling in spellings)

    def is_plainly_text(self) -> bool:
        """One word makes a column text. Its further cells are looked at only to tell whether to warn of that."""
        return self.counts["text"] > _PLAINLY_TEXT + self.count(*_NUMBERS, "amount", "list")

    def _first(self, name: str, *spellings: str) -> str:
        file, line, cell = next(self.firsts[spelling] for spelling in spellings if spelling in self.firsts)
        return f"{file}, line {line}: column {name!r} has {cell!r:.40}"

    def parser(self, name: str, is_numeric: bool, reading: Reading) -> _Parse:
        """A column is numeric if it has a number and no word, and else it is text, as it was written.

        In a column that `is_numeric` by its name, a word is a fault of its own row instead.
        """
        numbers, words, findings = self.count(*_NUMBERS), self.count(*_WORDS), reading.findings
        if self.count("name"):
            return str
        if self.count("list") or not numbers or (words and not is_numeric):
            # Only the warning goes by a share, so that a title such as 1984 does not bring one.
            if words > 0 and self.count("text") <= numbers + self.count("amount", "list"):
                is_list = "list" in self.firsts
                which = "may be a list or a number with a decimal comma" if is_list else "is not a plain number"
                remedy = "It is read as text. If it holds numbers, write them as in -1234.5."
                findings.remark(name, f"{self._first(name, 'list', *_WORDS)}, which {which}. {remedy}")
            return str
        parse: _Parse = _fraction if self.count("point", "special") else int
        unclear: tuple[str, ...] = _UNCLEAR
        if self.count("comma") and not self.count("point"):
            parse, unclear = _fraction, ("local",)
        if self.count(*unclear):
            told = f"{self._first(name, *unclear)}, a number that can be read in more than one way"
            remedy = "Write numbers as in -1234.5, or leave the column out with columns= (--column)."
            if reading.picked or name in KIN:
                raise ValueError(f"{told}. {remedy}")
            findings.remark(name, f"{told}, so it stays text. {remedy}")
        odd = (*_WORDS, *unclear)
        return partial(_among_numbers, parse, odd) if self.count("missing", *odd) else parse


def _among_numbers(parse: _Parse, odd: tuple[str, ...], cell: str) -> Any:
    """A mark for a missing value is None, and an `odd` spelling stays as it is: a fault for the batch that needs it."""
    spelling = _spelling(cell.strip())
    return None if spelling == "missing" else cell if spelling in odd else parse(cell)


class _Survey:
    """A first pass over all the sheets, which settles the type of each column."""

    def __init__(self, reading: Reading) -> None:
        expected = reading.picked or reading.tokenised or KNOWN_NAMES
        self.sheets = {file: _Sheet(file, expected) for file in reading.files if file.format in SHEETS}
        texts = TEXT_NAMES if reading.options.has_tokenizer else ["text"]
        self.texts = reading.tokenised.union(map(reading.stored_name, texts))  # which stay text, whatever they hold
        numeric = _ALWAYS_NUMBERS.intersection(reading.options.columns or _ALWAYS_NUMBERS)
        self.numeric = set(map(reading.stored_name, numeric))  # by the names that they will have
        self.columns = defaultdict[str, _Column](_Column)  # the others, unless they are blank throughout
        for sheet in self.sheets.values():
            self._look_at(sheet, reading)
        self.ids = reading.stored_name(TOKENS)
        self.lists = {self.ids}  # the columns whose cells hold lists of whole numbers
        if self.ids in self.columns:
            beside = KIN.intersection(self.columns)
            self.lists.update(name for name in beside if self.columns[name].firsts.keys() - {"whole", "point"})
        self.parsers = {
            name: column.parser(name, name in self.numeric, reading)
            for name, column in self.columns.items()
            if name not in self.lists and (name in reading.picked or not reading.picked)
        }

    def _look_at(self, sheet: _Sheet, reading: Reading) -> None:
        lines = Lines(sheet.file, reading.skipped and Findings())  # The second pass counts the bad records.
        settled = set(self.texts)
        comma = "comma" if sheet.dialect.delimiter == ";" else "list"
        record: Record = {}
        for line, _, record in sheet.records(lines):
            for name, cell in record.items():
                if name not in settled and (cell := cell.strip()):
                    column = self.columns[name]
                    spelling = comma if (spelling := _spelling(cell)) == "comma" else spelling
                    if spelling not in column.firsts:
                        column.firsts[spelling] = sheet.file, line, cell
                    column.counts[spelling] += 1
                    if spelling == "text" and name not in self.numeric and column.is_plainly_text():
                        settled.add(name)
        if len(record) == 1:  # With more columns, a row that is cut in two is an error.
            lines.note_carriage_returns(reading.findings)


def _read_sheet(file: File, reading: Reading) -> Iterator[Records]:
    survey = reading.once(_Survey)
    for records in survey.sheets[file].cells(reading.skipped):
        for name in [name for name in records.columns if name not in survey.texts]:
            cells, parse = records.values(name), survey.parsers.get(name, str)
            if name.startswith("unnamed_") and name not in survey.parsers:
                del records.columns[name]
            elif name == survey.ids or (name in KIN and parse is str and survey.ids in records.columns):
                records.columns[name] = [cell.translate(_LIST_MARKS) for cell in cells]
                least = 0 if name == survey.ids else -(2**31)
                if not (records := with_ids(records, name, records.place, reading.skipped, least)[0]).rows:
                    break
            elif parse is not str:
                records.columns[name] = [parse(cell) if cell.strip() else None for cell in cells]
        yield records


CSV = Format((".csv",), _read_sheet, is_surveyed=True)
TSV = Format((".tsv", ".tab"), _read_sheet, is_surveyed=True)
