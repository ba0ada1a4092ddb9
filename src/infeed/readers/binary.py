"""Parquet and Arrow files."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infeed.arrays.paging import mapped
from infeed.arrays.runs import starts_of
from infeed.readers.input import DAMAGE, File, Format, Reading, ReadOptions, Span
from infeed.readers.records import (
    BYTES_AT_ONCE,
    ROWS_AT_ONCE,
    Records,
    choose_names,
    fields_for,
    shifted,
    table_records,
)
from infeed.store.errors import StoreError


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


@contextmanager
def _parquet(file: File) -> Iterator[pq.ParquetFile]:
    """A span is read where it lies, a group of rows at a time."""
    with _naming_damage(file), ExitStack() as stack:
        stored = file.open()[0] if file.span else pa.OSFile(os.fsencode(stack.enter_context(_uncompressed(file))))
        buffering = {"pre_buffer": True} if file.span else {"buffer_size": BYTES_AT_ONCE, "pre_buffer": False}
        yield pq.ParquetFile(stack.enter_context(stored), page_checksum_verification=True, **buffering)


def _row_groups(file: File, size: int) -> list[Span]:
    if file.compression:
        return []
    with _parquet(replace(file, span=Span(0, 0, 0))) as reader:
        groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
    starts, rows = (
        starts_of(np.array([getattr(one, name) for one in groups])) for name in ("total_byte_size", "num_rows")
    )
    firsts = np.flatnonzero(np.diff(starts[:-1] // size, prepend=-1)).tolist()
    return [Span(first, end, int(rows[first])) for first, end in pairwise([*firsts, len(groups)])]


def _read_parquet(file: File, reading: Reading) -> Iterator[Records]:
    columns = reading.options.columns
    columns = columns and {new: old for new, old in columns.items() if old not in file.partition}
    with _parquet(file) as reader:
        metadata, (start, end, first) = reader.metadata, file.span or (0, reader.num_row_groups, 0)
        names = fields_for(reader.schema_arrow.names, columns, file.row)
        # pandas saves the index of a filtered frame as a column, which is no part of the examples.
        wanted = [name for name in names if columns or not name.startswith("__index_level_")]
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        rows = max(1, min(ROWS_AT_ONCE, BYTES_AT_ONCE * metadata.num_rows // max(1, size)))
        for batch in reader.iter_batches(rows, range(start, end), wanted, use_threads=False):
            yield from _records(batch, file, first, (first + batch.num_rows) / metadata.num_rows)
            first += batch.num_rows


def _records(batch: pa.RecordBatch, file: File, first: int, done: float) -> Iterator[Records]:
    choose_names(batch.schema.names, None, file.row)  # It refuses two columns of one name.
    batch.validate(full=True)
    return (replace(some, done=done) for some in table_records(pa.table(batch), None, shifted(file.row, first)))


ARROW = Format((".arrow", ".arrows", ".feather", ".ipc"), _read_arrow, _open_arrow)
PARQUET = Format((".parquet", ".pq", ".parq"), _read_parquet, spans=_row_groups)
