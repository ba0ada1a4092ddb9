"""A Source as an input, so that a view, a dataset or data with declared sizes can be prepared.

What is written are the examples, and not the columns that a batch is made of: a dict stays a dict, and lists of lists
get no padding. The dimensions are stored beside them, so opening the folder unfolds them as the source did.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import xxhash

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.parallel.ordered import Map, map_here
from infeed.planning.sizes import MAX_SIZE
from infeed.readers.input import Input, ReadOptions
from infeed.readers.records import BYTES_AT_ONCE, ROWS_AT_ONCE, Records, Values, choose_names, shifted
from infeed.readers.reporting import no_examples
from infeed.sources.schema import End
from infeed.sources.sizes import Margin
from infeed.sources.source import Source
from infeed.store.dimensions import TARGETS, TOKENS, Dimensions
from infeed.store.exact import OBJECTS, VALUES, exact_array
from infeed.store.from_arrow import number_type
from infeed.store.from_python import measure_records
from infeed.store.manifest import DECLARED, RECORDS, Planning, fields_as_json
from infeed.store.table import Record, Table
from infeed.store.targets import SPANS, span_array
from infeed.store.unfolding import unfold_and_bind
from infeed.text.records import TextInfo

_UNSEEN = 1024  # the most cells that a size counts for in a run, if no field has it: a path may stand for hours
_NUMBERS, _CHANGED = "numbers", "changed"  # how a run's field is stored, if not as Python values of an Arrow type


class _Run:
    """Neighbouring examples of a source, about as many as a block holds."""

    def __init__(self, source: Source, first: int, end: int) -> None:
        self._source, self.ids, self.place = source, np.arange(first, end), shifted(example_number, first)

    @cached_property
    def examples(self) -> list[Record]:
        return list(self._source.read(self.ids.tolist()))

    @cached_property
    def _bound(self) -> tuple[Table, Dimensions]:
        schema = self._source.schema
        if schema.complete:
            return self._source.columns_of(self.ids), schema.dimensions
        measured, dimensions = measure_records(self.examples, self.place), schema.dimensions
        # Where sizes were declared by name, the examples' other lists are only padded, as they are in a batch.
        placed = {*dimensions.sized, *dimensions.fixed, *(name for name, axis in dimensions.declared if not axis)}
        for name, (column, shape) in measured.items() if dimensions.sized else ():
            if shape and not column.faulty and name not in placed and dimensions.leader(name, measured) == name:
                dimensions = dimensions.without_planning(name).apart({name} - {TOKENS})
        return unfold_and_bind(measured, len(self.ids), dimensions, self.place)

    @property
    def table(self) -> Table:
        return self._bound[0]

    @property
    def dimensions(self) -> Dimensions:
        return self._bound[1]

    @cached_property
    def names(self) -> list[str]:
        """The fields that the examples have. The table has the parts of those that were unfolded."""
        names = dict.fromkeys(chain.from_iterable(self.examples)) if self.table.wholes else self.table.fields
        return [name for name in names if name != TARGETS]

    def sizes(self, dims: tuple[str, ...]) -> tuple[Ints, Ints]:
        """Those to plan with, less the margin, and those of the columns."""
        declared = Margin.of(self._source.schema).narrowed(self._source.sizes_of(self.ids))
        actual = self.table.along(dims, self.table.sizes)
        return np.maximum(declared, actual), actual

    def is_regular(self, name: str) -> bool:
        """Whether the table has the field as the examples do, and every value is of its type or missing."""
        table = self.table
        if name not in table.fields or name in table.wholes:
            return False
        if not (faulty := (column := table.columns[name]).faulty):
            return True
        rows = column.stored(np.arange(len(table)))
        return all(value is None for value in faulty.held(rows[faulty.mask[rows]]))

    def are_objects(self, name: str) -> bool:
        """Whether the values hold no numbers that would have to be measured."""
        field = self.table.fields.get(name)
        return field is None or field.dtype.hasobject

    def values(self, name: str) -> list[Any]:
        if self.is_regular(name) and self.are_objects(name) and not self.table.columns[name].faulty:
            return list(self.table.objects(name)[0])
        return [example.get(name) for example in self.examples]

    def column(self, name: str) -> Values:
        if self.are_objects(name) or not self.is_regular(name):
            return self.values(name)
        if (present := self.table.present(name)).all():
            return _numbers(self.table, name)
        rows = pa.array(np.cumsum(present) - 1, mask=~present)
        return _numbers(self.table.select(np.flatnonzero(present)), name).take(rows)

    def form(self, name: str) -> Any:
        """The Arrow type that gives this field's Python values back as they are, or one of the two other forms."""
        if self.is_regular(name) and not self.are_objects(name):
            return _NUMBERS
        values = self.values(name)
        if len(kinds := set(map(type, values)) - {type(None)}) == 1 and kinds < {str, bytes}:
            return pa.string() if str in kinds else pa.binary()
        try:
            table = Records({"values": values}, len(values), self.place).to_arrow()
        except ValueError:
            return _CHANGED
        kind = table["values"].type
        would_be_measured = kinds and self.are_objects(name) and number_type(kind) is not None
        return _CHANGED if would_be_measured or repr(table["values"].to_pylist()) != repr(values) else kind


def _numbers(table: Table, name: str) -> pa.Array:
    """Lists for a field's dimensions, and lists of a fixed size for its other axes."""
    field = table.fields[name]
    if field.dtype.kind not in "biuf":
        raise ValueError(f"Arrow cannot store {name!r}, which is {field.dtype}. Leave it out with columns=.")
    array = pa.array(concatenate(table.ragged(name))[0].ravel())
    shapes: Ints = table.along(field.axes, table.sizes).astype(np.int64)
    for axis in reversed(range(len(field.axes))):
        if isinstance(size := field.axes[axis], int) and size:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
            array = pa.LargeListArray.from_arrays(starts_of(lengths), array)
    return array


def with_exact(records: Records, exact: Mapping[str, pa.DataType]) -> Records:
    """With those fields in the form of `store/exact.py`. This comes after tokenising, which may use some up."""
    columns = dict(records.columns)
    for name, kind in exact.items():
        if isinstance(values := columns.get(name), list):
            columns[name] = exact_array(name, values, kind, records.place)
    return replace(records, columns=columns)


class SourceInput(Input):
    """
    Attributes:
        exact: The fields whose values Arrow's own types would change, each with the type to store it as.
        text, planning, input_fingerprint: For the manifest.
    """

    def __init__(self, source: Source, options: ReadOptions) -> None:
        super().__init__(f"A view of {len(source):,} examples", options)
        if not len(source):
            raise no_examples(self.name)
        self._source, self._dims, self._records = source, source.dims, source.record_numbers()
        self._held = set(_Run(source, 0, 1).table.measured_dims)
        for record in source.skipped:
            self.findings.skip(*record)
        self._survey()
        self.text = self._text()
        self.planning = self._planning().for_columns(self._names, self._fields)
        self.input_fingerprint = None if source.input_fingerprint == source.fingerprint else source.input_fingerprint

    def _runs(self) -> Iterator[_Run]:
        source = self._source
        sizes = np.minimum(source.sizes_of(None), [MAX_SIZE if dim in self._held else _UNSEEN for dim in self._dims])
        cells = starts_of(sizes.sum(axis=1) + BYTES_AT_ONCE // 4 // ROWS_AT_ONCE)[:-1]
        firsts = np.flatnonzero(np.diff(cells // (BYTES_AT_ONCE // 4), prepend=-1)).tolist()
        return (_Run(source, first, end) for first, end in pairwise([*firsts, len(source)]))

    def _survey(self) -> None:
        """Find what must be the same in all the part files: the fields, their forms, and which sizes are declared."""
        columns, has_targets = self.options.columns, False
        wanted = columns and {name.lower() for name in columns.values()}
        forms, measured = dict[str, set[Any]](), set[str]()
        self._bounded = np.zeros(len(self._dims), bool)  # whether the sizes along each dimension are declared
        self._unfolds, self._unplanned, self._separate = False, dict[str, int | None](), set[str]()
        for run in self._runs():
            self._unfolds |= bool(run.table.wholes)
            self._unplanned |= run.dimensions.unplanned
            self._separate |= run.dimensions.separate
            has_targets |= TARGETS in run.table.fields
            self._bounded |= np.not_equal(*run.sizes(self._dims)).any(axis=0)
            for name in run.names:
                if _CHANGED not in forms.setdefault(name, set()) and (not wanted or str(name).lower() in wanted):
                    forms[name].add(run.form(name))
                if not run.are_objects(name):
                    measured.add(name)
        self._fields = list(forms)
        self._names = choose_names(self._fields, columns, example_number)
        self._has_targets = has_targets and self._names.get(TOKENS) == TOKENS
        self.exact = {
            new: VALUES if old in measured else OBJECTS
            for new, old in self._names.items()
            if _CHANGED in forms[old] or len(forms[old] - {pa.null()}) > 1
        }

    def _text(self) -> TextInfo | None:
        source = self._source
        each = {end: source.specials_of(np.arange(len(source)), end) for end in get_args(End)}
        if not each["appended"].all():  # As beside chats. Those end tokens then count as part of their texts.
            each |= {"closing": each["closing"] - each["appended"], "appended": 0 * each["appended"]}
        ends = {end: np.unique(counts) for end, counts in each.items()}
        if any(len(counts) > 1 for counts in ends.values()):
            raise ValueError("The parts frame their examples with different special tokens. Prepare each on its own.")
        text = replace(source.schema.text, **{end: counts.item() for end, counts in ends.items()})
        return text if self._has_targets or text.tokenizer is not None else None

    def _planning(self) -> Planning:
        schema, dims = self._source.schema, self._dims
        dimensions, are_held = schema.dimensions, bool(self._held.intersection(dims))
        is_named, is_as_loaded = are_held or bool(dimensions.sized), not self.options.has_tokenizer
        return Planning(
            declared=[[name, axis, dim] for (name, axis), dim in dimensions.declared.items()],
            separate=sorted(self._separate),
            fixed=sorted(dimensions.fixed),
            optional=sorted(dimensions.optional),
            unplanned=self._unplanned,
            names=list(dims) if are_held and is_as_loaded else None,
            sized=[dim for dim, is_bounded in zip(dims, self._bounded, strict=True) if is_bounded and is_named],
            count=None if is_named else len(dims),
            margin=dict(schema.margin),
            objection=schema.objection,
            fields=fields_as_json(schema.fields) if self._unfolds and schema.complete and is_as_loaded else None,
        )

    def read(self) -> Iterator[Records]:
        for run in self._runs():
            columns = {
                new: run.values(old) if new in self.exact else run.column(old) for new, old in self._names.items()
            }
            if self._has_targets:
                columns[SPANS] = span_array(*run.table.turns_or_whole().as_runs(len(run.ids)))
            if self._bounded.any():  # As a column, they stay with their examples if some are skipped.
                sizes = run.sizes(self._dims)[0][:, self._bounded].astype(np.int32)
                columns[DECLARED] = pa.FixedSizeListArray.from_arrays(sizes.ravel(), sizes.shape[1])
            if self._records is not None:
                columns[RECORDS] = pa.array(self._records[run.ids], pa.int64())
            yield Records(columns, len(run.ids), run.place, (int(run.ids[-1]) + 1) / len(self._source))

    @property
    def size(self) -> int:
        return 4 * int(self._source.summary.totals.sum())

    def digest(self, each: Map = map_here) -> str:
        """Reads everything, since a fingerprint may cover less."""
        hasher = xxhash.xxh3_128()
        for records in self.read():
            for batch in with_exact(records, self.exact).to_arrow().to_batches():
                hasher.update(batch.schema.serialize().to_pybytes() + batch.serialize().to_pybytes())
        hasher.update(json.dumps([self.text and asdict(self.text), asdict(self.planning)]).encode())
        return str(hasher.hexdigest())
