"""A Python sequence as a Source: copied into columns if it is a list, and else read on demand."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.readers.input import no_examples
from infeed.readers.names import choose_names
from infeed.readers.sequences import check_sequence, text_blocks
from infeed.sources.on_demand import OnDemand, measure
from infeed.sources.opening import open_columns, with_labels_apart
from infeed.sources.options import Options
from infeed.sources.schema import Schema
from infeed.sources.source import Source
from infeed.sources.views import Assigned
from infeed.store.binding import bind
from infeed.store.column import Measured
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.from_arrow import measure_table, stored_targets
from infeed.store.from_python import as_record, measure_records
from infeed.store.table import Record, Table, example_number
from infeed.store.targets import SPANS
from infeed.text.findings import Findings
from infeed.text.texts import TYPES
from infeed.text.tokenising import TextInfo, Tokenising


class _Untokenised:
    """What tokenising leaves of each example. A None holds the place of each field that it `made`."""

    def __init__(
        self, data: Any, columns: Mapping[str, str] | None, consumed: list[str], made: list[str], rows: Ints
    ) -> None:
        self._rows = rows  # the record of each example
        self._data, self._columns, self._consumed, self._made = data, columns, set(consumed), made

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Record:
        given = as_record(self._data[int(self._rows[index])], self._columns)
        record: Record = {}
        for name, old in choose_names(list(given), None, example_number).items():
            if name in self._consumed:
                record |= dict.fromkeys([name] if name in self._made else self._made)
            else:
                record[name] = given[old]
        return record


def open_sequence(data: Any, options: Options) -> Source:
    check_sequence(data)
    if len(data) == 0:
        raise no_examples("The data")
    in_memory, columns, schema = (
        isinstance(data, list | tuple | np.ndarray),
        options.read.columns,
        Schema(options.dimensions),
    )
    made: dict[str, Measured] = {}
    if options.text:
        tokenising = Tokenising(text_blocks(data, options.read), "The data", options.text)
        assert tokenising.layout is not None
        made, rows, findings = _made_columns(tokenising)
        findings.warn(options.text.told)
        if len(rows) > len(data):
            options = _repeated(options, len(data), rows)
        if like := options.like:  # A saved state may list fields that an earlier release left out of the tokens.
            kept = like.keys() - tokenising.layout.consumed | made.keys()
            options = replace(options, like={name: field for name, field in like.items() if name in kept})
        data, columns = _Untokenised(data, columns, tokenising.layout.consumed, list(made), rows), None
        options = _with_token_sizes(options.apart(tokenising.separate), made)
        schema = replace(schema, text=tokenising.info or TextInfo(), revision=findings.revision)
    if in_memory and options.sizes is None:
        return _copied(data, columns, made, options, schema)
    return _on_demand(data, columns, made, options, schema)


def _made_columns(tokenising: Tokenising) -> tuple[dict[str, Measured], Ints, Findings]:
    """The ids and their targets, which are all held in memory, and the record of each example."""
    tables, rows, findings, first = [], [], Findings(), 0
    for made in tokenising.run(lambda made: made, "Tokenising"):
        tables.append(pa.table({n: v for n, v in made.block.columns.items() if not isinstance(v, list)}))
        rows.append(first + (np.arange(made.block.rows) if made.rows is None else made.rows))
        findings.add(made.findings)
        first += made.records.rows
    table = pa.concat_tables(tables)
    ids = table.select([name for name in table.column_names if name != SPANS])
    measured = measure_table(ids, None, example_number) | stored_targets(table, None, example_number)
    return measured, np.concatenate(rows), findings


def _repeated(options: Options, count: int, rows: Ints) -> Options:
    """Sizes are declared for each record, and hold for each of its examples."""
    if (sizes := options.declared(count)[1]) is None:
        return options
    by_name = isinstance(options.sizes, Mapping)
    return replace(options, sizes=dict(zip(options.sizes, sizes[rows].T, strict=True)) if by_name else sizes[rows])


def _own_dimensions(made: dict[str, Measured]) -> list[str]:
    """The fields that are not just more about each token."""
    return [name for name in made if name != TARGETS and not (name == TYPES and TOKENS in made)]


def _with_token_sizes(options: Options, made: dict[str, Measured]) -> Options:
    if not isinstance(sizes := options.sizes, Mapping):
        return options
    known = {options.dimensions.declared.get((name, 0), name): made[name][1][0] for name in _own_dimensions(made)}
    return replace(options, sizes={**sizes, **{dim: found for dim, found in known.items() if dim not in sizes}})


def _copied(data: Any, columns: Any, made: dict[str, Measured], options: Options, schema: Schema) -> Source:
    records = [as_record(data[i], columns) for i in range(len(data))]
    names = list(options.like or records[0])
    like = options.like and {name: field for name, field in options.like.items() if name not in made}
    for record in records if made else ():
        for name in made:
            record.pop(name, None)
    measured = measure_records(records, example_number, like) | made
    measured = {name: measured[name] for name in (*names, *measured) if name in measured}
    originals = list(data) if columns is None and not options.text else None
    return open_columns(measured, len(data), options, schema, example_number, originals=originals)


def _on_demand(data: Any, columns: Any, made: dict[str, Measured], options: Options, schema: Schema) -> Source:
    dimensions, sizes = options.declared(len(data))
    held = _held_table(made, len(data), options)
    if sizes is not None:
        if missing := [dim for dim in dimensions.declared_names if dim not in (dimensions.sized or [dim])]:
            raise ValueError(f"sizes has no entry for the dimensions {missing}. Add one for each.")
        dimensions = replace(dimensions, names=dimensions.sized or None)
    else:

        def read(index: int) -> Record:
            return as_record(data[index], columns) | held.example(index)

        # Sizes are measured a few at a time, so one example that disagrees need not be alone.
        (sizes, dimensions), schema = with_labels_apart(
            lambda tried: measure(read, len(data), tried), replace(schema, dimensions=dimensions), least=1
        )
    source = OnDemand(data, sizes, replace(schema, dimensions=dimensions), columns)
    return Assigned(source, held, foreign=False) if made else source


def _held_table(made: dict[str, Measured], count: int, options: Options) -> Table:
    dimensions = options.dimensions
    varying = [name for name in _own_dimensions(made) if name not in dimensions.fixed]
    names = tuple(dict.fromkeys(dimensions.declared.get((name, 0), name) for name in varying))
    return bind(made, count, replace(dimensions, names=names))
