"""Hiding tokens for a masked language model.

How many an example hides follows from its tokens alone, so every rank can count a step's targets without drawing them.
"""

from dataclasses import dataclass, replace

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.padding import concatenate
from infeed.arrays.random import below
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.block import Block
from infeed.collate.targets import IGNORED, Parts, Rule, Runs
from infeed.store.dimensions import TOKENS
from infeed.store.table import Table
from infeed.text.tokenizer import Vocabulary


@kernel
def _hide(tokens: Ints, labels: Ints, cells: Ints, pieces: Ints, ordinary: Ints, mask_id: int) -> None:
    """Each line of `pieces` is a key, a first draw, a run of `cells`, and how many of those to choose."""
    for piece in range(len(pieces)):
        key, draw, first, end, wanted = pieces[piece]
        for at in range(first, end):
            draw += 3
            if below(key, draw, end - at) < wanted:
                wanted -= 1
                cell, tenth = index(cells[at]), below(key, draw + 1, 10)
                labels[cell] = tokens[cell]
                if tenth < 8:
                    tokens[cell] = mask_id
                elif tenth == 8:
                    tokens[cell] = ordinary[index(below(key, draw + 2, len(ordinary)))]


@dataclass(frozen=True, kw_only=True)
class Masking(Rule):
    """`share` of each piece's ordinary tokens are targets, and at least one."""

    share: float
    vocabulary: Vocabulary

    def runs(self, table: Table, parts: Parts) -> Runs:
        """One for each part, which tells only how many targets it has."""
        whole = table.ragged(TOKENS)
        part = replace(whole, addresses=whole.addresses + parts.offsets * whole.cell_bytes, sizes=parts.kept[:, None])
        ids, starts = concatenate(part)
        ordinary = np.diff(starts_of(self._is_ordinary(ids))[starts])
        counts = np.minimum(np.maximum(np.rint(self.share * ordinary).astype(np.int64), 1), ordinary)
        return Runs(np.arange(len(counts)), np.zeros_like(counts), counts)

    def _is_ordinary(self, ids: Ints) -> Array:
        return np.isin(ids, self.vocabulary.specials, invert=True)

    def hide(self, block: Block, tokens: Ints, counts: Ints) -> Ints:
        """Change the flat `tokens` of `block` in place, `counts` of each piece, and return their labels."""
        cells = np.flatnonzero(self._is_ordinary(tokens) & block.mask(self.dim))
        starts, offsets = block.starts((self.dim,)), block.pieces.offsets
        firsts, ends = np.searchsorted(cells, [starts, starts + block.lengths[:, block.dims.index(self.dim)]])
        draws = np.zeros_like(firsts) if offsets is None else 3 * offsets[:, 0]
        labels, vocabulary = np.full(len(tokens), IGNORED, np.int64), self.vocabulary
        pieces = np.stack([block.seeds(), draws, firsts, ends, counts], axis=1)
        _hide(tokens, labels, cells, pieces, vocabulary.ordinary, vocabulary.mask_id)
        return labels
