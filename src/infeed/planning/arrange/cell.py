"""A *cell* is a set of pieces that may share shards, such as one group of a step. These are the moves inside it."""

from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import inlined, int64, kernel
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.keyset import add, expect, holds, remove, slots_for_keys
from infeed.planning.arrange.line import Line


class Cell(NamedTuple):
    """Pieces, largest first, and the rows that they are in. Row `r` belongs to shard `r // rows`."""

    sizes: Ints  # [pieces, k + 1]; the last column is all ones, and its limit is the number of segments
    weights: Array  # the largest share of a limit that each takes
    costs: Array
    keys: Ints  # empty if there are none
    row_of: Ints  # -1 while it has none
    limits: Ints
    rows: int
    room: Ints  # [rows, k + 1]: what each has left, which is negative if it overflows
    table: Ints  # the set of shards' keys


def cell_of(sizes: Ints, line: Line, limits: Ints, rows: int) -> Cell:
    """The pieces of `line`, given the `sizes` of the kinds, without weights, costs or rows."""
    sizes = np.column_stack([sizes, np.ones(len(sizes), np.int64)]).take(line.kinds, axis=0)
    table = np.empty(slots_for_keys(len(line.keys)), np.int64)
    return Cell(sizes, np.zeros(0), np.zeros(0), line.keys, np.empty_like(line.kinds), limits, rows, sizes[:0], table)


def with_rows(cell: Cell, rows: int) -> Cell:
    return cell._replace(room=np.empty((rows, len(cell.limits)), np.int64))


@inlined
def move(cell: Cell, piece: int, row: int) -> None:
    """From its row, if it has one, to `row`, unless that is -1."""
    old, cell.row_of[piece] = cell.row_of[piece], row
    for d in range(len(cell.limits)):
        if old >= 0:
            cell.room[old, d] += cell.sizes[piece, d]
        if row >= 0:
            cell.room[row, d] -= cell.sizes[piece, d]
    if len(cell.keys) and old >= 0:
        remove(cell.table, old // cell.rows, cell.keys[piece])
    if len(cell.keys) and row >= 0:
        add(cell.table, row // cell.rows, cell.keys[piece])


@kernel
def reset(cell: Cell, rows: int, row_of: Ints) -> None:
    """Empty so many rows, and put the pieces in `row_of`, if that has any entries."""
    for row in range(rows):
        for d in range(len(cell.limits)):
            cell.room[row, d] = cell.limits[d]
    for slot in range(len(cell.table)):
        cell.table[slot] = 0
    for piece in range(len(cell.row_of)):
        cell.row_of[piece] = -1
        if len(row_of) and piece + 16 < len(cell.keys):
            expect(cell.table, row_of[piece + 16] // cell.rows, cell.keys[piece + 16])
        if len(row_of):
            move(cell, piece, row_of[piece])


@inlined
def clashes(cell: Cell, piece: int, row: int) -> bool:
    return len(cell.keys) > 0 and holds(cell.table, row // cell.rows, cell.keys[piece])


@inlined
def overflow_from(cell: Cell, piece: int, other: int, row: int) -> float:
    """By how many rows the overflow would grow if `piece` went to `row` and `other`, unless -1, came back."""
    own, change = cell.row_of[piece], 0.0
    for d in range(len(cell.limits)):
        moved = cell.sizes[piece, d] - (cell.sizes[other, d] if other >= 0 else 0)
        here, there = cell.room[own, d], cell.room[row, d]
        change += (min(0, here) + min(0, there) - min(0, here + moved) - min(0, there - moved)) / cell.limits[d]
    return change


@inlined
def swap(cell: Cell, piece: int, other: int, row: int) -> bool:
    """Make that exchange, unless a shard would then hold a key twice."""
    own = cell.row_of[piece]
    safe = not len(cell.keys) or own // cell.rows == row // cell.rows
    safe = safe or (other >= 0 and cell.keys[other] == cell.keys[piece])
    if not safe and (clashes(cell, piece, row) or (other >= 0 and clashes(cell, other, own))):
        return False
    move(cell, piece, int64(-1))
    if other >= 0:
        move(cell, other, own)
    move(cell, piece, row)
    return True
