"""Chats as text, with the place of each assistant turn in it."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from infeed.text.tokenizer import Bytes, Spans, Tokenizer, import_transformers

Chat: TypeAlias = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_MARK = "\U0010fffd"  # a private character, put around replies to see where the template places them
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def parsed(value: Any) -> Any:
    """CSV files, and some Arrow ones, hold structured values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_chat(value: Any) -> Chat:
    """Messages with `role` and `content`, or ShareGPT's `from` and `value`, as the former."""
    value = parsed(value)
    if not isinstance(value, list | tuple | np.ndarray) or not len(value):
        raise ValueError(f"the chat is {value!r:.60}, not a list of messages. Mend or remove the example")
    chat = []
    for number, given in enumerate(map(parsed, value)):
        entries = given.items() if isinstance(given, Mapping) else ()
        message = {key: entry for key, entry in entries if entry is not None}
        role = message.pop("role", None) or message.pop("from", None)
        content = message.pop("content", message.pop("value", "" if message.get("tool_calls") else None))
        if isinstance(content, list) and all(isinstance(p, Mapping) and p.get("type") == "text" for p in content):
            content = "".join(str(part.get("text", "")) for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise ValueError(
                f"message {number} is {given!r:.80}, but needs text in 'role' and 'content' (or in 'from' and "
                "'value'). Mend or remove the example"
            )
        role = role.strip().lower()
        chat.append({"role": _ROLES.get(role, role), "content": content, **message})
    return chat


def template_of(tokenizer: Tokenizer, given: str | None) -> str | dict[str, str] | None:
    """The template in use: `given`, the tokenizer's of that name, or the tokenizer's own."""
    own = tokenizer.chat_template
    if given is None:
        return own
    if isinstance(own, dict) and given in own:
        return own[given]
    if not isinstance(given, str) or "{" not in given:
        raise ValueError(f"chat_template must be the text of a Jinja template, got {given!r:.60}.")
    return given


class Renderer:
    """Turns chats into text."""

    def __init__(self, tokenizer: Tokenizer, template: str | dict[str, str] | None) -> None:
        if template is None and not isinstance(tokenizer, Bytes):
            raise ValueError(
                f"The data holds chats, but the tokenizer {tokenizer.name} has no chat template. Use the "
                "tokenizer of a chat model, or pass chat_template= (--chat-template)."
            )
        self._tokenizer, self._templates = tokenizer, template
        if template is not None:
            import_transformers("A chat template")
            from transformers.utils.chat_template_utils import render_jinja_template

            self._render_all = render_jinja_template

    def __call__(self, chat: Chat, tools: Any) -> tuple[str, Spans]:
        """The text, and the span of each assistant turn: with its end token, without its header."""
        if self._templates is None:
            return _plain(chat)
        turns = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
        text, spans = self._render(chat, tools)
        if not _GENERATION.search(self._template(tools)) and turns:
            # Tool calls and reasoning lie outside a message's content, where marks do not reach.
            ways = [self._by_marks, self._by_prefixes]
            if any(chat[i].get(key) for i in turns for key in ("tool_calls", "reasoning_content", "thinking")):
                ways = [self._by_prefixes]
            spans = next(filter(None, (way(chat, tools, text, turns) for way in ways)), [])
        if turns and not any(start < end for start, end in spans):
            raise ValueError(
                "the assistant's turns cannot be located in the output of the chat template. Pass a "
                "chat_template= (--chat-template) that wraps them in {% generation %} and {% endgeneration %}"
            )
        return text, spans

    def _template(self, tools: Any) -> str:
        if not isinstance(self._templates, dict):
            return self._templates or ""
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ValueError(f"the tokenizer has the templates {list(self._templates)}. Name one in chat_template=")
        return self._templates[name]

    def _render(self, chat: Chat, tools: Any, header: bool = False) -> tuple[str, Spans]:
        template = self._template(tools)
        marked = bool(_GENERATION.search(template))
        try:
            texts, spans = self._render_all(
                conversations=[chat],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask=marked,
                add_generation_prompt=header,
                **self._tokenizer.named_tokens,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template fails ({error}). Mend the example or the template") from error
        return texts[0], spans[0] if marked else []

    @cached_property
    def _added(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self._tokenizer.added_tokens), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})")

    @cached_property
    def _ending(self) -> str:
        """What the template puts after a reply, up to and including its end token."""
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
        ending = self._render(probe, None)[0].partition(_MARK)[2]
        token = self._added.search(ending)
        return ending[: token.end()] if token else ending.rstrip() or ending

    def _turn_end(self, text: str, reply_end: int) -> int:
        # Some templates end the last turn with another token than the others.
        if self._added.search(self._ending) and (token := self._added.match(text, reply_end)):
            return token.end()
        shared = (n for n in range(len(self._ending), -1, -1) if text.startswith(self._ending[:n], reply_end))
        return reply_end + next(shared)

    def _by_marks(self, chat: Chat, tools: Any, text: str, turns: list[int]) -> Spans:
        """Render again with marks around each reply. That must add the marks and change nothing else."""
        for trim in (str, str.strip):
            marked = list(chat)
            for i in turns:
                marked[i] = {**chat[i], "content": _MARK + trim(chat[i]["content"]) + _MARK}
            pieces = self._render(marked, tools)[0].split(_MARK)
            if len(pieces) == 2 * len(turns) + 1 and "".join(pieces) == text:
                cuts = np.cumsum([len(piece) for piece in pieces[:-1]]).reshape(-1, 2).tolist()
                return [(start, self._turn_end(text, end)) for start, end in cuts]
        return []

    def _by_prefixes(self, chat: Chat, tools: Any, text: str, turns: list[int]) -> Spans:
        """A turn starts where the prompt for it ends, and runs to its end token."""
        spans = []
        for i in turns:
            prompt = self._render(chat[:i], tools, header=True)[0] if i else ""
            if not i or not text.startswith(prompt) or prompt == self._render(chat[:i], tools)[0]:
                return []
            through = self._render(chat[: i + 1], tools)[0]
            if text.startswith(through):
                end = through.rfind(self._ending, len(prompt))
            else:  # The template writes a turn differently once others follow it.
                end = text.find(self._ending, len(prompt)) if self._ending.strip() else -1
            if end <= len(prompt) and (end < 0 or chat[i]["content"].strip() or chat[i].get("tool_calls")):
                return []
            spans.append((len(prompt), end + len(self._ending)))
        return spans


def _plain(chat: Chat) -> tuple[str, Spans]:
    """Each message as its role, a colon and a space, its content, and a newline."""
    text, spans = "", []
    for message in chat:
        if message.get("tool_calls"):
            raise ValueError('the tokenizer "bytes" has no way to write tool calls. Pass a chat_template=')
        text += f"{message['role']}: "
        start = len(text)
        text += f"{message['content']}\n"
        if message["role"] == "assistant":
            spans.append((start, len(text)))
    return text, spans
