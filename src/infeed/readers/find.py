"""From what the user gave to an `Input`: telling paths from texts, and listing the files of folders and globs."""

import glob
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from operator import attrgetter
from pathlib import Path, PurePath
from typing import Any

from braceexpand import braceexpand

from infeed.readers import folders
from infeed.readers.folders import ALL_SPLITS, LINES, is_hidden, is_side_file
from infeed.readers.formats import FORMATS, Aligned, Files, Tars, format_of
from infeed.readers.input import File, Input, ReadOptions
from infeed.readers.objects import open_table
from infeed.readers.reporting import printable
from infeed.readers.tokens import FLAT
from infeed.store.cache import MANIFEST, MARKER
from infeed.store.credentials import hide_credentials
from infeed.store.urls import Location, Url, is_url
from infeed.store.writer import is_data_file, names_in


def open_input(data: Any, options: ReadOptions, indexed: bool = False) -> Input | None:
    """`data` as an Input, or None if it is not files or a table. Tar files give their index if `indexed`."""
    format = options.format
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {format!r}.")
    if is_path(data) or ((format or options.separator is not None) and _may_be_paths(data)) or are_paths(data):
        files = _find_files(data, options)
        if options.separator is not None and not any(FORMATS[file.format] is FLAT for file in files):
            raise ValueError(
                f"separator is for flat files of token ids, but {files[0]} is {files[0].format}. Leave it out."
            )
        kind = Tars if indexed and all(file.format == "tar" for file in files) else Files
        return _with_origin(kind(files, options), [data])
    if isinstance(data, Mapping) and data and all(is_path(paths) or are_paths(paths) for paths in data.values()):
        if format and format not in LINES:
            raise ValueError(f"Aligned files hold text or ids, so format cannot be {format!r}.")
        found = {name: _find_files(paths, replace(options, format=format or "text")) for name, paths in data.items()}
        fields = {name: [_as_lines(file, format) for file in files] for name, files in found.items()}
        return _with_origin(Aligned(fields, options), list(data.values()), list(data))
    if format is not None or options.split is not None or options.separator is not None:
        option = "format" if format else "split" if options.split else "separator"
        raise ValueError(f"{option} applies to files, but the data is a {type(data).__name__}.")
    return open_table(data, options)


def _with_origin(found: Input, given: list[Any], names: Sequence[str] = ()) -> Input:
    """The origin has all that the input's digest depends on, apart from what the files hold."""
    options, paths = found.options, [os.fspath(path) for one in given for path in ([one] if is_path(one) else one)]
    places = [hide_credentials(path) if is_url(path) else os.path.abspath(os.path.expanduser(path)) for path in paths]
    spelt = options.skips and list(map(hide_credentials, paths))  # Bad records are listed under the given names.
    found.origin = ascii([places, names, spelt, options.format, options.split, type(found).__name__])
    return found


def _as_lines(file: File, format: str | None) -> File:
    if format is None and (format := format_of(file.path)) and format not in LINES:
        raise ValueError(f"A dict of paths takes aligned text files, but {file} is {format}. Load it on its own.")
    return replace(file, format=format or "text")


# Paths or texts


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _may_be_paths(values: Any) -> bool:
    return isinstance(values, list | tuple) and bool(values) and all(map(is_path, values))


def _looks_like_path(text: str) -> bool:
    """Whether a string is the address of data in a store, has a data file's name, or spells out an existing path."""
    # Every text of a corpus comes here, so sentences must leave quickly.
    if " " in text and not (text[-1].isalnum() and format_of(text)):
        return False
    if "." not in text and os.sep not in text:
        return False
    if "://" in text:  # Web addresses may well be texts.
        is_data = not text.startswith(("http", "ftp")) or format_of(hide_credentials(text))
        return bool(is_data and is_url(text) and not any(map(str.isspace, text)))
    if "\n" in text or not text.strip("./"):
        return False
    if os.path.exists(text):
        return True
    folder, slash, _ = text.partition(os.sep)
    is_sentence = " " in text and not (slash and os.path.isdir(os.path.expanduser(folder or os.sep)))
    return not is_sentence and format_of(text) is not None


def _exists(text: str) -> bool:
    """Whether there is a folder, a file or a Megatron dataset of this name, or something that it matches as a glob.

    Such a string is a path among paths. Among texts it is a text, since many a word is also the name of a folder.
    """
    if "\0" in text or not (path := os.path.expanduser(text)).strip("./"):
        return False
    if os.path.isdir(path) or os.path.exists(f"{path}.idx") or ("." in path and os.path.exists(path)):
        return True
    return os.sep in path and next(glob.iglob(path), None) is not None


def are_paths(values: Any) -> bool:
    """Whether this is a list of paths. Strings are paths if all of them look like one, and texts if none does.

    Raises for a mix, in which either a path is misspelt or a text is a file's name.
    """
    if not _may_be_paths(values):
        return False
    if not all(isinstance(value, str) for value in values):
        return True
    text = next((one for one in values if not _looks_like_path(one) and not _exists(one)), None)
    if text is not None and (path := next(filter(_looks_like_path, values), None)) is not None:
        raise ValueError(
            f"Of these strings, {hide_credentials(path)!r:.200} looks like a path, but {hide_credentials(text)!r:.200} "
            "is no file or folder. If they are paths, mend that one, or pass Path objects or format=. If they are "
            'texts, pass [{"text": text} for text in texts].'
        )
    return text is None


# Finding files


def is_prepared(path: Location) -> bool:
    """Whether this is a folder that `prepare` wrote, or began to."""
    return (path / MARKER).exists() or ((path / MANIFEST).exists() and any(map(is_data_file, names_in(path))))


def _find_files(paths: Any, options: ReadOptions) -> list[File]:
    """The files of a path, or of each in turn. Those of a folder or a glob are sorted by name."""
    patterns = [one for path in ([paths] if is_path(paths) else paths) for one in _expanded(os.fspath(path))]
    split = None if options.split == ALL_SPLITS else options.split
    files: list[File] = []
    seen: list[folders.Names] = []
    for pattern in patterns:
        root, matches = _matches(os.path.expanduser(pattern), options)
        # Megatron's two files are one, and a glob may match both a folder and its files.
        listed = [file for path in matches for file in _files_at(path, options)]
        names = {file: file.path.parts[len(root.parts) :] or (file.path.name,) for file in listed}
        known = [file for file in names if file.format]
        partitions = dict(zip(known, folders.partitions(map(names.__getitem__, known)), strict=True))
        seen += names.values()
        # The split is picked first, so that files which it leaves out are no reason to refuse the folder.
        found = [file for file in names if not split or folders.is_of_split((root.name, *names[file]), split)]
        is_searched = matches[0].is_dir() or matches[0].parts != root.parts
        if is_searched:  # A file that is named is never second-guessed.
            inside = [*matches, *(file.path for file in known)]
            folders.check_complete({path if path.parts == root.parts else path.parent for path in inside})
            found = folders.data_among(found, options.format)
            if matches[0].parts == root.parts:  # A glob may well pick some shards.
                folders.check_all_shards(found)
        if not known:
            suffixes = " ".join(suffix for format in FORMATS.values() for suffix in format.suffixes)
            raise ValueError(f"{_shown(pattern)} holds no data file. The known extensions are {suffixes}.")
        if options.split is None:
            folders.check_one_split([names[file] for file in found], _shown(pattern))
        found = [replace(file, partition=partitions[file], is_found=is_searched and len(found) > 1) for file in found]
        files += folders.without_links(found)
    if not files:
        raise ValueError(
            f"No file or folder in {_shown(patterns[0])} is named after the split {split!r}. Those found are "
            f"{folders.splits_among(seen)}: pass one of them, or leave out split= (--split)."
        )
    return files


def _shown(path: object) -> str:
    return printable(hide_credentials(str(path)))


def _expanded(pattern: str) -> list[str]:
    """`part-{08..10}.tar` stands for three paths, and `{a,b}.csv` for two, unless the braces are in a file's path."""
    with suppress(ValueError):  # Braces that do not pair up are part of a name.
        if "{" in pattern and not (os.path.exists(pattern) or glob.glob(pattern)):
            return list(braceexpand(pattern, escape=False))
    return [pattern]


def _matches(pattern: str, options: ReadOptions) -> tuple[PurePath, list[Location]]:
    """The part of the pattern that is spelt out, and the files and folders that it matches."""
    path = Url(pattern, options.storage_options) if is_url(pattern) else Path(pattern)
    exists: Callable[[Any], bool] = Url.exists if isinstance(path, Url) else os.path.exists
    found: list[Location] = []
    if exists(path) and pattern:
        return PurePath(*path.parts), [path]
    if glob.has_magic(_shown(pattern)):
        found += path.matches() if isinstance(path, Url) else map(Path, sorted(glob.glob(pattern, recursive=True)))
    elif (isinstance(path, Path) or not format_of(path)) and exists(index := path.parent / f"{path.name}.idx"):
        return PurePath(*index.parts), [index]  # It was the prefix of a Megatron dataset.
    if not found:
        raise FileNotFoundError(
            f"There is no file or folder {hide_credentials(pattern)!r:.200}. Check the path; to load texts, pass a "
            "list."
        )
    root = PurePath(*takewhile(lambda part: not glob.has_magic(part), path.parts))

    def is_in_view(match: Location) -> bool:
        above = match.parts[len(root.parts) : None if match.is_dir() else -1]
        return not any(is_hidden(name) and "=" not in name and name not in path.parts for name in above)

    # A glob that matches only what is passed over has asked for that.
    found = [match for match in found if match.is_dir() or not is_side_file(match)] or found
    return root, list(filter(is_in_view, found)) or found


def _format_of(path: Location, options: ReadOptions) -> str | None:
    """Only `separator` says that a file is one of bare tokens, as the names of those show little."""
    is_flat = options.separator is not None and path.suffix.lower() in (".bin", ".npy")
    return options.format or ("tokens" if is_flat and not path.with_suffix(".idx").exists() else format_of(path))


def _files_at(path: Location, options: ReadOptions) -> list[File]:
    """This file, or those below this folder. There, one whose name shows no format is listed with an empty one."""
    if not path.is_dir():
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file, and cannot be read twice. Save it, or use infeed.stream.")
        if (format := _format_of(path, options)) is None:
            raise ValueError(folders.unknown_format(File(path, "")))
        return [File(FORMATS[format].parts(path)[0], format)]
    if (path / "dataset_dict.json").exists():
        splits = sorted(entry.name for entry in path.iterdir() if entry.is_dir())
        if (split := options.split) not in (*splits, ALL_SPLITS):
            raise ValueError(f"{path} holds the splits {splits}. Pass one of them as split= (--split).")
        return [file for name in splits if split in (name, ALL_SPLITS) for file in _files_at(path / name, options)]
    if (path / "state.json").exists() and (path / "dataset_info.json").exists():
        return _saved_dataset(path)
    if is_prepared(path):
        raise ValueError(f"{path} holds prepared data, which is loaded on its own. Name the other files apart from it.")
    entries: list[Location] = list(path.iterdir())
    found = []
    for entry in sorted(entries, key=attrgetter("name")):
        if entry.is_dir():
            found += [] if is_hidden(entry.name) or is_prepared(entry) else _files_at(entry, options)
        elif not is_side_file(entry):
            found += _files_at(entry, options) if _format_of(entry, options) else [File(entry, "")]
    return found


def _saved_dataset(folder: Location) -> list[File]:
    """What `datasets.Dataset.save_to_disk` wrote."""
    state = (folder / "state.json").read_bytes()
    try:
        return [File(folder / Path(entry["filename"]).name, "arrow") for entry in json.loads(state)["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / 'state.json'} does not list the dataset's files. Save it again.") from None
