"""JAX's `fold_in`, without JAX: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""

import sys
from typing import Any

import numpy as np

from infeed.arrays.types import Array, whole

_WORD = 0xFFFFFFFF
_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def key_words(key: Any) -> tuple[int, int]:
    """The two words of a pair of integers, a `jax.random.PRNGKey` or a `jax.random.key`."""
    jax = sys.modules.get("jax")
    if jax and isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    words = np.asarray(key)
    if words.shape != (2,) or words.dtype.kind not in "iu" or words.min() < 0 or words.max() > _WORD:
        raise ValueError(f"A key is two uint32 values, such as (0, 42) or jax.random.key(42), got {key!r}.")
    return int(words[0]), int(words[1])


def fold_in(key: Any, data: int) -> Array:
    """The uint32 pair that `jax.random.fold_in(key, data)` gives, bit for bit."""
    if whole("data", data, 0) > _WORD:
        raise ValueError(f"data must be below 2**32, got {data}.")
    first, second = key_words(key)
    schedule = (first, second, first ^ second ^ _PARITY)
    x, y = first, (int(data) + second) & _WORD
    for injection in range(1, 6):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            x = (x + y) & _WORD
            y = ((y << bits | y >> (32 - bits)) & _WORD) ^ x
        x = (x + schedule[injection % 3]) & _WORD
        y = (y + schedule[(injection + 1) % 3] + injection) & _WORD
    return np.array([x, y], np.uint32)
