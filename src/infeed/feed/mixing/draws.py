"""Which positions of each source make the next window. A pure function of the sizes.

A clock counts the tokens or examples of a mixture's run. As it advances, each source is owed its share. An example is
*due* once its source is owed half of that example's size, and a window takes what is due by some time. So a source is
never more than half an example off its share, unless it is made to wait at the end of a pass.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.feed.mixing.cycles import SourceCycle
from infeed.feed.mixing.streams import StreamCycle
from infeed.feed.mixing.weights import Measured, MixtureWeights
from infeed.feed.progress import NO_POSITIONS, Bookmark, Carried, Consumed, Progress
from infeed.parallel.threads import Check
from infeed.planning.plan import Settings

# Examples in a window. The most keeps a state small, which has a bit for each, unless that makes too few steps.
_LEAST, _MOST, _FOR_A_SOURCE, _FOR_A_LANE = 1 << 16, 1 << 19, 256, 4096
_FEWEST_STEPS, _ENOUGH_STEPS = 4, 64
_LAG = 0.0005  # of a window: how far a source may fall behind, rather than end the window with its pass
_SWAY = 0.05  # of a window: the size of an example that may put it a few points off its shares
_ROUNDING = 0.25  # of a token: more than floats lose
_PATIENCE = 1 << 22  # examples of a stream that count for nothing, after which it is given up


class Draw(NamedTuple):
    positions: list[Ints]  # of each source
    after: Progress  # with the bookmarks and the clock moved past them
    final: bool
    steps_left: float  # about how many the epoch has after them; 0 if that is not known
    ends_pass: bool = False  # whether some source's next example is of another pass than its first here
    shares: Array = np.ones(1)  # by which the sources were drawn


class _Coming(NamedTuple):
    """A source's next examples, up to the first that is not due in time."""

    positions: Ints
    measured: Measured
    due: Array  # on the clock, from the start of the window
    in_pass: int  # how many are of the same pass as the first

    @property
    def next_pass_due(self) -> float:
        """When the first example of a later pass is due that counts for anything."""
        counting = self.in_pass + np.flatnonzero(self.measured.amounts[self.in_pass :])[:1]
        return max(0.0, float(self.due[counting[0]])) if len(counting) else math.inf


def sizes_left(sizes: Ints, done: Ints) -> Ints:
    """The sizes of some examples, less the token ranges of them that are `done`."""
    if not len(done):
        return sizes
    whole = sizes[done[:, 0], 0]
    lengths = np.minimum(done[:, 2], whole) - np.minimum(done[:, 1], whole)
    return np.asarray(sizes - np.bincount(done[:, 0], lengths, len(sizes)).astype(np.int64)[:, None])


def ranges_among(positions: Ints, done: Ints) -> tuple[Ints, Ints]:
    """Of token ranges by position: those of the ascending `positions`, by their places there, and all the others."""
    if not (len(done) and len(positions)):
        return done[:0], done
    places = np.minimum(np.searchsorted(positions, done[:, 0]), len(positions) - 1)
    among = positions[places] == done[:, 0]
    return np.column_stack([places[among], done[among, 1:]]), done[~among]


class Drawer:
    def __init__(self, weights: MixtureWeights, settings: Settings, lanes: int) -> None:
        self._weights, self._settings, self._cycles = weights, settings, weights.cycles
        self._wanted = max(_LEAST, _FOR_A_SOURCE * len(self._cycles), _FOR_A_LANE * lanes)
        self._most = min([_MOST, *(one.stream.window for one in self._cycles if isinstance(one, StreamCycle))])

    def lengths(self, shares: Array) -> tuple[float, float]:
        """How far the clock goes in a step, and in a window."""
        settings, rates = self._settings, shares / self._weights.means
        sizes = np.maximum(rates @ self._weights.mean_sizes / rates.sum(), 1)
        policy = self._weights.policy
        policy = replace(policy, oversize="truncate") if policy.oversize == "drop" else policy  # Else it may weigh 0.
        step = settings.per_step or settings.shards / max(1e-9, policy.load(sizes[None])[0])
        fewest = _FEWEST_STEPS * max(step, settings.shards)
        window = max(fewest, min(self._most, max(self._wanted, _ENOUGH_STEPS * step)))
        return step / rates.sum(), window / rates.sum()

    def sways(self, stretch: int) -> bool:
        """Whether one example could put the shares of so many tokens noticeably off, as a window takes it whole."""
        weights = self._weights
        shares = weights.shares(0, weights.total)
        if (used := shares > 0).sum() < 2 or np.allclose(shares * weights.total, weights.amounts):  # It is one pass.
            return False
        window = min(self.lengths(shares)[1], weights.total, (weights.amounts[used] / shares[used]).min())
        largest = np.array([cycle.summary[1].largest.max() for cycle in self._cycles])[used].max()
        return bool(largest > _SWAY * max(window / 4, stretch))  # The last may be so much shorter.

    def draw(self, progress: Progress, check: Check) -> Draw:
        weights, clock = self._weights, progress.clock
        began = clock if progress.epoch_start is None else progress.epoch_start
        end = max(clock, began + weights.total)
        left, shares = end - clock, weights.shares(clock, 0)
        step, amount = self.lengths(shares)
        amount = left if left < 1.25 * amount else amount
        with np.errstate(divide="ignore", invalid="ignore"):  # No window outlasts a source's pass by much.
            amount = min(amount, max(step, np.nan_to_num(2 * weights.amounts / shares, nan=math.inf).min()))
        amount = min(left, max(step, weights.steady(clock, amount)))
        shares = weights.shares(clock, amount)

        marks = [progress.bookmark(cycle.name) for cycle in self._cycles]
        coming = [self._coming(i, mark, shares[i], amount, check) for i, mark in enumerate(marks)]
        deadlines = self._deadlines(coming, shares, step)
        time = min(amount, deadlines.min())
        counts = [int(np.searchsorted(some.due, time, side="right")) for some in coming]
        if time >= left and not weights.by_tokens:  # The epoch has just as many as were asked for.
            counts = _earliest(coming, round(sum(mark.owed for mark in marks) + left), counts)
        final = time >= left
        for number, some in enumerate(coming):
            has_next_pass = some.measured.amounts[some.in_pass : counts[number]].any()
            if not (has_next_pass and self._is_short(number, shares[number], step)):
                final, counts[number] = final and not has_next_pass, min(counts[number], some.in_pass)

        moved = {
            cycle.name: replace(
                mark.after_drawing(count), owed=mark.owed + share * time - int(some.measured.amounts[:count].sum())
            )
            for cycle, mark, some, count, share in zip(
                self._cycles, marks, coming, counts, shares.tolist(), strict=True
            )
        }
        clock = end if time >= left else clock + time
        return Draw(
            [some.positions[:count] for some, count in zip(coming, counts, strict=True)],
            replace(progress, bookmarks={**progress.bookmarks, **moved}, clock=clock, epoch_start=began),
            final,
            (left - time) / step,
            any(0 < some.in_pass <= count < len(some.due) for some, count in zip(coming, counts, strict=True)),
            shares,
        )

    def _measure(self, number: int, mark: Bookmark, positions: Ints, check: Check) -> Measured:
        sizes = self._cycles[number].sizes(positions, check)
        return self._weights.measure(number, sizes_left(sizes, ranges_among(positions, mark.done)[0]))

    def _coming(self, number: int, mark: Bookmark, share: float, amount: float, check: Check) -> _Coming:
        if not share:
            return _Coming(NO_POSITIONS, Measured(NO_POSITIONS, NO_POSITIONS, NO_POSITIONS), NO_POSITIONS, 0)
        cycle, weights, count, reached = self._cycles[number], self._weights, 0, 0
        found: list[Measured] = []
        wanted = max(0.0, mark.owed + share * amount) + 1
        while not found or reached - found[-1].amounts[-1] <= wanted:
            check()
            more = 8 + max(count // 4, int(min(_MOST, 1.05 * max(0, wanted - reached) / weights.means[number])))
            found.append(self._measure(number, mark, positions := mark.coming(count, count + more), check))
            count, reached = count + more, reached + int(found[-1].amounts.sum())
            if not reached and (count > _PATIENCE or np.ptp(cycle.passes(np.append(mark.coming(0, 1), positions))) > 1):
                raise ValueError(
                    f"No {weights.mixture.by} of {cycle.called} fit {weights.policy.limits()}, so its share cannot "
                    "be met. Raise the limit, or give it the weight 0."
                )
        positions, measured = mark.coming(0, count), Measured(*map(np.concatenate, zip(*found, strict=True)))
        due = (np.cumsum(measured.amounts) - measured.amounts / 2 - mark.owed - _ROUNDING / 2) / share
        passes = cycle.passes(positions)
        return _Coming(positions, measured, due, int(np.searchsorted(passes, passes[0], side="right")))

    def _is_short(self, number: int, share: float, step: float) -> bool:
        """Whether a whole pass over a source takes less than a step, so that a step must have more than one."""
        return bool(self._weights.amounts[number] < share * step)

    def _deadlines(self, coming: list[_Coming], shares: Array, step: float) -> Array:
        """For each source, the latest time at which the window may end.

        A plan mixes all that its window holds, so a window has only one pass over each source. A source whose pass
        ends may wait a little, and catch up in the next window. Each window costs work for every source, so the more
        sources there are, the longer they wait for each other, though never for more than half a pass.
        """
        weights, deadlines = self._weights, np.full(len(coming), math.inf)
        shortest = len(coming) ** 2 / 2 / (shares / weights.means).sum()
        for number, (some, share) in enumerate(zip(coming, shares.tolist(), strict=True)):
            if (due := some.next_pass_due) < math.inf:
                lagging = due * share / (share - _LAG) if share > _LAG else math.inf
                deadline = np.fmin(max(lagging + 1, shortest), due + weights.amounts[number] / share / 2)
                deadlines[number] = max(deadline, step) if self._is_short(number, share, step) else deadline
        return deadlines

    # Skipping what is left of an epoch, or whole epochs

    def skipped(self, progress: Progress, check: Check) -> Progress:
        """`progress`, a window or a leap nearer to the start of its epoch. What is passed over counts as consumed."""
        weights = self._weights
        if not math.isfinite(weights.total):
            raise ValueError(
                f"A mixture with a stream and no total= has one endless epoch, and no epoch {progress.epoch}."
            )
        # A stream has to be read, and a schedule followed, so only other mixtures can leap.
        if weights.fixed_shares is not None and not weights.mixture.has_streams:
            progress = self._leap(progress, weights.fixed_shares, check)
        draw = self.draw(progress, check)
        bookmarks = dict(draw.after.bookmarks)
        for number, (cycle, positions) in enumerate(zip(self._cycles, draw.positions, strict=True)):
            mark = bookmarks[cycle.name]
            if len(positions):
                mark = _consuming(mark, self._measure(number, mark, positions, check), len(positions))
            done = mark.done[np.isin(mark.done[:, 0], mark.backlog_positions) | (mark.done[:, 0] >= mark.next)]
            bookmarks[cycle.name] = replace(mark, carried=Carried(), done=done)
        after = replace(draw.after, bookmarks=bookmarks)
        return replace(after, epoch_start=None, skip=after.skip - 1) if draw.final else after

    def _leap(self, progress: Progress, shares: Array, check: Check) -> Progress:
        """To one window before the end of the last epoch that is skipped, in at most two passes over each source."""
        total = self._weights.total
        began = (progress.clock if progress.epoch_start is None else progress.epoch_start) + (progress.skip - 1) * total
        if (amount := began + total - min(total, self.lengths(shares)[1]) - progress.clock) <= 0:
            return progress
        moved = {
            cycle.name: self._paid(number, progress.bookmark(cycle.name), share * amount, check)
            for number, (cycle, share) in enumerate(zip(self._cycles, shares.tolist(), strict=True))
            if share
        }
        bookmarks = {**progress.bookmarks, **moved}
        return replace(progress, bookmarks=bookmarks, clock=progress.clock + amount, epoch_start=began, skip=1)

    def _paid(self, number: int, mark: Bookmark, earned: float, check: Check) -> Bookmark:
        """The bookmark after all the examples that a source is owed in full, once it has `earned` so much more."""
        mark, cycle = replace(mark, owed=mark.owed + earned), self._cycles[number]
        assert isinstance(cycle, SourceCycle)
        order, length = cycle.order, cycle.order.count
        while True:
            check()
            is_whole = (turn := order.pass_of(mark.next)) >= len(order.seen) and mark.next == order.start_of(turn)
            if is_whole and not len(mark.backlog) and mark.owed >= self._weights.amounts[number]:
                examples, tokens, amount = self._weights.whole_pass(number)
                passes = int(mark.owed // max(1, amount))
                consumed = Consumed(mark.consumed.examples + passes * examples, mark.consumed.tokens + passes * tokens)
                mark = replace(
                    mark, next=mark.next + passes * length, owed=mark.owed - passes * amount, consumed=consumed
                )
            count = min(_MOST, len(mark.backlog_positions) or order.start_of(order.pass_of(mark.next) + 1) - mark.next)
            measured = self._measure(number, mark, mark.coming(0, count), check)
            taken = int(np.searchsorted(np.cumsum(measured.amounts), mark.owed))
            owed = mark.owed - int(measured.amounts[:taken].sum())
            mark = replace(_consuming(mark, measured, taken).after_drawing(taken), owed=owed)
            if taken < count:
                return mark


def _consuming(mark: Bookmark, measured: Measured, count: int) -> Bookmark:
    examples, tokens = int(measured.kept[:count].sum()), int(measured.tokens[:count].sum())
    return replace(mark, consumed=Consumed(mark.consumed.examples + examples, mark.consumed.tokens + tokens))


def _earliest(coming: list[_Coming], wanted: int, counts: list[int]) -> list[int]:
    """How many of each source make the `wanted` examples that are due first, unless `counts` have that many."""
    if wanted == sum(int(some.measured.amounts[:count].sum()) for some, count in zip(coming, counts, strict=True)):
        return counts
    sources = np.arange(len(coming)).repeat([len(some.due) for some in coming])
    order = np.argsort(np.concatenate([some.due for some in coming]), kind="stable")
    counted = np.cumsum(np.concatenate([some.measured.amounts for some in coming])[order])
    order = order[: np.searchsorted(counted, wanted) + (wanted > 0)]
    return list(map(int, np.bincount(sources[order], minlength=len(coming))))
