"""A tar file: where its members lie, and their content by offset."""

import json
import os
import shutil
import struct
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Self

import xxhash

from infeed.readers.find import DAMAGE, AnyPath, File
from infeed.store.cache import MANIFEST, cached
from infeed.store.errors import Damaged, StoreError
from infeed.store.prepared import VERSION, cache_entry, read_manifest, sealed
from infeed.store.urls import Url

MAX_MEMBER = (1 << 31) - 1  # bytes

_BLOCK = tarfile.BLOCKSIZE
_AT_ONCE = 1 << 20  # bytes
_UNPACKED = "unpacked.tar"
_ADDRESS = struct.Struct("<IQI")


class Address(NamedTuple):
    """Of a member's content, among several archives."""

    archive: int
    offset: int
    size: int

    def packed(self) -> bytes:
        return _ADDRESS.pack(*self)

    @classmethod
    def of(cls, packed: bytes) -> Self:
        return cls._make(_ADDRESS.unpack(packed))


def stamp_of(file: File) -> str:
    """Changes with the content. The file is read for it only at a store that tags none."""
    if isinstance(path := file.path, Path):
        found = path.stat()
        return json.dumps([str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ctime_ns])
    if stamp := path.stamp():
        return stamp
    hasher = xxhash.xxh3_128()
    with path.open() as stored:
        while content := stored.read(_AT_ONCE):
            hasher.update(content)
    return str(hasher.hexdigest())


def _unpacked(file: File) -> Path:
    """A compressed archive has no offsets, so it is unpacked into the cache."""

    def build(folder: Path) -> None:
        stored, stream = file.open()
        with stored, (folder / _UNPACKED).open("wb") as plain:
            try:
                shutil.copyfileobj(stream, plain, _AT_ONCE)
            except DAMAGE as error:
                if isinstance(error, StoreError) or getattr(error, "errno", None):
                    raise
                raise ValueError(
                    f"{file} is cut off, damaged or not compressed with {file.compression} ({error}). Fetch it again."
                ) from None
            (folder / MANIFEST).write_bytes(sealed({"version": VERSION, "source": str(file), "bytes": plain.tell()}))

    def read(folder: Path) -> Path:
        if read_manifest(folder / MANIFEST)["bytes"] != (path := folder / _UNPACKED).stat().st_size:
            raise Damaged(f"{path} is cut off.")
        return path

    return cached(cache_entry(xxhash.xxh3_128_hexdigest(f"{_UNPACKED}/{stamp_of(file)}".encode())), build, read)


def _state(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns


@dataclass(frozen=True)
class Archive:
    """It keeps no file open, so threads and processes can share it."""

    name: str
    path: AnyPath  # of the uncompressed bytes
    state: tuple[int, int] | None  # of a local file, when it was found

    @classmethod
    def of(cls, file: File) -> Self:
        path = _unpacked(file) if file.compression else file.path.absolute()
        return cls(str(file), path, _state(path.stat()) if isinstance(path, Path) else None)

    def members(self, stored: IO[bytes]) -> Iterator[tarfile.TarInfo]:
        """All those of `stored`, which is this archive opened, or an error. `tarfile` alone stops at a bad header."""
        end, size = 0, stored.seek(0, os.SEEK_END)
        stored.seek(0)
        try:
            with tarfile.TarFile(fileobj=stored, encoding="utf-8", errors="backslashreplace") as archive:
                while member := archive.next():
                    if (end := archive.offset) > size:
                        raise self._cut_off(size)
                    yield member
        except tarfile.TarError:
            pass  # What lies at `end` tells why.
        stored.seek(end)
        if any(after := stored.read(_BLOCK)) and not end:
            raise ValueError(
                f"{self.name} is cut off or damaged at its start, or is not a tar file. If it is compressed, end its "
                "name in .tar.gz, .tar.zst or .tar.bz2."
            )
        if len(after) < _BLOCK:
            raise self._cut_off(size)
        if any(after):
            raise ValueError(f"{self.name} is cut off or damaged at byte {end:,}. Fetch it again.")
        while after := stored.read(_AT_ONCE):
            if after.strip(b"\0"):
                raise ValueError(
                    f"{self.name} goes on after its end at byte {end:,}: it is damaged, or several tar files in one. "
                    "Load them apart, or join them with tar --concatenate."
                )

    def _cut_off(self, size: int) -> ValueError:
        return ValueError(f"{self.name} is cut off after {size:,} bytes. Fetch it again, or wait until it is written.")

    def read(self, offset: int, size: int) -> bytes:
        """A member's content. A store's answer is checked by the header that comes before it."""
        if isinstance(self.path, Url):
            found = self.path.read_range(offset - _BLOCK, offset + size)
            content, is_same = found[_BLOCK:], _size_in(found[:_BLOCK]) == size
        else:
            try:
                with self.path.open("rb") as stored:
                    stored.seek(offset)
                    content, is_same = stored.read(size), _state(os.fstat(stored.fileno())) == self.state
            except FileNotFoundError:
                content, is_same = b"", False
            except OSError as error:
                raise StoreError(f"{self.name} cannot be read: {error.strerror}.") from error
        if not is_same or len(content) != size:
            raise Damaged(f"{self.name} has changed or gone since it was loaded. Load it again.")
        return content


def _size_in(header: bytes) -> int | None:
    try:
        return tarfile.TarInfo.frombuf(header, "utf-8", "replace").size
    except tarfile.HeaderError:
        return None
