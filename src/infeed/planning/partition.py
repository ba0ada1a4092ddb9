"""The second stage, where the user divides the pieces: into given steps by `per_step`, and by groups and keys.

Either way, the policy gets a table of the pieces and fills shards from it piece by piece.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from infeed.arrays.random import derive, permutation, shuffle_runs
from infeed.arrays.runs import ranges, rounded_to, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import EpochRandom, Layout, no_layout, packed_like, padded_layout
from infeed.planning.packing_state import PackingState
from infeed.planning.pieces import Codes, Pieces
from infeed.planning.policy import Arranger, FrozenShapes, Policy, Tail
from infeed.planning.sizes import MAX_SIZE, classify
from infeed.planning.swaps import shuffle_places
from infeed.planning.table import PieceTable, order_by, runs_of

_JOINS = 4  # rounds of joining short steps, beyond those that give a step as many examples as `shards`
_NEAR = 8  # A packed piece tries to swap places with so many that are next to it by size,
_NEAR_WORK = 1 << 19  # within this limit on pieces times rounds.
_FEW = 4  # Fewer extra shards than this are not worth a warning.


def _drawn(
    pieces: Pieces, per_step: int, key: int | None, whole_steps: bool = False, first: Array | None = None
) -> tuple[Ints, Ints]:
    """The pieces to be planned, step by step, and where each step starts. A step that has none is left out.

    The draw is among all the examples, so dropping some moves no other. Those that the mask `first` marks go first.
    """
    examples, step_of = permutation(pieces.examples, key), np.zeros(pieces.examples, np.int64)
    if pieces.gaps:
        examples = examples[~pieces.gaps.has(examples)]
    if first is not None:
        examples = examples[np.argsort(~first[examples], kind="stable")]
    step_of[examples] = np.arange(len(examples)) // per_step
    step_of = np.append(step_of, step_of[pieces.further[:, 0]])
    chosen = np.flatnonzero(pieces.live & (step_of < len(examples) // per_step) if whole_steps else pieces.live)
    chosen = chosen[order_by(step_of[chosen])]
    return chosen, runs_of(step_of[chosen])


def _table_of(pieces: Pieces, chosen: Ints, starts: Ints) -> PieceTable:
    return PieceTable.of(pieces, chosen, np.arange(len(starts) - 1).repeat(np.diff(starts)))


def _joined(starts: Ints, short: Array) -> Ints:
    """Where the steps start once each `short` one has joined the next, or the last one that before it.

    A step that has just been joined stays as it is, even if it was short.
    """
    kept = np.ones(len(starts), bool)
    for step in np.flatnonzero(short).tolist():
        if kept[step]:
            kept[min(step + 1, len(starts) - 2)] = False
    return starts[kept]


@dataclass(frozen=True)
class StepsFit:
    """Each step is `per_step` random examples, whatever the policy."""

    arranger: Arranger
    per_step: int
    shards: int
    whole_steps: bool  # whether an incomplete last step is left out
    filler: bool  # whether a shard may hold nothing else. If not, a step with too few pieces joins another.
    carried: Array | None  # a mask of the examples that go first

    def frozen_shapes(self) -> FrozenShapes:
        return self.arranger.frozen_shapes(None)

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        chosen, starts = _drawn(pieces, self.per_step, random.key("examples"), self.whole_steps, self.carried)
        if not len(chosen):
            return no_layout(pieces)
        for _ in range(self.shards.bit_length() + _JOINS):
            layout = self.arranger.arrange(pieces, _table_of(pieces, chosen, starts), self.shards)
            short = np.diff(starts) < np.diff(layout.steps)
            if self.filler or len(short) == 1 or not short.any():
                break
            starts = _joined(starts, short)
        return layout


def _keys_apart(table: PieceTable) -> PieceTable:
    """The table in an order that looks random, with each key at even distances, so that none piles up at its end."""
    table = table.take(permutation(len(table.pieces), derive("line")))
    if not len(table.keys):
        return table
    order = order_by(table.first_keys)
    runs = runs_of(table.first_keys[order])
    counts = np.diff(runs)
    phases = permutation(len(counts), derive("phases")) / len(counts)
    shares = (ranges(0, counts) + phases.repeat(counts)) / counts.repeat(counts)
    return table.take(order[order_by((shares * (1 << 16)).astype(np.int64))])


def _rows_of(layout: Layout) -> tuple[Ints, int]:
    """How many pieces each packed row has, and the rows in a shard. A padded shard counts as one row."""
    return layout.company, 1 if layout.row_starts is None else int(layout.shapes[0, 0])


@dataclass(frozen=True)
class ConstrainedFit:
    """A whole epoch under constraints. It is arranged once, and each deal makes swaps that keep it valid.

    So the number of steps and their shapes hold for every epoch, as they do without constraints.
    """

    arranger: Arranger
    base: Layout
    table: PieceTable  # by group, set of interchangeable pieces and key, with that set in place of the part
    row_of: Ints  # of each piece of the table, in `base`
    limits: Ints  # of a packed row; empty for padded shards
    shards: int
    tail: Tail

    @classmethod
    def of(cls, policy: Policy, pieces: Pieces, shards: int, tail: Tail, shuffle: bool) -> Self:
        arranger, chosen = policy.fill_pieces(pieces, shards, None), pieces.in_order(None)
        table = PieceTable.of(pieces, chosen, np.zeros_like(chosen))
        seated = _keys_apart(table) if shuffle else table
        base = arranger.arrange(pieces, seated, shards if tail == "pad" else 1)
        if base.all_shapes is not None and tail != "pad":  # Listed shapes come in rounds, none fair to drop.
            base, tail = arranger.arrange(pieces, seated, shards), "carry" if tail == "carry" else "pad"
        counts, row_of = _rows_of(base)[0], np.empty(len(pieces), np.int32)
        row_of[base.held_by(slice(None))] = np.arange(len(counts)).repeat(counts)
        table = table._replace(parts=arranger.interchangeable(pieces)[table.size_classes].astype(np.int64))
        table = table.take(order_by(table.groups, table.parts, *table.keys.T))
        largest = np.full((1, pieces.histogram.sizes.shape[1]), MAX_SIZE)
        limits = policy.clip(largest)[0] if policy.packs else largest[0, :0]
        return cls(arranger, base, table, row_of[table.pieces], limits, shards, tail)

    def frozen_shapes(self) -> FrozenShapes:
        return self.arranger.frozen_shapes(self.base)

    def _mixed(self, pieces: Pieces, key: int) -> Ints:
        """The row of each piece of the table, in one epoch."""
        table, base, row_of = self.table, self.base, self.row_of.copy()
        has_keys, packed = bool(len(table.keys)), base.row_starts is not None
        shuffle_runs(row_of, runs_of(table.groups, table.parts, *table.keys.T), derive(key, "alike"))
        passes = [runs_of(table.groups, table.parts)] if has_keys else []
        for turn in range(min(_NEAR, _NEAR_WORK // len(row_of)) if packed else 0):  # for sizes that are rare
            passes.append(runs_of(table.groups, (np.arange(len(row_of)) + derive(key, turn) % _NEAR) // _NEAR))
        if not passes:
            return row_of
        (counts, rows), sizes = _rows_of(base), rounded_to(pieces.histogram.sizes[:, : len(self.limits)], base.multiple)
        state = PackingState.of(sizes, table.size_classes, self.limits, MAX_SIZE, rows, table.keys)
        state.row_of[:] = row_of
        shuffle_places(state, len(counts), passes, has_keys, derive(key, "passes"))
        return state.row_of

    def _sequence(self, random: EpochRandom) -> Ints:
        """The shards of `base` that the epoch has, in their order."""
        base, (counts, rows) = self.base, _rows_of(self.base)
        real = counts if base.row_starts is None else np.count_nonzero(counts.reshape(-1, rows), axis=1)
        filler = base.shapes[:, 0] - real
        shape_of = np.zeros(len(real), np.int64) if base.all_shapes is None else classify(base.shapes)[1]
        sequence = permutation(len(real), random.always("shards"))
        if self.tail != "pad":  # Each shape leaves out a step at most: shards with most filler, and else any.
            sequence = sequence[np.lexsort((-filler[sequence], shape_of[sequence]))]
            runs = runs_of(shape_of[sequence])
            lost = np.diff(runs) % self.shards
            if self.tail == "carry" or self.shards == 1:  # Even whole steps leave one out, if it has filler.
                lost[(lost == 0) & (filler[sequence[runs[:-1]]] > 0)] = self.shards
            sequence = np.delete(sequence, ranges(runs[:-1], lost))
            sequence = sequence[permutation(len(sequence), random.always("kept"))]
        sequence = sequence if random.shuffle else np.sort(sequence)
        steps = sequence[np.argsort(shape_of[sequence], kind="stable")].reshape(-1, self.shards)
        return np.asarray(steps[permutation(len(steps), random.key("steps"))].ravel())

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        base, sequence, key = self.base, self._sequence(random), random.key("pieces")
        if not len(sequence):
            return no_layout(pieces)
        row_of, (counts, rows) = self.row_of if key is None else self._mixed(pieces, key), _rows_of(base)
        order = self.table.pieces[order_by(row_of)].astype(np.int32)
        chosen = ranges(sequence.astype(np.int64) * rows, np.full(len(sequence), rows))
        order, starts = order[ranges(starts_of(counts)[chosen], counts[chosen])], starts_of(counts[chosen])
        if base.row_starts is not None:
            return packed_like(base, pieces, order, starts, base.spare_rows)
        shapes = base.shapes[sequence]
        return self.arranger.tightened(padded_layout(pieces, order, starts, shapes[:, 0], shapes[:, 1:]), self.shards)


def _label(field: Codes, example: int) -> str:
    label = field.labels[int(field.codes[example])]
    text = repr(label.item() if isinstance(label, np.generic) else label)
    return text if len(text) <= 80 else text[:77] + "..."


def warn_of_strain(policy: Policy, pieces: Pieces, shards: int, per_step: int | None, shuffle: bool) -> None:
    """Warn if the constraints leave shards mostly empty, and name the value that does it."""
    sample = _drawn(pieces, per_step or pieces.examples, derive("sample") if per_step and shuffle else None)
    table, shares = _table_of(pieces, *sample), policy.load(pieces.histogram.sizes)
    table = table.take(order_by(table.parts, table.groups))
    runs = runs_of(table.parts, table.groups)
    steps, loads = runs_of(table.parts[runs[:-1]]), np.add.reduceat(shares[table.size_classes], runs[:-1])

    def total(needs: Array) -> int:
        return int((np.maximum(np.ceil(np.add.reduceat(needs, steps[:-1]) / shards - 1e-9), 1) * shards).sum())

    whole, commonest = np.maximum(np.ceil(loads - 1e-9), 1), table.commonest(runs)
    free, by_groups, forced = total(loads), total(whole), total(np.maximum(whole, commonest))
    if forced < max(policy.strain_limit * free, free + _FEW):
        return
    examples, where = pieces.origins(table.pieces)[0], " in one step" if len(steps) > 2 else ""
    if pieces.keys and forced - by_groups >= by_groups - free:
        run = int((commonest - whole).argmax())
        own = examples[runs[run] : runs[run + 1]]
        field = max(pieces.keys, key=lambda field: np.bincount(field.codes[own]).max())
        example = own[(field.codes[own] == np.bincount(field.codes[own]).argmax()).argmax()]
        cause = (
            f"unique_by({field.name!r}): the value {_label(field, example)} occurs {commonest[run]:,} "
            f"times{where}, and each needs a shard of its own"
        )
        remedy = "Keep fewer examples of common values"
    else:
        assert pieces.groups is not None
        run = int(loads.argmin())
        cause = (
            f"group_by({pieces.groups.name!r}): the value {_label(pieces.groups, examples[runs[run]])} has only "
            f"{runs[run + 1] - runs[run]:,} example(s){where}, and each value needs shards of its own"
        )
        remedy = "Merge rare values, raise per_step" if where else "Merge rare values"
    warnings.warn(
        f"{cause}. So the plan takes at least {forced:,} shards where about {free:,} would do, and the difference is "
        f"filler or small batches. {remedy}, or make shards smaller.",
        stacklevel=2,
    )
