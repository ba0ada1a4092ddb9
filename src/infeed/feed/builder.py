"""Making this process's batches of a window. A pure function, which runs on any thread or in a worker process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.random import derive
from infeed.arrays.runs import starts_of
from infeed.arrays.sparse import Sparse
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batch, Collate, CollateFunction, as_batches
from infeed.collate.bundle import Bundle
from infeed.collate.unplanned import UnplannedLengths
from infeed.errors import BadExample, Place
from infeed.feed.generators import seeded
from infeed.feed.ranks import RankSlice
from infeed.feed.reading import ExampleReader, FailedExample, Wanted, renamed
from infeed.parallel.processes import portable
from infeed.parallel.threads import Check, Closed, never_cancel
from infeed.planning.layout import Layout, PlannedPieces
from infeed.sources.mixture import example_name
from infeed.sources.schema import Schema, conform, infer, shows_types
from infeed.sources.source import Source
from infeed.store.table import Record, Table, place_among

_FOR_TYPES = 256  # examples that are read at most to find the type of a field that the first batch leaves empty
_FOR_SHAPES = 16  # examples that must agree before shapes are promised for a list that has no stated length
_AT_ONCE = 1 << 10  # examples that a collate's check is given together

# What comes with each batch: its examples' ids, or those and the id that each token of an output belongs to.
Tracking: TypeAlias = Literal["ids", "cells"] | None


@dataclass(frozen=True)
class Schedule:
    """What it takes to build a window's batches, beside its source."""

    layout: Layout
    part: RankSlice  # this process's, of the shards that the layout has
    epoch: int
    ids: Ints | None  # what the user calls each example of the source, if not its index
    passes: Ints | None  # over its source, of each example, if that is not the epoch
    names: tuple[str, ...] = ()  # of a mixture's sources
    opens_epoch: bool = False  # whether its first batch is an epoch's first
    # By a number of the source's first examples, the lengths that they share. Filled in when a batch needs it.
    usual_lengths: dict[int, dict[str, int]] = field(default_factory=dict, init=False, compare=False)

    def ids_of(self, examples: Ints) -> Ints:
        return examples if self.ids is None else self.ids[examples]

    def place_of(self, examples: Ints) -> Place:
        """Names each of `examples` as the user knows it."""
        return place_among(partial(example_name, names=self.names), self.ids_of(examples))

    def wanted(self, examples: Ints) -> Wanted:
        passes = None if self.passes is None else self.passes[examples].tolist()
        return Wanted(self.epoch, examples.tolist(), self.ids_of(examples).tolist(), passes, self.names)


def _in_turn(reads: list[Callable[[], list[Any]]]) -> list[list[Any]]:
    return [read() for read in reads]


def _in_growing_runs(count: int) -> Iterator[Ints]:
    """All of so many examples, for a search that mostly ends with the first."""
    start = 0
    while start < count:
        ids = np.arange(start, min(count, start + min(1 + start, _AT_ONCE)))
        yield ids
        start += len(ids)


class BuildRequest(NamedTuple):
    """A request for the batches from `first` up to `end`."""

    first: int
    end: int
    tracking: Tracking = None
    schema: Schema | None = None  # of the examples that are read one by one, once the first have settled it
    check: Check = never_cancel
    parts: int = 1  # to read a batch's examples in
    run: Callable[[Any], Any] = _in_turn  # does those reads, and gives their results in order


@dataclass(slots=True)
class BuiltBatches:
    """Consecutive batches. If there is an `error`, it is that of the batch after them."""

    first: int
    schema: Schema | None
    batches: list[Any] = field(default_factory=list)
    tracks: list[Any] = field(default_factory=list)  # for each batch, what `tracking` asked for
    failed: dict[int, list[FailedExample]] = field(default_factory=dict)  # by the place in `batches`
    error: Exception | None = None
    pieces: int = 0


@dataclass(frozen=True)
class BatchBuilder:
    """Builds any of this process's batches, given their window.

    Args:
        stack: Whether the shards of a batch lie along a new leading axis.
        fixed_shapes, pads_to_longest: As the policy has them.
    """

    rank_slice: RankSlice
    stack: bool
    collate: Collate | CollateFunction
    reader: ExampleReader
    fixed_shapes: bool
    pads_to_longest: bool

    def gathers(self, source: Source) -> bool:
        """Whether kernels can take the batches from the source's columns, with no example read on its own."""
        return source.schema.complete and not self.reader.raw and self.reader.transform is None

    def check(self, source: Source, name: str) -> None:
        """Let the collate refuse data whose columns are at hand. Any other it sees with an epoch's first batch.

        `name` is that of a mixture's source, or empty.
        """
        if not isinstance(self.collate, Collate) or not self.gathers(source) or source.schema.remote:
            return

        def table(ids: Ints) -> Table:
            found = source.fetch(ids).columns_of(None)
            found.place = lambda index: source.columns_of(ids).place(index)
            return found

        try:
            self.collate.check(source, map(table, _in_growing_runs(len(source))), stored=True)
        except BadExample as error:
            raise error.at(f"{error.place} of the source {name!r}") if name else error from None
        except ValueError as error:
            raise ValueError(f"The source {name!r} is refused. {error}") if name else error from None

    def build(self, source: Source, schedule: Schedule, request: BuildRequest) -> BuiltBatches:
        request.check()
        built = BuiltBatches(request.first, request.schema)
        reading = _Reading(self, source, schedule, request, built)
        try:
            if isinstance(self.collate, Collate):
                _Collating(reading, self.collate).add_all()
            else:
                _call_function(reading, self.collate)
        except Closed:
            raise
        except Exception as error:
            built.error = portable(error) if self.reader.in_process else error
        return built

    def blanks(
        self, source: Source, schedule: Schedule, shapes: list[tuple[int, ...]], schema: Schema | None
    ) -> BuiltBatches:
        """For each shard shape, a batch that is all filler."""
        assert isinstance(self.collate, Collate)
        built = BuiltBatches(0, schema)
        collating = _Collating(_Reading(self, source, schedule, BuildRequest(0, 1), built), self.collate)
        built.batches = list(map(collating.blank, shapes))
        return built


class _Reading(NamedTuple):
    """The work on one request, up to where the examples are at hand."""

    builder: BatchBuilder
    source: Source
    schedule: Schedule
    request: BuildRequest
    built: BuiltBatches

    def read(self, examples: Ints) -> list[Any]:
        """Each example after its transform, or a FailedExample."""

        def read(some: Ints) -> list[Any]:
            results = self.builder.reader.read(self.source, self.schedule.wanted(some), self.request.check)
            if isinstance(collate := self.builder.collate, Collate):
                collate.complete((one for one in results if type(one) is not FailedExample), self.source)
            return results

        if (parts := min(self.request.parts, len(examples))) <= 1:
            return read(examples)
        reads = [partial(read, some) for some in np.array_split(examples, parts)]
        return list(chain.from_iterable(self.request.run(reads)))

    def batches(self) -> Iterator[tuple[Ints, list[Any]]]:
        """The examples of each requested batch, and what reading them gives. Those that failed are noted."""
        layout, own = self.schedule.layout, len(self.builder.rank_slice.own)
        shards = self.schedule.part.shards(self.request.first, self.request.end)
        examples = layout.pieces.origins(layout.held_by(shards))[0]
        starts = starts_of(layout.ends[shards] - layout.firsts[shards])[::own].tolist()
        for at, (start, end) in enumerate(pairwise(starts)):
            results = self.read(examples[start:end])
            if self.builder.reader.as_filler and (failed := [one for one in results if type(one) is FailedExample]):
                self.built.failed[at] = failed
            yield examples[start:end], results

    def first_examples(self) -> Iterator[tuple[int, Record]]:
        """The source's first examples that can be read, each with its index. They are the same on every rank."""
        for example in range(min(len(self.source), _FOR_TYPES)):
            (result,) = self.read(np.array([example]))
            if type(result) is not FailedExample:
                yield example, result


def _without_failed(results: list[Any]) -> tuple[Array, list[Any]]:
    """A mask of the results that are examples, and those."""
    is_example = np.array([type(result) is not FailedExample for result in results], bool)
    return is_example, [results[i] for i in np.flatnonzero(is_example)]


def _call_function(reading: _Reading, function: CollateFunction) -> None:
    """Add the requested batches, each of which is what a collate function returns for its examples."""
    builder, _, schedule, request, built = reading
    for at, (examples, results) in enumerate(reading.batches()):
        if failed := built.failed.get(at):
            is_example, results = _without_failed(results)
            if not results:
                raise ValueError(
                    f"{schedule.place_of(examples)(0)} cannot be read ({failed[0].error}), nor can any other of its "
                    "batch, and a collate function cannot make a batch of filler. Mend or remove it."
                )
            examples = examples[is_example]
        ids = schedule.ids_of(examples).astype(np.int64)
        try:
            if builder.reader.in_process:
                key = derive("collate", builder.reader.seed, schedule.epoch, *ids[[0, -1]].tolist())
                built.batches.append(seeded(key, partial(function, results)))
            else:
                built.batches.append(function(results))
        except Exception as error:
            told = f"The collate function failed on the examples {ids.tolist()!s:.200}"
            raise renamed(error, f"{told} with {type(error).__name__}: {error}") from error
        built.tracks.append((ids, None) if request.tracking == "cells" else ids)
        built.pieces += len(ids)


class _Collating:
    """The work on one request for a `Collate`, which gets several batches at once, as a bundle."""

    def __init__(self, reading: _Reading, collate: Collate) -> None:
        self._builder, self._source, self._schedule, self._request, self._built = reading
        self._reading, self._collate = reading, collate
        self._gathers = self._builder.gathers(self._source)

    def add_all(self) -> None:
        """Add the requested batches, up to the first that fails, so that an error comes in its batch's turn."""
        first, end = self._request.first, self._request.end
        results: list[list[Any]] = []  # for each batch
        failure = None
        try:
            for _, read in () if self._gathers else self._reading.batches():
                results.append(read)
        except Exception as error:
            end, failure = first + len(results), error
        try:
            if end > first:
                self._add(first, end, results)
        except Exception:
            if end == first + 1:
                raise
            for at, number in enumerate(range(first, end)):
                self._add(number, number + 1, results[at : at + 1])
        if failure:
            raise failure

    def _add(self, first: int, end: int, results: list[list[Any]]) -> None:
        """Add these batches as one bundle. `results` has the examples of each, unless they are gathered."""
        rank_slice, built = self._builder.rank_slice, self._built
        shards = self._schedule.part.shards(first, end)
        pieces, records = self._schedule.layout.take(shards), list(chain.from_iterable(results))
        if built.failed:
            is_example, records = _without_failed(records)
            pieces = pieces.only(is_example)
        shares_arrays = rank_slice.same_shape and len(rank_slice.own) < rank_slice.width
        bundle = self._bundle(shards, pieces, records, "Processes that share an array" if shares_arrays else None)
        batches = self._batches(bundle)
        if first == 0 and self._schedule.opens_epoch:
            tables = map(self._table_of, _in_growing_runs(len(self._source)))
            self._collate.check(self._source, chain([bundle.table], tables), stored=False)
        if self._request.tracking:
            built.tracks += self._tracks(bundle)
        built.batches += batches
        built.pieces += len(pieces.ids)

    def blank(self, shape: tuple[int, ...]) -> Batch:
        """A batch of this shard shape that is all filler."""
        shards = self._schedule.part.shards(0, 1)
        pieces = self._schedule.layout.take(shards)
        pieces = replace(pieces.only(np.zeros(len(pieces.ids), bool)), shapes=np.tile(shape, (len(shards), 1)))
        return self._batches(self._bundle(shards, pieces, [], "Shapes that are known ahead"))[0]

    def _table(self, examples: Ints, records: list[Record]) -> Table:
        """These examples of the source, which gave those `records` unless they are gathered."""
        source, schedule = self._source, self._schedule
        if not self._gathers:
            schema = self._built.schema = self._built.schema or self._inferred(examples, records)
            return conform(records, schema, schedule.place_of(examples), borrow=True)
        table = source.columns_of(examples)
        source.schema.dimensions.check_named(table.fields | dict.fromkeys(table.dims))
        if schedule.ids is not None:
            table.place = schedule.place_of(examples)
        return table

    def _table_of(self, examples: Ints) -> Table:
        """Those of these examples that can be read."""
        if self._gathers:
            return self._table(examples, [])
        is_example, records = _without_failed(self._reading.read(examples))
        return self._table(examples[is_example], records)

    def _bundle(self, shards: Ints, pieces: PlannedPieces, records: list[Record], ahead: str | None) -> Bundle:
        """`ahead` is what needs the lengths of a batch to be known beforehand, if anything does."""
        builder, source, table = self._builder, self._source, self._table(pieces.ids, records)
        usual = partial(self._usual_length, _FOR_SHAPES if ahead else 1)
        return Bundle(
            self._schedule.layout,
            shards,
            len(builder.rank_slice.own),
            pieces,
            source,
            table,
            None if self._gathers else self._built.schema,
            UnplannedLengths(source.schema.dimensions, builder.fixed_shapes, ahead, usual),
            partial(self._seeds, pieces.ids),
            builder.pads_to_longest and not ahead,
        )

    def _inferred(self, examples: Ints, records: list[Record]) -> Schema:
        """The schema of all examples, from these. If they do not show every field's type, more are read."""
        seen, records, more = examples.tolist(), list(records), self._reading.first_examples()
        while not shows_types(records, self._source.schema) and (one := next(more, None)):
            seen.append(one[0])
            records.append(one[1])
        if not records:
            raise ValueError('No example could be read, so the fields are unknown. on_error="raise" shows why.')
        known = replace(self._source.schema, skipped=())  # The schema goes to a worker with every request.
        return infer(records, known, self._schedule.place_of(np.array(seen)), apart=self._collate.apart)

    def _usual_length(self, count: int, dim: str) -> int | None:
        """The length of a list that only reading shows, if the window's first `count` examples agree on one."""
        schema, known = self._built.schema, self._schedule.usual_lengths
        is_asked_for = self._source.schema.dimensions.is_unplanned(dim) or dim in self._collate.apart
        if self._gathers or schema is None or is_asked_for or dim not in schema.fields:
            return None
        if count not in known:
            first = dict(islice(self._reading.first_examples(), count))
            table = conform(list(first.values()), schema, self._schedule.place_of(np.array(list(first), np.int64)))
            found = zip(table.dims, map(set, table.sizes.T.tolist()), strict=True)
            known[count] = {name: max(sizes.pop(), 0) for name, sizes in found if len(sizes) == 1}
        return known[count].get(dim)

    def _seeds(self, examples: Ints) -> Ints:
        wanted, seed = self._schedule.wanted(examples), self._builder.reader.seed
        return np.array([wanted.key("bundle", seed, at) for at in range(len(examples))], np.int64)

    def _batches(self, bundle: Bundle) -> list[Batch]:
        batches, stack = as_batches(self._collate.collate(bundle), len(bundle)), self._builder.stack
        for key, value in batches[0].items() if stack or self._builder.rank_slice.same_shape else ():
            if isinstance(value, Sparse):
                raise ValueError(
                    f"{key!r} is sparse, so devices cannot share it by rows. Make it dense in a transform."
                )
        return [{key: self._stacked(value) for key, value in one.items()} for one in batches] if stack else batches

    def _tracks(self, bundle: Bundle) -> list[Any]:
        """What `tracking` asks for, for each batch of the bundle."""
        ids, with_cells = self._schedule.ids_of(bundle.pieces.ids), self._request.tracking == "cells"
        tracks = [bundle.split(bundle.each(ids, -1))]
        if with_cells:
            tracks.append([np.append(ids, -1)[cells] for cells in self._collate.output_cells(bundle)])
        tracks = [list(map(self._stacked, track)) for track in tracks] if self._builder.stack else tracks
        return list(zip(*tracks, strict=True)) if with_cells else tracks[0]

    def _stacked(self, value: Any) -> Any:
        """An array with a leading axis of devices. Each device gets its own copy of a scalar."""
        if not isinstance(value, np.ndarray | np.generic):
            return value
        array, devices = np.asarray(value), len(self._builder.rank_slice.own)
        if not array.ndim:
            return np.full(devices, array)
        return array.reshape(devices, len(array) // devices, *array.shape[1:])
