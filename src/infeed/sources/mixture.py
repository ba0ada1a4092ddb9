"""`mix`: several sources, drawn from by weight."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np

from infeed.arrays.types import Array, Ints, whole
from infeed.errors import example_number
from infeed.sources.concat import Concat, check_endings
from infeed.sources.load import load
from infeed.sources.source import Source
from infeed.sources.stream import Stream
from infeed.store.credentials import hide_credentials

Weights: TypeAlias = Mapping[str, float] | Callable[[int], Mapping[str, float]] | None

STRIDE = 10**12  # between the ids of two sources
MOST_COUNTED = 2**53  # tokens or examples of a run, so that floats can count them


def example_name(id: int, names: Sequence[str]) -> str:
    """What a message calls the example with this id. `names` are a mixture's sources, and empty for other data."""
    return f"Example {id % STRIDE} of the source {names[id // STRIDE]!r}" if names else example_number(id)


class Mixture:
    """What a Loader draws from. Made by `infeed.mix`.

    `dropped` and `truncated` count the examples lost to `oversize` and `remainder`, as far as loaders have planned.
    """

    def __init__(
        self, sources: Mapping[str, Source | Stream], weights: Weights, total: int | None, by: str, field: str | None
    ) -> None:
        self.sources, self.names = dict(sources), tuple(sources)
        self.weights, self.total, self.by, self.field = weights, total, by, field
        self.dropped = self.truncated = 0

    def __repr__(self) -> str:
        return f"<Mixture of {len(self.names):,} sources, by {self.by}>"

    @property
    def has_streams(self) -> bool:
        return any(isinstance(source, Stream) for source in self.sources.values())

    def origin(self, ids: Any) -> tuple[Ints, Ints]:
        """For ids from `Loader.with_ids`: each one's source, by its place in `names`, and its index there."""
        ids = np.asarray(ids, np.int64)
        return np.where(ids < 0, -1, ids // STRIDE), np.where(ids < 0, -1, ids % STRIDE)

    def shares_at(self, amount: float) -> Array:
        """The weights once so much has been handed out, in the order of `names`, adding up to 1."""
        given = self.weights(int(amount)) if callable(self.weights) else self.weights
        where = f"weights({int(amount)})" if callable(self.weights) else "weights"
        if not isinstance(given, Mapping):
            raise TypeError(f"{where} must be a dict from the names of the sources to numbers, got {_shown(given)}.")
        if odd := sorted(given.keys() ^ self.sources.keys(), key=str):
            raise ValueError(
                f"{where} must name each source and no other, but differs in {odd!s:.200}. Give a weight of 0 to leave "
                "a source out."
            )
        for name, weight in given.items():
            if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                raise ValueError(
                    f"{where} gives {name!r} the weight {_shown(weight)}. Give a finite number, 0 or more."
                )
        shares = np.array([given[name] for name in self.names], np.float64)
        if not shares.any():
            raise ValueError(f"{where} is 0 for every source, so there is nothing to draw.")
        return np.asarray(shares / math.fsum(shares))


def mix(
    sources: Mapping[str, Any],
    weights: Weights = None,
    *,
    total: int | float | None = None,
    by: Literal["tokens", "examples"] = "tokens",
    field: str | None = None,
) -> Mixture:
    """A source for a `Loader` that draws from several, each in its own shuffled order, pass after pass.

    Args:
        sources: By name: a Source, a stream, or anything that `load` takes. A state holds a place for each name.
        weights: Each source's share, or a function from the amount handed out so far to those. By default they
            follow the sources' sizes.
        total: The length of an epoch. By default the sum of the sources, or endless if one is a stream.
        by: What the weights and `total` count. Without `input_ids`, tokens are the sum of an example's sizes.
        field: Give each example a field of this name, with its source's place in `sources`.
    """
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise TypeError('mix takes a dict of sources by name, as in {"web": web, "code": code}.')
    if by not in ("tokens", "examples"):
        raise ValueError(f'by must be "tokens" or "examples", got {_shown(by)}.')
    if total is not None:  # 1e11 is as good as 10**11.
        total = whole(
            "total", int(total) if isinstance(total, float) and total.is_integer() else total, most=MOST_COUNTED
        )
    mixture = Mixture({name: _opened(name, data) for name, data in sources.items()}, weights, total, by, field)
    if weights is not None:
        mixture.shares_at(0)
    elif mixture.has_streams:
        raise ValueError("A stream has no size for its weight to follow. Give mix the weights.")
    if sized := {name: source for name, source in mixture.sources.items() if isinstance(source, Source)}:
        Concat(list(sized.values()), list(map(repr, sized)))  # It refuses other dimensions and tokenizers.
        check_endings(list(sized.values()), list(map(repr, sized)))
    return mixture


def _shown(argument: object) -> str:
    return hide_credentials(repr(argument))[:80]


def _opened(name: str, data: Any) -> Source | Stream:
    try:
        source = data if isinstance(data, Stream) else load(data)
    except Exception as error:
        error.add_note(f"Raised for the source {name!r} of a mixture.")
        raise
    if isinstance(source, Source) and len(source) == len(source.left_out):
        raise ValueError(f"The source {name!r} has no examples. Leave it out.")
    return source
