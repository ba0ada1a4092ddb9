"""Choosing policies from the options and the sizes, and planning each."""

import math
from dataclasses import dataclass, replace
from keyword import iskeyword
from typing import Any, cast

import numpy as np

from infeed.arrays.types import Array
from infeed.cli.inputs import Subject
from infeed.cli.options import PlanOptions, for_policy
from infeed.feed.epoch_plan import EpochPlan
from infeed.feed.loader import Loader
from infeed.planning.buckets.policy import Buckets
from infeed.planning.dynamic import Dynamic
from infeed.planning.fixed import Fixed
from infeed.planning.pack.policy import Pack
from infeed.planning.plan import Plan, plan
from infeed.planning.policy import Policy
from infeed.planning.report import Report
from infeed.readers.reporting import ProgressLine
from infeed.sources.sizes import evaluate

_BUDGET = 16384
_MULTIPLE = 8  # Buckets' default


@dataclass(frozen=True)
class Outcome:
    """What a policy makes of the data. Its plan is not kept, since that takes memory for each example."""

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


class Comparison:
    """The `outcomes` of the chosen policy, or of all with Fixed first, and the one with the `best` fill.

    The budget, the rows and the lengths follow from the sizes where the options leave them open.
    """

    def __init__(self, subject: Subject, options: PlanOptions) -> None:
        self.subject, self.options, self._sizes = subject, options, subject.sizes
        self._cost = None if options.cost is None else _Cost(options.cost, subject.dims)
        limit = options.max_length or options.pack
        if limit and len(limit) not in (1, len(subject.dims)):
            raise ValueError(f"{len(limit)} lengths are given, but the data has {len(subject.dims)} dimension(s).")
        self._longest = np.clip(self._sizes.max(axis=0).astype(np.int64), 1, limit)
        self._budget = options.budget or max(_BUDGET, self._cells_needed())
        rows = options.rows if options.buckets or options.dynamic else None
        self._limits = {"max_length": for_policy(limit), "max_rows": rows, **options.for_cutting}
        policies = self._policies()
        self.outcomes: list[Outcome] = []
        with ProgressLine("Planning") as progress:
            for policy in policies:
                progress.update(len(self._sizes), len(self.outcomes) / len(policies))
                self.outcomes.append(self.outcome(policy))
        self.best = max(self.outcomes, key=lambda outcome: outcome.report.fill)

    def _cost_of(self, lengths: Array) -> float:
        return float(Dynamic(1, cost=self._cost).costs(lengths[None])[0] if self._cost else lengths.sum())

    def _cells_needed(self) -> int:
        options = self.options
        if options.pack:  # A plot compares Pack with the others.
            return int((options.rows or 1) * sum(options.pack))
        if options.oversize != "error" and not options.max_length:
            return 0
        return _power_of_two(math.ceil(self._cost_of(-(-self._longest // _MULTIPLE) * _MULTIPLE)))

    def _policies(self) -> list[Policy]:
        """A comparison with a cost leaves out Pack, which is no match for those whose budget goes by it."""
        options = self.options
        policies: list[Policy] = [self.baseline()] if options.compares else []
        if options.compares or options.dynamic:
            policies.append(Dynamic(self._budget, cost=self._cost, **self._limits))
        if options.compares or options.buckets:
            policies.append(self.buckets(options.buckets or 8))
        if (options.compares and not self._cost) or options.pack:
            policies.append(self._pack())
        return policies

    def buckets(self, shapes: int) -> Buckets:
        """With the budget and limits of the chosen policy."""
        return Buckets(self._budget, shapes, cost=self._cost, **self._limits)

    def baseline(self) -> Fixed:
        """Random batches that hold as many real cells as the budget, and lose what the other policies lose."""
        options, sizes, budget, longest, limits = self.options, self._sizes, self._budget, self._longest, self._limits
        if len(longest) == 1 and longest[0] > budget and options.oversize != "error":
            limits, longest = limits | {"max_length": budget}, np.array([budget])
        mean = self._cost_of(np.minimum(sizes, longest.astype(sizes.dtype)).mean(axis=0))
        rows = min(max(1, round(budget / max(1.0, mean))), -(-len(sizes) // options.shards))
        kind: type[Any] = Fixed
        if self._cost:  # Fixed takes none, but its fill must count the same cells as that of the others.
            kind = type("Fixed", (Fixed,), {"cells": Dynamic(budget, cost=self._cost).cells})
        return cast(Fixed, kind((options.rows if options.compares else None) or rows, **limits))

    def _pack(self) -> Pack:
        options, budget, longest = self.options, self._budget, self._longest
        if options.pack:
            lengths, budget = options.pack, options.budget or 0
        elif options.max_length:
            lengths = np.broadcast_to(options.max_length, len(longest)).tolist()
        elif len(longest) == 1:
            lengths = [min(budget, _power_of_two(int(longest[0])))]
        else:  # One row, divided as the data is.
            means = self._sizes.mean(axis=0) + 1e-9
            lengths = np.maximum(longest, budget * means // means.sum()).astype(np.int64).tolist()
        rows = (options.rows if options.pack else None) or max(1, budget // sum(lengths))
        return Pack(
            for_policy(lengths),
            rows,
            options.max_segments,
            cost=self._cost,
            multiple_of=options.multiple_of,
            **options.for_cutting,
        )

    def plan(self, policy: Policy) -> Plan | EpochPlan:
        """Of a mixture, that of its first window."""
        if self.subject.mixture is None:
            return plan(self._sizes, policy, **self.options.for_loader)
        return Loader(self.subject.mixture, policy, **self.options.for_loader).plan

    def outcome(self, policy: Policy) -> Outcome:
        made = self.plan(policy)
        report = made.report()
        if self.subject.mixture is not None:  # What fills no step waits for the next window, and is not lost.
            oversized = made.layout.pieces.oversized
            report = replace(report, dropped=oversized.dropped, dropped_cells=oversized.dropped_cells)
        return Outcome(policy, report, made.shapes)
