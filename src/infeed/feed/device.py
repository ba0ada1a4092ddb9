"""The one path from a batch of NumPy arrays to a framework's arrays on a device.

A framework is imported only when `to` names it. An object that belongs to one shows that the user has imported
it already, so `sys.modules` is enough to recognise it.
"""

import copy
import dataclasses
import operator
import re
import sys
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import optree

from infeed.arrays.frameworks import as_tensor, narrowed_for_jax
from infeed.arrays.types import Array

_ARRAYS = (np.ndarray, np.generic)
_SCALARS = frozenset({bool, bytes, float, int, str, type(None)})
_ALONG_A_SEQUENCE = re.compile(r"input_ids|.*segment_ids|(?!example_).*_mask")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape and dtype of an array in a batch."""

    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True)
class RowShards:
    """A sharding cuts the rows of an array into `count` shards, of which this process's devices hold `own`."""

    count: int
    own: tuple[int, ...]
    spans_processes: bool


def _is_numeric(value: object) -> bool:
    """Whether `value` goes to a device. Text, objects and Python scalars stay as they are."""
    return isinstance(value, _ARRAYS) and value.dtype.kind not in "OUSMm"


class Device:
    """Leaves arrays on the host; subclasses move them.

    `send` may run on a background thread, ahead of time. `receive` runs on the thread that will use the arrays.
    The arrays given to `send` must be writable and not be changed afterwards: the result may share their memory.
    """

    def for_pass(self) -> "Device":
        """One whose `send` follows, on any thread, the settings that the calling thread has at this moment."""
        return self

    def as_current(self) -> AbstractContextManager[Any]:
        """A context in which the framework takes this device if it is not told which."""
        return nullcontext()

    def send(self, batch: Any) -> Any:
        return batch

    def receive(self, sent: Any) -> Any:
        return sent

    def specs(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Describe what each array of `batch` would become."""
        held = {name: self._held(value) if _is_numeric(value) else np.asarray(value) for name, value in batch.items()}
        return {name: Spec(tuple(array.shape), array.dtype) for name, array in held.items()}

    def _held(self, array: Any) -> Any:
        """`array` on the host, in the type and the dtype that it has on the device."""
        return array

    def row_shards(self) -> RowShards | None:
        """How the target divides the rows of an array, if it does."""
        return None


def _is_array(value: Any) -> bool:
    if _is_numeric(value):
        return True
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    return isinstance(value, (torch.Tensor if torch else (), jax.Array if jax else ()))


def _moves_itself(value: Any) -> bool:
    return not isinstance(value, Mapping) and hasattr(value, "to")


def _map_arrays(value: Any, move: Callable[[Any, Any], Any], move_itself: Callable[[Any], Any], name: Any = "") -> Any:
    """A copy of `value` with `move(array, its name)` for each array of NumPy, torch or JAX.

    A collate function may have put them in any container. An object with a `to` method, such as a batch of PyTorch
    Geometric, is given to `move_itself`.
    """
    if type(value) is dict:  # The usual batch, which optree would slow by nearly a tenth.
        return {
            key: move(one, key) if _is_array(one) else _map_arrays(one, move, move_itself, key)
            for key, one in value.items()
        }

    def mapped(leaf: Any) -> Any:
        if type(leaf) in _SCALARS:
            return leaf
        if _is_array(leaf):
            return move(leaf, name)
        if _moves_itself(leaf):
            return move_itself(leaf)
        return _map_object(leaf, lambda entries: _map_arrays(entries, move, move_itself, name))

    return value if type(value) in _SCALARS else optree.tree_map(mapped, value, is_leaf=_moves_itself)


def _map_object(value: Any, inner: Callable[[Any], Any]) -> Any:
    """A container that optree does not know, with `inner` of its entries. Of a plain object, only arrays count."""
    if isinstance(value, list | tuple):
        return type(value)(inner(list(value)))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return inner(dict(value))
    store: Callable[[Any, Any, Any], None] = object.__setattr__
    if isinstance(value, Mapping):
        entries, store = dict(value), operator.setitem
    elif dataclasses.is_dataclass(value):
        entries = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        entries = {key: entry for key, entry in getattr(value, "__dict__", {}).items() if _is_array(entry)}
    value = copy.copy(value) if entries else value
    for key, entry in inner(entries).items():
        store(value, key, entry)
    return value


class TorchHost(Device):
    """Makes tensors that share the memory of the arrays."""

    def send(self, batch: Any) -> Any:
        return _map_arrays(batch, self._move, self._move_itself)

    def _held(self, array: Any) -> Any:
        return as_tensor(array)

    def _move(self, array: Any, name: Any) -> Any:
        return as_tensor(array)

    def _move_itself(self, value: Any) -> Any:
        return value


class TorchDevice(TorchHost):
    """Copies on the thread that uses the arrays: each thread has its own current device, and MPS wants only one."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def as_current(self) -> Any:
        import torch

        is_one_of_several = self._device.type in ("cuda", "xpu") and self._device.index is not None
        return getattr(torch, self._device.type).device(self._device) if is_one_of_several else super().as_current()

    def send(self, batch: Any) -> Any:
        return batch

    def receive(self, sent: Any) -> Any:
        return super().send(sent)

    def _held(self, array: Any) -> Any:
        import torch

        tensor = as_tensor(array)
        return tensor.float() if self._device.type == "mps" and tensor.dtype == torch.float64 else tensor

    def _move(self, array: Any, name: Any) -> Any:
        return self._held(array).to(self._device)

    def _move_itself(self, value: Any) -> Any:
        return value.to(self._device)


class Cuda(TorchDevice):
    """Copies from pinned memory on a side stream, so that transfers overlap compute.

    Memory is not reused too early on either side. PyTorch's pinned allocator holds a freed buffer back until the
    copy from it has finished, and `record_stream` makes its device allocator wait for the consumer's work.
    """

    def __init__(self, device: Any) -> None:
        import torch

        # The current device is per thread, so a bare "cuda" is settled here, on the caller's.
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = torch.cuda.Stream(self._device)

    def send(self, batch: Any) -> Any:
        import torch

        with self.as_current(), torch.cuda.stream(self._stream):
            return _map_arrays(batch, self._move, lambda value: value), self._stream.record_event()

    def receive(self, sent: Any) -> Any:
        """Only dense tensors can be recorded. So others, and objects that move themselves, are copied only here."""
        import torch

        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(sent[1])

        def recorded(tensor: Any, _: Any) -> Any:
            if not _is_dense(tensor):
                return self._move_itself(tensor)
            tensor.record_stream(consumer)
            return tensor

        return _map_arrays(sent[0], recorded, self._move_itself)

    def _move(self, array: Any, name: Any) -> Any:
        import torch

        if not _is_dense(tensor := as_tensor(array)):
            return tensor
        if tensor.is_cpu:  # `pin_memory()` keeps the strides, and so fails where cells overlap, as after `expand`.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self._device, non_blocking=True)


def _is_dense(tensor: Any) -> bool:
    """A subclass may be a wrapper, with no memory of its own."""
    import torch

    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _torch_device(to: Any) -> Device:
    import torch

    try:
        device = torch.device("cpu" if to == "torch" else to)
    except RuntimeError as error:
        raise ValueError(f'to={to!r} is not "torch", "jax" or the name of a torch device: {error}') from None
    if device.type == "cpu":
        return TorchHost()
    if device.type != "cuda":
        return TorchDevice(device)
    if not torch.cuda.is_available():
        raise ValueError(f'to={to!r} needs a GPU, and PyTorch finds none. Use to="torch" for the CPU.')
    return Cuda(device)


def _jax_settings() -> tuple[Any, bool]:
    import jax

    return jax.config.jax_default_device, jax.config.jax_enable_x64


def _refuse_for_jax(value: Any) -> None:
    raise TypeError(
        f"A {type(value).__name__} cannot be put on a JAX device. Have the collate return a dict of arrays."
    )


def _sequence_lengths(batch: Any) -> set[int]:
    """Those that the batch's tokens, masks and segment ids show. `Seq2Seq`'s labels have no mask."""
    if not isinstance(batch, Mapping):
        return set()
    names = [name for name in batch if _ALONG_A_SEQUENCE.fullmatch(str(name))] + ["labels"] * ("loss_weight" in batch)
    return {np.shape(batch[name])[1] for name in names if getattr(batch.get(name), "ndim", 0) > 1}


class JaxLocal(Device):
    """Puts whole arrays on one device, or their leading axis across this process's devices."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._settings: tuple[Any, bool] | None = None  # JAX's contexts for these hold on their own thread only

    def for_pass(self) -> Device:
        settled = copy.copy(self)
        settled._settings = _jax_settings()
        return settled

    def send(self, batch: Any) -> Any:
        import jax.experimental

        arrays: list[Array] = []
        with ExitStack() as contexts:
            if self._settings and self._settings != _jax_settings():
                contexts.enter_context(jax.default_device(self._settings[0]))
                home = jax if hasattr(jax, "enable_x64") else jax.experimental  # It moved in JAX 0.8.
                contexts.enter_context(home.enable_x64(self._settings[1]))
            _map_arrays(batch, lambda array, name: arrays.append(narrowed_for_jax(name, array)), _refuse_for_jax)
            placed = iter(self._put(arrays, batch))
        return _map_arrays(batch, lambda *_: next(placed), _refuse_for_jax)

    def specs(self, batch: dict[str, Any]) -> dict[str, Any]:
        import jax

        def described(placed: Any) -> Any:
            if not isinstance(placed, jax.Array):
                return Spec(np.shape(placed), np.asarray(placed).dtype)
            sharding = None if self._target is None else placed.sharding
            return jax.ShapeDtypeStruct(placed.shape, placed.dtype, sharding=sharding)

        return {name: described(placed) for name, placed in self.send(batch).items()}

    def _put(self, arrays: list[Array], batch: Any) -> Any:
        import jax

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
        self._shards = RowShards(shape[0] // rows, own, not sharding.is_fully_addressable)

    def row_shards(self) -> RowShards:
        return self._shards

    def _put(self, arrays: list[Array], batch: Any) -> Any:
        lengths = _sequence_lengths(batch) if len(getattr(self._target, "spec", ())) > 1 else set()
        return [self._assemble(array, lengths) for array in arrays]

    def _assemble(self, local: Array, lengths: set[int]) -> Any:
        """The second entry of a PartitionSpec is for sequences, which have one of the `lengths`, if any are known."""
        import jax

        sharding = self._target
        spec = list(getattr(sharding, "spec", ()))
        own = spec[: local.ndim]
        if len(own) > 1 and lengths and local.shape[1] not in lengths:
            own[1] = None
        if own != spec:
            sharding = jax.sharding.NamedSharding(
                sharding.mesh, jax.sharding.PartitionSpec(*own), memory_kind=sharding.memory_kind
            )
        if local.ndim == 0:
            return jax.make_array_from_callback((), sharding, lambda _: local)
        rows = len(local) // len(self._shards.own)

        def part(index: tuple[slice, ...]) -> Array:
            first = self._shards.own.index((index[0].start or 0) // rows) * rows
            return local[(slice(first, first + rows), *index[1:])]

        return jax.make_array_from_callback((rows * self._shards.count, *local.shape[1:]), sharding, part)


def _jax_device(to: Any, stacked: int) -> Device:
    import jax

    if isinstance(to, jax.sharding.Sharding):
        return JaxGlobal(to)
    if isinstance(to, jax.Device):
        return JaxLocal(to)
    if 1 < stacked <= jax.local_device_count():
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:stacked]), ("devices",))
        return JaxLocal(jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("devices")))
    return JaxLocal(None)


def device_for(to: Any, *, stacked: int = 0) -> Device:
    """The device that `to` asks for. `stacked` is the size of a leading device axis, if arrays have one."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if to is None:
        return Device()
    if (isinstance(to, str) and to == "jax") or (jax and isinstance(to, jax.Device | jax.sharding.Sharding)):
        return _jax_device(to, stacked)
    if isinstance(to, str) or (torch and isinstance(to, torch.device)):
        return _torch_device(to)
    raise TypeError(
        f'to={to!r} is not a place for arrays. Use None, "torch", a torch device such as "cuda", "jax", '
        "a JAX device or a jax.sharding.Sharding."
    )
