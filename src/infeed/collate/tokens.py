"""What the collates for models of tokens share: the options `pad` and `keep`, and a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from infeed.arrays.memory import as_int64
from infeed.arrays.types import Array, whole
from infeed.collate.arrays import kept_fields
from infeed.collate.base import Batches, Collate
from infeed.collate.bundle import Bundle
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

    def _pad_id(self, bundle: Bundle) -> int:
        """Masks and labels come from sizes, so any id that the model has will do, the end token's too."""
        choices = self.pad, bundle.text.pad_id, bundle.text.eos_id
        return next((int(choice) for choice in choices if choice is not None), 0)

    def _with_kept(self, bundle: Bundle, arrays: Batches) -> dict[str, Sequence[Any]]:
        return {**arrays, **kept_fields(bundle, self.keep, arrays)}


def token_field(bundle: Bundle, name: str, fill: int) -> Array:
    """A field of token ids or labels as int64, which is what losses and embeddings take."""
    field = bundle.fields[name]
    if field.dtype.kind not in "iu" or len(field.axes) != 1 or not field.ragged:
        raise ValueError(
            f"{name!r} must be a list of integers whose length is a dimension, but it has the dtype {field.dtype} and "
            f"the axes {list(field.axes)}. For text, pass tokenizer= to load; for lists of one length, dims=."
        )
    return bundle.int64_field(name, fill)


def boundaries(bundle: Bundle, dim: str, *, joined: bool, causal: bool, segment_ids: bool) -> dict[str, Array]:
    """The flat arrays that tell a model where the examples along `dim` are.

    Those that are `joined` in rows get `position_ids`, and padded ones an `attention_mask`. In a `causal` model a
    token attends only to earlier ones.
    """
    given = bundle.fields.get(ATTENTION)
    shown = bundle.field(ATTENTION) != 0 if given and given.axes == (dim,) else None
    if joined:
        flat = {"position_ids": bundle.positions(dim, dtype=np.int64)}
        if shown is not None:
            _check_nothing_hidden(bundle, dim, shown, flat["position_ids"], causal)
    else:
        flat = {ATTENTION: as_int64(bundle.mask(dim) if shown is None else shown)}
    return flat | {"segment_ids": bundle.segment_ids(dim)} if segment_ids else flat


def _check_nothing_hidden(bundle: Bundle, dim: str, shown: Array, positions: Array, causal: bool) -> None:
    """To a causal model, masked tokens at an example's end are harmless, since nothing before them attends to them."""
    hidden = ~shown & bundle.mask(dim)
    if causal:
        hidden = hidden[:-1] & shown[1:] & (positions[1:] > 0)
    if hidden.any():
        raise bundle.bad_example(
            bundle.piece_at(dim, int(hidden.argmax())),
            "an attention_mask that hides tokens",
            f"has an attention_mask that hides tokens{' from later ones' * causal}, which a packed row cannot express",
            "Tokenise without padding, or use Dynamic or Buckets.",
        )


def encoder_inputs(bundle: Bundle, dim: str, *, segment_ids: bool = False) -> dict[str, list[Array]]:
    """Each batch's `boundaries` for an encoder. An empty row is unmasked, since models fail on an empty input."""
    flat = boundaries(bundle, dim, joined=bundle.packed, causal=False, segment_ids=segment_ids)
    arrays = {key: bundle.split(array, dim) for key, array in flat.items()}
    for mask in arrays.get(ATTENTION, ()):
        mask[~mask.any(axis=1)] = 1
    return arrays


def without_cache(bundle: Bundle) -> Batches:
    """Transformers tells the examples of a row apart by their positions only if there is no cache and no mask."""
    return {"use_cache": [False] * len(bundle)}
