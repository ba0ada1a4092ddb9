"""Sizes that only reading each example shows: measuring them, and keeping them for the next run."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from filelock import FileLock

from infeed.arrays.types import Array, Ints, whole
from infeed.parallel.spreading import spread
from infeed.planning.sizes import as_sizes
from infeed.readers.progress import Progress
from infeed.store.kept_sizes import ByDimension, read_sizes, write_sizes
from infeed.store.table import Record
from infeed.store.urls import is_url

_AT_ONCE = 64  # examples in a task, and in the check of kept sizes
_MOST_WORKERS = 256

Work: TypeAlias = Callable[[Ints, list[Record]], ByDimension]  # from some ids and their examples to their sizes


def rounded_up(sizes: Any) -> Array:
    """Sizes are bounds. What is over a whole number by the error of a float alone, as 1.1 * 100 is, is that number."""
    return np.asarray(np.ceil(np.round(sizes, 6)))


class Examples(NamedTuple):
    """What is measured."""

    length: int
    read: Callable[[Ints], list[Record]]
    digest: Callable[[], str] | None  # None for a dataset, which is costly to read, and so is read by the workers


@dataclass(frozen=True)
class Measuring:
    """Made by `infeed.measure`."""

    function: Callable[[Record], Any] | None = None
    keep: Path | None = None
    workers: int | None = None

    def of_function(self, examples: Examples) -> Any:
        """An array, or a dict of them."""
        if self.function is None:
            raise TypeError("The measure of one dimension needs a function. Pass any other alone: sizes=measure(...).")
        found = self.run(partial(_applied, self.function), examples)
        return np.column_stack(list(found.values())) if 0 in found else found

    def run(self, work: Work, examples: Examples) -> ByDimension:
        """The sizes of all examples, along the dimensions that `work` finds in every run of them."""
        if (path := self.keep) is None:
            return self._afresh(work, examples)
        ids = np.unique(np.linspace(0, examples.length - 1, _AT_ONCE).astype(np.int64))
        sample = _listed(work(ids, examples.read(ids)))
        key = json.dumps([examples.length, examples.digest and examples.digest(), sample])
        if found := read_sizes(path, key):  # Reading takes no lock, so the file may be read-only.
            return found
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if not (found := read_sizes(path, key)):
                found, is_stale = self._afresh(work, examples), path.exists()
                write_sizes(path, key, found)
                if is_stale:
                    warnings.warn(
                        f"The sizes in {path} did not match the data, so it was measured again.", stacklevel=2
                    )
        return found

    def _afresh(self, work: Work, examples: Examples) -> ByDimension:
        count, read, digest = examples

        def argument(task: int) -> tuple[Ints, list[Record] | None]:
            ids = np.arange(task * _AT_ONCE, min(count, (task + 1) * _AT_ONCE))
            return ids, read(ids) if digest else None

        task, parts = partial(_task, work, None if digest else read), []
        results = spread(task, argument, -(-count // _AT_ONCE), _are_alike, self.workers)
        with Progress("Measuring") as progress, closing(results):
            for part in results:
                parts.append(part)
                progress.update(done := min(count, len(parts) * _AT_ONCE), done / count)
        dims = [dim for dim in parts[0] if all(dim in part for part in parts)]
        if self.function and (odd := [n for n, part in enumerate(parts) if part.keys() != parts[0].keys()]):
            raise _unlike(odd[0] * _AT_ONCE)
        return {dim: as_sizes(np.concatenate([part[dim] for part in parts]))[:, 0] for dim in dims}


def _task(work: Work, read: Any, argument: tuple[Ints, list[Record] | None]) -> ByDimension:
    ids, records = argument
    return work(ids, records or read(ids))


def _listed(sizes: ByDimension) -> list[Any]:
    return [[dim, one.tolist()] for dim, one in sizes.items()]


def _are_alike(first: ByDimension, second: ByDimension) -> bool:
    return _listed(first) == _listed(second)


def _unlike(index: int) -> ValueError:
    return ValueError(f"Example {index}: measure's function gives other dimensions than before. Give all the same.")


def _applied(function: Callable[[Record], Any], ids: Ints, records: list[Record]) -> ByDimension:
    found: list[dict[str | int, Any]] = []
    for index, record in zip(ids.tolist(), records, strict=True):
        try:
            given = function(record)
        except Exception as error:
            error.add_note(f"Raised by measure's function, for example {index}.")
            raise
        sizes = given if isinstance(given, Mapping) else dict(enumerate(np.ravel(np.asarray(given, object))))
        if not sizes or not all(isinstance(size, Real) for size in sizes.values()):
            raise TypeError(
                f"Example {index}: measure's function gives {given!r:.60}. Return a number, or a tuple or dict of them."
            )
        found.append(dict(sizes))
        if sizes.keys() != found[0].keys():
            raise _unlike(index)
    return {dim: rounded_up([sizes[dim] for sizes in found]) for dim in found[0]}


def measure(
    function: Callable[[Record], Any] | None = None,
    *,
    keep: str | os.PathLike[str] | None = None,
    workers: int | None = None,
) -> Measuring:
    """For `sizes=`: measure each example once, in parallel if that takes long.

    Args:
        function: From an example to its size, a tuple of sizes, or a dict of them by dimension. It may open a file.
            By default the sizes are those of the example's own fields.
        keep: A file that holds the sizes for the next run. They are measured again if the data no longer matches.
        workers: Processes to start. By default one for each core, up to 8, once the work proves long. 0 starts none.
    """
    if not (function is None or callable(function)):
        raise TypeError(f"measure takes a function of an example; got {function!r:.60}. A file is given as keep=.")
    if is_url(keep):
        raise ValueError("keep takes a local file. To keep sizes at a URL, give them to prepare.")
    workers = None if workers is None else whole("workers", workers, 0, _MOST_WORKERS)
    return Measuring(function, None if keep is None else Path(keep).expanduser().absolute(), workers)
