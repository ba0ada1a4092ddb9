"""What the names of files and folders say: splits, partitions, and tables that keep a log."""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from infeed.readers.remote import RemotePath

_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|eval",
    "test": "test|testing",
}
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


def _has_word(pattern: str, parts: Iterable[str]) -> bool:
    return any(re.search(rf"(?<![a-z0-9])(?:{pattern})(?![a-z])", part, re.IGNORECASE) for part in parts)


def is_of_split(parts: tuple[str, ...], split: str) -> bool:
    """Whether the name is a word in these parts of a path. The nearest part that names any split decides."""
    for part in reversed(parts):
        if _has_word(re.escape(split), [part]):
            return True
        if split in _SPLITS and _has_word("|".join(_SPLITS.values()), [part]):
            return _has_word(_SPLITS[split], [part])
    return False


def splits_among(paths: list[tuple[str, ...]]) -> list[str]:
    return [split for split in _SPLITS if any(is_of_split(parts, split) for parts in paths)]


def partition_columns(paths: list[tuple[str, ...]]) -> list[dict[str, Any]]:
    """For each path, the fields in the names of its folders, as in `lang=de`. Whole numbers if all of a field's are."""
    pairs = ([part.split("=", 1) for part in parts[:-1] if "=" in part[1:]] for parts in paths)
    found = [{unquote(key): unquote(value) for key, value in some} for some in pairs]
    texts = {key for one in found for key, value in one.items() if value != _NULL and not _WHOLE.fullmatch(value)}
    return [
        {key: None if value == _NULL else value if key in texts else int(value) for key, value in one.items()}
        for one in found
    ]


def _has_folder(folder: Path | RemotePath, name: str) -> bool:
    with suppress(OSError):  # One may be allowed to read files, and not to look around them.
        return (folder / name).is_dir()
    return False


def warn_of_tables(files: Iterable[Path | RemotePath]) -> None:
    """Of folders in which not every file belongs to the table, or in which some are yet to come."""
    folders: set[Path | RemotePath] = set()
    for folder in {file.absolute().parent for file in files}:
        while "=" in folder.name:
            folder = folder.parent
        folders.add(folder)
    for folder in sorted(folders, key=str):
        for kind in (kind for log, kind in _LOGS.items() if _has_folder(folder, log)):
            warnings.warn(
                f"{folder} is a {kind} table, and its log is not read, so rows that were deleted or updated may be "
                f"among the examples. Read it with a {kind} library, and load the Arrow table that this gives.",
                stacklevel=2,
            )
        if _has_folder(folder, "_temporary") and not (folder / "_SUCCESS").exists():
            warnings.warn(
                f"{folder} has Spark's _temporary and no _SUCCESS, so it may be incomplete. Let the job finish.",
                stacklevel=2,
            )
