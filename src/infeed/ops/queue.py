"""A queue that cuts tuples of arrays into shards and carries each shard to its device."""

import functools
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

import numpy as np

from infeed.arrays.types import Array, whole
from infeed.feed.device import Device, device_for
from infeed.ops.arguments import listed
from infeed.ops.sharding import QueueLayout, Shape, ShapeLike, as_dtype, common_shape
from infeed.parallel.threads import Buffer

_DEVICES_PER_HOST = 8


@dataclass(frozen=True)
class Destination:
    host: Any  # a label: every shard goes to a device of this process
    ordinal: int
    device: Any  # None for NumPy
    placement: Device


def _framework_of(array: Any) -> Any:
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


def _destinations(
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


def _countdown(timeout: float | None) -> Callable[[], float | None]:
    """A function that tells how much of `timeout` is left."""
    start = time.monotonic()
    return lambda: None if timeout is None else max(0.0, round(timeout - (time.monotonic() - start), 3))


class _Fifos:
    """`count` FIFOs of `capacity` values, with puts and takes that span several and lose nothing when they fail.

    A put first books a place in each of its FIFOs, and only then makes the values. So a time-out leaves the
    FIFOs in step with each other, and a waiting producer holds no device memory.
    """

    def __init__(self, count: int, capacity: int) -> None:
        self._values: list[Buffer[Any]] = [Buffer(capacity) for _ in range(count)]
        self._booked: list[Buffer[None]] = [Buffer(capacity) for _ in range(count)]
        self._putting = threading.Lock()
        self._taking = [threading.Lock() for _ in range(count)]
        self._taken: dict[int, list[Any]] = defaultdict(list)  # by a take that has yet to get the rest

    def put(self, makers: Mapping[int, Callable[[], Any]], timeout: float | None) -> None:
        """Add what each function makes to its FIFO: all of them, or none. The keys come in ascending order."""
        left = _countdown(timeout)
        with ExitStack() as undo:
            for fifo in makers:
                self._booked[fifo].put(None, left())
                undo.callback(self._booked[fifo].get)
            values = {fifo: make() for fifo, make in makers.items()}
            with self._putting:
                for fifo, value in values.items():
                    self._values[fifo].put(value)
            undo.pop_all()

    def take(self, fifos: list[int], timeout: float | None) -> list[Any]:
        """The oldest value of each of `fifos`. After a time-out, the same call goes on where this one stopped."""
        left, turn = _countdown(timeout), self._taking[fifos[0]]
        if not turn.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            raise TimeoutError(f"The queue gave nothing for {timeout} s. Is anything feeding it?")
        try:
            taken = self._taken[fifos[0]]
            for fifo in fifos[len(taken) :]:
                taken.append(self._values[fifo].get(left()))
                self._booked[fifo].get()
            return self._taken.pop(fifos[0])
        finally:
            turn.release()

    def close(self) -> None:
        with self._putting:
            for buffer in (*self._booked, *self._values):
                buffer.close()


class WrongDtype(TypeError, ValueError):
    """An array's dtype is not the frozen one. It is a wrong type, and also a change to a frozen queue."""


@dataclass(frozen=True, eq=False)
class EnqueueOp:
    """Queues one shard when called: the arrays given, or else those it was made with. It waits for room."""

    shard: int
    host: Any
    ordinal: int
    device: Any
    _queue: "InfeedQueue" = field(repr=False)
    _arrays: list[Array] = field(repr=False)

    def __call__(self, *arrays: Any, timeout: float | None = None) -> None:
        given = arrays[0] if len(arrays) == 1 and isinstance(arrays[0], tuple | list) else arrays
        self._queue._put({self.shard: given if arrays else self._arrays}, timeout)


@dataclass(frozen=True, eq=False)
class DequeueOp:
    """Gives a shard's oldest tuple when called, by default that of `self.shard`. It waits for one."""

    shard: int
    shapes: list[Shape]
    _queue: "InfeedQueue" = field(repr=False)

    def __call__(self, shard: int | None = None, *, timeout: float | None = None) -> tuple[Any, ...]:
        return self._queue._take(self.shard if shard is None else shard, timeout)


class InfeedQueue(QueueLayout):
    """Carries tuples of arrays to devices, through a FIFO of `capacity` tuples for each shard.

    `to` is as for Loader, except that "jax" and "cuda" deal the shards out over the local devices. By default,
    arrays come out in the framework that they went in with. Configure the queue on one thread; its ops,
    `enqueue` and `close` may then be called from any.
    """

    def __init__(
        self,
        number_of_tuple_elements: int | None = None,
        tuple_types: Sequence[Any] | None = None,
        tuple_shapes: Sequence[ShapeLike] | None = None,
        shard_dimensions: Sequence[int] | None = None,
        number_of_partitions: int | None = None,
        name: str | None = None,
        *,
        to: Any = None,
        capacity: int = 16,
    ) -> None:
        if isinstance(number_of_partitions, str) and name is None:  # TensorFlow 1 has the name in this place.
            number_of_partitions, name = None, number_of_partitions
        if number_of_tuple_elements is None:
            lists = [given for given in (tuple_types, tuple_shapes, shard_dimensions) if given is not None]
            if not lists:
                raise ValueError("Give number_of_tuple_elements, tuple_types, tuple_shapes or shard_dimensions.")
            number_of_tuple_elements = len(listed("A list for each tuple element", lists[0]))
        super().__init__(number_of_tuple_elements, number_of_partitions)
        self.name = "InfeedQueue" if name is None else name
        self._to, self._capacity = to, whole("capacity", capacity)
        self._fifos = _Fifos(0, self._capacity)  # replaced once the number of shards is frozen
        self._destinations: list[Destination] = []
        self._has_dequeue_op = self._closed = False
        if tuple_types is not None:
            self.set_tuple_types(tuple_types)
        if tuple_shapes is not None:
            self.set_tuple_shapes(tuple_shapes)
        if shard_dimensions is not None:
            self.set_shard_dimensions(shard_dimensions)

    def generate_enqueue_ops(
        self,
        sharded_inputs: Sequence[Sequence[Any]],
        tpu_ordinal_function: Callable[[int], int] | None = None,
        placement_function: Callable[[int], Any] | None = None,
    ) -> list[EnqueueOp]:
        """Configure the queue from a tuple of arrays for each shard, freeze it, and give an op for each shard.

        `placement_function(shard)` gives a device, or a host's name; `tpu_ordinal_function(shard)` picks among
        the local devices.
        """
        sharded_inputs = listed("sharded_inputs", sharded_inputs)
        shards = self._sharded_arrays(sharded_inputs)
        with self._draft() as draft:
            if draft._frozen:
                draft.set_number_of_shards(len(shards))
            else:
                draft.set_configuration_from_sharded_input_tensors(shards)
                draft.freeze()
            places = draft._places(shards, sharded_inputs[0][0], placement_function, tpu_ordinal_function)
        return self._enqueue_ops(shards, places)

    def split_inputs_and_generate_enqueue_ops(
        self,
        inputs: Sequence[Any],
        device_assignment: Any = None,
        placement_function: Callable[[int], Any] | None = None,
        tpu_ordinal_function: Callable[[int], int] | None = None,
    ) -> list[EnqueueOp]:
        """Like `generate_enqueue_ops`, for whole arrays, which are cut into equal contiguous shards.

        `device_assignment` lists a device for each shard.
        """
        with self._draft() as draft:
            if not draft._frozen:
                draft.set_configuration_from_input_tensors(inputs)
                draft.freeze()
            shards = draft._split(inputs)
            places = draft._places(shards, inputs[0], placement_function, tpu_ordinal_function, device_assignment)
        return self._enqueue_ops(shards, places)

    def generate_dequeue_op(self, tpu_device: int = 0) -> DequeueOp:
        """Freeze the queue and give the op that takes the tuples of shard `tpu_device`, or of one that it is told.

        With p partitions, each p consecutive shards are the parts of one tuple, and come out joined. If p does
        not divide the number of shards, the parts are p consecutive tuples of one shard.
        """
        if self._has_dequeue_op:
            raise ValueError(f"{self.name} has its dequeue op already. Reuse it: op(shard) takes from any shard.")
        with self._draft() as draft:
            draft.freeze()
            shard = draft._shard_number("tpu_device", tpu_device)
            shapes: list[Any] = [
                policy.get_unpartitioned_shape(shape) if policy.number_of_partitions > 1 else shape
                for policy, shape in zip(draft._policies, draft._shard_shapes(), strict=True)
            ]
        self._open()
        self._has_dequeue_op = True
        return DequeueOp(shard, shapes, self)

    def enqueue(self, inputs: Sequence[Any], *, timeout: float | None = None) -> None:
        """Cut whole arrays into shards and queue them all, or none if any is refused or finds no room in time."""
        if not self._destinations:
            raise ValueError(f"{self.name} does not know its devices yet. Generate its enqueue ops first.")
        self._put(dict(enumerate(self._split(inputs))), timeout)

    def close(self) -> None:
        """Wake every waiting call with Closed. Nothing more goes in; what is queued can still be taken."""
        self._closed = True
        self._fifos.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        """Make the FIFOs, for whichever side is generated first."""
        if not (self._destinations or self._has_dequeue_op):
            self._fifos = _Fifos(self.number_of_shards or 1, self._capacity)
        if self._closed:
            self._fifos.close()

    def _places(self, shards: list[list[Array]], sample: Any, *choices: Any) -> list[Destination]:
        """Check that enqueue ops can be made for `shards`, and find where each goes."""
        if self._destinations:
            raise ValueError(f"{self.name} has its enqueue ops already. Reuse them: op(arrays) takes new arrays.")
        for shard, arrays in enumerate(shards):
            self._accepted(f"Shard {shard}", arrays, self._shard_shapes())
        return _destinations(len(shards), _framework_of(sample) if self._to is None else self._to, *choices)

    def _enqueue_ops(self, shards: list[list[Array]], places: list[Destination]) -> list[EnqueueOp]:
        self._open()
        self._destinations = places
        return [
            EnqueueOp(shard, place.host, place.ordinal, place.device, self, [array.copy() for array in arrays])
            for shard, (place, arrays) in enumerate(zip(places, shards, strict=True))
        ]

    def _shard_number(self, name: str, shard: int) -> int:
        if whole(name, shard, 0) >= (self.number_of_shards or 1):
            raise ValueError(f"{name} must be below the number of shards, {self.number_of_shards}, got {shard}.")
        return int(shard)

    def _accepted(self, name: str, values: Any, shapes: Any) -> list[Array]:
        """`values` on the host, if they have `shapes` and the frozen dtypes."""
        arrays = self._arrays(name, values)
        for i, (array, dtype, shape) in enumerate(zip(arrays, self._types or (), shapes, strict=True)):
            if as_dtype(array.dtype) != dtype:
                raise WrongDtype(f"{name} has {array.dtype} as element {i}; {self.name} needs {dtype}. Cast it.")
            if common_shape([list(array.shape), shape]) is None:
                raise ValueError(
                    f"{name} has the shape {list(array.shape)} as element {i}; {self.name} needs {shape}. Pad it."
                )
        return arrays

    def _split(self, inputs: Any) -> list[list[Array]]:
        arrays, count = self._accepted("The tuple", inputs, self._shapes), self.number_of_shards or 1
        if count == 1:
            return [arrays]
        pieces = (np.split(a, count, axis or 0) for a, axis in zip(arrays, self.shard_dimensions, strict=True))
        return [list(shard) for shard in zip(*pieces, strict=True)]

    def _put(self, shards: dict[int, Any], timeout: float | None) -> None:
        shapes = self._shard_shapes()
        accepted = {shard: self._accepted(f"Shard {shard}", values, shapes) for shard, values in shards.items()}
        self._fifos.put({i: functools.partial(self._send, i, own) for i, own in accepted.items()}, timeout)

    def _send(self, shard: int, arrays: list[Array]) -> Any:
        """Start moving a copy of `arrays`, which the caller may go on to change. Partitions wait on the host."""
        copies = dict(enumerate(array.copy() for array in arrays))
        whole_tuple = self._policies[0].number_of_partitions == 1
        return self._destinations[shard].placement.send(copies) if whole_tuple else copies

    def _take(self, shard: int, timeout: float | None) -> tuple[Any, ...]:
        shard, parts = self._shard_number("shard", shard), self._policies[0].number_of_partitions
        first = shard - shard % parts
        fifos = [shard] * parts if (self.number_of_shards or 1) % parts else list(range(first, first + parts))
        taken = self._fifos.take(fifos, timeout)
        placement = self._destinations[shard].placement
        sent = taken[0] if parts == 1 else placement.send(self._joined(taken))
        return tuple(placement.receive(sent).values())

    def _joined(self, partitions: list[dict[int, Array]]) -> dict[int, Array]:
        joined = {}
        for i, axis in enumerate(self.shard_dimensions):
            pieces = [partition[i] for partition in partitions]
            if not pieces[0].ndim and len({piece.tobytes() for piece in pieces}) > 1:
                raise ValueError(f"Element {i} is a scalar, so its partitions must agree, but they are {pieces}.")
            joined[i] = np.concatenate(pieces, axis) if pieces[0].ndim else pieces[0]
        return joined
