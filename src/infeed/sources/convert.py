"""Reading, tokenising and storing an input once, as prepared data."""

import errno
import json
import os
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import xxhash

from infeed.readers.input import Input
from infeed.sources.options import Options
from infeed.store.cache import Damaged, cached
from infeed.store.from_arrow import measure
from infeed.store.prepared import VERSION, Folder, cache_entry
from infeed.store.targets import SPANS
from infeed.store.writer import Writer
from infeed.text.findings import Findings
from infeed.text.layout import Tokenised
from infeed.text.tokenising import Tokenising

# Part of every key. Raise it when the same input and options come to give other examples or other blocks.
_RECIPE = 2
_FINDINGS = "findings.jsonl"  # a line for each block written, for a run that continues this one


def convert(found: Input, options: Options, path: Path | None = None) -> Folder:
    """Open `found` as prepared data at `path` or in the cache, converting it first if need be."""
    content, text = found.digest(), options.text
    described = json.dumps([VERSION, _RECIPE, content, options.read.columns]) + (text.identity() if text else "")
    key = xxhash.xxh3_128_hexdigest(described.encode())

    def read(at: Path) -> Folder:
        folder = Folder(at)
        if folder.manifest["key"] != key:
            raise Damaged(f"{at} was prepared from other data.")
        for shard in folder.shards if path else ():
            shard.check_all()
        return folder

    target = path or cache_entry(key)
    try:
        folder = cached(target, lambda partial: _build(found, options, partial, key, content), read)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES):
            raise
        other = "choose another folder" if path else "set INFEED_CACHE to another folder"
        remedy = f"while writing {target}. Make room or {other}, and run again: finished shards are kept"
        raise OSError(error.errno, f"{os.strerror(error.errno)} {remedy}") from error
    Findings(notes=folder.manifest["notes"]).warn(set())
    return folder


def _build(found: Input, options: Options, partial: Path, key: str, content: str) -> None:
    tokenising = Tokenising(found.blocks(), found.name, options.text, found.aligned)
    dimensions = options.declared(None)[0]

    def stored(made: Tokenised) -> tuple[pa.Table, str, Findings]:
        block = made.block
        table = block.to_arrow()
        names = [name for name in table.column_names if not (options.text and name == SPANS)]
        shapes = {name: measure(name, table[name], None, block.place)[1] for name in names}
        if made.records is tokenising.first:  # Data without a dimension is refused now, not after all the work.
            dimensions.bind({name: [not isinstance(size, int) for size in shape] for name, shape in shapes.items()})
        return table, block.place(0), made.findings

    log, findings = partial / _FINDINGS, Findings()
    earlier = log.read_text().splitlines(keepends=True) if log.exists() else []
    with Writer(partial, key) as writer:
        with log.open("w", 1) as lines, closing(tokenising.run(stored, "Preparing", skip=writer.blocks)) as tables:
            lines.writelines(line for line in earlier[: writer.blocks] if line.endswith("\n"))
            for table, where, of_block in tables:
                lines.write(json.dumps(asdict(of_block)) + "\n")
                writer.add(table, where)
        with log.open() as lines:
            for line in lines:
                findings.add(Findings(**json.loads(line)))
        if found.digest() != content:
            writer.forget()
            raise ValueError(f"{found.name} changed while it was being read. Run again once it is complete.")
        text = tokenising.info and asdict(tokenising.info)
        description = {"source": found.name, "text": text, "separate": tokenising.separate, "notes": findings.notes}
        writer.finish(description | {"revision": max(found.revision, findings.revision)} | found.description())
        log.unlink()
