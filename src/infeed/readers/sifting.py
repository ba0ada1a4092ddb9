"""Finding the bad records among many, by the errors that they would raise. No check needs to know of skipping."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import BadExample, Place
from infeed.readers.findings import Findings

T = TypeVar("T")

_PARTS = 8


def sift(attempt: Callable[[Ints], T], count: int, place: Place, skipped: Findings | None) -> tuple[Ints, T | None]:
    """Those of `count` rows that are sound, and `attempt` of them, or None if there are none.

    A row is bad, and goes into `skipped`, if on its own it raises a `BadExample`. Any other error is no fault of a
    record, and is raised, as is every error without `skipped`.
    """
    kept = np.ones(count, bool)

    def tried(rows: Ints) -> list[T]:
        try:
            return [attempt(rows)]
        except ValueError as error:
            if skipped is None:
                raise
            if len(rows) == 1 and isinstance(error, BadExample):
                kept[rows] = False
                skipped.skip(place(int(rows[0])), error.explanation, error.kind)
                return []
            if len(rows) == 1:
                if not (message := str(error)).startswith(where := place(int(rows[0]))):
                    raise
                kept[rows] = False
                skipped.skip(where, message.removeprefix(where).lstrip(":, "))
                return []
        for part in np.array_split(rows, min(_PARTS, len(rows))):
            tried(part)
        return []

    if found := tried(np.arange(count)):
        return np.arange(count), found[0]
    rows = np.flatnonzero(kept)
    return rows, attempt(rows) if len(rows) else None
