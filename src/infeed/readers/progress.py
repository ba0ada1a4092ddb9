"""A line on standard error that shows how far long work has come."""

import sys
import time
from typing import Self

_QUIET = 2.0  # seconds before the first line: quick work shows none
_ON_TERMINAL, _IN_LOG = 0.2, 10.0  # seconds between lines


class Progress:
    def __init__(self, task: str, unit: str = "examples") -> None:
        self._task, self._unit, self._start = task, unit, time.monotonic()
        self._due = self._start + _QUIET
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def update(self, examples: int, done: float) -> None:
        """`done` is the share of the work that is finished."""
        if (now := time.monotonic()) < self._due or sys.stderr is None:
            return
        self._due, self._shown = now + (_ON_TERMINAL if self._terminal else _IN_LOG), True
        line = f"{self._task}: {done:.0%}, {examples:,} {self._unit}, {now - self._start:.0f} s"
        print(f"\r{line}\x1b[K" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
