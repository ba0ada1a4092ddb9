"""Checks for the arguments that several functions take: lists of sizes, and seeds."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from infeed.arrays.random import derive
from infeed.arrays.types import whole


def listed(name: str, values: Any) -> list[Any]:
    """The argument `name` as a list. TypeError for a single value, text included."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list or tuple, got {values!r}.")
    return list(values)


def wholes(name: str, values: Any, least: int = 1) -> list[int]:
    """The argument `name` as a list of ints, each at least `least`."""
    return [whole(f"{name}[{i}]", value, least) for i, value in enumerate(listed(name, values))]


def open_sizes(name: str, values: Any, least: int = -1) -> list[int | None]:
    """The argument `name` as a list of sizes, with None for those left open by None or -1."""
    given = enumerate(listed(name, values))
    sizes = [-1 if size is None else whole(f"{name}[{i}]", size, least) for i, size in given]
    return [None if size < 0 else size for size in sizes]


def random_key(seed: int | None, *purpose: int | str) -> int:
    """A key for one use of `seed`. None gives a new key every time."""
    return derive(secrets.randbits(63) if seed is None else whole("seed", seed, None), *purpose)
