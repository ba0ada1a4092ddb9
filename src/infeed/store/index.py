"""The index of prepared data: what every rank must know of every example, packed small and block by block.

It holds a few numbers for each example, such as its sizes and whether a value is faulty, and the spans of its targets.
The manifest refers to those numbers by their *position*. Numbers that are equal for all examples share a position, as
the lengths of `input_ids` and `labels` do.

A block's entry is 8 bytes of checksum, and numbers that are packed as `planes.py` says. They are, for all the block's
examples: those at each position in turn; and with spans, how many each has, their starts, and how far before the
example's end they end. An index file has the entries of neighbouring blocks, and may have positions of its own.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any, TypeAlias

import numpy as np
import xxhash

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.checksums import checksum
from infeed.store.errors import damaged
from infeed.store.manifest import Json
from infeed.store.planes import from_text, packed, unpacked
from infeed.store.ranges import File, whole_content
from infeed.store.token_files import Lengths
from infeed.store.urls import Location

Runs: TypeAlias = tuple[Ints, Ints]  # start, end, start, end, ... of all spans, and where those of each example begin

_MOST_BYTES, _OVERHEAD = 1 << 28, 512  # of the unpacked entries that a process holds, and of each beside its numbers
_SERIALS = count()  # which tell one index from another among those


class IndexBuilder:
    """Collects the numbers of all the examples, and packs them."""

    def __init__(self) -> None:
        self._numbers: list[Array] = []
        self._spans: Runs | None = None
        self._lengths: int | None = None

    def add(self, numbers: Array) -> int:
        """Take an integer or a boolean for each example, and return its position."""
        for position, held in enumerate(self._numbers):
            if np.array_equal(held, numbers):
                return position
        self._numbers.append(numbers)
        return len(self._numbers) - 1

    def add_spans(self, spans: Runs, lengths: Ints) -> None:
        """Most spans end with their example, so their ends take no room if they count back from these `lengths`."""
        self._spans, self._lengths = spans, self.add(lengths)

    def description(self) -> Json:
        """For the manifest. `spans` is the position of the lengths, or None if there are no spans."""
        return {"positions": len(self._numbers), "spans": self._lengths}

    def packed(self, spots: Array) -> Iterator[bytes]:
        """The entry of each block."""
        for (first, end), seed in zip(pairwise(starts_of(spots["rows"])), spots["checksum"].tolist(), strict=True):
            sections = [numbers[first:end] for numbers in self._numbers]
            if self._spans and self._lengths is not None:
                every, starts = self._spans
                cuts, counts = every[starts[first] : starts[end]], np.diff(starts[first : end + 1]) // 2
                sections += [counts, cuts[::2], sections[self._lengths].repeat(counts) - cuts[1::2]]
            entry = packed([section.astype("<u4") for section in sections])
            yield _seal(entry, seed) + entry


def _seal(entry: Any, block_checksum: int) -> bytes:
    """It depends on the block, so that an entry is never taken for that of another."""
    return xxhash.xxh3_64_digest(entry, block_checksum)


class Entries:
    """What the index says of some examples: these `rows`, or all, of blocks with so many examples each."""

    def __init__(self, numbers: list[Array], counts: list[int], rows: Ints | None, description: Json) -> None:
        self._unpacked, self._counts, self._rows = numbers, counts, rows
        self._positions, self._lengths = description["positions"], description["spans"]

    def _of_blocks(self, position: int) -> Array:
        blocks = zip(self._unpacked, self._counts, strict=True)
        return _joined([numbers[position * n : (position + 1) * n] for numbers, n in blocks])

    def _chosen(self, position: int) -> Array:
        return self._of_blocks(position) if self._rows is None else self._of_blocks(position)[self._rows]

    def numbers(self, position: int) -> Ints:
        return self._chosen(position).astype(np.int32)

    def sizes(self, positions: Sequence[int]) -> Ints:
        """int32 `[m, len(positions)]`."""
        return np.stack(list(map(self._chosen, positions)), axis=1, dtype=np.int32, casting="unsafe")

    def mask(self, position: int) -> Array:
        return np.asarray(self._chosen(position) != 0)

    def spans(self) -> Runs | None:
        if self._lengths is None:
            return None
        counts, rows = self._of_blocks(self._positions).astype(np.int32), self._rows
        blocks = zip(self._unpacked, self._counts, strict=True)
        rests = [numbers[(self._positions + 1) * n :].reshape(2, -1) for numbers, n in blocks]
        starts, gaps = (_joined(rest[side] for rest in rests) for side in range(2))
        if rows is not None:
            chosen = ranges(starts_of(counts)[rows], counts[rows])
            starts, gaps, counts = starts[chosen], gaps[chosen], counts[rows]
        ends = self.numbers(self._lengths).repeat(counts) - gaps.astype(np.int32)
        return np.column_stack([starts.astype(np.int32), ends]).ravel(), 2 * starts_of(counts)


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.uint8), *parts])


class _Recent(dict[tuple[int, int], Array]):
    """The entries that a process unpacked lately, by index and block. A window asks for each of its own twice.

    Once full it starts anew, which takes no lock and no bookkeeping for each entry, as an LRU cache would.
    """

    nbytes = 0

    def keep(self, serial: int, entries: dict[int, Array]) -> None:
        if self.nbytes > _MOST_BYTES:
            self.clear()
            self.nbytes = 0
        self.nbytes += sum(numbers.nbytes + _OVERHEAD for numbers in entries.values())
        self.update({(serial, block): numbers for block, numbers in entries.items()})


_RECENT = _Recent()


def check_index(folder: Location, entry: Json) -> None:
    """Raise Damaged unless the file of this entry of `indexes` is as it was written."""
    if checksum(whole_content(path := folder / os.path.basename(entry["file"]), entry["size"])) != entry["checksum"]:
        raise damaged(path)


class IndexFile:
    """Its entries end where it does."""

    def __init__(self, file: File, entry: Json) -> None:
        self.file, self._entry, bounds = file, entry, starts_of(from_text(entry["entries"]))
        self._bounds = bounds + entry["size"] - bounds[-1]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _as_in_folder(self, numbers: Array, rows: int) -> Array:
        own, positions = self._entry.get("own_positions"), self._entry.get("positions")
        if own is None or positions == list(range(own)):
            return numbers
        each = np.vstack([numbers[: own * rows].reshape(own, rows), np.zeros(rows, numbers.dtype)])
        return np.append(each[positions], numbers[own * rows :])

    def read(self, blocks: Ints, spots: Array) -> Iterator[tuple[int, Array]]:
        """The entries of these ascending blocks of its own, and of any that come along. Fetching starts at once."""
        checked = partial(self._checked, spots)
        pieces = self.file.pieces(self._bounds[blocks], self._bounds[1:][blocks], check=checked)
        entries = (one for start, piece in pieces for one in checked(start, piece))
        return ((block, self._as_in_folder(unpacked(entry), rows)) for block, rows, entry in entries)

    def _checked(self, spots: Array, start: int, piece: Any) -> list[tuple[int, int, memoryview]]:
        """The number, the rows and the entry of each block in the `piece` that has this `start`."""
        first, end = np.searchsorted(self._bounds, [start, start + len(piece)]).tolist()
        view, own, found = memoryview(piece).cast("B"), spots[["rows", "checksum"]][first:end].tolist(), []
        for block, (a, b) in enumerate(pairwise((self._bounds[first : end + 1] - start).tolist()), first):
            rows, seed = own[block - first]
            if view[a : a + 8] != _seal(view[a + 8 : b], seed):
                raise damaged(self.file.location)
            found.append((block, rows, view[a + 8 : b]))
        return found


class LengthsAsIndex:
    """A Megatron dataset's own index, in place of an `IndexFile` for its `count` blocks."""

    def __init__(self, lengths: Lengths, count: int) -> None:
        self._lengths, self._count = lengths, count

    def __len__(self) -> int:
        return self._count

    def read(self, blocks: Ints, spots: Array) -> Iterator[tuple[int, Array]]:
        lengths, own = self._lengths.between(0, self._lengths.count), spots[["rows", "first"]][blocks].tolist()
        return (
            (block, lengths[first : first + rows]) for block, (rows, first) in zip(blocks.tolist(), own, strict=True)
        )


class BlockIndex:
    """Reads the entries of the blocks at `spots`, which these files have in turn."""

    def __init__(self, files: Sequence[IndexFile | LengthsAsIndex], description: Json, spots: Array) -> None:
        self._files, self._description, self._spots, self._serial = files, description, spots, next(_SERIALS)
        self._firsts = starts_of(np.array(list(map(len, files))))

    def whole(self) -> Entries:
        """Of all examples. Their owner holds the result, so the entries are not kept here."""
        found = self._read(list(range(len(self._spots))))
        return Entries(list(found.values()), self._spots["rows"].tolist(), None, self._description)

    def some(self, blocks: Ints, rows: Ints) -> Entries:
        """Of these `rows`, as counted in just these `blocks`."""
        found = {block: _RECENT.get((self._serial, block)) for block in blocks.tolist()}
        if missing := [block for block, numbers in found.items() if numbers is None]:
            _RECENT.keep(self._serial, read := self._read(missing))
            found |= read
        each = [numbers for block in blocks.tolist() if (numbers := found[block]) is not None]
        return Entries(each, self._spots["rows"][blocks].tolist(), rows, self._description)

    def _read(self, blocks: list[int]) -> dict[int, Array]:
        """The entries of these ascending blocks, and of any others that came with them."""
        numbers, coming = np.array(blocks, np.int64), []
        bounds = np.searchsorted(numbers, self._firsts)
        for file in np.flatnonzero(np.diff(bounds)).tolist():
            first, end = self._firsts[file : file + 2].tolist()
            coming.append(
                (
                    first,
                    self._files[file].read(numbers[bounds[file] : bounds[file + 1]] - first, self._spots[first:end]),
                )
            )
        return {first + block: entry for first, entries in coming for block, entry in entries}
