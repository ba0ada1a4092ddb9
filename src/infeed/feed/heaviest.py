"""The batches that need the most memory, and the largest budget whose worst a step survives."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, whole
from infeed.collate.bundle import PADDING_SEGMENT
from infeed.planning.layout import Layout
from infeed.planning.policy import Policy

_OUT_OF_MEMORY = ("out of memory", "resource_exhausted", "can't allocate memory", "cublas_status_alloc_failed")


def heaviest_shards(layout: Layout, policy: Policy) -> list[int]:
    """Those with the most cells, the most rows or pieces, the longest piece and the most pairs of tokens that attend.

    Of packed ones also that with the most segments, which its padding adds to. Cells break the ties.
    """
    counts, shapes = layout.ends - layout.firsts, layout.shapes.astype(np.int64)
    sizes, firsts = layout.pieces.sizes(layout.held_by(slice(None))), starts_of(counts)[:-1]

    def by_shard(join: np.ufunc, values: Array) -> Array:
        return np.asarray(join.reduceat(np.append(values, 0), firsts) * (counts > 0))

    costs = policy.costs(sizes)
    if layout.row_starts is None:
        cells = layout.costs(policy.costs)
        keys = [cells, shapes[:, 0], cells * policy.costs(shapes[:, 1:])]
    else:  # All have one shape, but attention goes by what is in them.
        padding = shapes[:, 0] * shapes[:, 1] - by_shard(np.add, sizes[:, 0].astype(np.int64))
        keys = [by_shard(np.add, costs), counts, by_shard(np.add, costs**2), counts + padding / PADDING_SEGMENT]
    keys.append(by_shard(np.maximum, costs))
    return list(dict.fromkeys(int(np.lexsort((counts, keys[0], key))[-1]) for key in keys))


def _survives(step: Callable[[Any], object], loader: Any) -> bool:
    try:
        with loader:
            for batch in loader.heaviest():
                step(batch)
        return True
    except Exception as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
            raise
    gc.collect()  # The failed step's tensors were held by its traceback.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return False


def largest_budget(
    step: Callable[[Any], object], make_loader: Callable[[int], Any], least: int, most: int, *, multiple_of: int = 1
) -> int:
    """The largest budget for which `step` survives the heaviest batches of `make_loader(budget)`.

    Budgets double from `least` until memory runs out or `most` is reached, and are then bisected.

    Args:
        step: Does with a batch what training does. Any error but running out of memory is raised. It must use no
            collective, since one rank may fail where another does not.
        make_loader: As `lambda budget: Loader(data, Dynamic(budget))`. The number may as well be rows of `Pack`.
        multiple_of: Only multiples of this are tried.
    """
    unit = whole("multiple_of", multiple_of)
    fits, top = -(-whole("least", least) // unit), whole("most", most, least) // unit
    if fits > top:
        raise ValueError(f"No multiple of {unit} lies between least={least} and most={most}.")
    if not _survives(step, make_loader(fits * unit)):
        raise MemoryError(
            f"The step runs out of memory even at {fits * unit:,}. Cut the longest examples, or lower least."
        )
    fails = top + 1
    while fails - fits > 1:
        tried = min(2 * fits, top) if fails > top else (fits + fails) // 2
        fits, fails = (tried, fails) if _survives(step, make_loader(tried * unit)) else (fits, tried)
    return fits * unit
