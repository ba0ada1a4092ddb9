"""Files of lines: plain text, token ids, and aligned files."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.readers.blocks import BLOCK_BYTES, BLOCK_ROWS, MAX_RECORD, TOO_LONG, RecordBlock
from infeed.readers.find import File
from infeed.store.dimensions import TOKENS
from infeed.store.table import Place, Record

_MAX_ID = 2**31 - 1
_NOT_UTF8 = "is not UTF-8 text. Save the file as UTF-8; if it is compressed, end its name in .gz or .zst"


class Lines:
    """The lines of a UTF-8 file, each ending in "\\n" whatever it was saved with, except perhaps the last."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.number = 0  # of the line last handed out
        self.done = 0.0  # the share of the file that has been read

    def fault(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self.file}, line {line or self.number} {cause}.")

    def pieces(self, longest: int) -> Iterator[str]:
        """Lines, of which those over `longest` characters come in several pieces."""
        stored, stream = self.file.open()
        size, self.number, ended, unreported = stored.size(), 0, True, 0
        with io.TextIOWrapper(stream, "utf-8-sig") as text:
            try:
                while piece := text.readline(longest):
                    self.number += ended
                    if self.number == 1 and "\0" in piece:  # as UTF-16 has in every other byte
                        raise self.fault(_NOT_UTF8)
                    ended, unreported = piece[-1] == "\n", unreported + len(piece)
                    if unreported > BLOCK_BYTES // 4:
                        self.done, unreported = stored.tell() / size, 0
                    yield piece
            except UnicodeDecodeError as error:
                raise self.fault(_NOT_UTF8, self.number + ended + error.object.count(b"\n", 0, error.start)) from None
            except OSError as error:
                cause = f"cannot be read ({error}). The file is cut off or damaged: fetch or write it again"
                raise self.fault(cause, self.number + ended) from None
        self.done = 1.0

    def __iter__(self) -> Iterator[str]:
        for line in self.pieces(MAX_RECORD + 1):
            if len(line) > MAX_RECORD:
                raise self.fault(TOO_LONG)
            yield line.removeprefix("\ufeff")  # Files joined by `cat` keep their byte-order marks.

    def place(self, numbers: list[int]) -> Place:
        return lambda index: f"{self.file}, line {numbers[index]}"


def record_blocks(lines: Lines, records: Iterable[tuple[int, int, Record]]) -> Iterator[RecordBlock]:
    """Gather records, each given with its line and its size in characters."""
    held: list[Record] = []
    numbers: list[int] = []
    total = 0
    for number, size, record in records:
        held.append(record)
        numbers.append(number)
        total += size
        if total >= BLOCK_BYTES or len(held) == BLOCK_ROWS:
            yield RecordBlock.of_records(held, lines.place(numbers), lines.done)
            held, numbers, total = [], [], 0
    if held:
        yield RecordBlock.of_records(held, lines.place(numbers), 1.0)


def read_text(file: File, as_ids: bool) -> Iterator[RecordBlock]:
    """An example for each line that is not blank."""
    lines, name = Lines(file), TOKENS if as_ids else "text"
    records = ((lines.number, len(line), {name: line.removesuffix("\n")}) for line in lines if line.strip())
    for block in record_blocks(lines, records):
        yield replace(block, columns={name: parse_ids(block.values(name), block.place)}) if as_ids else block


def read_aligned(files: Mapping[str, File], as_ids: Mapping[str, bool]) -> Iterator[RecordBlock]:
    """An example for each line number, unless that line is blank in every file."""
    readers = {name: Lines(file) for name, file in files.items()}

    def records() -> Iterator[tuple[int, int, Record]]:
        for number, row in enumerate(zip_longest(*readers.values()), 1):
            filled = [name for name, line in zip(readers, row, strict=True) if line and line.strip()]
            if filled and None in row:
                short = list(readers.values())[row.index(None)]
                raise ValueError(
                    f"{files[filled[0]]} has a line {number}, but {short.file} ends at line {short.number}. "
                    "Aligned files need the same number of lines: find where they part, and mend it."
                )
            if filled:
                record = {name: line.removesuffix("\n") for name, line in zip(readers, row, strict=True)}
                yield number, sum(map(len, row)), record

    first = next(iter(readers.values()))
    for block in record_blocks(first, records()):
        for name in filter(as_ids.get, files):

            def place(index: int, name: str = name, block: RecordBlock = block) -> str:
                return str(files[name]) + block.place(index).removeprefix(str(first.file))

            block.columns[name] = parse_ids(block.values(name), place)
        yield block


def parse_ids(texts: list[str], place: Place, least: int = 0) -> pa.Array:
    """Whole numbers with spaces between them, as lists of int32."""
    trimmed = pc.utf8_trim_whitespace(pa.array(texts, pa.string()))
    words = pc.utf8_split_whitespace(pc.if_else(pc.equal(trimmed, ""), pa.scalar(None, pa.string()), trimmed))
    flat = words.flatten()

    def refuse(faulty: Any, cause: str) -> None:
        if (found := np.flatnonzero(faulty)).size:
            index = pc.list_parent_indices(words)[found[0]].as_py()
            raise ValueError(f"{place(index)} has {flat[found[0]].as_py()!r:.40}, which is {cause}.")

    whole = pc.match_substring_regex(flat, r"^-?[0-9]+$").to_numpy(zero_copy_only=False)
    refuse(~whole, "not a token id. Mend the line; if the file holds text, pass tokenizer= (--tokenizer)")
    values = flat.cast(pa.float64()).to_numpy()
    refuse(values > _MAX_ID, f"too large for a token id of int32. Ids go up to {_MAX_ID:,}: mend the line")
    refuse(values < least, "negative, so not a token id. Mend the line")
    return pa.ListArray.from_arrays(words.offsets, pa.array(values.astype(np.int32)))
