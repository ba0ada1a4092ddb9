"""Knowing a Python sequence again by what its examples hold, which the fingerprint of its sizes does not cover.

A list is at hand, and counts by all its examples unless it is huge. A dataset may be costly to read, and may draw
random numbers as it is read. So it is known by a few examples, and only by the fields that are the same each time.
"""

import math
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from infeed.store.checksums import checksum
from infeed.store.content import ArrowDigest, ValueDigest
from infeed.store.fingerprint import scattered
from infeed.store.from_python import as_record
from infeed.store.table import Record

Witnesses: TypeAlias = dict[str, list[Any]]  # for each field, the digest and the weight of a `ValueDigest`

_FEW = 8  # examples of a dataset
_AT_ONCE, _MOST_PIECES = 1 << 18, 1 << 8  # numbers of a list; all of it counts, up to so many times that
_READINGS = 32  # that must agree with each other before a field counts as changed
_ROUNDING = 1e-4  # by which the weights of two machines may differ
_PATIENCE = 10.0  # seconds to wait for a thread that is reading an example

# Witnesses are read when a state is saved, which is while a Loader's thread reads too. A dataset need not bear that.
_READERS: dict[int, threading.RLock] = {}
_NEW_READER = threading.RLock()


def in_turn(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`read` for this thread, which then never runs while witnesses are read."""
    if (lock := _READERS.get(threading.get_ident())) is None:
        with _NEW_READER:
            lock = _READERS[threading.get_ident()] = threading.RLock()

    def locked(argument: Any) -> Any:
        with lock:
            return read(argument)

    return locked


@contextmanager
def _unnoticed() -> Iterator[None]:
    """With no other thread reading, and the global generators left as they were, so that saving changes no run."""
    with _NEW_READER, ExitStack() as stack:
        for lock in list(_READERS.values()):
            if not lock.acquire(timeout=_PATIENCE):
                raise TimeoutError
            stack.callback(lock.release)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def is_in_memory(data: Any) -> bool:
    return isinstance(data, list | tuple | np.ndarray)


class Witnessed:
    """A sequence as the user gave it, with the fields that `columns=` picks."""

    def __init__(self, data: Any, columns: Mapping[str, str] | None) -> None:
        self.data, self._columns, self.in_memory = data, columns, is_in_memory(data)
        self._few = scattered(len(data), _FEW).tolist()
        self._seen: dict[int, Witnesses] = {}

    @property
    def _changes(self) -> bool:
        """Whether the dataset gives other values in each epoch on purpose."""
        return hasattr(self.data, "set_epoch") or hasattr(self.data, "epoch")

    def read(self, index: int) -> Record:
        """For measuring, which reads every example. The few are noted as they pass, and need not be read again."""
        record = as_record(self.data[index], self._columns)
        if index in self._few:
            self._seen[index] = _of_example(record)[0]
        return record

    def _reading(self) -> Witnesses:
        few = [_of_example(as_record(self.data[index], self._columns)) for index in self._few]
        if not self.in_memory:
            return _joined([one for one, _ in few])
        step = max(1, _AT_ONCE * len(few) // sum(cost for _, cost in few))
        ids, digests = (
            scattered(len(self.data), step * _MOST_PIECES).tolist(),
            defaultdict[Any, ArrowDigest](ArrowDigest),
        )
        for first in range(0, len(ids), step):
            records = [as_record(self.data[index], self._columns) for index in ids[first : first + step]]
            for name in dict.fromkeys(chain.from_iterable(records)):
                digests[name].add([record.get(name) for record in records], first)
        return {str(name): [digest.hexdigest()[:16], 0.0] for name, digest in digests.items()}

    def _steady(self, readings: int, wanted: Callable[[Witnesses], Witnesses]) -> Witnesses:
        """Those `wanted` of the first reading that are the same in so many."""
        # If an example cannot be read, it is for the batch that needs it to say so.
        with suppress(Exception), nullcontext() if self.in_memory else _unnoticed():
            found = wanted(self._reading())
            for _ in range(0 if self.in_memory else readings - 1):
                again = found and self._reading()
                found = {name: one for name, one in found.items() if name in again and _agree(one, again[name])}
            return found
        return {}

    def _as_measured(self) -> Witnesses | None:
        return _joined([self._seen[index] for index in self._few]) if len(self._seen) == len(self._few) else None

    def witnesses(self, may_read: bool) -> Witnesses:
        if self._changes:
            return {}
        return self._as_measured() or (self._steady(2, dict) if may_read or self.in_memory else {})

    def changed_field(self, saved: Witnesses) -> str | None:
        """One in which this differs from the data that had these witnesses."""

        def differing(found: Witnesses) -> Witnesses:
            if found.keys().isdisjoint(saved):
                return found
            return {name: one for name, one in found.items() if name in saved and not _agree(one, saved[name])}

        if self._changes or ((measured := self._as_measured()) and not differing(measured)):
            return None
        return min(self._steady(_READINGS, differing), default=None)


def _of_example(record: Record) -> tuple[Witnesses, int]:
    """With what they cost."""
    digests = {str(name): ValueDigest(lenient=True).add(value) for name, value in record.items()}
    cost = 1 + sum(digest.cost for digest in digests.values())
    return {name: [digest.hexdigest(), digest.weight] for name, digest in digests.items()}, cost


def _joined(examples: list[Witnesses]) -> Witnesses:
    joined: Witnesses = {}
    for name in dict.fromkeys(chain.from_iterable(examples)):
        digests, weights = zip(*(example.get(name, ("", 0.0)) for example in examples), strict=True)
        joined[name] = [checksum(" ".join(digests).encode()), sum(n * weight for n, weight in enumerate(weights, 1))]
    return joined


def _agree(one: list[Any], other: list[Any]) -> bool:
    return one[0] == other[0] and math.isclose(one[1], other[1], rel_tol=_ROUNDING)
