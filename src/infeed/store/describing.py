"""What the manifest and the index say of some part files, and how that is put together for files described apart."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import example_number
from infeed.store.checksums import checksum
from infeed.store.column import Column, Faults, Measured, Objects
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.exact import OBJECTS, VALUES, exact_values
from infeed.store.fingerprint import Digests, column_digest, derived, digest, sampled
from infeed.store.from_arrow import measure, stored_targets
from infeed.store.from_python import measure_records
from infeed.store.index import IndexBuilder
from infeed.store.manifest import DECLARED, RECORDS, Json, Planning, fields_as_json
from infeed.store.numbers import Numbers
from infeed.store.planes import as_text
from infeed.store.prepared import digests_of
from infeed.store.table import Summary
from infeed.store.targets import SPANS, span_runs, spans_of
from infeed.store.unfolding import unfold_and_bind


class Described(NamedTuple):
    """Some part files, which share an index file."""

    keys: Json  # of the manifest, with the positions of that file
    entry: Json  # its entry in `indexes`, but for its name


def _with_index(keys: Json, index: IndexBuilder, spots: Array, planned: Ints | None) -> tuple[Described, bytes]:
    content = b"".join(entries := list(index.packed(spots)))
    entry: Json = {"size": len(content), "checksum": checksum(content), "entries": as_text(list(map(len, entries)))}
    if planned is not None:
        entry |= {"totals": as_text(np.diff(starts_of(planned[:, 0])[starts_of(spots["rows"])]))}
    return Described(keys | index.description(), entry), content


def describe(
    table: pa.Table, spots: Array, is_text: bool, planning: Planning | None, ids: str | None
) -> tuple[Described, bytes]:
    """The examples of the blocks at `spots`, and the content of their index file.

    Without `planning` the data gets no binding. Entries of the cache, and data that unfolds, are always opened whole.
    `ids` is the dtype of the token ids, if they are stored in a narrower one.
    """
    count, apart = table.num_rows, (DECLARED, RECORDS, SPANS) if is_text else (DECLARED, RECORDS)
    measured = {name: _measured(name, table[name]) for name in table.column_names if name not in apart}
    if ids and isinstance(narrow := measured[TOKENS][0].values, Numbers):
        measured[TOKENS] = Column(Numbers(narrow.chunks, np.dtype(ids))), measured[TOKENS][1]
    index = IndexBuilder()
    described: Json = {
        "columns": {name: _column_entry(one, index) for name, one in measured.items()},
        "digests": {name: column_digest(one[0], count, array=table[name]) for name, one in measured.items()},
    }
    if SPANS in table.column_names and (is_text or stored_targets(table, None, example_number)):
        cuts, starts = span_runs(table[SPANS].combine_chunks())
        cuts = cuts.astype(np.int32, copy=False)
        shape = measured[TOKENS][1] if TOKENS in measured else []
        index.add_spans((cuts, starts), np.broadcast_to(shape[0] if shape else 0, count))
        measured[TARGETS] = Column(spans_of(cuts, starts)), []
        if is_text:
            described["digests"][SPANS] = column_digest(measured[TARGETS][0], count)
    declared = None
    if DECLARED in table.column_names:
        declared = table[DECLARED].combine_chunks().flatten().to_numpy().reshape(count, -1)
    described["declared"] = [] if declared is None else list(map(index.add, declared.T))
    described["records"] = index.add(_since_first(table[RECORDS])) if RECORDS in table.column_names else None
    digests = digests_of(described, {name: name for name in measured})
    binding, planned = _binding(measured, count, declared, planning, digests, index) if planning else (None, None)
    return _with_index(described | {"binding": binding}, index, spots, planned)


def token_keys(dtype: str, content: str, summary: Summary) -> Json:
    """The `keys` for a file of bare tokens, given a digest of its `content`. Their lengths are at position 0."""
    binding = {"dims": [TOKENS], "fields": [[TOKENS, dtype, [TOKENS]]], "sizes": [0], "planned": [0], "faults": {}}
    return {
        "columns": {TOKENS: {"dtype": dtype, "shape": [{"at": 0}], "faults": None}},
        "digests": {TOKENS: content},
        "declared": [],
        "records": None,
        "binding": binding | {"fingerprint": content} | _summary_keys(summary),
        "positions": 1,
        "spans": None,
    }


def token_index(lengths: Ints, spots: Array) -> tuple[Json, bytes]:
    """The entry and the content of the index file of such documents."""
    (index := IndexBuilder()).add(lengths)
    (_, entry), content = _with_index({}, index, spots, lengths[:, None])
    return entry, content


def _summary_keys(summary: Summary) -> Json:
    return {name: numbers.tolist() for name, numbers in summary._asdict().items()}


def merged(each: Sequence[Described]) -> tuple[Json, list[Json]] | None:
    """The keys of the manifest for all, and its `indexes`. None if they differ in more than their numbers."""
    uses: dict[tuple[int, ...], int] = {}  # from the position that each file has, or -1 for none, to the folder's

    def at(positions: Sequence[int | None]) -> int | None:
        own = tuple(-1 if position is None else position for position in positions)
        return None if max(own) < 0 else uses.setdefault(own, len(uses))

    def of(*path: Any) -> list[Any]:
        values: list[Any] = [one.keys for one in each]
        for key in path:
            values = [value.get(key) if isinstance(value, dict) else value[key] for value in values]
        return values

    if len({derived(_form(one.keys)) for one in each}) > 1:
        return None
    first, columns = each[0].keys, {}
    for name, column in first["columns"].items():
        axes = enumerate(column["shape"])
        shape = [
            size if isinstance(size, int) else {"at": at(of("columns", name, "shape", n, "at"))} for n, size in axes
        ]
        columns[name] = column | {"shape": shape, "faults": at(of("columns", name, "faults"))}
    keys = {
        "columns": columns,
        "digests": {name: derived(of("digests", name)) for name in first["digests"]},
        "declared": [at(of("declared", n)) for n in range(len(first["declared"]))],
        "records": at(of("records")),
        "spans": at(of("spans")),
        "is_merged": True,
    }
    if binding := first["binding"]:
        faulty = dict.fromkeys(name for faults in of("binding", "faults") for name in faults)
        summary = Summary(np.sum(of("binding", "totals"), axis=0), np.max(of("binding", "largest"), axis=0))
        binding = {
            **{key: binding[key] for key in ("dims", "fields")},
            **{key: [at(of("binding", key, n)) for n in range(len(binding[key]))] for key in ("sizes", "planned")},
            "faults": {name: at(of("binding", "faults", name)) for name in faulty},
            "fingerprint": derived(of("binding", "fingerprint")),
            **_summary_keys(summary),
        }
    indexes = [
        one.entry
        | {"positions": [own[n] for own in uses], "own_positions": one.keys["positions"]}
        | {"fingerprint": binding and one.keys["binding"]["fingerprint"]}
        for n, one in enumerate(each)
    ]
    return keys | {"binding": binding, "positions": len(uses)}, indexes


def _form(keys: Json) -> Any:
    """What files must agree in, for their descriptions to be merged."""
    binding, columns = keys["binding"], keys["columns"].items()
    shapes = {name: [one["dtype"], [n if isinstance(n, int) else None for n in one["shape"]]] for name, one in columns}
    return shapes, len(keys["declared"]), keys["spans"] is None, binding and [binding["dims"], binding["fields"]]


def _since_first(records: pa.ChunkedArray) -> Ints:
    """For each example, how far it lies behind the first of its record. One with a null is a record alone."""
    numbers, examples = records.fill_null(-1).to_numpy(), np.arange(len(records))
    _, firsts, owners = np.unique(numbers, return_index=True, return_inverse=True)
    return np.where(numbers < 0, 0, examples - firsts[owners])


def _measured(name: str, column: pa.ChunkedArray) -> Measured:
    if column.type == VALUES:
        return measure_records([{name: value} for value in exact_values(column.to_pylist())], example_number)[name]
    if column.type != OBJECTS:
        return measure(name, column, None, example_number)
    take = partial(_take_objects, column)
    faults = Faults.of(name, column.is_null().to_numpy(), take) if column.null_count else None
    return Column(Objects(len(column), take, None), None, faults), []


def _take_objects(column: pa.ChunkedArray, rows: Ints) -> Array:
    return exact_values([column[row].as_py() for row in rows.tolist()])


def _column_entry(measured: Measured, index: IndexBuilder) -> Json:
    (values, _, faulty), shape = measured
    return {
        "dtype": values.dtype.name if isinstance(values, Numbers) else "object",
        "shape": [size if isinstance(size, int) else {"at": index.add(size)} for size in shape],
        "faults": index.add(faulty.mask) if faulty else None,
    }


def _binding(
    measured: dict[str, Measured],
    count: int,
    declared: Ints | None,
    planning: Planning,
    digests: Digests,
    index: IndexBuilder,
) -> tuple[Json, Ints] | tuple[None, None]:
    """With the sizes to plan. None for data that binds only with options, or whose fields are not the stored ones."""
    try:
        table, dimensions = unfold_and_bind(measured, count, planning.alone())
    except ValueError:
        return None, None
    if table.wholes:
        return None, None
    dims = dimensions.planned(table.dims)
    planned = table.sizes[:, : len(dims)]
    if declared is not None:
        planned = planned.copy()
        planned[:, [dims.index(dim) for dim in dimensions.sized or dims]] = declared
    return {
        "dims": table.dims,
        "fields": fields_as_json(table.fields),
        "sizes": list(map(index.add, table.sizes.T)),
        "planned": list(map(index.add, planned.T)),
        "faults": {name: index.add(column.faulty.mask) for name, column in table.columns.items() if column.faulty},
        "fingerprint": digest(planned, *digests),
        **({} if sampled(digests) == digests else {"sampled_fingerprint": digest(planned, *sampled(digests))}),
        **_summary_keys(Summary.of(planned)),
    }, planned
