"""A chat with a short stand-in for each of its texts, and carrying places in it over to the real chat.

Turns are located in this stand-in chat. Whatever else its rendering holds is the template's own, so a reply that quotes
the template misleads nobody, and a stand-in that is absent is a text that the template lost. Most chats have the same
stand-in chat as many others, so the work on it is done once for all of them.
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any

from infeed.text.messages import Chat

# Nine letters and digits, which is what Mistral's templates demand of a call's id. A name or an id has one stand-in
# wherever it occurs, since templates match them up. Any other text has its own.
STAND_IN = re.compile(r"z[nt](\d{5,})qz", re.IGNORECASE)
TEXT = re.compile(r"zt\d{5,}qz")

_NAMES = frozenset({"name", "id", "tool_call_id"})
_WORDS = re.compile(r"\w+|\W")


def stand_in(number: int, kind: str = "t") -> str:
    return f"z{kind}{number:05}qz"


class StandIns:
    """The `chat` and the `tools` with stand-ins, and the `texts` that those stand for.

    What a template acts on stays as it is: white space at the edges of a text, the `tags` inside it, and any setting
    whose value is one of the `words`.
    """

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
            return "".join(part if i % 2 else self._text(part) for i, part in enumerate(self._tags.split(value)))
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

    def carry(self, cuts: list[int], stood_in: str, text: str) -> list[int]:
        """Where these places in `stood_in`, the rendering with stand-ins, are in `text`, that of the real chat."""
        chunks = STAND_IN.split(stood_in)
        lengths = [len(chunk) + 4 * (i % 2) for i, chunk in enumerate(chunks)]
        chunks[1::2] = ["".join(self.texts[int(number) : int(number) + 1]) for number in chunks[1::2]]
        before = [0, *accumulate(lengths)]
        exact = _starts(chunks, text)
        after = exact or [0, *accumulate(map(len, chunks))]
        moved = [after[i := bisect_right(before, cut) - 1] + cut - before[i] for cut in cuts]
        return moved if exact else _by_likeness(moved, "".join(chunks), text)


def _starts(chunks: list[str], text: str) -> list[int] | None:
    """Where each chunk starts in `text`, and the last ends. The odd ones are data, which may have been escaped."""
    if not text.startswith(chunks[0]):
        return None
    starts = [0, at := len(chunks[0])]
    for i in range(1, len(chunks), 2):
        data, own = chunks[i : i + 2]
        if text.startswith(data, at) and text.startswith(own, at + len(data)):
            found = at + len(data)
        elif (found := text.rfind(own, at) if i + 2 == len(chunks) else text.find(own, at)) < 0:
            return None
        starts += [found, at := found + len(own)]
    return starts if at == len(text) else None


def _by_likeness(cuts: list[int], expected: str, text: str) -> list[int]:
    """Carry `cuts` from the `expected` text to the real one, for a template that acts on what a text says.

    The cuts are starts and ends in turn, and words that differ next to one fall between the two.
    """
    old, new = _WORDS.findall(expected), _WORDS.findall(text)
    before, after = ([0, *accumulate(map(len, words))] for words in (old, new))
    matches = SequenceMatcher(None, old, new, autojunk=len(new) > 2000).get_matching_blocks()
    same = [(before[i], before[i + size], after[j]) for i, j, size in [(0, 0, 0), *matches]]
    moved = []
    for number, cut in enumerate(cuts):
        if number % 2:
            first, _, there = next(match for match in same if match[1] > cut or match is same[-1])
            moved.append(there + max(0, cut - first))
        else:
            first, end, there = [match for match in same if match[0] < cut or match is same[0]][-1]
            moved.append(there + min(cut, end) - first)
    return moved
