"""Tar files: where their members lie, and those members as WebDataset's samples.

The members `cats/7.jpg` and `cats/7.seg.png` make the sample `cats/7`, with the fields `jpg` and `seg.png`.
"""

import hashlib
import json
import os
import posixpath
import re
import shutil
import struct
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import xxhash

from infeed.errors import BadExample
from infeed.readers.input import DAMAGE, DOCUMENTS, File, Reading, ReadOptions
from infeed.readers.records import BYTES_AT_ONCE, MAX_RECORD, ROWS_AT_ONCE, TEXT_NAMES, TOO_DEEP, TOO_LONG, Records
from infeed.readers.reporting import SKIP_HINT, Findings
from infeed.store.arrow_types import is_sparse
from infeed.store.cache import MANIFEST, Version, use_entry
from infeed.store.errors import Damaged, StoreError
from infeed.store.manifest import VERSION, read_manifest, sealed
from infeed.store.mapped import MappedFile
from infeed.store.table import Record
from infeed.store.urls import Url

KEY = "__key__"

_TEXTS = ("txt", "text", "transcript")
_LABELS = ("cls", "cls2")
_METADATA = (*_TEXTS, *_LABELS, "json")
# WebDataset's notes on a whole shard; hidden files, such as macOS adds.
_NOT_DATA = re.compile(r"^__[^/]*__($|/)|(^|/)\.[^/]*$")
_FEW_EXTENSIONS = 32  # as many as a tar file may have, however few of its samples have each
_FEW_FIELDS = 4  # with dots in their names, in a tar file of one sample
_MAX_MEMBER = (1 << 31) - 1  # bytes
_HEADER = tarfile.BLOCKSIZE
_UNPACKED = "unpacked.tar"
_ADDRESS = struct.Struct("<IQII")
_START = 1 << 11  # bytes of a member that have a checksum. Indexing reads them anyway, with the header before them.


class Address(NamedTuple):
    """Of a member's content, among several archives."""

    archive: int
    offset: int
    size: int
    checksum: int  # of its start

    def packed(self) -> bytes:
        return _ADDRESS.pack(*self)

    @classmethod
    def of(cls, packed: bytes) -> Self:
        return cls._make(_ADDRESS.unpack(packed))

    @staticmethod
    def place_in(packed: bytes) -> bytes:
        """All but the checksum."""
        return packed[:-4]


def stamp_of(file: File) -> str:
    """Changes with the content. The file is read for it only at a store that tags none."""
    if isinstance(path := file.path, Path):
        found = path.stat()
        return json.dumps([str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ctime_ns])
    if stamp := path.stamp():
        return stamp
    with path.open() as stored:
        return hashlib.file_digest(stored, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type, unused-ignore]


def _unpacked(file: File) -> MappedFile:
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

    def read(folder: Path) -> MappedFile:
        if read_manifest(folder / MANIFEST)["bytes"] != (path := folder / _UNPACKED).stat().st_size:
            raise Damaged(f"{path} is cut off.")
        return MappedFile(path)

    key = xxhash.xxh3_128_hexdigest(f"{_UNPACKED}/{(stamp := stamp_of(file))}".encode())
    return use_entry(key, Version(f"{_UNPACKED}/{file.path.absolute()}", stamp), build, read)


@dataclass(frozen=True)
class Archive:
    """Threads and processes can share it."""

    name: str
    file: MappedFile | Url  # with the uncompressed bytes

    @classmethod
    def of(cls, file: File) -> Self:
        if isinstance(file.path, Url) and not file.compression:
            return cls(str(file), file.path)
        local = _unpacked(file) if file.compression else MappedFile(Path(str(file.path)))
        local.content()
        return cls(str(file), local)

    def open(self) -> IO[bytes]:
        return (self.file if isinstance(self.file, Url) else self.file.location).open("rb")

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

    def read(self, address: Address) -> bytes:
        """A member's content. A store's answer is also checked by the header that comes before it."""
        _, offset, size, checksum = address
        if isinstance(self.file, Url):
            found = self.file.read_range(offset - _HEADER, offset + size)
            content, is_same = found[_HEADER:], _size_in(found[:_HEADER]) == size
        else:
            try:
                content, is_same = self.file.copied(offset, size), True
            except StoreError:
                raise
            except OSError as error:
                raise StoreError(f"{self.name} cannot be read: {error.strerror}.") from error
        if not is_same or len(content) != size or zlib.crc32(content[:_START]) != checksum:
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
    checksum: int
    content: bytes | None  # of metadata


class _Sample(NamedTuple):
    key: str
    members: dict[str, _Member]  # by extension


def _kind(extension: str) -> str:
    return extension.rpartition(".")[2]


def _named_members(archive: Archive, stored: IO[bytes], options: ReadOptions) -> list[tuple[str, _Member]]:
    """Those that are data. Metadata is read on the way, so that a store is asked for nothing twice."""
    kinds, members, by_name = _decoded_kinds(options), list[tuple[str, _Member]](), dict[str, tarfile.TarInfo]()
    links: dict[int, tarfile.TarInfo] = {}  # by their places among the members

    def fault(member: tarfile.TarInfo, told: str) -> ValueError:
        return ValueError(f"{member.name!r} in {archive.name} {told}.")

    def read(name: str, member: tarfile.TarInfo) -> tuple[str, _Member]:
        is_whole = _kind(name.lower()) in kinds and member.size <= MAX_RECORD
        stored.seek(member.offset_data)
        content = stored.read(member.size if is_whole else min(member.size, _START))
        checksum = zlib.crc32(content[:_START])
        return name, _Member(member.offset_data, member.size, checksum, content if is_whole else None)

    for member in archive.members(stored):
        by_name[member.name], name = member, member.name.rpartition("/")[2]
        if member.isdir() or _NOT_DATA.search(member.name) or name.lower() in DOCUMENTS:
            continue
        if "." not in name:
            raise fault(member, "has no extension, which would be the name of its field. Pack it with one")
        if member.islnk() or member.issym():
            links[len(members)] = member
        elif not member.isreg() or member.issparse() or member.size > _MAX_MEMBER:
            raise fault(member, f"is no plain file, or has over {_MAX_MEMBER:,} bytes. Pack it plainly, or in parts")
        members.append(read(member.name, member))
    by_name = {posixpath.normpath(name): member for name, member in by_name.items()} if links else {}
    for at, link in links.items():  # `tar` stores a file that has several names once.
        base = posixpath.dirname(link.name) if link.issym() else ""
        if not ((target := by_name.get(posixpath.normpath(posixpath.join(base, link.linkname)))) and target.isreg()):
            raise fault(link, f"is a link to {link.linkname!r}, which is no file in it. Pack it with tar --dereference")
        members[at] = read(link.name, target)
    return members


def _decoded_kinds(options: ReadOptions) -> set[str]:
    """The extensions of metadata. A member that is to be tokenised is a text, whatever its extension."""
    columns = options.columns or {}
    texts = [*TEXT_NAMES.intersection(columns), *options.tokenize] if options.has_tokenizer else []
    return {*_METADATA, *(_kind(columns.get(name, name).lower()) for name in texts)}


def _runs(members: list[tuple[str, _Member]], at_last_dot: bool, archive: str) -> list[_Sample]:
    """Of neighbours with one key."""
    runs: list[_Sample] = []
    for path, member in members:
        folder, slash, name = path.rpartition("/")
        stem, _, extension = name.rpartition(".") if at_last_dot else name.partition(".")
        key, extension = folder + slash + stem, extension.lower()
        if not runs or runs[-1].key != key:
            runs.append(_Sample(key, {}))
        if extension in runs[-1].members:
            raise ValueError(f"{path!r} in {archive} is the second {extension!r} of its sample. Remove or rename one.")
        runs[-1].members[extension] = member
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


def _samples(members: list[tuple[str, _Member]], wanted: set[str], archive: str) -> list[_Sample]:
    """A key ends at the first dot, unless the `wanted` extensions are those after the last, and make more sense."""
    names = {path.rpartition("/")[2].partition(".")[2].lower() for path, _ in members}
    at_last_dot = not wanted.isdisjoint(map(_kind, names - wanted)) and not any("." in name for name in wanted & names)
    if at_last_dot and wanted & names:  # Beside `jpg`, `mask.jpg` is a field that is not wanted.
        at_last_dot = _with_dots_in_key(_gathered(_runs(members, False, archive))) is not None
    samples = _gathered(_runs(members, at_last_dot, archive))
    if not wanted and (sample := _with_dots_in_key(samples)):
        extension = next(one for one in sample.members if "." in one)
        raise ValueError(
            f"{archive} has names with several dots, such as {f'{sample.key}.{extension}'!r}. WebDataset makes that "
            f"the field {extension!r} of the sample {sample.key!r}, which would merge samples here, or give each "
            "fields of its own. If only the last dot starts the extension, pass "
            f"columns={sorted(set(map(_kind, names)))} (--column). Otherwise name the fields as they are in columns=."
        )
    return samples


def _with_dots_in_key(samples: list[_Sample]) -> _Sample | None:
    """One whose extensions seem to hold a part of its name, as `talk.007.wav` or `clip.2.5s.wav` do."""
    counts = Counter(extension for sample in samples for extension in sample.members)
    are_sparse = len(counts) > _FEW_EXTENSIONS and is_sparse(len(counts) * len(samples), counts.total())
    for sample in samples if any("." in extension for extension in counts) else ():
        if not (dotted := [extension for extension in sample.members if "." in extension]):
            continue
        numbered = [one.rpartition(".") for one in dotted if any(part[:1].isdigit() for part in one.split(".")[:-1])]
        described = {part for part, _, kind in numbered if kind in _METADATA}
        has_samples = len({part for part, _, kind in numbered if part in described and kind not in _METADATA}) > 1
        is_alone = len(dotted) == len(sample.members) and all(counts[extension] == 1 for extension in dotted)
        if are_sparse or has_samples or (is_alone and (len(samples) > 1 or numbered or len(dotted) > _FEW_FIELDS)):
            return sample
    return None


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


def _metadata(sample: _Sample, extensions: set[str], kinds: set[str], name: str) -> Record:
    """Texts and labels under their extensions, and the entries of JSON objects under their own names."""
    record: Record = {}
    for extension, member in sample.members.items():
        if _kind(extension) in kinds:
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
    wanted, kinds = {name.lower() for name in (options.columns or {}).values()}, _decoded_kinds(options)
    with archive.open() as stored:
        samples = _samples(_named_members(archive, stored, options), wanted, archive.name)
        extensions = {extension for sample in samples for extension in sample.members}
        extensions.add(KEY)
        texts = kinds - {"json"}
        records, keys, held = list[Record](), list[str](), 0
        for done, sample in enumerate(samples, 1):
            try:
                record = {KEY: sample.key} | _metadata(sample, extensions, kinds, archive.name)
            except BadExample as error:
                if not options.skips:
                    raise BadExample(error.place, error.kind, error.cause, SKIP_HINT) from None
                notes.skip(error.place, error.explanation, error.kind)
            else:
                if options.has_tokenizer and not (wanted or options.tokenize or "text" in record):
                    record = {"text" if name == "txt" else name: value for name, value in record.items()}
                for extension, (offset, size, checksum, content) in sample.members.items():
                    held += len(content or b"")
                    if _kind(extension) in texts or (wanted and extension not in wanted):
                        continue
                    if number is None:
                        stored.seek(offset)
                        record[extension], held = stored.read(size), held + size
                    else:
                        record[extension] = Address(number, offset, size, checksum).packed()
                records.append(record)
                keys.append(sample.key)
            if records and (held >= BYTES_AT_ONCE or len(records) == ROWS_AT_ONCE or done == len(samples)):
                yield Records.of(records, partial(_place, archive.name, keys), done / len(samples))
                records, keys, held = [], [], 0
