"""Finding the examples, their targets and the padding in a batch of any built-in collate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.collate.marks import ATTENTION, IGNORED, LOSS_MASKS, TURN_MASKS
from infeed.readers.records import SIDE_IDS
from infeed.store.dimensions import KIN, TARGETS, TOKENS
from infeed.text.media.files import Medium


@dataclass
class Passage:
    """Neighbouring tokens of a row: one example's, or padding."""

    ids: Ints
    targets: Array | None  # None if the batch does not say
    segment: int  # in its row, from 1; 0 for padding
    name: str = ""
    cut_before: int = 0  # tokens of the example that the batch does not have
    cut_after: int = 0
    media: Sequence[Medium] = ()  # of the example, if that is known


@dataclass
class Row:
    number: int  # the examples' place along the first axis of `example_mask`
    field: str  # of the data
    passages: list[Passage]
    shard: int | None = None  # if the rows are a step's


class _Arrays:
    """The arrays of a batch, on the host, with one axis for the rows of all devices."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self._batch, self.keys = dict(batch), list(batch)
        if np.ndim(batch.get("position_ids", 0)) == 1 + np.ndim(batch.get(TOKENS, 0)):  # The others are for images.
            self._batch["position_ids"] = batch["position_ids"][0]

    def whole(self, key: str) -> Array | None:
        if (value := self._batch.get(key)) is not None and hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16.
        return None if value is None else np.asarray(value)

    def rows(self, key: str, like: Array | None = None) -> Array | None:
        if (array := self.whole(key)) is None or not array.ndim or not array.size:
            return None
        array = array.reshape(-1, array.shape[-1])
        return array if like is None or array.shape == like.shape else None

    def first(self, keys: list[str], like: Array) -> Array | None:
        return next((array for key in keys if (array := self.rows(key, like)) is not None), None)


def rows_of(batch: Mapping[str, Any]) -> list[Row]:
    if not isinstance(batch, Mapping):
        raise TypeError(f"show takes one batch, which is a dict of arrays, but got a {type(batch).__name__}.")
    arrays = _Arrays(batch)
    mask, real = arrays.whole(ATTENTION), arrays.whole("example_mask")
    is_pairs = real is not None and "segment_ids" in batch
    # The other collates that mark filler have masks of booleans, or segments.
    is_other = (mask is not None and mask.dtype == bool) or any(
        key.endswith(("labels_mask", "segment_ids")) for key in batch
    )
    is_seq2seq = real is not None and "labels" in batch and not is_other
    fields = [key for key in batch if key == TOKENS or f"{key}_mask" in batch or f"{key}_segment_ids" in batch]
    rows = []
    for field in dict.fromkeys([*fields, *["labels"] * is_seq2seq]):
        if (ids := arrays.rows(field)) is None or ids.dtype.kind not in "iu":
            continue
        targets: Array | None
        if field == "labels":
            targets = ids != IGNORED
            segments = targets if is_seq2seq else _segments(arrays, field, ids)
        else:
            targets = _targets(arrays, ids) if field == TOKENS and not is_seq2seq else None
            segments = _segments(arrays, field, ids)
        if real is not None and real.size == len(ids):
            segments = segments * real.reshape(-1, 1)
        for r in range(len(ids)):
            passages = list(_passages(ids[r], None if targets is None else targets[r], segments[r].astype(np.int64)))
            rows.append(Row(r // 2, SIDE_IDS[r % 2], passages) if is_pairs else Row(r, field, passages))
    if not rows:
        raise ValueError(f"There are no tokens to show, such as {TOKENS!r}: the batch has {list(batch)}.")
    return sorted(rows, key=lambda row: row.number)


def _targets(arrays: _Arrays, ids: Ints) -> Array | None:
    if (shifted := arrays.rows("shift_labels", ids)) is not None:
        return np.pad(shifted[:, :-1] != IGNORED, ((0, 0), (1, 0)))
    labels = arrays.rows("labels", ids)
    if labels is not None and arrays.whole("example_mask") is None:  # CausalLM has applied the other marks.
        return np.asarray(labels != IGNORED)
    turns = arrays.rows(TARGETS, ids) if labels is None else labels != IGNORED
    marks = [mark for mark in (turns, *(arrays.rows(key, ids) for key in LOSS_MASKS + TURN_MASKS)) if mark is not None]
    return np.logical_and.reduce(marks) if marks else None


def _segments(arrays: _Arrays, field: str, ids: Ints) -> Array:
    """A number for each example of a row, and 0 for padding."""
    keys = [f"{field}_segment_ids", f"{field}_mask", *["segment_ids", ATTENTION] * (field == TOKENS)]
    if (given := arrays.first(keys, ids)) is not None:
        return given
    if (positions := arrays.rows("position_ids", ids)) is None:
        # Arrays names these after the dimension, which may have been given any name.
        named = [key for key in arrays.keys if key.endswith(("_segment_ids", "_mask")) and key not in KIN]
        return np.ones_like(ids) if (given := arrays.first(named, ids)) is None else given
    segments = np.cumsum(positions == 0, axis=1) + (positions[:, :1] != 0)
    if (bounds := arrays.whole("cu_seq_lens_q")) is not None:
        if bounds[-2] < bounds[-1]:  # Only packed rows have empty segments at the end, and padding.
            return np.asarray(segments)
        length = int(np.max(arrays.whole("max_length_q") or 0))
        ids, positions = ids.reshape(-1, length), positions.reshape(-1, length)
    # Padding is one id, from a position 0 to the end of the row.
    tail = np.logical_and.accumulate((ids == ids[:, -1:])[:, ::-1], axis=1)[:, ::-1]
    segments[np.logical_or.accumulate(tail & (positions == 0), axis=1).reshape(segments.shape)] = 0
    return np.asarray(segments)


def _passages(ids: Ints, targets: Array | None, segments: Ints) -> Iterator[Passage]:
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(segments)) + 1).tolist(), len(ids)]):
        yield Passage(ids[start:end], None if targets is None else targets[start:end], int(segments[start]))
