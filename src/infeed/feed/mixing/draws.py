"""Which positions of each source make the next window. A pure function of the sizes.

A clock counts the tokens or examples of the run. Each source is owed its share of it, and an example is *due* when half
of it is owed. A window takes what is due by some time, so no source is ever more than half an example off its share.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.feed.mixing.parts import Part
from infeed.feed.mixing.recipe import MixtureWeights
from infeed.planning.fixed import Fixed
from infeed.planning.pack.policy import Pack
from infeed.planning.plan import Settings
from infeed.planning.policy import Policy

# Examples in a window. The most keeps a state small, which has a bit for each, unless that makes too few steps.
_LEAST, _MOST, _FOR_A_SOURCE, _FOR_A_LANE = 1 << 16, 1 << 19, 256, 4096
_FEWEST_STEPS, _ENOUGH_STEPS = 4, 64
_LAG = 0.0005  # of a window: how far a source may fall behind, rather than end the window with its pass
_ROUNDING = 0.25  # of a token: more than floats lose
_PATIENCE = 1 << 22  # examples of a stream that count for nothing, after which it is given up


@dataclass(frozen=True)
class Bookmark:
    """Where a source is."""

    next: int = 0  # the first position that was never drawn
    backlog: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # drawn by an earlier run, and not handed out
    owed: float = 0.0
    examples: int = 0  # that have been drawn and fit
    tokens: int = 0

    def positions(self, first: int, end: int) -> Ints:
        """Those of the coming examples from number `first` up to `end`."""
        fresh = np.arange(max(first, len(self.backlog)), end) + (self.next - len(self.backlog))
        return np.concatenate([self.backlog[first:end], fresh])


@dataclass(frozen=True)
class Progress:
    bookmarks: tuple[Bookmark, ...]
    clock: float = 0.0
    began: float | None = None  # the clock at the epoch's start, once something has been drawn in it


class Draw(NamedTuple):
    positions: list[Ints]  # of each source
    after: Progress
    span: tuple[float, float]  # on the clock: from when, and for how long
    final: bool
    ends_pass: bool  # whether some source's next example is of another pass than its first here


class _Coming(NamedTuple):
    """A source's next examples, up to the first that is not due in time."""

    positions: Ints
    kept: Array
    tokens: Ints
    amounts: Ints
    due: Array
    in_pass: int  # how many are of the same pass as the first


def _in_a_step(policy: Policy, sizes: Array) -> float:
    """About how many examples of these mean sizes a shard holds."""
    sizes = np.maximum(sizes, 1)
    if isinstance(policy, Pack):
        return policy.rows * max(1.0, min((policy.lengths(len(sizes)) / sizes).min(), policy.max_segments or math.inf))
    budget, listed = getattr(policy, "budget", None), getattr(policy, "shapes", [[1]])
    return max(1.0, budget / max(1.0, policy.costs(sizes[None])[0])) if budget else float(np.max(listed, axis=0)[0])


class Drawer:
    def __init__(
        self, recipe: MixtureWeights, parts: Sequence[Part], settings: Settings, lanes: int, most: int | None
    ) -> None:
        """A window has about `most` examples or fewer, if that makes a step."""
        self._recipe, self._parts, self._settings, self._most = recipe, parts, settings, most or math.inf
        self._wanted = max(_LEAST, _FOR_A_SOURCE * len(parts), _FOR_A_LANE * lanes)
        policy = settings.policy
        rows = min(policy.rows, policy.max_rows or policy.rows) if isinstance(policy, Fixed) else 0
        self.multiple = settings.per_step or rows * settings.shards  # of examples, where a step has a set number

    def _lengths(self, shares: Array) -> tuple[float, float]:
        """The amounts of a step, and of a window."""
        rates = shares / self._recipe.means
        sizes = rates @ self._recipe.mean_sizes / rates.sum()
        step = self.multiple or self._settings.shards * _in_a_step(self._settings.policy, sizes)
        window = max(_FEWEST_STEPS * step, min(_MOST, self._most, max(self._wanted, _ENOUGH_STEPS * step)))
        return step / rates.sum(), window / rates.sum()

    def draw(self, progress: Progress, check: Callable[[], None]) -> Draw:
        recipe, clock = self._recipe, progress.clock
        began = clock if progress.began is None else progress.began
        end = max(clock, began + recipe.total)
        left, shares = end - clock, recipe.shares(clock, 0)
        least, amount = self._lengths(shares)
        amount = left if left < 1.25 * amount else amount
        with np.errstate(divide="ignore", invalid="ignore"):  # No window outlasts a source's pass by much.
            amount = min(amount, max(least, np.nan_to_num(2 * recipe.amounts / shares, nan=math.inf).min()))
        amount = min(left, max(least, recipe.steady(clock, amount)))
        while True:
            shares = recipe.shares(clock, amount)
            coming = [self._coming(i, mark, shares[i], amount, check) for i, mark in enumerate(progress.bookmarks)]
            counts, taken = self._take(coming, shares, min(least, amount), amount, left, progress)
            if counts is not None:
                break
            least = 1.25 * least + 1
            amount = min(left, max(amount, least))
        bookmarks = tuple(
            _moved(mark, some, count, share * taken)
            for mark, some, count, share in zip(progress.bookmarks, coming, counts, shares.tolist(), strict=True)
        )
        return Draw(
            [some.positions[:count] for some, count in zip(coming, counts, strict=True)],
            Progress(bookmarks, end if taken >= left else clock + taken, began),
            (clock, amount),
            taken >= left,
            any(0 < some.in_pass <= count < len(some.due) for some, count in zip(coming, counts, strict=True)),
        )

    def _coming(self, number: int, mark: Bookmark, share: float, amount: float, check: Callable[[], None]) -> _Coming:
        part, recipe, count, reached = self._parts[number], self._recipe, 0, 0.0
        found: list[tuple[Ints, Array, Ints, Ints]] = []
        wanted = max(0.0, mark.owed + share * amount) + 1
        while share:
            check()
            more = 8 + max(count // 4, int(min(_MOST, 1.05 * max(0, wanted - reached) / recipe.means[number])))
            positions = mark.positions(count, count + more)
            found.append((positions, *recipe.measure(number, part.sizes(positions))))
            count, reached = count + more, reached + int(found[-1][3].sum())
            if reached - found[-1][3][-1] > wanted:
                break
            if not reached and (
                count > _PATIENCE or part.passes(positions[-1:])[0] > part.passes(found[0][0][:1])[0] + 1
            ):
                raise ValueError(
                    f"No {recipe.mixture.by} of {part.name} fit {self._settings.policy.limits()}, so its share cannot "
                    "be met. Raise the limit, or give it the weight 0."
                )
        if not found:
            return _Coming(none := np.zeros(0, np.int64), none, none, none, none, 0)
        positions, kept, tokens, amounts = map(np.concatenate, zip(*found, strict=True))
        due, passes = (np.cumsum(amounts) - amounts / 2 - mark.owed - _ROUNDING / 2) / share, part.passes(positions)
        return _Coming(positions, kept, tokens, amounts, due, int(np.searchsorted(passes, passes[0], side="right")))

    def _take(
        self, coming: list[_Coming], shares: Array, least: float, amount: float, left: float, progress: Progress
    ) -> tuple[list[int] | None, float]:
        """How many examples of each source to take, and by what time they are due. None if they make no step.

        A window ends with a source's pass, since its plan mixes what it holds; but not before it is a step long, if
        steps have a set number of examples or the whole pass is shorter than that.
        """
        deadlines = [
            _deadline(some, share, whole)
            for some, share, whole in zip(coming, shares, self._recipe.amounts, strict=True)
        ]
        with np.errstate(divide="ignore", invalid="ignore"):
            can_wait = (self._recipe.amounts / shares < least) | bool(self.multiple)
        time = min(amount, np.where(can_wait, np.maximum(deadlines, least), deadlines).min())
        due = [
            some.due if limit < time else some.due[: some.in_pass]
            for some, limit in zip(coming, deadlines, strict=True)
        ]
        counts = [int(np.searchsorted(times, time, side="right")) for times in due]
        if time < left and self.multiple:
            counted = [some.kept[: len(times)] for some, times in zip(coming, due, strict=True)]
            have = sum(int(mask[:count].sum()) for mask, count in zip(counted, counts, strict=True))
            if have < self.multiple:
                return None, time
            counts, last = _earliest(due, counted, have - have % self.multiple)
            return counts, min(time, max(last, time / 1024))
        if time >= left and not self._recipe.by_tokens:  # The epoch has just as many as were asked for.
            wanted = round(sum(mark.owed for mark in progress.bookmarks) + left)
            counted = [some.amounts[: len(times)] for some, times in zip(coming, due, strict=True)]
            if wanted != sum(int(mask[:count].sum()) for mask, count in zip(counted, counts, strict=True)):
                counts = _earliest(due, counted, wanted)[0]
        return counts, time


def _deadline(some: _Coming, share: float, whole: float) -> float:
    """The latest time at which a window can end without the source's next pass."""
    if some.in_pass == len(some.due):
        return math.inf
    time = max(0.0, float(some.due[some.in_pass]))
    lagging = time * share / (share - _LAG) if share > _LAG else math.inf
    return float(np.fmin(lagging + 1, time + whole / share / 2))


def _earliest(due: list[Array], counted: list[Array], wanted: int) -> tuple[list[int], float]:
    """How many of each source make the first `wanted` of those that are counted, and when the last is due."""
    times, sources = np.concatenate(due), np.arange(len(due)).repeat(list(map(len, due)))
    order = np.argsort(times, kind="stable")
    order = order[: np.searchsorted(np.cumsum(np.concatenate(counted)[order]), wanted) + (wanted > 0)]
    return np.bincount(sources[order], minlength=len(due)).tolist(), float(times[order].max(initial=0))


def _moved(mark: Bookmark, some: _Coming, count: int, earned: float) -> Bookmark:
    return Bookmark(
        mark.next + max(0, count - len(mark.backlog)),
        mark.backlog[count:],
        mark.owed + earned - int(some.amounts[:count].sum()),
        mark.examples + int(some.kept[:count].sum()),
        mark.tokens + int(some.tokens[:count].sum()),
    )
