"""PyTorch Geometric's graphs as records, and the tensors of its in-memory datasets as columns.

Those tensors are read from the private `_data` and `_num_nodes`, which is supported for version 2.8 and its patches.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from infeed.arrays.frameworks import as_array
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, example_number
from infeed.store.column import Column, Measured
from infeed.store.from_python import measure_values
from infeed.store.numbers import Chunk, Numbers
from infeed.store.table import Record

EDGES = "edge_index"
# A `[nodes, 0]` that holds their number where nothing in `NODE_FIELDS` does. Its dimension is declared for all graphs
# from PyTorch Geometric, which tells a collate to join them by that library's rules.
NODES = "pyg_nodes"
NODE_FIELDS = ("x", "pos")

_INSTEAD = (
    "To leave the joining to PyTorch Geometric, load it with one size for each graph, as in sizes=[graph.num_nodes for "
    "graph in dataset], and give the Loader collate=Batch.from_data_list."
)
_LEAVE_OUT = f"Leave it out with columns=. {_INSTEAD}"


class Unjoinable(BadExample):
    """Only PyTorch Geometric itself can join such graphs."""


def _bad_field(index: int, name: str, cause: str) -> Unjoinable:
    return Unjoinable(example_number(index), f"{name} cannot be joined", cause, _LEAVE_OUT, index)


def _bad_class(index: int, cause: str) -> Unjoinable:
    return Unjoinable(example_number(index), "class of graph", cause, _INSTEAD, index, " ")


def holds_nodes(name: str) -> bool:
    """Whether PyTorch Geometric takes this field for node numbers, which it joins along their last axis."""
    return "index" in name or name == "face"


def _is(value: Any, kind: str) -> bool:
    library = sys.modules.get("torch_geometric.data")
    return library is not None and isinstance(value, getattr(library, kind))


def _is_graph(value: Any) -> bool:
    return any(_is(value, kind) for kind in ("Data", "HeteroData", "TemporalData"))


def starts_with_graph(data: Any) -> bool:
    """Reads the first example, if it can be one."""
    return "torch_geometric.data" in sys.modules and len(data) > 0 and _is_graph(data[0])


def _behind(data: Any) -> tuple[Any, Ints | None]:
    """The dataset that `data` is a `Subset` of, and the rows of it."""
    library = sys.modules.get("torch.utils.data")
    if library is None or type(data) is not library.Subset:
        return data, None
    (dataset, rows), own = _behind(data.dataset), np.asarray(data.indices, np.int64)
    return dataset, own if rows is None else rows[own]


def shows_graphs(data: Any) -> bool:
    """Whether its examples are known to be graphs, with none read."""
    data = _behind(data)[0]
    if _is(data, "Dataset") or _is(data, "Batch"):
        return True
    if _is_graph(data):
        raise TypeError("This is one graph, and not a dataset of them. Put it in a list.")
    return isinstance(data, list | tuple) and bool(data) and _is_graph(data[0])


def _has_tensors(value: Any) -> bool:
    entries = value.values() if isinstance(value, Mapping) else value[:1] if isinstance(value, list | tuple) else ()
    return any(sys.modules["torch"].is_tensor(entry) or _has_tensors(entry) for entry in entries)


def _plain(name: str, value: Any, index: int) -> Any:
    """As the array that PyTorch Geometric would join, if it joins it as one."""
    torch = sys.modules["torch"]
    if type(value) is float:
        return as_array(torch.tensor(value))
    if not isinstance(value, torch.Tensor):
        if _has_tensors(value) or type(value).__name__ in ("SparseTensor", "TensorFrame"):
            raise _bad_field(index, name, f"{name!r} is a {type(value).__name__}, not one tensor")
        return value
    if value.layout != torch.strided or value.is_nested:
        raise _bad_field(index, name, f"{name!r} is a sparse or nested tensor")
    if "batch" in name:
        raise _bad_field(index, name, f"by its name, {name!r} numbers the graphs of a batch")
    return as_array(value.as_tensor() if hasattr(value, "as_tensor") else value)


def _check_kind(graph: Any, index: int) -> None:
    kind = type(graph)
    if not _is(graph, "Data"):
        raise _bad_class(index, f"is a {kind.__name__}, and only Data has one set of nodes")
    for rule in ("__inc__", "__cat_dim__"):
        if getattr(kind, rule) is not getattr(sys.modules["torch_geometric.data"].Data, rule):
            raise _bad_class(index, f"is a {kind.__name__}, which has its own {rule}")


class GraphRecord(Mapping[str, Any]):
    """The attributes of `graph`, converted when they are first wanted. Its edges stay beside any `columns`."""

    def __init__(self, graph: Any, index: int, columns: Mapping[str, str] | None) -> None:
        self.graph, self._index, self._columns = graph, index, columns

    @cached_property
    def _record(self) -> Record:
        graph, index = self.graph, self._index
        _check_kind(graph, index)
        given = dict(iter(graph))
        if self._columns:
            given = {EDGES: given.get(EDGES, [])} | {new: given.get(old) for new, old in self._columns.items()}
        record = {name: _plain(name, value, index) for name, value in given.items() if name != "num_nodes"}
        # An empty tensor of one axis, as `torch.tensor([])` is, joins with any other.
        record |= {name: [] for name, value in record.items() if getattr(value, "shape", None) == (0,)}
        if not np.size(record.get(EDGES, ())):
            record[EDGES] = np.zeros((2, 0), np.int64)
        if (count := graph.num_nodes) is None:
            raise BadExample(
                example_number(index),
                "no nodes",
                "has no x, pos or edges to count its nodes by",
                "Set its num_nodes.",
                index,
                " ",
            )
        if (shown := next(filter(record.__contains__, NODE_FIELDS), None)) is None:
            record[NODES] = np.zeros((int(count), 0), bool)
        elif np.shape(record[shown])[:1] != (count,):
            cause = f"has {count} nodes, but {shown!r} has the shape {list(np.shape(record[shown]))}"
            raise BadExample(example_number(index), "number of nodes", cause, "Mend it.", index, " ")
        return record

    def __getitem__(self, name: str) -> Any:
        return self._record[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._record)

    def __len__(self) -> int:
        return len(self._record)


class GraphRecords:
    def __init__(self, dataset: Any, columns: Mapping[str, str] | None) -> None:
        self._dataset, self._columns = dataset, columns

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> GraphRecord:
        return GraphRecord(self._dataset[index], index, self._columns)


def is_in_memory(data: Any) -> bool:
    """Whether reading an example costs nothing, and gives the same every time."""
    data = _behind(data)[0]
    if not _is(data, "InMemoryDataset"):
        return isinstance(data, list | tuple) or _is(data, "Batch")
    usual = sys.modules["torch_geometric.data"].InMemoryDataset
    is_usual = all(getattr(type(data), name) is getattr(usual, name) for name in ("get", "len", "__getitem__"))
    return is_usual and data.transform is None


def stored_columns(data: Any) -> tuple[dict[str, Measured], Ints] | None:
    """The columns of all the graphs that a dataset which `is_in_memory` has joined, and the rows that it shows.

    None if only the graphs themselves can tell what they hold.
    """
    dataset, rows = _behind(data)
    if not _is(dataset, "InMemoryDataset") or dataset.slices is None:
        return None
    joined = vars(dataset)["_data"]  # Its `data` would warn, and empty its cache of graphs.
    if type(joined) is not sys.modules["torch_geometric.data"].Data:
        return None
    count, columns = dataset.len(), {}
    for name in (name for name in dataset.slices if name in joined and name != "num_nodes"):
        try:
            values = _plain(name, joined[name], 0)
        except Unjoinable:
            return None
        if isinstance(values, list):
            columns[name] = measure_values(name, values, example_number)
        elif isinstance(values, np.ndarray) and values.size:
            columns[name] = _cut(values, as_array(dataset.slices[name]).astype(np.int64), holds_nodes(name))
        else:
            return None
    counts = [columns[name][1][0] for name in NODE_FIELDS if name in columns and columns[name][1]]
    stated = getattr(joined, "_num_nodes", None)
    if not counts and stated is not None:
        columns[NODES] = _cut(np.zeros((sum(stated), 0), bool), starts_of(np.array(stated)), False)
    elif not counts or "num_nodes" in dataset.slices or not (stated is None or np.array_equal(stated, counts[0])):
        return None
    columns.setdefault(EDGES, _cut(np.zeros((2, 0), np.int64), np.zeros(count + 1, np.int64), True))
    shown = np.asarray(dataset.indices(), np.int64)
    return columns, np.arange(count)[shown if rows is None else shown[rows]]


def _cut(values: Array, starts: Ints, along_last: bool) -> Measured:
    """Each graph's part of `values`. Only those that are joined along the last of several axes are copied."""
    lengths = np.diff(starts)
    others = list(values.shape[:-1] if along_last else values.shape[1:])
    width, flat = math.prod(others), np.ascontiguousarray(values).ravel()
    if along_last and width > 1:
        flat = np.empty(starts[-1] * width, values.dtype)
        for line, entries in enumerate(values.reshape(width, -1)):
            flat[ranges(starts[:-1] * width + line * lengths, lengths)] = entries
    column = Column(Numbers([Chunk(len(lengths), starts * width, flat)], flat.dtype))
    return column, [*others, lengths] if along_last else [lengths, *others]
