"""Files of lines: plain text, token ids, and aligned files."""

import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.types import Ints
from infeed.errors import BadExample, Place
from infeed.readers.blocks import BLOCK_BYTES, BLOCK_ROWS, MAX_RECORD, TOO_LONG, RecordBlock
from infeed.readers.find import DAMAGE, File
from infeed.readers.findings import SKIP_HINT, Findings
from infeed.readers.remote import Unreadable
from infeed.readers.sifting import sift
from infeed.store.dimensions import TOKENS
from infeed.store.table import Record

_MAX_ID = 2**31 - 1
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "is not UTF-8 text. Save the file as UTF-8; if it is compressed, end its name in .gz or .zst"


class Lines:
    """The lines of a UTF-8 file, each ending in "\\n" whatever it was saved with, except perhaps the last."""

    def __init__(self, file: File, skipped: Findings | None = None, newline: str | None = None) -> None:
        """Bad records go into `skipped`, if given. With `newline="\\n"` nothing else ends a line, and returns stay."""
        self.file, self.skipped, self._newline = file, skipped, newline
        self.is_ended = True  # whether the line last handed out has its line ending
        self.endings: Any = None  # the line ending met, or a tuple of several, once the file has been read
        self.number = 0  # of the line last handed out
        self.done = 0.0  # the share of the file that has been read

    def fault(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self.file}, line {line or self.number} {cause}.")

    def reject(self, kind: str, cause: str, line: int | None = None, is_cut: bool = False) -> None:
        """Skip the record on that line, or raise. If it `is_cut` short and has no line ending, the file is at fault."""
        if is_cut and not self.is_ended:
            raise self.fault(cause, line) from None
        if self.skipped is None:
            raise ValueError(f"{self.fault(cause, line)} {SKIP_HINT}") from None
        self.skipped.skip(f"{self.file}, line {line or self.number}", f"{cause}.", kind)

    def is_text(self, record: str, line: int | None = None) -> bool:
        """Whether a record was UTF-8. If not, it is rejected."""
        if self.skipped is None or record.isascii() or not _UNDECODED.search(record):
            return True
        self.reject("not UTF-8", _NOT_UTF8, line)
        return False

    def pieces(self, longest: int, by_line: bool = True) -> Iterator[str]:
        """Lines, of which those over `longest` characters come in several pieces. Or the text in such pieces."""
        stored, stream = self.file.open()
        size, self.number, ended, unreported = stored.size(), 0, True, 0
        errors = "strict" if self.skipped is None else "surrogateescape"
        with stored, io.TextIOWrapper(stream, "utf-8-sig", errors, newline=self._newline) as text:
            read = text.readline if by_line else text.read
            try:
                while piece := read(longest):
                    self.number += ended
                    if self.number == 1 and "\0" in piece.partition("\n")[0]:  # as UTF-16 has in every other byte
                        raise self.fault(_NOT_UTF8)
                    ended, unreported = not by_line or piece[-1] == "\n", unreported + len(piece)
                    if unreported > BLOCK_BYTES // 4:
                        self.done, unreported = stored.tell() / size, 0
                    yield piece
            except Unreadable:
                raise
            except (UnicodeDecodeError, *DAMAGE) as error:
                if not by_line:  # Find the line.
                    deque(self.pieces(longest), maxlen=0)
                if isinstance(error, UnicodeDecodeError):
                    line = self.number + ended + error.object.count(b"\n", 0, error.start)
                    raise self.fault(_NOT_UTF8, line) from None
                cause = f"cannot be read ({error}). The file is cut off or damaged: fetch or write it again"
                raise self.fault(cause, self.number + ended) from None
            self.endings = text.newlines
        self.done = 1.0

    def __iter__(self) -> Iterator[str]:
        for line in self.pieces(MAX_RECORD + 1):
            if len(line) > MAX_RECORD:
                raise self.fault(TOO_LONG)
            self.is_ended = line[-1] == "\n"
            yield line.removeprefix("\ufeff")  # Files joined by `cat` keep their byte-order marks.

    def place(self, numbers: list[int]) -> Place:
        name = str(self.file)
        return lambda index: f"{name}, line {numbers[index]}"


def record_blocks(
    lines: Lines, records: Iterable[tuple[int, int, Record]], arrange: Callable[[list[Record]], list[Record]] = list
) -> Iterator[RecordBlock]:
    """Gather records, each given with its line and its size in characters."""
    held: list[Record] = []
    numbers: list[int] = []
    total = 0
    for number, size, record in records:
        held.append(record)
        numbers.append(number)
        total += size
        if total >= BLOCK_BYTES or len(held) == BLOCK_ROWS:
            yield RecordBlock.of_records(arrange(held), lines.place(numbers), lines.done)
            held, numbers, total = [], [], 0
    if held:
        yield RecordBlock.of_records(arrange(held), lines.place(numbers), 1.0)


def _note_blank(notes: Findings, file: File, line: int) -> None:
    notes.remark(
        "blank",
        f"{file}, line {line} is blank. Blank lines are skipped, so the numbers of examples are not those of lines. If "
        "results must match the lines, remove the blank ones, or load the lines as a list.",
    )


def note_carriage_returns(notes: Findings, lines: Lines) -> None:
    if isinstance(lines.endings, tuple) and "\r" in lines.endings:
        notes.remark(
            "return",
            f"{lines.file} has both line feeds and carriage returns (\\r) on their own, and each ends a line. If the "
            "carriage returns are part of the text, remove them.",
        )


def read_text(file: File, as_ids: bool, notes: Findings, skipped: Findings | None) -> Iterator[RecordBlock]:
    """An example for each line that is not blank."""
    lines, name = Lines(file, skipped), TOKENS if as_ids else "text"

    def filled() -> Iterator[tuple[int, int, Record]]:
        blank = 0  # Those at the end shift nothing.
        for line in lines:
            if not line.strip():
                blank = blank or lines.number
                continue
            if blank and "blank" not in notes.notes:
                _note_blank(notes, file, blank)
            if lines.is_text(line):
                yield lines.number, len(line), {name: line.removesuffix("\n")}
        note_carriage_returns(notes, lines)

    for block in record_blocks(lines, filled()):
        yield with_ids(block, name, block.place, skipped) if as_ids else block


def _by_line_feeds(file: File, skipped: Findings | None) -> Lines:
    """Lines as `wc -l` counts them, by which files are aligned. Unless carriage returns are the file's line ending."""
    start = next(Lines(file, skipped, "\n").pieces(BLOCK_BYTES, by_line=False), "").rstrip()
    return Lines(file, skipped, None if "\r" in start and "\n" not in start else "\n")


def read_aligned(
    files: Mapping[str, File], as_ids: Mapping[str, bool], notes: Findings, skipped: Findings | None
) -> Iterator[RecordBlock]:
    """An example for each line number, unless that line is blank in every file."""
    readers = {name: _by_line_feeds(file, skipped) for name, file in files.items()}
    first = next(iter(readers.values()))

    def records() -> Iterator[tuple[int, int, Record]]:
        blank = 0
        for number, row in enumerate(zip_longest(*readers.values()), 1):
            filled = [name for name, line in zip(readers, row, strict=True) if line and line.strip()]
            if filled and None in row:
                short = list(readers.values())[row.index(None)]
                raise ValueError(
                    f"{files[filled[0]]} has a line {number}, but {short.file} ends at line {short.number}. "
                    "Aligned files need the same number of lines: find where they part, and mend it."
                )
            if not filled:
                blank = blank or number
                continue
            if blank and "blank" not in notes.notes:
                _note_blank(notes, first.file, blank)
            record = {name: line.rstrip("\r\n") for name, line in zip(readers, row, strict=True)}
            notes.revised(any("\r" in line for line in record.values()))
            if all(map(Lines.is_text, readers.values(), row)):
                yield number, sum(map(len, row)), record

    for block in record_blocks(first, records()):
        for name in filter(as_ids.get, files):
            block = with_ids(block, name, _in_other_file(block.place, str(first.file), str(files[name])), skipped)
        yield block


def _in_other_file(place: Place, old: str, new: str) -> Place:
    return lambda index: new + place(index).removeprefix(old)


def with_ids(block: RecordBlock, name: str, place: Place, skipped: Findings | None, least: int = 0) -> RecordBlock:
    """With the texts of a column parsed as ids. No row may be left."""
    texts = block.values(name)

    def parse(rows: Ints) -> pa.Array:
        return _parse_ids([texts[row] for row in rows.tolist()], lambda index: place(int(rows[index])), least)

    if not block.rows:
        return block
    rows, ids = sift(parse, block.rows, place, skipped)
    block = block.only(rows)
    return replace(block, columns=block.columns | {name: ids})


def _parse_ids(texts: list[str], place: Place, least: int) -> pa.Array:
    """Whole numbers with spaces between them, as lists of int32."""
    trimmed = pc.utf8_trim_whitespace(pa.array(texts, pa.string()))
    words = pc.utf8_split_whitespace(pc.if_else(pc.equal(trimmed, ""), pa.scalar(None, pa.string()), trimmed))
    flat = words.flatten()

    def refuse(faulty: Any, cause: str, remedy: str) -> None:
        if (found := np.flatnonzero(faulty)).size:
            index = pc.list_parent_indices(words)[found[0]].as_py()
            told = f"has {flat[found[0]].as_py()!r:.40}, which is {cause}"
            raise BadExample(place(index), cause, told, remedy, index, " ")

    whole = pc.match_substring_regex(flat, r"^-?[0-9]+$").to_numpy(zero_copy_only=False)
    refuse(~whole, "not a token id", "Mend the line; if the file holds text, pass tokenizer= (--tokenizer).")
    values = flat.cast(pa.float64()).to_numpy()
    refuse(values > _MAX_ID, "too large for a token id of int32", f"Ids go up to {_MAX_ID:,}: mend the line.")
    refuse(values < least, "negative, so not a token id", "Mend the line.")
    return pa.ListArray.from_arrays(words.offsets, pa.array(values.astype(np.int32)))
