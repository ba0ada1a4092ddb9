"""Random bits that are a pure function of a key and a counter.

NumPy's generators may change between releases; plans must not. This is SplitMix64 (Steele, Lea and Flood,
2014), addressed by counter.
"""

import numpy as np
import xxhash

from infeed.arrays.kernels import index, int64, kernel, prefetch
from infeed.arrays.types import Ints

_DRAWS = 1024  # made at once, which is quicker than one between any two swaps
_AHEAD = 32  # swaps between asking for memory and using it
_LONG, _PILE, _MOST_PILES = 1 << 22, 1 << 19, 512  # A run of over `_LONG` values is dealt into piles of `_PILE`.

_NO_COMPANIONS = np.empty(0, np.uint16)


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
def _fisher_yates(values: Ints, companions: Ints, starts: Ints, key: int, drawn: Ints) -> None:
    for run in range(len(starts) - 1):
        end = starts[run + 1]
        for first in range(starts[run], end - 1, len(drawn)):
            count = min(len(drawn), end - 1 - first)
            for i in range(count):
                drawn[i] = first + i + below(key, first + i, end - first - i)
            for i in range(count):
                prefetch(int64(values.ctypes.data) + drawn[index(min(i + _AHEAD, count - 1))] * values.itemsize)
                here, there = index(first + i), index(drawn[i])
                values[here], values[there] = values[there], values[here]
                if len(companions):
                    companions[here], companions[there] = companions[there], companions[here]


@kernel
def _deal(values: Ints, companions: Ints, heads: Ints, ends: Ints, key: int) -> None:
    """Move the values to random piles, in place. Pile `p` is `values[heads[p] : ends[p]]`, and the piles adjoin.

    The value in hand, at the very end, is swapped with the first undealt one of a random pile, until that pile has
    none. The few that are left undealt each change places with any value.
    """
    first, hand = heads[0], index(ends[-1] - 1)
    count, value, companion = ends[-1] - first, values[hand], companions[hand] if len(companions) else 0
    for turn in range(count):
        pile = index(below(key, turn, len(heads)))
        at = index(heads[pile])
        if heads[pile] == ends[pile] or at == hand:
            break
        heads[pile] += 1
        value, values[at] = values[at], value
        prefetch(int64(values.ctypes.data) + heads[pile] * values.itemsize + 128)
        if len(companions):
            companion, companions[at] = companions[at], companion
            prefetch(int64(companions.ctypes.data) + heads[pile] * companions.itemsize + 128)
    values[hand] = value
    if len(companions):
        companions[hand] = companion
    for pile in range(len(heads)):
        for here in range(heads[pile], ends[pile]):
            there = first + below(key, count + here, count)
            values[here], values[there] = values[there], values[here]
            if len(companions):
                companions[here], companions[there] = companions[there], companions[here]


def shuffle_runs(values: Ints, starts: Ints, key: int, companions: Ints = _NO_COMPANIONS) -> None:
    """Shuffle each `values[starts[r] : starts[r + 1]]` in place. `companions`, if as long, are moved in the same way.

    A long run is first dealt into piles that fit the cache, since a swap with a far place waits for the memory.
    Without that, a plan of 100 million examples under `Fixed` takes nearly twice as long.
    """
    parts = [starts]
    for run in np.flatnonzero(starts[1:] - starts[:-1] > _LONG).tolist():
        first, count = int(starts[run]), int(starts[run + 1] - starts[run])
        piles = min(count // _PILE, _MOST_PILES)
        bounds = first + np.arange(piles + 1) * count // piles
        _deal(values, companions, bounds[:-1].copy(), bounds[1:], derive(key, "piles", run))
        parts.append(bounds[1:-1])
    starts = np.sort(np.concatenate(parts)) if len(parts) > 1 else starts
    _fisher_yates(values, companions, starts, key, np.empty(_DRAWS, np.int64))


def shuffle(values: Ints, key: int | None) -> Ints:
    """Shuffle contiguous int32 `values` in place and return them. With no key they stay in order."""
    if key is not None:
        shuffle_runs(values, np.array([0, len(values)], np.int64), key)
    return values


def permutation(count: int, key: int | None) -> Ints:
    """`range(count)` as int32, in the order that `key` picks."""
    return shuffle(np.arange(count, dtype=np.int32), key)
