"""The format of prepared data, and opening it.

A folder holds plain Arrow files (`shard-00000.arrow`, ...), `sizes.npy`, for responses and chats `spans.npy` and
`span_counts.npy`, and the manifest `infeed.json`. The manifest has a checksum of itself, of each `.npy` file and
of each record batch, and each is checked before it is used.

Version 1.1 adds `irregular` to the manifest: columns with nulls, with lists that are no arrays, or of JSON text. They
have no sizes on file, and are measured on opening. A folder without any is written as version 1.

Version 1.2 adds `planning`: what `load` was told of the dimensions, and the margin. If sizes were declared, they are
the column `infeed_declared_sizes` and the file `declared.npy`. Only a folder that has `planning` is written so.

Any may have an `index` in the manifest, which a reader is free to ignore. It says what opening the folder whole
with no options would find, and where each block's entry lies: see `index.py`.
"""

import base64
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.store.cache import MANIFEST, cache_root
from infeed.store.checksums import fields_checksum
from infeed.store.column import Column, Measured, Objects, Spans
from infeed.store.deferred import deferred_column
from infeed.store.dimensions import TARGETS, Dimensions
from infeed.store.errors import damaged, parsing
from infeed.store.from_arrow import measure, number_type, stored_targets
from infeed.store.index import Contents, Index
from infeed.store.ranges import File, LocalFile, file_at
from infeed.store.shelf import MAGIC, Shards, Shelf, spots_of
from infeed.store.targets import SPANS, spans_of
from infeed.store.urls import Location

VERSION = 1
IRREGULAR, LATEST = 1.1, 1.2
SIZES = "sizes.npy"
DECLARED, DECLARED_FILE = "infeed_declared_sizes", "declared.npy"
_ENTRIES = "data"

Json = dict[str, Any]


def sealed(manifest: Json) -> bytes:
    return json.dumps({**manifest, "checksum": fields_checksum(manifest)}).encode()


def read_manifest(path: Location) -> Json:
    with parsing(path):
        manifest: Json = json.loads(path.read_bytes())
        is_newer = manifest["version"] > LATEST
    if is_newer and not (isinstance(path, Path) and is_cached(path.parent)):  # A later version has another key there.
        raise ValueError(
            f"{path} has version {manifest['version']} of the format, and this release reads up to version "
            f"{LATEST}. Upgrade infeed."
        )
    if manifest.pop("checksum", None) != fields_checksum(manifest):
        raise damaged(path)
    return manifest


class ShardFile:
    """An Arrow file in parts: the schema, each record batch, and the footer. `entry` is from the manifest."""

    def __init__(self, folder: Location, entry: Json, disposable: bool = False) -> None:
        self.path, self.rows = folder / Path(entry["file"]).name, entry["rows"]
        self._ends, self._checksums = entry["ends"], entry["checksums"]
        self.file = file_at(self.path, self._ends[-1], disposable)

    def check(self, part: int) -> pa.Buffer:
        """Part `i` is record batch `i`, the first with the schema before it. The last part is the footer."""
        return self.file.read(self._ends[part - 1] if part else 0, self._ends[part], self._checksums[part])

    def check_all(self) -> None:
        for part in range(len(self._ends)):
            self.check(part)

    def schema(self) -> pa.Schema:
        with parsing(self.path):
            return pa.ipc.open_file(MAGIC + self.check(len(self.rows)).to_pybytes()).schema

    def batches(self) -> list[pa.RecordBatch]:
        """Those of a local file are left unread, and so unchecked."""
        self.check(len(self.rows))
        parts = map(self.check, range(len(self._ends)))
        with parsing(self.path):
            reader = pa.ipc.open_file(self.file.content() if isinstance(self.file, LocalFile) else b"".join(parts))
            batches = [reader.get_batch(i) for i in range(reader.num_record_batches)]
            for batch in batches:
                batch.validate()
        if [batch.num_rows for batch in batches] != self.rows:
            raise damaged(self.path)
        return batches


class Folder:
    """Prepared data, opened but not yet bound to dimensions."""

    def __init__(self, path: Location, again: bool = False, lazily: bool = False) -> None:
        """Unless it is opened `again`, an entry of the cache is checked whole, and what reading warned of is said.

        Opened `lazily`, nothing is read but the manifest.
        """
        self.path, self.manifest = path.absolute() if isinstance(path, Path) else path, read_manifest(path / MANIFEST)
        self.in_cache = isinstance(path, Path) and is_cached(path)
        self.shards = [ShardFile(self.path, entry, self.in_cache) for entry in self.manifest["shards"]]
        sizes = {SIZES: self.manifest["index"]["end"]} if "index" in self.manifest else {}
        self._sides = {name: file_at(self.path / Path(name).name, sizes.get(name)) for name in self.manifest["arrays"]}
        for shard in self.shards if self.in_cache and not again else ():
            shard.check_all()
        if not lazily:
            self.check_sides()
        for message in () if again else self.manifest.get("warnings", ()):
            warnings.warn(message, stacklevel=2)

    def check_sides(self) -> None:
        """All but the record batches."""
        for shard in self.shards:
            shard.check(len(shard.rows))
        for name in self._sides:
            self._side(name)

    def _side(self, name: str) -> pa.Buffer:
        return self._sides[name].read(0, None, self.manifest["arrays"][name])

    def _array(self, name: str) -> Ints:
        with parsing(self.path / name):
            np.lib.format.read_magic(file := pa.BufferReader(content := self._side(name)))
            shape, _, _ = np.lib.format.read_array_header_1_0(file)
            return np.frombuffer(content, "<i4", np.prod(shape), file.tell()).reshape(shape)

    @cached_property
    def shelf(self) -> Shelf:
        entries, index = self.manifest["shards"], self.manifest.get("index")
        schema = (
            pa.ipc.read_schema(pa.py_buffer(base64.b64decode(index["schema"]))) if index else self.shards[0].schema()
        )
        files: list[File] = [shard.file for shard in self.shards]
        heads = [(entry["ends"][0], entry["checksums"][0]) for entry in entries]
        has_dictionaries = any("dictionary<" in str(kind) for kind in schema.types)
        return Shelf(Shards(files, heads, schema, has_dictionaries), spots_of(entries))

    def index(self) -> Index:
        facts = self.manifest["index"]
        bounds = starts_of(np.array(facts["entries"]))
        return Index(self._sides[SIZES], bounds + facts["end"] - bounds[-1], Contents.from_json(facts), self.shelf)

    @cached_property
    def _table(self) -> pa.Table:
        if self.shelf.is_remote:
            return pa.Table.from_batches(self.shelf.batches(list(range(len(self.shelf.spots)))))
        return pa.Table.from_batches([batch for shard in self.shards for batch in shard.batches()])

    def measured(self) -> dict[str, Measured]:
        """Reads all the sizes, and the irregular columns."""
        if not self.shelf.is_remote:
            self.check_sides()
        schema, measured = self.shelf.shards.schema, {}
        sizes = iter(self._array(SIZES).reshape(self.manifest["examples"], -1).T)
        for name, kind in zip(schema.names, schema.types, strict=True):
            if (shape := self.manifest["shapes"].get(name)) is not None:
                column = deferred_column(
                    self.shelf, name, np.dtype(object) if (dtype := number_type(kind)) is None else dtype
                )
                measured[name] = column, [next(sizes) if n is None else n for n in shape]
            elif name in self.manifest.get("irregular", ()):
                with parsing(self.path / "shard-*.arrow"):
                    self._table[name].validate(full=True)
                    (values, _, faulty), shape = measure(name, self._table[name], None, example_number)
                dtype = np.dtype(object) if isinstance(values, Objects | Spans) else values.dtype
                measured[name] = deferred_column(self.shelf, name, dtype, None, faulty.mask if faulty else None), shape
        if "spans.npy" in self._sides:
            spans = spans_of(self._array("spans.npy").ravel(), 2 * starts_of(self._array("span_counts.npy")))
            measured[TARGETS] = Column(spans), []
        elif SPANS in schema.names:
            measured |= stored_targets(self._table, None, example_number)
        vars(self).pop("_table", None)
        return measured

    def dimensions(self, given: Dimensions, names: Mapping[str, str]) -> Dimensions:
        """With what was stored with these columns. `names` go from their new names to those here."""
        dropped = {*self.manifest["shapes"], *self.manifest.get("irregular", ())} - set(names.values())
        renamed, dims = {old: new for new, old in names.items()}, self.manifest.get("dims", ())
        if self.planning:  # They may be of fields that a transform makes.
            stored = [[renamed.get(name, name), *rest] for name, *rest in dims if name not in dropped]
        else:
            stored = [entry for entry in dims if names.get(entry[0]) == entry[0]]
        given = given.or_stored(stored).picking(None, lenient=True)
        fixed, optional, unplanned = (
            {
                renamed.get(name, name): value
                for name, value in _keyed(self.planning.get(key, {}))
                if name not in dropped
            }
            for key in ("fixed", "optional", "unplanned")
        )
        given = replace(
            given,
            fixed=given.fixed.union(fixed),
            optional=given.optional.union(optional),
            unplanned=unplanned | given.unplanned,
        )
        return given.apart(new for new, old in names.items() if old in self.manifest["separate"])

    @property
    def planning(self) -> Json:
        return dict(self.manifest.get("planning", {}))

    def as_prepared(self, names: Mapping[str, str]) -> Dimensions:
        """The dimensions, for a `load` that says nothing of them or of their sizes."""
        order, sized, count = (self.planning.get(key) for key in ("names", "sized", "count"))
        dimensions = self.dimensions(Dimensions(), names)
        return replace(dimensions, names=order and tuple(order), sized=tuple(sized or ()), count=count)

    def declared(self) -> Ints | None:
        """`[n, k]`, for the dimensions in `planning["sized"]`, or if that is empty for all."""
        return self._array(DECLARED_FILE) if DECLARED_FILE in self._sides else None

    def digests(self, names: Mapping[str, str]) -> list[dict[str, str]]:
        """What `table_digests` would give for these columns."""
        stored = self.manifest["digests"]
        fields = {new: stored[old] for new, old in names.items() if old in stored}
        return [fields, {"spans": stored[SPANS]}] if "spans.npy" in self.manifest["arrays"] else [fields]


def _keyed(entries: Any) -> Iterable[tuple[str, Any]]:
    return (entries if isinstance(entries, dict) else dict.fromkeys(entries)).items()


def is_cached(folder: Path) -> bool:
    return (folder := folder.absolute()).parent.name == _ENTRIES and folder == cache_entry(folder.name).absolute()


def cache_entry(key: str) -> Path:
    return cache_root() / _ENTRIES / key
