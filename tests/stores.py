"""A file system for the URLs `watched://`, over local files, that counts, delays and fails."""

import re
import threading
import time

import fsspec
from fsspec.implementations.local import LocalFileSystem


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
