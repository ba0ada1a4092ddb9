"""Fields as the collates for models want them."""

import numpy as np

from infeed.arrays.memory import empty
from infeed.arrays.types import Array
from infeed.collate.block import Block

ATTENTION = "attention_mask"


def as_int64(values: Array) -> Array:
    if values.dtype == np.int64:
        return values
    wide = empty(values.shape, np.int64)
    wide[...] = values
    return wide


def attention_mask(block: Block, dim: str) -> Array:
    """1 on the cells of examples, except those that the data's own mask hides."""
    given = block.fields.get(ATTENTION)
    return as_int64(block.field(ATTENTION) != 0 if given and given.axes == (dim,) else block.mask(dim))


def token_field(block: Block, name: str, fill: int) -> Array:
    """A field of token ids or labels as int64, which is what losses and embeddings take."""
    field = block.fields[name]
    if field.dtype.kind not in "iu" or len(field.axes) != 1 or not field.ragged:
        raise ValueError(
            f"{name!r} must be a list of integers whose length is a dimension, but it has the dtype {field.dtype} and "
            f"the axes {list(field.axes)}. For text, pass tokenizer= to load; for lists of one length, dims=."
        )
    if np.iinfo(field.dtype).min <= fill <= np.iinfo(field.dtype).max:
        return as_int64(block.field(name, fill))
    return np.where(block.mask(str(field.axes[0])), block.field(name).astype(np.int64), fill)


def pad_token(block: Block, given: int | None) -> int:
    """Masks and labels come from sizes, so any id that the model has will do, the end token's too."""
    choices = given, block.text.pad_id, block.text.eos_id
    return next((int(choice) for choice in choices if choice is not None), 0)
