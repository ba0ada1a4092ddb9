"""A record's chat as text, with the span of each turn that is learnt. It is rendered once, and its outline if new."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from infeed.errors import BadExample
from infeed.text.chats.losses import APART, losses
from infeed.text.chats.messages import Conversation, bad_chat, read_conversation, read_tools, spellings
from infeed.text.chats.outline import Outline
from infeed.text.chats.style import Markers, Style, style_of
from infeed.text.chats.template import Template, template_for
from infeed.text.chats.turns import Locator

FIELDS = ("system", "tools", "chat_template_kwargs")  # which a record may have beside its messages

_TOOL = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}, "required": []}}


class Written(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    notes: set[str]  # what was lost


class _Located(NamedTuple):
    """A rendered outline."""

    text: str
    spans: list[tuple[int, int, int]]  # the message, its start and its end
    stop: str
    notes: list[tuple[int | None, str]]


class _Reader:
    """One template with one tokenizer, and the outlines that it has met."""

    def __init__(self, template: Template, named: Mapping[str, Any], markers: Markers) -> None:
        self.template, self._named, self._markers = template, named, markers
        self.style = lru_cache(maxsize=64)(self._style)
        self.located = lru_cache(maxsize=1024)(self._located)

    def _style(self, variables: str, has_tools: bool) -> tuple[Style, re.Pattern[str] | None]:
        """Also the tags in a text that matter: those that the template looks for, or that its prompt ends with."""
        tools = read_tools([_TOOL], False) if has_tools else None
        render = partial(self.template.render, tools=tools, variables={**self._named, **json.loads(variables)})
        style = style_of(render, self._markers)
        tags = {text.strip() for text in self.template.sought if re.fullmatch(r"\s*[<\[/]\S{2,40}\s*", text)}
        tags |= set(self._markers.any.findall(style.prefill))
        return style, re.compile(f"({'|'.join(map(re.escape, sorted(tags, reverse=True)))})") if tags else None

    def _located(self, outline: str, variables: str) -> _Located | BadExample:
        """Or why this outline cannot be written."""
        chat, tools = json.loads(outline)
        render = partial(self.template.render, tools=tools, variables={**self._named, **json.loads(variables)})
        try:
            found = Locator(render, self.style(variables, bool(tools))[0], self._markers, chat)
            notes = losses(render, chat, tools, found.text, found.turns)
            blocks = found.marked() if self.template.has_blocks else None
        except BadExample as error:
            return error.with_traceback(None)
        if found.turns and blocks == []:
            cause = "the assistant's turns cannot be located: the template's generation blocks are empty"
            return bad_chat(cause, cause, "Mend them.")
        calls = [call.get("function", call) for message in chat for call in message.get("tool_calls", ())]
        if any(isinstance(given := call["arguments"], dict) and given and repr(given) in found.text for call in calls):
            cause = "the chat template writes a tool call's arguments as Python, not as JSON"
            return bad_chat(cause, cause, "Mend it.")
        spans = [turn[:3] for turn in found.turns] if blocks is None else blocks
        stop = found.stop if blocks is None else ""
        notes = [note for note in notes if blocks is None or note[1] != APART]
        return _Located(found.text, spans, stop, notes)


@dataclass(frozen=True)
class ChatWriter:
    """Plain values, so that it can be sent to a process."""

    lists: list[str]  # the fields that hold messages
    templates: Mapping[str, str | None]  # by name
    named_tokens: Mapping[str, Any]
    added_tokens: list[str]
    variables: Mapping[str, Any]
    eos: bool
    each_turn: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_readers"}

    @cached_property
    def _readers(self) -> dict[str, _Reader]:
        markers = Markers(self.added_tokens, str(self.named_tokens.get("eos_token", "")))
        names = self.templates.keys() & {"default", "tool_use"}
        return {name: _Reader(template_for(self.templates[name]), self.named_tokens, markers) for name in names}

    def write_all(self, columns: Mapping[str, list[Any]], in_arrow: bool) -> list[list[Written] | BadExample]:
        """For each row its examples, or what is wrong with it."""
        results: list[list[Written] | BadExample] = []
        roles = {word for reader in self._readers.values() for word in reader.template.sought}
        for values in zip(*columns.values(), strict=True):
            try:
                results.append(self._examples(dict(zip(columns, values, strict=True)), in_arrow, roles))
            except BadExample as error:
                results.append(error.at(error.place))
            except RecursionError:
                results.append(
                    bad_chat("the chat is nested too deeply", "the chat is nested too deeply", "Flatten it.")
                )
        return results

    def _examples(self, row: Mapping[str, Any], in_arrow: bool, roles: set[str]) -> list[Written]:
        whole = read_conversation(row, self.lists, in_arrow, roles)
        variables = {**self.variables, **whole.variables}
        whole = whole._replace(variables=variables, tools=whole.tools or read_tools(variables.get("tools"), False))
        if not (self.each_turn and whole.learnt):
            return [self._written(whole)]
        return [self._written(whole._replace(chat=whole.chat[: i + 1], learnt=[i])) for i in whole.learnt]

    def _written(self, given: Conversation) -> Written:
        name = "tool_use" if given.tools and "tool_use" in self._readers else "default"
        if (reader := self._readers.get(name)) is None:
            cause = f"the tokenizer has the templates {list(self.templates)}"
            raise bad_chat(cause, cause, "Name one in chat_template=.")
        variables, causes = json.dumps(given.variables) if given.variables else "{}", []
        style, tags = reader.style(variables, bool(given.tools))
        for chat, tools in spellings(given.chat, given.tools, style.in_parts):
            outline = Outline(chat, tools, tags, reader.template.sought)
            if not isinstance(
                found := reader.located(json.dumps([outline.chat, outline.tools]), variables), BadExample
            ):
                break
            causes.append(found)
        else:
            raise causes[0].at(causes[0].place)
        text = reader.template.render(chat, tools, {**self.named_tokens, **given.variables})
        learnt = {-1, *given.learnt}
        kept = [cut for number, *span in found.spans if number in learnt and span[0] < span[1] for cut in span]
        cuts = outline.carry(kept, found.text, text)
        ending = found.stop
        if self.eos:
            eos = str(self.named_tokens["eos_token"])
            ending = "" if text.rstrip().endswith(eos) else eos
        if ending and cuts and not text[cuts[-1] :].strip():
            cuts[-1] = len(text) + len(ending)
        notes = {cause for number, cause in found.notes if number is None or number in learnt}
        return Written(text + ending, list(zip(cuts[::2], cuts[1::2], strict=True)), notes)
