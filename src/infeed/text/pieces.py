"""Tokenising texts piece by piece, each distinct piece once. Chats repeat their system prompts, tools and history."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.text.tokenizer import Lists, Runs, Spans


class Piecewise:
    """A `tokenizers.Tokenizer` first cuts a text at its added tokens, and nothing reaches across such a cut."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added: Iterable[Any] = () if backend.encode_special_tokens else backend.get_added_tokens_decoder().values()
        raw = [token for token in added if not token.normalized]
        self._added = re.compile("|".join(map(re.escape, sorted((t.content for t in raw), reverse=True))) or "(?!)")
        # The others depend on what comes before them.
        self._free = {t.content for t in raw if not (t.lstrip or t.single_word or t.content[:1].isspace())}

    def encode(self, texts: list[str], spans: list[Spans]) -> tuple[Runs, Lists]:
        """As `Tokenizer.encode_with_spans`."""
        numbers: dict[str, int] = {}
        bounds = [[0, *(m.start() for m in self._added.finditer(t) if m[0] in self._free), len(t)] for t in texts]
        pieces = [
            [numbers.setdefault(text[start:end], len(numbers)) for start, end in pairwise(cuts)]
            for text, cuts in zip(texts, bounds, strict=True)
        ]
        encodings = self._backend.encode_batch(list(numbers), add_special_tokens=False)
        lengths = list(map(len, encodings))

        @cache
        def token_at(piece: int, at: int, is_end: bool) -> int:
            chars = encodings[piece].token_to_chars  # Listing all the offsets is slow.
            search = bisect_left if is_end else bisect_right
            return search(range(lengths[piece]), at, key=lambda token: chars(token)[not is_end])

        cuts, sizes = [], []
        for own, chars, found in zip(pieces, bounds, spans, strict=True):
            firsts, row = [0, *accumulate(lengths[piece] for piece in own)], []
            for side, cut in enumerate(chain.from_iterable(found)):
                i = min(bisect_right(chars, cut), len(own)) - 1
                row.append(firsts[i] + token_at(own[i], cut - chars[i], side % 2 == 1))
            cuts.append(list(accumulate(row, max)))
            sizes.append(firsts[-1])
        counts, order = np.array(lengths), np.fromiter(chain.from_iterable(pieces), np.int64)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32, counts.sum())
        return (ids[ranges(starts_of(counts)[order], counts[order])], starts_of(np.array(sizes))), cuts
