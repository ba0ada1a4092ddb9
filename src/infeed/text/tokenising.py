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
from infeed.readers.input import no_examples
from infeed.readers.progress import Progress
from infeed.text.findings import Findings
from infeed.text.layout import Tokenised
from infeed.text.layouts import find_layout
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


class Tokenising:
    """The layout of the records is told from the first block. Without `options`, blocks pass as they are."""

    def __init__(self, blocks: Iterator[RecordBlock], name: str, options: TextOptions | None, aligned: bool = False):
        if (first := next(blocks, None)) is None:
            raise no_examples(name)
        self.first, self._rest, self._options = first, blocks, options
        self.layout = find_layout(first, options, aligned) if options else None
        # Fields that must each have their own dimension.
        self.separate = self.layout.separate if self.layout else list(first.columns) if aligned else []

    @property
    def info(self) -> TextInfo | None:
        layout = self.layout
        return text_info(self._options, layout.closing, layout.opening) if self._options and layout else None

    def run(self, finish: Callable[[Tokenised], T], task: str, skip: int = 0) -> Generator[T, None, None]:
        """`finish` of each tokenised block but the first `skip`, in order, showing progress under the name `task`."""

        def convert(block: RecordBlock, draft: Any) -> tuple[T, int, float]:
            made = layout.apply(block, draft) if layout else Tokenised(block, Findings(), block)
            return finish(made), block.rows, block.done

        layout, blocks = self.layout, chain([self.first], self._rest)
        examples = sum(block.rows for block in islice(blocks, skip))
        drafts = layout.drafted(blocks) if layout else ((block, None) for block in blocks)
        with closing(drafts), closing(Threads(_THREADS)) as threads, Progress(task) as progress:
            for result, rows, done in in_order(threads.submit, (partial(convert, *d) for d in drafts), _THREADS + 1):
                yield result
                progress.update(examples := examples + rows, done)


def text_info(options: TextOptions, closing: int = 0, opening: int = 0) -> TextInfo:
    tokenizer = options.tokenizer
    return TextInfo(tokenizer.name, tokenizer.vocabulary, tokenizer.pad_id, tokenizer.eos_id, closing, opening)
