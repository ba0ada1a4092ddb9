"""The entry of the cache that holds what was fetched from URLs. It is bounded, and shared by a machine's processes.

Each range is a file, and the least recently used go first. Whoever has mapped one keeps it, even once it is deleted.
The cache only saves requests: where it cannot be written, the bytes stay in memory.
"""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from infeed.arrays.paging import mapped
from infeed.store.cache import MARKER, cache_root
from infeed.store.checksums import checksum

KEY = "fetched-" + "0" * 16
_VARIABLE = "INFEED_FETCH_CACHE"
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_POLL = 0.005  # seconds between tries at a lock
_AFTER_EVICTING = 0.8  # of the bound


def _bound() -> int:
    """In bytes."""
    text = os.environ.get(_VARIABLE) or "8GB"
    if not (found := re.fullmatch(r"(\d+\.?\d*) *([KMGT]?)(I?)B?", text.strip().upper())):
        raise ValueError(f"{_VARIABLE} is {text!r}, which is no size. Give one such as 500MB or 20GB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2]])


def through_cache(key: str, expected: str, fetch: Callable[[], bytes]) -> pa.Buffer:
    """The bytes with the `expected` checksum. Of those who ask together, one calls `fetch`, which checks its result."""
    path, room = cache_root() / KEY / f"{key}.range", _bound()
    if (content := _held(path, expected)) is not None:
        return content
    with ExitStack() as stack:
        with suppress(OSError):
            if not (path.parent / MARKER).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                (path.parent / MARKER).touch()
            stack.callback(_delete, path.with_suffix(".lock"))  # At worst, a range is then fetched twice.
            stack.enter_context(FileLock(path.with_suffix(".lock")).acquire(poll_interval=_POLL))
        if (content := _held(path, expected)) is not None:
            return content
        fetched = fetch()
        with suppress(OSError):
            if len(fetched) <= room:
                return _store(path, fetched, room)
        return pa.py_buffer(fetched)


def _delete(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)


def _held(path: Path, expected: str) -> pa.Buffer | None:
    with suppress(OSError):
        if checksum(content := mapped(path)) == expected:
            with suppress(OSError):
                os.utime(path)
            return content
    return None


def _store(path: Path, content: bytes, room: int) -> pa.Buffer:
    """The total is raised first, so a kill leaves it too high, which the next eviction mends."""
    ledger, draft = path.with_name("total"), path.with_name("draft")
    with FileLock(path.with_name(".lock")).acquire(poll_interval=_POLL):
        ledger.touch()
        with ledger.open("r+b") as file:
            total = int.from_bytes(known, "little") if len(known := file.read()) == 8 else room
            if total + len(content) > room:
                total = _evict(path.parent, int(_AFTER_EVICTING * room) - len(content))
            file.seek(0)
            file.write((total + len(content)).to_bytes(8, "little"))
        draft.write_bytes(content)
        return mapped(draft.replace(path))


def _evict(folder: Path, room: int) -> int:
    """Returns the bytes that are left."""
    with os.scandir(folder) as entries:
        files = sorted((e.stat().st_mtime_ns, e.stat().st_size, e.path) for e in entries if e.name.endswith(".range"))
    total = sum(size for _, size, _ in files)
    for _, size, path in files:
        if total <= room:
            break
        os.unlink(path)
        total -= size
    return total
