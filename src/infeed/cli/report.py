"""What `infeed plan` prints: the outcome of each policy, what a language model would learn, and what it could share."""

import json
from dataclasses import asdict, dataclass, fields
from itertools import product
from typing import Any

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.prefixes import sort_by_prefix
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.cli.compare import Comparison, Outcome
from infeed.cli.inputs import Subject, suits_causal_lm
from infeed.cli.terminal import print_line, print_table
from infeed.collate.causal_lm import CausalLM
from infeed.collate.truncation import media_of
from infeed.feed.mixing.weights import portions
from infeed.feed.tokens import token_fields
from infeed.planning.plan import Plan
from infeed.sources.mixture import Mixture
from infeed.sources.source import Source
from infeed.store.dimensions import MEDIA_TOKENS, TARGETS, TOKENS
from infeed.text.tokenizer import Tokenizer

_SHAPES_SHOWN = 16
_CELLS_AT_ONCE = 1 << 24
_MOST_COMPARED_TOKENS, _MOST_COMPARED_EXAMPLES = 1 << 26, 1 << 20  # that prefixes are counted in


@dataclass(frozen=True)
class Targets:
    """What `CausalLM` would learn from a plan. The names are keys of the JSON."""

    targets: int
    target_share: float  # of the tokens that are handed out
    lost_targets: int
    examples_without_targets: int
    replies: int
    replies_without_stop: int


@dataclass(frozen=True)
class Repeats:
    """The tokens that a model need not compute again, as another example starts with them too. Keys of the JSON."""

    repeated_prefix_share: float
    repeated_prefix_examples: int  # the first so many were compared


@dataclass(frozen=True)
class Media:
    """A key of the JSON."""

    media_token_share: float  # of the tokens, which stand for images and audio


def _percent(share: float) -> str:
    """Never shown as all or nothing unless it is."""
    if 0 < share < 0.00005 or 0.99995 <= share < 1:
        return "<0.01%" if share < 0.5 else ">99.99%"
    return f"{share:.2%}"


def _entry(outcome: Outcome) -> dict[str, Any]:
    names = {"policy": outcome.name, "python": f"infeed.{outcome.policy!r}"}
    return {**names, **asdict(outcome.report), "shape_list": outcome.shapes}


def print_json(comparison: Comparison, tokenizer: Tokenizer | None) -> None:
    """The report of the chosen policy. A comparison gives that of the best fill, and all four under "policies"."""
    subject, outcomes, best = comparison.subject, comparison.outcomes, comparison.best
    result = {**_entry(best), "dims": subject.dims}
    source = subject.source
    for kind, found in (
        (Targets, _targets(comparison, tokenizer)),
        (Repeats, _repeats(source)),
        (Media, _media(source)),
    ):
        result |= asdict(found) if found else dict.fromkeys(field.name for field in fields(kind))
    if mixture := subject.mixture:
        sources = list(map(asdict, portions(mixture, best.policy)))
        result |= {"covers": "first window", "by": mixture.by, "sources": sources}
    if comparison.options.compares:
        result["policies"] = [{**_entry(outcome), "saving": outcome.saving(outcomes[0])} for outcome in outcomes]
    print(json.dumps(result))


def print_text(comparison: Comparison, tokenizer: Tokenizer | None) -> None:
    subject, options, outcomes, best = comparison.subject, comparison.options, comparison.outcomes, comparison.best
    targets = _targets(comparison, tokenizer)
    _print_sources(subject.name, subject.mixture, best) if subject.mixture else _print_sizes(subject)
    print()
    _print_comparison(outcomes) if options.compares else _print_details(best)
    if targets:
        _print_targets(targets, f" under {best.name}" * options.compares)
    print()
    for index, line in enumerate(subject.code):
        print_line(line if index else f"data = {line}")
    given = "".join(f", {name}={value!r}" for name, value in options.for_loader.items())
    for outcome in outcomes:
        print(f"loader = infeed.Loader(data, infeed.{outcome.policy!r}{given})")


def _print_sizes(subject: Subject) -> None:
    print_line(f"{subject.name}: {len(subject.sizes):,} examples")
    for dim, sizes in zip(subject.dims, subject.sizes.T, strict=True):
        median, high = np.percentile(sizes, [50, 99], method="higher")
        spread = f"median {median:,}, 99th percentile {high:,}, largest {sizes.max():,}"
        print_line(f"{dim}: {sizes.sum(dtype=np.int64):,} in all; {spread}")
    if repeats := _repeats(subject.source):
        count = repeats.repeated_prefix_examples
        among = f" of the first {count:,} examples" * (count < len(subject.sizes))
        print(f"Repeated prefixes: {_percent(repeats.repeated_prefix_share)} of the tokens{among}")
    if media := _media(subject.source):
        print(f"Images and audio: {_percent(media.media_token_share)} of the tokens")


def _print_sources(name: str, mixture: Mixture, outcome: Outcome) -> None:
    found = portions(mixture, outcome.policy)
    print_line(f"{name}: a mixture of {sum(one.tokens for one in found):,} tokens an epoch")
    print()
    rows = [
        [p.name, f"{p.examples:,}", f"{p.source_tokens:,}", _percent(p.share), f"{p.tokens:,}", f"{p.passes:,.3f}"]
        for p in found
    ]
    print_table(["Source", "Examples", "Tokens", f"Share of {mixture.by}", "Tokens an epoch", "Passes"], rows)
    print(f"\nWhat follows is of the first window alone, which has {outcome.report.examples:,} examples.")


def _print_targets(targets: Targets, under: str) -> None:
    unstopped = f"{targets.replies_without_stop:,} of {targets.replies:,}"
    lines = {
        f"Targets{under}": f"{targets.targets:,}, which is {_percent(targets.target_share)} of the tokens",
        "Targets lost": f"{targets.lost_targets:,}" * bool(targets.lost_targets),
        "Examples without targets": f"{targets.examples_without_targets:,}",
        "Replies without a stop token": unstopped * bool(targets.replies),
    }
    print()
    print_table(["", ""], [line for line in lines.items() if line[1]], left=(0, 1))


def _print_comparison(outcomes: list[Outcome]) -> None:
    rows = [
        [
            outcome.name,
            _percent(outcome.report.fill),
            f"{outcome.report.steps:,}",
            f"{outcome.report.shapes:,}",
            _percent(outcome.lost),
            f"{outcome.saving(outcomes[0]):.1%}" if index else "",
        ]
        for index, outcome in enumerate(outcomes)
    ]
    print_table(["Policy", "Fill", "Steps", "Shapes", "Truncated or dropped", "Saving over Fixed"], rows)
    if outcomes[-1].policy.packs:
        print(f"\nPack takes {_rows(outcomes[-1])}.")


def _rows(outcome: Outcome) -> str:
    rows, bound = outcome.report.rows, outcome.report.rows_lower_bound
    if rows == bound:
        return f"{rows:,} rows, which is the lower bound"
    return f"{rows:,} rows, {rows - bound:,} ({_percent(rows / bound - 1)}) over the lower bound of {bound:,}"


def _print_details(outcome: Outcome) -> None:
    report = outcome.report
    shapes = ", ".join("x".join(map(str, shape)) for shape in outcome.shapes)
    lines = {
        "Fill": _percent(report.fill),
        "Steps": f"{report.steps:,}",
        "Shapes": f"{report.shapes:,}" + (f": {shapes}" if report.shapes <= _SHAPES_SHOWN else ""),
        "Packing": _rows(outcome) if outcome.policy.packs else "",
        "Cells": f"{report.real_cells:,} real, {report.padding_cells:,} padding, {report.filler_cells:,} filler",
        "Truncated": f"{report.truncated:,} examples, losing {report.truncated_cells:,} cells" * bool(report.truncated),
        "Dropped": f"{report.dropped:,} examples, with {report.dropped_cells:,} cells" * bool(report.dropped),
        "Split": f"{report.split:,} examples" * bool(report.split),
        "Lost": f"{_percent(outcome.lost)} of the data" if outcome.lost else "nothing",
        "Imbalance": f"the slowest shard takes {report.imbalance:.3f} times the mean" * (report.imbalance > 1),
    }
    print_table(["", ""], [line for line in lines.items() if line[1]], left=(0, 1))


def _media(source: Source | None) -> Media | None:
    """Each side of a pair has the tokens of its images."""
    if source is None or source.schema.remote or not source.schema.text.media:
        return None
    tokens = source.sizes_of(None)[:, list(token_fields(source).values())]
    return Media(float(source.column(MEDIA_TOKENS).sum(dtype=np.int64) * tokens.shape[1] / tokens.sum(dtype=np.int64)))


def _repeats(source: Source | None) -> Repeats | None:
    """Both sides of a pair count. None for data that has no tokens in a column, or that would have to be fetched."""
    if source is None or source.schema.remote:
        return None
    found, held = token_fields(source), source.schema.fields
    if not found or not all(
        name in held and held[name].dtype.kind in "iu" and len(held[name].axes) == 1 for name in found
    ):
        return None
    sizes = source.sizes_of(np.arange(min(len(source), _MOST_COMPARED_EXAMPLES)))[:, list(found.values())]
    count = max(1, int(np.cumsum(sizes.sum(axis=1)).searchsorted(_MOST_COMPARED_TOKENS, side="right")))
    table = source.columns_of(np.arange(count))
    tokens, bounds = zip(*(concatenate(table.ragged(name)) for name in found), strict=True)
    for example, media in enumerate(media_of(table) if source.schema.text.media else ()):
        for medium, (own, starts) in product(media, zip(tokens, bounds, strict=True)):
            mark = ~((medium.checksum ^ medium.length) % 2**31)  # Other images differ.
            own[starts[example] + medium.tokens[0]] = mark
    prefixes = sort_by_prefix(np.concatenate(tokens), starts_of(np.diff(bounds).ravel()))
    return Repeats(float(prefixes.shared.sum() / max(1, prefixes.lengths.sum())), count)


def _targets(comparison: Comparison, tokenizer: Tokenizer | None) -> Targets | None:
    """Under the best policy. None for data that is read in place from a store, all of which a count would fetch."""
    source, best = comparison.subject.source, comparison.best
    if source is None or source.schema.remote or not suits_causal_lm(source):
        return None
    plan = comparison.plan(best.policy)
    assert isinstance(plan, Plan)
    report = CausalLM().report(source, plan)
    replies = _replies(source, plan, tokenizer) if TARGETS in source.schema.fields else (0, 0)
    share = report.targets / max(1, best.report.real_cells)
    return Targets(report.targets, share, report.lost_targets, report.examples_without_targets, *replies)


def _replies(source: Source, plan: Plan, tokenizer: Tokenizer | None) -> tuple[int, int]:
    """How many replies the plan holds, whole or in part, and how many of those end without a special token."""
    policy = plan.settings.policy
    stops = list({source.schema.text.eos_id, *(tokenizer.special_ids if tokenizer else ())} - {None})
    sizes = source.sizes_of(None).astype(np.int64)
    room = sizes if policy.oversize == "split" else policy.clip(sizes)
    ids = np.flatnonzero((room == sizes) | (policy.oversize != "drop"))
    replies = unstopped = 0
    for some in np.split(ids, np.flatnonzero(np.diff(np.cumsum(sizes[ids, 0]) // _CELLS_AT_ONCE)) + 1):
        table = source.columns_of(some)
        (tokens, bounds), (owners, starts, ends) = concatenate(table.ragged(TOKENS)), table.turns()
        kept = room[some, 0][owners]
        low = sizes[some, 0][owners] - kept if policy.keep == "end" else 0
        held = np.minimum(ends, low + kept) > np.maximum(starts, low)
        last, is_cut = (bounds[owners] + ends - 1)[held], (ends > low + kept)[held]
        last -= np.isin(tokens[last], _blanks(tokens[last], tokenizer)) & (ends - starts > 1)[held]
        replies += int(held.sum())
        unstopped += int((is_cut | ~np.isin(tokens[last], np.array(stops))).sum())
    return replies, unstopped


def _blanks(tokens: Ints, tokenizer: Tokenizer | None) -> list[int]:
    """The tokens that are white space, which some templates count into a turn after its stop."""
    return [token for token in np.unique(tokens).tolist() if tokenizer and not tokenizer.decode([token]).strip()]
