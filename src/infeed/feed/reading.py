"""Reading and transforming examples one by one, and what happens when that fails."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.parallel.buffer import Closed
from infeed.arrays.random import derive
from infeed.feed.generators import seeded, unless_drawn_from
from infeed.sources.source import Source
from infeed.store.cache import Damaged
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.from_python import as_record

Transform: TypeAlias = Callable[[Any, np.random.Generator], Any]


class Unreadable(NamedTuple):
    """An example that became filler."""

    epoch: int
    id: int
    error: str


def renamed(error: Exception, message: str) -> Exception:
    """An exception with this message: of the same type, so that the caller's handlers still match, if possible."""
    if not isinstance(error, StopIteration | StopAsyncIteration):  # Those would pass for the end of the data.
        try:
            if message in str(again := type(error)(message)) or message in again.args:
                return again
        except Exception:
            pass
    return RuntimeError(message)


@dataclass(frozen=True)
class ExampleReader:
    """
    Args:
        as_filler: Whether an example that fails gives an Unreadable, instead of raising.
        raw: Whether examples stay as the dataset returns them, for a collate function, instead of becoming dicts.
        in_process: Whether this runs in a worker process, and so seeds the global generators.
    """

    transform: Transform | None
    seed: int
    as_filler: bool
    raw: bool
    in_process: bool = False

    def read(
        self, source: Source, epoch: int, examples: list[int], ids: list[int], check: Callable[[], None]
    ) -> list[Any]:
        """These `examples` of `source`, which the user knows by `ids`."""
        read = partial(self._read, source, epoch, check)
        if not self.in_process:
            return read(examples, ids)
        if (results := unless_drawn_from(partial(read, examples, ids))) is not None:
            return results
        return [
            seeded(derive("globals", self.seed, epoch, id), partial(read, [example], [id]))[0]
            for example, id in zip(examples, ids, strict=True)
        ]

    def _read(
        self, source: Source, epoch: int, check: Callable[[], None], examples: list[int], ids: list[int]
    ) -> list[Any]:
        results: list[Any] = []
        transform, is_copy = self.transform, source.schema.complete and not self.raw
        while len(results) < len(examples):
            stage = "Reading"
            try:
                for example in source.read(examples[len(results) :], self.raw):
                    check()
                    if transform:
                        stage = "The transform of"
                        example = self._transformed(
                            transform, example if is_copy else _copy(example), epoch, ids[len(results)]
                        )
                        stage = "Reading"
                    results.append(example)
                if len(results) < len(examples):
                    raise StopIteration  # as the dataset must have
            except (Closed, Damaged):
                raise
            except Exception as error:
                id, cause = ids[len(results)], f"{type(error).__name__}: {error}"
                if not self.as_filler:
                    remedy = 'Mend it, or pass on_error="filler" to count such examples and go on.'
                    raise renamed(error, f"{stage} example {id} failed with {cause}. {remedy}") from error
                results.append(Unreadable(epoch, id, cause))
        return results

    def _transformed(self, transform: Transform, example: Any, epoch: int, id: int) -> Any:
        targets = None if self.raw else example.get(TARGETS)
        result = transform(
            example, np.random.Generator(np.random.Philox(key=derive("transform", self.seed, epoch, id)))
        )
        if result is None:
            raise TypeError("transform returned None; it must return the example")
        if self.raw:
            return result
        record = as_record(result)
        if targets is not None and TOKENS in record:  # A transform that builds a new dict does not mean to lose them.
            record.setdefault(TARGETS, targets)
        return record


def _copy(example: Any) -> Any:
    """A transform may work in place, and the arrays are the user's."""
    if isinstance(example, dict):
        return {key: value.copy() if type(value) is np.ndarray else value for key, value in example.items()}
    return example
