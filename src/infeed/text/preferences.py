"""The layouts of preference pairs: a prompt with a chosen and a rejected answer, as text or as chats.

Each side is tokenised whole, as the model will read it. Its answer is all that follows the prompt's tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import ranges
from infeed.arrays.types import Ints
from infeed.errors import BadExample
from infeed.readers.blocks import RecordBlock, Values
from infeed.readers.names import PROMPT_LENGTH, SIDE_IDS, SIDES
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS, span_runs
from infeed.text.chat_layout import Chats, in_field
from infeed.text.chats.messages import bad_chat, is_missing, parsed, plain
from infeed.text.chats.writer import FIELDS
from infeed.text.layout import Encoded, RecordLayout, bad_record, list_array
from infeed.text.options import TextOptions
from infeed.text.texts import Pairs, texts_of
from infeed.text.tokenizer import Runs

_SAID = {"content", "value", "tool_calls"}  # An answer may be JSON that only looks like a message.
_OTHER_PROMPT = "have a 'prompt' that is left out, since 'chosen' and 'rejected' begin with another. Make them agree"


def preference_layout(block: RecordBlock, options: TextOptions) -> RecordLayout:
    if options.each_turn:
        raise ValueError("each_turn would part the two sides of a preference pair. Leave it out.")
    has_chats = any(_messages(block.values(name)[0]) for name in ("prompt", *SIDES))
    layout = _ChatPreferences(options) if has_chats else _TextPreferences(options)
    layout.separate = list(SIDE_IDS)
    return layout


def _no_prompt(block: RecordBlock, row: int) -> BadExample:
    cause = "has no 'prompt', and 'chosen' and 'rejected' do not begin with the same one"
    remedy = (
        "If it is in another field, name that, as in columns={'prompt': 'question', 'chosen': 'chosen', 'rejected': "
        "'rejected'} (--column)."
    )
    return bad_record(block, row, "has no prompt", cause, remedy, " ")


def _messages(value: Any) -> list[Any]:
    """Those that `value` holds, which is none if it is a text."""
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


def _columns(sides: list[Runs], lengths: Ints) -> dict[str, Values]:
    return dict(zip(SIDE_IDS, map(list_array, sides), strict=True)) | {PROMPT_LENGTH: pa.array(lengths, pa.int32())}


class _TextPreferences(Pairs):
    """Each answer gets the end token, if there is one: where to stop is part of what is preferred."""

    def __init__(self, options: TextOptions) -> None:
        super().__init__(replace(options, eos=options.tokenizer.eos_id is not None), ["prompt", *SIDES])

    def _encode(self, block: RecordBlock, draft: None) -> Encoded:
        made, texts = Encoded({}), [texts_of(block, side) for side in SIDES]
        if "prompt" in block.columns:
            prompts = self._prompts(block, made)
            texts = [[prompt + answer for prompt, answer in zip(prompts, side, strict=True)] for side in texts]
        else:
            prompts = [one[: _alike(one, other)].removesuffix(" ") for one, other in zip(*texts, strict=True)]
            if "" in prompts:
                raise _no_prompt(block, prompts.index(""))
        sides = [self._framed(self._tokenizer.encode(side), side, self._frame).runs for side in texts]
        asked = self._frame._replace(after=[]).around(self._tokenizer.encode(prompts), []).runs
        # A token that reaches from the prompt into either answer belongs to the answers.
        made.columns[SIDES[0]] = _columns(sides, np.minimum(*(_shared(asked, side) for side in sides)))
        return made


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


class _ChatPreferences(Chats):
    """The chats of a block are those of all the chosen sides, and then those of the rejected ones."""

    def __init__(self, options: TextOptions) -> None:
        super().__init__(options, ["prompt", "answer"])
        self.consumed = [*SIDES, "prompt", *FIELDS]

    def _rows(self, block: RecordBlock) -> tuple[dict[str, list[Any]], bool]:
        given, in_arrow = super()._rows(block)
        parts = map(_parted, given["prompt"], *(given[side] for side in SIDES))
        prompts, chosen, rejected = zip(*parts, strict=True)
        chats = {"prompt": [*prompts, *prompts], "answer": [*chosen, *rejected]}
        return chats | {name: given[name] * 2 for name in FIELDS}, in_arrow

    def _encode(self, block: RecordBlock, draft: list[Any]) -> Encoded:
        made, sides, starts = Encoded({}), list[Runs](), list[Ints]()
        halves = dict(zip(SIDES, (draft[: block.rows], draft[block.rows :]), strict=True))
        self._check(block, halves, made)
        for half in halves.values():
            side = super()._encode(block, half)
            made.findings.notes |= side.findings.notes
            columns: dict[str, pa.Array] = side.columns[SIDES[0]]
            ids, spans = columns[TOKENS], columns[SPANS]
            sides.append((ids.values.to_numpy(), ids.offsets.to_numpy().astype(np.int64)))
            cuts, firsts = span_runs(spans)
            starts.append(cuts[firsts[:-1]])
        made.columns[SIDES[0]] = _columns(sides, np.min([*starts, _shared(*sides)], axis=0))
        return made

    def _check(self, block: RecordBlock, halves: dict[str, list[Any]], made: Encoded) -> None:
        for i, prompt in enumerate(block.values("prompt")):
            for side, half in halves.items():
                if isinstance(half[i], BadExample) or not half[i][0].spans:
                    given = {name: block.values(name)[i] for name in SIDES}
                    if empty := [name for name, value in given.items() if value is None]:
                        cause = f"field {empty[0]!r} is null or missing"
                        raise bad_record(block, i, cause, cause, "Fill it in.")
                    if not _parted(prompt, *given.values())[0]:
                        raise _no_prompt(block, i)
                    no_reply = bad_chat("no reply", "it has no reply of the assistant", "Add one.")
                    raise in_field(block, i, side, half[i] if isinstance(half[i], BadExample) else no_reply)
            text = halves[SIDES[0]][i][0].text
            if isinstance(prompt, str) and prompt.strip() not in text and not _messages(prompt):
                made.findings.note(_OTHER_PROMPT, block.place(i))
