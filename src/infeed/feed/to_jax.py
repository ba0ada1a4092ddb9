"""Placement on JAX devices, and global arrays across processes."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from infeed.arrays.types import Array
from infeed.feed.device import Device, RowBlocks, is_numeric
from infeed.feed.nested import map_arrays
from infeed.store.from_python import as_array


def _narrowed(name: str, array: Any) -> Array:
    """`array` in the dtype that JAX gives it. JAX itself would let large integers wrap around."""
    values = as_array(array)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype != values.dtype and dtype.kind in "iu":
        for extreme in (values.min(initial=0), values.max(initial=0)):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise ValueError(
                    f"{name!r} holds {extreme}, which JAX would wrap around to fit {dtype}. Leave the field "
                    'out, or call jax.config.update("jax_enable_x64", True).'
                )
    return values.astype(dtype, copy=False)


def _refuse(value: Any) -> None:
    raise TypeError(
        f"A {type(value).__name__} cannot be put on a JAX device. Have the collate return a dict of arrays."
    )


class JaxLocal(Device):
    """Puts whole arrays on one device, or their leading axis across this process's devices."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def send(self, item: Any) -> Any:
        arrays: list[Array] = []
        map_arrays(item, lambda array, name: arrays.append(_narrowed(name, array)), _refuse)
        placed = iter(self._put(arrays))
        return map_arrays(item, lambda *_: next(placed), _refuse)

    def spec(self, name: str, array: Any) -> Any:
        if not is_numeric(array):
            return super().spec(name, array)
        placed = self.send({name: array})[name]
        sharding = None if self._target is None else placed.sharding
        return jax.ShapeDtypeStruct(placed.shape, placed.dtype, sharding=sharding)

    def _put(self, arrays: list[Array]) -> Any:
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

    def _put(self, arrays: list[Array]) -> Any:
        return [self._assemble(array) for array in arrays]

    def _assemble(self, local: Array) -> Any:
        sharding = self._target
        if len(getattr(sharding, "spec", ())) > local.ndim:
            spec = PartitionSpec(*sharding.spec[: local.ndim])
            sharding = NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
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
