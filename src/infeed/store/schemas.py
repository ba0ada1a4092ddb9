"""Arrow schemas that widen as more data comes."""

import json
from collections.abc import Iterable

import pyarrow as pa

from infeed.store.dimensions import ALWAYS_USED
from infeed.store.faults import MIXED
from infeed.store.json_text import JSON, as_json, is_json, is_sparse
from infeed.store.targets import SPANS

MAX_FIELDS = 4096  # different keys at one level
TOO_WIDE = f"has more than the limit of {MAX_FIELDS:,} different keys. Store such a mapping as a list of pairs"


_USED = b"infeed.used"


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


def conform(table: pa.Table, schema: pa.Schema, where: str) -> pa.Table:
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
