"""Examples in columns, which kernels gather with no Python for each example."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.types import Ints
from infeed.readers.sequences import read_many
from infeed.sources.schema import Schema
from infeed.sources.source import Source
from infeed.store.dimensions import TARGETS
from infeed.store.fingerprint import digest, has_unsorted_keys, table_digests
from infeed.store.table import Table


class Originals(NamedTuple):
    """The user's own form of the examples. Only a collate function has a use for it."""

    data: Any


def settled(schema: Schema, table: Table, exact: bool) -> Schema:
    """With what the table's fields tell."""
    if schema.dimensions.planned(
        table.measured_dims
    ):  # Otherwise the fields that a transform makes are free to name them.
        schema = replace(schema, dimensions=replace(schema.dimensions, names=schema.dimensions.planned(table.dims)))
    # Revision 1 took targets that are the data's own for no field, or for an ordinary one.
    revision = max(schema.revision, 2 if TARGETS in table.fields and schema.text.tokenizer is None else 1)
    return replace(schema, fields=table.fields, revision=revision, complete=True, exact=exact)


class Stored(Source):
    """
    Args:
        schema: What the table does not tell.
        declared: Sizes that the user gave, which replace the measured ones.
        originals: The dataset or list that the table was made from, if its examples are the same.
        digests: Of the columns, if they are known.
        reopen: A call that makes this source again, and is pickled in its place. For data that lies in files.
    """

    def __init__(
        self,
        table: Table,
        schema: Schema,
        declared: Ints | None = None,
        *,
        originals: Any = None,
        digests: list[dict[str, str]] | None = None,
        reopen: Callable[[], Source] | None = None,
    ) -> None:
        dimensions = schema.dimensions
        if unknown := dimensions.fixed - table.fields.keys() - {name for name, _ in dimensions.declared}:
            raise ValueError(f"fixed names {sorted(unknown)}, but the fields are {list(table.fields)}.")
        dims = dimensions.planned(table.dims)
        self._table, self._sizes = (
            table,
            np.ascontiguousarray(table.sizes[:, : len(dims)]) if dims != table.dims else table.sizes,
        )
        self._originals = None if originals is None else Originals(originals)
        self._digests, self._reopen = digests, reopen
        if declared is not None:
            self._sizes = self._sizes.copy()
            self._sizes[:, [dims.index(dim) for dim in dimensions.sized or dims]] = declared
        schema = settled(schema, table, exact=declared is None)
        if schema.revision < 2 and not digests and has_unsorted_keys(table.columns.values(), len(table)):
            schema = replace(schema, revision=2)
        super().__init__(schema, len(table))

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._sizes if ids is None else self._sizes.take(ids, axis=0)

    def columns_of(self, ids: Ints | None) -> Table:
        return self._table.select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        return read_many(self._originals.data, ids) if raw and self._originals else map(self._table.example, ids)

    def _digest(self) -> str:
        return digest(self._sizes, *self._digests or table_digests(self._table))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self._reopen, ()) if self._reopen else super().__reduce_ex__(protocol)
