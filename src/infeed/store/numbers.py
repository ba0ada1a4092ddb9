"""Rows of numbers, left in the memory where they were found."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from infeed.arrays.kernels import address_of, index, kernel, prefetch, read_int32, read_int64
from infeed.arrays.padding import Ragged
from infeed.arrays.paging import Watch, request
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.blocks import BlockReader
from infeed.store.mapped import Watchlist

UNKNOWN = -1  # a size that the data does not show, such as the width of an empty list of lists

_AHEAD = 32  # rows between asking for an offset and reading it
_FEW_FILES = 32  # that are looked at before every gather
_FEWEST_HELD = 64  # chunks, before looking for those that their reader has let go


@dataclass(frozen=True, slots=True)
class Chunk:
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`. Without offsets, the rows share the values equally."""

    rows: int
    offsets: Ints | None  # contiguous, int32 or int64
    values: Array  # contiguous, flat

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class Deferred(NamedTuple):
    """A chunk that is made from a block when a row of it is first wanted."""

    rows: int
    nbytes: int
    reader: BlockReader
    block: int
    make: Callable[[Any], Chunk]  # of the record batch
    key: str  # the same for all that make the same chunk of a block

    def of(self, batch: Any) -> "_Placed":
        if (placed := (made := self.reader.made_of(self.block)).get(self.key)) is None:
            placed = made[self.key] = _placed(self.make(batch))
        return placed


_Placed: TypeAlias = tuple[Chunk, tuple[int, ...]]  # with its line of the table below, less the first row


def _placed(chunk: Chunk) -> _Placed:
    if chunk.offsets is None:
        offsets = 0, len(chunk.values) // chunk.rows
    else:
        offsets = address_of(chunk.offsets), chunk.offsets.itemsize
    return chunk, (*offsets, address_of(chunk.values), len(chunk.values), chunk.values.itemsize)


class _InMemory(NamedTuple):
    """A gather on another thread keeps what it has found: the table is replaced as a whole, and `chunks` only grows."""

    # For each chunk: first row, offsets, their width (or the values in a row), values, their count (or -1) and width.
    table: Ints
    chunks: dict[int, _Placed]
    widths: set[int]  # of their values

    def has_narrow(self, dtype: np.dtype[Any]) -> bool:
        return dtype.itemsize > 2 and 2 in self.widths

    def put(self, placed: dict[int, _Placed]) -> None:
        if placed:
            self.widths.update(line[-1] for _, line in placed.values())
            self.table[list(placed), 1:] = [self.chunks.setdefault(c, one)[1] for c, one in placed.items()]


@kernel
def _find_offsets(chunks: Ints, guide: Ints, shift: int, rows: Ints, addresses: Ints, owners: Ints) -> int:
    """Find the chunk of each of `rows`, and the address of its offset. Returns the index of a missing one, or -1.

    A row whose chunk is not in memory is missing. For a chunk without offsets, the address is the offset itself.
    """
    for i in range(len(rows)):
        if not 0 <= rows[i] < chunks[-1, 0]:
            return i
        c = index(guide[index(rows[i] >> shift)])
        while chunks[c + index(1), 0] <= rows[i]:
            c += index(1)
        if chunks[c, 4] < 0:
            return i
        owners[i], addresses[i] = c, chunks[c, 1] + chunks[c, 2] * (rows[i] - chunks[c, 0])
    return -1


@kernel
def _read_offsets(chunks: Ints, addresses: Ints, counts: Ints) -> int:
    """Turn what was found into each row's address and value count. Returns the index of a damaged row, or -1."""
    for i in range(len(addresses)):
        prefetch(addresses[index(min(i + _AHEAD, len(addresses) - 1))])
        c, at = index(counts[i]), addresses[i]
        if chunks[c, 1] == 0:
            start, end = at, at + chunks[c, 2]
        elif chunks[c, 2] == 4:
            start, end = read_int32(at), read_int32(at + 4)
        else:
            start, end = read_int64(at), read_int64(at + 8)
        if start < 0 or end < start or end > chunks[c, 4]:
            return i
        addresses[i], counts[i] = chunks[c, 3] + start * chunks[c, 5], end - start
    return -1


class Numbers:
    """Rows of numbers in chunks, such as the record batches of memory-mapped Arrow files.

    Those of int32 or int64 may have chunks of uint16, as token ids are stored.
    """

    def __init__(self, chunks: Sequence[Chunk | Deferred], dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.parts: Sequence[Numbers] = ()  # that it was joined from
        self.chunks = [chunk for chunk in chunks if chunk.rows]
        firsts = starts_of(np.array([chunk.rows for chunk in self.chunks], np.int64))
        self._firsts: list[int] = firsts.tolist()
        self._memory = _InMemory(np.full((len(firsts), 6), -1, np.int64), {}, set())
        self._memory.table[:, 0] = firsts
        self._memory.put({c: _placed(chunk) for c, chunk in enumerate(self.chunks) if isinstance(chunk, Chunk)})
        self._most_held, self._has_read = _FEWEST_HELD, False
        self.watched = Watchlist()  # the mapped files that the chunks in memory lie in
        # The chunk of every (1 << shift)-th row, which spares a binary search for each example.
        self._shift = (len(self) // (2 * len(firsts))).bit_length()
        self._guide = np.searchsorted(firsts, np.arange(0, len(self), 1 << self._shift), side="right") - 1
        self._watch = Watch(sum(chunk.nbytes for chunk in self.chunks))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Numbers, (self.chunks, self.dtype)  # The addresses mean nothing to a copy.

    def _with_rows(self, rows: Ints) -> _InMemory:
        """Read the chunks of `rows`, those of a reader together."""
        if (outside := (rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"Row {rows[outside.argmax()]} is not among the {len(self)} stored.")
        known = self._memory
        memory = known._replace(table=known.table.copy())
        if len(memory.chunks) > self._most_held:
            memory = memory._replace(chunks=dict(known.chunks))
            for c in list(memory.chunks):
                if isinstance(chunk := self.chunks[c], Deferred) and chunk.block not in chunk.reader.held:
                    memory.table[c, 4] = -1
                    del memory.chunks[c]
            self._most_held = _FEWEST_HELD + 2 * len(memory.chunks)
        owners = np.searchsorted(memory.table[:, 0], rows, side="right") - 1
        wanted: dict[BlockReader, dict[int, Deferred]] = {}
        for c in np.unique(owners[memory.table[owners, 4] < 0]).tolist():
            if isinstance(chunk := self.chunks[c], Deferred):
                wanted.setdefault(chunk.reader, {})[c] = chunk
        placed: dict[int, _Placed] = {}
        for reader, some in wanted.items():
            batches = reader.batches([chunk.block for chunk in some.values()])
            placed |= {c: chunk.of(batch) for (c, chunk), batch in zip(some.items(), batches, strict=True)}
        if not self._has_read or any(reader.expected for reader in wanted):  # What is at hand: now, and not bit by bit.
            for c in np.flatnonzero(memory.table[:-1, 4] < 0).tolist():
                if isinstance(chunk := self.chunks[c], Deferred) and (batch := chunk.reader.at_hand(chunk.block)):
                    placed[c] = placed.get(c) or chunk.of(batch)
        memory.put(placed)
        self._note_files(placed)
        self._memory, self._has_read = memory, True
        return memory

    def _note_files(self, chunks: Iterable[int]) -> None:
        blocks: dict[BlockReader, list[int]] = {}
        for c in chunks:
            if isinstance(chunk := self.chunks[c], Deferred):
                blocks.setdefault(chunk.reader, []).append(chunk.block)
        self.watched.add(file for reader, numbers in blocks.items() for file in reader.files_of(numbers))

    def locate(self, rows: Ints) -> Ragged:
        """Where `rows` lie, each as a flat array."""
        addresses, counts = np.empty((2, len(rows)), np.int64)
        rows, paged, memory = np.ascontiguousarray(rows, np.int64), self._watch.is_paged(), self._memory
        while _find_offsets(memory.table, self._guide, self._shift, rows, addresses, counts) >= 0:
            memory = self._with_rows(rows)
        self.watched.check(_FEW_FILES)
        if paged:
            request(np.sort(addresses[memory.table[counts, 1] != 0]), 16)
        narrow = memory.table[:, 5].take(counts) < self.dtype.itemsize if memory.has_narrow(self.dtype) else None
        if (bad := _read_offsets(memory.table, addresses, counts)) >= 0:
            raise ValueError(f"Row {rows[bad]} points outside its data, which is damaged. Write it anew.")
        return Ragged(addresses, counts[:, None], (), self.dtype, memory, paged, narrow)

    def row(self, row: int) -> Array:
        """A flat view of one row."""
        c = bisect_right(self._firsts, row) - 1
        chunk, _ = self._memory.chunks.get(c) or self._with_rows(np.array([row])).chunks[c]
        row -= self._firsts[c]
        self.watched.check(0)
        if chunk.offsets is None:
            width = len(chunk.values) // chunk.rows
            return chunk.values[row * width : (row + 1) * width]
        return chunk.values[chunk.offsets[row] : chunk.offsets[row + 1]].astype(self.dtype, copy=False)


_JOINED: WeakValueDictionary[tuple[Any, ...], Numbers] = WeakValueDictionary()  # by the ids of their parts


def joined_numbers(parts: Sequence[Numbers], dtype: np.dtype[Any]) -> Numbers:
    """The rows of each of `parts`, which are all in `dtype` or can be narrow chunks of that.

    Every window of a mixture joins the same parts. They get the same object, which knows where their blocks lie.
    """
    if (joined := _JOINED.get(key := (dtype, *map(id, parts)))) is None:
        joined = Numbers([chunk for part in parts for chunk in part.chunks], dtype)
        joined.parts, _JOINED[key] = parts, joined
        joined.watched.add(file for part in parts for file in part.watched.files)
    return joined


def common_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which to give numbers of all these. It may not hold every value: see `changed_by_cast`.

    Whole numbers stay whole, though NumPy would make floats of uint64 beside a signed type.
    """
    try:
        dtype = np.result_type(*dtypes)
    except TypeError:  # bfloat16 and the float8 types have no promotion with each other, or with float16.
        dtype = np.result_type(*(np.float32 if one.kind == "V" else one for one in dtypes))
    return np.dtype(np.int64) if dtype.kind == "f" and all(one.kind in "biu" for one in dtypes) else dtype


def changed_by_cast(values: Array, dtype: np.dtype[Any]) -> Ints:
    """The positions of those flat `values` that would be other numbers as `dtype`."""
    # NumPy calls it safe to make floats of 64-bit integers, though that rounds those from 2**53 on.
    is_rounding = values.dtype.kind in "iu" and values.dtype.itemsize == 8 and dtype.kind in "fc"
    if np.can_cast(values.dtype, dtype) and not is_rounding:
        return np.zeros(0, np.int64)
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        back = (cast if values.dtype.kind == "c" else cast.real).astype(values.dtype)
        # A whole number that wraps around comes back the same, but has the other sign meanwhile.
        return np.flatnonzero(((back != values) & ((back == back) | (values == values))) | ((cast < 0) != (values < 0)))
