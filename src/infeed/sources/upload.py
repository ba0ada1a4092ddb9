"""Preparing to a URL: into the cache first, where a killed run can continue, and from there file by file."""

import re
import shutil
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import xxhash
from filelock import FileLock

from infeed.readers.find import is_prepared
from infeed.readers.progress import Progress
from infeed.store.cache import MANIFEST, MARKER, cache_root
from infeed.store.checksums import checksum
from infeed.store.errors import Damaged, NotFound
from infeed.store.prepared import read_manifest
from infeed.store.urls import Url

_OURS = re.compile(r"shard-\d+\.arrow|(sizes|declared|spans|span_counts)\.npy")


def upload(url: Url, key: str, build: Callable[[Path], object]) -> None:
    """Make the folder at `url` hold the data of this `key`, which `build` writes into a local folder."""
    staged = cache_root() / "uploads" / xxhash.xxh3_128_hexdigest(f"{key}{url}".encode())
    staged.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(staged.with_suffix(".lock")):
        names = [entry.name for entry in url.iterdir()] if url.is_dir() else []
        if url.is_file() or (names and not is_prepared(url)):
            raise ValueError(f"{url} exists and does not hold prepared data. Choose a new or empty folder.")
        if MANIFEST not in names or not _holds(url, key):
            url.mkdir()
            try:
                (url / MARKER).write_bytes(b"")  # A store that refuses does so before the work.
            except NotFound:
                raise NotFound(f"{url} lies in no bucket that exists. Check its name, or create the bucket.") from None
            build(staged)
            _replace(url, staged, names)
        shutil.rmtree(staged, ignore_errors=True)


def _holds(url: Url, key: str) -> bool:
    """Whether it is that data, and sound throughout. A request that fails raises, and is not taken for damage."""
    try:
        manifest = read_manifest(url / MANIFEST)
    except Damaged:
        return False
    parts = {entry["file"]: (entry["ends"], entry["checksums"]) for entry in manifest["shards"]}
    if manifest["key"] != key or not all((url / name).is_file() for name in [*parts, *manifest["arrays"]]):
        return False
    parts |= {name: ([(url / name).stat().st_size], [expected]) for name, expected in manifest["arrays"].items()}
    for name, (ends, checksums) in parts.items():
        with (url / name).open() as file:
            found = [checksum(file.read(end - start)) for start, end in pairwise([0, *ends])]
            if found != checksums or file.read(1):
                return False
    for message in manifest.get("warnings", ()):
        warnings.warn(message, stacklevel=4)
    return True


def _replace(url: Url, staged: Path, old: list[str]) -> None:
    """There is no manifest from before the first file is touched until after the last is whole."""
    new = sorted(path.name for path in staged.iterdir() if not path.name.startswith(".") and path.name != MANIFEST)
    for name in [MANIFEST] * (MANIFEST in old) + [name for name in old if _OURS.fullmatch(name) and name not in new]:
        (url / name).unlink()
    with Progress("Uploading", "files") as progress:
        for count, name in enumerate([*new, MANIFEST], 1):
            (url / name).upload(staged / name)
            progress.update(count, count / (len(new) + 1))
