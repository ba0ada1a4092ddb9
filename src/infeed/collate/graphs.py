"""The collate for graph networks: each shard is one disjoint union of its graphs."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from infeed.arrays.memory import empty
from infeed.arrays.padding import Places, pad
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Collate, Item, as_items
from infeed.collate.block import Block
from infeed.collate.edges import ENDS, edge_fields, renumber
from infeed.collate.fields import place
from infeed.collate.spare import PackWithSpare
from infeed.planning.layout import check_cells
from infeed.planning.pack.policy import Pack
from infeed.planning.policy import Policy
from infeed.sources.dimensions import as_list
from infeed.sources.source import Source

_LABELS = ("label", "labels", "y")


@dataclass(frozen=True)
class _Axis:
    """The nodes, the edges or the graphs of a block's shards, one shard after another."""

    sizes: Ints  # [m]: how many each piece has
    within: Ints  # [m]: where they start in their shard
    used: Ints  # [shards]: where the padding starts
    room: Ints  # [shards]
    shards: Ints  # [m]: the shard of each piece

    @cached_property
    def bounds(self) -> Ints:
        return starts_of(self.room)

    @cached_property
    def starts(self) -> Ints:
        return np.asarray(self.bounds[self.shards] + self.within)

    def mask(self) -> Array:
        lengths = np.column_stack([self.used, self.room - self.used]).ravel()
        return np.repeat(np.tile([True, False], len(self.room)), lengths)

    def each(self, values: Array, fill: Any) -> Array:
        """For the axis of graphs: a value for each piece, and `fill` elsewhere."""
        flat = np.full((self.bounds[-1], *values.shape[1:]), fill, values.dtype)
        flat[self.starts] = values
        return flat

    def gather(self, block: Block, name: str) -> Array:
        """A field's values along this axis, which comes first, and zeros on padding."""
        if block.table.fields[name].dtype.hasobject:
            return self.each(*block.table.objects(name, block.index))
        ragged, total = block.ragged(name), int(self.bounds[-1])
        check_cells(int(self.room.max()) * ragged.cell_bytes // ragged.dtype.itemsize, f"The array of {name!r}")
        return pad(ragged, Places(total, self.starts, ragged.sizes, ragged.sizes))

    def split(self, flat: Array, joined: int) -> list[Array]:
        if (self.room == self.room[0]).all():
            return list(flat.reshape(len(self.room) // joined, joined * self.room[0], *flat.shape[1:]))
        return [flat[start:end] for start, end in pairwise(self.bounds[::joined].tolist())]


@dataclass(frozen=True)
class Graphs(Collate):
    """Each shard as one graph: the fields of nodes, of edges and of graphs joined, and the edges renumbered.

    Edges are `edges` (`[e, 2]`), `edge_index` (`[2, e]`) or `senders` and `receivers`. A list whose name starts with
    `edge` has an entry for each edge, any other list for each node. Node numbers count inside a shard.

    Args:
        convention: `"jraph"` pads to fixed shapes, with a spare graph that owns the padding, and gives `senders`,
            `receivers`, `n_node`, `n_edge`, `graph_ids`, `node_mask`, `edge_mask` and `graph_mask`. `"pyg"` does not
            pad, and gives `edge_index`, `batch`, `ptr` and `num_graphs`. Both give `num_items_in_batch`, the graphs
            in the whole step.
        edges: The field of node pairs, if it has another name.
        labels: Fields that get a `<name>_mask`, False on padding and on NaN, which becomes 0. By default those named
            `label`, `labels` or `y`.
    """

    convention: Literal["jraph", "pyg"] = "jraph"
    _: KW_ONLY
    edges: str | None = None
    labels: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.convention not in ("jraph", "pyg"):
            raise ValueError(f'convention must be "jraph" or "pyg", got {self.convention!r}.')
        if self.labels is not None:
            object.__setattr__(self, "labels", tuple(as_list(self.labels)))

    def _of_edges(self, name: str) -> bool:
        return name.startswith("edge") or name in (*ENDS, self.edges)

    def _edge_dims(self, dims: Sequence[str], source: Source) -> set[str]:
        declared = {dim for (name, _), dim in source._dimensions.declared.items() if self._of_edges(name)}
        return {dim for dim in dims if dim in declared or self._of_edges(dim)} or {dims[-1]}

    def _planning(self, policy: Policy, source: Source) -> Policy:
        if policy.oversize in ("truncate", "split"):
            raise ValueError(
                f'oversize="{policy.oversize}" leaves edges to nodes that are gone. Raise the limit, or pass "drop".'
            )
        dims = source.dims
        spare = tuple(int(dim not in self._edge_dims(dims, source)) for dim in dims)
        if not any(spare):
            raise ValueError(
                f"Graphs needs a dimension of nodes and one of edges, but the data has {list(dims)}. If nodes have no "
                "features, declare their number: load(..., sizes={'nodes': ..., 'edges': ...})."
            )
        return PackWithSpare.of(policy, spare) if isinstance(policy, Pack) and self.convention == "jraph" else policy

    def _output_ids(self, ids: Ints, shards: int, stacked: bool) -> Ints:
        by_shard = ids.reshape(shards, -1)
        if self.convention == "pyg":
            by_shard = by_shard[by_shard >= 0][None]
        elif ids.ndim == 1 + stacked:  # Unpacked, the spare graph comes on top.
            by_shard = np.pad(by_shard, [(0, 0), (0, 1)], constant_values=-1)
        return by_shard if stacked else by_shard.ravel()

    def _axis(self, block: Block, dims: list[str], shards: Ints, spare: int) -> _Axis:
        placed, columns = block.placed, [block.table.dims.index(dim) for dim in dims]
        sizes = block.lengths[:, columns[0]].astype(np.int64)
        for dim, d in zip(dims[1:], columns[1:], strict=True):
            if (odd := block.lengths[:, d] != sizes).any():
                i = int(odd.argmax())
                raise ValueError(
                    f"{place(block, i)} has {sizes[i]} entries in {dims[0]!r} but {block.lengths[i, d]} in {dim!r}, "
                    "and Graphs takes both for nodes or both for edges. Say which is which, with dims={'nodes': "
                    "[...], 'edges': [...]}, and name the lists that belong to a whole graph in fixed=."
                )
        before = starts_of(sizes)
        bounds = before[starts_of(placed.counts)]
        used = room = np.diff(bounds)
        if self.convention == "jraph":
            room = placed.shapes[:, 0] * placed.shapes[:, 1:][:, columns].min(axis=1) + (0 if block.packed else spare)
            if (room < used + spare).any():
                raise ValueError("No node was left spare, as the dimensions have no names. Give sizes= as a dict.")
        return _Axis(sizes, before[:-1] - bounds[shards], used, room, shards)

    def _axes(self, block: Block) -> tuple[_Axis, _Axis, _Axis, set[str]]:
        """The nodes, edges and graphs of `block`, and the dimensions that count edges."""
        placed, dims = block.placed, block.table.dims
        of_edges, shards = self._edge_dims(dims, block.source), np.repeat(np.arange(len(placed.counts)), placed.counts)
        nodes = self._axis(block, [dim for dim in dims if dim not in of_edges], shards, 1)
        edges = self._axis(block, [dim for dim in dims if dim in of_edges], shards, 0)
        if self.convention == "pyg":
            within, used, room = np.arange(len(shards)) - starts_of(placed.counts)[shards], placed.counts, placed.counts
        else:  # A graph keeps the place of its id.
            within = placed.rows - starts_of(placed.shapes[:, 0])[shards] if placed.slots is None else placed.slots
            used = np.append(0, within + 1)[np.cumsum(placed.counts) * (placed.counts > 0)]
            room = np.full(len(used), placed.segments) if block.packed else placed.shapes[:, 0] + 1
        return nodes, edges, _Axis(np.ones_like(shards), within, used, room, shards), of_edges

    def _collate(self, block: Block) -> list[Item]:
        if self.convention == "pyg" and block.joined > 1:
            raise ValueError(
                'Graphs("pyg") gives each shard its own shape, so it cannot join the shards of several devices. Run '
                'a process for each device, or use Graphs("jraph").'
            )
        fields, pairs = block.table.fields, edge_fields(block, self.edges)
        nodes, edges, graphs, of_edges = self._axes(block)
        labels = [name for name in _LABELS if name in fields] if self.labels is None else self.labels
        if unknown := [name for name in labels if name not in fields]:
            raise ValueError(f"labels names {unknown}, but the fields are {list(fields)}.")
        real = graphs.each(np.ones(len(graphs.sizes), bool), False)
        flat: dict[str, tuple[Array, _Axis]] = {}
        made: dict[str, tuple[Array, _Axis]] = {}
        for name, field in fields.items():
            if name in pairs:
                continue
            if len(field.ragged) > 1:
                raise ValueError(f"{name!r} has the axes {list(field.axes)}. Put its nodes or its edges first.")
            axis = graphs if not field.ragged else edges if field.ragged[0] in of_edges else nodes
            flat[name] = axis.gather(block, name), axis
            if name in labels:
                made[f"{name}_mask"] = _known(flat[name][0], real if axis is graphs else axis.mask()), axis
        _check_node_count(block, flat, nodes, graphs)
        # Padding edges loop on the first padding node.
        ends = empty((2, edges.bounds[-1]), np.int32 if self.convention == "jraph" else np.int64)
        padding = ranges(edges.bounds[:-1] + edges.used, edges.room - edges.used)
        ends[:, padding] = np.repeat(nodes.used, edges.room - edges.used)
        renumber(block, pairs, ends, edges.starts, nodes.within, nodes.sizes)
        if self.convention == "jraph":
            made |= _jraph_arrays(nodes, edges, graphs, ends, real)
            others = {}
        else:
            flat.pop("num_nodes", None)
            made["batch"] = np.repeat(graphs.within, nodes.sizes), nodes
            others = _pyg_values(nodes, edges, graphs, ends)
        if taken := flat.keys() & {*made, *others} - {"n_node", "n_edge"}:
            raise ValueError(
                f"The field {min(taken)!r} has the name of an array that Graphs adds. Rename it: columns=."
            )
        arrays = {name: axis.split(array, block.joined) for name, (array, axis) in (flat | made).items()}
        if block.steps.shards == block.joined:
            totals = np.bincount(block.items, minlength=len(block))
        else:
            totals = block.step_sums(lambda placed: np.ones_like(placed.ids))
        return as_items({**arrays, **others, "num_items_in_batch": list(np.maximum(totals, 1))})


def _known(values: Array, real: Array) -> Array:
    """Where `values` has a label. NaN is replaced, since even a masked NaN spoils a gradient."""
    known = np.broadcast_to(real.reshape(-1, *[1] * (values.ndim - 1)), values.shape).copy()
    if values.dtype.kind == "f":
        known &= ~np.isnan(values)
        values[~known] = 0
    return known


def _check_node_count(block: Block, flat: dict[str, tuple[Array, _Axis]], nodes: _Axis, graphs: _Axis) -> None:
    stated, axis = flat.get("num_nodes", (None, None))
    if stated is not None and axis is graphs and (odd := stated[graphs.starts].ravel() != nodes.sizes).any():
        i = int(odd.argmax())
        raise ValueError(
            f"{place(block, i)} has num_nodes={stated[graphs.starts[i]]}, but {nodes.sizes[i]} entries along its "
            "dimension of nodes. Mend the example, or its declared size."
        )


def _jraph_arrays(
    nodes: _Axis, edges: _Axis, graphs: _Axis, ends: Array, real: Array
) -> dict[str, tuple[Array, _Axis]]:
    n_node, n_edge = (graphs.each(axis.sizes.astype(np.int32), 0) for axis in (nodes, edges))
    spare = graphs.bounds[:-1] + graphs.used
    n_node[spare], n_edge[spare] = nodes.room - nodes.used, edges.room - edges.used
    places = np.arange(len(n_node)) - np.repeat(graphs.bounds[:-1], graphs.room)
    return {
        "senders": (ends[0], edges),
        "receivers": (ends[1], edges),
        "n_node": (n_node, graphs),
        "n_edge": (n_edge, graphs),
        "graph_ids": (np.repeat(places.astype(np.int32), n_node), nodes),
        "node_mask": (nodes.mask(), nodes),
        "edge_mask": (edges.mask(), edges),
        "graph_mask": (real, graphs),
    }


def _pyg_values(nodes: _Axis, edges: _Axis, graphs: _Axis, ends: Array) -> dict[str, list[Any]]:
    return {
        "edge_index": [np.ascontiguousarray(pairs.T) for pairs in edges.split(ends.T, 1)],
        "ptr": [starts_of(sizes) for sizes in graphs.split(nodes.sizes, 1)],
        "num_nodes": nodes.used.tolist(),
        "num_graphs": graphs.used.tolist(),
    }
