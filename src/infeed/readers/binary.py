"""Parquet, Arrow and Megatron files."""

import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infeed.arrays.paging import mapped
from infeed.arrays.runs import starts_of
from infeed.readers.input import DAMAGE, File, Format, Reading, ReadOptions
from infeed.readers.records import (
    BYTES_AT_ONCE,
    ROWS_AT_ONCE,
    Records,
    choose_names,
    fields_for,
    shifted,
    table_records,
)
from infeed.store.dimensions import TOKENS
from infeed.store.errors import StoreError
from infeed.store.urls import Location

_MEGATRON_HEADER = struct.Struct("<9sQBQ")  # magic, version, dtype, sequences; then the number of document bounds
_MEGATRON_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


@contextmanager
def _naming_damage(file: File) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, StoreError):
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
    with file.path.open("rb") if plain else file.open()[1] as stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield Path(copy.name)


def _mapped(file: File) -> pa.Buffer:
    with _uncompressed(file) as path:
        return mapped(path)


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


def _open_arrow(file: File, options: ReadOptions) -> pa.Table | None:
    if options.skips or file.compression or not isinstance(file.path, Path):
        return None
    with _naming_damage(file):
        content, batches = file.mapped(file.path), []
        for batch in _batches(content):
            buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer and buffer.size > 64]
            if any(not 0 <= buffer.address - content.address < content.size for buffer in buffers):
                return None  # It is compressed inside.
            batches.append(batch)
        return pa.Table.from_batches(batches) if batches else pa.table({})


def _read_arrow(file: File, _: Reading) -> Iterator[Records]:
    with _naming_damage(file):
        content, first, read = _mapped(file), 0, 0
        for batch in _batches(content):
            read += batch.nbytes
            yield from _records(batch, file, first, min(1.0, read / content.size))
            first += batch.num_rows


def _read_parquet(file: File, reading: Reading) -> Iterator[Records]:
    columns = reading.options.columns
    columns = columns and {new: old for new, old in columns.items() if old not in file.partition}
    with _naming_damage(file), _uncompressed(file) as path, pa.OSFile(os.fsencode(path)) as stored:
        reader = pq.ParquetFile(stored, buffer_size=BYTES_AT_ONCE, pre_buffer=False, page_checksum_verification=True)
        metadata, first = reader.metadata, 0
        names = fields_for(reader.schema_arrow.names, columns, file.row)
        # pandas saves the index of a filtered frame as a column, which is no part of the examples.
        wanted = [name for name in names if columns or not name.startswith("__index_level_")]
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        rows = max(1, min(ROWS_AT_ONCE, BYTES_AT_ONCE * metadata.num_rows // max(1, size)))
        for batch in reader.iter_batches(rows, columns=wanted, use_threads=False):
            yield from _records(batch, file, first, (first + batch.num_rows) / metadata.num_rows)
            first += batch.num_rows


def _records(batch: pa.RecordBatch, file: File, first: int, done: float) -> Iterator[Records]:
    choose_names(batch.schema.names, None, file.row)  # It refuses two columns of one name.
    batch.validate(full=True)
    return (replace(some, done=done) for some in table_records(pa.table(batch), None, shifted(file.row, first)))


ARROW = Format((".arrow", ".arrows", ".feather", ".ipc"), _read_arrow, _open_arrow)
PARQUET = Format((".parquet", ".pq", ".parq"), _read_parquet)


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
            "likely it is a flat file of token ids, as nanoGPT writes, which says neither their type nor where "
            'documents end. Cut it at its end token: with GPT-2\'s, ids = np.memmap(path, np.uint16, "r"), then '
            "infeed.load(np.split(ids, np.flatnonzero(ids[:-1] == 50256) + 1))."
        )
    return [index, data]


def _megatron(file: File, data: Location, index: pa.Buffer, tokens: pa.Buffer) -> pa.Table:
    """An example for each sequence. The index holds their lengths, then their byte offsets in the `.bin` file."""

    def fault(cause: str) -> ValueError:
        return ValueError(f"{file} {cause}. Fetch or write both files of the dataset again.")

    header = index[: _MEGATRON_HEADER.size].to_pybytes().ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, count = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise fault("is not version 1 of Megatron's memory-mapped index")
    if index.size != (first := _MEGATRON_HEADER.size) + 12 * count:  # Else it is fairseq's, which has no documents.
        bounds, first = int.from_bytes(index[first : first + 8].to_pybytes(), "little"), first + 8
        if index.size < first + 12 * count + 8 * bounds:
            raise fault(f"is cut off: it is too short for its {count:,} sequences")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = np.frombuffer(index, "<i4", count, first)
    pointers = np.frombuffer(index, "<i8", count, first + 4 * count)
    starts = starts_of(lengths)
    if (odd := (lengths < 0) | (pointers != starts[:-1] * dtype.itemsize)).any():
        raise fault(f"is damaged: sequence {odd.argmax()} has a negative length, or does not follow the one before")
    if starts[-1] * dtype.itemsize != tokens.size:
        raise fault(f"describes {starts[-1] * dtype.itemsize:,} bytes, but {data} has {tokens.size:,}")
    values = pa.Array.from_buffers(pa.from_numpy_dtype(dtype), starts[-1], [None, tokens])
    return pa.table({TOKENS: pa.LargeListArray.from_arrays(starts, values)})


def _read_megatron(file: File, _: Reading) -> Iterator[Records]:
    data = _halves(file.path)[1]
    return table_records(_megatron(file, data, _mapped(file), _mapped(replace(file, path=data))), None, file.row)


def _open_megatron(file: File, _: ReadOptions) -> pa.Table | None:
    if not isinstance(file.path, Path):
        return None
    index, data = list(file.maps) or _halves(file.path)  # A worker's copy needs their names no more.
    return _megatron(file, data, file.mapped(index), file.mapped(data))


MEGATRON = Format((".idx", ".bin"), _read_megatron, _open_megatron, _halves)
