"""The one cache: folders that are built by one process while the others wait."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import platformdirs
from filelock import FileLock

from infeed.store.errors import Damaged

T = TypeVar("T")

MARKER = ".infeed"  # an empty file in every folder that we build
MANIFEST = "infeed.json"  # if a folder has this file, it is the last to appear
PARTIAL = ".partial"
_LOCK = ".lock"
_DATA = "data"  # the folder of the entries that are converted data
_QUIET = 30.0  # seconds that a process waits for another before it says so


def cache_root() -> Path:
    """Where converted files are kept: `INFEED_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("INFEED_CACHE") or platformdirs.user_cache_dir("infeed")).expanduser()


def cache_entry(key: str) -> Path:
    return cache_root() / _DATA / key


def is_cached(folder: object) -> bool:
    """Whether this Path or Url is a `cache_entry`."""
    if not isinstance(folder, Path):
        return False
    return (folder := folder.absolute()).parent.name == _DATA and folder == cache_entry(folder.name).absolute()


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


def cached(folder: Path, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """Return `read(folder)`, building the folder first if `read` raises Damaged or FileNotFoundError.

    `build` writes files into a folder of its own, which may hold what a killed build left, to continue from or
    overwrite. When it returns they are moved into `folder`, each whole. `folder` itself stays where it is: it
    may be a mount point.
    """

    def read_if_sound() -> list[T]:
        try:
            return [read(folder)] if folder.exists() else []
        except (Damaged, FileNotFoundError):
            return []

    if found := read_if_sound():  # Reading takes no lock, so a read-only cache works.
        return found[0]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    with taking_turns(folder / _LOCK, folder):
        if found := read_if_sound():
            return found[0]
        partial = folder / PARTIAL
        partial.mkdir(exist_ok=True)
        build(partial)
        for path in sorted(partial.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(folder / path.name)
        partial.rmdir()
        return read(folder)


def entries() -> list[Path]:
    """The folders that we made in the cache, which may be a folder that holds other things too."""
    markers = [marker for depth in ("*", "*/*") for marker in cache_root().glob(f"{depth}/{MARKER}")]
    return sorted(marker.parent for marker in markers if re.search(r"[0-9a-f]{16}", marker.parent.name))


def remove(entry: Path) -> bool:
    """Delete one of `entries`, unless it is being built."""
    try:
        with FileLock(entry / _LOCK, timeout=0):
            shutil.rmtree(entry)
    except TimeoutError:
        return False
    return True
