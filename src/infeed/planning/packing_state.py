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

    of_piece: Ints  # [pieces, fields]
    slots: Ints  # a hash set with linear probing, in which a free slot is 0
    shard_rows: int


@inlined
def _home(slots: Ints, entry: int) -> int:
    mixed = np.uint64(entry) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return int64(mixed >> np.uint64(32)) & (len(slots) - 1)


@inlined
def _entry(keys: KeySet, key: int, row: int) -> int:
    """What says that the shard of `row` holds `key`."""
    return int64((row // keys.shard_rows + 1) << 32 | key)


@inlined
def expect_key(keys: KeySet | None, piece: int, row: int, later: int) -> None:
    """Start loading the slot that the first key of `piece` would have in `row`, and the keys of the piece `later`."""
    if keys is not None:
        prefetch(int64(keys.slots.ctypes.data) + 8 * _home(keys.slots, _entry(keys, keys.of_piece[piece, 0], row)))
        prefetch(int64(keys.of_piece.ctypes.data) + 8 * keys.of_piece.shape[1] * later)


@inlined
def _find(keys: KeySet, key: int, row: int) -> tuple[int, int]:
    """The entry for `key` in `row`, and the slot that it has or would get."""
    entry = _entry(keys, key, row)
    at = _home(keys.slots, entry)
    while keys.slots[at] and keys.slots[at] != entry:
        at = (at + 1) & (len(keys.slots) - 1)
    return entry, at


@inlined
def clashes(keys: KeySet | None, piece: int, row: int, leaving: int) -> bool:
    """Whether the shard of `row` holds a key of `piece`, once the piece `leaving`, unless -1, has left it."""
    if keys is None:
        return False
    for field in range(keys.of_piece.shape[1]):
        key = keys.of_piece[piece, field]
        is_held = keys.slots[_find(keys, key, row)[1]] != 0
        for other in range(keys.of_piece.shape[1] if is_held and leaving >= 0 else 0):
            is_held &= keys.of_piece[leaving, other] != key
        if is_held:
            return True
    return False


@inlined
def _add_keys(keys: KeySet | None, piece: int, row: int) -> None:
    if keys is not None:
        for field in range(keys.of_piece.shape[1]):
            entry, at = _find(keys, keys.of_piece[piece, field], row)
            keys.slots[at] = entry


@inlined
def _remove_keys(keys: KeySet, piece: int, row: int) -> None:
    """Later entries move back into a gap, if their search passes it."""
    slots, mask = keys.slots, len(keys.slots) - 1
    for field in range(keys.of_piece.shape[1]):
        gap = _find(keys, keys.of_piece[piece, field], row)[1]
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
    if own // keys.shard_rows == row // keys.shard_rows:
        return True
    if clashes(keys, piece, row, other) or (other >= 0 and clashes(keys, other, own, piece)):
        return False
    _remove_keys(keys, piece, own)
    if other >= 0:
        _remove_keys(keys, other, row)
        _add_keys(keys, other, own)
    _add_keys(keys, piece, row)
    return True


@inlined
def _emptied_keys(keys: KeySet | None, first: int, end: int) -> KeySet | None:
    if keys is None:
        return None
    size = 4
    while size < 2 * (end - first) * keys.of_piece.shape[1]:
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
            key_set = KeySet(keys, np.empty(4 << (keys.size // 2).bit_length(), np.int64), shard_rows)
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
    keys = _emptied_keys(whole.keys, first, end)
    return PackingState(
        whole.sizes[first:end], keys, whole.row_of[first:end], whole.limits, whole.shard_rows, whole.room
    )


@inlined
def put(state: PackingState, piece: int, row: int) -> None:
    """Add a piece that is in no row to `row`."""
    state.row_of[index(piece)] = row
    for d in range(len(state.limits)):
        state.room[index(row), d] -= state.sizes[index(piece), d]
    _add_keys(state.keys, piece, row)
