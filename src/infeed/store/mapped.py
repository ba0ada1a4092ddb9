"""Local files that are read where they lie, for as long as a run lasts.

A file that is deleted, or replaced by a rename, stays whole for whoever has it mapped. One that is written to does not:
its map then shows the new bytes, and touching it beyond the file's end kills the process. So a file is looked at before
it is read, and its content is compared if its times have changed.
"""

import os
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from infeed.arrays.paging import mapped
from infeed.store.checksums import checksum
from infeed.store.errors import Damaged

_MOST_KEPT = 1 << 14  # mappings. Linux allows a process four times as many.
_MOST_OPEN = 128  # descriptors, through which a worker process reaches a file that has lost its name
_SMALL, _SPOTS, _SPOT = 1 << 20, 8, 1 << 12  # bytes up to which all of a file is compared; else so many of that size
_BETWEEN_LOOKS = 1e-4  # seconds for each file: far more than a look takes, and less than writing a file does


class _Stamp(NamedTuple):
    inode: tuple[int, int]
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, found: os.stat_result) -> Self:
        return cls((found.st_dev, found.st_ino), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class MappedFile:
    """Mapped from its first use for as long as this object lives; past a limit, only while it is in use.

    A copy in another process gives the same bytes, or raises.
    """

    def __init__(self, location: Path) -> None:
        self.location = location.absolute()
        self._stamp: _Stamp | None = None  # from when the content was last known to be right
        self._spots = ""  # a checksum of some of the content
        self._lent: str | None = None  # the path of the descriptor that the sender of this copy has
        self._descriptor: int | None = None
        self._content: Callable[[], pa.Buffer | None] | None = None
        self._kept: pa.Buffer | None = None

    def __getstate__(self) -> dict[str, Any]:
        with suppress(Damaged):  # The copy finds that too, and says so to whoever reads from it.
            self.check()
        lent = self._lent if self._descriptor is None else f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return vars(self) | {"_lent": lent, "_descriptor": None, "_content": None, "_kept": None}

    def content(self) -> pa.Buffer:
        """All of it, as it is now."""
        if (content := self._content and self._content()) is not None:
            return content
        path = next((one for one in (self.location, self._lent) if one and self.lies_at(one)), self.location)
        try:
            found = os.stat(path)  # Mapping it counts as reading it.
        except FileNotFoundError:
            raise self._changed() from None
        content = mapped(Path(path))
        if self._stamp is None:
            self._stamp, self._spots = _Stamp.of(found), self._checksum(content)
        self._compare(found, content)
        self._content = weakref.ref(content)
        if len(_KEEPING) < _MOST_KEPT:
            _KEEPING.add(self)
            self._kept = content
        if len(_OPEN) < _MOST_OPEN and self not in _OPEN:
            _OPEN.add(self)
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        return content

    def lies_at(self, path: Path | str) -> bool:
        """Whether that is the very file which was mapped."""
        with suppress(OSError):
            return self._stamp is not None and _Stamp.of(os.stat(path)).inode == self._stamp.inode
        return False

    def check(self) -> None:
        """Raise Damaged if the file has been written to since it was mapped."""
        try:
            found = os.stat(self.location if self._descriptor is None else self._descriptor)
        except OSError:
            return
        if (stamp := self._stamp) is None or (found.st_size, found.st_mtime_ns, found.st_ctime_ns) == stamp[1:]:
            return
        if _Stamp.of(found).inode == stamp.inode:
            self._compare(found, self.content())

    def copied(self, start: int, size: int) -> bytes:
        """Through the file's name while it has that, which is quicker than waiting for the pages of the map."""
        with suppress(FileNotFoundError), self.location.open("rb") as file:
            file.seek(start)
            part = file.read(size)
            if _Stamp.of(os.fstat(file.fileno())) == self._stamp:
                return part
        content = self.content()
        self.check()
        return bytes(content[start : start + size].to_pybytes())

    def _compare(self, found: os.stat_result, content: pa.Buffer) -> None:
        assert self._stamp is not None
        if (now := _Stamp.of(found)) != self._stamp:
            # `touch` sets the time of the last reading as well, which writing leaves behind.
            is_touched = now.inode == self._stamp.inode and found.st_atime_ns >= now.modified
            is_written = now.modified != self._stamp.modified and not is_touched
            if now.size != self._stamp.size or not self._is_same(content, is_written):
                self._stamp = self._stamp._replace(size=-1)  # Whatever becomes of its times, it stays changed.
                raise self._changed()
            self._stamp = now

    def _is_same(self, content: pa.Buffer, is_written: bool) -> bool:
        return not (is_written and content.size > _SMALL) and self._checksum(content) == self._spots

    def _checksum(self, content: pa.Buffer) -> str:
        if content.size <= _SMALL:
            return checksum(content)
        starts = ((content.size - _SPOT) * spot // (_SPOTS - 1) for spot in range(_SPOTS))
        return checksum(b"".join(content[start : start + _SPOT] for start in starts))

    def _changed(self) -> Damaged:
        return Damaged(
            f"{self.location} has changed or gone since it was loaded. Load it again. To replace a file that is in "
            "use, write the new one under another name, and then rename it."
        )


_KEEPING: weakref.WeakSet[MappedFile] = weakref.WeakSet()
_OPEN: weakref.WeakSet[MappedFile] = weakref.WeakSet()


class Watchlist:
    """The files that a column lies in."""

    def __init__(self, files: Iterable[MappedFile] = ()) -> None:
        self.files, self._looked = frozenset(files), 0.0

    def add(self, files: Iterable[MappedFile]) -> None:
        self.files = self.files.union(files)

    def check(self, few: int) -> None:
        """Raise if one has been written to. More than a `few` are not looked at again at once, to bound the cost."""
        if not self.files or time.monotonic() - self._looked < (len(self.files) - few) * _BETWEEN_LOOKS:
            return
        for file in self.files:
            file.check()
        self._looked = time.monotonic()
