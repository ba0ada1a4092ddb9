"""Sizes that are yet to be worked out: from a column, by a formula or a function of columns, or by measuring."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from infeed.arrays.types import Array
from infeed.errors import Place
from infeed.sources.formula import evaluate
from infeed.sources.measuring import Examples, Measuring, rounded_up


def each_of(sizes: Any) -> list[Any]:
    return list(sizes.values()) if isinstance(sizes, Mapping) else [sizes]


def are_computed(sizes: Any) -> bool:
    return any(isinstance(one, str | Measuring) or callable(one) for one in each_of(sizes))


def _inside(value: Any, key: str) -> Any:
    if isinstance(value, list | tuple | np.ndarray) and key.isdecimal():
        return value[int(key)] if int(key) < len(value) else None
    return value.get(key) if isinstance(value, Mapping) else None


class _Columns(dict[str, Array]):
    """Each is read when it is first asked for. `a.b.0` is entry 0 of `b` in the field `a`."""

    def __init__(self, names: Collection[str], read: Callable[[str], Array], place: Place) -> None:
        self._names, self._read, self._place = names, read, place

    def _field(self, name: str) -> str | None:
        """The field that `name` is, or lies in."""
        return max((one for one in map(str, self._names) if f"{name}.".startswith(f"{one}.")), key=len, default=None)

    def __missing__(self, name: str) -> Array:
        if (field := self._field(name)) is None:
            raise ValueError(f"sizes needs the field {name!r}, but the fields are {list(self._names)}.")
        if field == name:
            self[name] = self._read(name)
        else:
            keys = name[len(field) + 1 :].split(".")
            self[name] = as_column([reduce(_inside, keys, value) for value in self[field]])
        return self[name]

    def numbers(self, name: str) -> Array:
        if (column := self[name]).dtype.kind in "iuf" and np.isfinite(column).all():
            return column
        values = column.tolist()
        index = next((i for i, value in enumerate(values) if not _is_number(value)), 0)
        raise no_size(self._place(index), name, values[index])

    def of_text(self, text: str) -> Array:
        """A field whose name looks like a formula is the field."""
        if text in self._names:
            return self.numbers(text)
        if not np.ndim(found := evaluate(text, self.numbers)):
            raise ValueError(f"The size {text!r} names no field. The fields are {list(self._names)}.")
        return np.asarray(found)


def no_size(place: str, name: str, value: Any) -> ValueError:
    held = "null or missing" if value is None else f"{value!r:.60}"
    return ValueError(f"{place}: sizes needs a number in {name!r}, which is {held}. Mend or remove the example.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool) and bool(-np.inf < value < np.inf)


def as_column(values: list[Any]) -> Array:
    """One array of numbers if the values make one, and else of objects."""
    with suppress(ValueError, TypeError):
        if (array := np.array(values)).dtype.kind in "biuf":
            return array
    return np.fromiter(values, object, len(values))


def computed(sizes: Any, examples: Examples, names: Collection[str], read: Callable[[str], Array], place: Place) -> Any:
    """With arrays in place of all else. A field as it stands must hold whole numbers."""
    columns = _Columns(names, read, place)

    def array(given: Any) -> Any:
        if isinstance(given, Measuring):
            return given.of_function(examples)
        if isinstance(given, str):
            found = columns.of_text(given)
            return found if given in columns else rounded_up(found)
        return rounded_up(given(columns)) if callable(given) else given

    if not isinstance(sizes, Mapping):
        return array(sizes)
    found = {dim: array(given) for dim, given in sizes.items()}
    if several := [dim for dim, one in found.items() if isinstance(one, Mapping)]:
        raise ValueError(f"The function for {several[0]!r} returns a dict. Pass it alone: sizes=infeed.measure(...).")
    return found
