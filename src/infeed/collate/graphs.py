"""The collate for graph networks: each shard is one disjoint union of its graphs."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from infeed.arrays.memory import empty
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batches, Collate
from infeed.collate.block import Block
from infeed.collate.edges import ENDS, edge_fields, renumber
from infeed.collate.joins import Joined, Joiner
from infeed.collate.unions import Axis, jraph_arrays
from infeed.collate.unplanned import inner_dims
from infeed.planning.policy import Policy
from infeed.readers.geometric import NODES
from infeed.sources.source import Source
from infeed.store.dimensions import as_list

_LABELS = ("label", "labels", "y")


@dataclass(frozen=True)
class Graphs(Collate):
    """Each shard as one graph: the fields of nodes, of edges and of graphs joined, and the edges renumbered.

    Edges are `edges` (`[e, 2]`), `edge_index` (`[2, e]`) or `senders` and `receivers`. A list whose name starts with
    `edge` has an entry for each edge, any other list for each node, unless it is unplanned. Node numbers count
    inside a shard. The graphs of PyTorch Geometric are joined by its rules.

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
        members = source.schema.dimensions.declared
        declared = {dim for (name, _), dim in members.items() if self._of_edges(name)} - {members.get((NODES, 0))}
        return {dim for dim in dims if dim in declared or self._of_edges(dim)} or {dims[-1]}

    def policy_for(self, policy: Policy, source: Source) -> Policy:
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
        return policy.with_spare(spare) if self.convention == "jraph" else policy

    def output_ids(self, ids: Ints, shards: int, stacked: bool) -> Ints:
        by_shard = ids.reshape(shards, -1)
        if self.convention == "pyg":
            by_shard = by_shard[by_shard >= 0][None]
        elif ids.ndim == 1 + stacked:  # Unpacked, the spare graph comes on top.
            by_shard = np.pad(by_shard, [(0, 0), (0, 1)], constant_values=-1)
        return by_shard if stacked else by_shard.ravel()

    def _axis(self, block: Block, dims: list[str], spare: int, times: int = 1) -> Axis:
        pieces, columns = block.pieces, [block.dims.index(dim) for dim in dims]
        sizes = block.lengths[:, columns[0]]
        for dim, d in zip(dims[1:], columns[1:], strict=True):
            if (odd := block.lengths[:, d] != sizes).any():
                i = int(odd.argmax())
                raise ValueError(
                    f"{block.place(i)} has {sizes[i]} entries in {dims[0]!r} but {block.lengths[i, d]} in {dim!r}, "
                    "and Graphs takes both for nodes or both for edges. Say which is which, with dims={'nodes': "
                    "[...], 'edges': [...]}, and name the lists that belong to a whole graph in fixed=."
                )
        if self.convention == "pyg":
            return Axis.lined_up(sizes, pieces.counts, np.zeros_like(pieces.counts))
        room = pieces.shapes[:, 0] * pieces.shapes[:, 1:][:, columns].min(axis=1) * times
        room += 0 if block.packed else spare
        axis = Axis.lined_up(sizes, pieces.counts, room)
        if (room < axis.used + spare).any():
            raise ValueError("No node was left spare, as the dimensions have no names. Give sizes= as a dict.")
        return axis

    def _axes(self, block: Block) -> tuple[dict[str, Axis], Axis, Axis, Axis]:
        """The axis of each dimension; those of the nodes, the edges and the graphs."""
        pieces, dims = block.pieces, [dim for dim in block.dims if dim not in block.unplanned]
        of_edges = self._edge_dims(dims, block.source)
        nodes = self._axis(block, [dim for dim in dims if dim not in of_edges], 1)
        edges = self._axis(block, [dim for dim in dims if dim in of_edges], 0)
        if self.convention == "pyg":
            places, room = ranges(0, pieces.counts), pieces.counts
        elif pieces.slots is None:  # A graph keeps the place of its id.
            rows = pieces.shapes[:, 0]
            places, room = pieces.rows - starts_of(rows)[:-1].repeat(pieces.counts), rows + 1
        else:
            places, room = pieces.slots, np.full(len(pieces.counts), pieces.segments)
        along = {dim: edges if dim in of_edges else nodes for dim in dims}
        for d, dim in enumerate(block.unplanned, len(dims)):
            is_of_one = block.packed and inner_dims(block.table, len(dims))[d]  # Its length is a graph's, not a row's.
            along[dim] = self._axis(block, [dim], 0, pieces.segments if is_of_one else 1)
        return along, nodes, edges, Axis.at_places(places, pieces.counts, room)

    def collate(self, block: Block) -> Batches:
        if self.convention == "pyg" and block.joined > 1:
            raise ValueError(
                'Graphs("pyg") gives each shard its own shape, so it cannot join the shards of several devices. Run '
                'a process for each device, or use Graphs("jraph").'
            )
        fields, pairs = block.fields, edge_fields(block, self.edges)
        along, nodes, edges, graphs = self._axes(block)
        labels = [name for name in _LABELS if name in fields] if self.labels is None else self.labels
        if unknown := [name for name in labels if name not in fields]:
            raise ValueError(f"labels names {unknown}, but the fields are {list(fields)}.")
        joiner = Joiner(block, self.convention == "jraph", along, nodes, graphs)
        flat = {name: joiner.field(name) for name in fields if name not in (*pairs, NODES)}
        _check_node_count(block, flat, nodes, graphs)
        ends = empty((2, edges.bounds[-1]), np.int32 if self.convention == "jraph" else np.int64)
        renumber(block, pairs, ends, edges.starts, nodes.within, nodes.sizes)
        masked = (name for name in flat if name in labels or flat[name].present is not None)
        made = {f"{name}_mask": flat[name].known(name in labels) for name in masked}
        if self.convention == "jraph":
            for dim in block.unplanned:
                made.setdefault(f"{dim}_mask", Joined(along[dim].mask(), along[dim]))
            made |= {name: Joined(*array) for name, array in jraph_arrays(nodes, edges, graphs, ends).items()}
            others = {}
        else:
            flat.pop("num_nodes", None)
            made["batch"] = Joined(np.repeat(graphs.within, nodes.sizes), nodes)
            others = _pyg_values(nodes, edges, graphs, ends)
        if taken := flat.keys() & {*made, *others} - {"n_node", "n_edge"}:
            raise ValueError(
                f"The field {min(taken)!r} has the name of an array that Graphs adds. Rename it: columns=."
            )
        items = {name: one.split(block.joined) for name, one in (flat | made).items()}
        if block.is_whole_steps:
            totals = block.counts.astype(np.int64)
        else:
            totals = block.step_sums(lambda pieces: np.ones_like(pieces.ids))
        return {**items, **others, "num_items_in_batch": list(np.maximum(totals, 1))}


def _check_node_count(block: Block, flat: dict[str, Joined], nodes: Axis, graphs: Axis) -> None:
    if (found := flat.get("num_nodes")) is None or found.axis is not graphs or found.present is not None:
        return
    if (odd := found.values[graphs.starts].ravel() != nodes.sizes).any():
        i = int(odd.argmax())
        raise ValueError(
            f"{block.place(i)} has num_nodes={found.values[graphs.starts[i]]}, but {nodes.sizes[i]} entries along its "
            "dimension of nodes. Mend the example, or its declared size."
        )


def _pyg_values(nodes: Axis, edges: Axis, graphs: Axis, ends: Array) -> dict[str, list[Any]]:
    return {
        "edge_index": Joined(ends.T, edges, turned=True).split(1),
        "ptr": [starts_of(sizes) for sizes in graphs.split(nodes.sizes, 1)],
        "num_nodes": nodes.used.tolist(),
        "num_graphs": graphs.used.tolist(),
    }
