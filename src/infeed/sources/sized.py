"""Declared sizes that are a column of the data, or a function of its columns."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from infeed.arrays.types import Array


def are_computed(sizes: Any) -> bool:
    return any(
        isinstance(one, str) or callable(one) for one in (sizes.values() if isinstance(sizes, Mapping) else [sizes])
    )


class _Columns(dict[str, Array]):
    """Each is read when it is first asked for."""

    def __init__(self, names: Collection[str], read: Callable[[str], Array]) -> None:
        self._names, self._read = names, read

    def __missing__(self, name: str) -> Array:
        if name not in self._names:
            raise ValueError(f"sizes needs the field {name!r}, but the fields are {list(self._names)}.")
        self[name] = self._read(name)
        return self[name]


def computed(sizes: Any, names: Collection[str], read: Callable[[str], Array]) -> Any:
    """With arrays in place of names and functions. What a function gives is rounded up, since sizes are bounds."""
    columns = _Columns(names, read)

    def array(given: Any) -> Any:
        if isinstance(given, str):
            return columns[given]
        return np.ceil(given(columns)) if callable(given) else given

    return {dim: array(given) for dim, given in sizes.items()} if isinstance(sizes, Mapping) else array(sizes)
