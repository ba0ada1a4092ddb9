"""A Python sequence as a Source: copied into columns if it is a list, and else read on demand."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from infeed.arrays.types import Array, Ints
from infeed.errors import Place, example_number
from infeed.readers.objects import by_position, check_sequence, read_many, text_records
from infeed.readers.records import Records, choose_names, shifted
from infeed.readers.reporting import Findings, no_examples
from infeed.sources.expected import Columns, ExpectedSchema
from infeed.sources.measuring import Examples, measure_fields
from infeed.sources.options import Options
from infeed.sources.schema import Schema
from infeed.sources.sizes import are_computed, computed
from infeed.sources.source import Source, View
from infeed.sources.stored import open_columns
from infeed.sources.views import Change
from infeed.sources.witnesses import Witnessed, Witnesses, in_turn, is_in_memory
from infeed.store.binding import bind
from infeed.store.column import Column, Objects
from infeed.store.dimensions import KIN, MEDIA, MEDIA_TOKENS, TARGETS, TOKENS, Dimensions
from infeed.store.fingerprint import as_bytes, column_digest, derived, digest
from infeed.store.from_arrow import measure_table, stored_targets
from infeed.store.from_python import as_column, as_record, measure_records
from infeed.store.table import Record, Table, place_among
from infeed.store.targets import SPANS
from infeed.text.extras import is_medium
from infeed.text.records import TextInfo
from infeed.text.tokenising import Tokenising, looked_at

_AT_ONCE = 256  # examples that are checked together


class OnDemand(Source):
    """A sequence whose examples are read only when a batch needs them. It holds no columns."""

    def __init__(
        self, data: Any, sizes: Ints, schema: Schema, columns: Mapping[str, str] | None, given: Witnessed
    ) -> None:
        """`data` is the one that was `given`, or what tokenising and skipping have left of it."""
        super().__init__(replace(schema, dimensions=schema.dimensions.picking(columns, lenient=True)), len(sizes))
        self._data, self._sizes, self._columns = by_position(data), sizes, columns
        self._given = given

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._sizes if ids is None else self._sizes.take(ids, axis=0)

    def columns_of(self, ids: Ints | None) -> Table:
        return Table((), {}, {}, np.empty((len(self), 0), np.int32), example_number).select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        examples = read_many(self._data, ids, in_turn)
        return examples if raw and self._columns is None else map(as_record, examples, repeat(self._columns))

    def _digest(self, *parents: str) -> str:
        """The rest of the examples is left to the witnesses."""
        return derived(digest(self._sizes), text) if (text := self.schema.input_digest) else digest(self._sizes)

    def _sampled_digest(self, *parents: str) -> str:
        return digest(self._sizes)

    @cached_property
    def _witnesses(self) -> Witnesses:
        """Sizes that differ show another order or other examples by themselves, so then none is read for it."""
        return self._given.witnesses(may_read=bool((self._sizes == self._sizes[0]).all()))

    def _changed_field(self, saved: Witnesses) -> str | None:
        return self._given.changed_field(saved)


class _Chosen:
    """Those `rows` of a sequence."""

    def __init__(self, data: Any, rows: Ints) -> None:
        self._data, self._rows = data, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._data[int(self._rows[index])]


class _Untokenised(_Chosen):
    """What tokenising leaves of each example. A None holds the place of each field that it `made`."""

    def __init__(
        self, data: Any, columns: Mapping[str, str] | None, consumed: list[str], made: list[str], rows: Ints
    ) -> None:
        super().__init__(data, rows)
        self._columns, self._consumed, self._made = columns, set(consumed), made
        self._last: tuple[list[str], dict[str, str | None]] = [], {}  # Most examples have the same fields.

    def _origins(self, found: list[str]) -> dict[str, str | None]:
        """From each field of an example to its name in the data, or None. Those tokenised in place keep their order."""
        origins: dict[str, str | None] = {}
        in_place = (name for name in self._made if name in self._consumed)
        for name, old in choose_names(found, None, example_number).items():
            if name in self._consumed or (MEDIA in self._made and is_medium(name)):
                origins |= dict.fromkeys([next(in_place, name)] if name in self._made else self._made)
            else:
                origins[name] = old
        return origins

    def __getitem__(self, index: int) -> Record:
        given = as_record(super().__getitem__(index), self._columns)
        known, origins = self._last
        if (found := list(given)) != known:
            self._last = found, (origins := self._origins(found))
        return {name: None if old is None else given[old] for name, old in origins.items()}


def open_sequence(data: Any, options: Options) -> Source:
    """Any object with a length and indexing. It is tokenised, sifted and measured, in that order."""
    check_sequence(data)
    if len(data) == 0:
        raise no_examples("The data")
    source = options.widened(_opened(data, options))
    source.loaded_from = data, options
    return source


def _opened(data: Any, options: Options) -> Source:
    in_memory, count, skips = is_in_memory(data), len(data), options.read.skips
    given = Witnessed(by_position(data), options.read.columns)
    data, columns, schema = by_position(data) if skips else data, options.read.columns, Schema(options.dimensions)
    if (labels := (options.like or {}).get("labels")) and labels.ragged == ("labels",):
        options = options.apart(["labels"])
    counted = _sized_by_media(options)
    if counted:  # Only tokenising makes that field.
        options = replace(options, sizes={dim: one for dim, one in options.sizes.items() if dim not in counted} or None)
    if are_computed(options.sizes):
        options = replace(options, sizes=_computed(data, options, in_memory))
    ids, rows, findings, made = pa.table({}), np.arange(count if skips else 0), Findings(), Columns()
    if options.text:
        hasher = xxhash.xxh3_128(options.text.given().encode())
        parts = _digested(text_records(data, options.read, partial(looked_at, options.text)), hasher)
        tokenising = Tokenising(parts, "The data", options.text, skips=skips)
        ids, rows, findings = _tokenised(tokenising)
        made, consumed = _measured(ids), tokenising.consumed
        if like := options.like:  # What tokenising uses up is no field, whatever a saved state lists.
            options = replace(options, like={n: field for n, field in like.items() if n in made or n not in consumed})
        data, columns = _Untokenised(data, columns, consumed, list(made), rows), None
        options = replace(options, dimensions=tokenising.dimensions(options.dimensions))
        text = tokenising.info or TextInfo()
        schema = replace(schema, text=text, input_digest=hasher.hexdigest(), tokenised=tuple(made))
    if skips and options.sizes is None:  # Sizes are declared so that no example is read.
        held, later = _held_table(made, len(data), options), Findings()
        dimensions = options.dimensions.picking(None, lenient=bool(made) or not in_memory)
        sound = _sound(lambda i: as_record(data[i], columns) | held.example(i), rows, dimensions, later)
        findings.add(later)
        if not len(sound):
            raise findings.nothing_left("The data")
        findings.check_kept(len(sound), "The data")
        if len(sound) < len(data):
            ids = ids.take(sound) if made else ids
            data, made = _Chosen(data, sound), made and _measured(ids)
            rows = rows[sound]
    elif options.text and not np.array_equal(rows, np.arange(count)):
        options = _of_examples(options, count, rows)
    findings.warn(options.text.told if options.text else set())
    options = _with_token_sizes(replace(options, sizes=options.sizes or {}) if counted else options, made)
    if counted:
        options = replace(options, sizes=options.sizes | dict.fromkeys(counted, ids[MEDIA_TOKENS].to_numpy()))
    schema = replace(schema, skipped=findings.listed())
    if in_memory and options.sizes is None:
        source = _copied(data, columns, made, options, schema)
    else:
        source = _on_demand(data, columns, made, options, schema, given)
    if (rows[1:] == rows[:-1]).any():
        (source.base if isinstance(source, View) else source).records = np.searchsorted(rows, rows).copy
    return source


def _sized_by_media(options: Options) -> list[str]:
    """The dimensions whose sizes are the tokens that stand for media."""
    sizes = options.sizes if options.read.has_processor and isinstance(options.sizes, Mapping) else {}
    return [dim for dim, given in sizes.items() if isinstance(given, str) and given == MEDIA_TOKENS]


def _digested(parts: Iterator[Records], hasher: xxhash.xxh3_128) -> Iterator[Records]:
    """Hands on each part once the hasher has seen all of it. The data may change later, or be costly to read again."""
    for records in parts:
        for name in records.columns:
            hasher.update(json.dumps(str(name)).encode() + as_bytes(records.values(name)))
        yield records


def _computed(data: Any, options: Options, in_memory: bool) -> Any:
    data, columns, count = by_position(data), options.read.columns, len(data)

    def read(index: int) -> Record:
        return as_record(data[index], columns)

    def of_records() -> str:
        records = Objects(count, lambda rows: np.array(examples.read(rows)), None)
        return column_digest(Column(records), count)

    def column(name: str) -> Array:
        return as_column([read(index).get(name) for index in range(count)])

    examples = Examples.of(read, count, of_records if in_memory else None)
    return computed(options.sizes, examples, read(0), column, example_number)


def _tokenised(tokenising: Tokenising) -> tuple[pa.Table, Ints, Findings]:
    """The ids and their targets, which are all held in memory, and the record of each example."""
    tables, rows, findings, first = [], [], Findings(), 0
    for made in tokenising.run("Tokenising"):
        if made.examples.rows:
            tables.append(pa.table({n: v for n, v in made.examples.columns.items() if not isinstance(v, list)}))
            rows.append(first + (np.arange(made.examples.rows) if made.rows is None else made.rows))
        findings.add(made.findings)
        first += made.records
    if not tables:
        raise findings.nothing_left("The data")
    return pa.concat_tables(tables), np.concatenate(rows), findings


def _measured(table: pa.Table) -> Columns:
    ids = table.select([name for name in table.column_names if name != SPANS])
    return measure_table(ids, None, example_number) | stored_targets(table, None, example_number)


def _sound(read: Callable[[int], Record], rows: Ints, dimensions: Dimensions, skipped: Findings) -> Ints:
    """The examples that have the expected form. `rows` has the record of each, which names it."""

    def place(index: int) -> str:
        return example_number(int(rows[index]))

    def measure(records: list[Record], place: Place, some: Ints) -> tuple[None, Columns]:
        return None, measure_records([records[i] for i in some.tolist()], place_among(place, some))

    expected = ExpectedSchema.among(len(rows), lambda one: measure_records([read(int(one[0]))], place), dimensions)
    kept = []
    for first in range(0, len(rows), _AT_ONCE):
        records, within = list(map(read, range(first, min(len(rows), first + _AT_ONCE)))), shifted(place, first)
        kept.append(first + expected.sound(partial(measure, records, within), len(records), within, skipped)[0])
    return np.concatenate(kept)


def _of_examples(options: Options, count: int, rows: Ints) -> Options:
    """Sizes are declared for each record, and hold for each of its examples."""
    if (sizes := options.declared(count)[1]) is None:
        return options
    by_name = isinstance(options.sizes, Mapping)
    return replace(options, sizes=dict(zip(options.sizes, sizes[rows].T, strict=True)) if by_name else sizes[rows])


def _own_dimensions(made: Columns, options: Options) -> list[str]:
    """The fields that are not just more about each token."""
    kin = KIN - options.dimensions.separate if TOKENS in made else {TARGETS}
    return [name for name, (_, shape) in made.items() if shape and name not in kin]


def _with_token_sizes(options: Options, made: Columns) -> Options:
    if not made or not isinstance(sizes := options.sizes, Mapping):
        return options
    declared = options.dimensions.declared
    known = {declared.get((name, 0), name): made[name][1][0] for name in _own_dimensions(made, options)}
    unsized = [dim for dim in options.dimensions.planned(known) if dim not in sizes]
    return replace(options, sizes={**sizes, **{dim: known[dim] for dim in unsized}})


def _copied(data: Any, columns: Any, made: Columns, options: Options, schema: Schema) -> Source:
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


def _on_demand(data: Any, columns: Any, made: Columns, options: Options, schema: Schema, given: Witnessed) -> Source:
    dimensions, sizes = options.declared(len(data))
    held = _held_table(made, len(data), options)
    if sizes is not None:
        if missing := [dim for dim in dimensions.declared_names if dim not in (dimensions.sized or [dim])]:
            raise ValueError(f"sizes has no entry for the dimensions {missing}. Add one for each.")
        dimensions = replace(dimensions, names=dimensions.sized or None)
        schema = replace(schema, dimensions=dimensions, dims=dimensions.names_of(sizes.shape[1]))
    else:

        def read(index: int) -> Record:
            return (given.read(index) if data is given.data else as_record(data[index], columns)) | held.example(index)

        sizes, schema = measure_fields(read, len(data), replace(schema, dimensions=dimensions), options.measuring)
    source = OnDemand(data, sizes, schema, columns, given)
    return View([source], Change.holding(held, source.schema)) if made else source


def _held_table(made: Columns, count: int, options: Options) -> Table:
    """The tokens of a dataset that is read on demand."""
    dimensions = options.dimensions
    varying = [name for name in _own_dimensions(made, options) if name not in dimensions.fixed]
    names = dimensions.planned(dict.fromkeys(dimensions.declared.get((name, 0), name) for name in varying))
    return bind(made, count, replace(dimensions, names=names))
