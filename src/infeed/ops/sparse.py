"""Sparse values, joined into one."""

from collections.abc import Sequence

import numpy as np

from infeed.arrays.sparse import Sparse, checked
from infeed.ops.stacking import Namer, Stack, shape_table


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
