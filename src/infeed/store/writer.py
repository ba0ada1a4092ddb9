"""Writing the part files of one task of `prepare` straight into their folder, so that a killed task can continue.

The task's *journal* lies beside them, and says which of its files are finished. It stays when the folder is complete,
so that a later run over more input has no work with this task's.
"""

import base64
import os
import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from infeed.arrays.paging import mapped
from infeed.arrays.runs import even_split, starts_of
from infeed.store.arrow_types import Unfit, merge_schemas, widen
from infeed.store.blocks import PartFile, part_entry, spots_of
from infeed.store.cache import MANIFEST
from infeed.store.describing import Described, describe
from infeed.store.dimensions import TOKENS
from infeed.store.errors import Damaged
from infeed.store.fingerprint import derived
from infeed.store.index import check_index
from infeed.store.manifest import VERSION, Json, Planning, read_manifest, sealed
from infeed.store.urls import Location, anew
from infeed.store.versions import OLD_FILES, file_names

# A kill loses the open file. Files start small and double, so that it never loses most of the work. A large corpus,
# which has large blocks, starts with more tables in a file, to keep its manifest short.
_MOST_TABLES, _FOR_A_TABLE = 256, 1 << 13
_SMALL_BLOCK = 1 << 16  # bytes, up to which tables are not worth joining
_OURS = re.compile(r"shard-\d+(_\d+)?(-\d+)?\.(arrow|index)|index(-\d+)?\.bin|\.(task|cuts|draft|run)-.*")
_JOURNAL = re.compile(r"\.task-(\d+)-(\w+)\.json")


def is_data_file(name: str) -> bool:
    """Whether a file of this name in a prepared folder, of any version, is one of ours other than its manifest."""
    return bool(_OURS.fullmatch(name)) or name in OLD_FILES


def journal_name(number: int, key: str) -> str:
    return f".task-{number:05}-{key}.json"


def names_in(folder: Location) -> list[str]:
    """As they are now."""
    folder = anew(folder)
    return [entry.name for entry in folder.iterdir()] if folder.is_dir() else []


def complete(folder: Location, manifest: Json, journals: Collection[str]) -> None:
    """Write the manifest, and then delete our files that it does not list, but for these `journals`."""
    write_whole(folder / MANIFEST, sealed(manifest))
    kept = file_names(manifest).union(journals)
    for name in names_in(folder):
        if is_data_file(name) and name not in kept:
            (folder / name).unlink()


@contextmanager
def _draft(path: Location) -> Iterator[Path]:
    """A local file to write, which then appears at `path` whole, or else not at all."""
    with nullcontext(path.parent) if isinstance(path, Path) else tempfile.TemporaryDirectory(prefix="infeed-") as at:
        draft = Path(at, f".draft-{uuid.uuid4().hex}")
        try:
            yield draft
            if isinstance(path, Path):
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
                draft.replace(path)
            else:
                path.upload(draft)
        finally:
            draft.unlink(missing_ok=True)


def write_whole(path: Location, content: bytes) -> None:
    with _draft(path) as draft:
        draft.write_bytes(content)


def read_journal(path: Location) -> Json:
    """Empty if there is none, or it is damaged."""
    with suppress(Damaged, FileNotFoundError):
        return read_manifest(path)
    return {}


def write_journal(path: Location, journal: Json) -> None:
    write_whole(path, sealed(journal | {"version": VERSION}))


class Form(NamedTuple):
    """The columns of a part file."""

    schema: pa.Schema  # as they were read
    is_narrow: bool  # whether the token ids are stored in two bytes instead

    @classmethod
    def of(cls, table: pa.Table, may_narrow: bool) -> Self:
        kind = table.schema.field(TOKENS).type if TOKENS in table.column_names else None
        is_ids = isinstance(kind, pa.ListType | pa.LargeListType) and kind.value_type in (pa.int32(), pa.int64())
        if (
            not (may_narrow and is_ids)
            or table[TOKENS].null_count
            or (ids := pc.list_flatten(table[TOKENS])).null_count
        ):
            return cls(table.schema, False)
        low, high = pc.min_max(ids).as_py().values()
        return cls(table.schema, low is None or (low >= 0 and high < 1 << 16))

    def merged(self, later: "Form", where: str) -> "Form":
        """`where` names the first example that has the `later`."""
        return Form(merge_schemas(self.schema, later.schema, where), self.is_narrow and later.is_narrow)

    def avoiding(self, error: Unfit) -> "Form":
        return self._replace(schema=error.avoided(self.schema))

    @property
    def ids(self) -> str | None:
        """The dtype of the token ids, if they are stored in another."""
        return str(self.schema.field(TOKENS).type.value_type) if self.is_narrow else None

    @property
    def stored(self) -> pa.Schema:
        if not self.is_narrow:
            return self.schema.remove_metadata()
        narrow = pa.field(TOKENS, pa.list_(pa.uint16()))
        return self.schema.remove_metadata().set(self.schema.get_field_index(TOKENS), narrow)

    def store(self, table: pa.Table, where: str) -> pa.Table:
        """`table` with the `stored` schema. Raises Unfit if a value does not fit that."""
        return _with_ids_of(self.stored, widen(table, self.schema.remove_metadata(), where))

    def as_json(self) -> list[object]:
        return [base64.b64encode(self.schema.serialize()).decode(), self.is_narrow]

    @classmethod
    def from_json(cls, saved: list[object]) -> Self:
        return cls(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(str(saved[0])))), bool(saved[1]))


def _with_ids_of(schema: pa.Schema, table: pa.Table) -> pa.Table:
    if (at := schema.get_field_index(TOKENS)) < 0 or table.field(at).type == schema.field(at).type:
        return table
    kind, lists = schema.field(at).type, table[TOKENS].combine_chunks()
    # A cast of the lists would take in the values around a slice.
    ids, offsets = lists.flatten().cast(kind.value_type), lists.offsets.to_numpy()
    made = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
    return table.set_column(at, schema.field(at), made.from_arrays(offsets - offsets[0], ids, kind))


class _OpenFile:
    """A part file that is being written. Tables are cut or joined into blocks of about so many bytes, if any."""

    def __init__(self, path: Location, form: Form, block: int | None = None) -> None:
        self._block, self._waiting = block, list[pa.Table]()
        self._name, self.form, self._drafting = path.name, form, _draft(path)
        self._draft = self._drafting.__enter__()
        self._file = self._draft.open("wb")
        self._writer = pa.ipc.new_file(self._file, form.stored)
        self._rows: list[int] = []
        self._ends: list[int] = []
        self.tables = 0

    def add(self, table: pa.Table) -> None:
        """`table` has the stored schema."""
        self._waiting.append(table)
        self.tables += 1
        if (self._block or 0) <= _SMALL_BLOCK or 3 * sum(one.nbytes for one in self._waiting) >= 2 * (self._block or 0):
            self._write()

    def _write(self) -> None:
        table, self._waiting = pa.concat_tables(self._waiting), []
        batch = pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)
        blocks = max(1, min(round(table.nbytes / self._block), table.num_rows)) if self._block else 1
        for first, end in pairwise(starts_of(even_split(table.num_rows, blocks)).tolist()):
            self._writer.write_batch(batch[first:end])
            self._rows.append(end - first)
            self._ends.append(self._file.tell())

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._drafting.__exit__(GeneratorExit, GeneratorExit(), None)

    def close(self) -> Json:
        """Returns the file's entry in the manifest."""
        if self._waiting:
            self._write()
        self._writer.close()
        self._file.close()
        entry = part_entry(self._name, self._rows, self._ends, mapped(self._draft))
        self._drafting.__exit__(None, None, None)
        return entry


@dataclass(frozen=True)
class Target:
    """The folder that is written, and what holds for all its tasks."""

    folder: Location
    block: int | None  # bytes. None for an entry of the cache, which gets no narrow ids either.
    in_use: frozenset[str] = frozenset()  # the files of other data, which stays whole until the new is complete
    keeps_widened: bool = True  # whether files still count that were widened to suit other tasks

    def with_tasks(self, contents: Iterable[str]) -> tuple[Self, list[tuple[int, str]]]:
        """The number and key of a task for each of these digests. One keeps its number from an earlier run."""
        keys, seen = [], Counter[str]()
        for content in contents:
            keys.append(derived(content, seen[content]))  # A file may be given twice.
            seen[content] += 1
        journals = {found[2]: int(found[1]) for name in names_in(self.folder) if (found := _JOURNAL.fullmatch(name))}
        owners = {journals[key]: key for key in keys if key in journals}
        numbers, free = {key: number for number, key in owners.items()}, (n for n in count() if n not in owners)
        tasks = [(numbers[key] if key in numbers else next(free), key) for key in keys]
        return replace(self, keeps_widened=journals.keys() <= numbers.keys()), tasks

    def free(self, stem: str, suffix: str) -> Location:
        names = (stem + f"-{n}" * (n > 1) + suffix for n in count(1))
        return self.folder / next(name for name in names if name not in self.in_use)


class Writer:
    """Takes a task's data a table at a time, after the files that an earlier run of it finished.

    Attributes:
        shards: For each file, its `part` of the manifest, its `form`, `where` it starts, and perhaps its `described`.
        progress: What the caller said at the `checkpoint` after the last table in them. It is empty before the first.
    """

    def __init__(self, target: Target, number: int, key: str, checks: bool = True) -> None:
        """Unless it `checks`, the finished files are taken to be sound."""
        self._target, self._number, self._journal = target, number, target.folder / journal_name(number, key)
        self._open: _OpenFile | None = None
        self._where, self._is_widened = "", False
        self.shards: list[Json] = []
        self.progress: Json = {}
        journal = read_journal(self._journal)
        with suppress(Damaged):  # If anything is unsound, the work starts anew.
            if journal and (not checks or target.keeps_widened or not journal["is_widened"]):
                for shard in journal["shards"] if checks else ():
                    PartFile(target.folder, shard["part"]).content()
                self.shards, self.progress, self._is_widened = (
                    journal["shards"],
                    journal["progress"],
                    journal["is_widened"],
                )
        self._form = Form.from_json(self.shards[-1]["form"]) if self.shards else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._open:
            self._open.abandon()

    def _stem(self, shard: int) -> str:
        return f"shard-{self._number:05}" + f"_{shard:04}" * bool(shard)

    def add(self, table: pa.Table, where: str) -> None:
        """`where` names the table's first example."""
        own = Form.of(table, self._target.block is not None)
        form = self._form.merged(own, where) if self._form else own
        form = form._replace(schema=form.schema.with_metadata(own.schema.metadata or {}))
        try:
            stored = form.store(table, where)
        except Unfit as error:
            self._close_file()
            self._form = form.avoiding(error)
            return self.add(table, where)
        if self._open and form != self._open.form:
            self._close_file()
        if not self._open:
            path, self._where = self._target.free(self._stem(len(self.shards)), ".arrow"), where
            self._open = _OpenFile(path, form, self._target.block)
        self._form = form
        self._open.add(stored)

    def checkpoint(self, progress: Json, may_close: bool) -> None:
        """Call this after each table, with what a later run must know to go on from there."""
        self.progress = progress
        first = block // _FOR_A_TABLE if (block := self._target.block or 0) > _SMALL_BLOCK else 2
        if may_close and self._open and self._open.tables >= min(_MOST_TABLES, first << len(self.shards)):
            self._close_file()

    def finish(self, progress: Json) -> None:
        self.progress = progress
        self._close_file() if self._open else self._save()

    def _close_file(self) -> None:
        if self._open:
            self.shards.append({"part": self._open.close(), "form": self._open.form.as_json(), "where": self._where})
            self._open = None
            self._save()

    def _save(self) -> None:
        write_journal(self._journal, {"shards": self.shards, "progress": self.progress, "is_widened": self._is_widened})

    def widen(self, form: Form, name: str) -> None:
        """Give the files that have another form the final one. Raises Unfit if a value does not fit that."""
        for number, shard in enumerate(self.shards):
            if (own := Form.from_json(shard["form"])) != form:
                batches = PartFile(self._target.folder, shard["part"]).batches()
                self._open = _OpenFile(self._target.free(self._stem(number), ".arrow"), form)
                for batch in batches:
                    self._open.add(form.store(_with_ids_of(own.schema, pa.table(batch)), name))
                self.shards[number] = {"part": self._open.close(), "form": form.as_json(), "where": shard["where"]}
                self._open, self._is_widened = None, True
                self._save()

    def describe(self, form: Form, is_text: bool, planning: Planning) -> None:
        """Give each file an index of its own, unless it has a sound one."""
        for shard in self.shards:
            if not (shard.get("described") and is_sound(self._target.folder, shard["described"][1])):
                path = self._target.folder / shard["part"]["file"].replace(".arrow", ".index")
                shard["described"] = write_index(self._target.folder, [shard["part"]], path, form, is_text, planning)
                self._save()


def write_index(
    folder: Location, entries: list[Json], path: Location, form: Form, is_text: bool, planning: Planning | None
) -> Described:
    """Of the part files that have these entries in the manifest."""
    parts = [PartFile(folder, entry) for entry in entries]
    table = pa.Table.from_batches([batch for part in parts for batch in part.batches()])
    (keys, entry), content = describe(table, spots_of(parts), is_text, planning, form.ids)
    write_whole(path, content)
    return Described(keys, {"file": path.name} | entry)


def is_sound(folder: Location, entry: Json) -> bool:
    """Whether a part file or an index file is as its entry in the manifest says. It is read whole."""
    try:
        PartFile(folder, entry).content() if "rows" in entry else check_index(folder, entry)
    except Damaged:
        return False
    return True
