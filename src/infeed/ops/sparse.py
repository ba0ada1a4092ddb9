"""Sparse values in coordinate form: checks, batching, and conversion to and from other libraries."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.feed.device import device_for
from infeed.ops.stacking import Namer, Stack, as_array, grown, shape_table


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
        dense = grown(values[:1], [2])[1:].repeat(shape.prod())  # the padding of this kind of value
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
        parts = device_for("torch").send({"indices": indices.T.copy(), "values": values.copy()})
        return torch.sparse_coo_tensor(**parts, size=shape.tolist(), check_invariants=True).coalesce()

    def to_jax(self) -> Any:
        """A `jax.experimental.sparse.BCOO` on the default device."""
        from jax.experimental.sparse import BCOO

        indices, values, shape = _numeric(self, "JAX")
        parts = device_for("jax").send({"indices": indices.copy(), "values": values.copy()})
        return BCOO((parts["values"], parts["indices"]), shape=tuple(shape.tolist()))


def checked(sparse: Sparse, name: str = "the sparse value") -> Sparse:
    """`sparse` made of NumPy arrays, or ValueError if its parts do not fit together."""
    indices, values, shape = map(as_array, sparse)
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


class SparseStack:
    """One or more sparse values of one rank. `shapes` is `[count, rank]`."""

    def __init__(self, values: Sequence[Sparse], name: Namer) -> None:
        self._parts = [checked(value, name(i)) for i, value in enumerate(values)]
        self._name = name
        self.shapes = shape_table([part.dense_shape.tolist() for part in self._parts], name)

    def joined(self, leading: Sequence[int], shape: Sequence[int]) -> Sparse:
        """One value of the shape `[*leading, *shape]`, whose leading places are taken in row-major order."""
        owners = np.repeat(np.arange(len(self._parts)), [len(part.values) for part in self._parts])
        within = np.concatenate([part.indices for part in self._parts])
        return Sparse(
            np.column_stack([*(np.unravel_index(owners, leading) if leading else ()), within]),
            Stack([part.values for part in self._parts], self._name).cells,
            np.array([*leading, *shape], np.int64),
        )


def rows_of(sparse: Sparse) -> Iterator[Sparse]:
    """Split a checked value along axis 0. Cells keep their order within a row."""
    owners = sparse.indices[:, 0]
    order = np.argsort(owners, kind="stable")
    indices, values = sparse.indices[order, 1:], sparse.values[order]
    for first, end in pairwise(starts_of(np.bincount(owners, minlength=sparse.dense_shape[0]))):
        yield Sparse(indices[first:end], values[first:end], sparse.dense_shape[1:].copy())
