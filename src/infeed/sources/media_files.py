"""The local images and clips that an input refers to, so that what was made of it is not used once one has changed."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import xxhash

from infeed.parallel.ordered import ordered_map
from infeed.readers.input import Input
from infeed.readers.records import SIDES
from infeed.store.cache import MANIFEST, Version, use_entry
from infeed.store.errors import Damaged
from infeed.store.manifest import VERSION, read_manifest, sealed
from infeed.text.chats import CHATS
from infeed.text.extras import is_medium
from infeed.text.media.files import local_path
from infeed.text.media.finding import references_in

_LIST = "paths.json"
_THREADS, _AT_ONCE = 8, 1024  # files that are looked at in a task


class _Paths(list[str]):
    """The cache keeps an entry for as long as what was read from it lives, which takes a weak reference."""


def _paths_in(found: Input) -> Iterator[str]:
    for records in found.read():
        names = [name for name in records.columns if is_medium(name) or name in (*CHATS, *SIDES, "prompt")]
        references = (one for name in names for value in records.values(name) for one in references_in(value, name))
        yield from filter(None, (local_path(reference, records.folder) for reference in references))


def _stamps(paths: list[str]) -> bytes:
    stamps: dict[str, tuple[int, ...]] = dict.fromkeys(paths, ())
    for path in paths:
        with suppress(OSError, ValueError):
            found = os.stat(path)
            stamps[path] = found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return json.dumps(stamps).encode()


def media_digest(found: Input, content: str) -> str:
    """Changes when one of the files does, appears or goes. Their list is cached under the input's digest, `content`."""

    def build(folder: Path) -> None:
        size = (folder / _LIST).write_text(json.dumps(list(dict.fromkeys(_paths_in(found)))))
        (folder / MANIFEST).write_bytes(sealed({"version": VERSION, "source": found.name, "bytes": size}))

    def read(folder: Path) -> _Paths:
        if read_manifest(folder / MANIFEST)["bytes"] != len(listed := (folder / _LIST).read_bytes()):
            raise Damaged(f"{folder / _LIST} is cut off.")
        return _Paths(json.loads(listed))

    key = xxhash.xxh3_128_hexdigest(
        ascii([_LIST, content, found.origin or os.getcwd(), found.options.columns]).encode()
    )
    paths, hasher = (
        use_entry(key, Version(found.origin, content) if found.origin else None, build, read),
        xxhash.xxh3_128(),
    )
    tasks = (paths[first : first + _AT_ONCE] for first in range(0, len(paths), _AT_ONCE))
    with closing(ordered_map(_stamps, tasks, "threads", _THREADS, least=2)) as results:
        for stamps in results:
            hasher.update(stamps)
    return str(hasher.hexdigest())
