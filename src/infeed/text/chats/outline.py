"""A chat's outline: the chat with a stand-in for each of its texts.

Whatever else is in the rendered outline is the template's own, so a reply that quotes the template misleads nobody,
and a stand-in that is absent is a text that was lost. Most chats share their outline with many others.
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any

from infeed.text.chats.messages import Chat

# Nine letters and digits, which is what Mistral's templates demand of a call's id. A name or an id has one stand-in
# wherever it occurs, since templates match them up. Any other text has its own.
STAND_IN = re.compile(r"z[nt](\d{5,})qz", re.IGNORECASE)
TEXT = re.compile(r"zt\d{5,}qz")

_NAMES = frozenset({"name", "id", "tool_call_id"})
_WORDS = re.compile(r"\w+|\W")


def stand_in(number: int, kind: str = "t") -> str:
    return f"z{kind}{number:05}qz"


class Outline:
    """What a template acts on stays: white space at the edges, the `tags` inside texts, and settings in `words`."""

    def __init__(self, chat: Chat, tools: Any, tags: re.Pattern[str] | None, words: Collection[str]) -> None:
        self.texts: list[str] = []
        self._tags, self._words = tags, words
        self._names: dict[str, str] = {}
        self.chat = [{key: self._hidden(key, value) for key, value in message.items()} for message in chat]
        self.tools = tools and list(map(self._tool, tools))

    def _hidden(self, key: str, value: Any) -> Any:
        if isinstance(value, str):
            if key in ("role", "type") or (key not in ("content", "text", "arguments") and value in self._words):
                return value
            if key in _NAMES:
                return self._name(value)
            if self._tags is None:
                return self._text(value)
            return "".join(piece if i % 2 else self._text(piece) for i, piece in enumerate(self._tags.split(value)))
        if isinstance(value, dict):
            return {name: self._hidden(key if key == "arguments" else name, entry) for name, entry in value.items()}
        return [self._hidden(key, entry) for entry in value] if isinstance(value, list) else value

    def _text(self, text: str) -> str:
        if not (core := text.strip()):
            return text
        self.texts.append(core)
        return text.replace(core, stand_in(len(self.texts) - 1), 1)

    def _name(self, name: str) -> str:
        if name and name not in self._names:
            self._names[name] = stand_in(len(self.texts), "n")
            self.texts.append(name)
        return self._names.get(name, name)

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return {**tool, "function": self._tool(tool["function"])}
        return {key: self._hidden(key, v) if key in ("name", "description") else v for key, v in tool.items()}

    def carry(self, cuts: list[int], outlined: str, text: str) -> list[int]:
        """Where these places in the rendered outline are in the rendered chat."""
        pieces = STAND_IN.split(outlined)
        lengths = [len(piece) + 4 * (i % 2) for i, piece in enumerate(pieces)]
        pieces[1::2] = ["".join(self.texts[int(number) : int(number) + 1]) for number in pieces[1::2]]
        before = [0, *accumulate(lengths)]
        exact = _starts(pieces, text)
        after = exact or [0, *accumulate(map(len, pieces))]
        moved = [after[i := bisect_right(before, cut) - 1] + cut - before[i] for cut in cuts]
        return moved if exact else _by_likeness(moved, "".join(pieces), text)


def _starts(pieces: list[str], text: str) -> list[int] | None:
    """Where each piece starts in `text`, and the last ends. The odd ones are data, which may have been escaped."""
    if not text.startswith(pieces[0]):
        return None
    starts = [0, at := len(pieces[0])]
    for i in range(1, len(pieces), 2):
        data, own = pieces[i : i + 2]
        if text.startswith(data, at) and text.startswith(own, at + len(data)):
            found = at + len(data)
        elif (found := text.rfind(own, at) if i + 2 == len(pieces) else text.find(own, at)) < 0:
            return None
        starts += [found, at := found + len(own)]
    return starts if at == len(text) else None


def _by_likeness(cuts: list[int], expected: str, text: str) -> list[int]:
    """For a template that acts on what a text says. Starts and ends alternate, and what differs falls between them."""
    old, new = _WORDS.findall(expected), _WORDS.findall(text)
    before, after = ([0, *accumulate(map(len, words))] for words in (old, new))
    blocks = SequenceMatcher(None, old, new, autojunk=len(new) > 2000).get_matching_blocks()
    same = [(before[i], before[i + size], after[j]) for i, j, size in [(0, 0, 0), *blocks]]
    moved = []
    for number, cut in enumerate(cuts):
        if number % 2:
            first, _, there = next(block for block in same if block[1] > cut or block is same[-1])
            moved.append(there + max(0, cut - first))
        else:
            first, end, there = [block for block in same if block[0] < cut or block is same[0]][-1]
            moved.append(there + min(cut, end) - first)
    return moved
