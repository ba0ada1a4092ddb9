"""What readers work with: the options, a file, the description of a format, and the `Input` that they give."""

import lzma
import os
import sys
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa
import xxhash

from infeed.arrays.types import Ints, whole
from infeed.errors import Place, example_number
from infeed.parallel.ordered import Map, map_here
from infeed.readers.records import TEXT_NAMES, Records, choose_names, plain_name, shifted, table_records
from infeed.readers.reporting import Findings, printable
from infeed.store.dimensions import TOKENS, as_list
from infeed.store.mapped import MappedFile
from infeed.store.urls import Location

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

COMPRESSIONS = {
    ".bz2": "bz2",
    ".gz": "gzip",
    ".gzip": "gzip",
    ".lz4": "lz4",
    ".lzma": "xz",
    ".xz": "xz",
    ".zip": "zip",
    ".zst": "zstd",
    ".zstd": "zstd",
}
_FIRST_FILES, _SPANS, _LEAST_SPAN, _MOST_SPAN = 64, 16, 1 << 21, 1 << 28
# The names, without an extension, of what people write about data.
DOCUMENTS = frozenset(
    {"authors", "changelog", "citation", "copying", "licence", "license", "notice", "readme", "requirements"}
)
# What opening a compressed file, and reading from it, raise if it is damaged.
DAMAGE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)


@dataclass(frozen=True)
class ReadOptions:
    """The options that decide what is read."""

    columns: Mapping[str, str] | None = None  # from the new names of the fields to keep, to their names in the data
    format: str | None = None
    has_tokenizer: bool = False
    tokenize: tuple[str, ...] = ()  # fields that hold text, beside those with the usual names
    split: str | None = None
    skips: bool = False  # whether bad records are left out
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    irregular: frozenset[str] = frozenset()  # fields that are meant to have nulls, or inner lists of different lengths
    has_processor: bool = False  # whether chats may have images and audio, which it takes undecoded
    separator: int | None = None  # the token between the documents of flat files

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "ReadOptions":
        """From the arguments of `load`, `prepare` or `stream`, by name."""
        tokenize = tuple(as_list(given["tokenize"] or ()))
        if (split := given.get("split")) is not None and not (isinstance(split, str) and split):
            raise ValueError(f'split must be a name such as "train"; got {split!r}.')
        if (on_error := given.get("on_error", "raise")) not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip"; got {on_error!r}.')
        if not isinstance(storage := given.get("storage_options"), Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(storage).__name__}.")
        columns = _parse_columns(given["columns"])
        named = (name for option in ("optional", "unplanned") for name in as_list(given.get(option) or ()))
        irregular = frozenset(name.removesuffix(":1") for name in named)
        has_tokenizer = given["tokenizer"] is not None
        separator = None if given.get("separator") is None else whole("separator", given["separator"], 0)
        reading = given.get("format"), has_tokenizer, tokenize, split, on_error == "skip", storage, irregular
        return cls(columns, *reading, separator=separator)


def _parse_columns(columns: Any) -> Mapping[str, str] | None:
    if columns is None:
        return None
    columns = dict(columns) if isinstance(columns, Mapping) else {name: name for name in as_list(columns)}
    if not columns or not all(isinstance(name, str) for pair in columns.items() for name in pair):
        raise ValueError(f"columns must name at least one field, and only fields; got {columns!r}.")
    return dict(columns)


class Span(NamedTuple):
    """A part of a file that can be read on its own: bytes, or the groups of rows that its format has."""

    start: int
    end: int
    before: int  # the lines or rows


def span_size(size: int, number: int = 0) -> int:
    """In bytes, for the file of this `size` and `number`. The first files give enough tasks for many workers."""
    return min(max(size // _SPANS, _LEAST_SPAN), _MOST_SPAN) if number < _FIRST_FILES else _MOST_SPAN


@dataclass(frozen=True)
class File:
    """A data file on a disk or in a store."""

    path: Location
    format: str  # the name of a `Format`
    partition: dict[str, Any] = field(default_factory=dict, compare=False)  # fields in the names of its folders
    is_found: bool = field(default=False, compare=False)  # whether a folder or a glob gave it, among others
    span: Span | None = None  # if only that is to be read
    maps: dict[Path, MappedFile] = field(default_factory=dict, compare=False, init=False, repr=False)

    def mapped(self, part: Location) -> pa.Buffer:
        """The bytes of the local file, or of another `part` of it, to read in place. A copy gives the same."""
        assert isinstance(part, Path)
        return self.maps.setdefault(part, MappedFile(part)).content()

    @property
    def compression(self) -> str | None:
        suffix = self.path.suffix.lower()
        return "gzip" if suffix == ".tgz" else COMPRESSIONS.get(suffix)

    def open(self) -> tuple[Any, Any]:
        """The file as it is stored, which the caller closes, and a stream of its uncompressed bytes."""
        path = self.path
        stored = pa.OSFile(os.fsencode(path)) if isinstance(path, Path) else pa.PythonFile(path.open(), "r")
        match self.compression:
            case None:
                return stored, stored
            case "xz":
                return stored, lzma.LZMAFile(stored)
            case "zip":
                return stored, self._only_member(stored)
            case "zstd":  # Arrow refuses the windows of `zstd --long`.
                return stored, zstd.ZstdFile(stored, options={zstd.DecompressionParameter.window_log_max: 31})
        return stored, pa.CompressedInputStream(stored, self.compression)

    def _only_member(self, stored: Any) -> Any:
        try:
            archive = zipfile.ZipFile(stored)
            names = [one.filename for one in archive.infolist() if not one.is_dir()]
            if len(names := [name for name in names if not name.startswith("__MACOSX/")]) == 1:
                return archive.open(names[0])
        except (zipfile.BadZipFile, RuntimeError) as error:  # The second is for passwords and unknown methods.
            raise ValueError(f"{self} cannot be unpacked ({error!s:.100}). Fetch it again, or unzip it.") from None
        raise ValueError(f"{self} holds {len(names):,} files, and not one. Unzip it, and load the folder.")

    def row(self, index: int) -> str:
        """Names a row of a file that has no lines."""
        return f"{self}, row {index}"

    def __str__(self) -> str:
        """A name may hold line breaks, or bytes that are not UTF-8."""
        return printable(str(self.path))


SpansOf: TypeAlias = Callable[[list[tuple[File, str, int]]], Iterator[list[Span]]]  # by its digest and `span_size`


class Reading:
    """One pass over some files: what the reader of each is given, and where it notes what it finds."""

    def __init__(self, files: list[File], options: ReadOptions) -> None:
        self.files, self.options, self.findings = files, options, Findings()
        self.skipped = self.findings if options.skips else None  # where bad records go, unless they raise
        self._stored_names = {new: plain_name(old) for new, old in (options.columns or {}).items()}
        self.picked = set(self._stored_names.values())  # the columns that `columns=` names
        self.tokenised = {plain_name(self.stored_name(name)) for name in options.tokenize}
        self._shared: dict[Callable[..., Any], Any] = {}

    def stored_name(self, name: str) -> str:
        """What the files call the field that will have this name."""
        return self._stored_names.get(name, name)

    def once(self, work: Callable[["Reading"], T]) -> T:
        """The result of `work`, for what a format must know of all its files before it reads one."""
        if work not in self._shared:
            self._shared[work] = work(self)
        result: T = self._shared[work]
        return result


@dataclass(frozen=True)
class Format:
    """A kind of file. To add one, write its reader and enter it in `formats.FORMATS`.

    Args:
        suffixes: How its files' names end, in lower case, before any suffix of a compression.
        read: Gives the records of one file, under the names that they have there.
        in_place: Gives a table over the file's own bytes, or None if this file must be converted first.
        parts: For a format that is stored as several files: all of them, given any one. The first names the whole.
        spans: Cuts a file into some of about so many bytes, if `read` can take those.
        is_surveyed: Whether reading any file takes a look at all of them.
    """

    suffixes: tuple[str, ...]
    read: Callable[[File, Reading], Iterator[Records]]
    in_place: Callable[[File, ReadOptions], pa.Table | None] | None = None
    parts: Callable[[Location], list[Location]] = lambda path: [path]
    spans: Callable[[File, int], list[Span]] = lambda file, size: []
    is_surveyed: bool = False


class Input(ABC):
    """Data that can be read from start to end, any number of times."""

    aligned = False  # whether each field comes from files of its own
    lies_in_files = False  # whether it is pickled as their paths
    is_span = False  # whether it is a piece that was cut from a file or a table, and so is of a bounded size
    origin: str | None = None  # where it comes from, which is the same for all its versions

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.findings = Findings()  # of the latest reading
        self.starts: list[str | None] = []  # likewise: a digest of the first record of each file

    @abstractmethod
    def read(self) -> Iterator[Records]:
        """The records, with the columns asked for, cut into the same parts at every call."""

    @abstractmethod
    def digest(self, each: Map = map_here) -> str:
        """A digest of all the content. `each` may share out the work."""

    @property
    @abstractmethod
    def size(self) -> int:
        """About how many bytes it has."""

    def pieces(self, spans_of: SpansOf) -> list[tuple[str, "Input"]]:
        """The inputs that it is made of, which any process can read, each with a digest. None if it cannot be cut.

        It follows a call of `digest`. `spans_of` cuts large files.
        """
        return []

    def check_piece(self, piece: "Input", starts: list[str | None]) -> None:  # noqa: B027
        """Is shown the `starts` of each of its pieces in turn, once that has been read."""

    def in_place(self) -> "TableInput | None":
        """The data as one table, if that takes no copy."""
        return None


class TableInput(Input):
    """Those `rows` of an Arrow table, or all."""

    mapped: Sequence[MappedFile] = ()  # the files that the table lies in
    originals: Any = None  # the dataset that it is from, if that gives the same examples in a form of its own

    def __init__(self, table: pa.Table, rows: Ints | None, options: ReadOptions, place: Place = example_number) -> None:
        super().__init__("The table", options)
        self.table, self.rows, self.place = pick(table, options.columns, place), rows, place

    def read(self) -> Iterator[Records]:
        picked = frozenset(self.options.columns or ()) - self.options.irregular
        return (replace(some, picked=picked) for some in table_records(self.table, self.rows, self.place))

    @property
    def size(self) -> int:
        return int(self.table.nbytes * (1 if self.rows is None else len(self.rows) / max(1, self.table.num_rows)))

    def pieces(self, spans_of: Any) -> list[tuple[str, Input]]:
        count, found = self.table.num_rows if self.rows is None else len(self.rows), []
        for first in range(0, count, step := max(1, span_size(self.size) * count // max(1, self.size))):
            table = self.table.slice(first, step) if self.rows is None else self.table
            piece = _Rows(table, None if self.rows is None else self.rows[first:][:step], self, first)
            found.append((f"{self._digest}/{first}", piece))
        return list(found)

    def digest(self, each: Map = map_here) -> str:
        hasher = xxhash.xxh3_128(self.table.schema.remove_metadata().serialize())
        hasher.update(b"all" if self.rows is None else self.rows.tobytes())
        for batch in self.table.to_batches(4096):
            hasher.update(batch.serialize())
            for column in batch.columns:  # A batch is serialised without its dictionaries.
                if pa.types.is_dictionary(column.type):
                    hasher.update(pa.record_batch({"": column.dictionary}).serialize())
        self._digest = str(hasher.hexdigest())
        return self._digest

    def has_only_ids(self) -> bool:
        """Whether there are token ids, and no text that a tokenizer would be meant for."""
        return TOKENS in self.table.column_names and TEXT_NAMES.isdisjoint(self.table.column_names)

    def in_place(self) -> "TableInput | None":
        return None if self.options.skips else self


class _Rows(TableInput):
    """Some of a table, from the row `first` of the `whole` on. A copy has only their values."""

    is_span = True

    def __init__(self, table: pa.Table, rows: Ints | None, whole: TableInput, first: int) -> None:
        Input.__init__(self, whole.name, whole.options)
        self.table, self.rows, self.place = table, rows, shifted(whole.place, first)
        self._parts: list[Records] | None = None

    def read(self) -> Iterator[Records]:
        return super().read() if self._parts is None else iter(self._parts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"table": None, "rows": None, "_parts": [records.compact() for records in self.read()]}


def pick(table: pa.Table, columns: Mapping[str, str] | None, place: Place) -> pa.Table:
    """Keep and rename `columns`."""
    choose_names(table.column_names, None, place)  # It refuses two columns of one name.
    records = Records(dict(zip(table.column_names, table.columns, strict=True)), table.num_rows, place)
    for name, values in records.with_paths((columns or {}).values()).columns.items():
        if name not in records.columns:
            table = table.append_column(name, replace(records, columns={name: values}).to_arrow()[name])
    names = choose_names(table.column_names, columns, place)
    return table.select(list(names.values())).rename_columns(list(names))
