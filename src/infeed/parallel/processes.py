"""A pool of processes, for code that holds the GIL.

Each is a new interpreter, since forking beside threads, CUDA or JAX is unsafe. It gets its work by value through
cloudpickle, so lambdas work and the user's script is not run again.
"""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from infeed.parallel.channel import Channel, Sealed
from infeed.parallel.parcels import Parcel

# Ctrl-C is the parent's to handle, and what the work prints goes to standard error.
_START = """
import os, pickle, signal, socket, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.dup2(2, 1)
sys.path[:], end, parent = pickle.load(sys.stdin.buffer)
from infeed.parallel.worker import serve
serve(end if isinstance(end, int) else socket.fromshare(end).detach(), parent)
"""
_LOOK = 0.02  # seconds between looks at whether a result is still wanted

_numbers = itertools.count()


class Shared:
    """A value that each worker gets once, and keeps for as long as this lives.

    Pass it as a positional argument of tasks, which get the value, with None for any object of the type `without`.
    """

    def __init__(self, value: Any, without: type | None = None) -> None:
        parcel = Parcel.of(value, without)
        self.key, self.parcel = next(_numbers), parcel if parcel.is_small else Sealed(parcel)


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # whatever the default timeout is
        with theirs:
            inherited = [theirs.fileno()] if os.name == "posix" else []
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, pass_fds=inherited
            )
            if sys.platform == "win32":
                handle = theirs.share(self.process.pid)
            else:
                handle = theirs.fileno()
            assert self.process.stdin is not None
            with self.process.stdin as start:
                pickle.dump((sys.path, handle, os.getpid()), start)
        self.channel = Channel(Connection(ours.detach()))
        self._holds: dict[int, weakref.ref[Shared]] = {}

    def send(self, task: "partial[Any]") -> int:
        """Returns the number that the reply will have."""
        shared = {place: value for place, value in enumerate(task.args) if isinstance(value, Shared)}
        arguments = [None if place in shared else value for place, value in enumerate(task.args)]
        parcel = Parcel.of((task.func, arguments, task.keywords, {place: one.key for place, one in shared.items()}))
        forgotten = [key for key, held in self._holds.items() if held() is None]
        self._holds = {key: held for key, held in self._holds.items() if key not in forgotten}
        try:
            for one in shared.values():
                if one.key not in self._holds:
                    self.channel.send(("keep", one.key, ()), one.parcel)
                    self._holds[one.key] = weakref.ref(one)
            self.channel.send(("do", number := next(_numbers), forgotten), parcel)
        except ConnectionError:
            raise self.death() from None
        return number

    def death(self) -> RuntimeError:
        self.process.kill()
        return RuntimeError(
            f"Worker process {self.process.pid} died (exit status {self.process.wait()}) before finishing its work. "
            "A status of -9 often means that memory ran out: use fewer workers."
        )


@dataclass
class _Task:
    worker: _Worker
    number: int
    check: Callable[[], None]

    def done(self) -> bool:
        return False

    def run(self) -> None:
        """Only its worker can."""

    def result(self) -> Any:
        """Replies come in order, so any before this one's are to tasks that were given up."""
        channel, number = self.worker.channel, None
        try:
            while number != self.number:
                self.check()
                if channel.connection.poll(_LOOK):
                    number, unpack = channel.receive()
                elif self.worker.process.poll() is not None:  # A child of its own holds the connection open.
                    raise EOFError
        except (EOFError, ConnectionError):
            raise self.worker.death() from None
        raised, value = unpack()
        if raised:
            raise value
        return value


def _end(workers: list[_Worker], owner: int) -> None:
    if os.getpid() == owner:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.wait()
            worker.channel.close()


class Processes:
    """`count` processes, started by the first task, which take tasks in turn.

    One thread at a time submits, and asks for results in that order. They end on `close`, with this object, and with
    this process.
    """

    def __init__(self, count: int) -> None:
        self.count, self._owner, self._turn = count, os.getpid(), 0
        self._workers: list[_Worker] = []
        self._end = weakref.finalize(self, _end, self._workers, self._owner)

    @property
    def is_open(self) -> bool:
        """False once closed, and in a fork of the process that made it."""
        return self._end.alive and os.getpid() == self._owner

    def submit(self, task: "partial[Any]", check: Callable[[], None] = lambda: None) -> _Task:
        """`check` may raise, to end the wait for the result."""
        if not self.is_open:
            raise RuntimeError("The worker processes have been stopped.")
        while len(self._workers) < self.count:
            self._workers.append(_Worker())
        worker, self._turn = self._workers[self._turn], (self._turn + 1) % self.count
        return _Task(worker, worker.send(task), check)

    def close(self) -> None:
        self._end()
