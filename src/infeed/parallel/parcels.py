"""Python values on their way to another process, with their large arrays in shared memory.

That memory is a file without a name, which is passed as a descriptor. It goes with the last process that holds it, so
nothing can be left behind, and the size of /dev/shm is no limit. Where descriptors cannot be passed, as on Windows,
everything goes through the connection.
"""

import io
import mmap
import os
import pickle
import sys
import tempfile
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import cloudpickle
import numpy as np

from infeed.arrays.types import Array

_CAN_SHARE = os.name == "posix"
_SMALL_ARRAY, _SMALL_PARCEL = 1 << 12, 1 << 14  # bytes that are quicker to copy than to share
_ALIGN = 64


def _tensor(array: Array, dtype: Any) -> Any:
    tensor = sys.modules["torch"].from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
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


class _Weighing(Pickler):
    """Its own file, which keeps nothing. An array counts before it is read, since it may be the map of a huge file."""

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

        pickler = Pickler(file := io.BytesIO(), 5, stays_inside)
        pickler.without = without
        pickler.dump(value)
        return cls([file.getbuffer(), *buffers])

    @property
    def is_small(self) -> bool:
        return not _CAN_SHARE or (len(self.parts) == 1 and self.parts[0].nbytes < _SMALL_PARCEL)

    @property
    def sizes(self) -> list[int]:
        return [part.nbytes for part in self.parts]

    def write(self, memory: mmap.mmap) -> None:
        for start, part in zip(starts_in_memory(self.sizes), self.parts, strict=False):
            memory[start : start + part.nbytes] = part


def starts_in_memory(sizes: list[int]) -> list[int]:
    """Where each part of a parcel lies, and last where they end."""
    return [0, *accumulate(-(-size // _ALIGN) * _ALIGN for size in sizes)]


def unpack(content: Array, sizes: list[int]) -> Any:
    """The value that was written to `content`, whose arrays are views of it. Only ever from our own process."""
    head, *buffers = (content[at : at + size] for at, size in zip(starts_in_memory(sizes), sizes, strict=False))
    return pickle.loads(head.data, buffers=buffers)


def new_file(size: int) -> int:
    """The descriptor of a file without a name, in memory if the system has such."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("infeed")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
