"""Telling columns of numbers from columns of text. A column is numeric only if all its cells, in all files, are."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from infeed.readers.find import File
from infeed.store.table import Record

Parse: TypeAlias = Callable[[str], Any]

_SETTLED = 20  # numbers at the top of a column, after which a word in it is a fault rather than a sign of text
# Numbers as programs write them. "007" and "+44" are names, and so is a run of digits too long for int64.
_WHOLE = "(?:0|[1-9][0-9]{0,17})"
_GROUPED = r"[1-9][0-9]{0,2}(?:[,.'\s][0-9]{3})+(?:[.,][0-9]+)?"
_UNSIGNED = rf"(?:{_GROUPED}|{_WHOLE}(?:[.,][0-9]+)?)"
_SPELLING = re.compile(
    rf"(?P<whole>-?{_WHOLE})"
    rf"|(?P<point>-?{_WHOLE}(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?|[eE][-+][0-9]+))"
    r"|(?P<comma_or_thousands>-?[1-9][0-9]{0,2},[0-9]{3})"
    rf"|(?P<comma>-?{_WHOLE},[0-9]+)"
    rf"|(?P<local>[-\u2212]?{_UNSIGNED}-?|\({_UNSIGNED}\))"
)


def _with_comma(cell: str) -> float:
    return float(cell.replace(",", "."))


class Spellings:
    """For each column that is not blank throughout, the first cell of each spelling."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, tuple[File, int, str]]] = {}
        self._numbers: Counter[str] = Counter()  # before the first text

    def note(self, record: Record, file: File, line: int, decimal_comma: bool) -> None:
        for name, cell in record.items():
            if "text" not in self._found.get(name, ()) and (cell := cell.strip()):
                match = _SPELLING.fullmatch(cell)
                spelling = str(match.lastgroup) if match else "text"
                if spelling == "comma" and not decimal_comma:  # as in a list of labels
                    spelling = "text"
                self._numbers[name] += spelling != "text"
                self._found.setdefault(name, {}).setdefault(spelling, (file, line, cell))

    def types(self, textual: Collection[str], wanted: Collection[str]) -> dict[str, Parse]:
        """How to parse the `wanted` columns, or all if none is named."""
        names = [name for name in self._found if not wanted or name in wanted]
        return {name: str if name in textual else self._type(name) for name in names}

    def _type(self, name: str) -> Parse:
        found = self._found[name]
        if "text" in found:
            file, line, cell = found["text"]
            if self._numbers[name] < _SETTLED or cell.isdigit():
                return str
            raise ValueError(
                f"{file}, line {line}: column {name!r} changes type, from numbers to {cell!r:.40}. Mend the cell, or "
                "leave the column out with columns= (--column)."
            )
        if found.keys() <= {"whole", "point"}:
            return float if "point" in found else int
        if "comma" in found and found.keys().isdisjoint({"point", "local"}):
            return _with_comma
        file, line, cell = next(
            found[spelling] for spelling in ("local", "comma_or_thousands", "comma") if spelling in found
        )
        raise ValueError(
            f"{file}, line {line}: column {name!r} has {cell!r:.40}, a number that can be read in more than one way. "
            "Write numbers as in -1234.5, or leave the column out with columns= (--column)."
        )
