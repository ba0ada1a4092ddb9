"""A pool of threads."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from infeed.parallel.buffer import Buffer, Closed

# How long to wait for a thread that is inside the user's code. It is a daemon, so it cannot hold the process up.
_PATIENCE = 3.0


class _Task(Future[Any]):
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
        self._tasks: Buffer[_Task] = Buffer(sys.maxsize)  # Callers bound it.
        self._threads: list[threading.Thread] = []

    def submit(self, task: Callable[[], Any]) -> _Task:
        pending = _Task(task)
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
