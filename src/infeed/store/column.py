"""One field of many examples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.ragged import Ragged
from infeed.arrays.types import Array, Ints
from infeed.store.faults import Faults
from infeed.store.numbers import Numbers


@dataclass(frozen=True, slots=True)
class Objects:
    """Strings, or other values that are not numbers. They pass through whole."""

    count: int
    take: Callable[[Ints], Array]  # rows -> an array of objects
    blank: Any  # stands for filler; None unless they are text or bytes

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True, slots=True)
class Spans:
    """The numbers of turns, held as where each turn starts and ends: a row is start, end, start, end, ..."""

    cuts: Numbers

    def __len__(self) -> int:
        return len(self.cuts)


@dataclass(frozen=True, slots=True)
class Mixed:
    """Rows of numbers in several dtypes, which are given in one that holds them all."""

    parts: list[Numbers]  # each has every row, but those that another holds are empty
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.parts[0])

    def locate(self, rows: Ints) -> Ragged:
        addresses, counts, copies = np.zeros(len(rows), np.int64), np.zeros((len(rows), 1), np.int64), []
        for part in self.parts:
            found = part.locate(rows)
            if part.dtype != self.dtype:
                found = Ragged.over(concatenate(found)[0].astype(self.dtype), found.sizes)
            addresses, counts = (
                np.where(found.sizes[:, 0] >= counts[:, 0], found.addresses, addresses),
                counts + found.sizes,
            )
            copies.append(found)
        return Ragged(addresses, counts, (), self.dtype, copies)

    def row(self, row: int) -> Array:
        return np.concatenate([part.row(row).astype(self.dtype) for part in self.parts])


Values: TypeAlias = Numbers | Mixed | Objects | Spans


class Column(NamedTuple):
    """Example `i` is row `rows[i]` of `values`, or row `i` if there is no `rows`."""

    values: Values
    rows: Ints | None = None
    faulty: Faults | None = None  # the rows of `values` that hold nothing that a batch could use

    def stored(self, examples: Ints) -> Ints:
        return examples if self.rows is None else self.rows[examples]

    def as_held(self) -> "Column":
        """A column with faults as the objects that its records hold."""
        return self._replace(values=Objects(len(self.values), self.faulty.held, None)) if self.faulty else self


# A column with the size of each axis: an int where the schema fixes it, else each example's, or UNKNOWN.
Measured: TypeAlias = tuple[Column, list[int | Ints]]
