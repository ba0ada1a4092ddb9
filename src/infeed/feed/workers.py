"""Having a window's batches built, in order: on the caller's thread, on threads, or in processes that last.

They are built in *bundles* of consecutive batches, which share the cost of Python and of handing them over.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from infeed.feed.builder import BatchBuilder, BuildRequest, BuiltBatches, Schedule, Tracking
from infeed.feed.window import BatchRange
from infeed.parallel.ordered import Pending, in_order
from infeed.parallel.processes import Processes, Shared
from infeed.parallel.threads import Threads
from infeed.sources.schema import Schema
from infeed.sources.source import Source
from infeed.sources.stored import Originals

# The most in a bundle. With more pieces, their addresses would not stay in the processor's cache.
_MOST_BYTES, _MOST_BATCHES, _MOST_PIECES = 8 << 20, 256, 1 << 15
_LARGE_BATCH = 1 << 18  # bytes, from which a bundle may have twice as many, so as to hold several
# The most of examples that are read one by one, which are all held until their bundle is collated.
_MOST_READ_BYTES, _MOST_READ_PIECES = 2 << 20, 1 << 10
_GROWTH = 16  # from one bundle to the next, since a few batches may not be typical
_GATHERED_AHEAD = 4  # bundles
_THREADS_A_PART = 4  # for each part that a batch's examples are read in


class _Route(NamedTuple):
    """Where the bundles of one window are built."""

    submit: Callable[[Any], Pending]
    arguments: tuple[Any, ...]  # the builder, the source and the schedule, or what stands for them there
    request: BuildRequest
    ahead: int  # bundles under way at a time
    bundles: bool  # False if each batch is built alone


class Workers:
    """`count` threads or `processes` for a Loader. With `background`, a thread of its pass asks for the batches."""

    def __init__(self, builder: BatchBuilder, count: int, processes: bool, background: bool) -> None:
        self.builder, self._count, self._background = builder, count, background
        self._wants_processes = processes
        self._processes: Processes | None = None
        self._sent: tuple[Source, Shared, Shared] | None = None  # in this pass: a source, and the builder and it
        self._schema: Schema | None = None  # of the examples that are read one by one, as the first batch settled it
        self._bundle_size = 1  # in batches, going by the latest bundle

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_processes": None, "_sent": None}

    def threads(self, is_only_copied: bool) -> Threads:
        """Begin a pass over data whose batches come straight from columns, or not. The pass closes the threads."""
        self._sent = None  # The user may have changed the dataset, the transform or the collate.
        if is_only_copied and not (self.builder.reader.raw or self.builder.reader.transform):
            # The Python work of gathering holds the GIL. Its copying does not, so two threads can take turns at each.
            return Threads(int(self._background))
        return Threads(0 if self._wants_processes else self._count)

    def bundles(self, wanted: BatchRange, threads: Threads, tracking: Tracking) -> Generator[BuiltBatches, None, None]:
        """Ends with the last batch that is `wanted`, or with a bundle that has an error."""
        if wanted.first >= wanted.end:
            return
        source, schedule = wanted.data.source, _schedule(wanted)
        decodes = bool(source.schema.text.media)  # Such batches are slow to make, and their sizes differ widely.
        gathers = self.builder.gathers(source) and not decodes
        route = self._route(source, schedule, threads, tracking, gathers)
        route = route._replace(bundles=False) if decodes else route
        first = wanted.first
        while first < wanted.end:
            for bundle in self._built(route, first, wanted.end, gathers):
                self._schema = self._schema or bundle.schema
                if bundle.schema not in (None, self._schema):  # It was begun before the first had settled the fields.
                    break
                self._size_like(bundle, gathers)
                first += len(bundle.batches)
                yield bundle
                if bundle.error:
                    return

    def _route(self, source: Source, schedule: Schedule, threads: Threads, tracking: Tracking, gathers: bool) -> _Route:
        request = BuildRequest(0, 0, tracking, check=threads.check)
        here = _Route(threads.submit, (self.builder, source, schedule), request, ahead=1, bundles=self._background)
        if gathers:
            return here._replace(ahead=_GATHERED_AHEAD if threads.count else 1, bundles=True)
        if self._wants_processes:
            if self._processes is None or not self._processes.is_open:
                self._processes = Processes(self._count)
            submit, arguments = partial(self._processes.submit, check=threads.check), self._shared(source)
            return _Route(submit, (*arguments, Shared(schedule)), BuildRequest(0, 0, tracking), 2 * self._count, True)
        if not threads.count:
            return here
        # A batch's examples are shared out among the threads, so that many threads need not hold many batches.
        layout = schedule.layout
        in_batch = len(layout.order) * len(self.builder.rank_slice.own) // len(layout.firsts)
        parts = 1 if source.schema.text.media else max(1, min(-(-threads.count // _THREADS_A_PART), in_batch))
        request = request._replace(parts=parts, run=partial(in_order, threads.submit, ahead=parts, helps=True))
        return here._replace(request=request, ahead=2 * threads.count // parts, bundles=False)

    def _shared(self, source: Source) -> tuple[Shared, Shared]:
        """The builder and `source` for the processes, pickled once in a pass."""
        if self._sent is None or self._sent[0] is not source:
            builder = replace(self.builder, reader=replace(self.builder.reader, in_process=True))
            try:
                self._sent = source, Shared(builder), Shared(source, without=None if builder.reader.raw else Originals)
            except Exception as error:
                raise TypeError(
                    f"The data, the transform or the collate cannot be sent to a worker process ({error}). Open files "
                    "and connections inside the function that uses them, or use threads: processes=False."
                ) from error
        return self._sent[1:]

    def _built(self, route: _Route, first: int, end: int, gathers: bool) -> Iterator[BuiltBatches]:
        def tasks() -> Iterator["partial[BuiltBatches]"]:
            at, size = first, 1  # The first batch comes soon, as it comes alone.
            while at < end:
                request = route.request._replace(first=at, end=min(end, at + size), schema=self._schema)
                arguments: tuple[Any, ...] = (*route.arguments, request)
                yield partial(BatchBuilder.build, *arguments)
                at, size = request.end, self._bundle_size if route.bundles else 1
                if not gathers:
                    # Reading may be slow. Small bundles at the start keep the consumer from waiting for a long one,
                    # and at the end they keep every worker busy.
                    size = min(size, 1 + (at - first) // 2, 1 + (end - at) // route.ahead)

        remaining = tasks()
        if gathers and self._bundle_size == 1:  # Measure one batch before lining up more.
            yield next(remaining)()
        yield from in_order(route.submit, remaining, route.ahead, helps=gathers)

    def _size_like(self, bundle: BuiltBatches, gathers: bool) -> None:
        if not (count := len(bundle.batches)):
            return
        size = max(1, _bytes_of(bundle.batches[0]), _bytes_of(bundle.batches[-1]))
        room, pieces = _MOST_BYTES * (2 if size >= _LARGE_BATCH else 1), _MOST_PIECES
        if not gathers:
            room, pieces = _MOST_READ_BYTES, _MOST_READ_PIECES
        fitting = min(room // size, pieces * count // max(1, bundle.pieces), _MOST_BATCHES)
        self._bundle_size = max(1, min(fitting, max(self._bundle_size, _GROWTH * count)))

    def blanks(self, wanted: BatchRange, shapes: list[tuple[int, ...]]) -> list[dict[str, Any]]:
        """For each shard shape, a batch that is all filler."""
        built = self.builder.blanks(wanted.data.source, _schedule(wanted), shapes, self._schema)
        self._schema = built.schema
        return built.batches

    def one(self, wanted: BatchRange, shard: int) -> Any:
        """The batch that has this shard of the window, built here. If a batch is one shard, it may be any rank's."""
        batch, place = divmod(shard, wanted.part.width)
        if len(wanted.part.own) == 1:
            wanted = wanted._replace(part=replace(wanted.part, own=(place,)))
        built = self.builder.build(
            wanted.data.source, _schedule(wanted), BuildRequest(batch, batch + 1, schema=self._schema)
        )
        if built.error:
            raise built.error
        return built.batches[0]

    def close(self) -> None:
        """End the processes. The next pass starts others."""
        processes, self._processes, self._sent = self._processes, None, None
        if processes:
            processes.close()


def _schedule(wanted: BatchRange) -> Schedule:
    window, data = wanted.window, wanted.data
    opens_epoch = not (window.start.has_begun or wanted.stretch.first_step)
    return Schedule(wanted.stretch.layout, wanted.part, window.epoch, data.ids, data.passes, data.names, opens_epoch)


def _bytes_of(batch: Any) -> int:
    """As far as its arrays tell."""
    total = 0
    for value in batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else [batch]:
        with suppress(RuntimeError):  # as from a sparse tensor
            total += getattr(value, "nbytes", 0)
    return total
