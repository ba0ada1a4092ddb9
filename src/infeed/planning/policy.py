"""What a policy is. To add one, subclass `Policy` in a file of its own: no other code asks which policy it has.

A policy says which sizes fit (`clip`, `limits`, `_piece_load`), and how shards are filled. Filling has two forms.
`fill_pieces` is required, and serves given steps, constraints and lanes. `fill_histogram` is optional, and serves
the plans in which any piece may go anywhere, where it is quicker and can be tighter. A policy that goes by the tokens
themselves has a `distinct_budget`. It leaves each step whole, and the plan has it `divided` when it is reached.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeAlias, get_args

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.planning.layout import EpochRandom, Layout
from infeed.planning.pieces import Pieces
from infeed.planning.sizes import MAX_SIZE, Histogram, bounded
from infeed.planning.table import PieceTable

Oversize: TypeAlias = Literal["error", "drop", "truncate", "split"]
Keep: TypeAlias = Literal["start", "end"]  # of an example that is truncated
Remainder: TypeAlias = Literal["pad", "drop"]
# What becomes of the pieces that fill no step. The last two are for a window that others follow. "carry" leaves them
# out for the next window. "flush" asks that none comes after a piece of the next: the planner carries them if they can
# go first there, and otherwise pads. A policy is never given "flush".
Tail: TypeAlias = Literal["pad", "drop", "carry", "flush"]
Cost: TypeAlias = Callable[..., Any]  # one array of lengths for each dimension -> an array of costs
# New values for fields of a policy, as JSON, which make it keep to certain shapes. Empty if it promises no shapes.
FrozenShapes: TypeAlias = dict[str, Any]
# Gives the tokens of some of the pieces end to end, and where each one's start. Of pairs, all first sides come first.
ReadTokens: TypeAlias = Callable[[Pieces, Ints], tuple[Ints, Ints]]
PerDimension: TypeAlias = int | Sequence[int | None] | None


class GivenRows(NamedTuple):
    """The shards of a policy that can fill any number of rows which have room for the tokens."""

    rows: int
    length: int
    multiple: int  # at which each piece starts


class Fit(Protocol):
    """The half of filling that is the same in every epoch."""

    def deal(self, pieces: Pieces, random: EpochRandom) -> Layout:
        """Put the pieces into whole steps, for one epoch."""

    def frozen_shapes(self) -> FrozenShapes:
        """What gives some of these pieces the shapes of this fit."""


class Arranger(ABC):
    """A policy's way of filling shards piece by piece."""

    @abstractmethod
    def arrange(self, pieces: Pieces, table: PieceTable, shards: int, quick: bool = False) -> Layout:
        """Put each part of `table` into the fewest shards that are a multiple of `shards`, obeying its groups and keys.

        The layout's `steps` say where each part's shards start. `quick` is for lanes, whose shards and rows are dealt
        out again afterwards: it asks for one pass, with no search and no evening out, and the emptiest last.
        """

    def frozen_shapes(self, layout: Layout | None) -> FrozenShapes:
        """As for a `Fit`. `layout` is the arrangement of all epochs, if they share one."""
        return {}

    def interchangeable(self, pieces: Pieces) -> Ints:
        """A number for each size class. Pieces of one number can take each other's places."""
        return np.arange(len(pieces.histogram.counts))

    def tightened(self, layout: Layout, shards: int) -> Layout:
        """An arrangement in which pieces or shards have changed places, in the shapes that it then needs."""
        return layout


@dataclass(frozen=True, kw_only=True, repr=False)
class Policy(ABC):
    """How examples are grouped into shards."""

    oversize: Oversize = "error"
    keep: Keep = "start"

    fixed_shapes: ClassVar[bool] = False  # It promises a few shapes, which are known before the first batch.
    packs: ClassVar[bool] = False  # Several examples share a row.
    same_shape: ClassVar[bool] = True  # The shards that run side by side have one shape.
    strain_limit: ClassVar[float] = 4 / 3  # Constraints that need this many times the shards get a warning.

    def __post_init__(self) -> None:
        if self.oversize not in get_args(Oversize):
            raise ValueError(f"oversize must be one of {get_args(Oversize)}, got {self.oversize!r}.")
        if self.keep not in get_args(Keep):
            raise ValueError(f'keep must be "start" or "end", got {self.keep!r}.')
        if self.keep == "end" and self.oversize != "truncate":
            raise ValueError(f'keep="end" needs oversize="truncate", but oversize is {self.oversize!r}.')
        if not (self._cost is None or callable(self._cost)):
            raise TypeError("cost must be a function of the lengths, such as lambda h, w: h * w.")

    def __repr__(self) -> str:
        """The call that makes this policy, without its defaults."""
        parts = [repr(getattr(self, field.name)) for field in fields(self) if field.default is MISSING]
        for field in sorted(
            fields(self), key=lambda field: (field.kw_only is True, field.name in ("oversize", "keep"))
        ):
            if field.repr and field.default is not MISSING and getattr(self, field.name) != field.default:
                parts.append(f"{field.name}={getattr(self, field.name)!r}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def _check(
        self, name: str, *, optional: bool = False, per_dimension: bool = False, most: int | None = None
    ) -> None:
        """Insist that a field is a positive whole number, and store it as plain ints."""
        value = getattr(self, name)

        def checked(number: Any) -> int | None:
            return None if optional and number is None else bounded(name, number, most=most)

        several = per_dimension and isinstance(value, list | tuple | np.ndarray)
        object.__setattr__(self, name, tuple(map(checked, value)) if several else checked(value))

    def _each(self, name: str, dims: int) -> Ints:
        """A field's value for each dimension. None is no limit."""
        value = getattr(self, name)
        values = value if isinstance(value, tuple) else (value,) * dims
        if len(values) != dims:
            raise ValueError(f"{name}={value} has {len(values)} entries, but the sizes have {dims} dimension(s).")
        return np.array([min(entry or MAX_SIZE, MAX_SIZE) for entry in values], np.int64)

    @property
    def _cost(self) -> Cost | None:
        """The user's function, for a policy that takes one."""
        return None

    def costs(self, lengths: Ints) -> Array:
        """The cost of each line of `lengths`, `[m, k]`."""
        if (cost := self._cost) is None:
            return np.asarray(lengths.sum(axis=1), np.float64)
        try:
            costs = np.broadcast_to(np.asarray(cost(*lengths.astype(np.int64).T), np.float64), len(lengths))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"cost must take {lengths.shape[1]} array(s) of lengths and return an array of costs: {error}"
            ) from error
        if not (sound := np.isfinite(costs) & (costs >= 0)).all():
            bad = sound.argmin()
            raise ValueError(f"cost{tuple(lengths[bad].tolist())} is {costs[bad]}. Make it finite and at least 0.")
        return costs

    def cells(self, sizes: Ints) -> Array:
        """What fill counts for each line of `sizes`."""
        return np.asarray(sizes.sum(axis=1))

    @abstractmethod
    def clip(self, sizes: Ints) -> Ints:
        """The part of each size that fits: the same, less, or UNFIT."""

    @abstractmethod
    def limits(self) -> str:
        """The arguments that decide what fits, for a message."""

    @abstractmethod
    def _piece_load(self, sizes: Ints) -> Array:
        """How much of a shard each line of `sizes`, all of which fit, takes at least."""

    @abstractmethod
    def fill_pieces(self, pieces: Pieces, shards: int, per_step: int | None) -> Arranger:
        """What arranges tables of these pieces: steps of `per_step` examples if that is given, or else larger parts."""

    def fill_histogram(self, histogram: Histogram, shards: int, tail: Tail) -> Fit | None:
        """The fit of pieces that may go anywhere. With None, they too are arranged piece by piece."""
        return None

    @property
    def balances(self) -> bool:
        """Whether the shards of a step are to be evened out by `costs`."""
        return False

    def evened(self, layout: Layout, runs: Ints, quick: bool = False) -> Layout:
        """Move pieces within each run of shards until they cost about the same. `runs` are where they start.

        `quick` is for lanes, whose shards are matched by cost afterwards: it asks for a short search.
        """
        return layout

    def frozen_shapes(self, sample: Histogram, shards: int, per_step: int | None) -> FrozenShapes:
        """What gives any data like `sample` the same shapes, with room for what the sample does not show."""
        return {}

    def load(self, sizes: Ints) -> Array:
        """About what share of a shard each example takes, after `oversize`. One that is dropped takes none."""
        sizes = np.ceil(sizes).astype(np.int64) if sizes.dtype.kind == "f" else sizes.astype(np.int64)
        clipped = self.clip(sizes)
        loads = self._piece_load(np.maximum(clipped, 0))
        if self.oversize == "split":
            return np.asarray(loads * np.maximum(sizes[:, 0] / np.maximum(clipped[:, 0], 1), 1))
        return np.where((clipped == sizes).all(axis=1), loads, 0.0) if self.oversize == "drop" else loads

    @property
    def needs_sizes(self) -> bool:
        """Whether the sizes decide which examples share a shard. If not, none has to be measured."""
        return True

    @property
    def pads_to_longest(self) -> bool:
        """Whether a shard's length only follows its examples, so that it may shrink with them."""
        return False

    @property
    def examples_per_shard(self) -> int | None:
        """How many examples every full shard has, if that does not depend on their sizes."""
        return None

    @property
    def given_rows(self) -> GivenRows | None:
        """With these, the steps of a long run follow from its totals, and each rank plans only its own shards."""
        return None

    @property
    def distinct_budget(self) -> int | None:
        """The most distinct tokens in a shard, for a policy that counts a common prefix once, and so reads tokens."""
        return None

    def divided(self, pieces: Pieces, step: Ints, tokens: Ints, bounds: Ints, shards: int) -> Layout:
        """For a policy that reads tokens: the layout of the one step that has these of the `pieces`.

        `tokens` and `bounds` are as a `ReadTokens` gives them.
        """
        raise NotImplementedError

    @property
    def known_shapes(self) -> list[tuple[int, ...]]:
        """The `(rows, *lengths)` that shards may have, if the arguments alone settle them. Otherwise empty."""
        return []

    def with_dimensions(self, dims: int, cost: Cost) -> Self:
        """This policy for `dims` dimensions, each of which has the limits that were given for one.

        A budget goes by `cost` unless the policy has a cost of its own.
        """
        return self

    def with_tokens(self, dims: tuple[int, ...]) -> Self:
        """This policy for data whose tokens lie along these dimensions, if it reads them."""
        return self

    def with_spare(self, cells: tuple[int, ...]) -> Self:
        """This policy for a collate that joins a shard's examples into one, and pads that with one more example.

        If it packs, it leaves a place for that example, and so many `cells` along each dimension.
        """
        return self
