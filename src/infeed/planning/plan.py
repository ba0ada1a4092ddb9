"""Plans: which piece of which example goes where, from sizes alone."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, TypeVar, overload

import numpy as np
import xxhash

from infeed.arrays.types import Array, Ints, whole
from infeed.planning.histogram import classify
from infeed.planning.layout import Chance, Layout, check_cells
from infeed.planning.pieces import Pieces, cut
from infeed.planning.policy import Fit, Policy
from infeed.planning.report import Report, make_report
from infeed.planning.sizes import as_sizes

Remainder: TypeAlias = Literal["pad", "drop"]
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
        self._layout, self._shards = layout, shards

    def __len__(self) -> int:
        return len(self._shards)

    def _make(self, index: int) -> Shard:
        placed = self._layout.take(np.array([self._shards[index]]))
        shape = tuple(placed.shapes[0].tolist())
        ids = np.full((shape[0], placed.segments), -1, np.int64)
        sizes, offsets = np.zeros((2, *ids.shape, len(shape) - 1), np.int64)
        where = placed.rows, 0 if placed.slots is None else placed.slots
        ids[where], sizes[where] = placed.ids, placed.sizes
        if placed.offsets is not None:
            offsets[where] = placed.offsets
        return Shard(shape, ids, sizes, offsets)


class Plan(_OnDemand[Step]):
    """One epoch, as a sequence of steps. Made by `infeed.plan`."""

    def __init__(self, planner: "Planner", epoch: int) -> None:
        self._planner, self._epoch, self._layout = planner, epoch, planner.deal(epoch)

    def __len__(self) -> int:
        return len(self._layout.firsts) // self._planner.shards

    def _make(self, index: int) -> Step:
        return Step(self._layout, range(index * self._planner.shards, (index + 1) * self._planner.shards))

    def __repr__(self) -> str:
        return f"<Plan of {len(self):,} steps of {self._planner.shards} shard(s): {self._planner.policy}>"

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The distinct `(rows, *lengths)` of the shards, shortest first."""
        distinct = classify(np.roll(self._layout.used_shapes(), -1, axis=1))[0].sizes
        return tuple(map(tuple, np.roll(distinct, 1, axis=1).tolist()))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of where every piece goes. Equal plans have equal fingerprints, in any process."""
        layout, pieces = self._layout, self._layout.pieces
        hasher = xxhash.xxh3_128(f"{self._planner.shards}/{layout.segments}".encode())
        parts = layout.order, layout.firsts, layout.ends, layout.used_shapes(), layout.row_starts
        for part in (*parts, pieces.kinds, pieces.histogram.sizes, pieces.further):
            if part is not None:
                hasher.update(str(part.shape).encode() + np.ascontiguousarray(part).data)
        return str(hasher.hexdigest())

    def report(self) -> Report:
        """Count the padding, the filler and the losses. This takes about as long as making the plan."""
        planner = self._planner
        return make_report(self._layout, planner.deal(self._epoch + 1), planner.policy, planner.shards, self.shapes)


@dataclass(frozen=True)
class Planner:
    """Everything that the plans of all epochs share."""

    policy: Policy
    pieces: Pieces
    fit: Fit
    shards: int
    seed: int
    shuffle: bool
    drop: bool

    @classmethod
    def create(cls, sizes: Any, policy: Policy, shards: int, seed: int, shuffle: bool, remainder: Remainder) -> Self:
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be Fixed(...), Dynamic(...), Buckets(...) or Pack(...); got {policy!r}.")
        if remainder not in ("pad", "drop"):
            raise ValueError(f'remainder must be "pad" or "drop", got {remainder!r}.')
        shards, seed, sizes = whole("shards", shards), whole("seed", seed, least=None), as_sizes(sizes)
        if shards > MAX_SHARDS:
            raise ValueError(f"shards={shards} is more than the limit of {MAX_SHARDS:,}.")
        if not len(sizes):
            raise EmptyPlan("There are no examples, so the plan would be empty.")
        pieces, drop = cut(sizes, policy), remainder == "drop"
        if not pieces.histogram.total:
            raise EmptyPlan(
                f"All {len(sizes):,} examples are too large for {policy._limits()} and were dropped, so the plan "
                'would be empty. Raise the limit, or pass oversize="truncate" or "split".'
            )
        return cls(policy, pieces, policy._fit(pieces.histogram, shards, drop), shards, seed, bool(shuffle), drop)

    def without(self, gone: Array) -> Self:
        """A planner for the pieces that the mask `gone` does not mark, in the shapes of this one."""
        pieces = self.pieces.without(gone)
        if not pieces.histogram.total:
            raise EmptyPlan("No example is left.")
        return replace(self, pieces=pieces, fit=self.fit.held()._fit(pieces.histogram, self.shards, self.drop))

    def deal(self, epoch: int) -> Layout:
        layout = self.fit.deal(self.pieces, Chance(self.seed, epoch, self.shuffle))
        if not len(layout.firsts):
            raise EmptyPlan(
                f'{self.pieces.histogram.total:,} examples do not fill one step, and remainder="drop" would lose '
                'them all, leaving the plan empty. Use remainder="pad", fewer shards or smaller batches.'
            )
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
) -> Plan:
    """Decide which example goes where. A pure function: no data is read and no global state is touched.

    Args:
        sizes: The size of each example, `[n]`, or `[n, k]` for several dimensions.
        policy: `Fixed`, `Dynamic`, `Buckets` or `Pack`.
        shards: Shards in a step.
        seed: With `epoch`, decides the shuffle. The number of steps depends on neither.
        shuffle: If False, the plan is the same for every seed and epoch.
        remainder: `"pad"` completes the last steps with filler; `"drop"` loses less than one step instead.
    """
    epoch = whole("epoch", epoch, least=0)
    return Plan(Planner.create(sizes, policy, shards, seed, shuffle, remainder), epoch)
