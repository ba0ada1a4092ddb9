"""Stages for streams of tuples: pad, batch, bucket, shuffle and weight."""

import logging
import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, TypeVar

import numpy as np

from infeed.arrays.random import below, derive, permutation
from infeed.arrays.types import Array, whole
from infeed.ops.arguments import listed, open_sizes, random_key, wholes
from infeed.ops.stacking import Group, Stack, as_array, chunks, groups

T = TypeVar("T")

_LOG = logging.getLogger(__name__)


def round_up(size: int, multiple: int | None) -> int:
    """The least multiple of `multiple` that is at least `size`. None and 0 leave it."""
    return -(-size // multiple) * multiple if multiple else size


def _padded_shape(stack: Stack, boundary: Any, strict: bool) -> list[int]:
    largest = stack.largest
    if boundary is None:
        return largest
    if np.ndim(boundary):
        multiples = open_sizes("boundary", boundary, least=0)
        if len(multiples) != len(largest):
            raise ValueError(f"boundary is {multiples}, but the tensors have {len(largest)} axes. Give one each.")
        return list(map(round_up, largest, multiples))
    limit = whole("boundary", boundary, 0)
    if strict:
        return [round_up(size, limit) for size in largest[:1]] + largest[1:]
    return [
        most if least == most else 1 << (most - 1).bit_length() if 2 * most < limit else max(most, limit)
        for least, most in zip(stack.shapes.min(axis=0).tolist(), largest, strict=True)
    ]


def pad_to_max_dims(
    tensors: Iterable[Any], boundary: int | Sequence[int | None] | None = None, strict_pad_on_len: bool = False
) -> Array:
    """Pad array-likes of one rank at their ends and stack them. An axis whose maximum is m becomes:

    - m, with no boundary;
    - for an integer b, m if all tensors agree on it, else `max(m, b)`, or the next power of two if 2m < b;
    - for an integer b with `strict_pad_on_len`, a multiple of b on axis 0, and m on the others;
    - for a list, a multiple of the axis's entry; None or 0 leaves m.
    """
    tensors = list(tensors)
    if not tensors:
        raise ValueError("There are no tensors to pad, so the result has no shape. Give at least one.")
    stack = Stack(tensors, "tensor {}".format)
    return stack.padded(_padded_shape(stack, boundary, strict_pad_on_len))


def fields_of(example: Any, name: str) -> Sequence[Any]:
    """`example`, if it is a tuple or list of fields."""
    if not isinstance(example, tuple | list):
        raise TypeError(
            f"Expected a tuple of fields, such as (inputs, targets), but {name} is a {type(example).__name__}."
        )
    return example


def _padded_fields(group: Group, boundary: int | None, strict: bool) -> tuple[Array, ...]:
    first = group.examples[0]
    for i, example in enumerate(group.examples):
        if len(fields_of(example, group.name(i))) != len(first):
            raise ValueError(
                f"Field counts differ: {group.name(i)} has {len(example)}, but {group.name(0)} has {len(first)}. "
                "Give every example the same fields."
            )

    def padded(field: int, values: Sequence[Any]) -> Array:
        stack = Stack(values, lambda i: f"field {field} of {group.name(i)}")
        return stack.padded(_padded_shape(stack, boundary, strict))

    return tuple(padded(*column) for column in enumerate(zip(*group.examples, strict=True)))


def _kept(gathered: Iterable[Group], drop_remainder: bool) -> Iterator[Group]:
    for group in gathered:
        if group.full or not drop_remainder:
            yield group
        else:
            _LOG.info("Dropped a last batch of %d examples, short of %d.", len(group.examples), group.size)


def batch_data(
    generator: Iterable[Any], batch_size: int, *, drop_remainder: bool = False
) -> Iterator[tuple[Array, ...]]:
    """Turn each `batch_size` tuples into a tuple of stacked fields, padded to their maxima.

    The last batch may be short; `drop_remainder` leaves it out if so.
    """
    gathered = chunks(generator, whole("batch_size", batch_size))
    return (_padded_fields(group, None, False) for group in _kept(gathered, drop_remainder))


def bucket_by_length(
    generator: Iterable[Any],
    length_fn: Callable[[Any], int],
    boundaries: Sequence[int],
    batch_sizes: Sequence[int],
    strict_pad_on_len: bool = False,
    *,
    drop_remainder: bool = False,
) -> Iterator[tuple[Array, ...]]:
    """Batch each tuple in the first bucket whose boundary is above its length, or else in the overflow.

    `batch_sizes` has an entry per boundary and may have one more, for the overflow. Fields go through
    `pad_to_max_dims` with the boundary less one. Short batches follow at the end in bucket order, unless
    `drop_remainder`.
    """
    ends = [end if end == math.inf else whole("A boundary", end) for end in listed("boundaries", boundaries)]
    sizes = wholes("batch_sizes", batch_sizes)
    if len(sizes) - len(ends) not in (0, 1):
        raise ValueError(
            f"There are {len(ends)} boundaries and {len(sizes)} batch_sizes. Give a size for each boundary, "
            "and one more for longer examples if there are any."
        )
    limits = [None if end == math.inf else end - 1 for end in [*ends, math.inf]]
    rising = list(accumulate(ends, max))  # The first of these above a length is also the first such boundary.

    def keyed() -> Iterator[tuple[int, Any]]:
        for position, example in enumerate(generator):
            length = length_fn(example)
            if (bucket := bisect_right(rising, length)) == len(sizes):
                raise ValueError(
                    f"Example {position} has the length {length}, which is below none of the boundaries {ends}. "
                    "Add an entry to batch_sizes for the overflow."
                )
            yield bucket, example

    gathered = _kept(groups(keyed(), dict(enumerate(sizes))), drop_remainder)
    return (_padded_fields(group, limits[group.key], strict_pad_on_len) for group in gathered)


def _shuffled(samples: Iterator[T], size: int, key: int) -> Iterator[T]:
    buffer = list(islice(samples, size))
    if len(buffer) < size:
        warnings.warn(f"The stream has {len(buffer)} items, fewer than the queue_size {size}.", stacklevel=2)
    else:
        for count, sample in enumerate(samples):
            slot = below(key, count, size)
            occupant, buffer[slot] = buffer[slot], sample
            yield occupant
    for slot in permutation(len(buffer), derive(key, "rest")):
        yield buffer[slot]


def shuffle_data(samples: Iterable[T], queue_size: int, seed: int | None = 0) -> Iterator[T]:
    """Shuffle through a buffer of `queue_size` items. The order follows from `seed`; None draws a new one."""
    size, key = whole("queue_size", queue_size), random_key(seed, "shuffle_data")
    if size == 1:
        warnings.warn("A queue_size of 1 does not shuffle.", stacklevel=2)
    return _shuffled(iter(samples), size, key)


def add_loss_weights(generator: Iterable[Any], id_to_mask: int | None = None) -> Iterator[Any]:
    """Give `(inputs, targets, weights)` for each pair or triple, with float32 weights: ones, or a copy of its own.

    Weights are 0 where the target is `id_to_mask`; padding is not otherwise masked. Other tuples pass through.
    """
    for position, example in enumerate(generator):
        if len(fields_of(example, f"batch {position}")) not in (2, 3):
            if id_to_mask is not None:
                raise ValueError(
                    f"Batch {position} has {len(example)} fields, so id_to_mask has no targets to apply to. "
                    "Give (inputs, targets) or (inputs, targets, weights)."
                )
            yield example
            continue
        targets = as_array(example[1])
        weights = np.ones(targets.shape, np.float32) if len(example) == 2 else as_array(example[2])
        if id_to_mask is not None:
            spread = all(size in (1, full) for size, full in zip(weights.shape, targets.shape, strict=False))
            if not spread or weights.ndim not in (0, targets.ndim):
                raise ValueError(
                    f"Batch {position} has weights {list(weights.shape)} for targets {list(targets.shape)}, so "
                    "id_to_mask cannot be applied. Give a weight for each target."
                )
            weights = np.where(targets == id_to_mask, 0, weights)
        yield example[0], example[1], weights.astype(np.float32)
