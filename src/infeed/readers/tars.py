"""Tar files: where their members lie, and those members as WebDataset's samples.

The members `cats/7.jpg` and `cats/7.seg.png` make the sample `cats/7`, with the fields `jpg` and `seg.png`.
"""

import hashlib
import json
import os
import re
import shutil
import struct
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import xxhash

from infeed.errors import BadExample
from infeed.readers.input import DAMAGE, File, Reading, ReadOptions
from infeed.readers.records import BYTES_AT_ONCE, MAX_RECORD, ROWS_AT_ONCE, TOO_DEEP, TOO_LONG, Records
from infeed.readers.reporting import SKIP_HINT, Findings
from infeed.store.arrow_types import is_sparse
from infeed.store.cache import MANIFEST, cache_entry, cached
from infeed.store.errors import Damaged, StoreError
from infeed.store.manifest import VERSION, read_manifest, sealed
from infeed.store.table import Record
from infeed.store.urls import Location, Url

KEY = "__key__"

_TEXTS = ("txt", "text", "transcript")
_LABELS = ("cls", "cls2")
_METADATA = (*_TEXTS, *_LABELS, "json")
# WebDataset's notes on a whole shard; hidden files, such as macOS adds.
_NOT_DATA = re.compile(r"^__[^/]*__($|/)|(^|/)\.[^/]*$")
_FEW_EXTENSIONS = 32  # as many as a tar file may have, however few of its samples have each
_MAX_MEMBER = (1 << 31) - 1  # bytes
_HEADER = tarfile.BLOCKSIZE
_UNPACKED = "unpacked.tar"
_ADDRESS = struct.Struct("<IQI")


class Address(NamedTuple):
    """Of a member's content, among several archives."""

    archive: int
    offset: int
    size: int

    def packed(self) -> bytes:
        return _ADDRESS.pack(*self)

    @classmethod
    def of(cls, packed: bytes) -> Self:
        return cls._make(_ADDRESS.unpack(packed))


def stamp_of(file: File) -> str:
    """Changes with the content. The file is read for it only at a store that tags none."""
    if isinstance(path := file.path, Path):
        found = path.stat()
        return json.dumps([str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ctime_ns])
    if stamp := path.stamp():
        return stamp
    with path.open() as stored:
        return hashlib.file_digest(stored, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type, unused-ignore]


def _unpacked(file: File) -> Path:
    """A compressed archive has no offsets, so it is unpacked into the cache."""

    def build(folder: Path) -> None:
        stored, stream = file.open()
        try:
            with stored, (folder / _UNPACKED).open("wb") as plain:
                shutil.copyfileobj(stream, plain, BYTES_AT_ONCE)
                size = plain.tell()
        except DAMAGE as error:
            (folder / _UNPACKED).unlink(missing_ok=True)  # It would keep a full disk full.
            if isinstance(error, StoreError) or getattr(error, "errno", None):
                raise
            raise ValueError(
                f"{file} is cut off, damaged or not compressed with {file.compression} ({error}). Fetch it again."
            ) from None
        (folder / MANIFEST).write_bytes(sealed({"version": VERSION, "source": str(file), "bytes": size}))

    def read(folder: Path) -> Path:
        if read_manifest(folder / MANIFEST)["bytes"] != (path := folder / _UNPACKED).stat().st_size:
            raise Damaged(f"{path} is cut off.")
        return path

    return cached(cache_entry(xxhash.xxh3_128_hexdigest(f"{_UNPACKED}/{stamp_of(file)}".encode())), build, read)


def _state(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns


@dataclass(frozen=True)
class Archive:
    """It keeps no file open, so threads and processes can share it."""

    name: str
    path: Location  # of the uncompressed bytes
    state: tuple[int, int] | None  # of a local file, when it was found

    @classmethod
    def of(cls, file: File) -> Self:
        path = _unpacked(file) if file.compression else file.path.absolute()
        return cls(str(file), path, _state(path.stat()) if isinstance(path, Path) else None)

    def members(self, stored: IO[bytes]) -> Iterator[tarfile.TarInfo]:
        """All those of `stored`, which is this archive opened, or an error. `tarfile` alone stops at a bad header."""
        end, size = 0, stored.seek(0, os.SEEK_END)
        stored.seek(0)
        try:
            with tarfile.TarFile(fileobj=stored, encoding="utf-8", errors="backslashreplace") as archive:
                while member := archive.next():
                    if (end := archive.offset) > size:
                        raise self._cut_off(size)
                    yield member
        except tarfile.TarError:
            pass  # What lies at `end` tells why.
        stored.seek(end)
        if any(after := stored.read(_HEADER)) and not end:
            raise ValueError(
                f"{self.name} is cut off or damaged at its start, or is not a tar file. If it is compressed, end its "
                "name in .tar.gz, .tar.zst or .tar.bz2."
            )
        if len(after) < _HEADER:
            raise self._cut_off(size)
        if any(after):
            raise ValueError(f"{self.name} is cut off or damaged at byte {end:,}. Fetch it again.")
        while after := stored.read(BYTES_AT_ONCE):
            if after.strip(b"\0"):
                raise ValueError(
                    f"{self.name} goes on after its end at byte {end:,}: it is damaged, or several tar files in one. "
                    "Load them apart, or join them with tar --concatenate."
                )

    def _cut_off(self, size: int) -> ValueError:
        return ValueError(f"{self.name} is cut off after {size:,} bytes. Fetch it again, or wait until it is written.")

    def read(self, offset: int, size: int) -> bytes:
        """A member's content. A store's answer is checked by the header that comes before it."""
        if isinstance(self.path, Url):
            found = self.path.read_range(offset - _HEADER, offset + size)
            content, is_same = found[_HEADER:], _size_in(found[:_HEADER]) == size
        else:
            try:
                with self.path.open("rb") as stored:
                    stored.seek(offset)
                    content, is_same = stored.read(size), _state(os.fstat(stored.fileno())) == self.state
            except FileNotFoundError:
                content, is_same = b"", False
            except OSError as error:
                raise StoreError(f"{self.name} cannot be read: {error.strerror}.") from error
        if not is_same or len(content) != size:
            raise Damaged(f"{self.name} has changed or gone since it was loaded. Load it again.")
        return content


def _size_in(header: bytes) -> int | None:
    try:
        return tarfile.TarInfo.frombuf(header, "utf-8", "replace").size
    except tarfile.HeaderError:
        return None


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
        if member.issparse() or member.size > _MAX_MEMBER:
            raise ValueError(f"{where} is sparse, or has over {_MAX_MEMBER:,} bytes. Pack it plainly, or in parts.")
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


def _check_extensions(samples: list[_Sample], extensions: set[str], name: str) -> None:
    """Names such as `clip7.49s.wav` would each make a field, which every other example would have to be without."""
    filled = sum(len(sample.members) for sample in samples)
    if len(extensions) > _FEW_EXTENSIONS and is_sparse(len(extensions) * len(samples), filled):
        key, extension = samples[-1].key, next(iter(samples[-1].members))
        raise ValueError(
            f"{name} has {len(extensions):,} different extensions, and each would be a field. An extension starts at "
            f"the first dot of a name, as in WebDataset, so that of {f'{key}.{extension}'!r} is {extension!r}. Pack "
            "the files with no dot before their true extension, or pick some with columns= (--column)."
        )


def _decoded(extension: str, content: bytes | None, place: str) -> Any:
    def fault(kind: str, cause: str) -> BadExample:
        return BadExample(place, kind, f"its {extension!r} {cause}")

    if content is None:
        raise fault("too long", TOO_LONG)
    try:
        text = content.decode("utf-8-sig")
        if _kind(extension) == "json":
            return json.loads(text)
    except UnicodeDecodeError:
        raise fault("not UTF-8", "is not UTF-8. Save it as that") from None
    except RecursionError:
        raise fault("too deep", TOO_DEEP) from None
    except ValueError as error:
        raise fault("not JSON", f"is not JSON ({error}). Mend it") from None
    if _kind(extension) not in _LABELS:
        return text
    with suppress(ValueError):
        return int(text)
    return text.strip()


def _metadata(sample: _Sample, extensions: set[str], name: str) -> Record:
    """Texts and labels under their extensions, and the entries of JSON objects under their own names."""
    record: Record = {}
    for extension, member in sample.members.items():
        if _kind(extension) in _METADATA:
            value = _decoded(extension, member.content, _place(name, [sample.key], 0))
            if _kind(extension) != "json":
                record[extension] = value
            elif isinstance(value, dict):
                record = {key: entry for key, entry in value.items() if key not in extensions} | record
    return record


def _place(name: str, keys: list[str], index: int) -> str:
    return f"{name}, sample {keys[index]!r}"


def read_tar(file: File, reading: Reading) -> Iterator[Records]:
    """The samples with the content of their members."""
    return read_samples(Archive.of(file), None, reading.options, reading.findings)


def read_samples(archive: Archive, number: int | None, options: ReadOptions, notes: Findings) -> Iterator[Records]:
    """If the archive has a `number`, members other than texts and labels hold their `Address`, not their bytes."""
    wanted = options.columns and {name.lower() for name in options.columns.values()}
    with archive.path.open("rb") as stored:
        samples = _gathered(_runs(archive, stored, notes))
        extensions = {extension for sample in samples for extension in sample.members}
        if not wanted:
            _check_extensions(samples, extensions, archive.name)
        extensions.add(KEY)
        records, keys, held = list[Record](), list[str](), 0
        for done, sample in enumerate(samples, 1):
            try:
                record = {KEY: sample.key} | _metadata(sample, extensions, archive.name)
            except BadExample as error:
                if not options.skips:
                    raise BadExample(error.place, error.kind, error.cause, SKIP_HINT) from None
                notes.skip(error.place, error.explanation, error.kind)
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
            if records and (held >= BYTES_AT_ONCE or len(records) == ROWS_AT_ONCE or done == len(samples)):
                yield Records.of(records, partial(_place, archive.name, keys), done / len(samples))
                records, keys, held = [], [], 0
