"""Finding the arrays in an item, which a collate function may have put in any container."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from infeed.feed.device import is_numeric

_ATOMS = frozenset({bool, bytes, float, int, str, type(None)})


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return is_numeric(value) or is_tensor(value) or (jax is not None and isinstance(value, jax.Array))


def map_arrays(value: Any, move: Callable[[Any, Any], Any], move_itself: Callable[[Any], Any], name: Any = "") -> Any:
    """A copy of `value` with `move(array, its name)` for each array of NumPy, torch or JAX.

    An object with a `to` method, such as a batch of PyTorch Geometric, is given to `move_itself`. Of any other, the
    attributes that are arrays are moved.
    """

    def inner(entry: Any, key: Any) -> Any:
        return move(entry, key) if is_numeric(entry) else map_arrays(entry, move, move_itself, key)

    kind = type(value)
    if kind is dict:
        return {key: inner(entry, key) for key, entry in value.items()}
    if kind in _ATOMS:
        return value
    if _is_array(value):
        return move(value, name)
    if isinstance(value, Mapping):
        moved = {key: inner(entry, key) for key, entry in value.items()}
        if not isinstance(value, MutableMapping):
            return moved
        value = copy.copy(value)
        for key, entry in moved.items():
            value[key] = entry
        return value
    if hasattr(value, "to"):
        return move_itself(value)
    if isinstance(value, list | tuple):
        entries = [inner(entry, name) for entry in value]
        return kind(*entries) if hasattr(kind, "_fields") else kind(entries)
    if dataclasses.is_dataclass(value):
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        attributes = {key: entry for key, entry in getattr(value, "__dict__", {}).items() if _is_array(entry)}
    value = copy.copy(value) if attributes else value
    for key, entry in attributes.items():
        object.__setattr__(value, key, inner(entry, key))
    return value
