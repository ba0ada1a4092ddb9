"""`prepare`: convert and tokenise data once, into a folder that opens at once."""

import errno
import json
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import xxhash

from infeed.sources.blocks import Block
from infeed.sources.cache import Damaged, cached
from infeed.sources.dimensions import Dimensions
from infeed.sources.files.find import is_prepared
from infeed.sources.from_arrow import measure
from infeed.sources.inputs import Input, Reading, no_examples, open_input
from infeed.sources.prepared import VERSION, Folder, cache_entry
from infeed.sources.progress import Progress
from infeed.sources.text.layouts import SPANS, find_layout
from infeed.sources.writer import Writer

T = TypeVar("T")

# Part of every key. Raise it when the same input and options come to give other examples or other blocks.
_RECIPE = 1
# A tokenizer spreads each block over all cores; further threads hide the Python between its calls.
_THREADS = 2


def prepare(
    data: Any,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    eos: bool = False,
    chat_template: str | None = None,
    tokenize: str | Sequence[str] = (),
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    format: str | None = None,
) -> Path:
    """Write `data` into `folder` as Arrow shards with their sizes, for `load(folder)`. Returns the folder.

    `data` is files, a `pyarrow.Table` or a Hugging Face `Dataset`, and the options are those of `load`. The
    folder must be new, empty or prepared before. If it holds this data already it is checked and left as it is;
    a run that was killed continues; of several processes that start together, one does the work.
    """
    reading = Reading.parse(columns, tokenizer, eos, chat_template, tokenize)
    if (source := open_input(data, reading, format)) is None:
        raise TypeError(
            f"Cannot prepare this {type(data).__name__}. Pass files, a pyarrow.Table (see Table.from_pylist), or a "
            "Hugging Face dataset without columns that it decodes."
        )
    path = Path(folder).expanduser()
    if path.exists():
        names = {entry.name for entry in path.iterdir()} - {"lost+found"} if path.is_dir() else {path.name}
        if names and not is_prepared(path):
            raise ValueError(f"{path} exists and does not hold prepared data. Choose a new or empty folder.")
    convert(source, Dimensions(), path)
    return path


def convert(source: Input, dimensions: Dimensions, path: Path | None = None) -> Folder:
    """Open `source` as prepared data at `path` or in the cache, converting it first if need be."""
    text, columns = source.reading.text, source.reading.columns
    content = source.digest()
    described = json.dumps([VERSION, _RECIPE, content, columns]) + (text.identity() if text else "")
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
        return cached(target, lambda partial: _build(source, dimensions, partial, key, content), read)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES):
            raise
        other = "choose another folder" if path else "set INFEED_CACHE to another folder"
        remedy = f"while writing {target}. Make room or {other}, and run again: finished shards are kept"
        raise OSError(error.errno, f"{os.strerror(error.errno)} {remedy}") from error


def _build(source: Input, dimensions: Dimensions, partial: Path, key: str, content: str) -> None:
    blocks = source.blocks()
    if (first := next(blocks, None)) is None:
        raise no_examples(source.name)
    text = source.reading.text
    layout = find_layout(first, text, source.aligned) if text else None

    def converted(block: Block) -> tuple[Block, pa.Table]:
        table = (layout.apply(block) if layout else block).to_arrow()
        names = [name for name in table.column_names if not (layout and name == SPANS)]
        shapes = {name: measure(name, table[name], None, block.place)[1] for name in names}
        if block is first:  # Data without a dimension is refused now, not after all the work.
            dimensions.bind({name: [not isinstance(size, int) for size in shape] for name, shape in shapes.items()})
        return block, table

    with Writer(partial, key) as writer, Progress("Preparing") as progress:
        with closing(_in_threads(converted, islice(chain([first], blocks), writer.blocks, None))) as results:
            for block, table in results:
                writer.add(table, block.place(0))
                progress.update(writer.examples, block.done)
        if source.digest() != content:
            writer.forget()
            raise ValueError(f"{source.name} changed while it was being read. Run again once it is complete.")
        description: dict[str, Any] = {"source": source.name, "text": None, "separate": []}
        if source.aligned:
            description["separate"] = list(first.columns)
        if text and layout:
            description["separate"] = layout.separate
            description["text"] = {
                "tokenizer": text.tokenizer.name,
                "pad_id": text.tokenizer.pad_id,
                "eos_id": text.tokenizer.eos_id,
                "closing": layout.closing,
            }
        writer.finish(description)


def _in_threads(function: Callable[[Block], T], blocks: Iterable[Block]) -> Generator[T, None, None]:
    """`map`, with a few blocks under way at a time."""
    with ThreadPoolExecutor(_THREADS, "infeed-prepare") as pool:
        waiting: deque[Future[T]] = deque()
        for block in blocks:
            waiting.append(pool.submit(function, block))
            if len(waiting) > _THREADS:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
