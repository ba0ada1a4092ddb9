"""What the collates for models of tokens share: the options `pad` and `keep`, and a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from infeed.arrays.memory import as_int64
from infeed.arrays.types import Array, whole
from infeed.collate.arrays import kept_fields
from infeed.collate.base import Batches, Collate
from infeed.collate.block import Block
from infeed.collate.targets import ATTENTION
from infeed.store.dimensions import as_list


class TokenCollate(Collate):
    """The base of frozen dataclasses that have the fields `pad` and `keep`."""

    pad: int | None
    keep: str | Sequence[str]

    def __post_init__(self) -> None:
        if self.pad is not None:
            whole("pad", self.pad, 0)
        object.__setattr__(self, "keep", tuple(as_list(self.keep)))

    def _pad_id(self, block: Block) -> int:
        """Masks and labels come from sizes, so any id that the model has will do, the end token's too."""
        choices = self.pad, block.text.pad_id, block.text.eos_id
        return next((int(choice) for choice in choices if choice is not None), 0)

    def _with_kept(self, block: Block, arrays: Batches) -> dict[str, Sequence[Any]]:
        return {**arrays, **kept_fields(block, self.keep, arrays)}


def token_field(block: Block, name: str, fill: int) -> Array:
    """A field of token ids or labels as int64, which is what losses and embeddings take."""
    field = block.fields[name]
    if field.dtype.kind not in "iu" or len(field.axes) != 1 or not field.ragged:
        raise ValueError(
            f"{name!r} must be a list of integers whose length is a dimension, but it has the dtype {field.dtype} and "
            f"the axes {list(field.axes)}. For text, pass tokenizer= to load; for lists of one length, dims=."
        )
    return block.int64_field(name, fill)


def boundaries(block: Block, dim: str, *, joined: bool, causal: bool, segment_ids: bool) -> dict[str, Array]:
    """The flat arrays that tell a model where the examples along `dim` are.

    Those that are `joined` in rows get `position_ids`, and padded ones an `attention_mask`. In a `causal` model a
    token attends only to earlier ones.
    """
    given = block.fields.get(ATTENTION)
    shown = block.field(ATTENTION) != 0 if given and given.axes == (dim,) else None
    if joined:
        flat = {"position_ids": block.positions(dim, dtype=np.int64)}
        if shown is not None:
            _check_nothing_hidden(block, dim, shown, flat["position_ids"], causal)
    else:
        flat = {ATTENTION: as_int64(block.mask(dim) if shown is None else shown)}
    return flat | {"segment_ids": block.segment_ids(dim)} if segment_ids else flat


def _check_nothing_hidden(block: Block, dim: str, shown: Array, positions: Array, causal: bool) -> None:
    """To a causal model, masked tokens at an example's end are harmless, since nothing before them attends to them."""
    hidden = ~shown & block.mask(dim)
    if causal:
        hidden = hidden[:-1] & shown[1:] & (positions[1:] > 0)
    if hidden.any():
        raise block.bad_example(
            block.piece_at(dim, int(hidden.argmax())),
            "an attention_mask that hides tokens",
            f"has an attention_mask that hides tokens{' from later ones' * causal}, which a packed row cannot express",
            "Tokenise without padding, or use Dynamic or Buckets.",
        )


def encoder_inputs(block: Block, dim: str, *, segment_ids: bool = False) -> dict[str, list[Array]]:
    """Each batch's `boundaries` for an encoder. An empty row is unmasked, since models fail on an empty input."""
    flat = boundaries(block, dim, joined=block.packed, causal=False, segment_ids=segment_ids)
    arrays = {key: block.split(array, dim) for key, array in flat.items()}
    for mask in arrays.get(ATTENTION, ()):
        mask[~mask.any(axis=1)] = 1
    return arrays


def without_cache(block: Block) -> Batches:
    """Transformers tells the examples of a row apart by their positions only if there is no cache and no mask."""
    return {"use_cache": [False] * len(block)}
