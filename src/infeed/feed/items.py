"""Making this process's items from a plan and a source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.collate.base import Collate, Item
from infeed.collate.block import Block, Steps
from infeed.feed.placement import Placement
from infeed.feed.reading import Reading, Request, Transform, Unreadable
from infeed.feed.shards import Share
from infeed.feed.workers import Results, Workers
from infeed.planning.layout import Placed
from infeed.planning.plan import Plan
from infeed.sources.from_python import Record, is_untyped, table_from_records
from infeed.sources.source import Source, Stored
from infeed.sources.table import Table

# The most in a chunk made from stored data. With more pieces, their addresses would not stay in the cache.
_CHUNK_BYTES, _CHUNK_ITEMS, _CHUNK_PIECES = 8 << 20, 256, 1 << 15
_LARGE_ITEM = 1 << 19  # bytes, from which a chunk may have twice as many, so as to hold several
_GROWTH = 16  # from one chunk to the next, since a few items may not be typical
_PROBES = 256  # examples looked at for the types of the fields, if those at hand do not show them


@dataclass(frozen=True)
class Stretch:
    """Items `first` up to `end` of one plan: an epoch, or a window of a stream."""

    source: Source
    plan: Plan
    epoch: int
    first: int
    end: int
    ids: Ints | None = None  # what the user calls each example of the source, if not its index

    def named(self, examples: Ints) -> Ints:
        return examples if self.ids is None else self.ids[examples]


@dataclass(slots=True)
class Chunk:
    """Consecutive items, on their way to the device."""

    stretch: Stretch
    first: int
    items: list[Any]
    ids: list[Array] | None
    unreadable: list[Unreadable]  # only a chunk of one item has any


@dataclass
class ItemMaker:
    share: Share
    stack: bool
    collate: Collate
    placement: Placement
    transform: Transform | None
    seed: int
    as_filler: bool
    _sample: Table | None = field(default=None, init=False)  # fixes the fields of the examples read one by one
    _chunk_items: int = field(default=1, init=False)  # for the next chunk of stored data, going by the latest

    def workers(self, source: Source | None, count: int, processes: bool, background: bool) -> Workers:
        """`source` is None for a stream, whose examples are read already."""
        read = source._read if source and not isinstance(source, Stored) else None
        if not (read or self.transform):  # There is nothing to read, but a second thread can share the gathering.
            count, processes = int(background), False
        return Workers(Reading(read, self.transform, self.seed, self.as_filler), count, processes)

    def _stored(self, stretch: Stretch) -> Stored | None:
        """The source, if kernels can gather from it as it is."""
        return stretch.source if isinstance(stretch.source, Stored) and self.transform is None else None

    def chunks(self, stretch: Stretch, workers: Workers, with_ids: bool) -> Iterator[Chunk]:
        stored = self._stored(stretch)
        made = self._gather(stretch, stored, workers, with_ids) if stored else self._read(stretch, workers, with_ids)
        for chunk in made:  # Only now, so that those still waiting for their turn take no room on the device.
            chunk.items = list(map(self.placement.send, chunk.items))
            yield chunk

    def _gather(self, stretch: Stretch, source: Stored, workers: Workers, with_ids: bool) -> Iterator[Chunk]:
        """The Python work for a chunk holds the GIL. Its copying does not, so two threads can take turns at each."""

        def make(first: int, end: int) -> Chunk:
            placed = self._take(stretch, first, end)
            block = self._block(stretch, first, placed, source._table_for(placed.ids), placed.ids)
            chunk = self._chunk(stretch, first, block, with_ids, [])
            self._size_chunks_like(chunk.items, len(placed.ids))
            return chunk

        def each_task() -> Iterator[Callable[[], Chunk]]:
            first, end = stretch.first, stretch.first + 1  # The first item comes soon, as it comes alone.
            while first < stretch.end:
                yield partial(make, first, end)
                first, end = end, min(stretch.end, end + self._chunk_items)

        tasks = each_task()
        if self._chunk_items == 1:  # Measure one item before lining up more.
            yield from (task() for task in islice(tasks, 1))
        yield from workers.together(tasks)

    def _size_chunks_like(self, items: list[Item], pieces: int) -> None:
        size = max(sum(getattr(array, "nbytes", 0) for array in items[i].values()) for i in (0, -1))
        room = _CHUNK_BYTES * (2 if size >= _LARGE_ITEM else 1)
        fitting = min(room // max(1, size), _CHUNK_PIECES * len(items) // max(1, pieces))
        self._chunk_items = max(1, min(fitting, _CHUNK_ITEMS, max(self._chunk_items, _GROWTH * len(items))))

    def _read(self, stretch: Stretch, workers: Workers, with_ids: bool) -> Iterator[Chunk]:
        taken = ((item, self._take(stretch, item, item + 1)) for item in range(stretch.first, stretch.end))
        for (item, placed), results in workers.in_order((job, self._requests(stretch, job[1].ids)) for job in taken):
            unreadable = [result for result in results if isinstance(result, Unreadable)]
            if unreadable:
                placed = placed.only(np.array([not isinstance(result, Unreadable) for result in results]))
            table = self._table(stretch, placed.ids, _records(results), workers)
            block = self._block(stretch, item, placed, table, np.arange(len(table)))
            yield self._chunk(stretch, item, block, with_ids, unreadable)

    def _chunk(self, stretch: Stretch, first: int, block: Block, with_ids: bool, unreadable: list[Unreadable]) -> Chunk:
        items = self._items(block)
        ids = block.split(block.each(stretch.named(block.placed.ids), -1), ()) if with_ids else None
        ids = [self._stacked(array) for array in ids] if ids and self.stack else ids
        return Chunk(stretch, first, items, ids, unreadable)

    def blank(self, stretch: Stretch, shape: tuple[int, ...], workers: Workers) -> Item:
        """An item of this shard shape that is all filler."""
        placed = self._take(stretch, 0, 1)
        placed = placed.only(np.zeros(len(placed.ids), bool))
        placed = replace(placed, shapes=np.tile(shape, (len(placed.counts), 1)))
        stored = self._stored(stretch)
        table = stored._table_for(placed.ids) if stored else self._table(stretch, placed.ids, [], workers)
        return self._items(self._block(stretch, 0, placed, table, placed.ids))[0]

    def _take(self, stretch: Stretch, first: int, end: int) -> Placed:
        return stretch.plan._layout.take(self.share.shards(first, end))

    def _requests(self, stretch: Stretch, examples: Ints) -> list[Request]:
        stored, names = isinstance(stretch.source, Stored), stretch.named(examples).tolist()
        return [
            Request(stretch.epoch, name, stretch.source._read(example) if stored else None)
            for name, example in zip(names, examples.tolist(), strict=True)
        ]

    def _table(self, stretch: Stretch, examples: Ints, records: list[Record], workers: Workers) -> Table:
        names, dimensions = stretch.named(examples).tolist(), stretch.source._dimensions
        if self._sample is None:
            sample, sample_names = list(records), list(names)
            for example in range(min(len(stretch.source), _PROBES)):
                if sample and not any(all(is_untyped(record.get(key)) for record in sample) for key in sample[0]):
                    break
                request = self._requests(stretch, np.array([example]))
                for record in _records(workers.do(request)):
                    sample.append(record)
                    sample_names.append(request[0].id)
            if not sample:
                raise ValueError('No example could be read, so the fields are unknown. on_error="raise" shows why.')
            self._sample = table_from_records(sample, dimensions, place=lambda i: f"Example {sample_names[i]}")
        dimensions = replace(dimensions, names=self._sample.dims)
        return table_from_records(records, dimensions, place=lambda i: f"Example {names[i]}", like=self._sample.fields)

    def _block(self, stretch: Stretch, first: int, placed: Placed, table: Table, index: Ints) -> Block:
        share, plan = self.share, stretch.plan
        steps = np.arange(first, first + len(placed.counts) // len(share.own)) // share.accumulation
        shards = np.s_[steps[0] * share.count : (steps[-1] + 1) * share.count]
        whole_steps = Steps(steps - steps[0], share.count, lambda: plan._layout.take(np.r_[shards]))
        return Block(placed, len(share.own), stretch.source, table, index, whole_steps, plan._layout.pieces.oversized)

    def _items(self, block: Block) -> list[Item]:
        items = self.collate._collate(block)
        return [{key: self._stacked(value) for key, value in item.items()} for item in items] if self.stack else items

    def _stacked(self, value: Any) -> Any:
        devices = len(self.share.own)
        if not isinstance(value, np.ndarray | np.generic):
            return value
        value = np.asarray(value)
        return (
            value.reshape(devices, value.shape[0] // devices, *value.shape[1:])
            if value.ndim
            else np.full(devices, value)
        )


def _records(results: Results) -> list[Record]:
    return [result for result in results if not isinstance(result, Unreadable)]
