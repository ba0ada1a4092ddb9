"""Counting what is fetched from a store, and telling of a request that stalls. Timeouts are the file system's own."""

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import cache

STALL = 20.0  # seconds that a request may take before it is reported, and between two reports


class _Watchdog:
    """Its thread runs only while there are requests."""

    def __init__(self) -> None:
        self.requests: dict[int, tuple[float, object]] = {}  # by thread: when it began, and its URL
        self._lock, self._is_running = threading.Lock(), False

    def note(self, url: object) -> None:
        with self._lock:
            self.requests[threading.get_ident()] = time.monotonic(), url
            if not self._is_running:
                threading.Thread(target=self._watch, name="infeed-stalls", daemon=True).start()
                self._is_running = True

    def _watch(self) -> None:
        reported = 0.0
        while True:
            time.sleep(STALL / 20)
            with self._lock:
                if not (requests := list(self.requests.copy().values())):
                    self._is_running = False
                    return
            (began, url), now = min(requests, key=lambda request: request[0]), time.monotonic()
            if now - max(began, reported) >= STALL:
                reported = now
                logging.getLogger("infeed").warning(
                    "Fetching %s has stalled for %.0f s, with %d request(s) open. It is still waited for. To give up "
                    "sooner, set the file system's timeouts in storage_options.",
                    *(url, now - began, len(requests)),
                )


@cache
def _watchdog(process: int) -> _Watchdog:
    """A fork has none of its parent's threads, and so gets its own."""
    return _Watchdog()


class Meter:
    """Of one store, in this process."""

    def __init__(self) -> None:
        self._by_thread: dict[int, int] = {}  # so that adding takes no lock

    @property
    def total(self) -> int:
        return sum(self._by_thread.copy().values())

    def fetch(self, url: object, request: Callable[[], bytes]) -> bytes:
        thread, watchdog = threading.get_ident(), _watchdog(os.getpid())
        watchdog.note(url)
        try:
            content = request()
        finally:
            watchdog.requests.pop(thread, None)
        self._by_thread[thread] = self._by_thread.get(thread, 0) + len(content)
        return content
