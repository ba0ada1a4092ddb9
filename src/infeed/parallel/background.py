"""Running an iterator ahead of its consumer."""

from collections.abc import Generator
from contextlib import closing, suppress
from typing import Generic, TypeVar

from infeed.parallel.buffer import Buffer, Closed
from infeed.parallel.threads import Threads

T = TypeVar("T")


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
