"""Which shards hold which keys: a hash set with linear probing, for kernels. A free slot is 0."""

import numpy as np

from infeed.arrays.kernels import inlined, int64, kernel, prefetch
from infeed.arrays.types import Ints


@kernel
def slots_for_keys(count: int) -> int:
    """How long a table for `count` entries is."""
    slots = 4
    while slots < 2 * count:
        slots *= 2
    return slots


@inlined
def _home(table: Ints, entry: int) -> int:
    mixed = np.uint64(entry) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return int64(mixed >> np.uint64(32)) & (len(table) - 1)


@inlined
def _slot(table: Ints, entry: int) -> int:
    at = _home(table, entry)
    while table[at] and table[at] != entry:
        at = (at + 1) & (len(table) - 1)
    return at


@inlined
def expect(table: Ints, shard: int, key: int) -> None:
    """Start loading the slot that will soon be asked for."""
    prefetch(int64(table.ctypes.data) + 8 * _home(table, (shard + 1) << 32 | key))


@inlined
def holds(table: Ints, shard: int, key: int) -> bool:
    return bool(table[_slot(table, (shard + 1) << 32 | key)] != 0)


@inlined
def add(table: Ints, shard: int, key: int) -> None:
    table[_slot(table, (shard + 1) << 32 | key)] = (shard + 1) << 32 | key


@inlined
def remove(table: Ints, shard: int, key: int) -> None:
    """Later entries move back into the gap, if their search passes it."""
    gap, mask = _slot(table, (shard + 1) << 32 | key), len(table) - 1
    at = (gap + 1) & mask
    while table[at]:
        if (at - _home(table, table[at])) & mask >= (at - gap) & mask:
            table[gap], gap = table[at], at
        at = (at + 1) & mask
    table[gap] = 0
