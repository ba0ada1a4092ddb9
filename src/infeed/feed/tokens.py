"""Reading a step's tokens for a policy that goes by them. Every rank reads them all, to divide the step alike."""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.frameworks import as_array
from infeed.arrays.padding import Ragged, concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Policy
from infeed.readers.records import SIDE_IDS
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS


def token_fields(source: Source) -> dict[str, int]:
    """The field of the tokens, those of the sides of a pair, or none, each with the number of its dimension."""
    dims, of_tokens = source.dims, source.schema.dimensions.of_tokens
    if of_tokens in dims:
        return {TOKENS: dims.index(of_tokens)}
    return {name: dims.index(name) for name in SIDE_IDS} if set(SIDE_IDS) <= set(dims) else {}


def with_tokens_of(source: Source, policy: Policy) -> Policy:
    """A policy that reads tokens, told along which dimensions they lie."""
    if fields := token_fields(source):
        return policy.with_tokens(tuple(fields.values()))
    raise ValueError(
        f"{type(policy).__name__} goes by the tokens in {TOKENS!r}, or in {SIDE_IDS[0]!r} and {SIDE_IDS[1]!r}, but the "
        f"data has the dimensions {list(source.dims)}. For text, pass tokenizer= to load; for ids under another name, "
        f"columns={{{TOKENS!r}: ...}}."
    )


@dataclass(frozen=True)
class TokenReader:
    """A `ReadTokens` for the pieces of a source's examples."""

    source: Source
    policy: Policy

    def __call__(self, pieces: Pieces, chosen: Ints) -> tuple[Ints, Ints]:
        (examples, offsets), planned = pieces.origins(chosen), pieces.sizes(chosen)
        tokens, lengths = [], []
        for name, dim in token_fields(self.source).items():
            whole = self._whole(name, examples)
            sizes = whole.sizes[:, 0].astype(np.int64)  # A size that was declared may be larger.
            skips = np.zeros_like(sizes) if offsets is None else np.minimum(offsets[:, 0], sizes)
            lengths.append(np.minimum(planned[:, dim], sizes - skips))
            skips = sizes - lengths[-1] if pieces.oversized.keeps_end else skips
            tokens.append(concatenate(whole.parts(skips, lengths[-1]))[0])
        return tokens[0] if len(tokens) == 1 else np.concatenate(tokens), starts_of(np.concatenate(lengths))

    def _whole(self, name: str, examples: Ints) -> Ragged:
        if name in self.source.schema.fields:
            whole = self.source.columns_of(examples).ragged(name)
        else:
            arrays = [as_array(example[name]) for example in self.source.read(examples.tolist())]
            whole = Ragged.of([array if array.size else np.zeros(0, np.int32) for array in arrays])
        if whole.dtype.kind not in "iu" or whole.cell or whole.sizes.shape[1] > 1:
            raise ValueError(f"{type(self.policy).__name__} needs {name!r} to be a list of integers in each example.")
        return whole
