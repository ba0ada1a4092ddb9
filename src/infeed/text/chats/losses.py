"""What a template leaves out of a chat: any stand-in of the outline that its text lacks."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from infeed.errors import BadExample
from infeed.text.chats.messages import REASONING, Chat, Message, bad_chat
from infeed.text.chats.outline import STAND_IN, TEXT
from infeed.text.chats.style import Render
from infeed.text.chats.turns import Turn

# Each goes on from "3 examples".
EARLIER = (
    "have reasoning in an earlier turn, which the chat template drops, so it is not learnt. Pass each_turn=True to "
    "load or prepare, which makes an example of each turn"
)
NEVER = (
    "have reasoning, or words beside a tool call, that the chat template does not write. To learn them, pass "
    "chat_template_kwargs= that turn thinking on, or another chat_template="
)
TOOLS = "list tools that the chat template does not write. Describe them in a system message, or pass chat_template="
APART = (
    "have words beside a tool call, which the chat template writes after the call's result, where they are not "
    "learnt. Give them as reasoning, or in a message of their own"
)
EMPTY = "have no reply, and no message that the chat template writes. Check their roles, and chat_template="
MEDIA = "have images or other media in a message. Only the template's token for each is kept: give them in a field"


def _lost(kind: str, what: str) -> BadExample:
    remedy = "Mend or remove the example, or pass another chat_template=."
    return bad_chat(f"the chat template would lose {kind}", f"the chat template would lose {what}", remedy)


def _said(message: Message) -> list[str]:
    content = message["content"]
    return TEXT.findall(repr([part.get("text") for part in content] if isinstance(content, list) else content))


def losses(render: Render, chat: Chat, tools: Any, text: str, turns: list[Turn]) -> list[tuple[int | None, str]]:
    """Raises for a message, a part or a call. Lesser losses are returned, each with its turn if it has one."""
    written = {match[0].lower() for match in STAND_IN.finditer(text)}
    if not (turns or written) and any(map(_said, chat)):
        return [(None, EMPTY)]
    found: list[tuple[int | None, str]] = [
        (turn.number, cause) for turn in turns for cause in _of_turn(chat[turn.number], turn, text, written)
    ]
    for number, message in enumerate(chat):
        if message["role"] != "assistant" and ("tool_calls" in message or not written.issuperset(_said(message))):
            raise _lost("a message", f"message {number}, whose role is {message['role']!r}")
        if isinstance(message["content"], list):
            found += [(None, cause) for cause in _of_parts(render, chat, number, text, written)]
    if described := set(TEXT.findall(repr(tools))) or {match[0] for match in STAND_IN.finditer(repr(tools))}:
        found += [(None, TOOLS)] * (not written & described)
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
        yield APART
    reasoning = next((TEXT.findall(repr(message[key])) for key in REASONING if message.get(key)), [])
    for dropped in set(TEXT.findall(repr(message))) - written:
        if dropped in turn.as_last:
            yield EARLIER
        elif dropped in said or dropped in reasoning:
            yield NEVER


def _of_parts(render: Render, chat: Chat, number: int, text: str, written: set[str]) -> Iterator[str]:
    """A part that is not text must make a difference, other than being printed as Python's."""
    parts = chat[number]["content"]
    for at, part in enumerate(parts):
        if part["type"] != "text":
            without = {**chat[number], "content": parts[:at] + parts[at + 1 :]}
            try:
                is_lost = render([*chat[:number], without, *chat[number + 1 :]]) == text
            except ValueError:
                is_lost = False
            if is_lost or repr(part) in text:
                raise _lost("a part", f"the {part['type']!r} part of message {number}")
            if not written.issuperset(TEXT.findall(repr(part))):
                yield MEDIA
