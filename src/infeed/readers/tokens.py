"""Files of bare token ids: Megatron's, whose index says where documents end, and flat ones, in which a token does."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.readers.input import File, Format, Reading, ReadOptions
from infeed.readers.records import BYTES_AT_ONCE, MAX_RECORD, Records, shifted, table_records
from infeed.store.dimensions import TOKENS
from infeed.store.token_files import Lengths, document_starts, token_file
from infeed.store.urls import Location, Url

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, and the number of document bounds
_MEGATRON_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_LLM_C, _LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024  # by the number that starts the header; its bytes
_MOST_ID = (1 << 31) - 1
_LARGE_ID = 1 << 22  # No vocabulary of text comes near this, and nearly every pair of uint16s exceeds it.
_HIGH_HALF, _ENOUGH = 16, 32  # Ids of uint32 have upper halves below that, which shows from so many halves on.
_FEW_IDS = 1024
_AT_ONCE = 1 << 22  # lengths
# Blocks grow with the file, so that many ranks can share out even a small one. Saved positions rest on these.
_BLOCKS, _LEAST_BLOCK, _MOST_BLOCK = 1024, 1 << 16, 1 << 20
_WRONG = "Check format= (--format) and separator= (--separator)."


class Blocks(NamedTuple):
    rows: Ints  # the documents in each
    tokens: Ints
    largest: int  # of all documents


@dataclass(frozen=True)
class TokenFile:
    """Its ids run from the byte `start` to its end."""

    path: Location
    dtype: np.dtype[Any]
    start: int = 0
    separator: int | None = None
    opens: bool = False  # whether that starts each document, and does not end it
    lengths: Lengths | None = None  # of the documents, if there is no separator

    @property
    def size(self) -> int:
        return int(self.path.stat().st_size)

    @property
    def _block(self) -> int:
        """A block has the documents that start in one such run of tokens."""
        return min(max(self.size // _BLOCKS, _LEAST_BLOCK), _MOST_BLOCK) // self.dtype.itemsize

    def listed_blocks(self) -> Blocks:
        """From the `lengths`, so that no token is read."""
        assert self.lengths is not None
        firsts, starts, total, latest, largest = [], [], 0, -1, 0
        for first in range(0, self.lengths.count, _AT_ONCE):
            lengths = self.lengths.between(first, min(self.lengths.count, first + _AT_ONCE))
            if lengths.min() < 0:
                raise _fault(
                    self.lengths.file.location, f"is damaged: sequence {first + lengths.argmin()} has a negative length"
                )
            bounds, largest = starts_of(lengths), max(largest, int(lengths.max()))
            multiples = np.arange(latest + 1, (total + bounds[-2]) // self._block + 1) * self._block
            cuts = np.unique(np.searchsorted(bounds, multiples - total))
            firsts.append(first + cuts)
            starts.append(total + bounds[cuts])
            latest, total = (total + int(bounds[-2])) // self._block, total + int(bounds[-1])
        if total * self.dtype.itemsize != self.size:
            told = f"describes {total * self.dtype.itemsize:,} bytes, but {self.path} has {self.size:,}"
            raise _fault(self.lengths.file.location, told)
        firsts.append(np.array([self.lengths.count]))
        return Blocks(np.diff(np.concatenate(firsts)), np.diff(np.concatenate([*starts, [total]])), largest)

    def blocks(self) -> Iterator[tuple[Array, Ints]]:
        """The tokens of each block, and the lengths of its documents."""
        with self.path.open("rb") as stored:
            stored.seek(self.start)
            if self.lengths is None:
                yield from self._separated(stored)
                return
            rows, tokens, _ = self.listed_blocks()
            for first, count, total in zip(starts_of(rows).tolist(), rows.tolist(), tokens.tolist(), strict=False):
                yield self._read(stored, total), self.lengths.between(first, first + count)

    def _read(self, stored: IO[bytes], count: int) -> Array:
        return np.frombuffer(stored.read(count * self.dtype.itemsize), self.dtype)

    def _separated(self, stored: IO[bytes]) -> Iterator[tuple[Array, Ints]]:
        assert self.separator is not None
        held, at, has_separator = np.zeros(0, self.dtype), 0, False
        while len(more := self._read(stored, max(len(held), 8 * self._block))):
            self.check_ids(more, at + len(held))
            held = np.append(held, more)
            starts = np.append(0, document_starts(held, self.separator, self.opens))
            cuts = np.flatnonzero(np.diff((at + starts) // self._block, prepend=-1))
            for first, end in zip(cuts.tolist(), cuts[1:].tolist(), strict=False):
                yield held[starts[first] : starts[end]], np.diff(starts[first : end + 1])
            has_separator |= len(starts) > 1 or self.separator in held[[0, -1]]
            held, at = held[starts[cuts[-1]] :], at + int(starts[cuts[-1]])
            if len(held) > MAX_RECORD:
                raise ValueError(
                    f"{self.path} has no {self.separator} in over {MAX_RECORD:,} tokens from {at:,} on. {_WRONG}"
                )
        if len(held) and not has_separator:
            raise ValueError(f"{self.path}, read as {self.dtype.name}, has no token {self.separator}. {_WRONG}")
        if len(held):
            yield held, np.diff(document_starts(held, self.separator, self.opens), prepend=0, append=len(held))

    def check_ids(self, ids: Array, at: int) -> None:
        """Refuse what cannot be ids. They start at the token `at`."""
        if int(ids.min(initial=0)) < 0 or int(ids.max(initial=0)) > _MOST_ID:
            odd = (ids < 0) | (ids.astype(float) > _MOST_ID)
            found = f"has {ids[odd.argmax()]:,} as token {at + odd.argmax():,}, which is no id"
            raise ValueError(f"{self.path}, read as {self.dtype.name}, {found}. It may be of another type. {_WRONG}")


def _fault(index: object, cause: str) -> ValueError:
    return ValueError(f"{index} {cause}. Fetch or write both files of the dataset again.")


def _halves(path: Location) -> list[Location]:
    """The `.idx` and the `.bin` file of a Megatron dataset, given either."""
    index, data = (
        next((one for one in (path.with_suffix(suffix), path.with_suffix(suffix.upper())) if one.exists()), None)
        for suffix in (".idx", ".bin")
    )
    if data is None:
        raise FileNotFoundError(f"{path} is half of a Megatron dataset, and {path.with_suffix('.bin')} is missing.")
    if index is None:
        raise FileNotFoundError(
            f"{data} has no {data.stem}.idx beside it. If it is of a Megatron dataset, fetch that file too. More "
            "likely it is a flat file of token ids, as nanoGPT writes. Then say their type and the token between "
            'documents: with GPT-2\'s, format="uint16", separator=50256.'
        )
    return [index, data]


def _megatron(file: File, holds_lengths: bool) -> TokenFile:
    """An example for each sequence. The index holds their lengths, then their byte offsets in the `.bin` file."""
    path, data = _halves(file.path)
    size = path.stat().st_size
    index = token_file(path, size, path.stamp() if isinstance(path, Url) else None)
    header = index.read(0, min(size, _MEGATRON_HEADER.size), None).to_pybytes().ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, count, bounds = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise _fault(file, "is not version 1 of Megatron's memory-mapped index")
    start = _MEGATRON_HEADER.size - 8 * (size == _MEGATRON_HEADER.size - 8 + 12 * count)  # fairseq's has no documents.
    if size < start + 12 * count + 8 * bounds * (start == _MEGATRON_HEADER.size):
        raise _fault(file, f"is cut off: it is too short for its {count:,} sequences")
    found = TokenFile(data, np.dtype(_MEGATRON_DTYPES[code]), lengths=Lengths(index, start, count, holds_lengths))
    _check_offsets(found)
    return found


def _check_offsets(file: TokenFile) -> None:
    """They are not used, as the sequences follow each other. Of a remote index, the first few show that."""
    lengths = file.lengths
    assert lengths is not None
    count, total = min(lengths.count, 64) if isinstance(file.path, Url) else lengths.count, 0
    for first in range(0, count, _AT_ONCE):
        at, some = lengths.start + 4 * lengths.count + 8 * first, min(_AT_ONCE, count - first)
        starts = total + starts_of(lengths.between(first, first + some)) * file.dtype.itemsize
        if (odd := np.frombuffer(lengths.file.read(at, at + 8 * some, None), "<i8") != starts[:-1]).any():
            raise _fault(
                lengths.file.location, f"is damaged: sequence {first + odd.argmax()} does not follow the one before"
            )
        total = int(starts[-1])


def _header(file: File, stored: IO[bytes]) -> tuple[np.dtype[Any], int] | None:
    """The dtype and the number of tokens, if a header says them. It is read to its end."""
    if (start := stored.read(12)).startswith(np.lib.format.MAGIC_PREFIX):
        stored.seek(0)
        try:
            is_first = np.lib.format.read_magic(stored) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(stored)
        except (ValueError, SyntaxError, OverflowError, TokenError) as error:
            raise ValueError(f"{file} has a damaged header ({error!s:.100}). Fetch or write it again.") from None
        if len(shape) != 1 or dtype.kind not in "iu" or not dtype.isnative:
            raise ValueError(
                f"{file} holds {dtype} of the shape {list(shape)}, and not one run of token ids. If each row is an "
                'example, pass numpy.load(path, mmap_mode="r") to load.'
            )
        return dtype, shape[0]
    magic, _, count = struct.unpack("<3I", start.ljust(12, b"\0"))
    stored.seek(_LLM_C_HEADER if magic in _LLM_C else 0)
    return (np.dtype(_LLM_C[magic]), count) if magic in _LLM_C else None


def _flat(file: File, separator: int | None) -> TokenFile:
    if separator is None or file.compression:
        remedy = "Unpack it." if file.compression else "Pass separator= (--separator): with GPT-2's tokens, 50256."
        raise ValueError(f"{file} must be plain ids with a token between documents. {remedy}")
    size, given = file.path.stat().st_size, None if file.format == "tokens" else np.dtype(file.format)
    with file.path.open("rb") as stored:
        header, start = _header(file, stored), stored.tell()
        if (dtype := header[0] if header else given) is None:
            raise ValueError(f'{file} does not say the type of its ids. Pass format="uint16" or "uint32" (--format).')
        if given not in (None, dtype):
            raise ValueError(f"{file} says that its ids are {dtype.name}, and not {file.format}. Leave out format=.")
        if (size - start) % dtype.itemsize or (header and header[1] * dtype.itemsize != size - start):
            raise ValueError(f"{file} is cut off, or its {size - start:,} bytes are not of {dtype.name}. {_WRONG}")
        if separator > np.iinfo(dtype).max:
            raise ValueError(f"{file}, read as {dtype.name}, cannot have the token {separator}. {_WRONG}")
        first = np.frombuffer(stored.read(BYTES_AT_ONCE), dtype)
        stored.seek(max(start, size - BYTES_AT_ONCE))
        last = np.frombuffer(stored.read(), dtype)
    found = TokenFile(file.path, dtype, start, separator, separator in first[:1])
    found.check_ids(first, 0)
    if not header:
        _check_type(file, first, separator)
    for ids in (first, last[::-1]) if len(first) and separator not in (first[0], last[-1]) else ():
        _check_no_other_separator(file, ids, separator)
    return found


def _check_type(file: File, ids: Array, separator: int) -> None:
    """Refuse a file whose first `ids` are of the other type."""
    if ids.itemsize == 2:
        low, high = ids[::2], ids[1::2]
        if len(ids) >= _ENOUGH and high.min() == 0 and (not high.any() or high.max() < _HIGH_HALF <= low.max()):
            raise ValueError(f'{file} seems to be of uint32: every other number is 0 or near it. Pass format="uint32".')
    elif len(large := ids[ids > _LARGE_ID]):  # Among pairs, half the separators are a lower half, and few are whole.
        halves, is_whole = np.count_nonzero(large.astype(np.uint16) == separator & 0xFFFF), ids == separator
        if 4 * halves >= np.count_nonzero(np.diff(is_whole, prepend=False) & is_whole):
            raise ValueError(
                f"{file}, read as uint32, has numbers such as {large[0]:,}, and hardly the token {separator}. It seems "
                f"to be of uint16. {_WRONG}"
            )


def _check_no_other_separator(file: File, ids: Array, separator: int) -> None:
    """A shard may be cut anywhere. But an end token is mostly the last of its vocabulary, and so is known at an end."""
    others = np.flatnonzero(ids == ids[0])[1:-1]
    beside = ids[others - 1] == separator  # as a start token is. In a small vocabulary, any token may be by chance.
    if len(others) and ids[0] == ids.max() != ids[1] and not (beside.all() if ids[0] > _FEW_IDS else beside.any()):
        raise ValueError(
            f"{file} starts or ends with the token {ids[0]}, which seems to be its separator, "
            f"and not with {separator}. {_WRONG}"
        )


def open_tokens(file: File, options: ReadOptions, holds_lengths: bool = True) -> TokenFile:
    """Reads what the file says of itself, and no more than a little of its tokens."""
    return _flat(file, options.separator) if file.format != "megatron" else _megatron(file, holds_lengths)


def _read_tokens(file: File, reading: Reading) -> Iterator[Records]:
    found, first = open_tokens(file, reading.options), 0
    for tokens, lengths in found.blocks():
        table = pa.table({TOKENS: pa.LargeListArray.from_arrays(starts_of(lengths), tokens)})
        yield from table_records(table, None, shifted(file.row, first))
        first += len(lengths)


MEGATRON = Format((".idx", ".bin"), _read_tokens, parts=_halves)
FLAT = Format((), _read_tokens)
