"""Names that lead into a field: `answers.text.0` is entry 0 of `text` in the dict `answers`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np


def root_of(name: str, fields: Collection[Any]) -> str | None:
    """The one among `fields` that `name` is, or lies in. A field may have dots in its own name."""
    return max((one for one in map(str, fields) if f"{name}.".startswith(f"{one}.")), key=len, default=None)


def keys_below(name: str, root: str) -> list[str]:
    return name[len(root) + 1 :].split(".") if name != root else []


def value_at(value: Any, keys: list[str]) -> Any:
    """None where the keys lead nowhere."""
    for key in keys:
        if isinstance(value, list | tuple | np.ndarray) and key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, Mapping) else None
    return value


def field_of(record: Mapping[Any, Any], name: str) -> Any:
    """The value of that name in a record, or None."""
    if name in record or (root := root_of(name, record)) is None:
        return record.get(name)
    return value_at(record.get(root), keys_below(name, root))
