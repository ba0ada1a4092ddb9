"""Padded batches of token pairs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from infeed.arrays.random import derive
from infeed.arrays.types import whole
from infeed.integrations.torch.bucket_sampler import BucketSampler
from infeed.integrations.torch.token_dataset import FIELDS, TokenDataset
from infeed.ops.stacking import Stack, require_equal


class PadBatch:
    """A `collate_fn` that gives `[inputs, targets]`, each padded with 0 along `dim` to its own maximum."""

    def __init__(self, dim: int = 0) -> None:
        self.dim = whole("dim", dim, None)

    def __call__(self, pairs: Sequence[Any]) -> list[Any]:
        if not len(pairs) or any(len(pair) != 2 for pair in pairs):
            raise ValueError("PadBatch needs one or more pairs (inputs, targets), and nothing else.")
        return [self._padded(*side) for side in zip(FIELDS, zip(*pairs, strict=True), strict=True)]

    def _padded(self, field: str, values: Sequence[Any]) -> Any:
        name = f"{field!r} of pair {{}}".format
        stack = Stack(values, name)
        shape = stack.largest
        if not -len(shape) <= self.dim < len(shape):
            raise ValueError(f"There is no dim {self.dim} in {name(0)}, of rank {len(shape)}. Choose another.")
        along_dim = np.arange(len(shape)) == self.dim % len(shape)
        require_equal(np.where(along_dim, shape, stack.shapes), name, f"Only dim {self.dim} is padded.")
        return torch.from_numpy(stack.padded(shape))


def produce_batches(
    data: Iterable[Any], batch_size: int, maximum_length: int | None = None, seed: int = 0, **options: Any
) -> Any:
    """A DataLoader over `TokenDataset(data)` with a BucketSampler and `PadBatch(0)`. Each pass is a new epoch.

    `options`, such as `num_workers`, go to the DataLoader.
    """
    dataset = TokenDataset(data)
    sampler = BucketSampler(dataset, batch_size, maximum_length, seed)
    # Without a generator of its own, each pass would draw from torch's global one.
    options.setdefault("generator", torch.Generator().manual_seed(derive(seed)))
    return torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=PadBatch(0), **options)
