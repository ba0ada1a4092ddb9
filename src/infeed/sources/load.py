"""`load`: anything that holds examples in, a Source out."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.planning.sizes import as_sizes
from infeed.sources.dimensions import Dimensions
from infeed.sources.from_arrow import table_from_arrow
from infeed.sources.from_python import as_record, table_from_records
from infeed.sources.source import OnDemand, Source, Stored, measure_on_demand
from infeed.sources.table import Table


def load(
    data: Any,
    *,
    dims: Mapping[str, str | Iterable[str]] | None = None,
    sizes: Any = None,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    fixed: Iterable[str] = (),
) -> Source:
    """Open `data` as a Source.

    Args:
        data: A `pyarrow.Table`, a Hugging Face `Dataset`, or any sequence of dicts, tuples or arrays.
        dims: Dimensions other than the first axis of each list, as `{"width": ["image:1"]}`.
        sizes: Upper bounds on the sizes, as an array or a dict by dimension, for data that is costly to read.
        columns: The fields to keep; as a dict, from their new names to their names in the data.
        fixed: Fields whose lists all have the same length, and so are not dimensions.
    """
    if isinstance(data, Source):
        if dims or sizes is not None or columns or fixed:
            raise ValueError("This is a Source already, and its options are settled. Pass them to the first load.")
        return data
    if columns is not None and not isinstance(columns, Mapping):
        columns = {name: name for name in ([columns] if isinstance(columns, str) else columns)}
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            f"Cannot load a {type(data).__name__}. Pass a path, a pyarrow.Table, one split of a Hugging Face "
            "dataset or a sequence of examples; for an iterable without a length, use infeed.stream."
        )
    if len(data) == 0:
        raise ValueError("The data has no examples, so there is nothing to batch.")
    dimensions, declared = _declare(Dimensions.parse(dims, fixed), sizes, len(data))

    if arrow := _as_arrow(data):
        table, rows = arrow
        return _stored(table_from_arrow(_pick(table, columns), dimensions, rows=rows), dimensions, declared)
    if declared is not None:
        if missing := [dim for dim in dimensions.declared_names if dim not in (dimensions.sized or [dim])]:
            raise ValueError(f"sizes has no entry for the dimensions {missing}. Add one for each.")
        return OnDemand(data, declared, replace(dimensions, names=dimensions.sized or None), columns)
    if isinstance(data, list | tuple | np.ndarray):
        records = [as_record(example, columns) for example in data]
        return _stored(table_from_records(records, dimensions), dimensions, None)
    return measure_on_demand(data, dimensions, columns)


def _declare(dimensions: Dimensions, sizes: Any, count: int) -> tuple[Dimensions, Ints | None]:
    """Check declared sizes, and note what they say about the dimensions."""
    if sizes is None:
        return dimensions, None
    by_name = isinstance(sizes, Mapping)
    parts = [as_sizes(part) for part in (sizes.values() if by_name else [sizes])]
    if not parts or any(len(part) != count or (by_name and part.shape[1] > 1) for part in parts):
        shapes = [list(part.shape) for part in parts]
        raise ValueError(f"sizes has the shape {shapes}, but there are {count} examples. Give each one its size.")
    declared = np.concatenate(parts, axis=1)
    if by_name:
        return replace(dimensions, sized=tuple(sizes)), declared
    return replace(dimensions, count=declared.shape[1]), declared


def _stored(table: Table, dimensions: Dimensions, declared: Ints | None) -> Stored:
    if unknown := dimensions.fixed - table.fields.keys():
        raise ValueError(f"fixed names {sorted(unknown)}, but the fields are {list(table.fields)}.")
    by_name = {} if declared is None else dict(zip(dimensions.sized or table.dims, declared.T, strict=True))
    return Stored(table, dimensions, by_name)


def _as_arrow(data: Any) -> tuple[pa.Table, Ints | None] | None:
    """The table behind `data` and the rows of it in use, if reading these gives what `data[i]` gives."""
    if isinstance(data, pa.Table):
        return data, None
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(data, datasets.Dataset):
        return None
    names = data.column_names if data.format["output_all_columns"] else data.format["columns"]
    decoded = any(
        datasets.features.features.require_decoding(data.features[n]) for n in data.column_names if n in names
    )
    if decoded or data.format["type"] == "custom":
        return None
    # `select`, `shuffle` and `filter` leave the table alone, and record the rows to use in `_indices`.
    rows = None if data._indices is None else data._indices.column(0).to_numpy().astype(np.int64)
    return data.data.table.select(names), rows


def _pick(table: pa.Table, columns: Mapping[str, str] | None) -> pa.Table:
    if columns is None:
        return table
    if missing := [name for name in columns.values() if name not in table.column_names]:
        raise ValueError(f"columns names {missing}, but the data has {table.column_names}.")
    return table.select(list(columns.values())).rename_columns(list(columns))
