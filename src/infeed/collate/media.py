"""The arrays that a processor has made of images, video and audio, beside tokens.

They reach the batch or are refused, since a model trains without them too. To pass on those of another kind of
processor, give `_entries` the shape of one of their entries.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batches, Sparsely
from infeed.collate.bundle import Bundle
from infeed.collate.marks import ATTENTION, Marks, has_word, others
from infeed.store.dimensions import TOKENS
from infeed.store.table import Field
from infeed.store.targets import Turns
from infeed.text.extras import is_filled, is_medium

PIXELS, TILE_MASK, GRID = "pixel_values", "pixel_attention_mask", "image_grid_thw"
# What processors make. They are known by the start of their names, as `pixel_values_videos` is.
_PROCESSED = (
    *(PIXELS, "image_patches", "flattened_patches", "image_embeds", "image_features", "video_features"),
    *("input_features", "input_values", "audio_values", "audio_features"),
)
# Lists that a model needs along with the processed ones have one of these words in their names.
_ABOUT = {"pixel", "image", "video", "audio", "feature", "features", "patch", "patches", "aspect", "spatial", "cross"}
# Patches in a list, as Qwen's processors give them, and the field with the time, height and width of each image's.
_GRIDS = {PIXELS: GRID, "pixel_values_videos": "video_grid_thw"}
# Which tokens stand for an image. A model that takes this gives those other positions, or lets them see each other.
TYPES = ("mm_token_type_ids", "token_type_ids")


def _holders(bundle: Bundle, name: str) -> Array:
    """bool: the pieces that have anything in a field."""
    table, field = bundle.table, bundle.fields[name]
    present = table.present(name)
    if not field.dtype.hasobject:
        return np.asarray(present & (table.along(field.axes, bundle.whole) > 0).all(axis=1) & bool(field.axes))
    for piece in np.flatnonzero(present):  # One at a time, since each may be a file to read, and one is enough.
        if is_filled(table.select(np.array([piece])).objects(name)[0][0]):
            return np.asarray(np.arange(len(table)) == piece)
    return np.zeros(len(table), bool)


def media_fields(bundle: Bundle, keep: Collection[str], inputs: str | None = None) -> list[str]:
    """The fields that a processor made of images, video or audio. Raises for those that none has been over.

    `inputs` is a field that the collate hands on itself.
    """
    fields = bundle.fields
    if inputs or any(field.axes and str(name).startswith(_PROCESSED) for name, field in fields.items()):
        return [
            name
            for name, field in fields.items()
            if field.axes and name != inputs and not is_medium(name)
            if str(name).startswith(_PROCESSED) or (not inputs and (has_word(name, _ABOUT) or "_grid_" in str(name)))
        ]
    for name in others(bundle, keep) if any(map(is_medium, fields)) else ():
        is_origin = has_word(name, {"url", "urls"}) and not bundle.has_targets  # of a caption, and so metadata
        if is_medium(name) and not is_origin and (holders := _holders(bundle, name)).any():
            raise bundle.bad_example(
                int(holders.argmax()),
                f"media in {name!r}",
                f"has an image, video or audio in {name!r} that the batch would not have",
                "Load chats with the model's processor as tokenizer=, or give the Loader a function as collate= that "
                f"runs it. To get the field as it is, pass the collate keep={name!r}. To learn the text alone, leave "
                "it out with columns=.",
            )
    return []


def _entries(name: str, fields: dict[str, Field], media: Collection[str], is_kept: bool) -> int | None:
    """How many of a field's last axes make one entry of the list that a model takes. None if that is not known."""
    field = fields[name]
    rank, constant = len(field.axes), len(field.cell)
    is_picture = name == PIXELS and rank == 3 and constant >= 2  # Its channels may have been taken for a dimension.
    if is_kept:
        return rank if is_picture or not field.ragged else None
    if list(media) == [PIXELS]:
        return 3 if is_picture or (rank == 4 and constant >= 3) else None
    if set(media) == {PIXELS, TILE_MASK} and constant >= 2:
        return 3 if name == PIXELS else 2
    pair = next((pair for pair in _GRIDS.items() if name in pair), None)
    if pair and all(one in media for one in pair) and rank <= 2 and constant:
        return 1
    return 0 if name == "second_per_grid_ts" else None


def _unknown(names: Sequence[str], why: str) -> ValueError:
    return ValueError(
        f"The fields {list(names)} hold images, video or audio, and {why}. Pass the collate keep={list(names)} to get "
        "them as they are, or give the Loader a function as collate=. To learn the text alone, leave them out with "
        "columns=."
    )


def _listed(bundle: Bundle, name: str, rank: int, as_model_takes: bool) -> tuple[Array, Ints]:
    """The entries of all the pieces in one array, and how many each piece has. An entry has `rank` axes."""
    field, pieces = bundle.fields[name], np.flatnonzero(_holders(bundle, name))
    table = bundle.table.select(pieces)
    shapes = table.along(field.axes, table.sizes)
    outer, entries = shapes[:, : len(field.axes) - rank], shapes[:, len(field.axes) - rank :]
    counts = np.zeros(len(bundle.table), np.int64)
    counts[pieces] = outer.prod(axis=1)
    if not len(pieces):
        return np.zeros((0, *[1 if isinstance(axis, str) else axis for axis in field.axes]), field.dtype), counts
    if (entries != entries[0]).any():
        raise _unknown([name], "their shapes differ")
    values = concatenate(table.ragged(name))[0].reshape(-1, *entries[0])
    return values.astype(np.float32) if as_model_takes and values.dtype == np.float64 else values, counts


def _check_packing(bundle: Bundle) -> None:
    """A packed row can keep the positions of images, and types that mark the one token that stands for them."""
    fields = bundle.fields
    marking = [name for name in _GRIDS.values() if name in fields and (name != GRID or TYPES[0] not in fields)]
    for name in (name for name in TYPES if name in fields and TOKENS in fields):
        table = bundle.table.select(np.flatnonzero(bundle.table.present(name)))
        tokens, types = (concatenate(table.ragged(one))[0] for one in (TOKENS, name))
        marking += [name] * (len(tokens) != len(types) or len(np.unique(tokens[types != 0])) > 1)
    if marking:
        raise ValueError(
            f"The field {marking[0]!r} shows that the model gives some tokens positions or attention of their own, "
            "which a packed row would lose. Pad instead, with Dynamic or Buckets and without flat=True."
        )


def for_placeholders(
    bundle: Bundle, media: Sequence[str], keep: Collection[str], joined: bool, order: Ints | None = None
) -> dict[str, Sequence[Any]]:
    """For a language model that has tokens in the place of each image: each batch's images in one list.

    They come in the order of their pieces, or in this `order` of them, and filler brings none. Fields in `keep` whose
    lists vary are left to be padded. `joined` says whether rows hold several examples.
    """
    if not media:
        return {}
    fields = bundle.fields
    holders = np.logical_or.reduce([_holders(bundle, name) for name in media])
    if (cut := holders & (bundle.lengths < bundle.whole).any(axis=1)).any():
        raise bundle.bad_example(
            int(cut.argmax()),
            "too long, with media",
            f"is cut, so its tokens may no longer match its {media[0]!r}",
            'Allow longer examples, or pass oversize="drop".',
        )
    if bundle.text.media:
        raise ValueError(f"Chats that a processor loaded cannot be mixed with {list(media)}. Load all data as chats.")
    if joined:
        _check_packing(bundle)
    unkept = [name for name in media if name in others(bundle, keep)]
    if bundle.joined > 1 or bundle.unplanned_lengths.ahead:
        if unkept:
            raise _unknown(unkept, "their number in a batch varies, so its shapes are not known ahead")
        return {}
    ranks = {name: _entries(name, fields, media, name not in unkept) for name in media}
    if any(ranks[name] is None for name in unkept):
        raise _unknown(unkept, "it is not known how the model takes those of a batch")
    arrays: dict[str, Sequence[Any]] = {}
    for name, rank in ranks.items():
        if rank is not None:
            values, counts = _listed(bundle, name, rank, name in unkept)
            batches = bundle.batch_of
            if order is not None:
                values = values[ranges(starts_of(counts)[order], counts[order])]
                counts, batches = counts[order], batches[order]
            ends = np.cumsum(np.bincount(batches, counts, len(bundle)).astype(np.int64))
            is_tiled = TILE_MASK in unkept  # Its model takes a list of lists, and joins them.
            parts = np.split(values, ends[:-1])
            arrays[name] = Sparsely((some[None] if is_tiled else some) if len(some) else None for some in parts)
    return arrays


def unmask_empty_rows(arrays: Batches) -> None:
    """Show the first cell of each, in place. A model that works out the positions of images fails on an empty row."""
    for shown in arrays.get(ATTENTION, ()):
        shown[:, 0] |= ~shown.any(axis=1)


def token_types(bundle: Bundle, marks: Marks, keep: Collection[str]) -> dict[str, Sequence[Any]]:
    """The fields that tell such a model which of its tokens stand for images."""
    names = [name for name in marks.lists(TYPES) if name not in keep]
    return {name: bundle.split(marks.placed(bundle, name, 0), marks.dim) for name in names}


def positions_in_images(arrays: Batches) -> dict[str, Sequence[Any]]:
    """For packed batches of a model that numbers an image's tokens by time, row and column, as Qwen-VL does.

    Its `position_ids` are `[4, rows, length]`: the usual ones, which tell the examples apart, and then those three.
    """
    if GRID not in arrays or TYPES[0] not in arrays:
        return {}
    grids = arrays[GRID]
    if not isinstance(grids, Sparsely):  # They were kept, and so are padded.
        grids = [grid[grid.all(axis=-1)] for grid in grids]
    each = zip(arrays["position_ids"], arrays[TYPES[0]], grids, strict=True)
    return {"position_ids": [_in_planes(*batch) for batch in each]}


def _in_planes(positions: Array, types: Array, grids: Array | None) -> Array:
    planes, opens = np.tile(positions.ravel(), (4, 1)), np.append(np.flatnonzero(positions == 0), positions.size)
    examples, starts, ends = Turns.numbered(types.ravel() == 1, opens)
    if len(starts) != len(grids := np.zeros((0, 3), np.int64) if grids is None else grids):
        raise ValueError(f"A batch has {len(grids)} images, but {len(starts)} runs of their tokens in {TYPES[0]!r}.")
    for example, start, end, (frames, height, width) in zip(examples, starts, ends, grids.tolist(), strict=True):
        own = planes[1:, opens[example] : opens[example + 1]]
        merged = math.isqrt(frames * height * width // int(end - start))  # patches along each side of a token
        places = np.indices((frames, height // merged, width // merged)).reshape(3, -1)
        own[:, start:end] = own[0, start] + places
        own[:, end:] += places.max() + 1 - (end - start)
    return planes.reshape(4, *positions.shape)


def for_rows(bundle: Bundle, media: Sequence[str], keep: Collection[str]) -> dict[str, Sequence[Any]]:
    """For an encoder that takes an image with each row. That of a filler row is zeros."""
    if bundle.text.media:
        raise ValueError("The data is chats with images or audio, which only CausalLM and Preference can batch.")
    if not (unkept := [name for name in media if name in others(bundle, keep)]):
        return {}
    if bundle.packed:
        raise ValueError(f"A model takes one of {unkept} for each row. Pad instead, with Dynamic or Buckets.")
    field = bundle.fields[unkept[0]]
    if unkept != [PIXELS] or len(field.axes) != 3 or len(field.cell) < 2:
        raise _unknown(unkept, "it is not known how the model takes those of a batch")
    values = bundle.field(PIXELS)
    return {PIXELS: bundle.split(values.astype(np.float32) if values.dtype == np.float64 else values, field.ragged)}
