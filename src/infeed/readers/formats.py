"""The table of formats, and several files as one input: one after another, or side by side."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate

import pyarrow as pa
import xxhash

from infeed.parallel.ordered import Map, map_here
from infeed.readers.binary import ARROW, PARQUET
from infeed.readers.copies import Copies, start_digest
from infeed.readers.delimited import CSV, TSV
from infeed.readers.input import (
    COMPRESSIONS,
    File,
    Format,
    Input,
    Reading,
    ReadOptions,
    SpansOf,
    TableInput,
    pick,
    span_size,
)
from infeed.readers.json_records import JSON, JSON_LINES
from infeed.readers.lines import IDS, TEXT, read_aligned
from infeed.readers.records import BYTES_AT_ONCE, Extent, Records, plain_name, table_records
from infeed.readers.reporting import no_examples
from infeed.readers.tars import Address, Archive, read_samples, read_tar, stamp_of
from infeed.readers.tokens import FLAT, MEGATRON
from infeed.store.arrow_types import Unfit, merge_schemas, widen, with_used
from infeed.store.fingerprint import derived
from infeed.store.urls import Location, Url

# By the names that `format=` takes. Finding files, reading them and all messages go by this table.
FORMATS = {
    "arrow": ARROW,
    "csv": CSV,
    "ids": IDS,
    "json": JSON,
    "jsonl": JSON_LINES,
    "megatron": MEGATRON,
    "parquet": PARQUET,
    "tar": Format((".tar", ".tgz"), read_tar),
    "text": TEXT,
    "tokens": FLAT,
    "tsv": TSV,
    "uint16": FLAT,
    "uint32": FLAT,
}
_MANY, _RUN = 256, 32  # files, above which about so many small ones make a piece


def split_name(name: str) -> tuple[str, str]:
    """A file's name without its extension, and that extension in lower case. That of a compression is passed over."""
    stem, dot, extension = name.rpartition(".")
    if dot + extension.lower() in COMPRESSIONS:
        stem, dot, extension = stem.rpartition(".")
    return (stem, dot + extension.lower()) if stem else (name, "")


def format_of(path: Location | str) -> str | None:
    """The format that a file's name shows."""
    if not (suffix := split_name(path if isinstance(path, str) else path.name)[1]):
        return None
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), None)


def _is_tagged(file: File) -> bool:
    return isinstance(file.path, Url) and file.path.has_stamp


def _file_digests(options: ReadOptions, file: File) -> tuple[str, str]:
    """Of the file as it was given, and of the file alone. Files that are found may not repeat each other."""
    name = str(file).encode() * options.skips  # The list of bad records has it.
    hashers = xxhash.xxh3_128(name + b"found" * file.is_found), xxhash.xxh3_128(name)
    for content in _content(options, file):
        for hasher in hashers:
            hasher.update(content)
    return str(hashers[0].hexdigest()), str(hashers[1].hexdigest())


def _content(options: ReadOptions, file: File) -> Iterator[bytes]:
    if file.partition:
        yield ascii(file.partition).encode()
    if options.separator is not None:
        yield f"/{options.separator}".encode()
    for path in FORMATS[file.format].parts(file.path):
        stamp = path.stamp() if isinstance(path, Url) else None
        yield f"/{file.format}/{file.compression}/{path.stat().st_size}/{stamp or ''}".encode()
        if not stamp:
            with path.open("rb") as stored:
                yield from iter(partial(stored.read, 1 << 20), b"")


class Files(Input):
    """The records of each file in turn."""

    lies_in_files = True

    def __init__(self, files: list[File], options: ReadOptions) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        super().__init__(f"{files[0]}{more}", options)
        self.files, self.is_span = files, files[0].span is not None
        self.digests: tuple[str, ...] = ()  # of each file alone, after a call of `digest`
        self._leading = files  # those that are read in turn, each with any that are aligned with it

    @cached_property
    def size(self) -> int:
        """Text shrinks to about a third."""
        parts = [(path, file) for file in self.files for path in FORMATS[file.format].parts(file.path)]
        return sum(path.stat().st_size * (3 if file.compression else 1) for path, file in parts)

    def digest(self, each: Map = map_here) -> str:
        """A store's own tags are at hand, but other files have to be read."""
        found = (map_here if _is_tagged(self.files[0]) else each)(partial(_file_digests, self.options), self.files)
        given, self.digests = zip(*found, strict=True)
        return given[0] if len(given) == 1 else derived(given)

    def pieces(self, spans_of: SpansOf) -> list[tuple[str, Input]]:
        """Each file, or span of a large one. Many small files are taken in runs, which end where their digests say."""
        if type(self) is not Files or any(FORMATS[file.format].is_surveyed for file in self.files):
            return []
        each, sizes = list(zip(self.files, self.digests, strict=True)), [one.path.stat().st_size for one in self.files]
        large = {n: (*each[n], span) for n, size in enumerate(sizes) if size > 2 * (span := span_size(size, n))}
        spans, pieces, run = dict(zip(large, spans_of(list(large.values())), strict=True)), [], []
        for number, (file, digest) in enumerate(each):
            run.append((file, digest))
            is_small = len(each) > _MANY and max(sizes[number : number + 2]) < BYTES_AT_ONCE
            if not (is_small and number + 1 < len(each) and int(digest, 16) % _RUN):
                files, key, run = [file for file, _ in run], derived([digest for _, digest in run]), []
                parts = [(f"{key}/{span}", [replace(file, span=span)]) for span in spans.get(number, ())]
                pieces += [(key, Files(files, self.options)) for key, files in parts or [(key, files)]]
        self._seen = self._copies()
        return list(pieces)

    def check_piece(self, piece: Input, starts: list[str | None]) -> None:
        for file, key in zip(
            piece.files if isinstance(piece, Files) and piece is not self else (), starts, strict=False
        ):
            self._seen.check(replace(file, span=None), key)

    def _read(self, number: int, reading: Reading) -> Iterator[Records]:
        return FORMATS[self.files[number].format].read(self.files[number], reading)

    def _copies(self) -> Copies:
        return Copies(lambda file: FORMATS[file.format].read(file, Reading([file], self.options)))

    def read(self) -> Iterator[Records]:
        reading, sizes = Reading(self.files, self.options), [file.path.stat().st_size + 1 for file in self._leading]
        self.findings, starts = reading.findings, [0, *accumulate(sizes)]
        copies, self.starts = self._copies(), [None] * len(self._leading)
        for number, file in enumerate(self._leading):
            for part, records in enumerate(self._finished(self._read(number, reading), file, reading)):
                if not (part or self.aligned):
                    self.starts[number] = start_digest(file, records)
                    copies.check(file, self.starts[number])
                done = (starts[number] + records.done * sizes[number]) / starts[-1]
                yield replace(records, done=done, folder=file.path.parent)

    def _finished(self, found: Iterator[Records], file: File, reading: Reading) -> Iterator[Records]:
        """What a file's reader has `found`, with the fields of its partition, and as `columns=` names them."""
        columns, before, is_empty = self.options.columns, reading.findings.left_out, True
        partition = {} if self.aligned else file.partition
        added = {name: value for name, value in partition.items() if not columns or name in columns.values()}
        for records in (records for records in found if records.rows):
            is_empty = False
            if self.options.skips:  # A later record that lacks a column is a bad one, and no fault of `columns=`.
                records = records.with_paths((columns or {}).values())
                added = dict.fromkeys(name for name in records.columns if plain_name(name) in reading.picked) | added
            lacking = {name: [value] * records.rows for name, value in added.items() if name not in records.columns}
            yield replace(records, columns=records.columns | lacking).named(columns, self.options.irregular)
        if is_empty and (count := reading.findings.left_out - before):
            raise ValueError(
                f"None of the {count:,} record(s) of {file} can be read as {file.format}. Check its format, or leave "
                f"it out. The bad records so far:{reading.findings.by_cause()}"
            )

    def in_place(self) -> TableInput | None:
        found, schema, copies = [], None, self._copies()
        for file in self.files:
            opened = FORMATS[file.format].in_place
            if opened is None or file.partition or (table := opened(file, self.options)) is None:
                return None
            if table.num_rows:
                table = pick(table, self.options.columns, file.row)
                schema = merge_schemas(schema, with_used(table, self.options.columns or ()).schema, str(file))
                found.append((file, table))
                copies.check(file, start_digest(file, next(table_records(table.slice(0, 1), None, file.row))))
        if not found:
            raise no_examples(self.name)
        firsts = [0, *accumulate(table.num_rows for _, table in found)]

        def place(index: int) -> str:
            at = bisect_right(firsts, index) - 1
            return found[at][0].row(index - firsts[at])

        try:
            joined = pa.concat_tables([widen(table, schema, str(file)) for file, table in found])
        except Unfit:
            return None
        whole = TableInput(joined, None, replace(self.options, columns=None), place)
        whole.mapped = [one for file, _ in found for one in file.maps.values()]
        return whole


class Tars(Files):
    """Tar files as their index, which has the address of each member among `archives` in place of its bytes."""

    @cached_property
    def archives(self) -> list[Archive]:
        return [Archive.of(file) for file in self.files]

    def digest(self, each: Map = map_here) -> str:
        described = [
            (str(file) * self.options.skips, file.partition, file.is_found, stamp_of(file)) for file in self.files
        ]
        return str(xxhash.xxh3_128_hexdigest(ascii(described).encode()))

    def _read(self, number: int, reading: Reading) -> Iterator[Records]:
        member = partial(_member, self.archives[number], self.files[number])
        found = read_samples(self.archives[number], number, reading.options, reading.findings)
        return (replace(records, member=member) for records in found)


def _member(archive: Archive, file: File, packed: bytes) -> Extent | bytes:
    """Where it lies, if that is in a local file of the user's, and else its content."""
    address = Address.of(packed)
    if isinstance(file.path, Url) or file.compression:
        return archive.read(address)
    return Extent(str(file.path.absolute()), address.offset, address.size)


class Aligned(Files):
    """Line `i` of each field's files makes example `i`."""

    aligned = True

    def __init__(self, fields: Mapping[str, list[File]], options: ReadOptions) -> None:
        if len({len(files) for files in fields.values()}) > 1:
            counts = {name: len(files) for name, files in fields.items()}
            raise ValueError(f"Aligned fields need the same number of files, but have {counts}.")
        super().__init__([file for files in fields.values() for file in files], options)
        self._fields, self._leading = fields, next(iter(fields.values()))

    def digest(self, each: Map = map_here) -> str:
        return f"{list(self._fields)}{super().digest(each)}"

    def _read(self, number: int, reading: Reading) -> Iterator[Records]:
        return read_aligned({name: files[number] for name, files in self._fields.items()}, reading)
