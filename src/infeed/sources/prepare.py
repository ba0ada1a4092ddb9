"""`prepare`: convert and tokenise data once, into a folder that opens at once, here or at a URL."""

import math
import os
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from infeed.parallel.ordered import Map, WhereAble, pool
from infeed.readers.find import is_prepared, open_input
from infeed.readers.formats import Files
from infeed.readers.input import File, Input
from infeed.sources.as_input import SourceInput
from infeed.sources.convert import Conversion, key_of, version_of, writing
from infeed.sources.load import open_source
from infeed.sources.options import Options
from infeed.sources.source import Source
from infeed.sources.token_files import index_token_files, token_files_of
from infeed.store.cache import LOCK, MANIFEST, MARKER, cache_root, private_folder, taking_turns
from infeed.store.checksums import checksum
from infeed.store.errors import NotFound
from infeed.store.manifest import Json
from infeed.store.urls import Location, Url, anew, is_url
from infeed.store.versions import file_names
from infeed.store.writer import Target, is_sound, read_journal, write_whole

_LEAST_SHARED = 48 << 20  # bytes of input that are worth starting local processes for
_SEE_THEM = "Put the files and the folder where every node finds them, and give their credentials as storage_options."
_LISTED, _LEAST_BLOCK, _MOST_BLOCK = 16, 1 << 15, 1 << 22  # bytes: of a block in the manifest, and of the block


def prepare(
    data: Any,
    folder: str | os.PathLike[str],
    *,
    dims: Mapping[str, str | Iterable[str]] | None = None,
    sizes: Any = None,
    margin: int | str | Mapping[str, int | str] | None = None,
    tokenizer: Any = None,
    eos: bool | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    each_turn: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    fetch_urls: bool = False,
    classes: Sequence[str] | Mapping[str, int] | None = None,
    tokenize: str | Sequence[str] = (),
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    fixed: Iterable[str] = (),
    unplanned: str | Iterable[str] | Mapping[str, int | None] = (),
    optional: str | Iterable[str] = (),
    format: str | None = None,
    separator: int | None = None,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    copy: bool = True,
    engine: Literal["local", "ray"] = "local",
) -> Any:
    """Write `data` into `folder` as Arrow files with their sizes, for `load(folder)`.

    Returns the folder: a Path, or the URL as it was given.

    `data` is files, a `pyarrow.Table`, a Hugging Face `Dataset`, or a Source or a view of one. The options are those
    of `load`. The folder must be new, empty or prepared before. If it holds this data already it is checked and left
    as it is; a run that was killed continues; of files that have been prepared there, none is prepared again; and of
    several processes that start together, one does the work.

    The folder keeps declared sizes, their margin, and what was said of the dimensions. Data that is given any of those
    here is first loaded, and so files pass through the cache.

    Files and `folder` may be URLs, which get `storage_options`. Workers read the files and write the folder themselves:
    local processes, or with `engine="ray"` those of the running Ray cluster. With `copy=False`, files of token ids
    stay where they are, and the folder gets only their index.
    """
    options = Options.parse(locals())
    if sizes is not None or margin is not None or dims or fixed or unplanned or optional:
        if isinstance(data, Source):
            raise ValueError("This is a Source already, and its sizes and dimensions are settled. Give them to load.")
        if not copy:
            raise ValueError("With copy=False the folder keeps no sizes or dimensions. Give those to load.")
        data, options = open_source(data, options), Options()
    data = data[:] if isinstance(data, Source) and data.left_out else data
    found = SourceInput(data, options.read) if isinstance(data, Source) else open_input(data, options.read)
    if found is None:
        raise TypeError(
            f"Cannot prepare this {type(data).__name__}. Pass files, a pyarrow.Table, a Hugging Face dataset without "
            "columns that it decodes, or the Source that infeed.load makes of it."
        )
    tokens = None if copy else token_files_of(found, options)
    if not copy and (tokens is None or options.read.columns):
        raise ValueError(
            "copy=False is for files of token ids that are used as they are, and lie all on a disk or all in stores. "
            f"{found.name} has to be converted. Leave out copy=False (--no-copy)."
        )
    target = Url(str(folder), storage_options) if is_url(folder) else Path(folder).expanduser()
    with writing(target):
        manifest = _prepare(found, options, target.absolute(), tokens)
    for message in manifest["warnings"]:
        warnings.warn(message, stacklevel=2)
    return folder if isinstance(target, Url) else target


def _prepare(found: Input, options: Options, folder: Location, tokens: list[File] | None) -> Json:
    """Returns the manifest. Only an index is made of `tokens`."""
    _check_is_ours(anew(folder))
    is_worth = options.on_ray or (found.lies_in_files and found.size >= _LEAST_SHARED)
    with pool("ray" if options.on_ray else "processes", None if is_worth else 0) as workers:
        able = WhereAble(workers, _SEE_THEM if options.on_ray else None)
        # Of a folder that is complete nothing is written, so it may be read-only.
        reading = able.given(partial(_are_seen, [*_first_file(found), *_sized(folder / MANIFEST)]))
        content = found.digest(reading)
        version = version_of(found, content, options)
        key = key_of(version.content + ascii([str(file.path.absolute()) for file in tokens] if tokens else ""), options)
        if manifest := _if_sound(folder, key, reading):
            return manifest
        with _turn(folder) as witness:
            each = able.given(partial(_are_seen, [*_first_file(found), (witness, 0)]))
            if manifest := _if_sound(folder, key, each):
                return manifest
            old = read_journal(folder / MANIFEST)
            target = Target(
                folder, block_size(found.size), frozenset(file_names(old) if old and old["key"] != key else ())
            )
            if tokens:
                return index_token_files(found, tokens, options, key, target, each)
            return Conversion(found, options, content, version, key, target, each).run()


def block_size(size: int) -> int:
    """For so many bytes. Beyond its share, a rank fetches the manifest and about a block, and this evens the two."""
    return min(max(1 << math.isqrt(_LISTED * size).bit_length(), _LEAST_BLOCK), _MOST_BLOCK)


def _check_is_ours(folder: Location) -> None:
    """Refuse a folder that is not new, empty or prepared."""
    names = [entry.name for entry in folder.iterdir() if entry.name != "lost+found"] if folder.is_dir() else []
    if (folder.exists() and not folder.is_dir()) or (names and not is_prepared(folder)):
        raise ValueError(f"{folder} exists and does not hold prepared data. Choose a new or empty folder.")


def _if_sound(folder: Location, key: str, each: Map) -> Json | None:
    """The manifest, if the folder holds that data and is sound throughout. A failed request is not taken for damage."""
    if (manifest := read_journal(folder / MANIFEST)).get("key") != key:
        return None
    entries = [entry for entry in (*manifest["parts"], *manifest["indexes"]) if "tokens" not in entry]
    return manifest if min(each(partial(is_sound, folder), entries)) else None


@contextmanager
def _turn(folder: Location) -> Iterator[Location]:
    """Make the folder, and keep this machine's other processes out. Gives an empty file in it that no other run has."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder / LOCK
    else:
        folder.mkdir()
        lock = private_folder(cache_root() / "locks") / checksum(str(folder).encode())
    try:
        (folder / MARKER).write_bytes(b"")
    except NotFound:
        raise NotFound(f"{folder} lies in no bucket that exists. Check its name, or create the bucket.") from None
    with taking_turns(lock, folder):
        write_whole(witness := folder / f".run-{uuid.uuid4().hex}", b"")
        try:
            yield witness
        finally:
            with suppress(OSError):
                witness.unlink()


def _first_file(found: Input) -> list[tuple[Location, int]]:
    return _sized(found.files[0].path) if isinstance(found, Files) else []


def _sized(path: Location) -> list[tuple[Location, int]]:
    """It with its size, if it is there."""
    path = anew(path)
    return [(path, path.stat().st_size)] if path.exists() else []


def _are_seen(files: list[tuple[Location, int]]) -> None:
    """Raise unless this process sees these files, with these sizes."""
    for path, size in files:
        if anew(path).stat().st_size != size:
            raise FileNotFoundError(f"{path} is another file there.")
