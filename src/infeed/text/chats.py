"""Records that are chats. They are first rendered as text, on all cores if there are many, and then tokenised."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import repeat, tee
from typing import Any, NamedTuple

import numpy as np

from infeed.errors import BadExample
from infeed.parallel.ordered import ordered_map
from infeed.readers.records import SIDES, Records
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS, span_array
from infeed.text.extras import BACKGROUND, QUESTIONS, is_medium, is_switch
from infeed.text.media.chats import ChatMedia, Found, encode, media_columns
from infeed.text.media.files import Medium
from infeed.text.messages import gist, messages_in, read_conversation
from infeed.text.pairs import Pairs, question_of
from infeed.text.records import Encoded, RecordKind, TextOptions, bad_record, check_text, first_of, list_array
from infeed.text.rendering import CHAT_FIELDS, ChatRenderer, Reader, Rendered, RenderedChat
from infeed.text.tokenizer import Bytes, Lists, Runs, as_runs

# A part of the data takes about a tenth of a second to render, so fewer than this do not repay starting processes.
_PARTS_FOR_PROCESSES = 16

CHATS = ("messages", "conversations")

_BESIDE = {*CHAT_FIELDS, *BACKGROUND, *QUESTIONS, "completion", "enable_thinking", "output", "response"}


def is_read(name: str) -> bool:
    """Whether a field beside a chat may bear on it."""
    return name in _BESIDE or is_medium(name) or is_switch(name)


def as_messages(value: Any, role: str) -> Any:
    """A text is one message. Anything else that holds no messages stays as it is, to be refused."""
    return messages_in(value) or ([{"role": role, "content": value}] if isinstance(value, str) else value)


def asking(row: Mapping[str, Any], name: str) -> Any:
    """The messages of the prompt in the field `name`."""
    return messages_in(row.get(name)) or as_messages(question_of(row, name), "user")


class _Job(NamedTuple):
    """Some records, and what the renderer gets of them."""

    records: Records
    columns: dict[str, list[Any]]
    in_arrow: bool
    media: list[Found]  # of each chat, if there is a processor


class Chats(RecordKind):
    """A list of messages, or a prompt and a response, of which only the latter is learnt."""

    read: Reader = staticmethod(read_conversation)

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        if chat := first_of(record, *CHATS):
            is_prompt = all(side in record for side in SIDES) and any(
                gist(last)[0] != "assistant" for last in messages_in(record[chat])[-1:]
            )
            return None if is_prompt else (chat,)
        prompt = record.get("prompt")
        holds_messages = (
            messages_in(prompt) if isinstance(prompt, str) else isinstance(prompt, list | tuple | np.ndarray)
        )
        return Pairs.match(record) if holds_messages else None

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        super().__init__(options, [*fields, *CHAT_FIELDS], first)
        tokenizer, templates = options.tokenizer, options.templates()
        if None in templates.values() and not isinstance(tokenizer, Bytes):
            raise ValueError(
                f"The data holds chats, but the tokenizer {tokenizer.name} has no chat template. Use the "
                "tokenizer of a chat model, or pass chat_template= (--chat-template)."
            )
        tokens = tokenizer.named_tokens, list(tokenizer.added_tokens)
        self._media = tokenizer.processor and ChatMedia(tokenizer.processor, options.fetch_urls)
        self._renderer = ChatRenderer(
            list(fields), templates, *tokens, options.variables, options.eos, options.each_turn, self.read
        )

    def rendered(self, parts: Iterator[Records]) -> Generator[Records, None, None]:
        """Rendering holds the GIL, so a large amount of it goes to processes."""
        jobs, ahead = tee(map(self._job, parts))
        tasks = ((job.columns, job.in_arrow) for job in ahead)
        with closing(ordered_map(self._renderer, tasks, "processes", least=_PARTS_FOR_PROCESSES)) as results:
            for (records, _, _, media), rendered in zip(jobs, results, strict=True):
                if self._media:
                    rendered = list(map(self._media.expanded, rendered, media, repeat(self._options.each_turn)))
                yield replace(records, columns=records.columns | self._rendered_columns(records, rendered))

    def _job(self, records: Records) -> _Job:
        in_arrow = not isinstance(records.columns.get(self.consumed[0], []), list)
        if not self._media:
            return _Job(records, self._chats(records), in_arrow, [])
        records, columns, media = self._media.taken(records, self.consumed, self._chats, self._renderer.lists)
        return _Job(records, columns, in_arrow, media)

    def _columns(self, records: Records) -> dict[str, list[Any]]:
        names = dict.fromkeys([*self.consumed, *(name for name in records.columns if is_read(str(name)))])
        return {name: records.values(name) for name in names}

    def _chats(self, records: Records) -> dict[str, list[Any]]:
        """The columns for the renderer."""
        columns = self._columns(records)
        if len(self._renderer.lists) == 2:
            prompt, response = self._renderer.lists
            rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
            columns[prompt] = [asking(row, prompt) for row in rows]
            columns[response] = [as_messages(value, "assistant") for value in columns[response]]
        return columns

    def _rendered_columns(self, records: Records, rendered: list[Rendered]) -> dict[str, list[Any]]:
        """The columns that are replaced by what the renderer made. A fault stays in its row until `_encode`."""
        return {self.consumed[0]: rendered}

    def _encode(self, records: Records) -> Encoded:
        rendered = records.values(self.consumed[0])
        runs, cuts, media = self._encode_chats(records, rendered, self._renderer.lists[-1])
        rows = np.arange(records.rows).repeat(list(map(len, rendered))) if len(cuts) > records.rows else None
        columns = {TOKENS: list_array(runs), SPANS: span_array(*as_runs(cuts))}
        return Encoded({self.consumed[0]: columns | media_columns(media)}, rows=rows)

    def _encode_chats(
        self, records: Records, rendered: list[Rendered], name: str
    ) -> tuple[Runs, Lists, list[list[Medium]]]:
        """The rendered examples' ids, the ends of their targets, and any media. Errors blame the field `name`."""
        examples: list[RenderedChat] = []
        what = f"field {name!r}: the chat"
        for row, own in enumerate(rendered):
            if isinstance(own, BadExample):
                raise bad_record(records, row, own.kind, f"field {name!r}: {own.cause}", own.remedy, ", ")
            for example in own:
                check_text(records, row, example.text, what, ", ")
            examples += own
        if self._media:
            return encode(self._tokenizer, examples)
        return *self._tokenizer.encode_with_spans([one.text for one in examples], [one.spans for one in examples]), []
