"""Records of a text that is split into words, with a tag for each word, as for named entities."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.errors import BadExample
from infeed.readers.records import TAGS, WORDS, Records, Values
from infeed.store.dimensions import TOKENS
from infeed.text.messages import parsed
from infeed.text.records import Encoded, TextOptions, bad_record, check_text, first_of, list_array
from infeed.text.texts import WithSpecialTokens

_UNTAGGED = -100  # the label that losses ignore
_LARGEST = np.iinfo(np.int32).max
_NUMBER_THEM = f"Number the classes from 0, as the model's label2id does, and give {_UNTAGGED} to a word without one."
_NO_TOKENS = "have a word that gives no tokens, such as an invisible character, so its tag is not learnt"


def _listed(value: Any) -> list[Any] | None:
    """The entries of a list, an array or a tensor, or of a table's cell that holds one as JSON."""
    value = value.tolist() if hasattr(value, "tolist") else parsed(value)
    return list(value) if isinstance(value, list | tuple) else None


class Words(WithSpecialTokens):
    """A word's tag becomes the label of its first token. The other tokens get the label that losses ignore."""

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        if not (words := first_of(record, *WORDS)):
            return None
        first = (_listed(record[words]) or [parsed(record[words])])[0]
        return None if isinstance(first, Number) else (words,)  # Numbers there are token ids, or a count.

    def __init__(self, options: TextOptions, fields: Sequence[str], columns: Collection[str]) -> None:
        super().__init__(options, fields, columns)
        if tags := first_of(columns, *TAGS):
            self.consumed.append(tags)
        else:
            self.absent = TAGS

    def _encode(self, records: Records) -> Encoded:
        words, *tags = self.consumed
        sentences = _lists(records, words)
        bounds = starts_of(np.fromiter(map(len, sentences), np.int64, records.rows))
        ids, firsts = self._word_by_word(records, sentences)
        runs, opened = self._special.around((ids, firsts[bounds]))
        columns: dict[str, Values] = {TOKENS: list_array(runs)}
        made = Encoded({words: columns})
        if tags:
            starts, has_tokens = runs[1], np.diff(firsts) > 0
            rows = np.arange(records.rows).repeat(np.diff(bounds))
            places = firsts[:-1] + (starts[:-1] + opened - firsts[bounds[:-1]])[rows]
            labels = np.full(starts[-1], _UNTAGGED, np.int32)
            labels[places[has_tokens]] = _tags(records, tags[0], sentences)[has_tokens]
            columns["labels"] = list_array((labels, starts))
            if len(lossy := np.unique(rows[~has_tokens])):
                made.findings.note(_NO_TOKENS, records.place(int(lossy[0])), len(lossy))
        return made

    def _word_by_word(self, records: Records, sentences: list[list[Any]]) -> tuple[Ints, Ints]:
        """The ids of all the words, and where each word's begin. Each distinct word is tokenised once."""
        words, what = list(chain.from_iterable(sentences)), f"a word in field {self.consumed[0]!r}"
        try:
            for word in (distinct := dict.fromkeys(words)):
                check_text(records, 0, word, what)
        except (TypeError, BadExample):  # Go through them again, to name the record.
            for row, sentence in enumerate(sentences):
                for word in sentence:
                    check_text(records, row, word, what)
            raise
        numbers = {word: number for number, word in enumerate(distinct)}
        which = np.fromiter(map(numbers.__getitem__, words), np.int64, len(words))
        space = "" if self._tokenizer.adds_space else " "  # RoBERTa's would else run the words together.
        ids, starts = self._tokenizer.encode([word and space + word for word in distinct])
        lengths = np.diff(starts)[which]
        return ids[ranges(starts[which], lengths)], starts_of(lengths)


def _lists(records: Records, name: str) -> list[list[Any]]:
    lists = []
    for row, value in enumerate(records.values(name)):
        if (entries := _listed(value)) is None:
            cause = f"field {name!r} is {value!r:.60}, not a list with an entry for each word"
            raise bad_record(records, row, f"field {name!r} is no list", cause, "Mend or remove the example.")
        lists.append(entries)
    return lists


def _tags(records: Records, name: str, sentences: list[list[Any]]) -> Ints:
    lists = _lists(records, name)
    for row, (tags, words) in enumerate(zip(lists, sentences, strict=True)):
        if len(tags) != len(words):
            cause = f"has {len(words)} words, but {len(tags)} entries in {name!r}"
            raise bad_record(records, row, "words and tags differ in number", cause, "Give each word one.", " ")
        for tag in tags:
            if not isinstance(tag, int | np.integer) or not (0 <= tag <= _LARGEST or tag == _UNTAGGED):
                cause = f"field {name!r} has the tag {tag!r:.40}"
                raise bad_record(records, row, "a tag is no class", cause, _NUMBER_THEM)
    return np.fromiter(chain.from_iterable(lists), np.int32)
