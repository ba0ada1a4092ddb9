"""A record's chat as text, with the span of each turn that is learnt, and with what its template leaves out.

Each chat is rendered once. Its turns and losses are those of its stand-in chat, which is studied only if it is new.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from infeed.errors import BadExample
from infeed.text.messages import (
    REASONING,
    Chat,
    Conversation,
    Message,
    Variables,
    bad_chat,
    read_conversation,
    read_tools,
    spellings,
)
from infeed.text.stand_ins import STAND_IN, TEXT, StandIns
from infeed.text.turns import Locator, Markers, Render, Style, Turn, style_of

if TYPE_CHECKING:
    from infeed.text.jinja import JinjaTemplate

Template: TypeAlias = "JinjaTemplate | _PlainTemplate"

CHAT_FIELDS = ("system", "tools", "chat_template_kwargs")  # which a record may have beside its messages

_TOOL = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}, "required": []}}

# Warnings of what a template leaves out. Each goes on from "3 examples".
_EARLIER = (
    "have reasoning in an earlier turn, which the chat template drops, so it is not learnt. Pass each_turn=True to "
    "load or prepare, which makes an example of each turn"
)
_NEVER = (
    "have reasoning, or words beside a tool call, that the chat template does not write. To learn them, pass "
    "chat_template_kwargs= that turn thinking on, or another chat_template="
)
_TOOLS = "list tools that the chat template does not write. Describe them in a system message, or pass chat_template="
_APART = (
    "have words beside a tool call, which the chat template writes after the call's result, where they are not "
    "learnt. Give them as reasoning, or in a message of their own"
)
_EMPTY = "have no reply, and no message that the chat template writes. Check their roles, and chat_template="
_MEDIA = "have images or other media in a message. Only the template's token for each is kept: give them in a field"


class _PlainTemplate:
    """Writes each message as its role, a colon and a space, its content, and a newline. It needs no Jinja."""

    sought = frozenset[str]()
    marks_targets = True

    def render(self, chat: Chat, tools: Any, variables: Variables, prompt: bool = False, marks: str = "") -> str:
        lines = []
        for message in chat:
            own = marks if message["role"] == "assistant" else ""
            lines.append(f"{message['role']}: {own[:1]}{message['content'] or ''}\n{own[1:]}")
        return "".join(lines) + "assistant: " * prompt


@lru_cache(maxsize=8)
def compiled_template(source: str | None) -> Template:
    if source is None:
        return _PlainTemplate()
    try:
        from infeed.text.jinja import JinjaTemplate
    except ImportError:
        raise ImportError("A chat template needs jinja2: pip install 'infeed[text]'.") from None
    return JinjaTemplate(source)


class RenderedChat(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the characters that are learnt
    notes: set[str]  # warnings of what was left out


Rendered: TypeAlias = list[RenderedChat] | BadExample  # the examples of one record, or what is wrong with it


@dataclass(frozen=True)
class ChatRenderer:
    """Renders the chats of records. It holds only plain values, so that it can be sent to a process."""

    lists: list[str]  # the fields that hold messages
    templates: Mapping[str, str | None]  # by name; None is the plain one
    named_tokens: Mapping[str, Any]
    added_tokens: list[str]
    variables: Variables
    eos: bool
    each_turn: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_studies"}

    @cached_property
    def _studies(self) -> dict[str, "_TemplateStudy"]:
        markers = Markers(self.added_tokens, str(self.named_tokens.get("eos_token", "")))
        names = self.templates.keys() & {"default", "tool_use"}
        return {
            name: _TemplateStudy(compiled_template(self.templates[name]), self.named_tokens, markers) for name in names
        }

    def __call__(self, given: tuple[Mapping[str, list[Any]], bool]) -> list[Rendered]:
        """Render each record. `given` is their columns, and whether those come from Arrow."""
        columns, in_arrow = given
        results: list[Rendered] = []
        roles = {word for study in self._studies.values() for word in study.template.sought}
        for values in zip(*columns.values(), strict=True):
            try:
                results.append(self._examples(dict(zip(columns, values, strict=True)), in_arrow, roles))
            except BadExample as error:
                results.append(error.with_traceback(None))
            except RecursionError:
                results.append(
                    bad_chat("the chat is nested too deeply", "the chat is nested too deeply", "Flatten it.")
                )
        return results

    def _examples(self, row: Mapping[str, Any], in_arrow: bool, roles: set[str]) -> list[RenderedChat]:
        whole = read_conversation(row, self.lists, in_arrow, roles)
        variables = {**self.variables, **whole.variables}
        whole = whole._replace(variables=variables, tools=whole.tools or read_tools(variables.get("tools"), False))
        if not (self.each_turn and whole.learnt):
            return [self._rendered(whole)]
        return [self._rendered(whole._replace(chat=whole.chat[: i + 1], learnt=[i])) for i in whole.learnt]

    def _rendered(self, given: Conversation) -> RenderedChat:
        name = "tool_use" if given.tools and "tool_use" in self._studies else "default"
        if (study := self._studies.get(name)) is None:
            cause = f"the tokenizer has the templates {list(self.templates)}"
            raise bad_chat(cause, cause, "Name one in chat_template=.")
        variables, faults = json.dumps(given.variables) if given.variables else "{}", []
        style, tags = study.style(variables, bool(given.tools))
        for chat, tools in spellings(given.chat, given.tools, style.in_parts):
            stand_ins = StandIns(chat, tools, tags, study.template.sought)
            found = study.located(json.dumps([stand_ins.chat, stand_ins.tools]), variables)
            if not isinstance(found, BadExample):
                break
            faults.append(found)
        else:
            raise faults[0]
        text = study.template.render(chat, tools, {**self.named_tokens, **given.variables})
        learnt = {-1, *given.learnt}  # A span that a template marks in a chat without replies has the number -1.
        kept = [cut for number, *span in found.spans if number in learnt and span[0] < span[1] for cut in span]
        cuts = stand_ins.carry(kept, found.text, text)
        ending = found.stop
        if self.eos:
            eos = str(self.named_tokens["eos_token"])
            ending = "" if text.rstrip().endswith(eos) else eos
        if ending and cuts and not text[cuts[-1] :].strip():
            cuts[-1] = len(text) + len(ending)
        notes = {cause for number, cause in found.notes if number is None or number in learnt}
        return RenderedChat(text + ending, list(zip(cuts[::2], cuts[1::2], strict=True)), notes)


class _Located(NamedTuple):
    """What a template makes of a chat with stand-ins."""

    text: str
    spans: list[tuple[int, int, int]]  # for each, its message, its start and its end
    stop: str  # the token to add after the last turn
    notes: list[tuple[int | None, str]]  # each with its turn, if it has one


class _TemplateStudy:
    """What has been found out about one template with one tokenizer. Arguments are JSON text, so as to be cached."""

    def __init__(self, template: Template, named_tokens: Mapping[str, Any], markers: Markers) -> None:
        self.template, self._named_tokens, self._markers = template, named_tokens, markers
        self.style = lru_cache(maxsize=64)(self._style)
        self.located = lru_cache(maxsize=1024)(self._located)

    def _render_with(self, tools: Any, variables: str) -> Render:
        return partial(self.template.render, tools=tools, variables={**self._named_tokens, **json.loads(variables)})

    def _style(self, variables: str, has_tools: bool) -> tuple[Style, re.Pattern[str] | None]:
        """Its style, and the tags in a text that matter: those that it looks for, or that its prompt ends with."""
        render = self._render_with(read_tools([_TOOL], False) if has_tools else None, variables)
        style = style_of(render, self._markers)
        tags = {text.strip() for text in self.template.sought if re.fullmatch(r"\s*[<\[/]\S{2,40}\s*", text)}
        tags |= set(self._markers.any.findall(style.prefill))
        return style, re.compile(f"({'|'.join(map(re.escape, sorted(tags, reverse=True)))})") if tags else None

    def _located(self, chat_and_tools: str, variables: str) -> _Located | BadExample:
        """A fault is returned and not raised, so that it is cached too."""
        chat, tools = json.loads(chat_and_tools)
        render = self._render_with(tools, variables)
        try:
            found = Locator(render, self.style(variables, bool(tools))[0], self._markers, chat)
            notes = _losses(render, chat, tools, found.text, found.turns)
            marked = found.marked() if self.template.marks_targets else None
        except BadExample as error:
            return error.with_traceback(None)
        if found.turns and marked == []:
            cause = "the assistant's turns cannot be located: the template's generation blocks are empty"
            return bad_chat(cause, cause, "Mend them.")
        calls = [call.get("function", call) for message in chat for call in message.get("tool_calls", ())]
        if any(isinstance(given := call["arguments"], dict) and given and repr(given) in found.text for call in calls):
            cause = "the chat template writes a tool call's arguments as Python, not as JSON"
            return bad_chat(cause, cause, "Mend it.")
        if marked is None:
            return _Located(found.text, [turn[:3] for turn in found.turns], found.stop, notes)
        return _Located(found.text, marked, "", [note for note in notes if note[1] != _APART])


def _lost(kind: str, what: str) -> BadExample:
    remedy = "Mend or remove the example, or pass another chat_template=."
    return bad_chat(f"the chat template would lose {kind}", f"the chat template would lose {what}", remedy)


def _said(message: Message) -> list[str]:
    content = message["content"]
    return TEXT.findall(repr([part.get("text") for part in content] if isinstance(content, list) else content))


def _losses(render: Render, chat: Chat, tools: Any, text: str, turns: list[Turn]) -> list[tuple[int | None, str]]:
    """Look for the stand-ins of the `chat` and the `tools` that their `text` lacks.

    The loss of a message, a part or a tool call is raised. Lesser losses are returned, as the `notes` of `_Located`.
    """
    written = {match[0].lower() for match in STAND_IN.finditer(text)}
    if not (turns or written) and any(map(_said, chat)):
        return [(None, _EMPTY)]
    found: list[tuple[int | None, str]] = [
        (turn.number, cause) for turn in turns for cause in _of_turn(chat[turn.number], turn, text, written)
    ]
    for number, message in enumerate(chat):
        if message["role"] != "assistant" and ("tool_calls" in message or not written.issuperset(_said(message))):
            raise _lost("a message", f"message {number}, whose role is {message['role']!r}")
        if isinstance(message["content"], list):
            found += [(None, cause) for cause in _of_parts(render, chat, number, text, written)]
    if described := set(TEXT.findall(repr(tools))) or {match[0] for match in STAND_IN.finditer(repr(tools))}:
        found += [(None, _TOOLS)] * (not written & described)
    return found


def _of_turn(message: Message, turn: Turn, text: str, written: set[str]) -> Iterator[str]:
    calls = [call.get("function", call) for call in message.get("tool_calls", ())]
    own = text[turn.start : turn.end]
    arguments = TEXT.findall(repr([call["arguments"] for call in calls]))
    names = Counter(call["name"] for call in calls)
    if not written.issuperset(arguments) or any(own.count(name) < count for name, count in names.items()):
        raise _lost("a tool call", f"a tool call of message {turn.number}")
    said = _said(message)
    if len(said) == 1 and said[0] not in written and str(message["content"]).strip() == said[0] and not calls:
        raise _lost("a reply", f"the reply in message {turn.number}, so the assistant's turns cannot be located")
    if calls and any(text in written and text not in own for text in said):
        yield _APART
    reasoning = next((TEXT.findall(repr(message[key])) for key in REASONING if message.get(key)), [])
    for dropped in set(TEXT.findall(repr(message))) - written:
        if dropped in turn.as_last:
            yield _EARLIER
        elif dropped in said or dropped in reasoning:
            yield _NEVER


def _of_parts(render: Render, chat: Chat, number: int, text: str, written: set[str]) -> Iterator[str]:
    """A part that is not text must make a difference, other than being printed as Python's."""
    parts = chat[number]["content"]
    for at, part in enumerate(parts):
        if part["type"] != "text":
            without = {**chat[number], "content": parts[:at] + parts[at + 1 :]}
            try:
                is_lost = render([*chat[:number], without, *chat[number + 1 :]]) == text
            except BadExample:
                is_lost = False
            if is_lost or repr(part) in text:
                raise _lost("a part", f"the {part['type']!r} part of message {number}")
            if not written.issuperset(TEXT.findall(repr(part))):
                yield _MEDIA
