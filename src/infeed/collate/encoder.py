"""The collate for models that read a text whole, as BERT does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.padding import concatenate
from infeed.arrays.random import below
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.base import Batches
from infeed.collate.bundle import Bundle
from infeed.collate.targets import IGNORED, Parts, Runs, TargetRule, examples_in_step, loss_weights
from infeed.collate.tokens import TokenCollate, encoder_inputs, token_field
from infeed.planning.policy import Policy
from infeed.sources.source import Source
from infeed.store.dimensions import KIN, TOKENS
from infeed.store.table import Table
from infeed.text.hugging_face import open_tokenizer
from infeed.text.texts import TYPES
from infeed.text.tokenizer import Vocabulary

_LABELS = ("labels", "label")
_PAD_INSTEAD = "Pad instead, with Dynamic or Buckets."


@dataclass(frozen=True, kw_only=True)
class Encoder(TokenCollate):
    """Arrays for BERT and its kin: to predict hidden tokens, to tag tokens, to classify texts or to embed them.

    A batch has `input_ids`, `token_type_ids` if the data does, and `labels` if it does or there is a `mask`. Padded, it
    adds `attention_mask` and `example_mask`; packed, `position_ids`. `num_items_in_batch` counts the labelled tokens of
    its whole step, or else the examples, and `loss_weight` is each shard's share of them.

    Several texts, as from `tokenize=["query", "passage"]`, get the keys of sentence-transformers: `query_input_ids`,
    `query_attention_mask` and so on, and `label`.

    Args:
        mask: The share of tokens to hide and predict, which are drawn anew in each epoch.
        tokenizer: For `mask`, as `load` takes it.
        labels: The field with a label for each token or for each example. By default `labels` or `label`.
        pad: The id on padding. By default the tokenizer's pad token, else its end token, else 0.
        segment_ids: Add `segment_ids`, from 1 in each row and 0 on padding.
        keep: Other fields to pass on.
        count: If False there is no `num_items_in_batch` or `loss_weight`, and a transform is free to change the
            number of labels.
    """

    mask: float = 0.0
    tokenizer: Any = field(default=None, repr=False)
    labels: str | None = None
    pad: int | None = None
    segment_ids: bool = False
    keep: str | Sequence[str] = ()
    count: bool = True
    _vocabulary: Vocabulary | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.mask, bool) or not (isinstance(self.mask, Real) and 0 <= self.mask <= 1):
            raise ValueError(f"mask must be a share of the tokens, such as 0.15; got {self.mask!r}.")
        if bool(self.mask) != (self.tokenizer is not None):
            raise ValueError("mask and tokenizer go together, as in Encoder(mask=0.15, tokenizer=name).")
        if self.mask and self.labels:
            raise ValueError("With mask, the hidden tokens are the labels. Leave out labels=.")
        super().__post_init__()
        if self.mask:
            object.__setattr__(self, "_vocabulary", open_tokenizer(self.tokenizer).for_masking())

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        text = source.schema.text
        if self._vocabulary and text.vocabulary not in (None, self._vocabulary.digest):
            raise ValueError(f"The data is tokenised by {text.tokenizer}. Give Encoder that tokenizer too.")
        return policy

    def _texts(self, bundle: Bundle) -> list[str]:
        fields, aside = bundle.fields, {*KIN, *_LABELS, self.labels, *self.keep}
        lists = [name for name, one in fields.items() if one.ragged and one.dtype.kind in "iu" and name not in aside]
        tokenised = [name for name in lists if name in bundle.source.schema.dimensions.separate]
        texts = [TOKENS] if TOKENS in fields else tokenised or lists
        if not texts or (self.mask and texts != [TOKENS]):
            raise ValueError(
                f"Encoder needs the field {TOKENS!r}, or without mask any lists of ids, but the fields are "
                f"{list(fields)}. For text, pass tokenizer= to load, and name its field as in columns={{'text': ...}}."
            )
        if len(texts) > 1 and bundle.packed:
            raise ValueError(
                f"A model pools each row of {texts} into one vector, so they cannot be packed. {_PAD_INSTEAD}"
            )
        return texts

    def _inputs(self, bundle: Bundle, name: str, tokens: Array) -> dict[str, list[Array]]:
        dim = str(bundle.fields[name].axes[0])
        arrays = {TOKENS: bundle.split(tokens, dim)}
        if name == TOKENS and TYPES in bundle.fields:
            arrays[TYPES] = bundle.split(token_field(bundle, TYPES, 0), dim)
        return arrays | encoder_inputs(bundle, dim, segment_ids=self.segment_ids)

    def _label_field(self, bundle: Bundle) -> str | None:
        if self.labels and self.labels not in bundle.fields:
            raise ValueError(f"labels names {self.labels!r}, but the fields are {list(bundle.fields)}.")
        return self.labels or next((name for name in _LABELS if name in bundle.fields), None)

    def output_cells(self, bundle: Bundle) -> list[Array]:
        return bundle.owners(str(bundle.fields[self._texts(bundle)[0]].axes[0]))

    def collate(self, bundle: Bundle) -> Batches:
        texts, pad_id = self._texts(bundle), self._pad_id(bundle)
        tokens = {name: token_field(bundle, name, pad_id) for name in texts}
        dim, name = str(bundle.fields[texts[0]].axes[0]), self._label_field(bundle)
        rule: TargetRule | None = None  # of the tokens that count, if not examples
        labels, own = None, np.ones(len(bundle.lengths), np.int64)
        if self._vocabulary:
            rule = masking = _Masking(
                dim, (TOKENS,), framed=True, keeps_end=bundle.keeps_end, share=self.mask, vocabulary=self._vocabulary
            )
            own = rule.runs_in(bundle).lengths
            labels = bundle.split(masking.hide(bundle, tokens[TOKENS], own), dim)
        elif name and bundle.fields[name].ragged:
            rule = TargetRule(dim, (name,), labels=name, framed=True, keeps_end=bundle.keeps_end)
            own = rule.runs_in(bundle).counts(len(own))
            labels = bundle.split(token_field(bundle, name, IGNORED), dim)
        elif name:
            labels = bundle.split(_example_labels(bundle, name))
        arrays: dict[str, Sequence[Any]] = {
            f"{text}_{key}" if len(texts) > 1 else key: values
            for text in texts
            for key, values in self._inputs(bundle, text, tokens[text]).items()
        }
        if labels is not None:
            arrays["label" if len(texts) > 1 else "labels"] = labels
        if not bundle.packed:
            arrays["example_mask"] = bundle.split(bundle.example_mask())
        if self.count:
            totals = rule.step_totals(bundle, own, "Encoder", read=True) if rule else examples_in_step(bundle)
            arrays |= loss_weights(bundle, own, totals)
        return self._with_kept(bundle, arrays)


def _example_labels(bundle: Bundle, name: str) -> Array:
    """Classes as int64; scores, and several classes at once, as float32."""
    field = bundle.fields[name]
    if bundle.packed:
        raise ValueError(
            f"{name!r} has a label for each example, and a model's head reads only the first example of a packed row. "
            f"{_PAD_INSTEAD} If you do not train on it, leave it out with columns=."
        )
    if field.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} must hold numbers. Number the classes from 0, as the model's label2id does.")
    if field.dtype.kind == "f" or field.axes:
        return bundle.field(name).astype(np.float32)
    return np.where(bundle.example_mask(), bundle.field(name).astype(np.int64), IGNORED)


@kernel
def _hide(tokens: Ints, labels: Ints, cells: Ints, pieces: Ints, ordinary: Ints, mask_id: int) -> None:
    """Each line of `pieces` is a key, a first draw, a run of `cells`, and how many of those to choose.

    As in BERT, eight in ten of the chosen become the mask token, one becomes a random token, and one stays.
    """
    for piece in range(len(pieces)):
        key, draw, first, end, wanted = pieces[piece]
        for at in range(first, end):
            draw += 3
            if below(key, draw, end - at) < wanted:
                wanted -= 1
                cell, tenth = index(cells[at]), below(key, draw + 1, 10)
                labels[cell] = tokens[cell]
                if tenth < 8:
                    tokens[cell] = mask_id
                elif tenth == 8:
                    tokens[cell] = ordinary[index(below(key, draw + 2, len(ordinary)))]


@dataclass(frozen=True, kw_only=True)
class _Masking(TargetRule):
    """`share` of each piece's ordinary tokens are targets, and at least one.

    How many follows from the tokens alone, so every rank can count a step's targets without drawing them.
    """

    share: float
    vocabulary: Vocabulary

    def runs(self, table: Table, parts: Parts) -> Runs:
        """One for each part, which tells only how many targets it has."""
        ids, starts = concatenate(table.ragged(TOKENS).parts(parts.offsets, parts.kept))
        ordinary = np.diff(starts_of(self._is_ordinary(ids))[starts])
        counts = np.minimum(np.maximum(np.rint(self.share * ordinary).astype(np.int64), 1), ordinary)
        return Runs(np.arange(len(counts)), np.zeros_like(counts), counts)

    def _is_ordinary(self, ids: Ints) -> Array:
        return np.isin(ids, self.vocabulary.specials, invert=True)

    def hide(self, bundle: Bundle, tokens: Ints, counts: Ints) -> Ints:
        """Change the flat `tokens` of `bundle` in place, `counts` of each piece, and return their labels."""
        cells = np.flatnonzero(self._is_ordinary(tokens) & bundle.mask(self.dim))
        starts, offsets = bundle.starts((self.dim,)), bundle.pieces.offsets
        firsts, ends = np.searchsorted(cells, [starts, starts + bundle.lengths[:, bundle.dims.index(self.dim)]])
        draws = np.zeros_like(firsts) if offsets is None else 3 * offsets[:, 0]
        labels, vocabulary = np.full(len(tokens), IGNORED, np.int64), self.vocabulary
        pieces = np.stack([bundle.seeds(), draws, firsts, ends, counts], axis=1)
        _hide(tokens, labels, cells, pieces, vocabulary.ordinary, vocabulary.mask_id)
        return labels
