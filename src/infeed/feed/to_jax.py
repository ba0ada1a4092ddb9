"""Placement on JAX devices, and global arrays across processes."""

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import jax
import jax.experimental
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from infeed.arrays.frameworks import narrowed_for_jax
from infeed.arrays.types import Array
from infeed.feed.device import Device, RowBlocks
from infeed.feed.nested import map_arrays

_ALONG_A_SEQUENCE = re.compile(r"input_ids|.*segment_ids|(?!example_).*_mask")
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # It moved in JAX 0.8.


def _settings() -> tuple[Any, bool]:
    return jax.config.jax_default_device, jax.config.jax_enable_x64


def _refuse(value: Any) -> None:
    raise TypeError(
        f"A {type(value).__name__} cannot be put on a JAX device. Have the collate return a dict of arrays."
    )


def _sequence_lengths(item: Any) -> set[int]:
    """Those that the item's tokens, masks and segment ids show. `Seq2Seq`'s labels have no mask."""
    if not isinstance(item, Mapping):
        return set()
    names = [name for name in item if _ALONG_A_SEQUENCE.fullmatch(str(name))] + ["labels"] * ("loss_weight" in item)
    return {np.shape(item[name])[1] for name in names if getattr(item.get(name), "ndim", 0) > 1}


class JaxLocal(Device):
    """Puts whole arrays on one device, or their leading axis across this process's devices."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._settings: tuple[Any, bool] | None = None  # JAX's contexts for these hold on their own thread only

    def for_pass(self) -> Device:
        settled = copy.copy(self)
        settled._settings = _settings()
        return settled

    def send(self, item: Any) -> Any:
        arrays: list[Array] = []
        with ExitStack() as contexts:
            if self._settings and self._settings != _settings():
                contexts.enter_context(jax.default_device(self._settings[0]))
                contexts.enter_context(_enable_x64(self._settings[1]))
            map_arrays(item, lambda array, name: arrays.append(narrowed_for_jax(name, array)), _refuse)
            placed = iter(self._put(arrays, item))
        return map_arrays(item, lambda *_: next(placed), _refuse)

    def spec(self, name: str, array: Any) -> Any:
        return self.specs({name: array})[name]

    def specs(self, item: dict[str, Any]) -> dict[str, Any]:
        def described(name: str, placed: Any) -> Any:
            if not isinstance(placed, jax.Array):
                return Device.spec(self, name, placed)
            sharding = None if self._target is None else placed.sharding
            return jax.ShapeDtypeStruct(placed.shape, placed.dtype, sharding=sharding)

        return {name: described(name, placed) for name, placed in self.send(item).items()}

    def _put(self, arrays: list[Array], item: Any) -> Any:
        return jax.device_put(arrays, self._target)


class JaxGlobal(JaxLocal):
    """Makes global arrays from the shards that this process's devices hold, joined in ascending order."""

    def __init__(self, sharding: Any) -> None:
        super().__init__(sharding)
        # Every axis of this shape divides evenly, whichever mesh axes it is spread over.
        shape = (sharding.num_devices,) * max(1, len(getattr(sharding, "spec", ())))
        rows = sharding.shard_shape(shape)[0]
        indices = sharding.addressable_devices_indices_map(shape).values()
        own = tuple(sorted({(index[0].start or 0) // rows for index in indices}))
        self._blocks = RowBlocks(shape[0] // rows, own, not sharding.is_fully_addressable)

    def row_blocks(self) -> RowBlocks:
        return self._blocks

    def _put(self, arrays: list[Array], item: Any) -> Any:
        lengths = _sequence_lengths(item) if len(getattr(self._target, "spec", ())) > 1 else set()
        return [self._assemble(array, lengths) for array in arrays]

    def _assemble(self, local: Array, lengths: set[int]) -> Any:
        """The second entry of a PartitionSpec is for sequences, which have one of the `lengths`, if any are known."""
        sharding = self._target
        spec = list(getattr(sharding, "spec", ()))
        own = spec[: local.ndim]
        if len(own) > 1 and lengths and local.shape[1] not in lengths:
            own[1] = None
        if own != spec:
            sharding = NamedSharding(sharding.mesh, PartitionSpec(*own), memory_kind=sharding.memory_kind)
        if local.ndim == 0:
            return jax.make_array_from_callback((), sharding, lambda _: local)
        rows = len(local) // len(self._blocks.own)

        def part(index: tuple[slice, ...]) -> Array:
            first = self._blocks.own.index((index[0].start or 0) // rows) * rows
            return local[(slice(first, first + rows), *index[1:])]

        return jax.make_array_from_callback((rows * self._blocks.count, *local.shape[1:]), sharding, part)


def jax_device(to: Any, stacked: int) -> Device:
    if isinstance(to, jax.sharding.Sharding):
        return JaxGlobal(to)
    if isinstance(to, jax.Device):
        return JaxLocal(to)
    if 1 < stacked <= jax.local_device_count():
        mesh = Mesh(np.array(jax.local_devices()[:stacked]), ("devices",))
        return JaxLocal(NamedSharding(mesh, PartitionSpec("devices")))
    return JaxLocal(None)
