"""One end of the connection between a process and its worker.

Large parcels go through slots of shared memory, which the sender fills again once the receiver has let go of every
array in them. Fresh memory would cost several times as much, in page faults on both sides.
"""

import mmap
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy as np

from infeed.parallel.parcels import Parcel, new_file, starts_in_memory, unpack

_MOST_LENT = 4  # slots that the receiver's arrays may hold. If it keeps more, they are copies.


class Sealed:
    """A parcel for several receivers, in memory of its own that they map copy-on-write."""

    def __init__(self, parcel: Parcel) -> None:
        self.sizes, self.descriptor = parcel.sizes, new_file(starts_in_memory(parcel.sizes)[-1])
        weakref.finalize(self, os.close, self.descriptor)
        with mmap.mmap(self.descriptor, 0) as memory:
            parcel.write(memory)


class Channel:
    """One thread at a time may send, and one may receive."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._own: dict[int, mmap.mmap] = {}
        self._theirs: dict[int, mmap.mmap] = {}
        self._free: deque[int] = deque()  # of our own slots
        self._let_go: deque[int] = deque()  # of theirs, which they have yet to be told
        self._lent: set[int] = set()  # of theirs, with arrays in use

    def send(self, label: Any, parcel: Parcel | Sealed) -> None:
        let_go = [self._let_go.popleft() for _ in range(len(self._let_go))]
        if isinstance(parcel, Sealed):
            self._write((label, let_go, parcel.sizes, None), parcel.descriptor)
        elif parcel.is_small:
            self._write((label, let_go, parcel.parts[0].tobytes(), None), None)
        else:
            slot, size = self._free.popleft() if self._free else len(self._own), starts_in_memory(parcel.sizes)[-1]
            descriptor = None if len(self._own.get(slot, b"")) >= size else new_file(1 << size.bit_length())
            try:
                if descriptor is not None:
                    self._own[slot] = mmap.mmap(descriptor, 0)
                parcel.write(self._own[slot])
                self._write((label, let_go, parcel.sizes, slot), descriptor)
            finally:
                if descriptor is not None:
                    os.close(descriptor)

    def _write(self, message: tuple[Any, ...], descriptor: int | None) -> None:
        self.connection.send_bytes(pickle.dumps((*message, descriptor is not None)))
        if descriptor is not None:
            send_handle(self.connection, descriptor, 0)

    def receive(self) -> tuple[Any, Callable[[], Any]]:
        """A parcel's label, and a function that unpacks it. Raises EOFError or OSError if the other end is gone."""
        label, let_go, content, slot, has_memory = pickle.loads(self.connection.recv_bytes())
        self._free.extend(let_go)
        if isinstance(content, bytes):
            return label, partial(pickle.loads, content)
        if has_memory:
            descriptor = recv_handle(self.connection)
            try:
                memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY if slot is None else mmap.ACCESS_WRITE)
            finally:
                os.close(descriptor)
            if slot is None:
                return label, partial(unpack, np.frombuffer(memory, np.uint8), content)
            self._theirs[slot] = memory
        # Views keep their base alive, which is this and not the map.
        lease = np.frombuffer(self._theirs[slot], np.uint8, starts_in_memory(content)[-1])
        self._lent.add(slot)
        weakref.finalize(lease, _let_go, self._lent, self._let_go, slot).atexit = False
        return label, partial(unpack, lease if len(self._lent) <= _MOST_LENT else lease.copy(), content)

    def close(self) -> None:
        self.connection.close()
        self._own.clear()
        self._theirs.clear()


def _let_go(lent: set[int], told: deque[int], slot: int) -> None:
    lent.discard(slot)
    told.append(slot)
