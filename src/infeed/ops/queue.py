"""A queue that cuts tuples of arrays into shards and carries each shard to its device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from infeed.arrays.types import Array, whole
from infeed.ops.arguments import listed
from infeed.ops.queue_devices import Destination, destinations, framework_of
from infeed.ops.queue_lanes import Lanes
from infeed.ops.queue_layout import QueueLayout, as_dtype
from infeed.ops.sharding import Shape, ShapeLike, common_shape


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
        if isinstance(number_of_partitions, str) and name is None:  # The older form had the name here.
            number_of_partitions, name = None, number_of_partitions
        if number_of_tuple_elements is None:
            lists = [given for given in (tuple_types, tuple_shapes, shard_dimensions) if given is not None]
            if not lists:
                raise ValueError("Give number_of_tuple_elements, tuple_types, tuple_shapes or shard_dimensions.")
            number_of_tuple_elements = len(listed("A list for each tuple element", lists[0]))
        super().__init__(number_of_tuple_elements, number_of_partitions)
        self.name = "InfeedQueue" if name is None else name
        self._to, self._capacity = to, whole("capacity", capacity)
        self._lanes = Lanes(0, self._capacity)  # replaced once the number of shards is frozen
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
        self._lanes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        """Make the FIFOs, for whichever side is generated first."""
        if not (self._destinations or self._has_dequeue_op):
            self._lanes = Lanes(self.number_of_shards or 1, self._capacity)
        if self._closed:
            self._lanes.close()

    def _places(self, shards: list[list[Array]], sample: Any, *choices: Any) -> list[Destination]:
        """Check that enqueue ops can be made for `shards`, and find where each goes."""
        if self._destinations:
            raise ValueError(f"{self.name} has its enqueue ops already. Reuse them: op(arrays) takes new arrays.")
        for shard, arrays in enumerate(shards):
            self._accepted(f"Shard {shard}", arrays, self._shard_shapes())
        return destinations(len(shards), framework_of(sample) if self._to is None else self._to, *choices)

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
        self._lanes.put({i: functools.partial(self._send, i, own) for i, own in accepted.items()}, timeout)

    def _send(self, shard: int, arrays: list[Array]) -> Any:
        """Start moving a copy of `arrays`, which the caller may go on to change. Partitions wait on the host."""
        copies = dict(enumerate(array.copy() for array in arrays))
        whole_tuple = self._policies[0].number_of_partitions == 1
        return self._destinations[shard].placement.send(copies) if whole_tuple else copies

    def _take(self, shard: int, timeout: float | None) -> tuple[Any, ...]:
        shard, parts = self._shard_number("shard", shard), self._policies[0].number_of_partitions
        first = shard - shard % parts
        lanes = [shard] * parts if (self.number_of_shards or 1) % parts else list(range(first, first + parts))
        taken = self._lanes.take(lanes, timeout)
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
