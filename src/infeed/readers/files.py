"""Several files as one input: one after another, or side by side."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import pyarrow as pa
import xxhash

from infeed.readers.archives import Archive, stamp_of
from infeed.readers.binary import open_in_place, read_binary, row_of
from infeed.readers.blocks import RecordBlock
from infeed.readers.cells import Spellings
from infeed.readers.delimited import Sheet
from infeed.readers.find import File, tokens_file
from infeed.readers.findings import Findings, no_examples
from infeed.readers.input import Input, ReadOptions, TableInput, pick
from infeed.readers.json_records import read_json
from infeed.readers.lines import read_aligned, read_text
from infeed.readers.names import KNOWN_NAMES, TEXT_NAMES, plain_name
from infeed.readers.remote import RemotePath
from infeed.readers.samples import read_samples
from infeed.store.dimensions import TOKENS
from infeed.store.schemas import Unfit, conform, merge_schemas, with_used


class Files(Input):
    lies_in_files = True

    def __init__(self, files: list[File], options: ReadOptions) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        super().__init__(f"{files[0]}{more}", options)
        self.files, self.revision = files, 1 + any(file.is_corrected for file in files)

    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for file in self.files:
            if self.options.skips:  # The list of bad records names the file.
                hasher.update(str(file).encode())
            if file.partition or file.is_corrected:
                hasher.update(ascii([file.partition, file.is_corrected]).encode())
            for path in [file.path, tokens_file(file)] if file.format == "megatron" else [file.path]:
                stamp = path.stamp() if isinstance(path, RemotePath) else None
                hasher.update(f"/{file.format}/{file.compression}/{path.stat().st_size}/{stamp or ''}".encode())
                if stamp:
                    continue
                with path.open("rb") as stored:
                    while content := stored.read(1 << 20):
                        hasher.update(content)
        return str(hasher.hexdigest())

    def _holds_ids(self, file: File) -> bool:
        return file.format == "ids" or not self.options.has_tokenizer

    def _samples(self, file: File) -> Iterator[RecordBlock]:
        return read_samples(Archive.of(file), None, self.options, self.findings)

    def _start(self) -> tuple[Findings, Findings | None]:
        """New findings, and the same again if bad records go into them."""
        self.findings = Findings()
        return self.findings, self.findings if self.options.skips else None

    def blocks(self) -> Iterator[RecordBlock]:
        notes, skipped = self._start()
        columns, text = self.options.columns, self.options.has_tokenizer
        renamed = {new: plain_name(old) for new, old in (columns or {}).items()}
        tokenised = {plain_name(renamed.get(name, name)) for name in self.options.tokenize}
        textual = tokenised | {renamed.get(name, name) for name in TEXT_NAMES if text or name == "text"}
        expected = set(renamed.values()) or tokenised or KNOWN_NAMES
        sheets = {file: Sheet(file, expected, skipped) for file in self.files if file.format in ("csv", "tsv")}
        spellings, ids = Spellings(notes), renamed.get(TOKENS, TOKENS)
        for sheet in sheets.values():
            sheet.survey(spellings, notes)
        types = spellings.types(textual, renamed.values(), ids)
        sizes = [file.path.stat().st_size + 1 for file in self.files]
        total = sum(sizes)
        for file, size, end in zip(self.files, sizes, accumulate(sizes), strict=True):
            if file in sheets:
                blocks = sheets[file].blocks(types, textual, ids)
            elif file.format in ("json", "jsonl"):
                blocks = read_json(file, KNOWN_NAMES | expected, skipped)
            elif file.format == "tar":
                blocks = self._samples(file)
            elif file.format in ("text", "ids"):
                # Text without a tokenizer is wanted only by those who ask for it by name.
                blocks = read_text(file, self._holds_ids(file) and "text" not in renamed.values(), notes, skipped)
            else:
                blocks = read_binary(file, columns and {n: o for n, o in columns.items() if o not in file.partition})
            for block in self._of_one_file(blocks, file) if skipped else blocks:
                yield replace(
                    self._with_partition(block, file).named(columns, self.options.irregular),
                    done=(end - size + block.done * size) / total,
                )

    def _of_one_file(self, blocks: Iterator[RecordBlock], file: File) -> Iterator[RecordBlock]:
        """Those that skipping has left any rows of. A file of bad records alone is in another format than it seems."""
        before, asked = self.findings.left_out, set(map(plain_name, (self.options.columns or {}).values()))
        seen: dict[str, None] | None = None
        for block in blocks:
            if block.rows:
                seen = (seen or {}) | dict.fromkeys(name for name in block.columns if plain_name(name) in asked)
                yield replace(
                    block,
                    columns={name: block.values(name) for name in seen if name not in block.columns} | block.columns,
                )
        if seen is None and (count := self.findings.left_out - before):
            raise ValueError(
                f"None of the {count:,} record(s) of {file} can be read as {file.format}. Check its format, or leave "
                f"it out. The bad records so far:{self.findings.by_cause()}"
            )

    def _with_partition(self, block: RecordBlock, file: File) -> RecordBlock:
        """A field that the file has too is taken from the file."""
        kept = self.options.columns
        for name, value in file.partition.items():
            if name not in block.columns and (kept is None or name in kept.values()):
                block.columns[name] = [value] * block.rows
                self.findings.revised()
        return block

    def in_place(self) -> TableInput | None:
        if self.options.skips and any(file.format != "megatron" for file in self.files):
            return None
        found, schema = [], None
        for file in self.files:
            if file.partition or (table := open_in_place(file)) is None:
                return None
            if table.num_rows:
                table = pick(table, self.options.columns, row_of(file))
                schema = merge_schemas(schema, with_used(table, self.options.columns or ()).schema, str(file))
                found.append((file, table))
        if not found:
            raise no_examples(self.name)
        firsts = [0, *accumulate(table.num_rows for _, table in found)]

        def place(index: int) -> str:
            at = bisect_right(firsts, index) - 1
            return row_of(found[at][0])(index - firsts[at])

        try:
            joined = pa.concat_tables([conform(table, schema, str(file)) for file, table in found])
        except Unfit:
            return None
        return TableInput(joined, None, replace(self.options, columns=None), place)


class Tars(Files):
    """Tar files as their index, which has the address of each member among `archives` in place of its bytes."""

    @cached_property
    def archives(self) -> list[Archive]:
        return [Archive.of(file) for file in self.files]

    def digest(self) -> str:
        described = [(str(file) * self.options.skips, file.partition, stamp_of(file)) for file in self.files]
        return str(xxhash.xxh3_128_hexdigest(ascii(described).encode()))

    @cached_property
    def _numbers(self) -> dict[File, int]:
        return {file: number for number, file in enumerate(self.files)}

    def _samples(self, file: File) -> Iterator[RecordBlock]:
        number = self._numbers[file]
        return read_samples(self.archives[number], number, self.options, self.findings)


class Aligned(Files):
    """Line `i` of each field's files makes example `i`."""

    aligned = True

    def __init__(self, fields: Mapping[str, list[File]], options: ReadOptions) -> None:
        if len({len(files) for files in fields.values()}) > 1:
            counts = {name: len(files) for name, files in fields.items()}
            raise ValueError(f"Aligned fields need the same number of files, but have {counts}.")
        super().__init__([file for files in fields.values() for file in files], options)
        self._fields = fields

    def digest(self) -> str:
        return f"{list(self._fields)}{super().digest()}"

    def blocks(self) -> Iterator[RecordBlock]:
        notes, skipped = self._start()
        sets = list(zip(*self._fields.values(), strict=True))
        for number, files in enumerate(sets):
            named = dict(zip(self._fields, files, strict=True))
            blocks = read_aligned(named, {name: self._holds_ids(file) for name, file in named.items()}, notes, skipped)
            for block in self._of_one_file(blocks, files[0]):
                yield replace(
                    block.named(self.options.columns, self.options.irregular), done=(number + block.done) / len(sets)
                )

    def in_place(self) -> None:
        return None
