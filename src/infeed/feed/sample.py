"""The fields of examples that are read one by one. The first settle them, so that every item has the same."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import Place, example_number
from infeed.feed.reading import FailedExample
from infeed.sources.source import Source
from infeed.store.column import Measured
from infeed.store.dimensions import TOKENS, Dimensions
from infeed.store.from_python import is_untyped, measure_records
from infeed.store.table import Field, Record, Table, place_among, typed_fields
from infeed.store.unfolding import table_from_records, unfold_and_bind

_PROBES = 256  # examples looked at for the types of the fields, if those at hand do not show them
_ENOUGH = 16  # examples to tell that a new list does not vary


class Sample(NamedTuple):
    dimensions: Dimensions
    fields: tuple[tuple[str, Field], ...]

    def table(self, records: list[Record], ids: Ints) -> Table:
        place = place_among(example_number, ids)
        return table_from_records(records, self.dimensions, place=place, like=dict(self.fields), borrow=True)


def _dimensions(source: Source, measured: Mapping[str, Measured], apart: Collection[str]) -> tuple[Dimensions, bool]:
    """Tokens that a transform hands on as `labels` keep their sizes. Other new lists are only padded, if they vary.

    Also whether there is a new list that has one length in all these examples.
    """
    schema, dimensions, in_doubt = source.schema, source.schema.dimensions, False
    tokens, names = dimensions.of_tokens, dimensions.names or dimensions.sized
    has_tokens = tokens in names or dimensions.is_unplanned(tokens)
    if has_tokens and "labels" not in names and "labels" in measured and TOKENS not in measured:
        dimensions = replace(dimensions, declared={("labels", 0): tokens} | dimensions.declared)
    held = {*measured, *(dim for (name, _), dim in dimensions.declared.items() if name in measured)}
    if not (names and held.issuperset(names) and (schema.complete or dimensions.sized)):
        return dimensions, False  # A list may be a dimension under another name, or metadata that was set aside.
    for name, (column, shape) in measured.items():
        is_known = name in (*names, *dimensions.fixed, *schema.fields) or (name, 0) in dimensions.declared
        if not shape or column.faulty or is_known:
            continue
        is_new = name not in dimensions.used
        if name in apart or (is_new and np.ptp(shape[0]) > 0):
            dimensions = dimensions.without_planning(name).apart([name])
        else:
            in_doubt |= is_new
    return dimensions, in_doubt


def _as_planned(table: Table, dimensions: Dimensions, source: Source) -> tuple[str, ...]:
    """In the order of the sizes: by name, and those that a transform has renamed by their order."""
    planned, dims = dimensions.names or dimensions.sized, dimensions.planned(table.dims)
    if not planned and source.schema.complete:
        planned = source.dims
    if not planned:
        return dims
    held = {axis for field in table.fields.values() for axis in field.axes}
    found = [dim for dim in dims if dim in held or len(dims) == len(planned)]
    if len(found) != len(planned):
        raise ValueError(
            f"Transformed examples have the dimensions {found}, but sizes are known for {list(planned)}. Declare an "
            "upper bound for each with load(..., sizes={...}), name those that need only be padded in unplanned=, or "
            "name lists of constant length in fixed=."
        )
    renamed = (dim for dim in found if dim not in planned)
    return tuple(dim if dim in found else next(renamed) for dim in planned)


def _shows_types(records: list[Record], optional: Iterable[str]) -> bool:
    """Whether each field has a value in some record, other than an empty list."""
    names = dict.fromkeys(chain(*records, optional))
    return bool(records) and all(any(_is_typed(record, name) for record in records) for name in names)


def _is_typed(record: Mapping[str, Any], name: str) -> bool:
    if name not in record and "." in str(name):
        head, rest = name.split(".", 1)
        return isinstance(inner := record.get(head), Mapping) and _is_typed(inner, rest)
    value = record.get(name)
    return value is not None and not is_untyped(value)


def _measured(seen: list[tuple[int, Record]]) -> tuple[dict[str, Measured], Place]:
    place = place_among(example_number, np.array([id for id, _ in seen]))
    return measure_records([record for _, record in seen], place), place


def take_sample(
    source: Source,
    records: list[Record],
    ids: list[int],
    probe: Callable[[int], tuple[int, Any]],
    apart: Collection[str],
) -> Sample:
    """From `records`; if they leave a field in doubt, from the first examples too, which `probe` reads."""
    seen = list(zip(ids, records, strict=True))
    probed = (one for one in map(probe, range(min(len(source), _PROBES))) if not isinstance(one[1], FailedExample))
    optional = source.schema.dimensions.optional
    while not _shows_types([record for _, record in seen], optional) and (one := next(probed, None)):
        seen.append(one)
    if not seen:
        raise ValueError('No example could be read, so the fields are unknown. on_error="raise" shows why.')
    measured, place = _measured(seen)
    dimensions, in_doubt = _dimensions(source, measured, apart)
    if in_doubt and len(seen) < _ENOUGH:
        seen += islice(probed, _ENOUGH - len(seen))
        measured, place = _measured(seen)
        dimensions, _ = _dimensions(source, measured, apart)
    table, dimensions = unfold_and_bind(measured, len(seen), dimensions, place)
    fields = tuple(typed_fields(table.fields).items())
    return Sample(replace(dimensions, names=_as_planned(table, dimensions, source)), fields)
