"""What `infeed plan` prints."""

import json
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from infeed.cli.compare import Outcome, Settings
from infeed.cli.inputs import Subject
from infeed.cli.mixtures import portions
from infeed.cli.targets import Targets, count_targets, has_targets
from infeed.cli.terminal import print_table, printable
from infeed.sources.mixture import Mixture
from infeed.text.tokenizer import Tokenizer

_SHAPES_SHOWN = 16


def percent(share: float) -> str:
    """Never shown as all or nothing unless it is."""
    if 0 < share < 0.00005 or 0.99995 <= share < 1:
        return "<0.01%" if share < 0.5 else ">99.99%"
    return f"{share:.2%}"


def _entry(outcome: Outcome) -> dict[str, Any]:
    names = {"policy": outcome.name, "python": f"infeed.{outcome.policy!r}"}
    return {**names, **asdict(outcome.report), "shape_list": outcome.shapes}


def _best(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: outcome.report.fill)


def _targets(subject: Subject, settings: Settings, outcome: Outcome, tokenizer: Tokenizer | None) -> Targets | None:
    """None for data that is read in place from a store, all of which a count would fetch."""
    if subject.source is None or subject.source.schema.remote or not has_targets(subject.source):
        return None
    plan = settings.plan(subject.sizes, outcome.policy)
    return count_targets(subject.source, plan, outcome.report.real_cells, tokenizer)


def as_json(subject: Subject, settings: Settings, outcomes: list[Outcome], tokenizer: Tokenizer | None) -> None:
    """The report of the chosen policy. A comparison gives that of the best fill, and all four under "policies"."""
    best = _best(outcomes)
    result, targets = {**_entry(best), "dims": subject.dims}, _targets(subject, settings, best, tokenizer)
    result |= asdict(targets) if targets else dict.fromkeys(field.name for field in fields(Targets))
    if mixture := subject.mixture:
        sources = list(map(asdict, portions(mixture, best.policy)))
        result |= {"covers": "first window", "by": mixture.by, "sources": sources}
    if settings.compares:
        result["policies"] = [{**_entry(outcome), "saving": outcome.saving(outcomes[0])} for outcome in outcomes]
    print(json.dumps(result))


def as_text(subject: Subject, settings: Settings, outcomes: list[Outcome], tokenizer: Tokenizer | None) -> None:
    best = _best(outcomes)
    targets = _targets(subject, settings, best, tokenizer)
    _print_sources(subject.name, subject.mixture, best) if subject.mixture else _print_sizes(subject)
    print()
    _print_comparison(outcomes) if settings.compares else _print_details(best)
    if targets:
        _print_targets(targets, f" under {best.name}" * settings.compares)
    print()
    for index, line in enumerate(subject.code):
        print(printable(line if index else f"data = {line}"))
    given = "".join(f", {name}={value!r}" for name, value in settings.planning.items())
    for outcome in outcomes:
        print(f"loader = infeed.Loader(data, infeed.{outcome.policy!r}{given})")


def _print_sizes(subject: Subject) -> None:
    print(printable(f"{subject.name}: {len(subject.sizes):,} examples"))
    for dim, sizes in zip(subject.dims, subject.sizes.T, strict=True):
        median, high = np.percentile(sizes, [50, 99], method="higher")
        spread = f"median {median:,}, 99th percentile {high:,}, largest {sizes.max():,}"
        print(printable(f"{dim}: {sizes.sum(dtype=np.int64):,} in all; {spread}"))


def _print_sources(name: str, mixture: Mixture, outcome: Outcome) -> None:
    found = portions(mixture, outcome.policy)
    print(printable(f"{name}: a mixture of {sum(one.tokens for one in found):,} tokens an epoch") + "\n")
    rows = [
        [p.name, f"{p.examples:,}", f"{p.source_tokens:,}", percent(p.share), f"{p.tokens:,}", f"{p.passes:,.3f}"]
        for p in found
    ]
    print_table(["Source", "Examples", "Tokens", f"Share of {mixture.by}", "Tokens an epoch", "Passes"], rows)
    print(f"\nWhat follows is of the first window alone, which has {outcome.report.examples:,} examples.")


def _print_targets(targets: Targets, under: str) -> None:
    lines = [
        (f"Targets{under}", f"{targets.targets:,}, which is {percent(targets.target_share)} of the tokens"),
        ("Targets lost", f"{targets.lost_targets:,}" * bool(targets.lost_targets)),
        ("Examples without targets", f"{targets.examples_without_targets:,}"),
        (
            "Replies without a stop token",
            f"{targets.replies_without_stop:,} of {targets.replies:,}" * bool(targets.replies),
        ),
    ]
    print()
    print_table(["", ""], [line for line in lines if line[1]], left=(0, 1))


def _print_comparison(outcomes: list[Outcome]) -> None:
    rows = [
        [
            outcome.name,
            percent(outcome.report.fill),
            f"{outcome.report.steps:,}",
            f"{outcome.report.shapes:,}",
            percent(outcome.lost),
            f"{outcome.saving(outcomes[0]):.1%}" if index else "",
        ]
        for index, outcome in enumerate(outcomes)
    ]
    print_table(["Policy", "Fill", "Steps", "Shapes", "Truncated or dropped", "Saving over Fixed"], rows)
    if outcomes[-1].name == "Pack":
        print(f"\nPack takes {_rows(outcomes[-1])}.")


def _rows(outcome: Outcome) -> str:
    rows, bound = outcome.report.rows, outcome.report.rows_lower_bound
    if rows == bound:
        return f"{rows:,} rows, which is the lower bound"
    return f"{rows:,} rows, {rows - bound:,} ({percent(rows / bound - 1)}) over the lower bound of {bound:,}"


def _print_details(outcome: Outcome) -> None:
    report = outcome.report
    shapes = ", ".join("x".join(map(str, shape)) for shape in outcome.shapes)
    lines = {
        "Fill": percent(report.fill),
        "Steps": f"{report.steps:,}",
        "Shapes": f"{report.shapes:,}" + (f": {shapes}" if report.shapes <= _SHAPES_SHOWN else ""),
        "Packing": _rows(outcome) if outcome.name == "Pack" else "",
        "Cells": f"{report.real_cells:,} real, {report.padding_cells:,} padding, {report.filler_cells:,} filler",
        "Truncated": f"{report.truncated:,} examples, losing {report.truncated_cells:,} cells" * bool(report.truncated),
        "Dropped": f"{report.dropped:,} examples, with {report.dropped_cells:,} cells" * bool(report.dropped),
        "Split": f"{report.split:,} examples" * bool(report.split),
        "Lost": f"{percent(outcome.lost)} of the data" if outcome.lost else "nothing",
        "Imbalance": f"the slowest shard takes {report.imbalance:.3f} times the mean" * (report.imbalance > 1),
    }
    print_table(["", ""], [line for line in lines.items() if line[1]], left=(0, 1))
