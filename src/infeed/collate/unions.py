"""Where the nodes, edges and graphs of disjoint unions lie, and jraph's description of that."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.memory import empty
from infeed.arrays.padding import mask
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints


class Axis(NamedTuple):
    """The nodes, the edges or the graphs of a block's shards, one shard after another. All are contiguous int64."""

    sizes: Ints  # [m]: how many each piece has
    within: Ints  # [m]: where they start in their shard
    starts: Ints  # [m]: and where in the block
    used: Ints  # [shards]: where the padding starts
    bounds: Ints  # [shards + 1]

    @classmethod
    def lined_up(cls, sizes: Ints, counts: Ints, room: Ints) -> "Axis":
        """Each shard has `counts` pieces, one after another, and takes its `room` or as much more as they need."""
        within, starts = np.empty((2, len(sizes)), np.int64)
        used, bounds = np.empty(len(counts), np.int64), np.empty(len(counts) + 1, np.int64)
        axis = cls(np.ascontiguousarray(sizes, np.int64), within, starts, used, bounds)
        _line_up(axis, counts.astype(np.int64), room.astype(np.int64))
        return axis

    @classmethod
    def at_places(cls, places: Ints, counts: Ints, room: Ints) -> "Axis":
        """An axis of graphs that have these ascending `places` in their shards."""
        bounds, lasts = starts_of(room), np.cumsum(counts) - 1
        used = np.where(counts > 0, places[lasts] + 1, 0) if len(places) else np.zeros(len(counts), np.int64)
        return cls(np.ones_like(places), places, bounds[:-1].repeat(counts) + places, used, bounds)

    @property
    def room(self) -> Ints:
        """[shards]"""
        return self.bounds[1:] - self.bounds[:-1]

    def mask(self) -> Array:
        """True up to the padding of each shard."""
        return mask(int(self.bounds[-1]), self.bounds[:-1], self.used)

    def real(self, pieces: Array | slice = slice(None)) -> Array:
        """True where these pieces are. Among graphs, that may leave gaps."""
        return mask(int(self.bounds[-1]), self.starts[pieces], self.sizes[pieces])

    def split(self, flat: Array, joined: int) -> list[Array]:
        """Each item's part of `flat`."""
        room = self.room.tolist()
        if room.count(room[0]) == len(room):
            return list(flat.reshape(len(room) // joined, joined * room[0], *flat.shape[1:]))
        return [flat[start:end] for start, end in pairwise(self.bounds[::joined].tolist())]


@kernel
def _line_up(axis: Axis, counts: Ints, room: Ints) -> None:
    done = axis.bounds[0] = 0
    for shard in range(len(counts)):
        used = 0
        for piece in range(done, done + counts[shard]):
            axis.within[piece], axis.starts[piece] = used, axis.bounds[shard] + used
            used += axis.sizes[piece]
        axis.used[shard], axis.bounds[shard + 1] = used, axis.bounds[shard] + max(used, room[shard])
        done += counts[shard]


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


def jraph_arrays(nodes: Axis, edges: Axis, graphs: Axis, ends: Array) -> dict[str, tuple[Array, Axis]]:
    """jraph's arrays, each with its axis. Completes `ends`, the senders and receivers, with the padding edges."""
    assert (graphs.used < graphs.room).all(), "Planning leaves a place for the spare graph."
    n_node, n_edge = np.zeros((2, graphs.bounds[-1]), np.int32)
    graph_ids = empty((nodes.bounds[-1],), np.int32)
    _describe(nodes, edges, graphs, n_node, n_edge, graph_ids, ends)
    return {
        "senders": (ends[0], edges),
        "receivers": (ends[1], edges),
        "n_node": (n_node, graphs),
        "n_edge": (n_edge, graphs),
        "graph_ids": (graph_ids, nodes),
        "node_mask": (nodes.mask(), nodes),
        "edge_mask": (edges.mask(), edges),
        "graph_mask": (graphs.real(), graphs),
    }
