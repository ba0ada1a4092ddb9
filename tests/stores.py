"""A file system for the URLs `watched://`, over local files, that counts, delays and fails; and a tokenizer like it."""

import os
import re
import signal
import threading
import time

import fsspec
from fsspec.implementations.local import LocalFileSystem

from infeed.text.tokenizer import Bytes


class Watch:
    def __init__(self):
        self.requests, self.delay, self.spoil = [], 0, lambda name, content: content
        self.most_at_once, self._active, self._lock = 0, 0, threading.Lock()

    @property
    def bytes(self):
        return sum(size for _, _, size in self.requests)

    def served(self, path, start, content):
        with self._lock:
            self._active += 1
            self.most_at_once = max(self.most_at_once, self._active)
        time.sleep(self.delay)
        with self._lock:
            self._active -= 1
        name = path.rpartition("/")[2]
        self.requests.append((name, start, len(content)))
        return self.spoil(name, content)


class Watched(LocalFileSystem):
    protocol, watch = "watched", Watch()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^watched://[^/]*|\?[^/]*", "", str(path)))

    def cat_file(self, path, start=None, end=None, **options):
        return self.watch.served(path, start, super().cat_file(path, start, end))


def watching():
    """Start a new count."""
    fsspec.register_implementation("watched", Watched, clobber=True)
    Watched.watch = Watch()
    return Watched.watch


class Noting(Bytes):
    """Notes each text with its process. It kills a process at the `fatal` one, once."""

    def __init__(self, log, fatal=None):
        self.log, self.fatal = log, fatal

    def encode(self, texts):
        if self.fatal in texts and not self.log.with_suffix(".killed").exists():
            self.log.with_suffix(".killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with self.log.open("a", encoding="utf-8") as file:
            file.write("".join(f"{os.getpid()} {text}\n" for text in texts))
        return super().encode(texts)

    def taken(self):
        lines = self.log.read_text("utf-8").splitlines() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return [line.split(" ", 1) for line in lines]
