"""Where a loader is in its data."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from infeed.arrays.types import Array
from infeed.feed.items import Stretch
from infeed.feed.shards import Share
from infeed.feed.state import decode_mask, encode_mask, opened, sealed
from infeed.planning.pieces import Pieces
from infeed.planning.plan import EmptyPlan, Plan, Planner
from infeed.sources.source import Source


class Course(ABC):
    """The position moves only as items are handed out, so that work done ahead is never lost from a state."""

    epoch: int

    @abstractmethod
    def current(self) -> Stretch:
        """The stretch that holds the next item, starting from that item."""

    @abstractmethod
    def ahead(self, check: Callable[[], None]) -> Iterator[Stretch]:
        """The rest of the epoch as of this call. May be iterated on another thread; `check` raises to cancel that."""

    @abstractmethod
    def handed_out(self, stretch: Stretch, end: int) -> None:
        """Note that the items of `stretch` before `end` are with the caller."""

    @abstractmethod
    def start(self, epoch: int) -> None:
        """Go to the beginning of an epoch."""

    @abstractmethod
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """The shapes of the shards to come, as far as they are known."""

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Go to a saved position, or raise and change nothing."""


def seen_after(plan: Plan, steps: int, base: Array | None) -> Array | None:
    """The pieces handed out by the first `steps` of a plan that was made without those in `base`. None if none."""
    if not steps:
        return base
    seen = np.zeros(len(plan._layout.pieces), bool) if base is None else base.copy()
    end, stride = steps * plan._settings.shards, 1 << 14
    for first in range(0, end, stride):
        seen[plan._layout.held_by(slice(first, min(end, first + stride)))] = True
    return seen


def check_split_length(saved: int | None, pieces: Pieces) -> None:
    if saved != (length := pieces.oversized.split_length):
        before, now = (f"split at length {n}" if n else "not split" for n in (saved, length))
        raise ValueError(
            f"In the saved epoch, examples were {before}; with this policy they are {now}, so the parts handed out "
            "cannot be told from the rest. Keep the split length until the epoch ends."
        )


class Epochs(Course):
    """Over a Source, with a plan for each epoch."""

    def __init__(self, source: Source, planner: Planner, share: Share) -> None:
        self.source, self.planner, self._share = source, planner, share
        self.start(0)
        self.current()  # An empty plan is an error now, not at the first item.

    def start(self, epoch: int) -> None:
        self.epoch, self._item = epoch, 0
        self._plan: Plan | None = None
        self._base: Array | None = None  # the pieces handed out under earlier plans of this epoch

    def current(self) -> Stretch:
        if self._plan is None:
            self._plan = Plan(self.planner, self.epoch)
        return Stretch(self.source, self._plan, self.epoch, self._item, len(self._plan) * self._share.accumulation)

    def ahead(self, check: Callable[[], None]) -> Iterator[Stretch]:
        return iter([self.current()])

    def handed_out(self, stretch: Stretch, end: int) -> None:
        self._item = end
        if end == stretch.end:
            self.start(self.epoch + 1)

    def shapes(self) -> Sequence[tuple[int, ...]]:
        shapes = self.current().plan.shapes
        return shapes if self._base is None else list(dict.fromkeys(shapes + Plan(self.planner, self.epoch).shapes))

    def state(self) -> dict[str, Any]:
        plan, step = self.current().plan, self._item // self._share.accumulation
        return sealed(
            "source",
            source=self.source.fingerprint,
            examples=len(self.source),
            plan=plan.fingerprint,
            epoch=self.epoch,
            step=step,
            split_length=self.planner.pieces.oversized.split_length,
            seen=encode_mask(seen_after(plan, step, self._base)),
            base=encode_mask(self._base),
        )

    def restore(self, state: Any) -> None:
        saved = opened(state, "source")
        if saved["source"] != self.source.fingerprint:
            raise ValueError(
                f"This state is for other data ({saved['examples']:,} examples, fingerprint {saved['source']}) than "
                f"the loader's ({len(self.source):,} examples, {self.source.fingerprint}). Load the same data with "
                "the same tokenizer and options, or start afresh with set_epoch()."
            )
        epoch, step = saved["epoch"], saved["step"]
        if saved["seen"] is None:
            return self.start(epoch)
        check_split_length(saved["split_length"], self.planner.pieces)
        base, seen = (decode_mask(saved[key], len(self.planner.pieces)) for key in ("base", "seen"))
        plan = self._plan_without(base, epoch)
        if plan is None or plan.fingerprint != saved["plan"]:
            base, step, plan = seen, 0, self._plan_without(seen, epoch)
        if plan is None:
            warnings.warn(
                f"What is left of epoch {epoch} makes no step under this policy, so it ends here.", stacklevel=3
            )
            return self.start(epoch + 1)
        self.epoch, self._item, self._plan, self._base = epoch, step * self._share.accumulation, plan, base

    def _plan_without(self, gone: Array | None, epoch: int) -> Plan | None:
        try:
            return Plan(self.planner if gone is None else self.planner.without(gone), epoch)
        except EmptyPlan:
            return None
