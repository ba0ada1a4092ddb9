"""Mapped files, and reading those that are larger than the memory.

When a page is missing, Linux reads up to megabytes around it. That fills the cache quickly if the data fits. If it does
not, nearly all of that is thrown out unused, and each example waits for a read of its own. Asking for a batch's pages
beforehand reads only those, and all at once. Other systems are left to themselves.
"""

import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from infeed.arrays.kernels import kernel, madvise
from infeed.arrays.types import Ints

_LINUX = sys.platform == "linux"
_PAGE = mmap.PAGESIZE
_AT_ONCE = 1 << 17  # bytes; Linux cuts a request down to the device's read-ahead, which is this by default
_SMALL = 1 << 28  # bytes of reading that show nothing yet
_PATIENCE = 32  # looks that find no new reading, after which the data counts as cached again

if _LINUX:
    import resource


def mapped(path: Path) -> pa.Buffer:
    """The bytes of a file, which are read when they are touched."""
    with pa.memory_map(os.fsencode(path)) as source:
        first = source.read_buffer(1)  # Arrow has the kernel start reading whatever it is asked for.
        return pa.foreign_buffer(first.address, source.size(), first) if first.size else first


def _bytes_read() -> int:
    """From storage, by this process."""
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock if _LINUX else 0


class Watch:
    """Tells whether data of `size` bytes fails to stay in memory, under whatever limit the process has."""

    def __init__(self, size: int) -> None:
        may_fit = not _LINUX or size < os.sysconf("SC_PHYS_PAGES") * _PAGE
        self._read, self._quiet = _bytes_read(), 0
        self._enough = self._read + (max(size, _SMALL) if may_fit else 0)

    def is_paged(self) -> bool:
        """True if more has been read than it takes to cache it all, and the reading goes on."""
        read = _bytes_read()
        self._read, self._quiet = read, self._quiet + 1 if read == self._read else 0
        return read > self._enough and self._quiet < _PATIENCE


@kernel
def _request(addresses: Ints, sizes: Ints, page: int, advice: int) -> None:
    first = end = 0  # of the latest pages, which need not be asked for again
    for i in range(len(addresses)):
        if sizes[i] and not first <= addresses[i] <= end - sizes[i]:
            first, end = addresses[i] // page * page, (addresses[i] + sizes[i] + page - 1) // page * page
            for at in range(first, end, _AT_ONCE):
                madvise(at, min(_AT_ONCE, end - at), advice)


def request(addresses: Ints, sizes: Ints | int) -> None:
    """Start reading the pages that hold `sizes` bytes at each of `addresses`. Wrong addresses do no harm."""
    if _LINUX:
        sizes = np.full(len(addresses), sizes, np.int64)
        _request(np.ascontiguousarray(addresses, np.int64), sizes, _PAGE, mmap.MADV_WILLNEED)
