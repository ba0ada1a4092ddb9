"""One pass over the rest of an epoch."""

import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from infeed.feed.builder import Bundle, Tracking
from infeed.feed.device import Device
from infeed.feed.position import Position
from infeed.feed.reading import Unreadable
from infeed.feed.stretches import Stretch
from infeed.feed.workers import Workers
from infeed.parallel.background import Background
from infeed.parallel.threads import Threads


def _sent(
    stretches: Iterator[Stretch], workers: Workers, threads: Threads, device: Device, tracking: Tracking
) -> Generator[tuple[Stretch, Bundle], None, None]:
    for stretch in stretches:
        for bundle in workers.bundles(stretch, threads, tracking):
            # Only now, so that those still waiting for their turn take no room on the device.
            bundle.items = list(map(device.send, bundle.items))
            error, bundle.error = bundle.error, None
            if bundle.items:
                yield stretch, bundle
            if error:
                raise error


class _Running:
    def __init__(self, owner: object, threads: Threads, background: Background[tuple[Stretch, Bundle]]) -> None:
        self._threads, self.background, self._process = threads, background, os.getpid()
        self.finalizer = weakref.finalize(owner, self.stop)

    @property
    def is_here(self) -> bool:
        """A fork has none of the threads, and may have their locks as they were held."""
        return os.getpid() == self._process

    def stop(self) -> None:
        """May be called again, if it was interrupted."""
        if self.is_here:
            self._threads.stop()
            self.background.close()
            self._threads.close()
        self.finalizer.detach()


class Pass(Iterator[Any]):
    """Starts its threads at the first item, and stops them at the last, on an error, or when it is dropped.

    It is not a generator, because one that has raised reports the end of its data if asked again. This tries again.
    """

    def __init__(
        self,
        position: Position,
        workers: Workers,
        device: Device,
        prefetch: int,
        tracking: Tracking,
        errors: list[Unreadable],
        begin: Callable[["Pass"], Threads],
    ) -> None:
        self._position, self._workers, self._device, self._prefetch = position, workers, device, prefetch
        self._tracking, self._errors, self._begin = tracking, errors, begin
        self._running: _Running | None = None
        self._held: tuple[Stretch, Bundle] | None = None
        self._index = self._epoch = 0
        self._finished, self._refusal = False, ""

    def __next__(self) -> Any:
        position = self._position
        before, errors = position.point, len(self._errors)
        try:
            held, index = self._held, self._index
            if held is None or index == len(held[1].items):
                held, index = self._next_bundle(), 0
            stretch, bundle = held
            item = self._device.receive(bundle.items[index])
            for unreadable in bundle.unreadable.get(index, ()) if bundle.unreadable else ():
                warnings.warn(f"Example {unreadable.id} became filler: {unreadable.error}", stacklevel=2)
                self._errors.append(unreadable)
            bundle.items[index], self._index = None, index + 1
            position.handed_out(stretch, bundle.first + index + 1)
            if position.point.supplier.epoch != self._epoch:
                self._finish()
            return (bundle.tracks[index], item) if self._tracking else item
        except StopIteration:
            raise
        except BaseException:  # Such as Ctrl-C, at any line above. The caller has not got the item.
            if not self._refusal:
                position.point, self._finished = before, False
                del self._errors[errors:]
                self.pause()
                self._workers.close()
            raise

    def _next_bundle(self) -> tuple[Stretch, Bundle]:
        if self._finished:
            raise StopIteration
        if self._refusal:
            raise RuntimeError(f"This iterator cannot go on, because {self._refusal}. Iterate over the loader anew.")
        if self._running is None or not self._running.is_here:
            self._start()
        assert self._running is not None
        if (
            held := self._running.background.next()
        ) is None:  # A stream may turn out to be over only after its last item.
            self._position.start(self._epoch + 1)
            self._finish()
            raise StopIteration
        self._held, self._index = held, 0
        return held

    def _start(self) -> None:
        threads = self._begin(self)
        stretches, self._epoch = self._position.ahead(threads.check), self._position.epoch
        device = self._device.for_pass()
        background = Background(_sent(stretches, self._workers, threads, device, self._tracking), self._prefetch)
        self._running = _Running(self, threads, background)

    def pause(self) -> None:
        """Stop the threads and forget what they have made. The next item starts them again."""
        self._held = None
        if self._running:
            self._running.stop()
        self._running = None

    def _finish(self) -> None:
        self._finished = True
        self.pause()

    def close(self, reason: str = "it was closed") -> None:
        """Stop the threads. The loader keeps its place."""
        self._refusal = reason
        self.pause()
