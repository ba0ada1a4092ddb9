"""Cutting what a model returns for a batch into one output for each example."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints


def per_example(output: Any, ids: Ints, cells: Ints | None = None, per_token: bool | None = None) -> list[Any]:
    """The part of `output` for each real example in `ids`, in their order. Dicts and tuples keep their form.

    `cells` has the id that each token belongs to, if that is known.
    """
    if isinstance(output, Mapping):
        each = per_example(tuple(output.values()), ids, cells, per_token)
        return [dict(zip(output, parts, strict=True)) for parts in each]
    if isinstance(output, tuple) and output:
        return list(zip(*(per_example(part, ids, cells, per_token) for part in output), strict=True))
    if isinstance(output, list) and not per_token:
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
        fits_examples = not per_token and array.shape[: ids.ndim] == ids.shape
        fits_tokens = per_token is not False and cells is not None and array.shape[: cells.ndim] == cells.shape
        if fits_examples and fits_tokens and cells is not None and cells.shape == ids.shape and (cells != ids).any():
            raise ValueError(
                f"A row has as many segments as tokens, {ids.shape[-1]}, so the shape of an output does not show which "
                "it has an entry for. Pass per_token=True or per_token=False to map."
            )
        if fits_examples:
            return list(array[ids >= 0])
        if fits_tokens and cells is not None:
            return _by_tokens(array, ids[ids >= 0], cells)
        shape = list(array.shape)
    tokens = "" if cells is None else f" For each token instead, the shape starts with {list(cells.shape)}."
    raise ValueError(
        f"The function given to map returned the shape {shape}. It must return one output for each place in the "
        f"batch, filler included, so a shape that starts with {list(ids.shape)}.{tokens}"
    )


def _by_tokens(array: Array, ids: Ints, cells: Ints) -> list[Array]:
    values, owners = array[cells >= 0], cells[cells >= 0]
    order = np.argsort(owners, kind="stable")  # The two sides of a packed pair lie apart.
    values, owners = values[order], owners[order]
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    parts = dict(zip(owners[firsts].tolist(), np.split(values, firsts[1:]), strict=False))
    return [parts.get(id, values[:0]) for id in ids.tolist()]
