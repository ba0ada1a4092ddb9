"""How a template opens and closes a turn, as a short made-up chat shows it."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product

from infeed.text.chats.messages import Chat, spellings
from infeed.text.chats.outline import stand_in

Render = Callable[..., str]  # of a chat, and optionally `prompt` or `marked`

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
    in_parts: bool = False  # whether it reads content only as a list of parts
    header: str = ""  # the part of the generation prompt that every turn has
    prefill: str = ""  # the rest of it, such as a tag that opens the reasoning
    trailer: str | None = None  # if it has no generation prompt: what it writes after the last message
    closer: str = ""  # the marker that ends a turn which others follow
    stops: tuple[str, str] | None = None  # if the next role's header ends a turn: the user's, and a tool's


def style_of(render: Render, markers: Markers) -> Style:
    for in_parts, with_system in product((False, True), repeat=2):
        with suppress(ValueError):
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
    lead = _between(whole, _ASKED, _REPLY)
    prompted, bare = (write(("user", _ASKED), prompt=prompt).partition(_ASKED)[2] for prompt in (True, False))
    kept = markers.shared(prompted, lead)
    if prompted == bare:
        return lead[kept:] if lead[kept:].strip() else "", "", bare[kept:]
    if kept < len(prompted) and (tag := re.search(r"<(\w+)>$", lead[:kept])) and lead.startswith(f"</{tag[1]}>", kept):
        kept = tag.start()  # An empty block is not the one that the prompt opens.
    return prompted[markers.shared(prompted, bare) : kept], prompted[kept:], None


def _closing(write: Render, whole: str, markers: Markers) -> tuple[str, tuple[str, str] | None]:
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
    with suppress(ValueError):
        tool = markers.leading(write(*exchange, ("tool", _AGAIN)).partition(_REPLY)[2].removeprefix(ending))
    return "", (user, tool or user)
