"""The one cache: folders that are built by one process while the others wait, and that only their user may read.

An entry's `.uses` has a file for each origin that it was made from, with the version of that, and one for each use.
A use is named after a file in `users`, which its process keeps locked. So the uses of a killed process do not count.
"""

import logging
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import platformdirs
from filelock import FileLock

from infeed.store.checksums import checksum
from infeed.store.errors import Damaged

T = TypeVar("T")

MARKER = ".infeed"  # an empty file in every folder that we build
MANIFEST = "infeed.json"  # if a folder has this file, it is the last to appear
PARTIAL = ".partial"
LOCK = ".lock"
_DATA = "data"  # the folder of the entries that are converted data
_QUIET = 30.0  # seconds that a process waits for another before it says so
_USES, _USERS = ".uses", "users"
_UNUSED = 30 * 24 * 3600  # seconds after which an entry that nobody has opened is deleted


def _chosen_root() -> Path:
    return Path(os.environ.get("INFEED_CACHE") or platformdirs.user_cache_dir("infeed")).expanduser()


def cache_root() -> Path:
    """`INFEED_CACHE`, or the user's cache folder. In one that is another's and open to us, we keep to a part."""
    root = _chosen_root()
    with suppress(OSError):
        if os.name == "posix" and root.stat().st_uid != os.geteuid() and os.access(root, os.W_OK):
            return root / f"user-{os.geteuid()}"
    return root


def cache_entry(key: str) -> Path:
    return cache_root() / _DATA / key


def is_cached(folder: object) -> bool:
    """Whether this Path or Url is a `cache_entry`."""
    if not isinstance(folder, Path) or (folder := folder.absolute()).parent.name != _DATA:
        return False
    return _chosen_root().absolute() in folder.parents[1:3]


def private_folder(folder: Path) -> Path:
    """Make this folder of the cache, and those above it, so that no other user can enter them."""
    if folder == (root := _chosen_root()):
        root.mkdir(0o700, parents=True, exist_ok=True)
    elif not folder.exists():
        private_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
    return folder


@contextmanager
def taking_turns(path: Path, written: object) -> Iterator[None]:
    """Hold the lock at `path`. Another's work may take hours, so the wait has no limit, but it is not silent."""
    lock = FileLock(path)
    try:
        lock.acquire(_QUIET)
    except TimeoutError:
        logging.getLogger("infeed").warning(
            "Waiting for another process that is writing %s. If that one is suspended, resume it or end it.", written
        )
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def cached(folder: Path, build: Callable[[Path], None], read: Callable[[Path], T], private: bool = False) -> T:
    """Return `read(folder)`, building the folder first if `read` raises Damaged or FileNotFoundError.

    `build` writes files into a folder of its own, which may hold what a killed build left, to continue from or
    overwrite. When it returns they are moved into `folder`, each whole. `folder` itself stays where it is: it
    may be a mount point. It is `private` if it lies in the cache, and was not chosen by the user.
    """

    def read_if_sound() -> list[T]:
        try:
            return [read(folder)] if folder.exists() else []
        except (Damaged, FileNotFoundError):
            return []

    if found := read_if_sound():  # Reading takes no lock, so a read-only cache works.
        return found[0]
    (private_folder(folder) if private else folder).mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    with taking_turns(folder / LOCK, folder):
        if found := read_if_sound():
            return found[0]
        partial = folder / PARTIAL
        partial.mkdir(exist_ok=True)
        build(partial)
        for path in sorted(partial.iterdir(), key=lambda path: path.name == MANIFEST):
            if private:
                with suppress(OSError):  # Not every file system has modes.
                    path.chmod(0o600)
            path.replace(folder / path.name)
        partial.rmdir()
        return read(folder)


class Version(NamedTuple):
    """What an entry is made from."""

    origin: str  # such as a path
    content: str  # a digest, which changes when the file does


def use_entry(key: str, version: Version | None, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """As `cached`, of an entry. It is kept while the result lives. Building one deletes those that are out of date."""
    entry, built = cache_entry(key), []

    def noted_build(folder: Path) -> None:
        build(folder)
        built.append(folder)

    result = cached(entry, noted_build, read, private=True)
    with suppress(OSError):  # The cache may be read-only.
        (uses := entry / _USES).mkdir(0o700, exist_ok=True)
        user = _User.here()
        (use := uses / f"by-{user.path.name}-{uuid.uuid4().hex}").touch(0o600)
        weakref.finalize(result, user.end, use)
        if version:
            (mark := uses / f"from-{checksum(os.fsencode(version.origin))}").touch(0o600)
            mark.write_text(checksum(version.content.encode()))
            if built:
                _drop_older_versions(mark)
        if built:
            _drop_unused(cache_root())
    return result


class _User:
    """This process, for as long as it uses any entry of one cache."""

    def __init__(self, root: Path) -> None:
        self.path, self._process = private_folder(root / _USERS) / uuid.uuid4().hex, os.getpid()
        self._lock = FileLock(self.path, mode=0o600, thread_local=False)
        self._lock.acquire()
        weakref.finalize(self, _delete_if_own, self.path, self._process)

    @classmethod
    def here(cls) -> "_User":
        key = cache_root().absolute(), os.getpid()
        return _HERE.get(key) or _HERE.setdefault(key, cls(key[0]))

    def end(self, use: Path) -> None:
        _delete_if_own(use, self._process)


_HERE: weakref.WeakValueDictionary[tuple[Path, int], _User] = weakref.WeakValueDictionary()


def _delete_if_own(path: Path, process: int) -> None:
    if process == os.getpid():  # A fork leaves it to its parent.
        with suppress(OSError):
            path.unlink()


def _is_in_use(entry: Path) -> bool:
    for use in (entry / _USES).glob("by-*"):
        try:
            with FileLock(user := cache_root() / _USERS / use.name.split("-")[1], timeout=0):
                user.unlink()
        except TimeoutError:
            return True
    return False


def _drop_older_versions(mark: Path) -> None:
    """Entries of another version of this origin go, unless they are in use or also come from another origin."""
    version = mark.read_text()
    for entry in os.scandir(mark.parents[2]):
        if os.path.exists(other := os.path.join(entry.path, _USES, mark.name)):
            with suppress(OSError):
                if Path(other).read_text() not in (version, "") and not _is_in_use(folder := Path(entry.path)):
                    os.unlink(other)
                    if not any((folder / _USES).glob("from-*")):
                        remove(folder)


@cache
def _drop_unused(root: Path) -> None:
    """Once in a process. The entries that earlier versions left open to all become private on the way."""
    for entry in (one for one in entries() if one.parent.name == _DATA):
        with suppress(OSError):
            used = max(path.stat().st_mtime for path in (entry, entry / _USES, entry / PARTIAL) if path.exists())
            entry.chmod(0o700)
            if time.time() - used > _UNUSED and not _is_in_use(entry):
                remove(entry)


def entries() -> list[Path]:
    """The folders that we made in the cache, which may be a folder that holds other things too."""
    markers = [marker for depth in ("*", "*/*") for marker in cache_root().glob(f"{depth}/{MARKER}")]
    return sorted(marker.parent for marker in markers if re.search(r"[0-9a-f]{16}", marker.parent.name))


def remove(entry: Path) -> bool:
    """Delete one of `entries`, unless it is being built."""
    try:
        with FileLock(entry / LOCK, timeout=0):
            shutil.rmtree(entry)
    except TimeoutError:
        return False
    return True
