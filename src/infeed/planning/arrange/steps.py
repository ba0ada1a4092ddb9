"""`per_step`: which examples each step has. The policy only arranges them."""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.random import permutation
from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.line import Line, order_by, runs_of
from infeed.planning.layout import EpochRandom, Layout, no_layout
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, FrozenShapes

_JOINS = 4  # rounds of joining short steps, beyond those that give a step as many examples as `shards`


def drawn(pieces: Pieces, per_step: int, key: int | None, whole_steps: bool = False) -> tuple[Ints, Ints]:
    """The pieces to be planned, step by step, and where each step starts. A step that has none is left out.

    The draw is among all the examples, so leaving some out moves no other.
    """
    step_of = np.empty(pieces.examples, np.int64)
    step_of[permutation(pieces.examples, key)] = np.arange(pieces.examples) // per_step
    step_of = np.append(step_of, step_of[pieces.further[:, 0]])
    wanted = pieces.kinds < len(pieces.histogram.counts)
    chosen = np.flatnonzero(wanted & (step_of < pieces.examples // per_step) if whole_steps else wanted)
    chosen = chosen[order_by(step_of[chosen])]
    return chosen, runs_of(step_of[chosen])


def line_of(pieces: Pieces, chosen: Ints, starts: Ints) -> Line:
    return Line.of(pieces, chosen, np.arange(len(starts) - 1).repeat(np.diff(starts)))


def _joined(starts: Ints, short: Array) -> Ints:
    """Each `short` step joins the next, unless it has just been joined. The last joins the one before."""
    kept = np.ones(len(starts), bool)
    for step in np.flatnonzero(short).tolist():
        if kept[step]:
            kept[min(step + 1, len(starts) - 2)] = False
    return starts[kept]


@dataclass(frozen=True)
class StepsFit:
    arranger: Arranger
    per_step: int
    shards: int
    whole_steps: bool  # whether an incomplete last step is left out
    filler: bool

    def held(self) -> FrozenShapes:
        return self.arranger.held()

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        chosen, starts = drawn(pieces, self.per_step, random.key("examples"), self.whole_steps)
        if not len(chosen):
            return no_layout(pieces)
        for _ in range(self.shards.bit_length() + _JOINS):
            layout = self.arranger.arrange(pieces, line_of(pieces, chosen, starts), self.shards)
            short = np.diff(starts) < np.diff(layout.steps)
            if self.filler or len(short) == 1 or not short.any():
                break
            starts = _joined(starts, short)
        return layout
