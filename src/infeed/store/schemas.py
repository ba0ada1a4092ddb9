"""Arrow schemas that widen as more data comes."""

import pyarrow as pa

MAX_FIELDS = 4096  # different keys at one level
TOO_WIDE = f"has more than the limit of {MAX_FIELDS:,} different keys. Store such a mapping as a list of pairs"


def _widest(kind: pa.DataType) -> int:
    return int(max([kind.num_fields, *(_widest(kind.field(i).type) for i in range(kind.num_fields))]))


def merge_schemas(held: pa.Schema | None, schema: pa.Schema, where: str) -> pa.Schema:
    """The schema that holds the values of both: whole numbers may widen to fractions, but not turn to text."""
    if held is None or held == schema:
        return schema.remove_metadata()
    if set(held.names) != set(schema.names):
        raise ValueError(
            f"{where} has the fields {schema.names}, where earlier examples have {held.names}. Give every "
            "example the same fields, or pick those that they share with columns= (--column)."
        )
    merged = []
    for old in held:
        new = schema.field(old.name)
        try:
            merged += pa.unify_schemas([pa.schema([old]), pa.schema([new])], promote_options="permissive")
        except pa.ArrowException:
            raise ValueError(
                f"{where}: field {old.name!r} changes type, from {old.type} to {new.type}. Give it one type in "
                "every record, or leave it out with columns= (--column)."
            ) from None
        if _widest(merged[-1].type) > MAX_FIELDS:
            raise ValueError(f"{where}: field {old.name!r} {TOO_WIDE}, or leave it out with columns=.")
    return pa.schema(merged)


def conform(table: pa.Table, schema: pa.Schema, where: str) -> pa.Table:
    """`table` with a schema from `merge_schemas`."""
    table = table.select(schema.names)
    try:
        return table if table.schema == schema else table.cast(schema)
    except pa.ArrowException as error:
        raise ValueError(
            f"{where}: a field changes type, and a value does not fit the wider type ({error}). Give it one type "
            "in every record, or leave it out with columns= (--column)."
        ) from None
