"""Running an iterator ahead of its consumer."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Generic, TypeVar

from infeed.feed.buffer import Buffer, Closed

T = TypeVar("T")

# How long to wait for a thread that is inside the user's code. It is a daemon, so it cannot hold the process up.
PATIENCE = 3.0


def start_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="infeed", daemon=True)
    thread.start()
    return thread


class Background(Generic[T]):
    """Keeps up to `depth` of `values` ready. With a depth of 0 they are made on demand, with no thread."""

    def __init__(self, values: Generator[T, None, None], depth: int) -> None:
        self._values = values
        self._buffer: Buffer[T | BaseException | None] = Buffer(depth)
        self._thread = start_thread(self._produce) if depth else None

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
        value = self._buffer.get() if self._thread else next(self._values, None)
        if isinstance(value, BaseException):
            raise value
        return value

    def close(self) -> None:
        self._buffer.close()
        if self._thread is None:
            self._values.close()
        elif self._thread is not threading.current_thread():  # The garbage collector may call this on any thread.
            self._thread.join(PATIENCE)
