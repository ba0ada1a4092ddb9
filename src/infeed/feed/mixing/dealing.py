"""Which rows of a source each lane has in a window that goes by totals, and what those rows hold.

A window's rows are each of one source, in an even order. A source's rows follow its line, so its passes come in turn.
In each *round* of steps, the rows of a pass are dealt so that a lane's lie next to each other on the line. They are cut
into *parcels*, each of which is packed on its own. Only that last stage reads sizes, and only those of the parcel.

What some steps have handed out of a source thus follows from its `Deal` and its own sizes, whatever has become of the
other sources. A state holds no more than that, so none of this must ever change.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from infeed.arrays.id_sets import IdSet
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Ints
from infeed.feed.mixing.line import Line, Out, Parts
from infeed.feed.progress import DENSITY_ROWS, Deal
from infeed.planning.pack.given_rows import into_rows
from infeed.planning.table import order_by
from infeed.sources.order import permuted

_GOLDEN = 2654435769  # of 2**32. Its multiples are spread evenly round a circle.
_MOST_KEPT = 256  # parcels, from one count of what has been handed out to the next


class _Passes(NamedTuple):
    """Passes, or parts of them, that follow each other and have the same length."""

    number: int  # of the first
    times: int
    cell: int  # on the line, where the first starts
    cells: int  # in each
    row: int  # the first, among those that the window has of the source
    rows: int  # in each


def _passes(line: Line, start: int, density: int) -> Iterator[_Passes]:
    """The last has no end."""
    row = 0
    for number, cell, cells, repeats in line.passes_from(start):
        rows = -(-cells * DENSITY_ROWS // density)
        yield _Passes(number, 1 << 62 if repeats else 1, cell, cells, row, rows)
        row += rows


def rows_between(line: Line, start: int, end: int, density: int) -> int:
    """How many rows these cells take."""
    one = next(one for one in _passes(line, start, density) if end <= one.cell + one.times * one.cells)
    whole, rest = divmod(end - one.cell, one.cells)
    return one.row + whole * one.rows - (-rest * DENSITY_ROWS // density)


def cell_after(line: Line, start: int, rows: int, density: int) -> int:
    """Where so many rows end."""
    one = next(one for one in _passes(line, start, density) if rows <= one.row + one.times * one.rows)
    whole, rest = divmod(rows - one.row, one.rows)
    return one.cell + whole * one.cells + rest * one.cells // one.rows


def paths(rows: list[int]) -> list[list[tuple[int, int, bool]]]:
    """The `Deal.path` of each source, given how many rows each has."""
    if len(rows) == 1:
        return [[]]
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    fork = sum(rows), sum(halves[0])
    return [[(*fork, bool(side)), *path] for side, half in enumerate(halves) for path in paths(half)]


class Parcel(NamedTuple):
    """Some of a source's rows, packed."""

    number: int  # of the pass
    parts: Parts  # row by row
    starts: Ints  # of each row


class _Round(NamedTuple):
    """Where a source's rows are in the steps of a round. A step's *places* run across its lanes, row by row."""

    first: int  # step
    rows: Ints  # of the source before each step, and last before the next round
    places: Ints  # where they start in each step
    turns: Ints  # by how much each step's lanes are turned, so that all get the sources in turn


class _Portion(NamedTuple):
    """The rows of one pass in one round, in the order in which they lie on the line."""

    of: _Passes  # a single one
    first: int  # among the rows that the window has of the source
    seats: Ints  # where the rows of each seat start among its own, and last where they end


class Dealer:
    """Answers for one source of one window. A lane's *seat* is its turn among the places, and on the line."""

    def __init__(self, line: Line, deal: Deal) -> None:
        self.line, self.deal = line, deal
        self._round: _Round | None = None
        self._stride = next(
            n for n in range(deal.lanes * _GOLDEN >> 32, 2 * deal.lanes) if math.gcd(n, deal.lanes) == 1
        )
        self._parcels: dict[int, Parcel] = {}  # by their first rows: those that were used last

    def rows_before(self, steps: Ints) -> tuple[Ints, Ints]:
        """The rows that so many steps have of this source, and of the sources before it."""
        deal = self.deal
        rows, ahead = np.minimum(steps * (deal.lanes * deal.shard_rows), deal.all_rows), np.zeros_like(steps)
        for both, first, is_second in deal.path:
            taken = (rows * first + both // 2) // max(1, both)
            rows, ahead = (rows - taken, ahead + taken) if is_second else (taken, ahead)
        return rows, ahead

    def _round_of(self, step: int) -> _Round:
        deal, first = self.deal, step - step % self.deal.round_steps
        if (found := self._round) is None or found.first != first:
            steps = np.arange(
                first, min(first + deal.round_steps, -(-deal.all_rows // (deal.lanes * deal.shard_rows))) + 1
            )
            rows, ahead = self.rows_before(steps)
            turns = (steps[:-1] * _GOLDEN & 0xFFFFFFFF) * deal.lanes >> 32
            found = self._round = _Round(first, rows, np.diff(ahead), turns)
        return found

    def _by_seat(self, round: _Round, first: int, end: int) -> Ints:
        """How many of these rows each seat has."""
        lanes, (low, high) = self.deal.lanes, np.searchsorted(round.rows, [first + 1, end]).tolist()
        steps, bounds = slice(low - 1, max(low - 1, high)), np.clip(round.rows[low - 1 : high + 1], first, end)
        starts = (round.places[steps] + bounds[:-1] - round.rows[steps] - round.turns[steps]) % lanes
        each, more = np.divmod(np.diff(bounds), lanes)
        changes = np.bincount(starts, minlength=2 * lanes) - np.bincount(starts + more, minlength=2 * lanes)
        return np.asarray(np.cumsum(changes).reshape(2, lanes).sum(axis=0) + each.sum())

    def _portion(self, round: _Round, row: int) -> _Portion:
        deal = self.deal
        one = next(one for one in _passes(self.line, deal.start, deal.density) if row < one.row + one.times * one.rows)
        whole = (row - one.row) // one.rows
        cell, first = one.cell + whole * one.cells, one.row + whole * one.rows
        one = _Passes(
            one.number + whole, 1, cell, min(one.cells, deal.end - cell), first, min(one.rows, deal.rows - first)
        )
        first, end = max(first, int(round.rows[0])), min(first + one.rows, int(round.rows[-1]))
        return _Portion(one, first, starts_of(self._by_seat(round, first, end)))

    def _parcels_at(self, portion: _Portion, rows: Ints) -> tuple[Ints, Ints]:
        """Where the parcels of these rows start and end. Lanes that have few rows share one."""
        deal = self.deal
        teams = min(max(1, int(portion.seats[-1]) // deal.least_rows), deal.lanes)
        bounds = portion.seats[np.arange(teams + 1) * deal.lanes // teams]
        team = np.searchsorted(bounds, rows, side="right") - 1
        first, length = bounds[team], bounds[team + 1] - bounds[team]
        count = np.maximum(length // deal.parcel_rows, 1)
        number = ((rows - first + 1) * count - 1) // length
        return first + number * length // count, first + (number + 1) * length // count

    def _cells_at(self, portion: _Portion, rows: Ints) -> Ints:
        """Where these rows start in their pass."""
        one, rows = portion.of, rows + portion.first - portion.of.row
        each, rest = divmod(one.cells, one.rows)
        return np.asarray(one.cell - self.line.start_of(one.number) + rows * each + rows * rest // one.rows)

    def _packed(self, portion: _Portion, firsts: Ints, ends: Ints, kept: dict[int, Parcel]) -> Iterator[Parcel]:
        """The parcels between these ascending rows. They are added to `kept`."""
        deal, order, number, known = self.deal, self.line.order, portion.of.number, self._parcels
        is_new = np.array([portion.first + first not in known for first in firsts.tolist()], bool)
        starts = self._cells_at(portion, firsts)
        new = self.line.parts(number, starts[is_new], self._cells_at(portion, ends[is_new]))
        for first, end, start in zip(firsts.tolist(), ends.tolist(), starts.tolist(), strict=True):
            if (parcel := known.get(portion.first + first)) is None:
                key, count, parts = (order.key, order.first_pass + number, start), end - first, next(new)
                parts = parts.take(permuted(np.arange(len(parts.ids)), len(parts.ids), *key, 0))
                packed = into_rows(parts.sizes, count, deal.length, deal.multiple, deal.places)
                rows = permuted(np.arange(count), count, *key, 1)[packed.rows]
                owners, offsets, sizes, _ = packed.take(order_by(rows))
                parts = Parts(parts.ids[owners], parts.offsets[owners] + offsets, sizes, parts.wholes[owners])
                parcel = Parcel(number, parts, starts_of(np.bincount(rows, minlength=count)))
            kept[portion.first + first] = parcel
            yield parcel

    def rows_of(self, first: int, end: int, lanes: Ints) -> Iterator[tuple[Ints, Ints, int, Parts]]:
        """What these lanes have of the source in some steps of one round.

        Gives rows, the parts in each, their pass, and those parts. Rows count through the steps, their `lanes`, and the
        rows of a shard.
        """
        deal, round, kept = self.deal, self._round_of(first), dict[int, Parcel]()
        steps, seats = slice(first - round.first, end - round.first), lanes * self._stride % deal.lanes
        before, places = round.rows[steps.start : steps.stop + 1], round.places[steps]
        skips = (seats[:, None] + round.turns[steps] - places) % deal.lanes
        counts = ((np.diff(before) - skips + deal.lanes - 1) // deal.lanes).ravel()
        lane, step = np.divmod(np.arange(len(counts)).repeat(counts), end - first)
        within = skips.ravel().repeat(counts) + ranges(0, counts) * deal.lanes
        rows = before[step] + within
        targets = (step * len(lanes) + lane) * deal.shard_rows + (places[step] + within) // deal.lanes
        by_row, at = np.argsort(rows, kind="stable"), 0
        ascending = rows[by_row]
        while at < len(rows):
            portion = self._portion(round, int(ascending[at]))
            some = np.sort(by_row[at : np.searchsorted(ascending, portion.first + portion.seats[-1])])
            earlier = self._by_seat(round, portion.first, max(portion.first, int(before[0])))
            dealt = (portion.seats[:-1] + earlier)[seats[lane[some]]] + ranges(0, np.bincount(lane[some]))
            some, dealt, at = some[np.argsort(dealt)], np.sort(dealt), at + len(some)
            firsts, ends = self._parcels_at(portion, dealt)
            bounds = np.append(np.flatnonzero(np.diff(firsts, prepend=-1)), len(dealt))
            for n, parcel in enumerate(self._packed(portion, firsts[bounds[:-1]], ends[bounds[:-1]], kept)):
                own = slice(bounds[n], bounds[n + 1])
                starts, stops = parcel.starts[dealt[own] - firsts[own]], parcel.starts[dealt[own] - firsts[own] + 1]
                parts = parcel.parts.take(ranges(starts, stops - starts))
                yield targets[some[own]], stops - starts, parcel.number, parts
        self._parcels = kept or self._parcels

    def out(self, steps: int) -> Out:
        """What so many steps have handed out. It packs the parcel that each lane is in the middle of."""
        row = int(self.rows_before(np.array([steps]))[0][0])
        if row == self.deal.rows:
            return out_before(self.line, self.deal.end)
        portion = self._portion(round := self._round_of(steps), row)
        firsts, counts = portion.seats[:-1], self._by_seat(round, portion.first, row)
        taken = IdSet.of(firsts, firsts + counts)
        edges = np.append(taken.edges[::2], taken.edges[1::2] - 1)
        firsts, ends = np.unique(self._parcels_at(portion, edges), axis=1)
        is_begun = taken.others_before(ends) > taken.others_before(firsts)
        firsts, ends, more, kept = firsts[is_begun], ends[is_begun], [], dict[int, Parcel]()
        for first, parcel in zip(firsts.tolist(), self._packed(portion, firsts, ends, kept), strict=True):
            is_out = taken.has(first + np.arange(len(parcel.starts) - 1))
            more.append(parcel.parts.take(is_out.repeat(np.diff(parcel.starts))))
            if len(firsts) > _MOST_KEPT:
                kept.clear()
        self._parcels = kept or self._parcels
        cells = np.append(
            [0, self._cells_at(portion, np.zeros(1, np.int64))[0]],
            self._cells_at(portion, (taken - IdSet.of(firsts, ends)).edges),
        )
        return self.line.out(portion.of.number, IdSet.of(cells[::2], cells[1::2]), Parts.joined(more))


def out_before(line: Line, cell: int) -> Out:
    """What has been handed out, if that is all of a line up to this cell."""
    number = next(line.passes_from(cell))[0]
    return line.out(number, IdSet.of(np.zeros(1, np.int64), np.array([cell - line.start_of(number)])), Parts.joined([]))
