"""The field of targets, in its two forms: a number for each token in an example, and spans in storage."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.arrays.padding import Ragged, concatenate
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.store.column import Spans
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.numbers import Chunk, Numbers

SPANS = "target_spans"  # the column of an Arrow file that holds the start and end of each response or assistant turn


class Turns(NamedTuple):
    """Turn `j` is the tokens from `starts[j]` up to `ends[j]` of example `owners[j]`. In order."""

    owners: Ints
    starts: Ints  # ~n, which is negative, if the targets are for n tokens and the example has another number
    ends: Ints

    @classmethod
    def stored(cls, cuts: Ragged) -> "Turns":
        flat, bounds = concatenate(cuts)
        owners = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds) // 2)
        return cls(owners, flat[::2].astype(np.int64), flat[1::2].astype(np.int64))

    @classmethod
    def numbered(cls, numbers: Array, bounds: Ints) -> "Turns":
        """The runs of equal numbers other than 0. Example `i` has `numbers[bounds[i] : bounds[i + 1]]`."""
        changes = np.ones(len(numbers) + 1, bool)
        changes[1:-1] = numbers[1:] != numbers[:-1]
        changes[bounds] = True
        cuts = np.flatnonzero(changes)
        kept = np.flatnonzero(numbers[cuts[:-1]])
        starts, ends = cuts[kept], cuts[kept + 1]
        owners = np.searchsorted(bounds, starts, side="right") - 1
        return cls(
            owners, np.where(numbers[starts] < 0, numbers[starts], starts - bounds[owners]), ends - bounds[owners]
        )

    def numbers(self, lengths: Ints) -> Array:
        """int32: the number of each token's turn, for examples of these `lengths` one after another."""
        bounds = starts_of(lengths)
        counts = np.maximum(np.minimum(self.ends, lengths[self.owners]) - self.starts, 0)
        turns = 1 + np.arange(len(counts)) - np.searchsorted(self.owners, self.owners)
        flat = np.zeros(bounds[-1], np.int32)
        flat[ranges(bounds[self.owners] + self.starts, counts)] = turns.repeat(counts)
        return flat

    def as_runs(self, examples: int) -> tuple[Ints, Ints]:
        """Start, end, start, end, ..., and where those of each example begin."""
        cuts = np.column_stack([self.starts, self.ends]).astype(np.int32).ravel()
        return cuts, 2 * starts_of(np.bincount(self.owners, minlength=examples))


def turn_numbers(cuts: Sequence[int], length: int) -> Array:
    """The field of one example, from its start, end, start, end, ..."""
    numbers = np.zeros(length, np.int32)
    for turn, (start, end) in enumerate(zip(cuts[::2], cuts[1::2], strict=True), 1):
        numbers[start:end] = turn
    return numbers


def spans_of(cuts: Ints, starts: Ints) -> Spans:
    """Given the starts and ends of all turns, and where each example's begin."""
    return Spans(Numbers([Chunk(len(starts) - 1, starts, cuts)], cuts.dtype))


def span_array(cuts: Ints, starts: Ints) -> pa.Array:
    """Likewise, as the column SPANS."""
    pairs = cuts.astype(np.int32).reshape(-1, 2)
    turns = pa.StructArray.from_arrays([pairs[:, 0], pairs[:, 1]], ["start", "end"])
    return pa.ListArray.from_arrays(pa.array(starts // 2, pa.int32()), turns)


def span_runs(array: pa.Array) -> tuple[Ints, Ints]:
    """The inverse of `span_array`."""
    turns = array.flatten()
    pairs = [turns.field(name).fill_null(0).to_numpy() for name in ("start", "end")]
    return np.stack(pairs, axis=1).ravel(), starts_of(2 * array.value_lengths().fill_null(0).to_numpy())


def holds_spans(kind: pa.DataType) -> bool:
    """Whether a column of this type is one that `span_array` made, or a copy of one."""
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)) or not pa.types.is_struct(turn := kind.value_type):
        return False
    return {field.name: pa.types.is_integer(field.type) for field in turn} == {"start": True, "end": True}


def listed_cuts(value: Any) -> list[int] | None:
    """Start, end, start, end, ..., if `value` is a row of such a column as Python has it."""
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) != 1:
        return None
    if not all(isinstance(turn, Mapping) and turn.keys() == {"start", "end"} for turn in value):
        return None
    return [int(turn[side]) for turn in value for side in ("start", "end")]


def with_targets(columns: Mapping[str, str], found: Collection[str]) -> Mapping[str, str]:
    """`columns=`, and the targets if it keeps their tokens. Left behind, they would turn the prompts into targets."""
    if TARGETS in found and columns.get(TOKENS) == TOKENS:
        return {**columns, TARGETS: columns.get(TARGETS, TARGETS)}
    return columns
