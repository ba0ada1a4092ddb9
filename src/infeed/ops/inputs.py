"""Training and evaluation streams for any number of devices, and the default way to batch them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, tee
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.types import whole
from infeed.ops.stacking import as_array
from infeed.ops.streams import add_loss_weights, batch_data, bucket_by_length, fields_of, shuffle_data

Stream: TypeAlias = Callable[[int], Iterable[Any]]  # from a number of devices to batches


def _restartable(name: str, function: Any, is_peeked: bool = False) -> Callable[..., Iterator[Any]]:
    """Wrap a function that should start a stream afresh, but may hand back the iterator that it gave before.

    If the first stream `is_peeked` at for its shapes, what was read of it is kept for that case.
    """
    if not callable(function):
        raise ValueError(f"{name} must be a function that starts a stream, got a {type(function).__name__}.")
    last: Iterator[Any] | None = None
    from_the_start: Iterator[Any] | None = None

    def start(*arguments: int) -> Iterator[Any]:
        nonlocal last, from_the_start
        stream: Iterator[Any] = iter(function(*arguments))
        before, kept = last, from_the_start
        last, from_the_start = stream, None
        if before is None and is_peeked:
            stream, from_the_start = tee(stream)
        elif stream is before and kept is not None:
            stream = kept
        elif stream is before:
            warnings.warn(
                f"{name} returned the same iterator again, so this stream goes on where the last one stopped. To "
                "start from the beginning, make a new iterator on each call.",
                stacklevel=3,
            )
        return stream

    return start


class Inputs:
    """Three functions from a number of devices to batches; missing ones are the training stream.

    The shapes and dtypes are those of the first batch of `train_stream(1)`. Inputs are its first field and
    targets its last, and their shapes leave out the batch axis.
    """

    def __init__(
        self, train_stream: Stream, eval_stream: Stream | None = None, train_eval_stream: Stream | None = None
    ) -> None:
        self._train = self._eval = self._train_eval = _restartable("train_stream", train_stream, True)
        if eval_stream is not None:
            self._eval = _restartable("eval_stream", eval_stream)
        if train_eval_stream is not None:
            self._train_eval = _restartable("train_eval_stream", train_eval_stream)
        fields = [as_array(field) for field in fields_of(next(self._train(1), ()), "the first batch")]
        if not fields:
            raise ValueError("train_stream(1) is empty, so the shapes are unknown. It must give a batch.")
        self.input_shape: tuple[int, ...] = fields[0].shape[1:]
        self.input_dtype: np.dtype[Any] = fields[0].dtype
        self.target_shape: tuple[int, ...] = fields[-1].shape[1:]
        self.target_dtype: np.dtype[Any] = fields[-1].dtype
        self.example_shape_dtype = ([field.shape for field in fields], [field.dtype for field in fields])

    def train_stream(self, n_devices: int) -> Iterator[Any]:
        return self._train(n_devices)

    def eval_stream(self, n_devices: int) -> Iterator[Any]:
        return self._eval(n_devices)

    def train_eval_stream(self, n_devices: int) -> Iterator[Any]:
        """The training data, batched for evaluation."""
        return self._train_eval(n_devices)


def _default_buckets(size: int, length: int, longest: int | None) -> tuple[list[int], list[int]]:
    """Boundaries that double while batch sizes halve, ending at `longest` if there is one."""
    limits = [length * 2**step // 4 for step in range(7)]
    sizes = [size * 4 // 2**step for step in range(7)] + [1]
    if longest is not None:
        limits = [limit for limit in limits if limit < longest] + [longest]
        sizes = [*sizes[: len(limits)], 1]
    return [limit + 1 for limit in limits], sizes


def _length_of(fields: slice) -> Callable[[Any], int]:
    """A function that measures one example after another by the longest axis 0 among `fields`."""
    positions = count()

    def length(example: Any) -> int:
        name = f"example {next(positions)}"
        lengths = [int(shape[0]) for shape in map(np.shape, fields_of(example, name)[fields]) if shape]
        if not lengths:
            raise ValueError(
                f"Buckets go by the length of field 1, and {name} has no sequence there. Pass "
                "buckets_include_inputs_in_length=True to measure field 0, or variable_shapes=False."
            )
        return max(lengths)

    return length


def batch_fn(
    dataset: Iterable[Any],
    training: bool,
    n_devices: int,
    variable_shapes: bool,
    batch_size_per_device: int = 32,
    batch_size: int | None = None,
    eval_batch_size: int = 32,
    bucket_length: int = 32,
    buckets: tuple[Sequence[int], Sequence[int]] | None = None,
    buckets_include_inputs_in_length: bool = False,
    batch_shuffle_size: int | None = None,
    max_eval_length: int | None = None,
    id_to_mask: int | None = None,
    strict_pad_on_len: bool = False,
    *,
    seed: int | None = 0,
    drop_remainder: bool = False,
) -> Iterator[Any]:
    """Batch example tuples, shuffle the batches if training with `batch_shuffle_size`, and add loss weights.

    `buckets=(boundaries, sizes)` is used as it is. Otherwise `variable_shapes` picks buckets around
    `bucket_length`, and sizes are rounded down to a multiple of `n_devices`. The short batches at the end of a
    finite stream may not be such a multiple; `drop_remainder` leaves them out.
    """
    devices = whole("n_devices", n_devices)

    def divisible(size: int) -> int:
        return max(size // devices, 1) * devices

    if not training:
        size = divisible(whole("eval_batch_size", eval_batch_size))
    elif batch_size:
        size = divisible(whole("batch_size", batch_size))
    else:
        size = whole("batch_size_per_device", batch_size_per_device) * devices
    if buckets is None and variable_shapes:
        length = whole("bucket_length", bucket_length)
        longest = None if training else whole("max_eval_length", max_eval_length or 32 * length)
        boundaries, sizes = _default_buckets(size, length, longest)
        buckets = boundaries, list(map(divisible, sizes))
    if buckets is None:
        batches = batch_data(dataset, size, drop_remainder=drop_remainder)
    elif len(buckets) != 2:
        raise ValueError(f"buckets must be a pair (boundaries, batch_sizes), got {buckets!r}.")
    else:
        length_fn = _length_of(slice(0 if buckets_include_inputs_in_length else 1, 2))
        batches = bucket_by_length(dataset, length_fn, *buckets, strict_pad_on_len, drop_remainder=drop_remainder)
    if training and batch_shuffle_size is not None:
        batches = shuffle_data(batches, batch_shuffle_size, seed)
    return add_loss_weights(batches, id_to_mask)


def batcher(data_streams: Any, variable_shapes: bool = True, *options: Any, **named_options: Any) -> Inputs:
    """Inputs that batch training and evaluation examples with `batch_fn`, whose further options this takes.

    `data_streams` is `(train, eval)` or a function that returns that pair. Each is a function without arguments
    that starts a stream of examples, or a list of them.
    """
    pair = data_streams() if callable(data_streams) else data_streams
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError("data_streams must be a pair (train, eval), or a function that returns one.")
    train, evaluation = (
        _restartable(f"data_streams[{i}]", data.__iter__ if isinstance(data, Sequence) else data, is_peeked=i == 0)
        for i, data in enumerate(pair)
    )

    def stream(examples: Callable[[], Iterator[Any]], training: bool) -> Stream:
        return lambda devices: batch_fn(examples(), training, devices, variable_shapes, *options, **named_options)

    return Inputs(stream(train, True), stream(evaluation, False), stream(train, False))
