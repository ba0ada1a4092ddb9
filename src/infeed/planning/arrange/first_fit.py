"""First fit for one example a row: each piece joins the earliest shard of its group that takes it."""

from typing import NamedTuple

import numpy as np

from infeed.arrays.kernels import int64, kernel
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.line import Line, order_by, runs_of
from infeed.planning.arrange.room import Room

_REFUSALS = 64  # pieces that a shard may turn away for their size before it is closed
_HALVINGS = 12  # of the range in which the least cost of a step's costliest shard lies

_COUNT, _ROWS, _NEXT, _PATIENCE, _ROUND, _TOP = range(6)  # what is kept for each shard; `_TOP` has a column a dimension


class _Work(NamedTuple):
    shards: Ints
    firsts: Ints  # of each group: its first shard that may be open
    lasts: Ints  # of each group
    latest: Ints  # of each key: the last shard that holds it
    rounds: Ints  # [shapes, 2]: the first shard of the latest round in that shape, and how many it still lacks
    shard_of: Ints  # of each piece, counted within its step
    round_of: Ints  # likewise the first shard of its round
    shape_of: Ints
    spent: Array  # in each shard: the cost of its pieces, each on its own


@kernel
def _takes(room: Room, shard: Ints, spent: float, kind: int, cap: float) -> bool:
    point = own = 0
    for d in range(room.sizes.shape[1]):
        if len(room.shapes) and room.sizes[kind, d] > shard[_TOP + d]:
            return False
        point, own = point + max(room.sizes[kind, d], shard[_TOP + d]), own + room.sizes[kind, d]
    if len(room.shapes):
        return True
    cost = (shard[_COUNT] + 1) * room.costs[point]
    return bool(shard[_COUNT] < room.rows[point] and cost <= cap and spent + room.costs[own] >= room.least * cost)


@kernel
def _next_shape(room: Room, rounds: Ints, kind: int, left: int, width: int) -> int:
    """A shape whose round lacks a shard, or else the first of those whose round takes most of what is `left`."""
    best, most = 0, 0
    for shape in range(len(room.shapes)):
        fits = True
        for d in range(room.sizes.shape[1]):
            fits &= room.sizes[kind, d] <= room.shapes[shape, 1 + d]
        if fits and rounds[shape, 1]:
            return shape
        if fits and (room.fewest or not most) and min(left, room.shapes[shape, 0] * width) > most:
            best, most = shape, min(left, room.shapes[shape, 0] * width)
    return best


@kernel
def _still_open(shards: Ints, s: int) -> int:
    """The first open shard from `s` on in its group, or else the group's last. Shortens the way for later calls."""
    while s >= 0 and not shards[s, _PATIENCE] and shards[s, _NEXT] >= 0:
        following = shards[s, _NEXT]
        if not shards[following, _PATIENCE] and shards[following, _NEXT] >= 0:
            shards[s, _NEXT] = shards[following, _NEXT]
        s = shards[s, _NEXT]
    return s


@kernel
def _fill(line: Line, first: int, end: int, room: Room, width: int, cap: float, work: _Work) -> int:
    """Seat the pieces of one step, and return the number of shards. A key only ever moves on to later shards."""
    shards, count = work.shards, 0
    for at in range(first, end):
        work.firsts[line.groups[at]] = -1
        if len(line.keys):
            work.latest[line.keys[at]] = -1
    for shape in range(len(work.rounds)):
        work.rounds[shape, 1] = 0
    for at in range(first, end):
        kind, group = line.kinds[at], line.groups[at]
        s = work.firsts[group] = _still_open(shards, work.firsts[group])
        if len(line.keys) and work.latest[line.keys[at]] >= s >= 0:
            s = _still_open(shards, shards[work.latest[line.keys[at]], _NEXT])
        while s >= 0 and not (shards[s, _PATIENCE] and _takes(room, shards[s], work.spent[s], kind, cap)):
            # Along one dimension sizes only fall, so a shard that refuses a piece will refuse the rest.
            shards[s, _PATIENCE] = max(0, shards[s, _PATIENCE] - 1) if room.sizes.shape[1] > 1 else 0
            s = _still_open(shards, shards[s, _NEXT])
        if s < 0:
            s, count = count, count + 1
            shards[s, _COUNT], shards[s, _NEXT], shards[s, _PATIENCE], shards[s, _ROWS] = 0, -1, _REFUSALS, end
            if work.firsts[group] < 0:
                work.firsts[group] = s
            else:
                shards[work.lasts[group], _NEXT] = s
            work.lasts[group], work.spent[s] = s, 0.0
            shape = _next_shape(room, work.rounds, kind, end - at, width)
            for d in range(room.sizes.shape[1]):
                shards[s, _TOP + d] = room.shapes[shape, 1 + d] if len(room.shapes) else 0
            if len(room.shapes):
                if not work.rounds[shape, 1]:
                    work.rounds[shape, 0], work.rounds[shape, 1] = s, width
                work.rounds[shape, 1] -= 1
                shards[s, _ROWS], shards[s, _ROUND] = room.shapes[shape, 0], work.rounds[shape, 0]
                work.shape_of[first + s] = shape
        shards[s, _COUNT] += 1
        if shards[s, _COUNT] == shards[s, _ROWS]:
            shards[s, _PATIENCE] = 0
        own = 0
        for d in range(room.sizes.shape[1]):
            shards[s, _TOP + d], own = max(shards[s, _TOP + d], room.sizes[kind, d]), own + room.sizes[kind, d]
        if room.least:
            work.spent[s] += room.costs[own]
        if len(line.keys):
            work.latest[line.keys[at]] = s
        work.shard_of[at], work.round_of[at] = first + s, first + shards[s, _ROUND]
    return count


@kernel
def _fill_steps(line: Line, starts: Ints, room: Room, width: int, halvings: int, work: _Work) -> None:
    for step in range(len(starts) - 1):
        first, end = starts[step], starts[step + 1]
        count = _fill(line, first, end, room, width, np.inf, work)
        low, high, allowed = 0.0, 0.0, (count + width - 1) // width * width
        if halvings and allowed > 1:  # Find the least cap on a shard's cost that needs no further round.
            for s in range(count):
                point = int64(0)
                for d in range(room.sizes.shape[1]):
                    point += work.shards[s, _TOP + d]
                high = max(high, work.shards[s, _COUNT] * room.costs[point])
            for _ in range(halvings):
                middle = (low + high) / 2
                fits = _fill(line, first, end, room, width, middle, work) <= allowed
                low, high = (low, middle) if fits else (middle, high)
            _fill(line, first, end, room, width, high, work)


def _deal_by_key(line: Line, starts: Ints, room: Room, width: int, work: _Work) -> None:
    """Deal the keys of a step around shards that each hold any of its pieces, where that takes fewer rounds.

    First fit can be left with equal keys for its last shard.
    """
    firsts, tops = starts[:-1], np.maximum.reduceat(room.sizes[line.kinds], starts[:-1])
    rows, shapes = np.zeros((2, len(firsts)), np.int64)
    for index, shape in enumerate(room.shapes):
        better = (tops <= shape[1:]).all(axis=1) & (shape[0] > rows)
        rows[better], shapes[better] = shape[0], index
    if len(room.shapes):
        rounds = np.add.reduceat(np.bincount(work.round_of, minlength=starts[-1]) > 0, firsts, dtype=np.int64)
    else:
        rows, rounds = room.rows[tops.sum(axis=1)], (np.maximum.reduceat(work.shard_of, firsts) - firsts) // width + 1
    hopeful = np.flatnonzero((np.diff(starts) <= rows * width * (rounds - 1))[line.steps])
    if not len(hopeful):
        return
    order = hopeful[order_by(line.steps[hopeful], line.groups[hopeful], line.keys[hopeful])]
    line = Line(*(part[order] for part in line))
    cells = runs_of(line.steps, line.groups)
    counts, steps = np.diff(cells), line.steps[cells[:-1]]
    parts = np.maximum(-(-counts // rows[steps]), line.commonest(cells))
    before = starts_of(parts)[:-1]
    shard_of = (before - before[steps.searchsorted(steps)]).repeat(counts) + ranges(0, counts) % parts.repeat(counts)
    fewer = (np.bincount(steps, parts, len(rounds)) <= width * (rounds - 1))[line.steps]
    order, shard_of, steps = order[fewer], shard_of[fewer], line.steps[fewer]
    work.shard_of[order], work.round_of[order] = firsts[steps] + shard_of, firsts[steps] + shard_of // width * width
    work.shape_of[work.round_of[order]] = shapes[steps]


def first_fit(line: Line, room: Room, width: int, even: bool) -> tuple[Ints, Ints, Ints]:
    """A number for each piece's shard and one for its round, both rising with the steps, and the shape of each number.

    A *round* is up to `width` shards in one of the listed shapes. On a grid, `even` lowers the costliest shard of each
    step for as long as that takes no further multiple of `width`.
    """
    starts, (shard_of, round_of, shape_of) = runs_of(line.steps), np.zeros((3, len(line.kinds)), np.int64)
    work = _Work(
        np.zeros((np.diff(starts).max(), _TOP + room.sizes.shape[1]), np.int64),
        np.empty(line.groups.max() + 1, np.int64),
        np.empty(line.groups.max() + 1, np.int64),
        np.empty(line.keys.max(initial=0) + 1, np.int64),
        np.empty((len(room.shapes), 2), np.int64),
        shard_of,
        round_of,
        shape_of,
        np.empty(len(line.kinds)),
    )
    _fill_steps(line, starts, room, width, _HALVINGS * even, work)
    if len(line.keys) and (room.fewest if len(room.shapes) else even):
        _deal_by_key(line, starts, room, width, work)
    return shard_of, round_of, shape_of
