"""`prepare`: convert and tokenise data once, into a folder that opens at once."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from infeed.readers.find import is_prepared
from infeed.readers.opening import open_input
from infeed.sources.as_input import SourceInput
from infeed.sources.convert import convert, key_of
from infeed.sources.load import open_source
from infeed.sources.options import Options
from infeed.sources.source import Source
from infeed.sources.upload import upload
from infeed.store.urls import Url, is_url


def prepare(
    data: Any,
    folder: str | os.PathLike[str],
    *,
    dims: Mapping[str, str | Iterable[str]] | None = None,
    sizes: Any = None,
    margin: int | str | Mapping[str, int | str] | None = None,
    tokenizer: Any = None,
    eos: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    each_turn: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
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
    """Write `data` into `folder` as Arrow shards with their sizes, for `load(folder)`.

    Returns the folder: a Path, or the URL as it was given.

    `data` is files, a `pyarrow.Table`, a Hugging Face `Dataset`, or a Source or a view of one. The options are those
    of `load`. The folder must be new, empty or prepared before. If it holds this data already it is checked and left
    as it is; a run that was killed continues; of several processes that start together, one does the work.

    The folder keeps declared sizes, their margin, and what was said of the dimensions. Data that is given any of those
    here is first loaded, and so files pass through the cache.

    Files and `folder` may be URLs, which get `storage_options`. `engine="ray"` spreads the tokenising over the running
    Ray cluster, or a local one that it starts.
    """
    options = Options.parse(locals())
    if sizes is not None or margin is not None or dims or fixed or unplanned or optional:
        if isinstance(data, Source):
            raise ValueError("This is a Source already, and its sizes and dimensions are settled. Give them to load.")
        data, options = open_source(data, options), Options()
    found = SourceInput(data, options.read) if isinstance(data, Source) else open_input(data, options.read)
    if found is None:
        raise TypeError(
            f"Cannot prepare this {type(data).__name__}. Pass files, a pyarrow.Table, a Hugging Face dataset without "
            "columns that it decodes, or the Source that infeed.load makes of it."
        )
    for record in data.skipped if isinstance(data, Source) else ():
        found.findings.skip(*record)
    if is_url(folder):
        content = found.digest()
        url = Url(str(folder), storage_options)
        upload(url, key_of(content, options), partial(convert, found, options, content=content))
        return folder
    path = Path(folder).expanduser()
    if path.exists():
        names = {entry.name for entry in path.iterdir()} - {"lost+found"} if path.is_dir() else {path.name}
        if names and not is_prepared(path):
            raise ValueError(f"{path} exists and does not hold prepared data. Choose a new or empty folder.")
    convert(found, options, path)
    return path
