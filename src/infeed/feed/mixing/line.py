"""A source as a line of cells: pass after pass, block after block and example after example.

The blocks' totals say where each block lies on it, so any part of the line is found by reading the sizes of that part
alone. Under a full shuffle, runs of positions stand in for the blocks. States count in it, so it must not change.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from infeed.arrays.id_sets import IdSet
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.feed.progress import TO_THE_END, Consumed, merged_ranges
from infeed.planning.pieces import not_done
from infeed.sources.order import SourceOrder
from infeed.sources.source import Source

_POSITIONS = 1 << 10  # of a full shuffle, that stand in for a block
_AT_ONCE = 1 << 21  # examples whose sizes are read together


class Parts(NamedTuple):
    """Ranges of the tokens of some examples."""

    ids: Ints
    offsets: Ints
    sizes: Ints
    wholes: Ints  # the sizes of their examples

    def take(self, chosen: Ints | Array | slice) -> "Parts":
        return Parts(*(column[chosen] for column in self))

    @classmethod
    def joined(cls, some: list["Parts"]) -> "Parts":
        return cls(*map(np.concatenate, zip(*some, np.zeros((4, 0), np.int64), strict=True)))


class _Blocks(NamedTuple):
    """Where each block of a pass starts, and last where they end."""

    examples: Ints
    tokens: Ints
    cells: Ints


class Out(NamedTuple):
    """What has been handed out, up to the one pass that is unfinished."""

    number: int  # of that pass
    blocks: Array  # a mask of its blocks that are out whole
    finished: Ints  # its other examples that are
    done: Ints  # token ranges of its further examples, by id
    consumed: Consumed  # since the start of the line


class Line:
    """Args:
    totals: Of the sizes in each of the order's blocks. None under a full shuffle.
    done: Token ranges, by position, that are not on the line.
    charge: The cells after each range of an example, which make room for rounding it up.
    """

    def __init__(self, source: Source, order: SourceOrder, totals: Ints | None, done: Ints, charge: int) -> None:
        self._source, self.order, self._totals, self.charge = source, order, totals, charge
        passes, by_id = order.passes(done[:, 0]), np.column_stack([order.locate(done[:, 0]).ids, done[:, 1:]])
        self._done = [merged_ranges(by_id[passes == number]) for number in range(len(order.seen))]
        self._left: dict[int, tuple[Ints, Ints]] = {}
        self._blocks: dict[int, _Blocks] = {}

    def done_in(self, number: int) -> Ints:
        return self._done[number] if number < len(self._done) else np.zeros((0, 3), np.int64)

    def _parts_of(self, ids: Ints, number: int) -> tuple[Parts, Ints]:
        """What a pass has of these examples, and the place in `ids` that each part is of."""
        wholes, done, owners = (
            self._source.sizes_of(ids)[:, 0].astype(np.int64),
            self.done_in(number),
            np.arange(len(ids)),
        )
        if not len(done) or not len(begun := np.flatnonzero(np.isin(ids, done[:, 0]))):
            return Parts(ids, np.zeros_like(wholes), wholes, wholes), owners
        firsts, ends = (np.searchsorted(done[:, 0], ids[begun], side) for side in ("left", "right"))
        rest = not_done(np.column_stack([begun.repeat(ends - firsts), done[ranges(firsts, ends - firsts), 1:]]), wholes)
        others = np.delete(owners, begun)
        every = np.concatenate([np.column_stack([others, 0 * others, wholes[others]]), rest])
        owners, starts, ends = every[np.argsort(every[:, 0], kind="stable")].T
        return Parts(ids[owners], starts, ends - starts, wholes[owners]), owners

    def _amounts(self, number: int) -> tuple[Ints, Ints]:
        """The tokens and the parts that a pass has in each of the source's blocks, or in the one of a full shuffle."""
        if (number := min(number, len(self._done))) not in self._left:
            starts, gaps = self.order.block_starts, self.order.gaps(number)
            counts, lengths = np.diff(gaps.others_before(starts)), np.diff(starts)
            tokens = self._source.totals_between(starts) if self._totals is None else self._totals
            if gaps:
                some = (gaps - IdSet.of(starts[:-1][counts == 0], starts[1:][counts == 0])).ids()
                tokens = (tokens - self._source.totals_between(starts, some)) * (counts > 0)
            parts, owners = self._parts_of(begun := np.unique(self.done_in(number)[:, 0]), number)
            blocks = np.searchsorted(starts, begun, side="right") - 1
            lost = np.bincount(blocks, self._source.sizes_of(begun)[:, 0], len(lengths))
            tokens = tokens - (lost - np.bincount(blocks[owners], parts.sizes, len(lengths))).astype(np.int64)
            more = np.bincount(blocks[owners], minlength=len(lengths)) - np.bincount(blocks, minlength=len(lengths))
            self._left[number] = tokens, counts + more
        return self._left[number]

    @cached_property
    def _sums(self) -> list[tuple[int, int]]:
        """The tokens and the cells of each short pass, and last of a whole one."""
        each = ([int(part.sum()) for part in self._amounts(number)] for number in range(len(self._done) + 1))
        return [(tokens, tokens + self.charge * parts) for tokens, parts in each]

    @property
    def tokens_in_a_cell(self) -> float:
        return self._sums[-1][0] / self._sums[-1][1]

    def _converted(self, amount: float, to: int) -> float:
        """From the start of the line, cells as tokens (`to` 0) or the reverse. That is exact at the end of a pass."""
        converted, (*short, whole) = 0, self._sums
        for sums in short:
            if amount < sums[1 - to]:
                return converted + amount * sums[to] / sums[1 - to]
            converted, amount = converted + sums[to], amount - sums[1 - to]
        return converted + amount * whole[to] / whole[1 - to]

    def tokens_between(self, start: int, end: int) -> float:
        """About how many these cells have."""
        return self._converted(end, 0) - self._converted(start, 0)

    def cell_past(self, start: int, tokens: float) -> int:
        """The inverse of that."""
        return round(self._converted(self._converted(start, 0) + tokens, 1))

    def passes_from(self, cell: int) -> Iterator[tuple[int, int, int, bool]]:
        """The rest of the pass that has this cell, and each later one, up to the whole pass that repeats for ever.

        Each is its number, its first cell on the line, its cells from there on, and whether it is that last.
        """
        first, whole = 0, self._sums[-1][1]
        for number, (_, length) in enumerate(self._sums[:-1]):
            if cell < first + length:
                yield number, max(cell, first), first + length - max(cell, first), False
            first += length
        passes, within = divmod(max(0, cell - first), whole)
        number, first = len(self._done) + passes, first + passes * whole
        if within:
            yield number, cell, whole - within, False
        yield number + bool(within), first + whole * bool(within), whole, True

    def _sum_before(self, number: int, kind: int) -> int:
        short = self._sums[:-1][:number]
        return sum(one[kind] for one in short) + (number - len(short)) * self._sums[-1][kind]

    def start_of(self, number: int) -> int:
        """The first cell of a pass."""
        return self._sum_before(number, 1)

    def _ids_at(self, places: Ints, number: int) -> Ints:
        if self._totals is None:
            return self.order.locate(self.order.start_of(number) + places).ids
        return self.order.pass_at(number).ids_at(places)

    def _blocks_of(self, number: int) -> _Blocks:
        if (found := self._blocks.get(number)) is None:
            one = self.order.pass_at(number)
            if self._totals is None:
                count, sums = int(one.starts[-1]), []
                for first in range(0, count, _AT_ONCE):
                    places = np.arange(first, min(count, first + _AT_ONCE))
                    parts, owners = self._parts_of(self._ids_at(places, number), number)
                    sums.append([np.bincount(owners // _POSITIONS, weights) for weights in (parts.sizes, None)])
                starts = np.append(np.arange(0, count, _POSITIONS), count)
                tokens, counts = np.concatenate([np.zeros((2, 0)), *sums], axis=1).astype(np.int64)
            else:
                starts, (tokens, counts) = one.starts, (part[one.blocks] for part in self._amounts(number))
            found = _Blocks(starts, starts_of(tokens), starts_of(tokens + self.charge * counts))
            self._blocks = {n: kept for n, kept in self._blocks.items() if abs(n - number) == 1} | {number: found}
        return found

    def parts(self, number: int, starts: Ints, ends: Ints, skipped: Array | None = None) -> Iterator[Parts]:
        """What lies from each of `starts` to its end. They ascend, and count from the start of the pass.

        An empty example goes with the cell before it. The blocks that the mask `skipped` marks are left out.
        """
        blocks = self._blocks_of(number)
        afters = np.where(starts > 0, starts, -1)
        firsts, lasts = (
            np.searchsorted(blocks.cells[1:], afters, "right"),
            np.searchsorted(blocks.cells[:-1], ends, "right"),
        )
        counts = np.diff(blocks.examples) * (1 if skipped is None else ~skipped)
        turns = np.cumsum(np.diff(starts_of(counts)[[firsts, lasts]], axis=0)) // _AT_ONCE
        for some in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(turns)) + 1):
            used = np.unique(ranges(firsts[some], lasts[some] - firsts[some]))
            used = used[counts[used] > 0]
            parts, owners = self._parts_of(self._ids_at(ranges(blocks.examples[used], counts[used]), number), number)
            stops, lengths = np.cumsum(parts.sizes + self.charge), np.diff(blocks.cells)[used]
            stops += (blocks.cells[used] - starts_of(lengths)[:-1]).repeat(counts[used])[owners]
            assert not len(stops) or stops[-1] == blocks.cells[used[-1] + 1]
            begins = stops - parts.sizes - self.charge
            for start, after, end in zip(*(column[some].tolist() for column in (starts, afters, ends)), strict=True):
                first, last = np.searchsorted(stops, [after, end], side="right").tolist()
                own = slice(first, last + bool(last < len(stops) and begins[last] < end))
                (ids, offsets, sizes, wholes), before = parts.take(own), np.maximum(start - begins[own], 0)
                taken = np.minimum(sizes, end - begins[own]) - before
                is_kept = (taken > 0) | ((sizes == 0) & (stops[own] <= end))
                yield Parts(ids, offsets + before * (sizes > 0), np.maximum(taken, 0), wholes).take(is_kept)

    def out(self, number: int, runs: IdSet, more: Parts) -> Out:
        """Given that the passes before this one are handed out, and of it these `runs` of cells and `more`."""
        blocks, (starts, ends) = self._blocks_of(number), runs.edges.reshape(-1, 2).T
        firsts = np.searchsorted(blocks.cells[:-1], np.where(starts > 0, starts, -1), side="right")
        counts = np.maximum(np.searchsorted(blocks.cells[1:], ends, side="right") - firsts, 0)
        are_whole = np.zeros(len(blocks.cells) - 1, bool)
        are_whole[ranges(firsts, counts)] = True
        parts = Parts.joined([*self.parts(number, starts, ends, are_whole), more])
        ids, offsets, sizes, wholes = parts.take(parts.sizes < parts.wholes)
        done, stops = self.done_in(number), np.where(offsets + sizes < wholes, offsets + sizes, TO_THE_END)
        positions = self.order.positions_of(done[:, 0], number) if len(done) else done[:, 0]
        done = done[~are_whole[self._blocks_at(positions, number)]]
        done = merged_ranges(np.concatenate([done, np.column_stack([ids, offsets, stops])]))
        is_all = (done[:, 1] == 0) & (done[:, 2] == TO_THE_END)
        finished = np.append(parts.ids[parts.sizes == parts.wholes], done[is_all, 0])
        consumed = Consumed(
            self.order.start_of(number) + int(np.diff(blocks.examples) @ are_whole) + len(finished),
            self._sum_before(number, 0) + int(np.diff(blocks.tokens) @ are_whole) + int(parts.sizes.sum()),
        )
        return Out(number, are_whole, finished, done[~is_all], consumed)

    def _blocks_at(self, positions: Ints, number: int) -> Ints:
        places = positions - self.order.start_of(number)
        if self._totals is not None:
            order = np.argsort(positions)
            places[order] = self.order.locate(positions[order]).slots
        return np.searchsorted(self._blocks_of(number).examples, places, side="right") - 1

    def seen(self, out: Out) -> IdSet:
        """The examples that its unfinished pass no longer has."""
        one, starts, blocks = (
            self.order.pass_at(out.number),
            self._blocks_of(out.number).examples,
            np.flatnonzero(out.blocks),
        )
        if self._totals is None:
            whole = IdSet.of(self._ids_at(ranges(starts[blocks], np.diff(starts)[blocks]), out.number))
        else:
            whole = one.ids_in(blocks)
        return one.gaps | whole | IdSet.of(out.finished)
