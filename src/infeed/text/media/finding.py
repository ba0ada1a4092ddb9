"""Where a record has its images and audio, in the layouts that people use, and the place of each in its chat."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from infeed.errors import BadExample
from infeed.text.extras import LEAVE_OUT, bad_part, is_filled, is_medium, kind_of_medium, parsed, plain, words_of
from infeed.text.messages import ROLES

KINDS = ("image", "audio")

_HOLDERS = ("bytes", "url", "path", "base64", "data", "source")  # the keys beside those that are named for a medium
_ASIDE = "\0aside "


class Reference(NamedTuple):
    kind: str
    given: Any  # a path, a URL, bytes, an image or samples


class Aside:
    """Holds the values in chats that JSON has no type for, such as images, and puts a text in the place of each."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._values: list[Any] = []

    def hide(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Mapping):
            return {key: self.hide(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
            return list(map(self.hide, value))
        if not (
            isinstance(value, bytes | os.PathLike)
            or hasattr(value, "getbands")
            or (hasattr(value, "shape") and value.shape)
        ):
            return value
        key = value if isinstance(value, bytes | os.PathLike) else id(value)  # The sides of a pair must stay equal.
        if (number := self._numbers.setdefault(key, len(self._values))) == len(self._values):
            self._values.append(value)
        return f"{_ASIDE}{number}"

    def reveal(self, value: Any) -> Any:
        if isinstance(value, str) and value.startswith(_ASIDE):
            return self._values[int(value.removeprefix(_ASIDE))]
        return {key: self.reveal(entry) for key, entry in value.items()} if isinstance(value, dict) else value


def _unwrapped(value: Any) -> Any:
    """What a part, or an entry of a field, refers to. None if it is only a placeholder."""
    if not isinstance(value, Mapping) or value.get("array") is not None:
        return value
    key = next((key for key in (*filter(is_medium, value), *_HOLDERS) if is_filled(value.get(key))), None)
    if key is None:
        return None
    is_bare = key in ("base64", "data") and isinstance(value[key], str) and not value[key].startswith("data:")
    return f"data:,{value[key]}" if is_bare else _unwrapped(value[key])


def _entries(value: Any) -> list[Any]:
    """The references in a field."""
    value = found if isinstance(found := parsed(value), list | dict) else value
    if value is False or not is_filled(value):
        return []
    is_list = type(value) in (list, tuple) or getattr(value, "dtype", None) == "O"
    return list(map(_unwrapped, value if is_list and not isinstance(value[0], float) else [value]))


@lru_cache(maxsize=1024)
def _order_of(name: str) -> tuple[int, list[Any]]:
    """A tar's members go over a field `image`, which names them, and that goes over `image_url`, which is metadata."""
    words = words_of(name)
    rank = 2 if len(words) > 1 else int(words[0].startswith(("im", "audio", "speech", "video")))
    return rank, [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _in_fields(holder: Mapping[str, Any]) -> dict[str, list[Any]]:
    """By kind."""
    found: dict[str, list[Any]] = {}
    ranks: dict[str, int] = {}
    for name in sorted(filter(is_medium, holder), key=_order_of):
        kind, (rank, _) = kind_of_medium(name), _order_of(name)
        if (entries := _entries(holder[name])) and ranks.setdefault(kind, rank) == rank:
            found.setdefault(_taken(kind, f"field {name!r}"), []).extend(entries)
    return found


def _taken(kind: str, where: str) -> str:
    if kind not in KINDS:
        remedy = f"Give its frames as images, or {LEAVE_OUT}." if kind else f"Rename it to 'images', or {LEAVE_OUT}."
        raise bad_part(
            f"a chat has {kind or 'attachments'}", f"{where} holds {kind or 'media'}, which is not read", remedy
        )
    return kind


def _kind_of(part: Any) -> str | None:
    """None unless the part is a medium."""
    if not isinstance(part, dict):
        return None
    names = (part.get("type"), *(key for key, value in part.items() if is_filled(value) and not part.get("type")))
    return next((kind_of_medium(name) for name in names if isinstance(name, str) and is_medium(name)), None)


class _Slot(NamedTuple):
    """The place of a medium in a chat."""

    kind: str
    given: Any = None
    entry: Any = None  # its number in the record's field, if the part has one


def _role(message: Mapping[str, Any]) -> str:
    role = str(message.get("role") or message.get("from")).strip().lower()
    return ROLES.get(role, role)


def _split(text: str, markers: Mapping[str, str], is_sure: bool) -> Iterator[Any]:
    """A text with slots for its markers. LLaVA's layout sets each off by a line break, which goes with it."""
    any_one = "|".join(map(re.escape, markers))
    if not (is_sure or re.search(rf"\A\s*({any_one})|({any_one})\s*\Z", text)):  # It may be about a tag of HTML.
        any_one = "|".join(re.escape(marker) for marker in markers if marker.strip("<>") not in KINDS) or "(?!)"
    for number, part in enumerate(re.split(rf"(?:\n(?=(?:{any_one})\Z))?({any_one})\n?", text)):
        if part:
            yield _Slot(markers[part]) if number % 2 else {"type": "text", "text": part}


def _with_slots(message: dict[str, Any], number: int, markers: Mapping[str, str], is_sure: bool) -> list[Any] | None:
    """Its content as parts and slots, or None if it has no media."""
    is_reply = _role(message) == "assistant"
    parts: list[Any] = []
    for part in _parts_of(message):
        text = part.get("text") if isinstance(part, dict) else part
        if (kind := _kind_of(part)) is not None:
            parts.append(_Slot(_taken(kind, f"message {number}"), _unwrapped(part), part.get("index")))
        elif isinstance(text, str) and not is_reply and any(marker in text for marker in markers):
            parts += _split(text, markers, is_sure)
        else:
            parts.append(part)
    for kind, own in _in_fields(message).items():
        parts = _filled(parts, kind, own, at=0)
    return parts if any(isinstance(part, _Slot) for part in parts) else None


def _mismatch(kind: str, slots: int, count: int) -> BadExample:
    cause = f"the chat has {slots} marker(s) or part(s) for {kind}, but the record has {count} to put there"
    return bad_part(f"the markers do not match the {kind}", cause, f"Give it one <{kind}> or one part for each.")


def _filled(parts: list[Any], kind: str, entries: list[Any], at: int | None) -> list[Any]:
    """With the `entries` in the empty slots of this kind. If there is no slot at all, new ones go `at` that place."""
    slots = [part for part in parts if isinstance(part, _Slot) and part.kind == kind]
    if not slots and entries and at is not None:
        return _filled([*parts[:at], *[_Slot(kind)] * len(entries), *parts[at:]], kind, entries, None)
    if len(slots) == len(entries) and all(isinstance(slot.given, str | None) for slot in slots):
        empty = slots if not all(isinstance(entry, str) for entry in entries) else None  # The parts only name them.
    else:
        empty = None
    empty = empty or [slot for slot in slots if slot.given is None]
    if not empty and len(entries) in (0, len(slots)):  # The field repeats what the parts have.
        return parts
    numbers = [slot.entry for slot in empty]
    if all(isinstance(number, int) for number in numbers) and set(numbers) == set(range(len(entries))):
        entries = [entries[number] for number in numbers]
    if len(empty) != len(entries) or any(entry is None for entry in entries):
        raise _mismatch(kind, len(empty) or len(slots), sum(entry is not None for entry in entries))
    waiting, chosen = deque(entries), set(map(id, empty))
    return [_Slot(kind, waiting.popleft()) if id(part) in chosen else part for part in parts]


def take_media(
    row: Mapping[str, Any], lists: Collection[str], markers: Mapping[str, str]
) -> tuple[dict[str, Any], list[Reference]]:
    """The chats in the fields `lists` with a bare part for each medium, and those media in their order.

    `markers` are the texts that stand for a medium, each with its kind. What is no chat is left to be refused later.
    """
    chats = {name: parsed(plain(row[name])) for name in lists}
    chats = {name: list(map(parsed, chat)) for name, chat in chats.items() if isinstance(chat, list)}
    messages = [message for chat in chats.values() for message in chat]
    if not all(isinstance(message, dict) for message in messages):
        return {}, []
    fields, is_sure = _in_fields(row), any(map(is_medium, row))
    contents = [_with_slots(message, number, markers, is_sure) for number, message in enumerate(messages)]
    if not fields and not any(contents):
        return {}, []
    # All parts in one list, each message's after its number.
    parts = [part for number, own in enumerate(contents) for part in (number, *(own or _parts_of(messages[number])))]
    asking = next((number for number, message in enumerate(messages) if _role(message) == "user"), None)
    for kind in KINDS:
        parts = _filled(parts, kind, fields.get(kind, []), None if asking is None else parts.index(asking) + 1)
    starts = [at for at, part in enumerate(parts) if isinstance(part, int)]
    for message, start, end in zip(messages, starts, [*starts[1:], len(parts)], strict=True):
        if any(isinstance(part, _Slot) for part in parts[start:end]):
            for key in ("value", *filter(is_medium, message)):
                message.pop(key, None)
            message["content"] = [{"type": p.kind} if isinstance(p, _Slot) else p for p in parts[start + 1 : end]]
    return chats, [Reference(part.kind, part.given) for part in parts if isinstance(part, _Slot)]


def _parts_of(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content") or message.get("value") or []
    return [
        str(part) if isinstance(part, int) else part for part in (content if isinstance(content, list) else [content])
    ]


def references_in(value: Any, name: str) -> Iterator[Any]:
    """All that may refer to a medium in the field `name`, whatever its layout."""
    if is_medium(name):
        yield from _entries(value)
    elif _kind_of(value := parsed(value)) is not None:
        yield _unwrapped(value)
    elif isinstance(value, dict | list):
        for key, entry in value.items() if isinstance(value, dict) else (("", entry) for entry in value):
            yield from references_in(entry, key)
