"""Python records as our columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.sources.column import UNKNOWN, Chunk, Measured, Numbers, Objects
from infeed.sources.dimensions import TOKENS, Dimensions
from infeed.sources.table import Field, Table, example_number

Record: TypeAlias = dict[str, Any]
Place: TypeAlias = Callable[[int], str]


def as_record(example: Any, columns: Mapping[str, str] | None = None) -> Record:
    """A dict keeps its names, a tuple's entries become `field_0`, ..., and a bare array or string is named."""
    if isinstance(example, Mapping):
        record = dict(example)
    elif isinstance(example, tuple):
        record = {f"field_{i}": value for i, value in enumerate(example)}
    else:
        record = {"text" if isinstance(example, str) else TOKENS: example}
    # A missing column becomes a None, which is then reported with the example's number.
    return record if columns is None else {new: record.get(old) for new, old in columns.items()}


def is_untyped(value: Any) -> bool:
    """Whether `value` is an empty list, which shows neither a dtype nor its inner axes."""
    return isinstance(value, list | tuple) and not value


def table_from_records(
    records: Sequence[Record],
    dimensions: Dimensions,
    *,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
) -> Table:
    """Copy `records` into columns. With `like` they must have those fields, and there may be no records."""
    names = (like or records[0]).keys()
    for i, record in enumerate(records):
        if record.keys() != names:
            raise ValueError(
                f"{place(i)} has the fields {list(record)}, where others have {list(names)}. Give every example "
                "the same fields, or pick those that they share with columns=."
            )
    measured = {
        name: _Values(name, [record[name] for record in records], place).measure(like[name] if like else None)
        for name in names
    }
    return Table(measured, len(records), dimensions, place=place, like=like)


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or (dtype.kind == "V" and dtype.names is None)  # the last is bfloat16 and kin


class _Values:
    """The values of one field."""

    def __init__(self, name: str, values: list[Any], place: Place) -> None:
        self._name, self._values, self._place = name, values, place

    def _fault(self, index: int, cause: str, remedy: str = "Mend the example") -> ValueError:
        return ValueError(
            f"{self._place(index)}: field {self._name!r} {cause}. {remedy}, or leave the field out with columns=."
        )

    def _array(self, index: int) -> Array | None:
        """A value as an array, or None if it is not made of numbers."""
        value = self._values[index]
        if isinstance(value, str | bytes | Mapping):
            return None
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._fault(index, f"is not an array ({error})") from None
        if array.dtype.hasobject:
            if any(entry is None for entry in array.flat):
                raise self._fault(index, "has a null or missing value", "Fill it in, remove the example")
            if array.size and all(isinstance(entry, int) for entry in array.flat):
                raise self._fault(index, "has an integer of more than 64 bits")
        return array if _is_numeric(array.dtype) else None

    def measure(self, like: Field | None) -> Measured:
        found = [self._array(i) for i in range(len(self._values))]
        typed = [i for i, value in enumerate(self._values) if not is_untyped(value)]
        numeric = not like.dtype.hasobject if like else not typed or found[typed[0]] is not None
        for i in typed:
            if (found[i] is not None) != numeric:
                raise self._fault(i, "is not numeric, unlike others" if numeric else "is numeric, unlike others")
        if not numeric:
            objects = np.fromiter(self._values, object, len(self._values))
            return Objects(objects.take, None if len(objects) and not isinstance(objects[0], str) else ""), []
        arrays = [array for array in found if array is not None]
        rank = len(like.axes) if like else arrays[typed[0]].ndim if typed else 1
        shapes = np.array([self._shape(i, a, rank) for i, a in enumerate(arrays)], np.int64)
        shapes = shapes.reshape(len(arrays), rank)
        offsets = starts_of(np.maximum(shapes, 0).prod(axis=1))
        values = self._joined([arrays[i] for i in typed], like, offsets)
        return Numbers([Chunk(len(arrays), offsets, values)], values.dtype), list(shapes.T)

    def _shape(self, index: int, array: Array, rank: int) -> tuple[int, ...]:
        if array.ndim == rank:
            return array.shape
        if rank > 1 and is_untyped(self._values[index]):
            return (0, *[UNKNOWN] * (rank - 1))
        raise self._fault(index, f"has {array.ndim} axes, where others have {rank}")

    def _joined(self, arrays: list[Array], like: Field | None, offsets: Ints) -> Array:
        """All the values in one dtype: that of `like`, or the one that holds them all."""
        if not arrays:
            return np.empty(0, like.dtype if like else np.int64)
        values: Array = np.concatenate(arrays, axis=None)
        if like is None or values.dtype == like.dtype:
            return values
        with np.errstate(all="ignore"):
            cast = values.astype(like.dtype)
        if (changed := (cast != values) & ((cast == cast) | (values == values))).any():
            index = int(np.searchsorted(offsets, changed.argmax(), side="right")) - 1
            cause = f"holds {values[changed.argmax()]}, which does not fit the {like.dtype} of other examples"
            raise self._fault(index, cause, "Give every example the same dtype")
        return cast
