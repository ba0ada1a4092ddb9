"""From token ids back to text, for people to read."""

from collections.abc import Sequence
from itertools import pairwise

from infeed.text.hugging_face import _HuggingFace
from infeed.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # bytes, and so tokens
_CONTEXT = 16  # tokens before a run, on which its spaces and its first character may depend


class Decoder:
    """Special tokens are spelt out, and so are ids that the tokenizer lacks.

    Attributes:
        specials: The ids of the tokens that were added to the vocabulary, such as those that end a turn.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._original = tokenizer._original if isinstance(tokenizer, _HuggingFace) else None
        ids = {} if self._original is None else self._original.get_vocab()
        self._known = set(ids.values()) or range(256)
        self.specials = {ids[token] for token in tokenizer.added_tokens if token.strip()}

    def _decode(self, ids: list[int]) -> str:
        if (original := self._original) is None:
            return bytes(ids).decode(errors="replace")
        if hasattr(backend := getattr(original, "backend_tokenizer", original), "encode_batch_fast"):
            return str(backend.decode(ids, skip_special_tokens=False))
        return str(original.decode(ids, clean_up_tokenization_spaces=False, spaces_between_special_tokens=False))

    def text(self, ids: list[int]) -> str:
        unknown = [i for i, token in enumerate(ids) if token not in self._known]
        return "".join(
            (f"<id {ids[before]}>" if before >= 0 else "") + self._decode(ids[before + 1 : end])
            for before, end in pairwise([-1, *unknown, len(ids)])
        )

    def runs(self, ids: list[int], starts: Sequence[int]) -> list[str]:
        """The text from each of `starts` to the next. A character that lies in two runs goes to the later."""
        texts = []
        for start, end in pairwise([*(self._whole_before(ids, start) for start in starts), len(ids)]):
            first = self._whole_from(ids, max(0, start - _CONTEXT), start)
            before, through = self.text(ids[first:start]), self.text(ids[first:end])
            texts.append(through[len(before) :] if through.startswith(before) else self.text(ids[start:end]))
        return texts

    def _whole_from(self, ids: list[int], first: int, end: int) -> int:
        """The next place from which the tokens up to `end` begin with a whole character."""
        return next((at for at in range(first, end) if not self.text(ids[at:end]).startswith("\ufffd")), end)

    def _whole_before(self, ids: list[int], place: int) -> int:
        """The nearest place, up to this one, at which a character ends."""
        for at in range(place, max(0, place - _LONGEST_CHARACTER), -1):
            endings = (self.text(ids[max(0, at - size) : at])[-1:] for size in range(1, _LONGEST_CHARACTER + 1))
            if any(ending != "\ufffd" for ending in endings):
                return at
        return 0 if place < _LONGEST_CHARACTER else place
