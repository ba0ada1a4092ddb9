"""Doing a Reading's work, or other tasks, in parallel, with results in the order asked for."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import Any, TypeAlias, TypeVar

from infeed.feed.background import PATIENCE, start_thread
from infeed.feed.buffer import Buffer, Closed
from infeed.feed.reading import Reading, Request, Unreadable
from infeed.feed.worker_process import WorkerProcess, pickled
from infeed.sources.from_python import Record

T = TypeVar("T")
Results: TypeAlias = list[Record | Unreadable]
Do: TypeAlias = Callable[[list[Request]], Results]

_QUEUED = 4  # tasks that `together` has begun or lined up


def _settle(future: Future[T], task: Callable[[], T]) -> Future[T]:
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
    return future


class Workers:
    """`count` threads, each of which does the work itself or hands it to its own process. With none, the caller does.

    The threads are daemons, unlike those of a ThreadPoolExecutor, so a read that hangs cannot block Ctrl-C.
    """

    def __init__(self, reading: Reading, count: int, processes: bool) -> None:
        self._reading, self.count = reading, count
        self._tasks: Buffer[tuple[Callable[[Do], Any], Future[Any]]] = Buffer(sys.maxsize)  # Callers bound it.
        work = pickled(reading) if processes and count else None
        self._processes = [WorkerProcess(work) for _ in range(count)] if work else []
        self._threads = [start_thread(self._serve, self._processes[i] if work else self.do) for i in range(count)]

    def check(self) -> None:
        if self._tasks.closed:
            raise Closed("The loader was closed.")

    def do(self, requests: list[Request]) -> Results:
        """The work, on this thread."""
        results = []
        for request in requests:
            self.check()
            results.append(self._reading(request))
        return results

    def _serve(self, do: Do) -> None:
        with suppress(Closed):
            while True:
                task, future = self._tasks.get()
                if future.set_running_or_notify_cancel():
                    _settle(future, partial(task, do))
        if isinstance(do, WorkerProcess):
            do.close()

    def _submit(self, task: Callable[[Do], T]) -> Future[T]:
        """Have a worker call `task` with its own way to do the work."""
        future: Future[T] = Future()
        self._tasks.put((task, future))
        return future

    def _submit_all(self, requests: list[Request]) -> list[Future[Results]]:
        size = max(1, len(requests) // (2 * self.count))
        parts = (requests[first : first + size] for first in range(0, len(requests), size))
        return [self._submit(methodcaller("__call__", part)) for part in parts]

    def in_order(self, jobs: Iterable[tuple[T, list[Request]]]) -> Iterator[tuple[T, Results]]:
        """The results of each job's requests. Later jobs are started as far as it takes to keep all workers busy."""
        if not self.count:
            yield from ((job, self.do(requests)) for job, requests in jobs)
            return
        jobs = iter(jobs)
        started: deque[tuple[T, list[Future[Results]]]] = deque()
        while True:
            while sum(len(futures) or 1 for _, futures in list(started)[1:]) < 2 * self.count:
                if (following := next(jobs, None)) is None:
                    break
                started.append((following[0], self._submit_all(following[1])))
            if not started:
                return
            job, futures = started.popleft()
            yield job, [result for future in futures for result in future.result()]

    def together(self, tasks: Iterator[Callable[[], T]]) -> Iterator[T]:
        """The results of `tasks`, in order. Rather than wait for one, this thread takes on the first not yet begun."""
        if not self.count:
            yield from (task() for task in tasks)
            return

        def unless_closed(task: Callable[[], T], _: Do) -> T:
            self.check()
            return task()

        queue: list[tuple[Callable[[], T], Future[T]]] = []
        while True:
            for task in islice(tasks, _QUEUED - len(queue)):
                queue.append((task, self._submit(partial(unless_closed, task))))
            if not queue:
                return
            for place, (task, future) in enumerate(queue):
                if not queue[0][1].done() and future.cancel():
                    queue[place] = task, _settle(Future(), task)
            yield queue.pop(0)[1].result()

    def close(self) -> None:
        self._tasks.close()
        for process in self._processes:
            process.kill()
        deadline = time.monotonic() + PATIENCE
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
