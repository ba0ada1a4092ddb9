"""What goes wrong with a disk or an object store. None of it is the fault of an example, so none is ever skipped."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

_OF_THE_MACHINE = {errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class StoreError(OSError):
    """A disk or a store did not give or take what was asked of it. Asking again may succeed."""


class NotFound(StoreError, FileNotFoundError):
    """The store has nothing under that name."""


class Denied(StoreError, PermissionError):
    """The store refuses access."""


class Unavailable(StoreError, ValueError):
    """A request for a part of prepared data failed. Like damage, it is a ValueError too: one handler serves both."""


class Damaged(StoreError, ValueError):
    """Stored data is not what was written."""


def is_outage(error: BaseException) -> bool:
    """Whether a store, a disk or the machine failed, be it under our code or under the user's dataset or transform."""
    return isinstance(error, StoreError) or (isinstance(error, OSError) and error.errno in _OF_THE_MACHINE)


def damaged(file: object, how: str = "is damaged or missing") -> Damaged:
    """The error for a file of prepared data, which is a Path or a Url."""
    if isinstance(file, Path):
        remedy = "Run `infeed prepare` again, or, if it is in the cache, load again."
    else:
        remedy = "If reading it again does not help, run `infeed prepare` again."
    return Damaged(f"{file} {how}. {remedy}")


@contextmanager
def parsing(file: object) -> Iterator[None]:
    """Take whatever goes wrong in making sense of a file of prepared data for damage to it."""
    try:
        yield
    except StoreError:
        raise
    except PermissionError as error:
        raise Denied(f"{file} cannot be read: {error.strerror}.") from None
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError):
        raise damaged(file) from None
