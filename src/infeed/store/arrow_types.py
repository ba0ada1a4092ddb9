"""The Arrow type of a column whose records disagree.

A schema widens as more data comes. A column that has no one type, or would be mostly empty in it, is held as a JSON
text for each example.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.types import Array, Ints
from infeed.store.column import MIXED
from infeed.store.dimensions import ALWAYS_USED
from infeed.store.targets import SPANS

MAX_FIELDS = 4096  # different keys at one level
TOO_WIDE = f"has more than the limit of {MAX_FIELDS:,} different keys. Store such a mapping as a list of pairs"

_USED = b"infeed.used"  # a key of a schema's metadata

JSON = pa.opaque(pa.large_string(), "json", "infeed")

# A value's kind shows in its first character. Numbers, which include NaN and Infinity, are kind 0.
_KINDS = {"t": 1, "f": 1, '"': 2, "[": 3, "{": 4}
_NULL = 5


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and bool(kind == JSON)


def is_sparse(cells: int, filled: int) -> bool:
    """Whether a cell for every key in every row is out of proportion to those that hold something."""
    return cells > 64 + 8 * filled


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def as_json(values: Iterable[Any]) -> pa.Array:
    encode = json.JSONEncoder(separators=(",", ":"), default=_plain, skipkeys=True).encode
    texts = pa.array([None if value is None else encode(value) for value in values], JSON.storage_type)
    return pa.ExtensionArray.from_storage(JSON, texts)


def texts_of(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pa.chunked_array([chunk.storage for chunk in column.chunks], JSON.storage_type)


def decoded(take: Callable[[Ints], Array], rows: Ints) -> Array:
    return np.fromiter((json.loads(text or "null") for text in take(rows)), object, len(rows))


def _kinds(texts: pa.Array | pa.ChunkedArray) -> Array:
    initials = pc.index_in(pc.utf8_slice_codeunits(texts, 0, 1), pa.array(_KINDS, texts.type))
    kinds: Array = np.array([*_KINDS.values(), 0])[initials.fill_null(len(_KINDS)).to_numpy()]
    kinds[texts.is_null().to_numpy(zero_copy_only=False)] = _NULL
    return kinds


def numbers_among(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """With 0 for each that is no number."""
    return pc.if_else(pa.array(_kinds(texts) != 0), "0", texts)


def odd_rows(texts: pa.ChunkedArray) -> tuple[Array, pa.ChunkedArray | None]:
    """The rows that are null or not of the commonest kind. If that is numbers, also those, with 0 in the odd rows.

    The count only decides which examples an error blames: a batch of both kinds is refused whichever is commoner.
    """
    kinds = _kinds(texts)
    counts = np.bincount(kinds, minlength=_NULL + 1)
    counts[_NULL] = 0
    usual = kinds[counts[kinds].argmax()]
    odd = (kinds != usual) | (kinds == _NULL)
    if usual != 0:
        return odd, None
    numbers = numbers_among(texts)
    has_fractions = pc.any(pc.match_substring_regex(numbers, "[.eNI]")).as_py()
    try:
        values = numbers.cast(pa.float64() if has_fractions else pa.int64())
    except pa.ArrowInvalid:  # too large
        return odd, None
    if has_fractions:  # A whole number is odd too if a float would round it, which takes 16 digits.
        for row in np.flatnonzero(pc.match_substring_regex(numbers, r"^-?\d{16,}$").to_numpy()).tolist():
            odd[row] = int(numbers[row].as_py()) != values[row].as_py()
    return odd, values


def with_used(table: pa.Table, names: Iterable[str]) -> pa.Table:
    """Tell `merge_schemas` of further fields that must keep their type."""
    return table.replace_schema_metadata({_USED: json.dumps(sorted(names))})


def _leaves(kind: pa.DataType) -> int:
    return sum(_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def _unified(old: pa.Field, new: pa.Field) -> pa.Field | None:
    try:
        return pa.unify_schemas([pa.schema([old]), pa.schema([new])], promote_options="permissive")[0]
    except pa.ArrowException:
        return None


def merge_schemas(held: pa.Schema | None, schema: pa.Schema, where: str) -> pa.Schema:
    """The schema that holds the values of both. Whole numbers may widen to fractions, but not turn to text.

    Unless it is sure to be used, a field may be missing from either, and becomes JSON if no type suits both.
    """
    if held is None or held == schema:
        return schema.remove_metadata()
    used = ALWAYS_USED.union([SPANS], json.loads((schema.metadata or {}).get(_USED, "[]")))
    olds, news = ({field.name: field for field in one} for one in (held, schema))
    if not used.isdisjoint(olds.keys() ^ news.keys()):
        raise ValueError(
            f"{where} has the fields {schema.names}, where earlier examples have {held.names}. Give every "
            "example the same fields, or pick those that they share with columns= (--column)."
        )
    if len(olds | news) > MAX_FIELDS:
        raise ValueError(f"{where}: the data {TOO_WIDE}.")
    merged = []
    for name in olds | news:
        old, new = (fields.get(name, pa.field(name, pa.null())) for fields in (olds, news))
        field = _unified(old, new)
        if field is None and name in used and not (is_json(old.type) or is_json(new.type)):
            raise ValueError(f"{where}: field {name!r} changes type, from {old.type} to {new.type}. {MIXED}.")
        if field is None or is_sparse(_leaves(field.type), min(_leaves(old.type), _leaves(new.type))):
            field = pa.field(name, JSON)
        merged.append(field)
    return pa.schema(merged)


def widen(table: pa.Table, schema: pa.Schema, where: str) -> pa.Table:
    """`table` with a schema from `merge_schemas`. Raises Unfit if a value does not fit its wider type."""
    if table.schema == schema:
        return table
    columns, found = [], dict(zip(table.column_names, table.columns, strict=True))
    for field in schema:
        column = found.get(field.name)
        if column is None or pa.types.is_null(column.type):
            column = pa.nulls(table.num_rows, field.type)
        elif column.type != field.type:
            try:
                column = as_json(column.to_pylist()) if is_json(field.type) else column.cast(field.type)
            except pa.ArrowException as error:
                raise Unfit(
                    f"{where}: field {field.name!r} changes type, and a value does not fit the wider type ({error}). "
                    f"{MIXED}.",
                    field.name,
                ) from None
        columns.append(column)
    return pa.table(columns, schema=schema)


class Unfit(ValueError):
    """As a whole number of 60 bits does not fit among fractions."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field

    def avoided(self, schema: pa.Schema) -> pa.Schema:
        """`schema` with that field as JSON, unless it is sure to be used."""
        if self.field in ALWAYS_USED:
            raise ValueError(str(self)) from None
        return schema.set(schema.get_field_index(self.field), pa.field(self.field, JSON))
