"""Packing into a given number of rows, by first fit and as few cuts as that allows.

A state of a run that goes by totals says only how many such rows were handed out. So `into_rows` must never change, nor
what first fit makes of pieces without keys.
"""

from typing import NamedTuple

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.planning.pack.filling import Runs, fill
from infeed.planning.packing_state import PackingState

_SMALL = 32  # Pieces of which so many fit a row keep their order, so that a row has all sizes of them.
_FULLEST = 0.996  # of the rows that are given. The rest lets first fit do without cuts.
_SPARED = 0.003  # the share of the examples that may be cut to fill rows
_UNEVEN = 0.98  # a further margin for sizes that leave rows emptier than that, since they do so by chance


class Packed(NamedTuple):
    """Pieces of some sequences."""

    owners: Ints
    offsets: Ints
    sizes: Ints
    rows: Ints

    def take(self, chosen: Ints) -> "Packed":
        return Packed(*(column[chosen] for column in self))


def _joined(*parts: Packed) -> Packed:
    return Packed(*map(np.concatenate, zip(*parts, strict=True)))


def _falling(sizes: Ints, length: int) -> Packed:
    """The sequences in pieces that fit a row, in the order in which they are placed."""
    counts = np.maximum(-(-sizes // length), 1)
    owners, offsets = np.arange(len(sizes)).repeat(counts), ranges(0, counts) * length
    pieces = Packed(owners, offsets, np.minimum(sizes[owners] - offsets, length), np.zeros_like(owners))
    large = np.flatnonzero(is_large := pieces.sizes * _SMALL > length)
    return pieces.take(np.append(large[np.argsort(-pieces.sizes[large], kind="stable")], np.flatnonzero(~is_large)))


def _first_fit(sizes: Ints, length: int, places: int) -> Ints:
    """The row of each piece, among as many as it takes."""
    if not len(sizes):
        return sizes
    state, nothing = PackingState.of(sizes[:, None], np.arange(len(sizes)), np.array([length]), places), sizes[:0]
    runs = Runs(np.array([0, len(sizes)]), sizes / length, nothing, nothing, np.zeros(2, np.int64), nothing, 0)
    fill(state, runs, np.array([1 + int(sizes.sum()) // length]), np.zeros(1, np.int64))
    return state.row_of.astype(np.int64)


def _cheapest_to_cut(pieces: Packed, sizes: Ints, length: int) -> Ints:
    """The pieces of sequences that are cut anyway, and then the others from the largest on."""
    return np.argsort(sizes[pieces.owners] <= length, kind="stable")


def _poured(pieces: Packed, solid: Packed, rows: int, length: int, places: int) -> Packed:
    """`pieces`, cut to fit the largest gaps that the `solid` ones leave."""
    gaps = length - np.bincount(solid.rows, solid.sizes, rows).astype(np.int64)
    order = np.lexsort((-gaps, np.bincount(solid.rows, minlength=rows) + 2 > places))
    starts, ends = starts_of(pieces.sizes), np.cumsum(gaps[order])
    cuts = np.union1d(starts, ends[ends < starts[-1]])
    cut = np.searchsorted(starts, cuts[:-1], side="right") - 1
    offsets = pieces.offsets[cut] + cuts[:-1] - starts[cut]
    return Packed(pieces.owners[cut], offsets, np.diff(cuts), order[np.searchsorted(ends, cuts[:-1], side="right")])


def _without_empty_rows(pieces: Packed, sizes: Ints, rows: int, length: int) -> Packed:
    """Each takes every other piece of a row that has several, or else half of a piece that was cut anyway."""
    while len(empty := np.flatnonzero((counts := np.bincount(pieces.rows, minlength=rows)) == 0)):
        if len(givers := np.argsort(-counts, kind="stable")[: min(len(empty), np.count_nonzero(counts > 1))]):
            moved = np.argsort(pieces.rows, kind="stable")[ranges(starts_of(counts)[givers], counts[givers])]
            moves = ranges(0, counts[givers]) % 2 == 1
            pieces.rows[moved[moves]] = empty[: len(givers)].repeat(counts[givers])[moves]
        elif len(long := np.flatnonzero((sizes[pieces.owners] > length) & (2 * pieces.sizes > length + 1))):
            owners, offsets, whole, _ = pieces.take(long := long[: len(empty)])
            pieces.sizes[long] = whole // 2
            pieces = _joined(pieces, Packed(owners, offsets + whole // 2, whole - whole // 2, empty[: len(long)]))
        else:
            break
    return pieces


def into_rows(sizes: Ints, rows: int, length: int, multiple: int, places: int) -> Packed:
    """Pack sequences of these `sizes`, each rounded up to a `multiple`, into `rows` that have room for their sum.

    A row has more than so many `places` only if the pieces are too many for anything else.
    """
    units, length = -(-sizes.astype(np.int64) // multiple), length // multiple
    assert units.sum() <= rows * length
    pieces = _falling(units, length)
    places, turns = max(places, 2 * -(-len(pieces.sizes) // rows)), _cheapest_to_cut(pieces, units, length)
    turns, solid, poured = turns[pieces.sizes[turns] > 0], pieces, 0
    while True:
        solid = solid._replace(rows=_first_fit(solid.sizes, length, places))
        if not (is_over := solid.rows >= rows).any():
            break
        amounts = starts_of(pieces.sizes[turns])
        poured = min(len(turns), int(np.searchsorted(amounts, 1.25 * amounts[poured] + solid.sizes[is_over].sum() + 1)))
        solid = pieces.take(np.delete(np.arange(len(pieces.sizes)), turns[:poured]))
    if poured:
        solid = _joined(solid, _poured(pieces.take(turns[:poured]), solid, rows, length, places))
    owners, offsets, taken, row_of = _without_empty_rows(solid, units, rows, length)
    return Packed(owners, offsets * multiple, np.minimum(taken * multiple, sizes[owners] - offsets * multiple), row_of)


def likely_fill(sample: Ints, length: int, multiple: int, places: int) -> float:
    """How full `into_rows` can make rows of sizes like these, with hardly a cut in those that fit a row."""
    units, length = -(-sample.astype(np.int64) // multiple), length // multiple
    pieces = _falling(units, length)
    spared = np.count_nonzero(units[pieces.owners] > length) + int(_SPARED * len(sample))
    solid = pieces.sizes[np.sort(_cheapest_to_cut(pieces, units, length)[spared:])]
    loads = np.bincount(_first_fit(solid, length, places), solid)
    reached = float(units.sum() / max(1, length * (len(loads) - 1) + loads[-1])) if len(loads) > 1 else 1.0
    return _FULLEST if reached >= _FULLEST else reached * (_UNEVEN if reached < 0.99 else 0.999)
