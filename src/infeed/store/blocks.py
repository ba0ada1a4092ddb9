"""The blocks of prepared data: the record batches of its part files. Each is read and checked when first needed."""

import os
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.checksums import checksum
from infeed.store.errors import damaged, parsing
from infeed.store.planes import as_text, from_text
from infeed.store.ranges import File, LocalFile, file_at, submit_request, whole_content
from infeed.store.token_files import Lengths, Tokens
from infeed.store.urls import Location

_SPOT = np.dtype([("file", "i4"), ("rows", "i4"), ("first", "i8"), ("start", "i8"), ("end", "i8"), ("checksum", "u8")])
_MAGIC = b"ARROW1\0\0"  # before an Arrow file's first message
_AHEAD, _MOST_HELD = 32, 256  # remote blocks, when nobody says which will be read


def part_entry(name: str, rows: Sequence[int], ends: Sequence[int], content: pa.Buffer) -> dict[str, Any]:
    """For the manifest, of an Arrow file whose blocks have these `rows` and `ends`."""
    bounds = [0, *ends, content.size]
    checksums = [int(checksum(content[start:end]), 16) for start, end in pairwise(bounds)]
    entry = {"file": name, "size": content.size, "rows": as_text(rows), "bytes": as_text(np.diff(bounds))}
    return entry | {"checksums": as_text(checksums)}


def _hex(number: int) -> str | None:
    return f"{number:016x}" if number else None


class PartFile:
    """A file in ranges, which are its blocks. In Arrow's, the first has the schema too, and the footer follows."""

    def __init__(self, folder: Location, entry: dict[str, Any], opened: dict[str, File] | None = None) -> None:
        """`entry` is what the manifest says of the file. One of bare tokens must be among the `opened`."""
        self.rows, self._size = from_text(entry["rows"]), entry["size"]
        self.tokens: Tokens | None = None
        self.bounds = starts_of(from_text(entry["bytes"]))
        self.checksums = from_text(entry["checksums"], np.uint64)  # 0 where there is none
        if (tokens := entry.get("tokens")) and opened:
            self.file, index = opened[entry["file"]], tokens.get("index")
            lengths = index and Lengths(opened[index["file"]], index["start"], int(self.rows.sum()), index["is_held"])
            self.tokens, self.bounds = Tokens(tokens, lengths), self.bounds + tokens["start"]
        else:
            self.file = file_at(folder / os.path.basename(entry["file"]), self._size, opened)

    def _read(self, number: int) -> pa.Buffer:
        return self.file.read(int(self.bounds[number]), int(self.bounds[number + 1]), _hex(int(self.checksums[number])))

    def content(self) -> pa.Buffer:
        """All of it, checked."""
        content = whole_content(self.file.location, self._size)
        for (start, end), expected in zip(pairwise(self.bounds.tolist()), self.checksums.tolist(), strict=True):
            if checksum(content[start:end]) != _hex(expected):
                raise damaged(self.file.location)
        return content

    def check(self) -> None:
        """As `content`, of a local file that is in use."""
        for number in range(len(self.checksums)):
            self._read(number)

    def schema(self) -> pa.Schema:
        with parsing(self.file.location):
            return pa.ipc.open_file(_MAGIC + self._read(len(self.rows)).to_pybytes()).schema

    def batches(self) -> list[pa.RecordBatch]:
        """The values of a local file are left unread, and so unchecked."""
        if isinstance(self.file, LocalFile):
            self._read(len(self.rows))  # Arrow trusts the footer.
        with parsing(self.file.location):
            reader = pa.ipc.open_file(self.file.content() if isinstance(self.file, LocalFile) else self.content())
            batches = [reader.get_batch(i) for i in range(reader.num_record_batches)]
            for batch in batches:
                batch.validate()
        if [batch.num_rows for batch in batches] != self.rows.tolist():
            raise damaged(self.file.location)
        return batches


def spots_of(parts: Sequence[PartFile]) -> Array:
    """Where each block of these files lies."""
    spots, at = np.empty(sum(len(part.rows) for part in parts), _SPOT), 0
    for number, part in enumerate(parts):
        own, at = spots[at : at + (count := len(part.rows))], at + count
        own["file"], own["rows"], own["first"], own["checksum"] = (
            number,
            part.rows,
            starts_of(part.rows)[:-1],
            part.checksums[:count],
        )
        own["start"], own["end"] = part.bounds[:count], part.bounds[1 : count + 1]
    return spots


class _Files(NamedTuple):
    """What the blocks of a folder share. It is small, since the pickle of every window has it."""

    files: Sequence[File]
    heads: Sequence[tuple[int, str | None]]  # the end and checksum of each one's first block, which has the schema too
    tokens: Sequence[Tokens | None]  # for each that is no Arrow file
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
        number, rows, first, start, end, expected = self._spot
        files, heads, tokens, schema, has_dictionaries = self._files
        content = files[number].read(start, end, _hex(expected))
        with parsing(files[number].location):
            if bare := tokens[number]:
                batch = bare.batch(content, first, rows, schema)
            elif start and not has_dictionaries:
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
        heads = [(int(part.bounds[1]), _hex(int(part.checksums[0]))) for part in parts]
        has_dictionaries = any("dictionary<" in str(kind) for kind in schema.types)
        return cls(
            _Files([part.file for part in parts], heads, [part.tokens for part in parts], schema, has_dictionaries),
            spots_of(parts),
        )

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
                if own["checksum"].any() or isinstance(self, WindowReader):  # Else only a few examples may be wanted.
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
