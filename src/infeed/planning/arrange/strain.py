"""Telling the user when a constraint leaves shards mostly empty, and which value does it."""

import warnings

import numpy as np

from infeed.arrays.types import Array
from infeed.planning.arrange.line import Line, order_by, runs_of
from infeed.planning.constraints import Codes
from infeed.planning.pieces import Pieces

_FEW = 4  # more shards than were needed are not worth a warning


def _label(field: Codes, example: int) -> str:
    label = field.labels[int(field.codes[example])]
    text = repr(label.item() if isinstance(label, np.generic) else label)
    return text if len(text) <= 80 else text[:77] + "..."


def warn_of_strain(pieces: Pieces, line: Line, shares: Array, shards: int, tolerance: float) -> None:
    """Warn if the constraints need `tolerance` times the shards. A kind takes `shares` of one."""
    line = line.take(order_by(line.steps, line.groups))
    cells = runs_of(line.steps, line.groups)
    steps, loads = runs_of(line.steps[cells[:-1]]), np.add.reduceat(shares[line.kinds], cells[:-1])

    def total(needs: Array) -> int:
        return int((np.maximum(np.ceil(np.add.reduceat(needs, steps[:-1]) / shards - 1e-9), 1) * shards).sum())

    whole, commonest = np.maximum(np.ceil(loads - 1e-9), 1), line.commonest(cells)
    free, by_groups, forced = total(loads), total(whole), total(np.maximum(whole, commonest))
    if forced < max(tolerance * free, free + _FEW):
        return
    examples, where = pieces.origins(line.pieces)[0], " in one step" if len(steps) > 2 else ""
    if pieces.keys is not None and forced - by_groups >= by_groups - free:
        cell = int((commonest - whole).argmax())
        own = slice(cells[cell], cells[cell + 1])
        example = examples[own][(line.keys[own] == np.bincount(line.keys[own]).argmax()).argmax()]
        cause = (
            f"unique_by({pieces.keys.name!r}): the value {_label(pieces.keys, example)} occurs {commonest[cell]:,} "
            f"times{where}, and each needs a shard of its own"
        )
        remedy = "Keep fewer examples of common values"
    else:
        assert pieces.groups is not None
        cell = int(loads.argmin())
        cause = (
            f"group_by({pieces.groups.name!r}): the value {_label(pieces.groups, examples[cells[cell]])} has only "
            f"{cells[cell + 1] - cells[cell]:,} example(s){where}, and each value needs shards of its own"
        )
        remedy = "Merge rare values, raise per_step" if where else "Merge rare values"
    warnings.warn(
        f"{cause}. So the plan takes at least {forced:,} shards where about {free:,} would do, and the difference is "
        f"filler or small batches. {remedy}, or make shards smaller.",
        stacklevel=2,
    )
