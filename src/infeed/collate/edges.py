"""Finding the edges of graphs, and renumbering them for a union."""

import numpy as np

from infeed.arrays.kernels import kernel, prefetch, read_int32, read_int64
from infeed.arrays.padding import concatenate
from infeed.arrays.paging import request
from infeed.arrays.ragged import Ragged
from infeed.arrays.types import Array, Ints
from infeed.collate.block import Block

ENDS = ("senders", "receivers")

_PAIRS = ("edge_index", "edges")
_AHEAD = 8  # graphs between asking for memory and reading it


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


def edge_fields(block: Block, given: str | None) -> tuple[str, ...]:
    """The one field of node pairs, or the two of their ends."""
    fields = block.fields
    choices = [(given,)] if given else [ENDS, *((name,) for name in _PAIRS)]
    names = next((names for names in choices if all(name in fields for name in names)), ())
    forms = [[None if isinstance(axis, str) else axis for axis in fields[name].axes] for name in names]
    if forms in ([[None]], [[None, 0]]) and not block.table.ragged(names[0]).sizes.any():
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


def renumber(block: Block, names: tuple[str, ...], out: Array, starts: Ints, firsts: Ints, nodes: Ints) -> None:
    """Write each graph's edges to `out`, `[2, edges]`, from `starts`. Its `nodes` are numbered from `firsts`."""
    given = [block.ragged(name) for name in names]
    if given[0].dtype not in (np.int32, np.int64) or given[0].dtype != given[-1].dtype:
        given = [Ragged.over(concatenate(one)[0].astype(np.int64), one.sizes, one.cell) for one in given]
    for one in given:
        if one.paged:
            request(one.addresses, one.sizes.prod(axis=1) * one.cell_bytes)
    pairs = given[0]
    counts, width = np.ascontiguousarray(pairs.sizes[:, -1], np.int64), pairs.dtype.itemsize
    receivers = given[1].addresses if len(given) == 2 else pairs.addresses + width * (1 if pairs.cell else counts)
    sources, numbering = np.stack([pairs.addresses, receivers]), np.stack([firsts, nodes])
    if (i := _renumber(out, sources, width, pairs.cell_bytes, starts, counts, numbering)) >= 0:
        raise ValueError(
            f"{block.place(i)} has {nodes[i]} nodes, but an edge to a node outside 0 to {nodes[i] - 1}. Number "
            "each graph's nodes from 0."
        )
