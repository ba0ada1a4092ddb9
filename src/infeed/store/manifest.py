"""The manifest of prepared data, `infeed.json`, which describes the other files of its folder.

The part files `shard-00000.arrow`, ... are plain Arrow files with one schema, and hold all the data. Their record
batches are the blocks. Or they are the user's files of bare tokens, which lie elsewhere. The index files have what
planning must know of each example: see `index.py`. Small data has one, `index.bin`, and else each part has its own.
The manifest has these keys:

    version, key     of the format, and of the input and options that the folder was made from
    examples, source, text, input_fingerprint, skipped, warnings    what was read, and what reading it showed
    yields           in the cache: how many examples each table of records gave
    planning         what was said of the dimensions: see `Planning`
    schema           of the part files, serialised by Arrow, in base 64. Token ids may be narrower than their `dtype`.
    parts            for each file: its size, the rows of its blocks, and the bytes and checksum of each and of the
                     footer. For bare tokens: their dtype, where they start, and their separator or Megatron's index.
    indexes          for each file: its size and checksum, and the bytes of each block's entry and the total of its
                     sizes. If the parts were described apart: the fingerprint of its own, and its own positions.
    blocks           the keys of those two that have a number for each block, which are stored here for all files
                     together: how many each file has, and then the numbers, both packed by `planes.as_text`
    positions, spans what the entries hold
    columns          for each, its dtype and shape, and where the index has the sizes that vary and a mask of faults
    declared         where the index has the declared sizes
    records          if some record gave several examples: where the index has how far each lies behind the first
    digests          of each column, for the fingerprint. With `is_merged`, they are made of each part's.
    binding          what opening the folder whole with no options would find, if that is just its columns
    checksum         of all the above
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self, TypeAlias

import numpy as np

from infeed.store.cache import is_cached
from infeed.store.checksums import fields_checksum
from infeed.store.dimensions import INNER_MASK, Dimensions
from infeed.store.errors import damaged, parsing
from infeed.store.exact import dtype_named
from infeed.store.planes import as_text, from_text
from infeed.store.table import Field
from infeed.store.urls import Location

VERSION = 2
DECLARED = "infeed_declared_sizes"  # the column of the part files that holds the sizes that the user declared
RECORDS = "infeed_record"  # and the one with a number that the examples of one record share, if any do
_OF_BLOCKS = {"parts": ("rows", "bytes", "checksums"), "indexes": ("entries", "totals")}

Json: TypeAlias = dict[str, Any]


def sealed(manifest: Json) -> bytes:
    """The content of a manifest's file."""
    if manifest.get("version") == VERSION and "indexes" in manifest:
        manifest = manifest | {"blocks": {}}
        for files, keys in _OF_BLOCKS.items():
            for key in (key for key in keys if key in manifest[files][0]):
                each = [from_text(entry[key], np.uint64) for entry in manifest[files]]
                manifest["blocks"][key] = [as_text(list(map(len, each))), as_text(np.concatenate(each))]
            manifest[files] = [{key: entry[key] for key in entry if key not in keys} for entry in manifest[files]]
    return json.dumps({**manifest, "checksum": fields_checksum(manifest)}).encode()


def read_manifest(path: Location, content: bytes | None = None) -> Json:
    with parsing(path):
        manifest: Json = json.loads(path.read_bytes() if content is None else content)
        is_newer = manifest["version"] > VERSION
    # In the cache a later version has other keys, so a later number there is damage.
    if is_newer and not is_cached(path.parent):
        raise ValueError(
            f"{path} has version {manifest['version']} of the format, and this release reads up to version "
            f"{VERSION}. Upgrade infeed."
        )
    if manifest.pop("checksum", None) != fields_checksum(manifest):
        raise damaged(path)
    for key, (counts, numbers) in manifest.pop("blocks", {}).items():
        entries = manifest[next(files for files, keys in _OF_BLOCKS.items() if key in keys)]
        numbers, counts = from_text(numbers, np.uint64), from_text(counts).tolist()
        for entry, count, end in zip(entries, counts, accumulate(counts), strict=True):
            entry[key] = numbers[end - count : end]
    return manifest


def fields_as_json(fields: Mapping[str, Field]) -> list[list[Any]]:
    return [[name, one.dtype.name, one.axes] for name, one in fields.items()]


def fields_from_json(fields: list[list[Any]]) -> dict[str, Field]:
    return {name: Field(dtype_named(dtype), tuple(axes)) for name, dtype, axes in fields}


@dataclass(frozen=True)
class Planning:
    """What a folder keeps of its source's dimensions, as JSON values. They mean what they do in `Dimensions`."""

    declared: list[list[Any]] = field(default_factory=list)  # each a field, its axis and the dimension
    separate: list[str] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    unplanned: dict[str, int | None] = field(default_factory=dict)
    names: list[str] | None = None
    sized: list[str] = field(default_factory=list)  # those of the column DECLARED; if empty, that has all
    count: int | None = None
    margin: dict[str, int | str] = field(default_factory=dict)
    objection: str = ""  # as in `Schema`
    # If some columns unfold: all the source's fields. The examples of a view may be too few to show their types.
    fields: list[list[Any]] | None = None

    def for_columns(self, names: Mapping[str, str], stored: Collection[str]) -> Self:
        """For a choice among the `stored` columns. `names` go from their new names to the stored ones."""
        renamed = {old: new for new, old in names.items()}
        if renamed == {name: name for name in stored}:
            return self

        def kept_as(name: str) -> str | None:
            """A part or an axis of a column follows it. Any other name is of a field that a transform makes."""
            owners = [
                old for old in stored if name in (old, old + INNER_MASK) or name.startswith((f"{old}.", f"{old}:"))
            ]
            if (owner := max(owners, key=len, default=None)) is None:
                return name
            return renamed[owner] + name.removeprefix(owner) if owner in renamed else None

        def kept(names: list[str]) -> list[str]:
            return [new for new in map(kept_as, names) if new]

        def dimension(name: str) -> str:
            return kept_as(name) or name

        declared = [[new, axis, dimension(dim)] for name, axis, dim in self.declared if (new := kept_as(name))]
        in_use = {dim for _, _, dim in declared}
        return replace(
            self,
            declared=declared,
            separate=kept(self.separate),
            fixed=kept(self.fixed),
            optional=kept(self.optional),
            unplanned={dimension(dim): n for dim, n in self.unplanned.items() if kept_as(dim) or dim in in_use},
            names=None,
            fields=None,
            sized=list(map(dimension, self.sized)),
            margin={dimension(dim): one for dim, one in self.margin.items()},
            objection=self.objection if kept_as("labels") == "labels" else "",
        )

    def under(self, given: Dimensions) -> Dimensions:
        """The dimensions for a `load` that says something of them, or of their sizes."""
        return replace(
            given,
            declared=given.declared or {(name, axis): dim for name, axis, dim in self.declared},
            separate=given.separate.union(self.separate),
            fixed=given.fixed.union(self.fixed),
            optional=given.optional.union(self.optional),
            unplanned=self.unplanned | given.unplanned,
            lenient=True,
        )

    def alone(self) -> Dimensions:
        """The dimensions for a `load` that says nothing."""
        names = None if self.names is None else tuple(self.names)
        return replace(self.under(Dimensions()), names=names, sized=tuple(self.sized), count=self.count)
