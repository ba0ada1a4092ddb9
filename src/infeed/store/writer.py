"""Writing prepared data, in bounded memory and so that a killed run can continue."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.paging import mapped
from infeed.arrays.runs import even_split, starts_of
from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.store.cache import MANIFEST
from infeed.store.checksums import checksum
from infeed.store.column import Column, Measured
from infeed.store.fingerprint import column_digest, has_unsorted_keys
from infeed.store.from_arrow import measure, premeasured
from infeed.store.indexing import with_index
from infeed.store.json_text import is_json
from infeed.store.prepared import (
    DECLARED,
    DECLARED_FILE,
    IRREGULAR,
    LATEST,
    SIZES,
    VERSION,
    Json,
    ShardFile,
    is_cached,
    read_manifest,
    sealed,
)
from infeed.store.schemas import Unfit, conform, merge_schemas
from infeed.store.targets import SPANS, span_runs, spans_of

_JOURNAL = "journal.json"  # the shards finished so far
_SIDE_FILES = (SIZES, DECLARED_FILE, "spans.npy", "span_counts.npy")
# A kill loses the open shard. Shards start small and double, so that it never loses most of the work.
_MOST_BLOCKS = 256
# Record batches grow with the data, so that many ranks can share out even a small corpus by batches.
_LEAST_BATCH, _MOST_BATCH, _BATCHES_BEFORE = 1 << 16, 1 << 20, 512  # bytes, bytes, and how many such came before


def _write_whole(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class _OpenShard:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._path, self._draft = path, path.with_suffix(".draft")
        self._file = self._draft.open("wb")
        self._writer = pa.ipc.new_file(self._file, schema)
        self.rows: list[int] = []
        self._ends: list[int] = []
        self.blocks = 0

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, table: pa.Table, parts: int = 1) -> None:
        batch = pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)
        for first, end in pairwise(starts_of(even_split(table.num_rows, parts)).tolist()):
            self._writer.write_batch(batch[first:end])
            self.rows.append(end - first)
            self._ends.append(self.size)
        self.blocks += 1

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()

    def close(self) -> Json:
        """Returns the shard's entry in the manifest."""
        self._writer.close()
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        self._draft.replace(self._path)
        content = mapped(self._path)
        ends = [*self._ends, content.size]
        checksums = [checksum(content[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        return {"file": self._path.name, "blocks": self.blocks, "rows": self.rows, "ends": ends, "checksums": checksums}


class Writer:
    """Takes a table for each block. `blocks` and `examples` count those held, from an earlier run too."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key, self._in_cache = folder, key, is_cached(folder.parent)
        self._open: _OpenShard | None = None
        self._schema: pa.Schema | None = None
        self._entries: list[Json] = []
        with suppress(ValueError):  # Keep the shards up to the first that is not sound.
            journal = read_manifest(folder / _JOURNAL)
            for entry in journal["shards"] if journal["key"] == key else ():
                shard = ShardFile(folder, entry)
                shard.check_all()
                self._schema = merge_schemas(self._schema, shard.schema(), str(shard.path))
                self._entries.append(entry)
        kept = {_JOURNAL, *(entry["file"] for entry in self._entries)}
        for path in folder.iterdir():
            if path.name not in kept:
                path.unlink()
        self.blocks = sum(entry.get("blocks", len(entry["rows"])) for entry in self._entries)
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
            table = conform(table, schema, where)
        except Unfit as error:
            self._close_shard()
            self._schema = error.avoided(schema)
            return self.add(table, where)
        if self._open and schema != self._schema:
            self._close_shard()
        self._schema = schema
        self._open = self._open or _OpenShard(self._folder / f"shard-{len(self._entries):05}.arrow", schema)
        written = self._open.size + sum(entry["ends"][-1] for entry in self._entries)
        parts = round(table.nbytes / min(_MOST_BATCH, max(_LEAST_BATCH, written // _BATCHES_BEFORE)))
        self._open.add(table, 1 if self._in_cache else max(1, min(parts, table.num_rows)))
        self.blocks, self.examples = self.blocks + 1, self.examples + table.num_rows
        if self._open.blocks >= min(_MOST_BLOCKS, 2 << len(self._entries)):
            self._close_shard()

    def _close_shard(self) -> None:
        if self._open:
            self._entries.append(self._open.close())
            self._open = None
            journal = {"version": VERSION, "key": self._key, "shards": self._entries}
            _write_whole(self._folder / _JOURNAL, sealed(journal))

    def forget(self) -> None:
        """Keep a later run from continuing this one."""
        (self._folder / _JOURNAL).unlink(missing_ok=True)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for entry in self._entries:
            yield from ShardFile(self._folder, entry).batches()

    def _widen_shards(self, name: str) -> None:
        """Give the shards that were written before a column widened the final schema."""
        for index, entry in enumerate(self._entries):
            shard = ShardFile(self._folder, entry)
            if (batches := shard.batches())[0].schema != self._schema:
                self._open = _OpenShard(self._folder / entry["file"], self._schema)
                try:
                    for batch in batches:
                        self._open.add(conform(pa.table(batch), self._schema, name))
                except Unfit as error:
                    self._open.abandon()
                    self._schema = error.avoided(self._schema)
                    return self._widen_shards(name)
                self._open.blocks = entry.get("blocks", len(batches))
                self._entries[index], self._open = self._open.close(), None

    def _save(self, name: str, shape: tuple[int, ...], parts: Iterable[Ints]) -> Ints:
        with (self._folder / name).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<i4", "fortran_order": False, "shape": shape})
            for part in parts:
                file.write(part.astype("<i4").tobytes())
        return np.asarray(np.load(self._folder / name, mmap_mode="r"))

    def finish(self, description: Json) -> None:
        """Write the sizes and the manifest, and delete what an earlier preparation left in the final folder."""
        self._close_shard()
        self._widen_shards(description["source"])
        batches = list(self._batches())
        table = pa.Table.from_batches(batches)
        names = [name for name in table.column_names if not (name == SPANS and description["text"])]
        has_spans = len(names) < table.num_columns
        if "planning" in description and DECLARED in names:
            names.remove(DECLARED)
            shape = self.examples, len(table[DECLARED][0])
            self._save(DECLARED_FILE, shape, (array.flatten().to_numpy() for array in table[DECLARED].chunks))

        def measured(batch: pa.RecordBatch, name: str) -> Measured:
            return measure(name, pa.chunked_array([batch[name]]), None, example_number)

        irregular = {
            name: measure(name, table[name], None, example_number)[0]
            for name in names
            if is_json(table[name].type) or any(measured(batch, name)[0].faulty for batch in batches)
        }
        names = [name for name in names if name not in irregular]

        def shapes(batch: pa.RecordBatch) -> dict[str, list[Any]]:
            return {name: measured(batch, name)[1] for name in names}

        def varying(batch: pa.RecordBatch) -> Ints:
            found = [size for shape in shapes(batch).values() for size in shape if not isinstance(size, int)]
            return np.array(found, np.int32).T

        fixed = {name: [n if isinstance(n, int) else None for n in shape] for name, shape in shapes(batches[0]).items()}
        axes = sum(shape.count(None) for shape in fixed.values())
        saved = self._save(SIZES, (self.examples, axes)[: 1 if axes == 1 else 2], map(varying, batches))
        sizes = iter(saved.reshape(self.examples, axes).T)
        columns = {
            name: premeasured(table[name], [next(sizes) if n is None else n for n in shape])[0]
            for name, shape in fixed.items()
        } | irregular
        digests = {name: column_digest(column, self.examples) for name, column in columns.items()}
        if has_spans:
            arrays = table[SPANS].chunks
            counts = self._save("span_counts.npy", (self.examples,), (a.value_lengths().to_numpy() for a in arrays))
            spans = self._save("spans.npy", (int(counts.sum()), 2), (span_runs(array)[0] for array in arrays))
            digests[SPANS] = column_digest(Column(spans_of(spans.ravel(), 2 * starts_of(counts))), self.examples)
        written = [self._folder / name for name in _SIDE_FILES if (self._folder / name).exists()]
        # Revision 1 filled sparse dicts up with nulls.
        is_corrected = any(not column.faulty for column in irregular.values())
        if is_corrected or has_unsorted_keys(columns.values(), self.examples):
            description = description | {"revision": max(2, description.get("revision", 1))}
        if irregular:
            description = description | {"irregular": list(irregular)}
        manifest = {
            "version": LATEST if "planning" in description else IRREGULAR if irregular else VERSION,
            "key": self._key,
            "examples": self.examples,
            **description,
            "shapes": fixed,
            "digests": digests,
            "arrays": {path.name: checksum(mapped(path)) for path in written},
            "shards": self._entries,
        }
        _write_whole(self._folder / MANIFEST, sealed(manifest))
        if not self._in_cache:
            _write_whole(self._folder / MANIFEST, sealed(with_index(self._folder)))
        final = self._folder.parent
        for path in [final / MANIFEST, *final.glob("shard-[0-9]*.arrow"), *(final / name for name in _SIDE_FILES)]:
            path.unlink(missing_ok=True)
        self.forget()
