"""Reading and transforming examples one by one, and what happens when that fails."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.random import derive
from infeed.feed.generators import each_seeded
from infeed.parallel.threads import Check, Closed
from infeed.sources.mixture import example_name
from infeed.sources.source import Source
from infeed.store.dimensions import MEDIA, TARGETS, TOKENS
from infeed.store.errors import StoreError, is_outage
from infeed.store.from_python import as_record

Transform: TypeAlias = Callable[[Any, np.random.Generator], Any]

_MEND = 'Mend it, or pass on_error="filler" to count such examples and go on.'
_TRY_AGAIN = "That is a failure of the disk or the machine, so no example is left out for it. Iterate again to go on."


class FailedExample(NamedTuple):
    """An example that became filler, because reading or transforming it raised `error`."""

    epoch: int
    id: int
    error: str


class Wanted(NamedTuple):
    """Some `examples` of a source, which the user knows by `ids`."""

    epoch: int
    examples: list[int]
    ids: list[int]
    passes: list[int] | None  # A mixture may give an example in several passes of one epoch.
    names: tuple[str, ...] = ()  # of a mixture's sources

    def one(self, at: int) -> "Wanted":
        passes = self.passes and [self.passes[at]]
        return Wanted(self.epoch, [self.examples[at]], [self.ids[at]], passes, self.names)

    def key(self, purpose: str, seed: int, at: int) -> int:
        """A random number for one of the examples, which is the same on every rank and in every worker."""
        return derive(purpose, seed, self.passes[at] if self.passes else self.epoch, self.ids[at])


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
    """Reads examples and applies the `transform`, with a generator that follows from `seed` and the example.

    Args:
        as_filler: Whether an example that fails gives a FailedExample, instead of raising.
        raw: Whether examples stay as the dataset returns them, for a collate function, instead of becoming dicts.
        in_process: Whether this runs in a worker process, and so seeds the global generators.
    """

    transform: Transform | None
    seed: int
    as_filler: bool
    raw: bool
    in_process: bool = False

    def read(self, source: Source, wanted: Wanted, check: Check) -> list[Any]:
        if not self.in_process:
            return self._read(source, wanted, check)
        return each_seeded(
            len(wanted.ids),
            partial(wanted.key, "globals", self.seed),
            partial(self._read, source, wanted, check),
            lambda at: self._read(source, wanted.one(at), check)[0],
        )

    def _read(self, source: Source, wanted: Wanted, check: Check) -> list[Any]:
        results: list[Any] = []
        transform, examples = self.transform, wanted.examples
        while len(results) < len(examples):
            stage = "Reading"
            try:
                for example in source.read(examples[len(results) :], self.raw):
                    check()
                    if transform:
                        stage, key = "The transform of", wanted.key("transform", self.seed, len(results))
                        example = example if source.schema.complete and not self.raw else _copy(example)
                        example = self._transformed(transform, example, key)
                        stage = "Reading"
                    results.append(example)
                if len(results) < len(examples):
                    raise StopIteration  # as the dataset must have
            except (Closed, StoreError):
                raise
            except Exception as error:
                id, cause = wanted.ids[len(results)], f"{type(error).__name__}: {error}"
                if is_outage(error) or not self.as_filler:
                    remedy = _TRY_AGAIN if is_outage(error) else _MEND
                    name = example_name(id, wanted.names)
                    message = f"{stage} {name[0].lower()}{name[1:]} failed with {cause}. {remedy}"
                    raise renamed(error, message) from error
                results.append(FailedExample(wanted.epoch, id, cause))
        return results

    def _transformed(self, transform: Transform, example: Any, key: int) -> Any:
        kept = {} if self.raw else {name: example[name] for name in (TARGETS, MEDIA) if example.get(name) is not None}
        if (result := transform(example, np.random.Generator(np.random.Philox(key=key)))) is None:
            raise TypeError("transform returned None; it must return the example")
        if self.raw:
            return result
        record = as_record(result)
        for name in kept if TOKENS in record else ():  # A transform that builds a new dict does not mean to lose them.
            record.setdefault(name, kept[name])
        return record


def _copy(example: Any) -> Any:
    """A transform may work in place, and the arrays are the user's."""
    if isinstance(example, dict):
        return {key: value.copy() if type(value) is np.ndarray else value for key, value in example.items()}
    return example
