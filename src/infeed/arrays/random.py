"""Random bits that are a pure function of a key and a counter.

NumPy's generators may change between releases; plans must not. This is SplitMix64 (Steele, Lea and Flood,
2014), addressed by counter.
"""

import numpy as np
import xxhash

from infeed.arrays.kernels import int64, kernel, prefetch
from infeed.arrays.types import Ints

_AHEAD = 64  # swaps drawn early, so that their memory is on its way when they are made


def derive(*parts: int | str) -> int:
    """A 63-bit key for `parts`, such as a seed and an epoch. Different parts give unrelated keys."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


@kernel
def below(key: int, counter: int, bound: int) -> int:
    """Draw number `counter` under `key`: uniform in `range(bound)`."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    # The top of a 96-bit product, for a bound below 2**32.
    high, low = z >> np.uint64(32), z & np.uint64(0xFFFFFFFF)
    product = high * np.uint64(bound) + (low * np.uint64(bound) >> np.uint64(32))
    return int64(product >> np.uint64(32))


@kernel
def _fisher_yates(values: Ints, starts: Ints, key: int, drawn: Ints) -> None:
    for run in range(len(starts) - 1):
        first, end = starts[run], starts[run + 1]
        for i in range(first - _AHEAD, end - 1):
            if i >= first:
                j = drawn[i & (_AHEAD - 1)]
                values[i], values[j] = values[j], values[i]
            later = i + _AHEAD
            if later < end:
                j = later + below(key, later, end - later)
                drawn[later & (_AHEAD - 1)] = j
                prefetch(int64(values.ctypes.data) + j * values.itemsize)


def shuffle_runs(values: Ints, starts: Ints, key: int) -> None:
    """Shuffle each `values[starts[r] : starts[r + 1]]` in place."""
    _fisher_yates(values, starts, key, np.empty(_AHEAD, np.int64))


def shuffle(values: Ints, key: int | None) -> Ints:
    """Shuffle contiguous int32 `values` in place and return them. With no key they stay in order."""
    if key is not None:
        shuffle_runs(values, np.array([0, len(values)], np.int64), key)
    return values


def permutation(count: int, key: int | None) -> Ints:
    """`range(count)` as int32, in the order that `key` picks."""
    return shuffle(np.arange(count, dtype=np.int32), key)
