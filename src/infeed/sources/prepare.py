"""`prepare`: convert and tokenise data once, into a folder that opens at once, here or at a URL."""

import os
import shutil
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import xxhash

from infeed.readers.find import is_prepared, open_input
from infeed.readers.input import Input
from infeed.readers.reporting import ProgressLine
from infeed.sources.as_input import SourceInput
from infeed.sources.convert import convert, key_of, version_of
from infeed.sources.load import open_source
from infeed.sources.options import Options
from infeed.sources.source import Source
from infeed.store.cache import MANIFEST, MARKER, UPLOADS, cache_root, private_folder, taking_turns
from infeed.store.checksums import checksum
from infeed.store.errors import Damaged, NotFound
from infeed.store.manifest import Json, read_manifest
from infeed.store.urls import Location, Url, is_url
from infeed.store.writer import is_data_file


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
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    engine: Literal["local", "ray"] = "local",
) -> Any:
    """Write `data` into `folder` as Arrow files with their sizes, for `load(folder)`.

    Returns the folder: a Path, or the URL as it was given.

    `data` is files, a `pyarrow.Table`, a Hugging Face `Dataset`, or a Source or a view of one. The options are those
    of `load`. The folder must be new, empty or prepared before. If it holds this data already it is checked and left
    as it is; a run that was killed continues; of several processes that start together, one does the work.

    The folder keeps declared sizes, their margin, and what was said of the dimensions. Data that is given any of those
    here is first loaded, and so files pass through the cache.

    Files and `folder` may be URLs, which get `storage_options`. `engine="ray"` spreads the tokenising over the running
    Ray cluster, or over local processes if there is none.
    """
    options = Options.parse(locals())
    if sizes is not None or margin is not None or dims or fixed or unplanned or optional:
        if isinstance(data, Source):
            raise ValueError("This is a Source already, and its sizes and dimensions are settled. Give them to load.")
        data, options = open_source(data, options), Options()
    data = data[:] if isinstance(data, Source) and data.left_out else data
    found = SourceInput(data, options.read) if isinstance(data, Source) else open_input(data, options.read)
    if found is None:
        raise TypeError(
            f"Cannot prepare this {type(data).__name__}. Pass files, a pyarrow.Table, a Hugging Face dataset without "
            "columns that it decodes, or the Source that infeed.load makes of it."
        )
    target = Url(str(folder), storage_options) if is_url(folder) else Path(folder).expanduser()
    if isinstance(target, Url):
        manifest = _prepare_at_url(found, options, target)
    else:
        _files_to_replace(target)
        manifest = convert(found, options, target).manifest
    for message in manifest["warnings"]:
        warnings.warn(message, stacklevel=2)
    return folder if isinstance(target, Url) else target


def _files_to_replace(folder: Location) -> list[str]:
    """The names in a folder that is new, empty or prepared. Any other is refused."""
    names = [entry.name for entry in folder.iterdir() if entry.name != "lost+found"] if folder.is_dir() else []
    if (folder.exists() and not folder.is_dir()) or (names and not is_prepared(folder)):
        raise ValueError(f"{folder} exists and does not hold prepared data. Choose a new or empty folder.")
    return names


def _prepare_at_url(found: Input, options: Options, url: Url) -> Json:
    """Into the cache first, where a killed run can continue, and from there file by file. Returns the manifest."""
    content = found.digest()
    key = key_of(version_of(found, content, options), options)
    staged = cache_root() / UPLOADS / xxhash.xxh3_128_hexdigest(f"{key}{url}".encode())
    private_folder(staged.parent)
    with taking_turns(staged.with_suffix(".lock"), url):
        old = _files_to_replace(url)
        if (manifest := _if_sound(url, key) if MANIFEST in old else None) is None:
            url.mkdir()
            try:
                (url / MARKER).write_bytes(b"")  # A store that refuses does so before the work.
            except NotFound:
                raise NotFound(f"{url} lies in no bucket that exists. Check its name, or create the bucket.") from None
            manifest = convert(found, options, private_folder(staged), content).manifest
            _upload(staged, manifest, url, old)
        shutil.rmtree(staged, ignore_errors=True)
    return manifest


def _if_sound(url: Url, key: str) -> Json | None:
    """The manifest, if the folder holds that data and is sound throughout. A failed request is not taken for damage."""
    try:
        manifest = read_manifest(url / MANIFEST)
    except Damaged:
        return None
    if manifest["key"] != key:
        return None
    for entry in [*manifest["parts"], manifest["index"]]:
        if not (path := url / entry["file"]).is_file() or path.stat().st_size != entry["ends"][-1]:
            return None
        with path.open() as file:
            if [checksum(file.read(end - start)) for start, end in pairwise([0, *entry["ends"]])] != entry["checksums"]:
                return None
    return manifest


def _upload(staged: Path, manifest: Json, url: Url, old: list[str]) -> None:
    """There is no manifest from before the first file is touched until after the last is whole."""
    new = [entry["file"] for entry in [*manifest["parts"], manifest["index"]]]
    for name in [MANIFEST] * (MANIFEST in old) + [name for name in old if is_data_file(name) and name not in new]:
        (url / name).unlink()
    with ProgressLine("Uploading", "files") as progress:
        for count, name in enumerate([*new, MANIFEST], 1):
            (url / name).upload(staged / name)
            progress.update(count, count / (len(new) + 1))
