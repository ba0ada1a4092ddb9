"""The one bounded buffer between threads."""

import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Closed(RuntimeError):
    """The buffer was closed, so what was waited for will never happen."""


class Buffer(Generic[T]):
    """A FIFO of at most `capacity` values. Unlike `queue.Queue`, closing it wakes every waiting thread."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: deque[T] = deque()
        self._changed = threading.Condition()
        self.closed = False

    def __len__(self) -> int:
        return len(self._values)

    def put(self, value: T, timeout: float | None = None) -> None:
        """Add `value`, waiting for room. Raises Closed or TimeoutError."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.closed or len(self) < self._capacity, timeout):
                raise TimeoutError(f"The queue stayed full for {timeout} s. Is anything taking from it?")
            if self.closed:
                raise Closed("The queue is closed and takes nothing more.")
            self._values.append(value)
            self._changed.notify_all()

    def get(self, timeout: float | None = None) -> T:
        """Take the oldest value, waiting for one. Raises TimeoutError, or Closed once closed and empty."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.closed or len(self) > 0, timeout):
                raise TimeoutError(f"The queue stayed empty for {timeout} s. Is anything feeding it?")
            if not self._values:
                raise Closed("The queue is closed and empty.")
            self._changed.notify_all()
            return self._values.popleft()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
