"""Views of one source: some of its examples, or all with more fields."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import example_number
from infeed.sources.schema import End, Summary
from infeed.sources.source import Source
from infeed.store.binding import bind
from infeed.store.column import Column, Measured, Objects
from infeed.store.dimensions import TARGETS, TOKENS, Dimensions
from infeed.store.fingerprint import derived, table_digests
from infeed.store.from_python import as_record, measure_values
from infeed.store.numbers import Chunk, Numbers
from infeed.store.table import Table


class Selection(Source):
    """Example `i` is example `ids[i]` of `source`. A selection of a selection is one of the source behind both."""

    def __init__(self, source: Source, ids: Ints) -> None:
        super().__init__(source.schema, len(ids))
        self._source: Source = source._source if isinstance(source, Selection) else source
        self._ids: Ints = source._behind(ids) if isinstance(source, Selection) else ids

    def _behind(self, ids: Ints | list[int] | None) -> Ints:
        return self._ids if ids is None else self._ids.take(np.asarray(ids, np.intp))

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._source.sizes_of(self._behind(ids))

    def columns_of(self, ids: Ints | None) -> Table:
        table = self._source.columns_of(self._behind(ids))
        behind = table.place
        table.place = lambda i: f"Example {i if ids is None else ids[i]} ({behind(i)} of its source)"
        return table

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        return self._source.read(self._behind(ids).tolist(), raw)

    def specials_of(self, ids: Ints, where: End) -> Ints:
        return self._source.specials_of(self._behind(ids), where)

    def values_of(self, name: str, ids: Ints | None) -> Array:
        return self._source.values_of(name, self._behind(ids))

    @cached_property
    def block_starts(self) -> Ints:
        """A selection that keeps its source's order keeps its blocks."""
        if (self._ids[1:] < self._ids[:-1]).any():
            return super().block_starts
        return np.unique(np.searchsorted(self._ids, self._source.block_starts))

    def excerpt(self, ids: Ints) -> Source:
        return self._source.excerpt(self._behind(ids))

    def expect(self, ids: Ints) -> None:
        self._source.expect(self._behind(ids))

    def _digest(self) -> str:
        return derived("select", self._source.fingerprint, self._ids)


class Assigned(Source):
    """The examples of `source`, with the fields of `table`. Unless they are `foreign`, its fingerprint covers them."""

    def __init__(self, source: Source, table: Table, foreign: bool = True) -> None:
        schema = source.schema
        declared = {(name, 0): str(field.axes[0]) for name, field in table.fields.items() if foreign and field.ragged}
        fixed = {name for name, field in table.fields.items() if field.axes and not field.ragged}
        dimensions = schema.dimensions
        dimensions = replace(dimensions, declared=dimensions.declared | declared, fixed=dimensions.fixed | fixed)
        super().__init__(replace(schema, dimensions=dimensions, fields={**schema.fields, **table.fields}), len(source))
        self._source, self._table, self._foreign = source, table, foreign

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._source.sizes_of(ids)

    def columns_of(self, ids: Ints | None) -> Table:
        return self._source.columns_of(ids).beside(self._table.select(ids))

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        for index, example in zip(ids, self._source.read(ids, raw), strict=False):
            yield as_record(example) | self._table.example(index)

    def specials_of(self, ids: Ints, where: End) -> Ints:
        return self._source.specials_of(ids, where)

    @cached_property
    def summary(self) -> Summary:
        return self._source.summary

    @cached_property
    def block_starts(self) -> Ints:
        return self._source.block_starts

    def excerpt(self, ids: Ints) -> Source:
        excerpt = copy.copy(self)
        excerpt._source, excerpt._table, excerpt._count = self._source.excerpt(ids), self._table.select(ids), len(ids)
        return excerpt

    def expect(self, ids: Ints) -> None:
        self._source.expect(ids)

    def _digest(self) -> str:
        behind = self._source.fingerprint
        return derived("assign", behind, table_digests(self._table)) if self._foreign else behind


class Constrained(Assigned):
    """The examples of `source`, with a rule for who may share a shard. Its field is held, so planning reads nothing."""

    def __init__(self, source: Source, name: str, how: Literal["group_by", "unique_by"]) -> None:
        if (former := getattr(source.schema, how)) not in (None, name):
            raise ValueError(f"{how}({former!r}) holds already. To go by both fields, assign one that combines them.")
        unread = {} if name in source.schema.fields else {name: source.column(name)}
        super().__init__(source, _table_of(source, unread), foreign=False)
        if (field := self.schema.fields[name]).axes and not field.ragged:
            raise ValueError(f"{how} needs a number, a text or its tokens for each example, but {name!r} holds lists.")
        self.schema = replace(self.schema, group_by=name) if how == "group_by" else replace(self.schema, unique_by=name)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        return self._source.read(ids, raw)


def assigned(source: Source, fields: Mapping[str, Any]) -> Source:
    return Assigned(source, _table_of(source, fields))


def _table_of(source: Source, fields: Mapping[str, Any]) -> Table:
    """An array's further axes are fixed. A list of arrays joins the first dimension that has just their lengths."""
    measured = {name: _measured(name, values, len(source)) for name, values in fields.items()}
    declared = {}
    for name, (_, shape) in measured.items():
        if shape and not isinstance(lengths := shape[0], int):
            dims = [dim for dim, sizes in _sizes_by_dimension(source).items() if np.array_equal(sizes, lengths)]
            if not dims and (lengths != lengths[:1]).any():
                raise ValueError(
                    f"The lists in {name!r} do not have the lengths of any dimension, of {list(source.dims)}. Give "
                    "each example one entry for each of its tokens or frames, or load them together with the data."
                )
            if dims:
                declared[name, 0] = dims[0]
    dimensions = Dimensions(declared, frozenset(fields), tuple(dict.fromkeys(declared.values())))
    if TARGETS in fields and TOKENS not in fields:
        raise ValueError(f"To say which tokens are learnt, assign 'loss_mask'. {TARGETS!r} belongs with its tokens.")
    table = bind(measured, len(source), dimensions)
    for name, field in table.fields.items():
        if (old := source.schema.fields.get(name)) and old.ragged and old.ragged != field.ragged:
            raise ValueError(
                f"{name!r} has the dimensions {list(old.ragged)}, so its new values need the same lengths."
            )
    return table


def _sizes_by_dimension(source: Source) -> dict[str, Ints]:
    """Those that the columns have, where they are known, and else those that were declared."""
    table = source.columns_of(None)
    measured = {dim: table.sizes[:, table.dims.index(dim)] for dim in table.measured_dims}
    return dict(zip(source.dims, source.sizes_of(None).T, strict=True)) | measured


def _measured(name: str, values: Any, count: int) -> Measured:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise TypeError(
            f"assign needs a value of {name!r} for each example, in an array or a list; got {values!r:.60}."
        )
    if len(values) != count:
        raise ValueError(f"{name!r} has {len(values):,} values, but the source has {count:,} examples.")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        flat = values.flatten()  # a copy, so that the view and its fingerprint stay as they are
        return Column(Numbers([Chunk(count, None, flat)], flat.dtype)), list(values.shape[1:])
    column, shape = measure_values(
        name, values.tolist() if isinstance(values, np.ndarray) else list(values), example_number
    )
    is_block = getattr(values, "ndim", 1) > 1 and not isinstance(column.values, Objects)  # such as a tensor
    return column, list(values.shape[1:]) if is_block else shape
