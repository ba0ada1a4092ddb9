"""The arranger of `Pack`: it turns tables into layouts of packed rows, and evens out or mixes such layouts."""

from dataclasses import dataclass, replace

import numpy as np

from infeed.arrays.runs import rounded_to, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.balance import in_even_places, rounded_up
from infeed.planning.layout import Layout, check_rows, packed_layout
from infeed.planning.pack.filling import fewest_rows, fill, runs_of_table, save_shards, spread_anew
from infeed.planning.packing_state import PackingState
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger, FrozenShapes
from infeed.planning.swaps import level, mix_rows
from infeed.planning.table import PieceTable, order_by, runs_of

_BALANCE_WORK = 1 << 27  # tries at evening out the steps of a whole layout
_ROW_TRIES, _SHARD_TRIES = 1 << 8, 1 << 15  # the least of those for each row, and the most for each shard
_MOST_TRIES = 1 << 20  # for one step, unless its rows need more
_SPARE = 1 / 32  # the share of empty rows from which evening out may use them


@dataclass(frozen=True)
class PackedRows(Arranger):
    """A shard is `rows` rows, each of which holds `limits` and `segments`."""

    limits: Ints
    rows: int
    segments: int
    spare: tuple[int, ...]  # cells that a row has beyond its limits. If there are any, it has one more place too.
    costs: Array  # of each size class
    weights: Array  # of each size class: its largest share of a limit
    exact: bool  # whether a layout has just `segments` places in a row, and not as many as it needs
    multiple: int  # to which sizes are rounded up

    def frozen_shapes(self, layout: Layout | None) -> FrozenShapes:
        return {"max_segments": layout.segments if layout else self.segments + bool(self.spare)}

    def interchangeable(self, pieces: Pieces) -> Ints:
        return np.argsort(np.argsort(self.weights, kind="stable"))

    def layout(self, pieces: Pieces, order: Ints, row_starts: Ints, spare_rows: int) -> Layout:
        """The layout whose rows are these runs of `order`."""
        segments = (self.segments if self.exact else int(np.diff(row_starts).max())) + bool(self.spare)
        lengths = self.limits + (self.spare or 0)
        return packed_layout(pieces, order, row_starts, self.rows, lengths, segments, self.multiple, spare_rows)

    def _state(self, pieces: Pieces, table: PieceTable) -> PackingState:
        sizes = rounded_to(pieces.histogram.sizes, self.multiple)
        return PackingState.of(sizes, table.size_classes, self.limits, self.segments, self.rows, table.keys)

    def _costs(self, table: PieceTable) -> Array:
        """Pieces that cost nothing are spread too."""
        return np.asarray((self.costs + (self.costs.max() or 1) * 1e-9)[table.size_classes])

    def _layout(self, pieces: Pieces, chosen: Ints, row_of: Ints, shards: int, least_rows: int) -> Layout:
        lengths = np.bincount(row_of, minlength=shards * self.rows)
        order = chosen[order_by(row_of)].astype(np.int32, copy=False)
        return self.layout(pieces, order, starts_of(lengths), int(np.count_nonzero(lengths) - least_rows))

    def arrange(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool = False) -> Layout:
        grouped = pieces.groups is not None
        table = table.falling(self.weights, by_group=grouped)
        starts, state = runs_of(table.parts, *[table.groups] * grouped), self._state(pieces, table)
        least_rows = fewest_rows(state, starts)
        width = 1 if grouped else shards  # The groups of a step make up its rounds together.
        least = -(-np.maximum(-(-least_rows // self.rows), table.commonest(starts)) // width) * width
        check_rows(least.sum(dtype=float) * self.rows)
        runs = runs_of_table(table, self.weights[table.size_classes], starts, least)
        counts = -(-fill(state, runs, least, across=least * (not quick)) // width) * width  # the shards of each run
        parts = runs_of(table.parts[starts[:-1]]) if grouped else np.arange(len(starts))
        if not quick:
            counts, costs = save_shards(state, runs, counts, least, width), self._costs(table)
            if grouped:
                counts = rounded_up(counts, np.add.reduceat(costs, starts[:-1]), np.diff(starts), parts, shards)
            check_rows(counts.sum(dtype=float) * self.rows)
            places = counts if grouped else np.full_like(counts, shards)
            spread_anew(state, runs, costs, counts, places)
            level(state, starts, counts, places, costs, 8 * runs.patience, is_tight=False, opens_rows=True)
        firsts = starts_of(counts)
        row_of = state.row_of + (firsts[:-1] * self.rows).repeat(np.diff(starts))
        if grouped:
            shard_costs = np.bincount(row_of // self.rows, self._costs(table), firsts[-1])
            moved = np.argsort(in_even_places(shard_costs, firsts[parts], shards))
            row_of = moved[row_of // self.rows] * self.rows + row_of % self.rows
        return replace(self._layout(pieces, table.pieces, row_of, firsts[-1], least_rows.sum()), steps=firsts[parts])

    def evened(self, layout: Layout, shard_starts: Ints, quick: bool) -> Layout:
        """`layout`, with the shards of each run even in cost.

        The pieces keep to as many rows as they have, unless the empty ones are so many that it matters to the whole.
        """
        assert layout.row_starts is not None
        pieces, lengths, counts = layout.pieces, np.diff(layout.row_starts), np.diff(shard_starts)
        first_rows, row_of = shard_starts * self.rows, np.empty(len(layout.pieces), np.int32)
        row_of[layout.order] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        starts = layout.row_starts[first_rows].astype(np.int64)
        table = PieceTable.of(pieces, layout.order, np.arange(len(counts)).repeat(np.diff(starts)))
        table = table.falling(self.weights)
        bases = first_rows[table.parts].astype(np.int32)
        state, costs, opens_rows = self._state(pieces, table), self._costs(table), bool((lengths == 0).mean() > _SPARE)
        state.row_of[:] = row_of[table.pieces] - bases
        if opens_rows:
            runs = runs_of_table(table, self.weights[table.size_classes], starts, counts)
            spread_anew(state, runs, costs, counts, counts)
        each = max(_ROW_TRIES * self.rows, 0 if quick else min(_SHARD_TRIES, _BALANCE_WORK // len(layout.firsts)))
        tries = np.minimum(each * counts, np.maximum(_MOST_TRIES, _ROW_TRIES * self.rows * counts))
        level(state, starts, counts, counts, costs, tries, is_tight=True, opens_rows=opens_rows)
        least_rows = int(np.count_nonzero(lengths)) - layout.spare_rows
        return self._layout(pieces, table.pieces, state.row_of + bases, len(layout.firsts), least_rows)

    def mixed(self, layout: Layout, rounds: int, key: int) -> Layout:
        """`layout` after resplitting random pairs of rows, each row `rounds` times."""
        assert layout.row_starts is not None
        pieces, lengths = layout.pieces, np.diff(layout.row_starts)
        sizes = rounded_to(pieces.histogram.sizes, self.multiple)
        state = PackingState.of(sizes, pieces.size_classes[layout.order], self.limits, self.segments)
        state.row_of[:] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        mix_rows(state, len(lengths), rounds, key)
        least_rows = int(np.count_nonzero(lengths)) - layout.spare_rows
        return self._layout(pieces, layout.order, state.row_of, len(layout.firsts), least_rows)
