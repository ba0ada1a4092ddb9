"""Users' files of bare token ids as the parts of a folder. They are read where they lie, into Arrow's blocks."""

import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.checksums import checksum
from infeed.store.dimensions import TOKENS
from infeed.store.errors import Damaged
from infeed.store.mapped import MappedFile
from infeed.store.ranges import File, LocalFile, RemoteFile
from infeed.store.urls import Location, Url

_BETWEEN_LOOKS = 30.0  # seconds, at a remote file that is being read


def _changed(location: Location) -> Damaged:
    return Damaged(
        f"{location} has changed or gone since it was indexed. Restore it, or else load it again, after running "
        "`infeed prepare` again if that made the index."
    )


class _LocalTokens(LocalFile):
    """Not all its ranges have checksums, so it is watched as any mapped file is."""

    _checksum, _is_same = MappedFile._checksum, MappedFile._is_same

    def _changed(self) -> Damaged:
        return _changed(self.location)

    _damaged = _changed


class _RemoteTokens(RemoteFile):
    """Its size is looked at as it is read, and with a `stamp` the store's tag of its content."""

    def __init__(self, location: Url, size: int, stamp: str | None) -> None:
        super().__init__(location, stamp)
        self._size, self._looked = size, -_BETWEEN_LOOKS

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_looked": -_BETWEEN_LOOKS}

    def _damaged(self) -> Damaged:
        return _changed(self.location)

    def _check(self) -> None:
        if time.monotonic() - self._looked >= _BETWEEN_LOOKS:
            now = self.location.anew()
            if not now.is_file() or now.stat().st_size != self._size or (self._stamp and now.stamp() != self._stamp):
                raise self._damaged()
            self._looked = time.monotonic()


def token_file(location: Location, size: int, stamp: str | None = None) -> File:
    """One whose ranges have no checksums needs the store's `stamp`, to be cached and to be known for the same."""
    if isinstance(location, Path):
        (file := _LocalTokens(location, size)).content()
        return file
    return _RemoteTokens(location, size, stamp)


class Lengths:
    """Those of a Megatron dataset's sequences: `count` int32s from the byte `start` of its index."""

    def __init__(self, file: File, start: int, count: int, is_held: bool) -> None:
        """Unless they are held whole, each block's are read on their own."""
        self.file, self.start, self.count, self.is_held = file, start, count, is_held

    def __reduce__(self) -> tuple[Any, ...]:
        return Lengths, (self.file, self.start, self.count, self.is_held)

    def _read(self, first: int, count: int) -> Ints:
        return np.frombuffer(self.file.read(self.start + 4 * first, self.start + 4 * (first + count), None), "<i4")

    @cached_property
    def _all(self) -> Ints:
        return self._read(0, self.count)

    def between(self, first: int, end: int) -> Ints:
        return (
            self._all[first:end]
            if self.is_held and isinstance(self.file, RemoteFile)
            else self._read(first, end - first)
        )


def document_starts(tokens: Array, separator: int, opens: bool) -> Ints:
    """Where each document but the first starts, if `separator` `opens` a document or else ends it."""
    return np.flatnonzero(tokens[1:] == separator if opens else tokens[:-1] == separator) + 1


class Tokens:
    """How the bytes of a file are documents. `entry` is the `tokens` of its part in the manifest."""

    def __init__(self, entry: dict[str, Any], lengths: Lengths | None) -> None:
        self.entry, self.lengths = entry, lengths

    def batch(self, content: pa.Buffer, first: int, rows: int, schema: pa.Schema) -> pa.RecordBatch:
        """So many documents from the `first` on, which `content` holds."""
        tokens = np.frombuffer(content, self.entry["dtype"])
        if self.lengths:
            starts = starts_of(self.lengths.between(first, first + rows))
        else:
            later = document_starts(tokens, self.entry["separator"], self.entry["opens"])
            starts = np.concatenate([[0], later, [len(tokens)]])
        if starts[-1] != len(tokens) or (starts[1:] < starts[:-1]).any():
            raise ValueError("The lengths are not those of the tokens.")
        values = pa.Array.from_buffers(pa.from_numpy_dtype(tokens.dtype), len(tokens), [None, content])
        lists = pa.ListArray.from_arrays(starts.astype(np.int32), values.cast(schema.field(TOKENS).type.value_type))
        return pa.record_batch([lists], schema)


def spots_checksum(file: File, start: int, end: int) -> str:
    """Of all the bytes between these two, or if they are many of a few runs among them."""
    size = end - start if end - start <= 1 << 14 else 1 << 10
    starts = np.unique(start + np.arange(4) * (end - start - size) // 3)
    return checksum(b"".join(bytes(piece) for _, piece in file.pieces(starts, starts + size, 0))) if size else ""
