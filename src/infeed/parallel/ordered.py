"""The one ordered parallel map."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Pending(Protocol):
    """A task that has been submitted."""

    def done(self) -> bool: ...

    def run(self) -> None:
        """Do it on this thread, if it can be and nobody has begun it."""

    def result(self) -> Any:
        """Wait for it. Raises what it raised."""


def in_order(
    submit: Callable[["partial[T]"], Pending], tasks: Iterable["partial[T]"], ahead: int, helps: bool = False
) -> Iterator[T]:
    """The results of `tasks`, of which up to `ahead` are under way at a time.

    `submit` is that of `Threads` or `Processes`. If it `helps`, this thread takes on the first task not yet begun,
    rather than wait.
    """
    tasks = iter(tasks)
    queue: deque[Pending] = deque()
    while True:
        queue.extend(map(submit, islice(tasks, ahead - len(queue))))
        if not queue:
            return
        for pending in queue if helps else ():
            if not queue[0].done():
                pending.run()
        yield queue.popleft().result()
