"""Checking the sizes that everything else trusts."""

from typing import Any

import numpy as np

from infeed.arrays.types import Ints

MAX_SIZE = 2**31 - 1  # of one example, and the number of examples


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

    def refuse(bad: Any, cause: str) -> None:
        if bad.any():
            example, axis = np.argwhere(bad)[0]
            raise ValueError(
                f"Example {example} has the size {sizes[example, axis]}, which is {cause}. Sizes count "
                f"tokens, frames or the like: give whole numbers from 0 to {MAX_SIZE:,}."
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
