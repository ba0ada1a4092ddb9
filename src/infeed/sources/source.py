"""What `load` returns: examples, and the size of each."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.sources.column import UNKNOWN, Chunk, Numbers
from infeed.sources.dimensions import Dimensions
from infeed.sources.fingerprint import digest
from infeed.sources.from_python import Record, as_record, table_from_records
from infeed.sources.table import Table


@dataclass(frozen=True)
class Tokens:
    """What tokenising leaves for the collates, beside `input_ids`."""

    pad_id: int | None = None
    eos_id: int | None = None
    closing: int = 0  # special tokens at the end of every example, which truncation keeps
    # The tokens of responses and assistant turns: one field "spans", which holds start, end, start, end, ...
    # for each example. None for plain text.
    targets: Table | None = None


def targets_table(cuts: Ints, starts: Ints) -> Table:
    """`Tokens.targets`, given the starts and ends of all spans in turn, and where each example's begin."""
    column = Numbers([Chunk(len(starts) - 1, starts, cuts)], cuts.dtype)
    return Table({"spans": (column, [np.diff(starts)])}, len(column), Dimensions())


class Source(ABC):
    """A sequence of examples, each a dict, with their sizes. Made by `infeed.load`."""

    def __init__(self, sizes: Ints, dimensions: Dimensions) -> None:
        self._sizes = sizes.view()
        self._sizes.flags.writeable = False
        self._dimensions = dimensions
        self._tokens: Tokens | None = None

    @property
    def sizes(self) -> Ints:
        """int32 `[n]`, or `[n, k]` for several dimensions."""
        return self._sizes[:, 0] if self._sizes.shape[1] == 1 else self._sizes

    @property
    @abstractmethod
    def dims(self) -> tuple[str, ...]:
        """The names of the dimensions, in the order of the columns of `sizes`."""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the data, the same in every process."""
        return self._digest()

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> Record:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no example {index}: the source has {len(self)}.")
        return self._read(index % len(self))

    def __iter__(self) -> Iterator[Record]:
        return map(self._read, range(len(self)))

    def __repr__(self) -> str:
        return f"<Source of {len(self):,} examples>"

    @abstractmethod
    def _read(self, index: int) -> Record: ...

    @abstractmethod
    def _digest(self) -> str: ...


class Stored(Source):
    """Examples in columns, which kernels gather with no Python for each example."""

    def __init__(
        self, table: Table, dimensions: Dimensions, declared: Ints | None = None, tokens: Tokens | None = None
    ) -> None:
        """`declared` holds the sizes that the user gave, which replace the measured ones."""
        if unknown := dimensions.fixed - table.fields.keys():
            raise ValueError(f"fixed names {sorted(unknown)}, but the fields are {list(table.fields)}.")
        sizes = table.sizes
        if declared is not None:
            sizes = sizes.copy()
            sizes[:, [table.dims.index(dim) for dim in dimensions.sized or table.dims]] = declared
        # If no field has a dimension yet, the fields that a transform makes are free to name them.
        super().__init__(sizes, replace(dimensions, names=table.dims) if table.measured_dims else dimensions)
        self._table, self._tokens = table, tokens

    @property
    def dims(self) -> tuple[str, ...]:
        return self._table.dims

    def _table_for(self, examples: Ints) -> Table:
        """The table, once it is safe to read these examples from it."""
        return self._table

    def _read(self, index: int) -> Record:
        return self._table_for(np.array([index])).example(index)

    def _column_digests(self) -> list[dict[str, str]]:
        tables = [self._table, self._tokens.targets if self._tokens else None]
        return [table.column_digests() for table in tables if table is not None]

    def _digest(self) -> str:
        return digest(self._sizes, *self._column_digests())


class OnDemand(Source):
    """A Python sequence whose examples are read only when a batch needs them."""

    def __init__(self, data: Any, sizes: Ints, dimensions: Dimensions, columns: Mapping[str, str] | None) -> None:
        super().__init__(sizes, dimensions)
        self._data, self._columns = data, columns

    @property
    def dims(self) -> tuple[str, ...]:
        return self._dimensions.names or table_from_records([self[0]], self._dimensions).dims

    def _read(self, index: int) -> Record:
        return as_record(self._data[index], self._columns)

    def _digest(self) -> str:
        return digest(self._sizes)


def measure_on_demand(data: Any, dimensions: Dimensions, columns: Mapping[str, str] | None) -> OnDemand:
    """Read `data` once for its sizes, and keep none of it: it may be large, or differ at each reading."""
    blocks = []
    for first in range(0, len(data), 64):
        records = [as_record(data[i], columns) for i in range(first, min(len(data), first + 64))]
        table = table_from_records(records, dimensions, place=lambda i, first=first: f"Example {first + i}")  # type: ignore[misc]
        dimensions = replace(dimensions, names=table.dims)
        if (table.sizes == UNKNOWN).any():
            raise ValueError(f"Example {first} lacks a field of the dimensions {table.dims}. Mend the example.")
        blocks.append(table.sizes)
    return OnDemand(data, np.concatenate(blocks), dimensions, columns)
