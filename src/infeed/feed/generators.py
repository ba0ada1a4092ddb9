"""Seeding the global generators of `random`, NumPy and torch in a worker process, which has them to itself."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_reading_draws: bool | None = None  # whether reading or transforming has moved a generator; None until it has run


def _seed(key: int) -> None:
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)


def _states() -> tuple[Any, ...]:
    _, numbers, *rest = np.random.get_state()
    torch = sys.modules.get("torch")
    return random.getstate(), np.asarray(numbers).tobytes(), rest, torch and torch.get_rng_state().numpy().tobytes()


def seeded(key: int, work: Callable[[], T]) -> T:
    """Do `work` with the generators seeded by `key`; twice, if it is what imports torch."""
    while True:
        had_torch = "torch" in sys.modules
        _seed(key)
        result = work()
        if had_torch or "torch" not in sys.modules:
            return result


def each_seeded(
    count: int, key: Callable[[int], int], read_all: Callable[[], list[T]], read_one: Callable[[int], T]
) -> list[T]:
    """What `read_one(at)` gives for each `at` below `count`, with the generators seeded by `key(at)`.

    Seeding takes as long as all the other work on a cheap example. So once a batch has been read without a draw, later
    ones go through `read_all` unseeded, which gives the same results unless a generator moves. If one does, that batch
    is read again, and every example after it is seeded.
    """
    global _reading_draws
    if _reading_draws is False:
        before = _states()
        try:
            results = read_all()
        except Exception:
            if _states() == before:
                raise
        else:
            if _states() == before:
                return results
        _reading_draws = True
    results = []
    for at in range(count):
        results.append(seeded(key(at), partial(read_one, at)))
        if not _reading_draws:
            after = _states()
            _seed(key(at))
            _reading_draws = _states() != after
    return results
