"""What runs in a worker process."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from infeed.parallel.channel import Channel
from infeed.parallel.parcels import Parcel

_WATCH = 0.5  # seconds between looks at whether the parent lives
_SERVING = threading.Event()


def is_worker() -> bool:
    return _SERVING.is_set()


def _listen(channel: Channel, inbox: SimpleQueue[Any], parent: int) -> None:
    """Ends the process with its parent, whatever the work is doing. A fork of the parent may hold its end open."""
    with suppress(EOFError, OSError):
        while os.name != "posix" or os.getppid() == parent:
            if channel.connection.poll(_WATCH):
                inbox.put(channel.receive())
    os._exit(0)


def _outcome(unpack: Callable[[], Any], kept: dict[int, Callable[[], Any]]) -> Parcel:
    """Whether the task raised, and its error or result."""
    try:
        function, arguments, keywords, shared = unpack()
        for place, key in shared.items():
            arguments[place] = kept[key]()
        if torch := sys.modules.get("torch"):  # The workers are the parallelism.
            torch.set_num_threads(1)
        return Parcel.of((False, function(*arguments, **keywords)))
    except Exception as error:
        return Parcel.of((True, portable(error)))


def portable(error: Exception) -> Exception:
    """`error` with its traceback as a note, or a stand-in if it would not survive pickling."""
    note = "In a worker process:\n" + "".join(traceback.format_exception(error))
    try:
        type(error)(*error.args)
        Parcel.of(error)
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error


def serve(handle: int, parent: int) -> None:
    _SERVING.set()
    channel = Channel(Connection(handle))
    kept: dict[int, Callable[[], Any]] = {}
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox, parent), daemon=True).start()
    with suppress(OSError):
        while True:
            (kind, number, forgotten), unpack = inbox.get()
            for key in forgotten:
                del kept[key]
            if kind == "keep":
                kept[number] = cache(unpack)  # If unpacking fails, that is the error of the task that needs it.
            else:
                channel.send(number, _outcome(unpack, kept))
                sys.stdout.flush()
            del unpack
    os._exit(0)  # The user's code may have left threads.
