"""Data that is a Python object: Arrow tables, data frames, Hugging Face datasets, and anything that is indexed.

The order of a Hugging Face dataset's rows is read from its private `_indices`, since every public way copies the table.
That is supported for `datasets` 5.x, and tested with 5.2.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.frameworks import as_array
from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.readers.input import ReadOptions, TableInput
from infeed.readers.records import SIDES, TEXT_NAMES, Records, fields_for, shifted
from infeed.store.arrow_types import as_json
from infeed.store.errors import Damaged
from infeed.store.from_python import as_record
from infeed.store.mapped import MappedFile
from infeed.store.table import Record

_ROWS = 1024  # examples that are read from a sequence for the tokenizer at a time
_OF_CHATS = frozenset({"messages", "conversations", "prompt", "instruction", *SIDES})


def open_table(data: Any, options: ReadOptions) -> TableInput | None:
    """`data` as a table, or None if it is none."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return TableInput(data if isinstance(data, pa.Table) else pa.Table.from_batches([data]), None, options)
    if _is(data, "pandas", "DataFrame"):
        names = fields_for(list(map(str, data.columns)), options.columns, example_number)
        columns = {
            str(name): _from_pandas(str(name), column, options.skips)
            for name, column in data.items()
            if str(name) in names
        }
        return TableInput(pa.table(columns), None, options)
    if _is(data, "polars", "DataFrame"):
        return TableInput(data.to_arrow(), None, options)
    if by_position(data) is not data and not options.skips:
        found = TableInput(Records.of([_listed(entry) for entry in data], example_number).to_arrow(), None, options)
        found.originals = by_position(data) if options.columns is None else None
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
        return Records({name: values}, len(values), example_number).to_arrow()[name]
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


def _rows_of(data: Any) -> Ints | None:
    """`select`, `shuffle` and `filter` leave a dataset's table alone, and record the rows to use in `_indices`."""
    return None if data._indices is None else data._indices.column(0).to_numpy().astype(np.int64)


class _Dataset(TableInput):
    """The table behind a Hugging Face dataset, which knows its files."""

    lies_in_files = True

    def __init__(self, data: Any, names: list[str], options: ReadOptions) -> None:
        super().__init__(data.data.table.select(names), _rows_of(data), options)
        self._arguments, self.originals = (data, names, options), data if options.columns is None else None
        self.mapped = [MappedFile(path) for entry in data.cache_files if (path := Path(entry["filename"])).is_file()]
        for file in self.mapped:
            file.content()

    def __reduce__(self) -> tuple[Any, ...]:
        for file in self.mapped:
            file.check()
            if not file.lies_at(file.location):  # The dataset is pickled as the names of its files.
                raise Damaged(f"{file.location} has been replaced or deleted since the dataset was opened.")
        return _Dataset, self._arguments


def _from_dataset(data: Any, options: ReadOptions) -> TableInput | None:
    """The table behind a Hugging Face dataset, if reading it gives what `data[i]` gives, or chats with their media."""
    if (decoded := _decoded_columns(data)) is None:
        return None
    names = data.column_names if data.format["output_all_columns"] else data.format["columns"]
    is_raw = options.has_processor and not _OF_CHATS.isdisjoint(options.columns or names)
    if not is_raw and set(decoded) & set(fields_for(list(names), options.columns, example_number)):
        return None
    return _Dataset(data, list(names), options)


def _text_only(data: Any, columns: Mapping[str, str] | None) -> tuple[Any, dict[str, list[bool]]]:
    """`data` without the media that a Hugging Face dataset would decode, and whether each example has those."""
    text = {(columns or {}).get(name, name).lower() for name in TEXT_NAMES.union(SIDES)}
    if not (costly := [name for name in _decoded_columns(data) or () if name.lower() not in text]):
        return data, {}
    table, rows, filled = data.data.table, _rows_of(data), {}
    for name in costly:
        are_lists = hasattr(table[name].type, "value_type")
        column = pc.list_value_length(table[name]) if are_lists else table[name].is_valid()
        found = column.cast(pa.bool_()).fill_null(False).to_numpy()
        filled[name] = (found if rows is None else found[rows]).tolist()
    return data.remove_columns(costly), filled


def check_sequence(data: Any) -> None:
    if isinstance(data, Mapping | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            f"Cannot load a {type(data).__name__}. Pass a path, a pyarrow.Table, one split of a Hugging Face "
            "dataset or a sequence of examples; for an iterable without a length, use infeed.stream."
        )


def text_records(data: Any, options: ReadOptions, wanted: Callable[[Record], Record]) -> Iterator[Records]:
    """What is `wanted` of each example. Media that would have to be decoded are True, or None if there are none."""
    data, media = _text_only(data, options.columns)

    def read(index: int) -> Record:
        if ((example := data[index]) is None or isinstance(example, float | int)) and options.skips:
            return {}
        if media:
            example = example | {name: filled[index] or None for name, filled in media.items()}
        return wanted(as_record(example, options.columns))

    for first in range(0, len(data), _ROWS):
        end = min(len(data), first + _ROWS)
        records = list(map(read, range(first, end)))
        yield Records.of(records, shifted(example_number, first), end / len(data)).named(None)


def _reads_batches(data: Any) -> bool:
    """Whether `data.__getitems__(ids)` stands for `data[i]` of each.

    It does not if a subclass has overridden only `__getitem__`, nor for a Hugging Face dataset with a transform, which
    may pad to the longest example that it is given.
    """
    if not hasattr(type(data), "__getitems__"):
        return False
    datasets, inner = sys.modules.get("datasets"), data
    while datasets and type(inner).__name__ == "Subset":
        inner = inner.dataset
    if datasets and isinstance(inner, datasets.Dataset) and inner.format["type"] == "custom":
        return False
    owners = (vars(kind) for kind in type(data).__mro__ if vars(kind).keys() & {"__getitem__", "__getitems__"})
    return callable(next(owners).get("__getitems__"))


def read_many(data: Any, ids: list[int], wrap: Callable[[Any], Any] = lambda read: read) -> Iterator[Any]:
    """Through `__getitems__` if there is one. If that raises, one by one, so that an error comes in its turn."""
    if len(ids) > 1 and _reads_batches(data):
        with suppress(Exception):
            if isinstance(found := wrap(data.__getitems__)(ids), list | tuple) and len(found) == len(ids):
                return iter(found)
    return map(wrap(data.__getitem__), ids)
