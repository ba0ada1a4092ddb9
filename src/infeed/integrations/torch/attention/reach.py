"""Which keys each query of a row sees, and the segments that follow from that."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from infeed.arrays.runs import ranges
from infeed.arrays.types import Ints


class Reach:
    """Query `i` of a row sees that row's keys from `first[row, i]` to `last[row, i]`, of those that `keep` allows.

    That describes causal, sliding, chunked and packed attention in memory that is linear in the row's length.
    """

    def __init__(self, first: Any, last: Any, keep: Any = None) -> None:
        self.first, self.last, self.keep = first, last, keep

    @staticmethod
    def whole(rows: int, length: int, causal: bool, device: Any, window: int | None = None) -> "Reach":
        """Rows of one example each. A query sees keys that are fewer than `window` places away."""
        places = torch.arange(length, device=device).expand(rows, length)
        far = (window or length) - 1
        return Reach((places - far).clamp(min=0), places if causal else (places + far).clamp(max=length - 1))

    def cut_at(self, starts: Any) -> "Reach":
        """Without attention across the places where the bool `starts` says that an example begins."""
        length = starts.shape[1]
        places = torch.arange(length, device=starts.device)
        begin = torch.where(starts, places, 0).cummax(1).values
        end = torch.where(starts.roll(-1, 1), places, length - 1).flip(1).cummin(1).values.flip(1)
        return Reach(torch.maximum(self.first, begin), torch.minimum(self.last, end), self.keep)

    def to(self, device: Any) -> "Reach":
        """A model's layers may lie on several devices."""
        if self.first.device == device:
            return self
        return Reach(*(None if part is None else part.to(device) for part in (self.first, self.last, self.keep)))

    def dense(self) -> Any:
        """Bool `[rows, 1, length, length]`."""
        keys = torch.arange(self.first.shape[1], device=self.first.device)
        mask = (self.first[..., None] <= keys) & (keys <= self.last[..., None])
        return (mask if self.keep is None else mask & self.keep[:, None])[:, None]

    @cached_property
    def segments(self) -> "Segments":
        """Made once for all layers, as it waits for the device."""
        return Segments(self)


class Group(NamedTuple):
    """Segments of one length, which take one call."""

    segments: int
    length: int
    causal: bool
    mask: Any  # only if they are neither plainly causal nor plainly whole


class Segments:
    """The runs of tokens that no attention leaves, with all rows laid end to end."""

    def __init__(self, reach: Reach) -> None:
        self._device, (rows, length) = reach.first.device, reach.first.shape
        first, last = (
            torch.stack([reach.first, reach.last]).cpu().numpy() + length * np.arange(rows)[:, None]
        ).reshape(2, -1)
        places = np.arange(rows * length)
        unseen_later = np.minimum.accumulate(first[::-1])[::-1] == places
        unseen_earlier = np.append(-1, np.maximum.accumulate(last)[:-1]) < places
        self._bounds = np.append(np.flatnonzero(unseen_later & unseen_earlier), len(places))
        self._lengths = np.diff(self._bounds)
        self.longest = int(self._lengths.max())
        begin = np.repeat(self._bounds[:-1], self._lengths)
        # From here on, places count inside their segment.
        self._first, self._last, self._places = first - begin, last - begin, places - begin
        self._keep = np.ones(len(places), bool) if reach.keep is None else reach.keep.cpu().numpy().ravel()

    def _sent(self, array: Any) -> Any:
        return torch.from_numpy(array).to(self._device)

    @cached_property
    def bounds(self) -> Any:
        """Where each segment starts, and the last ends."""
        return self._sent(self._bounds.astype(np.int32))

    @cached_property
    def window(self) -> tuple[int, int] | None:
        """How far queries see to the left and right in their segment, -1 for all, if that says everything."""
        places, ends = self._places, np.repeat(self._lengths, self._lengths) - 1
        left, right = int((places - self._first).max()), int((self._last - places).max())
        regular = (self._first == np.maximum(places - left, 0)) & (self._last == np.minimum(places + right, ends))
        if not (regular & self._keep).all():
            return None
        return -1 if left == self.longest - 1 else left, -1 if right == self.longest - 1 else right

    @cached_property
    def _by_length(self) -> Ints:
        segments = np.argsort(self._lengths, kind="stable")
        return ranges(self._bounds[segments], self._lengths[segments])

    @cached_property
    def orders(self) -> tuple[Any, Any] | None:
        """The tokens in the order of `groups`, and the way back. None if they are in that order."""
        if (np.diff(self._lengths) >= 0).all():
            return None
        return self._sent(self._by_length), self._sent(np.argsort(self._by_length, kind="stable"))

    @cached_property
    def groups(self) -> list[Group]:
        return list(self._groups())

    def _groups(self) -> Iterator[Group]:
        lengths, counts = np.unique(self._lengths, return_counts=True)
        for length, tokens in zip(
            lengths.tolist(), np.split(self._by_length, np.cumsum(lengths * counts)), strict=False
        ):
            tokens = tokens.reshape(-1, length)
            first, last, keep = self._first[tokens], self._last[tokens], self._keep[tokens]
            causal = bool((last == np.arange(length)).all())
            if not first.any() and keep.all() and (causal or (last == length - 1).all()):
                yield Group(len(tokens), length, causal, None)
            else:
                yield Group(len(tokens), length, False, Reach(*map(self._sent, (first, last, keep))).dense())
