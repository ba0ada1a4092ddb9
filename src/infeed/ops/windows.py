"""Batching a finite window of dense or sparse elements, and splitting batches again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from infeed.arrays.runs import ranges
from infeed.arrays.sparse import Sparse, checked, rows_of
from infeed.arrays.types import Ints, whole
from infeed.ops.arguments import open_sizes
from infeed.ops.nested import flatten, leaf_name
from infeed.ops.stacking import Group, Namer, SparseStack, Stack, as_array, chunks, is_plain_list, require_equal

_ELEMENT: Namer = "element {}".format


def _stack(elements: Sequence[Any], name: Namer) -> Stack | SparseStack:
    """Read elements that are all arrays or all Sparse."""
    if not elements:
        raise ValueError("The window is empty, so a batch of it has no shape. Give at least one element.")
    sparse = isinstance(elements[0], Sparse)
    for i, element in enumerate(elements):
        if isinstance(element, Sparse) != sparse:
            raise TypeError(f"Kinds differ: only one of {name(0)} and {name(i)} is Sparse. Make them one kind.")
        if isinstance(element, np.ndarray | Sparse | list):
            continue
        if hasattr(element, "tocoo") or not flatten(element)[1].is_leaf():
            raise TypeError(
                f"Expected an array or a Sparse, but {name(i)} is a {type(element).__name__}. Batch each "
                "component on its own, and wrap sparse ones in Sparse."
            )
    return SparseStack(elements, name) if sparse else Stack(elements, name)


def _fitting_shape(shapes: Ints, sizes: list[int | None], argument: str, name: Namer) -> list[int]:
    """`sizes` with the maximum of `shapes` where it is open, or ValueError if one of them does not fit."""
    if len(sizes) != shapes.shape[1]:
        raise ValueError(
            f"{argument} has rank {len(sizes)}, but {name(0)} has the shape {shapes[0].tolist()}. Give a size "
            "for each axis."
        )
    shape = [most if size is None else size for size, most in zip(sizes, shapes.max(0).tolist(), strict=True)]
    for i in np.flatnonzero((shapes > np.array(shape)).any(axis=1))[:1]:
        raise ValueError(
            f"{argument} is {sizes}, too small for {name(i)} with the shape {shapes[i].tolist()}. Enlarge it, "
            "or use -1 for the largest size present."
        )
    return shape


def batch_window(dataset: Iterable[Any]) -> Any:
    """Stack a finite iterable of arrays, or of Sparse values, that have one shape, to `[n] + shape`."""
    stack = _stack(list(dataset), _ELEMENT)
    require_equal(stack.shapes, _ELEMENT, "Use padded_batch_window.")
    shape = stack.shapes[0].tolist()
    return stack.padded(shape) if isinstance(stack, Stack) else stack.joined([len(stack.shapes)], shape)


def padded_batch_window(dataset: Iterable[Any], padded_shape: Sequence[int | None], padding_value: Any = None) -> Any:
    """Pad each element to `padded_shape`, where -1 or None is the window's maximum, and stack them.

    The default `padding_value` is 0, False or "". Sparse elements only get a larger `dense_shape`, and take none.
    """
    sizes = open_sizes("padded_shape", padded_shape)
    stack = _stack(list(dataset), _ELEMENT)
    shape = _fitting_shape(stack.shapes, sizes, "padded_shape", _ELEMENT)
    if isinstance(stack, SparseStack):
        if padding_value is not None:
            raise ValueError("Sparse elements store no padding, so padding_value cannot apply. Leave it out.")
        return stack.joined([len(stack.shapes)], shape)
    opaque = issubclass(stack.cells.dtype.type, np.object_ | np.void | np.datetime64)
    if opaque and padding_value is None and stack.empty_text() is None:
        raise TypeError(f"Elements of dtype {stack.cells.dtype} have no default padding. Give a padding_value.")
    return stack.padded(shape, padding_value)


def _every_cell(group: Group, sizes: list[int | None]) -> Sparse:
    stack = _stack(group.examples, group.name)
    if isinstance(stack, SparseStack):
        raise TypeError(f"Expected an array, but {group.name(0)} is Sparse already. Use padded_batch_window.")
    shape = _fitting_shape(stack.shapes, sizes, "row_shape", group.name)
    counts = stack.shapes.prod(axis=1)
    indices = np.empty((len(stack.cells), 1 + len(shape)), np.int64)
    indices[:, 0] = np.repeat(np.arange(len(counts)), counts)
    rest = ranges(0, counts)
    for axis in reversed(range(len(shape))):
        rest, indices[:, 1 + axis] = np.divmod(rest, np.repeat(stack.shapes[:, axis], counts))
    return Sparse(indices, stack.cells, np.array([len(counts), *shape], np.int64))


def dense_to_sparse_batch(
    batch_size: int, row_shape: Sequence[int | None]
) -> Callable[[Iterable[Any]], Iterator[Sparse]]:
    """A transform that makes one Sparse of each `batch_size` arrays, or fewer at the end.

    It lists every cell, zeros too, in row-major order. Its `dense_shape` is `[count] + row_shape`, where -1 or
    None is the group's maximum.
    """
    size, sizes = whole("batch_size", batch_size), open_sizes("row_shape", row_shape)
    return lambda dataset: (_every_cell(group, sizes) for group in chunks(dataset, size))


def _split(element: Any, owner: str) -> Iterator[Any]:
    leaves, structure = flatten(element, lambda node: is_plain_list(node) and (node is element or bool(node)))
    if not leaves:
        raise ValueError(f"Cannot unbatch {owner}, which holds no array.")
    counts, rows = [], []
    for i, leaf in enumerate(leaves):
        name = leaf_name(structure, i, owner)
        value = checked(leaf, name) if isinstance(leaf, Sparse) else as_array(leaf)
        shape = value.dense_shape if isinstance(value, Sparse) else value.shape
        if not len(shape):
            raise ValueError(f"Cannot unbatch {name}, which is a scalar. Every leaf needs a batch axis.")
        counts.append(shape[0])
        if counts[i] != counts[0]:
            raise ValueError(
                f"Cannot unbatch {name}, which has {counts[i]} rows, with {leaf_name(structure, 0, owner)}, which "
                f"has {counts[0]}. Every leaf needs the same size on axis 0."
            )
        rows.append(rows_of(value) if isinstance(value, Sparse) else iter(value))
    return map(structure.unflatten, zip(*rows, strict=True))


def unbatch() -> Callable[[Iterable[Any]], Iterator[Any]]:
    """A transform that splits each element, nested, dense or sparse, along axis 0. Dense rows are views."""
    return lambda dataset: (row for i, element in enumerate(dataset) for row in _split(element, _ELEMENT(i)))
