"""The collate for training on pairs of a chosen and a rejected answer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batches
from infeed.collate.bundle import Bundle
from infeed.collate.targets import IGNORED, Runs, examples_in_step
from infeed.collate.tokens import TokenCollate, boundaries, token_field, without_cache
from infeed.planning.policy import Policy
from infeed.planning.sizes import UNFIT
from infeed.readers.records import PROMPT_LENGTH, SIDE_IDS
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS


def two_rows(chosen: Ints, rejected: Ints) -> Ints:
    """The cells that a padded pair takes."""
    return np.asarray(2 * np.maximum(chosen, rejected))


@dataclass(frozen=True, kw_only=True)
class Preference(TokenCollate):
    """Pairs for DPO, its kin and reward models. Each planned row becomes two: the chosen sides, then the rejected.

    A batch has `input_ids`, `labels` (the answers, unshifted; -100 elsewhere), `segment_ids` (each token's pair in its
    row, from 1; 0 on padding), `example_mask` (a place for each pair) and `num_items_in_batch`, the pairs in its whole
    step. Padded, it adds `attention_mask`; packed, `position_ids` and `use_cache=False`.

    Args:
        pad: The id on padding. By default the tokenizer's pad token, else its end token, else 0.
        keep: Other fields to pass on, such as a margin, in the shape of `example_mask`.
    """

    pad: int | None = None
    keep: str | Sequence[str] = ()

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        if sorted(source.dims) != sorted(SIDE_IDS):
            raise ValueError(
                f"Preference needs the dimensions {list(SIDE_IDS)} and no other, but the data has {list(source.dims)}. "
                "Load it with tokenizer=, and leave out other fields: columns=['prompt', 'chosen', 'rejected']."
            )
        if policy.oversize == "split":
            raise ValueError('A part of a pair is no pair. Use oversize="truncate" or "drop" with Preference.')
        policy = policy.with_dimensions(len(SIDE_IDS), two_rows)
        if policy.oversize == "truncate":
            _warn_of_cut_answers(policy, source)
        return policy

    def output_cells(self, bundle: Bundle) -> list[Array]:
        return _paired(bundle.owners(SIDE_IDS[0]), bundle.owners(SIDE_IDS[1]), -1)

    def collate(self, bundle: Bundle) -> Batches:
        pad_id = self._pad_id(bundle)
        chosen, rejected = (_side(bundle, side, pad_id) for side in SIDE_IDS)
        fills = {TOKENS: pad_id, "labels": IGNORED}
        arrays: dict[str, Sequence[Any]] = {
            name: _paired(chosen[name], rejected[name], fills.get(name, 0)) for name in chosen
        }
        arrays["example_mask"] = bundle.split(bundle.example_mask())
        arrays["num_items_in_batch"] = list(examples_in_step(bundle))
        if bundle.packed:
            arrays |= without_cache(bundle)
        return self._with_kept(bundle, arrays)


def _prompt_lengths(bundle: Bundle, sizes: Ints) -> Ints:
    field = bundle.fields.get(PROMPT_LENGTH)
    if field is None or field.axes or field.dtype.kind not in "iu":
        raise ValueError(
            f"Preference needs {PROMPT_LENGTH!r}, a whole number: how many of the tokens of each side are the prompt. "
            "Add it, with the prompt in both sides, or load the texts with tokenizer=."
        )
    lengths = bundle.field(PROMPT_LENGTH)[bundle.starts(())].astype(np.int64)
    if (wrong := (lengths < 0) | (lengths > sizes)).any():
        i = int(wrong.argmax())
        raise bundle.bad_example(
            i,
            f"a {PROMPT_LENGTH} outside its sides",
            f"has the {PROMPT_LENGTH} {lengths[i]}, and a side of {sizes[i]} tokens",
            "Each side must begin with the prompt.",
        )
    return lengths


def _side(bundle: Bundle, side: str, pad_id: int) -> dict[str, list[Array]]:
    """Each batch's arrays for the chosen or the rejected side."""
    tokens, d = token_field(bundle, side, pad_id), bundle.dims.index(side)
    kept, sizes = bundle.lengths[:, d], bundle.whole[:, d]
    # Nothing predicts a first token, so it is never a target.
    first = np.minimum(np.maximum(_prompt_lengths(bundle, sizes) - (sizes - kept) * bundle.keeps_end, 1), kept)
    answers = Runs(np.arange(len(kept)), first, kept - first)
    flat = {TOKENS: tokens, "labels": answers.labels(tokens, bundle.starts((side,)))}
    flat |= boundaries(bundle, side, joined=bundle.packed, causal=True, segment_ids=True)
    return {name: bundle.split(array, side) for name, array in flat.items()}


def _paired(chosen: list[Array], rejected: list[Array], fill: int) -> list[Array]:
    """Each batch's rows in turns, so that a pair stays together however the first axis is shared among devices."""
    batches = []
    for one, other in zip(chosen, rejected, strict=True):
        both = np.full((2 * len(one), max(one.shape[1], other.shape[1])), fill, one.dtype)
        both[0::2, : one.shape[1]], both[1::2, : other.shape[1]] = one, other
        batches.append(both)
    return batches


def _warn_of_cut_answers(policy: Policy, source: Source) -> None:
    sizes = source.sizes_of(None).astype(np.int64)
    room = policy.clip(sizes)
    if not len(cut := np.flatnonzero(((room < sizes) & (room != UNFIT)).any(axis=1))):
        return
    prompts, sizes, room = source.select(cut).column(PROMPT_LENGTH)[:, None], sizes[cut], room[cut]
    answers = sizes - np.maximum(prompts, 1)
    kept = np.clip(room - (1 if policy.keep == "end" else np.maximum(prompts, 1)), 0, answers)
    if len(harmed := cut[(kept < answers).any(axis=1)]):
        warnings.warn(
            f"Truncation cuts an answer short in {len(harmed):,} of {len(source):,} pairs, and leaves nothing of it in "
            f"{((kept == 0) & (answers > 0)).any(axis=1).sum():,} of them. {source.columns_of(harmed[:1]).place(0)} is "
            'one. Allow longer ones, or pass oversize="drop".',
            stacklevel=4,
        )
