"""The usual record layouts, and how each becomes `input_ids`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import ranges
from infeed.arrays.types import Ints
from infeed.readers.blocks import MAX_RECORD, TOO_LONG, RecordBlock, Values
from infeed.readers.names import choose_names
from infeed.store.dimensions import TOKENS, as_list
from infeed.store.targets import SPANS, span_array
from infeed.text.chat import Renderer, as_chat, parsed, template_of
from infeed.text.tokenizer import Runs, Spans, Tokenizer, as_runs, open_tokenizer

_ALPACA_GAP = "\n\n"


@dataclass(frozen=True)
class TextOptions:
    """How to tokenise."""

    tokenizer: Tokenizer
    eos: bool = False
    chat_template: str | None = None
    tokenize: tuple[str, ...] = ()  # fields to tokenise each on its own, instead of a usual layout

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "TextOptions | None":
        """From the arguments of `load`, `prepare` or `stream`, by name. None if there is no tokenizer."""
        eos, template, tokenize = bool(given["eos"]), given["chat_template"], tuple(as_list(given["tokenize"] or ()))
        if given["tokenizer"] is not None:
            return cls(open_tokenizer(given["tokenizer"]), eos, template, tokenize)
        if eos or template is not None or tokenize:
            raise ValueError("eos, chat_template and tokenize need a tokenizer. Pass tokenizer= (--tokenizer).")
        return None

    def __post_init__(self) -> None:
        if self.eos and self.tokenizer.eos_id is None:
            raise ValueError(f"eos asks for an end token, but the tokenizer {self.tokenizer.name} has none.")
        template_of(self.tokenizer, self.chat_template)

    def identity(self) -> str:
        """Everything here that decides the result."""
        tokenizer = self.tokenizer
        settings = [self.eos, self.tokenize, tokenizer.pad_id, tokenizer.eos_id, tokenizer.named_tokens]
        return json.dumps([*settings, template_of(tokenizer, self.chat_template)], default=str) + tokenizer.identity()


def _list_array(values: pa.Array, starts: Ints) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(starts, pa.int32()), values)


def _check_text(text: Any, what: str) -> None:
    if text is None:
        raise ValueError(f"{what} is null or missing. Fill it in, or remove the example")
    if not isinstance(text, str):
        raise ValueError(f"{what} is {text!r:.60}, not text. Mend or remove the example")
    if len(text) > MAX_RECORD:
        raise ValueError(f"{what} {TOO_LONG}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} holds half a character, {text[error.start]!r}. Remove it") from None


def _texts(block: RecordBlock, name: str, optional: bool = False) -> list[str]:
    texts = block.values(name)
    if optional:
        texts = ["" if text is None else text for text in texts]
    what = f"field {name!r}"
    for i, text in enumerate(texts):
        try:
            _check_text(text, what)
        except ValueError as error:
            raise ValueError(f"{block.place(i)}: {error}.") from None
    return texts


class RecordLayout(ABC):
    """Replaces the fields `consumed` by token ids."""

    def __init__(self, options: TextOptions, consumed: list[str]) -> None:
        self._tokenizer, self.consumed = options.tokenizer, consumed
        self._before, self._after = self._tokenizer.frame
        if options.eos and self._tokenizer.eos_id is not None and self._after[-1:] != [self._tokenizer.eos_id]:
            self._after = [*self._after, self._tokenizer.eos_id]
        self.closing = len(self._after)  # special tokens at the end of every example
        self.separate: list[str] = []  # fields that must each have their own dimension

    @abstractmethod
    def _encode(self, block: RecordBlock) -> dict[str, dict[str, Values]]:
        """The new columns, under the name of the column whose place they take."""

    def apply(self, block: RecordBlock) -> RecordBlock:
        try:
            made = self._encode(block)
        except Exception as error:
            if type(error) is not Exception:  # That is all that `tokenizers` raises.
                raise
            where = f"{block.place(0)}, or one of the {block.rows - 1:,} after it,"
            raise ValueError(f"{where} cannot be tokenised ({error}). Mend the text or the tokenizer.") from error
        columns: dict[str, Values] = {}
        for name, values in block.columns.items():
            columns |= made.get(name, {} if name in self.consumed else {name: values})
        return replace(block, columns=columns)

    def _framed(self, *parts: Runs) -> tuple[pa.Array, Ints]:
        """Join each example's parts, inside the special tokens. Also returns the lengths."""
        count = len(parts[0][1]) - 1
        before, after = (
            (np.tile(np.array(ids, np.int32), count), np.arange(count + 1) * len(ids))
            for ids in (self._before, self._after)
        )
        runs = [run for run in (before, *parts, after) if len(run[0])] or [parts[0]]
        values, starts = runs[0]
        if len(runs) > 1:
            starts = np.sum([run[1] for run in runs], axis=0)
            values, at = np.empty(starts[-1], np.int32), starts[:-1]
            for ids, offsets in runs:
                values[ranges(at, np.diff(offsets))] = ids
                at = at + np.diff(offsets)
        return _list_array(pa.array(values), starts), np.diff(starts)


class _Texts(RecordLayout):
    """Fields of plain text, each tokenised on its own. `names` maps them to the fields that they become."""

    def __init__(self, options: TextOptions, names: dict[str, str]) -> None:
        super().__init__(options, list(names))
        self._names = names
        self.separate = list(names.values())
        self.closing = self.closing if names else 0

    def _encode(self, block: RecordBlock) -> dict[str, dict[str, Values]]:
        return {
            old: {new: self._framed(self._tokenizer.encode(_texts(block, old)))[0]} for old, new in self._names.items()
        }


class _Pairs(RecordLayout):
    """A prompt and a response. Alpaca's prompt is its instruction and its input, each followed by a blank line."""

    def _encode(self, block: RecordBlock) -> dict[str, dict[str, Values]]:
        first, response, *extras = self.consumed
        prompts = _texts(block, first)
        if extras:
            parts = zip(prompts, *(_texts(block, name, optional=True) for name in extras), strict=True)
            prompts = ["".join(text + _ALPACA_GAP for text in texts if text) for texts in parts]
        asked = self._tokenizer.encode(prompts)
        ids, lengths = self._framed(asked, self._tokenizer.encode(_texts(block, response)))
        cuts = np.stack([len(self._before) + np.diff(asked[1]), lengths], axis=1)
        return {first: {TOKENS: ids, SPANS: span_array(cuts, 2 * np.arange(block.rows + 1))}}


class _Chats(RecordLayout):
    """A list of messages, or one for the prompt and one for the response, of which only the latter is learnt."""

    def __init__(self, options: TextOptions, lists: list[str]) -> None:
        super().__init__(options, [*lists, "system", "tools"])
        self._lists, self.closing = lists, 0
        self._render = Renderer(self._tokenizer, template_of(self._tokenizer, options.chat_template))
        self._eos = str(self._tokenizer.named_tokens["eos_token"]) if options.eos else ""

    def _rendered(self, system: Any, tools: Any, *lists: Any) -> tuple[str, Spans]:
        *prompts, reply = map(as_chat, lists)
        chat = [message for part in (*prompts, reply) for message in part]
        if system and chat[0]["role"] != "system":
            chat[:0] = as_chat([{"role": "system", "content": system}])
        text, spans = self._render(chat, parsed(tools) or None)
        _check_text(text, "the chat")
        if prompts:
            spans = spans[max(0, len(spans) - sum(message["role"] == "assistant" for message in reply)) :]
        if not text.rstrip().endswith(self._eos):
            if spans and not text[spans[-1][1] :].strip():
                spans[-1] = (spans[-1][0], len(text) + len(self._eos))
            text += self._eos
        return text, spans

    def _encode(self, block: RecordBlock) -> dict[str, dict[str, Values]]:
        rendered = []
        for i, row in enumerate(zip(*map(block.values, ["system", "tools", *self._lists]), strict=True)):
            try:
                rendered.append(self._rendered(*row))
            except ValueError as error:
                raise ValueError(f"{block.place(i)}, field {self._lists[-1]!r}: {error}.") from error.__cause__
        (ids, starts), cuts = self._tokenizer.encode_with_spans([r[0] for r in rendered], [r[1] for r in rendered])
        return {self._lists[0]: {TOKENS: _list_array(pa.array(ids), starts), SPANS: span_array(*as_runs(cuts))}}


def find_layout(block: RecordBlock, options: TextOptions, aligned: bool = False) -> RecordLayout:
    """Tell the layout from the fields of the first block. Aligned files need none: each is a field of text."""
    fields = list(block.columns)

    def first(*names: str) -> str:
        return next((name for name in names if name in fields), "")

    layout: RecordLayout
    if options.tokenize:
        if missing := [name for name in options.tokenize if name.lower() not in map(str.lower, fields)]:
            raise ValueError(f"tokenize names {missing}, but the fields are {fields}.")
        names = choose_names(fields, {name: name for name in options.tokenize}, block.place)
        return _Texts(options, {old: new for new, old in names.items()})
    if chat := first("messages", "conversations"):
        layout = _Chats(options, [chat])
    elif first("prompt") and (response := first("response", "completion")):
        as_messages = isinstance(block.values("prompt")[0], list)
        layout = (_Chats if as_messages else _Pairs)(options, ["prompt", response])
    elif first("instruction") and (response := first("output", "response")):
        layout = _Pairs(options, ["instruction", response, "input", "context"])
    elif first("text"):
        layout = _Texts(options, {"text": TOKENS})
    elif aligned:
        return _Texts(options, {name: name for name in fields if isinstance(block.columns[name], list)})
    elif first(TOKENS):  # The tokenizer only tells the collates how to pad.
        if options.eos:
            raise ValueError("The data is tokenised already, and eos applies to text. Leave it out.")
        return _Texts(options, {})
    else:
        raise ValueError(
            f"{block.place(0)} has the fields {fields}, which are no layout that can be tokenised: text; prompt with "
            "response or completion; instruction with output; messages; conversations. Name your columns, as in "
            "columns={'text': 'body'} (--column text=body), or list them in tokenize= (--tokenize)."
        )
    if taken := first(TOKENS, SPANS):
        raise ValueError(
            f"The data has both {layout.consumed[0]!r} and {taken!r}. Leave out tokenizer= to use the ids that "
            "are there, or pick the fields to tokenise with columns= (--column)."
        )
    return layout
