"""Which device each shard of an InfeedQueue goes to."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from infeed.arrays.types import whole
from infeed.feed.device import Device, device_for

_DEVICES_PER_HOST = 8


@dataclass(frozen=True)
class Destination:
    host: Any  # a label: every shard goes to a device of this process
    ordinal: int
    device: Any  # None for NumPy
    placement: Device


def framework_of(array: Any) -> Any:
    """The `to` that gives arrays of the same kind as `array`."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return array.device
    return "jax" if jax and isinstance(array, jax.Array) else None


def _is_host(place: Any) -> bool:
    """Whether `place` names a machine, by number or as in "host1" or "/job:worker/task:1", and no device."""
    return isinstance(place, Integral) or (isinstance(place, str) and place.startswith(("/", "host")))


def _device(to: Any, shard: int, ordinal: int | None) -> Any:
    """`to` itself, unless it stands for all local devices. Those take shards in turn, or by `ordinal`."""
    if not isinstance(to, str) or to not in ("jax", "cuda"):
        return to
    device_for(to)  # This imports the framework, and raises if it has no such device.
    if to == "jax":
        devices = sys.modules["jax"].local_devices()
    else:
        devices = [f"cuda:{i}" for i in range(sys.modules["torch"].cuda.device_count())]
    if ordinal is not None and ordinal >= len(devices):
        raise ValueError(
            f"Shard {shard} has the ordinal {ordinal}, but this process has {len(devices)} {to} devices. "
            "Return a lower one from tpu_ordinal_function."
        )
    return devices[shard % len(devices) if ordinal is None else ordinal]


def destinations(
    count: int,
    to: Any,
    place_of: Callable[[int], Any] | None,
    ordinal_of: Callable[[int], int] | None,
    assignment: Any = None,
) -> list[Destination]:
    """Where each of `count` shards goes. The two functions come before `assignment`, and that before `to`."""
    if hasattr(assignment, "tpu_ordinal"):  # TensorFlow's DeviceAssignment
        place_of = place_of or (lambda shard: assignment.host_device(replica=shard))
        ordinal_of = ordinal_of or (lambda shard: assignment.tpu_ordinal(replica=shard))
    elif assignment is not None:
        if len(assignment) < count:
            raise ValueError(f"device_assignment has {len(assignment)} devices for {count} shards. Give one each.")
        place_of = place_of or assignment.__getitem__

    def destination(shard: int) -> Destination:
        host, slot = divmod(shard, _DEVICES_PER_HOST)
        place = host if place_of is None else place_of(shard)
        ordinal = None if ordinal_of is None else whole(f"The ordinal of shard {shard}", ordinal_of(shard), 0)
        host, target = (place, to) if _is_host(place) else (host, place)
        device = _device(target, shard, ordinal)
        return Destination(host, slot if ordinal is None else ordinal, device, device_for(device))

    return [destination(shard) for shard in range(count)]
