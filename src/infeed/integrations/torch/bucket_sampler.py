"""Index batches of pairs of similar length, under a token budget."""

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from infeed.arrays.random import derive, permutation, shuffle_runs
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints, whole
from infeed.integrations.torch.token_dataset import TokenDataset


def _create_min_max_boundaries(
    max_length: int, min_boundary: int = 8, boundary_scale: float = 1.1
) -> tuple[list[int], list[int]]:
    """The lower and the upper bound of each bucket."""
    bounds, bound = [], min_boundary
    while bound < max_length:
        bounds.append(bound)
        bound = max(bound + 1, int(bound * boundary_scale))
    return [0, *bounds], [*bounds, max_length]


def _longer_sides(dataset: Any) -> Ints:
    if isinstance(dataset, TokenDataset):
        sizes = dataset.sizes
    else:
        count = len(dataset)
        pairs = dataset if isinstance(dataset, list | tuple) else map(dataset.__getitem__, range(count))
        sizes = np.fromiter(map(len, chain.from_iterable(pairs)), np.int32)
        if len(sizes) != 2 * count or (count and not isinstance(dataset[0], tuple | list)):
            raise ValueError("The dataset's items must be pairs (inputs, targets). TokenDataset makes them.")
        sizes = sizes.reshape(-1, 2)
    longer: Ints = np.maximum(sizes[:, 0], sizes[:, 1])
    return longer


def warn_of_skipped(skipped: int, count: int, maximum_length: int) -> None:
    if skipped:
        warnings.warn(
            f"Skipped {skipped} of {count} pairs for being longer than {maximum_length} tokens. Raise batch_size "
            "or maximum_length to keep them.",
            stacklevel=3,
        )


class BucketSampler(torch.utils.data.Sampler):
    """A DataLoader's `batch_sampler`, whose batches hold at most `batch_size` tokens a side after padding.

    Pairs longer than `maximum_length`, by default the budget, are left out and counted in `skipped`. The order
    follows from `(seed, epoch)`. Each pass takes `epoch` and then adds one to it; `set_epoch` chooses it.
    """

    MIN_BOUNDARY = 8
    BOUNDARY_SCALE = 1.1

    def __init__(self, dataset: Any, batch_size: int, maximum_length: int | None = None, seed: int = 0) -> None:
        # Not kept as `batch_size`, which Accelerate and Lightning would take for a number of rows.
        budget = whole("batch_size", batch_size)
        self.maximum_length = budget if maximum_length is None else whole("maximum_length", maximum_length)
        if self.maximum_length > budget:
            raise ValueError(
                f"maximum_length {maximum_length} is above the token budget, batch_size={budget}, so the longest "
                "pairs would fit in no batch. Lower the one or raise the other."
            )
        self.seed, self.epoch = whole("seed", seed, None), 0
        _, uppers = _create_min_max_boundaries(self.maximum_length, self.MIN_BOUNDARY, self.BOUNDARY_SCALE)
        lengths = _longer_sides(dataset)
        # One bucket past the last holds the skipped. With so narrow a dtype, NumPy sorts by counting.
        bucket_of = np.searchsorted(uppers, np.arange(lengths.max(initial=0) + 1))
        buckets = bucket_of.astype(np.min_scalar_type(len(uppers))).take(lengths)
        counts = np.bincount(buckets, minlength=len(uppers) + 1)
        self.skipped = int(counts[-1])
        self._starts = starts_of(counts[:-1])
        self._members = np.argsort(buckets, kind="stable")[: self._starts[-1]].astype(np.int32)
        rows = budget // np.array(uppers)
        batches = -(-counts[:-1] // rows)
        firsts = np.repeat(self._starts[:-1], batches) + ranges(0, batches) * np.repeat(rows, batches)
        self._cuts = np.append(firsts, self._starts[-1])
        warn_of_skipped(self.skipped, len(lengths), self.maximum_length)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = whole("epoch", epoch, 0)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that the iterator which a DataLoader with workers makes and discards costs no epoch.
        epoch, members = self.epoch, self._members.copy()
        self.epoch += 1
        shuffle_runs(members, self._starts, derive(self.seed, epoch, "pairs"))
        for batch in permutation(len(self), derive(self.seed, epoch, "batches")).tolist():
            yield members[self._cuts[batch] : self._cuts[batch + 1]].tolist()
