"""The collate for models that read a text whole, as BERT does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints, whole
from infeed.collate.base import Batches, Collate
from infeed.collate.block import Block
from infeed.collate.fields import ATTENTION, attention_mask, pad_token, token_field
from infeed.collate.masking import Masking
from infeed.collate.passing import kept_fields
from infeed.collate.targets import IGNORED, Rule
from infeed.planning.policy import Policy
from infeed.sources.source import Source
from infeed.store.dimensions import KIN, TOKENS, as_list
from infeed.text.hugging_face import open_tokenizer
from infeed.text.texts import TYPES
from infeed.text.tokenizer import Vocabulary

_LABELS = ("labels", "label")
_PAD_INSTEAD = "Pad instead, with Dynamic or Buckets."


@dataclass(frozen=True, kw_only=True)
class Encoder(Collate):
    """Arrays for BERT and its kin: to predict hidden tokens, to tag tokens, to classify texts or to embed them.

    An item has `input_ids`, `token_type_ids` if the data does, and `labels` if it does or there is a `mask`. Padded, it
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
        if self.pad is not None:
            whole("pad", self.pad, 0)
        object.__setattr__(self, "keep", tuple(as_list(self.keep)))
        if self.mask:
            object.__setattr__(self, "_vocabulary", open_tokenizer(self.tokenizer).for_masking())

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        text = source.schema.text
        if self._vocabulary and text.vocabulary not in (None, self._vocabulary.digest):
            raise ValueError(f"The data is tokenised by {text.tokenizer}. Give Encoder that tokenizer too.")
        return policy

    def _texts(self, block: Block) -> list[str]:
        fields, aside = block.fields, {*KIN, *_LABELS, self.labels, *self.keep}
        lists = [name for name, one in fields.items() if one.ragged and one.dtype.kind in "iu" and name not in aside]
        tokenised = [name for name in lists if name in block.source.schema.dimensions.separate]
        texts = [TOKENS] if TOKENS in fields else tokenised or lists
        if not texts or (self.mask and texts != [TOKENS]):
            raise ValueError(
                f"Encoder needs the field {TOKENS!r}, or without mask any lists of ids, but the fields are "
                f"{list(fields)}. For text, pass tokenizer= to load, and name its field as in columns={{'text': ...}}."
            )
        if len(texts) > 1 and block.packed:
            raise ValueError(
                f"A model pools each row of {texts} into one vector, so they cannot be packed. {_PAD_INSTEAD}"
            )
        return texts

    def _inputs(self, block: Block, name: str, tokens: Array) -> dict[str, list[Array]]:
        dim, flat = str(block.fields[name].axes[0]), {TOKENS: tokens}
        if name == TOKENS and TYPES in block.fields:
            flat[TYPES] = token_field(block, TYPES, 0)
        if block.packed:
            _check_nothing_hidden(block, dim)
            flat["position_ids"] = block.positions(dim, dtype=np.int64)
        else:
            flat[ATTENTION] = attention_mask(block, dim)
        if self.segment_ids:
            flat["segment_ids"] = block.segment_ids(dim)
        arrays = {key: block.split(array, dim) for key, array in flat.items()}
        for mask in arrays.get(ATTENTION, ()):  # Models fail on an empty input.
            mask[~mask.any(axis=1)] = 1
        return arrays

    def _label_field(self, block: Block) -> str | None:
        if self.labels and self.labels not in block.fields:
            raise ValueError(f"labels names {self.labels!r}, but the fields are {list(block.fields)}.")
        return self.labels or next((name for name in _LABELS if name in block.fields), None)

    def output_cells(self, block: Block) -> list[Array]:
        return block.owners(str(block.fields[self._texts(block)[0]].axes[0]))

    def collate(self, block: Block) -> Batches:
        texts, pad_id = self._texts(block), pad_token(block, self.pad)
        tokens = {name: token_field(block, name, pad_id) for name in texts}
        dim, name = str(block.fields[texts[0]].axes[0]), self._label_field(block)
        rule: Rule | None = None  # of the tokens that count, if not examples
        labels, own = None, np.ones(len(block.lengths), np.int64)
        if self._vocabulary:
            rule = masking = Masking(
                dim, (TOKENS,), framed=True, keeps_end=block.keeps_end, share=self.mask, vocabulary=self._vocabulary
            )
            own = rule.runs(block.table, rule.parts_of(block)).lengths
            labels = block.split(masking.hide(block, tokens[TOKENS], own), dim)
        elif name and block.fields[name].ragged:
            rule = Rule(dim, (name,), labels=name, framed=True, keeps_end=block.keeps_end)
            own = rule.runs(block.table, rule.parts_of(block)).counts(len(own))
            labels = block.split(token_field(block, name, IGNORED), dim)
        elif name:
            labels = block.split(_example_labels(block, name))
        arrays: dict[str, Sequence[Any]] = {
            f"{text}_{key}" if len(texts) > 1 else key: values
            for text in texts
            for key, values in self._inputs(block, text, tokens[text]).items()
        }
        if labels is not None:
            arrays["label" if len(texts) > 1 else "labels"] = labels
        if not block.packed:
            arrays["example_mask"] = block.split(block.example_mask())
        if self.count:
            arrays |= _weights(block, own, rule)
        return arrays | kept_fields(block, self.keep, arrays)


def _example_labels(block: Block, name: str) -> Array:
    """Classes as int64; scores, and several classes at once, as float32."""
    field = block.fields[name]
    if block.packed:
        raise ValueError(
            f"{name!r} has a label for each example, and a model's head reads only the first example of a packed row. "
            f"{_PAD_INSTEAD} If you do not train on it, leave it out with columns=."
        )
    if field.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} must hold numbers. Number the classes from 0, as the model's label2id does.")
    if field.dtype.kind == "f" or field.axes:
        return block.field(name).astype(np.float32)
    return np.where(block.example_mask(), block.field(name).astype(np.int64), IGNORED)


def _weights(block: Block, own: Ints, rule: Rule | None) -> dict[str, Sequence[Any]]:
    if rule:
        totals = rule.step_totals(block, own, "Encoder", read=True)
    else:
        totals = np.maximum(block.step_sums(lambda pieces: np.ones(len(pieces.ids), np.int64)), 1)
    shards = np.diff(starts_of(own)[starts_of(block.pieces.counts)]).reshape(len(block), block.joined)
    return {"num_items_in_batch": list(totals), "loss_weight": list((shards / totals[:, None]).astype(np.float32))}


def _check_nothing_hidden(block: Block, dim: str) -> None:
    if ATTENTION in block.fields and (hidden := block.mask(dim) & (attention_mask(block, dim) == 0)).any():
        piece = int(np.searchsorted(block.starts((dim,)), hidden.argmax(), side="right")) - 1
        raise ValueError(
            f"{block.place(piece)} has an attention_mask that hides tokens, which a packed row cannot express. "
            "Tokenise without padding, or use Dynamic or Buckets."
        )
