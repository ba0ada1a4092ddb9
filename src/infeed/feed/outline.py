"""Telling quickly whether what a worker process was given has changed since, as a dataset's `set_epoch` changes it."""

import io
from collections import deque
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from infeed.parallel.parcels import Pickler

_FEW = 64  # entries of a container that are followed
_MOST_ENTRIES, _MOST_NUMBERS = 1 << 14, 1 << 18  # beyond these, evenly spaced ones stand for the rest


class _Outliner(Pickler):
    """A large container counts by which objects it holds, and not by what is in those."""

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, dict, set, deque) and len(value) > _FEW:
            entries, step = value.values() if kind is dict else value, 1 + len(value) // _MOST_ENTRIES
            some = entries[::step] if kind in (list, tuple) else islice(entries, _MOST_ENTRIES)
            return str((len(value), hash(tuple(map(id, some)))))
        if isinstance(value, np.ndarray) and value.size > _FEW:
            some = value.flat[:: 1 + value.size // _MOST_NUMBERS] if not isinstance(value, np.memmap) else value[:0]
            return str((value.shape, value.dtype, xxhash.xxh3_64_intdigest(some.tobytes())))
        return None


def outline(value: Any) -> int | None:
    """A digest of `value` as it would be pickled, whose cost does not grow with its data. None if it cannot be."""
    file, sizes = io.BytesIO(), []
    try:
        _Outliner(file, 5, lambda buffer: sizes.append(memoryview(buffer).nbytes)).dump(value)
    except Exception:
        return None
    return hash((file.getvalue(), *sizes))
