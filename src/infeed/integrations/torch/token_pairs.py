"""The classic PyTorch pipeline for pairs of token ids: a dataset, a sampler under a token budget, and padding."""

import array
import operator
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from infeed.arrays.random import derive, permutation, shuffle_runs
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints, whole
from infeed.ops.stacking import Stack, require_equal

FIELDS = ("inputs", "targets")


def texts_of(records: Iterable[Any]) -> Iterator[tuple[int, str, str]]:
    """The position, field and text of each field of each record, which has them as keys or as attributes."""
    for position, record in enumerate(records):
        for field in FIELDS:
            text = record.get(field) if isinstance(record, Mapping) else getattr(record, field, None)
            text = text.decode(errors="replace") if isinstance(text, bytes) else text
            if not isinstance(text, str):
                raise ValueError(
                    f"Record {position} has no text as {field!r}: it is {reprlib.repr(record)}. Give it "
                    '"inputs" and "targets", each a string such as "17 4 9".'
                )
            yield position, field, text


class TokenDataset(torch.utils.data.Dataset):
    """Each record's `inputs` and `targets`, whitespace-separated integers, as a pair of int64 tensors.

    `sizes` is their lengths, `[n, 2]`. All tokens lie in one array, which forked workers share.
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        tokens, lengths = array.array("q"), array.array("i")
        for position, field, text in texts_of(iterable):
            words = text.split()
            try:
                if "_" in text:  # int() would read "1_2" as 12.
                    raise ValueError("it holds an underscore")
                tokens.extend(map(int, words))
            except (OverflowError, ValueError) as error:
                raise ValueError(
                    f"Record {position} has {reprlib.repr(text)} as {field!r}, which is not whitespace-separated "
                    f"64-bit integers ({error}). Turn text into token ids first."
                ) from None
            lengths.append(len(words))
        self._tokens = np.frombuffer(tokens, np.int64)
        self.sizes: Ints = np.frombuffer(lengths, np.int32).reshape(-1, 2)
        self._starts = starts_of(self.sizes.ravel())

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no pair {index} among {len(self)}.")
        at = 2 * (operator.index(index) % len(self))
        first, middle, end = self._starts[at : at + 3].tolist()
        inputs, targets = self._tokens[first:middle], self._tokens[middle:end]
        return torch.from_numpy(inputs.copy()), torch.from_numpy(targets.copy())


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
