"""Choosing policies from the options and the sizes, and planning each."""

import math
from dataclasses import dataclass, replace
from keyword import iskeyword
from typing import Any, cast

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.feed.loader import Loader
from infeed.planning.buckets.policy import Buckets
from infeed.planning.dynamic import Dynamic
from infeed.planning.fixed import Fixed
from infeed.planning.pack.policy import Pack
from infeed.planning.plan import Plan, plan
from infeed.planning.policy import Policy
from infeed.planning.report import Report
from infeed.readers.reporting import ProgressLine
from infeed.sources.mixture import Mixture
from infeed.sources.sizes import evaluate

_BUDGET = 16384
_MULTIPLE = 8  # Buckets' default


@dataclass(frozen=True)
class Outcome:
    policy: Policy
    report: Report
    shapes: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return type(self.policy).__name__

    @property
    def lost(self) -> float:
        """The share of the data's cells that is truncated or dropped."""
        gone = self.report.truncated_cells + self.report.dropped_cells
        return gone / max(1, gone + self.report.real_cells)

    def saving(self, baseline: "Outcome") -> float:
        """The share of the baseline's cells that this spares, for the same real cells."""
        return 1 - baseline.report.fill / self.report.fill if self.report.fill else 0.0


@dataclass(frozen=True, repr=False)
class _Cost:
    """A policy's `cost`, from a formula of the dimensions."""

    text: str
    dims: tuple[str, ...]

    def __post_init__(self) -> None:
        if not all(dim.isidentifier() and not iskeyword(dim) for dim in self.dims):
            raise ValueError(f"--cost needs plain names for the dimensions {list(self.dims)}. Rename them with --dim.")
        self(*np.ones(len(self.dims)))

    def __call__(self, *lengths: Array) -> Any:
        def length(name: str) -> Array:
            if name not in self.dims:
                raise ValueError(f"--cost names {name!r}, but the dimensions are {list(self.dims)}.")
            return lengths[self.dims.index(name)]

        return evaluate(self.text, length)

    def __repr__(self) -> str:
        return f"lambda {', '.join(self.dims)}: {self.text.strip()}"


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _bare(lengths: Any) -> Any:
    """One length as a number, several as a tuple."""
    return lengths and (int(lengths[0]) if len(lengths) == 1 else tuple(map(int, lengths)))


@dataclass(frozen=True)
class Settings:
    """The options of `infeed plan`. They are checked here, before any data is read."""

    pack: tuple[int, ...] | None = None
    buckets: int | None = None
    dynamic: bool = False
    budget: int | None = None
    rows: int | None = None
    shards: int = 1
    oversize: Any = "error"
    max_length: tuple[int, ...] | None = None
    max_segments: int | None = None
    remainder: Any = "pad"
    seed: int = 0
    keep: Any = "start"
    per_step: int | None = None
    cost: _Cost | None = None

    def __post_init__(self) -> None:
        if bool(self.pack) + bool(self.buckets) + self.dynamic > 1:
            raise ValueError("Give one of --pack, --buckets and --dynamic, or none to compare them.")
        if self.oversize not in ("error", "drop", "truncate", "split"):
            raise ValueError(f"--oversize must be error, drop, truncate or split; got {self.oversize!r}.")
        if self.keep not in ("start", "end"):
            raise ValueError(f"--keep must be start or end; got {self.keep!r}.")
        if self.keep == "end" and self.oversize != "truncate":
            raise ValueError("--keep says what truncation keeps. Add --oversize truncate.")
        if self.remainder not in ("pad", "drop"):
            raise ValueError(f"--remainder must be pad or drop; got {self.remainder!r}.")
        if self.pack and self.max_length:
            raise ValueError("With --pack, the length of a row is the limit. Leave out --max-length.")
        if self.max_segments and (self.buckets or self.dynamic):
            raise ValueError("--max-segments applies to packed rows. Leave it out, or use --pack.")
        if self.pack and self.budget and (cells := (self.rows or 1) * sum(self.pack)) > self.budget:
            raise ValueError(f"The packed rows take {cells} cells, more than --budget {self.budget}. Raise it.")

    def with_cost(self, text: str | None, dims: tuple[str, ...]) -> "Settings":
        return self if text is None else replace(self, cost=_Cost(text, dims))

    def _cost_of(self, lengths: Array) -> float:
        return float(Dynamic(1, cost=self.cost).costs(lengths[None])[0] if self.cost else lengths.sum())

    @property
    def compares(self) -> bool:
        return not (self.pack or self.buckets or self.dynamic)

    def _longest(self, sizes: Ints) -> Ints:
        limit = self.max_length or self.pack
        if limit and len(limit) not in (1, sizes.shape[1]):
            raise ValueError(f"{len(limit)} lengths are given, but the data has {sizes.shape[1]} dimension(s).")
        longest = np.maximum(sizes.max(axis=0).astype(np.int64), 1)
        return np.asarray(np.minimum(longest, limit) if limit else longest)

    def _budget(self, sizes: Ints) -> int:
        if self.pack:  # What Pack is compared with in a plot.
            return self.budget or max(_BUDGET, (self.rows or 1) * sum(self.pack))
        padded = -(-self._longest(sizes) // _MULTIPLE) * _MULTIPLE
        needed = math.ceil(self._cost_of(padded)) if self.oversize == "error" or self.max_length else 0
        return self.budget or max(_BUDGET, _power_of_two(needed))

    def _shared(self) -> dict[str, Any]:
        rows = self.rows if self.buckets or self.dynamic else None
        limits = {"max_length": _bare(self.max_length or self.pack), "max_rows": rows}
        return limits | {"oversize": self.oversize, "keep": self.keep}

    def with_shapes(self, sizes: Ints, count: int) -> Buckets:
        """Buckets with the budget and limits of the chosen policy."""
        return Buckets(self._budget(sizes), count, cost=self.cost, **self._shared())

    def baseline(self, sizes: Ints) -> Fixed:
        """Random batches that hold as many real cells as the budget, and lose what the other policies lose."""
        budget, longest, options = self._budget(sizes), self._longest(sizes), self._shared()
        if len(longest) == 1 and longest[0] > budget and self.oversize != "error":
            options["max_length"], longest = budget, np.array([budget])
        mean = self._cost_of(np.minimum(sizes, longest.astype(sizes.dtype)).mean(axis=0))
        rows = min(max(1, round(budget / max(1.0, mean))), -(-len(sizes) // self.shards))
        kind: type[Any] = Fixed
        if self.cost:  # Fixed takes none, but its fill must count the same cells as that of the others.
            kind = type("Fixed", (Fixed,), {"cells": Dynamic(budget, cost=self.cost).cells})
        return cast(Fixed, kind((self.rows if self.compares else None) or rows, **options))

    def _packed(self, sizes: Ints) -> Pack:
        budget, longest = self._budget(sizes), self._longest(sizes)
        if self.pack:
            lengths, budget = list(self.pack), self.budget or 0
        elif self.max_length:
            lengths = np.broadcast_to(self.max_length, len(longest)).tolist()
        elif len(longest) == 1:
            lengths = [min(budget, _power_of_two(int(longest[0])))]
        else:  # One row, divided as the data is.
            means = sizes.mean(axis=0) + 1e-9
            lengths = np.maximum(longest, budget * means // means.sum()).astype(np.int64).tolist()
        rows = (self.rows if self.pack else None) or max(1, budget // sum(lengths))
        return Pack(_bare(lengths), rows, self.max_segments, cost=self.cost, oversize=self.oversize, keep=self.keep)

    @property
    def planning(self) -> dict[str, Any]:
        """The arguments of `plan` and `Loader` that are not at their defaults."""
        defaults = {"shards": 1, "per_step": None, "seed": 0, "remainder": "pad"}
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}

    def plan(self, sizes: Ints, policy: Policy) -> Plan:
        return plan(sizes, policy, **self.planning)

    def outcome(self, sizes: Ints, policy: Policy, mixture: Mixture | None = None) -> Outcome:
        """Of a mixture, that of its first window."""
        made = self.plan(sizes, policy) if mixture is None else Loader(mixture, policy, **self.planning).plan
        report = made.report()
        if mixture is not None:  # What fills no step waits for the next window, and is not lost.
            oversized = made.layout.pieces.oversized
            report = replace(report, dropped=oversized.dropped, dropped_cells=oversized.dropped_cells)
        return Outcome(policy, report, made.shapes)

    def outcomes(self, sizes: Ints, mixture: Mixture | None = None) -> list[Outcome]:
        """Of the chosen policy, or of all with Fixed first. Pack is no match for those whose budget goes by a cost."""
        policies: list[Policy] = [self.baseline(sizes)] if self.compares else []
        if self.compares or self.dynamic:
            policies.append(Dynamic(self._budget(sizes), cost=self.cost, **self._shared()))
        if self.compares or self.buckets:
            policies.append(self.with_shapes(sizes, self.buckets or 8))
        if (self.compares and not self.cost) or self.pack:
            policies.append(self._packed(sizes))
        found: list[Outcome] = []
        with ProgressLine("Planning") as progress:
            for policy in policies:
                progress.update(len(sizes), len(found) / len(policies))
                found.append(self.outcome(sizes, policy, mixture))
        return found
