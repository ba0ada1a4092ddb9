"""`Pack` for a window: packed in one quick pass, with its rows in an order that keeps the sources' shares even."""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.kernels import index, int64, kernel
from infeed.arrays.random import below
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import EpochRandom, Layout, packed_layout
from infeed.planning.pack.policy import Pack
from infeed.planning.pack.regroup import Regrouping
from infeed.planning.pieces import Pieces
from infeed.planning.policy import FrozenShapes, Tail
from infeed.planning.room_tree import first_with_room, set_room
from infeed.planning.sizes import MAX_SIZE
from infeed.planning.windows.provenance import ExampleOrigins

_SCALE = 1 << 30
_CHOICES = 8  # rows looked at for each place


@kernel
def _first_fit(sizes: Ints, length: int, segments: int, tree: Ints, counts: Ints, rows: Ints) -> None:
    """Put each piece in the first row that has room. `tree` must have enough."""
    tree[:], counts[:] = length, 0
    for piece in range(len(sizes)):
        row = rows[piece] = first_with_room(tree, sizes[piece], int64(0))
        counts[row] += 1
        set_room(tree, row, tree[len(counts) + row] - sizes[piece] if counts[row] < segments else -1)


@kernel
def _even_order(
    rows: Ints,
    cursors: Ints,
    free: Ints,
    ends: Ints,
    grid: Ints,
    pieces: tuple[Ints, Ints, Array],
    sums: Array,
    key: int,
) -> None:
    """Fill `grid`, `[steps, lanes, places]`, with each lane's `rows[cursors[lane] : ends[lane]]`, and -1 after them.

    Those before `free[lane]` and the last keep their turns. For any other place, a few are drawn, and the one is taken
    that does most to even the shares. `sums` is each source's share, and a line of zeros.
    """
    (starts, sources, amounts), shares, handed = pieces, sums[0], sums[1]
    total = weighted = square = 0.0
    for source in range(len(shares)):
        square += shares[source] ** 2
    for step in range(grid.shape[0]):
        for lane in range(grid.shape[1]):
            for place in range(grid.shape[2]):
                at = cursors[lane]
                if at == ends[lane]:
                    grid[step, lane, place] = -1
                    continue
                best, least = at, np.inf
                for choice in range((_CHOICES if len(shares) > 1 else 1) if free[lane] <= at < ends[lane] - 1 else 0):
                    drawn, push = at + below(key, at * _CHOICES + choice, ends[lane] - 1 - at), 0.0
                    for i in range(starts[rows[drawn]], starts[rows[drawn] + 1]):
                        source = sources[index(i)]
                        push += amounts[index(i)] * (handed[source] - (shares[source] - square) * total - weighted)
                    if push < least:
                        best, least = drawn, push
                row, rows[best], cursors[lane] = rows[best], rows[at], at + 1
                grid[step, lane, place] = row
                for i in range(starts[row], starts[row + 1]):
                    handed[sources[i]] += amounts[i]
                    total, weighted = total + amounts[i], weighted + amounts[i] * shares[sources[i]]


@dataclass(frozen=True)
class RowsFit:
    """Carried pieces fill the first rows, so none waits twice, and a source's pass ends before its next begins."""

    policy: Pack  # with its segments held
    provenance: ExampleOrigins
    shards: int
    tail: Tail

    def held(self) -> FrozenShapes:
        return {}

    def _room(self, dims: int) -> tuple[Ints, int]:
        """The cells and the places of a row that pieces may take. Spare cells come with a spare place."""
        limits = self.policy.clip(np.full((1, dims), MAX_SIZE))[0]
        return limits, (self.policy.max_segments or 1) - bool((limits < self.policy.lengths(dims)).any())

    def _packed(self, sizes: Ints, carried: Array, lanes: Ints, count: int) -> tuple[Ints, Ints]:
        """First fit decreasing, lane by lane. Returns each piece's row, and where each lane's rows start."""
        limits, segments = self._room(sizes.shape[1])
        if len(limits) == 1:
            needs, length = sizes[:, 0], int(limits[0])
        else:  # A piece counts as its largest share of any limit, which is safe along all of them.
            needs, length = (-(-sizes * _SCALE // limits)).max(axis=1), _SCALE
        order = np.argsort((length - needs).astype(np.min_scalar_type(length)), kind="stable")
        order = order[np.argsort((2 * lanes + ~carried).astype(np.min_scalar_type(2 * count))[order], kind="stable")]
        bounds, needs = starts_of(np.bincount(lanes, minlength=count)), needs[order]
        rows, firsts = np.empty(len(order), np.int64), np.zeros(count + 1, np.int64)
        for lane in range(count):
            own = slice(bounds[lane], bounds[lane + 1])
            # Of the rows that have a place left, all but one are more than half full.
            most = 2 * int(needs[own].sum()) // length + len(needs[own]) // segments + 2
            tree = np.empty(2 << most.bit_length(), np.int64)
            _first_fit(needs[own], length, segments, tree, np.empty(len(tree) // 2, np.int64), rows[own])
            firsts[lane + 1] = firsts[lane] + rows[own].max(initial=-1) + 1
            rows[own] += firsts[lane]
        row_of = np.empty_like(rows)
        row_of[order] = rows
        return row_of, firsts

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        policy, provenance = self.policy, self.provenance
        live = pieces.grouped(np.zeros_like(pieces.histogram.counts), 1, random.key("pieces")).order
        examples, sizes = pieces.origins(live)[0], pieces.sizes(live).astype(np.int64)
        count = 1 if provenance.lanes is None else self.shards
        lanes = np.zeros(len(live), np.int64) if provenance.lanes is None else provenance.lanes[examples]
        carried = provenance.carried[examples]
        row_of, firsts = self._packed(sizes, carried, lanes, count)
        by_row = np.argsort(row_of.astype(np.min_scalar_type(firsts[-1])), kind="stable")
        starts, free = starts_of(np.bincount(row_of)), firsts[:-1].copy()
        np.maximum.at(free, lanes[carried], row_of[carried] + 1)

        rows, places = np.diff(firsts), self.shards // count * policy.rows
        if self.tail == "pad":
            steps = -(-int(rows.max()) // places)
        else:  # A lane's last row is seldom full, and waits for better company.
            steps = max(0, int(rows.min()) - (self.tail == "carry")) // places
        sources = provenance.sources[examples[by_row]].astype(np.int64)
        amounts = np.ones(len(live)) if provenance.counted is None else sizes[by_row] @ provenance.counted.astype(float)
        totals = np.bincount(sources, amounts)
        sums = np.stack([totals / max(1.0, totals.sum()), np.zeros_like(totals)])
        grid, key = np.empty((steps, count, places), np.int64), random.always("rows")
        _even_order(
            np.arange(firsts[-1]),
            firsts[:-1].copy(),
            free,
            firsts[1:].copy(),
            grid,
            (starts, sources, amounts),
            sums,
            key,
        )
        if steps and grid[-1].min() < 0:  # The last step's rows are spread over its shards.
            grid[-1] = grid[-1].reshape(count, policy.rows, -1).transpose(0, 2, 1).reshape(count, places)

        chosen = grid.ravel()
        lengths = np.append(np.diff(starts), 0)[chosen]
        order, starts = live[by_row[ranges(starts[chosen], lengths)]], starts_of(lengths).astype(np.int32)
        if policy.cost and count < self.shards and steps:
            regrouping = Regrouping(starts, pieces.sizes(order), *self._room(sizes.shape[1]))
            costs = policy.costs(pieces.histogram.sizes)[pieces.kinds[order]]
            regrouping.balance(costs, self.shards, policy.rows, random.always("balance"))
            moved, starts = regrouping.finish()
            order = order[moved]
        limits = policy.lengths(sizes.shape[1])
        fewest = int((-(-pieces.sizes(order).sum(axis=0) // limits)).max())
        spare_rows = int(np.count_nonzero(np.diff(starts))) - fewest
        return packed_layout(pieces, order, starts, policy.rows, limits, policy.max_segments or 1, spare_rows)
