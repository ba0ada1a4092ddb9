"""Finding the assistant's turns in the text that a chat template writes.

A turn is what follows its generation prompt, up to and including the token that stops it. First a short made-up chat
shows how the template opens and closes a turn: its `Style`. Then `Locator` works on a chat with stand-ins. It renders
the chat before each turn and the chat through that turn, and finds their ends in the whole text by the stand-ins next
to them, since a template may write a message differently once others follow it.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

from infeed.errors import BadExample
from infeed.text.messages import Chat, spellings
from infeed.text.stand_ins import STAND_IN, TEXT, stand_in

Render = Callable[..., str]  # takes a chat, and optionally the `prompt` or `marks` of `JinjaTemplate.render`

_OPENS, _CLOSES = "\U0010fffc", "\U0010fffd"  # private characters, which stand for a template's generation tags
_CONTEXT = 8  # earlier turns that are rendered with each, so that the work is linear in a chat's length
_TAG = r"<[^<>\s]{1,40}>"
_ASKED, _REPLY, _AGAIN, _LAST, _SYSTEM = map(stand_in, range(5))


class Markers:
    """The tokens that were added to a vocabulary, and whatever else looks like a tag."""

    def __init__(self, added: Collection[str], eos: str) -> None:
        self.added, self.eos = frozenset(filter(str.strip, added)), eos
        tokens = sorted(self.added, key=len, reverse=True)
        self.any = re.compile("|".join([*map(re.escape, tokens), _TAG]))
        self._unit = re.compile(rf"{self.any.pattern}|\w+|\W")

    def shared(self, one: str, other: str) -> int:
        """The length of their common start, which does not end inside a marker or a word."""
        for ours, theirs in zip(self._unit.finditer(one), self._unit.finditer(other), strict=False):
            if ours[0] != theirs[0]:
                return ours.start()
        return min(len(one), len(other))

    def leading(self, text: str) -> str:
        """The added token that `text` starts with, and any white space before it."""
        found = self.any.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found and found[0] in self.added else ""


@dataclass(frozen=True)
class Style:
    """How a template opens and closes a turn."""

    in_parts: bool = False  # whether it reads content only as a list of parts
    header: str = ""  # the part of the generation prompt that every turn has
    prefill: str = ""  # the rest of it, such as a tag that opens the reasoning
    trailer: str | None = None  # if it has no generation prompt: what it writes after the last message
    closer: str = ""  # the marker that ends a turn which others follow
    stops: tuple[str, str] | None = None  # if the next role's header ends a turn: the user's, and a tool's


def style_of(render: Render, markers: Markers) -> Style:
    for in_parts, with_system in product((False, True), repeat=2):
        with suppress(BadExample):
            write = partial(_write, render, in_parts, [("system", _SYSTEM)] * with_system)
            whole = write(("user", _ASKED), ("assistant", _REPLY), ("user", _AGAIN), ("assistant", _LAST))
            if _ASKED in whole and _LAST in whole:
                return Style(in_parts, *_opening(write, whole, markers), *_closing(write, whole, markers))
    return Style()


def _write(render: Render, in_parts: bool, first: list[tuple[str, str]], *turns: tuple[str, str], **how: bool) -> str:
    chat: Chat = [{"role": role, "content": content} for role, content in (*first, *turns)]
    return render(next(spellings(chat, None, in_parts))[0], **how)


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _opening(write: Render, whole: str, markers: Markers) -> tuple[str, str, str | None]:
    """The `header`, `prefill` and `trailer` of a Style, from the `whole` made-up chat."""
    lead = _between(whole, _ASKED, _REPLY)
    prompted, bare = (write(("user", _ASKED), prompt=prompt).partition(_ASKED)[2] for prompt in (True, False))
    kept = markers.shared(prompted, lead)
    if prompted == bare:
        return lead[kept:] if lead[kept:].strip() else "", "", bare[kept:]
    if kept < len(prompted) and (tag := re.search(r"<(\w+)>$", lead[:kept])) and lead.startswith(f"</{tag[1]}>", kept):
        kept = tag.start()  # An empty pair of tags is not the one that the prompt opens.
    return prompted[markers.shared(prompted, bare) : kept], prompted[kept:], None


def _closing(write: Render, whole: str, markers: Markers) -> tuple[str, tuple[str, str] | None]:
    """The `closer` and `stops` of a Style."""
    exchange = ("user", _ASKED), ("assistant", _REPLY)
    gap, ending = _between(whole, _REPLY, _AGAIN), write(*exchange).partition(_REPLY)[2]
    if markers.any.search(ending):
        common = ending[: markers.shared(ending, gap)]
        if markers.eos and markers.eos in common:
            return markers.eos, None
        found = markers.any.findall(common)[::-1] if common == ending else markers.any.findall(gap)
        return found[0] if found else "", None
    user = markers.leading(gap.removeprefix(ending))
    if not user or user.strip() in _between(whole, _ASKED, _REPLY):  # A token that opens every turn stops none.
        return "", None
    tool = ""
    with suppress(BadExample):
        tool = markers.leading(write(*exchange, ("tool", _AGAIN)).partition(_REPLY)[2].removeprefix(ending))
    return "", (user, tool or user)


class Turn(NamedTuple):
    number: int  # of its message
    start: int
    end: int
    as_last: str  # how the template writes it when nothing follows


class Locator:
    """The `text` of a chat with stand-ins, and its `turns`.

    `stop` is the token that ends the last turn, if the template leaves that to the header of a next message.
    """

    def __init__(self, render: Render, style: Style, markers: Markers, chat: Chat) -> None:
        self._render, self._style, self._markers, self._chat = render, style, markers, chat
        self.text, self.stop = render(chat), ""
        self._texts = [TEXT.findall(repr(message)) for message in chat]
        self._owners = {text: number for number, texts in enumerate(self._texts) for text in texts}
        self.turns: list[Turn] = []
        for number, message in enumerate(chat):
            if message["role"] == "assistant":
                self.turns.append(self._turn(number))

    def _turn(self, number: int) -> Turn:
        chat, style, earlier = self._chat, self._style, self.turns
        before = chat[:number]
        if len(earlier) > _CONTEXT:
            del before[earlier[0].number : earlier[-_CONTEXT].number]
        prompt = self._tried(before, prompt=True) if before else ""
        if prompt and style.trailer is not None:
            prompt = prompt.removesuffix(style.trailer) + style.header
        start = self._start(number, prompt)
        if not self.text.endswith((style.header, style.header + style.prefill), 0, start):  # The prompt forgot it.
            start += len(style.header) * self.text.startswith(style.header, start)
        window = self.text[start : self._next(number + 1, start)]
        as_last = window
        if number + 1 < len(chat) and (through := self._tried([*before, chat[number]])):
            if prompt and through.startswith(prompt):
                as_last = through[len(prompt) :]
            elif style.header and style.header in (head := through[: self._first_own(number, through)]):
                as_last = through[head.rindex(style.header) + len(style.header) :]
            else:
                as_last = through[self._markers.shared(prompt, through) :]
        length = self._length(window, as_last)
        if style.stops and number + 1 == len(chat):
            self.stop = style.stops["tool_calls" in chat[number]]
        elif style.stops and chat[number + 1]["role"] != "assistant":
            length += len(self._markers.leading(window[length:]))
        return Turn(number, start, start + length, as_last)

    def _tried(self, chat: Chat, prompt: bool = False) -> str:
        """The text of a part of the chat. It is empty if the template takes the whole chat, but refuses this part."""
        try:
            return self._render(chat, prompt=prompt)
        except BadExample:
            return ""

    def _first_own(self, number: int, text: str) -> int:
        """The first place in `text` that holds a text of this message."""
        return min((text.index(own) for own in self._texts[number] if own in text), default=len(text))

    def _next(self, number: int, at: int) -> int:
        """The first place from `at` on that holds a text of this message or a later one."""
        found = (match.start() for match in TEXT.finditer(self.text, at) if self._owners.get(match[0], -1) >= number)
        return next(found, len(self.text))

    def _start(self, number: int, prompt: str) -> int:
        """Where a turn starts: after its `prompt`, or after the end of that prompt, or else after its header."""
        text, style = self.text, self._style
        previous, at = (self.turns[-1].number, self.turns[-1].end) if self.turns else (-1, 0)
        if prompt and len(prompt) >= at and text.startswith(prompt):
            return len(prompt)
        limit = self._next(number, at)
        fallback = limit if self._texts[number] else at
        asked = [own for texts in self._texts[previous + 1 : number] for own in texts]
        if anchors := [own for own in asked if own in prompt and text.find(own, at, limit) >= 0]:
            anchor = max(anchors, key=prompt.rindex)
            tail, at = prompt[prompt.rindex(anchor) :], text.rindex(anchor, at, limit)
            if text.startswith(tail, at):
                return at + len(tail)
            fallback = at + max(len(anchor), self._markers.shared(tail, text[at:limit]))
        header = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", style.header))))  # It may number the turns.
        if not style.header or not (found := header.search(text, at, limit)):
            return fallback
        return found.end() + len(style.prefill) * text.startswith(style.prefill, found.end())

    def _length(self, window: str, as_last: str) -> int:
        """How much of the `window` from a turn's start to the next message's text is that turn."""
        own = list(STAND_IN.finditer(as_last))
        at = there = 0
        if last := next((match for match in reversed(own) if match[0] in window), None):
            places = [match.end() for match in re.finditer(last[0], window)]
            at, there = places[: as_last.count(last[0])][-1], last.end()
        closer, after = self._style.closer, own[-1].end() if own else 0
        ends = (
            as_last.find(stop, after) + len(stop)
            for stop in (self._markers.eos, closer)
            if stop and stop in as_last[after:]
        )
        ending = as_last[there : next(ends, after + len(as_last[after:].rstrip() or as_last[after:]))]
        if window.startswith(ending, at):
            return at + len(ending)
        for stop in filter(None, [closer, *self._markers.any.findall(ending)[-1:]]):
            if (found := window.find(stop, at)) >= 0:
                return found + len(stop)
        return at + self._markers.shared(ending, window[at:])

    def marked(self) -> list[tuple[int, int, int]] | None:
        """The spans between the template's generation tags, each with its message, and joined where they touch.

        None if the template works on the text of a span, so that marking its ends changes it.
        """
        chunks = re.split(f"([{_OPENS}{_CLOSES}])", self._render(self._chat, marks=_OPENS + _CLOSES))
        if "".join(chunks[::2]) != self.text:
            return None
        spans: list[tuple[int, int, int]] = []
        at = start = depth = 0
        for chunk, mark in zip(chunks[::2], chunks[1::2], strict=False):
            at += len(chunk)
            start = start if depth else at
            depth += 1 if mark == _OPENS else -1
            if not depth and start < at:
                begun = [turn for turn in self.turns if turn.start < at] or self.turns[:1]
                number = begun[-1].number if begun else -1
                if spans and spans[-1][0] == number and not self.text[spans[-1][2] : start].strip():
                    start = spans.pop()[1]
                spans.append((number, start, at))
        return spans
