"""A bounded FIFO for each shard, with puts and takes that span several and lose nothing when they fail."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from infeed.parallel.buffer import Buffer


def _countdown(timeout: float | None) -> Callable[[], float | None]:
    """A function that tells how much of `timeout` is left."""
    start = time.monotonic()
    return lambda: None if timeout is None else max(0.0, round(timeout - (time.monotonic() - start), 3))


class Lanes:
    """`count` FIFOs of `capacity` values.

    A put first books a place in each of its lanes, and only then makes the values. So a time-out leaves the
    lanes in step with each other, and a waiting producer holds no device memory.
    """

    def __init__(self, count: int, capacity: int) -> None:
        self._values: list[Buffer[Any]] = [Buffer(capacity) for _ in range(count)]
        self._booked: list[Buffer[None]] = [Buffer(capacity) for _ in range(count)]
        self._putting = threading.Lock()
        self._taking = [threading.Lock() for _ in range(count)]
        self._taken: dict[int, list[Any]] = defaultdict(list)  # by a take that has yet to get the rest

    def put(self, makers: Mapping[int, Callable[[], Any]], timeout: float | None) -> None:
        """Add what each function makes to its lane: all of them, or none. Lanes come in ascending order."""
        left = _countdown(timeout)
        with ExitStack() as undo:
            for lane in makers:
                self._booked[lane].put(None, left())
                undo.callback(self._booked[lane].get)
            values = {lane: make() for lane, make in makers.items()}
            with self._putting:
                for lane, value in values.items():
                    self._values[lane].put(value)
            undo.pop_all()

    def take(self, lanes: list[int], timeout: float | None) -> list[Any]:
        """The oldest value of each of `lanes`. After a time-out, the same call goes on where this one stopped."""
        left, turn = _countdown(timeout), self._taking[lanes[0]]
        if not turn.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            raise TimeoutError(f"The queue gave nothing for {timeout} s. Is anything feeding it?")
        try:
            taken = self._taken[lanes[0]]
            for lane in lanes[len(taken) :]:
                taken.append(self._values[lane].get(left()))
                self._booked[lane].get()
            return self._taken.pop(lanes[0])
        finally:
            turn.release()

    def close(self) -> None:
        with self._putting:
            for buffer in (*self._booked, *self._values):
                buffer.close()
