"""Records that are chats. They are first rendered as text, on all cores if there are many, and then tokenised."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import tee
from typing import Any

import numpy as np

from infeed.errors import BadExample
from infeed.parallel.ordered import ordered_map
from infeed.readers.records import Records
from infeed.readers.reporting import Findings
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS, span_array
from infeed.text.pairs import Pairs
from infeed.text.records import Encoded, RecordKind, TextOptions, bad_record, check_text, first_of, list_array
from infeed.text.rendering import CHAT_FIELDS, ChatRenderer, Rendered, RenderedChat
from infeed.text.tokenizer import Bytes, Lists, Runs, as_runs

# A part of the data takes about a tenth of a second to render, so fewer than this do not repay starting processes.
_PARTS_FOR_PROCESSES = 16


class Chats(RecordKind):
    """A list of messages, or one for the prompt and one for the response, of which only the latter is learnt."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        if chat := first_of(record, "messages", "conversations"):
            return (chat,)
        return Pairs.match(record) if isinstance(record.get("prompt"), list | tuple | np.ndarray) else None

    def __init__(self, options: TextOptions, fields: Sequence[str], columns: Collection[str]) -> None:
        super().__init__(options, [*fields, *CHAT_FIELDS], columns)
        tokenizer, templates = options.tokenizer, options.templates()
        if None in templates.values() and not isinstance(tokenizer, Bytes):
            raise ValueError(
                f"The data holds chats, but the tokenizer {tokenizer.name} has no chat template. Use the "
                "tokenizer of a chat model, or pass chat_template= (--chat-template)."
            )
        tokens = tokenizer.named_tokens, list(tokenizer.added_tokens)
        self._renderer = ChatRenderer(
            list(fields), templates, *tokens, options.variables, bool(options.eos), options.each_turn
        )

    def rendered(self, parts: Iterator[Records]) -> Generator[Records, None, None]:
        """Rendering holds the GIL, so a large amount of it goes to processes."""
        parts, ahead = tee(parts)
        tasks = ((self._chats(records), self._is_arrow(records)) for records in ahead)
        with closing(ordered_map(self._renderer, tasks, "processes", least=_PARTS_FOR_PROCESSES)) as results:
            for records, rendered in zip(parts, results, strict=True):
                yield replace(records, columns=records.columns | self._rendered_columns(records, rendered))

    def _is_arrow(self, records: Records) -> bool:
        return not isinstance(records.columns.get(self.consumed[0], []), list)

    def _chats(self, records: Records) -> dict[str, list[Any]]:
        """The columns for the renderer."""
        return {name: records.values(name) for name in self.consumed}

    def _rendered_columns(self, records: Records, rendered: list[Rendered]) -> dict[str, list[Any]]:
        """The columns that are replaced by what the renderer made. A fault stays in its row until `_encode`."""
        return {self.consumed[0]: rendered}

    def _encode(self, records: Records) -> Encoded:
        findings, rendered = Findings(), records.values(self.consumed[0])
        runs, cuts = self._encode_chats(records, rendered, self._renderer.lists[-1], findings)
        rows = np.arange(records.rows).repeat(list(map(len, rendered))) if len(cuts) > records.rows else None
        columns = {TOKENS: list_array(runs), SPANS: span_array(*as_runs(cuts))}
        return Encoded({self.consumed[0]: columns}, findings, rows)

    def _encode_chats(
        self, records: Records, rendered: list[Rendered], name: str, findings: Findings
    ) -> tuple[Runs, Lists]:
        """The ids of the rendered examples, and the ends of their targets. Errors blame the field `name`."""
        examples: list[RenderedChat] = []
        what = f"field {name!r}: the chat"
        for row, own in enumerate(rendered):
            if isinstance(own, BadExample):
                raise bad_record(records, row, own.kind, f"field {name!r}: {own.cause}", own.remedy, ", ")
            for example in own:
                check_text(records, row, example.text, what, ", ")
            for cause in sorted({cause for example in own for cause in example.notes}):
                findings.note(cause, records.place(row))
            examples += own
        return self._tokenizer.encode_with_spans([one.text for one in examples], [one.spans for one in examples])
