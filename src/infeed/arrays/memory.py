"""Memory for batches."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.types import Array

_SMALL = 1 << 16  # bytes


def empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """`np.empty`, from Arrow's pool if it is large.

    The C library hands large blocks back to the system when they are freed. Faulting their pages in again for the
    next batch takes several times as long as filling them; the pool keeps them for a while.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.empty(shape, dtype) if size < _SMALL else np.ndarray(shape, dtype, pa.allocate_buffer(size))
