"""Python records as our columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from infeed.arrays.frameworks import as_array
from infeed.arrays.runs import starts_of
from infeed.arrays.sparse import is_sparse
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place
from infeed.store.column import (
    Column,
    Faults,
    Measured,
    Objects,
    field_fault,
    is_jagged,
    is_list,
    is_nested,
    no_array,
    null_value,
    unfit_number,
)
from infeed.store.dimensions import ALWAYS_USED, TARGETS, TOKENS
from infeed.store.numbers import UNKNOWN, Chunk, Numbers, changed_by_cast, common_dtype
from infeed.store.paths import field_of
from infeed.store.table import Field, Record
from infeed.store.targets import SPANS, listed_cuts, turn_numbers, with_targets

_LARGE = 1 << 15  # bytes from which an array that is only borrowed is left where it lies
_EXACT = 2**53  # Below this, a float64 holds every whole number.


def as_record(example: Any, columns: Mapping[str, str] | None = None) -> Record:
    """A dict keeps its names, a tuple's entries become `field_0`, ..., and a bare array, chat or string is named."""
    if isinstance(example, dict | Mapping):
        record = dict(example)
        if SPANS in record and TARGETS not in record and (cuts := listed_cuts(record[SPANS])) is not None:
            record[TARGETS] = turn_numbers(cuts, np.size(record.get(TOKENS, ())))
    elif isinstance(example, tuple):
        record = {f"field_{i}": value for i, value in enumerate(example)}
    elif type(example) is list and example and type(example[0]) is dict and example[0].keys() & {"role", "from"}:
        record = {"messages": example}
    else:
        record = {"text" if isinstance(example, str) else TOKENS: example}
    # A missing column becomes a None, which is then reported with the example's number.
    return record if columns is None else {n: field_of(record, old) for n, old in with_targets(columns, record).items()}


def as_column(values: list[Any]) -> Array:
    """One array of numbers if the values make one that holds each exactly, and else an array of objects."""
    with suppress(ValueError, TypeError):
        array = np.array(values)
        is_exact = array.dtype != np.float64 or not (np.abs(array) >= _EXACT).any() or _rounded_in(values) is None
        if _is_numeric(array.dtype) and is_exact:
            return array
    return np.fromiter(values, object, len(values))


def is_typed(value: Any) -> bool:
    """Whether `value` shows a dtype and its axes, which None and an empty list do not."""
    return value is not None and not (isinstance(value, list | tuple) and not value)


def measure_records(
    records: Sequence[Record], place: Place, like: Mapping[str, Field] | None = None, borrow: bool = False
) -> dict[str, Measured]:
    """A field that a record lacks is faulty there, and one that is not in `like` is faulty everywhere."""
    names = dict.fromkeys(name for name in like or records[0] if name != TARGETS).keys()
    unlike = [i for i, record in enumerate(records) if record.keys() != names]
    used = ALWAYS_USED - {TARGETS}
    for i in unlike:
        if not used.isdisjoint(records[i].keys() ^ names):
            cause = f"has the fields {list(records[i])}, where others have {list(names)}"
            remedy = "Give every example the same fields, or pick those that they share with columns=."
            raise BadExample(place(i), "other fields", cause, remedy, i, " ")
    further = dict.fromkeys(chain.from_iterable(records[i] for i in unlike))
    measured: dict[str, Measured] = {}
    for name in dict.fromkeys([*names, *further]):
        if name != TARGETS:
            values = [record.get(name) for record in records] if unlike else [record[name] for record in records]
            if like and name not in like:
                faults = Faults.missing(name, len(values))
                held = np.fromiter(values, object, len(values)).take
                measured[name] = Column(Objects(len(values), held, None), faulty=replace(faults, held=held)), []
            else:
                measured[name] = _Values(name, values).measure(like[name] if like else None, borrow)
                if name in used and (faulty := measured[name][0].faulty):
                    faulty.refuse_unless_jagged(None, place)
    if TARGETS in further and TOKENS in names and measured[TOKENS][1]:
        measured[TARGETS] = measure_values(TARGETS, list(map(_targets, records)), place)
    return measured


def _targets(record: Record) -> Any:
    """Without targets, an example is learnt whole. If they no longer fit its tokens, only a collate can object."""
    turns, length = record.get(TARGETS), len(record[TOKENS])
    if turns is None:
        return np.ones(length, np.int32)
    return np.full(length, ~len(turns), np.int32) if np.ndim(turns) == 1 and len(turns) != length else turns


def measure_values(name: str, values: list[Any], place: Place, like: Field | None = None) -> Measured:
    """One field's value for each example, as a column that must be sound."""
    column, shape = _Values(name, values).measure(like, False)
    if column.faulty:
        column.faulty.refuse(None, place)
    return column, shape


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or (dtype.kind == "V" and dtype.names is None)  # the last is bfloat16 and kin


def _has_words(value: Any) -> bool:
    """Whether these nested lists hold text or dicts, which pass as objects whatever their lengths."""
    return any(map(_has_words, value)) if isinstance(value, list | tuple) else isinstance(value, str | bytes | Mapping)


class _Values:
    """The values of one field."""

    def __init__(self, name: str, values: list[Any]) -> None:
        self._name, self._values = name, values
        self._causes: dict[int, BadExample] = {}  # of the values that are faulty

    def _fault(self, index: int, kind: str, cause: str) -> None:
        remedy = "Mend the example, or leave the field out with columns="
        self._causes.setdefault(index, field_fault(self._name, kind, cause, remedy))

    def _array(self, index: int) -> Array | None:
        """A value as an array, or None if it is not made of numbers."""
        value = self._values[index]
        if not isinstance(value, list) and (isinstance(value, str | bytes | Mapping) or is_sparse(value)):
            return None
        try:
            array = as_array(value)
        except (TypeError, ValueError, RuntimeError) as error:
            if not (isinstance(error, ValueError) and isinstance(value, list | tuple) and any(map(is_list, value))):
                self._fault(index, "no array", f"is not an array ({error})")
            elif not _has_words(value):
                self._causes[index] = no_array(self._name, value)
            return None
        if array.dtype.hasobject:
            if any(entry is None for entry in array.flat):
                self._causes[index] = null_value(self._name, whole=value is None)
            elif array.size and all(isinstance(entry, int) for entry in array.flat):
                self._fault(index, "a huge integer", "has an integer of more than 64 bits")
        return array if _is_numeric(array.dtype) else None

    def measure(self, like: Field | None, borrow: bool) -> Measured:
        column, shape = self._alike(like, borrow) or self._one_by_one(like, borrow)
        if self._causes:
            mask, held = np.zeros(len(self._values), bool), np.fromiter(self._values, object, len(self._values))
            mask[list(self._causes)] = True
            column = column._replace(faulty=Faults(mask, held.take, self._causes.__getitem__))
        return column, shape

    def _one_by_one(self, like: Field | None, borrow: bool) -> Measured:
        found = [self._array(i) for i in range(len(self._values))]
        typed = [i for i, value in enumerate(self._values) if is_typed(value) and i not in self._causes]
        numeric = not like.dtype.hasobject if like else found[typed[0]] is not None if typed else not self._causes
        # Lists of lists pass as objects if some are no array. Those that are one are not to blame for that.
        has_jagged = like and not numeric and any(is_jagged(self._values[i]) for i in self._causes)
        for i in typed:
            if (found[i] is not None) != numeric and not (has_jagged and is_nested(self._values[i])):
                self._fault(i, "another type", f"is {'not ' if numeric else ''}numeric, unlike others")
        if not numeric:
            objects = np.fromiter(self._values, object, len(self._values))
            blank = None if len(objects) and not isinstance(objects[typed[0] if typed else 0], str) else ""
            return Column(Objects(len(objects), objects.take, blank)), []
        rank = len(like.axes) if like else np.ndim(found[typed[0]]) if typed else 1  # type: ignore[arg-type]
        shapes = np.array([self._shape(i, array, rank) for i, array in enumerate(found)], np.int64)
        arrays = [array for i in typed if i not in self._causes and (array := found[i]) is not None]
        if not rank and self._causes:  # Every row of scalars takes up a place.
            sound, zero = iter(arrays), np.zeros((), like.dtype if like else arrays[0].dtype)
            arrays = [zero if i in self._causes else next(sound) for i in range(len(found))]
        return self._numbers(arrays, shapes.reshape(len(found), rank), like, borrow)

    def _alike(self, like: Field | None, borrow: bool) -> Measured | None:
        """The column, with no Python for each value, if all are plain numbers or all are arrays of one kind."""
        values = self._values
        if len(kinds := set(map(type, values))) != 1:
            return None
        if kinds <= {int, float, bool} or isinstance(values[0], np.number | np.bool_):
            numbers = np.array(values)
            is_exact = kinds != {int} or numbers.dtype.kind in "iu"  # Both 2**63 and -1 would make floats.
            if is_exact and _is_numeric(numbers.dtype) and (not like or (numbers.dtype, ()) == (like.dtype, like.axes)):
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

    def _shape(self, index: int, array: Array | None, rank: int) -> tuple[int, ...]:
        if array is not None:
            if array.ndim == rank:
                return array.shape
            if rank > 1 and not is_typed(self._values[index]):
                return (0, *[UNKNOWN] * (rank - 1))
            self._fault(index, "other axes", f"has {array.ndim} axes, where others have {rank}")
        return (UNKNOWN,) * rank

    def _joined(self, arrays: list[Array], like: Field | None, offsets: Ints) -> Array:
        """All the values in one dtype: that of `like`, or the common one. A value that it would change is a fault."""
        if not arrays:
            return np.empty(0, like.dtype if like else np.int64)
        dtypes = set(map(attrgetter("dtype"), arrays))
        dtype = like.dtype if like else _dtype_for(arrays, dtypes)
        if dtypes == {dtype}:
            values: Array = np.concatenate(arrays, axis=None)
        else:
            values, counts = np.empty(offsets[-1], dtype), [array.size for array in arrays]
            for own in dtypes:
                places = np.flatnonzero(np.repeat([array.dtype == own for array in arrays], counts))
                some = np.concatenate([array for array in arrays if array.dtype == own], axis=None)
                changed = changed_by_cast(some, dtype)
                for index, first in zip(*_owners(offsets, places[changed]), strict=True):
                    self._causes.setdefault(index, unfit_number(self._name, some[changed[first]], dtype))
                with np.errstate(all="ignore"):
                    values[places] = some
        if np.dtype(np.float64) in dtypes and not {list, tuple}.isdisjoint(map(type, self._values)):
            # NumPy has already made floats of a list that has both kinds of number.
            for index in _owners(offsets, np.flatnonzero(np.abs(values) >= _EXACT))[0]:
                if (number := _rounded_in(self._values[index])) is not None:
                    self._causes.setdefault(index, unfit_number(self._name, number, np.dtype(np.float64)))
        return values


def _dtype_for(arrays: list[Array], dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """The common dtype; but unsigned 64-bit numbers, such as hashes, stay so if no other is negative."""
    if len(dtypes) == 1:
        return arrays[0].dtype
    dtype = common_dtype(*dtypes)
    is_unsigned = dtype.kind == "i" and np.dtype(np.uint64) in dtypes and all((one >= 0).all() for one in arrays)
    return np.dtype(np.uint64) if is_unsigned else dtype


def _owners(offsets: Ints, positions: Ints) -> tuple[list[int], Ints]:
    """The rows that have these ascending positions of the flat values, and which of them each row has first."""
    rows, firsts = np.unique(np.searchsorted(offsets, positions, side="right") - 1, return_index=True)
    return rows.tolist(), firsts


def _rounded_in(value: Any) -> int | None:
    """A whole number in these nested lists that a float64 does not hold."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return next((number for number in map(_rounded_in, value) if number is not None), None)
    return int(value) if isinstance(value, int | np.integer) and float(value) != int(value) else None
