"""Arrow tables, and the data frames and Hugging Face datasets that have one behind them."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.frameworks import as_array
from infeed.errors import example_number
from infeed.readers.blocks import RecordBlock
from infeed.readers.input import ReadOptions, TableInput
from infeed.readers.names import SIDES, TEXT_NAMES, choose_names
from infeed.store.from_python import as_record
from infeed.store.json_text import as_json
from infeed.store.table import Record


def open_table(data: Any, options: ReadOptions) -> TableInput | None:
    """`data` as a table, or None if it is none."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return TableInput(data if isinstance(data, pa.Table) else pa.Table.from_batches([data]), None, options)
    if _is(data, "pandas", "DataFrame"):
        names = choose_names(list(map(str, data.columns)), options.columns, example_number).values()
        columns = {
            str(name): _from_pandas(str(name), column, options.skips)
            for name, column in data.items()
            if str(name) in names
        }
        return TableInput(pa.table(columns), None, options)
    if _is(data, "polars", "DataFrame"):
        return TableInput(data.to_arrow(), None, options)
    if by_position(data) is not data and not options.skips:
        found = TableInput(
            RecordBlock.of_records([_listed(entry) for entry in data], example_number).to_arrow(), None, options
        )
        found.originals = by_position(data) if options.columns is None else None
        found.revision = 2  # Revision 1 read it by label.
        return found
    return _from_dataset(data, options)


def _is(data: Any, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(data, getattr(sys.modules[library], kind))


def by_position(data: Any) -> Any:
    """`data`, unless it is a pandas Series whose labels are not its positions: then its values."""
    if _is(data, "pandas", "Series") and not data.index.equals(sys.modules["pandas"].RangeIndex(len(data))):
        return data.tolist()
    return data


def _listed(example: Any) -> Record:
    return {name: _nested(value) for name, value in as_record(example).items()}


def _nested(value: Any) -> Any:
    """Arrow takes arrays of one axis only, and lists of those."""
    if not getattr(value, "ndim", 0):
        return value
    return as_array(value) if value.ndim == 1 else list(map(_nested, value))


def _from_pandas(name: str, column: Any, skips: bool) -> pa.Array:
    """NaN is a number among numbers, and marks a missing value among anything else."""
    is_plain = isinstance(column.dtype, np.dtype)
    if is_plain and column.dtype.kind == "f" and name.lower() not in TEXT_NAMES:
        return pa.array(column.to_numpy(), from_pandas=False)
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        array = pa.array(column, from_pandas=True)
        if not (is_plain and pa.types.is_list(array.type) and _has_floats(array.type)):
            return array
    values = [None if missing else _nested(value) for value, missing in zip(column, column.isna(), strict=True)]
    try:
        return RecordBlock({name: values}, len(values), example_number).to_arrow()[name]
    except ValueError:
        if not skips:
            raise
        return as_json(values)


def _has_floats(kind: pa.DataType) -> bool:
    return _has_floats(kind.value_type) if pa.types.is_list(kind) else bool(pa.types.is_floating(kind))


def _decoded_columns(data: Any) -> list[str] | None:
    """The columns that a Hugging Face dataset decodes as it is read, such as audio. None for other data."""
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(data, datasets.Dataset) or data.format["type"] == "custom":
        return None
    return [name for name in data.column_names if datasets.features.features.require_decoding(data.features[name])]


class _Dataset(TableInput):
    """The table behind a Hugging Face dataset, which knows its files."""

    lies_in_files = True

    def __init__(self, data: Any, names: list[str], options: ReadOptions) -> None:
        # `select`, `shuffle` and `filter` leave the table alone, and record the rows to use in `_indices`.
        rows = None if data._indices is None else data._indices.column(0).to_numpy().astype(np.int64)
        super().__init__(data.data.table.select(names), rows, options)
        self._arguments, self.originals = (data, names, options), data if options.columns is None else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Dataset, self._arguments


def _from_dataset(data: Any, options: ReadOptions) -> TableInput | None:
    """The table behind a Hugging Face dataset, if reading it gives what `data[i]` gives."""
    if (decoded := _decoded_columns(data)) is None:
        return None
    names = data.column_names if data.format["output_all_columns"] else data.format["columns"]
    if set(decoded) & set(choose_names(list(names), options.columns, example_number).values()):
        return None
    return _Dataset(data, list(names), options)


def text_only(data: Any, columns: Mapping[str, str] | None) -> Any:
    """`data`, without the audio or images that a Hugging Face dataset would decode."""
    text = {(columns or {}).get(name, name).lower() for name in TEXT_NAMES.union(SIDES)}
    costly = [name for name in _decoded_columns(data) or () if name.lower() not in text]
    return data.remove_columns(costly) if costly else data
