"""Writing prepared data, in bounded memory and so that a killed run can continue."""

import base64
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from infeed.arrays.paging import mapped
from infeed.arrays.runs import even_split, starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import example_number
from infeed.store.arrow_types import Unfit, merge_schemas, widen
from infeed.store.blocks import PartFile, spots_of
from infeed.store.cache import MANIFEST, is_cached
from infeed.store.checksums import checksum
from infeed.store.column import Column, Faults, Measured, Objects
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.exact import OBJECTS, VALUES, exact_values
from infeed.store.fingerprint import Digests, column_digest, digest, sampled
from infeed.store.from_arrow import measure, stored_targets
from infeed.store.from_python import measure_records
from infeed.store.index import IndexBuilder
from infeed.store.manifest import DECLARED, RECORDS, VERSION, Json, Planning, fields_as_json, read_manifest, sealed
from infeed.store.numbers import Numbers
from infeed.store.prepared import digests_of
from infeed.store.table import Summary
from infeed.store.targets import SPANS, span_runs, spans_of
from infeed.store.unfolding import unfold_and_bind
from infeed.store.versions import OLD_FILES

_INDEX = "index.bin"
_JOURNAL = "journal.json"  # the part files finished so far, and how far into the input they reach
# A kill loses the open file. Files start small and double, so that it never loses most of the work.
_MOST_TABLES = 256
# Blocks grow with the data, so that many ranks can share out even a small corpus by blocks.
_LEAST_BLOCK, _MOST_BLOCK, _BLOCKS_BEFORE = 1 << 16, 1 << 20, 512  # bytes, bytes, and how many such came before


def is_data_file(name: str) -> bool:
    """Whether a file of this name in a prepared folder, of any version, is one that its manifest would list."""
    return bool(re.fullmatch(r"shard-\d+\.arrow", name)) or name in (_INDEX, *OLD_FILES)


def _write_whole(path: Path, pieces: Iterable[bytes]) -> list[int]:
    """The file appears whole or not at all. Returns the size of each piece."""
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            sizes = [file.write(piece) for piece in pieces]
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return sizes


class _OpenFile:
    """A part file that is being written. It gets its name once it is whole."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._path, self._draft = path, path.with_suffix(".draft")
        self._file = self._draft.open("wb")
        self._writer = pa.ipc.new_file(self._file, schema)
        self.rows: list[int] = []
        self._ends: list[int] = []
        self.tables = 0

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, table: pa.Table, blocks: int = 1) -> None:
        batch = pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)
        for first, end in pairwise(starts_of(even_split(table.num_rows, blocks)).tolist()):
            self._writer.write_batch(batch[first:end])
            self.rows.append(end - first)
            self._ends.append(self.size)
        self.tables += 1

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._draft.unlink(missing_ok=True)

    def close(self) -> Json:
        """Returns the file's entry in the manifest."""
        self._writer.close()
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        self._draft.replace(self._path)
        content = mapped(self._path)
        ends = [*self._ends, content.size]
        checksums = [checksum(content[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        return {"file": self._path.name, "rows": self.rows, "ends": ends, "checksums": checksums}


class Writer:
    """Takes the data a table at a time, after the files that an earlier run with the same `key` finished.

    Attributes:
        examples: How many it holds.
        progress: What the caller said at the `checkpoint` after the last of them. It is empty before the first.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key, self._in_cache = folder, key, is_cached(folder.parent)
        self._open: _OpenFile | None = None
        self._schema: pa.Schema | None = None
        self._entries: list[Json] = []
        self.progress: Json = {}
        with suppress(ValueError):  # If anything is unsound, the work starts anew.
            if (journal := read_manifest(folder / _JOURNAL))["key"] == key:
                for entry in journal["parts"]:
                    (part := PartFile(folder, entry)).check()
                self._schema, self._entries, self.progress = part.schema(), journal["parts"], journal["progress"]
        kept = {_JOURNAL, *(entry["file"] for entry in self._entries)}
        for path in folder.iterdir():
            if path.name not in kept:
                path.unlink()
        self.examples = sum(sum(entry["rows"]) for entry in self._entries)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        if self._open:
            self._open.abandon()

    def add(self, table: pa.Table, where: str) -> None:
        """`where` names the table's first example."""
        schema = merge_schemas(self._schema, table.schema, where)
        try:
            table = widen(table, schema, where)
        except Unfit as error:
            self._close_file()
            self._schema = error.avoided(schema)
            return self.add(table, where)
        if self._open and schema != self._schema:
            self._close_file()
        self._schema = schema
        self._open = self._open or _OpenFile(self._folder / f"shard-{len(self._entries):05}.arrow", schema)
        written = self._open.size + sum(entry["ends"][-1] for entry in self._entries)
        blocks = round(table.nbytes / min(_MOST_BLOCK, max(_LEAST_BLOCK, written // _BLOCKS_BEFORE)))
        self._open.add(table, 1 if self._in_cache else max(1, min(blocks, table.num_rows)))
        self.examples += table.num_rows

    def checkpoint(self, progress: Json) -> None:
        """Call this after each table, with what a later run must know to go on from there."""
        self.progress = progress
        if self._open and self._open.tables >= min(_MOST_TABLES, 2 << len(self._entries)):
            self._close_file()

    def _close_file(self) -> None:
        if self._open:
            self._entries.append(self._open.close())
            self._open = None
            journal = {"version": VERSION, "key": self._key, "parts": self._entries, "progress": self.progress}
            _write_whole(self._folder / _JOURNAL, [sealed(journal)])

    def forget(self) -> None:
        """Keep a later run from continuing this one."""
        (self._folder / _JOURNAL).unlink(missing_ok=True)

    def _widen_files(self, name: str) -> None:
        """Give the files that were written before a column widened the final schema."""
        for index, entry in enumerate(self._entries):
            part = PartFile(self._folder, entry)
            if (batches := part.batches())[0].schema != self._schema:
                self._open = _OpenFile(self._folder / entry["file"], self._schema)
                try:
                    for batch in batches:
                        self._open.add(widen(pa.table(batch), self._schema, name))
                except Unfit as error:
                    self._open.abandon()
                    self._schema = error.avoided(self._schema)
                    return self._widen_files(name)
                self._entries[index], self._open = self._open.close(), None

    def finish(self, description: Json, planning: Planning) -> None:
        """Write the index and the manifest, and delete what an earlier preparation left in the final folder."""
        self._close_file()
        self._widen_files(description["source"])
        parts = [PartFile(self._folder, entry) for entry in self._entries]
        table = pa.Table.from_batches([batch for part in parts for batch in part.batches()])
        index = IndexBuilder()
        described = _describe(
            table, bool(description["text"]), None if self._in_cache or planning.fields else planning, index
        )
        entries = _write_whole(self._folder / _INDEX, index.packed(spots_of(parts)))
        listed = {"file": _INDEX, "ends": [sum(entries)], "checksums": [checksum(mapped(self._folder / _INDEX))]}
        manifest = {
            "version": VERSION,
            "key": self._key,
            "examples": self.examples,
            **description,
            "planning": asdict(planning),
            "schema": base64.b64encode(table.schema.serialize()).decode(),
            "parts": self._entries,
            "index": {**listed, "entries": entries, **index.description()},
            **described,
        }
        _write_whole(self._folder / MANIFEST, [sealed(manifest)])
        final = self._folder.parent
        for path in [final / MANIFEST, *(path for path in final.iterdir() if is_data_file(path.name))]:
            path.unlink(missing_ok=True)
        self.forget()


def _describe(table: pa.Table, is_text: bool, planning: Planning | None, index: IndexBuilder) -> Json:
    """Add the numbers of the examples to `index`, and return what the manifest says of the columns.

    Without `planning` the data gets no binding. Entries of the cache, and data that unfolds, are always opened whole.
    """
    count, apart = table.num_rows, (DECLARED, RECORDS, SPANS) if is_text else (DECLARED, RECORDS)
    measured = {name: _measured(name, table[name]) for name in table.column_names if name not in apart}
    described: Json = {
        "columns": {name: _column_entry(one, index) for name, one in measured.items()},
        "digests": {name: column_digest(one[0], count, array=table[name]) for name, one in measured.items()},
    }
    if SPANS in table.column_names and (is_text or stored_targets(table, None, example_number)):
        cuts, starts = span_runs(table[SPANS].combine_chunks())
        cuts = cuts.astype(np.int32, copy=False)
        shape = measured[TOKENS][1] if TOKENS in measured else []
        index.add_spans((cuts, starts), np.broadcast_to(shape[0] if shape else 0, count))
        measured[TARGETS] = Column(spans_of(cuts, starts)), []
        if is_text:
            described["digests"][SPANS] = column_digest(measured[TARGETS][0], count)
    declared = None
    if DECLARED in table.column_names:
        declared = table[DECLARED].combine_chunks().flatten().to_numpy().reshape(count, -1)
    described["declared"] = [] if declared is None else list(map(index.add, declared.T))
    if RECORDS in table.column_names:
        described["records"] = index.add(_since_first(table[RECORDS]))
    digests = digests_of(described, {name: name for name in measured})
    return described | {"binding": planning and _binding(measured, count, declared, planning, digests, index)}


def _since_first(records: pa.ChunkedArray) -> Ints:
    """For each example, how far it lies behind the first of its record. One with a null is a record alone."""
    numbers, examples = records.fill_null(-1).to_numpy(), np.arange(len(records))
    _, firsts, owners = np.unique(numbers, return_index=True, return_inverse=True)
    return np.where(numbers < 0, 0, examples - firsts[owners])


def _measured(name: str, column: pa.ChunkedArray) -> Measured:
    if column.type == VALUES:
        return measure_records([{name: value} for value in exact_values(column.to_pylist())], example_number)[name]
    if column.type != OBJECTS:
        return measure(name, column, None, example_number)
    take = partial(_take_objects, column)
    faults = Faults.of(name, column.is_null().to_numpy(), take) if column.null_count else None
    return Column(Objects(len(column), take, None), None, faults), []


def _take_objects(column: pa.ChunkedArray, rows: Ints) -> Array:
    return exact_values([column[row].as_py() for row in rows.tolist()])


def _column_entry(measured: Measured, index: IndexBuilder) -> Json:
    (values, _, faulty), shape = measured
    return {
        "dtype": values.dtype.name if isinstance(values, Numbers) else "object",
        "shape": [size if isinstance(size, int) else {"at": index.add(size)} for size in shape],
        "faults": index.add(faulty.mask) if faulty else None,
    }


def _binding(
    measured: dict[str, Measured],
    count: int,
    declared: Ints | None,
    planning: Planning,
    digests: Digests,
    index: IndexBuilder,
) -> Json | None:
    """None for data that binds only with options, or whose fields are not the columns on file."""
    try:
        table, dimensions = unfold_and_bind(measured, count, planning.alone())
    except ValueError:
        return None
    if table.wholes:
        return None
    dims = dimensions.planned(table.dims)
    planned = table.sizes[:, : len(dims)]
    if declared is not None:
        planned = planned.copy()
        planned[:, [dims.index(dim) for dim in dimensions.sized or dims]] = declared
    return {
        "dims": table.dims,
        "fields": fields_as_json(table.fields),
        "sizes": list(map(index.add, table.sizes.T)),
        "planned": list(map(index.add, planned.T)),
        "faults": {name: index.add(column.faulty.mask) for name, column in table.columns.items() if column.faulty},
        "fingerprint": digest(planned, *digests),
        **({} if sampled(digests) == digests else {"sampled_fingerprint": digest(planned, *sampled(digests))}),
        **{name: numbers.tolist() for name, numbers in Summary.of(planned)._asdict().items()},
    }
