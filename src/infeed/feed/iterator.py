"""One pass over the rest of an epoch."""

import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from infeed.feed.background import Background
from infeed.feed.course import Course
from infeed.feed.items import Chunk, ItemMaker, Stretch
from infeed.feed.reading import Unreadable
from infeed.feed.workers import Workers


def _chunks(
    maker: ItemMaker, stretches: Iterator[Stretch], workers: Workers, ids: bool
) -> Generator[Chunk, None, None]:
    for stretch in stretches:
        yield from maker.chunks(stretch, workers, ids)


def _stop(workers: Workers, background: Background[Chunk]) -> None:
    workers.close()
    background.close()


class Pass(Iterator[Any]):
    """Starts its threads at the first item, and stops them at the last, on an error, or when it is dropped.

    It is not a generator, because one that has raised reports the end of its data if asked again. This tries again.
    """

    def __init__(
        self,
        course: Course,
        maker: ItemMaker,
        prefetch: int,
        with_ids: bool,
        errors: list[Unreadable],
        begin: Callable[["Pass"], Workers],
    ) -> None:
        self._course, self._maker, self._prefetch, self._with_ids = course, maker, prefetch, with_ids
        self._errors, self._begin, self._receive = errors, begin, maker.placement.receive
        self._running: tuple[Background[Chunk], Callable[[], object]] | None = None
        self._chunk: Chunk | None = None
        self._index = self._epoch = 0
        self._finished, self._refusal = False, ""

    def __next__(self) -> Any:
        chunk, index = self._chunk, self._index
        if chunk is None or index == len(chunk.items):
            chunk, index = self._next_chunk(), 0
        item = self._receive(chunk.items[index])
        chunk.items[index], self._index = None, index + 1
        self._course.handed_out(chunk.stretch, chunk.first + index + 1)
        if self._course.epoch != self._epoch:
            self._finish()
        return item if chunk.ids is None else (chunk.ids[index], item)

    def _next_chunk(self) -> Chunk:
        if self._finished:
            raise StopIteration
        if self._refusal:
            raise RuntimeError(f"This iterator cannot go on, because {self._refusal}. Iterate over the loader anew.")
        try:
            chunk = (self._running or self._start())[0].next()
            for unreadable in chunk.unreadable if chunk else ():
                warnings.warn(f"Example {unreadable.id} became filler: {unreadable.error}", stacklevel=3)
                self._errors.append(unreadable)
        except BaseException:
            self.pause()
            raise
        if chunk is None:  # A stream may turn out to be over only after its last item.
            self._course.start(self._epoch + 1)
            self._finish()
            raise StopIteration
        self._chunk, self._index = chunk, 0
        return chunk

    def _start(self) -> tuple[Background[Chunk], Callable[[], object]]:
        workers = self._begin(self)
        stretches, self._epoch = self._course.ahead(workers.check), self._course.epoch
        background = Background(_chunks(self._maker, stretches, workers, self._with_ids), self._prefetch)
        self._running = background, weakref.finalize(self, _stop, workers, background)
        return self._running

    def pause(self) -> None:
        """Stop the threads and forget what they have made. The next item starts them again."""
        running, self._running, self._chunk = self._running, None, None
        if running:
            running[1]()

    def _finish(self) -> None:
        self._finished = True
        self.pause()

    def close(self, reason: str = "it was closed") -> None:
        """Stop the threads. The loader keeps its place."""
        self._refusal = reason
        self.pause()
