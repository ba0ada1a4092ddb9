"""The images of each row of a trainer's batch, so that they can go with their row into another."""

from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from infeed.collate.base import Batch
from infeed.collate.media import GRID, PIXELS, TILE_MASK
from infeed.store.dimensions import TOKENS

IMAGES = "images"  # where TRL keeps those of its rollouts, as a list for each


class RowMedia(NamedTuple):
    inputs: Batch  # empty if the row has none
    key: int  # of 30 bits, which rows with the same images share. It steers the division, and decides no result.


def media_by_row(media: Batch, batch: Batch, image_token: int) -> list[RowMedia] | None:
    """None unless it is known which of the `media` belong to which row of `batch`."""
    if media.keys() == {IMAGES}:
        each = [list(images or ()) for images in media[IMAGES]]
        if not all(hasattr(image, "tobytes") for images in each for image in images):
            return None
        return [RowMedia({IMAGES: own} if own else {}, _key([image.tobytes() for image in own])) for own in each]
    if TOKENS not in batch or not all(map(torch.is_tensor, media.values())):
        return None
    counts, pixels = (batch[TOKENS] == image_token).sum(1).cpu().numpy(), media.get(PIXELS)
    if media.keys() == {PIXELS, TILE_MASK} and media[PIXELS].ndim == 5 and len(media[PIXELS]) == len(counts):
        tiles = media[PIXELS].flatten(2).any(2).sum(1).tolist()  # Those that pad a row are zeros.
        parts = {
            name: [value[row : row + 1, :count] for row, count in enumerate(tiles)] for name, value in media.items()
        }
    elif pixels is not None and media.keys() == ({PIXELS} if pixels.ndim == 4 else {PIXELS, GRID}):
        sizes = np.array(media[GRID].prod(1).tolist() if GRID in media else [1] * len(pixels))
        # Each token stands for equally many entries of `pixels`, and a row ends where an image does.
        ends, rest = np.divmod(counts.cumsum() * len(pixels), max(1, counts.sum()))
        if rest.any() or ends[-1] != sizes.sum() or not np.isin(ends, [0, *sizes.cumsum()]).all():
            return None
        cuts = {PIXELS: ends, GRID: sizes.cumsum().searchsorted(ends, side="right")}
        parts = {name: list(value.tensor_split(cuts[name][:-1].tolist())) for name, value in media.items()}
    else:
        return None
    rows = [{name: parts[name][row] for name in media} if count else {} for row, count in enumerate(counts)]
    return [RowMedia(row, _key([_sample_of(row[PIXELS])] if row else [])) for row in rows]


def _sample_of(pixels: Any) -> bytes:
    return bytes(pixels.flatten()[:: 1 + pixels.numel() // 4096].float().cpu().numpy().tobytes())


def _key(contents: list[bytes]) -> int:
    return int(xxhash.xxh3_64_intdigest(b"".join(contents)) >> 34)


def joined_media(rows: list[RowMedia]) -> Batch:
    """What a batch of these rows has of them, in its collator's form."""
    if not (first := next((row.inputs for row in rows if row.inputs), None)):
        return {}
    if IMAGES in first:
        return {IMAGES: [row.inputs.get(IMAGES) for row in rows]}
    parts = {name: [row.inputs[name] for row in rows if row.inputs] for name in first}
    if TILE_MASK in first:
        return {name: torch.nn.utils.rnn.pad_sequence([one[0] for one in own], True) for name, own in parts.items()}
    return {name: torch.cat(own) for name, own in parts.items()}
