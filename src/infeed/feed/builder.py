"""Making this process's items of a window. A pure function, which runs on any thread or in a worker process."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.random import derive
from infeed.arrays.sparse import Sparse
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batch, Collate, as_batches
from infeed.collate.block import Block
from infeed.collate.function import CollateFunction
from infeed.feed.generators import seeded
from infeed.feed.reading import ExampleReader, FailedExample, Wanted, renamed
from infeed.feed.sample import Sample, take_sample
from infeed.feed.shards import RankSlice
from infeed.feed.window import naming_by
from infeed.parallel.buffer import Closed
from infeed.parallel.worker import portable
from infeed.planning.layout import Layout, PlannedPieces
from infeed.sources.source import Source


class Schedule(NamedTuple):
    """What it takes to build a window's items, beside its source."""

    layout: Layout
    epoch: int
    ids: Ints | None  # what the user calls each example of the source, if not its index
    passes: Ints | None  # over its source, of each example, if that is not the epoch
    names: tuple[str, ...] = ()  # of a mixture's sources

    def named(self, examples: Ints) -> Ints:
        return examples if self.ids is None else self.ids[examples]

    def seeds(self, seed: int, examples: Ints) -> Ints:
        passes = [self.epoch] * len(examples) if self.passes is None else self.passes[examples].tolist()
        each = zip(passes, self.named(examples).tolist(), strict=True)
        return np.array([derive("block", seed, *one) for one in each], np.int64)


def _in_turn(reads: list[Callable[[], list[Any]]]) -> list[list[Any]]:
    return [read() for read in reads]


def _need_lengths(block: Block, what: str) -> None:
    if free := [dim for dim in block.unplanned if not block.source.schema.dimensions.length_of(dim)]:
        raise ValueError(f"{what} need a length for each unplanned dimension. State it: unplanned={{{free[0]!r}: 64}}.")


def _go_on() -> None:
    """Nothing cancels the work."""


# What comes with each item: its examples' ids, or those and the id that each token of an output belongs to.
Tracking: TypeAlias = Literal["ids", "cells"] | None


class BuildRequest(NamedTuple):
    """A request for the items from `first` up to `end`."""

    first: int
    end: int
    tracking: Tracking = None
    schema: Sample | None = None  # of the examples that are read one by one, once the first have settled it
    check: Callable[[], None] = _go_on  # raises to cancel
    parts: int = 1  # to read an item's examples in
    run: Callable[[Any], Any] = _in_turn  # does those reads, and gives their results in order
    sample: Sample | None = None  # MOVED


@dataclass(slots=True)
class BuiltBatches:
    """Consecutive items. If there is an `error`, it is that of the item after them."""

    first: int
    schema: Sample | None
    batches: list[Any] = field(default_factory=list)
    tracks: list[Any] = field(default_factory=list)  # for each item, as ordered
    failed: dict[int, list[FailedExample]] = field(default_factory=dict)  # by the place in `items`
    error: Exception | None = None
    pieces: int = 0
    seconds: float = 0.0  # that it took

    sample = property(lambda self: self.schema)  # MOVED
    items = property(lambda self: self.batches, lambda self, value: setattr(self, "batches", value))  # MOVED
    unreadable = property(lambda self: self.failed)  # MOVED


Order = BuildRequest  # MOVED
Bundle = BuiltBatches  # MOVED


@dataclass(frozen=True)
class BatchBuilder:
    rank_slice: RankSlice
    stack: bool
    collate: Collate | CollateFunction
    reader: ExampleReader
    rounds: bool  # whether the policy promises few shapes

    def gathers(self, source: Source) -> bool:
        """Whether kernels can take the items from the source's columns, with no example read on its own."""
        return source.schema.complete and not self.reader.raw and self.reader.transform is None

    def build(self, source: Source, schedule: Schedule, order: BuildRequest) -> BuiltBatches:
        order.check()
        bundle, start = BuiltBatches(order.first, order.schema or order.sample), time.perf_counter()
        try:
            if self.reader.raw:
                self._by_function(source, schedule, order, bundle)
            else:
                self._by_kernels(source, schedule, order, bundle)
        except Closed:
            raise
        except Exception as error:
            bundle.error = portable(error) if self.reader.in_process else error
        bundle.seconds = max(1e-9, time.perf_counter() - start)
        return bundle

    def _read(self, source: Source, schedule: Schedule, examples: Ints, order: BuildRequest) -> list[Any]:
        def read(some: Ints) -> list[Any]:
            listed = some.tolist()
            ids = listed if schedule.ids is None else schedule.ids[some].tolist()
            passes = None if schedule.passes is None else schedule.passes[some].tolist()
            return self.reader.read(source, Wanted(schedule.epoch, listed, ids, passes), order.check)

        if (parts := min(order.parts, len(examples))) <= 1:
            return read(examples)
        return list(chain.from_iterable(order.run([partial(read, some) for some in np.array_split(examples, parts)])))

    def _readable(self, results: list[Any], bundle: BuiltBatches, item: int) -> Array | None:
        """Which of an item's results are examples, or None if all are."""
        if not self.reader.as_filler or not (lost := [result for result in results if type(result) is FailedExample]):
            return None
        bundle.failed[item - bundle.first] = lost
        return np.array([type(result) is not FailedExample for result in results])

    def _by_function(self, source: Source, schedule: Schedule, order: BuildRequest, bundle: BuiltBatches) -> None:
        layout, function = schedule.layout, self.collate
        assert not isinstance(function, Collate)
        for item, shard in enumerate(self.rank_slice.shards(order.first, order.end).tolist(), order.first):
            examples = layout.order[layout.firsts[shard] : layout.ends[shard]]
            results, ids = self._read(source, schedule, examples, order), schedule.named(examples).astype(np.int64)
            if (kept := self._readable(results, bundle, item)) is not None:
                if not kept.any():
                    raise ValueError(
                        f"Example {results[0].id} cannot be read ({results[0].error}), nor can any other of its batch, "
                        "and a collate function cannot make a batch of filler. Mend or remove it."
                    )
                results, ids = [results[i] for i in np.flatnonzero(kept)], ids[kept]
            try:
                if self.reader.in_process:
                    key = derive("collate", self.reader.seed, schedule.epoch, *ids[[0, -1]].tolist())
                    bundle.batches.append(seeded(key, partial(function, results)))
                else:
                    bundle.batches.append(function(results))
            except Exception as error:
                told = f"The collate function failed on the examples {ids.tolist()!s:.200}"
                raise renamed(error, f"{told} with {type(error).__name__}: {error}") from error
            bundle.tracks.append((ids, None) if order.tracking == "cells" else ids)
            bundle.pieces += len(ids)

    def _by_kernels(self, source: Source, schedule: Schedule, order: BuildRequest, bundle: BuiltBatches) -> None:
        """All items in one block. If that fails, one by one, so that an error comes in its item's turn."""
        read: list[list[Any]] = []
        end, error = order.end, None
        if not self.gathers(source):
            layout, own = schedule.layout, len(self.rank_slice.own)
            shards = self.rank_slice.shards(order.first, order.end)
            examples = layout.pieces.origins(layout.held_by(shards))[0]
            ends = np.cumsum(layout.ends[shards] - layout.firsts[shards])[own - 1 :: own].tolist()
            try:
                for start, stop in zip([0, *ends], ends, strict=False):
                    read.append(self._read(source, schedule, examples[start:stop], order))
            except Exception as failure:
                end, error = order.first + len(read), failure
        try:
            if end > order.first:
                self._add(source, schedule, order._replace(end=end), read, bundle)
        except Exception:
            if end == order.first + 1:
                raise
            for at, item in enumerate(range(order.first, end)):
                self._add(source, schedule, order._replace(first=item, end=item + 1), read[at : at + 1], bundle)
        if error:
            raise error

    def _add(
        self, source: Source, schedule: Schedule, order: BuildRequest, read: list[list[Any]], bundle: BuiltBatches
    ) -> None:
        """`read` has the results for each item, unless the source's columns serve."""
        shards = self.rank_slice.shards(order.first, order.end)
        pieces, records = schedule.layout.take(shards), list(chain.from_iterable(read))
        masks = [self._readable(results, bundle, item) for item, results in enumerate(read, order.first)]
        if any(mask is not None for mask in masks):
            kept = np.array([type(record) is not FailedExample for record in records])
            pieces, records = pieces.only(kept), [records[i] for i in np.flatnonzero(kept)]
        block = self._block(source, schedule, shards, pieces, records, bundle)
        with naming_by(schedule.ids if block.is_stored else None):
            items = self._items(block)
        if order.tracking:
            bundle.tracks += self._tracks(block, schedule.named(pieces.ids), order.tracking)
        bundle.batches += items
        bundle.pieces += len(pieces.ids)

    def _tracks(self, block: Block, ids: Ints, tracking: Tracking) -> list[Any]:
        assert isinstance(self.collate, Collate)
        tracks = [block.split(block.each(ids, -1))]
        if tracking == "cells":
            tracks.append([np.append(ids, -1)[cells] for cells in self.collate.output_cells(block)])
        tracks = [list(map(self._stacked, track)) for track in tracks] if self.stack else tracks
        return list(zip(*tracks, strict=True)) if tracking == "cells" else tracks[0]

    def blanks(
        self, source: Source, schedule: Schedule, shapes: list[tuple[int, ...]], schema: Sample | None
    ) -> BuiltBatches:
        built = BuiltBatches(0, schema)
        built.batches = [self.blank(source, schedule, shape, built) for shape in shapes]
        return built

    def blank(self, source: Source, schedule: Schedule, shape: tuple[int, ...], bundle: BuiltBatches) -> Batch:
        """An item of this shard shape that is all filler."""
        shards = self.rank_slice.shards(0, 1)
        pieces = schedule.layout.take(shards)
        pieces = replace(pieces.only(np.zeros(len(pieces.ids), bool)), shapes=np.tile(shape, (len(shards), 1)))
        block = self._block(source, schedule, shards, pieces, [], bundle)
        _need_lengths(block, "Shapes that are known ahead")
        return self._items(block)[0]

    def _block(
        self,
        source: Source,
        schedule: Schedule,
        shards: Ints,
        pieces: PlannedPieces,
        records: list[Any],
        bundle: BuiltBatches,
    ) -> Block:
        assert isinstance(self.collate, Collate)
        table = None
        if not self.gathers(source):

            def probe(example: int) -> tuple[int, Any]:
                one = np.array([example])
                return int(schedule.named(one)[0]), self._read(source, schedule, one, BuildRequest(0, 0))[0]

            ids = schedule.named(pieces.ids)
            bundle.schema = bundle.schema or take_sample(source, records, ids.tolist(), probe, self.collate.apart)
            table = bundle.schema.table(records, ids)
        own, seeds = len(self.rank_slice.own), partial(schedule.seeds, self.reader.seed, pieces.ids)
        block = Block(schedule.layout, shards, own, pieces, source, table, self.rounds, seeds)
        if block.is_stored:  # Else a transform may have made or dropped any field.
            source.schema.dimensions.check_named(block.fields | dict.fromkeys(block.dims))
        if block.unplanned and self.rank_slice.same_shape and own < self.rank_slice.width:
            _need_lengths(block, "Processes that share an array")
        return block

    def _items(self, block: Block) -> list[Batch]:
        assert isinstance(self.collate, Collate)
        items = as_batches(self.collate.collate(block), len(block))
        for key, value in items[0].items() if self.stack or self.rank_slice.same_shape else ():
            if isinstance(value, Sparse):
                raise ValueError(
                    f"{key!r} is sparse, so devices cannot share it by rows. Make it dense in a transform."
                )
        return [{key: self._stacked(value) for key, value in item.items()} for item in items] if self.stack else items

    def _stacked(self, value: Any) -> Any:
        devices = len(self.rank_slice.own)
        if not isinstance(value, np.ndarray | np.generic):
            return value
        value = np.asarray(value)
        return (
            value.reshape(devices, value.shape[0] // devices, *value.shape[1:])
            if value.ndim
            else np.full(devices, value)
        )
