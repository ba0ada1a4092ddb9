"""Sharing out by load: spare shards among sets of pieces, and shards among the places of a step."""

import numpy as np

from infeed.arrays.kernels import kernel
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints

MAX_ROWS = 1 << 27  # shards, or packed rows, in one arrangement


def check_rows(count: float) -> None:
    if count > MAX_ROWS:
        raise ValueError(
            f"The plan would have {count:,.0f} shards or packed rows, nearly all filler, and the limit is "
            f"{MAX_ROWS:,}. Use fewer shards or rows, or with per_step a larger one."
        )


@kernel
def sink(heap: Ints, at: int, loads: Array) -> None:
    """Mend a heap of indices, least load first, after the load of `heap[at]` has grown."""
    item = heap[at]
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap) and loads[heap[child + 1]] < loads[heap[child]]:
            child += 1
        if loads[heap[child]] > loads[item]:
            break
        heap[at], at = heap[child], child
    heap[at] = item


@kernel
def heapify(heap: Ints, loads: Array) -> None:
    for at in range(len(heap) // 2 - 1, -1, -1):
        sink(heap, at, loads)


@kernel
def _share_out(costs: Array, counts: Ints, parts: Ints, starts: Ints, spare: Ints, heap: Ints, loads: Array) -> None:
    for run in range(len(spare)):
        own = heap[starts[run] : starts[run + 1]]
        if spare[run]:
            heapify(own, loads)
        for _ in range(spare[run]):
            block = own[0]
            parts[block] += 1
            loads[block] = -costs[block] / parts[block] if parts[block] < counts[block] else parts[block]
            sink(own, 0, loads)


def rounded_up(parts: Ints, costs: Array, counts: Ints, starts: Ints, width: int) -> Ints:
    """More `parts` for the blocks whose parts cost most, until each run of blocks has a multiple of `width`.

    A block of `counts` pieces gets more parts than that only if all of its run have as many.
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
