"""The first stage: cutting examples into the pieces that a policy has room for.

Piece `i < n` is example `i`, or its first part. The further parts of split examples follow, by example and then
by offset. Loader states store a bit for each piece, so this numbering must stay as it is.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.kernels import index, int64, kernel
from infeed.arrays.random import shuffle_runs
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, example_number
from infeed.planning.sizes import MAX_SIZE, UNFIT, Histogram, classify, count, relabel


class SizeLimits(Protocol):
    """The part of a `Policy` that cutting needs."""

    @property
    def oversize(self) -> str: ...
    @property
    def keep(self) -> str: ...
    def clip(self, sizes: Ints) -> Ints: ...
    def cells(self, sizes: Ints) -> Array: ...
    def limits(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Codes:
    """The values of a field: example `i` has `labels[codes[i]]`. The name and the labels serve only in messages."""

    name: str
    codes: Ints
    labels: Sequence[Any]

    def __post_init__(self) -> None:
        codes = np.asarray(self.codes).astype(np.int64, casting="same_kind", copy=False)
        if codes.ndim != 1 or codes.min(initial=0) < 0 or codes.max(initial=-1) >= min(len(self.labels), 1 << 31):
            raise ValueError(f"The codes of {self.name!r} must be one index into its labels for each example.")
        object.__setattr__(self, "codes", codes)


@dataclass(frozen=True)
class Constraints:
    """Who may share a shard."""

    groups: Codes | None = None  # a shard holds one value of these
    keys: tuple[Codes, ...] = ()  # and no value of any of these twice

    def check(self, examples: int) -> None:
        for field in (self.groups, *self.keys):
            if field is not None and len(field.codes) != examples:
                raise ValueError(f"{field.name!r} has {len(field.codes):,} values for {examples:,} examples.")


@kernel
def _counting_sort(size_classes: Ints, group_of: Ints, cursors: Ints, order: Ints, sorted_size_classes: Ints) -> None:
    for piece in range(len(size_classes)):
        size_class = size_classes[piece]
        if size_class < len(group_of):
            group = index(group_of[index(size_class)])
            at = index(cursors[group])
            order[at], cursors[group] = piece, int64(at) + 1
            if len(sorted_size_classes):
                sorted_size_classes[at] = size_class


class Grouped(NamedTuple):
    order: Ints
    starts: Ints  # of each group
    size_classes: Ints  # of `order`, if asked for. Carrying them along is quicker than looking them up afterwards.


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
    """The pieces of some examples. Those that are left out keep their numbers."""

    examples: int
    histogram: Histogram  # of the pieces to be planned
    size_classes: Ints  # of each piece; one past the last size class for a piece that is left out
    further: Ints  # [pieces - examples, 2]: the example and offset of each further part
    oversized: Oversized
    groups: Codes | None = None  # of each example; see `Constraints`
    keys: tuple[Codes, ...] = ()
    uncut: Ints | None = None  # the sizes of the examples, if some keep only their end
    gaps: IdSet = NOTHING  # numbers that stand for no example

    @classmethod
    def of_parts(cls, offsets: Ints, sizes: Ints, split: int, length: int) -> tuple[Self, Ints]:
        """One part of each example, and the piece that each is. So many examples were `split` at this `length`."""
        later, (histogram, size_classes) = np.flatnonzero(offsets), classify(sizes[:, None])
        numbers, size_classes = np.arange(len(sizes)), np.append(size_classes, size_classes[later]).astype(np.int32)
        numbers[later], size_classes[later] = len(sizes) + np.arange(len(later)), len(histogram.counts)
        further = np.column_stack([later, offsets[later]])
        return cls(len(sizes), histogram, size_classes, further, Oversized(split=split, split_length=length)), numbers

    def __len__(self) -> int:
        return len(self.size_classes)

    @property
    def live(self) -> Array:
        """A mask of the pieces that are to be planned."""
        return self.size_classes < len(self.histogram.counts)

    @property
    def is_constrained(self) -> bool:
        return self.groups is not None or bool(self.keys)

    def sizes(self, pieces: Ints) -> Ints:
        return self.histogram.sizes.take(self.size_classes.take(pieces), axis=0)

    def origins(self, pieces: Ints) -> tuple[Ints, Ints | None]:
        """The example that each piece is from, and its offset there as `[m, 1]` unless nothing is split."""
        ids = pieces.astype(np.int64, copy=bool(len(self.further)))
        if not len(self.further):
            return ids, None
        offsets, further = np.zeros((len(ids), 1), np.int64), ids >= self.examples
        ids[further], offsets[further, 0] = self.further[ids[further] - self.examples].T
        return ids, offsets

    def grouped(self, group_of: Ints, groups: int, key: int | None, with_size_classes: bool = False) -> Grouped:
        """The pieces by the group of their size class, shuffled inside each group."""
        counts = np.zeros(groups, np.int64)
        np.add.at(counts, group_of, self.histogram.counts)
        starts = starts_of(counts)
        order = np.empty(starts[-1], np.int32)
        size_classes = np.empty(starts[-1] if with_size_classes else 0, self.size_classes.dtype)
        _counting_sort(self.size_classes, group_of.astype(np.int64), starts.copy(), order, size_classes)
        if key is not None:
            shuffle_runs(order, starts, key, size_classes)
        return Grouped(order, starts, size_classes)

    def in_order(self, key: int | None) -> Ints:
        """The live pieces, shuffled by `key`. Without one, they are in the order of their examples and offsets."""
        order = self.grouped(np.zeros_like(self.histogram.counts), 1, key).order
        return order[np.argsort(self.origins(order)[0], kind="stable")] if key is None and len(self.further) else order

    def without(self, gone: Array) -> Self:
        """Leave out these pieces, given by a mask or by their numbers. All keep their numbers."""
        size_classes, left_out = self.size_classes.astype(np.int32), len(self.histogram.counts)
        size_classes[gone] = left_out
        counts = count(size_classes, left_out + 1)[:-1]
        used = counts > 0
        size_classes = relabel(size_classes, np.append(np.cumsum(used) - 1, used.sum()))
        return replace(self, histogram=Histogram(self.histogram.sizes[used], counts[used]), size_classes=size_classes)


def cut(
    sizes: Ints,
    policy: SizeLimits,
    constraints: Constraints | None = None,
    done: Ints | None = None,
    left_out: IdSet = NOTHING,
) -> Pieces:
    """Drop, truncate, split or refuse the examples that `policy` has no room for. Those `left_out` get no piece.

    `done` is for a policy that splits. Its lines are the sorted and disjoint `(example, start, end)` that have been
    handed out already. The first piece of such an example is left out, and the rest of it becomes further pieces.
    """
    constraints = constraints or Constraints()
    constraints.check(len(sizes))
    if left_out:
        sizes, done = sizes.copy(), None if done is None else done[~left_out.has(done[:, 0])]
        sizes[left_out.ids()] = 0
    pieces = _cut(sizes, policy)
    if done is not None and len(done):
        pieces = _split(sizes[:, 0], pieces.oversized.split_length, done)
    pieces = pieces.without(left_out.ids()) if left_out else pieces
    return replace(pieces, groups=constraints.groups, keys=constraints.keys, gaps=left_out)


def _cut(sizes: Ints, policy: SizeLimits) -> Pieces:
    histogram, size_classes = classify(sizes)
    if len(sizes) > 1 and not histogram.sizes.any():
        warnings.warn(
            "Every example has the size 0, so no budget or length limits a batch. Were the sizes taken before "
            "tokenising, or from an empty field? Give the sizes that the model will see.",
            stacklevel=2,
        )
    pieces = Pieces(len(sizes), histogram, size_classes, np.empty((0, 2), np.int64), Oversized())
    clipped = policy.clip(histogram.sizes)
    over = (clipped != histogram.sizes).any(axis=1)
    if not over.any():
        return pieces

    def refuse(bad: Array, remedy: str) -> None:
        if bad.any():
            example, others = int(bad[size_classes].argmax()), int(histogram.counts[bad].sum()) - 1
            size, largest = (np.squeeze(s).tolist() for s in (sizes[example], histogram.sizes[bad].max(axis=0)))
            more = f"So are {others:,} more, up to the size {largest}. " if others else ""
            cause = f"has the size {size}, too large for {policy.limits()}"
            raise BadExample(example_number(example), "too large", cause, more + remedy, example, joint=" ")

    def cells(of: Ints) -> int:
        return int((policy.cells(of[over]) * histogram.counts[over]).sum().round())

    affected = int(histogram.counts[over].sum())
    if policy.oversize == "drop":
        return replace(pieces.without(over[size_classes]), oversized=Oversized(affected, cells(histogram.sizes)))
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
        return replace(
            pieces, histogram=merged, size_classes=relabel(size_classes, becomes), oversized=losses, uncut=uncut
        )
    if sizes.shape[1] > 1:
        refuse(over, 'Parts along several dimensions would not line up. Pass oversize="truncate" or "drop".')
    return _split(sizes[:, 0], int(clipped[over][0, 0]), np.zeros((0, 3), np.int64))


def not_done(done: Ints, sizes: Ints) -> Ints:
    """What lies before each of these token ranges, and after an example's last, likewise as `(example, start, end)`."""
    follows, is_last = np.diff(done[:, 0], prepend=-1) == 0, np.diff(done[:, 0], append=-1) != 0
    examples = np.append(done[:, 0], done[is_last, 0])
    starts = np.append(np.roll(done[:, 2], 1) * follows, done[is_last, 2])
    ends = np.minimum(np.append(done[:, 1], np.full(np.count_nonzero(is_last), MAX_SIZE)), sizes[examples])
    return np.column_stack([examples, starts, ends]).compress(ends > starts, axis=0)


def _split(sizes: Ints, length: int | None, done: Ints) -> Pieces:
    """`length` is None if every example fits."""
    most, begun = length or MAX_SIZE, np.unique(done[:, 0])
    long = np.setdiff1d(np.flatnonzero(sizes > most), begun, assume_unique=True)
    # Further pieces come from what is not done, and from what lies after a first piece.
    rest = np.concatenate([not_done(done, sizes), np.column_stack([long, np.full_like(long, most), sizes[long]])])
    examples, starts, ends = rest[np.argsort(rest[:, 0], kind="stable")].T
    parts = -(-(ends - starts) // most)
    if len(sizes) + parts.sum() > MAX_SIZE:
        raise ValueError(f"Splitting at {most} makes more than {MAX_SIZE:,} pieces. Allow longer ones.")
    offsets = starts.repeat(parts) + ranges(0, parts) * most
    lengths = np.minimum(np.concatenate([sizes, (ends.repeat(parts) - offsets).astype(np.int32)]), most)
    histogram, size_classes = classify(lengths[:, None])
    further = np.stack([examples.repeat(parts), offsets], axis=1)
    pieces = Pieces(
        len(sizes), histogram, size_classes, further, Oversized(split=len(long) + len(begun), split_length=length)
    )
    return pieces.without(np.isin(np.arange(len(pieces)), begun)) if len(begun) else pieces
