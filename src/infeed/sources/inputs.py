"""Data that can be read a block at a time: files, aligned files and Arrow tables."""

import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from infeed.arrays.types import Ints
from infeed.sources.blocks import (
    KNOWN_NAMES,
    TEXT_NAMES,
    Block,
    arrow_blocks,
    choose_names,
    conform,
    merge_schemas,
    plain_name,
)
from infeed.sources.dimensions import TOKENS, as_list
from infeed.sources.files.binary import open_in_place, read_binary, row_of
from infeed.sources.files.cells import Spellings
from infeed.sources.files.delimited import Sheet
from infeed.sources.files.find import File, are_paths, find_files, format_of, is_path, tokens_file
from infeed.sources.files.json_records import read_json
from infeed.sources.files.lines import read_aligned, read_text
from infeed.sources.from_python import Place
from infeed.sources.table import example_number
from infeed.sources.text.layouts import TextOptions
from infeed.sources.text.tokenizer import open_tokenizer


@dataclass(frozen=True)
class Reading:
    """The options that decide what is read."""

    columns: Mapping[str, str] | None
    text: TextOptions | None

    @classmethod
    def parse(cls, columns: Any, tokenizer: Any, eos: bool, chat_template: str | None, tokenize: Any) -> "Reading":
        if columns is not None:
            columns = dict(columns) if isinstance(columns, Mapping) else {name: name for name in as_list(columns)}
            if not columns or not all(isinstance(name, str) for pair in columns.items() for name in pair):
                raise ValueError(f"columns must name at least one field, and only fields; got {columns!r}.")
        if tokenizer is None:
            if eos or chat_template is not None or tokenize:
                raise ValueError("eos, chat_template and tokenize need a tokenizer. Pass tokenizer= (--tokenizer).")
            return cls(columns, None)
        return cls(columns, TextOptions(open_tokenizer(tokenizer), bool(eos), chat_template, tuple(as_list(tokenize))))


class Input(ABC):
    aligned = False

    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """The same blocks at every call, with the columns asked for."""

    @abstractmethod
    def digest(self) -> str:
        """Covers all the content."""

    def in_place(self) -> "Arrow | None":
        """The data as one table, if that takes no copy."""
        return None

    def place(self, index: int) -> str:
        """Name an example by where it came from. Slow, and meant for messages."""
        for block in self.blocks():
            if index < block.rows:
                return block.place(index)
            index -= block.rows
        return self.name


class Arrow(Input):
    """Those `rows` of a table, or all."""

    def __init__(self, table: pa.Table, rows: Ints | None, reading: Reading, place: Place = example_number) -> None:
        super().__init__("The table", reading)
        self.table, self.rows, self._place = _pick(table, reading.columns, place), rows, place

    def blocks(self) -> Iterator[Block]:
        return arrow_blocks(self.table, self.rows, self._place)

    def digest(self) -> str:
        hasher = xxhash.xxh3_128(self.table.schema.remove_metadata().serialize())
        hasher.update(b"all" if self.rows is None else self.rows.tobytes())
        for batch in self.table.to_batches(4096):
            hasher.update(batch.serialize())
            for column in batch.columns:  # A batch is serialised without its dictionaries.
                if pa.types.is_dictionary(column.type):
                    hasher.update(pa.record_batch({"": column.dictionary}).serialize())
        return str(hasher.hexdigest())

    def has_only_ids(self) -> bool:
        """Whether there are token ids, and no text that a tokenizer would be meant for."""
        return TOKENS in self.table.column_names and TEXT_NAMES.isdisjoint(self.table.column_names)

    def in_place(self) -> "Arrow":
        return self

    def place(self, index: int) -> str:
        return self._place(index)


class Files(Input):
    def __init__(self, files: list[File], reading: Reading) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        super().__init__(f"{files[0]}{more}", reading)
        self.files = files

    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for file in self.files:
            for path in [file.path, tokens_file(file)] if file.format == "megatron" else [file.path]:
                hasher.update(f"/{file.format}/{file.compression}/{path.stat().st_size}/".encode())
                with path.open("rb") as stored:
                    while content := stored.read(1 << 20):
                        hasher.update(content)
        return str(hasher.hexdigest())

    def _holds_ids(self, file: File) -> bool:
        return file.format == "ids" or self.reading.text is None

    def blocks(self) -> Iterator[Block]:
        columns, text = self.reading.columns, self.reading.text
        renamed = {new: plain_name(old) for new, old in (columns or {}).items()}
        tokenised = {plain_name(renamed.get(name, name)) for name in (text.tokenize if text else ())}
        textual = tokenised | {renamed.get(name, name) for name in TEXT_NAMES if text or name == "text"}
        expected = set(renamed.values()) or tokenised or KNOWN_NAMES
        sheets = {file: Sheet(file, expected) for file in self.files if file.format in ("csv", "tsv")}
        spellings, ids = Spellings(), renamed.get(TOKENS, TOKENS)
        for sheet in sheets.values():
            sheet.survey(spellings)
        types = spellings.types(textual | {ids}, renamed.values())
        sizes = [file.path.stat().st_size + 1 for file in self.files]
        total = sum(sizes)
        for file, size, end in zip(self.files, sizes, accumulate(sizes), strict=True):
            if file in sheets:
                blocks = sheets[file].blocks(types, textual, ids)
            elif file.format in ("json", "jsonl"):
                blocks = read_json(file)
            elif file.format in ("text", "ids"):
                # Text without a tokenizer is wanted only by those who ask for it by name.
                blocks = read_text(file, self._holds_ids(file) and "text" not in renamed.values())
            else:
                blocks = read_binary(file, columns)
            for block in blocks:
                yield replace(block.named(columns), done=(end - size + block.done * size) / total)

    def in_place(self) -> Arrow | None:
        found, schema = [], None
        for file in self.files:
            if (table := open_in_place(file)) is None:
                return None
            if table.num_rows:
                table = _pick(table, self.reading.columns, row_of(file))
                schema = merge_schemas(schema, table.schema, str(file))
                found.append((file, table))
        if not found:
            raise no_examples(self.name)
        firsts = [0, *accumulate(table.num_rows for _, table in found)]

        def place(index: int) -> str:
            at = bisect_right(firsts, index) - 1
            return row_of(found[at][0])(index - firsts[at])

        joined = pa.concat_tables([conform(table, schema, str(file)) for file, table in found])
        return Arrow(joined, None, replace(self.reading, columns=None), place)


class Aligned(Files):
    """Line `i` of each field's files makes example `i`."""

    aligned = True

    def __init__(self, fields: Mapping[str, list[File]], reading: Reading) -> None:
        if len({len(files) for files in fields.values()}) > 1:
            counts = {name: len(files) for name, files in fields.items()}
            raise ValueError(f"Aligned fields need the same number of files, but have {counts}.")
        super().__init__([file for files in fields.values() for file in files], reading)
        self._fields = fields

    def digest(self) -> str:
        return f"{list(self._fields)}{super().digest()}"

    def blocks(self) -> Iterator[Block]:
        sets = list(zip(*self._fields.values(), strict=True))
        for number, files in enumerate(sets):
            named = dict(zip(self._fields, files, strict=True))
            for block in read_aligned(named, {name: self._holds_ids(file) for name, file in named.items()}):
                yield replace(block.named(self.reading.columns), done=(number + block.done) / len(sets))

    def in_place(self) -> None:
        return None


def no_examples(name: str) -> ValueError:
    return ValueError(f"{name} has no examples, so there is nothing to batch.")


def _pick(table: pa.Table, columns: Mapping[str, str] | None, place: Place) -> pa.Table:
    names = choose_names(table.column_names, columns, place)
    return table.select(list(names.values())).rename_columns(list(names))


def _listed(paths: Any) -> list[Any]:
    return [paths] if is_path(paths) else list(paths)


def open_input(data: Any, reading: Reading, format: str | None) -> Input | None:
    """`data` as an Input, or None if it is not files or a table."""
    if is_path(data) or are_paths(data) or (format and isinstance(data, list | tuple) and all(map(is_path, data))):
        return Files(find_files(_listed(data), format), reading)
    if isinstance(data, Mapping) and data and all(is_path(paths) or are_paths(paths) for paths in data.values()):
        if format not in (None, "text", "ids"):
            raise ValueError(f"Aligned files hold text or ids, so format cannot be {format!r}.")
        fields = {name: find_files(_listed(paths), format or "text") for name, paths in data.items()}
        return Aligned({name: [_as_lines(f, format) for f in files] for name, files in fields.items()}, reading)
    if format is not None:
        raise ValueError(f"format applies to files, but the data is a {type(data).__name__}.")
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Arrow(data if isinstance(data, pa.Table) else pa.Table.from_batches([data]), None, reading)
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return Arrow(pa.Table.from_pandas(data, preserve_index=False), None, reading)
    return _from_dataset(data, reading)


def _as_lines(file: File, format: str | None) -> File:
    named = format_of(file.path)
    if format is None and named not in (None, "text", "ids"):
        raise ValueError(f"A dict of paths takes aligned text files, but {file} is {named}. Load it on its own.")
    return replace(file, format=format or named or "text")


def _decoded_columns(data: Any) -> list[str] | None:
    """The columns that a Hugging Face dataset decodes as it is read, such as audio. None for other data."""
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(data, datasets.Dataset) or data.format["type"] == "custom":
        return None
    return [name for name in data.column_names if datasets.features.features.require_decoding(data.features[name])]


def _from_dataset(data: Any, reading: Reading) -> Arrow | None:
    """The table behind a Hugging Face dataset, if reading it gives what `data[i]` gives."""
    if (decoded := _decoded_columns(data)) is None:
        return None
    names = data.column_names if data.format["output_all_columns"] else data.format["columns"]
    if set(decoded) & set(choose_names(list(names), reading.columns, example_number).values()):
        return None
    # `select`, `shuffle` and `filter` leave the table alone, and record the rows to use in `_indices`.
    rows = None if data._indices is None else data._indices.column(0).to_numpy().astype(np.int64)
    return Arrow(data.data.table.select(names), rows, reading)


def text_only(data: Any, columns: Mapping[str, str] | None) -> Any:
    """`data`, without the audio or images that a Hugging Face dataset would decode."""
    text = {(columns or {}).get(name, name).lower() for name in TEXT_NAMES}
    costly = [name for name in _decoded_columns(data) or () if name.lower() not in text]
    return data.remove_columns(costly) if costly else data
