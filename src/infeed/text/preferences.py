"""Records of a prompt with a chosen and a rejected answer, as text or as chats.

Each side is tokenised whole, as the model will read it. Its answer is all that follows the prompt's tokens.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import ranges
from infeed.arrays.types import Ints
from infeed.errors import BadExample
from infeed.readers.records import PROMPT_LENGTH, SIDE_IDS, SIDES, Records
from infeed.readers.reporting import Findings
from infeed.text.chats import Chats
from infeed.text.messages import bad_chat, is_missing, parsed, plain
from infeed.text.pairs import Pairs
from infeed.text.records import Encoded, TextOptions, bad_record, list_array, texts_of
from infeed.text.rendering import CHAT_FIELDS, Rendered
from infeed.text.tokenizer import Runs, SpecialTokens

_SAID = {"content", "value", "tool_calls"}  # An answer may be JSON that only looks like a message.
_NO_REPLY = bad_chat("a side has no reply", "it has no reply of the assistant", "Add one.")
_OTHER_PROMPT = "have a 'prompt' that is left out, since 'chosen' and 'rejected' begin with another. Make them agree"


class TextPreferences(Pairs):
    """By default each answer gets the end token, if there is one: where to stop is part of what is preferred."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        return SIDES if all(side in record for side in SIDES) else None

    def __init__(self, options: TextOptions, fields: Sequence[str], columns: Collection[str]) -> None:
        _refuse_each_turn(options)
        if options.eos is None:
            options = replace(options, eos=options.end_token() is not None)
        super().__init__(options, [*SIDES, "prompt"], columns)
        self.filled, self.separate = SIDES, list(SIDE_IDS)

    def _encode(self, records: Records) -> Encoded:
        findings, texts = Findings(), [texts_of(records, side) for side in SIDES]
        if "prompt" in records.columns:
            prompts = self._prompts(records, findings)
            texts = [[prompt + answer for prompt, answer in zip(prompts, side, strict=True)] for side in texts]
        else:
            prompts = [one[: _alike(one, other)].removesuffix(" ") for one, other in zip(*texts, strict=True)]
            if "" in prompts:
                raise _no_prompt(records, prompts.index(""))
        sides = [self._enclosed(self._tokenizer.encode(side), side, self._special)[0] for side in texts]
        asked, _ = SpecialTokens(self._special.before, []).around(self._tokenizer.encode(prompts))
        # A token that reaches from the prompt into either answer belongs to the answers.
        return _encoded(sides, np.minimum(*(_shared(asked, side) for side in sides)), findings)


class ChatPreferences(Chats):
    """The prompt or a side holds messages. Each side is rendered as a chat of the prompt and its own answer."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        fields = TextPreferences.match(record)
        return fields if fields and any(_messages(record.get(name)) for name in ("prompt", *SIDES)) else None

    def __init__(self, options: TextOptions, fields: Sequence[str], columns: Collection[str]) -> None:
        _refuse_each_turn(options)
        super().__init__(options, ["prompt", "answer"], columns)
        self.consumed, self.separate = [*SIDES, "prompt", *CHAT_FIELDS], list(SIDE_IDS)

    def _chats(self, records: Records) -> dict[str, list[Any]]:
        """All the chosen sides, and then all the rejected ones."""
        given = super()._chats(records)
        prompts, chosen, rejected = zip(*map(_parted, given["prompt"], *map(given.__getitem__, SIDES)), strict=True)
        chats = {"prompt": [*prompts, *prompts], "answer": [*chosen, *rejected]}
        return chats | {name: given[name] * 2 for name in CHAT_FIELDS}

    def _rendered_columns(self, records: Records, rendered: list[Rendered]) -> dict[str, list[Any]]:
        """Each side's rendering goes beside the value that it came from, which may explain a fault."""
        halves = rendered[: records.rows], rendered[records.rows :]
        return {
            side: list(zip(records.values(side), half, strict=True)) for side, half in zip(SIDES, halves, strict=True)
        }

    def _encode(self, records: Records) -> Encoded:
        findings, sides, starts = Findings(), [], []
        for row, (prompt, *pair) in enumerate(zip(*map(records.values, ("prompt", *SIDES)), strict=True)):
            given, rendered = zip(*pair, strict=True)
            if not all(map(_has_reply, rendered)):
                _check_values(records, row, prompt, given)
            elif isinstance(prompt, str) and prompt.strip() not in rendered[0][0].text and not _messages(prompt):
                findings.note(_OTHER_PROMPT, records.place(row))
        for side in SIDES:
            answers = [
                own if isinstance(own, BadExample) or _has_reply(own) else _NO_REPLY for _, own in records.values(side)
            ]
            runs, cuts = self._encode_chats(records, answers, side, of_side := Findings())
            findings.notes |= of_side.notes  # A pair whose two sides lose the same thing counts once.
            sides.append(runs)
            starts.append(np.array([own[0] for own in cuts]))
        return _encoded(sides, np.min([*starts, _shared(*sides)], axis=0), findings)


def _refuse_each_turn(options: TextOptions) -> None:
    if options.each_turn:
        raise ValueError("each_turn would part the two sides of a preference pair. Leave it out.")


def _has_reply(rendered: Rendered) -> bool:
    return not isinstance(rendered, BadExample) and bool(rendered[0].spans)


def _check_values(records: Records, row: int, prompt: Any, sides: Sequence[Any]) -> None:
    """Raise if a side or the prompt is missing, which says more than the fault that it causes in rendering."""
    for side, value in zip(SIDES, sides, strict=True):
        if value is None:
            cause = f"field {side!r} is null or missing"
            raise bad_record(records, row, cause, cause, "Fill it in.")
    if not _parted(prompt, *sides)[0]:
        raise _no_prompt(records, row)


def _no_prompt(records: Records, row: int) -> BadExample:
    cause = "has no 'prompt', and 'chosen' and 'rejected' do not begin with the same one"
    remedy = (
        "If it is in another field, name that, as in columns={'prompt': 'question', 'chosen': 'chosen', 'rejected': "
        "'rejected'} (--column)."
    )
    return bad_record(records, row, "has no prompt", cause, remedy, " ")


def _messages(value: Any) -> list[Any]:
    """The messages that `value` holds. A text holds none, unless it is the JSON of messages."""
    found = parsed(plain(value))
    listed = list(map(parsed, found)) if isinstance(found, list) else [found]
    are_messages = all(isinstance(m, dict) and m.keys() & {"role", "from"} and m.keys() & _SAID for m in listed)
    return listed if are_messages or not isinstance(value, str | None | int | float) else []


def _alike(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many characters or messages the two begin with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))


def _shared(one: Runs, other: Runs) -> Ints:
    """How many tokens each example of the two begins with alike."""
    counts = np.minimum(np.diff(one[1]), np.diff(other[1]))
    differing = one[0][ranges(one[1][:-1], counts)] != other[0][ranges(other[1][:-1], counts)]
    places, starts = np.append(np.flatnonzero(differing), len(differing)), np.cumsum(counts) - counts
    return np.asarray(np.minimum(places[np.searchsorted(places, starts)] - starts, counts))


def _parted(prompt: Any, chosen: Any, rejected: Any) -> tuple[list[Any], Any, Any]:
    """The messages of the prompt and of each answer. An answer that is neither a text nor a chat stays as it is."""
    asked = _messages(prompt)
    one, other = (
        _messages(side) or ([{"role": "assistant", "content": side}] if isinstance(side, str) else [])
        for side in (chosen, rejected)
    )
    # Arrow gives the messages of each field other keys, which are null.
    bare = [plain(messages, ()) for messages in (asked, one[:-1], other[:-1])]
    shared = _alike(*bare[1:])
    if shared and bare[1][:shared][: len(asked)] == bare[0]:  # The sides hold the prompt.
        count = len(asked) or shared
        return one[:count], one[count:], other[count:]
    if not asked and not is_missing(prompt):
        asked = [{"role": "user", "content": prompt}]
    return asked, one or chosen, other or rejected


def _encoded(sides: list[Runs], prompt_lengths: Ints, findings: Findings) -> Encoded:
    columns = dict(zip(SIDE_IDS, map(list_array, sides), strict=True))
    return Encoded({SIDES[0]: columns | {PROMPT_LENGTH: pa.array(prompt_lengths, pa.int32())}}, findings)
