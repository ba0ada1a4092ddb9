"""The rule: a turn is what follows its generation prompt, up to and including the token that stops it.

It is applied to outlines. The chat before a turn and the chat through it are rendered, and their ends are found in the
whole text by the stand-ins next to them, since a template may write a message differently once others follow it.
"""

import re
from typing import NamedTuple

from infeed.text.chats.messages import Chat
from infeed.text.chats.outline import STAND_IN, TEXT
from infeed.text.chats.style import Markers, Render, Style
from infeed.text.chats.template import CLOSES, OPENS

_CONTEXT = 8  # earlier turns that are rendered with each, so that the work is linear in a chat's length


class Turn(NamedTuple):
    number: int  # of its message
    start: int
    end: int
    as_last: str  # how the template writes it when nothing follows


class Locator:
    """The `turns` of an outline's `text`. `stop` is the token that the last one needs and the template omits."""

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
        """Empty if the template refuses this part of a chat that it takes whole."""
        try:
            return self._render(chat, prompt=prompt)
        except ValueError:
            return ""

    def _first_own(self, number: int, text: str) -> int:
        return min((text.index(own) for own in self._texts[number] if own in text), default=len(text))

    def _next(self, number: int, at: int) -> int:
        """The first place from `at` on that holds a text of this message or a later one."""
        found = (match.start() for match in TEXT.finditer(self.text, at) if self._owners.get(match[0], -1) >= number)
        return next(found, len(self.text))

    def _start(self, number: int, prompt: str) -> int:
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
        """The template's generation blocks, each with its message, and joined where those of one turn touch.

        None if the template works on a block's text, so that marking its ends changes it.
        """
        pieces = re.split(f"([{OPENS}{CLOSES}])", self._render(self._chat, marked=True))
        if "".join(pieces[::2]) != self.text:
            return None
        blocks: list[tuple[int, int, int]] = []
        at = start = depth = 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            at += len(piece)
            start = start if depth else at
            depth += 1 if mark == OPENS else -1
            if not depth and start < at:
                begun = [turn for turn in self.turns if turn.start < at] or self.turns[:1]
                number = begun[-1].number if begun else -1
                if blocks and blocks[-1][0] == number and not self.text[blocks[-1][2] : start].strip():
                    start = blocks.pop()[1]
                blocks.append((number, start, at))
        return blocks
