"""Files and folders at a URL, with as much of a `Path` as finding and reading them takes."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

from infeed.store.urls import Url, safe_name

_AHEAD = 8 << 20  # bytes that the file system fetches at a time
_BUFFER = 1 << 18
_STAMPS = ("ETag", "etag", "md5Hash", "crc32c")  # what stores call the tag that changes with the content

Info = dict[str, Any]


class Unreadable(OSError):
    """A request failed, which says nothing of the file's content."""


def url_of(text: str, options: Mapping[str, Any] | None) -> Url:
    """Options under the name of a protocol, as in `{"s3": {...}}`, go to the URLs of that protocol alone."""
    from fsspec import available_protocols  # type: ignore[import-untyped, unused-ignore]

    others = set(available_protocols()) - {part.partition("://")[0] for part in text.split("::")}
    return Url(text, {k: v for k, v in (options or {}).items() if not (k in others and isinstance(v, Mapping))})


class RemotePath:
    """The `path` in the file system of `url`. It is named without credentials, and asks the store each thing once."""

    def __init__(self, url: Url, path: str, label: str, info: Info | None = None) -> None:
        self._url, self._path, self._label, self._is_stamped = url, path, label, False
        plain = PurePosixPath(safe_name(path))
        self.name, self.stem, self.suffix, self.parts = plain.name, plain.stem, plain.suffix, plain.parts
        if info is not None:
            self._info = info

    @classmethod
    def of(cls, url: Url) -> "RemotePath":
        with url.opened() as (files, path):
            files.invalidate_cache()
        return cls(url, path, str(url))

    def _at(self, path: str, info: Info | None = None) -> "RemotePath":
        own = safe_name(self._path).rstrip("/")
        before, found, after = self._label.rpartition(own) if own else ("", "", "")
        label = before + safe_name(path) + after.lstrip("/") if found else f"{safe_name(path)} in {self._url}"
        return RemotePath(self._url, path, label, info)

    def __str__(self) -> str:
        return self._label

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and (self._url, self._path) == (other._url, other._path)

    def __hash__(self) -> int:
        return hash(self._path)

    def __lt__(self, other: "RemotePath") -> bool:
        return self._path < other._path

    @cached_property
    def _info(self) -> Info:
        """Empty if there is nothing here."""
        with self._url.opened() as (files, _), suppress(FileNotFoundError):
            return dict(files.info(self._path))
        return {}

    @cached_property
    def _entries(self) -> dict[str, "RemotePath"]:
        with self._url.opened() as (files, _):
            listed = files.ls(self._path, detail=True)
        paths = ((info["name"].rstrip("/"), info) for info in listed)
        return {(one := self._at(path, info)).name: one for path, info in paths if path != self._path.rstrip("/")}

    def __truediv__(self, name: str) -> "RemotePath":
        path = f"{self._path.rstrip('/')}/{name}"
        if vars(self).get("_info", {}).get("type") == "directory":  # One listing answers for every name.
            return self._entries.get(name) or self._at(path, {})
        return self._at(path)

    @property
    def parent(self) -> "RemotePath":
        return self._at(self._path.rstrip("/").rpartition("/")[0])

    def absolute(self) -> "RemotePath":
        return self

    def with_suffix(self, suffix: str) -> "RemotePath":
        before, _, after = self._path.rpartition(self.name)
        return self if suffix == self.suffix else self._at(before + self.stem + suffix + after)

    def exists(self) -> bool:
        return bool(self._info)

    def is_dir(self) -> bool:
        return self._info.get("type") == "directory"

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir() and self._info.get("size") is not None

    def iterdir(self) -> Iterator["RemotePath"]:
        return iter(self._entries.values())

    def matches(self) -> list["RemotePath"]:
        """Of this path as a glob, sorted."""
        with self._url.opened() as (files, _):
            found = files.glob(self._path, detail=True)
        return sorted(self._at(path, info) for path, info in found.items())

    def stat(self) -> Any:
        if not self.is_file():
            raise Unreadable(f"{self} does not exist.")
        return SimpleNamespace(st_size=int(self._info["size"]))

    def stamp(self) -> str | None:
        """The store's own tag of the content, if it has one. Every call but the first asks anew."""
        if self._is_stamped:
            with self._url.opened() as (files, _):
                files.invalidate_cache(self._path)
            del self._info
        self._is_stamped = True
        return next((f"{self}/{self._info[name]}" for name in _STAMPS if self._info.get(name)), None)

    def open(self, _: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Reader(self._url, self._path, str(self), self.stat().st_size), _BUFFER)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_range(self, start: int, end: int) -> bytes:
        with self._url.opened() as (files, _):
            return bytes(files.cat_file(self._path, start=start, end=end))


class _Reader(io.RawIOBase):
    """Gives all of the `size` bytes that the store listed, or raises Unreadable."""

    _file: Any = None

    def __init__(self, url: Url, path: str, name: str, size: int) -> None:
        self._url, self._name, self._size, self._at = url, name, size, 0
        with self._asking() as files:
            self._files = files  # That of an archive closes its files when it is collected.
            self._file = files.open(path, "rb", block_size=_AHEAD)

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        try:
            with self._url.opened() as (files, _):
                yield files
        except OSError as error:
            cause = "it has gone." if isinstance(error, FileNotFoundError) else error
            raise Unreadable(f"Cannot read {self._name}: {cause}") from None

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (wanted := min(len(buffer), self._size - self._at)) <= 0:
            return 0
        with self._asking():
            if self._file.tell() != self._at:
                self._file.seek(self._at)
            content = self._file.read(wanted)
        if not 0 < len(content) <= wanted:
            raise Unreadable(f"Cannot read {self._name}: it ended after {self._at:,} of {self._size:,} bytes.")
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()
