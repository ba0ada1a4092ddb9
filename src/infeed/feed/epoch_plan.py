"""`Loader.plan` for an epoch that is not one plan: any of its steps by number, with the ids that users know."""

from collections.abc import Iterator
from functools import cached_property

from infeed.feed.position import Position
from infeed.planning.layout import Layout
from infeed.planning.plan import LazySequence, Plan, Settings, Step
from infeed.planning.report import Report


class EpochPlan(LazySequence[Step]):
    """The steps count as `Loader.steps_done` does, and each is planned when it is asked for.

    Its other members are those of a `Plan` of the steps around the loader's place. A stream has only those steps.
    """

    def __init__(self, position: Position) -> None:
        self._position, self._epoch = position, position.point.epoch
        self._window, self._first_step = position.window()
        self._near, self._has_length = self._window, position.supplier.has_length

    def __len__(self) -> int:
        return self._position.step_count(self._epoch, self._window) if self._has_length else self._window.steps

    def _at(self, index: int) -> Step:
        """As the length may take long to count, it is asked only for a step that counts from the end."""
        return self._make(index) if index >= 0 and self._has_length else super()._at(index)

    def _make(self, index: int) -> Step:
        if self._has_length:
            self._near = self._position.window_with(index, self._epoch, self._near, IndexError)
            if index >= self._near.end_step:
                raise IndexError(f"There is no step {index:,}: the epoch has {self._near.end_step:,}.")
            index -= self._near.start.count.steps
        stretch, ids = self._near.step_at(index)
        return Step(stretch, index, ids)

    def __iter__(self) -> Iterator[Step]:
        """From the first step under the present settings."""
        return map(self._at, range(self._epoch.origin.count.steps * self._has_length, len(self)))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Plan in windows, of {self.settings.shards} shard(s): {self.settings.policy}>"

    @cached_property
    def _around(self) -> Plan:
        return self._window.plan_around(self._first_step)[1]

    @property
    def settings(self) -> Settings:
        return self._around.settings

    @property
    def layout(self) -> Layout:
        return self._around.layout

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self._around.shapes

    @property
    def fingerprint(self) -> str:
        return self._window.fingerprint

    def report(self) -> Report:
        return self._around.report()
