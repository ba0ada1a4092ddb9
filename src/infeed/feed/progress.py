"""How far a run has got, as plain data. It passes from each window to the next, and a state is made of it.

A source is read as an endless series of *positions*: pass after pass over its examples. Progress speaks of positions
and of ranges of tokens, never of rows or pieces, so a run can go on from it under any other settings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from infeed.arrays.id_sets import IdSet
from infeed.arrays.types import Array, Ints
from infeed.planning.policy import FrozenShapes
from infeed.planning.sizes import MAX_SIZE
from infeed.store.table import Field

# Token ranges are int64 `[m, 3]`: an example, and the start and end of a range of it. They are sorted and disjoint.
NO_RANGES = np.zeros((0, 3), np.int64)
TO_THE_END = MAX_SIZE  # the end of a range that takes in an example's last token, whatever its size
NO_POSITIONS = np.zeros(0, np.int64)


def merged_ranges(ranges: Ints) -> Ints:
    """Sort token ranges, and join those that touch."""
    if not len(ranges):
        return NO_RANGES
    ranges = ranges[np.lexsort((ranges[:, 1], ranges[:, 0]))]
    firsts = np.flatnonzero(np.append(True, (ranges[1:, 0] != ranges[:-1, 0]) | (ranges[1:, 1] > ranges[:-1, 2])))
    return np.column_stack([ranges[firsts, :2], np.maximum.reduceat(ranges[:, 2], firsts)])


def ranges_without(ranges: Ints, gone: IdSet) -> Ints:
    """Those of the other examples, whose ids close up."""
    ranges = ranges[~gone.has(ranges[:, 0])]
    return np.column_stack([gone.others_before(ranges[:, 0]), ranges[:, 1:]])


def mask_before(end: int, positions: Ints) -> Array:
    """For each position from the first of these ascending ones up to `end`, whether it is one of them."""
    mask = np.zeros(end - positions[0] if len(positions) else 0, bool)
    mask[positions - end] = True
    return mask


def positions_before(end: int, mask: Array) -> Ints:
    """The inverse of `mask_before`."""
    return np.flatnonzero(mask) + (end - len(mask))


class Count(NamedTuple):
    steps: int = 0
    shards: int = 0  # since the epoch was last planned anew


class Losses(NamedTuple):
    """Examples lost to `oversize` and `remainder`."""

    dropped: int = 0
    truncated: int = 0


class Consumed(NamedTuple):
    """What has been handed out of one source."""

    examples: int = 0
    tokens: int = 0


class Carried(NamedTuple):
    """The examples of a source that filled no step of a window. They go first in the next."""

    positions: Ints = NO_POSITIONS
    waited: Ints = NO_POSITIONS  # how many windows each has been left out of
    lanes: Ints = NO_POSITIONS  # in the order in which their blocks were shuffled; empty if there are no lanes


DENSITY_ROWS = 1024


class Deal(NamedTuple):
    """What a window that goes by totals takes of one source, and how: see `mixing/dealing.py`."""

    start: int  # the cell of its line
    end: int
    rows: int
    # The sources are halved until this one is left. At each fork: the rows of both halves, those of the first, and
    # whether it is in the second.
    path: Sequence[tuple[int, int, bool]]
    all_rows: int  # of the window
    lanes: int
    shard_rows: int
    length: int  # These three are as for `Pack`.
    multiple: int
    places: int
    round_steps: int
    density: int  # the cells of the line in `DENSITY_ROWS` rows
    least_rows: int  # of a parcel, which lanes with fewer share
    parcel_rows: int


class Mark(NamedTuple):
    """Where a run that goes by totals is on a source's line: see `mixing/line.py`."""

    cell: int
    charge: int
    counted: float = 0.0  # the tokens that the clock has counted for what was handed out of the line
    deal: Deal | None = None  # of a window from that cell on
    steps: int = 0  # of it, that have been handed out


@dataclass(frozen=True, eq=False)
class Bookmark:
    """Where a run is in one source.

    The *backlog* are examples that a window had drawn and not handed out when a state was taken. A run that resumes
    under other settings draws them again, as their turn comes, before any new example.

    With a `mark`, it is at position 0, and that says how far beyond the run is.
    """

    next: int = 0  # the first position that was never drawn
    backlog: Array = field(default_factory=lambda: np.zeros(0, bool))  # a mask of the last positions before `next`
    carried: Carried = field(default_factory=Carried)
    done: Ints = field(default_factory=lambda: NO_RANGES)  # what was handed out of examples to come, by position
    owed: float = 0.0  # the tokens or examples by which the source is behind its share of a mixture
    consumed: Consumed = field(default_factory=Consumed)
    mark: Mark | None = None

    @cached_property
    def backlog_positions(self) -> Ints:
        return positions_before(self.next, self.backlog)

    @property
    def waiting(self) -> Ints:
        """The positions before `next` that are still to come, in no order."""
        return np.concatenate([self.carried.positions, self.backlog_positions])

    def coming(self, first: int, end: int) -> Ints:
        """The positions that are to be drawn, from number `first` up to `end`."""
        backlog = self.backlog_positions
        fresh = np.arange(max(first, len(backlog)), end) + (self.next - len(backlog))
        return np.concatenate([backlog[first:end], fresh])

    def after_drawing(self, count: int) -> Self:
        backlog = self.backlog_positions
        end = self.next + max(0, count - len(backlog))
        return replace(self, next=end, backlog=mask_before(end, backlog[count:]))


class StreamMark(NamedTuple):
    """A point from which a stream can be read."""

    position: int = 0
    turn: int = 0  # the pass over the stream that this lies in
    offset: int = 0  # how many examples of that pass come before it
    state: Any = None  # what the iterable's own `state_dict` gave there, if it has one that is JSON


class StreamProfile(NamedTuple):
    """What the first examples of a stream showed, which stands for all of it."""

    fields: dict[str, Field]
    examples: int
    totals: list[int]  # of their sizes, for each dimension
    largest: list[int]


class Witness(Protocol):
    """A run of a stream's examples, by which the stream is known when it is read again."""

    @property
    def span(self) -> tuple[int, int]:
        """Its first position, and where it ends."""

    @property
    def fingerprints(self) -> tuple[str, str]:
        """As `Source.fingerprint` and `Source.input_fingerprint`."""


class StreamProgress(NamedTuple):
    """What it takes to read the examples of a stream that are still to come."""

    mark: StreamMark = StreamMark()  # at or before the first of them
    profile: StreamProfile | None = None
    witnesses: Sequence[Witness] = ()


@dataclass(frozen=True, eq=False)
class Progress:
    """The windows that follow are a function of this, the data and the Loader's settings.

    Data that is not a mixture has one bookmark, under the name "", and its positions count from 0 in each epoch.
    """

    epoch: int = 0
    count: Count = field(default_factory=Count)  # handed out in this epoch
    bookmarks: Mapping[str, Bookmark] = field(default_factory=dict)  # also of sources that have left a mixture
    streams: Mapping[str, StreamProgress] = field(default_factory=dict)
    clock: float = 0.0  # the tokens or examples of a mixture that the run has drawn
    epoch_start: float | None = None  # what the clock was then. None until something is drawn in the epoch.
    skip: int = 0  # how many ends of epochs a mixture's bookmarks have yet to be moved past, after `set_epoch`
    shapes: FrozenShapes | None = None  # which the first window settles for all
    losses: Losses = field(default_factory=Losses)

    @property
    def has_begun(self) -> bool:
        """Whether this is anywhere but at the start of the epoch."""
        return self.epoch_start is not None and not self.skip

    def bookmark(self, name: str) -> Bookmark:
        return self.bookmarks.get(name) or Bookmark()
