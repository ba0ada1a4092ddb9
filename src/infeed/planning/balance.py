"""The fourth stage: evening out the cost of the shards that run side by side, since all wait for the slowest.

Shard `s` of a step runs at the *place* `s % shards`. A policy moves pieces between shards, and this file whole shards.
"""

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.heaps import heapify, sink
from infeed.planning.layout import Layout, check_rows
from infeed.planning.policy import Policy


def balanced_in_lanes(layout: Layout, policy: Policy, shards: int, fixed: int) -> Layout:
    """Even out the steps while every piece stays at its place, so that a rank still reads only its own blocks.

    The shards at each place are evened out among themselves, and then those of like cost make a step. No piece enters
    or leaves the first `fixed` steps. The others come costliest first.
    """
    steps = len(layout.firsts) // shards
    by_place = np.arange(steps * shards).reshape(steps, shards).T.ravel()
    cuts = np.unique([0, fixed, steps])[:-1]
    runs = np.append(np.arange(shards)[:, None] * steps + cuts, steps * shards)
    layout = policy.evened(layout.select(by_place), runs, quick=True)
    costs = layout.costs(policy.costs).reshape(shards, steps)
    turns = np.tile(np.arange(steps), (shards, 1))
    turns[:, fixed:] = fixed + np.argsort(-costs[:, fixed:], axis=1, kind="stable")
    return layout.select((np.arange(shards)[:, None] * steps + turns).T.ravel())


@kernel
def _share_out(costs: Array, counts: Ints, parts: Ints, starts: Ints, spare: Ints, heap: Ints, loads: Array) -> None:
    for run in range(len(spare)):
        own = heap[starts[run] : starts[run + 1]]
        if spare[run]:
            heapify(own, loads)
        for _ in range(spare[run]):
            chosen = own[0]
            parts[chosen] += 1
            loads[chosen] = -costs[chosen] / parts[chosen] if parts[chosen] < counts[chosen] else parts[chosen]
            sink(own, 0, loads)


def rounded_up(parts: Ints, costs: Array, counts: Ints, starts: Ints, width: int) -> Ints:
    """More `parts` for the sets of pieces whose parts cost most, until each run of sets has a multiple of `width`.

    A set of `counts` pieces gets more parts than that only if all of its run have as many.
    """
    parts, costs = parts.astype(np.int64), costs.astype(np.float64)
    spare = -np.diff(starts_of(parts)[starts]) % width
    check_rows(parts.sum() + spare.sum())
    loads = np.where(parts < counts, -costs / parts, parts)
    _share_out(costs, counts, parts, starts, spare, np.arange(len(parts)), loads)
    return parts


@kernel
def _to_places(costs: Array, falling: Ints, steps: Ints, heap: Ints, loads: Array, taken: Ints, out: Ints) -> None:
    width = len(heap)
    for step in range(len(steps) - 1):
        first, end = steps[step], steps[step + 1]
        for place in range(width):
            heap[place], loads[place], taken[place] = place, 0.0, 0
        for shard in falling[first:end]:
            place = heap[0]
            out[first + taken[place] * width + place] = shard
            taken[place] += 1
            loads[place] = loads[place] + costs[shard] if taken[place] * width < end - first else np.inf
            sink(heap, 0, loads)


def in_even_places(costs: Array, steps: Ints, width: int) -> Ints:
    """An order for the shards of each step in which every `width`-th ones cost about the same together."""
    falling = np.lexsort((-costs, np.arange(len(steps) - 1).repeat(np.diff(steps))))
    out, (heap, taken) = np.empty_like(falling), np.empty((2, width), np.int64)
    _to_places(costs.astype(np.float64), falling, steps, heap, np.empty(width), taken, out)
    return out
