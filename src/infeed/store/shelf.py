"""The blocks of prepared data, which are its record batches. Each is read and checked when it is first needed."""

import os
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.errors import damaged, parsing
from infeed.store.ranges import VALUE_REQUESTS, File, LocalFile

_SPOT = np.dtype([("shard", "i4"), ("rows", "i4"), ("start", "i8"), ("end", "i8"), ("checksum", "u8")])
MAGIC = b"ARROW1\0\0"  # before an Arrow file's first message
_AHEAD, _MOST_HELD = 32, 256  # remote blocks, when nobody says which will be read


class Shards(NamedTuple):
    """What the blocks of a folder share."""

    files: Sequence[File]
    heads: Sequence[tuple[int, str]]  # the end and checksum of each file's first block, which has the schema too
    schema: pa.Schema
    has_dictionaries: bool  # which only those first blocks hold


class _Block:
    __slots__ = ("__weakref__", "_coming", "_shards", "_spot", "batch", "made")

    def __init__(self, shards: Shards, spot: tuple[int, ...]) -> None:
        self._shards, self._spot, self.batch = shards, spot, None
        self.made: dict[Hashable, Any] = {}  # of the batch, by its readers: each window would make the same
        self._coming: tuple[int, Future[None]] | None = None  # with the process that began it

    def start(self) -> Future[None] | None:
        """Begin to fetch it, unless that is done or under way. A fetch that failed is begun anew."""
        if self.batch is not None:
            return None
        if self._coming is None or self._coming[0] != os.getpid() or self._coming[1].done():
            self._coming = os.getpid(), VALUE_REQUESTS.submit(partial(_read_if_wanted, weakref.ref(self)))
        return self._coming[1]

    def read(self) -> None:
        (shard, rows, start, end, expected), (files, heads, schema, has_dictionaries) = self._spot, self._shards
        content = files[shard].read(start, end, f"{expected:016x}")
        with parsing(files[shard].location):
            if start and not has_dictionaries:
                batch = pa.ipc.read_record_batch(content, schema)
            else:
                content = b"".join([files[shard].read(0, *heads[shard]), content]) if start else content
                *_, batch = pa.ipc.open_stream(content[len(MAGIC) :])
            batch.validate()
        if batch.num_rows != rows:
            raise damaged(files[shard].location)
        self.batch = batch


def _read_if_wanted(reference: "weakref.ref[_Block]") -> None:
    if (block := reference()) is not None and block.batch is None:
        block.read()


def _started(blocks: Sequence[_Block]) -> list[Future[None]]:
    return [task for block in blocks if (task := block.start())]


def spots_of(entries: Sequence[dict[str, Any]]) -> Array:
    """Where each block lies, from the manifest's entries of the shards."""
    spots = np.empty(sum(len(entry["rows"]) for entry in entries), _SPOT)
    spots["shard"] = np.arange(len(entries)).repeat([len(entry["rows"]) for entry in entries])
    spots["rows"] = list(chain.from_iterable(entry["rows"] for entry in entries))
    spots["start"] = list(chain.from_iterable([0, *entry["ends"][:-2]] for entry in entries))
    spots["end"] = list(chain.from_iterable(entry["ends"][:-1] for entry in entries))
    checksums = "".join(chain.from_iterable(entry["checksums"][:-1] for entry in entries))
    spots["checksum"] = np.frombuffer(bytes.fromhex(checksums), ">u8")
    return spots


class Shelf:
    """All the blocks of a folder. It holds those that were read; of remote ones, only the latest."""

    def __init__(self, shards: Shards, spots: Array) -> None:
        self.shards, self.spots = shards, spots
        self.is_remote = not isinstance(shards.files[0], LocalFile)
        self.held: dict[int, _Block] = {}
        self._alive: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()  # in any of its parts
        self.expected: Sequence[_Block] = ()
        self._latest = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shards, self.spots)

    @cached_property
    def firsts(self) -> Ints:
        """The first row of each block, and last where they end."""
        return starts_of(self.spots["rows"])

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """The blocks that have `rows`, in order, and the rows as counted in just those blocks."""
        owners = np.searchsorted(self.firsts, rows, side="right") - 1
        is_used = np.zeros(len(self.spots), bool)
        is_used[owners] = True
        numbers, shifts = np.flatnonzero(is_used), np.empty(len(self.spots), np.int64)
        shifts[numbers] = self.firsts[numbers] - starts_of(self.spots["rows"][numbers])[:-1]
        return numbers, rows - shifts[owners]

    def part(self, numbers: Ints) -> "WindowShelf":
        part = WindowShelf(self.shards, self.spots[numbers])
        part.held = dict(enumerate(self._shared(numbers.tolist())))
        return part

    def _shared(self, numbers: list[int]) -> list[_Block]:
        spots = zip(numbers, self.spots[numbers].tolist(), strict=True)
        return [self._alive.get(n) or self._alive.setdefault(n, _Block(self.shards, spot)) for n, spot in spots]

    def _blocks(self, numbers: list[int]) -> list[_Block]:
        blocks = self._shared(numbers)
        self.held.update(zip(numbers, blocks, strict=True))
        for number in list(self.held)[:-_MOST_HELD] if self.is_remote else ():
            self.held.pop(number, None)
        return blocks

    def _fetch(self, numbers: list[int], blocks: list[_Block]) -> list[Future[None]]:
        """Fetches beyond them too, if they follow those before."""
        tasks, follows = _started(blocks), 0 <= numbers[0] - self._latest <= 1
        self._latest = numbers[-1]
        _started(self._blocks(list(range(len(self.spots))[numbers[-1] + 1 :][: _AHEAD * follows])))
        return tasks

    def files_of(self, numbers: list[int]) -> list[LocalFile]:
        """Those whose maps hold these blocks."""
        files = (self.shards.files[shard] for shard in set(self.spots["shard"][numbers].tolist()))
        return [file for file in files if isinstance(file, LocalFile)]

    def made_of(self, number: int) -> dict[Hashable, Any]:
        """Where to keep what is made of a block, for as long as that is held."""
        return block.made if (block := self.held.get(number)) else {}

    def at_hand(self, number: int) -> pa.RecordBatch | None:
        return block.batch if (block := self.held.get(number)) else None

    def batches(self, numbers: list[int]) -> list[pa.RecordBatch]:
        """Raises Damaged unless they are all as they were written."""
        blocks = self._blocks(numbers)
        if self.is_remote and numbers:
            for task in self._fetch(numbers, blocks):
                task.result()
        elif unread := [number for number, block in zip(numbers, blocks, strict=True) if block.batch is None]:
            spots = self.spots[unread]
            for shard in dict.fromkeys(spots["shard"].tolist()):
                own, file = spots[spots["shard"] == shard], self.shards.files[shard]
                assert isinstance(file, LocalFile)
                file.request(own["start"], own["end"])
            for block in blocks:
                if block.batch is None:
                    block.read()
        return [block.batch for block in blocks]


class WindowShelf(Shelf):
    """The blocks of one window, which it holds for as long as it lives. Windows that live together share them."""

    def _blocks(self, numbers: list[int]) -> list[_Block]:
        if len(self.held) < len(self.spots):  # as in a worker process
            self.held = dict(enumerate(self._shared(list(range(len(self.spots))))))
        return [self.held[number] for number in numbers]

    def expect(self, rows: Ints) -> None:
        """Begin to fetch the blocks of `rows`, in the order in which they are needed."""
        if self.is_remote:
            numbers = dict.fromkeys((np.searchsorted(self.firsts, rows, side="right") - 1).tolist())
            self.expected = self._blocks(list(numbers))
            _started(self.expected)

    def _fetch(self, numbers: list[int], blocks: list[_Block]) -> list[Future[None]]:
        """A window is shuffled, so its first few batches need most of its blocks: one wait serves them all."""
        if any(block.batch is None for block in blocks):
            wait(_started(self.expected), return_when=FIRST_EXCEPTION)
        return _started(blocks)
