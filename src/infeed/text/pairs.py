"""Records of a prompt and a response, of which only the response is learnt."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from infeed.readers.records import Records
from infeed.readers.reporting import Findings
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS, span_array
from infeed.text.messages import is_missing, parsed, plain
from infeed.text.records import Encoded, TextOptions, bad_record, check_text, first_of, list_array, texts_of
from infeed.text.texts import WithSpecialTokens
from infeed.text.tokenizer import joined

_ALPACA_GAP = "\n\n"
_NO_SYSTEM = "have a 'system' field, which is no part of a prompt with a response. Put it in the prompt, or use chats"


class Pairs(WithSpecialTokens):
    """`prompt`, with `response` or `completion`."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        response = first_of(record, "response", "completion")
        return ("prompt", response) if "prompt" in record and response else None

    def _may_be_learnt(self, columns: Collection[str]) -> bool:
        return True

    def _prompts(self, records: Records, findings: Findings) -> list[str]:
        if rows := [i for i, text in enumerate(records.values("system")) if not is_missing(text)]:
            findings.note(_NO_SYSTEM, records.place(rows[0]), len(rows))
        return texts_of(records, "prompt")

    def _encode(self, records: Records) -> Encoded:
        tokenizer, findings = self._tokenizer, Findings()
        prompts, responses = self._prompts(records, findings), texts_of(records, self.consumed[1])
        if tokenizer.adds_space:  # On its own, the response would gain one.
            texts = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
            spans = [[(len(prompt), len(text))] for prompt, text in zip(prompts, texts, strict=True)]
            runs, cuts = tokenizer.encode_with_spans(texts, spans)
            seams = np.array(cuts)[:, 0]
        else:
            asked = tokenizer.encode(prompts)
            runs, seams = joined(asked, tokenizer.encode(responses)), np.diff(asked[1])
        runs, opened = self._enclosed(runs, responses, self._special)
        targets = span_array(np.stack([opened + seams, np.diff(runs[1])], axis=1), 2 * np.arange(records.rows + 1))
        return Encoded({self.consumed[0]: {TOKENS: list_array(runs), SPANS: targets}}, findings)


class Alpaca(Pairs):
    """`instruction`, with `output` or `response`.

    The prompt is the system text, the history, the instruction, the input and the context, each followed by a blank
    line. Any of them may be empty.
    """

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        response = first_of(record, "output", "response")
        return ("instruction", response) if "instruction" in record and response else None

    def __init__(self, options: TextOptions, fields: Sequence[str], columns: Collection[str]) -> None:
        super().__init__(options, [*fields, "input", "context", "system", "history"], columns)
        self.filled = fields[1:]

    def _prompts(self, records: Records, findings: Findings) -> list[str]:
        system, *extras = (texts_of(records, name, optional=True) for name in ("system", "input", "context"))
        history = [_history(records, row, value) for row, value in enumerate(records.values("history"))]
        rows = zip(system, history, texts_of(records, "instruction"), *extras, strict=True)
        return ["".join(text + _ALPACA_GAP for text in (first, *past, *rest) if text) for first, past, *rest in rows]


def _history(records: Records, row: int, value: Any) -> list[str]:
    if is_missing(value):
        return []
    pairs = plain(parsed(value))
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        cause = f"field 'history' is {value!r:.60}, not a list of [instruction, output]"
        raise bad_record(records, row, "the history is no list of pairs", cause, "Mend it.")
    for text in (texts := [text for pair in pairs for text in pair]):
        check_text(records, row, text, "a text in field 'history'")
    return texts
