"""Making an input into prepared data: listing the tasks, having them done, and writing the manifest."""

import base64
import errno
import json
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import xxhash

from infeed.errors import Place
from infeed.parallel.ordered import Map, map_here
from infeed.readers.formats import FORMATS
from infeed.readers.input import File, Input, Span
from infeed.readers.json_records import RARE
from infeed.readers.reporting import Findings, ProgressLine
from infeed.sources.as_input import SourceInput
from infeed.sources.media_files import media_digest
from infeed.sources.options import Options
from infeed.sources.tasks import Converter, Progress, Task
from infeed.store.arrow_types import Unfit, is_json
from infeed.store.cache import MANIFEST, Version, cache_entry, cache_root, use_entry
from infeed.store.describing import Described, merged
from infeed.store.dimensions import Dimensions
from infeed.store.errors import Damaged
from infeed.store.exact import is_exact
from infeed.store.fingerprint import derived
from infeed.store.manifest import RECORDS, VERSION, Json, Planning, read_manifest
from infeed.store.prepared import Folder
from infeed.store.urls import Location
from infeed.store.writer import (
    Form,
    Target,
    Writer,
    complete,
    journal_name,
    read_journal,
    write_index,
    write_journal,
)
from infeed.text.tokenising import Seen

# Part of every key. Raise it when the same input and options come to give other examples or other blocks.
_RECIPE = 7
_MOST_AT_ONCE = 1 << 27  # bytes of part files that one process describes. Beyond that, each is described on its own.


def version_of(found: Input, content: str, options: Options) -> Version:
    """Of an input whose digest is `content`, and of the media that its chats refer to."""
    if options.read.has_processor:
        return Version(f"{found.origin} with its media", content + media_digest(found, content))
    return Version(str(found.origin), content)


def key_of(content: str, options: Options) -> str:
    """Names the result of converting an input of this version."""
    described = [VERSION, _RECIPE, content, options.read.columns]
    if options.read.skips:  # What is bad depends on the dimensions.
        dimensions = options.declared(None)[0]
        described += [sorted(dimensions.declared.items()), sorted(dimensions.fixed), dimensions.sized, dimensions.count]
        described += [sorted(dimensions.unplanned.items()), sorted(dimensions.optional)]
    identity = options.text.identity() if options.text else ""
    return str(xxhash.xxh3_128_hexdigest((json.dumps(described) + identity).encode()))


@contextmanager
def writing(folder: Location) -> Iterator[None]:
    """Say what to do about a disk that is full or read-only."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES):
            raise
        other = "choose another folder" if isinstance(folder, Path) else "set TMPDIR to another folder"
        other = "set INFEED_CACHE to another folder" if cache_root() in Path(str(folder)).parents else other
        mend = "Make it writable" if error.errno in (errno.EROFS, errno.EACCES) else "Make room"
        remedy = f"while writing {folder}. {mend} or {other}, and run again: finished files are kept"
        raise OSError(error.errno, f"{os.strerror(error.errno)} {remedy}") from error


def convert(found: Input, options: Options) -> Folder:
    """Open `found` as prepared data in the cache, converting it first if need be. What is there is checked whole."""
    version = version_of(found, content := found.digest(), options)
    key = key_of(version.content, options)

    def read(at: Path) -> Folder:
        if (manifest := read_manifest(at / MANIFEST))["key"] != key:
            raise Damaged(f"{at} was prepared from other data.")
        (folder := Folder(at, manifest)).check()
        return folder

    def build(at: Path) -> None:
        Conversion(found, options, content, version, key, Target(at, None)).run()

    with writing(cache_entry(key)):
        return use_entry(key, version if found.origin else None, build, read)


class Conversion:
    """One run of it into `target`, of an input whose digest is `content`. `each` shares out the work.

    The result depends on the input and the options alone. What earlier runs finished is kept.
    """

    def __init__(
        self,
        found: Input,
        options: Options,
        content: str,
        version: Version,
        key: str,
        target: Target,
        each: Map = map_here,
    ) -> None:
        self._found, self._options, self._content, self._version = found, options, content, version
        self._target, self._each, self._kept = target, each, set[str]()  # the names of journals that are to stay
        self._key, self._converter = key, Converter(found, options)

    def run(self) -> Json:
        """Returns the manifest."""
        found, is_cached = self._found, self._target.block is None
        pieces = [] if is_cached else found.pieces(self._spans)
        form = self._write(pieces if len(pieces) > 1 else [(pieces[0][0] if pieces else self._content, found)])
        if len(pieces) > 1 and RARE in form.schema.names:  # Which fields are rare depends on all the records before.
            self._converter, self._kept = Converter(found, self._options), set()
            form = self._write([(self._content, found)])
        manifest = self._description()
        manifest |= self._described(form, bool(manifest["text"]), Planning(**manifest["planning"]))
        complete(self._target.folder, manifest, () if is_cached else self._kept)
        return manifest

    def _spans(self, files: list[tuple[File, str, int]]) -> Iterator[list[Span]]:
        cuts = [(file, size, self._target.folder / f".cuts-{digest}-{size}.json") for file, digest, size in files]
        self._kept.update(journal.name for *_, journal in cuts)
        return self._each(_spans_of, cuts)

    def _list(self, pieces: list[tuple[str, Input]]) -> list[Task]:
        settled = key_of(self._version.content.removeprefix(self._content) + self._converter.key, self._options)
        self._target, numbered = self._target.with_tasks(settled + digest for digest, _ in pieces)
        return [Task(*task, piece, task is numbered[0]) for task, (_, piece) in zip(numbered, pieces, strict=True)]

    def _write(self, pieces: list[tuple[str, Input]]) -> Form:
        """Have all the part files written, and return the form that holds them all."""
        found, form, self._tasks = self._found, None, self._list(pieces)
        self._shards: list[list[Json]] = []
        self._yields: list[int] = []
        self._findings, seen = Findings(), Seen()
        each = map_here if len(pieces) == 1 and not (self._options.on_ray and found.lies_in_files) else self._each
        with ProgressLine("Preparing") as line:
            self._converter.progress = progress = Progress(line, len(pieces))
            results = each(partial(self._converter.write, self._target), self._tasks)
            for task, done in zip(self._tasks, results, strict=True):
                found.check_piece(task.piece, done.starts)
                for shard in done.shards:
                    own = Form.from_json(shard["form"])
                    form = form.merged(own, shard["where"]) if form else own
                self._shards.append(done.shards)
                self._yields += done.yields
                self._findings.add(done.findings)
                seen.add(done.seen)
                progress.finish(sum(done.yields))
        journals = [journal_name(task.number, task.key) for task in self._tasks]
        if found.digest(self._each) != self._content:
            for name in journals:
                (self._target.folder / name).unlink()
            raise ValueError(f"{found.name} changed while it was being read. Run again once it is complete.")
        self._kept.update(journals)
        self._converter.tokenising.conclude(seen)
        if form is None:
            raise self._findings.nothing_left(found.name)
        self._findings.check_kept(sum(self._yields), found.name)
        return form

    def _description(self) -> Json:
        """The keys of the manifest that say what was read."""
        found, options, tokenising = self._found, self._options, self._converter.tokenising
        text, planning, read = tokenising.info, Planning(), self._content if options.text else None
        if isinstance(found, SourceInput):
            text, planning, read = found.text or text, found.planning, found.input_fingerprint or read
        given = {"text": options.text and options.text.given(), "columns": list((options.read.columns or {}).items())}
        made = tokenising.dimensions(planning.under(Dimensions()))
        declared = [[name, axis, dim] for (name, axis), dim in made.declared.items()]
        planning = replace(planning, separate=sorted({*planning.separate, *tokenising.separate}), declared=declared)
        return {
            "version": VERSION,
            "key": self._key,
            "examples": sum(self._yields),
            "source": found.name,
            "text": text and asdict(text),
            "input_fingerprint": derived(read, given) if read and any(given.values()) else read,
            "warnings": self._findings.messages(),
            "skipped": self._findings.listed(),
            "planning": asdict(planning),
        } | ({"yields": self._yields} if self._target.block is None else {})

    def _described(self, form: Form, is_text: bool, planning: Planning) -> Json:
        """The other keys, once all the part files have one form, and an index."""
        target, form = self._target, self._finished(form, None)
        binds = planning if target.block and not planning.fields else None
        parts = [shard["part"] for shards in self._shards for shard in shards]
        found = None
        if binds and sum(part["size"] for part in parts) > _MOST_AT_ONCE and self._is_divisible(form):
            self._finished(form, (is_text, binds))
            found = merged([Described(*shard["described"]) for shards in self._shards for shard in shards])
        if found is None:
            write = partial(write_index, target.folder, parts, form=form, is_text=is_text, planning=binds)
            ((keys, index),) = self._each(write, [target.free("index", ".bin")])
            found = keys, [index]
        schema = base64.b64encode(form.stored.serialize()).decode()
        return found[0] | {"schema": schema, "parts": parts, "indexes": found[1]}

    def _is_divisible(self, form: Form) -> bool:
        """Whether each file can be described without the others, whose values neither set a type nor share a record."""
        shares_records = isinstance(self._found, SourceInput) and RECORDS in form.schema.names
        return not (shares_records or any(is_json(kind) or is_exact(kind) for kind in form.schema.types))

    def _finished(self, form: Form, describing: tuple[bool, Planning] | None) -> Form:
        """Have the files widened to `form`, or to the one that is returned, and perhaps described."""
        while True:
            due = [
                number
                for number, shards in enumerate(self._shards)
                if any(describing or Form.from_json(shard["form"]) != form for shard in shards)
            ]
            work, unfit = partial(_finish, self._target, form, describing, self._found.name), None
            for number, result in zip(due, self._each(work, [self._tasks[n][:2] for n in due]), strict=True):
                unfit = unfit or result[1]
                self._shards[number] = result[0]
            if unfit is None:
                return form
            form = form.avoiding(Unfit(*unfit))


def _spans_of(cut: tuple[File, int, Location]) -> list[Span]:
    """Finding them may take reading all of the file, so they are kept."""
    file, size, journal = cut
    if (spans := read_journal(journal).get("spans")) is None:
        spans = FORMATS[file.format].spans(file, size)
        write_journal(journal, {"spans": spans})
    return [Span(*span) for span in spans]


def _finish(
    target: Target, form: Form, describing: tuple[bool, Planning] | None, name: str, task: tuple[int, str]
) -> tuple[list[Json], tuple[str, str] | None]:
    """The task's shards, and the arguments of any Unfit. That is not raised, since the other tasks are under way."""
    with Writer(target, *task, checks=False) as writer:
        try:
            writer.widen(form, name)
        except Unfit as error:
            return writer.shards, (str(error), error.field)
        if describing:
            writer.describe(form, *describing)
        return writer.shards, None


def origins(found: Input, options: Options, folder: Folder) -> Place:
    """Names an example of the `folder` that `convert` gave by the record that it came from. Slow, for messages."""

    def place(index: int) -> str:
        firsts, converter = [0, *accumulate(folder.manifest["yields"])], Converter(found, options)
        number = bisect_right(firsts, index) - 1
        for records in islice(converter.tokenising.parts, number, number + 1):
            kept = converter.storing.sound(made := converter.tokenising.alone(records))[0]
            return made.examples.place(int(kept[index - firsts[number]]))
        return found.name

    return place
