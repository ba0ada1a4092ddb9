"""Records of a prompt and a response, of which only the response is learnt."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from infeed.errors import BadExample
from infeed.readers.records import Records
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS, span_array
from infeed.text.extras import BACKGROUND, QUESTIONS, SYSTEM, check_reached, has_reached
from infeed.text.messages import exchanges
from infeed.text.records import (
    Encoded,
    TextOptions,
    bad_record,
    check_text,
    first_of,
    list_array,
    placed,
    responses_of,
    texts_of,
)
from infeed.text.texts import WithSpecialTokens
from infeed.text.tokenizer import joined

GAP = "\n\n"  # after each text that a prompt is made of


class Pairs(WithSpecialTokens):
    """`prompt`, with `response` or `completion`."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        response = first_of(record, "response", "completion")
        return ("prompt", response) if "prompt" in record and response else None

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        super().__init__(options, fields, first)
        self.filled = fields[:1]

    def _may_be_learnt(self, columns: Collection[str]) -> bool:
        return True

    def prompts(self, records: Records) -> list[str]:
        return texts_of(records, "prompt")

    def with_background(self, records: Records, prompts: list[str]) -> list[str]:
        """Each prompt after the system text, the history and the context, unless it has those already."""
        names = [name for name in (*BACKGROUND, *QUESTIONS) if name in records.columns]
        whole = list(prompts)
        for number, values in enumerate(zip(*map(records.values, names), strict=True)):
            row = dict(zip(names, values, strict=True))
            for name in ("context", "history", *reversed(SYSTEM)):
                if not has_reached(whole[number], name, value := row.get(name)):
                    texts = [m["content"] for m in exchanges(value) or ()] if name == "history" else [value]
                    whole[number] = "".join(text + GAP for text in texts if isinstance(text, str)) + whole[number]
            check_text(records, number, whole[number], "the prompt")
            try:
                check_reached(whole[number], row, names, "the prompt")
            except BadExample as fault:
                raise placed(records, number, fault) from None
        return whole

    def _encode(self, records: Records) -> Encoded:
        tokenizer, prompts = self._tokenizer, self.with_background(records, self.prompts(records))
        responses = responses_of(records, self.consumed[1], self._options)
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
        return Encoded({self.consumed[0]: {TOKENS: list_array(runs), SPANS: targets}})


class Alpaca(Pairs):
    """`instruction`, with `output` or `response`.

    The prompt is the system text, the history, the instruction, the input and the context, each followed by a blank
    line. Any of them may be empty.
    """

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        response = first_of(record, "output", "response")
        return ("instruction", response) if "instruction" in record and response else None

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        super().__init__(options, [*fields, "input", "context", "system", "history"], first)
        self.filled = ()

    def prompts(self, records: Records) -> list[str]:
        system, *extras = (texts_of(records, name, optional=True) for name in ("system", "input", "context"))
        history = [_history(records, row, value) for row, value in enumerate(records.values("history"))]
        rows = zip(system, history, texts_of(records, "instruction"), *extras, strict=True)
        return ["".join(text + GAP for text in (first, *past, *rest) if text) for first, past, *rest in rows]


def _history(records: Records, row: int, value: Any) -> list[str]:
    if (messages := exchanges(value)) is None:
        cause = f"field 'history' is {value!r:.60}, not a list of [instruction, output]"
        raise bad_record(records, row, "the history is no list of pairs", cause, "Mend it.")
    return [message["content"] for message in messages]


def question_of(row: Mapping[str, Any], name: str) -> Any:
    """What the user asks in the field `name`, with the input and the context that go with it, as in Alpaca."""
    if not isinstance(asked := row.get(name), str):
        return asked
    more = (row.get(other) for other in (("context",) if name == "prompt" else ("input", "context")))
    texts = [text for text in more if isinstance(text, str) and not has_reached(asked, "", text)]
    return GAP.join(filter(None, [*texts, asked] if name == "prompt" else [asked, *texts]))
