"""The format of prepared data, and opening it.

A folder holds plain Arrow files (`shard-00000.arrow`, ...), `sizes.npy`, for responses and chats `spans.npy` and
`span_counts.npy`, and the manifest `infeed.json`. The manifest has a checksum of itself, of each `.npy` file and
of each record batch. Opening checks all but the last, and a record batch is checked when it is first needed.

Version 1.1 adds `irregular` to the manifest: columns with nulls, with lists that are no arrays, or of JSON text. They
have no sizes on file, and are measured on opening. A folder without any is written as version 1.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.paging import mapped
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.store.cache import MANIFEST, Damaged, cache_root
from infeed.store.checksums import checksum, fields_checksum
from infeed.store.column import Checks, Column, Measured
from infeed.store.dimensions import TARGETS
from infeed.store.from_arrow import measure, premeasured, stored_targets
from infeed.store.table import example_number
from infeed.store.targets import SPANS, spans_of

VERSION = 1
LATEST = 1.1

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
        is_newer = manifest["version"] > LATEST
    if is_newer and not _is_cached(path.parent):  # A later version would have another key there.
        raise ValueError(
            f"{path} has version {manifest['version']} of the format, and this release reads up to version "
            f"{LATEST}. Upgrade infeed."
        )
    if manifest.pop("checksum", None) != fields_checksum(manifest):
        raise _damaged(path)
    return manifest


class ShardFile:
    """An Arrow file in parts: the schema, each record batch, and the footer. `entry` is from the manifest."""

    def __init__(self, folder: Path, entry: Json) -> None:
        self.path, self.rows = folder / Path(entry["file"]).name, entry["rows"]
        self._bounds, self._checksums = [0, *entry["ends"]], entry["checksums"]
        with _reading(self.path):
            self._content = mapped(self.path)
        if self._content.size != self._bounds[-1]:
            raise _damaged(self.path)
        self._sound: set[int] = set()
        self.check(len(self.rows))

    def check(self, part: int) -> None:
        """Part `i` is record batch `i`, the first with the schema before it. The last part is the footer."""
        content = self._content[self._bounds[part] : self._bounds[part + 1]]
        if part not in self._sound and checksum(content) != self._checksums[part]:
            raise _damaged(self.path)
        self._sound.add(part)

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

    def __init__(self, path: Path, again: bool = False) -> None:
        """Unless it is opened `again`, an entry of the cache is checked whole, and what reading warned of is said."""
        self.path, self.manifest = path.absolute(), read_manifest(path / MANIFEST)
        self.shards = [ShardFile(self.path, entry) for entry in self.manifest["shards"]]
        in_cache = _is_cached(path)
        for shard in self.shards if in_cache and not again else ():
            shard.check_all()
        table = pa.Table.from_batches([batch for shard in self.shards for batch in shard.batches()])
        sizes = iter(self._array("sizes.npy").reshape(table.num_rows, -1).T)
        parts = [(shard, part) for shard in self.shards for part in range(len(shard.rows))]
        firsts = starts_of(np.array([shard.rows[part] for shard, part in parts]))[:-1]
        checks = Checks(firsts, [partial(_check, shard, part, in_cache) for shard, part in parts])
        self.measured: dict[str, Measured] = {}
        for name in table.column_names:
            if (shape := self.manifest["shapes"].get(name)) is not None:
                with _reading(path / "shard-*.arrow"):
                    self.measured[name] = premeasured(
                        table[name], [next(sizes) if n is None else n for n in shape], checks
                    )
            elif name in self.manifest.get("irregular", ()):
                with _reading(path / "shard-*.arrow"):
                    table[name].validate(full=True)
                    column, shape = measure(name, table[name], None, example_number)
                self.measured[name] = column._replace(checks=checks), shape
        if "spans.npy" in self.manifest["arrays"]:
            spans = spans_of(self._array("spans.npy").ravel(), 2 * starts_of(self._array("span_counts.npy")))
            self.measured[TARGETS] = Column(spans), []
        else:
            self.measured |= stored_targets(table, None, example_number)
        for message in () if again else self.manifest.get("warnings", ()):
            warnings.warn(message, stacklevel=2)

    def _array(self, name: str) -> Ints:
        with _reading(self.path / name):
            if checksum(mapped(self.path / name)) == self.manifest["arrays"][name]:
                return np.asarray(np.load(self.path / name, mmap_mode="r", allow_pickle=False))
        raise _damaged(self.path / name)

    def digests(self, names: Mapping[str, str]) -> list[dict[str, str]]:
        """What `table_digests` would give for these columns, from their new names to those here."""
        stored = self.manifest["digests"]
        fields = {new: stored[old] for new, old in names.items() if old in stored}
        return [fields, {"spans": stored[SPANS]}] if "spans.npy" in self.manifest["arrays"] else [fields]


def _check(shard: ShardFile, part: int, in_cache: bool) -> None:
    try:
        shard.check(part)
    except Damaged:
        if in_cache:
            with suppress(OSError):  # The next load then builds the entry anew.
                shard.path.unlink()
        raise


def _is_cached(folder: Path) -> bool:
    return folder.absolute() == cache_entry(folder.name).absolute()


def cache_entry(key: str) -> Path:
    return cache_root() / "data" / key
