"""Records on their way from a reader to the store, some thousands at a time, and the names of their fields."""

import json
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, repeat
from operator import is_not
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.errors import BadExample, Place
from infeed.store.arrow_types import MAX_FIELDS, TOO_WIDE, as_json, is_json, is_sparse, with_used
from infeed.store.dimensions import ALWAYS_USED, KIN, TOKENS
from infeed.store.from_arrow import measure, plain_types
from infeed.store.paths import keys_below, root_of, value_at
from infeed.store.table import Record
from infeed.store.targets import with_targets
from infeed.store.urls import Location

# A reader hands on the records that it holds when they reach either of these.
BYTES_AT_ONCE = 1 << 20
ROWS_AT_ONCE = 1 << 14
MAX_RECORD = 64 << 20  # characters
MAX_DEPTH = 32  # lists and dicts inside one another

TOO_LONG = f"is longer than the limit of {MAX_RECORD:,} characters. Cut it into several records"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it"

# The names that mean something to us. They match in any letter case.
_ANY_CASE = frozenset(
    {"completion", "context", "conversations", "input", "instruction", "messages", "output", "prompt", "response"}
    | {"system", "text", "tools"}
)
SIDES = ("chosen", "rejected")  # of a preference pair
SIDE_IDS = ("chosen_ids", "rejected_ids")  # the tokens of each, with the prompt's
PROMPT_LENGTH = "prompt_length"  # how many of them come before the answer
WORDS = ("words", "tokens")  # a text that is split already
TAGS = ("labels", "tags", "ner_tags")  # a class for each word

TEXT_NAMES = _ANY_CASE | {"chat_template_kwargs", "history", "text_pair"}  # not SIDES, which may be columns of numbers
KNOWN_NAMES = _ANY_CASE | KIN | {TOKENS}

Values: TypeAlias = "list[Any] | pa.Array | pa.ChunkedArray"

_FEW_KEYS = 32  # as many as a schema may have, however rarely they are filled
_SPARSE = "sparse"
_UNSTORABLE = (pa.ArrowException, OverflowError, TypeError, ValueError)


def plain_name(name: str) -> str:
    return name.strip().lower()


def choose_names(found: list[str], columns: Mapping[str, str] | None, place: Place) -> dict[str, str]:
    """Map the names to use to those `found`. Names that we know or are asked for match in any letter case."""
    if len(set(found)) < len(found):
        raise ValueError(f"{place(0)}: two columns share a name in {found}. Rename one.")
    loose = {plain_name(name): name for name in reversed(found) if isinstance(name, str)}
    if columns is None:
        known = {old: new for new, old in loose.items() if new in KNOWN_NAMES and new not in found}
        return {known.get(name, name): name for name in found}
    columns = with_targets(columns, found)
    if missing := [old for old in columns.values() if old not in found and plain_name(old) not in loose]:
        raise ValueError(f"{place(0)}: columns names {missing}, but the fields there are {found}.")
    return {new: old if old in found else loose[plain_name(old)] for new, old in columns.items()}


def _root_among(name: str, found: Collection[str]) -> str | None:
    """The field that `name` leads into, unless it is the name of one."""
    loose = {plain_name(one): one for one in found if isinstance(one, str)}
    if name in found or (root := root_of(plain_name(name), loose)) in (None, plain_name(name)):
        return None
    return root_of(name, found) or loose[str(root)]


def fields_for(found: list[str], columns: Mapping[str, str] | None, place: Place) -> list[str]:
    """Those of the fields `found` that `columns` names, or leads into."""
    roots = columns and {new: _root_among(old, found) or old for new, old in columns.items()}
    return list(dict.fromkeys(choose_names(found, roots, place).values()))


def entries_at(values: Values, keys: list[str]) -> Values:
    """What these keys lead to in each value, or None."""
    if not keys:
        return values
    if isinstance(values, list):
        return [value_at(value, keys) for value in values]
    if pa.types.is_struct(values.type) and keys[0] in values.type.names:
        return entries_at(pc.struct_field(values, [keys[0]]), keys[1:])
    listed = values.to_pylist(maps_as_pydicts="lossy")
    return entries_at([json.loads(text or "null") for text in listed] if is_json(values.type) else listed, keys)


class Extent(NamedTuple):
    """A local file, or so many bytes of it."""

    path: str
    offset: int = 0
    size: int | None = None


@dataclass(frozen=True)
class Records:
    """Records that follow one another in the data, held by column."""

    columns: dict[str, Values]
    rows: int
    place: Place  # names a row in a message
    done: float = 0.0  # the share of the input that has been read
    picked: frozenset[str] = frozenset()  # the fields that were asked for by name, which must be sound
    folder: Location | None = None  # that of their file, where the paths in them start
    member: Callable[[bytes], Extent | bytes] | None = None  # if their bytes are addresses in tar files: finds each

    @classmethod
    def of(cls, records: list[Record], place: Place, done: float = 0.0) -> "Records":
        """A field that a record lacks is None there."""
        if len(names := _keys(records)) > MAX_FIELDS:
            index = _first_to_fail(records, lambda some: len(_keys(some)) > MAX_FIELDS)
            raise BadExample(place(index), "too many fields", f"the data {TOO_WIDE}", index=index)
        return cls({name: [record.get(name) for record in records] for name in names}, len(records), place, done)

    def values(self, name: str) -> list[Any]:
        column = self.columns.get(name, [None] * self.rows)
        if isinstance(column, list):
            return column
        return (
            [json.loads(text or "null") for text in column.to_pylist()]
            if is_json(column.type)
            else list(column.to_pylist())
        )

    def with_paths(self, names: Iterable[str]) -> "Records":
        """With a column for each name such as `translation.en` that leads into a field."""
        roots = {name: root for name in names if (root := _root_among(name, self.columns))}
        inner = {name: entries_at(self.columns[root], keys_below(name, root)) for name, root in roots.items()}
        return replace(self, columns=self.columns | inner) if inner else self

    def named(self, columns: Mapping[str, str] | None, irregular: Collection[str] = ()) -> "Records":
        """Keep and rename `columns`. All but the `irregular` must be sound."""
        found = self.with_paths(columns.values()).columns if columns else self.columns
        names = choose_names(list(found), columns, self.place)
        picked = frozenset(columns or ()).difference(irregular)
        return replace(self, columns={new: found[old] for new, old in names.items()}, picked=picked)

    def take(self, rows: Ints, needed: Collection[str] = ()) -> "Records":
        """Those rows, in that order. A field that only other records fill goes with them, unless it is `needed`."""
        columns, place, numbers, needed = {}, self.place, rows.tolist(), self.picked.union(needed)
        for name, values in self.columns.items():
            if not isinstance(values, list):
                columns[name] = values.take(rows)
            elif _is_filled(kept := [values[row] for row in numbers]) or name in needed or not _is_filled(values):
                columns[name] = kept
        return replace(self, columns=columns, rows=len(numbers), place=lambda index: place(numbers[index]))

    def only(self, rows: Ints, needed: Collection[str] = ()) -> "Records":
        """As `take`, of distinct rows in order."""
        return self if len(rows) == self.rows else self.take(rows, needed)

    def compact(self) -> "Records":
        """For pickling: a slice of an Arrow array would take all of that array along."""
        arrays = {name: getattr(v, "chunks", [v]) for name, v in self.columns.items() if not isinstance(v, list)}
        return replace(self, columns=self.columns | {name: pa.concat_arrays(v) for name, v in arrays.items()})

    def to_arrow(self) -> pa.Table:
        table = pa.table({n: self._array(n, v) if isinstance(v, list) else v for n, v in self.columns.items()})
        for name in filter(self.picked.__contains__, self.columns):
            if faulty := measure(name, table[name], None, self.place)[0].faulty:
                faulty.refuse(None, self.place)
        return with_used(table, self.picked) if self.picked else table

    def _array(self, name: str, values: list[Any]) -> pa.Array:
        """As JSON if no Arrow type suits the values, unless the field is sure to be used."""
        if (form := _form(values)) == _SPARSE:
            return as_json(values)
        if form:  # Past the limits Arrow is very slow, or overflows its stack.
            index = _first_to_fail(values, lambda some: _form(some) == form)
            cause = f"field {name!r} {form}, or leave it out with columns="
            raise BadExample(self.place(index), f"{name} past a limit", cause, index=index)
        try:
            array = pa.array(values)
            # Arrow takes True for 1.0 without a word.
            if not (pa.types.is_floating(array.type) and any(isinstance(value, bool) for value in values)):
                return array
            failure = None
        except _UNSTORABLE as error:
            failure = str(error)[:200]
        if name not in ALWAYS_USED and name not in self.picked:
            return as_json(values)
        index = _first_to_fail(values, _unstorable) if failure else list(map(type, values)).index(bool)
        cause = failure or "numbers and true or false"
        raise BadExample(
            self.place(index),
            f"{name} changes type",
            f"field {name!r} changes type, or has a value too large for its type ({cause})",
            "Give it one type in every record, or leave it out with columns= (--column).",
            index,
        )


def _is_filled(values: list[Any]) -> bool:
    return any(map(is_not, values, repeat(None)))


def _first_to_fail(values: list[Any], fails: Callable[[list[Any]], Any]) -> int:
    """The index of the value with which a list that `fails` begins to."""
    return bisect_left(range(len(values) - 1), True, key=lambda last: bool(fails(values[: last + 1])))


def _unstorable(values: list[Any]) -> bool:
    try:
        pa.array(values)
    except _UNSTORABLE:
        return True
    return False


def _keys(values: list[Any]) -> dict[str, None]:
    return dict.fromkeys(chain.from_iterable(value for value in values if type(value) is dict))


def _form(level: list[Any]) -> str | None:
    """The limit that the values are past, or `_SPARSE` if their dicts share few keys, or None if they are ordinary."""
    form = None
    for _ in range(MAX_DEPTH + 1):
        if {list, dict}.isdisjoint(kinds := set(map(type, level))):
            return form
        if dict in kinds:
            widths, keys = [len(value) for value in level if type(value) is dict], len(_keys(level))
            if keys > _FEW_KEYS and is_sparse(keys * len(level), sum(widths) + len(level)):
                form = _SPARSE
            if (max(widths) if form else keys) > MAX_FIELDS:
                return TOO_WIDE
        inner = (value.values() if type(value) is dict else value for value in level if type(value) in (list, dict))
        level = list(chain.from_iterable(inner))
    return TOO_DEEP


def table_records(table: pa.Table, rows: Ints | None, place: Place) -> Iterator[Records]:
    """The records of `table`, or of those `rows` of it, in parts of a bounded size."""
    count = table.num_rows if rows is None else len(rows)
    step = max(1, min(ROWS_AT_ONCE, BYTES_AT_ONCE * table.num_rows // max(1, table.nbytes)))
    batches = table.to_batches()
    starts = starts_of(np.array([batch.num_rows for batch in batches], np.int64))

    def taken(wanted: Ints) -> pa.Table:  # Arrow's `take` would first join all the chunks.
        held_by = np.searchsorted(starts, wanted, side="right") - 1
        found = zip(held_by.tolist(), (wanted - starts[held_by]).tolist(), strict=True)
        return pa.Table.from_batches([batches[index].slice(row, 1) for index, row in found]).combine_chunks()

    def bounded(part: pa.Table, first: int) -> Iterator[Records]:
        if (half := part.num_rows // 2) and part.nbytes > 4 * BYTES_AT_ONCE:  # These rows are far above the mean.
            yield from bounded(part.slice(0, half), first)
            yield from bounded(part.slice(half), first + half)
        else:
            columns = dict(zip(part.column_names, part.columns, strict=True))
            yield Records(columns, part.num_rows, shifted(place, first), (first + part.num_rows) / count)

    for first in range(0, count, step):
        part = table.slice(first, step) if rows is None else taken(rows[first : first + step])
        yield from bounded(plain_types(part), first)


def shifted(place: Place, first: int) -> Place:
    """Names rows that are counted from row `first`."""
    return lambda index: place(first + index)
