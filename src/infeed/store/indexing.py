"""Giving an index to a folder that is written but not yet in use."""

import base64
from pathlib import Path

import numpy as np

from infeed.arrays.paging import mapped
from infeed.store.checksums import checksum
from infeed.store.errors import StoreError
from infeed.store.fingerprint import digest
from infeed.store.index import Contents, packed_entries
from infeed.store.prepared import SIZES, Folder, Json
from infeed.store.unfolding import unfold_and_bind


def with_index(path: Path) -> Json:
    """Append the entries, and return the new manifest. Data whose fields bind only with options goes without."""
    folder = Folder(path, again=True)
    manifest, measured = folder.manifest, folder.measured()
    names = {name: name for name in measured}
    try:
        table, dimensions = unfold_and_bind(measured, manifest["examples"], folder.as_prepared(names))
    except StoreError:
        raise
    except ValueError:
        return manifest
    if table.wholes:  # Its columns are not those on file.
        return manifest
    contents, sizes = Contents.of(table), table.sizes
    if folder.planning:
        sizes = sizes[:, : len(dims := dimensions.planned(table.dims))].copy()
        contents = contents._replace(planned=len(dims))
        if (declared := folder.declared()) is not None:
            sizes[:, [dims.index(dim) for dim in dimensions.sized or dims]] = declared
    with (path / SIZES).open("ab") as file:
        entries, end = (
            [file.write(entry) for entry in packed_entries(table, sizes, contents, folder.shelf)],
            file.tell(),
        )
    manifest["arrays"][SIZES] = checksum(mapped(path / SIZES))
    manifest["index"] = contents.as_json() | {
        "schema": base64.b64encode(folder.shelf.shards.schema.serialize()).decode(),
        "fingerprint": digest(sizes, *folder.digests(names)),
        "totals": sizes.sum(axis=0, dtype=np.int64).tolist(),
        "largest": sizes.max(axis=0, initial=0).tolist(),
        "entries": entries,
        "end": end,
    }
    return manifest
