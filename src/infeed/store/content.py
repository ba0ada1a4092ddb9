"""Digests of all that some values hold, whichever containers, chunks and widths of numbers they come in."""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from infeed.arrays.frameworks import as_array
from infeed.arrays.sparse import is_sparse
from infeed.arrays.types import Array

_DEEPEST = 32  # containers inside one another, which may also refer to one another
_OVERHEAD = 64  # numbers that take as long to digest as one Python value does


class ArrowDigest:
    """Of a column that comes in pieces. Each level of its type has a digest of its own, so the cuts do not count."""

    def __init__(self) -> None:
        self._hashers = defaultdict[tuple[str, ...], xxhash.xxh3_128](xxhash.xxh3_128)
        self._seen = Counter[tuple[str, ...]]()  # values other than nulls, at each level

    def add(self, piece: pa.Array | list[Any], first: int) -> None:
        """After `first` rows. Python's values count as the Arrow column that would hold them, if there is one."""
        try:
            array = pa.array(piece) if isinstance(piece, list) else piece
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            self._hashers["python",].update(ValueDigest().add(piece).hexdigest().encode())
        else:
            self._add(array, first, ())

    def _add(self, array: pa.Array, first: int, path: tuple[str, ...]) -> None:
        array = getattr(array, "storage", array)
        if not len(present := np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False))):
            return
        self._hashers[*path, "places"].update((present + first).data)
        array, before, kind = array.drop_null(), self._seen[path], array.type
        self._seen[path] += len(array)
        if pa.types.is_struct(kind):
            for field, child in zip(kind, array.flatten(), strict=True):
                self._add(child, before, (*path, f".{field.name}"))
        elif isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
            self._hashers[*path, "lengths"].update(pc.list_value_length(array).to_numpy().astype("<i8").data)
            self._add(entries := array.flatten(), self._seen[*path, "entries"], (*path, "[]"))
            self._seen[*path, "entries"] += len(entries)
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            self._hashers[*path, "numbers"].update(array.to_numpy(zero_copy_only=False).astype("<f8").data)
        else:
            self._add_bytes(array, path)

    def _add_bytes(self, array: pa.Array, path: tuple[str, ...]) -> None:
        if array.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            array = pa.array(map(str, array.to_pylist()), pa.large_string())
        _, offsets, content = (array := array.cast(pa.large_binary())).buffers()
        bounds = np.frombuffer(offsets, "<i8", len(array) + 1, 8 * array.offset)
        self._hashers[*path, "lengths"].update(np.diff(bounds).data)
        self._hashers[*path, "bytes"].update(memoryview(content or b"")[bounds[0] : bounds[-1]])

    def hexdigest(self) -> str:
        parts = sorted((path, hasher.hexdigest()) for path, hasher in self._hashers.items())
        return str(xxhash.xxh3_128_hexdigest(ascii(parts).encode()))


class ValueDigest:
    """Of any Python values. An object that shows no content counts by its type, since its text may hold its address.

    A `lenient` digest is the same on another machine. It goes by the last part of an absolute path, and leaves out
    floats, which `weight` stands for instead: that differs by no more than they do.
    """

    def __init__(self, lenient: bool = False) -> None:
        self._hasher, self._lenient = xxhash.xxh3_128(), lenient
        self.weight = 0.0
        self.cost = 0  # in numbers

    def add(self, value: Any, depth: int = 0) -> Self:
        self.cost += _OVERHEAD
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        if isinstance(value, str):
            value = os.path.basename(value) if self._lenient and os.path.isabs(value) else value
            value = value.encode(errors="surrogatepass")
        if isinstance(value, bytes | bytearray):
            self._update(f"{len(value)} bytes", value)
            self.cost += len(value) // _OVERHEAD
        elif (numbers := _as_numbers(value)) is not None:
            self._add_numbers(numbers)
        elif depth < _DEEPEST and (entries := _entries_of(value)) is not None:
            self._update(f"{len(entries)} entries")
            for entry in entries:
                self.add(entry, depth + 1)
        else:
            self._update(type(value).__name__)
        return self

    def _add_numbers(self, numbers: Array) -> None:
        self.cost += numbers.size
        is_whole = numbers.dtype.kind in "biu"
        flat = numbers.astype("<i8" if is_whole else "<f8").ravel()
        if is_whole or not self._lenient:
            self._update(str(numbers.shape), flat.data)
        else:  # The factors tell the same numbers in another order apart.
            factors = 1 + (self.cost + np.arange(len(flat))) * 0.618034 % 1
            self.weight += float(np.nan_to_num(np.abs(flat), posinf=0) @ factors)
            self._update(str(numbers.shape))

    def _update(self, kind: str, content: Any = b"") -> None:
        self._hasher.update(kind.encode())
        self._hasher.update(content)

    def hexdigest(self) -> str:
        return str(self._hasher.hexdigest())


def _as_numbers(value: Any) -> Array | None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, int | float | np.number | np.bool_) or (hasattr(value, "__dlpack__") and not is_sparse(value)):
        with suppress(TypeError, ValueError, RuntimeError):
            return array if (array := as_array(value)).dtype.kind in "biuf" else None
    return None


def _entries_of(value: Any) -> list[Any] | None:
    """What a container holds. A graph of PyTorch Geometric and a cut of Lhotse are containers too."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.ndarray):
        return list(value.ravel())
    if not isinstance(value, Mapping | type) and dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif not isinstance(value, Mapping | type) and callable(getattr(type(value), "to_dict", None)):
        value = value.to_dict()
    return (
        [part for key in sorted(value, key=str) for part in (key, value[key])] if isinstance(value, Mapping) else None
    )
