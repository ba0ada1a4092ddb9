"""The one path from NumPy arrays to a framework's arrays on a device.

A framework is imported only when `to` names it. An object that belongs to one shows that the user has imported
it already, so `sys.modules` is enough to recognise it.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

_ARRAYS = (np.ndarray, np.generic)


@dataclass(frozen=True)
class Spec:
    """The shape and dtype of an array in an item."""

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class RowBlocks:
    """A sharding cuts rows into `count` blocks, each of them a shard, and this process's devices hold `own`."""

    count: int
    own: tuple[int, ...]
    spans_processes: bool


def is_numeric(value: object) -> bool:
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

    def send(self, item: Any) -> Any:
        return item

    def receive(self, sent: Any) -> Any:
        return sent

    def spec(self, name: str, array: Any) -> Any:
        """Describe what `array` would become."""
        return Spec(np.shape(array), np.asarray(array).dtype)

    def specs(self, item: dict[str, Any]) -> dict[str, Any]:
        """Describe what each array of `item` would become."""
        return {name: self.spec(name, array) for name, array in item.items()}

    def row_blocks(self) -> RowBlocks | None:
        """How the target divides the rows of an array, if it does."""
        return None


def device_for(to: Any, *, stacked: int = 0) -> Device:
    """The device that `to` asks for. `stacked` is the size of a leading device axis, if arrays have one."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if to is None:
        return Device()
    if (isinstance(to, str) and to == "jax") or (jax and isinstance(to, jax.Device | jax.sharding.Sharding)):
        from infeed.feed.to_jax import jax_device

        return jax_device(to, stacked)
    if isinstance(to, str) or (torch and isinstance(to, torch.device)):
        from infeed.feed.to_torch import torch_device

        return torch_device(to)
    raise TypeError(
        f'to={to!r} is not a place for arrays. Use None, "torch", a torch device such as "cuda", "jax", '
        "a JAX device or a jax.sharding.Sharding."
    )
