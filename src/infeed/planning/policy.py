"""What the four policies share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, TypeAlias, get_args

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.planning.arrange.room import Room, grid_of
from infeed.planning.histogram import Histogram
from infeed.planning.sizes import MAX_SIZE, bounded

if TYPE_CHECKING:
    from infeed.planning.arrange.line import Line
    from infeed.planning.layout import EpochRandom, Layout
    from infeed.planning.pieces import Pieces

Oversize: TypeAlias = Literal["error", "drop", "truncate", "split"]
Keep: TypeAlias = Literal["start", "end"]  # of an example that is truncated
Remainder: TypeAlias = Literal["pad", "drop"]
# "carry" is for a window of a stream: what fills no step is left out, by whatever rule packs best, for the next.
Tail: TypeAlias = Literal["pad", "drop", "carry", "flush"]
Cost: TypeAlias = Callable[..., Any]  # one array of lengths for each dimension -> an array of costs
# Fields of a policy to change, as JSON values, so that its shapes are held. Empty if it promises no shapes.
FrozenShapes: TypeAlias = dict[str, Any]
PerDimension: TypeAlias = int | Sequence[int | None] | None

UNFIT = -1  # from `Policy._clip`, for an example that no cut would make fit


class Fit(Protocol):
    """The half of a plan that is the same in every epoch."""

    def deal(self, pieces: "Pieces", random: "EpochRandom") -> "Layout":
        """Put the pieces in their places."""

    def held(self) -> FrozenShapes:
        """What gives some of these pieces the shapes of this fit."""


class Arranger(Protocol):
    """A policy's way with examples that are given: those of each step, or under constraints all of them."""

    def arrange(self, pieces: "Pieces", line: "Line", shards: int) -> "Layout":
        """Put each step of `line` in the fewest shards that are a multiple of `shards`."""

    def held(self) -> FrozenShapes:
        """As for a `Fit`."""

    def classes(self, pieces: "Pieces") -> Ints:
        """A number for each kind. Pieces of one number can take each other's places."""

    def tightened(self, layout: "Layout", shards: int) -> "Layout":
        """An arrangement in which pieces or shards have changed places, in the shapes that it then needs."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Policy(ABC):
    """How examples are grouped into shards."""

    oversize: Oversize = "error"
    keep: Keep = "start"

    fixed_shapes: ClassVar[bool] = False  # It promises a few shapes, which are known before the first batch.
    packs: ClassVar[bool] = False  # Several examples share a row.
    same_shape: ClassVar[bool] = True  # The shards that run side by side have one shape.
    slack: ClassVar[float] = 4 / 3  # Constraints that need this many times the shards get a warning.

    def __post_init__(self) -> None:
        if self.oversize not in get_args(Oversize):
            raise ValueError(f"oversize must be one of {get_args(Oversize)}, got {self.oversize!r}.")
        if self.keep not in get_args(Keep):
            raise ValueError(f'keep must be "start" or "end", got {self.keep!r}.')
        if self.keep == "end" and self.oversize != "truncate":
            raise ValueError(f'keep="end" needs oversize="truncate", but oversize is {self.oversize!r}.')
        if not (getattr(self, "cost", None) is None or callable(getattr(self, "cost", None))):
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

    def costs(self, lengths: Ints) -> Array:
        """The cost of each line of `lengths`, `[m, k]`."""
        cost = getattr(self, "cost", None)
        if cost is None:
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
    def fit(self, histogram: Histogram, shards: int, tail: Tail) -> Fit: ...

    @abstractmethod
    def arranger(self, pieces: "Pieces", shards: int, per_step: int | None) -> Arranger: ...

    @abstractmethod
    def _piece_load(self, sizes: Ints) -> Array:
        """How much of a shard each line of `sizes`, all of which fit, takes at least."""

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
    def examples_per_shard(self) -> int | None:
        """How many examples every full shard has, if that does not depend on their sizes."""
        return None

    @property
    def known_shapes(self) -> list[tuple[int, ...]]:
        """The `(rows, *lengths)` that shards may have, if the arguments alone settle them. Otherwise empty."""
        return []

    def with_dimensions(self, dims: int, cost: Cost) -> Self:
        """This policy for `dims` dimensions, each of which has the limits that were given for one.

        A budget goes by `cost` unless the policy has a cost of its own.
        """
        return self

    def with_spare(self, cells: tuple[int, ...]) -> Self:
        """This policy for a collate that joins a shard's examples into one, and pads that with one more example.

        If it packs, it leaves a place for that example, and so many `cells` along each dimension.
        """
        return self

    def fitted_by(self, fitting: Callable[["Policy"], Fit]) -> Fit:
        """For a policy that lets another one do its planning."""
        return fitting(self)

    def held_for(self, sample: Histogram, shards: int = 1, per_step: int | None = None) -> FrozenShapes:
        """What gives any data like `sample` the same shapes, with room for what the sample does not show."""
        return {}


@dataclass(frozen=True, kw_only=True, repr=False)
class Padded(Policy):
    """A policy with one example a row."""

    max_length: PerDimension = None
    max_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("max_length", optional=True, per_dimension=True)
        self._check("max_rows", optional=True)

    def clip(self, sizes: Ints) -> Ints:
        return np.minimum(sizes, self._each("max_length", sizes.shape[1]))

    def limits(self) -> str:
        return f"max_length={self.max_length}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Budgeted(Padded):
    """A policy that keeps `rows * cost(*lengths) <= budget` after padding."""

    cost: Cost | None = None

    if TYPE_CHECKING:  # Subclasses declare these, each in the order of its own arguments.

        @property
        def budget(self) -> int | None: ...

        @property
        def multiple_of(self) -> int | Sequence[int]: ...

    def cells(self, sizes: Ints) -> Array:
        """With several dimensions, `cost` is what says whether they add up, or multiply as an image's do."""
        return self.costs(sizes) if self.cost and sizes.shape[1] > 1 else super().cells(sizes)

    def with_dimensions(self, dims: int, cost: Cost) -> Self:
        return replace(self, cost=self.cost or cost)

    def _piece_load(self, sizes: Ints) -> Array:
        return 1 / np.maximum(self._rows(self._padded(sizes)), 1)

    def _steering(self, lengths: Ints) -> Array:
        """A mask of the dimensions to group by: all but those along which `cost` is the same for every length."""
        paid = np.ones(lengths.shape[1], bool)
        for d in range(len(paid)) if self.cost and len(paid) > 1 else ():
            least, most = lengths.copy(), lengths.copy()
            least[:, d], most[:, d] = lengths[:, d].min(), lengths[:, d].max()
            paid[d] = least[0, d] == most[0, d] or (self.costs(least) != self.costs(most)).any()
        return paid | ~paid.any()

    def _grid(self, lengths: Ints) -> Room:
        return grid_of(np.where(self._steering(lengths), lengths, lengths.max(axis=0)), self._rows, self.costs)

    def _padded(self, sizes: Ints) -> Ints:
        """The least lengths that hold `sizes`: positive multiples, or `max_length` where that is less."""
        multiple = self._each("multiple_of", sizes.shape[1])
        lengths: Ints = -(-np.maximum(sizes, 1) // multiple) * multiple
        return np.minimum(lengths, self._each("max_length", sizes.shape[1]))

    def _rows(self, lengths: Ints) -> Ints:
        """How many rows of each of `lengths` the budget allows, which may be 0."""
        costs, budget = self.costs(lengths), float(self.budget or np.inf)
        most = min(self.max_rows or MAX_SIZE, MAX_SIZE)
        with np.errstate(divide="ignore"):
            rows = np.minimum(np.floor(budget / costs), most)
        return np.asarray(rows - (rows * costs > budget), np.int64)

    def clip(self, sizes: Ints) -> Ints:
        clipped = super().clip(sizes)
        over = self._rows(self._padded(clipped)) < 1
        if over.any() and sizes.shape[1] == 1 and self.max_length is None:
            fits, too_long = 0, int(clipped[over].min())
            while too_long - fits > 1:
                middle = (fits + too_long) // 2
                allowed = self._rows(self._padded(np.array([[middle]])))[0]
                fits, too_long = (middle, too_long) if allowed else (fits, middle)
            clipped[over] = fits or UNFIT
        else:
            clipped[over] = UNFIT
        return clipped

    def limits(self) -> str:
        rounding = f" after rounding up to multiple_of={self.multiple_of}" if self.multiple_of != 1 else ""
        return (f"{super().limits()} and " if self.max_length else "") + f"budget={self.budget}{rounding}"
