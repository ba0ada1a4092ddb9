"""The kinds of record as version 0.1.0 tokenised them: today's, with each later correction undone."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infeed.readers.records import SIDES, Records
from infeed.text.chats import CHATS, Chats, as_messages
from infeed.text.extras import is_missing, is_switch, parsed, plain
from infeed.text.messages import Conversation, messages_in, read_conversation
from infeed.text.pairs import Alpaca, Pairs
from infeed.text.preferences import ChatPreferences, Parted, TextPreferences, alike
from infeed.text.records import RecordKind, TextOptions, first_of
from infeed.text.rendering import CHAT_FIELDS
from infeed.text.texts import Text, TokenIds
from infeed.text.words import Words

_LATER_ROLES = ("ai", "bard", "bing", "chatbot", "prompter")


def _read(row: Mapping[str, Any], lists: list[str], in_arrow: bool, roles: Collection[str]) -> Conversation:
    """The one switch was `weight`, fewer roles were translated, and a turn was learnt whatever it had lost."""
    given = {name: list(map(parsed, parsed(plain(row[name])) or ())) for name in lists}
    messages = [message for part in given.values() for message in part if isinstance(message, dict)]
    for message in messages:
        for name in [name for name in message if is_switch(name) and name != "weight"]:
            del message[name]
    found = read_conversation({name: row[name] for name in CHAT_FIELDS} | given, lists, in_arrow, roles)
    for old, new in zip(reversed(messages), reversed(found.chat), strict=False):
        if (role := str(old.get("role") or old.get("from")).strip().lower()) in _LATER_ROLES:
            new["role"] = role
    learnt = [number for number in found.learnt if found.chat[number]["role"] == "assistant"]
    return found._replace(learnt=learnt, is_strict=False)


class _Chats(Chats):
    read = staticmethod(_read)

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        if chat := first_of(record, *CHATS):
            return (chat,)
        return Pairs.match(record) if isinstance(record.get("prompt"), list | tuple | np.ndarray) else None


class _WithoutBackground(Pairs):
    def with_background(self, records: Records, prompts: list[str]) -> list[str]:
        return prompts


class _Alpaca(_WithoutBackground, Alpaca):
    pass


class _TextPreferences(_WithoutBackground, TextPreferences):
    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        super().__init__(replace(options, eos=None), fields, first)

    def parted(self, row: Mapping[str, Any]) -> Parted:
        sides = [row[side] for side in SIDES]
        if "prompt" in row:
            return Parted(row["prompt"], *sides)
        prompt = sides[0][: alike(*sides)].removesuffix(" ")
        return Parted(prompt, *(side.removeprefix(prompt) for side in sides))


class _ChatPreferences(ChatPreferences):
    read = staticmethod(_read)

    def parted(self, row: Mapping[str, Any]) -> Parted:
        asked, (one, other) = messages_in(row["prompt"]), (as_messages(row[side], "assistant") for side in SIDES)
        shared = alike(plain(one[:-1], ()), plain(other[:-1], ()))
        if shared and plain(one[:shared][: len(asked)], ()) == plain(asked, ()):
            count = len(asked) or shared
            return Parted(one[:count], one[count:], other[count:])
        return Parted([] if is_missing(row["prompt"]) else as_messages(row["prompt"], "user"), one, other)


class _Words(Words):
    def other_tags(self, first: Records) -> dict[str, type]:
        return {}

    def stand_in(self) -> list[int]:
        return []


_KINDS: tuple[type[RecordKind], ...] = (
    *(_Chats, _WithoutBackground, _Alpaca, Text, TokenIds),
    *(_ChatPreferences, _TextPreferences, _Words),
)


def released(options: TextOptions) -> TextOptions:
    """An end token was added only on request, and only if the tokenizer declared one. No processor was used."""
    tokenizer = copy.copy(options.tokenizer)
    tokenizer.processor = None
    if tokenizer.undeclared_ends:
        tokenizer.eos_id, tokenizer.undeclared_ends = None, ()
        tokenizer.named_tokens = {name: token for name, token in tokenizer.named_tokens.items() if name != "eos_token"}
    return replace(options, tokenizer=tokenizer, eos=bool(options.eos), kinds=_KINDS, learns_blanks=True)
