"""The `Tree` policy. Its steps are drawn from the sizes alone, and each is divided once its tokens are read."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from infeed.arrays.prefixes import Prefixes, sort_by_prefix
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.planning.layout import MAX_CELLS, Layout, longest, padded_layout
from infeed.planning.padded import Padded
from infeed.planning.pieces import Pieces
from infeed.planning.policy import Arranger
from infeed.planning.sizes import MAX_SIZE, UNFIT
from infeed.planning.table import PieceTable, order_by, runs_of
from infeed.planning.tree.division import divide


@dataclass(frozen=True, repr=False)
class Tree(Padded):
    """The examples of each step in few padded shards, with those that start alike together. It needs `per_step`.

    It is for a model that computes a common prefix once, as it does after `compact`.

    Args:
        budget: The most distinct tokens in a shard: padding does not count, and a common prefix counts once.
    """

    budget: int
    token_dims: tuple[int, ...] = field(default=(0,), kw_only=True, repr=False)  # two for the sides of a pair

    same_shape: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("budget")

    @property
    def distinct_budget(self) -> int:
        return self.budget

    @property
    def pads_to_longest(self) -> bool:
        return True

    def with_tokens(self, dims: tuple[int, ...]) -> Self:
        return replace(self, token_dims=dims)

    def _tokens(self, sizes: Ints) -> Ints:
        return np.asarray(sizes[:, self.token_dims].sum(axis=1))

    def clip(self, sizes: Ints) -> Ints:
        """Only the tokens show what the sides of a pair have in common, so here both count whole."""
        clipped, budget = super().clip(sizes), min(self.budget, MAX_SIZE)
        over = self._tokens(clipped) > budget
        if len(self.token_dims) == 1:
            clipped[over, self.token_dims[0]] = budget
        else:
            clipped[over] = UNFIT
        return clipped

    def limits(self) -> str:
        sides = ", of which both sides of a pair count whole" * (len(self.token_dims) > 1)
        return (f"{super().limits()} and " if self.max_length else "") + f"budget={self.budget}{sides}"

    def _piece_load(self, sizes: Ints) -> Array:
        return np.asarray(self._tokens(sizes) / min(self.budget, MAX_SIZE))

    def fill_pieces(self, pieces: Pieces, shards: int, per_step: int | None) -> Arranger:
        if pieces.is_constrained:
            raise ValueError(
                "Tree puts examples together by their prefixes, so it cannot obey group_by or unique_by. Leave those "
                "out, since the rollouts of a prompt find each other by their tokens, or use Dynamic."
            )
        return _WholeSteps()

    def divided(self, pieces: Pieces, step: Ints, tokens: Ints, bounds: Ints, shards: int) -> Layout:
        prefixes = sort_by_prefix(tokens, bounds)
        prefixes = prefixes if len(self.token_dims) == 1 else _of_pairs(prefixes)
        max_rows = min(self.max_rows or len(step), MAX_CELLS // max(1, int(pieces.sizes(step).max())))
        division = divide(prefixes, self.budget, shards, max_rows=max_rows)
        order, counts = step[order_by(division.pass_of)], np.bincount(division.pass_of, minlength=len(division.tokens))
        starts = starts_of(counts)
        lengths = np.maximum(longest(pieces.histogram, pieces.size_classes[order], starts), 1)
        layout = padded_layout(pieces, order, starts, np.maximum(counts, 1), lengths)
        return replace(layout, steps=np.array([0, len(counts)]), distinct=division.tokens)


class _WholeSteps(Arranger):
    """Until its tokens are read, a step is one shard of no particular shape."""

    def arrange(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool = False) -> Layout:
        starts = runs_of(table.parts)
        lengths = np.ones((len(starts) - 1, pieces.histogram.sizes.shape[1]), np.int64)
        layout = padded_layout(pieces, table.pieces.astype(np.int32), starts, 1, lengths)
        return replace(layout, steps=np.arange(len(starts)))


def _of_pairs(sides: Prefixes) -> Prefixes:
    """Of `n` first sides and then `n` second ones: the first sides, each longer by what its second adds to it.

    What a second side has in common only with other pairs is counted again, so a shard may have room to spare.
    """
    order, _, lengths = sides
    first, second = np.argsort(order).reshape(2, -1)
    added = lengths[second] - sides.in_common(np.minimum(first, second), np.maximum(first, second))
    places = np.sort(first)
    between = np.append(0, sides.in_common(places[:-1], places[1:]))
    return Prefixes(order[places], between, lengths[places] + added[order[places]])
