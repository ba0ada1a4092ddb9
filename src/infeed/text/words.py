"""Records of a text that is split into words, with a tag for each word, as for named entities."""

from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.errors import BadExample
from infeed.readers.records import TAGS, WORDS, Records, Values
from infeed.store.dimensions import KIN, TOKENS
from infeed.text.extras import LEAVE_OUT, parsed, plain
from infeed.text.records import Encoded, TextOptions, bad_record, check_text, first_of, list_array
from infeed.text.texts import WithSpecialTokens

_UNTAGGED = -100  # the label that losses ignore
_LARGEST = np.iinfo(np.int32).max
_NUMBER_THEM = f"Number the classes from 0, as the model's label2id does, and give {_UNTAGGED} to a word without one."
_NAME_THEM = (
    "Give all the names in the model's order, and the same for every split: classes=model.config.label2id, or a list "
    "such as classes={} (--class)."
)


def _listed(value: Any) -> list[Any] | None:
    """The entries of a list, an array or a tensor, or of a table's cell that holds one as JSON."""
    value = value.tolist() if hasattr(value, "tolist") else parsed(value)
    return list(value) if isinstance(value, list | tuple) else None


class Words(WithSpecialTokens):
    """A word's tag becomes the label of its first token. The other tokens get the label that losses ignore.

    Other fields with a whole number for each word are spread over the tokens likewise, and keep their names.
    """

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        if not (words := first_of(record, *WORDS)):
            return None
        first = (_listed(record[words]) or [parsed(record[words])])[0]
        return None if isinstance(first, Number) else (words,)  # Numbers there are token ids, or a count.

    @classmethod
    def tagged_in(cls, records: Records) -> list[str]:
        """The fields of the words and of their tags, if the first record has both."""
        names = [first_of(records.columns, *known) for known in (WORDS, TAGS)]
        words, tags = (_listed(records.values(name)[0]) for name in names)
        return names if words and tags and len(words) == len(tags) and isinstance(words[0], str) else []

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        super().__init__(options, fields, first)
        kinds, self._tags = self.other_tags(first), first_of(first.columns, *TAGS)
        self.kin = [name for name, kind in kinds.items() if kind is int]
        if not (self._tags or self.kin) and (named := list(kinds)):
            raise ValueError(
                f"The fields {named} have a name for each word, and may be its tags. Pick the fields, as in "
                f"columns={{'words': {fields[0]!r}, 'tags': {named[0]!r}}} (--column)."
            )
        self.consumed += [self._tags] * bool(self._tags) + self.kin
        self.absent = () if self._tags else TAGS

    def other_tags(self, first: Records) -> dict[str, type]:
        """The fields that have a whole number for each word, or a text, and which of the two."""
        counts, kinds = [len(_listed(words) or ()) for words in first.values(self.consumed[0])], dict[str, type]()
        for name in first.columns.keys() - {*WORDS, *KIN, first_of(first.columns, *TAGS)}:
            lists = [(_listed(value), count) for value, count in zip(first.values(name), counts, strict=True) if count]
            if all(entries and len(entries) == count for entries, count in lists):
                found = {type(plain(entry)) for entries, _ in lists for entry in entries or ()}
                kinds[name] = found.pop() if len(found) == 1 else object
        return {name: kinds[name] for name in first.columns if kinds.get(name) in (int, str)}

    def stand_in(self) -> list[int]:
        """The ids for a word that gives no tokens, such as an invisible character, whose tag would else be lost."""
        unknown = self._tokenizer.named_tokens.get("unk_token")
        return list(self._tokenizer.encode([str(unknown or " ")])[0][-1:].tolist())

    def _encode(self, records: Records) -> Encoded:
        sentences = _lists(records, words := self.consumed[0])
        bounds = starts_of(np.fromiter(map(len, sentences), np.int64, records.rows))
        ids, firsts = self._word_by_word(records, sentences)
        runs, opened = self._special.around((ids, firsts[bounds]))
        starts, has_tokens = runs[1], np.diff(firsts) > 0
        rows = np.arange(records.rows).repeat(np.diff(bounds))
        places = firsts[:-1] + (starts[:-1] + opened - firsts[bounds[:-1]])[rows]

        def aligned(tags: Ints) -> Values:
            labels = np.full(starts[-1], _UNTAGGED, tags.dtype)
            labels[places[has_tokens]] = tags[has_tokens]
            return list_array((labels, starts))

        made = Encoded({words: {TOKENS: list_array(runs)}})
        if self._tags:
            made.columns[words]["labels"] = aligned(self._classes(records, sentences))
        for name in self.kin:
            made.columns[name] = {name: aligned(_numbers(records, name, _tag_lists(records, name, sentences)))}
        return made

    def _classes(self, records: Records, sentences: list[list[Any]]) -> Ints:
        classes, lists = self._options.classes, _tag_lists(records, self._tags, sentences)
        for row, tags in enumerate(lists):
            for tag in tags:
                number = classes.get(tag) if isinstance(tag, str) else tag
                if number is None and isinstance(tag, str):
                    names = sorted({*classes, *(tag for tags in lists for tag in tags if isinstance(tag, str))})
                    remedy = _NAME_THEM.format(f"{names!r:.400}")
                elif not isinstance(number, int | np.integer) or not (0 <= number <= _LARGEST or number == _UNTAGGED):
                    remedy = _NUMBER_THEM
                else:
                    continue
                raise bad_record(
                    records, row, "a tag is no class", f"field {self._tags!r} has the tag {tag!r:.40}", remedy
                )
        return np.fromiter((classes.get(tag, tag) for tag in chain.from_iterable(lists)), np.int32)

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
        firsts, lengths = starts[which], np.diff(starts)[which]
        if len(self.consumed) > 1 and (is_void := lengths == 0).any():
            firsts[is_void], lengths[is_void] = len(ids), len(stand_in := self.stand_in())
            ids = np.append(ids, np.array(stand_in, np.int32))
        return ids[ranges(firsts, lengths)], starts_of(lengths)


def _lists(records: Records, name: str) -> list[list[Any]]:
    lists = []
    for row, value in enumerate(records.values(name)):
        if (entries := _listed(value)) is None:
            cause = f"field {name!r} is {value!r:.60}, not a list with an entry for each word"
            raise bad_record(records, row, f"field {name!r} is no list", cause, "Mend or remove the example.")
        lists.append(entries)
    return lists


def _tag_lists(records: Records, name: str, sentences: list[list[Any]]) -> list[list[Any]]:
    lists = _lists(records, name)
    for row, (tags, words) in enumerate(zip(lists, sentences, strict=True)):
        if len(tags) != len(words):
            cause = f"has {len(words)} words, but {len(tags)} entries in {name!r}"
            raise bad_record(records, row, "words and tags differ in number", cause, "Give each word one.", " ")
    return lists


def _numbers(records: Records, name: str, lists: list[list[Any]]) -> Ints:
    for row, tags in enumerate(lists):
        if odd := [tag for tag in tags if not isinstance(tag, int | np.integer) or abs(int(tag)) >> 63]:
            cause = f"field {name!r} has {odd[0]!r:.40} among its whole numbers"
            raise bad_record(records, row, "a tag is no whole number", cause, f"Mend it, or {LEAVE_OUT}.")
    return np.fromiter(chain.from_iterable(lists), np.int64)
