"""What a window's plan must know of its examples beside their sizes."""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.types import Array, Ints


@dataclass(frozen=True)
class ExampleOrigins:
    sources: Ints  # the number of each example's source
    carried: Array  # bool: whether it was left over from the window before
    lanes: Ints | None  # the shard of each step that it may go to, so that a rank needs only its own blocks
    counted: Array | None  # bool, for each dimension: whether shares count it. None if they count examples.
    largest: Ints  # the sizes that examples of later windows may have


def deal_lanes(line: Ints, segments: Ints, slots: Ints, phases: Array, loads: Array, lanes: Ints, count: int) -> Ints:
    """Complete `lanes`, which is -1 for new examples, so that all `count` of them get about the same load.

    `line` lists the examples by segment (a group of one source's blocks), and block by block in each. Each segment is
    cut among all the lanes, so a lane has every source's share and few blocks. It starts at its `phases` of the way
    round, so that segments of a few examples do not all go to the same lanes.

    Windows are samples of a segment, so their cuts differ, and a lane needs every block that any of them gives it. They
    differ least if each is turned until its load has its centre in the same place among the `slots`, which all share.
    """
    held = np.bincount(lanes[lanes >= 0], loads[lanes >= 0], count)
    line = line[lanes[line] < 0]
    if not len(line):
        return lanes
    room = np.maximum(loads.sum() / count - held, 0)
    running, firsts = np.cumsum(loads[line]), np.flatnonzero(np.diff(segments[line], prepend=-1))
    before, lengths = (running - loads[line])[firsts], np.diff(firsts, append=len(line))
    totals = np.diff(before, append=running[-1])
    way = (running - loads[line] / 2 - before.repeat(lengths)) / totals.repeat(lengths) + phases[line]
    along = slots[line] - slots[line[firsts]].repeat(lengths)
    centres = np.add.reduceat(along * loads[line], firsts) / totals / np.maximum(along[firsts + lengths - 1], 1)
    way += (centres - 0.5).repeat(lengths)
    lanes = lanes.copy()
    lanes[line] = np.searchsorted(np.cumsum(room[:-1]) / room.sum(), way % 1, side="right")
    return lanes
