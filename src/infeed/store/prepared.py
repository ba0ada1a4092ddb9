"""A folder of prepared data as columns, of which nothing is read until it is gathered. `manifest.py` has the format."""

import base64
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import Place, example_number
from infeed.store.arrow_types import decoded, is_json, numbers_among
from infeed.store.blocks import BlockReader, PartFile
from infeed.store.cache import MANIFEST
from infeed.store.column import Column, Faults, Measured, Objects, Spans
from infeed.store.dimensions import TARGETS
from infeed.store.exact import dtype_named, exact_values, is_exact
from infeed.store.fingerprint import Digests, derived
from infeed.store.from_arrow import WIDE_TEXT, number_type, numbers_chunk, text_chunk, text_objects
from infeed.store.index import BlockIndex, Entries, IndexFile, LengthsAsIndex, Runs, check_index
from infeed.store.manifest import Json, Planning, fields_from_json
from infeed.store.meter import Meter
from infeed.store.numbers import Chunk, Deferred, Numbers
from infeed.store.planes import from_text
from infeed.store.ranges import File, file_at
from infeed.store.table import Field, Summary, Table
from infeed.store.targets import SPANS, spans_of
from infeed.store.token_files import token_file
from infeed.store.urls import Location, Url, is_url


class Folder:
    """Prepared data, opened but not yet bound to dimensions. Local files are mapped, and nothing is read."""

    def __init__(
        self,
        path: Location,
        manifest: Json,
        files: dict[str, File] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """With the `files` of an earlier opening, it is that data, whatever has become of the folder since.

        `storage_options` are for bare tokens that lie elsewhere.
        """
        self.path, self.manifest, self.files = path.absolute(), manifest, files or {}
        self.planning, self.is_on_file = Planning(**manifest["planning"]), bool(manifest["key"])
        for entry in (
            one for part in manifest["parts"] if "tokens" in part for one in (part, part["tokens"].get("index"))
        ):
            if entry and entry["file"] not in self.files:
                location = Url(entry["file"], storage_options) if is_url(entry["file"]) else Path(entry["file"])
                self.files[entry["file"]] = token_file(location, entry["size"])
        self.parts = [PartFile(self.path, entry, self.files) for entry in manifest["parts"]]
        self._indexes = [self._index_file(number, entry) for number, entry in enumerate(manifest["indexes"])]
        if self.is_on_file:
            file_at(self.path / MANIFEST, None, self.files)

    def _index_file(self, number: int, entry: Json) -> IndexFile | LengthsAsIndex:
        if "file" in entry:
            path = self.path / os.path.basename(entry["file"])
            return IndexFile(
                self.files.get(entry["file"]) or file_at(path, entry["size"], self.files, entry["checksum"]), entry
            )
        tokens = (part := self.parts[number]).tokens
        assert tokens is not None
        assert tokens.lengths is not None
        return LengthsAsIndex(tokens.lengths, len(part.rows))

    def check(self) -> None:
        """Read every byte, and raise Damaged unless all is as it was written."""
        for part in self.parts:
            part.check()
        for entry in self.manifest["indexes"]:
            check_index(self.path, entry)

    @property
    def meters(self) -> set[Meter]:
        """Of the stores that its files lie in."""
        return {file.location.meter for file in self.files.values() if isinstance(file.location, Url)}

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.manifest["schema"])))

    @cached_property
    def reader(self) -> BlockReader:
        return BlockReader.of(self.parts, self.schema)

    @cached_property
    def index(self) -> BlockIndex:
        return BlockIndex(self._indexes, self.manifest, self.reader.spots)

    def measured(self) -> tuple[dict[str, Measured], Ints | None]:
        """The columns with all their sizes; and `[n, k]` declared sizes, if there are any."""
        entries, measured = self.index.whole(), dict[str, Measured]()
        for name, stored in self.manifest["columns"].items():
            faulty = None if stored["faults"] is None else entries.mask(stored["faults"])
            shape = [size if isinstance(size, int) else entries.numbers(size["at"]) for size in stored["shape"]]
            measured[name] = deferred_column(self.reader, name, dtype_named(stored["dtype"]), None, faulty), shape
        if spans := entries.spans():
            measured[TARGETS] = Column(spans_of(*spans)), []
        declared = self.manifest["declared"]
        return measured, entries.sizes(declared) if declared else None

    def records(self) -> Ints | None:
        """The first example of each example's record, unless each is a record alone."""
        if (position := self.manifest.get("records")) is None:
            return None
        return np.arange(self.manifest["examples"]) - self.index.whole().numbers(position)


def digests_of(manifest: Json, names: Mapping[str, str]) -> Digests:
    """What `table_digests` would give for the columns. `names` go from their new names to the stored ones."""
    stored = manifest["digests"]
    fields = {new: stored[old] for new, old in names.items() if old in stored}
    return [fields, {"spans": stored[SPANS]}] if SPANS in stored and SPANS not in manifest["columns"] else [fields]


class _Outline(NamedTuple):
    """All that is known of some examples without reading their blocks."""

    sizes: Ints  # int32 [m, k], along every dimension
    planned: Ints  # those of the planned dimensions, as they were declared if they were
    faults: dict[str, Array]  # a mask for each field that has faults
    spans: Runs | None


class _FolderBlocks(ABC):
    """The `Blocks` of a folder. `names` has the stored name of a field that was renamed."""

    def __init__(
        self, reader: BlockReader, dims: tuple[str, ...], fields: dict[str, Field], names: Mapping[str, str]
    ) -> None:
        self._reader, self.dims, self.fields, self._names = reader, dims, fields, names

    @property
    def block_starts(self) -> Ints:
        return self._reader.block_starts

    @property
    def block_totals(self) -> Ints | None:
        return None

    def fingerprint_of(self, count: int) -> str | None:
        return None

    @abstractmethod
    def _whole(self) -> tuple[Table, Ints]: ...

    @abstractmethod
    def _outline(self, ids: Ints, blocks: Ints, rows: Ints) -> _Outline:
        """Of the examples `ids`, which are these `rows` of these `blocks`."""

    def fetch(self, ids: Ints | None) -> tuple[Table, Ints]:
        if ids is None:
            return self._whole()
        blocks, rows = self._reader.locate(ids)
        outline, reader = self._outline(ids, blocks, rows), self._reader.window(blocks)
        masks = {name: np.zeros(reader.block_starts[-1], bool) for name in outline.faults}
        for name, mask in masks.items():
            mask[rows] = outline.faults[name]
        prefetch = partial(reader.prefetch, rows) if reader.is_remote else None
        table = self._table(reader, rows, outline._replace(faults=masks), partial(_place, ids), prefetch)
        return table, outline.planned

    def _table(
        self,
        reader: BlockReader,
        rows: Ints | None,
        outline: _Outline,
        place: Place,
        prefetch: Callable[[Ints], None] | None = None,
    ) -> Table:
        columns = {
            name: Column(spans_of(*outline.spans))
            if name == TARGETS and outline.spans
            else deferred_column(reader, self._names.get(name, name), field.dtype, rows, outline.faults.get(name))
            for name, field in self.fields.items()
        }
        return Table(self.dims, self.fields, columns, outline.sizes, place, prefetch=prefetch)


def _place(ids: Ints, index: int) -> str:
    return f"Example {index} (Example {ids[index]} of its source)"


class IndexedBlocks(_FolderBlocks):
    """Of a folder as its manifest binds it. Sizes are read from the index as they are asked for."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._binding = folder, folder.manifest["binding"]
        fields = fields_from_json(self._binding["fields"])
        super().__init__(folder.reader, tuple(self._binding["dims"]), fields, {})

    @property
    def summary(self) -> Summary:
        return Summary(*(np.array(self._binding[key], np.int64) for key in ("totals", "largest")))

    @property
    def block_totals(self) -> Ints | None:
        indexes = self._folder.manifest["indexes"]
        return np.concatenate([from_text(one["totals"]) for one in indexes]) if "totals" in indexes[0] else None

    def fingerprint_of(self, count: int) -> str | None:
        ends, indexes = np.cumsum([part.rows.sum() for part in self._folder.parts]), self._folder.manifest["indexes"]
        if not self._folder.manifest.get("is_merged") or count not in ends:
            return None
        return derived([one["fingerprint"] for one in indexes[: np.searchsorted(ends, count) + 1]])

    def sizes_of(self, ids: Ints | None) -> Ints:
        index = self._folder.index
        entries = index.whole() if ids is None else index.some(*self._reader.locate(ids))
        return entries.sizes(self._binding["planned"])

    def _whole(self) -> tuple[Table, Ints]:
        outline = self._of(self._folder.index.whole())
        return self._table(self._reader, None, outline, example_number), outline.planned

    def _outline(self, ids: Ints, blocks: Ints, rows: Ints) -> _Outline:
        return self._of(self._folder.index.some(blocks, rows))

    def _of(self, entries: Entries) -> _Outline:
        binding = self._binding
        sizes = entries.sizes(binding["sizes"])
        planned = sizes if binding["planned"] == binding["sizes"] else entries.sizes(binding["planned"])
        faults = {name: entries.mask(position) for name, position in binding["faults"].items()}
        return _Outline(sizes, planned, faults, entries.spans())


class MeasuredBlocks(_FolderBlocks):
    """Of a folder that was opened whole, since the options of `load` bind its columns in another way."""

    def __init__(self, reader: BlockReader, names: Mapping[str, str], table: Table, planned: Ints) -> None:
        super().__init__(reader, table.dims, table.fields, names)
        self._all, self._planned = table, planned

    @property
    def summary(self) -> Summary:
        return Summary.of(self._planned)

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._planned if ids is None else self._planned.take(ids, axis=0)

    def _whole(self) -> tuple[Table, Ints]:
        return self._all, self._planned

    def _outline(self, ids: Ints, blocks: Ints, rows: Ints) -> _Outline:
        columns = self._all.columns
        faults = {name: column.faulty.mask[ids] for name, column in columns.items() if column.faulty}
        has_spans = TARGETS in columns and isinstance(columns[TARGETS].values, Spans)
        spans = self._all.select(ids).turns().as_runs(len(ids)) if has_spans else None
        return _Outline(self._all.sizes.take(ids, axis=0), self.sizes_of(ids), faults, spans)


def deferred_column(
    reader: BlockReader, name: str, dtype: np.dtype[Any], rows: Ints | None = None, faulty: Array | None = None
) -> Column:
    """The column `name` as numbers of `dtype`, or as objects. `faulty` is a mask of all the reader's rows."""
    kind = reader.schema.field(name).type

    def deferred(make: "partial[Chunk]", dtype: Any) -> Numbers:
        counts, sizes = reader.spots["rows"].tolist(), (reader.spots["end"] - reader.spots["start"]).tolist()
        key = repr((make.func.__name__, make.args))
        return Numbers([Deferred(counts[n], size, reader, n, make, key) for n, size in enumerate(sizes)], dtype)

    def texts(kind: pa.DataType) -> Objects:
        return text_objects(deferred(partial(_text, name), np.dtype(np.uint8)), kind)

    if is_json(kind):
        numbers, held = _json_numbers, partial(decoded, texts(kind.storage_type).take)
    elif is_exact(kind):
        numbers, held = _exact_numbers, partial(_take_exact, texts(kind.storage_type).take)
    else:
        numbers, held = _plain_numbers, partial(_take, reader, name)
    values: Numbers | Objects
    if not dtype.hasobject:
        stored = number_type(kind) if numbers is _plain_numbers else None
        values = deferred(partial(numbers, name, dtype if stored is None else stored), dtype)
    elif any(kind == text for text in WIDE_TEXT):
        values = texts(kind)
    else:
        values = Objects(int(reader.block_starts[-1]), held, None)
    return Column(values, rows, None if faulty is None else Faults.of(name, faulty, held))


def _plain_numbers(name: str, dtype: np.dtype[Any], batch: pa.RecordBatch) -> Chunk:
    return numbers_chunk(batch.column(name), dtype)


def _json_numbers(name: str, dtype: np.dtype[Any], batch: pa.RecordBatch) -> Chunk:
    return numbers_chunk(numbers_among(batch.column(name).storage).cast(pa.from_numpy_dtype(dtype)), dtype)


def _exact_numbers(name: str, dtype: np.dtype[Any], batch: pa.RecordBatch) -> Chunk:
    rows = [np.zeros(0, dtype)] * batch.num_rows
    for row, value in enumerate(exact_values(batch.column(name).to_pylist())):
        with suppress(TypeError, ValueError, OverflowError):  # The index marks such a row as faulty.
            rows[row] = np.asarray(value, dtype).ravel()
    return Chunk(len(rows), starts_of(np.array([len(row) for row in rows])), np.concatenate(rows))


def _text(name: str, batch: pa.RecordBatch) -> Chunk:
    array = batch.column(name)
    return text_chunk(getattr(array, "storage", array))


def _take(reader: BlockReader, name: str, rows: Ints) -> Array:
    owners = np.searchsorted(reader.block_starts, rows, side="right") - 1
    numbers = sorted(set(owners.tolist()))
    arrays = {number: batch.column(name) for number, batch in zip(numbers, reader.batches(numbers), strict=True)}
    places = zip(owners.tolist(), (rows - reader.block_starts[owners]).tolist(), strict=True)
    return np.fromiter((arrays[number][row].as_py() for number, row in places), object, len(rows))


def _take_exact(take_texts: Callable[[Ints], Array], rows: Ints) -> Array:
    return exact_values(take_texts(rows))
