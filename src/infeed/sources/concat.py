"""`concat`: several sources, one after another."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, get_args

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.readers.find import is_path
from infeed.sources.load import load
from infeed.sources.schema import End, Schema, Summary
from infeed.sources.source import Source
from infeed.store.dimensions import Dimensions
from infeed.store.fingerprint import derived
from infeed.store.joining import join, joined_fields
from infeed.store.table import Table
from infeed.text.tokenising import TextInfo

_NO_IDS = np.zeros(0, np.int64)


def concat(sources: Iterable[Any]) -> Source:
    """The examples of each of `sources` in turn, with no data copied or read.

    A part is a Source, or anything that `load` takes. Parts need the same dimensions, and the same tokenizer if they
    know theirs. Each keeps its own targets. A field that a part lacks is an error only where a batch needs it.
    """
    if isinstance(sources, Source) or is_path(sources):
        raise TypeError("concat takes a list of sources, as in infeed.concat([a, b]).")
    if not (parts := [load(source) for source in sources]):
        raise ValueError("concat needs at least one source.")
    return Concat(parts)


class Concat(Source):
    def __init__(self, parts: Sequence[Source], names: Sequence[str] = ()) -> None:
        """`names` say what messages call the parts."""
        self._parts, self._firsts = parts, starts_of(np.array([len(part) for part in parts]))
        self._names = names or [f"part {number}" for number in range(len(parts))]
        self._orders = [
            order_of_dims(part, parts[0], name, self._names[0]) for part, name in zip(parts, self._names, strict=True)
        ]
        super().__init__(_joined_schema([part.schema for part in parts], self._names), int(self._firsts[-1]))

    @cached_property
    def _sizes(self) -> Ints:
        return np.concatenate(
            [part.sizes_of(None)[:, order] for part, order in zip(self._parts, self._orders, strict=True)]
        )

    @cached_property
    def _table(self) -> Table:
        fields, dimensions = dict(self.schema.fields), self.schema.dimensions
        dims = dict.fromkeys(axis for field in fields.values() for axis in field.axes if isinstance(axis, str))
        unplanned = tuple(filter(dimensions.is_unplanned, dims))
        return self._named(join([part.columns_of(None) for part in self._parts], fields, unplanned))

    def _named(self, table: Table) -> Table:
        place, names = table.place, self._names
        table.place = lambda index: re.sub(r"part (\d+)\)$", lambda found: f"{names[int(found[1])]})", place(index))
        return table

    def _by_part(self, ids: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Each part that has some of `ids`: its number, their places in `ids`, and their ids in the part."""
        owners = (np.searchsorted(self._firsts, ids, side="right") - 1).astype(np.min_scalar_type(len(self._parts)))
        order, starts = np.argsort(owners, kind="stable"), starts_of(np.bincount(owners))
        for part in np.flatnonzero(np.diff(starts)).tolist():
            places = order[starts[part] : starts[part + 1]]
            yield part, places, ids[places] - self._firsts[part]

    @property
    def dims(self) -> tuple[str, ...]:
        return self._parts[0].dims

    def sizes_of(self, ids: Ints | None) -> Ints:
        if ids is None or "_sizes" in vars(self):
            return self._sizes if ids is None else self._sizes.take(ids, axis=0)
        sizes = np.empty((len(ids), len(self._orders[0])), np.int32)
        for part, places, some in self._by_part(ids):
            sizes[places] = self._parts[part].sizes_of(some)[:, self._orders[part]]
        return sizes

    def columns_of(self, ids: Ints | None) -> Table:
        return self._table.select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        readers = np.empty(len(ids), object)
        for part, places, some in self._by_part(np.array(ids, np.int64)):
            readers[places] = self._parts[part].read(some.tolist(), raw)
        return map(next, readers)

    def specials_of(self, ids: Ints, where: End) -> Ints:
        counts = np.zeros(len(ids), np.int64)
        for part, places, some in self._by_part(ids):
            counts[places] = self._parts[part].specials_of(some, where)
        return counts

    @cached_property
    def summary(self) -> Summary:
        each = np.array([np.array(p.summary)[:, order] for p, order in zip(self._parts, self._orders, strict=True)])
        return Summary(each[:, 0].sum(axis=0), each[:, 1].max(axis=0))

    @cached_property
    def block_starts(self) -> Ints:
        starts = [first + part.block_starts[:-1] for first, part in zip(self._firsts, self._parts, strict=False)]
        return np.concatenate([*starts, self._firsts[-1:]])

    def excerpt(self, ids: Ints) -> Source:
        """Every part is in it, so that all excerpts have the same fields."""
        within, inverse, done = dict.fromkeys(range(len(self._parts)), _NO_IDS), np.empty(len(ids), np.int32), 0
        for part, places, some in self._by_part(ids):
            within[part], inverse[places], done = some, np.arange(done, done + len(some)), done + len(some)
        return Concat([self._parts[part].excerpt(some) for part, some in within.items()], self._names).select(inverse)

    def expect(self, ids: Ints) -> None:
        for part, _, some in self._by_part(ids) if self.schema.remote else ():
            self._parts[part].expect(some)

    def _digest(self) -> str:
        return derived("concat", *(part.fingerprint for part in self._parts))


def order_of_dims(part: Source, first: Source, name: str, first_name: str) -> list[int]:
    """Where the part has each dimension of the first. Those that have no names yet go by their places."""
    ours, theirs = (one.schema.dimensions.names or one.schema.dimensions.sized for one in (part, first))
    counts = [len(names) or one.sizes_of(_NO_IDS).shape[1] for names, one in ((ours, part), (theirs, first))]
    if counts[0] != counts[1] or (ours and theirs and set(ours) != set(theirs)):
        raise ValueError(
            f"The dimensions of {name} are {list(part.dims)}, but those of {first_name} are {list(first.dims)}. Give "
            "them the same, with load's columns=, dims= or fixed=."
        )
    return [ours.index(dim) for dim in theirs] if ours and theirs else list(range(counts[0]))


def _joined_schema(schemas: list[Schema], names: Sequence[str]) -> Schema:
    # A field of a part that is read on demand is known only if that part holds it in a column.
    fields = joined_fields([dict(schema.fields) for schema in schemas])
    partial = [schema for schema in schemas if not schema.complete]
    fields = {name: field for name, field in fields.items() if all(name in schema.fields for schema in partial)}
    each = [schema.dimensions for schema in schemas]
    dimensions = replace(
        each[0],
        declared={key: dim for one in reversed(each) for key, dim in one.declared.items()},
        fixed=frozenset().union(*(one.fixed for one in each)),
        separate=frozenset().union(*(one.separate for one in each)),
        optional=frozenset().union(*(one.optional for one in each)),
        unplanned={dim: _longest(dim, each) for one in each for dim in one.unplanned},
    )
    return Schema(
        dimensions,
        fields,
        complete=not partial,
        exact=all(schema.exact for schema in schemas),
        group_by=_shared([schema.group_by for schema in schemas], "group_by"),
        unique_by=_shared([schema.unique_by for schema in schemas], "unique_by"),
        margin=schemas[0].margin if all(schema.margin == schemas[0].margin for schema in schemas) else {},
        remote=any(schema.remote for schema in schemas),
        text=_shared_text([schema.text for schema in schemas], names),
        revision=max(schema.revision for schema in schemas),
        objection=next((schema.objection for schema in schemas if schema.objection), ""),
        skipped=tuple(one for schema in schemas for one in schema.skipped),
    )


def _longest(dim: str, each: list[Dimensions]) -> int | None:
    """The length that holds an unplanned dimension of every part, if all state one."""
    lengths = [one.unplanned[dim] or 0 for one in each if dim in one.unplanned]
    return max(lengths) if all(lengths) else None


def _shared(fields: list[str | None], call: str) -> str | None:
    if len(set(fields)) > 1:
        raise ValueError(f"The parts differ in {call}: {sorted(set(fields), key=str)}. Call it on each, or on none.")
    return fields[0]


def _marks(text: TextInfo) -> tuple[Any, ...]:
    return text.eos_id, text.tokenizer == "bytes"


def _shared_text(texts: list[TextInfo], names: Sequence[str]) -> TextInfo:
    """Ids that came without a tokenizer are taken on trust. Older prepared data has only its tokenizer's name."""
    known = [(number, text) for number, text in enumerate(texts) if text.tokenizer is not None]
    if not known:
        return TextInfo()
    at, first = next((pair for pair in known if pair[1].vocabulary), known[0])
    for number, text in known:
        told = f"The tokenizer of {names[number]} is {text.tokenizer}, and that of {names[at]} is {first.tokenizer}"
        if text.vocabulary != first.vocabulary if text.vocabulary else _marks(text) != _marks(first):
            raise ValueError(f"{told}, whose ids mean other things. Tokenise all parts with the same one.")
        if not text.vocabulary and text.tokenizer != first.tokenizer:
            warnings.warn(f"{told}. Prepare the former again, for infeed to compare their vocabularies.", stacklevel=5)
    pad_id = next((text.pad_id for _, text in known if text.pad_id is not None), None)
    return replace(first, pad_id=pad_id, **{end: max(getattr(text, end) for text in texts) for end in get_args(End)})
