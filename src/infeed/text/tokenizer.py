"""What infeed asks of a tokenizer, the special tokens that go around a text, and the built-in tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints

Runs: TypeAlias = tuple[Ints, Ints]  # the ids of several texts end to end, and where those of each text start
Lists: TypeAlias = list[list[int]]
Spans: TypeAlias = list[tuple[int, int]]


def as_runs(lists: Sequence[Sequence[int]]) -> Runs:
    starts = starts_of(np.fromiter(map(len, lists), np.int64, len(lists)))
    return np.fromiter(chain.from_iterable(lists), np.int32, starts[-1]), starts


def _each(runs: Runs) -> list[Ints]:
    return np.split(runs[0], runs[1][1:-1])


def joined(*parts: Runs) -> Runs:
    """For each text, its ids in all the parts, one after another."""
    runs = [run for run in parts if len(run[0])] or [parts[0]]
    if len(runs) == 1:
        return runs[0]
    starts = np.sum([run[1] for run in runs], axis=0)
    values, at = np.empty(starts[-1], np.int32), starts[:-1]
    for ids, offsets in runs:
        values[ranges(at, np.diff(offsets))] = ids
        at = at + np.diff(offsets)
    return values, starts


class SpecialTokens(NamedTuple):
    """The ids that go before and after a text, such as BERT's [CLS] and [SEP]."""

    before: list[int]
    after: list[int]

    def around(self, runs: Runs, ended: Sequence[int] = ()) -> tuple[Runs, Ints]:
        """Add those that each text lacks, and say how many were put before each.

        The texts whose numbers are in `ended` get nothing after them.
        """
        count = len(runs[1]) - 1
        opened, closed = np.full(count, len(self.before)), np.full(count, len(self.after))
        opened[_has(runs, self.before[:1], at_end=False)] = 0
        for size in range(1, len(self.after) + 1):
            closed[_has(runs, self.after[:size], at_end=True)] = len(self.after) - size
        closed[list(ended)] = 0
        return joined(_endings(self.before, opened), runs, _endings(self.after, closed)), opened


def _has(runs: Runs, ids: list[int], at_end: bool) -> Array:
    """Whether each text starts, or ends, with `ids`."""
    values, starts = runs
    found = np.diff(starts) >= len(ids)
    first = (starts[1:] - len(ids) if at_end else starts[:-1])[found]
    found[found] = (values[first[:, None] + np.arange(len(ids))] == ids).all(axis=1)
    return found


def _endings(ids: list[int], counts: Ints) -> Runs:
    """For each count, that many of the last `ids`."""
    return np.array(ids, np.int32)[ranges(len(ids) - counts, counts)], starts_of(counts)


@dataclass(frozen=True)
class Vocabulary:
    """The ids that a collate needs to mask tokens for a masked language model."""

    digest: str
    mask_id: int
    specials: tuple[int, ...]
    ordinary: Ints = field(compare=False)  # all the other ids


class Tokenizer(ABC):
    """Turns texts into ids and back. It never pads or truncates."""

    name: str
    pad_id: int | None = None
    eos_id: int | None = None
    chat_template: str | dict[str, str] | None = None
    named_tokens: Mapping[str, Any] = {}  # such as "eos_token", for chat templates
    added_tokens: Mapping[str, int] = {}  # those added to the vocabulary, such as the ones that end a turn
    has_types = False  # whether its model takes `token_type_ids`
    is_ctc = False  # whether its model labels frames of speech, and so never writes an end token
    undeclared_ends: Sequence[str] = ()  # if it does not say which its end token is: those that are named like one
    lacks_target_language = False  # whether it translates, and has not been told into which language
    processor: Any = None  # the `media.processor.Processor` that it belongs to, if its model takes images or audio

    @abstractmethod
    def identity(self) -> str:
        """Everything that decides the ids."""

    @cached_property
    def vocabulary(self) -> str:
        """A digest of what each id means. Tokenizers that share it can share a batch."""
        return self.name

    def for_masking(self) -> Vocabulary:
        raise ValueError(f"The tokenizer {self.name} has no mask token. Use that of a masked language model.")

    @property
    def special_tokens(self) -> SpecialTokens:
        """Those that it usually puts around a text."""
        return SpecialTokens([], [])

    @property
    def label_special_tokens(self) -> SpecialTokens | None:
        """Those around a translation, if it treats one differently."""
        return None

    @property
    def starts_decoder(self) -> bool:
        """Whether its first special token is the one that the model puts before its labels, as Whisper's is."""
        return False

    @property
    def adds_space(self) -> bool:
        """Whether it puts a space before a text, as SentencePiece does."""
        return False

    @abstractmethod
    def encode(self, texts: list[str]) -> Runs:
        """The ids of each text, without special tokens."""

    def encode_labels(self, texts: list[str]) -> Runs:
        """The ids of translations, without special tokens."""
        return self.encode(texts)

    def encode_pairs(self, texts: list[str], seconds: list[str]) -> tuple[Lists, Lists]:
        """The ids of each two texts with their special tokens, and their types. An empty second text is no text."""
        return [ids.tolist() for ids in _each(joined(self.encode(texts), self.encode(seconds)))], []

    def encode_with_spans(self, texts: list[str], spans: list[Spans]) -> tuple[Runs, Lists]:
        """As `encode`, with each text's spans of characters as places among its tokens: start, end, start, end, ...

        A token that overlaps a span belongs to it, and one that overlaps two belongs to the first. This way needs no
        offsets: it encodes the text up to each place, and sees how far that agrees with the whole.
        """
        runs = self.encode(texts)
        cuts: Lists = []
        for text, found, ids in zip(texts, spans, _each(runs), strict=True):
            heads, starts = self.encode([text[:cut] for span in found for cut in span])
            cuts.append(np.minimum(np.diff(starts), len(ids)).tolist())
            for i in range(0, len(cuts[-1]), 2):
                if len(differing := np.flatnonzero(heads[starts[i] :][: cuts[-1][i]] != ids[: cuts[-1][i]])):
                    cuts[-1][i] = int(differing[0])
        return runs, [list(accumulate(row, max)) for row in cuts]

    @property
    @abstractmethod
    def _known_ids(self) -> Collection[int]: ...

    @abstractmethod
    def _decode_known(self, ids: list[int]) -> str: ...

    def decode(self, ids: list[int]) -> str:
        """The text, for people to read. Special tokens are spelt out, and so are ids that the tokenizer lacks."""
        unknown = [i for i, token in enumerate(ids) if token not in self._known_ids]
        return "".join(
            (f"<id {ids[before]}>" if before >= 0 else "") + self._decode_known(ids[before + 1 : end])
            for before, end in pairwise([-1, *unknown, len(ids)])
        )

    @cached_property
    def special_ids(self) -> set[int]:
        """The ids of the added tokens, apart from those that are white space."""
        return {id for token, id in self.added_tokens.items() if token.strip()}


class Bytes(Tokenizer):
    """A token for each byte of UTF-8, whose id is the byte's value."""

    name = "bytes"
    _known_ids = range(256)

    def identity(self) -> str:
        return self.name

    def encode(self, texts: list[str]) -> Runs:
        encoded = [text.encode() for text in texts]
        starts = starts_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), starts

    def _decode_known(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")
