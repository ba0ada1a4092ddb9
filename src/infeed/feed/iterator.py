"""Iterating over the rest of an epoch, by batches or by steps, while threads work ahead."""

import os
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, TypeAlias

from infeed.feed.builder import BuiltBatches, Tracking
from infeed.feed.device import Device
from infeed.feed.position import Position
from infeed.feed.reading import FailedExample
from infeed.feed.stats import Stats
from infeed.feed.window import BatchRange, Ranges
from infeed.feed.workers import Workers
from infeed.parallel.threads import Background, Threads
from infeed.sources.mixture import example_name

FinishStep: TypeAlias = Callable[[list[Any]], list[Any]] | None  # from the batches of a step to those to hand out


def _planned_ahead(ranges: Iterator[BatchRange]) -> Ranges:
    """While one stretch is in use, another thread plans the next, and starts to fetch this rank's examples of it."""

    def following() -> BatchRange | None:
        if (batches := next(ranges, None)) and (source := batches.data.source).schema.remote:
            layout = batches.stretch.layout
            pieces = layout.held_by(batches.part.shards(batches.first, batches.end))
            source.columns_of(layout.pieces.origins(pieces)[0]).prefetch()
        return batches

    with closing(Threads(1)) as thread:
        batches = following()
        while batches:
            coming = None if batches.ends_epoch else thread.submit(following)
            yield batches
            batches = coming.result() if coming else None


def _sent(
    ranges: Ranges, workers: Workers, threads: Threads, device: Device, tracking: Tracking
) -> Generator[tuple[BatchRange, BuiltBatches], None, None]:
    with closing(ranges):  # An error's traceback would keep them, and the thread that plans them.
        for batches in ranges:
            for built in workers.bundles(batches, threads, tracking):
                # Only now, so that those still waiting for their turn take no room on the device.
                built.batches = list(map(device.send, built.batches))
                error, built.error = built.error, None
                if built.batches:
                    yield batches, built
                if error:
                    raise error


class _Running:
    def __init__(
        self, owner: object, threads: Threads, background: Background[tuple[BatchRange, BuiltBatches]]
    ) -> None:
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


class BatchIterator(Iterator[Any]):
    """Starts its threads at the first batch, and stops them at the last, on an error, or when it is dropped.

    It is not a generator, because one that has raised reports the end of its data if asked again. This tries again.
    """

    def __init__(
        self,
        position: Position,
        workers: Workers,
        device: Device,
        prefetch: int,
        tracking: Tracking,
        errors: list[FailedExample],
        stats: Stats,
        begin: Callable[["BatchIterator"], Threads],
        finish_step: FinishStep = None,
    ) -> None:
        """`finish_step` is for steps of one batch."""
        self._finish_step = finish_step
        self._position, self._workers, self._device, self._prefetch = position, workers, device, prefetch
        self._tracking, self._errors, self._stats, self._begin = tracking, errors, stats, begin
        self._running: _Running | None = None
        self._in_hand: tuple[BatchRange, BuiltBatches] | None = None
        self._index = self._epoch = 0
        self._finished, self._refusal = False, ""

    def __next__(self) -> Any:
        position = self._position
        before, errors = position.point, len(self._errors)
        try:
            in_hand, index = self._in_hand, self._index
            if in_hand is None or index == len(in_hand[1].batches):
                in_hand, index = self._next_built(), 0
            batches, built = in_hand
            batch = self._device.receive(built.batches[index])
            batch = self._finish_step([batch])[0] if self._finish_step else batch
            for failed in built.failed.get(index, ()) if built.failed else ():
                name = example_name(failed.id, batches.data.names)
                warnings.warn(f"{name} became filler: {failed.error}", stacklevel=2)
                self._errors.append(failed)
            built.batches[index], self._index = None, index + 1
            position.handed_out(batches, built.first + index + 1)
            self._stats.handed_out(batches, built.first + index)
            if position.epoch != self._epoch:
                self._finish()
            return (built.tracks[index], batch) if self._tracking else batch
        except StopIteration:
            raise
        except BaseException:  # Such as Ctrl-C, at any line above. The caller has not got the batch.
            if not self._refusal:
                position.point, self._finished = before, False
                del self._errors[errors:]
                self.pause()
                self._workers.close()
            raise

    def _next_built(self) -> tuple[BatchRange, BuiltBatches]:
        if self._finished:
            raise StopIteration
        if self._refusal:
            raise RuntimeError(f"This iterator cannot go on, because {self._refusal}. Iterate over the loader anew.")
        began = time.perf_counter()
        if self._running is None or not self._running.is_here:
            self._start()
        assert self._running is not None
        in_hand = self._running.background.next()
        self._stats.waited += time.perf_counter() - began
        if in_hand is None:  # A stream may turn out to be over only after its last batch.
            self._position.finish_epoch()
            self._finish()
            raise StopIteration
        self._in_hand, self._index = in_hand, 0
        return in_hand

    def _start(self) -> None:
        threads = self._begin(self)
        ranges, self._epoch = self._position.ahead(threads.check), self._position.epoch
        if self._position.supplier.plans_ahead:
            ranges = _planned_ahead(ranges)
        device = self._device.for_pass()
        background = Background(_sent(ranges, self._workers, threads, device, self._tracking), self._prefetch)
        self._running = _Running(self, threads, background)

    def pause(self) -> None:
        """Stop the threads and forget what they have made. The next batch starts them again."""
        self._in_hand = None
        self._stats.let_go()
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


class StepIterator(Iterator[list[Any]]):
    """Gives whole steps or nothing: after an error or Ctrl-C, the position is again that of the step's start."""

    def __init__(self, batches: BatchIterator, position: Position, finish_step: FinishStep) -> None:
        self._batches, self._position, self._finish_step = batches, position, finish_step

    def __next__(self) -> list[Any]:
        step: list[Any] = []
        start = self._position.point
        try:
            while not (step and self._position.is_between_steps):
                step.append(next(self._batches))
            return self._finish_step(step) if self._finish_step else step
        except BaseException:
            if step:
                self._batches.pause()
                self._position.point = start
            raise

    def close(self) -> None:
        self._batches.close()
