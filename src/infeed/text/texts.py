"""The layouts of plain text: fields on their own, two texts as one input, and a prompt with a response."""

from typing import Any

import numpy as np

from infeed.readers.blocks import RecordBlock, Values
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS, span_array
from infeed.text.chats.messages import is_missing, parsed, plain
from infeed.text.frames import Frame, Framed, joined
from infeed.text.layout import Encoded, RecordLayout, bad_record, check_text, list_array
from infeed.text.options import TextOptions
from infeed.text.tokenizer import Runs, as_runs

TYPES = "token_type_ids"

_ALPACA_GAP = "\n\n"
_LABELS = ("labels", "target", "targets", "target_ids", "tgt")  # as Seq2Seq finds them
_NO_LANGUAGE = "have labels without their language's code, since the tokenizer has no tgt_lang. Set it"
_NO_SYSTEM = "have a 'system' field, which is no part of a prompt with a response. Put it in the prompt, or use chats"


def texts_of(block: RecordBlock, name: str, optional: bool = False) -> list[str]:
    texts = block.values(name)
    if optional:
        texts = ["" if is_missing(text) else text for text in texts]
    what = f"field {name!r}"
    for i, text in enumerate(texts):
        check_text(block, i, text, what)
    return texts


class Framing(RecordLayout):
    def __init__(self, options: TextOptions, consumed: list[str]) -> None:
        super().__init__(options, consumed)
        self._frame = self._with_eos(*self._tokenizer.frame)
        if consumed:
            self.opening, self.closing = map(len, self._frame)
            if (eos := self._tokenizer.eos_id) is not None:
                self.ends_with_eos = eos in self._frame.after

    def _with_eos(self, before: list[int], after: list[int]) -> Frame:
        eos = self._tokenizer.eos_id
        return Frame(before, [*after, eos] if self._options.eos and eos is not None and after[-1:] != [eos] else after)

    def _framed(self, runs: Runs, texts: list[str], frame: Frame) -> Framed:
        ended = []
        if frame.after == [self._tokenizer.eos_id] and (eos := self._tokenizer.named_tokens.get("eos_token")):
            ended = [i for i, text in enumerate(texts) if text[-1:].isspace() and text.rstrip().endswith(str(eos))]
        return frame.around(runs, ended)


class Texts(Framing):
    """Fields of plain text, each tokenised on its own. `names` maps them, in the data's order, to what they become."""

    def __init__(self, options: TextOptions, names: dict[str, str]) -> None:
        super().__init__(options, list(names))
        self._names, self.separate = names, list(names.values())
        others = [name for name in self.separate if name != TOKENS]
        self._labels = [name for name in others if name in _LABELS] or others[-1:] * (len(names) == 2)
        if self._tokenizer.starts_decoder:
            self._labels = [name for name in others if name != "decoder_input_ids"]
            self.opening -= len(self._labels) == len(names) > 0

    def _encode(self, block: RecordBlock, draft: None) -> Encoded:
        made, tokenizer = Encoded({}), self._tokenizer
        for old, new in self._names.items():
            texts, is_labels = texts_of(block, old), new in self._labels
            if is_labels and (frame := tokenizer.target_frame):
                framed = self._framed(tokenizer.encode_targets(texts), texts, self._with_eos(*frame))
            else:
                framed = self._framed(tokenizer.encode(texts), texts, self._frame)
            ids, starts = framed.runs
            if is_labels and tokenizer.starts_decoder:  # Shifting the labels puts it back.
                ids, starts = np.delete(ids, starts[:-1]), starts - np.arange(len(starts))
            if is_labels and tokenizer.lacks_target_language:
                made.findings.note(_NO_LANGUAGE, block.place(0), block.rows)
            made.columns[old] = {new: list_array((ids, starts))}
        return made


class TextPairs(Framing):
    """`text` and `text_pair` as one input, as for entailment or reranking."""

    def __init__(self, options: TextOptions) -> None:
        super().__init__(options, ["text", "text_pair"])
        (pair, single), _ = self._tokenizer.encode_pairs(["a", "a"], ["a", ""])
        self.between = len(pair) - len(single) - len(self._tokenizer.encode(["a"])[0])

    def _encode(self, block: RecordBlock, draft: None) -> Encoded:
        first, second = self.consumed
        ids, types = self._tokenizer.encode_pairs(texts_of(block, first), texts_of(block, second, optional=True))
        framed = Frame([], self._frame.after[len(self._tokenizer.frame[1]) :]).around(as_runs(ids), [])
        columns: dict[str, Values] = {TOKENS: list_array(framed.runs)}
        if self._tokenizer.has_types:
            sizes = np.diff(framed.runs[1]).tolist()
            types = [row + row[-1:] * (size - len(row)) or [0] * size for row, size in zip(types, sizes, strict=True)]
            columns[TYPES] = list_array(as_runs(types))
        made = Encoded({first: columns})
        return made


class Pairs(Framing):
    """A prompt and a response."""

    def _prompts(self, block: RecordBlock, made: Encoded) -> list[str]:
        if rows := [i for i, text in enumerate(block.values("system")) if not is_missing(text)]:
            made.findings.note(_NO_SYSTEM, block.place(rows[0]), len(rows))
        return texts_of(block, self.consumed[0])

    def _encode(self, block: RecordBlock, draft: None) -> Encoded:
        made, tokenizer = Encoded({}), self._tokenizer
        prompts, responses = self._prompts(block, made), texts_of(block, self.consumed[1])
        if tokenizer.adds_space:  # On its own, the response would gain one.
            texts = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
            spans = [[(len(prompt), len(text))] for prompt, text in zip(prompts, texts, strict=True)]
            runs, cuts = tokenizer.encode_with_spans(texts, spans)
            seams = np.array(cuts)[:, 0]
        else:
            asked = tokenizer.encode(prompts)
            runs, seams = joined(asked, tokenizer.encode(responses)), np.diff(asked[1])
        framed = self._framed(runs, responses, self._frame)
        targets = np.stack([framed.opened + seams, np.diff(framed.runs[1])], axis=1)
        made.columns[self.consumed[0]] = {
            TOKENS: list_array(framed.runs),
            SPANS: span_array(targets, 2 * np.arange(block.rows + 1)),
        }
        return made


class Alpaca(Pairs):
    """The prompt is the system text, the history, the instruction and the input, each followed by a blank line."""

    def __init__(self, options: TextOptions, response: str) -> None:
        super().__init__(options, ["instruction", response, "input", "context", "system", "history"])

    def _prompts(self, block: RecordBlock, made: Encoded) -> list[str]:
        system, *extras = (texts_of(block, name, optional=True) for name in ("system", "input", "context"))
        history = [_history(block, i, value) for i, value in enumerate(block.values("history"))]
        rows = zip(system, history, texts_of(block, "instruction"), *extras, strict=True)
        return ["".join(text + _ALPACA_GAP for text in (first, *past, *rest) if text) for first, past, *rest in rows]


def _history(block: RecordBlock, row: int, value: Any) -> list[str]:
    if is_missing(value):
        return []
    pairs = plain(parsed(value))
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        cause = f"field 'history' is {value!r:.60}, not a list of [instruction, output]"
        raise bad_record(block, row, "the history is no list of pairs", cause, "Mend it.")
    for text in (texts := [text for pair in pairs for text in pair]):
        check_text(block, row, text, "a text in field 'history'")
    return texts
