"""Finding the edges of graphs, and renumbering them for a union."""

import numpy as np

from infeed.arrays.kernels import kernel, prefetch, read_int32, read_int64
from infeed.arrays.padding import concatenate
from infeed.arrays.ragged import Ragged
from infeed.arrays.types import Array, Ints
from infeed.collate.block import Block
from infeed.collate.fields import place

ENDS = ("senders", "receivers")

_PAIRS = ("edge_index", "edges")
_AHEAD = 8  # graphs between asking for memory and reading it


@kernel
def _renumber(out: Ints, sources: Ints, width: int, stride: int, starts: Ints, counts: Ints, nodes: Ints) -> int:
    """Copy one end of each graph's edges to `out[starts[graph]:]`, shifted.

    Its numbers have `width` bytes and lie `stride` bytes apart from `sources[graph]`. `nodes` is `[2, graphs]`: each
    graph's first node and its count. Returns a graph with an edge to a node that it lacks, or -1.
    """
    for graph in range(len(starts)):
        if graph + _AHEAD < len(starts):
            for line in range(0, min(counts[graph + _AHEAD] * stride + 64, 512), 64):
                prefetch(sources[graph + _AHEAD] + line)
        run, source = out[starts[graph] : starts[graph] + counts[graph]], sources[graph]
        first, limit, stray = nodes[0, graph], nodes[1, graph], False
        for at in range(len(run)):
            node = read_int64(source + at * stride) if width == 8 else read_int32(source + at * stride)
            stray |= (node < 0) | (node >= limit)
            run[at] = first + node
        if stray:
            return graph
    return -1


def edge_fields(block: Block, given: str | None) -> tuple[str, ...]:
    """The one field of node pairs, or the two of their ends."""
    fields = block.table.fields
    choices = [(given,)] if given else [ENDS, *((name,) for name in _PAIRS)]
    names = next((names for names in choices if all(name in fields for name in names)), ())
    forms = [[None if isinstance(axis, str) else axis for axis in fields[name].axes] for name in names]
    if forms in ([[None]], [[None, 0]]) and not block.table.ragged(names[0], block.index).sizes.any():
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


def _wide(ragged: Ragged) -> Ragged:
    if ragged.dtype in (np.int32, np.int64):
        return ragged
    return Ragged.over(concatenate(ragged)[0].astype(np.int64), ragged.sizes, ragged.cell)


def renumber(block: Block, names: tuple[str, ...], out: Array, starts: Ints, firsts: Ints, nodes: Ints) -> None:
    """Write each graph's edges to `out`, `[2, edges]`, from `starts`. Its `nodes` are numbered from `firsts`."""
    given = [_wide(block.table.ragged(name, block.index)) for name in names]
    for end, ragged in enumerate((given[0], given[-1])):
        counts, width = np.ascontiguousarray(ragged.sizes[:, -1], np.int64), ragged.dtype.itemsize
        apart = 0 if len(names) == 2 else 1 if ragged.cell else counts  # values from a sender to its receiver
        sources = ragged.addresses + end * width * apart
        if (
            i := _renumber(out[end], sources, width, ragged.cell_bytes, starts, counts, np.stack([firsts, nodes]))
        ) >= 0:
            raise ValueError(
                f"{place(block, i)} has {nodes[i]} nodes, but an edge to a node outside 0 to {nodes[i] - 1}. Number "
                "each graph's nodes from 0."
            )
