"""Checked ranges of the files of prepared data, whether those lie here or at a URL."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from infeed.arrays.paging import mapped, request
from infeed.arrays.types import Ints
from infeed.parallel.threads import Threads
from infeed.store.checksums import checksum
from infeed.store.errors import StoreError, Unavailable, damaged, parsing
from infeed.store.fetched import cache_bound, through_cache
from infeed.store.urls import AT_ONCE, Location, Url

_GAP = 1 << 14  # bytes between two ranges that are cheaper to fetch than to skip
_MOST_KEPT = 1 << 14  # mappings. Linux allows a process four times as many.


@cache
def _pool(kind: str, process: int) -> tuple[Threads, threading.Lock]:
    """A fork has none of its parent's threads, and so gets its own."""
    return Threads(AT_ONCE, "infeed-requests"), threading.Lock()


def submit_request(kind: Literal["values", "sizes"], task: Callable[[], Any]) -> Future[Any]:
    """Each kind has its own threads, so that sizes never wait behind values."""
    threads, lock = _pool(kind, os.getpid())
    with lock:
        return threads.submit(task)


class LocalFile:
    """Mapped for as long as this object lives, so that it may be deleted; past a limit, only while it is in use."""

    def __init__(self, location: Path, size: int | None) -> None:
        self.location, self._size = location, size
        self._content: Callable[[], pa.Buffer | None] = lambda: None
        self._sound: set[int] = set()
        self._mapped = 0, 0  # the inode and its size

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, (self.location, self._size)

    def content(self) -> pa.Buffer:
        """All of it, unchecked."""
        if (content := self._content()) is None:
            with parsing(self.location):
                content = mapped(self.location)
                self._mapped = os.stat(self.location).st_ino, content.size
            if self._size not in (None, content.size):
                raise damaged(self.location)
            self._content, self._sound = weakref.ref(content), set()
            if len(_KEEPING) < _MOST_KEPT:
                _KEEPING.add(self)
                self._kept = content
        return content

    def check_size(self) -> None:
        """Touching a map beyond the file's end kills the process. A deleted or replaced file is still whole."""
        try:
            now = os.stat(self.location)
        except OSError:
            return
        if now.st_ino == self._mapped[0] and now.st_size < self._mapped[1]:
            raise damaged(self.location)

    def request(self, starts: Ints, ends: Ints) -> None:
        """Have just these ranges read from the disk, and nothing around them."""
        content = self.content()
        self.check_size()
        request(content.address + starts, ends - starts)

    def read(self, start: int, end: int | None, expected: str) -> pa.Buffer:
        content = self.content()
        part = pa.foreign_buffer(content.address + start, content[start:end].size, content)
        if start not in self._sound:
            if checksum(part) != expected:
                raise damaged(self.location)
            self._sound.add(start)
        return part

    def pieces(self, starts: Ints, ends: Ints) -> Iterator[tuple[int, Any]]:
        """Unchecked bytes that cover these ascending ranges, each with its start."""
        content = self.content()
        self.request(starts, ends)
        return ((start, content[start:end]) for start, end in _joined(starts, ends, 0))


_KEEPING: weakref.WeakSet[LocalFile] = weakref.WeakSet()


class RemoteFile:
    """As LocalFile, at a URL. Checked ranges pass through the cache."""

    def __init__(self, location: Url) -> None:
        self.location, self._bound = location, cache_bound()

    def _fetch(self, start: int, end: int | None, expected: str | None = None) -> bytes:
        try:
            content = self.location.read_bytes() if end is None else self.location.read_range(start, end)
        except StoreError as error:
            raise Unavailable(f"{str(error).rstrip('.')}. Nothing was skipped: ask again to go on.") from None
        if end not in (None, start + len(content)) or (expected and checksum(content) != expected):
            raise damaged(self.location)
        return content

    def read(self, start: int, end: int | None, expected: str) -> pa.Buffer:
        key = checksum(str(self.location).encode()) + expected
        return through_cache(key, expected, partial(self._fetch, start, end, expected), self._bound)

    def pieces(self, starts: Ints, ends: Ints) -> Iterator[tuple[int, Any]]:
        tasks = [(s, submit_request("sizes", partial(self._fetch, s, e))) for s, e in _joined(starts, ends, _GAP)]
        return ((start, task.result()) for start, task in tasks)


File: TypeAlias = LocalFile | RemoteFile


def file_at(location: Location, size: int | None = None) -> File:
    """A local file is mapped at once, and so known to be there in full."""
    if isinstance(location, Url):
        return RemoteFile(location)
    (file := LocalFile(location, size)).content()
    return file


def _joined(starts: Ints, ends: Ints, gap: int) -> Iterator[tuple[int, int]]:
    apart = starts[1:] - ends[:-1] > gap
    return zip(starts[np.append(True, apart)].tolist(), ends[np.append(apart, True)].tolist(), strict=True)
