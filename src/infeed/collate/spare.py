"""Packing that leaves room in every row for jraph's padding graph: one node, and one place."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from infeed.arrays.types import Ints
from infeed.planning.histogram import Histogram
from infeed.planning.layout import EpochRandom, Layout
from infeed.planning.pack.policy import Pack
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Fit, FrozenShapes, Policy


@dataclass(frozen=True, repr=False)
class PackWithSpare(Pack):
    """Has the shapes of a `Pack` with these arguments, and fills them as if they were smaller by the spares."""

    spare: tuple[int, ...] = field(default=(), kw_only=True)  # cells along each dimension

    @classmethod
    def of(cls, policy: Pack, spare: tuple[int, ...]) -> Self:
        """A union of graphs is one row, so the rows of `policy` become one that is as long as all of them."""
        lengths = policy.lengths(len(spare)) * policy.rows
        places = policy.max_segments and policy.max_segments * policy.rows
        if places == 1 or (lengths <= spare).any():
            raise ValueError(
                f"{policy} has no room for a graph beside the spare node and the spare graph that hold the padding. "
                "Allow at least 2 nodes and 2 segments."
            )
        length = tuple(lengths.tolist())
        return cls(length, 1, places, cost=policy.cost, oversize=policy.oversize, keep=policy.keep, spare=spare)

    def _usable(self) -> Pack:
        lengths = tuple((self.lengths(len(self.spare)) - self.spare).tolist())
        return Pack(lengths, 1, self.max_segments and self.max_segments - 1, cost=self.cost, oversize=self.oversize)

    def clip(self, sizes: Ints) -> Ints:
        return self._usable().clip(sizes)

    def limits(self) -> str:
        return f"length={self.length}, of which one node is spare"

    def fitted_by(self, fitting: Callable[[Policy], Fit]) -> Fit:
        return _SpareFit(self, fitting(self._usable()))

    def held_for(self, sample: Histogram, shards: int = 1, per_step: int | None = None) -> FrozenShapes:
        return _with_spare(self._usable().held_for(sample, shards, per_step))


def _with_spare(held: FrozenShapes) -> FrozenShapes:
    return {name: places + 1 for name, places in held.items()}


@dataclass(frozen=True)
class _SpareFit:
    policy: PackWithSpare
    usable: Fit

    def held(self) -> FrozenShapes:
        return _with_spare(self.usable.held())

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        layout = self.usable.deal(pieces, random)
        return replace(layout, shapes=layout.shapes + np.append(0, self.policy.spare), segments=layout.segments + 1)
