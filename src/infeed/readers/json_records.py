"""JSON Lines, and JSON arrays read an entry at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from infeed.readers.blocks import BLOCK_BYTES, MAX_RECORD, TOO_DEEP, TOO_LONG, RecordBlock
from infeed.readers.find import File
from infeed.readers.lines import Lines, record_blocks
from infeed.store.from_python import as_record
from infeed.store.table import Record

_SPACE = re.compile(r"[ \t\n\ufeff]*")
_DECODER = json.JSONDecoder()
_LONGEST_WORD = 16  # A fault this near the end of the text read so far may be a word or an escape cut in two.


def read_json(file: File) -> Iterator[RecordBlock]:
    """Either format under either name, except that lines which are lists of numbers need the name `.jsonl`."""
    lines = Lines(file)
    by_line = file.format == "jsonl" and not _Scanner(Lines(file)).starts_array_of_records()
    values = _by_line(lines) if by_line else _Scanner(lines).values()
    return record_blocks(lines, ((line, size, _record(value, lines, line)) for line, size, value in values))


def _record(value: Any, lines: Lines, line: int) -> Record:
    if isinstance(value, dict) and value:
        return value
    if not isinstance(value, list | str):
        raise lines.fault(f'holds {json.dumps(value):.40}, not a record such as {{"text": ...}}. Remove it', line)
    return as_record(value)


def _malformed(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    cause = (
        error.msg.removesuffix(" at").removesuffix(" starting") if isinstance(error, json.JSONDecodeError) else error
    )
    return f"is not valid JSON ({cause!s:.80}). Mend or remove it; if the file is cut off, fetch it again"


def _by_line(lines: Lines) -> Iterator[tuple[int, int, Any]]:
    for line in lines:
        if line.strip():
            try:
                yield lines.number, len(line), _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise lines.fault(_malformed(error)) from None


class _Scanner:
    """Finds where values start in a window on the text, and leaves each value to the `json` module."""

    def __init__(self, lines: Lines) -> None:
        self._lines, self._pieces = lines, lines.pieces(BLOCK_BYTES)
        self._text, self._at, self._line = "", 0, 1

    def _read_more(self) -> bool:
        """At least double the unread text. False at the end of the file."""
        parts = [self._text[self._at :]]
        wanted = max(BLOCK_BYTES // 16, len(parts[0]))
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._at += 1
        return found

    def _value(self) -> tuple[int, int, Any]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_WORD
                if cut and len(self._text) - self._at > MAX_RECORD:
                    raise self._lines.fault(TOO_LONG, self._line) from None
                if not (cut and self._read_more()):
                    raise self._lines.fault(_malformed(error), line) from None
            except (ValueError, RecursionError) as error:
                raise self._lines.fault(_malformed(error), self._line) from None
        found = self._line, end - self._at, value
        if end - self._at > MAX_RECORD:
            raise self._lines.fault(TOO_LONG, self._line)
        self._move_to(end)
        return found

    def starts_array_of_records(self) -> bool:
        return self._take("[") and self._peek() == "{"

    def values(self) -> Iterator[tuple[int, int, Any]]:
        """The entries of one array, or else values that follow one another. Each with its line and size."""
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                cause = "lacks the comma or ] after an entry. Mend it; if the file is cut off, fetch it again"
                raise self._lines.fault(cause, self._line)
        if self._peek():
            raise self._lines.fault("follows the end of the array. Remove it, or put a record on each line", self._line)
