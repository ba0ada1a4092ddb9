"""Reading and transforming one example, and what happens when that fails."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.random import derive
from infeed.sources.from_python import Record, as_record

Transform: TypeAlias = Callable[[Record, np.random.Generator], Any]


class Unreadable(NamedTuple):
    """An example that became filler."""

    epoch: int
    id: int
    error: str


class Request(NamedTuple):
    epoch: int
    id: int
    record: Record | None  # if it has been read already


def _naming(error: Exception, message: str) -> Exception:
    """An exception with this message: of the same type, so that the caller's handlers still match, if possible."""
    if not isinstance(error, StopIteration | StopAsyncIteration):  # Those would pass for the end of the data.
        try:
            if message in str(renamed := type(error)(message)) or message in renamed.args:
                return renamed
        except Exception:
            pass
    return RuntimeError(message)


@dataclass(frozen=True)
class Reading:
    """The work for each example. A worker process gets a copy."""

    read: Callable[[int], Record] | None
    transform: Transform | None
    seed: int
    as_filler: bool

    def _transformed(self, record: Record, request: Request) -> Record:
        if self.transform is None:
            return record
        rng = np.random.Generator(np.random.Philox(key=derive("transform", self.seed, request.epoch, request.id)))
        result = self.transform(record, rng)
        if result is None:
            raise TypeError("transform returned None; it must return the example")
        return as_record(result)

    def __call__(self, request: Request) -> Record | Unreadable:
        stage, record = "Reading", request.record
        try:
            if record is None:
                assert self.read is not None
                record = self.read(request.id)
                if self.transform:  # It may work in place, and the arrays are the user's.
                    record = {
                        key: value.copy() if type(value) is np.ndarray else value for key, value in record.items()
                    }
            stage = "The transform of"
            return self._transformed(record, request)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if self.as_filler:
                return Unreadable(request.epoch, request.id, cause)
            remedy = 'Mend it, or pass on_error="filler" to count such examples and go on.'
            raise _naming(error, f"{stage} example {request.id} failed with {cause}. {remedy}") from error
