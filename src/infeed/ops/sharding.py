"""How one array's shape is divided among shards."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from infeed.arrays.types import whole
from infeed.ops.arguments import listed, open_sizes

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
