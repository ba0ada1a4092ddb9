"""Giving an index to a folder that is written but not yet in use."""

import base64
from pathlib import Path

import numpy as np

from infeed.arrays.paging import mapped
from infeed.store.binding import bind
from infeed.store.cache import Damaged
from infeed.store.checksums import checksum
from infeed.store.dimensions import Dimensions
from infeed.store.fingerprint import digest
from infeed.store.index import Contents, packed_entries
from infeed.store.prepared import SIZES, Folder, Json


def with_index(path: Path) -> Json:
    """Append the entries, and return the new manifest. Data whose fields bind only with options goes without."""
    folder = Folder(path, again=True)
    manifest, measured = folder.manifest, folder.measured()
    names = {name: name for name in measured}
    try:
        table = bind(measured, manifest["examples"], folder.dimensions(Dimensions(), names))
    except Damaged:
        raise
    except ValueError:
        return manifest
    contents = Contents.of(table)
    with (path / SIZES).open("ab") as file:
        entries, end = [file.write(entry) for entry in packed_entries(table, contents, folder.shelf)], file.tell()
    manifest["arrays"][SIZES] = checksum(mapped(path / SIZES))
    manifest["index"] = contents.as_json() | {
        "schema": base64.b64encode(folder.shelf.shards.schema.serialize()).decode(),
        "fingerprint": digest(table.sizes, *folder.digests(names)),
        "totals": table.sizes.sum(axis=0, dtype=np.int64).tolist(),
        "largest": table.sizes.max(axis=0, initial=0).tolist(),
        "entries": entries,
        "end": end,
    }
    return manifest
