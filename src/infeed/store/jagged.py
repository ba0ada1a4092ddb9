"""Lists of lists of different lengths, as an array for each example and a mask of its entries."""

import math
from dataclasses import replace

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array
from infeed.errors import Place
from infeed.store.binding import bind
from infeed.store.column import Column, Measured
from infeed.store.dimensions import INNER_MASK, Dimensions
from infeed.store.faults import Faults, is_jagged, is_list
from infeed.store.from_python import measure_values
from infeed.store.numbers import UNKNOWN, Chunk, Numbers
from infeed.store.table import Field, place_among

_SHARE = 0.5  # In a smaller share of the examples, inner lists of different lengths are taken for damage.
_PROBES = 64


def is_mostly_jagged(column: Column, count: int) -> bool:
    if not column.faulty:
        return False
    rows = column.stored(np.arange(count))
    rows = rows[column.faulty.mask[rows]]
    seen = column.faulty.held(rows[:: 1 + len(rows) // _PROBES])
    return sum(map(is_jagged, seen)) * len(rows) >= _SHARE * count * max(1, len(seen))


def padded_lists(name: str, values: Array, place: Place, like: Field | None) -> dict[str, Measured]:
    """Each example's lists are padded to its longest. None is a fault."""
    absent = np.array([value is None for value in values], bool)
    for index in np.flatnonzero(~absent).tolist():
        if not (is_list(values[index]) and all(map(is_list, values[index]))):
            raise ValueError(f"{place(index)}: field {name!r} is no list of lists. Mend the example.")
    counts = np.zeros(len(values), np.int64)
    counts[~absent] = list(map(len, values[~absent]))
    owners, lists = np.arange(len(values)).repeat(counts), [inner for value in values[~absent] for inner in value]
    place, inner = place_among(place, owners), {name: replace(like, axes=like.axes[1:])} if like else None
    if not (measured := measure_values(name, lists, place, inner[name] if inner else None))[1]:
        raise ValueError(f"{place(0)}: field {name!r} holds lists of something other than numbers. Mend the example.")
    table = bind({name: measured}, len(lists), Dimensions(names=(name,)), place, inner)
    cells, lengths = concatenate(table.ragged(name))[0], table.sizes[:, 0]
    widths = np.zeros(len(values), np.int64)
    np.maximum.at(widths, owners, lengths)
    starts = starts_of(counts * widths)
    at = ranges(starts[owners] + ranges(0, counts) * widths[owners], lengths)
    dense, mask = np.zeros((starts[-1], *cells.shape[1:]), cells.dtype), np.zeros(starts[-1], bool)
    dense[at], mask[at] = cells, True
    faults = Faults.of(name, absent, values.take) if absent.any() else None
    shape = [np.where(absent, UNKNOWN, sizes).astype(np.int32) for sizes in (counts, widths)]

    def column(array: Array) -> Measured:
        chunk = Chunk(len(values), starts * math.prod(array.shape[1:]), array.ravel())
        return Column(Numbers([chunk], array.dtype), None, faults), [*shape, *array.shape[1:]]

    return {name: column(dense), name + INNER_MASK: column(mask)}
