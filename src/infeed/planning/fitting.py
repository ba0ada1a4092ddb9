"""Which kind of fit a plan needs."""

from typing import TYPE_CHECKING

from infeed.arrays.random import derive
from infeed.planning.arrange.epochs import ConstrainedFit
from infeed.planning.arrange.steps import StepsFit, drawn, line_of
from infeed.planning.arrange.strain import warn_of_strain
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Fit, Policy, Tail

if TYPE_CHECKING:
    from infeed.planning.plan import Settings


def fit_for(pieces: Pieces, settings: "Settings", tail: Tail, policy: Policy) -> Fit:
    shards, per_step = settings.shards, settings.per_step
    if pieces.groups is not None or pieces.keys is not None:
        sample = drawn(pieces, per_step or pieces.examples, derive("sample") if per_step and settings.shuffle else None)
        warn_of_strain(pieces, line_of(pieces, *sample), policy.load(pieces.histogram.sizes), shards, policy.slack)
    elif per_step is None:
        return policy.fit(pieces.histogram, shards, tail)
    arranger = policy.arranger(pieces, shards, per_step)
    if per_step is None:
        return ConstrainedFit.of(arranger, pieces, shards, tail, settings.shuffle)
    return StepsFit(arranger, per_step, shards, tail != "pad", settings.filler)
