"""What a mixture asks of a run, in numbers: how much an example counts, the shares, and the length of an epoch."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.feed.mixing.parts import Part
from infeed.planning.pieces import cut
from infeed.planning.policy import UNFIT, Policy
from infeed.sources.concat import order_of_dims
from infeed.sources.mixture import Mixture
from infeed.sources.source import Source

_FEW_PASSES = 4  # Beyond these, repeated text is known to teach a language model less than new text.
_PROBES = 32  # places at which a schedule is looked at
_CHANGE = 0.02  # in a share, at which a window ends


class MixtureWeights:
    """Shares count what is handed out: nothing of an example that is dropped, and what is left of a truncated one."""

    def __init__(self, mixture: Mixture, parts: Sequence[Part], policy: Policy, counts_dropped: bool = False) -> None:
        self.mixture, self.by_tokens = mixture, mixture.by == "tokens"
        self._parts, self._policy, self.counts_dropped = parts, policy, counts_dropped

    @cached_property
    def _orders(self) -> list[list[int]]:
        first = self._parts[0]
        return [order_of_dims(part.sample, first.sample, part.name, first.name) for part in self._parts]

    @cached_property
    def counted(self) -> Array:
        """bool: the dimensions whose cells are tokens."""
        dimensions, count = self._parts[0].sample.schema.dimensions, len(self._orders[0])
        names = dimensions.names or dimensions.sized
        return np.array(
            [name == dimensions.of_tokens for name in names] if dimensions.of_tokens in names else [True] * count
        )

    @cached_property
    def _summaries(self) -> Ints:
        """`[sources, 2, k]`: the totals and the largest sizes."""
        return np.array(
            [np.array(p.sample.summary)[:, order] for p, order in zip(self._parts, self._orders, strict=True)]
        )

    @property
    def largest(self) -> Ints:
        return np.asarray(self._summaries[:, 1].max(axis=0))

    @cached_property
    def mean_sizes(self) -> Array:
        """`[sources, k]`, before any cutting."""
        return np.asarray(self._summaries[:, 0] / np.array([[len(part.sample)] for part in self._parts]))

    @cached_property
    def means(self) -> Array:
        """About how much an example of each source counts."""
        return np.maximum(self.mean_sizes @ self.counted, 1e-3) if self.by_tokens else np.ones(len(self._parts))

    def kept(self, sizes: Ints) -> tuple[Array, Ints]:
        """Whether each example of these sizes is handed out, and how many tokens of it."""
        kept, sizes = np.ones(len(sizes), bool), sizes.astype(np.int64)
        if self._policy.oversize in ("drop", "truncate") and len(sizes) and self._may_be_cut:
            clipped = self._policy.clip(sizes)
            if self._policy.oversize == "drop":
                kept = (clipped == sizes).all(axis=1)
            sizes = np.where(clipped == UNFIT, 0, clipped) * kept[:, None]
        return kept, sizes[:, 0] if len(self.counted) == 1 else sizes @ self.counted

    @cached_property
    def _may_be_cut(self) -> bool:
        return self.mixture.has_streams or bool((self._policy.clip(self.largest[None]) != self.largest).any())

    def measure(self, number: int, sizes: Ints) -> tuple[Array, Ints, Ints]:
        """For examples of one source: `kept`, and how much each counts."""
        kept, tokens = self.kept(sizes[:, self._orders[number]])
        return kept, tokens, tokens if self.by_tokens else (kept | self.counts_dropped).astype(np.int64)

    @cached_property
    def amounts(self) -> Array:
        """Of one pass over each source. NaN for a stream."""
        amounts = np.full(len(self._parts), math.nan)
        is_cut = self._policy.oversize in ("drop", "truncate") and not self.counts_dropped
        for number, source in enumerate(self.mixture.sources.values()):
            if isinstance(source, Source):
                if is_cut and self._may_be_cut and self.mixture.total is None:  # Only then must it be exact.
                    amounts[number] = self.measure(number, source.sizes_of(None))[2].sum()
                else:
                    amounts[number] = self._summaries[number, 0] @ self.counted if self.by_tokens else len(source)
        return amounts

    @cached_property
    def total(self) -> float:
        return float(self.mixture.total or (math.inf if self.mixture.has_streams else self.amounts.sum()))

    @cached_property
    def _fixed_shares(self) -> Array | None:
        if self.mixture.weights is None:
            if not self.amounts.any():
                raise ValueError(f"The sources have no {self.mixture.by} that fit {self._policy.limits()}.")
            return np.asarray(self.amounts / self.amounts.sum())
        return None if callable(self.mixture.weights) else self.mixture.shares_at(0)

    def shares(self, start: float, amount: float) -> Array:
        """The mean shares, over so much of the run from `start` on."""
        if self._fixed_shares is not None:
            return self._fixed_shares
        places = start + amount * (np.arange(_PROBES) + 0.5) / _PROBES
        return np.asarray(np.mean([self.mixture.shares_at(place) for place in places], axis=0))

    def steady(self, start: float, amount: float) -> float:
        """How much of that `amount` passes before a share has changed by much."""
        if self._fixed_shares is not None:
            return amount
        first = self.mixture.shares_at(math.ceil(start))

        def has_changed(after: float) -> bool:
            return bool(np.abs(self.mixture.shares_at(start + after) - first).max() > _CHANGE)

        late = next(filter(has_changed, amount * np.arange(1, _PROBES + 1) / _PROBES), None)
        early = late and late - amount / _PROBES
        while late and early is not None and late - early > 0.5:
            early, late = (early, middle) if has_changed(middle := (early + late) / 2) else (middle, late)
        return float(math.floor(start + late) - start) if late else amount

    def check(self) -> None:
        """Raise now for an example that the policy will refuse, and warn of sources that come round often."""
        for part, order, (_, largest) in zip(self._parts, self._orders, self._summaries, strict=True):
            if self._policy.oversize == "error" and (self._policy.clip(largest[None]) != largest).any():
                try:
                    cut(np.ascontiguousarray(part.sample.sizes_of(None)[:, order]), self._policy)
                except ValueError as error:
                    raise ValueError(f"In {part.name}: {error}") from None
        if math.isfinite(self.total):
            passes = np.nan_to_num(self.passes(), posinf=0)
            if len(often := np.flatnonzero(passes > _FEW_PASSES)):
                listed = (
                    f"{self._parts[i].name} {passes[i]:,.1f} times"
                    for i in sorted(often.tolist(), key=passes.item)[:-6:-1]
                )
                more = f", and {len(often) - 5} more sources over {_FEW_PASSES} times" if len(often) > 5 else ""
                warnings.warn(
                    f"An epoch will repeat {', '.join(listed)}{more}. Lower the weight or total, unless that is meant.",
                    stacklevel=4,
                )

    def passes(self) -> Array:
        """Over each source in the first epoch."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(self.shares(0, self.total) * self.total / self.amounts)
