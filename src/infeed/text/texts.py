"""Records of plain text: one text, two texts as one input, or several fields that are each tokenised on their own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.readers.records import Records, Values
from infeed.store.dimensions import TOKENS
from infeed.text.records import Encoded, RecordKind, TextOptions, list_array, responses_of, texts_of
from infeed.text.tokenizer import Runs, SpecialTokens, as_runs

TYPES = "token_type_ids"

_SECOND = "text_pair"
_LABELS = ("labels", "target", "targets", "target_ids", "tgt")  # as Seq2Seq finds them
_COMPARED = {"anchor", "hypothesis", "negative", "passage", "positive", "premise", "query", "sentence1", "sentence2"}
_SPEECH = {"audio", "audio_filepath", "audio_path", "flac", "input_features", "input_values", "mp3", "speech", "wav"}


class WithSpecialTokens(RecordKind):
    """A kind whose examples get the tokenizer's special tokens, and its end token as `eos` says.

    By default they get it if a model may be learning to write them, unless the tokenizer has its own way to end a text.
    """

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        super().__init__(options, fields, first)
        tokenizer, self.filled = self._tokenizer, fields
        by_default = options.eos is None and self._may_be_learnt(first.columns)
        by_default = by_default and not (tokenizer.is_ctc or tokenizer.special_tokens.after)
        self._eos = options.end_token() if options.eos or by_default else None
        self._special = before, after = self._with_eos(tokenizer.special_tokens)
        if fields:
            is_meant = tokenizer.eos_id is not None and (by_default or options.eos is not None)
            ends = tokenizer.eos_id in after or (False if is_meant else None)
            self.info = replace(self.info, opening=len(before), closing=len(after), ends_with_eos=ends)
            self.info = replace(self.info, appended=int(by_default and self._eos is not None))

    def _may_be_learnt(self, columns: Collection[str]) -> bool:
        """Whether a model may have to write these texts, and so to stop, as far as the `columns` show."""
        return False

    def _with_eos(self, special: SpecialTokens) -> SpecialTokens:
        if self._eos is not None and special.after[-1:] != [self._eos]:
            return SpecialTokens(special.before, [*special.after, self._eos])
        return special

    def _enclosed(self, runs: Runs, texts: list[str], special: SpecialTokens) -> tuple[Runs, Ints]:
        """As `special.around`. A text that ends with the end token and then white space gets no second one."""
        ended = []
        if special.after == [self._tokenizer.eos_id] and (eos := self._tokenizer.named_tokens.get("eos_token")):
            ended = [i for i, text in enumerate(texts) if text[-1:].isspace() and text.rstrip().endswith(str(eos))]
        return special.around(runs, ended)


class Text(WithSpecialTokens):
    """`text`, and perhaps a `text_pair` that goes into the same input, as for entailment or reranking."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        return ("text",) if "text" in record else None

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        super().__init__(options, fields, first)
        if _SECOND in first.columns:
            self.consumed.append(_SECOND)
            (pair, single), _ = self._tokenizer.encode_pairs(["a", "a"], ["a", ""])
            self.info = replace(self.info, between=len(pair) - len(single) - len(self._tokenizer.encode(["a"])[0]))
        else:
            self.absent, self.separate = [_SECOND], [TOKENS]

    def _may_be_learnt(self, columns: Collection[str]) -> bool:
        """Two texts are for an encoder, and a text beside speech is a transcript."""
        return _SECOND not in columns and _SPEECH.isdisjoint(columns)

    def _encode(self, records: Records) -> Encoded:
        texts = texts_of(records, "text")
        if _SECOND in self.consumed:
            return Encoded({"text": self._encode_two(texts, texts_of(records, _SECOND, optional=True))})
        runs, opened = self._enclosed(bare := self._tokenizer.encode(texts), texts, self._special)
        return Encoded({"text": {TOKENS: list_array(runs)}}, were_ended=len(runs[0]) == len(bare[0]) + opened.sum())

    def _encode_two(self, texts: list[str], seconds: list[str]) -> dict[str, Values]:
        ids, types = self._tokenizer.encode_pairs(texts, seconds)
        end_token = self._special.after[len(self._tokenizer.special_tokens.after) :]  # The ids have all the others.
        runs, _ = SpecialTokens([], end_token).around(as_runs(ids))
        if not self._tokenizer.has_types:
            return {TOKENS: list_array(runs)}
        sizes = np.diff(runs[1]).tolist()
        types = [row + row[-1:] * (size - len(row)) or [0] * size for row, size in zip(types, sizes, strict=True)]
        return {TOKENS: list_array(runs), TYPES: list_array(as_runs(types))}


class SeparateFields(WithSpecialTokens):
    """Fields that are each tokenised on their own: those in `tokenize=`, or aligned files.

    `names` maps each to the name that it gets, and the new fields come in that order. Of two, the second is the
    labels, unless a name says otherwise. A field that one of them lies in is used up with it.
    """

    def __init__(self, options: TextOptions, names: Mapping[str, str], first: Records) -> None:
        others = [name for name in names.values() if name != TOKENS]
        self._labels = [name for name in others if name in _LABELS] or others[-1:] * (len(names) == 2)
        self._names = list(names.values())
        self._translates = len(names) > 1 and bool(self._labels) and _COMPARED.isdisjoint(self._names)
        super().__init__(options, list(names), first)
        self._fields, self.separate = list(names), self._names
        self.consumed += [name for name in first.columns if any(path.startswith(f"{name}.") for path in names)]
        if self._translates and self._tokenizer.lacks_target_language:
            raise ValueError(
                f"The labels {self._labels} would lack the code of their language, since the tokenizer "
                f"{self._tokenizer.name} has no tgt_lang. Open it with one, as in "
                "AutoTokenizer.from_pretrained(name, src_lang=..., tgt_lang=...), or save it so to a folder."
            )
        if self._tokenizer.starts_decoder:
            self._labels = [name for name in others if name != "decoder_input_ids"]
            if names and len(self._labels) == len(names):
                self.info = replace(self.info, opening=self.info.opening - 1)

    def _may_be_learnt(self, columns: Collection[str]) -> bool:
        """Those of a translation are. One field is a transcript or a text to encode, unless it is `input_ids`."""
        return self._translates or self._names == [TOKENS]

    def _encode(self, records: Records) -> Encoded:
        made = Encoded({})
        texts = [
            responses_of(records, field, self._options)
            if self._translates and name in self._labels
            else texts_of(records, field)
            for name, field in zip(self.separate, self._fields, strict=True)
        ]
        places = [name for name in records.columns if name in self._fields]  # in the data's order
        for place, name, own in zip(places, self.separate, texts, strict=True):
            if name in self._labels:
                runs = self._encode_labels(own)
            else:
                runs, _ = self._enclosed(self._tokenizer.encode(own), own, self._special)
            made.columns[place] = {name: list_array(runs)}
        return made

    def _encode_labels(self, texts: list[str]) -> Runs:
        tokenizer = self._tokenizer
        if special := tokenizer.label_special_tokens:
            (ids, starts), _ = self._enclosed(tokenizer.encode_labels(texts), texts, self._with_eos(special))
        else:
            (ids, starts), _ = self._enclosed(tokenizer.encode(texts), texts, self._special)
        if tokenizer.starts_decoder:  # Shifting the labels puts their first token back.
            return np.delete(ids, starts[:-1]), starts - np.arange(len(starts))
        return ids, starts


class TokenIds(RecordKind):
    """Records that have `input_ids` already. The tokenizer only tells the collates how to pad."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        return () if TOKENS in record else None

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        if options.eos:
            raise ValueError("The data is tokenised already, and eos applies to text. Leave it out.")
        super().__init__(options, fields, first)

    def _encode(self, records: Records) -> Encoded:
        return Encoded({})
