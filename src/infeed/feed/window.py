"""One window of a stream: the examples carried over from earlier windows, then new ones, and their plan."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from infeed.arrays.random import derive
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Collate
from infeed.feed.course import seen_after
from infeed.planning.pieces import Pieces, cut
from infeed.planning.plan import EmptyPlan, Plan, Planner, Settings
from infeed.planning.policy import Policy, Tail
from infeed.sources.from_python import table_from_records
from infeed.sources.source import Source, Stored
from infeed.sources.stream import Mark, Stream
from infeed.sources.table import Field

# Once an example has waited through this many windows, all that wait go out with filler. That bounds both its
# delay and how far back a restore has to read.
_PATIENCE = 16


@dataclass(frozen=True)
class Content:
    """What a window holds."""

    examples: list[Any]
    ids: Ints  # their positions in the stream, ascending
    start: int  # the position of the first that is new in this window
    marks: list[Mark]  # where each window began, from that of the oldest example to this one; then where this ends
    final: bool  # whether the stream ended here
    done: Ints  # [m, 2]: the id and offset of pieces handed out before this plan


@dataclass(frozen=True)
class Window:
    content: Content
    source: Source
    pieces: Pieces  # including those that are done
    base: Array  # which of them are done
    plan: Plan | None  # None if it makes no step

    @cached_property
    def _waiting(self) -> Array:
        """Which pieces are left over."""
        seen = seen_after(self.plan, len(self.plan), self.base) if self.plan else self.base
        return np.asarray(~np.asarray(seen) & (self.pieces.kinds < len(self.pieces.histogram.counts)))

    @property
    def left_over(self) -> int:
        return int(self._waiting.sum())

    def followed_by(self, examples: list[Any], end: Mark, final: bool) -> Content:
        """The next window's content: what this one leaves over, then `examples`."""
        content, start = self.content, self.content.marks[-1].position
        carried = np.unique(self.pieces.origins(np.flatnonzero(self._waiting))[0])
        ids = np.append(content.ids[carried], np.arange(start, end.position))
        done = names(self.pieces, content.ids)[~self._waiting]
        # A window without a step is merged with the next, so that it does not count as time waited.
        marks = content.marks if self.plan else content.marks[:-1]
        oldest = sum(mark.position <= (ids[0] if len(ids) else start) for mark in marks) - 1
        examples = [content.examples[i] for i in carried.tolist()] + examples
        return Content(examples, ids, start, [*marks[oldest:], end], final, done[np.isin(done[:, 0], ids)])


def names(pieces: Pieces, ids: Ints) -> Ints:
    """The id and offset of each piece."""
    examples, offsets = pieces.origins(np.arange(len(pieces)))
    return np.column_stack([ids[examples], np.zeros_like(examples) if offsets is None else offsets])


@contextmanager
def _by_position(ids: Ints) -> Iterator[None]:
    """Make errors name an example by its position in the stream, not in the window."""
    try:
        yield
    except ValueError as error:
        if error.args and isinstance(error.args[0], str):
            message = re.sub(r"^Example (\d+)", lambda found: f"Example {ids[int(found[1])]}", error.args[0])
            error.args = (message, *error.args[1:])
        raise


@dataclass
class WindowPlanner:
    """Plans windows. The first one that it sees settles the fields and the shapes for all."""

    stream: Stream
    settings: Settings
    collate: Collate
    held: dict[str, Any] | None = None  # changes to the policy that fix its shapes
    fields: dict[str, Field] | None = None

    def load(self, content: Content) -> Source:
        with _by_position(content.ids):
            source = self.stream._load(content.examples)
            assert isinstance(source, Stored)
            self.fields = self.fields or source._table.fields
            if source._table.fields != self.fields:  # such as whole numbers in a field of floats
                table = table_from_records(list(source), source._dimensions, like=self.fields)
                source = Stored(table, source._dimensions, tokens=source._tokens)
        return source

    def cut(self, content: Content, source: Source) -> tuple[Policy, Pieces]:
        """The policy that the collate wants for this window, and the pieces that it makes."""
        policy = self.collate._planning(self.settings.policy, source)
        with _by_position(content.ids):
            return policy, cut(source._sizes, policy)

    def plan(self, content: Content, source: Source, policy: Policy, pieces: Pieces, epoch: int) -> Window:
        keys = [pairs[:, 0] * (1 << 31) + pairs[:, 1] for pairs in (names(pieces, content.ids), content.done)]
        base, plan = np.isin(*keys), None
        live = pieces.without(base)
        # A stream that ends inside its first window is planned like any finite data.
        if self.held is None and live.histogram.total and not content.final:
            self.held = policy._settings_for_stream(live.histogram)
        held = replace(policy, **self.held or {})
        if (unheld := (held._clip(live.histogram.sizes) != live.histogram.sizes).any(axis=1)).any():
            index = live.origins(np.flatnonzero(np.append(unheld, False)[live.kinds]))[0][0]
            raise ValueError(
                f"Example {content.ids[index]} has the size {source._sizes[index].tolist()}, and fits none of the "
                f"{held._limits()} that were fitted to the stream's first window. Give the policy a max_length, so "
                "that a shape is kept for it, or list the shapes."
            )
        overdue = len(content.marks) > _PATIENCE + 1
        tail: Tail = self.settings.remainder if content.final else "pad" if overdue else "carry"
        settings = replace(self.settings, policy=policy, seed=derive(self.settings.seed, content.marks[-1].position))
        with suppress(EmptyPlan):
            plan = Plan(Planner.fitting(live, settings, held, tail), epoch)
        return Window(content, source, pieces, base, plan)
