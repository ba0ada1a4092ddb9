"""The entry of the cache that holds what was fetched from URLs. It is bounded, and shared by a machine's processes.

Each range is a file, and the least recently used go first. Whoever has mapped one keeps it, even once it is deleted.
The cache only saves requests: where it cannot be written, the bytes stay in memory. For the same reason nobody waits
long for a lock, whose holder may be suspended.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from infeed.arrays.paging import mapped
from infeed.store.cache import MARKER, cache_root, private_folder
from infeed.store.checksums import checksum

KEY = "fetched-" + "0" * 16
_VARIABLE = "INFEED_FETCH_CACHE"
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_CHECKSUM = len(checksum(b""))
_POLL = 0.02  # seconds between tries at a lock
_FETCH_WAIT, _LEDGER_WAIT = 5.0, 2.0  # seconds after which a process does without a lock
_AFTER_EVICTING = 0.8  # of the bound
_PRIVATE: set[Path] = set()  # the folders that this process has made so


def cache_bound() -> int:
    """In bytes."""
    return _bytes_in(os.environ.get(_VARIABLE) or "8GB")


@cache
def _bytes_in(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+\.?\d*) *([KMGT]?)(I?)B?", text.strip().upper())):
        raise ValueError(f"{_VARIABLE} is {text!r}, which is no size. Give one such as 500MB or 20GB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2]])


def through_cache(key: str, expected: str | None, fetch: Callable[[], bytes], bound: int) -> pa.Buffer:
    """The bytes with the `expected` checksum. Of those who ask together, one calls `fetch`, which checks its result.

    If none is expected, the file ends with that of what was fetched.
    """
    path = cache_root() / KEY / f"{key}.range"
    if (content := _held(path, expected)) is not None:
        return content
    with ExitStack() as stack:
        with suppress(OSError):
            if path.parent not in _PRIVATE or not (path.parent / MARKER).exists():
                (private_folder(path.parent) / MARKER).touch()
                _PRIVATE.add(path.parent)
                path.parent.chmod(0o700)  # Earlier versions left it open to all.
            stack.callback(_delete, path.with_suffix(".lock"))  # At worst, a range is then fetched twice.
            stack.enter_context(FileLock(path.with_suffix(".lock")).acquire(_FETCH_WAIT, _POLL))
        if (content := _held(path, expected)) is not None:
            return content
        fetched = fetch()
        with suppress(OSError):
            return _store(path, fetched if expected else fetched + checksum(fetched).encode(), bound)[: len(fetched)]
        return pa.py_buffer(fetched)


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _held(path: Path, expected: str | None) -> pa.Buffer | None:
    with suppress(OSError):
        content = mapped(path)
        if expected is None:
            content, expected = content[:-_CHECKSUM], content[-_CHECKSUM:].to_pybytes().decode("latin-1")
        if checksum(content) == expected:
            with suppress(OSError):
                os.utime(path)
            return content
    return None


class _Ledger:
    """The bytes in one folder. The threads of a process hold its lock together, so that they write at the same time.

    The total is off file meanwhile, so after a kill it is counted anew.
    """

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / "total", FileLock(folder / ".lock", thread_local=False)
        self._mutex, self._total, self._coming = threading.Lock(), 0, 0
        self._wait = _LEDGER_WAIT

    @contextmanager
    def room_for(self, size: int, bound: int) -> Iterator[None]:
        """Raises OSError if what is being written fills the cache, or if another process keeps the lock."""
        with self._mutex:
            if self._coming + size > bound:
                raise OSError("No room")
            if not self._coming:
                wait, self._wait = self._wait, 0.0  # After one wait in vain, the other ranges do not wait again.
                self._lock.acquire(wait, _POLL)
                self._wait = _LEDGER_WAIT
                self._total = bound
                with suppress(OSError, ValueError):
                    self._total = int(self._path.read_text())
                    self._path.unlink()
            self._coming += size
            self._total += size
            if self._total > bound:
                self._total = self._coming + _evict(self._path.parent, int(_AFTER_EVICTING * bound) - self._coming)
        try:
            yield
        finally:
            with self._mutex:
                self._coming -= size
                if not self._coming:
                    with suppress(OSError):
                        self._path.write_text(str(self._total))
                    self._lock.release()


_LEDGERS: dict[tuple[Path, int], _Ledger] = {}  # by process too, since a fork must not share one


def _store(path: Path, content: bytes, bound: int) -> pa.Buffer:
    key, draft = (path.parent, os.getpid()), path.with_suffix(f".{threading.get_native_id()}.range")
    with (_LEDGERS.get(key) or _LEDGERS.setdefault(key, _Ledger(path.parent))).room_for(len(content), bound):
        try:
            draft.touch(0o600)
            draft.write_bytes(content)
            return mapped(draft.replace(path))
        except OSError:
            _delete(draft)
            raise


def _evict(folder: Path, room: int) -> int:
    """Returns the bytes that are left."""
    files = []
    for path in folder.glob("*.range"):
        with suppress(OSError):
            found = path.stat()
            files.append((found.st_mtime_ns, found.st_size, path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if total <= room:
            break
        _delete(path)
        total -= size
    return total
