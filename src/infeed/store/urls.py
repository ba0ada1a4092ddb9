"""Files and folders at a URL. Every call to a store is made here, so that no failure shows a credential.

universal-pathlib is not used for this. Its paths print their passwords, and it drops the sizes and tags that a listing
brings, which costs a further request for each file.
"""

import io
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, TypeAlias

from infeed.store.credentials import hide_credentials, logins_in
from infeed.store.errors import Denied, NotFound, StoreError
from infeed.store.meter import Meter

AT_ONCE = 64  # requests that a process makes for values, and as many for sizes

_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_READ_AHEAD = 8 << 20  # bytes that the file system fetches at a time for an open file
_BUFFER = 1 << 18
# What stores call the tag that changes with a file's content.
_STAMPS = ("ETag", "etag", "md5Hash", "crc32c", "blob_id", "xet_hash")
_TIMES = ("mtime", "created", "Last-Modified")
# The Hugging Face Hub reads a range by opening the file, and would fetch megabytes beyond it.
_RANGE_OPTIONS = {"hf": {"cache_type": "none"}}

Info: TypeAlias = dict[str, Any]  # what fsspec says of a file; empty if there is none


def is_url(value: Any) -> bool:
    return isinstance(value, str) and _URL.match(value) is not None


class _Store:
    """The fsspec file system of a URL, with the user's `storage_options`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self._options = url, dict(options)
        self.protocols = [link.partition("://")[0] for link in url.split("::")]
        self.is_web = self.protocols[-1] in ("http", "https")
        self.meter = Meter()
        self._chains: dict[int, SimpleNamespace] = {}  # by process, since a fork must not share one

    def __reduce__(self) -> tuple[Any, ...]:
        return _Store, (self.url, self._options)

    @contextmanager
    def asking(self, name: object) -> Iterator[tuple[Any, str]]:
        """The file system, and the URL's own path in it. Put only calls of the file system in the block.

        What they raise becomes a StoreError about `name`, which has neither credentials nor a cause.
        """
        try:
            if len(self.protocols) == 1:
                yield self._connect()  # fsspec keeps an instance for each thread that needs its own.
            else:  # Archives and caches do not bear several threads, and each instance would fetch its own copy.
                chain = self._chains.setdefault(os.getpid(), SimpleNamespace(lock=threading.RLock(), opened=None))
                with chain.lock:
                    chain.opened = chain.opened or self._connect()
                    yield chain.opened
        except Exception as error:
            failure = self._failure(error, name)
            try:
                raise failure from None
            finally:
                failure.__context__ = None

    def _connect(self) -> tuple[Any, str]:
        import fsspec  # type: ignore[import-untyped, unused-ignore]

        # Options under the name of a protocol, as in `{"s3": {...}}`, go to the URLs of that protocol alone.
        options, known = {}, fsspec.available_protocols()
        for key, value in self._options.items():
            if not (isinstance(value, Mapping) and (key in known or key in self.protocols)):
                options[key] = value
            elif key in self.protocols:
                options[key] = dict(value)  # fsspec changes it.
        if self.protocols in (["s3"], ["s3a"]):  # Its client would keep to ten requests at a time.
            configured = fsspec.config.conf
            given = configured.get("s3", {}) | configured.get("s3a", {}) | options.get(self.protocols[0], {}) | options
            options["config_kwargs"] = {"max_pool_connections": 2 * AT_ONCE, **(given.get("config_kwargs") or {})}
        files, path = fsspec.core.url_to_fs(self.url, **options)
        return files, path

    def _failure(self, error: BaseException, name: object) -> Exception:
        # fsspec says that a web server lacks a file whatever went wrong, and gives the truth as the cause.
        reason = error.__cause__ if self.is_web and isinstance(error, FileNotFoundError) else None
        if reason is not None and getattr(reason, "status", None) not in (404, 410):
            error = reason
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return NotFound(f"{name} does not exist.")
        cause = hide_credentials(str(error), [self.url, self._options])
        if isinstance(error, ImportError):
            missing = getattr(error.__cause__, "name", None) or error.name
            return ImportError(f"{name} needs the package {missing}, which is not installed. {cause}")
        kind = Denied if isinstance(error, PermissionError) else StoreError
        return kind(f"{name} failed with {type(error).__name__}: {cause}")


class Url:
    """A file or folder in a store, with as much of a `Path` as finding, reading and writing data takes.

    It asks the store each thing once. As text it has no credentials. Only its pickle has them, for a worker's sake.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._store, self._label, self._is_stamped = _Store(url, storage_options or {}), hide_credentials(url), False

    def _at(self, path: str, info: Info | None = None, shown: str = "") -> "Url":
        """Another path in the same store, with what a listing said of it, and how it is `shown` if that is known."""
        other = object.__new__(Url)
        other._store, other._path, other._is_stamped = self._store, path, False
        if shown:
            other._shown = shown
        own = self._shown.rstrip("/")
        before, found, after = self._label.rpartition(own) if own else ("", "", "")
        if found:
            other._label = before + other._shown + after.lstrip("/")
        else:
            other._label = f"{other._shown} in {hide_credentials(self._store.url)}"
        if info is not None and (info.get("type") != "file" or info.get("size") is not None):
            other._info = info  # A web server's listing has no sizes, so those files are asked about one by one.
        return other

    @contextmanager
    def _asking(self) -> Iterator[tuple[Any, str]]:
        path = self._path
        with self._store.asking(self) as (files, _):
            yield files, path

    # Names

    @cached_property
    def _path(self) -> str:
        """Within the file system. It may hold credentials."""
        with self._store.asking(self) as (files, path):
            files.invalidate_cache()  # What an earlier call listed may have changed since.
        return path

    @cached_property
    def _shown(self) -> str:
        """The path without credentials, which some file systems leave in it."""
        path = self._split()[0]
        for login in logins_in(self._store.url):
            path = path.replace(f"{login}@", "", 1)
        return hide_credentials(path)

    def _split(self) -> tuple[str, str]:
        """The path and its query, which the files in a folder need too."""
        query = re.search(r"\?.*" if self._path.startswith("http") else r"\?[^/=?]+=.*", self._path)
        return (self._path[: query.start()], query[0]) if query else (self._path, "")

    def __str__(self) -> str:
        return self._label

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and (self._store, self._path) == (other._store, other._path)

    def __hash__(self) -> int:
        return hash(self._path)

    def __lt__(self, other: "Url") -> bool:
        return self._path < other._path

    @property
    def parts(self) -> tuple[str, ...]:
        return PurePosixPath(self._shown).parts

    @property
    def name(self) -> str:
        return self._shown.rstrip("/").rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self._shown).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self._shown).suffix

    @property
    def parent(self) -> "Url":
        path, query = self._split()
        parent = self._at(path.rstrip("/").rpartition("/")[0] + query)
        return parent if self._shown.startswith(parent._shown) else self  # The slash was in a password.

    def __truediv__(self, name: str) -> "Url":
        folder, query = self._split()
        path = f"{folder.rstrip('/')}/{name}{query}" if folder else name + query
        if vars(self).get("_info", {}).get("type") == "directory" and not self._store.is_web:
            return self._entries.get(name) or self._at(path, {})  # One listing answers for every name.
        return self._at(path, None, f"{self._shown.rstrip('/')}/{name}" if folder else "")

    def with_suffix(self, suffix: str) -> "Url":
        path, query = self._split()
        return self if suffix == self.suffix else self._at(path.removesuffix(self.suffix) + suffix + query)

    def absolute(self) -> "Url":
        return self

    def anew(self) -> "Url":
        """The same path, of which nothing is known yet."""
        with self._asking() as (files, path):
            files.invalidate_cache(path)
        other = self._at(path)
        other._label = self._label
        return other

    # What is there

    @cached_property
    def _info(self) -> Info:
        try:
            with self._asking() as (files, path):
                info = dict(files.info(path))
        except NotFound:
            return {}
        if self._store.protocols[0] in ("http", "https"):  # fsspec calls all that a web server has a file.
            is_page = info.get("mimetype") == "text/html" and not self.suffix
            if is_page or info.get("url", path).partition("?")[0].endswith("/"):
                info["type"] = "directory"
        return info

    def _listed(self, infos: Mapping[str, Info]) -> list["Url"]:
        """Without the empty objects by which S3's console and Hadoop mark a folder."""
        return [
            self._at(path.rstrip("/"), info)
            for path, info in infos.items()
            if info["type"] == "directory" or not info["name"].endswith(("/", "_$folder$"))
        ]

    @cached_property
    def _entries(self) -> dict[str, "Url"]:
        with self._asking() as (files, path):
            listed = {info["name"]: info for info in files.ls(path, detail=True)}
        return {entry.name: entry for entry in self._listed(listed) if entry.parts != self.parts}

    def exists(self) -> bool:
        return bool(self._info)

    def is_dir(self) -> bool:
        return self._info.get("type") == "directory"

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir() and self._info.get("size") is not None

    def iterdir(self) -> Iterator["Url"]:
        return iter(self._entries.values())

    def matches(self) -> list["Url"]:
        """What this path matches as a glob, sorted."""
        with self._asking() as (files, path):
            found = files.glob(path, detail=True)
        return sorted(self._listed(found))

    def stat(self) -> Any:
        if not self.is_file():
            raise NotFound(f"{self} does not exist.")
        return SimpleNamespace(st_size=int(self._info["size"]))

    @property
    def has_stamp(self) -> bool:
        return any(map(self._info.get, _STAMPS))

    @property
    def modified(self) -> str:
        """When it was written, in the store's own words, if that says."""
        return next((str(self._info[name]) for name in _TIMES if self._info.get(name)), "")

    def stamp(self) -> str | None:
        """The store's own tag of the content, if it has one. Only the first call may take it from a listing."""
        if not self.has_stamp or self._is_stamped:
            with self._asking() as (files, path):
                files.invalidate_cache(path)
            del self._info
        self._is_stamped = True
        return next((f"{self}/{self._info[name]}" for name in _STAMPS if self._info.get(name)), None)

    # Reading

    @property
    def meter(self) -> Meter:
        """It is shared with the paths that were found from this one."""
        return self._store.meter

    def open(self, _: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Reader(self._store, self._path, str(self), self.stat().st_size), _BUFFER)

    def read_bytes(self) -> bytes:
        with self._asking() as (files, path):
            return bytes(self.meter.fetch(self, lambda: files.cat_file(path)))

    def read_range(self, start: int, end: int) -> bytes:
        """In one request. The caller checks that it got all."""
        options = _RANGE_OPTIONS.get(self._store.protocols[0], {})
        with self._asking() as (files, path):
            return bytes(self.meter.fetch(self, lambda: files.cat_file(path, start=start, end=end, **options)))

    # Writing

    def mkdir(self) -> None:
        """Only where paths start at a root. An object store needs no folder, and would create a misspelt bucket."""
        with self._asking() as (files, path):
            if path.startswith("/") or os.path.isabs(path):
                files.makedirs(path, exist_ok=True)

    def write_bytes(self, content: bytes) -> None:
        with self._asking() as (files, path):
            files.pipe_file(path, content)

    def upload(self, local: Path) -> None:
        """Raises unless all of the file arrives."""
        with self._asking() as (files, path):
            files.put_file(str(local), path)
            size = files.size(path)
        if size != (whole := local.stat().st_size):
            raise StoreError(f"{self} has {size:,} of its {whole:,} bytes after uploading. Run again.")

    def unlink(self) -> None:
        with self._asking() as (files, path):
            files.rm_file(path)


Location: TypeAlias = Path | Url


def anew(path: Location) -> Location:
    """The same path, of which nothing is remembered."""
    return path.anew() if isinstance(path, Url) else path


class _Reader(io.RawIOBase):
    """Gives all of the `size` bytes that the store listed, or raises a StoreError."""

    _file: Any = None

    def __init__(self, store: _Store, path: str, name: str, size: int) -> None:
        self._store, self._name, self._size, self._at = store, name, size, 0
        with self._asking() as files:
            self._file = files.open(path, "rb", block_size=_READ_AHEAD)

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        with self._store.asking(f"Cannot read {self._name}: it") as (files, _):
            yield files

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (wanted := min(len(buffer), self._size - self._at)) <= 0:
            return 0
        with self._asking():
            if self._file.tell() != self._at:
                self._file.seek(self._at)
            content = self._store.meter.fetch(self._name, lambda: self._file.read(wanted))
        if not 0 < len(content) <= wanted:
            raise StoreError(f"Cannot read {self._name}: it ended after {self._at:,} of {self._size:,} bytes.")
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)

    def close(self) -> None:
        if self._file is not None and not self.closed:
            with suppress(StoreError), self._asking():  # Nothing was written, so a failure here loses nothing.
                self._file.close()
        super().close()
