"""Which examples a view has."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import xxhash

from infeed.arrays.types import Array, Ints, whole


def as_ids(given: Any, count: int) -> Ints:
    """Indices, which count from the end if negative, or a mask, as a new array of indices below `count`."""
    ids = np.asarray(given if hasattr(given, "__getitem__") or not hasattr(given, "__iter__") else list(given))
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "biu"):
        raise TypeError(f"select takes a list of indices or a mask of booleans, got {given!r:.80}.")
    if ids.dtype == bool:
        if len(ids) != count:
            raise ValueError(f"The mask has {len(ids):,} entries, but the source has {count:,} examples.")
        ids = np.flatnonzero(ids)
    elif (odd := (ids >= count) | (ids < -count)).any():
        raise IndexError(f"There is no example {ids[odd.argmax()]}: the source has {count}.")
    ids = ids.astype(np.int32 if count < 2**31 else np.int64)
    ids[ids < 0] += count
    return ids


def held_out_ids(count: int, amount: float, seed: int) -> Array:
    """A mask of the examples whose indices scramble to the least numbers.

    Users' validation sets are this function, so it must never change, and shares no code with the shuffles, which may.
    """
    if isinstance(amount, bool) or not isinstance(amount, Real):
        raise TypeError(f"split takes a share such as 0.02, or a count, got {amount!r}.")
    if not 0 < amount < (count if isinstance(amount, Integral) else 1) or count < 2:
        raise ValueError(
            f"split({amount}) of {count:,} examples would leave one side empty. Give a share between 0 and 1, or a "
            "smaller count."
        )
    chosen = int(amount) if isinstance(amount, Integral) else min(max(1, round(float(amount) * count)), count - 1)
    keys = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(xxhash.xxh3_64_intdigest(f"split/{whole('seed', seed, None)}".encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # One to one, so no two tie.
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return np.asarray(keys < np.partition(keys, chosen)[chosen])
