"""What a language model would learn from a plan."""

from dataclasses import dataclass

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.types import Ints
from infeed.collate.causal_lm import CausalLM
from infeed.planning.plan import Plan
from infeed.sources.source import Source
from infeed.store.dimensions import KIN, TARGETS, TOKENS
from infeed.text.decoding import Decoder
from infeed.text.tokenizer import Tokenizer

_CELLS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Targets:
    targets: int
    target_share: float  # of the tokens that are handed out
    lost_targets: int
    examples_without_targets: int
    replies: int
    replies_without_stop: int


def has_targets(source: Source) -> bool:
    """Whether `CausalLM` can take it. A label for each example is a classifier's."""
    fields = source.schema.fields
    is_language = len(source.dims) == 1 and TOKENS in fields and not source.schema.objection
    return is_language and all(
        fields[name].axes == source.dims for name in fields.keys() & {TOKENS, *KIN} - {"offset_mapping"}
    )


def count_targets(source: Source, plan: Plan, tokens: int, tokenizer: Tokenizer | None) -> Targets:
    report = CausalLM().report(source, plan)
    replies = _replies(source, plan, tokenizer) if TARGETS in source.schema.fields else (0, 0)
    share = report.targets / max(1, tokens)
    return Targets(report.targets, share, report.lost_targets, report.examples_without_targets, *replies)


def _replies(source: Source, plan: Plan, tokenizer: Tokenizer | None) -> tuple[int, int]:
    """How many the plan has some of, and how many of those end without a special token or are cut before it."""
    decoder, policy = Decoder(tokenizer) if tokenizer else None, plan.settings.policy
    stops = list({source.schema.text.eos_id, *(decoder.specials if decoder else ())} - {None})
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
        last -= np.isin(tokens[last], _blanks(tokens[last], decoder)) & (ends - starts > 1)[held]
        replies += int(held.sum())
        unstopped += int((is_cut | ~np.isin(tokens[last], np.array(stops))).sum())
    return replies, unstopped


def _blanks(tokens: Ints, decoder: Decoder | None) -> list[int]:
    """Those that are white space, which some templates count into a turn after its stop."""
    return [token for token in np.unique(tokens).tolist() if decoder and not decoder.text([token]).strip()]
