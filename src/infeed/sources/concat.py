"""`concat`: several sources, one after another."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.readers.find import is_path
from infeed.sources.load import load
from infeed.sources.schema import Schema
from infeed.sources.source import Source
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
    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts, self._firsts = parts, starts_of(np.array([len(part) for part in parts]))
        self._orders = [_order_of_dims(part, parts[0], number) for number, part in enumerate(parts)]
        super().__init__(_joined_schema([part.schema for part in parts]), int(self._firsts[-1]))

    @cached_property
    def _sizes(self) -> Ints:
        return np.concatenate(
            [part.sizes_of(None)[:, order] for part, order in zip(self._parts, self._orders, strict=True)]
        )

    @cached_property
    def _table(self) -> Table:
        return join([part.columns_of(None) for part in self._parts], dict(self.schema.fields))

    def _by_part(self, ids: Ints) -> tuple[Ints, dict[int, Ints]]:
        """The part of each of `ids`, and the ids within each part."""
        owners = np.searchsorted(self._firsts, ids, side="right") - 1
        return owners, {part: ids[owners == part] - self._firsts[part] for part in np.unique(owners).tolist()}

    @property
    def dims(self) -> tuple[str, ...]:
        return self._parts[0].dims

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._sizes if ids is None else self._sizes.take(ids, axis=0)

    def columns_of(self, ids: Ints | None) -> Table:
        return self._table.select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        owners, within = self._by_part(np.array(ids, np.int64))
        readers = {part: self._parts[part].read(some.tolist(), raw) for part, some in within.items()}
        return map(next, map(readers.__getitem__, owners.tolist()))

    def closing_of(self, ids: Ints) -> Ints:
        (owners, within), closing = self._by_part(ids), np.zeros(len(ids), np.int64)
        for part, some in within.items():
            closing[owners == part] = self._parts[part].closing_of(some)
        return closing

    def _digest(self) -> str:
        return derived("concat", *(part.fingerprint for part in self._parts))


def _order_of_dims(part: Source, first: Source, number: int) -> list[int]:
    """Where the part has each dimension of the first. Those that have no names yet go by their places."""
    ours, theirs = (one.schema.dimensions.names or one.schema.dimensions.sized for one in (part, first))
    counts = [len(names) or one.sizes_of(_NO_IDS).shape[1] for names, one in ((ours, part), (theirs, first))]
    if counts[0] != counts[1] or (ours and theirs and set(ours) != set(theirs)):
        raise ValueError(
            f"Part {number} has the dimensions {list(part.dims)}, but part 0 has {list(first.dims)}. Give them the "
            "same, with load's columns=, dims= or fixed=."
        )
    return [ours.index(dim) for dim in theirs] if ours and theirs else list(range(counts[0]))


def _joined_schema(schemas: list[Schema]) -> Schema:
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
    )
    return Schema(
        dimensions,
        fields,
        complete=not partial,
        exact=all(schema.exact for schema in schemas),
        text=_shared_text([schema.text for schema in schemas]),
        revision=max(schema.revision for schema in schemas),
        objection=next((schema.objection for schema in schemas if schema.objection), ""),
    )


def _marks(text: TextInfo) -> tuple[Any, ...]:
    return text.eos_id, text.tokenizer == "bytes"


def _shared_text(texts: list[TextInfo]) -> TextInfo:
    """Ids that came without a tokenizer are taken on trust. Older prepared data has only its tokenizer's name."""
    known = [(number, text) for number, text in enumerate(texts) if text.tokenizer is not None]
    if not known:
        return TextInfo()
    at, first = next((pair for pair in known if pair[1].vocabulary), known[0])
    for number, text in known:
        told = f"Part {number} has the tokenizer {text.tokenizer}, and part {at} has {first.tokenizer}"
        if text.vocabulary != first.vocabulary if text.vocabulary else _marks(text) != _marks(first):
            raise ValueError(f"{told}, whose ids mean other things. Tokenise all parts with the same one.")
        if not text.vocabulary and text.tokenizer != first.tokenizer:
            warnings.warn(f"{told}. Prepare the former again, for infeed to compare their vocabularies.", stacklevel=5)
    pad_id = next((text.pad_id for _, text in known if text.pad_id is not None), None)
    return replace(first, pad_id=pad_id, closing=max(text.closing for text in texts))
