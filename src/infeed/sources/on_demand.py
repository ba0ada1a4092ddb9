"""A Python sequence whose examples are read only when a batch needs them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.readers.sequences import read_many
from infeed.readers.tables import by_position
from infeed.sources.measuring import Examples, Measuring
from infeed.sources.schema import Schema
from infeed.sources.source import Source
from infeed.store.dimensions import Dimensions
from infeed.store.fingerprint import digest
from infeed.store.from_python import as_record, measure_records
from infeed.store.kept_sizes import ByDimension
from infeed.store.table import Record, Table, place_among
from infeed.store.unfolding import unfold_and_bind

_HERE = Measuring(workers=0)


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


class _Fields:
    """Measures the examples' own fields. The first examples settle the dimensions."""

    def __init__(self, dimensions: Dimensions) -> None:
        self.dimensions = dimensions.picking(None, lenient=True)

    def __call__(self, ids: Ints, records: list[Record]) -> ByDimension:
        place = place_among(example_number, ids)
        table, dimensions = unfold_and_bind(measure_records(records, place), len(records), self.dimensions, place)
        dims, measured = dimensions.planned(table.dims), dimensions.planned(table.measured_dims)
        lost, used = set(dims) - set(measured), dimensions.used  # Lists that turn out irregular are no dimension.
        if lost and (used.isdisjoint(measured) or lost & used.union(dimensions.declared_names)):
            raise ValueError(f"Example {ids[0]} lacks a field of the dimensions {dims}. Mend the example.")
        self.dimensions = replace(dimensions, names=measured)
        return {dim: table.sizes[:, dims.index(dim)] for dim in measured}


def _each(read: Callable[[int], Record], ids: Ints) -> list[Record]:
    return list(map(read, ids.tolist()))


def examples_of(read: Callable[[int], Record], count: int, digest: Callable[[], str] | None = None) -> Examples:
    return Examples(count, partial(_each, read), digest)


def measure(
    read: Callable[[int], Record], count: int, dimensions: Dimensions, how: Measuring = _HERE
) -> tuple[Ints, Dimensions]:
    """Read each example once for its sizes, and keep none: the data may be large, or differ at each reading."""
    found = how.run(fields := _Fields(dimensions), examples_of(read, count))
    return np.column_stack(list(found.values())), replace(fields.dimensions, names=tuple(found))
