"""Seeding the global generators of `random`, NumPy and torch in a worker process, which has them to itself."""

import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_are_drawn_from = False  # by the reading or the transform, as far as this process has seen


def _states() -> tuple[Any, ...]:
    _, numbers, *rest = np.random.get_state()
    torch = sys.modules.get("torch")
    return random.getstate(), np.asarray(numbers).tobytes(), rest, torch and torch.get_rng_state().numpy().tobytes()


def seeded(key: int, work: Callable[[], T]) -> T:
    """Do `work` with the generators seeded by `key`; twice, if it is what imports torch."""
    while True:
        random.seed(key)
        np.random.seed(key & 0xFFFFFFFF)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(key)
        result = work()
        if torch or "torch" not in sys.modules:
            return result


def unless_drawn_from(work: Callable[[], T]) -> T | None:
    """The result of `work`, or None if that needs seeding.

    Seeding takes longer than reading a cheap example, so it is spared until a generator is first seen to move.
    """
    global _are_drawn_from
    if _are_drawn_from:
        return None
    before = _states()
    try:
        result = work()
    except Exception:
        if _states() == before:
            raise
    else:
        if _states() == before:
            return result
    _are_drawn_from = True
    return None
