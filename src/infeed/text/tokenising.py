"""The one loop that turns blocks of records into blocks with token ids."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from infeed.parallel.ordered import in_order
from infeed.parallel.threads import Threads
from infeed.readers.blocks import RecordBlock
from infeed.readers.findings import Findings, no_examples
from infeed.readers.progress import Progress
from infeed.text.layout import RecordLayout, Tokenised
from infeed.text.layouts import find_layout, typical
from infeed.text.options import TextOptions

T = TypeVar("T")

# A tokenizer spreads each block over all cores; further threads hide the Python between its calls.
_THREADS = 2
_LEAST_AHEAD = 16  # blocks under way on a cluster, which may grow on seeing them wait


@dataclass(frozen=True)
class TextInfo:
    """What tokenising leaves for the collates, beside the ids and their targets. Prepared data stores these names."""

    tokenizer: str | None = None
    vocabulary: str | None = None  # a digest, if known
    pad_id: int | None = None
    eos_id: int | None = None
    closing: int = 0  # special tokens at the end of every example, which truncation keeps
    opening: int = 0  # likewise at the start
    between: int = 0  # and between its two texts, if it is a pair
    ends_with_eos: bool | None = None  # None where `eos=` has no say, as for chats, or where it is not known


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


@dataclass(frozen=True)
class _Work(Generic[T]):
    convert: Convert
    finish: Callable[[Tokenised], T]

    def __call__(self, block: RecordBlock, *draft: Any) -> tuple[T, int, float]:
        made = self.convert(block, *draft) if draft else self.convert.alone(block)
        return self.finish(made), block.rows, block.done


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
        if not (self._options and (layout := self.layout)):
            return None
        counts = {"closing": layout.closing, "opening": layout.opening, "between": layout.between}
        return replace(text_info(self._options), ends_with_eos=layout.ends_with_eos, **counts)  # type: ignore[arg-type]

    def run(
        self, finish: Callable[[Tokenised], T], task: str, skip: int = 0, on_ray: bool = False
    ) -> Generator[T, None, None]:
        """`finish` of each tokenised block but the first `skip`, in order, showing progress under the name `task`."""
        work, examples = _Work(self.convert, finish), sum(block.rows for block in islice(self.blocks, skip))
        with ExitStack() as stack:
            if on_ray:
                from infeed.parallel.cluster import Cluster

                cluster = stack.enter_context(Cluster.opened())
                tasks = (partial(work, block.compact()) for block in self.blocks)
                results = in_order(cluster.submit, tasks, max(_LEAST_AHEAD, 2 * cluster.count))
            else:
                drafts = stack.enter_context(closing(self.convert.drafted(self.blocks)))
                threads = stack.enter_context(closing(Threads(_THREADS)))
                results = in_order(threads.submit, (partial(work, *draft) for draft in drafts), _THREADS + 1)
            progress = stack.enter_context(Progress(task))
            for result, rows, done in results:
                yield result
                progress.update(examples := examples + rows, done)


def text_info(options: TextOptions) -> TextInfo:
    tokenizer = options.tokenizer
    return TextInfo(tokenizer.name, tokenizer.vocabulary, tokenizer.pad_id, tokenizer.eos_id)
