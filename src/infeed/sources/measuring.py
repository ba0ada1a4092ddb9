"""Sizes that only reading each example shows: measuring them, and keeping them for the next run."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.types import Array, Ints, whole
from infeed.errors import BadExample, example_number
from infeed.parallel.ordered import checked_map
from infeed.planning.sizes import as_sizes
from infeed.readers.reporting import ProgressLine
from infeed.sources.schema import Schema, with_labels_apart
from infeed.store.cache import taking_turns
from infeed.store.checksums import checksum
from infeed.store.credentials import hide_credentials
from infeed.store.dimensions import INNER_MASK, Dimensions
from infeed.store.from_python import measure_records
from infeed.store.table import Record, place_among
from infeed.store.unfolding import unfold_and_bind
from infeed.store.urls import is_url

_AT_ONCE = 64  # examples in a task, and in the check of kept sizes
_MANY = 1 << 14  # examples from which measuring goes to processes, unless `workers` says otherwise
_MOST_WORKERS = 256
_HEADS = (b"infeed sizes 1\n", b"infeed sizes 2\n")


class Found(NamedTuple):
    """What measuring finds in some examples."""

    sizes: dict[Any, Array]  # by dimension. One without a name has its number.
    fields: Sequence[str] = ()  # those that any of them has, if their own fields were measured


Work: TypeAlias = Callable[[Ints, list[Record]], Found]  # of some ids and their examples


def rounded_up(sizes: Any) -> Array:
    """Sizes are bounds. What is over a whole number by the error of a float alone, as 1.1 * 100 is, is that number."""
    return np.asarray(np.ceil(np.round(sizes, 6)))


class Examples(NamedTuple):
    """What is measured."""

    length: int
    read: Callable[[Ints], list[Record]]
    digest: Callable[[], str] | None  # None for a dataset, which is costly to read, and so is read by the workers

    @classmethod
    def of(cls, read: Callable[[int], Record], count: int, digest: Callable[[], str] | None = None) -> "Examples":
        """Given how to read one."""
        return cls(count, partial(_read_each, read), digest)


def _read_each(read: Callable[[int], Record], ids: Ints) -> list[Record]:
    return list(map(read, ids.tolist()))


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
        found = self.run(partial(_applied, self.function), examples).sizes
        return np.column_stack(list(found.values())) if 0 in found else found

    def run(self, work: Work, examples: Examples) -> Found:
        """The sizes of all examples, along the dimensions that `work` finds in every run of them."""
        if (path := self.keep) is None:
            return self._afresh(work, examples)
        ids = np.unique(np.linspace(0, examples.length - 1, _AT_ONCE).astype(np.int64))
        sample = work(ids, examples.read(ids))
        key = json.dumps([examples.length, examples.digest and examples.digest(), _listed(sample)])
        if found := _read_kept(path, key):  # Reading takes no lock, so the file may be read-only.
            return found._replace(fields=found.fields or sample.fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        with taking_turns(path.with_name(f"{path.name}.lock"), path):
            if not (found := _read_kept(path, key)):
                found, is_stale = self._afresh(work, examples), path.exists()
                _write_kept(path, key, found)
                if is_stale:
                    warnings.warn(
                        f"The sizes in {path} did not match the data, so it was measured again.", stacklevel=2
                    )
        return found

    def _afresh(self, work: Work, examples: Examples) -> Found:
        count, read, digest = examples

        def argument(task: int) -> tuple[Ints, list[Record] | None]:
            ids = np.arange(task * _AT_ONCE, min(count, (task + 1) * _AT_ONCE))
            return ids, read(ids) if digest else None

        task, parts = partial(_task, work, None if digest else read), []
        tasks, least = -(-count // _AT_ONCE), _MANY // _AT_ONCE
        results = checked_map(task, argument, tasks, lambda a, b: _listed(a) == _listed(b), self.workers, least)
        with ProgressLine("Measuring") as progress, closing(results):
            for part in results:
                parts.append(part)
                progress.update(done := min(count, len(parts) * _AT_ONCE), done / count)
        sizes = [part.sizes for part in parts]
        dims = [dim for dim in sizes[0] if all(dim in part for part in sizes)]
        if self.function and (odd := [n for n, part in enumerate(sizes) if part.keys() != sizes[0].keys()]):
            raise _unlike(odd[0] * _AT_ONCE)
        joined = {dim: as_sizes(np.concatenate([part[dim] for part in sizes]))[:, 0] for dim in dims}
        return Found(joined, sorted({name for part in parts for name in part.fields}))


_HERE = Measuring(workers=0)


def _task(work: Work, read: Any, argument: tuple[Ints, list[Record] | None]) -> Found:
    ids, records = argument
    return work(ids, records or read(ids))


def _listed(found: Found) -> list[Any]:
    return [[dim, one.tolist()] for dim, one in found.sizes.items()]


def _unlike(index: int) -> ValueError:
    return ValueError(f"Example {index}: measure's function gives other dimensions than before. Give all the same.")


def _applied(function: Callable[[Record], Any], ids: Ints, records: list[Record]) -> Found:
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
    return Found({dim: rounded_up([sizes[dim] for sizes in found]) for dim in found[0]})


def measure(
    function: Callable[[Record], Any] | None = None,
    *,
    keep: str | os.PathLike[str] | None = None,
    workers: int | None = None,
) -> Measuring:
    """For `sizes=`: measure each example once, in parallel if there are many.

    Args:
        function: From an example to its size, a tuple of sizes, or a dict of them by dimension. It may open a file.
            By default the sizes are those of the example's own fields.
        keep: A file that holds the sizes for the next run. They are measured again if the data no longer matches.
        workers: Processes to start. By default there is one for each core if the examples are many. Give a number for
            few that are slow to read, or 0 to start none.
    """
    if not (function is None or callable(function)):
        shown = hide_credentials(repr(function))[:60]
        raise TypeError(f"measure takes a function of an example; got {shown}. A file is given as keep=.")
    if is_url(keep):
        raise ValueError("keep takes a local file. To keep sizes at a URL, give them to prepare.")
    workers = None if workers is None else whole("workers", workers, 0, _MOST_WORKERS)
    return Measuring(function, None if keep is None else Path(keep).expanduser().absolute(), workers)


def measure_fields(
    read: Callable[[int], Record], count: int, known: Schema, how: Measuring = _HERE
) -> tuple[Ints, Schema]:
    """The sizes of the examples' own fields, and the schema that they settle.

    Each example is read once, and none is kept: the data may be large, or differ at each reading.
    """

    def attempt(dimensions: Dimensions) -> tuple[Found, Dimensions]:
        return how.run(work := _Fields(dimensions), Examples.of(read, count)), work.dimensions

    ((sizes, fields), dimensions), known = with_labels_apart(attempt, known)
    for name in fields:  # Another process may have measured the only examples whose inner lists differ.
        if f"{name}{INNER_MASK}" in fields:
            dimensions = dimensions.nesting(name, dimensions.leader(name, fields))
    dimensions = replace(dimensions, names=tuple(sizes))
    schema = replace(known, dimensions=dimensions, dims=tuple(sizes), unheld=frozenset(fields))
    return np.column_stack(list(sizes.values())), schema


class _Fields:
    """Measures the examples' own fields. The first examples settle the dimensions."""

    def __init__(self, dimensions: Dimensions) -> None:
        self.dimensions = dimensions.picking(None, lenient=True)

    def __call__(self, ids: Ints, records: list[Record]) -> Found:
        place = place_among(example_number, ids)
        table, dimensions = unfold_and_bind(measure_records(records, place), len(records), self.dimensions, place)
        dims, measured = dimensions.planned(table.dims), dimensions.planned(table.measured_dims)
        lost, used = set(dims) - set(measured), dimensions.used  # Lists that turn out irregular are no dimension.
        if lost and (used.isdisjoint(measured) or lost & used.union(dimensions.declared_names)):
            cause = f"lacks a field of the dimensions {dims}"
            raise BadExample(place(0), "a dimension lacking", cause, "Mend the example.", int(ids[0]), " ")
        self.dimensions = replace(dimensions, names=measured)
        return Found({dim: table.sizes[:, dims.index(dim)] for dim in measured}, [str(name) for name in table.fields])


# A file of kept sizes has a line that names the format, a line of JSON, and then int32 `[dimensions, examples]`. The
# JSON is a seal, the dimensions and, from version 2, the fields. The seal covers the rest, and the key of the data.


def _read_kept(path: Path, key: str) -> Found | None:
    """None unless the file is there, whole, and of the data that has this `key`."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        if file.read(len(_HEADS[-1])) not in _HEADS:
            raise ValueError(f"{path} exists and does not hold sizes that this release kept. Choose another keep=.")
        with suppress(ValueError, TypeError):
            (seal, dims, *fields), body = json.loads(file.readline()), file.read()
            if seal == _seal([key, dims, *fields], body):
                sizes = dict(zip(dims, np.frombuffer(body, "<i4").reshape(len(dims), -1), strict=True))
                return Found(sizes, *fields)
    return None


def _write_kept(path: Path, key: str, found: Found) -> None:
    body, told = np.array(list(found.sizes.values()), "<i4").tobytes(), [list(found.sizes), list(found.fields)]
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(_HEADS[-1] + json.dumps([_seal([key, *told], body), *told]).encode() + b"\n" + body)
    draft.replace(path)


def _seal(told: list[Any], body: bytes) -> str:
    return checksum(json.dumps(told).encode() + body)
