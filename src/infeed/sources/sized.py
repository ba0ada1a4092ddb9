"""Declared sizes that are a column of the data, or a formula or a function of its columns."""

from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np

from infeed.arrays.types import Array
from infeed.sources.formula import evaluate
from infeed.store.table import Place, example_number


def are_computed(sizes: Any) -> bool:
    return any(
        isinstance(one, str) or callable(one) for one in (sizes.values() if isinstance(sizes, Mapping) else [sizes])
    )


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
            self[name] = _as_column([reduce(_inside, keys, value) for value in self[field]])
        return self[name]

    def numbers(self, name: str) -> Array:
        if (column := self[name]).dtype.kind not in "iuf":
            index = next((i for i, value in enumerate(column) if not _is_number(value)), 0)
            held = (
                "is null or missing" if column[index] is None else f"is {column[index : index + 1].tolist()[0]!r:.60}"
            )
            raise ValueError(f"{self._place(index)}: sizes needs a number in {name!r}, which {held}. Mend the example.")
        return column

    def of_text(self, text: str) -> Array:
        """A field whose name looks like a formula is the field."""
        if text in self._names:
            return self.numbers(text)
        if not np.ndim(found := evaluate(text, self.numbers)):
            raise ValueError(f"The size {text!r} names no field. The fields are {list(self._names)}.")
        return np.asarray(found)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _as_column(values: list[Any]) -> Array:
    return np.array(values) if all(map(_is_number, values)) else np.fromiter(values, object, len(values))


def rounded_up(sizes: Any) -> Array:
    """Sizes are bounds. What is over a whole number by the error of a float alone, as 1.1 * 100 is, is that number."""
    return np.asarray(np.ceil(np.round(sizes, 6)))


def computed(sizes: Any, names: Collection[str], read: Callable[[str], Array], place: Place = example_number) -> Any:
    """With arrays in place of names, formulas and functions. A field as it stands must hold whole numbers."""
    columns = _Columns(names, read, place)

    def array(given: Any) -> Any:
        if isinstance(given, str):
            found = columns.of_text(given)
            return found if given in columns else rounded_up(found)
        return rounded_up(given(columns)) if callable(given) else given

    return {dim: array(given) for dim, given in sizes.items()} if isinstance(sizes, Mapping) else array(sizes)


def exceeded(example: str, dim: str, size: int, planned: int, margin: Any) -> ValueError:
    """For an example that turns out larger than its declared size."""
    return ValueError(
        f"{example} has the size {size} along {dim!r}, more than the {planned} that was planned for. Sizes are upper "
        "bounds, also on what a transform returns: declare larger ones with load(..., sizes=)."
    )
