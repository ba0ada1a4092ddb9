"""Where each cell of a batch lies in the flat row."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from infeed.arrays.prefixes import trie
from infeed.arrays.types import Ints

Flags = np.ndarray[Any, np.dtype[np.bool_]]


def _sent(array: Ints) -> Callable[[Any], Any]:
    """Gives the array as a tensor on a device, to which it is copied once."""
    return cache(lambda device: torch.from_numpy(array).to(device))


class Index:
    """Moves tensors between cells, `[rows, length, ...]`, and a flat row, `[1, size, ...]`."""

    def __init__(self, places: Ints, firsts: Ints) -> None:
        self.places = places  # [rows, length] of each cell in the flat row, or -1
        self.firsts = firsts  # [size] the first cell of each token, with the rows laid end to end
        self.shape, self.size = places.shape, len(firsts)
        self.is_reshape = self.size == places.size  # Cells keep their order unless some are shared.
        self.leaves_out = bool((places < 0).any())
        self.places_on, self.firsts_on = _sent(places), _sent(firsts)

    @staticmethod
    def of(names: Ints) -> "Index":
        """Cells of equal name are one token, and those of a negative name are left out."""
        cells = np.flatnonzero(names >= 0)
        _, firsts, inverse = np.unique(names.ravel()[cells], return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        places = np.full(names.size, -1)
        places[cells] = np.argsort(order)[inverse]
        return Index(places.reshape(names.shape), cells[firsts[order]])

    @property
    def is_worth_copies(self) -> bool:
        """Whether one matrix product saves more than gathering its input and spreading its output cost."""
        return 8 * self.size <= 7 * self.places.size

    def gather(self, tensor: Any, axis: int = 0) -> Any:
        """The rows are at `axis`, and there may be one for all."""
        firsts = self.firsts_on(tensor.device)
        if tensor.shape[axis] < self.shape[0]:
            return tensor.index_select(axis + 1, firsts % self.shape[1])
        cells = tensor.flatten(axis, axis + 1)
        return (cells if self.is_reshape else cells.index_select(axis, firsts)).unsqueeze(axis)

    def spread(self, tensor: Any, axis: int = 0, zeros: bool = True) -> Any:
        """Cells that were left out get `zeros`, or else the first token."""
        tokens = tensor.squeeze(axis)
        if self.is_reshape:
            return tokens.unflatten(axis, self.shape)
        return take(tokens, self.places_on(tensor.device), axis, zeros and self.leaves_out)

    def loses_nothing(self, tensor: Any) -> bool:
        """Whether the cells of each token hold the same values."""
        later = np.flatnonzero(self.places >= 0)
        firsts = self.firsts[self.places.ravel()[later]]
        cells, pairs = tensor.detach().flatten(0, 1), torch.from_numpy(np.stack([later, firsts])[:, later != firsts])
        return bool(torch.equal(*(cells.index_select(0, side) for side in pairs.to(cells.device))))


def take(tokens: Any, places: Any, axis: int, zeros: bool) -> Any:
    """The tokens at `places`. For -1 that is the first, or `zeros`."""
    taken = tokens.index_select(axis, places.clamp(min=0).flatten()).unflatten(axis, places.shape)
    left_out = (places < 0).view(*places.shape, *[1] * (tokens.ndim - axis - 1))
    return taken.masked_fill_(left_out, 0) if zeros else taken


class FlatRow:
    """The flat row of one call.

    Args:
        real: Bool `[rows, length]`, False on padding.
        read: The padded cells whose outputs are wanted all the same. No token sees them, and they come last.
        starts: Where examples begin, if rows are packed.
        keys: Arrays of the same shape, in all of which two tokens must agree to be shared. None shares nothing.
    """

    def __init__(self, real: Flags, read: Flags, starts: Flags | None, keys: list[Ints] | None) -> None:
        self.real, self.read, self.starts = real, read, starts
        begins = np.zeros_like(real) if starts is None else starts.copy()
        begins[:, 0] = True
        self._examples = begins.cumsum()  # of each cell, with the rows laid end to end
        cells = np.flatnonzero(real)
        tokens, firsts = np.arange(len(cells)), cells
        bounds = _bounds(self._examples[cells])
        if keys is not None and len(bounds) > 2:
            # Windows count cells, so tokens are shared only if the same holes lie before them.
            offsets = cells - np.repeat(cells[bounds[:-1]], np.diff(bounds))
            tree = trie(_folded([offsets, *(key.ravel()[cells] for key in keys)]), bounds)
            if len(tree.firsts) < len(cells):
                tokens, firsts = tree.index, cells[tree.firsts]
        self.is_shared = len(firsts) < len(cells)
        places, extra = np.full(real.size, -1), np.flatnonzero(read)
        places[cells], places[extra] = tokens, len(firsts) + np.arange(len(extra))
        firsts = np.append(firsts, extra)
        if len(firsts) == real.size:
            places = firsts = np.arange(real.size)
        self.index = Index(places.reshape(real.shape), firsts)

    def unshared(self) -> "FlatRow":
        return FlatRow(self.real, self.read, self.starts, None) if self.is_shared else self

    @cached_property
    def sequences(self) -> "Sequences":
        """Each example in a row of its own, from its first cell on. Rows of like length make a group."""
        places = self.index.places.ravel()
        cells = np.flatnonzero(places >= 0)
        bounds = _bounds(self._examples[cells])
        begins, ends = cells[bounds[:-1]], cells[bounds[1:] - 1] + 1
        is_new = np.isin(self._examples[begins], self._examples[self.index.firsts])
        begins, lengths, groups = begins[is_new], (ends - begins)[is_new], []
        while len(begins):
            along, chosen = np.arange(lengths.max()), 2 * lengths > lengths.max()
            spans = np.minimum(begins[chosen, None] + along, len(places) - 1)
            groups.append(np.where(along < lengths[chosen, None], places[spans], -1))
            begins, lengths = begins[~chosen], lengths[~chosen]
        return Sequences(groups)

    @cached_property
    def rows(self) -> "Sequences":
        """The caller's own rows, as one group."""
        return Sequences([self.index.places])


class SequenceBatch(NamedTuple):
    """Whole sequences in a batch of their own."""

    places_on: Callable[[Any], Any]  # in the flat row
    distinct: Index  # its own distinct tokens
    has_gaps: bool  # Padding comes before a token.


class Sequences:
    """The flat row as groups of whole sequences, for a layer that mixes tokens and knows nothing of a tree."""

    def __init__(self, groups: list[Ints]) -> None:
        self.groups = [
            SequenceBatch(_sent(places), Index.of(places), bool(((places[:, :-1] < 0) & (places[:, 1:] >= 0)).any()))
            for places in groups
        ]
        cells = np.concatenate([places.ravel() for places in groups])
        tokens, firsts = np.unique(cells, return_index=True)
        self._firsts_on = _sent(firsts[tokens >= 0])

    def join(self, outputs: list[Any]) -> Any:
        """The flat row, from each group's output."""
        cells = torch.cat([output.flatten(0, 1) for output in outputs]) if outputs[1:] else outputs[0].flatten(0, 1)
        return cells.index_select(0, self._firsts_on(cells.device))[None]


def _bounds(examples: Ints) -> Ints:
    return np.append(np.flatnonzero(np.diff(examples, prepend=-1)), len(examples))


def _folded(columns: list[Ints]) -> Ints:
    """One number for each row of the columns, which is the same only for equal rows."""
    folded, span = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        values = column.astype(np.int64) - column.min()
        width = int(values.max()) + 1
        if span * width >= 2**63:
            folded, values = (np.unique(part, return_inverse=True)[1] for part in (folded, values))
            span = width = len(folded)
        folded, span = folded * width + values, span * width
    return folded
