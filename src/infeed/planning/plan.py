"""Plans: which piece of which example goes where, from sizes alone."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar, overload

import numpy as np
import xxhash

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.types import Ints
from infeed.errors import BadExample, example_number
from infeed.planning.balance import balanced_in_lanes
from infeed.planning.filler import TooFewExamples, crowded, too_few, without_empty_shards, without_last_steps
from infeed.planning.lanes import ExampleOrigins, LanesFit, takes_any_rows
from infeed.planning.layout import EpochRandom, Layout, check_cells, joined_steps
from infeed.planning.partition import ConstrainedFit, StepsFit, warn_of_strain
from infeed.planning.pieces import Constraints, Pieces, cut
from infeed.planning.policy import Fit, FrozenShapes, Policy, ReadTokens, Remainder, Tail
from infeed.planning.report import Report, make_report
from infeed.planning.sizes import MAX_SIZE, UNFIT, Histogram, as_sizes, bounded, classify

T = TypeVar("T")

MAX_SHARDS = 1 << 20


class EmptyPlan(ValueError):
    """There is not one step to take."""

    @classmethod
    def of(cls, fitting: int = 0, dropped: int = 0, limits: str = "the policy") -> Self:
        """Say why, given how many examples fit the `limits` and how many were dropped for them."""
        if fitting:
            others = f" Another {dropped:,} are too large for {limits}, and were dropped." if dropped else ""
            return cls(
                f'{fitting:,} examples do not fill one step, and remainder="drop" would lose them all, leaving the '
                f'plan empty.{others} Use remainder="pad", fewer shards or smaller batches.'
            )
        if dropped:
            return cls(
                f"All {dropped:,} examples are too large for {limits} and were dropped, so the plan would be empty. "
                'Raise the limit, or pass oversize="truncate" or "split".'
            )
        return cls("There are no examples, so the plan would be empty.")


@dataclass(frozen=True, eq=False)
class Shard:
    """What one device takes in one forward pass."""

    shape: tuple[int, ...]  # (rows, *lengths)
    ids: Ints  # [rows, segments]; -1 is filler
    sizes: Ints  # [rows, segments, k]: how much of each example is taken
    offsets: Ints  # [rows, segments, k]: from where


class LazySequence(Sequence[T]):
    def _make(self, index: int) -> T:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self._at(i) for i in range(len(self))[index]]
        return self._at(operator.index(index))

    def _at(self, index: int) -> T:
        if not -len(self) <= index < len(self):
            raise IndexError(f"{index} is out of range for a {type(self).__name__.lower()} of length {len(self)}.")
        return self._make(index % len(self))


class Step(LazySequence[Shard]):
    """The shards of one optimiser step."""

    def __init__(self, stretch: "Stretch", step: int, ids: Ints | None = None) -> None:
        """`ids` are what the user calls the examples of the stretch, if not their indices."""
        self.layout, self._ids = stretch.layout, ids
        self._shards = range(stretch.first_shard(step), stretch.first_shard(step + 1))

    def __len__(self) -> int:
        return len(self._shards)

    def _make(self, index: int) -> Shard:
        placed = self.layout.take(np.array([self._shards[index]]))
        shape = tuple(placed.shapes[0].tolist())
        ids = np.full((shape[0], placed.segments), -1, np.int64)
        sizes, offsets = np.zeros((2, *ids.shape, len(shape) - 1), np.int64)
        where = placed.rows, 0 if placed.slots is None else placed.slots
        ids[where], sizes[where] = placed.ids if self._ids is None else self._ids[placed.ids], placed.sizes
        if placed.offsets is not None:
            offsets[where] = placed.offsets
        elif (uncut := self.layout.pieces.uncut) is not None:
            offsets[where] = uncut[placed.ids] - placed.sizes
        return Shard(shape, ids, sizes, offsets)


class Stretch(NamedTuple):
    """Consecutive steps of a plan, whose shards are settled together."""

    layout: Layout
    first_step: int

    @property
    def end_step(self) -> int:
        return self.first_step + len(self.layout.steps) - 1

    def first_shard(self, step: int) -> int:
        """Where a step of the plan starts in `layout`."""
        return int(self.layout.steps[step - self.first_step])


class GivenLayout(NamedTuple):
    """Stands in for a `Planner`, for steps that were laid out in another way."""

    layout: Layout
    settings: "Settings"

    def deal(self, epoch: int) -> Layout:
        return self.layout


class Plan(LazySequence[Step]):
    """One epoch, as a sequence of steps. Made by `infeed.plan`.

    Which pieces make each step is settled at once, in `drawn`, and so are their shards unless the policy reads tokens.
    Then a step is divided into shards when something first asks for it, and `layout` asks for all.
    """

    def __init__(self, planner: "Planner | GivenLayout", epoch: int, read_tokens: ReadTokens | None = None) -> None:
        self._planner, self._epoch, self.drawn = planner, epoch, planner.deal(epoch)
        self.settings = planner.settings
        self._read_tokens = read_tokens if self.settings.policy.distinct_budget else None
        self._divided: dict[int, Layout] = {}

    def __len__(self) -> int:
        return len(self.drawn.steps) - 1

    def stretch(self, step: int) -> Stretch:
        """The one that has this step: the whole plan, or under a policy that reads tokens the step alone."""
        if self._read_tokens is None:
            return Stretch(self.drawn, 0)
        if step not in self._divided:
            pieces, own = self.drawn.pieces, self.drawn.held_by(slice(*self.drawn.steps[step : step + 2]))
            tokens, bounds = self._read_tokens(pieces, own)
            self._divided[step] = self.settings.policy.divided(pieces, own, tokens, bounds, self.settings.shards)
        return Stretch(self._divided[step], step)

    @cached_property
    def layout(self) -> Layout:
        if self._read_tokens is None:
            return self.drawn
        return joined_steps([self.stretch(step).layout for step in range(len(self))])

    def _make(self, index: int) -> Step:
        return Step(self.stretch(index), index)

    def __repr__(self) -> str:
        return f"<Plan of {len(self):,} steps of {self.settings.shards} shard(s): {self.settings.policy}>"

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The distinct `(rows, *lengths)` of the shards, shortest first."""
        distinct = classify(np.roll(self.layout.used_shapes(), -1, axis=1))[0].sizes
        return tuple(map(tuple, np.roll(distinct, 1, axis=1).tolist()))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of where every piece goes. Equal plans have equal fingerprints, in any process.

        If the policy reads tokens, it covers the pieces of every step and the shards of the first.
        """
        layout, pieces = self.drawn, self.drawn.pieces
        rounding = f"/{layout.multiple}" * (layout.multiple > 1)
        hasher = xxhash.xxh3_128(f"{self.settings.shards}/{layout.segments}{rounding}".encode())
        parts = [layout.order, layout.firsts, layout.ends, layout.used_shapes(), layout.row_starts]
        steps = None if self.settings.per_step is None else np.append(layout.steps, layout.shapes)
        parts += pieces.size_classes, pieces.histogram.sizes, pieces.further, steps, pieces.uncut
        if self._read_tokens:
            first = self.stretch(0).layout
            parts += first.order, first.ends, first.distinct
        for part in parts:
            if part is not None:
                hasher.update(str(part.shape).encode() + np.ascontiguousarray(part).data)
        return str(hasher.hexdigest())

    def report(self) -> Report:
        """Count the padding, the filler and the losses. This takes about as long as making the plan."""
        later = isinstance(self._planner, Planner) and Plan(self._planner, self._epoch + 1, self._read_tokens)
        return make_report(
            self.layout, later.layout if later else None, self.settings.policy, self.settings.shards, len(self.shapes)
        )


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
            raise TypeError(f"policy must be such as Dynamic(...), Buckets(...) or Pack(...); got {self.policy!r}.")
        if self.remainder not in ("pad", "drop"):
            raise ValueError(f'remainder must be "pad" or "drop", got {self.remainder!r}.')
        object.__setattr__(self, "seed", bounded("seed", self.seed, least=None))
        object.__setattr__(self, "shards", bounded("shards", self.shards))
        if self.shards > MAX_SHARDS:
            raise ValueError(f"shards={self.shards} is more than the limit of {MAX_SHARDS:,}.")
        if self.per_step is not None:
            object.__setattr__(self, "per_step", bounded("per_step", self.per_step, most=MAX_SIZE))
        if self.policy.distinct_budget:
            self._check_for_tokens()
        if not self.filler and self.policy.examples_per_shard == 1 and (self.per_step or 0) % self.shards:
            assert self.per_step is not None
            raise too_few(self.per_step, self.per_step + -self.per_step % self.shards)

    def _check_for_tokens(self) -> None:
        name = type(self.policy).__name__
        if self.per_step is None:
            raise ValueError(
                f"{name} divides given steps, so it needs per_step=, the number of examples in each. To take all of "
                "them in one step, pass per_step=len(data)."
            )
        if not self.filler and self.shards > 1:
            raise ValueError(
                f"Under {name}, a step may turn out to leave one of several shards without an example, and neither a "
                "collate function nor a DataLoader can make one of filler. Use a Loader with a built-in collate."
            )


def frozen_shapes(pieces: Pieces, settings: Settings, largest: Ints | None = None) -> FrozenShapes:
    """Shapes for all the windows of a run, from its first. One is kept for the `largest` sizes that may come."""
    policy, sample = settings.policy, pieces.histogram
    if largest is not None and ((clipped := policy.clip(largest[None])) != UNFIT).all():
        sizes = np.vstack([sample.sizes, clipped])
        sample = Histogram(sizes, np.append(sample.counts, 1)).merged(sizes)[0]
    return policy.frozen_shapes(sample, settings.shards, settings.per_step)


class Planner:
    """Runs the stages after the cut, for some pieces: all the data, or a window of it. It serves every epoch.

    Args:
        shapes: Those that the plan must keep to, from `frozen_shapes` or from another planner.
        tail: What becomes of the pieces that fill no step. By default, what `settings.remainder` says.
        origins: For a window of a mixture, or of a shuffle by blocks.
        crowds_from: Without filler, too few pieces for the shards are refused before this epoch, and later `crowded`.
    """

    def __init__(
        self,
        pieces: Pieces,
        settings: Settings,
        shapes: FrozenShapes | None = None,
        tail: Tail | None = None,
        origins: ExampleOrigins | None = None,
        crowds_from: int = 1,
    ) -> None:
        self.pieces, self.settings, self._crowds_from = pieces, settings, crowds_from
        self._policy = replace(settings.policy, **shapes) if shapes else settings.policy
        if not pieces.histogram.total:
            raise EmptyPlan.of(0, pieces.examples, self._policy.limits())
        if shapes:
            _check_shapes_hold(pieces, self._policy)
        # Given steps and constraints decide who shares a step or a shard, which leaves nothing for lanes to decide.
        self._is_free = not settings.per_step and not pieces.is_constrained
        self._origins = replace(origins, lanes=None) if origins and not self._is_free else origins
        self._carried_first = bool(origins and (settings.per_step or (self._is_free and takes_any_rows(self._policy))))
        self._asked_tail = tail or settings.remainder
        self._tail: Tail = "pad" if tail == "flush" and not self._carried_first else self._asked_tail
        self._fit = self._partitioned(pieces, self._origins)
        if pieces.is_constrained:
            warn_of_strain(self._policy, pieces, settings.shards, settings.per_step, settings.shuffle)

    @classmethod
    def create(
        cls, sizes: Any, settings: Settings, constraints: Constraints | None = None, left_out: IdSet = NOTHING
    ) -> Self:
        """The planner of all the examples that have these sizes, but for those that are `left_out`."""
        if settings.policy.distinct_budget:
            raise ValueError(
                f"{type(settings.policy).__name__} goes by the examples' tokens, which their sizes do not show. Give "
                "the data to a Loader, whose plan is loader.plan."
            )
        if not len(sizes := as_sizes(sizes)):
            raise EmptyPlan.of()
        return cls(cut(sizes, settings.policy, constraints, None, left_out), settings)

    def frozen_shapes(self) -> FrozenShapes:
        """What gives some of these pieces the shapes of this plan."""
        return self._fit.frozen_shapes()

    def _partitioned(self, pieces: Pieces, origins: ExampleOrigins | None) -> Fit:
        """Divide the pieces as the settings ask, and give them to the form of the policy's fill that suits that."""
        policy, settings, tail = self._policy, self.settings, self._tail
        shards, per_step = settings.shards, settings.per_step
        if per_step:
            arranger, carried = policy.fill_pieces(pieces, shards, per_step), origins.carried if origins else None
            return StepsFit(arranger, per_step, shards, tail != "pad", settings.filler, carried)
        if origins and (origins.lanes is not None or self._carried_first):
            together = partial(self._partitioned, origins=replace(origins, lanes=None))
            arranger = policy.fill_pieces(pieces, shards, None)
            return LanesFit(policy, arranger, origins, shards, tail, settings.filler, together)
        fit = policy.fill_histogram(pieces.histogram, shards, tail) if self._is_free else None
        return fit or ConstrainedFit.of(policy, pieces, shards, tail, settings.shuffle)

    def _first_steps(self, layout: Layout) -> int:
        """How many steps at the start are there for the carried examples."""
        if not (self._origins and self._carried_first and self._origins.carried.any()):
            return 0
        waited = np.flatnonzero(self._origins.carried[self.pieces.origins(layout.held_by(slice(None)))[0]])
        shard = np.cumsum(layout.ends - layout.firsts).searchsorted(waited.max(initial=0), side="right")
        return int(shard) // self.settings.shards + 1

    def _balanced_and_ordered(self, layout: Layout, random: EpochRandom) -> Layout:
        """For steps of `shards` shards each."""
        policy, shards, origins = self._policy, self.settings.shards, self._origins
        needs_order = bool(origins and random.shuffle and not self._carried_first and origins.shares.is_mixed)
        if policy.balances and shards > 1 and self._is_free:  # Other parts are evened out as they are filled.
            if origins and origins.lanes is not None:
                layout, needs_order = balanced_in_lanes(layout, policy, shards, self._first_steps(layout)), True
            else:
                layout = policy.evened(layout, np.arange(0, len(layout.firsts) + 1, shards))
        if origins and needs_order:  # Rows that can move freely were ordered as they were dealt into steps.
            layout = origins.shares.ordered(layout, shards, self._first_steps(layout), random.always("order"))
        return replace(layout, steps=np.arange(0, len(layout.firsts) + 1, shards))

    def _without_filler(self, layout: Layout, epoch: int) -> Layout:
        settings = self.settings

        def spans(layout: Layout) -> Ints:
            return layout.steps if settings.per_step else layout.steps[[0, -1]]

        try:
            return without_empty_shards(layout, spans(layout), settings.shards if settings.per_step else 1)
        except TooFewExamples:
            if self._asked_tail == "flush":
                settings = replace(settings, policy=self._policy)
                return Planner(self.pieces, settings, None, "carry", self._origins, self._crowds_from).deal(epoch)
            if epoch < self._crowds_from:
                raise
        layout = crowded(layout, spans(layout), settings.shards, self._policy.costs)
        return without_empty_shards(layout, spans(layout), 1)

    def deal(self, epoch: int) -> Layout:
        """The layout of one epoch."""
        settings = self.settings
        random = EpochRandom(settings.seed, epoch, settings.shuffle)
        layout = self._fit.deal(self.pieces, random)
        if len(layout.firsts) and not settings.per_step:
            layout = self._balanced_and_ordered(layout, random)
        if len(layout.firsts) and not settings.filler and self._tail == "carry" and settings.shards > 1:
            layout = without_last_steps(layout, settings.shards)
        if not len(layout.firsts):
            raise EmptyPlan.of(self.pieces.histogram.total, self.pieces.oversized.dropped, self._policy.limits())
        if not settings.filler:
            layout = self._without_filler(layout, epoch)
        shapes = layout.used_shapes()
        check_cells(int((shapes[:, 0].astype(np.int64) * shapes[:, 1:].max(axis=1)).max()), "A batch")
        return layout


def _check_shapes_hold(pieces: Pieces, policy: Policy) -> None:
    sizes = pieces.histogram.sizes
    if (is_unheld := (policy.clip(sizes) != sizes).any(axis=1)).any():
        piece = np.flatnonzero(np.append(is_unheld, False)[pieces.size_classes])[:1]
        example, size = int(pieces.origins(piece)[0][0]), pieces.sizes(piece)[0].tolist()
        raise BadExample(
            example_number(example),
            "too large for the shapes",
            f"has the size {size}, and fits none of the {policy.limits()} that were fitted to the first window",
            "Give the policy a max_length, so that a shape is kept for it, or list the shapes.",
            example,
            joint=" ",
        )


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
