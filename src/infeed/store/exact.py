"""Columns of Python values that Arrow would give back changed, held as a text for each example.

Arrow turns tuples and arrays inside a dict into lists, forgets their dtypes, and gives every dict the keys of all the
others. Here a value is JSON in which a list starts with the name of its type: `["tuple", [1, 2]]`. Only the types
below can be made from it, so reading runs no code that came with the data.
"""

import base64
import datetime
import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from infeed.arrays.frameworks import as_array, as_tensor
from infeed.arrays.sparse import Sparse, as_sparse, is_scipy, is_sparse
from infeed.arrays.types import Array
from infeed.errors import BadExample, Place

OBJECTS = pa.opaque(pa.large_string(), "objects", "infeed")  # values that pass through whole
VALUES = pa.opaque(pa.large_string(), "values", "infeed")  # values that are measured as those of a Python list are

_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# For each type that its `str` stands for, how to read that. A datetime is also a date, so it comes first.
_TEXTS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (Decimal, Decimal),
    "uuid": (UUID, UUID),
    "path": (Path, Path),
    "complex": (complex, complex),
}


def is_exact(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind in (OBJECTS, VALUES)


def exact_array(name: str, values: list[Any], kind: pa.DataType, place: Place) -> pa.Array:
    """The values of the field `name` as a column of one of those two types."""
    texts = []
    for index, value in enumerate(values):
        try:
            texts.append(None if value is None else json.dumps(_encoded(value), separators=(",", ":")))
        except TypeError as error:
            cause = f"field {name!r} cannot be stored: {error}"
            remedy = "Give it as arrays, bytes or a path, or leave it out with columns=."
            raise BadExample(place(index), f"{name!r} cannot be stored", cause, remedy, index) from None
    return pa.ExtensionArray.from_storage(kind, pa.array(texts, kind.storage_type))


def exact_values(texts: Array | list[str | None]) -> Array:
    """The objects for these rows of such a column."""
    return np.fromiter((_decoded(json.loads(text or "null")) for text in texts), object, len(texts))


def dtype_named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):  # NumPy knows these only once that package is imported.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _encoded(value: Any) -> Any:
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return ["scalar", _encoded(np.asarray(value))]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        return ["bytes", _text(bytes(value))]
    if isinstance(value, Mapping):
        return ["dict", [_encoded(part) for pair in value.items() for part in pair]]
    if is_sparse(value) or is_scipy(value):
        library = type(value).__name__ if is_scipy(value) else "infeed" if isinstance(value, Sparse) else "torch"
        return ["sparse", library, list(map(_encoded, as_sparse(value)))]
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, list(map(_encoded, value))]
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return ["objects", value.shape, list(map(_encoded, value.ravel()))]
        dtype = value.dtype.str if value.dtype.kind in "biufcSUMm" and value.dtype.isbuiltin != 2 else value.dtype.name
        return ["array", dtype, value.shape, _text(value.tobytes())]
    for name, (kind, _) in _TEXTS.items():
        if isinstance(value, kind):
            return [name, str(value)]
    if isinstance(value, datetime.timedelta):
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if hasattr(value, "__dlpack__"):
        array = _encoded(as_array(value))
        return ["tensor", array] if type(value).__module__.startswith("torch") else array
    raise TypeError(f"it holds a {type(value).__name__}")


def _decoded(form: Any) -> Any:
    if not isinstance(form, list):
        return form
    match form:
        case ["dict", parts]:
            decoded = list(map(_decoded, parts))
            return dict(zip(decoded[::2], decoded[1::2], strict=True))
        case [name, parts] if name in _CONTAINERS:
            return _CONTAINERS[name](map(_decoded, parts))
        case [name, text] if name in _TEXTS:
            return _TEXTS[name][1](text)
        case ["array", dtype, shape, text]:
            return np.frombuffer(bytearray(base64.b64decode(text)), dtype_named(dtype)).reshape(shape)
        case ["objects", shape, parts]:
            return np.fromiter(map(_decoded, parts), object, len(parts)).reshape(shape)
        case ["scalar", array]:
            return _decoded(array)[()]
        case ["tensor", array]:
            return as_tensor(_decoded(array))
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["timedelta", days, seconds, microseconds]:
            return datetime.timedelta(days, seconds, microseconds)
        case ["sparse", library, parts]:
            return _sparse(Sparse(*map(_decoded, parts)), library)
    raise ValueError(f"A stored value has the unknown form {form!r:.60}. Prepare the data again.")


def _sparse(cells: Sparse, library: str) -> Any:
    """For SciPy, `library` is the name of the class, such as `csr_matrix`."""
    if library in ("infeed", "torch"):
        return cells if library == "infeed" else cells.to_torch()
    from scipy.sparse import coo_matrix

    layout, _, kind = library.partition("_")
    return (coo_matrix(cells.to_scipy()) if kind == "matrix" else cells.to_scipy()).asformat(layout)
