"""Values that no batch can use. They are an error at once in a field that is sure to be used, and else when it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.store.dimensions import ALWAYS_USED

MIXED = "Give it one type in every record, or leave it out with columns= (--column)"


@dataclass(frozen=True, slots=True)
class Faults:
    """Of one column. Rows are those of its values."""

    mask: Array  # bool
    held: Callable[[Ints], Array]  # any rows -> what their records hold, as an array of objects
    cause: Callable[[int], str]  # a faulty row -> the message, after the name of its example

    @classmethod
    def of(cls, name: str, mask: Array, held: Callable[[Ints], Array]) -> Self:
        """With causes that are told from the values."""
        return cls(mask, held, partial(_cause, name, held))

    @classmethod
    def missing(cls, name: str, count: int) -> Self:
        return cls(np.ones(count, bool), nothing, partial(_missing, name))

    def refuse(self, rows: Ints | None, place: Callable[[int], str]) -> None:
        """Raise for the first of these rows, or of all, that is faulty."""
        if (found := self.mask if rows is None else self.mask[rows]).any():
            first = int(found.argmax())
            raise ValueError(f"{place(first)}{self.cause(first if rows is None else int(rows[first]))}.")

    def refuse_unless_jagged(self, rows: Ints | None, place: Callable[[int], str]) -> None:
        """For a field that is sure to be used. Binding tells whether lists of lists are meant."""
        faulty = np.flatnonzero(self.mask) if rows is None else rows[self.mask[rows]]
        if not all(map(is_jagged, self.held(faulty[:1]))):
            self.refuse(rows, place)

    def absent(self, rows: Ints, place: Callable[[int], str]) -> Array:
        """Which of these rows hold nothing. Raises for any other fault."""
        absent = self.mask[rows]
        for index, value in zip(np.flatnonzero(absent).tolist(), self.held(rows[absent]), strict=True):
            if value is not None:
                raise ValueError(f"{place(index)}{self.cause(int(rows[index]))}.")
        return absent


def is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and not isinstance(value, str | bytes | Mapping)


def is_jagged(value: Any) -> bool:
    return is_list(value) and all(map(is_list, value)) and len(set(map(len, value))) > 1


def null(name: str, whole: bool = True) -> str:
    """The cause for a value that is null as a `whole`, or has a null in it."""
    masked = f" name it in optional=[{name!r}] for a mask," if whole and name not in ALWAYS_USED else ""
    return (
        f": field {name!r} has a null or missing value. Fill it in, remove the example,{masked} or leave the field "
        "out with columns="
    )


def jagged(name: str) -> str:
    return (
        f": field {name!r} has inner lists of different lengths, so it is not an array. If that is meant, pass "
        f"unplanned=[{name + ':1'!r}]. Else mend it, or leave it out with columns="
    )


def nothing(rows: Ints) -> Array:
    return np.full(len(rows), None, object)


def _missing(name: str, _: int) -> str:
    return (
        f": field {name!r} is null, missing or of another type than in other examples. Fill it in, remove the "
        f"example, name it in optional=[{name!r}] for a mask, or leave the field out with columns="
    )


def _has_null(value: Any) -> bool:
    return value is None or (isinstance(value, list) and any(map(_has_null, value)))


def _cause(name: str, held: Callable[[Ints], Array], row: int) -> str:
    if _has_null(value := held(np.array([row]))[0]):
        return null(name, whole=value is None)
    try:
        np.shape(value)
    except ValueError:
        return jagged(name)
    return f": field {name!r} changes type, to {value!r:.40}. {MIXED}"
