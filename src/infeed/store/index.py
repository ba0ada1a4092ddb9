"""What every rank must know of every example, packed small and block by block: sizes, faults and targets' spans.

A block's entry is 8 bytes of checksum and a raw deflate stream. That holds a byte with the width of the numbers, and
then their lowest bytes, their next bytes, and so on. The numbers are, for all the block's examples: the sizes along
each dimension; in version 1.2, those to plan with; 0 or 1 for each field that has faults; and with spans, how
many each has, their starts, and how far before the example's end they end. The entries follow the array in `sizes.npy`.
"""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import Place, example_number
from infeed.store.column import Column, Spans
from infeed.store.deferred import deferred_column
from infeed.store.dimensions import TARGETS
from infeed.store.errors import damaged
from infeed.store.ranges import File
from infeed.store.shelf import Shelf
from infeed.store.table import Field, Table
from infeed.store.targets import spans_of

_MOST_BYTES, _OVERHEAD = 1 << 28, 512  # of the unpacked entries that a process holds, and of each beside its numbers


class Listing(NamedTuple):
    """Of some examples."""

    sizes: Ints  # int32 [m, k]
    planned: Ints  # those of the planned dimensions, as they were declared if they were
    faults: list[Array]  # a mask for each field that has faults
    spans: tuple[Ints, Ints] | None  # as `Turns.as_runs` gives them


class Contents(NamedTuple):
    """The fields of prepared data, once they are bound to dimensions."""

    dims: tuple[str, ...]
    fields: dict[str, Field]
    faulty: list[str]
    has_spans: bool
    planned: int = 0  # the columns of sizes to plan with, if they are listed apart

    @classmethod
    def of(cls, table: Table) -> "Contents":
        has_spans = TARGETS in table.columns and isinstance(table.columns[TARGETS].values, Spans)
        return cls(table.dims, table.fields, [name for name, one in table.columns.items() if one.faulty], has_spans)

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"fields": [[name, one.dtype.name, one.axes] for name, one in self.fields.items()]}

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> "Contents":
        fields = {name: Field(np.dtype(dtype), tuple(axes)) for name, dtype, axes in given["fields"]}
        return cls(tuple(given["dims"]), fields, given["faulty"], given["has_spans"], given.get("planned", 0))

    @property
    def of_targets(self) -> int:
        return self.dims.index(str(self.fields[TARGETS].axes[0]))

    def listing(self, table: Table, ids: Ints) -> Listing:
        """Of a table with these contents. Reads no block."""
        faults = [found.mask[ids] for name in self.faulty if (found := table.columns[name].faulty)]
        spans = table.select(ids).turns().as_runs(len(ids)) if self.has_spans else None
        return Listing(sizes := table.sizes.take(ids, axis=0), sizes, faults, spans)

    def table(
        self, shelf: Shelf, rows: Ints | None, listing: Listing, names: dict[str, str], place: Place = example_number
    ) -> Table:
        """Of these `rows` of the shelf, or all. `names` has the stored name of a field that was renamed."""
        masks = dict(zip(self.faulty, listing.faults, strict=True))
        for name, mask in masks.items() if rows is not None else ():
            masks[name] = np.zeros(shelf.firsts[-1], bool)
            masks[name][rows] = mask
        columns = {
            name: Column(spans_of(*listing.spans))
            if name == TARGETS and listing.spans
            else deferred_column(shelf, names.get(name, name), field.dtype, rows, masks.get(name))
            for name, field in self.fields.items()
        }
        return Table(self.dims, self.fields, columns, listing.sizes, place)


def _seal(packed: Any, block_checksum: int) -> bytes:
    return xxhash.xxh3_64_digest(packed, block_checksum)


def packed_entries(table: Table, planned: Ints, contents: Contents, shelf: Shelf) -> Iterator[bytes]:
    for (first, end), seed in zip(pairwise(shelf.firsts.tolist()), shelf.spots["checksum"].tolist(), strict=True):
        sizes, _, faults, spans = contents.listing(table, np.arange(first, end))
        sections = [*sizes.T, *planned[first:end, : contents.planned].T, *faults]
        if spans:
            counts = np.diff(spans[1]) // 2
            sections += [counts, spans[0][::2], sizes[:, contents.of_targets].repeat(counts) - spans[0][1::2]]
        sections = [section.astype("<u4") for section in sections]
        width = np.min_scalar_type(max(section.max(initial=0) for section in sections)).itemsize
        packer = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE)
        packed = packer.compress(bytes([width]))
        for byte in range(width):
            for section in sections:  # Each gets a Huffman code of its own.
                packed += packer.compress(section.view(np.uint8)[byte::4].tobytes()) + packer.flush(zlib.Z_BLOCK)
        packed += packer.flush()
        yield _seal(packed, seed) + packed


class _Unpacked:
    """The entries that were used last, of any index."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[int, int], Array] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: tuple[int, int]) -> Array | None:
        try:
            self._entries.move_to_end(key)
        except KeyError:
            return None
        return self._entries.get(key)

    def put(self, key: tuple[int, int], numbers: Array) -> None:
        if self._lock.acquire(blocking=False):  # Never waits, as a fork may have left it held.
            try:
                self._bytes += (self._entries.setdefault(key, numbers) is numbers) * (numbers.nbytes + _OVERHEAD)
                while self._bytes > _MOST_BYTES:
                    self._bytes -= self._entries.popitem(last=False)[1].nbytes + _OVERHEAD
            finally:
                self._lock.release()


_UNPACKED, _SERIALS = _Unpacked(), count()


class Index:
    def __init__(self, file: File, bounds: Ints, contents: Contents, shelf: Shelf) -> None:
        """The entry of block `i` lies between `bounds[i]` and the next."""
        self._file, self._bounds, self.contents, self._shelf = file, bounds, contents, shelf
        self._serial = next(_SERIALS)

    def _entries(self, blocks: Ints, keep: bool) -> list[Array]:
        found = {block: _UNPACKED.get((self._serial, block)) for block in blocks.tolist()}
        if missing := [block for block, numbers in found.items() if numbers is None]:
            for start, piece in self._file.pieces(self._bounds[missing], self._bounds[1:][missing]):
                first, end = np.searchsorted(self._bounds, [start, start + len(piece)]).tolist()
                view, seeds = memoryview(piece).cast("B"), self._shelf.spots["checksum"][first:end].tolist()
                for block, (a, b) in enumerate(pairwise((self._bounds[first : end + 1] - start).tolist()), first):
                    if view[a : a + 8] != _seal(view[a + 8 : b], seeds[block - first]):
                        raise damaged(self._file.location)
                    found[block] = unpacked = _unpack(view[a + 8 : b])
                    if keep:
                        _UNPACKED.put((self._serial, block), unpacked)
        return [numbers for block in blocks.tolist() if (numbers := found[block]) is not None]

    def listing(self, blocks: Ints, rows: Ints | None, sizes_only: bool = False) -> Listing:
        """Of these `rows`, or all, as counted in `blocks`."""
        contents, counts = self.contents, self._shelf.spots["rows"][blocks].tolist()
        entries = list(zip(self._entries(blocks, rows is not None), counts, strict=True))
        k = len(contents.dims) + contents.planned
        width = k + len(contents.faulty) + contents.has_spans

        def joined(parts: Iterator[Array]) -> Array:
            return np.concatenate([np.zeros(0, np.uint8), *parts])

        def column(at: int) -> Array:
            return joined(numbers[at * n : (at + 1) * n] for numbers, n in entries)

        chosen = slice(None) if rows is None else rows
        sizes = np.stack([column(at)[chosen] for at in range(k)], axis=1, dtype=np.int32, casting="unsafe")
        planned = sizes
        if contents.planned:
            sizes, planned = map(np.ascontiguousarray, np.hsplit(sizes, [len(contents.dims)]))
        if sizes_only:
            return Listing(sizes, planned, [], None)
        faults = [column(k + at)[chosen] != 0 for at in range(len(contents.faulty))]
        if not contents.has_spans:
            return Listing(sizes, planned, faults, None)
        each, rests = (
            column(width - 1).astype(np.int32),
            [numbers[width * n :].reshape(2, -1) for numbers, n in entries],
        )
        turns, each = slice(None) if rows is None else ranges(starts_of(each)[rows], each[rows]), each[chosen]
        starts, gaps = (joined(rest[side] for rest in rests)[turns].astype(np.int32) for side in range(2))
        cuts = np.column_stack([starts, sizes[:, contents.of_targets].repeat(each) - gaps]).ravel()
        return Listing(sizes, planned, faults, (cuts, 2 * starts_of(each)))


def _unpack(packed: Any) -> Array:
    body = zlib.decompress(packed, -15)
    planes = np.frombuffer(body, np.uint8, offset=1).reshape(body[0], -1)
    numbers: Array = planes[-1].astype(f"u{body[0]}")
    for plane in planes[-2::-1]:
        numbers <<= 8
        numbers |= plane
    return numbers
