"""Sets of ids as runs, which stay small for whole blocks of a huge corpus."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints


@dataclass(frozen=True, eq=False)
class IdSet:
    edges: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # start, end, start, end, ..., ascending

    @classmethod
    def of(cls, starts: Ints, ends: Ints | None = None) -> Self:
        """Distinct ids, or disjoint runs of them, in any order."""
        starts = starts.astype(np.int64)
        edges, counts = np.unique(np.append(starts, starts + 1 if ends is None else ends), return_counts=True)
        return cls(edges[counts % 2 == 1])

    @cached_property
    def _before(self) -> Ints:
        """How many members lie before each run, and last how many there are."""
        return starts_of(self.edges[1::2] - self.edges[::2])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdSet) and np.array_equal(self.edges, other.edges)

    def __hash__(self) -> int:
        return len(self)

    def _combined(self, other: "IdSet", keeps: Callable[[Array, Array], Array]) -> Self:
        points = np.union1d(self.edges, other.edges)
        return type(self)(points[np.diff(keeps(self.has(points), other.has(points)), prepend=False)])

    def __or__(self, other: "IdSet") -> Self:
        return self._combined(other, np.logical_or) if other else self

    def __sub__(self, other: "IdSet") -> Self:
        return self._combined(other, np.greater) if other else self

    def has(self, ids: Ints) -> Array:
        return np.asarray(np.searchsorted(self.edges, ids, side="right") % 2 == 1)

    def ids(self) -> Ints:
        return ranges(self.edges[::2], np.diff(self._before))

    def others_before(self, ids: Ints) -> Ints:
        """How many ids below each of these are no members."""
        if not self:
            return ids
        run, is_inside = np.divmod(np.searchsorted(self.edges, ids, side="right"), 2)
        return np.where(is_inside, self.edges.take(2 * run, mode="clip"), ids) - self._before[run]

    def closed_over(self, gone: "IdSet") -> Self:
        """Without those ids, and with each later one lower by as many."""
        return self.of(*gone.others_before(self.edges).reshape(-1, 2).T) if gone else self

    def others_at(self, places: Ints) -> Ints:
        """The ids at these places among those that are no members."""
        if not self:
            return places
        return np.asarray(places + self._before[np.searchsorted(self.edges[::2] - self._before[:-1], places, "right")])


NOTHING = IdSet()
