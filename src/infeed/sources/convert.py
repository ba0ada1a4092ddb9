"""Reading, tokenising and storing an input once, as prepared data, in a folder or in the cache."""

import errno
import json
import os
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from infeed.arrays.types import Ints
from infeed.errors import Place
from infeed.readers.input import Input
from infeed.readers.records import Records
from infeed.readers.reporting import Findings
from infeed.sources.as_input import SourceInput, with_exact
from infeed.sources.expected import ExpectedSchema, sample_of
from infeed.sources.media_files import media_digest
from infeed.sources.options import Options
from infeed.store.arrow_types import is_json
from infeed.store.cache import MANIFEST, Version, cache_entry, cache_root, cached, use_entry
from infeed.store.column import Measured
from infeed.store.dimensions import Dimensions
from infeed.store.errors import Damaged
from infeed.store.exact import is_exact
from infeed.store.fingerprint import derived
from infeed.store.from_arrow import measure
from infeed.store.manifest import RECORDS, VERSION, Planning, read_manifest
from infeed.store.prepared import Folder
from infeed.store.targets import SPANS
from infeed.store.writer import Writer
from infeed.text.records import Tokenised
from infeed.text.tokenising import Tokenising

# Part of every key. Raise it when the same input and options come to give other examples or other blocks.
_RECIPE = 6


def version_of(found: Input, content: str, options: Options) -> Version:
    """Of an input whose digest is `content`, and of the media that its chats refer to."""
    if options.read.has_processor:
        return Version(f"{found.origin} with its media", content + media_digest(found, content))
    return Version(str(found.origin), content)


def key_of(version: Version, options: Options) -> str:
    """Names the result of converting an input."""
    described = [VERSION, _RECIPE, version.content, options.read.columns]
    if options.read.skips:  # What is bad depends on the dimensions.
        dimensions = options.declared(None)[0]
        described += [sorted(dimensions.declared.items()), sorted(dimensions.fixed), dimensions.sized, dimensions.count]
        described += [sorted(dimensions.unplanned.items()), sorted(dimensions.optional)]
    identity = options.text.identity() if options.text else ""
    return str(xxhash.xxh3_128_hexdigest((json.dumps(described) + identity).encode()))


def convert(found: Input, options: Options, path: Path | None = None, content: str | None = None) -> Folder:
    """Open `found` as prepared data at `path` or in the cache, converting it first if need be.

    `content` is its digest, if that is known. What is there already is checked whole.
    """
    content = content or found.digest()
    key = key_of(version := version_of(found, content, options), options)

    def read(at: Path) -> Folder:
        if (manifest := read_manifest(at / MANIFEST))["key"] != key:
            raise Damaged(f"{at} was prepared from other data.")
        (folder := Folder(at, manifest)).check()
        return folder

    def build(partial: Path) -> None:
        _build(found, options, partial, key, content)

    target = path or cache_entry(key)
    try:
        if path:
            return cached(path, build, read)
        return use_entry(key, version if found.origin else None, build, read)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES):
            raise
        other = "set INFEED_CACHE to another folder" if cache_root() in target.parents else "choose another folder"
        mend = "Make it writable" if error.errno in (errno.EROFS, errno.EACCES) else "Make room"
        remedy = f"while writing {target}. {mend} or {other}, and run again: finished files are kept"
        raise OSError(error.errno, f"{os.strerror(error.errno)} {remedy}") from error


class _Storable(NamedTuple):
    table: pa.Table
    where: str  # names the first example
    varies: dict[str, list[bool]] | None  # for each axis of each field, unless some may yet be unfolded
    findings: Findings
    records: Ints | None = None  # the record of each example, if some share one


@dataclass(frozen=True)
class _Storing:
    """Turns tokenised records into the table to store, without the bad examples if those are skipped."""

    has_text: bool
    exact: Mapping[str, pa.DataType]  # the fields that Arrow's own types would change
    expected: ExpectedSchema | None = None  # if bad examples are skipped

    @classmethod
    def of(cls, found: Input, tokenising: Tokenising, options: Options) -> "_Storing":
        plain = cls(options.text is not None, found.exact if isinstance(found, SourceInput) else {})
        if not options.read.skips:
            return plain
        first = tokenising.first
        sample = _decoded(tokenising.alone(first.take(sample_of(first.rows))).examples)
        dimensions = tokenising.dimensions(options.declared(None)[0]).picking(None, lenient=True)
        expected = ExpectedSchema.among(sample.rows, lambda rows: plain._measured(sample.take(rows))[1], dimensions)
        return replace(plain, expected=expected)

    def _measured(self, records: Records) -> tuple[pa.Table, dict[str, Measured]]:
        table = with_exact(records, self.exact).to_arrow()
        names = [name for name in table.column_names if not (self.has_text and name == SPANS)]
        return table, {name: measure(name, table[name], None, records.place) for name in names}

    def sound(self, made: Tokenised) -> tuple[Ints, tuple[pa.Table, dict[str, Measured]] | None]:
        """Which examples to keep and, if there are any, their table and its columns."""
        records = made.examples
        if not records.rows or (expected := self.expected) is None:
            return np.arange(records.rows), self._measured(records) if records.rows else None
        records = _decoded(records)
        return expected.sound(
            lambda some: self._measured(records.only(some)), records.rows, records.place, made.findings
        )

    def __call__(self, made: Tokenised) -> _Storable:
        kept, found = self.sound(made)
        if found is None:
            return _Storable(pa.table({}), "", {}, made.findings)
        table, measured = found
        varies = {name: [not isinstance(size, int) for size in shape] for name, (_, shape) in measured.items()}
        is_nested = any(pa.types.is_struct(kind) or is_json(kind) or is_exact(kind) for kind in table.schema.types)
        rows = kept if made.rows is None else made.rows[kept]
        shared = rows if (rows[1:] == rows[:-1]).any() and RECORDS not in table.column_names else None
        return _Storable(table, made.examples.place(int(kept[0])), None if is_nested else varies, made.findings, shared)


def _decoded(records: Records) -> Records:
    """A column that is JSON text for the sake of a few odd values has a type again once those are gone."""
    names = [name for name, values in records.columns.items() if not isinstance(values, list) and is_json(values.type)]
    return replace(records, columns=records.columns | {name: records.values(name) for name in names})


def _tokenising(found: Input, options: Options) -> Tokenising:
    return Tokenising(found.read(), found.name, options.text, found.aligned, options.read.skips)


def _build(found: Input, options: Options, partial: Path, key: str, content: str) -> None:
    tokenising = _tokenising(found, options)
    storing, dimensions = _Storing.of(found, tokenising, options), options.declared(None)[0]
    with Writer(partial, key) as writer:
        yields = writer.progress.get("yields", [])
        noted = Findings(**writer.progress.get("findings", {}))
        with closing(tokenising.run(storing, "Preparing", len(yields), options.on_ray)) as results:
            for stored in results:
                if len(stored.table):
                    # Data without a dimension is refused at its first table, not after all the work. A Source has some.
                    if not (writer.examples or stored.varies is None or isinstance(found, SourceInput)):
                        dimensions.bind(stored.varies)
                    table = stored.table
                    if stored.records is not None:
                        table = table.append_column(RECORDS, [(len(yields) << 32) + stored.records.astype(np.int64)])
                    writer.add(table, stored.where)
                yields.append(len(stored.table))
                noted.add(stored.findings)
                writer.checkpoint({"yields": yields, "findings": vars(noted)})
        (findings := found.findings).add(noted)
        if found.digest() != content:
            writer.forget()
            raise ValueError(f"{found.name} changed while it was being read. Run again once it is complete.")
        if not writer.examples:
            raise findings.nothing_left(found.name)
        findings.check_kept(writer.examples, found.name)
        text, planning, read = tokenising.info, Planning(), content if options.text else None
        if isinstance(found, SourceInput):
            text, planning, read = found.text or text, found.planning, found.input_fingerprint or read
        given = {"text": options.text and options.text.given(), "columns": list((options.read.columns or {}).items())}
        description = {
            "source": found.name,
            "text": text and asdict(text),
            "input_fingerprint": derived(read, given) if read and any(given.values()) else read,
            "warnings": findings.messages(),
            "skipped": findings.listed(),
            "yields": yields,
        }
        made = tokenising.dimensions(planning.under(Dimensions()))
        declared = [[name, axis, dim] for (name, axis), dim in made.declared.items()]
        writer.finish(
            description,
            replace(planning, separate=sorted({*planning.separate, *tokenising.separate}), declared=declared),
        )


def origins(found: Input, options: Options, folder: Folder) -> Place:
    """Names an example of the `folder` that `convert` gave by the record that it came from. Slow, for messages."""

    def place(index: int) -> str:
        firsts, tokenising = [0, *accumulate(folder.manifest["yields"])], _tokenising(found, options)
        number = bisect_right(firsts, index) - 1
        for records in islice(tokenising.parts, number, number + 1):
            kept = _Storing.of(found, tokenising, options).sound(made := tokenising.alone(records))[0]
            return made.examples.place(int(kept[index - firsts[number]]))
        return found.name

    return place
