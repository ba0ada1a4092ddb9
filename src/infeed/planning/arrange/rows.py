"""Kernels that pack the pieces of one cell: into few rows, and then into even ones."""

from infeed.arrays.kernels import inlined, int64, kernel
from infeed.arrays.random import below
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.cell import Cell, clashes, move, overflow_from, swap
from infeed.planning.arrange.shares import heapify, sink
from infeed.planning.room_tree import first_with_room, set_room

_LOOKS = 32  # at rows, or at places, that might take a piece
_MOST_LEFT_OUT = 4096  # pieces of an even spread, to be squeezed in afterwards
_PARTNERS = 8  # tried for a piece in each sweep
_EVEN = 1.00002  # places within this of their mean cost are left alone


@inlined
def _free(cell: Cell, row: int) -> float:
    """The greatest weight that is sure to fit in `row`."""
    free = 1.0 if cell.room[row, -1] > 0 else -1.0
    for d in range(len(cell.limits) - 1):
        free = min(free, cell.room[row, d] / cell.limits[d])
    return free


@kernel
def deal_by_key(cell: Cell, pieces: Ints, heap: Ints, loads: Array) -> None:
    """Give each of `pieces` to the emptiest of `len(heap)` shards that lacks its key, if it fits there.

    Through a run of one key, the shards that have it stay out of the heap. No key may outnumber the shards.
    """
    left = 0
    for shard in range(len(heap)):
        heap[shard], loads[shard] = shard, 0.0
    for at, piece in enumerate(pieces):
        if not at or cell.keys[piece] != cell.keys[pieces[at - 1]]:
            left = len(heap)
            heapify(heap, loads)
        while clashes(cell, piece, heap[0] * cell.rows):
            left -= 1
            heap[0], heap[left] = heap[left], heap[0]
            sink(heap[:left], int64(0), loads)
        best = -1
        for look in range(min(cell.rows, _LOOKS)):  # The fullest row leaves the others to long pieces.
            row = heap[0] * cell.rows + (look if cell.rows <= _LOOKS else below(piece, look, cell.rows))
            if cell.weights[piece] <= _free(cell, row) and (best < 0 or _free(cell, row) < _free(cell, best)):
                best = row
        if best >= 0:
            move(cell, piece, best)
            loads[heap[0]] += cell.weights[piece]


@inlined
def _row_at(cell: Cell, turn: int, shards: int) -> int:
    """Rows are tried across the first `shards` shards, so that each gets some of the long pieces."""
    return turn % shards * cell.rows + turn // shards if cell.rows > 1 and turn < shards * cell.rows else turn


@kernel
def first_fit(cell: Cell, shards: int, tree: Array, beyond: Ints) -> int:
    """Put each piece without a row in the first that takes it. Returns the shards used, or 0 if `tree` is too small.

    A piece that meets its key too often goes on from `beyond[key]`, where the last such search ended.
    """
    used = 0
    for node in range(len(tree)):
        tree[node] = 1.0
    for turn in range(shards * cell.rows):
        set_room(tree, turn, _free(cell, _row_at(cell, turn, shards)))
    for piece in range(len(cell.keys)):
        beyond[cell.keys[piece]] = 0
    for piece in range(len(cell.row_of)):
        start = looks = int64(0)
        while cell.row_of[piece] < 0:
            turn, looks = first_with_room(tree, cell.weights[piece], start), looks + 1
            if turn < 0:
                return 0
            row = _row_at(cell, turn, shards)
            if not clashes(cell, piece, row):
                move(cell, piece, row)
                set_room(tree, turn, _free(cell, row))
            start = turn + 1 if turn < shards * cell.rows else (turn // cell.rows + 1) * cell.rows
            if looks >= _LOOKS:
                start = beyond[cell.keys[piece]] = max(start, beyond[cell.keys[piece]])
        used = max(used, cell.row_of[piece] // cell.rows + 1)
    return used


@inlined
def _partner(cell: Cell, piece: int, rows: int, draw: int) -> tuple[int, int]:
    """A piece to swap with and its row, or -1 and any row. It is mostly a smaller one, at any order of distance."""
    bits, count = below(int64(0), draw, int64(1 << 32)), len(cell.row_of)
    scale, share = bits >> 28, bits & 0xFFFFFFF
    other = share * count >> 28 if scale < 5 else piece + 1 + (share * (2 + ((count - piece) >> (scale - 5))) >> 28)
    return (-1, share * rows >> 28) if scale < 3 or other >= count else (other, cell.row_of[other])


@kernel
def squeeze(cell: Cell, rows: int, patience: int) -> bool:
    """Crowd all pieces into the first `rows` rows, and swap them until none overflows. False on giving up."""
    draw = stalled = int64(0)
    for piece in range(len(cell.row_of)):
        if not 0 <= cell.row_of[piece] < rows:
            best = -1
            for look in range(_LOOKS):
                row = below(piece, look, rows)
                if not clashes(cell, piece, row) and (best < 0 or _free(cell, row) > _free(cell, best)):
                    best = row
            if best < 0:
                return False
            move(cell, piece, best)
    while stalled < patience and draw < 16 * patience:
        crowded, swept = False, len(cell.row_of) // 8 + 1
        draw, stalled = draw + swept, stalled + swept
        for piece in range(len(cell.row_of)):
            for _ in range(_PARTNERS):
                own, overflows = cell.row_of[piece], False
                for d in range(len(cell.limits)):
                    overflows |= cell.room[own, d] < 0
                if not overflows:
                    break
                crowded, draw, stalled = True, draw + 1, stalled + 1
                other, row = _partner(cell, piece, rows, draw)
                change = overflow_from(cell, piece, other, row)
                if row != own and change <= 0 and swap(cell, piece, other, row) and change < 0:
                    stalled = 0
        if not crowded:
            return True
    return False


@kernel
def spread(cell: Cell, shards: int, places: Ints, loads: Array, heaps: Ints, taken: Array) -> bool:
    """Give each piece without a row to the cheapest place, and there to the emptiest row. False if many find no room.

    Shard `s` is at the place `s % len(places)`. `places` and each place's run of `heaps` are heaps.
    """
    width, each, left_out = len(places), shards // len(places) * cell.rows, 0
    for place in range(width):
        places[place], loads[place] = place, 0.0
        for at in range(each):
            row = (at % (shards // width) * width + place) * cell.rows + at // (shards // width)
            heaps[place * each + at], taken[row] = row, 1 - _free(cell, row)
    placed = False
    for piece in range(len(cell.row_of)):
        if cell.row_of[piece] >= 0:
            loads[cell.row_of[piece] // cell.rows % width] += cell.costs[piece]
            placed = True
    if placed:
        heapify(places, loads)
        for place in range(width):
            heapify(heaps[place * each : (place + 1) * each], taken)
    for piece in range(len(cell.row_of)):
        for look in range(min(width, 2 * _LOOKS) if cell.row_of[piece] < 0 else 0):
            place = places[look]
            heap = heaps[place * each : (place + 1) * each]
            for at in range(min(each, _LOOKS)):
                row, fits = heap[at], True
                for d in range(len(cell.limits)):
                    fits &= cell.sizes[piece, d] <= cell.room[row, d]
                if fits and not clashes(cell, piece, row):
                    move(cell, piece, row)
                    taken[row], loads[place] = 1 - _free(cell, row), loads[place] + cell.costs[piece]
                    sink(heap, at, taken)
                    sink(places, look, loads)
                    break
            if cell.row_of[piece] >= 0:
                break
        left_out += cell.row_of[piece] < 0
        if left_out > min(_LOOKS + len(cell.row_of) // 8, _MOST_LEFT_OUT):
            return False
    return True


@kernel
def level(cell: Cell, shards: int, loads: Array, place_of: Ints, patience: int) -> None:
    """Swap pieces from the costliest places to cheaper ones. `loads` has an entry for each place."""
    for row in range(shards * cell.rows):
        place_of[row] = row // cell.rows % len(loads)
    for place in range(len(loads)):
        loads[place] = 0.0
    mean = dearest = 0.0
    for piece in range(len(cell.row_of)):
        loads[place_of[cell.row_of[piece]]] += cell.costs[piece]
        mean, dearest = mean + cell.costs[piece] / len(loads), max(dearest, cell.costs[piece])
    goal, draw, stalled = max(mean, dearest) * _EVEN, int64(0), 0
    while stalled < patience and draw < 8 * patience:
        worst, swept = 0.0, len(cell.row_of) // 8 + 1
        for place in range(len(loads)):
            worst = max(worst, loads[place])
        if worst <= goal:
            return
        draw, stalled = draw + swept, stalled + swept
        for piece in range(len(cell.row_of)):
            for _ in range(_PARTNERS):
                here = place_of[cell.row_of[piece]]
                if 2 * loads[here] < worst + goal:
                    break
                draw, stalled = draw + 1, stalled + 1
                other, row = _partner(cell, piece, shards * cell.rows, draw)
                there, moved = place_of[row], cell.costs[piece] - (cell.costs[other] if other >= 0 else 0.0)
                helps = 0 < moved < loads[here] - loads[there]
                if helps and overflow_from(cell, piece, other, row) <= 0 and swap(cell, piece, other, row):
                    loads[here], loads[there], stalled = loads[here] - moved, loads[there] + moved, 0
