"""Array aliases, and the check for whole-number arguments."""

from numbers import Integral
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]  # of any integer dtype


def whole(name: str, value: object, least: int | None = 1, most: int | None = None) -> int:
    """Return the argument `name` as an int: TypeError unless an integer, ValueError out of bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is more than the limit of {most:,}.")
    return int(value)
