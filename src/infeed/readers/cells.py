"""Telling columns of numbers from columns of text, by all their cells in all files."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias

from infeed.readers.find import File
from infeed.readers.findings import Findings
from infeed.store.dimensions import KIN
from infeed.store.table import Record

Parse: TypeAlias = Callable[[str], Any]

_SETTLED = 20  # numbers at the top of a column, after which a word in it is a fault rather than a sign of text
_PLAINLY_TEXT = 100  # words more than numbers, after which a column is not looked at further
# Numbers as programs write them. "007" and "+44" are names, and so is a run of digits too long for int64.
_WHOLE = "(?:0|[1-9][0-9]{0,17})"
_GROUPED = r"[1-9][0-9]{0,2}(?:[,.'\s][0-9]{3})+(?:[.,][0-9]+)?"
_UNSIGNED = rf"(?:{_GROUPED}|{_WHOLE}(?:[.,][0-9]+)?)"
_SIGN = "[%$€£¥]"
_SPELLING = re.compile(
    rf"(?P<whole>-?{_WHOLE})"
    rf"|(?P<point>-?{_WHOLE}(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?|[eE][-+][0-9]+))"
    r"|(?P<comma_or_thousands>-?[1-9][0-9]{0,2},[0-9]{3})"
    rf"|(?P<comma>-?{_WHOLE},[0-9]+)"
    rf"|(?P<local>[-\u2212]?{_UNSIGNED}-?|\({_UNSIGNED}\))"
    rf"|(?P<loose>[-+]?\.[0-9]+|\+{_WHOLE}\.[0-9]+)"
    r"|(?P<special>(?i:[-+]?(?:nan|inf|infinity)))"
    r"|(?P<missing>(?i:n/?a|n\.a\.|null|none|nil|<na>|\\N|[-\u2013\u2014?.]+|#[a-z/0]+[!?]?))"
    rf"|(?P<amount>-?{_SIGN}\s?-?{_UNSIGNED}|-?{_UNSIGNED}\s?{_SIGN})"
    r"|(?P<name>\+?[0-9]+)"
)
_UNCLEAR = ("local", "comma_or_thousands", "comma")
_NUMBERS = ("whole", "point", "loose", *_UNCLEAR)
_WORDS = ("text", "amount", "name", "list")
_UNUSUAL = {"loose", "special", "missing"}  # Revision 1 took these for words.


def _spelling(cell: str) -> str:
    return str(match.lastgroup) if (match := _SPELLING.fullmatch(cell)) else "text"


def _with_comma(cell: str) -> float:
    return float(cell.replace(",", "."))


def _among_numbers(parse: Parse, odd: tuple[str, ...], cell: str) -> Any:
    """A mark for a missing value is None, and an `odd` spelling stays as it is: a fault for the batch that needs it."""
    spelling = _spelling(cell.strip())
    return None if spelling == "missing" else cell if spelling in odd else parse(cell)


class _Column:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, tuple[File, int, str]] = {}  # the first cell of each spelling
        self.leading = 0  # numbers before the first word
        self.excess = 0  # of words over numbers

    def add(self, spelling: str, file: File, line: int, cell: str) -> None:
        if spelling not in self.firsts:
            self.firsts[spelling] = file, line, cell
        self.counts[spelling] += 1
        if spelling in _NUMBERS:
            self.leading += self.leading == -self.excess
            self.excess -= 1
        elif spelling in _WORDS:
            self.excess += 1

    def count(self, *spellings: str) -> int:
        return sum(self.counts[spelling] for spelling in spellings)

    def told(self, name: str, spellings: tuple[str, ...], cause: str) -> str:
        file, line, cell = next(self.firsts[spelling] for spelling in spellings if spelling in self.firsts)
        return f"{file}, line {line}: column {name!r} {cause.format(f'{cell!r:.40}')}"


class Spellings:
    """How the cells are spelt, in each column that is not blank throughout."""

    def __init__(self, notes: Findings) -> None:
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)
        self._notes = notes

    def note(self, record: Record, file: File, line: int, decimal_comma: bool) -> None:
        for name, cell in record.items():
            if (cell := cell.strip()) and (column := self._columns[name]).excess < _PLAINLY_TEXT:
                spelling = _spelling(cell)
                column.add("list" if spelling == "comma" and not decimal_comma else spelling, file, line, cell)

    def types(self, textual: Collection[str], wanted: Collection[str], ids: str) -> dict[str, Parse]:
        """How to parse the `wanted` columns, or all if none is named. The column `ids` holds lists."""
        lists = {ids, *(name for name in KIN if ids in self._columns and not self._is_plain(name))}
        names = [name for name in self._columns if not wanted or name in wanted]
        return {name: str if name in textual or name in lists else self._type(name, bool(wanted)) for name in names}

    def _is_plain(self, name: str) -> bool:
        return name not in self._columns or self._columns[name].firsts.keys() <= {"whole", "point"}

    def _as_text(self, name: str, spellings: tuple[str, ...], cause: str) -> Parse:
        remedy = "It is read as text. If it holds numbers, write them as in -1234.5."
        self._notes.remark(name, f"{self._columns[name].told(name, spellings, cause)}. {remedy}")
        return str

    def _type(self, name: str, is_picked: bool) -> Parse:
        column = self._columns[name]
        found, numbers, words = column.firsts.keys(), column.count(*_NUMBERS), column.count(*_WORDS)
        if "name" in found:
            return str
        if 2 * column.count("list", *_NUMBERS) > numbers + words and "list" in found:
            return self._as_text(name, ("list",), "has {}, which may be a list or a number with a decimal comma")
        if not numbers or (numbers <= words and column.leading < _SETTLED):
            if (numbers or "amount" in found) and 2 * (numbers + column.count("amount")) >= numbers + words:
                return self._as_text(name, _WORDS, "has {}, which is not a plain number")
            return str
        odd: tuple[str, ...] = _WORDS
        parse: Parse = int if found.isdisjoint({"point", "loose", "special"}) else float
        if "comma" in found and found.isdisjoint({"point", "loose", "local"}):
            parse = _with_comma
        elif not found.isdisjoint(_UNCLEAR):
            told = column.told(name, _UNCLEAR, "has {}, a number that can be read in more than one way")
            remedy = "Write numbers as in -1234.5, or leave the column out with columns= (--column)."
            if is_picked or name in KIN:
                raise ValueError(f"{told}. {remedy}")
            self._notes.remark(name, f"{told}, so it stays text. {remedy}")
            odd += _UNCLEAR
        if found.isdisjoint({*odd, *_UNUSUAL}):
            return parse
        self._notes.revised()
        return partial(_among_numbers, parse, odd)
