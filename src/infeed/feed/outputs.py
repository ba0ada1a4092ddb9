"""Cutting what a model returns for an item into one output for each example."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.arrays.types import Ints


def per_example(output: Any, ids: Ints) -> list[Any]:
    """The part of `output` for each real example in `ids`, in their order. Dicts and tuples keep their form."""
    if isinstance(output, Mapping):
        return [dict(zip(output, parts, strict=True)) for parts in per_example(tuple(output.values()), ids)]
    if isinstance(output, tuple) and output:
        return list(zip(*(per_example(part, ids) for part in output), strict=True))
    if isinstance(output, list):
        if len(output) == len(ids) and ids.ndim == 1:
            return [output[row] for row in np.flatnonzero(ids >= 0)]
        if len(output) == len(ids):
            return [value for part, row in zip(output, ids, strict=True) for value in per_example(part, row)]
        shape = [len(output)]
    else:
        if hasattr(output, "detach"):  # a torch tensor; NumPy has no bfloat16
            output = output.detach().cpu()
            output = (output.float() if str(output.dtype) == "torch.bfloat16" else output).numpy()
        array = np.asarray(output)
        if array.shape[: ids.ndim] == ids.shape:
            return list(array[ids >= 0])
        shape = list(array.shape)
    raise ValueError(
        f"The function given to map returned the shape {shape}. It must return one output for each place in the "
        f"batch, filler included, so a shape that starts with {list(ids.shape)}."
    )
