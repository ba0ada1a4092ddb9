"""The fields of examples that are read one by one. The first settle them, so that every item has the same."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from infeed.arrays.types import Ints
from infeed.feed.reading import Unreadable
from infeed.sources.source import Source
from infeed.store.from_python import is_untyped, table_from_records
from infeed.store.table import Field, Record, Table, example_number, place_among, typed_fields

_PROBES = 256  # examples looked at for the types of the fields, if those at hand do not show them


class Sample(NamedTuple):
    dims: tuple[str, ...]
    fields: tuple[tuple[str, Field], ...]

    def table(self, source: Source, records: list[Record], ids: Ints) -> Table:
        dimensions, place = replace(source.schema.dimensions, names=self.dims), place_among(example_number, ids)
        return table_from_records(records, dimensions, place=place, like=dict(self.fields), borrow=True)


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
    table = table_from_records(records, source.schema.dimensions, place=lambda i: example_number(ids[i]))
    return Sample(table.dims, tuple(typed_fields(table.fields).items()))
