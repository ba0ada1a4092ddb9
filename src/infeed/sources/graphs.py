"""A dataset of PyTorch Geometric as a Source, whose dimensions are nodes and edges."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.readers.geometric import (
    EDGES,
    NODE_FIELDS,
    NODES,
    GraphRecord,
    GraphRecords,
    Unjoinable,
    holds_nodes,
    is_in_memory,
    shows_graphs,
    starts_with_graph,
    stored_columns,
)
from infeed.readers.objects import check_sequence
from infeed.sources.options import Options
from infeed.sources.schema import Schema
from infeed.sources.sequences import open_sequence
from infeed.sources.source import Source, View
from infeed.sources.stored import open_columns
from infeed.sources.views import Change
from infeed.store.column import Measured
from infeed.store.errors import StoreError
from infeed.store.from_python import measure_records
from infeed.store.numbers import UNKNOWN
from infeed.store.table import place_among

_LEVELS = ("nodes", "edges")
_SAMPLE = 256  # graphs that are read on demand, to see what their fields belong to. A later one that differs raises.


def open_dataset(data: Any, options: Options) -> Source:
    """Any sequence. Graphs that come with other sizes than their nodes and edges are left to a collate function."""
    check_sequence(data)
    if (sizes := options.sizes) is not None:
        if isinstance(sizes, Mapping) and sizes.keys() == set(_LEVELS) and starts_with_graph(data):
            with suppress(Unjoinable):
                return _open_graphs(data, options)
        return open_sequence(data, options)
    if shows_graphs(data) and len(data):
        return _open_graphs(data, options)
    try:
        return open_sequence(data, options)
    except StoreError:
        raise
    except ValueError:  # Other datasets are spared a second reading of their first example.
        if options.text or not starts_with_graph(data):
            raise
    return _open_graphs(data, options)


def _open_graphs(data: Any, options: Options) -> Source:
    columns, in_memory = options.read.columns, options.sizes is None and is_in_memory(data)
    if in_memory and not (columns or options.text or options.read.skips) and (stored := stored_columns(data)):
        every, rows = stored
        shown = {
            name: (column._replace(rows=rows), [size if isinstance(size, int) else size[rows] for size in shape])
            for name, (column, shape) in every.items()
        }
        options = _with_levels(options, every)
        return open_columns(shown, len(rows), options, Schema(options.dimensions), example_number, originals=data)
    records, seen = GraphRecords(data, columns), np.arange(0, len(data), 1 if in_memory else 1 + len(data) // _SAMPLE)
    sample = [records[index] for index in seen.tolist()]
    options = _with_levels(options, measure_records(list(map(dict, sample)), place_among(example_number, seen)))
    options = replace(options, read=replace(options.read, columns=None))
    return View([open_sequence(sample if in_memory else records, options)], Change(original=_graph_of))


def _with_levels(options: Options, measured: Mapping[str, Measured]) -> Options:
    """With what each field belongs to, by its length in all these graphs, unless the options say."""

    def axis_of(name: str) -> int:
        return len(measured[name][1]) - 1 if holds_nodes(name) else 0

    given = options.dimensions
    lengths = {name: np.asarray(shape[axis_of(name)]) for name, (_, shape) in measured.items() if shape}
    counted = [name for name in (*NODE_FIELDS, NODES) if name in lengths]
    if not counted or len(measured[EDGES][1]) != 2:
        raise ValueError(
            f"The graphs have the fields {list(measured)}. Give them x or pos as an array, or neither, and "
            "edge_index as [2, edges]."
        )
    counts = {"nodes": lengths[counted[0]], "edges": lengths[EDGES]}
    members = {"nodes": [(name, 0) for name in (NODES, *counted)], "edges": [(EDGES, 1)]}
    declared = {member: level for level in options.sizes or _LEVELS for member in members[level]}
    fixed, unplanned = {name for name in lengths if axis_of(name)}, dict[str, int | None]()
    for name, own in lengths.items():
        if (member := (name, axis_of(name))) in declared or member in given.declared or name in given.fixed:
            continue
        if (level := name if given.is_unplanned(name) else _level(name, own, counts)) is None:
            fixed.add(name)
            continue
        declared[member] = level
        if level not in counts:
            unplanned[level] = None
    dimensions = replace(
        given, declared=declared | given.declared, fixed=given.fixed | fixed, unplanned=unplanned | given.unplanned
    )
    return replace(options, dimensions=dimensions)


def _level(name: str, lengths: Ints, counts: Mapping[str, Ints]) -> str | None:
    """Nodes, edges, None for the graph, or its own name. Where the lengths allow several, the name decides."""
    known = lengths != UNKNOWN
    fitting = [level for level, count in counts.items() if (count == lengths)[known].all()]
    if named := [level for level in fitting if level[:-1] in name]:
        return named[0]
    if (lengths[known] == 1).all():
        return None
    return fitting[0] if fitting else name if np.ptp(lengths[known]) else None


def _graph_of(example: Any) -> Any:
    """A collate function gets the graphs that the records were made from."""
    return example.graph if isinstance(example, GraphRecord) else example
