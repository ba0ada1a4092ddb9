"""Reading, tokenising and storing an input once, as prepared data."""

import errno
import json
import os
from bisect import bisect_right
from contextlib import closing
from dataclasses import asdict
from itertools import accumulate, islice
from pathlib import Path

import xxhash

from infeed.errors import Place
from infeed.readers.findings import Findings
from infeed.readers.input import Input
from infeed.sources.options import Options
from infeed.sources.storing import Storing
from infeed.store.cache import MANIFEST, cached
from infeed.store.errors import Damaged
from infeed.store.prepared import VERSION, Folder, cache_entry, read_manifest
from infeed.store.writer import Writer
from infeed.text.tokenising import Tokenising

# Part of every key. Raise it when the same input and options come to give other examples or other blocks.
_RECIPE = 3
_LOG = "findings.jsonl"  # a line for each block read, for a run that continues this one


def key_of(content: str, options: Options) -> str:
    described = [VERSION, _RECIPE, content, options.read.columns]
    if options.read.skips:  # What is bad depends on the dimensions.
        dimensions = options.declared(None)[0]
        described += [sorted(dimensions.declared.items()), sorted(dimensions.fixed), dimensions.sized, dimensions.count]
        if dimensions.unplanned or dimensions.optional:
            described += [sorted(dimensions.unplanned.items()), sorted(dimensions.optional)]
    return str(
        xxhash.xxh3_128_hexdigest((json.dumps(described) + (options.text.identity() if options.text else "")).encode())
    )


def convert(found: Input, options: Options, path: Path | None = None, content: str | None = None) -> Folder:
    """Open `found` as prepared data at `path` or in the cache, converting it first if need be.

    `content` is its digest, if that is known.
    """
    content = content or found.digest()
    key = key_of(content, options)

    def read(at: Path) -> Folder:
        if read_manifest(at / MANIFEST)["key"] != key:
            raise Damaged(f"{at} was prepared from other data.")
        folder = Folder(at)
        for shard in folder.shards if path else ():
            shard.check_all()
        return folder

    target = path or cache_entry(key)
    try:
        return cached(target, lambda partial: _build(found, options, partial, key, content), read)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES):
            raise
        other = "choose another folder" if path else "set INFEED_CACHE to another folder"
        remedy = f"while writing {target}. Make room or {other}, and run again: finished shards are kept"
        raise OSError(error.errno, f"{os.strerror(error.errno)} {remedy}") from error


def _tokenising(found: Input, options: Options) -> Tokenising:
    return Tokenising(found.blocks(), found.name, options.text, found.aligned, options.read.skips)


def _continued(partial: Path, key: str) -> tuple[Writer, list[str]]:
    """A writer with the shards that an earlier run finished, and the lines of the log for the blocks in them."""
    log = partial / _LOG
    lines = [line for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")] if log.exists() else []
    writer = Writer(partial, key)
    ends = [0, *(number for number, line in enumerate(lines, 1) if not line.startswith("[0,"))]
    if writer.blocks < len(ends):
        return writer, lines[: ends[writer.blocks]]
    writer.forget()
    return Writer(partial, key), []


def _build(found: Input, options: Options, partial: Path, key: str, content: str) -> None:
    tokenising = _tokenising(found, options)
    storing, dimensions = Storing.of(tokenising, options), options.declared(None)[0]
    writer, earlier = _continued(partial, key)
    log = partial / _LOG
    results = tokenising.run(storing, "Preparing", len(earlier), options.on_ray)
    with writer:
        with log.open("w", 1) as lines, closing(results):
            lines.writelines(earlier)
            for stored in results:
                lines.write(json.dumps([len(stored.table), stored.is_one_to_one, asdict(stored.findings)]) + "\n")
                if len(stored.table):
                    # Data without a dimension is refused now, not after all the work.
                    if not writer.blocks and stored.varies is not None:
                        dimensions.bind(stored.varies)
                    writer.add(stored.table, stored.where)
        findings, counts, is_one_to_one = found.findings, [], True
        with log.open() as lines:
            for count, is_plain, of_block in map(json.loads, lines):
                findings.add(Findings(**of_block))
                counts.append(count)
                is_one_to_one &= is_plain
        if found.digest() != content:
            writer.forget()
            raise ValueError(f"{found.name} changed while it was being read. Run again once it is complete.")
        if not writer.examples:
            raise findings.nothing_left(found.name)
        told = {
            "warnings": findings.messages(),
            "skipped": findings.listed(),
            "yields": [] if is_one_to_one else counts,
        }
        description = {
            "source": found.name,
            "text": tokenising.info and asdict(tokenising.info),
            "separate": tokenising.separate,
            "revision": max(found.revision, findings.revision),
        }
        writer.finish(description | {name: value for name, value in told.items() if value} | found.description())
        log.unlink()


def origins(found: Input, options: Options, folder: Folder) -> Place:
    """Names an example of the `folder` that `convert` gave by the record that it came from. Slow, for messages."""
    yields = folder.manifest.get("yields")  # the examples of each block, unless there is one for each record

    def place(index: int) -> str:
        if not yields:
            for block in found.blocks():
                if index < block.rows:
                    return block.place(index)
                index -= block.rows
            return found.name
        firsts, tokenising = [0, *accumulate(yields)], _tokenising(found, options)
        number = bisect_right(firsts, index) - 1
        for block in islice(tokenising.blocks, number, number + 1):
            kept = Storing.of(tokenising, options).sound(tokenising.convert.alone(block))[0]
            return kept.place(index - firsts[number])
        return found.name

    return place
