"""Windows: sets of examples that are planned together. An epoch is a series of them.

Data that fits is one window an epoch. A stream, a mixture and a huge corpus have many, and what fills no step of one
is carried into the next.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.random import derive
from infeed.arrays.types import Array, Ints
from infeed.feed.constraints import constraints_of
from infeed.planning.pieces import Pieces, cut
from infeed.planning.plan import EmptyPlan, Plan, Planner, Settings
from infeed.planning.policy import FrozenShapes, Policy, Tail
from infeed.planning.windows.planner import held_for, window_planner
from infeed.planning.windows.provenance import ExampleOrigins
from infeed.sources.source import Source


class Losses(NamedTuple):
    """Examples lost to `oversize` and `remainder`."""

    dropped: int = 0
    truncated: int = 0


class Count(NamedTuple):
    steps: int = 0
    shards: int = 0


class LeftOver(NamedTuple):
    """What one window carries into the next."""

    examples: Ints  # ascending
    done: Ints  # [m, 2]: the example and offset of those parts of them that were handed out


_NOTHING = LeftOver(np.zeros(0, np.int64), np.zeros((0, 2), np.int64))


@dataclass(frozen=True)
class Content:
    """What a supplier puts in a window."""

    source: Source
    final: bool = True  # whether the epoch ends with it
    ids: Ints | None = None  # what the user calls each example, if not its index
    number: int | None = None  # tells its shuffle from that of the epoch's other windows
    carried: LeftOver = _NOTHING
    overdue: bool = False  # whether what fills no step must go out with filler, instead of waiting
    losses: Losses = field(default_factory=Losses)  # before this window
    notes: Any = None  # the supplier's own
    provenance: ExampleOrigins | None = None
    passes: Ints | None = None  # over its source, of each example, if that is not the epoch


@dataclass(frozen=True)
class Window:
    content: Content
    epoch: int
    pieces: Pieces  # including those that are done
    base: Array | None  # which of them were handed out before this plan was made, if any
    plan: Plan | None  # None if it makes no step
    losses: Losses  # up to its end
    before: Count = field(default_factory=Count)  # in the epoch's earlier windows

    @property
    def after(self) -> Count:
        steps, shards = (len(self.plan), len(self.plan.layout.firsts)) if self.plan else (0, 0)
        return Count(self.before.steps + steps, self.before.shards + shards)

    def seen_after(self, steps: int) -> Array | None:
        """The pieces that have been handed out after so many steps of the plan. None if none."""
        if not steps or self.plan is None:
            return self.base
        seen = np.zeros(len(self.pieces), bool) if self.base is None else self.base.copy()
        end, stride = int(self.plan.layout.steps[steps]), 1 << 14
        for first in range(0, end, stride):
            seen[self.plan.layout.held_by(slice(first, min(end, first + stride)))] = True
        return seen

    @cached_property
    def waiting(self) -> Array:
        """Which pieces no step takes, though they fit."""
        fitting = self.pieces.kinds < len(self.pieces.histogram.counts)
        seen = self.seen_after(len(self.plan or ()))
        return np.asarray(fitting if seen is None else fitting & ~seen)

    def left_over(self) -> LeftOver:
        """In `done`, examples are counted among those left over."""
        examples = np.unique(self.pieces.origins(np.flatnonzero(self.waiting))[0])
        done = _origins(self.pieces)[~self.waiting] if len(self.pieces.further) else _NOTHING.done
        done = done[np.isin(done[:, 0], examples)]
        return LeftOver(examples, np.column_stack([np.searchsorted(examples, done[:, 0]), done[:, 1]]))


def _origins(pieces: Pieces) -> Ints:
    """The example and offset of each piece."""
    examples, offsets = pieces.origins(np.arange(len(pieces)))
    return np.column_stack([examples, np.zeros_like(examples) if offsets is None else offsets])


@contextmanager
def naming_by(ids: Ints | None) -> Iterator[None]:
    """Make errors name an example by its id, not by its place in the window."""
    try:
        yield
    except ValueError as error:
        if ids is not None and error.args and isinstance(error.args[0], str):
            message = re.sub(r"^Example (\d+)", lambda found: f"Example {ids[int(found[1])]}", error.args[0])
            error.args = (message, *error.args[1:])
        raise


@dataclass
class _Cut:
    source: Source
    policy: Policy
    pieces: Pieces
    planner: Planner | None = None  # of all the pieces, as an epoch's only window


@dataclass
class WindowPlanner:
    """Plans windows, in shapes that the first one settles for all."""

    settings: Settings
    policy_for: Callable[[Policy, Source], Policy]  # the collate's say
    held: FrozenShapes | None = None  # set by the first window that has others after it
    _latest: _Cut | None = None  # Data that is one window is cut and fitted once, for all epochs.

    def _cut(self, content: Content) -> _Cut:
        if (latest := self._latest) is None or latest.source is not content.source:
            with naming_by(content.ids):
                policy = self.policy_for(self.settings.policy, content.source)
                pieces = cut(content.source.sizes_of(None), policy, constraints_of(content.source))
                latest = self._latest = _Cut(content.source, policy, pieces)
        return latest

    def pieces(self, content: Content) -> Pieces:
        return self._cut(content).pieces

    def plan(self, content: Content, epoch: int, base: Array | None = None) -> Window:
        """`base` marks the pieces that were handed out already. By default, those that `content.carried` says."""
        whole = self._cut(content)
        if base is None and len(content.carried.done):
            base = np.isin(
                *(pairs[:, 0] * (1 << 31) + pairs[:, 1] for pairs in (_origins(whole.pieces), content.carried.done))
            )
        base = base if base is not None and base.any() else None
        try:
            plan = Plan(self._planner(content, whole, base), epoch)
        except EmptyPlan:
            if content.ids is None and base is None:  # It is all the data.
                raise
            plan = None
        window = Window(content, epoch, whole.pieces, base, plan, content.losses)
        return window if content.ids is None else replace(window, losses=_losses(window, whole.policy))

    def _planner(self, content: Content, whole: _Cut, base: Array | None) -> Planner:
        seed = self.settings.seed if content.number is None else derive(self.settings.seed, content.number)
        settings, policy = replace(self.settings, policy=whole.policy, seed=seed), whole.policy
        live = whole.pieces if base is None else whole.pieces.without(base)
        is_alone = content.ids is None or (self.held is None and content.final and not content.provenance)
        if self.held is None and not is_alone and live.histogram.total:
            self.held = held_for(policy, live.histogram, content.provenance, settings)
        held = self.held
        if is_alone:  # No other window shares these shapes.
            if whole.planner is None:
                whole.planner = Planner.fitting(whole.pieces, settings, policy, settings.remainder)
            if base is None:
                return whole.planner
            held = whole.planner.fit.held()
        policy = replace(policy, **held or {})
        _check_held(policy, live, content)
        tail: Tail = settings.remainder if content.final else "pad" if content.overdue else "carry"
        return window_planner(live, settings, policy, tail, content.provenance)

    def shapes(self, window: Window) -> list[tuple[int, ...]]:
        """Of the shards of `window` and of those to come, as far as they are known."""
        listed = (self.held or {}).get("shapes") or getattr(self.settings.policy, "shapes", None)
        if window.content.ids is not None and isinstance(listed, list | tuple):
            return list(map(tuple, listed))
        plans = [window.plan]
        if window.base is not None and window.content.ids is None:  # The next epoch has all the pieces.
            plans.append(self.plan(window.content, window.epoch).plan)
        return list(dict.fromkeys(shape for plan in plans if plan for shape in plan.shapes))


def _check_held(policy: Policy, live: Pieces, content: Content) -> None:
    sizes = live.histogram.sizes
    if content.ids is not None and (unheld := (policy.clip(sizes) != sizes).any(axis=1)).any():
        index = live.origins(np.flatnonzero(np.append(unheld, False)[live.kinds]))[0][:1]
        raise ValueError(
            f"Example {content.ids[index[0]]} has the size {content.source.sizes_of(index)[0].tolist()}, and fits none "
            f"of the {policy.limits()} that were fitted to the first window. Give the policy a max_length, so "
            "that a shape is kept for it, or list the shapes."
        )


def _losses(window: Window, policy: Policy) -> Losses:
    """Carried examples were counted when they were new."""
    content, oversized = window.content, window.pieces.oversized
    sizes = content.source.sizes_of(content.carried.examples)
    before = int((policy.clip(sizes.astype(np.int64)) != sizes).any(axis=1).sum()) if oversized.truncated else 0
    unused = int(window.waiting.sum()) if content.final else 0
    return Losses(
        content.losses.dropped + oversized.dropped + unused,
        content.losses.truncated + oversized.truncated - before,
    )
