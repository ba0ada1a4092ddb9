"""Endless synthetic tasks for trying out a model: noise, copying and addition."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from infeed.arrays.types import Array, whole
from infeed.ops.arguments import random_key, wholes
from infeed.ops.inputs import Inputs, Stream
from infeed.ops.streams import pad_to_max_dims

Batch: TypeAlias = tuple[Array, ...]
Rng: TypeAlias = np.random.Generator


def _endless(draw: Callable[[Rng], Batch], seed: int | None, stream: str) -> Iterator[Batch]:
    return map(draw, repeat(np.random.default_rng(random_key(seed, stream))))


def _uniform(name: str, shape: list[int], dtype: DTypeLike, bounds: Sequence[Any]) -> Callable[[Rng], Array]:
    """A function that draws an array. Integers include both bounds."""
    kind: np.dtype[Any] = np.dtype(dtype)
    if len(bounds) != 2 or not bounds[0] <= bounds[1]:
        raise ValueError(f"{name}_range must be (low, high) with low <= high, got {bounds!r}.")
    low, high = bounds
    if kind.kind not in "biu":
        return lambda rng: rng.uniform(low, high, shape).astype(kind)
    least, most = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
    if low < least or high > most:
        raise ValueError(f"{name}_range {bounds!r} does not fit in {kind}. Narrow it, or widen {name}_dtype.")
    return lambda rng: rng.integers(low, high, shape, kind, endpoint=True)


def random_inputs(
    input_shape: Sequence[int],
    input_dtype: DTypeLike = np.int32,
    input_range: Sequence[float] = (0, 255),
    output_shape: Sequence[int] | None = None,
    output_dtype: DTypeLike = np.int32,
    output_range: Sequence[float] = (0, 9),
    *,
    seed: int | None = 0,
) -> Inputs:
    """Pairs of uniform noise. Both shapes are required, and begin with the batch axis."""
    shapes = wholes("input_shape", input_shape), wholes("output_shape", output_shape)
    if not all(shapes):
        raise ValueError(f"input_shape and output_shape must begin with the batch axis, got {shapes}.")
    inputs = _uniform("input", shapes[0], input_dtype, input_range)
    outputs = _uniform("output", shapes[1], output_dtype, output_range)

    def stream(name: str) -> Stream:
        def start(n_devices: int) -> Iterator[Batch]:
            for shape in shapes:
                if shape[0] % whole("n_devices", n_devices):
                    raise ValueError(
                        f"The batch axis of {shape} is not divisible by n_devices={n_devices}. Make it a multiple."
                    )
            return _endless(lambda rng: (inputs(rng), outputs(rng)), seed, name)

        return start

    return Inputs(stream("train"), stream("eval"))


def _lengths(shortest: int, train_length: int, eval_min_length: int, eval_max_length: int) -> tuple[range, range]:
    """The lengths to draw from in training and in evaluation."""
    low = max(whole("eval_min_length", eval_min_length, 0), shortest)
    return (
        range(shortest, whole("train_length", train_length, shortest) + 1),
        range(low, whole("eval_max_length", eval_max_length, low) + 1),
    )


def _task(
    rows: Callable[[Rng, range], list[tuple[Any, Any]]], lengths: tuple[range, range], multiple: int, seed: int | None
) -> Inputs:
    """Inputs of `(x, x, weights)` from a function that draws `(question, answer)` rows. Answers are weighted."""
    boundary = [whole("pad_to_multiple", multiple)]

    def draw(rng: Rng, choices: range) -> Batch:
        drawn = rows(rng, choices)
        x = pad_to_max_dims([np.array([*question, *answer], np.int32) for question, answer in drawn], boundary)
        weights = [np.repeat(np.array([0, 1], np.float32), [len(part) for part in row]) for row in drawn]
        return x, x.copy(), pad_to_max_dims(weights, boundary)

    return Inputs(
        lambda _: _endless(lambda rng: draw(rng, lengths[0]), seed, "train"),
        lambda _: _endless(lambda rng: draw(rng, lengths[1]), seed, "eval"),
    )


def sequence_copy_inputs(
    vocab_size: int,
    batch_size: int,
    train_length: int,
    eval_min_length: int,
    eval_max_length: int,
    reverse: bool = False,
    pad_to_multiple: int = 32,
    *,
    seed: int | None = 0,
) -> Inputs:
    """Rows `0 w 0 w` of the symbols 1 to `vocab_size - 1`. The second w is weighted, and reversed on request.

    The lengths are those of w, bounds included; each batch has one.
    """
    symbols, count = whole("vocab_size", vocab_size, 2), whole("batch_size", batch_size)

    def rows(rng: Rng, lengths: range) -> list[tuple[Any, Any]]:
        words = rng.integers(1, symbols, (count, rng.integers(lengths.start, lengths.stop))).tolist()
        return [([0, *word, 0], word[::-1] if reverse else word) for word in words]

    return _task(rows, _lengths(1, train_length, eval_min_length, eval_max_length), pad_to_multiple, seed)


def addition_inputs(
    vocab_size: int,
    batch_size: int,
    train_length: int,
    eval_min_length: int,
    eval_max_length: int,
    pad_to_multiple: int = 32,
    *,
    seed: int | None = 0,
) -> Inputs:
    """Rows `S a + b S sum` in the base `vocab_size - 3`, with the sum weighted.

    Digits come lowest first and are stored plus one; `+` is base + 1 and `S` is base + 2. The lengths are those
    of `a + b`, bounds included, and at least 3.
    """
    base, count = whole("vocab_size", vocab_size, 5) - 3, whole("batch_size", batch_size)
    plus, start = base + 1, base + 2

    def row(rng: Rng, length: int) -> tuple[Any, Any]:
        first = int(rng.integers(1, length - 1))
        terms = [random_number_lower_endian(digits, base, rng) for digits in (first, length - 1 - first)]
        answer = number_to_lower_endian(sum(lower_endian_to_number(term, base) for term in terms), base)
        a, b, total = ([digit + 1 for digit in number] for number in (*terms, answer))
        return [start, *a, plus, *b, start], total

    def rows(rng: Rng, lengths: range) -> list[tuple[Any, Any]]:
        return [row(rng, length) for length in rng.integers(lengths.start, lengths.stop, count).tolist()]

    return _task(rows, _lengths(3, train_length, eval_min_length, eval_max_length), pad_to_multiple, seed)


def number_to_lower_endian(n: int, base: int) -> list[int]:
    """The digits of `n`, lowest first: 6 in base 2 is [0, 1, 1], and 0 is [0]."""
    n, base = whole("n", n, 0), whole("base", base, 2)
    digits = [n % base]
    while n := n // base:
        digits.append(n % base)
    return digits


def lower_endian_to_number(l: Iterable[int], base: int) -> int:  # noqa: E741 (callers know it by this name)
    """The number whose digits, lowest first, are `l`."""
    number, base = 0, whole("base", base, 2)
    for digit in reversed(wholes("l", l, 0)):
        number = number * base + digit
    return number


def random_number_lower_endian(length: int, base: int, seed: int | Rng | None = None) -> list[int]:
    """`length` random digits, lowest first. The last is not zero unless it is the only one."""
    lowest = np.zeros(whole("length", length), np.int64)
    lowest[-1] = length > 1
    digits: list[int] = np.random.default_rng(seed).integers(lowest, whole("base", base, 2)).tolist()
    return digits
