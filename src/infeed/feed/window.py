"""Windows: sets of examples that are planned together. An epoch is a series of them.

Data that fits is one window an epoch. A stream, a mixture and a huge corpus may have many. A window is planned a
*stretch* of steps at a time, which mostly is all of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from infeed.arrays.padding import concatenate
from infeed.arrays.types import Array, Ints
from infeed.errors import naming
from infeed.feed.progress import NO_RANGES, TO_THE_END, Count, Progress, merged_ranges
from infeed.feed.ranks import RankSlice
from infeed.feed.tokens import TokenReader
from infeed.planning.pieces import Codes, Constraints, Pieces, cut
from infeed.planning.plan import Plan, Planner, Stretch
from infeed.planning.policy import FrozenShapes, Policy
from infeed.sources.mixture import example_name
from infeed.sources.source import Source

_SHARDS_AT_ONCE = 1 << 14  # whose pieces are listed together
_EXAMPLES_AT_ONCE = 1 << 14  # whose sequences are copied together


@dataclass(frozen=True, eq=False)
class WindowData:
    """The examples of a window, or of a stretch of it."""

    source: Source
    ids: Ints | None = None  # what the user calls each example, if not its index
    passes: Ints | None = None  # the pass over its source that each example is from, if that is not the epoch
    names: tuple[str, ...] = ()  # of a mixture's sources

    def name_of(self, example: int) -> str:
        return example_name(example if self.ids is None else int(self.ids[example]), self.names)

    def cut(self, policy: Policy, done: Ints = NO_RANGES) -> Pieces:
        """The pieces to plan, without the token ranges that are `done`."""
        schema = self.source.schema
        with naming(self.name_of):
            groups = _codes(self.source, schema.group_by) if schema.group_by else None
            keys = tuple(_codes(self.source, name) for name in schema.unique_by or ())
            return cut(self.source.sizes_of(None), policy, Constraints(groups, keys), done, self.source.left_out)

    def plan(self, planner: Planner, epoch: int) -> Plan:
        return Plan(planner, epoch, TokenReader(self.source, planner.settings.policy))


class HandedOut(NamedTuple):
    """What some steps of a window's plan have handed out."""

    pieces: Array  # a mask of those that are in the steps
    finished: Array  # a mask of the examples that have no other piece left
    waiting: Array  # a mask of the examples that have one. Those that are dropped are in neither.
    done: Ints  # the token ranges of the waiting examples that are out, in these steps or before the window


class PlannedSteps(NamedTuple):
    data: WindowData
    stretch: Stretch
    has_all_lanes: bool  # or else only those that were asked for


@dataclass(frozen=True, eq=False)
class Window(ABC):
    """Some examples, and the steps that they make, which count from 0."""

    start: Progress  # from which it was drawn

    @property
    @abstractmethod
    def final(self) -> bool:
        """Whether the epoch ends with it."""

    @property
    @abstractmethod
    def steps(self) -> int: ...

    @property
    @abstractmethod
    def shards(self) -> int: ...

    def shards_before(self, step: int) -> int:
        return step * self.shards // max(1, self.steps)

    @property
    @abstractmethod
    def source(self) -> Source:
        """Data that has its examples, and is the same on every rank."""

    @abstractmethod
    def planned(self, step: int, lanes: Sequence[int] | None = None) -> PlannedSteps:
        """The stretch that has this step. It may have only these `lanes`, which are shards of each step."""

    @abstractmethod
    def plan_around(self, step: int) -> tuple[WindowData, Plan]:
        """Of as many steps as are laid out at once."""

    @abstractmethod
    def step_at(self, step: int) -> tuple[Stretch, Ints | None]:
        """A stretch that has all of this step, and its `WindowData.ids`. No example is fetched."""

    @abstractmethod
    def why_empty(self) -> tuple[int, int]:
        """If it has no step: how many of its examples fit the policy, and how many were dropped as they do not."""

    @abstractmethod
    def progress_at(self, step: int) -> Progress:
        """After so many steps of the plan, with all that they have not handed out put back to be drawn again."""

    @property
    @abstractmethod
    def end(self) -> Progress:
        """After the whole plan. The next window is drawn from here."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for windows whose steps have the same parts of the same examples."""

    @abstractmethod
    def shapes(self) -> list[tuple[int, ...]]:
        """Of its shards and of those to come, as far as they are known."""

    @property
    def epoch(self) -> int:
        return self.start.epoch

    @property
    def end_step(self) -> int:
        """In the epoch."""
        return self.start.count.steps + self.steps

    @property
    def after(self) -> Count:
        """What the epoch has handed out by the end of this window."""
        return Count(self.end_step, self.start.count.shards + self.shards)

    @property
    def frozen(self) -> FrozenShapes | None:
        """The shapes that it settles for the run."""
        return None


@dataclass(frozen=True, eq=False)
class SizedWindow(Window):
    """One whose steps follow from all its sizes, so that it is planned as it is drawn."""

    data: WindowData
    done: Ints  # the token ranges of its examples that were handed out before
    pieces: Pieces
    plan: Plan | None  # None if it makes no step

    @property
    def steps(self) -> int:
        return len(self.plan or ())

    @property
    def shards(self) -> int:
        return len(self.plan.layout.firsts) if self.plan else 0

    def shards_before(self, step: int) -> int:
        return int(self.plan.layout.steps[step]) if self.plan and step else 0

    @property
    def source(self) -> Source:
        return self.data.source

    def planned(self, step: int, lanes: Sequence[int] | None = None) -> PlannedSteps:
        return PlannedSteps(self.data, self.plan_around(step)[1].stretch(step), True)

    def plan_around(self, step: int) -> tuple[WindowData, Plan]:
        assert self.plan is not None
        return self.data, self.plan

    def step_at(self, step: int) -> tuple[Stretch, Ints | None]:
        return self.planned(step).stretch, self.data.ids

    def why_empty(self) -> tuple[int, int]:
        return self.pieces.histogram.total, self.pieces.oversized.dropped

    def handed_out(self, steps: int) -> HandedOut:
        pieces, count = self.pieces, self.pieces.examples
        seen = np.zeros(len(pieces), bool)
        if self.plan:
            end = int(self.plan.drawn.steps[steps])
            for first in range(0, end, _SHARDS_AT_ONCE):
                seen[self.plan.drawn.held_by(slice(first, min(end, first + _SHARDS_AT_ONCE)))] = True
        unseen = pieces.live & ~seen
        if not (len(owners := pieces.further[:, 0]) or len(self.done)):
            return HandedOut(seen, seen, unseen, NO_RANGES)
        waiting, touched = unseen[:count].copy(), seen[:count].copy()
        waiting[owners[unseen[count:]]] = touched[owners[seen[count:]]] = touched[self.done[:, 0]] = True
        parts = np.flatnonzero(seen & np.append(waiting, waiting[owners]))
        done = np.concatenate([self.done[waiting[self.done[:, 0]]], self._ranges_of(parts)])
        return HandedOut(seen, touched & ~waiting, waiting, merged_ranges(done))

    def _ranges_of(self, parts: Ints) -> Ints:
        examples, offsets = self.pieces.origins(parts)
        if offsets is None:  # Nothing is split, so there are no parts.
            return NO_RANGES
        ends = offsets + self.pieces.sizes(parts)
        return np.column_stack(
            [examples, offsets, np.where(ends < self.data.source.sizes_of(examples), ends, TO_THE_END)]
        )


class BatchRange(NamedTuple):
    """This process's batches of a stretch of a window's plan, from `first` up to `end`."""

    window: Window
    data: WindowData
    stretch: Stretch
    part: RankSlice  # this process's, of the shards that the stretch has
    first: int
    end: int

    @property
    def ends_epoch(self) -> bool:
        return self.window.final and self.stretch.end_step == self.window.steps


Ranges: TypeAlias = Generator[BatchRange, None, None]


def _codes(source: Source, name: str) -> Codes:
    """A field of `group_by` or `unique_by`, as planning takes it."""
    if name in source.schema.fields and source.schema.fields[name].ragged:
        return _sequence_codes(source, name)
    values = source.column(name)
    if not values.dtype.hasobject:
        labels, codes = np.unique(values, return_inverse=True)
        return Codes(name, codes, labels.tolist())
    numbers: dict[object, int] = {}
    try:
        codes = np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), np.int64, len(values))
    except TypeError as error:
        raise ValueError(f"{name!r} must hold a number or text for each example, to group by it ({error}).") from None
    return Codes(name, codes, list(numbers))


def _sequence_codes(source: Source, name: str) -> Codes:
    """Equal sequences, such as the tokens of one text, share a code."""
    digests = np.empty(len(source), np.uint64)
    for first in range(0, len(source), _EXAMPLES_AT_ONCE):
        ids = np.arange(first, min(len(source), first + _EXAMPLES_AT_ONCE))
        flat, starts = concatenate(source.columns_of(ids).ragged(name))
        digests[ids] = [xxhash.xxh3_64_intdigest(flat[a:b].tobytes()) for a, b in pairwise(starts.tolist())]
    _, firsts, codes = np.unique(digests, return_index=True, return_inverse=True)
    return Codes(name, codes, [f"as in example {first}" for first in firsts.tolist()])
