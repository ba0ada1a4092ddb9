"""The layout of chats, and rendering them on all cores."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Any

import numpy as np

from infeed.errors import BadExample
from infeed.parallel.ordered import in_order
from infeed.parallel.processes import Processes, Shared
from infeed.parallel.spreading import cores
from infeed.readers.blocks import RecordBlock
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS, span_array
from infeed.text.chats.writer import FIELDS, ChatWriter, Written
from infeed.text.layout import Encoded, RecordLayout, bad_record, check_text, list_array
from infeed.text.options import TextOptions
from infeed.text.tokenizer import Bytes, as_runs

# Seconds of rendering that are worth starting a process for. So much is first done here, to tell how much is left.
_WORTH = 0.5


def in_field(block: RecordBlock, row: int, name: str, fault: BadExample) -> BadExample:
    """The fault of a chat, as that of the record whose field `name` holds it."""
    return bad_record(block, row, fault.kind, f"field {name!r}: {fault.cause}", fault.remedy, ", ")


class Chats(RecordLayout):
    """A list of messages, or one for the prompt and one for the response, of which only the latter is learnt."""

    def __init__(self, options: TextOptions, lists: list[str]) -> None:
        super().__init__(options, [*lists, *FIELDS])
        tokenizer, templates = options.tokenizer, options.templates()
        if None in templates.values() and not isinstance(tokenizer, Bytes):
            raise ValueError(
                f"The data holds chats, but the tokenizer {tokenizer.name} has no chat template. Use the "
                "tokenizer of a chat model, or pass chat_template= (--chat-template)."
            )
        named, added = tokenizer.named_tokens, tokenizer.added_tokens
        self._writer = ChatWriter(lists, templates, named, added, options.variables, options.eos, options.each_turn)

    def _rows(self, block: RecordBlock) -> tuple[dict[str, list[Any]], bool]:
        in_arrow = not isinstance(block.columns.get(self.consumed[0], []), list)
        return {name: block.values(name) for name in self.consumed}, in_arrow

    def drafted(self, blocks: Iterator[RecordBlock]) -> Generator[tuple[RecordBlock, Any], None, None]:
        """Rendering holds the GIL, so it moves to processes once there proves to be enough of it."""
        spent, count = 0.0, 1
        for block in blocks:
            began = time.thread_time()
            written = self._writer.write_all(*self._rows(block))
            spent += time.thread_time() - began
            yield block, written
            left = spent * (1 / block.done - 1) if block.done else spent
            if spent > _WORTH and (count := min(cores(), int(left / _WORTH))) > 1:
                break
        else:
            return
        blocks, ahead = tee(blocks)
        writer: Any = Shared(self._writer)
        tasks = (partial(ChatWriter.write_all, writer, *self._rows(block)) for block in ahead)
        with closing(Processes(count)) as processes:
            yield from zip(blocks, in_order(processes.submit, tasks, 2 * count), strict=True)

    def _encode(self, block: RecordBlock, draft: list[list[Written] | BadExample]) -> Encoded:
        made, examples, counts = Encoded({}), list[Written](), []
        for i, written in enumerate(draft):
            if isinstance(written, BadExample):
                raise in_field(block, i, self._writer.lists[-1], written)
            for example in written:
                check_text(block, i, example.text, f"field {self._writer.lists[-1]!r}: the chat", ", ")
            for cause in sorted({cause for example in written for cause in example.notes}):
                made.findings.note(cause, block.place(i))
            examples += written
            counts.append(len(written))
        runs, cuts = self._tokenizer.encode_with_spans([e.text for e in examples], [e.spans for e in examples])
        made.columns[self.consumed[0]] = {TOKENS: list_array(runs), SPANS: span_array(*as_runs(cuts))}
        if len(examples) > block.rows:
            made.rows = np.arange(block.rows).repeat(counts)
        return made
