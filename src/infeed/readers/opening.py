"""Choosing the reader for what the user gave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infeed.readers.files import Aligned, Files, Tars
from infeed.readers.find import File, are_paths, find_files, format_of, is_path
from infeed.readers.input import Input, ReadOptions
from infeed.readers.tables import open_table


def open_input(data: Any, options: ReadOptions, indexed: bool = False) -> Input | None:
    """`data` as an Input, or None if it is not files or a table. Tar files give their index if `indexed`."""
    format = options.format
    if is_path(data) or are_paths(data) or (format and isinstance(data, list | tuple) and all(map(is_path, data))):
        files = find_files(_listed(data), format, options.split, options.storage_options)
        return (Tars if indexed and all(file.format == "tar" for file in files) else Files)(files, options)
    if isinstance(data, Mapping) and data and all(is_path(paths) or are_paths(paths) for paths in data.values()):
        if format not in (None, "text", "ids"):
            raise ValueError(f"Aligned files hold text or ids, so format cannot be {format!r}.")
        fields = {
            name: find_files(_listed(paths), format or "text", options.split, options.storage_options)
            for name, paths in data.items()
        }
        return Aligned({name: [_as_lines(f, format) for f in files] for name, files in fields.items()}, options)
    if format is not None or options.split is not None:
        raise ValueError(
            f"{'format' if format else 'split'} applies to files, but the data is a {type(data).__name__}."
        )
    return open_table(data, options)


def _listed(paths: Any) -> list[Any]:
    return [paths] if is_path(paths) else list(paths)


def _as_lines(file: File, format: str | None) -> File:
    named = format_of(file.path)
    if format is None and named not in (None, "text", "ids"):
        raise ValueError(f"A dict of paths takes aligned text files, but {file} is {named}. Load it on its own.")
    return replace(file, format=format or named or "text")
