"""The images and audio of chats that were loaded with a processor: decoded for a batch, and made into its arrays."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.collate.base import Sparsely
from infeed.collate.bundle import Bundle
from infeed.collate.truncation import media_of
from infeed.errors import BadExample
from infeed.planning.policy import Policy
from infeed.sources.source import Source
from infeed.text.media.files import Medium, decoded
from infeed.text.media.processor import recipes_in


def check_not_split(policy: Policy, source: Source) -> None:
    """The later parts of such an example would be learnt without its images."""
    if policy.oversize != "split" or not source.schema.text.media or not len(source):
        return
    sizes = source.sizes_of(None).astype(np.int64)
    table = source.columns_of(np.flatnonzero((policy.clip(sizes) < sizes).any(axis=1)))
    if (first := next((at for at, media in enumerate(media_of(table)) if media), None)) is not None:
        remedy = 'Allow longer examples, or pass oversize="truncate" or "drop".'
        raise BadExample(table.place(first), "split, with media", "has media, so it cannot be split", remedy, joint=" ")


def in_token_order(bundle: Bundle, sides: int) -> tuple[Ints, Ints]:
    """The piece and the side of each sequence, where a planned row becomes one for each side."""
    rows = bundle.pieces.rows
    order = np.argsort((sides * rows + np.arange(sides)[:, None]).ravel(), kind="stable")
    return order % max(len(rows), 1), order // max(len(rows), 1)


def _are_kept(bundle: Bundle, piece: int, dim: str, media: list[Medium]) -> list[bool]:
    """Truncation takes an image whole, with its tokens."""
    d = bundle.dims.index(dim)
    kept, whole = bundle.lengths[piece, d], bundle.whole[piece, d]
    return [medium.tokens[0] >= whole - kept if bundle.keeps_end else medium.tokens[1] <= kept for medium in media]


def for_chats(bundle: Bundle, tokens: Sequence[Array], dims: Sequence[str], joined: bool) -> dict[str, Sequence[Any]]:
    """What the processor gives for each batch, beside its `tokens`. A piece has a sequence along each of `dims`.

    If the rows are `joined`, a model that takes a list of images for each example gets none for those of text alone.
    """
    if bundle.joined > 1 or bundle.unplanned_lengths.ahead:
        raise ValueError(
            "The number of images and clips in a batch varies, so its shapes are not known ahead, and devices cannot "
            "share its arrays. Run a process for each device."
        )
    recipes, media = recipes_in(bundle.text.media), media_of(bundle.table, with_content=True)
    arrays: dict[str, Any] = {}
    sequences: list[list[tuple[int, list[bool]]]] = [[] for _ in range(len(bundle))]  # of each batch
    for piece, side in zip(*(part.tolist() for part in in_token_order(bundle, len(dims))), strict=True):
        sequences[bundle.batch_of[piece]].append((piece, _are_kept(bundle, piece, dims[side], media[piece])))
    for kind, recipe in recipes.items():
        arrays |= {key: Sparsely([None] * len(bundle)) for key in recipe.outputs}
        for key, marks in recipe.marks.items():
            own = [sum(value * (ids == id) for id, value in marks) for ids in tokens]
            arrays[key] = list(map(np.maximum, arrays[key], own)) if key in arrays else own
        for batch, batch_sequences in enumerate(sequences):
            wanted = [
                [(piece, at) for at, is_kept in enumerate(kept) if is_kept and media[piece][at].kind == kind]
                for piece, kept in batch_sequences
            ]
            found = {one: _decoded(bundle, *one, media, recipe.rate) for one in dict.fromkeys(chain(*wanted))}
            examples = [[found[one] for one in own] for own in wanted if own or not joined]
            for key, array in recipe.arrays(examples).items() if found else ():
                arrays[key][batch] = array
    return arrays


def _decoded(bundle: Bundle, piece: int, at: int, media: list[list[Medium]], rate: int) -> Any:
    try:
        return decoded(media[piece][at], rate)
    except BadExample as fault:
        raise fault.at(bundle.place(piece)) from None
