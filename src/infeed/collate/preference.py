"""The collate for training on pairs of a chosen and a rejected answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batches
from infeed.collate.bundle import Bundle
from infeed.collate.chat_media import for_chats, in_token_order
from infeed.collate.marks import IGNORED, Runs, check_no_masks, check_no_weights, has_word, others
from infeed.collate.media import for_placeholders, media_fields, positions_in_images, unmask_empty_rows
from infeed.collate.targets import TargetRule, examples_in_step
from infeed.collate.tokens import TokenCollate, boundaries, token_field, without_cache
from infeed.planning.policy import Policy
from infeed.planning.sizes import UNFIT
from infeed.readers.records import PROMPT_LENGTH, SIDE_IDS, SIDES
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS
from infeed.store.table import Field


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
                "Load it with tokenizer=, and pick the fields of the pairs under these names, as in columns={'prompt': "
                "'conversations', 'chosen': 'chosen', 'rejected': 'rejected'}. Name further lists in unplanned=."
            )
        if policy.oversize == "split":
            raise ValueError('A part of a pair is no pair. Use oversize="truncate" or "drop" with Preference.')
        policy = policy.with_dimensions(len(SIDE_IDS), two_rows)
        if policy.oversize == "truncate":
            _check_truncation(policy, source)
        return policy

    def output_cells(self, bundle: Bundle) -> list[Array]:
        return _paired(bundle.owners(SIDE_IDS[0]), bundle.owners(SIDE_IDS[1]), -1)

    def collate(self, bundle: Bundle) -> Batches:
        pad_id, media = self._pad_id(bundle), media_fields(bundle, self.keep)
        _check_other_fields(bundle, others(bundle, {*SIDE_IDS, *self.keep, *media}), media)
        chosen, rejected = (_side(bundle, side, pad_id) for side in SIDE_IDS)
        counting = np.arange(bundle.shapes[:, 1:].max()) % bundle.padding_segment
        fills: dict[str, int | Ints] = {TOKENS: pad_id, "labels": IGNORED, "position_ids": counting}
        arrays: dict[str, Sequence[Any]] = {
            name: _paired(chosen[name], rejected[name], fills.get(name, 0)) for name in chosen
        }
        arrays["example_mask"] = bundle.split(bundle.example_mask())
        arrays["num_items_in_batch"] = list(examples_in_step(bundle))
        if bundle.packed:
            arrays |= without_cache(bundle)
        order = in_token_order(bundle, len(SIDE_IDS))[0] if media else None
        arrays = self._with_kept(bundle, arrays, for_placeholders(bundle, media, self.keep, bundle.packed, order))
        if bundle.text.media:
            unmask_empty_rows(arrays)
            arrays |= for_chats(bundle, arrays[TOKENS], SIDE_IDS, bundle.packed)
        return arrays | positions_in_images(arrays) if bundle.packed else arrays


def _check_other_fields(bundle: Bundle, unused: dict[str, Field], media: Sequence[str]) -> None:
    """All of an answer is learnt, and the sides have no other lists."""
    check_no_weights(bundle, unused)
    check_no_masks(unused)
    for name, field in unused.items():
        is_about_images = bool(media) and "token_type_ids" in str(name)
        if field.ragged and (is_about_images or (has_word(name, {"labels", "mask"}) and has_word(name, set(SIDES)))):
            raise ValueError(
                f"Preference cannot give each side its {name!r}. Give the Loader a function as collate=, or leave the "
                "field out with columns= and give the sides without padding."
            )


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
    marks = TargetRule(dim=side, keeps_end=bundle.keeps_end).marks_in(bundle)
    flat |= boundaries(bundle, marks, joined=bundle.packed, segment_ids=True, remedy="Load the separate pairs.")
    return {name: bundle.split(array, side) for name, array in flat.items()}


def _paired(chosen: list[Array], rejected: list[Array], fill: int | Ints) -> list[Array]:
    """Each batch's rows in turns, so that a pair stays together however the first axis is shared among devices."""
    batches = []
    for one, other in zip(chosen, rejected, strict=True):
        width = max(one.shape[1], other.shape[1])
        both = np.full((2 * len(one), width), fill if isinstance(fill, int) else fill[:width], one.dtype)
        both[0::2, : one.shape[1]], both[1::2, : other.shape[1]] = one, other
        batches.append(both)
    return batches


def _check_truncation(policy: Policy, source: Source) -> None:
    """A pair that has lost an answer would still count in the loss, with a log-probability of 0 for that answer."""
    sizes = source.sizes_of(None).astype(np.int64)
    room = policy.clip(sizes)
    if policy.keep == "end" or not len(cut := np.flatnonzero(((room < sizes) & (room != UNFIT)).any(axis=1))):
        return
    prompts = source.select(cut).column(PROMPT_LENGTH)[:, None]
    if len(emptied := cut[((room[cut] <= prompts) & (sizes[cut] > prompts)).any(axis=1)]):
        raise ValueError(
            f"Truncation leaves nothing of an answer in {len(emptied):,} of {len(source):,} pairs. "
            f'{source.columns_of(emptied[:1]).place(0)} is one. Allow longer ones, cut the prompts with keep="end", or '
            'pass oversize="drop".'
        )
