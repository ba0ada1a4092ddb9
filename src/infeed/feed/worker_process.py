"""A process that does a Reading's work, for code that holds the GIL.

It is a new interpreter, since forking beside threads, CUDA or JAX is unsafe. It gets its work by value through
cloudpickle, so lambdas work and the user's script is not run again. It ends when its input closes, and so with
its parent.
"""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any, BinaryIO

import cloudpickle

from infeed.feed.reading import Reading, Request

# Ctrl-C is the parent's to handle. Replies take over standard output, and what the work prints goes to standard error.
_START = """
import os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from infeed.feed.worker_process import serve
serve(sys.stdin.buffer, replies)
"""


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        work, reading = pickle.load(requests), None
        while True:
            batch = pickle.load(requests)
            try:
                reading = reading or pickle.loads(work)
                reply = cloudpickle.dumps([reading(request) for request in batch])
            except Exception as error:
                error.add_note("In a worker process:\n" + "".join(traceback.format_exception(error)))
                reply = cloudpickle.dumps(error)
            replies.write(reply)
            replies.flush()
    sys.stdout.flush()
    os._exit(0)  # The user's code may have left threads.


def pickled(reading: Reading) -> bytes:
    try:
        return bytes(cloudpickle.dumps(reading))
    except Exception as error:
        raise TypeError(
            f"The data or the transform cannot be sent to a worker process ({error}). Open files and connections "
            "inside the function that uses them, or use threads: processes=False."
        ) from error


class WorkerProcess:
    """Called by one thread at a time, which waits for the reply. So a death shows at once, as a closed pipe."""

    def __init__(self, work: bytes) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._unsent: list[Any] = [sys.path, work]

    def __call__(self, requests: list[Request]) -> Any:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None
        assert stdout is not None
        messages, self._unsent = [*self._unsent, requests], []
        try:
            stdin.write(b"".join(map(cloudpickle.dumps, messages)))
            stdin.flush()
            reply = pickle.load(stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.kill()
            raise RuntimeError(
                f"Worker process {self._process.pid} died (exit status {self._process.returncode}) before finishing "
                f"the examples {[request.id for request in requests]}. A status of -9 often means that memory ran out: "
                "use fewer workers."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        with suppress(OSError), self._process:  # Leaving the block closes the pipes.
            self.kill()
