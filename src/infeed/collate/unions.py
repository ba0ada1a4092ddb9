"""Disjoint unions of graphs: where their nodes, edges and graphs lie, and joining fields and edges along those axes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import kernel, prefetch, read_int32, read_int64
from infeed.arrays.padding import CopyMap, Ragged, concatenate, mask, pad
from infeed.arrays.paging import request
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.bundle import Bundle
from infeed.planning.layout import check_cells
from infeed.readers.geometric import NODES, holds_nodes

_AHEAD = 8  # graphs between asking for memory and reading it


class Axis(NamedTuple):
    """The nodes, the edges or the graphs of a bundle's shards, one shard after another. All are contiguous int64."""

    sizes: Ints  # [m]: how many each piece has
    within: Ints  # [m]: where they start in their shard
    starts: Ints  # [m]: and where in the bundle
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
        """Each batch's part of `flat`."""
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


class Joined(NamedTuple):
    """A field of all the shards of a bundle."""

    values: Array  # `axis` comes first
    axis: Axis
    turned: bool = False  # whether batches have `axis` last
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
    """Joins the fields of a bundle's graphs, each along its axis of the unions.

    `along` has the axis of each dimension. Unless the unions are `padded`, they are laid out as in PyTorch Geometric.
    """

    def __init__(self, bundle: Bundle, padded: bool, along: Mapping[str, Axis], nodes: Axis, graphs: Axis) -> None:
        self._bundle, self._padded, self._along, self._nodes, self._graphs = bundle, padded, along, nodes, graphs
        self._is_pyg = (NODES, 0) in bundle.source.schema.dimensions.declared

    def field(self, name: str) -> Joined:
        field = self._bundle.fields[name]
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
        """The field with `axis` first and zeros on padding. `is_last` says that examples have that axis last."""
        bundle, field, cells = self._bundle, self._bundle.fields[name], int(axis.bounds[-1])
        present = bundle.present(name)
        some = slice(None) if present is None else np.flatnonzero(present)
        table, starts = bundle.table if isinstance(some, slice) else bundle.table.select(some), axis.starts[some]
        if field.dtype.hasobject:
            objects, blank = table.objects(name, for_batch=True)
            values = np.full(cells, blank, object)
            values[starts] = objects
            return Joined(values, axis, present=present)
        ragged = table.ragged(name, bundle.whole[some])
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
        strays = ((values[real] < 0) | (values[real] >= _along(counts, values))).any(axis=tuple(range(1, values.ndim)))
        if len(pieces := np.arange(len(axis.sizes)).repeat(axis.sizes)[strays]):
            pieces = pieces if joined.present is None else pieces[joined.present[pieces]]
        if len(pieces):
            raise self._bundle.bad_example(
                int(pieces[0]),
                f"a number in {name!r} that is no node",
                f"has a number in {name!r} that is none of its nodes, but a field of that name is renumbered like "
                "edge_index, as in PyTorch Geometric",
                "If it means something else, load it with columns= under a name without 'index', or leave it out.",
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


@kernel
def _renumber(out: Ints, sources: Ints, width: int, stride: int, starts: Ints, counts: Ints, nodes: Ints) -> int:
    """Copy each graph's edges to `out[:, starts[graph]:]`, shifted. Returns a graph with a stray edge, or -1.

    `sources` is `[2, graphs]`: the addresses of the first sender and receiver, which have `width` bytes. The next
    lie `stride` bytes on. `nodes` is `[2, graphs]`: the new number of each graph's first node, and how many it has.
    """
    for graph in range(len(starts)):
        if graph + _AHEAD < len(starts):
            for line in range(0, 512, 64):
                prefetch(sources[0, graph + _AHEAD] + line)
        start, end = starts[graph], starts[graph] + counts[graph]
        senders, receivers, one, other = out[0, start:end], out[1, start:end], sources[0, graph], sources[1, graph]
        first, limit, stray = nodes[0, graph], np.uint64(nodes[1, graph]), False
        for at in range(len(senders)):
            sender = read_int64(one + at * stride) if width == 8 else read_int32(one + at * stride)
            receiver = read_int64(other + at * stride) if width == 8 else read_int32(other + at * stride)
            stray |= bool(max(np.uint64(sender), np.uint64(receiver)) >= limit)  # as is a negative one
            senders[at], receivers[at] = first + sender, first + receiver
        if stray:
            return graph
    return -1


def join_edges(bundle: Bundle, names: tuple[str, ...], out: Array, edges: Axis, nodes: Axis) -> None:
    """Write the edges in the fields `names` to `out`, `[2, edges]`, with the numbers that nodes have in their union."""
    given = [bundle.table.ragged(name, bundle.whole) for name in names]
    if given[0].dtype not in (np.int32, np.int64) or given[0].dtype != given[-1].dtype:
        given = [Ragged.over(concatenate(one)[0].astype(np.int64), one.sizes, one.cell) for one in given]
    for one in given:
        if one.paged:
            request(one.addresses, one.sizes.prod(axis=1) * one.cell_bytes)
    pairs = given[0]
    counts, width = np.ascontiguousarray(pairs.sizes[:, -1], np.int64), pairs.dtype.itemsize
    receivers = given[1].addresses if len(given) == 2 else pairs.addresses + width * (1 if pairs.cell else counts)
    sources, numbering = np.stack([pairs.addresses, receivers]), np.stack([nodes.within, nodes.sizes])
    if (i := _renumber(out, sources, width, pairs.cell_bytes, edges.starts, counts, numbering)) >= 0:
        raise bundle.bad_example(
            i,
            "an edge to a node that is not there",
            f"has {nodes.sizes[i]} nodes, but an edge to a node outside 0 to {nodes.sizes[i] - 1}",
            "Number each graph's nodes from 0.",
        )
