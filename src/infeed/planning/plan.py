"""Plans: which piece of which example goes where, from sizes alone."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar, overload

import numpy as np
import xxhash

from infeed.arrays.types import Ints
from infeed.planning.constraints import Constraints
from infeed.planning.fitting import fit_for
from infeed.planning.histogram import Histogram, classify
from infeed.planning.lanes import ExampleOrigins
from infeed.planning.layout import EpochRandom, Layout, check_cells
from infeed.planning.occupied import occupied, without_last_step
from infeed.planning.pack.policy import Pack
from infeed.planning.pieces import Pieces, cut
from infeed.planning.policy import UNFIT, Fit, FrozenShapes, Policy, Remainder, Tail
from infeed.planning.report import Report, make_report
from infeed.planning.sizes import MAX_SIZE, as_sizes, bounded
from infeed.planning.windows.lanes import LanesFit
from infeed.planning.windows.rows import RowsFit

T = TypeVar("T")

MAX_SHARDS = 1 << 20


class EmptyPlan(ValueError):
    """There is not one step to take."""


@dataclass(frozen=True, eq=False)
class Shard:
    """What one device takes in one forward pass."""

    shape: tuple[int, ...]  # (rows, *lengths)
    ids: Ints  # [rows, segments]; -1 is filler
    sizes: Ints  # [rows, segments, k]: how much of each example is taken
    offsets: Ints  # [rows, segments, k]: from where


class _OnDemand(Sequence[T]):
    def _make(self, index: int) -> T:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self._make(i) for i in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{index} is out of range for a {type(self).__name__.lower()} of length {len(self)}.")
        return self._make(int(index) % len(self))


class Step(_OnDemand[Shard]):
    """The shards of one optimiser step."""

    def __init__(self, layout: Layout, shards: range) -> None:
        self.layout, self._shards = layout, shards

    def __len__(self) -> int:
        return len(self._shards)

    def _make(self, index: int) -> Shard:
        placed = self.layout.take(np.array([self._shards[index]]))
        shape = tuple(placed.shapes[0].tolist())
        ids = np.full((shape[0], placed.segments), -1, np.int64)
        sizes, offsets = np.zeros((2, *ids.shape, len(shape) - 1), np.int64)
        where = placed.rows, 0 if placed.slots is None else placed.slots
        ids[where], sizes[where] = placed.ids, placed.sizes
        if placed.offsets is not None:
            offsets[where] = placed.offsets
        elif (uncut := self.layout.pieces.uncut) is not None:
            offsets[where] = uncut[placed.ids] - placed.sizes
        return Shard(shape, ids, sizes, offsets)


class Plan(_OnDemand[Step]):
    """One epoch, as a sequence of steps. Made by `infeed.plan`."""

    def __init__(self, planner: "Planner", epoch: int) -> None:
        self._planner, self._epoch, self.layout = planner, epoch, planner.deal(epoch)
        self.settings = planner.settings

    def __len__(self) -> int:
        return len(self.layout.steps) - 1

    def _make(self, index: int) -> Step:
        return Step(self.layout, range(*self.layout.steps[index : index + 2]))

    def __repr__(self) -> str:
        return f"<Plan of {len(self):,} steps of {self.settings.shards} shard(s): {self.settings.policy}>"

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The distinct `(rows, *lengths)` of the shards, shortest first."""
        distinct = classify(np.roll(self.layout.used_shapes(), -1, axis=1))[0].sizes
        return tuple(map(tuple, np.roll(distinct, 1, axis=1).tolist()))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of where every piece goes. Equal plans have equal fingerprints, in any process."""
        layout, pieces = self.layout, self.layout.pieces
        hasher = xxhash.xxh3_128(f"{self.settings.shards}/{layout.segments}".encode())
        parts = layout.order, layout.firsts, layout.ends, layout.used_shapes(), layout.row_starts
        steps = None if self.settings.per_step is None else np.append(layout.steps, layout.shapes)
        for part in (*parts, pieces.kinds, pieces.histogram.sizes, pieces.further, steps, pieces.uncut):
            if part is not None:
                hasher.update(str(part.shape).encode() + np.ascontiguousarray(part).data)
        return str(hasher.hexdigest())

    def report(self) -> Report:
        """Count the padding, the filler and the losses. This takes about as long as making the plan."""
        following = self._planner.deal(self._epoch + 1)
        return make_report(self.layout, following, self.settings.policy, self.settings.shards, self.shapes)


@dataclass(frozen=True)
class Settings:
    """The arguments of `plan` that hold for every epoch."""

    policy: Policy
    shards: int
    seed: int
    shuffle: bool
    remainder: Remainder
    filler: bool = True  # whether a shard may hold nothing else
    per_step: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            raise TypeError(f"policy must be Fixed(...), Dynamic(...), Buckets(...) or Pack(...); got {self.policy!r}.")
        if self.remainder not in ("pad", "drop"):
            raise ValueError(f'remainder must be "pad" or "drop", got {self.remainder!r}.')
        object.__setattr__(self, "seed", bounded("seed", self.seed, least=None))
        object.__setattr__(self, "shards", bounded("shards", self.shards))
        if self.shards > MAX_SHARDS:
            raise ValueError(f"shards={self.shards} is more than the limit of {MAX_SHARDS:,}.")
        if self.per_step is not None:
            object.__setattr__(self, "per_step", bounded("per_step", self.per_step, most=MAX_SIZE))


def frozen_shapes(pieces: Pieces, settings: Settings, largest: Ints | None = None) -> FrozenShapes:
    """Shapes for all the windows of a run, from its first. One is kept for the `largest` sizes that may come."""
    policy, sample = settings.policy, pieces.histogram
    if largest is not None and ((clipped := policy.clip(largest[None])) != UNFIT).all():
        sizes = np.vstack([sample.sizes, clipped])
        sample = Histogram(sizes, np.append(sample.counts, 1)).merged(sizes)[0]
    held = policy.held_for(sample, settings.shards, settings.per_step)
    if largest is not None and policy.packs and held and sample.sizes.shape[1] == 1:
        smallest = np.diff(np.minimum(np.append(0, np.cumsum(sample.counts)), 1 + sample.total // 10))
        mean = max(1, int(smallest @ sample.sizes[:, 0]) // int(smallest.sum()))
        held["max_segments"] = max(held["max_segments"], policy.known_shapes[0][1] // mean)
    return held


class Planner:
    """Everything that the plans of all epochs share, for some pieces: all the data, or a window of it."""

    def __init__(
        self,
        pieces: Pieces,
        settings: Settings,
        shapes: FrozenShapes | None = None,
        tail: Tail | None = None,
        origins: ExampleOrigins | None = None,
    ) -> None:
        policy, tail = replace(settings.policy, **shapes or {}), tail or settings.remainder
        if not pieces.histogram.total:
            raise EmptyPlan(
                f"All {pieces.examples:,} examples are too large for {policy.limits()} and were dropped, so the "
                'plan would be empty. Raise the limit, or pass oversize="truncate" or "split".'
            )
        is_free = not settings.per_step and pieces.groups is None and pieces.keys is None
        if tail == "flush":
            tail = "carry" if origins and is_free and policy.packs else "pad"
        self.settings, self.pieces, self.tail = settings, pieces, tail
        self.fit: Fit
        if origins and is_free and isinstance(policy, Pack):
            self.fit = RowsFit(policy, origins, settings.shards, tail)
        elif origins and is_free and origins.lanes is not None:
            self.fit = LanesFit(policy, origins.lanes, settings.shards, tail)
        else:
            self.fit = policy.fitted_by(partial(fit_for, pieces, settings, tail))

    @classmethod
    def create(cls, sizes: Any, settings: Settings, constraints: Constraints | None = None) -> Self:
        if not len(sizes := as_sizes(sizes)):
            raise EmptyPlan("There are no examples, so the plan would be empty.")
        return cls(cut(sizes, settings.policy, constraints), settings)

    @classmethod
    def fitting(cls, pieces: Pieces, settings: Settings, policy: Policy, tail: Tail) -> Self:
        return cls(pieces, replace(settings, policy=policy), None, tail)

    def frozen_shapes(self) -> FrozenShapes:
        """What gives some of these pieces the shapes of this plan."""
        return self.fit.held()

    def deal(self, epoch: int) -> Layout:
        settings = self.settings
        layout = self.fit.deal(self.pieces, EpochRandom(settings.seed, epoch, settings.shuffle))
        if settings.per_step is None:
            layout = replace(layout, steps=np.arange(0, len(layout.firsts) + 1, settings.shards))
        if not settings.filler and self.tail == "carry" and settings.shards > 1:
            layout = without_last_step(layout)
        if not len(layout.firsts):
            raise EmptyPlan(
                f'{self.pieces.histogram.total:,} examples do not fill one step, and remainder="drop" would lose '
                'them all, leaving the plan empty. Use remainder="pad", fewer shards or smaller batches.'
            )
        if not settings.filler:
            spans, width = (layout.steps, settings.shards) if settings.per_step else (layout.steps[[0, -1]], 1)
            layout = occupied(layout, spans, width)
        shapes = layout.used_shapes()
        check_cells(int((shapes[:, 0].astype(np.int64) * shapes[:, 1:].max(axis=1)).max()), "A batch")
        return layout


def plan(
    sizes: Any,
    policy: Policy,
    *,
    shards: int = 1,
    seed: int = 0,
    epoch: int = 0,
    shuffle: bool = True,
    remainder: Remainder = "pad",
    per_step: int | None = None,
) -> Plan:
    """Decide which example goes where. A pure function: no data is read and no global state is touched.

    Args:
        sizes: The size of each example, `[n]`, or `[n, k]` for several dimensions.
        policy: `Fixed`, `Dynamic`, `Buckets` or `Pack`.
        shards: Shards in a step.
        seed: With `epoch`, decides the shuffle. The number of steps depends on neither.
        shuffle: If False, the plan is the same for every seed and epoch.
        remainder: `"pad"` completes the last steps with filler; `"drop"` loses less than one step instead.
        per_step: Each step is this many random examples, whatever the policy, in as few rounds of `shards` as fit.
    """
    epoch = bounded("epoch", epoch, least=0)
    return Plan(Planner.create(sizes, Settings(policy, shards, seed, shuffle, remainder, per_step=per_step)), epoch)
