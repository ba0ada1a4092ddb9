"""JSON Lines, and JSON arrays read an entry at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from infeed.readers.input import File, Format, Reading, Span
from infeed.readers.lines import FENCE, FENCED, Lines, line_spans, start_of
from infeed.readers.records import (
    BYTES_AT_ONCE,
    KNOWN_NAMES,
    MAX_RECORD,
    SIDES,
    TAGS,
    TEXT_NAMES,
    TOO_DEEP,
    TOO_LONG,
    WORDS,
    Records,
    plain_name,
)
from infeed.store.arrow_types import is_sparse
from infeed.store.dimensions import with_parents
from infeed.store.from_python import as_record
from infeed.store.table import Record

_BLANKS = " \t\n\ufeff"
_SPACE = re.compile(f"[{_BLANKS}]+")
_ARRAY_OF_RECORDS = re.compile(r"[\s\ufeff]*\[\s*\{")
_LISTS_ON_LINES = re.compile(r"\s*\[.*\][ \t]*\n\s*\[")  # a whole list, such as a chat, and the start of another
_DEPTHS = bytes.maketrans(b'"[{]}', bytes([0, 1, 1, 255, 255]))  # as int8
_NOT_MARKS = bytes(set(range(256)) - set(b'"[{]}'))
_MANY_FIELDS = 128
RARE = "rare_fields"
_DECODER = json.JSONDecoder()
_LONGEST_WORD = 16  # A fault this near the end of the text read so far may be a word or an escape cut in two.
_MEND = "Mend or remove it; if the file is cut off, fetch it again."


def _is_by_line(file: File) -> bool:
    """Either format under either name, except that lines which are lists of numbers need the name `.jsonl`."""
    start = start_of(file)
    return bool(_LISTS_ON_LINES.match(start) if _ARRAY_OF_RECORDS.match(start) else file.format == "jsonl")


def _spans(file: File, size: int) -> list[Span]:
    return line_spans(file, size) if _is_by_line(file) else []


def _read_json(file: File, reading: Reading) -> Iterator[Records]:
    lines, rare = Lines(file, reading.skipped), reading.once(_RareFields)
    values = _by_line(lines) if file.span or _is_by_line(file) else _Scanner(lines).values()
    for held, numbers in lines.gathered(_as_records(values, lines)):
        yield Records.of(rare.apart(held), lines.place(numbers), lines.done)


JSON = Format((".json",), _read_json)
JSON_LINES = Format((".jsonl", ".ndjson", ".jsonlines"), _read_json, spans=_spans)


class _RareFields:
    """Where a column for each key would be nearly all empty, the rare keys go into one dict.

    A key stays where it was first put. So no field has some of its values in the dict, and None in their place.
    """

    def __init__(self, reading: Reading) -> None:
        asked = (parent for name in (*reading.picked, *reading.tokenised) for parent in with_parents(name))
        self._asked = KNOWN_NAMES.union(TEXT_NAMES, SIDES, WORDS, TAGS, ["label"], asked)
        self._columns: set[str] = set()
        self._rare: set[str] = set()

    def apart(self, records: list[Record]) -> list[Record]:
        counts = Counter(chain.from_iterable(records))
        new = counts.keys() - self._columns - self._rare
        if len(counts) > _MANY_FIELDS and is_sparse(len(counts) * len(records), counts.total()):
            self._rare.update(
                key for key in new if 8 * counts[key] < len(records) and plain_name(key) not in self._asked
            )
            self._rare.add(RARE)
        self._columns |= new - self._rare
        if not (rare := self._rare):
            return records
        return [
            {key: value for key, value in record.items() if key not in rare}
            | {RARE: {key: value for key, value in record.items() if key in rare}}
            for record in records
        ]


def _closes(text: str) -> bool:
    """Whether the list, dict or string that `text` starts with ends in it. Much quicker than parsing it."""
    plain = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(plain.translate(_DEPTHS, _NOT_MARKS), np.int8)
    outside = ~np.logical_xor.accumulate(marks == 0)
    return bool(((np.cumsum(marks * outside, dtype=np.int32) <= 0) & outside).any())


def _as_records(values: Iterator[tuple[int, int, Any]], lines: Lines) -> Iterator[tuple[int, int, Record]]:
    for line, size, value in values:
        if isinstance(value, dict) and value:
            yield line, size, value
        elif isinstance(value, list | str):
            yield line, size, as_record(value)
        else:
            cause = f'holds {json.dumps(value):.40}, not a record such as {{"text": ...}}'
            lines.reject("no record", cause, "Remove it.", line)


def _malformed(error: Exception) -> tuple[str, str]:
    """The cause and the remedy."""
    if isinstance(error, RecursionError):
        return TOO_DEEP, "Or remove it."
    # The module's words for some faults end in "at", and go on to a position in our window, not in the file.
    cause = (
        error.msg.removesuffix(" at").removesuffix(" starting") if isinstance(error, json.JSONDecodeError) else error
    )
    return f"is not valid JSON ({cause!s:.80})", _MEND


def _refuse_fence(file: File) -> None:
    """For a file that is not JSON. The fault may show first in a sentence above the fence."""
    if found := FENCE.search(start := start_of(file)):
        raise Lines(file).fault(*FENCED, start.count("\n", 0, found.start()) + 1) from None


def _by_line(lines: Lines) -> Iterator[tuple[int, int, Any]]:
    """Each value, with its line and size."""
    for line in lines:
        if line.isspace() or not line:
            continue
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            is_open = not lines.is_ended and line.lstrip().startswith(("{", "[")) and not _closes(line)
            if lines.skipped is None:
                _refuse_fence(lines.file)
            if FENCE.match(line):
                lines.reject("fence", *FENCED)
            elif is_open or lines.is_text(line):
                lines.reject("not JSON", *_malformed(error), is_cut=is_open)
        else:
            if lines.is_text(line):
                yield lines.number, len(line), value


class _Scanner:
    """Finds where values start in a window on the text, and leaves each value to the `json` module.

    ijson would do the same, but it reads a lone surrogate as "?" without a word, refuses NaN and whole numbers of
    more than 63 bits, and takes quadratic time over a long string. An array must give what its entries give as lines.
    """

    def __init__(self, lines: Lines) -> None:
        self._lines, self._pieces = lines, lines.pieces(max(1, BYTES_AT_ONCE // 16), by_line=False)
        self._text, self._at, self._line = "", 0, 1

    def _read_more(self, least: int = 0) -> bool:
        """So many characters, or else double the unread text. False at the end of the file."""
        parts = [self._text[self._at :]]
        wanted = least or max(BYTES_AT_ONCE // 16, len(parts[0]))
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _read_rest_of_value(self) -> bool:
        """Parsing a long value again at each doubling would take many seconds to find it past the limit."""
        unread = len(self._text) - self._at
        found = self._read_more(0 if unread < BYTES_AT_ONCE else MAX_RECORD + 1 - unread)
        if unread > MAX_RECORD or (len(self._text) > MAX_RECORD and not _closes(self._text)):
            raise self._lines.fault(TOO_LONG, line=self._line) from None
        return found

    def _may_be_cut(self, at: int) -> bool:
        """Whether a fault at this place may be due to the end of the window."""
        return len(self._text) - at < _LONGEST_WORD or (self._text[at] == '"' and not _closes(self._text[at:]))

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while (found := self._text[self._at : self._at + 1]) in _BLANKS:  # So is "", at the end of the window.
            if space := _SPACE.match(self._text, self._at):
                self._move_to(space.end())
            elif not self._read_more():
                break
        return found

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._at += 1
        return found

    def _fault(self, cause: str, remedy: str, line: int) -> ValueError:
        _refuse_fence(self._lines.file)
        return self._lines.fault(cause, remedy, line)

    def _value(self) -> list[tuple[int, int, Any]]:
        """The next value, unless it is rejected."""
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (self._may_be_cut(error.pos) and self._read_rest_of_value()):
                    raise self._fault(*_malformed(error), line) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(*_malformed(error), self._line) from None
        found = self._line, end - self._at, value
        if end - self._at > MAX_RECORD:
            raise self._lines.fault(TOO_LONG, line=self._line)
        is_text = self._lines.is_text(self._text[self._at : end], self._line)
        self._move_to(end)
        return [found] if is_text else []

    def values(self) -> Iterator[tuple[int, int, Any]]:
        """The entries of one array, or else values that follow one another. Each with its line and size."""
        if not self._take("["):
            while self._peek():
                yield from self._value()
            return
        while not self._take("]"):
            yield from self._value()
            if not self._take(",") and self._peek() != "]":
                remedy = "Mend it; if the file is cut off, fetch it again."
                raise self._fault("lacks the comma or ] after an entry", remedy, self._line)
        if self._peek():
            raise self._fault("follows the end of the array", "Remove it, or put a record on each line.", self._line)
