"""The one loop that turns blocks of records into blocks with token ids."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from infeed.arrays.parallel.ordered import in_order
from infeed.arrays.parallel.threads import Threads
from infeed.readers.blocks import RecordBlock
from infeed.readers.findings import Findings, no_examples
from infeed.readers.progress import Progress
from infeed.text.layout import RecordLayout, Tokenised
from infeed.text.layouts import find_layout, typical
from infeed.text.options import TextOptions

T = TypeVar("T")

# A tokenizer spreads each block over all cores; further threads hide the Python between its calls.
_THREADS = 2


@dataclass(frozen=True)
class TextInfo:
    """What tokenising leaves for the collates, beside the ids and their targets. Prepared data stores these names."""

    tokenizer: str | None = None
    vocabulary: str | None = None  # a digest, if known
    pad_id: int | None = None
    eos_id: int | None = None
    closing: int = 0  # special tokens at the end of every example, which truncation keeps
    opening: int = 0  # likewise at the start


@dataclass(frozen=True)
class Convert:
    """What is done to each block. Without a `layout`, it passes as it is."""

    layout: RecordLayout | None
    skips: bool

    def drafted(self, blocks: Iterator[RecordBlock]) -> Generator[tuple[RecordBlock, Any], None, None]:
        return self.layout.drafted(blocks) if self.layout else ((block, None) for block in blocks)

    def __call__(self, block: RecordBlock, draft: Any) -> Tokenised:
        return self.layout.apply(block, draft, self.skips) if self.layout else Tokenised(block, Findings(), block.rows)

    def alone(self, block: RecordBlock) -> Tokenised:
        with closing(self.drafted(iter([block]))) as drafts:
            return self(*next(drafts))


class Tokenising:
    """The layout of the records is told from the first block. If it `skips` bad records, from most of that block."""

    def __init__(
        self,
        blocks: Iterator[RecordBlock],
        name: str,
        options: TextOptions | None,
        aligned: bool = False,
        skips: bool = False,
    ) -> None:
        if (first := next(blocks, None)) is None:
            raise no_examples(name)
        self.first, self.blocks, self._options = first, chain([first], blocks), options
        self.layout = find_layout(typical(first) if skips else first, options, aligned) if options else None
        self.convert = Convert(self.layout, skips)
        # Fields that must each have their own dimension.
        self.separate = self.layout.separate if self.layout else list(first.columns) if aligned else []

    @property
    def info(self) -> TextInfo | None:
        layout = self.layout
        return text_info(self._options, layout.closing, layout.opening) if self._options and layout else None

    def run(self, finish: Callable[[Tokenised], T], task: str, skip: int = 0) -> Generator[T, None, None]:
        """`finish` of each tokenised block but the first `skip`, in order, showing progress under the name `task`."""

        def convert(block: RecordBlock, draft: Any) -> tuple[T, int, float]:
            return finish(self.convert(block, draft)), block.rows, block.done

        examples = sum(block.rows for block in islice(self.blocks, skip))
        drafts = self.convert.drafted(self.blocks)
        with closing(drafts), closing(Threads(_THREADS)) as threads, Progress(task) as progress:
            for result, rows, done in in_order(threads.submit, (partial(convert, *d) for d in drafts), _THREADS + 1):
                yield result
                progress.update(examples := examples + rows, done)


def text_info(options: TextOptions, closing: int = 0, opening: int = 0) -> TextInfo:
    tokenizer = options.tokenizer
    return TextInfo(tokenizer.name, tokenizer.vocabulary, tokenizer.pad_id, tokenizer.eos_id, closing, opening)
