"""Forwards to `planning.plan`."""

from dataclasses import replace

import numpy as np

from infeed.planning.lanes import ExampleOrigins
from infeed.planning.pieces import Oversized, Pieces
from infeed.planning.plan import Planner, Settings, frozen_shapes
from infeed.planning.policy import FrozenShapes, Policy, Tail
from infeed.planning.sizes import Histogram


def held_for(policy: Policy, sample: Histogram, origins: ExampleOrigins | None, settings: Settings) -> FrozenShapes:
    pieces = Pieces(0, sample, np.zeros(0, int), np.zeros((0, 2), int), Oversized())
    return frozen_shapes(pieces, replace(settings, policy=policy), origins.largest if origins else None)  # MOVED


def window_planner(
    pieces: Pieces, settings: Settings, policy: Policy, tail: Tail, origins: ExampleOrigins | None
) -> Planner:
    return Planner(pieces, replace(settings, policy=policy), None, tail, origins)  # MOVED
