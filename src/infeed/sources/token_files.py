"""Files of bare tokens as prepared data that leaves them where they lie.

Megatron's have an index of their own, and open as they are. A flat file is scanned for its documents, into an index
in the cache or in the folder of `prepare(copy=False)`.
"""

import base64
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.parallel.ordered import Map
from infeed.readers.copies import check_not_copy
from infeed.readers.formats import FORMATS, Files
from infeed.readers.input import File, Input, ReadOptions
from infeed.readers.reporting import ProgressLine, no_examples
from infeed.readers.tars import stamp_of
from infeed.readers.tokens import FLAT, MEGATRON, TokenFile, open_tokens
from infeed.sources.options import Options
from infeed.store import ranges
from infeed.store.cache import MANIFEST, Version, use_entry
from infeed.store.checksums import checksum
from infeed.store.describing import Described, merged, token_index, token_keys
from infeed.store.dimensions import TOKENS
from infeed.store.fingerprint import derived
from infeed.store.index import check_index
from infeed.store.manifest import VERSION, Json, Planning, read_manifest, sealed
from infeed.store.planes import as_text, from_text
from infeed.store.prepared import Folder
from infeed.store.table import Summary
from infeed.store.token_files import spots_checksum, token_file
from infeed.store.urls import Location, Url
from infeed.store.writer import Target, complete, is_sound, journal_name, read_journal, write_journal, write_whole
from infeed.text.records import text_info


def token_files_of(found: Input, options: Options) -> list[File] | None:
    """Its files, if they are all of bare tokens, all on a disk or all in stores, and nothing is to be changed."""
    text, files = options.text, found.files if type(found) is Files else []
    if options.read.skips or (text and (text.tokenize or text.eos)) or len({type(file.path) for file in files}) != 1:
        return None
    return files if all(FORMATS[file.format] in (FLAT, MEGATRON) and not file.partition for file in files) else None


def _name(path: Location) -> str:
    return str(path.absolute())


def _record(found: TokenFile, rows: Ints, tokens: Ints, checksums: Sequence[int], largest: int) -> Json:
    """What is known of a file: its `part` of the manifest, a digest of its `content`, and its summary."""
    how: Json = {"dtype": found.dtype.name, "start": found.start, "separator": found.separator, "opens": found.opens}
    if lengths := found.lengths:
        index = lengths.file.location
        how["index"] = {"file": _name(index), "size": index.stat().st_size, "start": lengths.start}
        how["index"]["is_held"] = lengths.is_held
        spots = spots_checksum(token_file(found.path, found.size), 0, found.size)
        content = derived(checksum(lengths.between(0, lengths.count)), spots)
    else:
        content = derived(np.array(checksums, np.uint64).view(np.int64), rows)
    blocks = {"rows": as_text(rows), "bytes": as_text(tokens * found.dtype.itemsize), "checksums": as_text(checksums)}
    part = {"file": _name(found.path), "size": found.size, **blocks, "tokens": how}
    return {"part": part, "content": content, "total": int(tokens.sum()), "largest": largest}


def _scan(file: File, options: ReadOptions, index: Location) -> Json:
    """Read all of the file, write its `index`, and return its record."""
    found, checksums, lengths = open_tokens(file, options, holds_lengths=False), [], []
    with ProgressLine(f"Indexing {file}", "blocks") as progress:
        read = 0
        for tokens, own in found.blocks():
            checksums.append(int(checksum(tokens), 16))
            lengths.append(own.astype(np.int32))
            progress.update(len(lengths), (read := read + tokens.nbytes) / max(1, found.size))
    rows, totals = np.array(list(map(len, lengths)), np.int64), np.array([one.sum() for one in lengths], np.int64)
    record = _record(found, rows, totals, checksums, max((int(one.max()) for one in lengths), default=0))
    spots = np.array(list(zip(rows, checksums, strict=True)), [("rows", "i8"), ("checksum", "u8")])
    entry, content = token_index(np.concatenate([np.zeros(0, np.int32), *lengths]), spots)
    write_whole(index, content)
    return record | {"index": {"file": index.name} | entry}


def _manifest_of(found: Input, files: list[File], records: list[Json], options: Options, key: str) -> Json:
    firsts: dict[str, File] = {}
    for file, record in zip(files, records, strict=True):
        if file.is_found and record["total"]:
            check_not_copy(firsts.setdefault(record["content"], file), file)
    if not (records := [record for record in records if len(from_text(record["part"]["rows"]))]):
        raise no_examples(found.name)
    dtype = np.result_type(*(record["part"]["tokens"]["dtype"] for record in records))
    summaries = (Summary(np.array([one["total"]]), np.array([one["largest"]])) for one in records)
    each = [
        Described(token_keys(dtype.name, record["content"], summary), record["index"])
        for record, summary in zip(records, summaries, strict=True)
    ]
    described = merged(each)
    assert described is not None
    schema = pa.schema({TOKENS: pa.list_(pa.from_numpy_dtype(dtype))})
    return described[0] | {
        "version": VERSION,
        "key": key,
        "examples": sum(int(from_text(record["part"]["rows"]).sum()) for record in records),
        "source": found.name,
        "text": options.text and asdict(text_info(options.text)),
        "input_fingerprint": described[0]["binding"]["fingerprint"],
        "warnings": [],
        "planning": asdict(Planning()),
        "schema": base64.b64encode(schema.serialize()).decode(),
        "parts": [record["part"] for record in records],
        "indexes": described[1],
    }


def _listed(file: File, options: ReadOptions, opened: dict[str, ranges.File]) -> Json:
    """The record of a Megatron dataset, of which no tokens are read."""
    found = open_tokens(file, options)
    assert found.lengths is not None
    rows, tokens, largest = found.listed_blocks()
    opened[_name(found.lengths.file.location)] = found.lengths.file
    stamp = found.path.stamp() if isinstance(found.path, Url) else None
    opened[_name(found.path)] = token_file(found.path, found.size, stamp)
    return _record(found, rows, tokens, [0] * len(rows), largest) | {"index": {"totals": as_text(tokens)}}


def _stamp(file: File) -> str:
    """Little is read for it. A change that it misses shows in the checksum of a block."""
    if isinstance(path := file.path, Path) or path.has_stamp:
        return stamp_of(file)
    return ascii([size := path.stat().st_size, path.modified, spots_checksum(token_file(path, size), 0, size)])


def _scanned(file: File, options: ReadOptions, opened: dict[str, ranges.File]) -> Json:
    """The record of a flat file, from the cache."""
    version, record = Version(f"the documents of {_name(file.path)}", _stamp(file)), dict[str, Json]()

    def build(folder: Path) -> None:
        scanned = _scan(file, options, folder / "index.bin")
        examples = int(from_text(scanned["part"]["rows"]).sum())
        write_whole(
            folder / MANIFEST, sealed(scanned | {"version": VERSION, "source": str(file), "examples": examples})
        )

    def read(folder: Path) -> ranges.File:
        record.update(read_manifest(folder / MANIFEST))
        check_index(folder, entry := record["index"])
        return ranges.file_at(folder / entry["file"], entry["size"])

    index = use_entry(derived(VERSION, *version, file.format, options.separator), version, build, read)
    opened[name := _name(index.location)] = index
    opened[record["part"]["file"]] = token_file(file.path, record["part"]["size"])
    return record | {"index": record["index"] | {"file": name}}


def open_token_files(found: Input, files: list[File], options: Options) -> Folder:
    """A folder that is on no file."""
    opened: dict[str, ranges.File] = {}
    records = [(_listed if file.format == "megatron" else _scanned)(file, options.read, opened) for file in files]
    return Folder(files[0].path.parent, _manifest_of(found, files, records, options, ""), opened)


def index_token_files(found: Input, files: list[File], options: Options, key: str, target: Target, each: Map) -> Json:
    """Write a folder that has only their indexes, and return its manifest. It follows a call of `found.digest`."""
    assert isinstance(found, Files)
    pairs = zip(files, found.digests, strict=True)
    target, tasks = target.with_tasks(f"index of {_name(file.path)} {digest}" for file, digest in pairs)
    records = list(each(partial(_indexed, target, options.read), list(zip(files, tasks, strict=True))))
    manifest = _manifest_of(found, files, records, options, key)
    complete(target.folder, manifest, [journal_name(*task) for task in tasks])
    return manifest


def _indexed(target: Target, options: ReadOptions, file_and_task: tuple[File, tuple[int, str]]) -> Json:
    file, (number, key) = file_and_task
    record = read_journal(journal := target.folder / journal_name(number, key))
    if not (record and is_sound(target.folder, record["index"])):
        write_journal(journal, record := _scan(file, options, target.free(f"shard-{number:05}", ".index")))
    return record
