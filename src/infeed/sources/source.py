"""What `load` returns: examples, the size of each, and views of them.

There are four kinds of Source. `Stored` and `OnDemand` hold data. A `View` is made of one other source, and a `Concat`
of several. Users make those one from another in loops, so nothing here recurses through a source's parents: a chain of
thousands is as good as one.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.padding import pad_and_stack
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.readers.reporting import Skipped
from infeed.sources.schema import End, Schema, infer
from infeed.sources.views import Change, as_ids, held_out_ids
from infeed.sources.witnesses import Witnesses
from infeed.store.dimensions import as_list
from infeed.store.fingerprint import derived, digest, sampled, table_digests
from infeed.store.from_python import as_column, as_record
from infeed.store.meter import Meter
from infeed.store.table import Record, Summary, Table

T = TypeVar("T")
Maker: TypeAlias = Callable[[Sequence["Source"]], "Source"]  # from the parents of a source to that source

NO_IDS = np.zeros(0, np.int64)

_AT_ONCE = 256  # examples that iteration asks for
_SIZES_AT_ONCE = 1 << 22
# The most in a block, where storage does not set them. Saved positions of a shuffle by blocks rest on these.
_BLOCK_CELLS, _BLOCK_EXAMPLES = 1 << 18, 1 << 12


class Source(ABC):
    """A sequence of examples, each a dict, with their sizes. Made by `infeed.load`.

    Its views copy no data, and their ids count from 0. Only `without` leaves gaps among them.
    """

    def __init__(
        self, schema: Schema, count: int, parents: Sequence["Source"] = (), maker: Maker | None = None
    ) -> None:
        """A source that is made of `parents` comes with the `maker` that would make it of them again."""
        self.schema, self._count, self._parents, self._maker = schema, count, parents, maker
        self.left_out = NOTHING  # the ids that `without` has taken. Only what users call knows of them.
        self.loaded_from: tuple[Any, Any] | None = None  # the data and options, if it was loaded in this process
        self.meters: Collection[Meter] = ()  # of the stores that it lies in
        # Of a source without parents: for each example, or None for all, the first example of the same record.
        self.records: Callable[[], Ints | None] | None = None

    # What each kind of source answers. `ids` are valid indices, and None stands for all.

    @abstractmethod
    def sizes_of(self, ids: Ints | None) -> Ints:
        """int32 `[m, k]`: the sizes to plan with. The caller must not change them."""

    @abstractmethod
    def columns_of(self, ids: Ints | None) -> Table:
        """The fields of `schema.fields`, left where they lie."""

    @abstractmethod
    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        """Whole examples, one at a time: as dicts, or if `raw` as the user's dataset returns them."""

    @abstractmethod
    def _digest(self, *parents: str) -> str:
        """The fingerprint, given those of its parents."""

    def _sampled_digest(self, *parents: str) -> str:
        return self._digest(*parents)

    @property
    def _witnesses(self) -> Witnesses:
        return {}

    def _changed_field(self, saved: Witnesses) -> str | None:
        return None

    def specials_of(self, ids: Ints, where: End) -> Ints:
        """How many special tokens each example has there."""
        return np.full(len(ids), getattr(self.schema.text, where))

    # What a shuffle by blocks asks, as it is answered for data that is not stored in blocks.

    @cached_property
    def summary(self) -> Summary:
        return Summary.of(self.sizes_of(None))

    @cached_property
    def block_starts(self) -> Ints:
        """The first example of each block, and last the number of examples."""
        return self._folded(lambda source, parents: source._block_starts(parents), lambda one: one._keeps_blocks)

    @property
    def _keeps_blocks(self) -> bool:
        """Whether its blocks follow from those of its parents."""
        return True

    def _block_starts(self, parents: list[Ints]) -> Ints:
        return self.even_blocks()

    def even_blocks(self) -> Ints:
        """The `block_starts` of data whose storage sets none."""
        mean = 1 + int(self.summary.totals.sum()) // max(1, len(self))
        length = min(_BLOCK_EXAMPLES, max(1, _BLOCK_CELLS >> mean.bit_length()))
        return np.append(np.arange(0, len(self), length), len(self))

    @cached_property
    def block_totals(self) -> Ints:
        """The sum of each block's sizes, of a source with one dimension."""
        return self._folded(lambda source, parents: source._block_totals(parents), lambda one: one._keeps_totals)

    @property
    def _keeps_totals(self) -> bool:
        """Whether those follow from its parents', with few sizes read."""
        return True

    def _block_totals(self, parents: list[Ints]) -> Ints:
        return self.totals_between(self.block_starts)

    def totals_between(self, starts: Ints, ids: Ints | None = None) -> Ints:
        """The sum of the sizes from each of `starts` to the next: of all examples, or only of the ascending `ids`."""
        totals, count = np.zeros(len(starts) - 1, np.int64), int(starts[-1]) if ids is None else len(ids)
        for first in range(0, count, _SIZES_AT_ONCE):
            some = np.arange(first, min(count, first + _SIZES_AT_ONCE)) if ids is None else ids[first:][:_SIZES_AT_ONCE]
            totals += np.diff(starts_of(self.sizes_of(some)[:, 0])[np.searchsorted(some, starts)])
        return totals

    def fetch(self, ids: Ints) -> "Source":
        """As `select`, in time and memory that go with the number of `ids` and not with the source."""
        return View([self], Change(ids=ids))

    # Knowing the data.

    @cached_property
    def with_all(self) -> "Source":
        """This source as it was before any `without`. A state knows its data by that."""

        def again(source: Source, parents: list[Source]) -> Source:
            if not source.left_out:
                return source
            assert source._maker is not None
            return parents[0] if isinstance(source, View) and source._change.left_out else source._maker(parents)

        return self._folded(again, lambda source: bool(source.left_out))

    def heads(self, count: int) -> Iterator["Source"]:
        """What this source may have been when it had only its first `count` examples, before it gained parts."""
        return iter([self]) if count == len(self) else self._heads(count) if 0 < count < len(self) else iter(())

    def _heads(self, count: int) -> Iterator["Source"]:
        return iter(())

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the data, the same in every process."""
        if not self._parents:
            return self._digest()
        return self._folded(lambda source, parents: source._digest(*parents) if parents else source.fingerprint)

    @cached_property
    def input_fingerprint(self) -> str:
        """As `fingerprint`, but of the text that was read and the options given, and not of the tokens made of them."""
        if self._parents:
            return self._folded(lambda one, parents: one._digest(*parents) if parents else one.input_fingerprint)
        schema = self.schema
        if schema.input_digest is None or not schema.tokenised:
            return schema.input_digest or self.fingerprint
        of_tokens = {schema.dimensions.declared.get((name, 0), name) for name in schema.tokenised}
        sizes = self.sizes_of(None)[:, [d for d, dim in enumerate(schema.dims) if dim not in of_tokens]]
        return derived(schema.input_digest, digest(sizes, *table_digests(self.columns_of(None), schema.tokenised)))

    @cached_property
    def sampled_fingerprint(self) -> str:
        """The fingerprint as version 0.1.0 worked it out, from a sample of each large field."""
        return self._folded(lambda source, parents: source._sampled_digest(*parents))

    @property
    def witnesses(self) -> Witnesses:
        """What the examples hold, of those parts whose fingerprint has only their sizes. It may read a few."""
        parts = enumerate(one for one in self._lineage() if not one._parents)
        return {f"{number}/{name}": one for number, part in parts for name, one in part._witnesses.items()}

    def contradicts(self, witnesses: Witnesses) -> str | None:
        """The name of a field in which this is other data than the source that had these `witnesses`."""
        for number, part in enumerate(one for one in self._lineage() if not one._parents):
            prefix = f"{number}/"
            own = {name.removeprefix(prefix): one for name, one in witnesses.items() if name.startswith(prefix)}
            if own and (field := part._changed_field(own)):
                return field
        return None

    def record_numbers(self) -> Ints | None:
        """A number that the examples of one record share, such as its turns or its copies. None if none share one."""
        taken = 0

        def numbers(source: Source, parents: list[Ints]) -> Ints:
            nonlocal taken
            if parents:
                return source._of_parents(parents)
            own, taken = source.records() if source.records else None, taken + len(source)
            return (np.arange(len(source)) if own is None else own) + taken - len(source)

        found = self._folded(numbers)
        return found if np.bincount(found).max(initial=0) > 1 else None

    def traced(self, values: Callable[["Source"], Ints]) -> Ints:
        """A value for each example, given the `values` of the examples of each source that was loaded."""
        return self._folded(
            lambda one, parents: one._of_parents(parents) if parents else values(one), lambda one: not one.loaded_from
        )

    def _of_parents(self, values: list[Ints]) -> Ints:
        """A value for each example, given one for each example of each parent."""
        return np.concatenate(values)

    def reloaded(self, load: Callable[[Any, Any], "Source"]) -> "Source":
        """The same views and concats, over `load(data, options)` of each source that was loaded in this process."""

        def again(source: Source, parents: list[Source]) -> Source:
            if source.loaded_from:
                return load(*source.loaded_from)
            return source._maker(parents) if source._maker else source

        return self._folded(again, lambda source: source.loaded_from is None)

    def _lineage(self, enters: Callable[["Source"], bool] = lambda _: True) -> list["Source"]:
        """This source and all that it is made of, each once and after its parents, as far as the walk `enters`."""
        done: dict[int, Source] = {}
        stack = [self]
        while stack:
            parents = stack[-1]._parents if enters(stack[-1]) else ()
            if waiting := [parent for parent in parents if id(parent) not in done]:
                stack += waiting
            else:
                done.setdefault(id(stack[-1]), stack.pop())
        return list(done.values())

    def _folded(self, step: Callable[["Source", list[T]], T], enters: Callable[["Source"], bool] = lambda _: True) -> T:
        """`step` of this source and of the results for its parents, which are worked out likewise."""
        results: dict[int, T] = {}
        for source in self._lineage(enters):
            parents = source._parents if enters(source) else ()
            results[id(source)] = step(source, [results[id(parent)] for parent in parents])
        return results[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A source with parents is pickled as a flat list of the steps that make it."""
        if not self._parents:
            return super().__reduce_ex__(protocol)
        lineage = self._lineage()
        numbers = {id(source): number for number, source in enumerate(lineage)}
        steps = [
            (one._maker, [numbers[id(parent)] for parent in one._parents]) if one._maker else one for one in lineage
        ]
        return _rebuilt, (steps,)

    def __getstate__(self) -> dict[str, Any]:
        """Without what is worked out when first needed, and without the data that it was loaded from."""
        cached = {key for key in vars(self) if isinstance(getattr(type(self), key, None), cached_property)}
        return {key: value for key, value in vars(self).items() if key not in cached} | {"loaded_from": None}

    # What users call.

    @property
    def sizes(self) -> Ints:
        """int32 `[n]`, or `[n, k]` for several dimensions. They are 0 for what `without` has left out."""
        sizes = self.sizes_of(None).copy() if self.left_out else self.sizes_of(None).view()
        if self.left_out:
            sizes[self.left_out.ids()] = 0
        sizes.flags.writeable = False
        return sizes[:, 0] if sizes.shape[1] == 1 else sizes

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the dimensions, in the order of the columns of `sizes`."""
        if self.schema.complete or self.schema.dimensions.names:
            return self.schema.dims
        return infer([self.first_example()], self.schema).dims

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """The `place` and `cause` of each record that `on_error="skip"` left out, up to 10,000."""
        return self.schema.skipped

    def first_example(self) -> Record:
        """An example that shows the fields. A view without any gives one of the data behind it."""
        source = next((source for source in reversed(self._lineage()) if len(source) > len(source.left_out)), self)
        return source[int(source.left_out.others_at(np.zeros(1, np.int64))[0])]

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Source": ...
    def __getitem__(self, index: int | slice) -> "Record | Source":
        if isinstance(index, slice):
            return self.select(np.arange(*index.indices(len(self))))
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no example {index}: the source has {len(self)}.")
        if self.left_out and self.left_out.has(np.array([index % len(self)]))[0]:
            raise IndexError(f"Example {index} was left out by without(). For ids without gaps, take data[:].")
        (example,) = self.read([index % len(self)])
        return dict(example)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, self.left_out.others_at(np.arange(len(self) - len(self.left_out))))

    def _each(self) -> Iterator[Record]:
        """Quicker than iterating, as it reads ahead."""
        for first in range(0, len(self), _AT_ONCE):
            some = list(range(first, min(len(self), first + _AT_ONCE)))
            yield from (example for _, example in zip(some, self.read(some), strict=True))

    def __repr__(self) -> str:
        return f"<Source of {len(self):,} examples{f', without {len(self.left_out):,}' * bool(self.left_out)}>"

    def select(self, ids: Any) -> "Source":
        """The examples with these indices, in that order, or those that a mask of booleans marks."""
        ids = as_ids(ids, len(self))
        return View([self.with_all], Change(ids=ids[~self.left_out.has(ids)] if self.left_out else ids))

    def without(self, ids: Any) -> "Source":
        """All but these examples, given as for `select`. The others keep their ids, and their places in a saved run.

        So `len` stays, and the ids that are left out are gaps, which a Loader, a loop and every further view pass over.
        """
        gone = IdSet.of(np.unique(as_ids(ids, len(self), "without")))
        return View([self], Change(left_out=gone)) if gone else self

    def filter(self, function: Callable[[Record], Any]) -> "Source":
        """The examples for which `function(example)` is true. Reads each once, now; `select` with a mask is quicker."""
        if self.left_out:
            return self[:].filter(function)
        kept = np.zeros(len(self), bool)
        for index, example in enumerate(self._each()):
            try:
                kept[index] = bool(function(example))
            except Exception as error:
                error.add_note(f"Raised by filter's function, for example {index}.")
                raise
        return self.select(kept)

    def split(self, held_out: float, *, seed: int = 0, by: Any = None) -> "tuple[Source, Source]":
        """The rest, and a random share or count of the examples, both in the source's order.

        The examples of one record stay together, or else those that agree in `by`: a field's name, or a value for each
        example. Beyond that, the choice depends on `len(self)` and the arguments alone, in every process and release.
        """
        groups = self.record_numbers() if by is None else self.column(by) if isinstance(by, str) else by
        chosen = held_out_ids(len(self), held_out, seed, groups)
        return self.select(~chosen), self.select(chosen)

    def group_by(self, name: str) -> "Source":
        """The same examples, for a Loader that puts only one value of this field in a shard: one task or language."""
        return self._constrained([name], "group_by", name)

    def unique_by(self, name: str | Sequence[str]) -> "Source":
        """The same examples, for a Loader that puts no value of this field, or of any of these, in a shard twice."""
        if not (names := tuple(dict.fromkeys(as_list(name)))):
            raise ValueError("unique_by needs the name of a field, or several.")
        return self._constrained(names, "unique_by", names)

    def _constrained(self, names: Sequence[str], how: Literal["group_by", "unique_by"], rule: Any) -> "Source":
        """The fields are held in columns, so that planning reads nothing."""
        if (former := getattr(self.schema, how)) not in (None, rule):
            both = "name them in one call" if how == "unique_by" else "assign one that combines them"
            shown = former[0] if how == "unique_by" and len(former) == 1 else former
            raise ValueError(f"{how}({shown!r}) holds already. To go by both fields, {both}.")
        change = Change()
        if unheld := {name: self.column(name) for name in names if name not in self.schema.fields}:
            change = replace(Change.assigning(unheld, self.schema, len(self), self._lengths), assigned=frozenset())
        for name in names:
            if (field := change.schema.get("fields", self.schema.fields)[name]).axes and not field.ragged:
                raise ValueError(
                    f"{how} needs a number, a text or its tokens for each example, but {name!r} holds lists."
                )
        return View([self], replace(change, schema={**change.schema, how: rule}))

    def column(self, name: str) -> Array:
        """A field of scalars, or of one shape, as an array. Of stored data, no other field is read."""
        if name not in self.schema.fields and not self.schema.complete:
            return as_column([_field_of(example, name) for example in self._each()])
        table = self.columns_of(None)
        if _field_of(table.fields, name).ragged:
            raise ValueError(f"{name!r} varies in size, so it is no one array. Take it from the examples, or a Loader.")
        if not self.schema.dimensions.is_optional(name):
            return _as_array(table, name)
        found = _as_array(table.select(present := np.flatnonzero(table.present(name))), name)
        masked: Array = np.ma.MaskedArray(np.zeros((len(table), *found.shape[1:]), found.dtype), mask=True)
        masked[present] = found
        return masked

    def assign(self, **fields: Any) -> "Source":
        """With more fields, or others in place of those of the same name. Each has a value for every example."""
        return View([self], Change.assigning(fields, self.schema, len(self), self._lengths))

    def _lengths(self) -> dict[str, Ints]:
        """By dimension: those that the columns have, where they are known, and else those that were declared."""
        table = self.columns_of(None)
        measured = {dim: table.sizes[:, table.dims.index(dim)] for dim in table.measured_dims}
        return dict(zip(self.dims, self.sizes_of(None).T, strict=True)) | measured


class View(Source):
    """One source with a `Change`. A view of a view reads straight from the source behind both."""

    base: Source  # the first source behind it that is no view
    change: Change  # from the base
    _change: Change  # from its parent

    def __init__(self, parents: Sequence[Source], change: Change) -> None:
        (parent,) = parents
        self.base, self.change = parent, change
        if isinstance(parent, View):
            self.base, self.change = parent.base, parent.change.then(change)
            # A selection of a selection is one of the source behind both, and has the fingerprint of that.
            if parent._change.only_selects and change.only_selects:
                change, parent = parent._change.then(change), parent._parents[0]
        self._change = change
        schema = replace(parent.schema, **change.schema) if change.schema else parent.schema
        count = len(parent) if change.ids is None else len(change.ids)
        super().__init__(schema, count, [parent], partial(View, change=change))
        self.left_out = parent.left_out | change.left_out if change.ids is None else NOTHING

    def sizes_of(self, ids: Ints | None) -> Ints:
        sizes = self.base.sizes_of(self.change.behind(ids))
        return self.change.margin.widened(sizes) if self.change.margin else sizes

    def columns_of(self, ids: Ints | None) -> Table:
        table, held = self.base.columns_of(self.change.behind(ids)), self.change.held
        if self.change.ids is not None:
            behind = table.place
            table.place = lambda i: f"Example {i if ids is None else ids[i]} ({behind(i)} of its source)"
        return table if held is None else table.beside(held.select(ids))

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        change = self.change
        examples = self.base.read(ids if change.ids is None else change.ids[ids].tolist(), raw)
        if change.assigned or change.tokenised:
            return (as_record(example) | change.added(index) for index, example in zip(ids, examples, strict=False))
        return map(change.original, examples) if raw and change.original else examples

    def specials_of(self, ids: Ints, where: End) -> Ints:
        return self.base.specials_of(ids if self.change.ids is None else self.change.ids[ids], where)

    @cached_property
    def summary(self) -> Summary:
        margin, (ids, base) = self.change.margin, (self.change.ids, self.base)
        if (margin and margin.has_shares) or not (ids is None or _has_most(ids, base)):  # A share is rounded alone.
            return Summary.of(self.sizes_of(None))
        totals, largest = base.summary
        if ids is not None:
            gone = Summary.of(base.sizes_of(_others(ids, base)))
            if (gone.largest == largest).any():
                return Summary.of(self.sizes_of(None))
            totals = totals - gone.totals
        if margin:
            totals, largest = totals + len(self) * margin.cells, margin.widened(largest).astype(np.int64)
        return Summary(totals, largest)

    @property
    def _keeps_blocks(self) -> bool:
        """It does if it keeps its parent's order."""
        return (ids := self._change.ids) is None or not (ids[1:] < ids[:-1]).any()

    def _block_starts(self, parents: list[Ints]) -> Ints:
        if not parents:
            return super()._block_starts(parents)
        return parents[0] if self._change.ids is None else np.unique(np.searchsorted(self._change.ids, parents[0]))

    @property
    def _keeps_totals(self) -> bool:
        ids = self._change.ids
        return not self._change.margin and (ids is None or _has_most(ids, self._parents[0]))

    def _block_totals(self, parents: list[Ints]) -> Ints:
        if not parents or (ids := self._change.ids) is None:
            return parents[0] if parents else super()._block_totals(parents)
        starts = (parent := self._parents[0]).block_starts
        totals = parents[0] - parent.totals_between(starts, _others(ids, parent))
        return np.asarray(totals[np.diff(np.searchsorted(ids, starts)) > 0])

    def _heads(self, count: int) -> Iterator[Source]:
        held = self._change.held
        change = replace(self._change, held=held and held.select(np.arange(count)))
        return (View([head], change) for head in self._parents[0].heads(count) if change.ids is None)

    def fetch(self, ids: Ints) -> Source:
        if not (len(ids) or self.schema.complete):  # Only the examples of this view show its fields.
            return super().fetch(ids)
        change = self.change.then(Change(ids=ids))
        fetched = self.base.fetch(ids if change.ids is None else change.ids)
        return fetched if change.only_selects else View([fetched], replace(change, ids=None))

    def _of_parents(self, values: list[Ints]) -> Ints:
        return values[0] if self._change.ids is None else values[0][self._change.ids]

    def _digest(self, *parents: str, of_sample: bool = False) -> str:
        """Only what changes the examples counts. A run can resume with another margin, for one."""
        (found,), (ids, held) = parents, (self._change.ids, self._change.held)
        found = found if ids is None else derived("select", found, ids)
        found = derived("without", found, gone.edges) if (gone := self._change.left_out) else found
        if held is None or not self._change.assigned:
            return found
        return derived("assign", found, sampled(table_digests(held)) if of_sample else table_digests(held))

    def _sampled_digest(self, *parents: str) -> str:
        return self._digest(*parents, of_sample=True)


def fetched_bytes(sources: Iterable[Source]) -> int:
    """What this process has fetched from stores for these sources."""
    return sum(
        meter.total for meter in {meter for source in sources for one in source._lineage() for meter in one.meters}
    )


def _has_most(ids: Ints, source: Source) -> bool:
    """Whether these are most of its examples, in order. The sizes of the others are then quicker to read."""
    return 2 * len(ids) > len(source) and bool((ids[1:] > ids[:-1]).all())


def _others(ids: Ints, source: Source) -> Ints:
    is_other = np.ones(len(source), bool)
    is_other[ids] = False
    return np.flatnonzero(is_other)


def _rebuilt(steps: list[Source | tuple[Maker, list[int]]]) -> Source:
    made: list[Source] = []
    for step in steps:
        made.append(step if isinstance(step, Source) else step[0]([made[number] for number in step[1]]))
    return made[-1]


def _as_array(table: Table, name: str) -> Array:
    return table.objects(name)[0] if table.fields[name].dtype.hasobject else pad_and_stack(table.ragged(name), ())


def _field_of(fields: Any, name: str) -> Any:
    if name not in fields:
        raise ValueError(f"There is no field {name!r}: the fields are {list(fields)}.")
    return fields[name]
