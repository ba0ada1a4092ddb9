"""Examples with their epoch, id and mask, batched for `jax.pmap` with a random key each."""

import dataclasses
import functools
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from infeed.arrays.types import Array, whole
from infeed.ops.keyed import stack_group
from infeed.ops.nested import TooLarge, grow
from infeed.ops.stacking import groups

_WORD = 0xFFFFFFFF
_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_LOG = logging.getLogger(__name__)
_REGISTERING = threading.Lock()


def _key_words(key: Any) -> tuple[int, int]:
    """The two words of a pair of integers, a `jax.random.PRNGKey` or a `jax.random.key`."""
    jax = sys.modules.get("jax")
    if jax and isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    words = np.asarray(key)
    if words.shape != (2,) or words.dtype.kind not in "iu" or words.min() < 0 or words.max() > _WORD:
        raise ValueError(f"A key is two uint32 values, such as (0, 42) or jax.random.key(42), got {key!r}.")
    return int(words[0]), int(words[1])


def fold_in(key: Any, data: int) -> Array:
    """The uint32 pair that `jax.random.fold_in(key, data)` gives, bit for bit, without JAX.

    This is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
    """
    if whole("data", data, 0) > _WORD:
        raise ValueError(f"data must be below 2**32, got {data}.")
    first, second = _key_words(key)
    schedule = (first, second, first ^ second ^ _PARITY)
    x, y = first, (int(data) + second) & _WORD
    for injection in range(1, 6):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            x = (x + y) & _WORD
            y = ((y << bits | y >> (32 - bits)) & _WORD) ^ x
        x = (x + schedule[injection % 3]) & _WORD
        y = (y + schedule[(injection + 1) % 3] + injection) & _WORD
    return np.array([x, y], np.uint32)


@dataclasses.dataclass(frozen=True)
class Record:
    """An example, or a batch of them. `mask` is False for filler; `static_metadata` is never stacked or traced.

    Records are JAX pytrees as soon as one is made with JAX imported. This module never imports it.
    """

    epoch: Any
    example_id: Any
    example: Any
    mask: Any = True
    static_metadata: Any = dataclasses.field(default=None, metadata={"static": True})

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Here and not in __init__, which unpickling skips.
        if tree_util := sys.modules.get("jax.tree_util"):
            with _REGISTERING:
                _register(tree_util)
        return super().__new__(cls)


@functools.cache
def _register(tree_util: Any) -> None:
    tree_util.register_dataclass(Record, ["epoch", "example_id", "example", "mask"], ["static_metadata"])


def _as_record(item: Any, position: int) -> Record:
    if isinstance(item, tuple) and 3 <= len(item) <= 5:
        return Record(*item)
    if not isinstance(item, Record):
        raise TypeError(f"Record {position} is a {type(item).__name__}. Wrap it as Record(epoch, example_id, example).")
    return item


def _assign(items: Iterable[Any], configs: list[Any], key: tuple[int, int]) -> Iterator[tuple[int, Record]]:
    """Pad each record to the first config that it fits, and give that config's number with it."""
    for position, item in enumerate(items):
        record = _as_record(item, position)
        for bucket, config in enumerate(configs):
            try:
                padded = grow(record.example, config, f"example {record.example_id}")
            except TooLarge as error:
                reason = str(error)
                continue
            yield bucket, Record(record.epoch, record.example_id, (padded, fold_in(key, position)), record.mask)
            break
        else:
            _LOG.warning("Dropped example %s, which fits no padding config. %s", record.example_id, reason)


def pad_and_batch_with_rng(
    it: Iterable[Any], num_devices: int, padding_and_batch_sizes: Sequence[tuple[Any, int]], base_rng: Any
) -> Iterator[Record]:
    """Batch records to `(num_devices, per_device_size)`, each in the first `(config, per_device_size)` it fits.

    Record n gets `example = (padded, fold_in(base_rng, n))`, whatever the configs. One that fits none is dropped
    and logged. Filler has the mask False, and a batch's `static_metadata` is its config, as for `pad_example`.
    """
    devices = whole("num_devices", num_devices)
    buckets = [(config, whole("A per-device batch size", size)) for config, size in padding_and_batch_sizes]
    if not buckets:
        raise ValueError("padding_and_batch_sizes is empty, so nothing would fit. Give a (config, size) pair.")
    configs, sizes = [config for config, _ in buckets], [size for _, size in buckets]
    assigned = _assign(it, configs, _key_words(base_rng))

    def batches() -> Iterator[Record]:
        for group in groups(assigned, {bucket: devices * size for bucket, size in enumerate(sizes)}):
            group.positions = [record.example_id for record in group.examples]
            batched = stack_group(group, [devices, sizes[group.key]])
            yield dataclasses.replace(batched, static_metadata=configs[group.key])

    return batches()
