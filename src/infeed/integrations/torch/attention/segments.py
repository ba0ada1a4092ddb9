"""The segments that follow from a reach, arranged for the calls of each kind of kernel.

A *segment* is a run of queries with the run of keys that they see. In a packed row that is an example and itself. Where
prefixes are shared, it is the tokens that an example adds, and its keys are those of its *ancestors* and then its own.
Tokens are numbered through all rows.
"""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints

# In one call. FlashAttention cannot launch more than 65,535, and its backward pass allocates 128 tokens for each.
_MOST_SEGMENTS = 1024
_LEAST_PIECE = 128  # queries, when a segment that needs a mask is cut so that little of the mask is empty


def _sent(array: Array, device: Any) -> Any:
    with torch.inference_mode(False):  # A pass that needs gradients may find the segments of one that did not.
        return torch.from_numpy(array).to(device)


class Tokens:
    """Some of the tokens along the first axis of a tensor. If they are consecutive, taking them copies nothing."""

    def __init__(self, numbers: Ints, device: Any) -> None:
        self.count, self._start = len(numbers), int(numbers[0])
        self._index = None if (np.diff(numbers) == 1).all() else _sent(numbers, device)

    def are_all_of(self, tensor: Any) -> bool:
        return self._index is None and self.count == len(tensor)

    def take(self, tensor: Any) -> Any:
        if self._index is not None:
            return tensor.index_select(0, self._index)
        return tensor if self.are_all_of(tensor) else tensor.narrow(0, self._start, self.count)

    def put(self, tensor: Any, values: Any) -> None:
        if self._index is None:
            self.take(tensor).copy_(values)
        else:
            tensor.index_copy_(0, self._index, values)

    def add(self, tensor: Any, values: Any) -> None:
        if self._index is None:
            self.take(tensor).add_(values)
        else:
            tensor.index_add_(0, self._index, values.to(tensor.dtype))


class Group(NamedTuple):
    """Segments that take one call of a kernel for batches. A shorter one among them repeats its last token."""

    queries: Ints  # `[segments, queries]`
    keys: Ints  # `[segments, keys]`
    causal: bool
    limits: Any  # if they are neither plainly causal nor plainly whole: each query's first key, and where its keys end

    def mask(self) -> Any:
        """Bool, and broadcasts to `[segments, heads, queries, keys]`, if they need one."""
        if self.limits is None:
            return None
        first, end = self.limits[:, :, None, :, None]
        keys = torch.arange(self.keys.shape[1], device=first.device)
        return (first <= keys) & (keys < end)


class Ragged(NamedTuple):
    """Segments of any shapes under one window, which take one call of a variable-length kernel."""

    queries: Tokens
    keys: Tokens
    bounds: tuple[Any, Any]  # of the segments among those queries, and among those keys
    longest: tuple[int, int]
    window: tuple[int, int]  # to the left and right of the diagonal that ends at a segment's last key; -1 for all


class _Runs(NamedTuple):
    """For each segment: its first query, how many it has, and the same of its keys."""

    start: Ints
    queries: Ints
    first: Ints
    keys: Ints

    def at(self, which: Any) -> "_Runs":
        return _Runs(*(part[which] for part in self))

    def in_calls(self) -> Iterator["_Runs"]:
        return (self.at(slice(start, start + _MOST_SEGMENTS)) for start in range(0, len(self.start), _MOST_SEGMENTS))


def _size_classes(counts: Ints, device: Any) -> Ints:
    """Segments of a class share a call. On a GPU, calls cost more than some padding, so classes are half an octave."""
    if device.type == "cpu":
        return counts
    return np.where(counts > 1, np.ceil(2 * np.log2(np.maximum(counts, 64))), 0).astype(np.int64)


def _padded(starts: Ints, counts: Ints) -> Ints:
    return np.asarray(starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1))


def _cell_of_each_token(index: Ints) -> Ints:
    """Of the cells that hold a token, the one whose row follows the flat row furthest, which makes segments long."""
    cells = np.flatnonzero(index >= 0)
    tokens = index[cells]
    ends = np.flatnonzero(np.append((np.diff(tokens) != 1) | (np.diff(cells) != 1), True))
    best = np.zeros(tokens.max() + 1, np.int64)
    np.maximum.at(best, tokens, tokens[ends].repeat(np.diff(ends, prepend=-1)) * len(index) + cells)
    return best % len(index)


class Segments:
    """Those of `Reach.describe()`. A query that sees no key is in none, and padding is never among the keys."""

    def __init__(self, description: Array, device: Any) -> None:
        self.description, self.device = description, device
        places, first, last, queries, keys = description.astype(np.int64)
        cells = _cell_of_each_token(queries)
        rows, before = cells - places[cells], starts_of((keys >= 0).astype(np.int64))
        self._keys = keys[keys >= 0]
        self.tokens = len(cells)
        # From here on, a query sees `self._keys[first:end]`.
        self._first, self._end = before[rows + first[cells]], before[rows + last[cells] + 1]
        apart = (self._first[1:] >= self._end[:-1]) | (np.diff(self._first) < 0) | (np.diff(self._end) < 0)
        if (last == places).all():  # Causal, so padding on the right sees all keys, and needs no mask.
            apart |= np.diff(before[cells] == before[rows + places[-1] + 1])
        starts = np.flatnonzero(np.append(True, apart))
        runs = self._runs_of(starts, np.diff(starts, append=len(cells)))
        self._runs = runs.at(runs.keys > 0)
        self.seeing = int(self._runs.queries.sum())  # the queries that see a key

    def _runs_of(self, starts: Ints, counts: Ints) -> _Runs:
        return _Runs(starts, counts, self._first[starts], self._end[starts + counts - 1] - self._first[starts])

    def _kinds(self, runs: _Runs) -> tuple[Array, Array]:
        """In which of them each query sees every key, and in which others it sees the keys up to its own."""
        last = runs.start + runs.queries - 1
        from_the_first = self._first[last] == runs.first
        whole = from_the_first & (self._end[last] == self._end[runs.start])
        jumps = starts_of((np.diff(self._end) != 1).astype(np.int64))
        return whole, from_the_first & ~whole & (jumps[last] == jumps[runs.start])

    def _by_shape(self, runs: _Runs, *, causal: bool = False, masked: bool = False) -> Iterator[Group]:
        classes = np.stack([_size_classes(counts, self.device) for counts in (runs.queries, runs.keys)])
        order = np.lexsort(classes)
        for same in np.split(order, np.flatnonzero(np.diff(classes[:, order]).any(0)) + 1):
            for part in runs.at(same).in_calls():
                queries, limits = _padded(part.start, part.queries), None
                if masked or (not causal and part.keys.min() < part.keys.max()):
                    seeing = queries if masked else queries[:, :1]
                    found = np.stack([self._first[seeing], self._end[seeing]]) - part.first[:, None]
                    limits = _sent(found[:, :1] if (found == found[:, :1]).all() else found, self.device)
                yield Group(queries, self._keys[_padded(part.first, part.keys)], causal, limits)

    def _groups(self, runs: _Runs) -> list[Group]:
        whole, causal = self._kinds(runs)
        causal &= runs.queries == runs.keys  # These kernels' diagonal begins at the first key.
        groups = [*self._by_shape(runs.at(whole)), *self._by_shape(runs.at(causal), causal=True)]
        rest = runs.at(~whole & ~causal)
        size = max(_LEAST_PIECE, int((self._end - self._first).max()) // 2)
        counts = -(-rest.queries // size)
        starts = rest.start.repeat(counts) + size * ranges(0, counts)
        pieces = self._runs_of(starts, np.minimum(size, (rest.start + rest.queries).repeat(counts) - starts))
        return [*groups, *self._by_shape(pieces, masked=True)]

    @cached_property
    def groups(self) -> list[Group]:
        """Each query is in one."""
        return self._groups(self._runs)

    @cached_property
    def tokens_of_groups(self) -> tuple[Tokens, Tokens, Tokens]:
        """The queries of all `groups` end to end, their keys, and the way back, which ends past them for the others."""
        queries = np.concatenate([group.queries.ravel() for group in self.groups])
        keys = np.concatenate([group.keys.ravel() for group in self.groups])
        back = np.full(self.tokens, len(queries))
        np.minimum.at(back, queries, np.arange(len(queries)))  # A query that is repeated counts the first time.
        return Tokens(queries, self.device), Tokens(keys, self.device), Tokens(back, self.device)

    @cached_property
    def split_groups(self) -> list[tuple[Tokens, Tokens, Group, bool]]:
        """For the CPU's kernel, whose outputs merge: a segment's ancestors are a group of their own, without a mask.

        Each comes with its queries and keys, and with whether it adds to the output of an earlier one.
        """
        runs = self._runs
        ancestors = np.where(self._kinds(runs)[1], runs.keys - runs.queries, 0)
        own = runs._replace(first=runs.first + ancestors, keys=runs.keys - ancestors).at(ancestors > 0)
        groups = [
            (group, False) for group in (*self._groups(runs.at(ancestors == 0)), *self._by_shape(own, causal=True))
        ]
        groups += [(group, True) for group in self._by_shape(runs._replace(keys=ancestors).at(ancestors > 0))]
        return [
            (Tokens(group.queries.ravel(), self.device), Tokens(group.keys.ravel(), self.device), group, adds)
            for group, adds in groups
        ]

    def _tokens(self, runs: _Runs) -> tuple[Tokens, Tokens]:
        keys = self._keys[ranges(runs.first, runs.keys)]
        return Tokens(ranges(runs.start, runs.queries), self.device), Tokens(keys, self.device)

    @cached_property
    def lone(self) -> tuple[Tokens, Tokens] | None:
        """The segments of one query and one key, as the padding of a packed row has, which `ragged` leaves out."""
        runs = self._runs.at(self._runs.queries * self._runs.keys == 1)
        return self._tokens(runs) if len(runs.start) else None

    @cached_property
    def ragged(self) -> list[Ragged] | None:
        """None if windows cannot say what the queries see."""
        runs = self._runs.at(self._runs.queries * self._runs.keys > 1)
        queries = ranges(runs.start, runs.queries)
        diagonal = ranges(runs.first + runs.keys - runs.queries, runs.queries)
        first, last = self._first[queries], self._end[queries] - 1
        least, most = runs.first.repeat(runs.queries), (runs.first + runs.keys - 1).repeat(runs.queries)
        left = int((diagonal - first)[first > least].max(initial=-1))
        right = int((last - diagonal)[last < most].max(initial=-1))
        fitting = (first == (least if left < 0 else np.maximum(diagonal - left, least))) & (
            last == (most if right < 0 else np.minimum(diagonal + right, most))
        )
        fits = np.logical_and.reduceat(fitting, starts_of(runs.queries)[:-1])
        if not (fits | self._kinds(runs)[0]).all():
            return None
        return [
            self._ragged(part, window)
            for which, window in ((fits, (left, right)), (~fits, (-1, -1)))
            for part in runs.at(which).in_calls()
        ]

    def _ragged(self, runs: _Runs, window: tuple[int, int]) -> Ragged:
        queries, keys = (_sent(starts_of(counts).astype(np.int32), self.device) for counts in (runs.queries, runs.keys))
        # If no segment has two queries, FlashAttention takes a short cut for decoding that is not meant for training.
        longest = max(2, int(runs.queries.max())), int(runs.keys.max())
        return Ragged(*self._tokens(runs), (queries, keys), longest, window)


_RECENT: deque[Segments] = deque(maxlen=8)


def segments_of(description: Any, query: Any, key: Any) -> Segments:
    """Made once for all layers and both passes. They are found by value, as a compiled graph hands on only tensors."""
    array = description.numpy()
    for segments in reversed(tuple(_RECENT)):
        if segments.device == query.device and np.array_equal(segments.description, array):
            break
    else:
        _RECENT.append(segments := Segments(array.copy(), query.device))
    if not len(query) == len(key) == segments.tokens:
        raise ValueError(
            f"The mask is for {segments.tokens:,} tokens, but there are {len(query):,} queries and {len(key):,} keys."
        )
    return segments
