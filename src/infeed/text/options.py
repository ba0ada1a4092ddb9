"""The options that decide how text is tokenised."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from infeed.store.checksums import checksum
from infeed.store.dimensions import as_list
from infeed.text.chats.messages import plain
from infeed.text.hugging_face import open_tokenizer
from infeed.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextOptions:
    tokenizer: Tokenizer
    eos: bool = False
    chat_template: str | None = None
    tokenize: tuple[str, ...] = ()  # fields to tokenise each on its own, instead of a usual layout
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    each_turn: bool = False
    told: set[str] = field(default_factory=set, compare=False)  # the warnings given, which a stream must not repeat

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "TextOptions | None":
        """From the arguments of `load`, `prepare` or `stream`, by name. None if there is no tokenizer."""
        eos, template, tokenize = bool(given["eos"]), given["chat_template"], tuple(as_list(given["tokenize"] or ()))
        variables, each_turn = given.get("chat_template_kwargs") or {}, bool(given.get("each_turn"))
        if not isinstance(variables, Mapping):
            raise TypeError(f"chat_template_kwargs must be a dict of the template's variables, got {variables!r:.60}.")
        if given["tokenizer"] is not None:
            return cls(open_tokenizer(given["tokenizer"]), eos, template, tokenize, plain(variables), each_turn)
        if eos or template is not None or tokenize:
            raise ValueError("eos, chat_template and tokenize need a tokenizer. Pass tokenizer= (--tokenizer).")
        if variables or each_turn:
            raise ValueError("chat_template_kwargs and each_turn need a tokenizer. Pass tokenizer= (--tokenizer).")
        return None

    def __post_init__(self) -> None:
        if self.eos and self.tokenizer.eos_id is None:
            raise ValueError(f"eos asks for an end token, but the tokenizer {self.tokenizer.name} has none.")
        self.templates()

    def templates(self) -> Mapping[str, str | None]:
        """Those in use, by name: `chat_template`, the tokenizer's of that name, or the tokenizer's own."""
        own, given = self.tokenizer.chat_template, self.chat_template
        if given is None:
            return own if isinstance(own, dict) else {"default": own}
        if isinstance(own, dict) and given in own:
            return {"default": own[given]}
        if not isinstance(given, str) or "{" not in given:
            raise ValueError(f"chat_template must be the text of a Jinja template, got {given!r:.60}.")
        return {"default": given}

    def given(self) -> str:
        """A digest of the options that the user gave, and of the tokenizer's vocabulary.

        Options at their defaults are left out, so the digest outlasts a new option or a correction to tokenising.
        """
        options: dict[str, Any] = {
            "eos": self.eos,
            "chat_template": self.chat_template,
            "chat_template_kwargs": self.variables,
        }
        options |= {"tokenize": self.tokenize, "each_turn": self.each_turn, "vocabulary": self.tokenizer.vocabulary}
        return checksum(json.dumps({name: value for name, value in options.items() if value}, sort_keys=True).encode())

    def identity(self) -> str:
        """Everything here that decides the result."""
        tokenizer = self.tokenizer
        settings = [self.eos, self.tokenize, self.variables, self.each_turn, self.templates()]
        tokens = [
            tokenizer.pad_id,
            tokenizer.eos_id,
            tokenizer.named_tokens,
            tokenizer.target_frame,
            tokenizer.has_types,
        ]
        return json.dumps([settings, tokens], default=str) + tokenizer.identity()
