"""What the names in a folder say: which files are data, of which split and partition, and when that is in doubt."""

import re
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from infeed.readers.formats import FORMATS, format_of, split_name
from infeed.readers.input import DAMAGE, DOCUMENTS, File
from infeed.store.urls import Location

Names: TypeAlias = tuple[str, ...]  # those of a file's folders, and then its own

ALL_SPLITS = "*"
LINES = ("text", "ids")  # the formats that have a value on each line, and no records


def _suffixes(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The words that name each of the usual splits.
_SPLITS = {
    "train": "(?:train|training)(?:set|data)?",
    "validation": "(?:validation|valid|val|dev|eval)(?:set|data)?",
    "test": "(?:test|testing|held[-_]?out|hold[-_]?out)(?:set|data)?",
}
_ONE_BY_ONE = "name the files to read, by their paths or a glob"

# What programs and people leave beside data. A file in a format of records, such as `license.jsonl`, is never one.
_SIDE_FILES = ("dataset_info.json", "dataset_infos.json", "desktop.ini", "thumbs.db")
_PROSE = _suffixes(".html .md .pdf .rst")
# What makes, checks or describes data: code, settings, logs, checksums and tokenizers.
_TOOLS = _suffixes(
    ".bat .bib .cff .cfg .crc .dvc .ini .ipynb .jinja .lock .log .md5 .model .py .pyc .r .sh .sha1 .sha256 .sizes "
    ".sql .toml .vocab .yaml .yml"
)
_TOOL_NAMES = ("dockerfile", "makefile", "md5sums", "sha256sums", "version")
# What the records of a manifest point to.
_MEDIA = _suffixes(
    ".aac .avi .avif .bmp .dcm .flac .gif .jpeg .jpg .m4a .mkv .mov .mp3 .mp4 .nii .ogg .opus .pcm .png .sph .svg .tif "
    ".tiff .wav .webm .webp"
)
# Files in a format that has no reader here. They hold examples, or else what a manifest points to.
_OTHER_DATA = _suffixes(".avro .h5 .hdf5 .lance .mds .npy .npz .orc .pickle .pkl .pt .safetensors .tfrecord .tfrecords")
# What may follow the extension of a data file that cannot be read as it is: a compression, or an unfinished download.
_UNREADABLE = (".7z", ".br", ".crdownload", ".incomplete", ".lz", ".lzo", ".part", ".rar", ".snappy", ".sz", ".z")
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}

_NULL = "__HIVE_DEFAULT_PARTITION__"
_SHARD = re.compile(r"(.*?)([0-9]+)[-_]of[-_]([0-9]+)")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def is_side_file(path: Location) -> bool:
    """Whether a file is surely no data. `LICENSE.txt` is none, but `license.txt` may be."""
    stem, suffix = split_name(path.name)
    if stem.lower() in DOCUMENTS and format_of(path) in (None, "text"):
        return stem.isupper() or stem.lower() == "readme" or not suffix or suffix in _PROSE
    return is_hidden(path.name) or path.name.lower() in _SIDE_FILES


def unknown_format(file: File) -> str:
    if (suffix := split_name(file.path.name)[1]) in _OTHER_DATA:
        return (
            f"{file} is in the format {suffix}, which has no reader here. Open it with its own library, and load the "
            "list or dataset of examples that this gives."
        ) + " If it is one array of token ids, pass separator= (--separator) instead." * (suffix == ".npy")
    return f"Cannot tell the format of {file} from its name. Pass format= (--format), one of {', '.join(FORMATS)}."


def _has_folder(folder: Location, name: str) -> bool:
    with suppress(OSError):  # One may be allowed to read files, and not to look around them.
        return (folder / name).is_dir()
    return False


def check_complete(folders: Iterable[Location]) -> None:
    """Refuse folders in which not every file belongs to the table, or in which some are yet to come."""
    for folder in sorted({_above_partitions(folder.absolute()) for folder in folders}, key=str):
        for kind in (kind for log, kind in _TABLE_LOGS.items() if _has_folder(folder, log)):
            raise ValueError(
                f"{folder} is a {kind} table, whose files also hold the rows that were deleted or updated. Read it "
                f"with a {kind} library and load the Arrow table that this gives, or pass a list of its files."
            )
        if _has_folder(folder, "_temporary") and not (folder / "_SUCCESS").exists():
            raise ValueError(
                f"{folder} has Spark's _temporary and no _SUCCESS, so it is incomplete. Let the job finish; to read "
                "the parts that are there, pass a list of them."
            )


def check_all_shards(files: list[File]) -> None:
    """Refuse a folder that has only some of the files that are numbered as in `train-00003-of-00008`."""
    numbers = defaultdict[tuple[Names, str, int], dict[int, File]](dict)
    for file in files:
        if shard := _SHARD.match(file.path.name):
            numbers[file.path.parts[:-1], shard[1], int(shard[3])][int(shard[2])] = file
    for (_, start, total), found in numbers.items():
        if len(found) < total:
            file = found[min(found)]
            raise ValueError(
                f"{file} is one of {total:,} shards, and only {len(found):,} are there, so the data is incomplete. "
                f"Fetch or write the rest. To read those that are there, name them by a glob such as {start + '*'!r}."
            )


def without_links(files: list[File]) -> list[File]:
    """A file that has several names in a folder counts once."""
    by_target: dict[Any, File] = {}
    for file in files:
        found = file.path.stat() if file.is_found and isinstance(file.path, Path) else None
        target = (found.st_dev, found.st_ino) if found and found.st_ino else file
        by_target.setdefault((target, ascii(file.partition)), file)
    return list(by_target.values())


def _above_partitions(folder: Location) -> Location:
    return _above_partitions(folder.parent) if "=" in folder.name else folder


def data_among(files: list[File], format: str | None) -> list[File]:
    """Those files of a folder or a glob that are its data. A file's `format` is empty if its name shows none."""
    data = _without_tars(_without_documents([file for file in files if file.format]), format)
    _check_others([file for file in files if not file.format], data)
    if not format:
        _check_formats(data)
    return data


def _without_documents(files: list[File]) -> list[File]:
    """Beside records, `license.txt` is a licence. Among other text files it may be a topic, so it is refused."""
    named = (file for file in files if split_name(file.path.name)[0].lower() in DOCUMENTS)
    documents = [file for file in named if format_of(file.path) == "text"]
    data = [file for file in files if file not in documents]
    if documents and data and all(file.format in LINES for file in data):
        raise ValueError(
            f"{documents[0]} may be data or a note on it. If it is a note, start its name with _. If it is data, "
            "rename it, or pass a list of the files."
        )
    return data or documents


def _without_tars(files: list[File], format: str | None) -> list[File]:
    """Beside other data, a tar file is most often the download that the data was unpacked from."""
    tars = [file for file in files if format_of(file.path) == "tar"]
    if format == "tar":
        return tars or files
    if format or len(tars) in (0, len(files)):
        return files
    for tar in (tar for tar in tars if not _is_unpacked(tar)):
        other = next(file for file in files if file.format != "tar")
        raise ValueError(
            f"{tar} lies beside other data, such as {other}, and is not unpacked there. To read the tar files, pass "
            f'format="tar". To read the others, {_ONE_BY_ONE}.'
        )
    return [file for file in files if file.format != "tar"]


def _is_unpacked(file: File) -> bool:
    """Whether a tar or zip file has only files that lie beside it too, or in a folder of its name."""
    if not (isinstance(path := file.path, Path) and (file.format == "tar" or file.compression == "zip")):
        return False
    with suppress(tarfile.TarError, *DAMAGE):
        if file.format == "tar":
            stored, stream = file.open()
            with stored, tarfile.open(fileobj=stream, mode="r|") as tar:
                names = [member.name for member in tar if member.isfile()]
        else:
            with zipfile.ZipFile(path) as packed:
                names = packed.namelist()
        names = [name for name in names if not any(map(is_hidden, Path(name).parts))]
        folders = path.parent, path.parent / path.name.partition(".")[0]
        return bool(names) and any(all((folder / name).exists() for name in names) for folder in folders)
    return False


def _check_others(others: list[File], data: list[File]) -> None:
    """Refuse files of unknown format, unless their kind goes with such data, as audio does with its manifest."""
    folders = {file.path.parent for file in data}
    are_notes = all(file.format in ("json", "text") for file in data)
    has_records = any(file.format not in LINES for file in data)
    described = {(file.path.parent, split_name(file.path.name)[0]) for file in data if file.format == "json"}
    for file in others:
        stem, suffix = split_name(file.path.name)
        if suffix in _UNREADABLE and format_of(stem):
            raise ValueError(
                f"{file} is data that cannot be read as it is. Unpack it or finish fetching it; to do without it, "
                f"{_ONE_BY_ONE}."
            )
        if suffix in _OTHER_DATA and (are_notes or file.path.parent in folders):
            beside = data and f" Files such as {data[0]} may only describe it. If they are data, {_ONE_BY_ONE}."
            raise ValueError(unknown_format(file) + (beside or ""))
        is_tool = suffix in _TOOLS or stem.lower() in _TOOL_NAMES
        goes_with_records = suffix in _PROSE | _MEDIA | _OTHER_DATA and (file.path.parent, stem) not in described
        if data and not (is_tool or (has_records and goes_with_records) or _is_unpacked(file)):
            raise ValueError(
                f"{file} may be data, but its name shows no format that can be read. If it is no data, start its name "
                f"with _, or {_ONE_BY_ONE}. If it is, give it the extension of its format, or pass format= (--format)."
            )


def _check_formats(files: list[File]) -> None:
    """Refuse copies of one file, and text files beside records."""
    by_stem: dict[Names, File] = {}
    for file in files:
        if (first := by_stem.setdefault((*file.path.parts[:-1], split_name(file.path.name)[0]), file)) is not file:
            raise ValueError(
                f"{first} and {file} seem to be the same data, which would come twice. Remove one, or {_ONE_BY_ONE}."
            )
    texts, records = ([file for file in files if (file.format in LINES) == kind] for kind in (True, False))
    if texts and records:
        raise ValueError(
            f"{texts[0]} lies beside records such as {records[0]}, so it may be no data. Move it away, or "
            f"{_ONE_BY_ONE}."
        )


def _has_word(pattern: str, part: str) -> bool:
    return re.search(rf"(?<![a-z0-9])(?:{pattern})(?![a-z])", part, re.IGNORECASE) is not None


def is_of_split(parts: Names, split: str) -> bool:
    """Whether the name is a word in these parts of a path. The nearest part that names any split decides."""
    for part in reversed(parts):
        if _has_word(re.escape(split), part):
            return True
        if split in _SPLITS and _has_word("|".join(_SPLITS.values()), part):
            return _has_word(_SPLITS[split], part)
    return False


def splits_among(paths: list[Names]) -> list[str]:
    return [split for split in _SPLITS if any(is_of_split(parts, split) for parts in paths)]


def check_one_split(paths: list[Names], where: str) -> None:
    """Refuse files of different splits. Those that are all named like `train_val` are of one."""
    if len({tuple(splits_among([parts])) for parts in paths} - {()}) > 1:
        splits = splits_among(paths)
        raise ValueError(
            f"{where} holds the splits {splits}. To read one of them, pass split={splits[0]!r} (--split); to read "
            f"them all as one, pass split={ALL_SPLITS!r}."
        )
    others = {_letters(parts) for parts in paths if not splits_among([parts])}
    for parts in (parts for parts in paths if others and splits_among([parts]) in (["validation"], ["test"])):
        pattern = _SPLITS[splits_among([parts])[0]]
        # The word may be a topic's, unless it is all of a name, or all that tells two names apart.
        if (
            any(re.fullmatch(pattern, _letters((part,))) for part in parts)
            or re.sub(pattern, "", _letters(parts)) in others
        ):
            raise ValueError(
                f"{where} holds {'/'.join(parts)!r}, which seems to be held out, beside files of no split. To read "
                f"those alone, {_ONE_BY_ONE}. To read all as one, pass split={ALL_SPLITS!r} (--split)."
            )


def _letters(parts: Names) -> str:
    """Of a path, without its extension and the numbers of its shards."""
    return re.sub(r"[0-9][-_]of[-_]|[^a-z]", "", "".join([*parts[:-1], split_name(parts[-1])[0]]).lower())


def partitions(paths: Iterable[Names]) -> list[dict[str, Any]]:
    """For each path, the fields in the names of its folders, as in `lang=de`. Whole numbers if all of a field's are."""
    pairs = ([part.split("=", 1) for part in parts[:-1] if "=" in part[1:]] for parts in paths)
    found = [{unquote(key): unquote(value) for key, value in some} for some in pairs]
    texts = {key for one in found for key, value in one.items() if value != _NULL and not _WHOLE.fullmatch(value)}
    return [
        {key: None if value == _NULL else value if key in texts else int(value) for key, value in one.items()}
        for one in found
    ]
