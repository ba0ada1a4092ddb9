"""Opening a folder of any version of the format. Nothing else knows of the earlier ones.

Version 1.3 has one index, under `index`, and plain lists for the blocks of its files, with their ends for their bytes.

Versions 1 to 1.2 have the same part files as the present one, listed under `shards`, and these beside them:

    sizes.npy        int32: for each example, the size of each axis that is None in the manifest's `shapes`
    spans.npy, span_counts.npy    for pairs and chats: the start and end of every span, and how many each example has
    declared.npy     in 1.2, with `planning` in the manifest: the declared sizes

Version 1.1 adds `irregular` columns, which have no sizes on file and are measured on opening. Any of the three may have
an `index`, whose entries follow the array in `sizes.npy`. They are packed as the present ones are, but hold only the
sizes along the dimensions, then those to plan with if `planned` counts any, and then a mask for each `faulty` field.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.store.cache import MANIFEST
from infeed.store.column import Column, Measured
from infeed.store.dimensions import TARGETS
from infeed.store.errors import parsing
from infeed.store.fingerprint import derived
from infeed.store.from_arrow import measure, number_type, stored_targets
from infeed.store.manifest import VERSION, Json, read_manifest
from infeed.store.numbers import Numbers
from infeed.store.planes import as_text
from infeed.store.prepared import Folder, deferred_column
from infeed.store.ranges import File, LocalFile, file_at
from infeed.store.targets import SPANS, spans_of
from infeed.store.urls import Location

_SIZES, _DECLARED, _SPANS, _SPAN_COUNTS = OLD_FILES = "sizes.npy", "declared.npy", "spans.npy", "span_counts.npy"
_LARGE = 1 << 25  # bytes


def open_any_version(
    path: Location, files: dict[str, File] | None = None, storage_options: Mapping[str, Any] | None = None
) -> Folder:
    """The arguments are those of a Folder."""
    content = None
    if isinstance(earlier := (files or {}).get(MANIFEST), LocalFile):
        content = earlier.copied(0, earlier.content().size)
    manifest = read_manifest(path / MANIFEST, content)
    if manifest["version"] == VERSION:
        return Folder(path, manifest, files, storage_options)
    return Folder(path, _from_1_3(manifest), files) if manifest["version"] == 1.3 else _OldFolder(path, manifest, files)


def file_names(manifest: Json) -> set[str]:
    """Of the files that a manifest of any version lists."""
    entries = [*manifest.get("parts", ()), *manifest.get("shards", ()), *manifest.get("indexes", ())]
    return {entry["file"] for entry in entries} | set(["index.bin"] * (manifest["version"] == 1.3))


def _from_1_3(old: Json) -> Json:
    def part(entry: Json) -> Json:
        blocks = {"rows": entry["rows"], "bytes": np.diff(entry["ends"], prepend=0)}
        blocks["checksums"] = [int(one, 16) for one in entry["checksums"]]
        return {"file": entry["file"], "size": entry["ends"][-1]} | {key: as_text(one) for key, one in blocks.items()}

    manifest = old | {"parts": list(map(part, old["parts"])), "indexes": []}
    if index := old["index"]:
        entry = {"file": index["file"], "size": index["ends"][-1], "checksum": index["checksums"][0]}
        manifest |= {"indexes": [entry | {"entries": as_text(index["entries"])}]}
        manifest |= {key: index[key] for key in ("positions", "spans")}
    return manifest


def _upgraded(old: Json) -> Json:
    """With the keys of version 1.3. Of `columns` it has just the names, and of `declared` whether any are."""
    columns = dict.fromkeys([*old["shapes"], *old.get("irregular", ())])
    declared = [entry for entry in old.get("dims", ()) if "planning" in old or entry[0] in columns]
    # Digests of a large folder were of a sample. The checksums of its blocks stand for the rest.
    is_large = sum(part["ends"][-1] for part in old["shards"]) > _LARGE
    rest = "+" + derived([part["checksums"] for part in old["shards"]]) if is_large else ""
    manifest = old | {
        "digests": {name: digest + rest for name, digest in old["digests"].items()},
        "planning": {**old.get("planning", {}), "declared": declared, "separate": old["separate"]},
        "parts": old["shards"],
        "columns": columns,
        "declared": _DECLARED in old["arrays"],
        "index": None,
        "binding": None,
    }
    if not (index := old.get("index")):
        return manifest
    dims, planned = index["dims"], index.get("planned", 0)
    positions = list(range(len(dims) + planned + len(index["faulty"])))
    axes = {name: axes for name, _, axes in index["fields"]}
    return manifest | {
        "schema": index["schema"],
        "index": {
            "file": _SIZES,
            "ends": [index["end"]],
            "checksums": [old["arrays"][_SIZES]],
            "entries": index["entries"],
            "positions": len(positions),
            "spans": dims.index(axes[TARGETS][0]) if index["has_spans"] else None,
        },
        "binding": {
            **{key: index[key] for key in ("dims", "fields", "totals", "largest")},
            "fingerprint": derived(index["fingerprint"], rest) if rest else index["fingerprint"],
            "sampled_fingerprint": index["fingerprint"],
            "sizes": positions[: len(dims)],
            "planned": positions[len(dims) : len(dims) + planned] or positions[: len(dims)],
            "faults": dict(zip(index["faulty"], positions[len(dims) + planned :], strict=True)),
        },
    }


class _OldFolder(Folder):
    def __init__(self, path: Location, manifest: Json, files: dict[str, File] | None) -> None:
        super().__init__(path, _from_1_3(_upgraded(manifest)), files)
        self._arrays = {name: file_at(self.path / Path(name).name, None, self.files) for name in manifest["arrays"]}

    @cached_property
    def schema(self) -> pa.Schema:
        return super().schema if "schema" in self.manifest else self.parts[0].schema()

    def _array(self, name: str) -> Ints:
        with parsing(self.path / name):
            content = self._arrays[name].read(0, None, self.manifest["arrays"][name])
            np.lib.format.read_magic(file := pa.BufferReader(content))
            shape, _, _ = np.lib.format.read_array_header_1_0(file)
            return np.frombuffer(content, "<i4", np.prod(shape), file.tell()).reshape(shape)

    def _table(self) -> pa.Table:
        if self.reader.is_remote:
            return pa.Table.from_batches(self.reader.batches(list(range(len(self.reader.spots)))))
        return pa.Table.from_batches([batch for part in self.parts for batch in part.batches()])

    def measured(self) -> tuple[dict[str, Measured], Ints | None]:
        shapes, irregular = self.manifest["shapes"], self.manifest.get("irregular", ())
        has_plain_spans = SPANS in self.schema.names and _SPANS not in self._arrays
        table = self._table() if irregular or has_plain_spans else self.schema.empty_table()
        sizes, measured = iter(self._array(_SIZES).reshape(self.manifest["examples"], -1).T), dict[str, Measured]()
        for name, kind in zip(self.schema.names, self.schema.types, strict=True):
            if name in shapes:
                dtype = np.dtype(object) if (numeric := number_type(kind)) is None else numeric
                shape = [next(sizes) if size is None else size for size in shapes[name]]
                measured[name] = deferred_column(self.reader, name, dtype), shape
            elif name in irregular:
                with parsing(self.path / "shard-*.arrow"):
                    table[name].validate(full=True)
                    (values, _, faulty), shape = measure(name, table[name], None, example_number)
                dtype = values.dtype if isinstance(values, Numbers) else np.dtype(object)
                measured[name] = deferred_column(self.reader, name, dtype, None, faulty.mask if faulty else None), shape
        if _SPANS in self._arrays:
            spans = spans_of(self._array(_SPANS).ravel(), 2 * starts_of(self._array(_SPAN_COUNTS)))
            measured[TARGETS] = Column(spans), []
        elif has_plain_spans:
            measured |= stored_targets(table, None, example_number)
        return measured, self._array(_DECLARED) if _DECLARED in self._arrays else None
