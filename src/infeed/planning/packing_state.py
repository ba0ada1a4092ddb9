"""A packing while it is being made or changed: each piece's row, each row's room, and each shard's keys."""

from typing import NamedTuple, Self, TypeAlias

import numpy as np

from infeed.arrays.kernels import index, inlined, int64, prefetch
from infeed.arrays.types import Ints

_UNIT = 1 << 31  # an overflow of one whole row

# A number for each dimension, and last for the segments. The length of a tuple is known to Numba, which unrolls loops.
Limits: TypeAlias = tuple[int, ...]


class KeySet(NamedTuple):
    """The pieces' keys, and which shards hold which. Where there are no keys, None takes its place in the kernels."""

    of_piece: Ints
    slots: Ints  # a hash set with linear probing, in which a free slot is 0
    shard_rows: int


@inlined
def _home(slots: Ints, entry: int) -> int:
    mixed = np.uint64(entry) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return int64(mixed >> np.uint64(32)) & (len(slots) - 1)


@inlined
def _entry(keys: KeySet, piece: int, row: int) -> int:
    """What says that the shard of `row` holds the key of `piece`."""
    return int64((row // keys.shard_rows + 1) << 32 | keys.of_piece[piece])


@inlined
def expect_key(keys: KeySet | None, piece: int, row: int, later: int) -> None:
    """Start loading the slot that `piece` would have in `row`, and the key of the piece `later`."""
    if keys is not None:
        prefetch(int64(keys.slots.ctypes.data) + 8 * _home(keys.slots, _entry(keys, piece, row)))
        prefetch(int64(keys.of_piece.ctypes.data) + 8 * later)


@inlined
def _find(keys: KeySet, piece: int, row: int) -> tuple[int, int]:
    """The entry for `piece` in `row`, and the slot that it has or would get."""
    entry = _entry(keys, piece, row)
    at = _home(keys.slots, entry)
    while keys.slots[at] and keys.slots[at] != entry:
        at = (at + 1) & (len(keys.slots) - 1)
    return entry, at


@inlined
def clashes(keys: KeySet | None, piece: int, row: int) -> bool:
    """Whether the shard of `row` holds the key of `piece`."""
    if keys is None:
        return False
    return bool(keys.slots[_find(keys, piece, row)[1]] != 0)


@inlined
def add_key(keys: KeySet | None, piece: int, row: int) -> None:
    if keys is not None:
        entry, at = _find(keys, piece, row)
        keys.slots[at] = entry


@inlined
def _remove_key(keys: KeySet, piece: int, row: int) -> None:
    """Later entries move back into the gap, if their search passes it."""
    slots, gap, mask = keys.slots, _find(keys, piece, row)[1], len(keys.slots) - 1
    at = (gap + 1) & mask
    while slots[at]:
        if (at - _home(slots, slots[at])) & mask >= (at - gap) & mask:
            slots[gap], gap = slots[at], at
        at = (at + 1) & mask
    slots[gap] = 0


@inlined
def swap_keys(keys: KeySet | None, piece: int, other: int, own: int, row: int) -> bool:
    """Note that `piece` goes from `own` to `row`, and `other`, unless -1, comes back. False if a key forbids it."""
    if keys is None:
        return True
    if own // keys.shard_rows == row // keys.shard_rows or (
        other >= 0 and keys.of_piece[other] == keys.of_piece[piece]
    ):
        return True
    if clashes(keys, piece, row) or (other >= 0 and clashes(keys, other, own)):
        return False
    _remove_key(keys, piece, own)
    add_key(keys, piece, row)
    if other >= 0:
        _remove_key(keys, other, row)
        add_key(keys, other, own)
    return True


@inlined
def emptied_keys(keys: KeySet | None, first: int, end: int) -> KeySet | None:
    if keys is None:
        return None
    size = 4
    while size < 2 * (end - first):
        size *= 2
    for slot in range(size):
        keys.slots[slot] = 0
    return KeySet(keys.of_piece[first:end], keys.slots[:size], keys.shard_rows)


class PackingState(NamedTuple):
    """Pieces, and the rows that they are in. `squeeze` and `level` want the pieces of each run largest first.

    A *run* is a stretch of the pieces that is packed on its own. Each counts its rows from 0, and all use the same
    arrays for them, one after another.
    """

    sizes: Ints  # int32 [pieces, k + 1]. The last column is all ones, and its limit is the number of segments.
    keys: KeySet | None  # A shard holds none of these twice.
    row_of: Ints  # int32; -1 while a piece has no row
    limits: Limits
    shard_rows: int  # Row `r` belongs to the shard `r // shard_rows`.
    room: Ints  # [rows, k + 1]: what each row has left, which is negative if it overflows

    @classmethod
    def of(
        cls, sizes: Ints, size_classes: Ints, limits: Ints, segments: int, shard_rows: int = 1, keys: Ints | None = None
    ) -> Self:
        """Pieces of these `size_classes`, which have these `sizes`. The caller fills in `row_of`."""
        count, table = len(size_classes), np.ones((len(sizes), len(limits) + 1), np.int32)
        if len(limits) > 1:  # A resplit searches along the first dimension, so that should be the tightest.
            tightest = np.argsort(-(np.bincount(size_classes, minlength=len(sizes)) @ sizes) / limits, kind="stable")
            sizes, limits = sizes[:, tightest], limits[tightest]
        table[:, :-1], key_set = sizes, None
        if keys is not None and len(keys):
            key_set = KeySet(keys, np.empty(4 << (count // 2).bit_length(), np.int64), shard_rows)
        row_of, no_rows = np.empty(count, np.int32), np.empty((0, len(limits) + 1), np.int64)
        return cls(table.take(size_classes, axis=0), key_set, row_of, (*limits.tolist(), segments), shard_rows, no_rows)

    @property
    def units(self) -> Limits:
        """What a cell of overflow counts for, so that a whole row counts the same along every dimension."""
        return tuple(_UNIT // limit for limit in self.limits)

    def with_rows(self, rows: int) -> Self:
        """With space for so many rows."""
        return self._replace(room=np.empty((rows, len(self.limits)), np.int64))


@inlined
def emptied(whole: PackingState, first: int, end: int, rows: int) -> PackingState:
    """The state of one run, with so many empty rows. Its `row_of` stays, but counts only once a piece is `put`."""
    for row in range(rows):
        for d in range(len(whole.limits)):
            whole.room[row, d] = whole.limits[d]
    keys = emptied_keys(whole.keys, first, end)
    return PackingState(
        whole.sizes[first:end], keys, whole.row_of[first:end], whole.limits, whole.shard_rows, whole.room
    )


@inlined
def put(state: PackingState, piece: int, row: int) -> None:
    """Add a piece that is in no row to `row`."""
    state.row_of[index(piece)] = row
    for d in range(len(state.limits)):
        state.room[index(row), d] -= state.sizes[index(piece), d]
    add_key(state.keys, piece, row)
