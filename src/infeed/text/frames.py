"""Putting special tokens around the ids of texts."""

from typing import NamedTuple

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.text.tokenizer import Runs


def joined(*parts: Runs) -> Runs:
    """Each example's parts, one after another."""
    runs = [run for run in parts if len(run[0])] or [parts[0]]
    if len(runs) == 1:
        return runs[0]
    starts = np.sum([run[1] for run in runs], axis=0)
    values, at = np.empty(starts[-1], np.int32), starts[:-1]
    for ids, offsets in runs:
        values[ranges(at, np.diff(offsets))] = ids
        at = at + np.diff(offsets)
    return values, starts


def _endings(ids: list[int], counts: Ints) -> Runs:
    """For each example, the last so many of `ids`."""
    return np.array(ids, np.int32)[ranges(len(ids) - counts, counts)], starts_of(counts)


def _has(runs: Runs, ids: list[int], at_end: bool) -> Array:
    """Whether each example starts, or ends, with `ids`."""
    values, starts = runs
    found = np.diff(starts) >= len(ids)
    first = (starts[1:] - len(ids) if at_end else starts[:-1])[found]
    found[found] = (values[first[:, None] + np.arange(len(ids))] == ids).all(axis=1)
    return found


class Framed(NamedTuple):
    runs: Runs
    opened: Ints  # how many tokens were put before each example


class Frame(NamedTuple):
    before: list[int]
    after: list[int]

    def around(self, runs: Runs, ended: list[int]) -> Framed:
        """Add those that an example does not have. The examples `ended` have the last, and then white space."""
        count = len(runs[1]) - 1
        opened, closed = np.full(count, len(self.before)), np.full(count, len(self.after))
        if not (self.before or self.after):
            return Framed(runs, opened)
        if self.before:
            opened[_has(runs, self.before[:1], at_end=False)] = 0
        for size in range(1, len(self.after) + 1):
            closed[_has(runs, self.after[:size], at_end=True)] = len(self.after) - size
        closed[ended] = 0
        return Framed(joined(_endings(self.before, opened), runs, _endings(self.after, closed)), opened)
