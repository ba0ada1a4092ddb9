"""The collate for graph networks: each shard is one disjoint union of its graphs."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.memory import empty
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batches, Collate
from infeed.collate.bundle import Bundle
from infeed.collate.targets import examples_in_step
from infeed.collate.unions import Axis, Joined, Joiner, join_edges
from infeed.collate.unplanned import inner_dims
from infeed.planning.policy import Policy
from infeed.readers.geometric import NODES
from infeed.sources.source import Source
from infeed.store.dimensions import as_list

_ENDS = ("senders", "receivers")
_PAIRS = ("edge_index", "edges")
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
        return name.startswith("edge") or name in (*_ENDS, self.edges)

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

    def _axis(self, bundle: Bundle, dims: list[str], spare: int, times: int = 1) -> Axis:
        """The one axis of these dimensions. If padded, it has `spare` more entries, and `times` the planned room."""
        pieces, columns = bundle.pieces, [bundle.dims.index(dim) for dim in dims]
        sizes = bundle.lengths[:, columns[0]]
        for dim, d in zip(dims[1:], columns[1:], strict=True):
            if (odd := bundle.lengths[:, d] != sizes).any():
                i = int(odd.argmax())
                raise bundle.bad_example(
                    i,
                    f"different lengths in {dims[0]!r} and {dim!r}",
                    f"has {sizes[i]} entries in {dims[0]!r} but {bundle.lengths[i, d]} in {dim!r}, and Graphs takes "
                    "both for nodes or both for edges",
                    "Say which is which, with dims={'nodes': [...], 'edges': [...]}, and name the lists that belong to "
                    "a whole graph in fixed=.",
                )
        if self.convention == "pyg":
            return Axis.lined_up(sizes, pieces.counts, np.zeros_like(pieces.counts))
        room = pieces.shapes[:, 0] * pieces.shapes[:, 1:][:, columns].min(axis=1) * times
        room += 0 if bundle.packed else spare
        axis = Axis.lined_up(sizes, pieces.counts, room)
        if (room < axis.used + spare).any():
            raise ValueError("No node was left spare, as the dimensions have no names. Give sizes= as a dict.")
        return axis

    def _axes(self, bundle: Bundle) -> tuple[dict[str, Axis], Axis, Axis, Axis]:
        """The axis of each dimension; those of the nodes, the edges and the graphs."""
        pieces, dims = bundle.pieces, [dim for dim in bundle.dims if dim not in bundle.unplanned]
        of_edges = self._edge_dims(dims, bundle.source)
        nodes = self._axis(bundle, [dim for dim in dims if dim not in of_edges], 1)
        edges = self._axis(bundle, [dim for dim in dims if dim in of_edges], 0)
        if self.convention == "pyg":
            places, room = ranges(0, pieces.counts), pieces.counts
        elif pieces.slots is None:  # A graph keeps the place of its id.
            rows = pieces.shapes[:, 0]
            places, room = pieces.rows - starts_of(rows)[:-1].repeat(pieces.counts), rows + 1
        else:
            places, room = pieces.slots, np.full(len(pieces.counts), pieces.segments)
        along = {dim: edges if dim in of_edges else nodes for dim in dims}
        for d, dim in enumerate(bundle.unplanned, len(dims)):
            # Whether its length is a graph's, and not a row's.
            is_of_one = bundle.packed and inner_dims(bundle.table, len(dims))[d]
            along[dim] = self._axis(bundle, [dim], 0, pieces.segments if is_of_one else 1)
        return along, nodes, edges, Axis.at_places(places, pieces.counts, room)

    def collate(self, bundle: Bundle) -> Batches:
        if self.convention == "pyg" and bundle.joined > 1:
            raise ValueError(
                'Graphs("pyg") gives each shard its own shape, so it cannot join the shards of several devices. Run '
                'a process for each device, or use Graphs("jraph").'
            )
        fields, pairs = bundle.fields, _edge_fields(bundle, self.edges)
        along, nodes, edges, graphs = self._axes(bundle)
        labels = [name for name in _LABELS if name in fields] if self.labels is None else self.labels
        if unknown := [name for name in labels if name not in fields]:
            raise ValueError(f"labels names {unknown}, but the fields are {list(fields)}.")
        joiner = Joiner(bundle, self.convention == "jraph", along, nodes, graphs)
        flat = {name: joiner.field(name) for name in fields if name not in (*pairs, NODES)}
        _check_node_count(bundle, flat, nodes, graphs)
        ends = empty((2, edges.bounds[-1]), np.int32 if self.convention == "jraph" else np.int64)
        join_edges(bundle, pairs, ends, edges, nodes)
        masked = (name for name in flat if name in labels or flat[name].present is not None)
        made = {f"{name}_mask": flat[name].known(name in labels) for name in masked}
        if self.convention == "jraph":
            for dim in bundle.unplanned:
                made.setdefault(f"{dim}_mask", Joined(along[dim].mask(), along[dim]))
            made |= _jraph_arrays(nodes, edges, graphs, ends)
            others = {}
        else:
            flat.pop("num_nodes", None)
            made["batch"] = Joined(np.repeat(graphs.within, nodes.sizes), nodes)
            others = _pyg_values(nodes, edges, graphs, ends)
        if taken := flat.keys() & {*made, *others} - {"n_node", "n_edge"}:
            raise ValueError(
                f"The field {min(taken)!r} has the name of an array that Graphs adds. Rename it: columns=."
            )
        arrays = {name: one.split(bundle.joined) for name, one in (flat | made).items()}
        return {**arrays, **others, "num_items_in_batch": list(examples_in_step(bundle))}


def _edge_fields(bundle: Bundle, given: str | None) -> tuple[str, ...]:
    """The one field of node pairs, or the two of their ends."""
    fields = bundle.fields
    choices = [(given,)] if given else [_ENDS, *((name,) for name in _PAIRS)]
    names = next((names for names in choices if all(name in fields for name in names)), ())
    forms = [[None if isinstance(axis, str) else axis for axis in fields[name].axes] for name in names]
    if forms in ([[None]], [[None, 0]]) and not bundle.table.ragged(names[0]).sizes.any():
        return names  # Empty lists show neither their width nor their dtype.
    if forms not in ([[None], [None]], [[None, 2]], [[2, None]]):
        found = {name: list(field.axes) for name, field in fields.items()}
        raise ValueError(
            f"Graphs finds no edges among the fields and axes {found}. It takes pairs [e, 2] in 'edges' or in the "
            "field that edges= names; 'senders' and 'receivers'; or 'edge_index' [2, e], loaded with "
            "dims={'edges': ['edge_index:1']} and fixed=['edge_index']."
        )
    if wrong := [name for name in names if fields[name].dtype.kind not in "iu"]:
        raise ValueError(f"{wrong[0]!r} is {fields[wrong[0]].dtype}. Store node numbers as integers.")
    return names


def _check_node_count(bundle: Bundle, flat: dict[str, Joined], nodes: Axis, graphs: Axis) -> None:
    if (found := flat.get("num_nodes")) is None or found.axis is not graphs or found.present is not None:
        return
    if (odd := found.values[graphs.starts].ravel() != nodes.sizes).any():
        i = int(odd.argmax())
        raise bundle.bad_example(
            i,
            "a wrong num_nodes",
            f"has num_nodes={found.values[graphs.starts[i]]}, but {nodes.sizes[i]} entries along its dimension of "
            "nodes",
            "Mend the example, or its declared size.",
        )


def _pyg_values(nodes: Axis, edges: Axis, graphs: Axis, ends: Array) -> dict[str, list[Any]]:
    return {
        "edge_index": Joined(ends.T, edges, turned=True).split(1),
        "ptr": [starts_of(sizes) for sizes in graphs.split(nodes.sizes, 1)],
        "num_nodes": nodes.used.tolist(),
        "num_graphs": graphs.used.tolist(),
    }


@kernel
def _describe(nodes: Axis, edges: Axis, graphs: Axis, n_node: Ints, n_edge: Ints, graph_ids: Ints, ends: Ints) -> None:
    """The place after a shard's last graph owns its padding, and the padding edges loop on the first padding node."""
    for piece in range(len(graphs.starts)):
        n_node[graphs.starts[piece]], n_edge[graphs.starts[piece]] = nodes.sizes[piece], edges.sizes[piece]
    for shard in range(len(graphs.used)):
        first, node = graphs.bounds[shard], nodes.bounds[shard]
        spare, real_end = first + graphs.used[shard], edges.bounds[shard] + edges.used[shard]
        n_node[spare] = nodes.bounds[shard + 1] - node - nodes.used[shard]
        n_edge[spare] = edges.bounds[shard + 1] - real_end
        for edge in range(real_end, edges.bounds[shard + 1]):
            ends[0, edge] = ends[1, edge] = nodes.used[shard]
        for graph in range(first, spare + 1):
            for at in range(n_node[graph]):
                graph_ids[index(node + at)] = graph - first
            node += n_node[graph]


def _jraph_arrays(nodes: Axis, edges: Axis, graphs: Axis, ends: Array) -> dict[str, Joined]:
    """The arrays that describe jraph's graphs. Completes `ends`, the senders and receivers, with the padding edges."""
    assert (graphs.used < graphs.room).all(), "Planning leaves a place for the spare graph."
    n_node, n_edge = np.zeros((2, graphs.bounds[-1]), np.int32)
    graph_ids = empty((nodes.bounds[-1],), np.int32)
    _describe(nodes, edges, graphs, n_node, n_edge, graph_ids, ends)
    return {
        "senders": Joined(ends[0], edges),
        "receivers": Joined(ends[1], edges),
        "n_node": Joined(n_node, graphs),
        "n_edge": Joined(n_edge, graphs),
        "graph_ids": Joined(graph_ids, nodes),
        "node_mask": Joined(nodes.mask(), nodes),
        "edge_mask": Joined(edges.mask(), edges),
        "graph_mask": Joined(graphs.real(), graphs),
    }
