"""Digests that tell one dataset from another, whatever its file format and chunking.

Loader states store these digests, so what goes into them must stay as it is.
"""

import json
from typing import Any

import numpy as np
import xxhash

from infeed.arrays.padding import concatenate
from infeed.arrays.types import Ints
from infeed.sources.table import Table

_BYTES = 256 << 20  # of a numeric field; beyond this, evenly spaced examples stand for the rest
_OBJECTS = 1 << 18  # of another field, likewise
_BLOCK = 256  # examples gathered at a time


def _plain(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else type(value).__name__


def digest(sizes: Ints, *tables: Table | None) -> str:
    """Cover every size, and the names and content of the fields."""
    hasher = xxhash.xxh3_128(str(sizes.shape).encode())
    hasher.update(np.ascontiguousarray(sizes, "<i4").data)
    for table in tables:
        if table is None:
            continue
        count = len(table)
        for name, field in sorted(table.fields.items()):
            hasher.update(f"{name}/{field.dtype.name}".encode())
            if field.dtype.hasobject:
                stride = 1 + count // _OBJECTS
            else:
                sample = table.ragged(name, np.arange(0, count, 1 + count // 1024))
                mean_cells = int(sample.sizes.prod(axis=1).sum()) // max(1, len(sample.sizes))
                stride = 1 + count * mean_cells * sample.cell_bytes // _BYTES
            for first in range(0, count, stride * _BLOCK):
                examples = np.arange(first, min(count, first + stride * _BLOCK), stride)
                if field.dtype.hasobject:
                    hasher.update(json.dumps(table.objects(name, examples)[0].tolist(), default=_plain).encode())
                else:
                    hasher.update(concatenate(table.ragged(name, examples))[0].tobytes())
    return str(hasher.hexdigest())
