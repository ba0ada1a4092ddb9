"""The fields of examples that are read one by one. The first settle them, so that every item has the same."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, NamedTuple

from infeed.arrays.types import Ints
from infeed.feed.reading import Unreadable
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS, Dimensions
from infeed.store.from_python import is_untyped, table_from_records
from infeed.store.table import Field, Record, Table, example_number, place_among, typed_fields

_PROBES = 256  # examples looked at for the types of the fields, if those at hand do not show them


class Sample(NamedTuple):
    dims: tuple[str, ...]
    fields: tuple[tuple[str, Field], ...]

    def table(self, source: Source, records: list[Record], ids: Ints) -> Table:
        like, place = dict(self.fields), place_among(example_number, ids)
        dimensions = replace(_dimensions(source, like), names=self.dims)
        return table_from_records(records, dimensions, place=place, like=like, borrow=True)


def _dimensions(source: Source, fields: Container[str]) -> Dimensions:
    """Tokens that a transform hands on as `labels` keep their sizes."""
    dimensions = source.schema.dimensions
    tokens, names = dimensions.of_tokens, dimensions.names or dimensions.sized
    if tokens in names and "labels" not in names and "labels" in fields and TOKENS not in fields:
        return replace(dimensions, declared={("labels", 0): tokens} | dimensions.declared)
    return dimensions


def _as_planned(table: Table, source: Source) -> tuple[str, ...]:
    """In the order of the sizes: by name, and those that a transform has renamed by their order."""
    planned = source.schema.dimensions.names or source.schema.dimensions.sized
    if not planned and source.schema.complete:
        planned = source.dims
    if not planned:
        return table.dims
    held = {axis for field in table.fields.values() for axis in field.axes}
    found = [dim for dim in table.dims if dim in held or len(table.dims) == len(planned)]
    if len(found) != len(planned):
        raise ValueError(
            f"Transformed examples have the dimensions {found}, but sizes are known for {list(planned)}. "
            "Declare an upper bound for each with load(..., sizes={...}), or name lists of constant length in fixed=."
        )
    renamed = (dim for dim in found if dim not in planned)
    return tuple(dim if dim in found else next(renamed) for dim in planned)


def take_sample(
    source: Source, records: list[Record], ids: list[int], probe: Callable[[int], tuple[int, Any]]
) -> Sample:
    """From `records`; if a field is an empty list in all, from the first examples too, which `probe` reads."""
    records, ids = list(records), list(ids)
    for example in range(min(len(source), _PROBES)):
        if records and not any(all(is_untyped(record.get(key)) for record in records) for key in records[0]):
            break
        id, record = probe(example)
        if not isinstance(record, Unreadable):
            records.append(record)
            ids.append(id)
    if not records:
        raise ValueError('No example could be read, so the fields are unknown. on_error="raise" shows why.')
    table = table_from_records(records, _dimensions(source, records[0]), place=lambda i: example_number(ids[i]))
    return Sample(_as_planned(table, source), tuple(typed_fields(table.fields).items()))
