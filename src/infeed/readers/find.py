"""From paths, folders and globs to files, each with its format."""

import glob
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from operator import attrgetter
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from infeed.readers.folders import is_of_split, partition_columns, splits_among, warn_of_tables
from infeed.readers.input import DAMAGE as DAMAGE  # MOVED
from infeed.readers.input import File as File  # MOVED
from infeed.readers.remote import RemotePath, url_of
from infeed.store.cache import MANIFEST, MARKER
from infeed.store.urls import is_url, safe_name

AnyPath: TypeAlias = Path | RemotePath


_EXTENSIONS = {
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "csv": (".csv",),
    "ids": (".ids",),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson", ".jsonlines"),
    "megatron": (".idx", ".bin"),
    "parquet": (".parquet", ".pq", ".parq"),
    "tar": (".tar", ".tgz"),
    "text": (".txt", ".text"),
    "tsv": (".tsv", ".tab"),
}
_FORMATS = {extension: name for name, extensions in _EXTENSIONS.items() for extension in extensions}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "thumbs", "desktop")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_prepared(path: AnyPath) -> bool:
    """Whether this is a folder that `prepare` wrote, or began to."""
    return (path / MARKER).exists() or ((path / MANIFEST).exists() and (path / "shard-00000.arrow").exists())


def format_of(path: AnyPath) -> str | None:
    suffix = path.suffix.lower()
    return _FORMATS.get(Path(path.stem).suffix.lower() if suffix in _COMPRESSIONS else suffix)


def _looks_like_path(text: str) -> bool:
    if is_url(text) and not any(map(str.isspace, text)):  # A list of web addresses may well be texts.
        return not text.startswith(("http", "ftp")) or format_of(Path(safe_name(text))) is not None
    if "://" in text or "\n" in text or not text.strip("./"):
        return False
    if format_of(Path(text)) and (os.sep in text or " " not in text):
        return True
    return ("." in text or os.sep in text) and os.path.exists(text)


def are_paths(values: Any) -> bool:
    """Whether this is a list of paths rather than of texts. Half will do, so that a misspelt path is not text."""
    if not isinstance(values, list | tuple) or not values or not all(map(is_path, values)):
        return False
    sample = values[:64]
    if not all(isinstance(value, str) for value in sample) or all(v.strip("./") and os.path.isdir(v) for v in sample):
        return True
    return 2 * sum(map(_looks_like_path, sample)) >= len(sample)


def find_files(
    paths: Iterable[Any], format: str | None, split: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> list[File]:
    """The files of each path in turn; those of a folder or a glob are sorted by name."""
    if format is not None and format not in _EXTENSIONS:
        raise ValueError(f"format must be one of {', '.join(_EXTENSIONS)}; got {format!r}.")
    files: list[File] = []
    paths, names = list(paths), []
    for given in (one for path in paths for one in _spelt_out(path)):
        root, matches, is_corrected = _matches(given, storage_options)
        given = safe_name(given) if is_url(given) else given
        # Megatron's two files are one, and a glob may match both a folder and its files.
        found = list(dict.fromkeys(file for path in matches for file in _files_at(path, format, split)))
        found = _tars_apart(found, format)
        if not found:
            raise ValueError(f"{given} holds no data file. The known extensions are {' '.join(_FORMATS)}.")
        parts = [file.path.parts[len(root.parts) :] or (file.path.name,) for file in found]
        if split is None and len(splits := splits_among(parts)) > 1:
            warnings.warn(
                f"{given} seems to hold the splits {splits}, which are read as one. To read one of them, pass "
                f"split={splits[0]!r} (--split).",
                stacklevel=2,
            )
        for file, below, partition in zip(found, parts, partition_columns(parts), strict=True):
            names.append(below)
            if split is None or is_of_split((root.name, *below), split):
                files.append(replace(file, partition=partition, is_corrected=is_corrected))
    if not files:
        raise ValueError(
            f"No file or folder in {safe_name(str(paths[0]))} is named after the split {split!r}. Those found are "
            f"{splits_among(names)}: pass one of them, or leave out split= (--split)."
        )
    warn_of_tables(file.path for file in files)
    return files


def _spelt_out(given: Any) -> Iterator[Any]:
    """`shard-{08..10}.tar` stands for three paths."""
    text = os.fspath(given)
    if not (found := _RANGE.search(text)) or os.path.exists(text):
        yield given
        return
    first, last = int(found[1]), int(found[2])
    digits = max(map(len, found.groups())) if any(end != str(int(end)) for end in found.groups()) else 0
    for number in range(first, last + 1) if first <= last else range(first, last - 1, -1):
        yield from _spelt_out(f"{text[: found.start()]}{number:0{digits}}{text[found.end() :]}")


def _tars_apart(files: list[File], format: str | None) -> list[File]:
    """Beside other data, a tar file is most often the download that the data was unpacked from."""
    tars = [file for file in files if format_of(file.path) == "tar"]
    if format == "tar":
        return tars or files
    if format or len(tars) in (0, len(files)):
        return files
    warnings.warn(
        f'Leaving out {len(tars)} tar file(s) beside other data, such as {tars[0]}. To read those, pass format="tar".',
        stacklevel=3,
    )
    return [file for file in files if file.format != "tar"]


def _matches(given: Any, storage_options: Mapping[str, Any] | None) -> tuple[PurePath, list[AnyPath], bool]:
    """The part of the path that was spelt out, what matches it, and whether folders were passed over."""
    text, paths = os.path.expanduser(os.fspath(given)), list[AnyPath]()
    if is_url(text):
        remote = RemotePath.of(url_of(text, storage_options))
        spelt, text = remote.parts, str(remote)
        if remote.exists():
            return PurePath(*spelt), [remote], False
        if glob.escape(text) != text:
            paths += remote.matches()
        elif not format_of(remote) and (index := remote.parent / f"{remote.name}.idx").exists():
            return PurePath(*index.parts), [index], False
    else:
        for path in (text, text + ".idx"):
            if os.path.exists(path):
                return Path(path), [Path(path)], False
        spelt = Path(text).parts
        paths += map(Path, sorted(glob.glob(text, recursive=True)))
    if not paths:
        raise FileNotFoundError(
            f"There is no file or folder {text!r:.200}. Check the path; to load texts, pass a list."
        )
    root = PurePath(*takewhile(lambda part: glob.escape(part) == part, spelt))

    def is_in_view(path: AnyPath) -> bool:
        folders = path.parts[len(root.parts) : None if path.is_dir() else -1]
        return not any(name.startswith(("_", ".")) and "=" not in name and name not in spelt for name in folders)

    paths = [path for path in paths if path.is_dir() or _is_data(path)] or paths
    kept = list(filter(is_in_view, paths)) or paths
    return root, kept, len(kept) < len(paths)


def _is_data(path: AnyPath) -> bool:
    return not (path.name.startswith((".", "_", "~$")) or path.stem.lower() in _NOT_DATA)


def _files_at(path: AnyPath, format: str | None, split: str | None) -> list[File]:
    if not path.is_dir():
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file, and cannot be read twice. Save it, or use infeed.stream.")
        if (found := format or format_of(path)) is None:
            raise ValueError(
                f"Cannot tell the format of {path} from its name. Pass format= (--format), one of "
                f"{', '.join(_EXTENSIONS)}."
            )
        return [File(_sibling(path, ".idx") if found == "megatron" else path, found)]
    if (path / "dataset_dict.json").exists():
        splits = sorted(entry.name for entry in path.iterdir() if entry.is_dir())
        if split in splits:
            return _files_at(path / str(split), format, split)
        raise ValueError(f"{path} holds the splits {splits}. Pass one of them as split= (--split).")
    if (path / "state.json").exists() and (path / "dataset_info.json").exists():
        return _saved_dataset(path)
    if is_prepared(path):
        raise ValueError(f"{path} holds prepared data, which is loaded on its own. Name the other files apart from it.")
    listed: list[AnyPath] = list(path.iterdir())
    listed.sort(key=attrgetter("name"))
    entries = [e for e in listed if _is_data(e) and not (e.is_dir() and is_prepared(e))]
    if unknown := [e for e in entries if not (format or e.is_dir() or format_of(e))]:
        warnings.warn(f"Leaving out {len(unknown)} file(s) of unknown format, such as {unknown[0]}.", stacklevel=2)
    left_out = set(unknown)
    return [file for entry in entries if entry not in left_out for file in _files_at(entry, format, split)]


def _saved_dataset(folder: AnyPath) -> list[File]:
    """What `datasets.Dataset.save_to_disk` wrote."""
    try:
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [File(folder / Path(entry["filename"]).name, "arrow") for entry in listed]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / 'state.json'} does not list the dataset's files. Save it again.") from None


def _sibling(path: AnyPath, suffix: str) -> AnyPath:
    for candidate in (path.with_suffix(suffix), path.with_suffix(suffix.upper())):
        if candidate.exists():
            return candidate
    raise FileNotFoundError(f"{path} is half of a Megatron dataset, and {path.with_suffix(suffix)} is missing.")


def tokens_file(index: File) -> AnyPath:
    """The `.bin` file of a Megatron index."""
    return _sibling(index.path, ".bin")
