"""Examples with their epoch, id and mask, batched for `jax.pmap` with a random key each."""

import dataclasses
import functools
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from infeed.arrays.types import whole
from infeed.ops.example_padding import TooLarge, grow
from infeed.ops.grouping import groups
from infeed.ops.keyed import stack_group
from infeed.ops.threefry import fold_in, key_words

_LOG = logging.getLogger(__name__)
_REGISTERING = threading.Lock()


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
        raise TypeError(f"Batch {position} is a {type(item).__name__}. Wrap it as Record(epoch, example_id, example).")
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

    Batch n gets `example = (padded, fold_in(base_rng, n))`, whatever the configs. One that fits none is dropped
    and logged. Filler has the mask False, and a batch's `static_metadata` is its config, as for `pad_example`.
    """
    devices = whole("num_devices", num_devices)
    buckets = [(config, whole("A per-device batch size", size)) for config, size in padding_and_batch_sizes]
    if not buckets:
        raise ValueError("padding_and_batch_sizes is empty, so nothing would fit. Give a (config, size) pair.")
    configs, sizes = [config for config, _ in buckets], [size for _, size in buckets]
    assigned = _assign(it, configs, key_words(base_rng))

    def batches() -> Iterator[Record]:
        for group in groups(assigned, {bucket: devices * size for bucket, size in enumerate(sizes)}):
            group.positions = [record.example_id for record in group.examples]
            batched = stack_group(group, [devices, sizes[group.key]])
            yield dataclasses.replace(batched, static_metadata=configs[group.key])

    return batches()
