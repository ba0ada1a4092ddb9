"""What a mixture asks of a run, in numbers: how much an example counts, the shares, and the length of an epoch."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import naming
from infeed.feed.mixing.cycles import Cycle, SourceCycle
from infeed.planning.pieces import cut
from infeed.planning.policy import Policy
from infeed.planning.sizes import UNFIT
from infeed.sources.concat import order_of_dims
from infeed.sources.mixture import Mixture, example_name
from infeed.sources.source import Source

_FEW_PASSES = 4  # Beyond these, repeated text is known to teach a language model less than new text.
_PROBES = 32  # places at which a schedule is looked at
_CHANGE = 0.02  # in a share, at which a window ends


class Measured(NamedTuple):
    """For each of some examples."""

    kept: Array  # whether it is handed out
    tokens: Ints  # how many of it are
    amounts: Ints  # what it counts for in the shares: one of the other two


class MixtureWeights:
    """Shares count what is handed out: nothing of an example that is dropped, and what is left of a truncated one."""

    def __init__(self, mixture: Mixture, cycles: Sequence[Cycle], policy: Policy) -> None:
        self.mixture, self.by_tokens = mixture, mixture.by == "tokens"
        self.cycles, self.policy = cycles, policy
        self._whole_passes: dict[int, tuple[int, int, int]] = {}

    @cached_property
    def _orders(self) -> list[list[int]]:
        first = self.cycles[0]
        return [order_of_dims(cycle.sample, first.sample, cycle.called, first.called) for cycle in self.cycles]

    @cached_property
    def counted(self) -> Array:
        """A mask of the dimensions whose cells are tokens."""
        return self.cycles[0].sample.schema.counted

    @cached_property
    def _summaries(self) -> Ints:
        """`[sources, 2, k]`: the totals and the largest sizes."""
        each = zip(self.cycles, self._orders, strict=True)
        return np.array([np.array(cycle.summary[1])[:, order] for cycle, order in each])

    @cached_property
    def largest(self) -> Ints:
        return np.asarray(self._summaries[:, 1].max(axis=0))

    @cached_property
    def mean_sizes(self) -> Array:
        """`[sources, k]`, before any cutting."""
        return np.asarray(self._summaries[:, 0] / np.array([[cycle.summary[0]] for cycle in self.cycles]))

    @cached_property
    def means(self) -> Array:
        """About how much an example of each source counts."""
        return np.maximum(self.mean_sizes @ self.counted, 1e-3) if self.by_tokens else np.ones(len(self.cycles))

    @cached_property
    def _may_be_cut(self) -> bool:
        return self.policy.oversize in ("drop", "truncate") and (
            self.mixture.has_streams or bool((self.policy.clip(self.largest[None]) != self.largest).any())
        )

    def measure(self, number: int, sizes: Ints) -> Measured:
        """For examples of one source."""
        kept, sizes = np.ones(len(sizes), bool), sizes[:, self._orders[number]].astype(np.int64)
        if self._may_be_cut and len(sizes):
            clipped = self.policy.clip(sizes)
            if self.policy.oversize == "drop":
                kept = (clipped == sizes).all(axis=1)
            sizes = np.where(clipped == UNFIT, 0, clipped) * kept[:, None]
        tokens = sizes[:, 0] if len(self.counted) == 1 else sizes @ self.counted
        return Measured(kept, tokens, tokens if self.by_tokens else kept.astype(np.int64))

    def whole_pass(self, number: int, *, exact: bool = True) -> tuple[int, int, int]:
        """The sums of `measure` over a source with a length. If examples are cut, being `exact` reads all its sizes."""
        source, count = self.cycles[number].sample, self.cycles[number].summary[0]
        if not (exact and self._may_be_cut):
            tokens = int(self._summaries[number, 0] @ self.counted)
            return count, tokens, tokens if self.by_tokens else count
        if number not in self._whole_passes:
            sizes = np.delete(source.sizes_of(None), source.left_out.ids(), axis=0)
            kept, tokens, amount = (int(part.sum()) for part in self.measure(number, sizes))
            self._whole_passes[number] = kept, tokens, amount
        return self._whole_passes[number]

    @cached_property
    def amounts(self) -> Array:
        """Of one pass over each source; NaN for a stream. They are exact where they make the length of an epoch."""
        return np.array(
            [
                self.whole_pass(i, exact=self.mixture.total is None)[2] if isinstance(cycle, SourceCycle) else math.nan
                for i, cycle in enumerate(self.cycles)
            ],
            np.float64,
        )

    @cached_property
    def total(self) -> float:
        return float(self.mixture.total or (math.inf if self.mixture.has_streams else self.amounts.sum()))

    @cached_property
    def fixed_shares(self) -> Array | None:
        """None if they follow a schedule."""
        if self.mixture.weights is None:
            if not self.amounts.any():
                raise ValueError(f"The sources have no {self.mixture.by} that fit {self.policy.limits()}.")
            return np.asarray(self.amounts / self.amounts.sum())
        return None if callable(self.mixture.weights) else self.mixture.shares_at(0)

    def shares(self, start: float, amount: float) -> Array:
        """The mean shares, over so much of the run from `start` on."""
        if self.fixed_shares is not None:
            return self.fixed_shares
        places = max(0, start) + amount * (np.arange(_PROBES if amount else 1) + 0.5) / _PROBES
        return np.asarray(np.mean([self.mixture.shares_at(place) for place in places], axis=0))

    def steady(self, start: float, amount: float) -> float:
        """How much of that `amount` passes before a share has changed by much."""
        if self.fixed_shares is not None:
            return amount
        first = self.mixture.shares_at(math.ceil(start))

        def has_changed(after: float) -> bool:
            return bool(np.abs(self.mixture.shares_at(start + after) - first).max() > _CHANGE)

        late = next(filter(has_changed, amount * np.arange(1, _PROBES + 1) / _PROBES), None)
        early = late and late - amount / _PROBES
        while late and early is not None and late - early > 0.5:
            early, late = (early, middle) if has_changed(middle := (early + late) / 2) else (middle, late)
        return float(math.floor(start + late) - start) if late else amount

    def check_sizes(self) -> None:
        """Raise now, and not in the middle of an epoch, for an example that the policy will refuse."""
        for cycle, order, (_, largest) in zip(self.cycles, self._orders, self._summaries, strict=True):
            clipped = self.policy.clip(largest[None])
            is_cut = self.policy.oversize == "truncate" or (self.policy.oversize == "split" and len(largest) == 1)
            if self.policy.oversize != "drop" and (clipped == UNFIT if is_cut else clipped != largest).any():
                with naming(partial(example_name, names=[cycle.name] if cycle.name else [])):
                    sizes = np.ascontiguousarray(cycle.sample.sizes_of(None)[:, order])
                    cut(sizes, self.policy, left_out=cycle.sample.left_out)

    def warn_of_repeats(self) -> None:
        with np.errstate(divide="ignore", invalid="ignore"):
            passes = np.nan_to_num(self.shares(0, self.total) * self.total / self.amounts, posinf=0)
        if len(often := np.flatnonzero(passes > _FEW_PASSES)):
            most = sorted(often.tolist(), key=passes.item)[:-6:-1]
            listed = ", ".join(f"{self.cycles[i].called} {passes[i]:,.1f} times" for i in most)
            more = f", and {len(often) - 5} more sources over {_FEW_PASSES} times" if len(often) > 5 else ""
            warnings.warn(
                f"An epoch will repeat {listed}{more}. Lower the weight or total, unless that is meant.", stacklevel=5
            )


@dataclass(frozen=True)
class Portion:
    """What an epoch takes of one source. Tokens are those that are handed out."""

    name: str
    examples: int
    source_tokens: int  # in one pass
    share: float  # of the mixture's tokens or examples
    tokens: int
    passes: float


def portions(mixture: Mixture, policy: Policy) -> list[Portion]:
    """For each source of a mixture without streams."""
    sized = [(name, source) for name, source in mixture.sources.items() if isinstance(source, Source)]
    weights = MixtureWeights(mixture, [SourceCycle.of(name, source, None, None) for name, source in sized], policy)
    found = []
    for number, ((name, source), share) in enumerate(zip(sized, weights.shares(0, weights.total), strict=True)):
        _, tokens, amount = weights.whole_pass(number)
        passes = float(share * weights.total / amount) if amount else 0.0
        found.append(Portion(name, len(source), tokens, float(share), round(passes * tokens), passes))
    return found
