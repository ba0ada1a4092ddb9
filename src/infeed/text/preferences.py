"""Records of a prompt with a chosen and a rejected answer, as text or as chats.

Each side is tokenised whole, as the model will read it. Its answer is all that follows the prompt's tokens.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import ranges
from infeed.arrays.types import Ints
from infeed.errors import BadExample
from infeed.readers.records import PROMPT_LENGTH, SIDE_IDS, SIDES, Records
from infeed.text.chats import CHATS, Chats, as_messages, asking
from infeed.text.extras import BACKGROUND, LEAVE_OUT, QUESTIONS, bad_part, has_reached, is_missing
from infeed.text.media.chats import media_columns
from infeed.text.messages import gist, messages_in
from infeed.text.pairs import GAP, Pairs, question_of
from infeed.text.records import Encoded, TextOptions, first_of, list_array, placed, responses_of, texts_of
from infeed.text.rendering import CHAT_FIELDS, Rendered
from infeed.text.tokenizer import Runs, SpecialTokens

_NO_REPLY = bad_part("a side has no reply", "it has no reply of the assistant", "Add one.")
_NOT_IN_PROMPT = bad_part("a side has its own media", "a side has media of its own", "Put them in the prompt.")


def _no_prompt() -> BadExample:
    cause = "has no 'prompt', and 'chosen' and 'rejected' do not begin with the same one"
    remedy = (
        "If it is in another field, name that, as in columns={'prompt': 'task', 'chosen': 'chosen', 'rejected': "
        "'rejected'} (--column)."
    )
    return BadExample("A pair", "has no prompt", cause, remedy, joint=" ")


class Parted(NamedTuple):
    """A prompt and what follows it on each side, as texts or as messages."""

    prompt: Any
    chosen: Any
    rejected: Any


class TextPreferences(Pairs):
    """By default each answer gets the end token, if there is one: where to stop is part of what is preferred."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        return SIDES if all(side in record for side in SIDES) else None

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        _refuse_each_turn(options)
        if options.eos is None:
            options = replace(options, eos=options.end_token() is not None)
        super().__init__(options, [*SIDES, "prompt"], first)
        self.filled, self.separate = (), list(SIDE_IDS)

    def parted(self, row: Mapping[str, Any]) -> Parted:
        name, sides = _asked_in(row), [row[side] for side in SIDES]
        shared = sides[0][: alike(*sides)]
        if not name:
            end = len(shared.removesuffix(" "))
            _check_no_question(row, shared)
        elif not (end := _end_of_repeat(row[name], shared, sides)):
            return Parted(row[name] if name == "prompt" else question_of(row, name) + GAP, *sides)
        if not end:
            raise _no_prompt()
        return Parted(shared[:end], *(side[end:] for side in sides))

    def _encode(self, records: Records) -> Encoded:
        names = {*QUESTIONS, "context"} if "prompt" in records.columns else records.columns
        columns = {name: records.values(name) for name in records.columns if name in names}
        columns |= {side: responses_of(records, side, self._options) for side in SIDES}
        if "prompt" in records.columns:
            columns["prompt"] = self.prompts(records)
        elif name := first_of(columns, *QUESTIONS):
            texts_of(records, name, optional=True)
        pairs = []
        for row, values in enumerate(zip(*columns.values(), strict=True)):
            try:
                pairs.append(self.parted(dict(zip(columns, values, strict=True))))
            except BadExample as fault:
                raise placed(records, row, fault) from None
        prompts = self.with_background(records, [pair.prompt for pair in pairs])
        texts = [[prompt + pair[side] for prompt, pair in zip(prompts, pairs, strict=True)] for side in (1, 2)]
        sides = [self._enclosed(self._tokenizer.encode(side), side, self._special)[0] for side in texts]
        asked, _ = SpecialTokens(self._special.before, []).around(self._tokenizer.encode(prompts))
        # A token that reaches from the prompt into either answer belongs to the answers.
        return _encoded(sides, np.minimum(*(_shared(asked, side) for side in sides)))


def _asked_in(row: Mapping[str, Any]) -> str:
    """The field that holds the prompt, if any does."""
    names = (name for name in (*CHATS, "prompt", *QUESTIONS) if name == "prompt" or not is_missing(row.get(name)))
    return next((name for name in names if isinstance(row.get(name), str) or messages_in(row.get(name))), "")


def _check_no_question(row: Mapping[str, Any], shared: str) -> None:
    """Answers may just begin alike. Unless a turn ends in what they share, any other sentence may be the prompt."""
    if not shared or re.search(r"[:>\]?\n]", shared):
        return
    for name, value in row.items():
        is_sentence = isinstance(value, str) and (len(value.split()) > 2 or value.endswith(("?", "\uff1f")))
        if is_sentence and name not in (*SIDES, *BACKGROUND) and not has_reached(row[SIDES[0]], name, value):
            cause = f"there is no 'prompt', and field {name!r} may be the one that 'chosen' and 'rejected' answer"
            remedy = f"Name it so, as in columns={{'prompt': {name!r}, 'chosen': 'chosen', 'rejected': 'rejected'}}"
            raise bad_part("the prompt may be in another field", cause, f"{remedy}, or {LEAVE_OUT}.")


def _end_of_repeat(prompt: str, shared: str, sides: Sequence[str]) -> int:
    """Where the prompt ends, if both sides begin with it, perhaps after a label such as "Human:". Else 0."""
    before, found, _ = shared.partition(core) if (core := prompt.strip()) else ("", "", "")
    end = len(before + found)
    if not found or not re.search(r"(\A|[:>\]\n])\s*\Z", before):
        return 0
    if any(not side[end:].strip() or side[end - 1 : end + 1].isalnum() for side in sides):
        return 0
    if before.strip():  # The label of the answer follows.
        return len(shared.removesuffix(" "))
    return len(prompt) if shared.startswith(prompt) else end


class ChatPreferences(Chats):
    """The prompt or a side holds messages. Each side is rendered as a chat of the prompt and its own answer."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        fields = TextPreferences.match(record)
        return fields if fields and any(messages_in(record.get(name)) for name in (*CHATS, "prompt", *SIDES)) else None

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        _refuse_each_turn(options)
        super().__init__(options, ["prompt", "answer"], first)
        self.consumed, self.separate = [*SIDES, "prompt", *CHATS, *CHAT_FIELDS], list(SIDE_IDS)

    def parted(self, row: Mapping[str, Any]) -> Parted:
        """An answer that is neither a text nor a chat stays as it is."""
        for side in SIDES:
            if row[side] is None:
                raise bad_part(cause := f"field {side!r} is null or missing", cause, "Fill it in.")
        name, given = _asked_in(row), [row[side] for side in SIDES]
        if all(isinstance(text, str) for text in (row.get(name), *given)):
            end = _end_of_repeat(row[name], given[0][: alike(*given)], given)
            given = [side[end:].lstrip() if end and not messages_in(side) else side for side in given]
        sides = [as_messages(side, "assistant") for side in given]
        one, other = (side if isinstance(side, list) else [] for side in sides)
        shared = [gist(message) for message in one[: alike(*(list(map(gist, side[:-1])) for side in (one, other)))]]
        asked = asking(row, name) if name and not is_missing(row[name]) else []
        said = list(map(gist, asked))
        if not (asked or shared):
            raise _no_prompt()
        if not asked or (shared and not messages_in(row[name]) and _is_part_of(row[name], shared)):
            return Parted(one[: len(shared)], one[len(shared) :], other[len(shared) :])
        for count in range(len(shared), 0, -1):  # The sides may repeat all of the prompt, or its end.
            if shared[max(0, count - len(said)) : count] == said[-count:]:
                return Parted(asked[:-count] + one[:count], one[count:], other[count:])
        if said[-1][0] == "user" and all(
            side and gist(side[0])[0] in ("system", "user") and side[1:] for side in (one, other)
        ):
            cause = f"field {name!r} is not the prompt that 'chosen' and 'rejected' begin with"
            remedy = "Make them agree, or leave it out, as in columns=['chosen', 'rejected'] (--column)."
            raise bad_part("the sides have another prompt", cause, remedy)
        return Parted(asked, *sides)

    def _chats(self, records: Records) -> dict[str, list[Any]]:
        """All the chosen sides, and then all the rejected ones."""
        given, pairs = self._columns(records), []
        for values in zip(*given.values(), strict=True):
            try:
                pairs.append(self.parted(dict(zip(given, values, strict=True))))
            except BadExample:  # `_encode` raises it in its turn.
                pairs.append(Parted([], [], []))
        prompts, chosen, rejected = zip(*pairs, strict=True)
        others = {name: values * 2 for name, values in given.items() if name not in (*SIDES, *CHATS)}
        return others | {"prompt": [*prompts, *prompts], "answer": [*chosen, *rejected]}

    def _rendered_columns(self, records: Records, rendered: list[Rendered]) -> dict[str, list[Any]]:
        """Each side's rendering goes beside the value that it came from, which may explain a fault."""
        halves = rendered[: records.rows], rendered[records.rows :]
        return {
            side: list(zip(records.values(side), half, strict=True)) for side, half in zip(SIDES, halves, strict=True)
        }

    def _encode(self, records: Records) -> Encoded:
        sides, starts, media, columns = [], [], [], self._columns(records)
        for row, pair in enumerate(zip(*map(records.values, SIDES), strict=True)):
            given, rendered = zip(*pair, strict=True)
            if not all(map(_has_reply, rendered)):  # A fault of the pair says more than the one that it caused.
                values = {name: column[row] for name, column in columns.items()} | dict(zip(SIDES, given, strict=True))
                try:
                    self.parted(values)
                except BadExample as fault:
                    raise placed(records, row, fault) from None
        for side in SIDES:
            answers = [
                own if isinstance(own, BadExample) or _has_reply(own) else _NO_REPLY for _, own in records.values(side)
            ]
            runs, cuts, own_media = self._encode_chats(records, answers, side)
            media.append(own_media)
            sides.append(runs)
            starts.append(np.array([own[0] for own in cuts]))
        made = _encoded(sides, prompts := np.min([*starts, _shared(*sides)], axis=0))
        for row, (one, other) in enumerate(zip(*media, strict=True)):
            if one != other or any(medium.tokens[1] > prompts[row] for medium in one):
                raise placed(records, row, _NOT_IN_PROMPT)
        made.columns[SIDES[0]] |= media_columns(media[0])
        return made


def _is_part_of(prompt: str, shared: list[tuple[Any, ...]]) -> bool:
    """Whether the messages say all that a text does, or the text is those of the user's, written out."""
    asked = [str(message[1]) for message in shared if message[0] == "user"]
    words = "\n".join(str(message[1]) for message in shared)
    return has_reached(words, "prompt", prompt) or (bool(asked) and has_reached(prompt, "prompt", asked))


def _refuse_each_turn(options: TextOptions) -> None:
    if options.each_turn:
        raise ValueError("each_turn would part the two sides of a preference pair. Leave it out.")


def _has_reply(rendered: Rendered) -> bool:
    return not isinstance(rendered, BadExample) and bool(rendered[0].spans)


def alike(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many characters or messages the two begin with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))


def _shared(one: Runs, other: Runs) -> Ints:
    """How many tokens each example of the two begins with alike."""
    counts = np.minimum(np.diff(one[1]), np.diff(other[1]))
    differing = one[0][ranges(one[1][:-1], counts)] != other[0][ranges(other[1][:-1], counts)]
    places, starts = np.append(np.flatnonzero(differing), len(differing)), np.cumsum(counts) - counts
    return np.asarray(np.minimum(places[np.searchsorted(places, starts)] - starts, counts))


def _encoded(sides: list[Runs], prompt_lengths: Ints) -> Encoded:
    columns = dict(zip(SIDE_IDS, map(list_array, sides), strict=True))
    return Encoded({SIDES[0]: columns | {PROMPT_LENGTH: pa.array(prompt_lengths, pa.int32())}})
