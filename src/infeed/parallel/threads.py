"""Threads: a pool of them, an iterator that runs ahead on one, and the bounded buffer between them."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, Generic, TypeAlias, TypeVar

T = TypeVar("T")

Check: TypeAlias = Callable[[], None]  # Long work calls it now and then. It raises Closed to cancel that work.

# Seconds to wait for a thread that is inside the user's code. It is a daemon, so it cannot hold the process up.
_PATIENCE = 3.0


class Closed(RuntimeError):
    """The buffer was closed, so what was waited for will never happen."""


def never_cancel() -> None:
    """A `Check` for work that nothing cancels."""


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


class ThreadTask(Future[Any]):
    """Work that is done once, by the first thread that calls `run`."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self._unclaimed = [work]

    def run(self) -> None:
        try:
            work = self._unclaimed.pop()
        except IndexError:
            return
        try:
            self.set_result(work())
        except BaseException as error:
            self.set_exception(error)
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise


class Threads:
    """`count` threads, started by the first task. With none, a task is done as it is submitted.

    They are daemons, unlike those of a ThreadPoolExecutor, so a read that hangs cannot block Ctrl-C.
    """

    def __init__(self, count: int, name: str = "infeed") -> None:
        self.count, self._name = count, name
        self._tasks: Buffer[ThreadTask] = Buffer(sys.maxsize)  # The callers limit how many tasks are under way.
        self._threads: list[threading.Thread] = []

    def submit(self, task: Callable[[], Any]) -> ThreadTask:
        pending = ThreadTask(task)
        if not self.count:
            pending.run()
            return pending
        while len(self._threads) < self.count:
            self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
            self._threads[-1].start()
        self._tasks.put(pending)
        return pending

    def check(self) -> None:
        """For long tasks: raises Closed once nobody waits for them."""
        if self._tasks.closed:
            raise Closed("The work was stopped.")

    def _serve(self) -> None:
        with suppress(Closed):
            while True:
                self._tasks.get().run()

    def stop(self) -> None:
        """Take no more tasks, and make `check` raise."""
        self._tasks.close()

    def close(self) -> None:
        self.stop()
        deadline = time.monotonic() + _PATIENCE
        for thread in self._threads:
            # The garbage collector may call this on any thread.
            if thread is not threading.current_thread() and thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))


class Background(Generic[T]):
    """Keeps up to `depth` of `values` ready, from the first `next` on. With a depth of 0 there is no thread."""

    def __init__(self, values: Generator[T, None, None], depth: int) -> None:
        self._values, self._thread, self._begun = values, Threads(min(1, depth)), False
        self._buffer: Buffer[T | BaseException | None] = Buffer(depth)

    def _produce(self) -> None:
        with suppress(Closed):
            try:
                with closing(self._values):
                    for value in self._values:
                        self._buffer.put(value)
            except BaseException as error:
                self._buffer.put(error)
            else:
                self._buffer.put(None)

    def next(self) -> T | None:
        """The next value, or None at the end. Raises what making it raised."""
        if not self._thread.count:
            return next(self._values, None)
        if not self._begun:
            self._begun = True
            self._thread.submit(self._produce)
        if isinstance(value := self._buffer.get(), BaseException):
            raise value
        return value

    def close(self) -> None:
        self._buffer.close()
        self._thread.close()
        if not self._begun:
            self._values.close()
