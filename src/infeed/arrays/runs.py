"""Index arithmetic on consecutive runs of given lengths."""

import numpy as np

from infeed.arrays.types import Ints


def starts_of(lengths: Ints) -> Ints:
    """Where each run starts, and last where they all end: [2, 3] gives [0, 2, 5]."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=starts[1:])
    return starts


def ranges(firsts: Ints | int, lengths: Ints) -> Ints:
    """Join `range(first, first + length)` for each run: [10, 20] and [2, 3] give [10, 11, 20, 21, 22]."""
    starts = starts_of(lengths)
    joined: Ints = (firsts - starts[:-1]).repeat(lengths)
    joined += np.arange(len(joined))
    return joined


def rounded_to(lengths: Ints, multiple: int) -> Ints:
    """Each rounded up."""
    return lengths if multiple == 1 else lengths + -lengths % multiple


def even_split(totals: Ints | int, parts: int) -> Ints:
    """Cut each total into `parts` that differ by at most one, larger first, along a new last axis."""
    return np.asarray((np.asarray(totals)[..., None] + np.arange(parts - 1, -1, -1)) // parts)
