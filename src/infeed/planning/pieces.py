"""What is left of the examples once a policy's `oversize` has been applied.

Piece `i < n` is example `i`, or its first part. The further parts of split examples follow, by example and then
by offset. Loader states store a bit for each piece, so this numbering must stay as it is.
"""

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from infeed.arrays.kernels import index, int64, kernel
from infeed.arrays.random import shuffle_runs
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, example_number
from infeed.planning.constraints import Codes, Constraints
from infeed.planning.histogram import Histogram, classify, count, relabel
from infeed.planning.policy import UNFIT, Policy
from infeed.planning.sizes import MAX_SIZE


@kernel
def _counting_sort(kinds: Ints, group_of: Ints, cursors: Ints, order: Ints, sorted_kinds: Ints) -> None:
    for piece in range(len(kinds)):
        kind = kinds[piece]
        if kind < len(group_of):
            group = index(group_of[index(kind)])
            at = index(cursors[group])
            order[at], cursors[group] = piece, int64(at) + 1
            if len(sorted_kinds):
                sorted_kinds[at] = kind


class Grouped(NamedTuple):
    order: Ints
    starts: Ints  # of each group
    kinds: Ints  # of `order`, if asked for. Carrying them along is quicker than looking them up afterwards.


@dataclass(frozen=True)
class Oversized:
    """What became of the examples that did not fit."""

    dropped: int = 0
    dropped_cells: int = 0
    truncated: int = 0
    truncated_cells: int = 0
    split: int = 0
    split_length: int | None = None
    keeps_end: bool = False  # whether it is their start that the truncated ones lose


@dataclass(frozen=True)
class Pieces:
    examples: int
    histogram: Histogram  # of the pieces to be planned
    kinds: Ints  # of each piece; one past the last kind for a piece that is left out
    further: Ints  # [pieces - examples, 2]: the example and offset of each further part
    oversized: Oversized
    groups: Codes | None = None  # of each example; see `Constraints`
    keys: Codes | None = None
    uncut: Ints | None = None  # the sizes of the examples, if some keep only their end

    def __len__(self) -> int:
        return len(self.kinds)

    @property
    def size_classes(self) -> Ints:
        return self.kinds

    @property
    def live(self) -> Array:
        """A mask of the pieces that are to be planned."""
        return self.kinds < len(self.histogram.counts)

    def sizes(self, pieces: Ints) -> Ints:
        return self.histogram.sizes.take(self.kinds.take(pieces), axis=0)

    def origins(self, pieces: Ints) -> tuple[Ints, Ints | None]:
        """The example that each piece is from, and its offset there as `[m, 1]` unless nothing is split."""
        ids = pieces.astype(np.int64, copy=bool(len(self.further)))
        if not len(self.further):
            return ids, None
        offsets, further = np.zeros((len(ids), 1), np.int64), ids >= self.examples
        ids[further], offsets[further, 0] = self.further[ids[further] - self.examples].T
        return ids, offsets

    def grouped(self, group_of: Ints, groups: int, key: int | None, with_kinds: bool = False) -> Grouped:
        """The pieces by the group of their kind, shuffled inside each group."""
        counts = np.zeros(groups, np.int64)
        np.add.at(counts, group_of, self.histogram.counts)
        starts = starts_of(counts)
        order, kinds = np.empty(starts[-1], np.int32), np.empty(starts[-1] * with_kinds, self.kinds.dtype)
        _counting_sort(self.kinds, group_of.astype(np.int64), starts.copy(), order, kinds)
        if key is not None:
            shuffle_runs(order, starts, key, kinds)
        return Grouped(order, starts, kinds)

    def without(self, gone: Array) -> Self:
        """Leave out the pieces that the mask `gone` marks. All keep their numbers."""
        kinds, left_out = self.kinds.astype(np.int32), len(self.histogram.counts)
        kinds[gone] = left_out
        counts = count(kinds, left_out + 1)[:-1]
        used = counts > 0
        kinds = relabel(kinds, np.append(np.cumsum(used) - 1, used.sum()))
        return replace(self, histogram=Histogram(self.histogram.sizes[used], counts[used]), kinds=kinds)


def cut(sizes: Ints, policy: Policy, constraints: Constraints | None = None) -> Pieces:
    """Drop, truncate, split or refuse the examples that `policy` has no room for."""
    constraints = constraints or Constraints()
    constraints.check(len(sizes))
    return replace(_cut(sizes, policy), groups=constraints.groups, keys=constraints.keys)


def _cut(sizes: Ints, policy: Policy) -> Pieces:
    histogram, kinds = classify(sizes)
    if len(sizes) > 1 and not histogram.sizes.any():
        warnings.warn(
            "Every example has the size 0, so no budget or length limits a batch. Were the sizes taken before "
            "tokenising, or from an empty field? Give the sizes that the model will see.",
            stacklevel=2,
        )
    pieces = Pieces(len(sizes), histogram, kinds, np.empty((0, 2), np.int64), Oversized())
    clipped = policy.clip(histogram.sizes)
    over = (clipped != histogram.sizes).any(axis=1)
    if not over.any():
        return pieces

    def refuse(bad: Array, remedy: str) -> None:
        if bad.any():
            example, others = int(bad[kinds].argmax()), int(histogram.counts[bad].sum()) - 1
            size, largest = (np.squeeze(s).tolist() for s in (sizes[example], histogram.sizes[bad].max(axis=0)))
            more = f"So are {others:,} more, up to the size {largest}. " if others else ""
            cause = f"has the size {size}, too large for {policy.limits()}"
            raise BadExample(example_number(example), "too large", cause, more + remedy, example, joint=" ")

    def cells(of: Ints) -> int:
        return int((policy.cells(of[over]) * histogram.counts[over]).sum().round())

    affected = int(histogram.counts[over].sum())
    if policy.oversize == "drop":
        return replace(pieces.without(over[kinds]), oversized=Oversized(affected, cells(histogram.sizes)))
    refuse(
        (clipped == UNFIT).any(axis=1),
        'The budget is too small for one row. Raise it, pass oversize="drop", or truncate to a max_length that fits.',
    )
    if policy.oversize == "error":
        refuse(over, 'Raise the limit, or pass oversize="truncate", "split" or "drop".')
    if policy.oversize == "truncate":
        merged, becomes = histogram.merged(clipped)
        lost, keeps_end = cells(histogram.sizes) - cells(clipped), policy.keep == "end"
        losses = Oversized(truncated=affected, truncated_cells=lost, keeps_end=keeps_end)
        uncut = sizes.copy() if keeps_end else None
        return replace(pieces, histogram=merged, kinds=relabel(kinds, becomes), oversized=losses, uncut=uncut)
    if sizes.shape[1] > 1:
        refuse(over, 'Parts along several dimensions would not line up. Pass oversize="truncate" or "drop".')
    return _split(sizes[:, 0], int(clipped[over][0, 0]))


def _split(sizes: Ints, length: int) -> Pieces:
    long = np.flatnonzero(sizes > length)
    parts = (sizes[long].astype(np.int64) - 1) // length
    if len(sizes) + parts.sum() > MAX_SIZE:
        raise ValueError(f"Splitting at {length} makes more than {MAX_SIZE:,} pieces. Allow longer ones.")
    ids, offsets = np.repeat(long, parts), ranges(1, parts) * length
    lengths = np.minimum(np.concatenate([sizes, (sizes[ids] - offsets).astype(np.int32)]), length)
    histogram, kinds = classify(lengths[:, None])
    further = np.stack([ids, offsets], axis=1)
    return Pieces(len(sizes), histogram, kinds, further, Oversized(split=len(long), split_length=length))
