"""From what the user gave to an `Input`: telling paths from texts, and finding the data in folders and globs."""

import glob
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from operator import attrgetter
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

from braceexpand import braceexpand

from infeed.readers.formats import FORMATS, Aligned, Files, Tars, split_name
from infeed.readers.formats import format_of as format_of
from infeed.readers.input import File, Input, ReadOptions
from infeed.readers.objects import open_table
from infeed.readers.reporting import printable
from infeed.store.cache import MANIFEST, MARKER
from infeed.store.credentials import hide_credentials
from infeed.store.urls import Location, Url, is_url

ALL_SPLITS = "*"

# The words that name each of the usual splits.
_SPLITS = {
    "train": "(?:train|training)(?:set|data)?",
    "validation": "(?:validation|valid|val|dev|eval)(?:set|data)?",
    "test": "(?:test|testing)(?:set|data)?",
}
_ONE_BY_ONE = "name the files to read, by their paths or a glob"
_LINES = (None, "text", "ids")  # the formats that aligned files may have

# What programs and people leave beside data. A file in a format of records, such as `license.jsonl`, is never one.
_SIDE_FILES = ("dataset_info.json", "dataset_infos.json", "desktop.ini", "thumbs.db")
_DOCUMENTS = ("changelog", "copying", "licence", "license", "notice", "readme", "requirements")
# Files that hold examples in a format that has no reader here.
_OTHER_DATA = (".avro", ".h5", ".hdf5", ".lance", ".mds", ".npy", ".npz", ".orc", ".tfrecord", ".tfrecords")
# What may follow the extension of a data file that cannot be read as it is: a compression, or an unfinished download.
_UNREADABLE = (".7z", ".br", ".crdownload", ".incomplete", ".lz", ".lzo", ".part", ".rar", ".snappy", ".sz", ".z")
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


def open_input(data: Any, options: ReadOptions, indexed: bool = False) -> Input | None:
    """`data` as an Input, or None if it is not files or a table. Tar files give their index if `indexed`."""
    format = options.format
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {format!r}.")
    if is_path(data) or (format and _may_be_paths(data)) or are_paths(data):
        files = _find_files(data, options)
        return (Tars if indexed and all(file.format == "tar" for file in files) else Files)(files, options)
    if isinstance(data, Mapping) and data and all(is_path(paths) or are_paths(paths) for paths in data.values()):
        if format not in _LINES:
            raise ValueError(f"Aligned files hold text or ids, so format cannot be {format!r}.")
        found = {name: _find_files(paths, replace(options, format=format or "text")) for name, paths in data.items()}
        return Aligned({name: [_as_lines(file, format) for file in files] for name, files in found.items()}, options)
    if format is not None or options.split is not None:
        option = "format" if format else "split"
        raise ValueError(f"{option} applies to files, but the data is a {type(data).__name__}.")
    return open_table(data, options)


def _as_lines(file: File, format: str | None) -> File:
    if format is None and (format := format_of(file.path)) not in _LINES:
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
    return (path / MARKER).exists() or ((path / MANIFEST).exists() and (path / "shard-00000.arrow").exists())


def _find_files(paths: Any, options: ReadOptions) -> list[File]:
    """The files of a path, or of each in turn. Those of a folder or a glob are sorted by name."""
    patterns = [one for path in ([paths] if is_path(paths) else paths) for one in _expanded(os.fspath(path))]
    split, files, names = options.split, [], []
    for pattern in patterns:
        root, found = _Search(pattern, options).files()
        parts = [file.path.parts[len(root.parts) :] or (file.path.name,) for file in found]
        if split is None and len(splits := _splits_among(parts)) > 1:
            raise ValueError(
                f"{_shown(pattern)} holds the splits {splits}. To read one of them, pass split={splits[0]!r} "
                f"(--split); to read them all as one, pass split={ALL_SPLITS!r}."
            )
        names += parts
        for file, below, partition in zip(found, parts, _partitions(parts), strict=True):
            if split in (None, ALL_SPLITS) or _is_of_split((root.name, *below), str(split)):
                files.append(replace(file, partition=partition))
    if not files:
        raise ValueError(
            f"No file or folder in {_shown(patterns[0])} is named after the split {split!r}. Those found are "
            f"{_splits_among(names)}: pass one of them, or leave out split= (--split)."
        )
    return files


def _shown(path: object) -> str:
    return printable(hide_credentials(str(path)))


def _expanded(pattern: str) -> list[str]:
    """`part-{08..10}.tar` stands for three paths, and `{a,b}.csv` for two, unless there is a file of that name."""
    with suppress(ValueError):  # Braces that do not pair up are part of a name.
        if "{" in pattern and not os.path.exists(pattern):
            return list(braceexpand(pattern, escape=False))
    return [pattern]


class _Search:
    """Finds the data files of one path, folder or glob. It raises where it cannot tell data from other files."""

    def __init__(self, pattern: str, options: ReadOptions) -> None:
        self._pattern, self._name, self._options = os.path.expanduser(pattern), _shown(pattern), options
        self._others: list[Location] = []  # the files in folders whose names show no format

    def files(self) -> tuple[PurePath, list[File]]:
        """The part of the pattern that is spelt out, and the files."""
        root, matches = self._matches()
        # Megatron's two files are one, and a glob may match both a folder and its files.
        found = list(dict.fromkeys(file for path in matches for file in self._files_at(path)))
        if matches[0].parts == root.parts and not matches[0].is_dir():  # The pattern names one file.
            return root, found
        self._check_folders([*matches, *(file.path for file in found)], root)
        found = self._without_tars(self._without_documents(found))
        self._check_others(found)
        if not found:
            known = " ".join(suffix for format in FORMATS.values() for suffix in format.suffixes)
            raise ValueError(f"{self._name} holds no data file. The known extensions are {known}.")
        if not self._options.format:
            self._check_formats(found)
        return root, found

    def _matches(self) -> tuple[PurePath, list[Location]]:
        text = self._pattern
        path = Url(text, self._options.storage_options) if is_url(text) else Path(text)
        exists: Callable[[Any], bool] = Url.exists if isinstance(path, Url) else os.path.exists
        found: list[Location] = []
        if exists(path) and text:
            return PurePath(*path.parts), [path]
        if glob.has_magic(self._name):
            found += path.matches() if isinstance(path, Url) else map(Path, sorted(glob.glob(text, recursive=True)))
        elif (isinstance(path, Path) or not format_of(path)) and exists(index := path.parent / f"{path.name}.idx"):
            return PurePath(*index.parts), [index]  # It was the prefix of a Megatron dataset.
        if not found:
            raise FileNotFoundError(
                f"There is no file or folder {hide_credentials(text)!r:.200}. Check the path; to load texts, pass a "
                "list."
            )
        root = PurePath(*takewhile(lambda part: not glob.has_magic(part), path.parts))

        def is_in_view(match: Location) -> bool:
            folders = match.parts[len(root.parts) : None if match.is_dir() else -1]
            return not any(_is_hidden(name) and "=" not in name and name not in path.parts for name in folders)

        # A glob that matches only what is passed over has asked for that.
        found = [match for match in found if match.is_dir() or not _is_side_file(match)] or found
        return root, list(filter(is_in_view, found)) or found

    def _files_at(self, path: Location) -> list[File]:
        format, split = self._options.format, self._options.split
        if not path.is_dir():
            if not path.is_file():
                raise ValueError(
                    f"{path} is not a regular file, and cannot be read twice. Save it, or use infeed.stream."
                )
            if (format := format or format_of(path)) is None:
                raise ValueError(_unknown_format(path))
            return [File(FORMATS[format].parts(path)[0], format)]
        if (path / "dataset_dict.json").exists():
            splits = sorted(entry.name for entry in path.iterdir() if entry.is_dir())
            if split not in (*splits, ALL_SPLITS):
                raise ValueError(f"{path} holds the splits {splits}. Pass one of them as split= (--split).")
            return [file for name in splits if split in (name, ALL_SPLITS) for file in self._files_at(path / name)]
        if (path / "state.json").exists() and (path / "dataset_info.json").exists():
            return _saved_dataset(path)
        if is_prepared(path):
            raise ValueError(
                f"{path} holds prepared data, which is loaded on its own. Name the other files apart from it."
            )
        entries: list[Location] = list(path.iterdir())
        found = []
        for entry in sorted(entries, key=attrgetter("name")):
            if entry.is_dir():
                found += [] if _is_hidden(entry.name) or is_prepared(entry) else self._files_at(entry)
            elif not _is_side_file(entry):
                if format or format_of(entry):
                    found += self._files_at(entry)
                else:
                    self._others.append(entry)
        return found

    def _check_folders(self, paths: list[Location], root: PurePath) -> None:
        """Refuse those in which not every file belongs to the table, or in which some are yet to come."""
        folders: set[Location] = set()
        for folder in {path.absolute() if path.parts == root.parts else path.absolute().parent for path in paths}:
            while "=" in folder.name:
                folder = folder.parent
            folders.add(folder)
        for folder in sorted(folders, key=str):
            for kind in (kind for log, kind in _TABLE_LOGS.items() if _has_folder(folder, log)):
                raise ValueError(
                    f"{folder} is a {kind} table, whose files also hold the rows that were deleted or updated. Read "
                    f"it with a {kind} library and load the Arrow table that this gives, or pass a list of its files."
                )
            if _has_folder(folder, "_temporary") and not (folder / "_SUCCESS").exists():
                raise ValueError(
                    f"{folder} has Spark's _temporary and no _SUCCESS, so it is incomplete. Let the job finish; to "
                    "read the parts that are there, pass a list of them."
                )

    def _without_documents(self, files: list[File]) -> list[File]:
        """Beside records, `license.txt` is a licence. Among other text files it may be a topic, so it is refused."""
        documents = [file for file in files if _is_document(file.path)]
        data = [file for file in files if not _is_document(file.path)]
        if documents and data and all(file.format in _LINES for file in data):
            raise ValueError(
                f"{documents[0]} may be data or a note on it. If it is a note, start its name with _. If it is data, "
                "rename it, or pass a list of the files."
            )
        return data or documents

    def _without_tars(self, files: list[File]) -> list[File]:
        """Beside other data, a tar file is most often the download that the data was unpacked from."""
        tars = [file for file in files if format_of(file.path) == "tar"]
        if self._options.format == "tar":
            return tars or files
        if self._options.format or len(tars) in (0, len(files)):
            return files
        warnings.warn(
            f"Leaving out {len(tars)} tar file(s) beside other data, such as {tars[0]}. To read those, pass "
            'format="tar".',
            stacklevel=2,
        )
        return [file for file in files if file.format != "tar"]

    def _check_others(self, files: list[File]) -> None:
        """Files of unknown format, such as the audio of a manifest, are left out unless they are the data itself."""
        folders = {file.path.parent for file in files}
        are_notes = all(file.format in ("json", "text") for file in files)
        for path in self._others:
            stem, suffix = split_name(path.name)
            if suffix in _UNREADABLE and format_of(stem):
                raise ValueError(
                    f"{_shown(path)} is data that cannot be read as it is. Unpack it or finish fetching it; to do "
                    f"without it, {_ONE_BY_ONE}."
                )
            if suffix in _OTHER_DATA and (are_notes or path.parent in folders):
                beside = files and f" Files such as {files[0]} may only describe it. If they are data, {_ONE_BY_ONE}."
                raise ValueError(_unknown_format(path) + (beside or ""))
        if self._others:
            first = _shown(self._others[0])
            warnings.warn(f"Leaving out {len(self._others)} file(s) of unknown format, such as {first}.", stacklevel=2)

    def _check_formats(self, files: list[File]) -> None:
        """Refuse copies of one file, and text files beside records."""
        by_stem: dict[tuple[str, ...], File] = {}
        for file in files:
            if (first := by_stem.setdefault((*file.path.parts[:-1], split_name(file.path.name)[0]), file)) is not file:
                raise ValueError(
                    f"{first} and {file} seem to be the same data, which would come twice. Remove one, or "
                    f"{_ONE_BY_ONE}."
                )
        texts, records = ([file for file in files if (file.format in _LINES) == kind] for kind in (True, False))
        if texts and records:
            raise ValueError(
                f"{texts[0]} lies beside records such as {records[0]}, so it may be no data. Move it away, or "
                f"{_ONE_BY_ONE}."
            )


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def _is_document(path: Location) -> bool:
    return split_name(path.name)[0].lower() in _DOCUMENTS and format_of(path) in (None, "text")


def _is_side_file(path: Location) -> bool:
    """Whether a file is surely no data. `LICENSE.txt` is none, but `license.txt` may be."""
    stem = split_name(path.name)[0]
    is_plain = stem.isupper() or stem.lower() == "readme" or not format_of(path)
    return _is_hidden(path.name) or path.name.lower() in _SIDE_FILES or (_is_document(path) and is_plain)


def _has_folder(folder: Location, name: str) -> bool:
    with suppress(OSError):  # One may be allowed to read files, and not to look around them.
        return (folder / name).is_dir()
    return False


def _unknown_format(path: Location) -> str:
    if (suffix := split_name(path.name)[1]) in _OTHER_DATA:
        return (
            f"{_shown(path)} is in the format {suffix}, which has no reader here. Open it with its own library, and "
            "load the list or dataset of examples that this gives."
        )
    return (
        f"Cannot tell the format of {_shown(path)} from its name. Pass format= (--format), one of {', '.join(FORMATS)}."
    )


def _saved_dataset(folder: Location) -> list[File]:
    """What `datasets.Dataset.save_to_disk` wrote."""
    state = (folder / "state.json").read_bytes()
    try:
        return [File(folder / Path(entry["filename"]).name, "arrow") for entry in json.loads(state)["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / 'state.json'} does not list the dataset's files. Save it again.") from None


# What the names of files and folders say


def _has_word(pattern: str, part: str) -> bool:
    return re.search(rf"(?<![a-z0-9])(?:{pattern})(?![a-z])", part, re.IGNORECASE) is not None


def _is_of_split(parts: tuple[str, ...], split: str) -> bool:
    """Whether the name is a word in these parts of a path. The nearest part that names any split decides."""
    for part in reversed(parts):
        if _has_word(re.escape(split), part):
            return True
        if split in _SPLITS and _has_word("|".join(_SPLITS.values()), part):
            return _has_word(_SPLITS[split], part)
    return False


def _splits_among(paths: list[tuple[str, ...]]) -> list[str]:
    return [split for split in _SPLITS if any(_is_of_split(parts, split) for parts in paths)]


def _partitions(paths: Iterable[tuple[str, ...]]) -> list[dict[str, Any]]:
    """For each path, the fields in the names of its folders, as in `lang=de`. Whole numbers if all of a field's are."""
    pairs = ([part.split("=", 1) for part in parts[:-1] if "=" in part[1:]] for parts in paths)
    found = [{unquote(key): unquote(value) for key, value in some} for some in pairs]
    texts = {key for one in found for key, value in one.items() if value != _NULL and not _WHOLE.fullmatch(value)}
    return [
        {key: None if value == _NULL else value if key in texts else int(value) for key, value in one.items()}
        for one in found
    ]
