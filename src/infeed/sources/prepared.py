"""The format of prepared data, and opening it.

A folder holds plain Arrow files (`shard-00000.arrow`, ...), `sizes.npy`, for responses and chats `spans.npy` and
`span_counts.npy`, and the manifest `infeed.json`. The manifest has a checksum of itself, of each `.npy` file and
of each record batch. Opening checks all but the last, and a record batch is checked when it is first needed.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.sources.blocks import choose_names
from infeed.sources.cache import MANIFEST, Damaged, cache_root
from infeed.sources.checksums import checksum, fields_checksum
from infeed.sources.column import Measured
from infeed.sources.dimensions import Dimensions
from infeed.sources.files.binary import mapped
from infeed.sources.from_arrow import premeasured
from infeed.sources.from_python import Place
from infeed.sources.source import Stored, Tokens, targets_table
from infeed.sources.table import Table, example_number
from infeed.sources.text.layouts import SPANS

VERSION = 1

Json = dict[str, Any]


def sealed(manifest: Json) -> bytes:
    return json.dumps({**manifest, "checksum": fields_checksum(manifest)}).encode()


def _damaged(path: Path) -> Damaged:
    return Damaged(f"{path} is damaged or missing. Run `infeed prepare` again, or, if it is in the cache, load again.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError):
        raise _damaged(path) from None


def read_manifest(path: Path) -> Json:
    with _reading(path):
        manifest: Json = json.loads(path.read_bytes())
        is_newer = manifest["version"] > VERSION
    if is_newer:
        raise ValueError(
            f"{path} has version {manifest['version']} of the format, and this release reads up to version "
            f"{VERSION}. Upgrade infeed."
        )
    if manifest.pop("checksum", None) != fields_checksum(manifest):
        raise _damaged(path)
    return manifest


class Shard:
    """An Arrow file in parts: the schema, each record batch, and the footer. `entry` is from the manifest."""

    def __init__(self, folder: Path, entry: Json) -> None:
        self.path, self.rows = folder / Path(entry["file"]).name, entry["rows"]
        self._bounds, self._checksums = [0, *entry["ends"]], entry["checksums"]
        with _reading(self.path):
            self._content = mapped(self.path)
        if self._content.size != self._bounds[-1]:
            raise _damaged(self.path)
        self.check(len(self.rows))

    def check(self, part: int) -> None:
        """Part `i` is record batch `i`, the first with the schema before it. The last part is the footer."""
        if checksum(self._content[self._bounds[part] : self._bounds[part + 1]]) != self._checksums[part]:
            raise _damaged(self.path)

    def check_all(self) -> None:
        for part in range(len(self.rows)):
            self.check(part)

    def batches(self) -> list[pa.RecordBatch]:
        with _reading(self.path):
            reader = pa.ipc.open_file(self._content)
            batches = [reader.get_batch(i) for i in range(reader.num_record_batches)]
            for batch in batches:
                batch.validate()
        if [batch.num_rows for batch in batches] != self.rows:
            raise _damaged(self.path)
        return batches


class Folder:
    """Prepared data, opened but not yet bound to dimensions."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path.absolute(), read_manifest(path / MANIFEST)
        self.shards = [Shard(self.path, entry) for entry in self.manifest["shards"]]
        table = pa.Table.from_batches([batch for shard in self.shards for batch in shard.batches()])
        sizes = iter(self._array("sizes.npy").reshape(table.num_rows, -1).T)
        self.measured: dict[str, Measured] = {}
        for name in table.column_names:
            if (shape := self.manifest["shapes"].get(name)) is not None:
                with _reading(path / "shard-*.arrow"):
                    self.measured[name] = premeasured(table[name], [next(sizes) if n is None else n for n in shape])
        self.tokens = None
        if text := self.manifest["text"]:
            targets = None
            if "spans.npy" in self.manifest["arrays"]:
                targets = targets_table(self._array("spans.npy").ravel(), 2 * starts_of(self._array("span_counts.npy")))
            self.tokens = Tokens(text["pad_id"], text["eos_id"], text["closing"], targets)

    def _array(self, name: str) -> Ints:
        with _reading(self.path / name):
            if checksum(mapped(self.path / name)) == self.manifest["arrays"][name]:
                return np.asarray(np.load(self.path / name, mmap_mode="r", allow_pickle=False))
        raise _damaged(self.path / name)


class Prepared(Stored):
    def __init__(
        self,
        folder: Folder,
        dimensions: Dimensions,
        declared: Ints | None,
        columns: Mapping[str, str] | None = None,
        place: Place = example_number,
    ) -> None:
        self._arguments = folder.path, folder.manifest["key"], dimensions, declared, columns
        names = choose_names(list(folder.measured), columns, lambda _: str(folder.path))
        dimensions = dimensions.apart(new for new, old in names.items() if old in folder.manifest["separate"])
        measured = {new: folder.measured[old] for new, old in names.items()}
        table = Table(measured, folder.manifest["examples"], dimensions, place=place)
        super().__init__(table, dimensions, declared, folder.tokens)
        self._folder, self._names = folder, names
        self._parts = [(shard, part) for shard in folder.shards for part in range(len(shard.rows))]
        self._ends = np.cumsum([shard.rows[part] for shard, part in self._parts])
        self._unchecked = np.ones(len(self._parts), bool)
        self._all_checked = False

    def _table_for(self, examples: Ints) -> Table:
        if not self._all_checked:
            parts = np.searchsorted(self._ends[:-1], examples, side="right")
            for index in dict.fromkeys(parts[self._unchecked[parts]].tolist()):
                if self._unchecked[index]:  # Another thread may have come to it meanwhile.
                    self._check(*self._parts[index])
                    self._unchecked[index] = False
            self._all_checked = not self._unchecked.any()
        return self._table

    def _check(self, shard: Shard, part: int) -> None:
        try:
            shard.check(part)
        except Damaged:
            if self._folder.path == cache_entry(self._folder.manifest["key"]).absolute():
                with suppress(OSError):  # The next load then builds the entry anew.
                    shard.path.unlink()
            raise

    def _column_digests(self) -> list[dict[str, str]]:
        stored = self._folder.manifest["digests"]
        fields = {new: stored[old] for new, old in self._names.items()}
        return [fields, {"spans": stored[SPANS]}] if "spans.npy" in self._folder.manifest["arrays"] else [fields]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, self._arguments


def _reopen(path: Path, key: str, *options: Any) -> Prepared:
    if (folder := Folder(path)).manifest["key"] != key:
        raise ValueError(f"{path} was prepared anew from other data after it was loaded. Load it again.")
    return Prepared(folder, *options)


def cache_entry(key: str) -> Path:
    return cache_root() / "data" / key
