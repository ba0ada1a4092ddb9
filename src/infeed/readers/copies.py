"""Refusing a folder in which one file repeats the records of another, in whatever format and under whatever name."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from infeed.readers.input import File
from infeed.readers.records import Records, plain_name
from infeed.store.checksums import checksum

_COMPARED = 10_000  # records, which two files do not have in common by chance
_NUMBER = re.compile(r"[0-9]+")


def start_digest(file: File, start: Records) -> str | None:
    """Of a file's first record. None for a span that does not have it."""
    if file.span and file.span.start:
        return None
    record = next(_rows(start.take(np.arange(1))), [])
    return checksum(ascii([file.partition, [pair for pair in record if not isinstance(pair[1], bytes)]]).encode())


class Copies:
    """Is shown the start of each file. `read` gives a file's records again, for those that start alike."""

    def __init__(self, read: Callable[[File], Iterator[Records]]) -> None:
        self._read = read
        self._firsts: dict[str, File] = {}

    def check(self, file: File, key: str | None) -> None:
        """`key` is its `start_digest`. A file that was named, and shards that differ in their numbers, are meant so."""
        if key is None or not file.is_found:
            return
        if _are_shards(other := self._firsts.setdefault(key, file), file):
            return
        both = [(row for records in self._read(one) for row in _rows(records)) for one in (other, file)]
        shared = 0
        for one, two in islice(zip(*both, strict=False), _COMPARED):
            if one != two:
                return
            shared += 1
        if shared == _COMPARED or (shared > 1 and _are_related(other, file)):  # Else a few may agree by chance.
            check_not_copy(other, file, f"start with the same {shared:,} records")


def check_not_copy(one: File, other: File, likeness: str = "have the same tokens") -> None:
    """Of two files that were found, and are alike."""
    if not _are_shards(one, other):
        raise ValueError(
            f"{one} and {other} {likeness}, so they seem to be the same data, which would come twice. Remove one, or "
            "pass a list of the files to read."
        )


def _are_shards(one: File, other: File) -> bool:
    return _NUMBER.sub("", str(one)) == _NUMBER.sub("", str(other))


def _are_related(one: File, other: File) -> bool:
    """Whether their names say that one was made of the other, as `a.csv` and `a (1).csv` or `json/b.json` do."""
    short, long = sorted((file.path.name.partition(".")[0].lower() for file in (one, other)), key=len)
    return short in long or (one.format != other.format and one.path.parent != other.path.parent)


def _rows(records: Records) -> Iterator[list[tuple[str, str | bytes]]]:
    """As text, since formats differ in their types, and without what is missing."""
    names = sorted(records.columns, key=plain_name)
    for values in zip(*map(records.values, names), strict=True):
        pairs = ((plain_name(name), value) for name, value in zip(names, values, strict=True) if value is not None)
        yield [(name, value if isinstance(value, bytes) else str(value)) for name, value in pairs if value != ""]
