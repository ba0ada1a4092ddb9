"""Values that no batch can use. They are an error at once in a field that is sure to be used, and else when it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from infeed.arrays.types import Array, Ints

NULL = "has a null or missing value. Fill it in, remove the example, or leave the field out with columns="
JAGGED = "has inner lists of different lengths, so it is not an array. Flatten it, or leave it out with columns="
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


def nothing(rows: Ints) -> Array:
    return np.full(len(rows), None, object)


def _missing(name: str, _: int) -> str:
    return (
        f": field {name!r} is null, missing or of another type than in other examples. Fill it in, remove the "
        "example, or leave the field out with columns="
    )


def _has_null(value: Any) -> bool:
    return value is None or (isinstance(value, list) and any(map(_has_null, value)))


def _cause(name: str, held: Callable[[Ints], Array], row: int) -> str:
    if _has_null(value := held(np.array([row]))[0]):
        return f": field {name!r} {NULL}"
    try:
        np.shape(value)
    except ValueError:
        return f": field {name!r} {JAGGED}"
    return f": field {name!r} changes type, to {value!r:.40}. {MIXED}"
