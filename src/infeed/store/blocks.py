"""The blocks of prepared data: the record batches of its part files. Each is read and checked when first needed."""

import os
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.errors import damaged, parsing
from infeed.store.ranges import File, LocalFile, file_at, submit_request
from infeed.store.urls import Location

_SPOT = np.dtype([("file", "i4"), ("rows", "i4"), ("start", "i8"), ("end", "i8"), ("checksum", "u8")])
_MAGIC = b"ARROW1\0\0"  # before an Arrow file's first message
_AHEAD, _MOST_HELD = 32, 256  # remote blocks, when nobody says which will be read


class PartFile:
    """An Arrow file in ranges: each block, the first with the schema before it, and last the footer."""

    def __init__(self, folder: Location, entry: dict[str, Any], opened: dict[str, File] | None = None) -> None:
        """`entry` is what the manifest says of the file."""
        self.path = folder / os.path.basename(entry["file"])
        self.rows, self.ends, self.checksums = entry["rows"], entry["ends"], entry["checksums"]
        self.file = file_at(self.path, self.ends[-1], opened)

    def _read(self, number: int) -> pa.Buffer:
        return self.file.read(self.ends[number - 1] if number else 0, self.ends[number], self.checksums[number])

    def check(self) -> None:
        for number in range(len(self.ends)):
            self._read(number)

    def schema(self) -> pa.Schema:
        with parsing(self.path):
            return pa.ipc.open_file(_MAGIC + self._read(len(self.rows)).to_pybytes()).schema

    def batches(self) -> list[pa.RecordBatch]:
        """Those of a local file. Their values are left unread, and so unchecked."""
        assert isinstance(self.file, LocalFile)
        self._read(len(self.rows))  # Arrow trusts the footer.
        with parsing(self.path):
            reader = pa.ipc.open_file(self.file.content())
            batches = [reader.get_batch(i) for i in range(reader.num_record_batches)]
            for batch in batches:
                batch.validate()
        if [batch.num_rows for batch in batches] != self.rows:
            raise damaged(self.path)
        return batches


def spots_of(parts: Sequence[PartFile]) -> Array:
    """Where each block of these files lies."""
    spots = np.empty(sum(len(part.rows) for part in parts), _SPOT)
    spots["file"] = np.arange(len(parts)).repeat([len(part.rows) for part in parts])
    spots["rows"] = list(chain.from_iterable(part.rows for part in parts))
    spots["start"] = list(chain.from_iterable([0, *part.ends[:-2]] for part in parts))
    spots["end"] = list(chain.from_iterable(part.ends[:-1] for part in parts))
    checksums = "".join(chain.from_iterable(part.checksums[:-1] for part in parts))
    spots["checksum"] = np.frombuffer(bytes.fromhex(checksums), ">u8")
    return spots


class _Files(NamedTuple):
    """What the blocks of a folder share. It is small, since the pickle of every window has it."""

    files: Sequence[File]
    heads: Sequence[tuple[int, str]]  # the end and checksum of each file's first block, which has the schema too
    schema: pa.Schema
    has_dictionaries: bool  # which only those first blocks hold


class _Block:
    """One record batch, which is fetched once however many windows and columns want it."""

    __slots__ = ("__weakref__", "_coming", "_files", "_spot", "batch", "made")

    def __init__(self, files: _Files, spot: tuple[int, ...]) -> None:
        self._files, self._spot, self.batch = files, spot, None
        self.made: dict[Hashable, Any] = {}  # of the batch, by its readers: each window would make the same
        self._coming: tuple[int, Future[None]] | None = None  # with the process that began it

    def start(self) -> Future[None] | None:
        """Begin to fetch it, unless that is done or under way. A fetch that failed is begun anew."""
        if self.batch is not None:
            return None
        if self._coming is None or self._coming[0] != os.getpid() or self._coming[1].done():
            self._coming = os.getpid(), submit_request("values", partial(_read_if_wanted, weakref.ref(self)))
        return self._coming[1]

    def read(self) -> None:
        (number, rows, start, end, expected), (files, heads, schema, has_dictionaries) = self._spot, self._files
        content = files[number].read(start, end, f"{expected:016x}")
        with parsing(files[number].location):
            if start and not has_dictionaries:
                batch = pa.ipc.read_record_batch(content, schema)
            else:
                content = b"".join([files[number].read(0, *heads[number]), content]) if start else content
                *_, batch = pa.ipc.open_stream(content[len(_MAGIC) :])
            batch.validate()
        if batch.num_rows != rows:
            raise damaged(files[number].location)
        self.batch = batch


def _read_if_wanted(reference: "weakref.ref[_Block]") -> None:
    if (block := reference()) is not None and block.batch is None:
        block.read()


def _started(blocks: Sequence[_Block]) -> list[Future[None]]:
    return [task for block in blocks if (task := block.start())]


class BlockReader:
    """All the blocks of a folder. It holds those that were read; of remote ones, only the latest."""

    def __init__(self, files: _Files, spots: Array) -> None:
        self._files, self.spots, self.schema = files, spots, files.schema
        self.is_remote = not isinstance(files.files[0], LocalFile)
        self.held: dict[int, _Block] = {}
        self._alive: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()  # here or in any window
        self.expected: Sequence[_Block] = ()
        self._latest = -1

    @classmethod
    def of(cls, parts: Sequence[PartFile], schema: pa.Schema) -> Self:
        heads = [(part.ends[0], part.checksums[0]) for part in parts]
        has_dictionaries = any("dictionary<" in str(kind) for kind in schema.types)
        return cls(_Files([part.file for part in parts], heads, schema, has_dictionaries), spots_of(parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files, self.spots)

    @cached_property
    def block_starts(self) -> Ints:
        """The first row of each block, and last where they end."""
        return starts_of(self.spots["rows"])

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """The blocks that have `rows`, in order, and the rows as counted in just those blocks."""
        owners = np.searchsorted(self.block_starts, rows, side="right") - 1
        is_used = np.zeros(len(self.spots), bool)
        is_used[owners] = True
        numbers, shifts = np.flatnonzero(is_used), np.empty(len(self.spots), np.int64)
        shifts[numbers] = self.block_starts[numbers] - starts_of(self.spots["rows"][numbers])[:-1]
        return numbers, rows - shifts[owners]

    def window(self, numbers: Ints) -> "WindowReader":
        """A reader of just these blocks, which it counts from 0."""
        window = WindowReader(self._files, self.spots[numbers])
        window.held = dict(enumerate(self._shared(numbers.tolist())))
        return window

    def _shared(self, numbers: list[int]) -> list[_Block]:
        spots = zip(numbers, self.spots[numbers].tolist(), strict=True)
        return [self._alive.get(n) or self._alive.setdefault(n, _Block(self._files, spot)) for n, spot in spots]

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
        files = (self._files.files[number] for number in set(self.spots["file"][numbers].tolist()))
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
            for number in dict.fromkeys(spots["file"].tolist()):
                own, file = spots[spots["file"] == number], self._files.files[number]
                assert isinstance(file, LocalFile)
                file.request(own["start"], own["end"])
            for block in blocks:
                if block.batch is None:
                    block.read()
        return [block.batch for block in blocks]


class WindowReader(BlockReader):
    """The blocks of one window, which it holds for as long as it lives. Windows that live together share them."""

    def _blocks(self, numbers: list[int]) -> list[_Block]:
        if len(self.held) < len(self.spots):  # as in a worker process
            self.held = dict(enumerate(self._shared(list(range(len(self.spots))))))
        return [self.held[number] for number in numbers]

    def prefetch(self, rows: Ints, chosen: Ints) -> None:
        """Begin to fetch the blocks of `rows[chosen]`, in the order in which they are needed."""
        numbers = dict.fromkeys((np.searchsorted(self.block_starts, rows[chosen], side="right") - 1).tolist())
        self.expected = self._blocks(list(numbers))
        _started(self.expected)

    def _fetch(self, numbers: list[int], blocks: list[_Block]) -> list[Future[None]]:
        """A window is shuffled, so its first few batches need most of its blocks: one wait serves them all."""
        if any(block.batch is None for block in blocks):
            wait(_started(self.expected), return_when=FIRST_EXCEPTION)
        return _started(blocks)
