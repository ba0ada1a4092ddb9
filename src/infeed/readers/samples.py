"""The members of a tar file as WebDataset's samples: `cats/7.jpg` and `cats/7.seg.png` make the sample `cats/7`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

from infeed.readers.archives import MAX_MEMBER, Address, Archive
from infeed.readers.blocks import BLOCK_BYTES, BLOCK_ROWS, MAX_RECORD, TOO_DEEP, TOO_LONG, RecordBlock
from infeed.readers.findings import SKIP_HINT, Findings
from infeed.readers.input import ReadOptions
from infeed.store.table import Record

KEY = "__key__"

_TEXTS = ("txt", "text", "transcript")
_LABELS = ("cls", "cls2")
_METADATA = (*_TEXTS, *_LABELS, "json")
# WebDataset's notes on a whole shard; hidden files, such as macOS adds.
_NOT_DATA = re.compile(r"^__[^/]*__($|/)|(^|/)\.[^/]*$")


class _Member(NamedTuple):
    offset: int
    size: int
    content: bytes | None  # of metadata


class _Sample(NamedTuple):
    key: str
    members: dict[str, _Member]  # by extension


def _kind(extension: str) -> str:
    return extension.rpartition(".")[2]


def _runs(archive: Archive, stored: IO[bytes], notes: Findings) -> list[_Sample]:
    """Of neighbours with one key. Metadata is read on the way, so that a store is asked for nothing twice."""
    runs: list[_Sample] = []
    for member in archive.members(stored):
        if member.isdir() or _NOT_DATA.search(member.name):
            continue
        folder, slash, name = member.name.rpartition("/")
        stem, dot, extension = name.partition(".")
        key, extension, where = folder + slash + stem, extension.lower(), f"{member.name!r} in {archive.name}"
        if not member.isreg():
            notes.remark("links", f"Leaving out links and other members that are no files, such as {where}.")
            continue
        if not dot:
            notes.remark("bare", f"Leaving out members without an extension, such as {where}.")
            continue
        if member.issparse() or member.size > MAX_MEMBER:
            raise ValueError(f"{where} is sparse, or has over {MAX_MEMBER:,} bytes. Pack it plainly, or in parts.")
        if not runs or runs[-1].key != key:
            runs.append(_Sample(key, {}))
        if extension in runs[-1].members:
            raise ValueError(f"{where} is the second {extension!r} of its sample. Remove or rename one.")
        content = None
        if _kind(extension) in _METADATA and member.size <= MAX_RECORD:
            stored.seek(member.offset_data)
            content = stored.read(member.size)
        runs[-1].members[extension] = _Member(member.offset_data, member.size, content)
    return runs


def _gathered(runs: list[_Sample]) -> list[_Sample]:
    """`tar` packs a folder in any order, so a run completes the last of its key if they share no extension."""
    samples, latest = [], dict[str, _Sample]()
    for run in runs:
        if (earlier := latest.get(run.key)) and earlier.members.keys().isdisjoint(run.members):
            earlier.members.update(run.members)
        else:
            samples.append(run)
            latest[run.key] = run
    return samples


def _decoded(extension: str, content: bytes | None) -> Any:
    """Raises a ValueError that goes on from the member's name."""
    if content is None:
        raise ValueError(TOO_LONG)
    try:
        text = content.decode("utf-8-sig")
        if _kind(extension) == "json":
            return json.loads(text)
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8. Save it as that") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"is not JSON ({error}). Mend it") from None
    if _kind(extension) not in _LABELS:
        return text
    with suppress(ValueError):
        return int(text)
    return text.strip()


def _metadata(sample: _Sample, extensions: set[str]) -> Record:
    """Texts and labels under their extensions, and the entries of JSON objects under their own names."""
    record: Record = {}
    for extension, member in sample.members.items():
        if _kind(extension) in _METADATA:
            try:
                value = _decoded(extension, member.content)
            except ValueError as error:
                raise ValueError(f"its {extension!r} {error}") from None
            if _kind(extension) != "json":
                record[extension] = value
            elif isinstance(value, dict):
                record = {name: entry for name, entry in value.items() if name not in extensions} | record
    return record


def _place(name: str, keys: list[str], index: int) -> str:
    return f"{name}, sample {keys[index]!r}"


def read_samples(archive: Archive, number: int | None, options: ReadOptions, notes: Findings) -> Iterator[RecordBlock]:
    """If the archive has a `number`, members other than texts and labels hold their `Address`, not their bytes."""
    wanted = options.columns and {name.lower() for name in options.columns.values()}
    with archive.path.open("rb") as stored:
        samples = _gathered(_runs(archive, stored, notes))
        extensions = {KEY}.union(*(sample.members for sample in samples))
        records, keys, held = list[Record](), list[str](), 0
        for done, sample in enumerate(samples, 1):
            try:
                record = {KEY: sample.key} | _metadata(sample, extensions)
            except ValueError as error:
                place = _place(archive.name, [sample.key], 0)
                if not options.skips:
                    raise ValueError(f"{place}: {error}. {SKIP_HINT}") from None
                notes.skip(place, str(error), "unreadable member")
            else:
                if options.has_tokenizer and not (wanted or options.tokenize or "text" in record):
                    record = {"text" if name == "txt" else name: value for name, value in record.items()}
                for extension, (offset, size, content) in sample.members.items():
                    held += len(content or b"")
                    if _kind(extension) in (*_TEXTS, *_LABELS) or (wanted and extension not in wanted):
                        continue
                    if number is None:
                        stored.seek(offset)
                        record[extension], held = stored.read(size), held + size
                    else:
                        record[extension] = Address(number, offset, size).packed()
                records.append(record)
                keys.append(sample.key)
            if records and (held >= BLOCK_BYTES or len(records) == BLOCK_ROWS or done == len(samples)):
                yield RecordBlock.of_records(records, partial(_place, archive.name, keys), done / len(samples))
                records, keys, held = [], [], 0
