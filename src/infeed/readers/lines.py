"""The lines of a text file, and the formats that are nothing but lines: plain text, token ids, and aligned files."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.types import Ints
from infeed.errors import BadExample, Place
from infeed.readers.input import DAMAGE, File, Format, Reading, Span
from infeed.readers.records import BYTES_AT_ONCE, MAX_RECORD, ROWS_AT_ONCE, TOO_LONG, Records, Values
from infeed.readers.reporting import SKIP_HINT, Findings, sift
from infeed.store.dimensions import TOKENS
from infeed.store.errors import StoreError

T = TypeVar("T")

_NOT_UTF8 = "is not UTF-8 text", "Save the file as UTF-8; if it is compressed, end its name in .gz or .zst."
FENCED = "is a Markdown code fence", "Remove the fences, and any text around them."
FENCE = re.compile(r"^[ \t]*(?:```|~~~)[\w \t]*$", re.MULTILINE)

_MAX_ID = 2**31 - 1


def is_utf8(text: str) -> bool:
    """Whether this text of `Lines` was UTF-8. When it skips, other bytes become surrogates."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class Lines:
    """The lines of a UTF-8 file, each ending in "\\n" whatever it was saved with, except perhaps the last.

    Args:
        skipped: Where bad records go. Without it they raise.
        newline: If it is "\\n", nothing else ends a line, and carriage returns stay in the text.
    """

    def __init__(self, file: File, skipped: Findings | None = None, newline: str | None = None) -> None:
        self.file, self.skipped, self._newline = file, skipped, newline
        self.is_ended = True  # whether the line last handed out has its line ending
        self.endings: Any = None  # the line ending met, or a tuple of several, once the file has been read
        self.number = 0  # of the line last handed out
        self.done = 0.0  # the share of the file that has been read

    def fault(self, cause: str, remedy: str = "", line: int | None = None) -> ValueError:
        """An error of the file, which leaving out a record would not mend."""
        return ValueError(f"{self.file}, line {line or self.number} {cause}. {remedy}".rstrip())

    def reject(self, kind: str, cause: str, remedy: str, line: int | None = None, is_cut: bool = False) -> None:
        """Skip the record on that line, or raise. If it `is_cut` short and has no line ending, the file is at fault."""
        if is_cut and not self.is_ended:
            raise self.fault(cause, remedy, line) from None
        place = f"{self.file}, line {line or self.number}"
        if self.skipped is None:
            raise BadExample(place, kind, cause, f"{remedy} {SKIP_HINT}", joint=" ") from None
        self.skipped.skip(place, f"{cause}. {remedy}", kind)

    def is_text(self, record: str, line: int | None = None) -> bool:
        """Whether a record was UTF-8. If not, it is rejected."""
        if self.skipped is None or is_utf8(record):  # Without skipping, the decoder has seen to it.
            return True
        self.reject("not UTF-8", *_NOT_UTF8, line)
        return False

    def pieces(self, longest: int, by_line: bool = True) -> Iterator[str]:
        """Lines, of which those over `longest` characters come in several pieces. Or the text in such pieces."""
        stored, stream = self.file.open()
        size, ended, unreported = stored.size(), 0, 0
        if span := self.file.span:
            stream, ended = stored.get_stream(span.start, span.end - span.start), span.before
        errors = "strict" if self.skipped is None else "surrogateescape"
        with stored, io.TextIOWrapper(stream, "utf-8-sig", errors, newline=self._newline) as text:
            read = text.readline if by_line else text.read
            try:
                while piece := read(longest):
                    self.number = ended + 1
                    if not ended and "\0" in piece.partition("\n")[0]:  # Such bytes decode, but no text has them.
                        raise self.fault(*_NOT_UTF8)
                    ended += piece[-1] == "\n" if by_line else piece.count("\n")
                    if (unreported := unreported + len(piece)) > BYTES_AT_ONCE // 4:
                        self.done, unreported = stored.tell() / size, 0
                    yield piece
            except StoreError:
                raise
            except UnicodeDecodeError:  # The decoder reads ahead, so the line is yet to be found.
                again = Lines(self.file, Findings(), self._newline)
                line = next((again.number for piece in again.pieces(longest) if not is_utf8(piece)), None)
                raise self.fault(*_NOT_UTF8, line) from None
            except DAMAGE as error:
                remedy = "The file is cut off or damaged: fetch or write it again."
                raise self.fault(f"cannot be read ({error})", remedy, ended + 1) from None
            self.endings = text.newlines
        self.done = 1.0

    def __iter__(self) -> Iterator[str]:
        for line in self.pieces(MAX_RECORD + 1):
            if len(line) > MAX_RECORD:
                raise self.fault(TOO_LONG)
            self.is_ended = line[-1] == "\n"
            yield line.removeprefix("\ufeff")  # Files joined by `cat` keep their byte-order marks.

    def gathered(self, found: Iterable[tuple[int, int, T]]) -> Iterator[tuple[list[T], list[int]]]:
        """Records with their lines, many at a time. Each is `found` with its line and its size in characters."""
        held: list[T] = []
        numbers: list[int] = []
        total = 0
        for number, size, record in found:
            held.append(record)
            numbers.append(number)
            total += size
            if total >= BYTES_AT_ONCE or len(held) == ROWS_AT_ONCE:
                yield held, numbers
                held, numbers, total = [], [], 0
        if held:
            yield held, numbers

    def place(self, numbers: Sequence[int]) -> Place:
        """Names the records that are on these lines."""
        name = str(self.file)
        return lambda index: f"{name}, line {numbers[index]}"

    def note_carriage_returns(self, findings: Findings) -> None:
        """For a file that has been read, in which a line that is cut in two is not an error."""
        if isinstance(self.endings, tuple) and "\r" in self.endings:
            findings.remark(
                "return",
                f"{self.file} has both line feeds and carriage returns (\\r) on their own, and each ends a line. If "
                "the carriage returns are part of the text, remove them.",
            )


def start_of(file: File, newline: str | None = None) -> str:
    """The first megabyte or so of its text."""
    return next(Lines(replace(file, span=None), Findings(), newline).pieces(BYTES_AT_ONCE, by_line=False), "")


def line_spans(file: File, size: int) -> list[Span]:
    """Runs of whole lines. The file is read once, to count those."""
    if file.compression or "\n" not in start_of(file, "\n"):
        return []
    spans, lines = [Span(0, 0, 0)], 0
    with file.path.open("rb") as stored:
        while content := stored.read(BYTES_AT_ONCE) + stored.readline(4 * MAX_RECORD):
            if spans[-1].end - spans[-1].start >= size:
                spans.append(Span(spans[-1].end, spans[-1].end, lines))
            spans[-1] = spans[-1]._replace(end=spans[-1].end + len(content))
            lines += content.count(b"\n") + (b"\r" in content and content.count(b"\r") - content.count(b"\r\n"))
    return spans


def _holds_ids(file: File, reading: Reading) -> bool:
    return file.format == "ids" or not reading.options.has_tokenizer


def _read_lines(file: File, reading: Reading) -> Iterator[Records]:
    """Without a tokenizer, a line is text only if `columns=` asks for that."""
    as_ids = _holds_ids(file, reading) and "text" not in reading.picked
    lines = Lines(file, reading.skipped)
    yield from _side_by_side({TOKENS if as_ids else "text": lines}, [TOKENS] if as_ids else [], reading)
    lines.note_carriage_returns(reading.findings)


TEXT = Format((".txt", ".text"), _read_lines, spans=line_spans)
IDS = Format((".ids",), _read_lines, spans=line_spans)


def _by_line_feeds(file: File, skipped: Findings | None) -> Lines:
    """Lines as `wc -l` counts them, by which files are aligned. Unless carriage returns are the file's line ending."""
    start = start_of(file, "\n").rstrip()
    return Lines(file, skipped, None if "\r" in start and "\n" not in start else "\n")


def read_aligned(files: Mapping[str, File], reading: Reading) -> Iterator[Records]:
    fields = {name: _by_line_feeds(file, reading.skipped) for name, file in files.items()}
    return _side_by_side(fields, [name for name, file in files.items() if _holds_ids(file, reading)], reading)


def _side_by_side(fields: Mapping[str, Lines], ids: list[str], reading: Reading) -> Iterator[Records]:
    """An example for each line number, with a field from each file. The fields in `ids` are parsed as token ids."""
    files = list(fields.values())
    for rows, numbers in files[0].gathered(_filled_rows(files, reading)):
        columns: dict[str, Values] = {name: [row[at].rstrip("\r\n") for row in rows] for at, name in enumerate(fields)}
        records = Records(columns, len(rows), files[0].place(numbers), files[0].done)
        for name in ids:
            records, kept = with_ids(records, name, fields[name].place(numbers), reading.skipped)
            numbers = [numbers[row] for row in kept]
        yield records


def _filled_rows(files: list[Lines], reading: Reading) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    """The files' lines of each number, with that number and their size, unless all of them are blank."""
    blank = 0  # The first blank line. Those at the end of the file shift no example.
    for number, row in enumerate(zip_longest(*files, fillvalue=""), 1):
        if not (text := "".join(row)).strip():
            blank = blank or number
            continue
        if "" in row:
            long, short = next(at for at, line in enumerate(row) if line.strip()), files[row.index("")]
            raise ValueError(
                f"{files[long].file} has a line {number}, but {short.file} ends at line {short.number}. "
                "Aligned files need the same number of lines: find where they part, and mend it."
            )
        if blank and "blank" not in reading.findings.notes:
            reading.findings.remark(
                "blank",
                f"{files[0].file}, line {blank} is blank. Blank lines are skipped, so the numbers of examples are not "
                "those of lines. If results must match the lines, remove the blank ones, or load the lines as a list.",
            )
        if reading.skipped is None or all(map(Lines.is_text, files, row)):
            yield number, len(text), row


def with_ids(
    records: Records, name: str, place: Place, skipped: Findings | None, least: int = 0
) -> tuple[Records, list[int]]:
    """The records with the texts of a column parsed as ids, and which rows those are. Skipping may leave none."""
    if not records.rows:
        return records, []
    texts = records.values(name)

    def parse(rows: Ints) -> pa.Array:
        return _parse_ids([texts[row] for row in rows.tolist()], lambda index: place(int(rows[index])), least)

    rows, ids = sift(parse, records.rows, place, skipped)
    records = records.only(rows)
    return replace(records, columns=records.columns | {name: ids}), rows.tolist()


def _parse_ids(texts: list[str], place: Place, least: int) -> pa.Array:
    """Whole numbers with spaces between them, as lists of int32."""
    trimmed = pc.utf8_trim_whitespace(pa.array(texts, pa.string()))
    words = pc.utf8_split_whitespace(pc.if_else(pc.equal(trimmed, ""), pa.scalar(None, pa.string()), trimmed))
    flat = words.flatten()

    def refuse(faulty: Any, kind: str, remedy: str) -> None:
        if (found := np.flatnonzero(faulty)).size:
            index = pc.list_parent_indices(words)[found[0]].as_py()
            cause = f"has {flat[found[0]].as_py()!r:.40}, which is {kind}"
            raise BadExample(place(index), kind, cause, remedy, index, " ")

    whole = pc.match_substring_regex(flat, r"^-?[0-9]+$").to_numpy(zero_copy_only=False)
    refuse(~whole, "not a token id", "Mend the line; if the file holds text, pass tokenizer= (--tokenizer).")
    values = flat.cast(pa.float64()).to_numpy()
    refuse(values > _MAX_ID, "too large for a token id of int32", f"Ids go up to {_MAX_ID:,}: mend the line.")
    refuse(values < least, "negative, so not a token id", "Mend the line.")
    return pa.ListArray.from_arrays(words.offsets, pa.array(values.astype(np.int32)))
