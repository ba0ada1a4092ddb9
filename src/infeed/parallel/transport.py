"""How Python values travel between a process and its workers, with their large arrays in shared memory.

That memory is a file without a name, which is passed as a descriptor. It goes with the last process that holds it, so
nothing can be left behind, and the size of /dev/shm is no limit. Where descriptors cannot be passed, as on Windows,
everything goes through the connection.
"""

import errno
import io
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from infeed.arrays.types import Array

_CAN_SHARE = os.name == "posix"
_SMALL_ARRAY, _SMALL_PARCEL = 1 << 12, 1 << 14  # bytes that are quicker to copy than to share
_ALIGN = 64
_MOST_LENT = 4  # slots that the receiver's arrays may hold. If it keeps more, they are copies.


def _tensor(array: Array, dtype: Any) -> Any:
    tensor = sys.modules["torch"].from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes functions by value, and plain tensors as arrays, which torch would write out as a file each."""

    without: type | None = None  # Objects of this type arrive as None.

    def reducer_override(self, value: Any) -> Any:
        if type(value) is self.without:
            return type(None), ()
        if type(value) is np.ndarray:
            return NotImplemented
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and not vars(value):
            try:
                plain = value.view(torch.int16) if value.dtype == torch.bfloat16 else value
                return _tensor, (plain.numpy(), value.dtype)
            except (TypeError, RuntimeError):  # It is sparse, on a device, or has a gradient.
                return NotImplemented
        return super().reducer_override(value)


class _Weighing(_Pickler):
    """Counts bytes and keeps none. An array counts before it is read, since it may be the map of a huge file."""

    def __init__(self, most: int) -> None:
        super().__init__(self, 5, self.write)
        self._left = self._most = most

    def _count(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(f"It takes more than {self._most:,} bytes.")

    def write(self, content: Any) -> None:
        self._count(memoryview(content).nbytes)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._count(value.nbytes)
            return type(None), ()
        return super().reducer_override(value)


def check_size(value: Any, most: int) -> None:
    """Raise unless `value` can be sent in `most` bytes."""
    _Weighing(most).dump(value)


@dataclass(frozen=True)
class Parcel:
    """A pickle, and after it the contents of its large arrays."""

    parts: list[memoryview]

    @classmethod
    def of(cls, value: Any, without: type | None = None) -> "Parcel":
        buffers: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if _CAN_SHARE and (content := buffer.raw()).nbytes >= _SMALL_ARRAY:
                buffers.append(content)
                return False
            return True

        pickler = _Pickler(file := io.BytesIO(), 5, stays_inside)
        pickler.without = without
        pickler.dump(value)
        return cls([file.getbuffer(), *buffers])

    @property
    def is_small(self) -> bool:
        return not _CAN_SHARE or (len(self.parts) == 1 and self.parts[0].nbytes < _SMALL_PARCEL)

    @property
    def sizes(self) -> list[int]:
        return [part.nbytes for part in self.parts]

    def digest(self) -> int:
        hasher = xxhash.xxh3_128(str(self.sizes).encode())
        for part in self.parts:
            hasher.update(part)
        return hasher.intdigest()

    def write(self, memory: mmap.mmap) -> None:
        for start, part in zip(_starts(self.sizes), self.parts, strict=False):
            memory[start : start + part.nbytes] = part


def _starts(sizes: list[int]) -> list[int]:
    """Where each part of a parcel lies in memory, and last where they end."""
    return [0, *accumulate(-(-size // _ALIGN) * _ALIGN for size in sizes)]


def _unpack(content: Array, sizes: list[int]) -> Any:
    """The value that was written to `content`, whose arrays are views of it. It comes from our own processes alone."""
    head, *buffers = (content[at : at + size] for at, size in zip(_starts(sizes), sizes, strict=False))
    return pickle.loads(head.data, buffers=buffers)


def _nameless_file() -> int:
    """The descriptor of an empty file, which is in memory if the system has such files."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("infeed")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@contextmanager
def _new_memory(size: int) -> Iterator[tuple[int, mmap.mmap]]:
    """A descriptor of `size` bytes of shared memory, which is closed after the block, and a map of them."""
    descriptor = None
    try:
        try:
            descriptor = _nameless_file()
            os.ftruncate(descriptor, size)
            memory = mmap.mmap(descriptor, 0)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot get {size:,} bytes of shared memory for a worker process: {error.strerror}. Raise the limit "
                "on file size, open files or memory (see `ulimit -a`), or do without worker processes.",
            ) from None
        yield descriptor, memory
    finally:
        if descriptor is not None:
            os.close(descriptor)


class Sealed:
    """A parcel for several receivers, in memory of its own that they map copy-on-write."""

    def __init__(self, parcel: Parcel) -> None:
        self.sizes = parcel.sizes
        with _new_memory(_starts(self.sizes)[-1]) as (descriptor, memory), memory:
            parcel.write(memory)
            self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)


class Channel:
    """One end of the connection between a process and its worker. One thread at a time may send, and one may receive.

    A large parcel goes through a *slot* of shared memory, which the sender fills again once the receiver has let go of
    every array in it. Fresh memory would cost several times as much, in page faults on both sides.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._own_slots: dict[int, mmap.mmap] = {}
        self._their_slots: dict[int, mmap.mmap] = {}
        self._free: deque[int] = deque()  # our slots that may be filled again
        self._lent: set[int] = set()  # their slots with arrays in use
        self._released: deque[int] = deque()  # their slots that are free, which the next message tells them

    def send(self, label: Any, parcel: Parcel | Sealed) -> None:
        if isinstance(parcel, Sealed):
            self._write(label, parcel.sizes, descriptor=parcel.descriptor)
            return
        if parcel.is_small:
            self._write(label, parcel.parts[0].tobytes())
            return
        slot, size = self._free.popleft() if self._free else len(self._own_slots), _starts(parcel.sizes)[-1]
        if len(self._own_slots.get(slot, b"")) >= size:
            parcel.write(self._own_slots[slot])
            self._write(label, parcel.sizes, slot)
            return
        with _new_memory(1 << size.bit_length()) as (descriptor, self._own_slots[slot]):
            parcel.write(self._own_slots[slot])
            self._write(label, parcel.sizes, slot, descriptor)

    def _write(
        self, label: Any, content: bytes | list[int], slot: int | None = None, descriptor: int | None = None
    ) -> None:
        """`content` is a small parcel's pickle, or the sizes of a large one's parts."""
        released = [self._released.popleft() for _ in range(len(self._released))]
        self.connection.send_bytes(pickle.dumps((label, released, content, slot, descriptor is not None)))
        if descriptor is not None:
            send_handle(self.connection, descriptor, 0)

    def receive(self) -> tuple[Any, Callable[[], Any]]:
        """A parcel's label, and a function that unpacks it.

        Raises EOFError or ConnectionError if the other end is gone.
        """
        try:
            message = self.connection.recv_bytes()
        except OSError as error:  # It ended in the middle of a message.
            raise EOFError from error
        label, released, content, slot, has_memory = pickle.loads(message)
        self._free.extend(released)
        if isinstance(content, bytes):
            return label, partial(pickle.loads, content)
        if slot is None:
            return label, partial(_unpack, np.frombuffer(self._received_memory(mmap.ACCESS_COPY), np.uint8), content)
        if has_memory:
            self._their_slots[slot] = self._received_memory(mmap.ACCESS_WRITE)
        # Views keep their base alive, which is this array and not the map. So it ends with the last of them.
        lease = np.frombuffer(self._their_slots[slot], np.uint8, _starts(content)[-1])
        self._lent.add(slot)
        weakref.finalize(lease, _release, self._lent, self._released, slot).atexit = False
        return label, partial(_unpack, lease if len(self._lent) <= _MOST_LENT else lease.copy(), content)

    def _received_memory(self, access: int) -> mmap.mmap:
        try:
            descriptor = recv_handle(self.connection)
        except RuntimeError as error:  # The system drops a descriptor that the process has no room for.
            raise OSError(errno.EMFILE, "Too many open files to receive shared memory. Raise `ulimit -n`.") from error
        try:
            return mmap.mmap(descriptor, 0, access=access)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self.connection.close()
        self._own_slots.clear()
        self._their_slots.clear()


def _release(lent: set[int], released: deque[int], slot: int) -> None:
    lent.discard(slot)
    released.append(slot)
