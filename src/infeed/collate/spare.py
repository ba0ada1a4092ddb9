"""Packing that leaves room in every row for jraph's padding graph: one node, and one place."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from infeed.arrays.types import Ints
from infeed.planning.histogram import Histogram
from infeed.planning.layout import Chance, Layout
from infeed.planning.pack.policy import Pack
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Fit, Policy, Tail


@dataclass(frozen=True, repr=False)
class PackWithSpare(Pack):
    """Has the shapes of a `Pack` with these arguments, and fills them as if they were smaller by the spares."""

    spare: tuple[int, ...] = field(default=(), kw_only=True)  # cells along each dimension

    @classmethod
    def of(cls, policy: Pack, spare: tuple[int, ...]) -> Self:
        """A union of graphs is one row, so the rows of `policy` become one that is as long as all of them."""
        lengths = policy._lengths(len(spare)) * policy.rows
        places = policy.max_segments and policy.max_segments * policy.rows
        if places == 1 or (lengths <= spare).any():
            raise ValueError(
                f"{policy} has no room for a graph beside the spare node and the spare graph that hold the padding. "
                "Allow at least 2 nodes and 2 segments."
            )
        return cls(tuple(lengths.tolist()), 1, places, cost=policy.cost, oversize=policy.oversize, spare=spare)

    def _usable(self) -> Pack:
        lengths = tuple((self._lengths(len(self.spare)) - self.spare).tolist())
        return Pack(lengths, 1, self.max_segments and self.max_segments - 1, cost=self.cost, oversize=self.oversize)

    def _clip(self, sizes: Ints) -> Ints:
        return self._usable()._clip(sizes)

    def _limits(self) -> str:
        return f"length={self.length}, of which one node is spare"

    def _fit(self, histogram: Histogram, shards: int, tail: Tail) -> Fit:
        return _SpareFit(self, self._usable()._fit(histogram, shards, tail))

    def _settings_for_stream(self, sample: Histogram) -> dict[str, Any]:
        return {name: places + 1 for name, places in self._usable()._settings_for_stream(sample).items()}


@dataclass(frozen=True)
class _SpareFit:
    policy: PackWithSpare
    usable: Fit

    def held(self) -> Policy:
        held = self.usable.held()
        assert isinstance(held, Pack)
        return replace(self.policy, max_segments=held.max_segments and held.max_segments + 1)

    def deal(self, pieces: Pieces, chance: Chance) -> Layout:
        layout = self.usable.deal(pieces, chance)
        return replace(layout, shapes=layout.shapes + np.append(0, self.policy.spare), segments=layout.segments + 1)
