"""Having a window's items built, in order: on the caller's thread, on threads, or in processes that last."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from infeed.feed.builder import BatchBuilder, Bundle, Order, Schedule, Tracking
from infeed.feed.sample import Sample
from infeed.feed.stretches import Stretch
from infeed.parallel.ordered import Pending, in_order
from infeed.parallel.processes import Processes, Shared
from infeed.parallel.threads import Threads
from infeed.sources.source import Source
from infeed.sources.stored import Originals

# The most in a bundle. With more pieces, their addresses would not stay in the cache.
_BYTES, _ITEMS, _PIECES = 8 << 20, 256, 1 << 15
_LARGE_ITEM = 1 << 19  # bytes, from which a bundle may have twice as many, so as to hold several
# Of examples read one by one, which are all held until their bundle is collated, and should stay in the cache.
_READ_PIECES, _READ_BYTES = 256, 2 << 20
_GROWTH = 16  # from one bundle to the next, since a few items may not be typical
_GATHERED_AHEAD = 4  # bundles
_PER_PART = 4  # worker threads for each part that an item's examples are read in


class Workers:
    """Items are built in bundles, which share the cost of Python and of handing them over."""

    def __init__(self, builder: BatchBuilder, count: int, processes: bool, background: bool) -> None:
        self.builder, self._count, self._background = builder, count, background
        self._wants_processes = processes
        self._processes: Processes | None = None
        self._sent: tuple[Source, Shared, Shared] | None = None
        self._sample: Sample | None = None
        self._size = 1  # the items in the next bundle, going by the latest

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_processes": None, "_sent": None}

    def threads(self, is_complete: bool) -> Threads:
        """For one pass over data whose fields are all in columns, or not."""
        self._sent = None
        gathers = is_complete and not (self.builder.reader.raw or self.builder.reader.transform)
        # The Python work of gathering holds the GIL. Its copying does not, so two threads can take turns at each.
        return Threads(int(self._background) if gathers else 0 if self._wants_processes else self._count)

    def bundles(self, stretch: Stretch, threads: Threads, tracking: Tracking) -> Generator[Bundle, None, None]:
        """Ends with the stretch, or with a bundle that has an error."""
        first = stretch.first
        while first < stretch.end:
            for bundle in self._built(stretch._replace(first=first), threads, Order(0, 0, tracking)):
                self._sample = self._sample or bundle.sample
                if bundle.sample not in (None, self._sample):  # It was begun before the first had settled the fields.
                    break
                self._size_like(bundle, is_read=not self.builder.gathers(stretch.window.content.source))
                first += len(bundle.items)
                yield bundle
                if bundle.error:
                    return

    def _built(self, stretch: Stretch, threads: Threads, order: Order) -> Iterator[Bundle]:
        window, builder = stretch.window, self.builder
        source, schedule = (
            window.content.source,
            _schedule(stretch),
        )
        arguments: tuple[Any, ...] = builder, source, schedule
        submit: Callable[[Any], Pending] = threads.submit
        ahead, in_bundles, helps = 1, self._background, builder.gathers(source)
        if helps:
            ahead, in_bundles, order = (
                _GATHERED_AHEAD if threads.count else 1,
                True,
                order._replace(check=threads.check),
            )
        elif self._wants_processes:
            submit, arguments = self._in_processes(source, schedule, threads.check)
            ahead, in_bundles = 2 * self._count, True
        elif threads.count:  # An item's examples are shared out, so that many threads need not hold many items.
            layout = schedule.layout
            in_item = len(layout.order) * len(builder.rank_slice.own) // len(layout.firsts)
            parts = max(1, min(-(-threads.count // _PER_PART), in_item))
            order = order._replace(
                check=threads.check, parts=parts, run=partial(in_order, submit, ahead=parts, helps=True)
            )
            ahead, in_bundles = 2 * threads.count // parts, False
        else:
            order = order._replace(check=threads.check)

        def tasks() -> Iterator["partial[Bundle]"]:
            first, end = stretch.first, stretch.first + 1  # The first item comes soon, as it comes alone.
            while first < stretch.end:
                each: Any = (*arguments, order._replace(first=first, end=end, sample=self._sample))
                yield partial(BatchBuilder.build, *each)
                size = self._size if in_bundles else 1
                if not helps:
                    size = min(size, 1 + (end - stretch.first) // 4, 1 + (stretch.end - end) // ahead)
                first, end = end, min(stretch.end, end + size)

        orders = tasks()
        if helps and self._size == 1:  # Measure one item before lining up more.
            yield next(orders)()
        yield from in_order(submit, orders, ahead, helps)

    def _size_like(self, bundle: Bundle, is_read: bool) -> None:
        if not (items := bundle.items):
            return
        size = max(sum(getattr(array, "nbytes", 0) for array in _values(items[i])) for i in (0, -1))
        room = _BYTES * (2 if size >= _LARGE_ITEM else 1)
        fitting = min(room // max(1, size), _PIECES * len(items) // max(1, bundle.pieces))
        if is_read:
            fitting = min(fitting, _READ_BYTES // max(1, size), _READ_PIECES * len(items) // max(1, bundle.pieces))
        self._size = max(1, min(fitting, _ITEMS, max(self._size, _GROWTH * len(items))))

    def _in_processes(
        self, source: Source, schedule: Schedule, check: Callable[[], None]
    ) -> tuple[Any, tuple[Any, ...]]:
        """How to submit tasks, and what stands for their first arguments. Those that have changed are sent anew."""
        if self._processes is None or not self._processes.is_open:
            self._processes = Processes(self._count)
        builder, sent = self.builder, self._sent
        if sent is None or sent[0] is not source:
            builder = replace(builder, reader=replace(builder.reader, in_process=True))
            try:
                shared = Shared(builder), Shared(source, without=None if builder.reader.raw else Originals)
            except Exception as error:
                raise TypeError(
                    f"The data, the transform or the collate cannot be sent to a worker process ({error}). Open files "
                    "and connections inside the function that uses them, or use threads: processes=False."
                ) from error
            sent = self._sent = source, *shared
        return partial(self._processes.submit, check=check), (*sent[1:], Shared(schedule))

    def blanks(self, stretch: Stretch, shapes: list[tuple[int, ...]]) -> list[dict[str, Any]]:
        """For each shard shape, an item that is all filler."""
        window, bundle = stretch.window, Bundle(0, self._sample)
        schedule = _schedule(stretch)
        items = [self.builder.blank(window.content.source, schedule, shape, bundle) for shape in shapes]
        self._sample = bundle.sample
        return items

    def one(self, stretch: Stretch, shard: int) -> Any:
        """The item that has this shard of the window, built here. A process with one shard an item gets just that."""
        builder, window = self.builder, stretch.window
        item, place = divmod(shard, builder.rank_slice.width)
        if len(builder.rank_slice.own) == 1:
            builder = replace(builder, rank_slice=replace(builder.rank_slice, own=(place,)))
        bundle = builder.build(window.content.source, _schedule(stretch), Order(item, item + 1, sample=self._sample))
        if bundle.error:
            raise bundle.error
        return bundle.items[0]

    def close(self) -> None:
        """End the processes. The next pass starts others."""
        processes, self._processes, self._sent = self._processes, None, None
        if processes:
            processes.close()


def _schedule(stretch: Stretch) -> Schedule:
    content = stretch.window.content
    return Schedule(stretch.plan.layout, stretch.window.epoch, content.ids, content.passes)


def _values(item: Any) -> Any:
    return item.values() if isinstance(item, dict) else item if isinstance(item, tuple) else [item]
