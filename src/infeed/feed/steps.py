"""A pass, a step at a time."""

from collections.abc import Iterator
from typing import Any

from infeed.feed.iterator import Pass
from infeed.feed.position import Position


class Steps(Iterator[list[Any]]):
    """Gives whole steps or nothing: after an error or Ctrl-C, the position is again that of the step's start."""

    def __init__(self, items: Pass, position: Position) -> None:
        self._items, self._position = items, position

    def __next__(self) -> list[Any]:
        step: list[Any] = []
        start = self._position.point
        try:
            while not (step and self._position.is_between_steps):
                step.append(next(self._items))
            return step
        except BaseException:
            if step:
                self._items.pause()
                self._position.point = start
            raise

    def close(self) -> None:
        self._items.close()
