"""Python records as our columns."""

import sys
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.binding import bind
from infeed.store.column import Column, Measured, Objects
from infeed.store.dimensions import TARGETS, TOKENS, Dimensions
from infeed.store.numbers import UNKNOWN, Chunk, Numbers
from infeed.store.table import Field, Place, Record, Table, example_number
from infeed.store.targets import SPANS, listed_cuts, turn_numbers, with_targets

_LARGE = 1 << 15  # bytes from which an array that is only borrowed is left where it lies


def as_record(example: Any, columns: Mapping[str, str] | None = None) -> Record:
    """A dict keeps its names, a tuple's entries become `field_0`, ..., and a bare array or string is named."""
    if isinstance(example, dict | Mapping):
        record = dict(example)
        if SPANS in record and TARGETS not in record and (cuts := listed_cuts(record[SPANS])) is not None:
            record[TARGETS] = turn_numbers(cuts, np.size(record.get(TOKENS, ())))
    elif isinstance(example, tuple):
        record = {f"field_{i}": value for i, value in enumerate(example)}
    else:
        record = {"text" if isinstance(example, str) else TOKENS: example}
    # A missing column becomes a None, which is then reported with the example's number.
    return record if columns is None else {new: record.get(old) for new, old in with_targets(columns, record).items()}


def is_untyped(value: Any) -> bool:
    """Whether `value` is an empty list, which shows neither a dtype nor its inner axes."""
    return isinstance(value, list | tuple) and not value


def table_from_records(
    records: Sequence[Record],
    dimensions: Dimensions,
    *,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
    borrow: bool = False,
) -> Table:
    """Copy `records` into columns. With `like` they must have those fields, and there may be no records.

    A table that is used up before the records could change may `borrow` their large arrays.
    """
    return bind(measure_records(records, place, like, borrow), len(records), dimensions, place, like)


def measure_records(
    records: Sequence[Record], place: Place, like: Mapping[str, Field] | None = None, borrow: bool = False
) -> dict[str, Measured]:
    names = dict.fromkeys(name for name in like or records[0] if name != TARGETS).keys()
    marked, has_targets = {*names, TARGETS}, False
    for i, record in enumerate(records):
        if record.keys() != names:
            has_targets = True
            if record.keys() != marked:
                raise ValueError(
                    f"{place(i)} has the fields {list(record)}, where others have {list(names)}. Give every example "
                    "the same fields, or pick those that they share with columns=."
                )
    measured = {
        name: measure_values(name, [record[name] for record in records], place, like[name] if like else None, borrow)
        for name in names
    }
    if has_targets and TOKENS in names and measured[TOKENS][1]:
        measured[TARGETS] = measure_values(TARGETS, list(map(_targets, records)), place)
    return measured


def _targets(record: Record) -> Any:
    """Without targets, an example is learnt whole. If they no longer fit its tokens, only a collate can object."""
    turns, length = record.get(TARGETS), len(record[TOKENS])
    if turns is None:
        return np.ones(length, np.int32)
    return np.full(length, ~len(turns), np.int32) if np.ndim(turns) == 1 and len(turns) != length else turns


def measure_values(
    name: str, values: list[Any], place: Place, like: Field | None = None, borrow: bool = False
) -> Measured:
    """One field's value for each example, as a column."""
    return _Values(name, values, place).measure(like, borrow)


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or (dtype.kind == "V" and dtype.names is None)  # the last is bfloat16 and kin


def as_array(value: Any) -> Array:
    """`np.asarray`, also of tensors that have a gradient, lie on a device or are bfloat16."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor)):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:
        import ml_dtypes

        return np.asarray(value.detach().cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(value.numpy(force=True))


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
        if not isinstance(value, list) and isinstance(value, str | bytes | Mapping):
            return None
        try:
            array = as_array(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._fault(index, f"is not an array ({error})") from None
        if array.dtype.hasobject:
            if any(entry is None for entry in array.flat):
                raise self._fault(index, "has a null or missing value", "Fill it in, remove the example")
            if array.size and all(isinstance(entry, int) for entry in array.flat):
                raise self._fault(index, "has an integer of more than 64 bits")
        return array if _is_numeric(array.dtype) else None

    def measure(self, like: Field | None, borrow: bool) -> Measured:
        if (alike := self._alike(like, borrow)) is not None:
            return alike
        found = [self._array(i) for i in range(len(self._values))]
        typed = [i for i, value in enumerate(self._values) if not is_untyped(value)]
        numeric = not like.dtype.hasobject if like else not typed or found[typed[0]] is not None
        for i in typed:
            if (found[i] is not None) != numeric:
                raise self._fault(i, "is not numeric, unlike others" if numeric else "is numeric, unlike others")
        if not numeric:
            objects = np.fromiter(self._values, object, len(self._values))
            blank = None if len(objects) and not isinstance(objects[0], str) else ""
            return Column(Objects(len(objects), objects.take, blank)), []
        arrays = [array for array in found if array is not None]
        rank = len(like.axes) if like else arrays[typed[0]].ndim if typed else 1
        shapes = np.array([self._shape(i, a, rank) for i, a in enumerate(arrays)], np.int64)
        return self._numbers([arrays[i] for i in typed], shapes.reshape(len(arrays), rank), like, borrow)

    def _alike(self, like: Field | None, borrow: bool) -> Measured | None:
        """The column, with no Python for each value, if all are plain numbers or all are arrays of one kind."""
        values = self._values
        if len(kinds := set(map(type, values))) != 1:
            return None
        if kinds <= {int, float, bool} or isinstance(values[0], np.number | np.bool_):
            numbers = np.array(values)
            if _is_numeric(numbers.dtype) and (not like or (numbers.dtype, ()) == (like.dtype, like.axes)):
                return Column(Numbers([Chunk(len(values), None, numbers)], numbers.dtype)), []
        elif kinds == {np.ndarray} and len(found := set(map(attrgetter("dtype", "ndim"), values))) == 1:
            ((dtype, rank),) = found
            if rank and _is_numeric(dtype) and (not like or (rank == len(like.axes) and not like.dtype.hasobject)):
                shapes = list(map(len if rank == 1 else attrgetter("shape"), values))
                return self._numbers(values, np.array(shapes, np.int64).reshape(-1, rank), like, borrow)
        return None

    def _numbers(self, arrays: list[Array], shapes: Ints, like: Field | None, borrow: bool) -> Measured:
        offsets = starts_of(np.maximum(shapes, 0).prod(axis=1))
        is_large = like and len(arrays) == len(shapes) and offsets[-1] * like.dtype.itemsize > _LARGE * len(arrays)
        if borrow and like and is_large and all(array.dtype == like.dtype for array in arrays):
            return Column(Numbers([Chunk(1, None, a.ravel()) for a in arrays], like.dtype)), list(shapes.T)
        values = self._joined(arrays, like, offsets)
        return Column(Numbers([Chunk(len(shapes), offsets, values)], values.dtype)), list(shapes.T)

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
