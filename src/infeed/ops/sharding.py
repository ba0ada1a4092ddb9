"""How one array's shape is divided among shards, and the dtypes, shapes and sharding of an InfeedQueue's tuples."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import numpy as np

from infeed.arrays.types import Array, whole
from infeed.ops.arguments import listed, open_sizes
from infeed.ops.stacking import as_array

Shape: TypeAlias = list[int | None]  # None is an unknown size; None in place of a shape is an unknown rank
ShapeLike: TypeAlias = Sequence[int | None] | None

_DEFAULTS = {"number_of_shards": 1, "shard_dimension": 0}


def as_shape(shape: Any, name: str = "shape") -> Shape | None:
    return None if shape is None else open_sizes(name, shape, least=0)


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    """The most exact shape that all of `shapes` describe, or None if there is none."""
    if len(set(map(len, shapes))) > 1:
        return None
    known = [set(sizes) - {None} for sizes in zip(*shapes, strict=True)]
    return None if any(len(sizes) > 1 for sizes in known) else [next(iter(sizes), None) for sizes in known]


def _scaled(shape: Shape | None, axis: int, times: int = 1, parts: int = 1) -> Shape:
    """`shape` with the size of `axis` multiplied by `times` and divided by `parts`."""
    if shape is None or axis >= len(shape) or (size := shape[axis]) is None:
        raise ValueError(
            f"The shape {shape} has no known size on the shard dimension {axis}. Give one, or shard another axis."
        )
    if size % parts:
        raise ValueError(
            f"The shape {shape} cannot be cut into {parts} equal shards along dimension {axis}. Make that size "
            f"a multiple of {parts}."
        )
    return [*shape[:axis], size * times // parts, *shape[axis + 1 :]]


class ShardingPolicy:
    """A number of shards, the axis that they divide, and a number of partitions. A call that fails changes nothing."""

    def __init__(self) -> None:
        self._settings: dict[str, int] = {}  # Replaced, never changed, so `copy.copy` gives a separate policy.
        self._frozen = False

    def __str__(self) -> str:
        if self.number_of_shards is None or self.shard_dimension is None:
            return "ShardingPolicy(unset)"
        return f"ShardingPolicy({self.number_of_shards} shards dimension {self.shard_dimension})"

    __repr__ = __str__

    @property
    def number_of_shards(self) -> int | None:
        return self._settings.get("number_of_shards")

    @property
    def shard_dimension(self) -> int | None:
        return self._settings.get("shard_dimension")

    @property
    def number_of_partitions(self) -> int:
        return self._settings.get("number_of_partitions", 1)

    def _set(self, **settings: int) -> None:
        for name, value in settings.items():
            if self._frozen and value != getattr(self, name):
                raise ValueError(
                    f"Cannot set {name} to {value}: it is frozen at {getattr(self, name)}. Set it before freezing."
                )
        self._settings = self._settings | settings

    def set_number_of_shards(self, number_of_shards: int) -> None:
        self._set(number_of_shards=whole("number_of_shards", number_of_shards))

    def set_shard_dimension(self, shard_dimension: int) -> None:
        self._set(shard_dimension=whole("shard_dimension", shard_dimension, 0))

    def set_number_of_partitions(self, number_of_partitions: int) -> None:
        self._set(number_of_partitions=whole("number_of_partitions", number_of_partitions))

    def freeze(self) -> None:
        """Fill in one shard and axis 0 where unset, and refuse any later change."""
        self._settings = _DEFAULTS | self._settings
        self._frozen = True

    def merge(self, other: "ShardingPolicy") -> None:
        """Take every value that has been set on `other`."""
        self._set(**other._settings)

    def get_sharded_shape(self, shape: ShapeLike, shard_index: int | None = None) -> Shape | None:
        """The shape of one shard of `shape`, or None while the count or the axis is unset."""
        sizes, count, axis = as_shape(shape), self.number_of_shards, self.shard_dimension
        if count is None or axis is None:
            return None
        if shard_index is not None and whole("shard_index", shard_index, 0) >= count:
            raise ValueError(f"shard_index must be below the number of shards, {count}, got {shard_index}.")
        return sizes if count == 1 else _scaled(sizes, axis, parts=count)

    def get_unsharded_shape(self, shapes: Sequence[ShapeLike]) -> Shape | None:
        """The shape that the shards' `shapes` make together. Fills in the defaults, without freezing."""
        parts = [as_shape(shape, f"shapes[{i}]") for i, shape in enumerate(listed("shapes", shapes))]
        settings = _DEFAULTS | self._settings
        count, axis = settings["number_of_shards"], settings["shard_dimension"]
        if len(parts) != count:
            raise ValueError(f"There are {count} shards but {len(parts)} shapes: {parts}. Give one for each.")
        joined = parts[0] if count == 1 else common_shape([_scaled(part, axis, times=count) for part in parts])
        if joined is None and count > 1:
            raise ValueError(f"The shards' shapes {parts} differ. Pad the shards to one shape.")
        self._settings = settings
        return joined

    def get_unpartitioned_shape(self, shape: ShapeLike) -> Shape | None:
        """The shape that the partitions, each of `shape`, make together, or None while the axis is unset."""
        sizes, axis = as_shape(shape), self.shard_dimension
        if axis is None:
            return None
        return sizes if sizes == [] else _scaled(sizes, axis, times=self.number_of_partitions)


def as_dtype(kind: Any) -> np.dtype[Any]:
    """A NumPy, JAX or torch dtype as NumPy's. Text has no width, which would differ from tuple to tuple."""
    if (torch := sys.modules.get("torch")) and isinstance(kind, torch.dtype):
        kind = str(kind).removeprefix("torch.")
    if kind is None:  # NumPy would take it for float64.
        raise TypeError("None is not a dtype.")
    dtype: np.dtype[Any] = np.dtype(kind)
    return np.dtype(dtype.kind) if dtype.kind in "US" else dtype


class QueueLayout:
    """The half of InfeedQueue that describes its tuples. Shapes are global. A call that fails changes nothing."""

    def __init__(self, count: int, partitions: int | None) -> None:
        self._policies = [ShardingPolicy() for _ in range(whole("number_of_tuple_elements", count))]
        self._types: list[np.dtype[Any]] | None = None
        self._shapes: list[Shape | None] | None = None
        self._frozen = False
        if partitions is not None:
            for policy in self._policies:
                policy.set_number_of_partitions(partitions)

    @property
    def number_of_tuple_elements(self) -> int:
        return len(self._policies)

    @property
    def tuple_types(self) -> list[np.dtype[Any]] | None:
        return copy.copy(self._types)

    @property
    def tuple_shapes(self) -> list[Shape | None] | None:
        return copy.deepcopy(self._shapes)

    @property
    def shard_dimensions(self) -> list[int | None]:
        return [policy.shard_dimension for policy in self._policies]

    @property
    def number_of_shards(self) -> int | None:
        return self._policies[0].number_of_shards

    @property
    def sharding_policies(self) -> list[ShardingPolicy]:
        return list(self._policies)

    @contextmanager
    def _draft(self) -> Iterator[Self]:
        """Give a copy to change, and adopt it if the block succeeds and the copy is sound."""
        draft = copy.copy(self)
        draft._policies = [copy.copy(policy) for policy in self._policies]
        yield draft
        for name, old, new in (("types", self._types, draft._types), ("shapes", self._shapes, draft._shapes)):
            if self._frozen and new != old:
                raise ValueError(
                    f"Cannot set tuple_{name} to {new}: they are frozen at {old}. Use a new queue for other tuples."
                )
        draft._shard_shapes()
        self._types, self._shapes, self._frozen = draft._types, draft._shapes, draft._frozen
        for policy, changed in zip(self._policies, draft._policies, strict=True):
            policy.merge(changed)  # in place, because callers may hold the policy
            if self._frozen:
                policy.freeze()

    def _shard_shapes(self) -> list[Any]:
        return [p.get_sharded_shape(shape) for p, shape in zip(self._policies, self._shapes or (), strict=False)]

    def _one_each(self, name: str, values: Any) -> list[Any]:
        entries = listed(name, values)
        if len(entries) != len(self._policies):
            raise ValueError(
                f"{name} has {len(entries)} entries, but the queue's tuples have {len(self._policies)}. Give one "
                "for each."
            )
        return entries

    def _arrays(self, name: str, values: Any) -> list[Array]:
        if hasattr(values, "shape"):  # Its rows would pass for the elements.
            raise TypeError(f"{name} must be a list or tuple of arrays, not one array.")
        return [as_array(value) for value in self._one_each(name, values)]

    def set_tuple_types(self, tuple_types: Sequence[Any]) -> None:
        entries = self._one_each("tuple_types", tuple_types)
        with self._draft() as draft:
            try:
                draft._types = [as_dtype(entry) for entry in entries]
            except (TypeError, ValueError) as error:
                raise TypeError(f"tuple_types must hold dtypes, got {entries}: {error}") from None

    def set_tuple_shapes(self, tuple_shapes: Sequence[ShapeLike]) -> None:
        entries = self._one_each("tuple_shapes", tuple_shapes)
        with self._draft() as draft:
            try:
                draft._shapes = [as_shape(entry, f"tuple_shapes[{i}]") for i, entry in enumerate(entries)]
            except ValueError as error:
                raise TypeError(f"{error} Use None for an unknown size.") from None

    def set_shard_dimensions(self, shard_dimensions: Sequence[int]) -> None:
        axes = self._one_each("shard_dimensions", shard_dimensions)
        with self._draft() as draft:
            for policy, axis in zip(draft._policies, axes, strict=True):
                policy.set_shard_dimension(axis)

    def set_number_of_shards(self, number_of_shards: int) -> None:
        with self._draft() as draft:
            for policy in draft._policies:
                policy.set_number_of_shards(number_of_shards)

    def set_configuration_from_input_tensors(self, input_tensors: Sequence[Any]) -> None:
        """Adopt the shapes and dtypes of a tuple of whole arrays."""
        arrays = self._arrays("input_tensors", input_tensors)
        with self._draft() as draft:
            draft._types = [as_dtype(array.dtype) for array in arrays]
            draft._shapes = [list(array.shape) for array in arrays]

    def set_configuration_from_sharded_input_tensors(self, input_tensors: Sequence[Sequence[Any]]) -> None:
        """Adopt the number of shards, the dtypes and the global shapes from a tuple of arrays for each shard."""
        shards = self._sharded_arrays(input_tensors)
        with self._draft() as draft:
            draft._types, draft._shapes = [as_dtype(array.dtype) for array in shards[0]], []
            for policy, column in zip(draft._policies, zip(*shards, strict=True), strict=True):
                policy.set_number_of_shards(len(shards))
                draft._shapes.append(policy.get_unsharded_shape([array.shape for array in column]))

    def _sharded_arrays(self, inputs: Any) -> list[list[Array]]:
        shards = [self._arrays(f"Shard {i}", shard) for i, shard in enumerate(listed("The shards", inputs))]
        if not shards:
            raise ValueError("There are no shards. Give a tuple of arrays for each, and at least one.")
        types = [[as_dtype(array.dtype) for array in shard] for shard in shards]
        for i, own in enumerate(types):
            if own != types[0]:
                raise TypeError(f"Shard {i} has the dtypes {own}, but shard 0 has {types[0]}. Cast them alike.")
        return shards

    def freeze(self) -> None:
        """Fill in the policies' defaults and refuse any later change. Types and ranks must be known."""
        if self._types is None:
            raise ValueError("The queue cannot be frozen without types. Call set_tuple_types first.")
        if self._shapes is None or None in self._shapes:
            raise ValueError("The queue cannot be frozen without every shape's rank. Call set_tuple_shapes first.")
        with self._draft() as draft:
            for policy in draft._policies:
                policy.freeze()
            if len({(p.number_of_shards, p.number_of_partitions) for p in draft._policies}) > 1:
                raise ValueError(
                    "The sharding policies differ in their numbers of shards or partitions. Set them alike."
                )
            draft._frozen = True
