"""The fields of graphs, each joined along its axis of their union."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from infeed.arrays.padding import CopyMap, pad
from infeed.arrays.runs import ranges
from infeed.arrays.types import Array
from infeed.collate.block import Block
from infeed.collate.unions import Axis
from infeed.planning.layout import check_cells
from infeed.readers.geometric import NODES, holds_nodes


class Joined(NamedTuple):
    values: Array  # `axis` comes first
    axis: Axis
    turned: bool = False  # whether items have `axis` last
    present: Array | None = None  # [m]: the pieces that have the field, if it is optional

    def split(self, joined: int) -> list[Array]:
        parts = self.axis.split(self.values, joined)
        return [np.ascontiguousarray(np.moveaxis(part, 0, -1)) for part in parts] if self.turned else parts

    def known(self, is_label: bool) -> "Joined":
        """Where there is a value. A label's NaN is replaced, since even a masked NaN spoils a gradient."""
        values, known = self.values, self.axis.real(slice(None) if self.present is None else self.present)
        if is_label:
            known = np.broadcast_to(_along(known, values), values.shape).copy()
            if values.dtype.kind == "f":
                known &= ~np.isnan(values)
                values[~known] = 0
        return self._replace(values=known)


def _along(entries: Array, values: Array) -> Array:
    return entries.reshape(-1, *[1] * (values.ndim - 1))


class Joiner:
    """`along` has the axis of each dimension. Unless the union is `padded`, it is laid out as in PyTorch Geometric."""

    def __init__(self, block: Block, padded: bool, along: Mapping[str, Axis], nodes: Axis, graphs: Axis) -> None:
        self._block, self._padded, self._along, self._nodes, self._graphs = block, padded, along, nodes, graphs
        self._is_pyg = (NODES, 0) in block.source.schema.dimensions.declared

    def field(self, name: str) -> Joined:
        field = self._block.fields[name]
        dims = [axis for axis in field.axes if isinstance(axis, str)]
        is_last = len(field.ragged) > 1
        if is_last and (len(dims) > 1 or field.cell):
            raise ValueError(f"{name!r} has the axes {list(field.axes)}. Put its nodes or its edges first.")
        joined = self._gathered(name, self._along[dims[0]] if dims else self._graphs, is_last)
        has_nodes = holds_nodes(name) if self._is_pyg or is_last else name.endswith("_index") and not self._padded
        if has_nodes and field.dtype.kind in ("iuf" if self._is_pyg else "iu"):
            joined = self._renumbered(name, joined)
        return joined if dims or not field.axes else self._of_graphs(joined, has_nodes)

    def _gathered(self, name: str, axis: Axis, is_last: bool) -> Joined:
        """With zeros on padding."""
        block, field, cells = self._block, self._block.fields[name], int(axis.bounds[-1])
        present = block.table.present(name) if block.source.schema.dimensions.is_optional(name) else None
        some = slice(None) if present is None else np.flatnonzero(present)
        table, starts = block.table if isinstance(some, slice) else block.table.select(some), axis.starts[some]
        if field.dtype.hasobject:
            objects, blank = table.objects(name)
            values = np.full(cells, blank, object)
            values[starts] = objects
            return Joined(values, axis, present=present)
        ragged = table.ragged(name, block.whole[some])
        leading = list(map(int, field.ragged[:-1]))
        lines = math.prod(leading)
        check_cells(lines * int(axis.room.max()) * ragged.cell_bytes // field.dtype.itemsize, f"The array of {name!r}")
        if not is_last:
            return Joined(pad(ragged, CopyMap(cells, starts, None, ragged.sizes)), axis, present=present)
        lengths, line = np.tile(ragged.sizes[:, -1], lines), np.arange(lines).repeat(len(starts))
        addresses = np.tile(ragged.addresses, lines) + line * lengths * ragged.cell_bytes
        ragged = replace(ragged, addresses=addresses, sizes=lengths[:, None])
        values = pad(ragged, CopyMap(lines * cells, np.tile(starts, lines) + line * cells, None, ragged.sizes))
        values = np.moveaxis(values.reshape(*leading, cells), -1, 0)
        return Joined(np.ascontiguousarray(values) if self._padded else values, axis, not self._padded, present)

    def _renumbered(self, name: str, joined: Joined) -> Joined:
        """Node numbers count inside the shard. Those of padding are the spare node's."""
        values, axis, nodes = joined.values, joined.axis, self._nodes
        firsts, counts = (each.repeat(axis.sizes) for each in (nodes.within, nodes.sizes))
        real = ranges(axis.starts, axis.sizes) if self._padded else slice(None)
        if joined.present is None and ((values[real] < 0) | (values[real] >= _along(counts, values))).any():
            warnings.warn(
                f"{name!r} is renumbered like edge_index, as in PyTorch Geometric, but holds numbers that are not "
                "nodes of their graph. If it means something else, rename it: columns=.",
                stacklevel=2,
            )
        shifts = nodes.used.repeat(axis.room)
        shifts[real] = firsts
        dtype = values.dtype if values.dtype.kind == "f" else np.int32 if self._padded else np.int64
        return joined._replace(values=values.astype(dtype) + _along(shifts, values).astype(dtype))

    def _of_graphs(self, joined: Joined, has_nodes: bool) -> Joined:
        """A graph's `[1, ...]` becomes one row. PyTorch Geometric joins its `[k, ...]` into k rows."""
        turned = self._is_pyg and has_nodes
        values = np.moveaxis(joined.values, -1, 1) if turned else joined.values
        if values.shape[1] == 1 and (self._is_pyg or not self._padded):
            return joined._replace(values=values[:, 0], turned=turned and not self._padded)
        if self._padded or not self._is_pyg:
            return joined._replace(values=values)
        graphs, each = self._graphs, values.shape[1]
        axis = Axis.lined_up(graphs.sizes * each, graphs.used, graphs.used * each)
        return Joined(values.reshape(len(values) * each, *values.shape[2:]), axis, turned, joined.present)
