"""The one ordered map: over threads, processes or a Ray cluster.

Where work runs follows from its amount and from what the user asked for, and never from timing it.
"""

import importlib
import os
import pickle
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, chdir, closing, contextmanager
from functools import cached_property, lru_cache, partial
from itertools import chain, islice, repeat
from operator import call
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import cloudpickle

from infeed.errors import require
from infeed.parallel.processes import Processes, Shared, is_worker, portable
from infeed.parallel.threads import Threads, ThreadTask
from infeed.parallel.transport import check_size

A = TypeVar("A")
T = TypeVar("T")

Engine: TypeAlias = Literal["threads", "processes", "ray"]

_MOST_WORKERS, _MOST_BYTES = 8, 1 << 27  # unless workers are asked for, since each process gets a copy of the work
_RAY_RETRIES = 5  # of a task whose worker died. One that kills every worker must not go on for ever.
_RAY_AHEAD = 16  # tasks under way at the least, since a cluster may grow on seeing them wait


class Pending(Protocol):
    """A task that has been submitted."""

    def result(self) -> Any:
        """Wait for it. Raises what it raised."""


def in_order(submit: Callable[[A], Pending], tasks: Iterable[A], ahead: int, helps: bool = False) -> Iterator[Any]:
    """The results of `tasks` on a pool that the caller keeps, with up to `ahead` of them under way at a time.

    If it `helps`, this thread does not wait for a pool of threads, but takes on the first task that none has begun.
    """
    tasks = iter(tasks)
    queue: deque[Pending] = deque()
    while True:
        queue.extend(map(submit, islice(tasks, ahead - len(queue))))
        if not queue:
            return
        if helps and isinstance(first := queue[0], ThreadTask):
            for pending in queue:
                if isinstance(pending, ThreadTask) and not first.done():
                    pending.run()
        yield queue.popleft().result()


class Map(Protocol):
    """`map(work, arguments)`, in parallel. Each process gets `work` once. The arguments are read a few ahead."""

    def __call__(self, work: Callable[[A], T], arguments: Iterable[A], /) -> Iterator[T]: ...


def _usual_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(2, min(cores, _MOST_WORKERS))


def map_here(work: Callable[[A], T], arguments: Iterable[A], /) -> Iterator[T]:
    return (work(argument) for argument in arguments)


@contextmanager
def pool(engine: Engine, workers: int | None = None) -> Iterator[Map]:
    """Workers for several maps in turn.

    Args:
        engine: With no Ray running, `"ray"` warns and uses local processes.
        workers: By default one for each core, from 2 to 8. With 0, this thread does the work.
    """
    count = _usual_workers() if workers is None else workers
    with ExitStack() as stack:
        # A module that loads its data on import would otherwise start processes without end.
        if not count or (engine != "threads" and is_worker()):
            yield map_here
        elif engine == "threads":
            threads = stack.enter_context(closing(Threads(count)))
            yield lambda work, arguments: in_order(threads.submit, (partial(work, one) for one in arguments), count + 1)
        elif engine == "ray" and (ray := stack.enter_context(_running_ray())):
            yield lambda work, arguments: stack.enter_context(closing(_map_on_ray(ray, work, arguments)))
        else:
            if engine == "ray":
                warnings.warn(
                    f"No Ray is running, so {count} local processes do the work. To use a cluster, call ray.init() "
                    "first, or set RAY_ADDRESS.",
                    stacklevel=2,
                )
            yield partial(_map_on_processes, stack.enter_context(closing(Processes(count))))


def _map_on_processes(processes: Processes, work: Callable[[A], T], arguments: Iterable[A]) -> Iterator[T]:
    shared: Any = Shared(work)
    return in_order(processes.submit, (partial(call, shared, one) for one in arguments), 4 * processes.count)


class WhereAble:
    """Maps on the workers of a `pool`, which may lie on other machines. What they cannot do, this process does.

    With a `remedy`, it warns of that once.
    """

    def __init__(self, each: Map, remedy: str | None) -> None:
        self._each, self._remedy = each, remedy

    def given(self, check: Callable[[], None]) -> Map:
        """For work that a worker can do if it can unpickle that, and if `check` raises nothing there."""
        return map_here if self._each is map_here else partial(self._map, check)

    def _map(self, check: Callable[[], None], work: Callable[[A], T], arguments: Iterable[A]) -> Iterator[T]:
        arguments = list(arguments)
        try:
            results = self._each(_Sent(check, work), arguments) if arguments else iter(())
        except Exception as error:  # Pickling a user's object may raise anything.
            results = repeat(repr(error))
        for argument, result in zip(arguments, results, strict=False):
            if isinstance(result, str) and self._remedy:
                told = f"A worker cannot do its work, so this process does it, which is slower: {result} {self._remedy}"
                warnings.warn(told, stacklevel=2)
                self._remedy = None
            yield work(argument) if isinstance(result, str) else result[0]


class _Sent:
    """Work that is done in the sender's folder. A call gives its result in a tuple, or else why it cannot begin."""

    def __init__(self, check: Callable[[], None], work: Callable[[Any], Any]) -> None:
        self._pickled, self._folder = cloudpickle.dumps((check, work)), os.getcwd()

    @cached_property
    def _unpickled(self) -> Any:
        return pickle.loads(self._pickled)

    def __call__(self, argument: Any) -> tuple[Any] | str:
        with chdir(self._folder if os.path.isdir(self._folder) else "."):
            try:
                check, work = self._unpickled
                check()
            except Exception as error:
                return f"{str(error).rstrip('.')}."
            return (work(argument),)


def ordered_map(
    work: Callable[[A], T], arguments: Iterable[A], engine: Engine, workers: int | None = None, least: int = 0
) -> Generator[T, None, None]:
    """One map on a `pool` of its own. Closing the generator stops the workers.

    With fewer than `least` arguments, workers are not worth starting, and this thread does the work.
    """
    arguments = iter(arguments)
    head = list(islice(arguments, least))
    workers, arguments = 0 if len(head) < least else workers, chain(iter(head), arguments)
    del head
    with pool(engine, workers) as each:
        yield from each(work, arguments)


def checked_map(
    work: Callable[[A], T],
    argument: Callable[[int], A],
    count: int,
    alike: Callable[[T, T], bool],
    workers: int | None,
    least: int,
) -> Generator[T, None, None]:
    """`work(argument(i))` for each `i` below `count`, for work of the user's that may not suit other processes.

    It goes to processes if `workers` are given, or else if `count` is at least `least`. It stays here if it cannot be
    sent, if it raises there, or if the first result there is not `alike` that here, as when it draws random numbers or
    rests on the state of this process.
    """
    yield (first := work(argument(0)))
    done = 1
    if count > 1 and (count >= least if workers is None else workers) and not is_worker():
        try:
            if workers is None:
                check_size(work, _MOST_BYTES)
            tasks = map(argument, range(count))
            with closing(ordered_map(work, tasks, "processes", workers and min(workers, count - 1))) as results:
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


def _import_ray() -> Any:
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise ImportError("engine=\"ray\" needs Ray: pip install 'infeed[ray]'.") from None
    require(ray, "2.49", 'engine="ray"')
    return ray


@contextmanager
def _running_ray() -> Iterator[Any]:
    """Ray, connected to this process's cluster, that of RAY_ADDRESS or one on this machine. None if there is none.

    The process is left as it was found.
    """
    ray, address = _import_ray(), os.environ.get("RAY_ADDRESS") or "auto"
    if ray.is_initialized() or address == "local":  # Given "local", Ray would start a cluster.
        yield ray if ray.is_initialized() else None
        return
    handler = signal.getsignal(signal.SIGTERM)  # Ray replaces it.
    try:
        try:
            ray.init(address=address)
        except ConnectionError:
            if address != "auto":
                raise
        yield ray if ray.is_initialized() else None
    finally:
        ray.shutdown()
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _map_on_ray(ray: Any, work: Callable[[A], T], arguments: Iterable[A]) -> Generator[T, None, None]:
    """Ray places the tasks, and runs again those of a worker that died."""
    remote, stored = ray.remote(max_retries=_RAY_RETRIES)(_on_ray), ray.put(cloudpickle.dumps(work))
    under_way: deque[Any] = deque()

    def submit(argument: A) -> Any:
        # Ray would fetch a reference for every task, but leaves alone one that is in a list.
        under_way.append(remote.remote([stored], cloudpickle.dumps(argument)))
        return under_way[-1].future()

    try:
        for reply in in_order(submit, arguments, max(_RAY_AHEAD, 2 * int(ray.cluster_resources().get("CPU", 0)))):
            under_way.popleft()
            raised, value = pickle.loads(reply)
            if raised:
                raise value
            yield value
    finally:
        for reference in under_way:
            ray.cancel(reference)


@lru_cache(maxsize=1)
def _fetched(reference: Any) -> Any:
    return pickle.loads(_import_ray().get(reference))


def _on_ray(work: list[Any], argument: bytes) -> bytes:
    """What the task raises is its result, so that Ray neither wraps nor logs it."""
    try:
        return bytes(cloudpickle.dumps((False, _fetched(work[0])(pickle.loads(argument)))))
    except Exception as error:
        return bytes(cloudpickle.dumps((True, portable(error))))
