"""Checking the sizes that everything else trusts."""

from typing import Any

import numpy as np

from infeed.arrays.types import Ints, whole
from infeed.errors import BadExample, example_number

MAX_SIZE = 2**31 - 1  # of one example, and the number of examples
MAX_DIMENSIONS = 256
MAX_NUMBER = 10**308  # of any argument, which must fit a float


def bounded(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
    """`whole`, with a limit for the arguments that have none of their own."""
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        raise ValueError(f"{name} is beyond the limit of 10**308.")
    return whole(name, value, least, most)


def as_sizes(values: Any) -> Ints:
    """`values`, of shape `[n]` or `[n, k]`, as contiguous int32 `[n, k]`. Copies only if it has to."""
    try:
        sizes = np.asarray(values)
    except ValueError:
        raise ValueError("Every example needs the same number of sizes: pass an array [n] or [n, k].") from None
    if sizes.ndim not in (1, 2) or sizes.shape[1:] == (0,):
        raise ValueError(f"sizes must have the shape [n] or [n, k], got {list(sizes.shape)}.")
    if len(sizes) > MAX_SIZE:
        raise ValueError(f"{len(sizes):,} examples are more than the limit of {MAX_SIZE:,}. Use infeed.stream.")
    sizes = sizes[:, None] if sizes.ndim == 1 else sizes
    if sizes.shape[1] > MAX_DIMENSIONS:
        raise ValueError(
            f"The sizes have {sizes.shape[1]:,} dimensions, more than the limit of {MAX_DIMENSIONS}. "
            "Pass an array [n, k] with a line for each example."
        )

    def refuse(bad: Any, cause: str) -> None:
        if bad.any():
            example, axis = np.argwhere(bad)[0].tolist()
            raise BadExample(
                example_number(example),
                f"a size that is {cause}",
                f"has the size {sizes[example, axis]}, which is {cause}",
                f"Sizes count tokens, frames or the like: give whole numbers from 0 to {MAX_SIZE:,}.",
                example,
                joint=" ",
            )

    if sizes.dtype.kind == "O":
        refuse(np.equal(sizes, None), "missing")  # type: ignore[call-overload]
    elif sizes.dtype.kind not in "iuf":
        raise TypeError(f"sizes must be whole numbers, got an array of {sizes.dtype}.")
    if sizes.min(initial=0) < 0:
        refuse(sizes < 0, "negative")
    if sizes.dtype != np.int32 and float(sizes.max(initial=0)) > MAX_SIZE:
        refuse(sizes.astype(np.float64) > MAX_SIZE, "too large")
    if sizes.dtype.kind not in "iu":
        with np.errstate(invalid="ignore"):
            refuse(sizes % 1 != 0, "not a whole number")
    return np.ascontiguousarray(sizes, np.int32)
