"""Sparse values in coordinate form: checks, and conversion to and from other libraries."""

import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.frameworks import as_array, as_tensor, narrowed_for_jax
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints


class Sparse(NamedTuple):
    """The cells of an array that are listed. Each conversion imports its library when it is called."""

    indices: Ints  # int64 [nnz, rank]
    values: Array  # [nnz]
    dense_shape: Ints  # int64 [rank]

    @staticmethod
    def from_scipy(matrix: Any) -> "Sparse":
        """The stored cells of a SciPy sparse array or matrix, in any format."""
        cells = matrix.tocoo(copy=True)
        return checked(Sparse(np.stack(cells.coords, axis=1), cells.data, cells.shape))

    @staticmethod
    def from_torch(tensor: Any) -> "Sparse":
        """The stored cells of a sparse tensor in any layout, in row-major order with repeats added up."""
        cells = tensor.detach().to_sparse_coo().coalesce()
        indices, blocks = as_array(cells.indices()).T, as_array(cells.values())
        # A hybrid tensor stores a dense block at each index.
        at, *within = np.indices(blocks.shape).reshape(blocks.ndim, blocks.size)
        return checked(Sparse(np.column_stack([indices[at], *within]), blocks.flatten(), cells.shape))

    def to_dense(self) -> Array:
        """A NumPy array with zero, False or "" in the other cells. Numbers listed twice add up."""
        indices, values, shape = checked(self)
        dense = np.zeros(shape.prod(), values.dtype)
        if values.dtype.hasobject and all(isinstance(value, str | bytes) for value in values[:1]):
            dense[:] = values[0][:0] if len(values) else ""
        flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.size else np.zeros(len(values), np.int64)
        if values.dtype.kind in "biufc":
            np.add.at(dense, flat, values)
        else:
            dense[flat] = values
        return dense.reshape(shape)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.coo_array`. A rank above 2 needs SciPy 1.15."""
        from scipy.sparse import coo_array

        indices, values, shape = _numeric(self, "SciPy")
        return coo_array((values, tuple(indices.T)), shape=tuple(shape.tolist()), copy=True)

    def to_torch(self) -> Any:
        """A coalesced `torch.sparse_coo_tensor` on the CPU."""
        import torch

        indices, values, shape = _numeric(self, "PyTorch")
        parts = as_tensor(indices.T.copy()), as_tensor(values.copy())
        return torch.sparse_coo_tensor(*parts, size=shape.tolist(), check_invariants=True).coalesce()

    def to_jax(self) -> Any:
        """A `jax.experimental.sparse.BCOO` on the default device."""
        import jax
        from jax.experimental.sparse import BCOO

        indices, values, shape = _numeric(self, "JAX")
        parts = narrowed_for_jax("values", values.copy()), narrowed_for_jax("indices", indices.copy())
        return BCOO(jax.device_put(parts), shape=tuple(shape.tolist()))

    def split(self, shapes: Any) -> "list[Sparse]":
        """A batch's examples and filler, given the `<name>_shape` beside it. Numbers listed twice add up."""
        (indices, values, shape), shapes = checked(self), as_array(shapes)
        leading = shapes.ndim - 1
        if shapes.shape != (*shape[:leading], len(shape) - leading):
            raise ValueError(f"Shapes {list(shapes.shape)} are not those of a batch of the shape {shape.tolist()}.")
        indices, at = np.unique(indices, axis=0, return_inverse=True)
        sums = np.zeros(len(indices), values.dtype)
        np.add.at(sums, at.ravel(), values)
        owners = np.ravel_multi_index(tuple(indices[:, :leading].T), shape[:leading])
        shapes = shapes.reshape(-1, shapes.shape[-1]).astype(np.int64)
        inside = (indices[:, leading:] < shapes[owners]).all(axis=1)
        joined = Sparse(np.column_stack([owners, indices[:, leading:]])[inside], sums[inside], np.array([len(shapes)]))
        return [row._replace(dense_shape=one) for row, one in zip(rows_of(joined), shapes, strict=True)]


def is_sparse(value: Any) -> bool:
    """Whether it is one of ours or of torch's."""
    torch = sys.modules.get("torch")
    return isinstance(value, Sparse) or bool(
        torch and isinstance(value, torch.Tensor) and value.layout != torch.strided
    )


def is_scipy(value: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return bool(scipy and scipy.issparse(value))


def as_sparse(value: Any) -> Sparse:
    """One of SciPy's, torch's or ours."""
    if isinstance(value, Sparse):
        return _numeric(value, "A batch")
    if not (is_scipy(value) or hasattr(value, "to_sparse_coo")):
        raise TypeError(f"It is {value!r:.40}, where other examples have a sparse array.")
    return Sparse.from_scipy(value) if is_scipy(value) else Sparse.from_torch(value)


def checked(sparse: Sparse, name: str = "the sparse value") -> Sparse:
    """`sparse` made of NumPy arrays, or ValueError if its parts do not fit together."""
    indices, values, shape = map(as_array, sparse)
    if isinstance(sparse.values, list) and not values.size:
        values = values.astype(np.int64)
    if indices.shape == (0,):
        indices = indices.reshape(0, shape.size)
    integers = all(part.dtype.kind in "iu" or not part.size for part in (indices, shape))
    if not integers or values.ndim != 1 or shape.ndim != 1 or indices.shape != (len(values), len(shape)):
        raise ValueError(
            f"Malformed Sparse: {name} has {indices.dtype} indices {list(indices.shape)}, values "
            f"{list(values.shape)} and the dense_shape {shape.tolist()}. It needs integer indices [nnz, rank], "
            "values [nnz] and rank integer sizes."
        )
    if (shape < 0).any() or (indices < 0).any() or (indices >= shape).any():
        raise ValueError(
            f"Malformed Sparse: {name} does not lie within its dense_shape {shape.tolist()}. Each index must "
            "be from 0 to below the size of its axis."
        )
    return Sparse(indices.astype(np.int64, copy=False), values, shape.astype(np.int64, copy=False))


def _numeric(sparse: Sparse, library: str) -> Sparse:
    sparse = checked(sparse)
    if sparse.values.dtype.kind in "OUSTMm":
        raise TypeError(f"{library} has no sparse arrays of {sparse.values.dtype}. Use to_dense().")
    return sparse


def rows_of(sparse: Sparse) -> Iterator[Sparse]:
    """Split a checked value along axis 0. Cells keep their order within a row."""
    owners = sparse.indices[:, 0]
    order = np.argsort(owners, kind="stable")
    indices, values = sparse.indices[order, 1:], sparse.values[order]
    for first, end in pairwise(starts_of(np.bincount(owners, minlength=sparse.dense_shape[0]))):
        yield Sparse(indices[first:end], values[first:end], sparse.dense_shape[1:].copy())
