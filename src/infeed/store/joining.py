"""Several tables as one, over the same memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, example_number
from infeed.store.column import Column, Faults, Mixed, Objects, Spans, Values, nothing
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.numbers import Chunk, Numbers, common_dtype, joined_numbers
from infeed.store.table import Field, Table, Whole
from infeed.store.targets import spans_of


def joined_fields(parts: Sequence[dict[str, Field]]) -> dict[str, Field]:
    """Every field, with the axes that it first has and the common dtype of the parts that have those.

    A number that this dtype does not hold, such as a 64-bit id beside floats, is an error in the batch that needs it.
    """
    fields: dict[str, Field] = {}
    for part in parts:
        for name, field in part.items():
            first = fields.setdefault(name, field)
            if first.dtype != field.dtype and _fits(field, first):
                fields[name] = Field(common_dtype(first.dtype, field.dtype), first.axes)
    if TARGETS in fields:
        fields[TARGETS] = Field(np.dtype(np.int32), fields[TARGETS].axes)
    return fields


def _fits(field: Field | None, joined: Field) -> bool:
    return field is not None and field.axes == joined.axes and field.dtype.hasobject == joined.dtype.hasobject


def join(
    tables: Sequence[Table], fields: dict[str, Field], planned: tuple[str, ...], unplanned: tuple[str, ...]
) -> Table:
    """The examples of `tables` in turn. A field is faulty in a table that lacks it, or has it with other axes.

    The dimensions that all the tables have come in the order of `planned`.
    """
    candidates = dict.fromkeys([*planned, *tables[0].dims])
    dims = tuple(dim for dim in candidates if dim not in unplanned and all(dim in one.dims for one in tables))
    dims += unplanned
    sizes = np.concatenate([_sizes(table, dims) for table in tables])
    made: dict[Any, Any] = {}  # Most columns share their rows.
    columns = {}
    for name, field in fields.items():
        parts = [_spans(table) if name == TARGETS else _part(table, name, field) for table in tables]
        firsts = starts_of(np.array([len(part.values) for part in parts]))
        if (key := (firsts.tobytes(), *(id(part.rows) for part in parts))) not in made:
            made[key] = _rows(parts, firsts)
        columns[name] = Column(_values(name, [part.values for part in parts], firsts, field.dtype), made[key])
        if any(part.faulty for part in parts):
            columns[name] = columns[name]._replace(faulty=_faults(parts, firsts))
    starts = starts_of(np.array([len(table) for table in tables]))
    joined = Table(dims, fields, columns, sizes, example_number, prefetch=partial(_prefetch, tables, starts))
    joined.wholes = {name: _whole(tables, starts, name) for name in {name for one in tables for name in one.wholes}}
    return joined


def by_owner(starts: Ints, ids: Ints) -> Iterator[tuple[int, slice | Ints, Ints]]:
    """Each range between `starts` that has some of `ids`: its number, their places in `ids`, and their ids in it."""
    owners = (np.searchsorted(starts, ids, side="right") - 1).astype(np.min_scalar_type(len(starts)))
    order = np.argsort(owners, kind="stable") if (owners[1:] < owners[:-1]).any() else None
    bounds = starts_of(np.bincount(owners))
    for owner in np.flatnonzero(np.diff(bounds)).tolist():
        span = slice(*bounds[owner : owner + 2].tolist())
        places = span if order is None else order[span]
        yield owner, places, ids[places] - starts[owner]


def _prefetch(tables: Sequence[Table], starts: Ints, examples: Ints) -> None:
    for part, _, some in by_owner(starts, examples):
        tables[part].prefetch(some)


def _whole(tables: Sequence[Table], starts: Ints, name: str) -> Whole:
    """A field that some of the tables have unfolded, as each of them gives it in its examples."""
    parts = dict.fromkeys(part for table in tables if name in table.wholes for part in table.wholes[name].parts)
    takes: list[Callable[[Ints], Array]] = [partial(_as_given, table, name) for table in tables]
    return Whole(Column(Objects(int(starts[-1]), partial(_take, takes, starts), None)), tuple(parts))


def _as_given(table: Table, name: str, examples: Ints) -> Array:
    return np.fromiter((table.example(index).get(name) for index in examples.tolist()), object, len(examples))


def _sizes(table: Table, dims: tuple[str, ...]) -> Ints:
    """0 along an unplanned dimension that the table lacks."""
    sizes = np.zeros((len(table), len(dims)), np.int32)
    for d, dim in enumerate(dims):
        if dim in table.dims:
            sizes[:, d] = table.sizes[:, table.dims.index(dim)]
    return sizes


def _nothing(rows: int, dtype: np.dtype[Any]) -> Chunk:
    return Chunk(rows, None, np.empty(0, dtype))


def _part(table: Table, name: str, field: Field) -> Column:
    if _fits(table.fields.get(name), field):
        return table.columns[name]
    count = len(table)
    values = (
        Objects(count, nothing, "") if field.dtype.hasobject else Numbers([_nothing(count, field.dtype)], field.dtype)
    )
    faults = Faults.missing(name, count)
    return Column(values, faulty=replace(faults, held=_unlike) if name in table.fields else faults)


def _unlike(rows: Ints) -> Array:
    """Stands for values of another type, which are not absent."""
    return np.full(len(rows), Ellipsis, object)


def _faults(parts: list[Column], firsts: Ints) -> Faults:
    """What a part without faults holds is never asked for: a joined table is not fingerprinted."""
    masks = [part.faulty.mask if part.faulty else np.zeros(len(part.values), bool) for part in parts]
    helds = [part.faulty.held if part.faulty else nothing for part in parts]
    return Faults(np.concatenate(masks), partial(_take, helds, firsts), partial(_cause, parts, firsts))


def _cause(parts: list[Column], firsts: Ints, row: int) -> BadExample:
    part = int(np.searchsorted(firsts, row, side="right")) - 1
    faulty = parts[part].faulty
    assert faulty is not None
    return faulty.cause(row - int(firsts[part]))


def _spans(table: Table) -> Column:
    if TARGETS in table.fields and isinstance(table.columns[TARGETS].values, Spans):
        return table.columns[TARGETS]
    return Column(spans_of(*table.turns_or_whole().as_runs(len(table))))


def _rows(parts: list[Column], firsts: Ints) -> Ints | None:
    if all(part.rows is None for part in parts):
        return None
    rows = (np.arange(len(part.values)) if part.rows is None else part.rows for part in parts)
    return np.concatenate([first + some for first, some in zip(firsts, rows, strict=False)])


def _values(name: str, parts: list[Any], firsts: Ints, dtype: np.dtype[Any]) -> Values:
    if isinstance(parts[0], Objects):
        blanks = {part.blank for part in parts}
        takes = [part.take for part in parts]
        return Objects(int(firsts[-1]), partial(_take, takes, firsts), blanks.pop() if len(blanks) == 1 else None)
    if isinstance(parts[0], Spans):
        return Spans(joined_numbers([part.cuts for part in parts], dtype))
    narrow = (np.dtype(np.uint16), dtype) if dtype in (np.int32, np.int64) and name == TOKENS else ()
    if all(isinstance(part, Numbers) and part.dtype in narrow for part in parts):
        return joined_numbers(parts, dtype)
    layers = [{one.dtype: one for one in (part.parts if isinstance(part, Mixed) else [part])} for part in parts]
    joined = []
    for kind in dict.fromkeys(kind for layer in layers for kind in layer):
        pairs = zip(layers, parts, strict=True)
        each = [layer[kind] if kind in layer else Numbers([_nothing(len(part), kind)], kind) for layer, part in pairs]
        joined.append(joined_numbers(each, kind))
    return joined[0] if [one.dtype for one in joined] == [dtype] else Mixed(name, joined, dtype)


def _take(takes: list[Callable[[Ints], Array]], firsts: Ints, rows: Ints) -> Array:
    taken = np.empty(len(rows), object)
    for part, places, some in by_owner(firsts, rows):
        taken[places] = takes[part](some)
    return taken
