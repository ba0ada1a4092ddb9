"""Parquet, Arrow and Megatron files."""

import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infeed.arrays.paging import mapped
from infeed.arrays.runs import starts_of
from infeed.errors import Place
from infeed.readers.blocks import BLOCK_BYTES, BLOCK_ROWS, RecordBlock, arrow_blocks, shifted
from infeed.readers.find import DAMAGE, AnyPath, File, tokens_file
from infeed.readers.names import choose_names
from infeed.readers.remote import Unreadable
from infeed.store.dimensions import TOKENS

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document bounds
_MEGATRON_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


def row_of(file: File) -> Place:
    name = str(file)
    return lambda index: f"{name}, row {index}"


@contextmanager
def _copied(stream: Any) -> Iterator[Path]:
    with stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield Path(copy.name)


def _mapped(path: AnyPath) -> pa.Buffer:
    if not isinstance(path, Path):
        with _copied(path.open()) as copy:
            return mapped(copy)
    return mapped(path)


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, Unreadable):
        raise
    except (pa.ArrowException, UnicodeDecodeError, *DAMAGE) as error:
        raise ValueError(
            f"{file} is cut off, damaged or not {file.format.title()} ({str(error).strip():.200}). Fetch or write it "
            "again."
        ) from None


@contextmanager
def _uncompressed(file: File) -> Iterator[Path]:
    """A local file with its content."""
    plain = not file.compression
    if not plain:
        with file.path.open("rb") as stored:
            plain = stored.read(4) == b"PAR1"  # "x.parquet.gzip" names the codec inside
    if plain and isinstance(file.path, Path):
        yield file.path
        return
    with _copied(file.path.open("rb") if plain else file.open()[1]) as copy:
        yield copy


def _batches(content: pa.Buffer) -> Iterator[pa.RecordBatch]:
    """The record batches of Arrow's file format or its stream format, checked so that reading them is safe."""
    batches: Any
    if content[:6].to_pybytes() == b"ARROW1":
        reader = pa.ipc.open_file(content)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(content)
    for batch in batches:
        batch.validate()
        for column in batch.columns:  # To check strings in full would read them all, and our kernels check them.
            column.validate(full=column.type not in (pa.string(), pa.large_string()))
        yield batch


def open_in_place(file: File) -> pa.Table | None:
    """The file as a table over its own bytes, or None if it must be converted first."""
    if not isinstance(file.path, Path):
        return None
    if file.format == "megatron":
        return _megatron(file)
    if file.format != "arrow" or file.compression:
        return None
    with _reading(file):
        content, batches = _mapped(file.path), []
        for batch in _batches(content):
            buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer and buffer.size > 64]
            if any(not 0 <= buffer.address - content.address < content.size for buffer in buffers):
                return None  # It is compressed inside.
            batches.append(batch)
        return pa.Table.from_batches(batches) if batches else pa.table({})


def read_binary(file: File, columns: Mapping[str, str] | None) -> Iterator[RecordBlock]:
    if file.format == "megatron":
        yield from arrow_blocks(_megatron(file), None, row_of(file))
        return
    with _reading(file), _uncompressed(file) as path:
        first = 0
        for batch, done in _parquet(file, path, columns) if file.format == "parquet" else _arrow(path):
            choose_names(batch.schema.names, columns, row_of(file))
            batch.validate(full=True)
            for block in arrow_blocks(pa.table(batch), None, shifted(row_of(file), first)):
                yield replace(block, done=done)
            first += batch.num_rows


def _arrow(path: Path) -> Iterator[tuple[pa.RecordBatch, float]]:
    content, read = _mapped(path), 0
    for batch in _batches(content):
        read += batch.nbytes
        yield batch, min(1.0, read / content.size)


def _parquet(file: File, path: Path, columns: Mapping[str, str] | None) -> Iterator[tuple[pa.RecordBatch, float]]:
    options = {"buffer_size": BLOCK_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with pa.OSFile(os.fsencode(path)) as stored, pq.ParquetFile(stored, **options) as reader:
        metadata, read = reader.metadata, 0
        names = choose_names(reader.schema_arrow.names, columns, row_of(file)).values()
        # pandas saves the index of a filtered frame as a column, which is no part of the examples.
        wanted = [name for name in dict.fromkeys(names) if columns or not name.startswith("__index_level_")]
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        rows = max(1, min(BLOCK_ROWS, BLOCK_BYTES * metadata.num_rows // max(1, size)))
        for batch in reader.iter_batches(rows, columns=wanted, use_threads=False):
            read += batch.num_rows
            yield batch, read / metadata.num_rows


def _megatron(file: File) -> pa.Table:
    """An example for each sequence. The index holds their lengths, then their byte offsets in the `.bin` file."""

    def fault(cause: str) -> ValueError:
        return ValueError(f"{file} {cause}. Fetch or write both files of the dataset again.")

    index, tokens = _mapped(file.path), _mapped(tokens_file(file))
    header = index[: _MEGATRON_HEADER.size].to_pybytes().ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, count, bounds = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise fault("is not version 1 of Megatron's memory-mapped index")
    if index.size < _MEGATRON_HEADER.size + 12 * count + 8 * bounds:
        raise fault(f"is cut off: it is too short for its {count:,} sequences")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = np.frombuffer(index, "<i4", count, _MEGATRON_HEADER.size)
    pointers = np.frombuffer(index, "<i8", count, _MEGATRON_HEADER.size + 4 * count)
    starts = starts_of(lengths)
    if (odd := (lengths < 0) | (pointers != starts[:-1] * dtype.itemsize)).any():
        raise fault(f"is damaged: sequence {odd.argmax()} has a negative length, or does not follow the one before")
    if starts[-1] * dtype.itemsize != tokens.size:
        raise fault(f"describes {starts[-1] * dtype.itemsize:,} bytes, but {tokens_file(file)} has {tokens.size:,}")
    values = pa.Array.from_buffers(pa.from_numpy_dtype(dtype), starts[-1], [None, tokens])
    return pa.table({TOKENS: pa.LargeListArray.from_arrays(starts, values)})
