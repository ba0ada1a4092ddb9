"""The saved form of a mixture's position. docs/checkpoints.md lists the keys."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.feed.mixing.draws import Bookmark
from infeed.feed.state import decoded_mask


def packed(numbers: Ints, ascending: bool = False) -> str:
    """As Base64 of zlib of int64s, all their lowest bytes first. Of numbers that ascend, their differences."""
    if not len(numbers):
        return ""
    wide = np.diff(numbers, prepend=0).astype("<i8") if ascending else numbers.astype("<i8")
    return base64.b64encode(zlib.compress(wide.view(np.uint8).reshape(-1, 8).T.tobytes(), 1)).decode()


def unpacked(text: str, ascending: bool = False) -> Ints:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", np.uint8).reshape(8, -1)
    numbers = np.ascontiguousarray(planes.T).view("<i8").ravel()
    return np.cumsum(numbers) if ascending else numbers


def packed_positions(positions: Ints) -> list[Any]:
    """A bit for each position before the run without gaps that they end in: [first, bits, start of that run, end]."""
    if not len(positions):
        return []
    gaps = np.flatnonzero(np.diff(positions) > 1)
    scattered = positions[: gaps[-1] + 1 if len(gaps) else 0]
    first, start = int(positions[0]), int(positions[len(scattered)])
    bits = np.zeros(start - first if len(scattered) else 0, bool)
    bits[scattered - first] = True
    return [
        first,
        base64.b64encode(zlib.compress(np.packbits(bits).tobytes(), 1)).decode(),
        start,
        int(positions[-1]) + 1,
    ]


def unpacked_positions(saved: list[Any]) -> Ints:
    if not saved:
        return np.zeros(0, np.int64)
    first, bits, start, end = saved
    scattered = first + np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(bits)), np.uint8)))
    return np.concatenate([scattered, np.arange(start, end)])


def saved_bookmark(mark: Bookmark) -> dict[str, Any]:
    return vars(mark) | {"backlog": packed_positions(mark.backlog)}


def bookmark_of(saved: Mapping[str, Any]) -> Bookmark:
    return Bookmark(**{**saved, "backlog": unpacked_positions(saved["backlog"])})


class Unseen(NamedTuple):
    """What a saved window has not handed out, told from the state alone: its sources may be gone."""

    whole: Array  # bool: the examples of which nothing was
    begun: Array  # bool: those of which only some parts were
    done: Ints  # [m, 2]: the example and offset of those parts

    @classmethod
    def of(cls, saved: Mapping[str, Any], examples: int) -> "Unseen":
        further = unpacked(saved["window"]["further"], ascending=True)
        owners = np.append(np.arange(examples), further)
        turns = np.append(np.zeros(examples, np.int64), 1 + np.arange(len(further)) - np.searchsorted(further, further))
        seen = decoded_mask(saved["seen"], len(owners))
        have, parts = np.bincount(owners[seen], minlength=examples), np.bincount(owners, minlength=examples)
        begun = (have > 0) & (have < parts)
        chosen = seen & begun[owners]
        return cls(have == 0, begun, np.column_stack([owners[chosen], turns[chosen] * (saved["split_length"] or 0)]))
