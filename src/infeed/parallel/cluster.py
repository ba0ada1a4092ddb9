"""A pool of Ray's workers. Ray places the tasks, and runs again those of a worker that died."""

import importlib
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import cloudpickle

_RETRIES = 5  # of a task whose worker died. One that kills every worker must not go on for ever.


def _ray(module: str = "") -> Any:
    try:
        return importlib.import_module(f"ray{module}")
    except ImportError:
        raise ImportError("engine=\"ray\" needs Ray: pip install 'infeed[ray]'.") from None


def start_local(**options: Any) -> None:
    """Start a Ray that listens on the loopback address alone, and contacts nothing. `options` are `ray.init`'s."""
    # Unless clusters are off, Ray replaces 127.0.0.1 by the address from which it would reach a public name server.
    # Its API server starts even without a dashboard or statistics, and asks the clouds' metadata services where it is.
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch.object(_ray("._private.ray_constants"), "ENABLE_RAY_CLUSTER", False),
        patch.object(_ray("._private.services"), "start_api_server", lambda *_, **__: ("", None)),
    ):
        settings = {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}, "_node_ip_address": "127.0.0.1"}
        _ray().init(address="local", **settings | options)


@contextmanager
def _connected() -> Iterator[Any]:
    """To this process's Ray, that of RAY_ADDRESS or of `ray start`, or a new local one. It is left as it was found."""
    if (ray := _ray()).is_initialized():
        yield ray
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if _ray("._private.services").get_ray_address_from_environment(None, None) in (None, "local"):
            start_local(logging_level="warning")
        else:
            ray.init()
        yield ray
    finally:
        ray.shutdown()
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@lru_cache(maxsize=1)
def _function(stored: Any) -> Any:
    return pickle.loads(_ray().get(stored))


def _serve(stored: list[Any], arguments: bytes) -> bytes:
    """On a worker. What the task raises is its result, so that Ray neither wraps nor logs it."""
    try:
        return bytes(cloudpickle.dumps((False, _function(stored[0])(*pickle.loads(arguments)))))
    except Exception as error:
        return bytes(cloudpickle.dumps((True, error)))


@dataclass
class _Task:
    reference: Any
    under_way: set[Any]

    def done(self) -> bool:
        return False

    def run(self) -> None:
        """Only a worker can."""

    def result(self) -> Any:
        raised, value = pickle.loads(_ray().get(self.reference))
        self.under_way.remove(self.reference)
        if raised:
            raise value
        return value


class Cluster:
    """`count` is its number of CPUs. Each worker gets the function of a run of tasks once."""

    def __init__(self, ray: Any) -> None:
        self.count = int(ray.cluster_resources().get("CPU", 0))
        self._ray, self._remote = ray, ray.remote(max_retries=_RETRIES)(_serve)
        self._function: Any = None
        self._stored: Any = None
        self._under_way: set[Any] = set()

    @classmethod
    @contextmanager
    def opened(cls) -> Iterator["Cluster"]:
        with _connected() as ray:
            cluster = cls(ray)
            try:
                yield cluster
            finally:
                for reference in cluster._under_way:
                    ray.cancel(reference)

    def submit(self, task: "partial[Any]") -> _Task:
        if task.func is not self._function:
            self._function, self._stored = task.func, self._ray.put(cloudpickle.dumps(task.func))
        self._under_way.add(reference := self._remote.remote([self._stored], cloudpickle.dumps(task.args)))
        return _Task(reference, self._under_way)
