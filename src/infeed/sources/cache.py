"""The one cache: folders that appear whole or not at all, built by one process while the others wait."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs
from filelock import FileLock

T = TypeVar("T")


class Damaged(ValueError):
    """Stored data is not what was written."""


def cache_root() -> Path:
    """Where converted files are kept: `INFEED_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("INFEED_CACHE") or platformdirs.user_cache_dir("infeed"))


def cached(folder: Path, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """Return `read(folder)`, building the folder first if it is missing or `read` raises Damaged.

    `build` writes into a sibling folder that is renamed when it returns. That folder may hold what a killed
    build left, for `build` to continue from or overwrite.
    """

    def read_if_sound() -> list[T]:
        try:
            return [read(folder)] if folder.exists() else []
        except (Damaged, FileNotFoundError):
            return []

    if found := read_if_sound():  # Reading takes no lock, so a read-only cache works.
        return found[0]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(folder.name + ".lock")):
        if found := read_if_sound():
            return found[0]
        partial = folder.with_name(folder.name + ".partial")
        partial.mkdir(exist_ok=True)
        build(partial)
        if folder.exists():
            shutil.rmtree(folder)
        partial.rename(folder)
        return read(folder)
