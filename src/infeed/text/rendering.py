"""A record's chat as text, with the span of each turn that is learnt, unless its template loses some of it.

Each chat is rendered once. Its turns and losses are those of its stand-in chat, which is studied only if it is new.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from infeed.errors import BadExample
from infeed.text.extras import BACKGROUND, LEAVE_OUT, QUESTIONS, SYSTEM, TOOLS, bad_part, check_reached, has_reached
from infeed.text.messages import (
    REASONING,
    Chat,
    Conversation,
    Message,
    Variables,
    read_tools,
    spellings,
    text_of,
)
from infeed.text.stand_ins import STAND_IN, TEXT, StandIns
from infeed.text.turns import Locator, Markers, Render, Style, Turn, style_of

if TYPE_CHECKING:
    from infeed.text.jinja import JinjaTemplate

Template: TypeAlias = "JinjaTemplate | _PlainTemplate"

Reader: TypeAlias = Callable[[Mapping[str, Any], list[str], bool, Collection[str]], Conversation]

CHAT_FIELDS = ("system", "tools", "chat_template_kwargs")  # which a chat uses up beside its messages

_TOOL = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}, "required": []}}

_DROP = "drop_reasoning"  # the variable by which a user lets a template drop it
_THOUGHTS = (
    *REASONING,
    "chain_of_thought",
    "cot",
    "reasoning_details",
    "think",
    "thinking_blocks",
    "thought",
    "thoughts",
)
_REPLIES = ("response", "completion", "output")  # fields that may hold the reply that a chat lacks


class _Loss(NamedTuple):
    """Something that keeps a turn from being learnt as it is. That is a fault only if the turn is to be learnt."""

    cause: str
    remedy: str
    is_reasoning: bool = False


_LET_GO = f"To train without it, pass chat_template_kwargs={{{_DROP!r}: True}}."
_EARLIER = _Loss(
    "has reasoning, which the chat template drops once a later turn follows",
    f"Pass each_turn=True (--each-turn) to load or prepare, which makes an example of each turn. {_LET_GO}",
    is_reasoning=True,
)
_NEVER = _Loss(
    "has reasoning that the chat template does not write",
    f"Give it as 'reasoning_content', and pass a chat_template= that writes that. {_LET_GO}",
    is_reasoning=True,
)
_BESIDE = "Give them a message of their own, or remove them."
_UNWRITTEN = _Loss("has words beside a tool call, which the chat template does not write", _BESIDE)
_APART = _Loss("has words beside a tool call, which the chat template writes after the call's result", _BESIDE)
_UNPLACED = _Loss("cannot be located in what the chat template writes", "Mark it with {% generation %} tags there.")
_BLANK = _Loss("is a blank reply", "Fill it in, give it the 'weight' 0, or remove the example.")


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
    media: tuple[Any, ...] = ()  # each a `Medium`, whose `tokens` are characters as yet


Rendered: TypeAlias = list[RenderedChat] | BadExample  # the examples of one record, or what is wrong with it


@dataclass(frozen=True)
class ChatRenderer:
    """Renders the chats of records. It holds only plain values, so that it can be sent to a process."""

    lists: list[str]  # the fields that hold messages
    templates: Mapping[str, str | None]  # by name; None is the plain one
    named_tokens: Mapping[str, Any]
    added_tokens: list[str]
    variables: Variables
    eos: bool | None  # None adds the end token only to a last reply that nothing else stops
    each_turn: bool
    read: Reader  # as `read_conversation`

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
                    bad_part("the chat is nested too deeply", "the chat is nested too deeply", "Flatten it.")
                )
        return results

    def _examples(self, row: Mapping[str, Any], in_arrow: bool, roles: set[str]) -> list[RenderedChat]:
        whole = self.read(row, self.lists, in_arrow, roles)
        variables = {**self.variables, **whole.variables}
        whole = whole._replace(variables=variables, tools=whole.tools or read_tools(variables.get("tools"), False))
        chats = [whole._replace(chat=whole.chat[: i + 1], learnt=[i]) for i in whole.learnt if self.each_turn]
        examples = list(map(self._rendered, chats or [whole]))
        needed = [name for name in BACKGROUND if name in row and name not in (*SYSTEM, *TOOLS)]
        if whole.chat[-1]["role"] != "assistant":
            needed += [name for name in _REPLIES if name in row and name not in self.lists]
        if len(self.lists) > 1:
            needed += [name for name in QUESTIONS if name in row and name not in self.lists]
        check_reached(examples[-1].text, row, needed, "a message")
        return examples

    def _rendered(self, given: Conversation) -> RenderedChat:
        name = "tool_use" if given.tools and "tool_use" in self._studies else "default"
        if (study := self._studies.get(name)) is None:
            cause = f"the tokenizer has the templates {list(self.templates)}"
            raise bad_part(cause, cause, "Name one in chat_template=.")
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
        _check_losses(given, found)
        learnt = {-1, *given.learnt}  # A span that a template marks in a chat without replies has the number -1.
        kept = [cut for number, *span in found.spans if number in learnt and span[0] < span[1] for cut in span]
        cuts = stand_ins.carry(kept, found.text, text)
        ending, eos = found.stop, str(self.named_tokens.get("eos_token", ""))
        if self.eos or (self.eos is None and found.is_open and len(chat) - 1 in learnt):
            ending = "" if text.rstrip().endswith(eos) else eos
        if ending and cuts and not text[cuts[-1] :].strip():
            cuts[-1] = len(text) + len(ending)
        return RenderedChat(text + ending, list(zip(cuts[::2], cuts[1::2], strict=True)))


class _Located(NamedTuple):
    """What a template makes of a chat with stand-ins."""

    text: str
    spans: list[tuple[int, int, int]]  # for each, its message, its start and its end
    stop: str  # the token to add after the last turn
    is_open: bool  # whether it ends with a reply that no token stops
    losses: list[tuple[int, _Loss]]  # each with its message
    has_tools: bool  # whether it describes those that there are


def _check_losses(given: Conversation, found: _Located) -> None:
    for number, loss in found.losses:
        if given.is_strict and number in given.learnt and not (loss.is_reasoning and given.variables.get(_DROP)):
            raise bad_part(f"a message {loss.cause}", f"message {number} {loss.cause}", loss.remedy)
    if not found.has_tools:
        asking = [message for message in given.chat if message["role"] in ("system", "developer", "user")]
        if not has_reached(text_of(asking), "tools", given.tools):
            raise _lost("the tools", "the 'tools'", f"Describe them in the system message, {LEAVE_OUT}")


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
            written = _written(found.text)
            losses = [(t.number, loss) for t in found.turns for loss in _losses(chat[t.number], t, found.text, written)]
            _check_messages(render, chat, found.text)
            marked = found.marked() if self.template.marks_targets else None
        except BadExample as error:
            return error.with_traceback(None)
        if found.turns and marked == []:
            cause = "the assistant's turns cannot be located: the template's generation blocks are empty"
            return bad_part(cause, cause, "Mend them.")
        calls = [call.get("function", call) for message in chat for call in message.get("tool_calls", ())]
        if any(isinstance(given := call["arguments"], dict) and given and repr(given) in found.text for call in calls):
            cause = "the chat template writes a tool call's arguments as Python, not as JSON"
            return bad_part(cause, cause, "Mend it.")
        is_open = chat[-1]["role"] == "assistant" and not found.stop
        is_open = is_open and not self._markers.any.search(STAND_IN.split(found.text)[-1])
        spans, stop = [turn[:3] for turn in found.turns], found.stop
        if marked is not None:
            spans, stop, losses = marked, "", [loss for loss in losses if loss[1] not in (_APART, _UNPLACED)]
        return _Located(found.text, spans, stop, is_open, losses, _writes_tools(tools, written))


def _lost(kind: str, what: str, remedy: str = "Mend or remove the example") -> BadExample:
    lose = "the chat template would lose"
    return bad_part(f"{lose} {kind}", f"{lose} {what}", f"{remedy}, or pass another chat_template=.")


def _said(message: Message) -> list[str]:
    content = message["content"]
    return TEXT.findall(repr([part.get("text") for part in content] if isinstance(content, list) else content))


def _written(text: str) -> set[str]:
    return {match[0].lower() for match in STAND_IN.finditer(text)}


def _check_messages(render: Render, chat: Chat, text: str) -> None:
    """Look for the stand-ins of the `chat` that its `text` lacks, other than those of replies."""
    written = _written(text)
    for number, message in enumerate(chat):
        if message["role"] != "assistant" and ("tool_calls" in message or not written.issuperset(_said(message))):
            raise _lost("a message", f"message {number}, whose role is {message['role']!r}")
        for key in BACKGROUND:
            if key in message and written.isdisjoint(own := _written(repr(message[key]))) and own:
                raise _lost(f"the {key} of a message", f"the {key!r} of message {number}", "Put it in the content")
        if isinstance(message["content"], list):
            _check_parts(render, chat, number, text)


def _check_parts(render: Render, chat: Chat, number: int, text: str) -> None:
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


def _losses(message: Message, turn: Turn, text: str, written: set[str]) -> Iterator[_Loss]:
    """The loss of a tool call or of a whole reply is raised, since even a turn that is not learnt must be there."""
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
    reasoning = next((TEXT.findall(repr(message[key])) for key in _THOUGHTS if message.get(key)), [])
    for dropped in sorted(set(TEXT.findall(repr(message))) - written):
        if dropped in turn.as_last:
            yield _EARLIER
        elif dropped in said and calls and dropped == said[-1]:
            yield _UNWRITTEN
        elif dropped in said or dropped in reasoning:
            yield _NEVER
    if not (STAND_IN.search(own) or calls):
        if not text_of([message]).strip():
            yield _BLANK
        elif not written.isdisjoint(said):
            yield _UNPLACED


def _writes_tools(tools: Any, written: set[str]) -> bool:
    described = set(TEXT.findall(repr(tools))) or _written(repr(tools))
    return not described or not written.isdisjoint(described)
