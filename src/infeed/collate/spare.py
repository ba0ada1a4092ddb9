"""Packing that leaves room in every row for jraph's padding graph: one node, and one place."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from infeed.arrays.types import Ints
from infeed.planning.arrange.line import Line
from infeed.planning.histogram import Histogram
from infeed.planning.layout import EpochRandom, Layout
from infeed.planning.pack.policy import Pack
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, Fit, Held, Tail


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
        return cls(tuple(lengths.tolist()), 1, places, cost=policy.cost, oversize=policy.oversize, spare=spare)

    def _usable(self) -> Pack:
        lengths = tuple((self.lengths(len(self.spare)) - self.spare).tolist())
        return Pack(lengths, 1, self.max_segments and self.max_segments - 1, cost=self.cost, oversize=self.oversize)

    def clip(self, sizes: Ints) -> Ints:
        return self._usable().clip(sizes)

    def limits(self) -> str:
        return f"length={self.length}, of which one node is spare"

    def fit(self, histogram: Histogram, shards: int, tail: Tail) -> Fit:
        return _SpareFit(self, self._usable().fit(histogram, shards, tail))

    def arranger(self, pieces: Pieces, shards: int, per_step: int) -> Arranger:
        return _SpareArranger(self, self._usable().arranger(pieces, shards, per_step))

    def widened(self, layout: Layout) -> Layout:
        return replace(layout, shapes=layout.shapes + np.append(0, self.spare), segments=layout.segments + 1)

    def held_for(self, sample: Histogram) -> Held:
        return _with_spare(self._usable().held_for(sample))


def _with_spare(held: Held) -> Held:
    return {name: places + 1 for name, places in held.items()}


@dataclass(frozen=True)
class _SpareFit:
    policy: PackWithSpare
    usable: Fit

    def held(self) -> Held:
        return _with_spare(self.usable.held())

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        return self.policy.widened(self.usable.deal(pieces, random))


@dataclass(frozen=True)
class _SpareArranger:
    policy: PackWithSpare
    usable: Arranger

    def held(self) -> Held:
        return _with_spare(self.usable.held())

    def arrange(self, pieces: Pieces, line: Line, shards: int) -> Layout:
        return self.policy.widened(self.usable.arrange(pieces, line, shards))
