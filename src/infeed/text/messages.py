"""Reading a record's messages, tool calls and tools from their many spellings, and spelling them for a template."""

import json
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from infeed.errors import BadExample
from infeed.text.extras import (
    LEAVE_OUT,
    SYSTEM,
    bad_part,
    check_no_media,
    check_no_switches,
    has_reached,
    is_learnt,
    is_missing,
    is_switch,
    parsed,
    plain,
)

Message: TypeAlias = dict[str, Any]
Chat: TypeAlias = list[Message]
Variables: TypeAlias = Mapping[str, Any]  # of a chat template

REASONING = ("reasoning_content", "thinking", "reasoning")  # in the order in which Transformers prefers them

ROLES = dict.fromkeys(["gpt", "chatgpt", "bot", "model", "ai", "chatbot", "bing", "bard"], "assistant")
ROLES |= {"human": "user", "prompter": "user"}

_RESULT_ROLES = ("function", "function_response", "observation", "tool_response", "tool_result")
_ASKING_ROLES = ("user", "tool", "ipython")
_KNOWN_ROLES = {*_ASKING_ROLES, "assistant", "system", "developer"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_SAID = {"content", "value", "tool_calls"}  # An answer may be JSON that only looks like a message.


class Conversation(NamedTuple):
    """All that a record gives to its chat template."""

    chat: Chat
    tools: list[Any] | None
    variables: dict[str, Any]
    learnt: list[int]  # the assistant's messages that are targets
    is_strict: bool = True  # whether it is a fault if one of those is blank, or loses something in the template


def messages_in(value: Any) -> list[Any]:
    """The messages that `value` holds. A text holds none, unless it is the JSON of messages."""
    if not isinstance(value, str | None | int | float):
        return list(map(parsed, found)) if isinstance(found := plain(value), list) else [found]
    found = parsed(plain(value))
    listed = list(map(parsed, found)) if isinstance(found, list) else [found]
    are_messages = all(isinstance(m, dict) and m.keys() & {"role", "from"} and m.keys() & _SAID for m in listed)
    return listed if are_messages and any(gist(message)[0] in _KNOWN_ROLES for message in listed) else []


def gist(given: Any) -> tuple[Any, ...]:
    """What a message says, in whatever spelling: its role, its content and its calls."""
    try:
        message = _message(0, plain(given, ()), ())
    except BadExample:
        return None, given
    content = _content(message["content"], False)
    return message["role"], content.strip() if isinstance(content, str) else content, message.get("tool_calls")


def exchanges(history: Any) -> Chat | None:
    """The messages of a field `history`, which holds those or pairs of texts. None if it holds anything else."""
    held = [] if is_missing(history) else plain(parsed(history), ())
    if not isinstance(held, list):
        return None
    if all(isinstance(pair, list) and len(pair) == 2 for pair in held):
        held = [
            {"role": role, "content": text}
            for pair in held
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return held if all(isinstance(m, dict) and isinstance(m.get("content"), str) for m in held) else None


def read_conversation(row: Mapping[str, Any], lists: list[str], in_arrow: bool, roles: Collection[str]) -> Conversation:
    """Join the system text, the history and the messages in the fields `lists`, of which only the last is learnt.

    Args:
        in_arrow: Whether the record comes from Arrow, where a null in a dict stands for a key that is absent.
        roles: Names that the template looks for, which are therefore not translated.
    """
    *prompts, reply = (_listed(row[name], in_arrow, repr(name) if len(lists) > 1 else "the chat") for name in lists)
    given = [message for part in (*prompts, reply) for message in part]
    check_no_media(row, given)
    check_no_switches(row)
    # Arrow gives each dict the keys of all others. That shows in its rows wherever they go: a user has null calls.
    if any(None in m.values() for m in given if isinstance(m, dict) and m.get("role") == "user"):
        given, in_arrow = plain(given, ()), True
    chat = [_message(number, message, roles) for number, message in enumerate(given)]
    first = len(chat) - len(reply)
    if first and chat[first - 1]["role"] == "user" and chat[first : 2 * first] == chat[:first]:
        raise bad_part(
            "the prompt comes twice", "it begins with the prompt once more", "Remove those messages from it."
        )
    _check_roles(chat, first, roles)
    learnt = [i for i, message in enumerate(chat) if is_learnt(message, f"message {i}") and i >= first]
    for message in chat:
        message.pop("weight", None)
    if (past := exchanges(row.get("history"))) and not has_reached(text_of(chat), "history", past):
        at = int(chat[0]["role"] == "system")
        chat[at:at] = [_message(number, message, roles) for number, message in enumerate(past)]
    for name in SYSTEM:
        if not is_missing(row.get(name)) and (system := plain(row[name])):
            opening = _message(0, {"role": "system", "content": system}, roles)
            is_there = all(chat[0][key] == opening[key] for key in opening)
            if not (is_there or (name != "system" and has_reached(text_of(chat), name, system))):
                chat.insert(0, opening)
    variables = {} if is_missing(found := row.get("chat_template_kwargs")) else parsed(plain(found, ()))
    if not isinstance(variables, dict):
        raise bad_part("the variables are no dict", f"chat_template_kwargs is {found!r:.60}, not a dict of variables")
    if isinstance(thinks := plain(row.get("enable_thinking")), bool):
        variables = {"enable_thinking": thinks, **variables}
    tools = read_tools(row.get("tools"), in_arrow) or read_tools(row.get("functions"), in_arrow)
    return Conversation(chat, tools, variables, [i + len(chat) - len(given) for i in learnt])


def text_of(chat: Chat) -> str:
    return "\n".join(str(_content(message["content"], False)) for message in chat)


def _listed(value: Any, in_arrow: bool, what: str) -> list[Any]:
    messages = parsed(plain(value, () if in_arrow else None))
    if not isinstance(messages, list) or not messages:
        raise bad_part("the chat is no list", f"{what} is {value!r:.60}, not a list of messages")
    return list(map(parsed, messages))


def _check_roles(chat: Chat, first: int, sought: Collection[str]) -> None:
    """Refuse an unknown role in the place of a reply, from message `first` on. Templates print it like any other."""
    roles = [message["role"] for message in chat]
    for number, role in enumerate(roles):
        if role in _KNOWN_ROLES or role in sought or number < max(first, 1):
            continue
        before, later = roles[number - 1], roles[number + 1 :]
        if next((one for one in later if one in ("user", "assistant")), None) == "assistant":
            continue
        if before in _ASKING_ROLES or not (before == "assistant" or "assistant" in later):
            cause = f"message {number} has the unknown role {role!r} where a reply belongs, and would not be learnt"
            raise bad_part("a reply has an unknown role", cause, "Give it the role 'assistant', 'user' or 'tool'.")


def _message(number: int, given: Any, roles: Collection[str]) -> Message:
    entries = given.items() if isinstance(given, dict) else ()
    message = {key: entry for key, entry in entries if entry is not None}
    role, content = message.pop("role", None) or message.pop("from", None), message.pop("content", None)
    content = message.pop("value", None) if content is None else content
    role = role.strip().lower() if isinstance(role, str) else None
    if role in _RESULT_ROLES and role not in roles:
        role = "tool"
    if role in ("function_call", "tool_call") and role not in roles:
        role, content, message["tool_calls"] = "assistant", "", content
    if calls := parsed(message.pop("tool_calls", None)) or parsed(message.pop("function_call", None)):
        message["tool_calls"] = [_call(number, call) for call in (calls if isinstance(calls, list) else [calls])]
    if content is None and (calls or any(map(message.get, REASONING))):
        content = ""
    if role == "tool" and not (content is None or isinstance(content, str) or _are_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    if role is None or not isinstance(content, str | list):
        raise bad_part(
            "a message lacks its role or content",
            f"message {number} is {given!r:.80}, but needs text in 'role' and 'content' (or in 'from' and 'value')",
        )
    if isinstance(content, list):
        content = [_part(number, part) for part in content]
    return {"role": ROLES.get(role, role), "content": content, **message}


def _are_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url", "audio", "video")
    return isinstance(content, list) and all(isinstance(p, dict) and p.get("type") in kinds for p in content)


def _part(number: int, given: Any) -> dict[str, Any]:
    part = {"text": given} if isinstance(given, str) else plain(given, ())
    if isinstance(part, dict):
        if part.get("type", "text") not in _TEXT_PARTS:
            return part
        if isinstance(text := part.get("text", part.get("content")), str):
            return {"type": "text", "text": text} | {key: entry for key, entry in part.items() if is_switch(key)}
    raise bad_part(
        "a part lacks its text", f"message {number} has the part {given!r:.80}, which needs its words in 'text'"
    )


def _call(number: int, given: Any) -> dict[str, Any]:
    """A tool call inside its `function` wrapper, with its arguments as they were given."""
    call = parsed(given)
    if isinstance(call, dict):
        call = {key: entry for key, entry in call.items() if entry is not None}
        if "function" not in call:
            outer = {key: call.pop(key) for key in ("type", "id") if key in call}
            call = {"type": "function", **outer, "function": call}
        if isinstance(function := parsed(call["function"]), dict) and isinstance(function.get("name"), str):
            arguments = function.pop("parameters", None) if "arguments" not in function else function["arguments"]
            return {**call, "function": {**function, "arguments": arguments or {}}}
    raise bad_part(
        "a tool call is malformed",
        f"message {number} has the tool call {given!r:.80}, which needs 'name' and 'arguments'",
    )


def read_tools(given: Any, in_arrow: bool) -> list[Any] | None:
    """The schemas of the tools, each inside its `function` wrapper. Nulls are kept only as a default or a constant."""
    if is_missing(given):
        return None
    if isinstance(given, list | tuple) and any(map(callable, given)):
        from transformers.utils import get_json_schema

        given = [get_json_schema(tool) if callable(tool) else tool for tool in given]
    tools = parsed(plain(given, () if in_arrow else ("default", "const"))) or []
    tools = list(map(parsed, tools if isinstance(tools, list) else [tools]))
    if not all(isinstance(tool, dict) for tool in tools):
        raise bad_part(
            "the tools are no schemas",
            f"the tools are {given!r:.60}, not a list of JSON schemas",
            f"Mend them, or {LEAVE_OUT}.",
        )
    bare = ({key: entry for key, entry in tool.items() if (key, entry) != ("type", "function")} for tool in tools)
    wrapped = [
        {"type": "function", "function": new} if "name" in new else old for old, new in zip(tools, bare, strict=True)
    ]
    return wrapped or None


def spellings(chat: Chat, tools: list[Any] | None, in_parts: bool) -> Iterator[tuple[Chat, list[Any] | None]]:
    """The ways in which templates want a chat, the usual one first. Some read only content that is `in_parts`."""
    chat = [{**message, "content": _content(message["content"], in_parts)} for message in chat]
    has_calls = any("tool_calls" in message for message in chat)
    either = (False, True) if has_calls else (False,)
    for bare, null, as_text in product((False, True) if tools else either, either, either):
        spelt = [_with_calls(m, bare, null, as_text) if "tool_calls" in m else m for m in chat] if has_calls else chat
        yield spelt, [tool.get("function", tool) for tool in tools] if tools and bare else tools


def _content(content: str | list[Any], in_parts: bool) -> str | list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if in_parts else content
    is_text = not in_parts and all(part["type"] == "text" for part in content)
    return "".join(part["text"] for part in content) if is_text else content


def _with_calls(message: Message, bare: bool, null: bool, as_text: bool) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not as_text:
            arguments = parsed(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {**call["function"], "arguments": arguments}
        outer = {key: entry for key, entry in call.items() if key not in ("type", "function")}
        calls.append(outer | function if bare else {**call, "function": function})
    return {**message, "content": message["content"] or None if null else message["content"], "tool_calls": calls}
