"""Choosing how a window is planned."""

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.planning.histogram import Histogram
from infeed.planning.pack.policy import Pack
from infeed.planning.pieces import Pieces
from infeed.planning.plan import Planner, Settings
from infeed.planning.policy import UNFIT, FrozenShapes, Policy, Tail
from infeed.planning.windows.lanes import LanesFit
from infeed.planning.windows.provenance import ExampleOrigins
from infeed.planning.windows.rows import RowsFit


def held_for(policy: Policy, sample: Histogram, provenance: ExampleOrigins | None, settings: Settings) -> FrozenShapes:
    """Where the largest size to come is known, a shape is kept for it."""
    if provenance and ((largest := policy.clip(provenance.largest[None])) != UNFIT).all():
        sizes = np.vstack([sample.sizes, largest])
        sample = Histogram(sizes, np.append(sample.counts, 1)).merged(sizes)[0]
    held = policy.held_for(sample, settings.shards, settings.per_step)
    if provenance and isinstance(policy, Pack) and held and sample.sizes.shape[1] == 1:
        # Packed largest first, the smallest pieces end up together, and must have places enough to fill a row.
        smallest = np.diff(np.minimum(starts_of(sample.counts), 1 + sample.total // 10))
        mean = max(1, int(smallest @ sample.sizes[:, 0]) // int(smallest.sum()))
        held["max_segments"] = max(held["max_segments"], int(policy.lengths(1)[0]) // mean)
    return held


def window_planner(
    pieces: Pieces, settings: Settings, policy: Policy, tail: Tail, provenance: ExampleOrigins | None
) -> Planner:
    """`per_step` and constraints decide who shares a step or a shard, which leaves nothing for lanes to decide."""
    if (
        provenance
        and pieces.histogram.total
        and not settings.per_step
        and pieces.groups is None
        and pieces.keys is None
    ):
        if isinstance(policy, Pack):
            return Planner(settings, pieces, RowsFit(policy, provenance, settings.shards, tail), tail)
        if provenance.lanes is not None:
            return Planner(settings, pieces, LanesFit(policy, provenance.lanes, settings.shards, tail), tail)
    return Planner.fitting(pieces, settings, policy, tail)
