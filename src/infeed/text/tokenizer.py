"""What the layouts ask of a tokenizer, and the built-in one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints

Runs: TypeAlias = tuple[Ints, Ints]  # values, and where those of each example start
Lists: TypeAlias = list[list[int]]
Spans: TypeAlias = list[tuple[int, int]]


def as_runs(lists: Sequence[Sequence[int]]) -> Runs:
    starts = starts_of(np.fromiter(map(len, lists), np.int64, len(lists)))
    return np.fromiter(chain.from_iterable(lists), np.int32, starts[-1]), starts


def _lists(runs: Runs) -> Lists:
    return [ids.tolist() for ids in np.split(runs[0], runs[1][1:-1])]


@dataclass(frozen=True)
class Vocabulary:
    """What it takes to hide tokens."""

    digest: str
    mask_id: int
    specials: tuple[int, ...]
    ordinary: Ints = field(compare=False)  # all the other ids


class Tokenizer(ABC):
    """Never pads or truncates."""

    name = "bytes"
    pad_id: int | None = None
    eos_id: int | None = None
    chat_template: str | dict[str, str] | None = None
    has_types = False  # whether its model takes `token_type_ids`
    lacks_target_language = False
    has_offsets = True  # whether it knows which characters each token stands for

    def __init__(self) -> None:
        self.named_tokens: dict[str, Any] = {}  # such as "eos_token", for chat templates
        self.added_tokens: list[str] = []

    @abstractmethod
    def identity(self) -> str:
        """Everything that decides the ids."""

    @cached_property
    def vocabulary(self) -> str:
        """A digest of what each id means. Tokenizers that share it can share a batch."""
        return self.name

    def for_masking(self) -> Vocabulary:
        raise ValueError(f"The tokenizer {self.name} has no mask token. Use that of a masked language model.")

    @abstractmethod
    def encode(self, texts: list[str]) -> Runs:
        """The ids of each text, without special tokens."""

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that usually go before and after a text."""
        return [], []

    @property
    def target_frame(self) -> tuple[list[int], list[int]] | None:
        """Those around a translation, if the tokenizer treats one differently."""
        return None

    @property
    def starts_decoder(self) -> bool:
        """Whether the first token of the frame is the one that the model puts before its labels, as Whisper's is."""
        return "<|startoftranscript|>" in self.added_tokens and bool(self.frame[0])

    @property
    def adds_space(self) -> bool:
        """Whether it puts a space before a text, as SentencePiece does."""
        return False

    def encode_targets(self, texts: list[str]) -> Runs:
        """The ids of translations, without special tokens."""
        return self.encode(texts)

    def encode_pairs(self, texts: list[str], seconds: list[str]) -> tuple[Lists, Lists]:
        """The ids of each two texts with their special tokens, and their types. An empty second text is none."""
        firsts, others = (_lists(self.encode(part)) for part in (texts, seconds))
        return [a + b for a, b in zip(firsts, others, strict=True)], []

    def encode_with_spans(self, texts: list[str], spans: list[Spans]) -> tuple[Runs, Lists]:
        """Also turn each text's spans of characters into start, end, start, end, ... in tokens.

        A token that overlaps a span belongs to it, and one that overlaps two belongs to the first.
        """
        runs = self.encode(texts)
        cuts: Lists = []
        for text, found, ids in zip(texts, spans, np.split(runs[0], runs[1][1:-1]), strict=True):
            heads, starts = self.encode([text[:cut] for span in found for cut in span])
            cuts.append(np.minimum(np.diff(starts), len(ids)).tolist())
            for i in range(0, len(cuts[-1]), 2):
                if len(differing := np.flatnonzero(heads[starts[i] :][: cuts[-1][i]] != ids[: cuts[-1][i]])):
                    cuts[-1][i] = int(differing[0])
        return runs, [list(accumulate(row, max)) for row in cuts]


class Bytes(Tokenizer):
    """A token for each byte of UTF-8, whose id is the byte's value."""

    def identity(self) -> str:
        return self.name

    def encode(self, texts: list[str]) -> Runs:
        encoded = [text.encode() for text in texts]
        starts = starts_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), starts
