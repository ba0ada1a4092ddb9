"""A map that begins on this thread, and moves to processes once it proves long."""

import os
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from infeed.parallel.ordered import in_order
from infeed.parallel.parcels import check_size
from infeed.parallel.processes import Processes, Shared
from infeed.parallel.worker import is_worker

T = TypeVar("T")

_TRIAL, _WORTH = 0.5, 4.0  # seconds of work that foretell the rest, and the rest that is worth starting processes
_MOST_WORKERS, _MOST_BYTES = 8, 1 << 27  # unless asked for; each gets a copy of the work


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _call(work: Any, argument: Any) -> Any:
    return work(argument)


def spread(
    work: Callable[[Any], T],
    argument: Callable[[int], Any],
    count: int,
    alike: Callable[[T, T], bool],
    workers: int | None = None,
) -> Generator[T, None, None]:
    """`work(argument(i))` for each `i` below `count`, in order. Given `workers`, that many start at once.

    The work stays here if it cannot be sent, if it raises there, or if the first result there is not `alike` that
    here, as when it draws random numbers or rests on the state of this process.
    """
    start, done = time.monotonic(), 1
    yield (first := work(argument(0)))
    while workers is None and done < count:
        if (spent := time.monotonic() - start) > _TRIAL and spent / done * (count - done) > _WORTH:
            break
        yield work(argument(done))
        done += 1
    wanted = min(max(2, min(cores(), _MOST_WORKERS)) if workers is None else workers, count - done)
    if wanted and not is_worker():  # A module that loads its data on import would start processes without end.
        try:
            if workers is None:
                check_size(work, _MOST_BYTES)
            shared = Shared(work)
            with closing(Processes(wanted)) as pool:
                tasks = (partial(_call, shared, argument(i)) for i in chain([0], range(done, count)))
                results = in_order(pool.submit, tasks, 4 * wanted)
                if not alike(first, next(results)):
                    raise ValueError("it gives other results there")
                for result in results:
                    yield result
                    done += 1
        except Exception as error:
            yield work(argument(done))  # An error of the work itself is raised here.
            done += 1
            if workers:
                warnings.warn(f"The work cannot be done by other processes, so this one does it: {error}", stacklevel=2)
    yield from (work(argument(i)) for i in range(done, count))
