"""How a stream is gathered into groups, and a group's arrays are joined by the engine's padding routine."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays import frameworks
from infeed.arrays.padding import Ragged, fill_value, pad_and_stack
from infeed.arrays.sparse import Sparse, checked
from infeed.arrays.types import Array, Ints

Namer: TypeAlias = Callable[[int], str]  # what an error calls the value at a position


@dataclass(slots=True)
class Group:
    """The examples of one batch, and their positions in the stream for errors to quote."""

    key: Any
    size: int  # when full
    examples: list[Any] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    @property
    def full(self) -> bool:
        return len(self.examples) == self.size

    def name(self, i: int) -> str:
        return f"example {self.positions[i]}"


def groups(keyed: Iterable[tuple[Any, Any]], sizes: Mapping[Any, int]) -> Iterator[Group]:
    """Gather `(key, example)` by key. A group is given as it fills, and the leftovers in the order of `sizes`."""
    waiting = {key: Group(key, size) for key, size in sizes.items()}
    for position, (key, example) in enumerate(keyed):
        if key not in waiting:
            raise KeyError(f"Example {position} has the key {key!r}. Give it a batch size, as {list(sizes)} have.")
        group = waiting[key]
        group.examples.append(example)
        group.positions.append(position)
        if group.full:
            waiting[key] = Group(key, group.size)
            yield group
    yield from (group for group in waiting.values() if group.examples)


def chunks(examples: Iterable[Any], size: int) -> Iterator[Group]:
    """Consecutive groups of `size` examples; the last may be short."""
    return groups(((None, example) for example in examples), {None: size})


def is_plain_list(value: object) -> bool:
    """Whether `value` is an array written as lists: it holds scalars, or more such lists."""
    return isinstance(value, list) and all(np.isscalar(item) or is_plain_list(item) for item in value)


def as_array(value: Any) -> Array:
    """`value` on the host, sharing its memory where it can. An empty list is int64."""
    if type(value) is np.ndarray:
        return value
    array = frameworks.as_array(value)
    return array.astype(np.int64) if not array.size and is_plain_list(value) else array


def _common_dtype(arrays: list[Array], name: Namer) -> np.dtype[Any]:
    """The dtype that holds every value. Empty arrays have no say, since `np.array([])` is float64."""
    first_with = {array.dtype: i for i, array in reversed(list(enumerate(arrays))) if array.size}
    common = arrays[min(first_with.values(), default=0)].dtype
    for dtype, i in first_with.items():
        kinds = {common.kind, dtype.kind}
        mixes_text = "O" not in kinds and kinds & set("UST") and kinds - set("UST")
        if mixes_text or (kinds == {"i", "u"} and np.result_type(common, dtype).kind == "f"):
            raise TypeError(
                f"No dtype holds both {name(i)}, which is {dtype}, and the {common} values batched with it. "
                "Cast them to one type."
            )
        common = np.result_type(common, dtype)
    return common


def require_equal(shapes: Ints, name: Namer, remedy: str) -> None:
    """ValueError unless all the rows of `shapes` are the same."""
    for i in np.flatnonzero((shapes != shapes[0]).any(axis=1))[:1]:
        raise ValueError(
            f"Shapes differ: {name(i)} has {shapes[i].tolist()}, but {name(0)} has {shapes[0].tolist()}. {remedy}"
        )


def shape_table(shapes: Sequence[Sequence[int]], name: Namer) -> Ints:
    """`shapes` as an array `[count, rank]`, or ValueError if their ranks differ."""
    try:
        return np.array(shapes, np.int64)
    except ValueError:
        i = next(i for i, shape in enumerate(shapes) if len(shape) != len(shapes[0]))
        raise ValueError(
            f"Ranks differ: {name(i)} has the shape {list(shapes[i])}, but {name(0)} has {list(shapes[0])}. "
            "Give them the same number of axes."
        ) from None


class Stack:
    """One or more array-likes of one rank, copied end to end in their common dtype.

    `cells` holds their values, each array's in row-major order. `shapes` is `[count, rank]`.
    """

    def __init__(self, values: Iterable[Any], name: Namer) -> None:
        arrays: list[Array] = []
        for value in values:
            try:
                arrays.append(as_array(value))
            except ValueError as error:
                raise ValueError(f"Cannot read {name(len(arrays))} as an array: {error}") from None
        self.shapes = shape_table([array.shape for array in arrays], name)
        if len({array.dtype for array in arrays}) > 1:
            dtype = _common_dtype(arrays, name)
            arrays = [array.astype(dtype, copy=False) for array in arrays if array.size] or arrays[:1]
        self.cells: Array = np.concatenate(arrays, axis=None)

    @property
    def largest(self) -> list[int]:
        """The maximum of each axis."""
        sizes: list[int] = self.shapes.max(axis=0).tolist()
        return sizes

    def empty_text(self) -> str | bytes | None:
        """An empty string of the kind that the cells are, if they are all text."""
        kind = self.cells.dtype.kind
        for empty, kinds in (("", "UT"), (b"", "S")):
            if kind in kinds or (kind == "O" and all(isinstance(cell, type(empty)) for cell in self.cells)):
                return empty
        return None

    def padded(self, shape: Sequence[int], fill: Any = None) -> Array:
        """`[count, *shape]`, each array padded at its ends with `fill`: by default zero, False or ""."""
        cells = self.cells
        if cells.dtype.hasobject:
            # Objects are not bytes, so their positions are padded instead; -1 then picks the fill.
            table = np.zeros(len(cells) + 1, cells.dtype)
            table[:-1] = cells
            if (fill := self.empty_text() if fill is None else fill) is not None:
                table[-1] = fill
            return table[self._pad(np.arange(len(cells)), shape, -1)]
        if cells.dtype.kind in "US" and isinstance(fill, str | bytes):
            fill = fill.encode() if cells.dtype.kind == "S" and isinstance(fill, str) else fill
            cells = cells.astype(np.result_type(cells.dtype, np.dtype((cells.dtype.kind, len(fill)))))
        return self._pad(cells, shape, fill)

    def _pad(self, cells: Array, shape: Sequence[int], fill: Any) -> Array:
        short = np.flatnonzero((self.shapes != np.array(shape, np.int64)).any(axis=0))
        if not len(short):
            fill_value(fill, cells.dtype)  # An unusable fill is refused whether or not this batch needs it.
            return cells.reshape(len(self.shapes), *shape)
        rank = short[-1] + 1  # The axes after it need no padding, so they are copied as one cell.
        ragged = Ragged.over(cells, self.shapes[:, :rank], tuple(shape[rank:]))
        return pad_and_stack(ragged, shape[:rank], fill)


def grown(array: Array, shape: Sequence[int]) -> Array:
    """A copy of `array`, padded at its ends to `shape`."""
    return Stack([array], str).padded(shape).reshape(shape)


class SparseStack:
    """One or more sparse values of one rank. `shapes` is `[count, rank]`."""

    def __init__(self, values: Sequence[Sparse], name: Namer) -> None:
        self._parts = [checked(value, name(i)) for i, value in enumerate(values)]
        self._name = name
        self.shapes = shape_table([part.dense_shape.tolist() for part in self._parts], name)

    def joined(self, leading: Sequence[int], shape: Sequence[int]) -> Sparse:
        """One value of the shape `[*leading, *shape]`, whose leading places are taken in row-major order."""
        owners = np.repeat(np.arange(len(self._parts)), [len(part.values) for part in self._parts])
        within = np.concatenate([part.indices for part in self._parts])
        return Sparse(
            np.column_stack([*(np.unravel_index(owners, leading) if leading else ()), within]),
            Stack([part.values for part in self._parts], self._name).cells,
            np.array([*leading, *shape], np.int64),
        )
