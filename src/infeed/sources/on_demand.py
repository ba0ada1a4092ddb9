"""A Python sequence whose examples are read only when a batch needs them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.readers.blocks import shifted
from infeed.readers.sequences import read_many
from infeed.readers.tables import by_position
from infeed.sources.schema import Schema
from infeed.sources.source import Source
from infeed.store.dimensions import Dimensions
from infeed.store.fingerprint import digest
from infeed.store.from_python import as_record, measure_records
from infeed.store.table import Record, Table, example_number
from infeed.store.unfolding import unfold_and_bind

_AT_ONCE = 64


class OnDemand(Source):
    def __init__(self, data: Any, sizes: Ints, schema: Schema, columns: Mapping[str, str] | None) -> None:
        super().__init__(replace(schema, dimensions=schema.dimensions.picking(columns, lenient=True)), len(sizes))
        self._data, self._sizes, self._columns = by_position(data), sizes, columns

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._sizes if ids is None else self._sizes.take(ids, axis=0)

    def columns_of(self, ids: Ints | None) -> Table:
        return Table((), {}, {}, np.empty((len(self), 0), np.int32), example_number).select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        examples = read_many(self._data, ids)
        return examples if raw and self._columns is None else map(as_record, examples, repeat(self._columns))

    def _digest(self) -> str:
        return digest(self._sizes)


def measure(read: Callable[[int], Record], count: int, dimensions: Dimensions) -> tuple[Ints, Dimensions]:
    """Read each example once for its sizes, and keep none: the data may be large, or differ at each reading."""
    blocks, dimensions = [], dimensions.picking(None, lenient=True)
    for first in range(0, count, _AT_ONCE):
        records = [read(i) for i in range(first, min(count, first + _AT_ONCE))]
        place = shifted(example_number, first)
        table, dimensions = unfold_and_bind(measure_records(records, place), len(records), dimensions, place)
        dims, measured = dimensions.planned(table.dims), dimensions.planned(table.measured_dims)
        blocks.append(table.sizes[:, : len(dims)])
        if lost := set(dims) - set(measured):  # Lists that turn out irregular are no dimension.
            if dimensions.used.isdisjoint(measured) or lost & dimensions.used.union(dimensions.declared_names):
                raise ValueError(f"Example {first} lacks a field of the dimensions {dims}. Mend the example.")
            blocks = [sizes[:, [dims.index(dim) for dim in measured]] for sizes in blocks]
        dimensions = replace(dimensions, names=measured)
    return np.concatenate(blocks), dimensions
