"""`infeed show`: some examples of the data, through a real Loader."""

from typing import Any

import numpy as np

from infeed.cli.inputs import opened, tokenizer_of
from infeed.cli.showing.display import Shown
from infeed.cli.showing.reading import Row, rows_of
from infeed.cli.targets import has_targets
from infeed.collate.arrays import Arrays
from infeed.collate.base import Collate
from infeed.collate.causal_lm import CausalLM
from infeed.collate.preference import Preference
from infeed.feed.loader import Loader
from infeed.planning.fixed import Fixed
from infeed.planning.pack.policy import Pack
from infeed.planning.policy import Policy
from infeed.readers.names import SIDE_IDS
from infeed.sources.source import Source
from infeed.text.decoding import Decoder
from infeed.text.hugging_face import open_tokenizer


def policy_of(pack: tuple[int, ...] | None, max_length: tuple[int, ...] | None, keep: Any) -> Policy:
    if pack and max_length:
        raise ValueError("With --pack, the length of a row is the limit. Leave out --max-length.")
    lengths: Any = (given := pack or max_length) and (given[0] if len(given) == 1 else given)
    if pack:
        return Pack(lengths, oversize="truncate", keep=keep)
    return Fixed(1, max_length=lengths, oversize="truncate", keep=keep)


def print_examples(data: Any, options: dict[str, Any], policy: Policy, first: int, count: int) -> None:
    source = opened(data, options)
    if not 0 <= first < len(source):
        raise ValueError(f"--first is {first}, but the examples are numbered from 0 to {len(source) - 1:,}.")
    if (tokenizer := tokenizer_of(options) or source.schema.text.tokenizer) is None:
        raise ValueError("The data does not say what its ids mean. Pass --tokenizer.")
    decoder, source = Decoder(open_tokenizer(tokenizer)), source[first : first + count]
    loader = Loader(source, policy, collate=_collate_for(source), shuffle=False, prefetch=0)
    policy, rows = loader.plan.settings.policy, []  # as the collate has changed it
    for number, (ids, batch) in enumerate(loader.with_ids()):
        for row in rows_of(batch):
            row.number = number
            _name(row, ids.ravel().tolist(), source, first, policy)
            rows.append(row)
    Shown(rows, decoder).print()


def _collate_for(source: Source) -> Collate:
    if source.dims == SIDE_IDS:
        return Preference()
    return CausalLM(segment_ids=True) if has_targets(source) else Arrays()


def _name(row: Row, ids: list[int], source: Source, first: int, policy: Policy) -> None:
    """Say which example each passage is, and what it has lost."""
    is_its = np.array(source.dims) == source.schema.fields[row.field].ragged[0]  # none, if the field is unplanned
    sizes = source.sizes_of(None)
    for passage in row.passages:
        if passage.segment:
            example = ids[passage.segment - 1]
            cut = int((sizes[example] - policy.clip(sizes[[example]])[0]) @ is_its)
            passage.name = f"Example {first + example}"
            passage.cut_before, passage.cut_after = (cut, 0) if policy.keep == "end" else (0, cut)
