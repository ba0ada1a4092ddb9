"""One field of many examples: its values, and which of them no batch can use.

A faulty value is an error at once in a field that is sure to be used. In any other field it is an error only in the
batch that needs it, so that a stray null in a column of metadata refuses no data.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from infeed.arrays.padding import Ragged, concatenate
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place, example_number
from infeed.store.dimensions import ALWAYS_USED, TOKENS
from infeed.store.mapped import Watchlist
from infeed.store.numbers import Numbers, changed_by_cast

MIXED = "Give it one type in every record, or leave it out with columns= (--column)"


@dataclass(frozen=True, slots=True)
class Objects:
    """Strings, or other values that are not numbers. They pass through whole."""

    count: int
    take: Callable[[Ints], Array]  # rows -> an array of objects
    blank: Any  # stands for filler; None unless they are text or bytes

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True, slots=True)
class Spans:
    """The numbers of turns, held as where each turn starts and ends: a row is start, end, start, end, ..."""

    cuts: Numbers

    def __len__(self) -> int:
        return len(self.cuts)


@dataclass(frozen=True, slots=True)
class Mixed:
    """Rows of the field `name` that are stored in several dtypes, and are given in one."""

    name: str
    parts: list[Numbers]  # each has every row, but those that another holds are empty
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.parts[0])

    def locate(self, rows: Ints) -> Ragged:
        """Raises BadExample, with its position in `rows`, for a row that `dtype` cannot hold exactly."""
        addresses, counts, copies = np.zeros(len(rows), np.int64), np.zeros((len(rows), 1), np.int64), []
        for part in self.parts:
            found = part.locate(rows)
            if part.dtype != self.dtype or found.narrow is not None:
                found = Ragged.over(self._cast(*concatenate(found)), found.sizes)
            addresses = np.where(found.sizes[:, 0] >= counts[:, 0], found.addresses, addresses)
            counts = counts + found.sizes
            copies.append(found)
        return Ragged(addresses, counts, (), self.dtype, copies)

    def row(self, row: int) -> Array:
        """In the dtype that it is stored in."""
        return max((part.row(row) for part in self.parts), key=len)

    def _cast(self, values: Array, starts: Ints) -> Array:
        if len(changed := changed_by_cast(values, self.dtype)):
            index = int(np.searchsorted(starts, changed[0], side="right")) - 1
            raise unfit_number(self.name, values[changed[0]], self.dtype).at(example_number(index), index)
        return values.astype(self.dtype)


Values: TypeAlias = Numbers | Mixed | Objects | Spans


@dataclass(frozen=True, slots=True)
class Faults:
    """The faulty rows of one column's values."""

    mask: Array  # bool
    held: Callable[[Ints], Array]  # any rows -> what their records hold, as an array of objects
    cause: Callable[[int], BadExample]  # a faulty row -> its error, which does not name the example yet

    @classmethod
    def of(cls, name: str, mask: Array, held: Callable[[Ints], Array]) -> Self:
        """Faults whose causes are told from the values."""
        return cls(mask, held, partial(_cause, name, held))

    @classmethod
    def missing(cls, name: str, count: int) -> Self:
        """The faults of a field that none of `count` examples has."""
        return cls(np.ones(count, bool), nothing, partial(_missing, name))

    def refuse(self, rows: Ints | None, place: Place) -> None:
        """Raise for the first of these rows, or of all, that is faulty."""
        if (found := self.mask if rows is None else self.mask[rows]).any():
            first = int(found.argmax())
            raise self.cause(first if rows is None else int(rows[first])).at(place(first), first)

    def refuse_unless_jagged(self, rows: Ints | None, place: Place) -> None:
        """For a field that is sure to be used. Lists of lists pass, since unfolding may yet make arrays of them."""
        faulty = np.flatnonzero(self.mask) if rows is None else rows[self.mask[rows]]
        if not all(map(is_jagged, self.held(faulty[:1]))):
            self.refuse(rows, place)

    def absent(self, rows: Ints, place: Place) -> Array:
        """Which of these rows hold nothing. Raises for any other fault."""
        absent = self.mask[rows]
        for index, value in zip(np.flatnonzero(absent).tolist(), self.held(rows[absent]), strict=True):
            if value is not None:
                raise self.cause(int(rows[index])).at(place(index), index)
        return absent


class Column(NamedTuple):
    """Example `i` is row `rows[i]` of `values`, or row `i` if there is no `rows`."""

    values: Values
    rows: Ints | None = None
    faulty: Faults | None = None  # the rows of `values` that hold nothing that a batch could use

    def stored(self, examples: Ints) -> Ints:
        return examples if self.rows is None else self.rows[examples]

    def as_held(self) -> "Column":
        """A column with faults as the objects that its records hold."""
        return self._replace(values=Objects(len(self.values), self.faulty.held, None)) if self.faulty else self

    def lying_in(self, watched: Watchlist) -> "Column":
        """A column over these mapped files, which raises once one of them has been written to."""
        values, faulty = self.values, self.faulty
        if isinstance(values, Numbers):
            values.watched.add(watched.files)
        elif isinstance(values, Objects):
            values = replace(values, take=partial(_if_unchanged, watched, values.take))
        if faulty:
            cause = partial(_if_unchanged, watched, faulty.cause)
            faulty = replace(faulty, held=partial(_if_unchanged, watched, faulty.held), cause=cause)
        return Column(values, self.rows, faulty)


def _if_unchanged(watched: Watchlist, read: Callable[[Any], Any], rows: Any) -> Any:
    watched.check(np.size(rows) - 1)
    return read(rows)


# A column with the size of each axis: an int where the schema fixes it, else each example's, or UNKNOWN.
Measured: TypeAlias = tuple[Column, list[int | Ints]]


def nothing(rows: Ints) -> Array:
    return np.full(len(rows), None, object)


def is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and not isinstance(value, str | bytes | Mapping)


def is_nested(value: Any) -> bool:
    return is_list(value) and all(map(is_list, value))


def is_jagged(value: Any) -> bool:
    """Whether it is a list of lists that have different lengths."""
    return is_nested(value) and len(set(map(len, value))) > 1


def field_fault(name: str, kind: str, cause: str, remedy: str) -> BadExample:
    """The error for a value of the field `name`. Its `at` then names the example."""
    return BadExample("", f"{kind} in {name!r}", f"field {name!r} {cause}", f"{remedy}.")


def null_value(name: str, whole: bool = True) -> BadExample:
    """For a value that is null as a `whole`, or has a null in it."""
    return field_fault(name, "a null", "has a null or missing value", _for_null(name, whole))


def _for_null(name: str, whole: bool = True) -> str:
    if name == TOKENS:
        return "Fill it in, or remove the example"
    masked = f" name it in optional=[{name!r}] for a mask," if whole and name not in ALWAYS_USED else ""
    return f"Fill it in, remove the example,{masked} or leave the field out with columns="


def no_array(name: str, value: Any) -> BadExample:
    """For nested lists that are not rectangular."""
    if all(is_list(inner) and _is_rectangular(inner) for inner in value):
        cause = "has inner lists of different lengths, so it is not an array"
        remedy = f"If that is meant, pass unplanned=[{name + ':1'!r}]. Else mend it, or leave it out with columns="
        return field_fault(name, "ragged lists", cause, remedy)
    if all(map(is_list, value)):
        return too_ragged(name)
    remedy = "Mend the example, or leave the field out with columns="
    return field_fault(name, "lists beside single values", "has both lists and single values in one list", remedy)


def too_ragged(name: str) -> BadExample:
    cause = "has lists of different lengths at three levels, and only two can be padded"
    remedy = "Pad the innermost lists to one length, join two of the levels, or leave the field out with columns="
    return field_fault(name, "lists that are ragged at three levels", cause, remedy)


def unfit_number(name: str, value: Any, dtype: np.dtype[Any]) -> BadExample:
    cause = f"holds {value}, which does not fit the {dtype} of other examples"
    remedy = "Give every example the same dtype, or leave the field out with columns="
    return field_fault(name, "a number that does not fit", cause, remedy)


def _missing(name: str, _: int) -> BadExample:
    return field_fault(name, "a null", "is null, missing or of another type than in other examples", _for_null(name))


def _has_null(value: Any) -> bool:
    return value is None or (isinstance(value, list) and any(map(_has_null, value)))


def _is_rectangular(value: Any) -> bool:
    try:
        np.shape(value)
    except ValueError:
        return False
    return True


def _cause(name: str, held: Callable[[Ints], Array], row: int) -> BadExample:
    if _has_null(value := held(np.array([row]))[0]):
        return null_value(name, whole=value is None)
    if not _is_rectangular(value):
        return no_array(name, value)
    return field_fault(name, "another type", f"changes type, to {value!r:.40}", MIXED)
