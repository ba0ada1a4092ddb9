"""Checked ranges of the files of prepared data, whether those lie here or at a URL."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from infeed.arrays.paging import request
from infeed.arrays.types import Ints
from infeed.parallel.threads import Threads
from infeed.store.checksums import checksum
from infeed.store.errors import Damaged, NotFound, StoreError, Unavailable, damaged, parsing
from infeed.store.fetched import cache_bound, through_cache
from infeed.store.mapped import MappedFile
from infeed.store.urls import AT_ONCE, Location, Url

Check: TypeAlias = Callable[[int, Any], object]  # raises unless these are the right bytes from that start on

_GAP = 1 << 14  # bytes between two ranges that are cheaper to fetch than to skip


@cache
def _pool(kind: str, process: int) -> tuple[Threads, threading.Lock]:
    """A fork has none of its parent's threads, and so gets its own."""
    return Threads(AT_ONCE, "infeed-requests"), threading.Lock()


def submit_request(kind: Literal["values", "sizes"], task: Callable[[], Any]) -> Future[Any]:
    """Each kind has its own threads, so that sizes never wait behind values."""
    threads, lock = _pool(kind, os.getpid())
    with lock:
        return threads.submit(task)


class LocalFile(MappedFile):
    """Its ranges have checksums, so it is the same for as long as those that were read are."""

    def __init__(self, location: Path, size: int | None) -> None:
        super().__init__(location)
        self._size = size
        self._sound: dict[int, tuple[int | None, str]] = {}  # the end and the checksum of each range that was read

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sound": {}}

    def content(self) -> pa.Buffer:
        """All of it, unchecked."""
        with parsing(self.location):
            content = super().content()
        if self._size not in (None, content.size):
            raise self._damaged()
        return content

    def _damaged(self) -> Damaged:
        return damaged(self.location)

    def _checksum(self, content: pa.Buffer) -> str:
        return ""

    def _is_same(self, content: pa.Buffer, is_written: bool) -> bool:
        return all(checksum(content[start:end]) == expected for start, (end, expected) in self._sound.copy().items())

    def _changed(self) -> Damaged:
        return damaged(self.location, "is damaged or missing, or has changed since it was loaded")

    def request(self, starts: Ints, ends: Ints) -> None:
        """Have just these ranges read from the disk, and nothing around them."""
        content = self.content()
        self.check()
        request(content.address + starts, ends - starts)

    def read(self, start: int, end: int | None, expected: str | None) -> pa.Buffer:
        content = self.content()
        part = pa.foreign_buffer(content.address + start, content[start:end].size, content)
        if expected is None:
            self.check()
        elif self._sound.get(start) != (end, expected):
            self.check()
            if checksum(part) != expected:
                raise self._damaged()
            self._sound[start] = end, expected
        return part

    def pieces(
        self, starts: Ints, ends: Ints, gap: int = _GAP, check: Check | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Unchecked bytes that cover these ascending ranges, each with its start. A `gap` between two may be read.

        Of a remote file, those that pass a `check` go into the cache.
        """
        content = self.content()
        self.request(starts, ends)
        return ((start, content[start:end]) for start, end in _joined(starts, ends, 0))


class RemoteFile:
    """As LocalFile, at a URL. Ranges pass through the cache if they have a checksum, or the file has a `stamp`."""

    def __init__(self, location: Url, stamp: str | None = None) -> None:
        self.location, self._stamp, self._bound = location, stamp, cache_bound()

    def _damaged(self) -> Damaged:
        return damaged(self.location)

    def _check(self) -> None:
        """Raise if the file is known to have changed."""

    def _fetch(self, start: int, end: int | None, expected: str | None = None) -> bytes:
        try:
            self._check()
            content = self.location.read_bytes() if end is None else self.location.read_range(start, end)
        except Damaged:
            raise
        except StoreError as error:
            raise Unavailable(f"{str(error).rstrip('.')}. Nothing was skipped: ask again to go on.") from None
        if end not in (None, start + len(content)) or (expected and checksum(content) != expected):
            raise self._damaged()
        return content

    def read(self, start: int, end: int | None, expected: str | None, check: Check | None = None) -> pa.Buffer:
        def fetch() -> bytes:
            content = self._fetch(start, end, expected)
            if check:
                check(start, content)
            return content

        if start == end or not (expected or self._stamp):
            return pa.py_buffer(b"" if start == end else self._fetch(start, end))
        key = checksum(str(self.location).encode()) + (expected or checksum(f"{self._stamp}/{start}/{end}".encode()))
        return through_cache(key, expected, fetch, self._bound)

    def pieces(
        self, starts: Ints, ends: Ints, gap: int = _GAP, check: Check | None = None
    ) -> Iterator[tuple[int, Any]]:
        read = partial(self.read, expected=None, check=check) if check else self._fetch
        tasks = [(s, submit_request("sizes", partial(read, s, e))) for s, e in _joined(starts, ends, gap)]
        return ((start, task.result()) for start, task in tasks)


File: TypeAlias = LocalFile | RemoteFile


def file_at(
    location: Location, size: int | None = None, opened: dict[str, File] | None = None, stamp: str | None = None
) -> File:
    """A local file is mapped at once, and so known to be there in full. `opened` has its folder's files, by name."""
    file = RemoteFile(location, stamp) if isinstance(location, Url) else LocalFile(location, size)
    file = file if opened is None else opened.setdefault(location.name, file)
    if isinstance(file, LocalFile):
        file.content()
    return file


def whole_content(location: Location, size: int) -> pa.Buffer:
    """Unchecked, and past the cache. A request that fails is not taken for damage, but a missing file is."""
    if isinstance(location, Path):
        return LocalFile(location, size).content()
    with suppress(NotFound):
        if len(content := location.read_bytes()) == size:
            return pa.py_buffer(content)
    raise damaged(location)


def _joined(starts: Ints, ends: Ints, gap: int) -> Iterator[tuple[int, int]]:
    apart = starts[1:] - ends[:-1] > gap
    return zip(starts[np.append(True, apart)].tolist(), ends[np.append(apart, True)].tolist(), strict=True)
