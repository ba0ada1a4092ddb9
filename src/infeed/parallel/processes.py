"""A pool of processes, for code that holds the GIL, and what runs in each of them.

Each is a new interpreter, since forking beside threads, CUDA or JAX is unsafe. It gets its work by value through
cloudpickle, so lambdas work and the user's script is not run again.

loky starts its workers in the same way, but they share one queue. It can pass no descriptor to a given worker, which
the reused slots of `transport.Channel` need, and large batches move several times as fast through those as through a
queue. Nor does a busy worker of loky's end with a parent that is killed.
"""

import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from infeed.parallel.threads import Check, never_cancel
from infeed.parallel.transport import Channel, Parcel, Sealed

# Ctrl-C is the parent's to handle, and what the work prints goes to standard error. That leaves standard output for
# the traceback of whatever ends the worker, be it an exception on one of its own threads or a crash in compiled code.
_START = """
import faulthandler, os, pickle, signal, socket, sys, traceback
signal.signal(signal.SIGINT, signal.SIG_IGN)
last_words = os.dup(1)
os.dup2(2, 1)
faulthandler.enable(last_words, all_threads=False)

def to_the_end(function, *arguments):
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        os.write(last_words, traceback.format_exc()[-4000:].encode(errors="replace"))
    finally:
        os._exit(1)

def main():
    sys.path[:], end, parent = pickle.load(sys.stdin.buffer)
    from infeed.parallel.processes import serve
    serve(end if isinstance(end, int) else socket.fromshare(end).detach(), parent, to_the_end)

to_the_end(main)
"""
_CHECK_WANTED = 0.02  # seconds between looks at whether a result is still wanted
_CHECK_PARENT = 0.5  # and at whether the parent lives
_EXITING = 5.0  # seconds that a worker may take to end, once it has closed its connection

_task_numbers = itertools.count()
_serving = threading.Event()


def is_worker() -> bool:
    """Whether this is one of the pool's processes."""
    return _serving.is_set()


class Shared:
    """A value that each worker gets once, and keeps for as long as this lives.

    Pass it as a positional argument of tasks, which get the value, with None for any object of the type `without`.
    A worker that holds a value with the same pickle keeps that one, with the files that it has opened since.
    """

    def __init__(self, value: Any, without: type | None = None) -> None:
        parcel = Parcel.of(value, without)
        self.key, self.parcel = parcel.digest(), parcel if parcel.is_small else Sealed(parcel)


class _Worker:
    """The parent's handle on one process."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # whatever the default timeout is
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()] if os.name == "posix" else [],
            )
            if sys.platform == "win32":
                handle = theirs.share(self.process.pid)
            else:
                handle = theirs.fileno()
            assert self.process.stdin is not None
            assert self.process.stdout is not None
            with suppress(BrokenPipeError), self.process.stdin as start:  # Its first task tells of an early death.
                pickle.dump((sys.path, handle, os.getpid()), start)
        self._last_words, self.channel = self.process.stdout, Channel(Connection(ours.detach()))
        self._holds: dict[int, weakref.ref[Shared]] = {}

    def send(self, task: "partial[Any]") -> int:
        """Returns the number that the reply will have."""
        shared = {place: value for place, value in enumerate(task.args) if isinstance(value, Shared)}
        arguments = [None if place in shared else value for place, value in enumerate(task.args)]
        parcel = Parcel.of((task.func, arguments, task.keywords, {place: one.key for place, one in shared.items()}))
        try:
            for one in shared.values():
                if one.key not in self._holds:
                    self.channel.send(("keep", one.key, ()), one.parcel)
                self._holds[one.key] = weakref.ref(one)
            forgotten = [key for key, held in self._holds.items() if held() is None]
            self._holds = {key: held for key, held in self._holds.items() if key not in forgotten}
            self.channel.send(("do", number := next(_task_numbers), forgotten), parcel)
        except ConnectionError:
            raise self.death() from None
        return number

    def death(self) -> RuntimeError:
        """The error for a worker that has ended, with all that is known of the cause."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXITING)
        self.process.kill()
        status = self.process.wait()
        if os.name == "posix":  # A child of its own may hold the pipe open.
            os.set_blocking(self._last_words.fileno(), False)
        said = "" if self._last_words.closed else (self._last_words.read() or b"").decode(errors="replace").strip()
        if status == -9:
            cause = "It was killed, which often means that memory ran out: use fewer workers."
        elif status < 0:
            cause = f"It got signal {-status} ({signal.strsignal(-status)})."
        else:
            cause = "It could not go on:" if said else "Code that it ran ended the process, as `os._exit` does."
        died = f"Worker process {self.process.pid} died (exit status {status}) before finishing its work."
        return RuntimeError(f"{died} {cause}\n{said}".rstrip())

    def close(self) -> None:
        self.process.wait()
        self.channel.close()
        self._last_words.close()


@dataclass
class _Task:
    worker: _Worker
    number: int
    check: Check

    def result(self) -> Any:
        """Replies come in order, so any before this one's are to tasks that were given up."""
        channel, number = self.worker.channel, None
        try:
            while number != self.number:
                self.check()
                if channel.connection.poll(_CHECK_WANTED):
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
            worker.close()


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

    def submit(self, task: "partial[Any]", check: Check = never_cancel) -> _Task:
        """`check` can end the wait for the result."""
        if not self.is_open:
            raise RuntimeError("The worker processes have been stopped.")
        while len(self._workers) < self.count:
            self._workers.append(_Worker())
        worker, self._turn = self._workers[self._turn], (self._turn + 1) % self.count
        return _Task(worker, worker.send(task), check)

    def close(self) -> None:
        self._end()


def portable(error: BaseException) -> Exception:
    """`error` with its traceback as a note, for another process to raise.

    A RuntimeError stands in for one that would not survive pickling, or that would end the program, as SystemExit does.
    """
    note = "In a worker process:\n" + "".join(traceback.format_exception(error))
    sent: Exception = RuntimeError(f"{type(error).__name__}: {error}")
    if isinstance(error, Exception):
        with suppress(Exception):
            head, *buffers = Parcel.of(error).parts
            pickle.loads(head, buffers=buffers)
            sent = error
    sent.add_note(note)
    return sent


def serve(handle: int, parent: int, to_the_end: Callable[..., None]) -> None:
    """A worker's main thread. `to_the_end(function, *arguments)` makes a call that ends the process when it is over."""
    _serving.set()
    channel = Channel(Connection(handle))
    kept: dict[int, Callable[[], Any]] = {}
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=to_the_end, args=(_listen, channel, inbox, parent), daemon=True).start()
    while True:
        (kind, number, forgotten), unpack = inbox.get()
        for key in forgotten:
            del kept[key]
        if kind == "keep":
            kept[number] = cache(unpack)  # If unpacking fails, that is the error of the task that needs it.
        else:
            _reply(channel, number, unpack, kept)
        del unpack


def _listen(channel: Channel, inbox: SimpleQueue[Any], parent: int) -> None:
    """Returns once the parent is gone, whatever the work is doing. A fork of the parent may hold its end open."""
    with suppress(EOFError, ConnectionError):
        while os.name != "posix" or os.getppid() == parent:
            if channel.connection.poll(_CHECK_PARENT):
                inbox.put(channel.receive())


def _reply(channel: Channel, number: int, unpack: Callable[[], Any], kept: dict[int, Callable[[], Any]]) -> None:
    """Do a task. Send whether it raised, and its error or result."""
    try:
        function, arguments, keywords, shared = unpack()
        for place, key in shared.items():
            arguments[place] = kept[key]()
        if torch := sys.modules.get("torch"):  # The workers are the parallelism.
            torch.set_num_threads(1)
        result = function(*arguments, **keywords)
        sys.stdout.flush()  # The parent may end this process as soon as it has the result.
        channel.send(number, Parcel.of((False, result)))
    except BaseException as error:
        channel.send(number, Parcel.of((True, portable(error))))
