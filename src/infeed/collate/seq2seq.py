"""The collate for models that read one sequence and write another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Array, whole
from infeed.collate.base import Batches
from infeed.collate.bundle import Bundle
from infeed.collate.targets import IGNORED, TargetRule, loss_weights
from infeed.collate.tokens import TokenCollate, encoder_inputs, token_field
from infeed.planning.policy import Policy
from infeed.sources.source import Source
from infeed.store.dimensions import KIN, TOKENS
from infeed.store.table import Field

_INPUTS = (TOKENS, "input_values", "input_features")
_LABELS = ("labels", "target", "targets", "target_ids", "tgt")


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(TokenCollate):
    """Arrays for encoder-decoder models such as T5, and for CTC.

    A batch has the inputs (`input_ids` for tokens, `input_values` for a waveform, else `input_features`),
    `attention_mask`, `labels` (-100 on padding), `example_mask`, `num_items_in_batch` (the labels in its whole step)
    and `loss_weight` (each shard's share of them). A filler row is a whole row of padding, unmasked because some
    models fail on an empty input, and has no labels.

    Args:
        inputs, labels: Their fields. By default those with the usual names, or else the first sequence and the second.
        pad: The id on padding. By default the tokenizer's pad token, else its end token, else 0.
        decoder_start: Add `decoder_input_ids`: this id, then the labels.
        keep: Other fields to pass on.
        count: If False there is no `num_items_in_batch` or `loss_weight`, and a transform is free to change the
            number of labels.
    """

    inputs: str | None = None
    labels: str | None = None
    pad: int | None = None
    decoder_start: int | None = None
    keep: str | Sequence[str] = ()
    count: bool = True

    apart = ("labels",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoder_start is not None:
            whole("decoder_start", self.decoder_start, 0)

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        if policy.packs:
            raise ValueError(
                "Seq2Seq cannot pack: encoders and cross-attention would leak between the examples of a row. Use "
                "Dynamic or Buckets. For a model of your own that masks by segment, Arrays() gives the segment ids."
            )
        return policy

    def _roles(self, fields: Mapping[str, Field]) -> tuple[str, str]:
        """The fields of the inputs and of the labels."""
        inputs = self.inputs or next((name for name in _INPUTS if name in fields and name != self.labels), None)
        labels = self.labels or next((name for name in _LABELS if name in fields and name != inputs), None)
        aside = {inputs, labels, "decoder_attention_mask", "decoder_input_ids", *KIN, *self.keep}
        others = [name for name, field in fields.items() if field.ragged and name not in aside]
        floats = [name for name in others if fields[name].dtype.kind == "f"]
        if inputs == TOKENS and not (self.inputs or labels) and len(floats) == len(others) == 1:
            return floats[0], TOKENS  # speech, with its transcript tokenised as text
        if len(others) == (inputs is None) + (labels is None):
            others.sort(key=lambda name: fields[name].dtype.kind != "f")  # Labels are never floats.
            inputs = inputs or others.pop(0)
            labels = labels or others.pop(0)
        if inputs is None or labels is None or not {inputs, labels} <= fields.keys():
            raise ValueError(
                f"Seq2Seq needs a sequence of inputs and one of labels, and cannot find them among {list(fields)}. "
                "Name them, as in Seq2Seq(inputs='source', labels='target'). To tokenise two fields of text apart, "
                "pass tokenize=['source', 'target'] to load."
            )
        return inputs, labels

    def _inputs(self, bundle: Bundle, name: str, pad_id: int) -> dict[str, Sequence[Any]]:
        field = bundle.fields[name]
        dims = [axis for axis in field.axes if isinstance(axis, str)]
        if field.dtype.hasobject or len(dims) > 1:
            raise ValueError(
                f"{name!r} must be numbers with one dimension, but it has the dtype {field.dtype} and the axes "
                f"{list(field.axes)}. For text, pass tokenizer= and tokenize= to load; for a constant axis, fixed=."
            )
        tokens = field.dtype.kind in "iu" and len(field.axes) == 1 and name not in _INPUTS[1:]
        key = name if name in _INPUTS else TOKENS if tokens else _INPUTS[1 if len(field.axes) == 1 else 2]
        values = token_field(bundle, name, pad_id) if tokens else bundle.field(name)
        if values.dtype == np.float64:  # which is what Python's floats and JSON give, and no model takes
            values = values.astype(np.float32)
        arrays: dict[str, Sequence[Any]] = {key: bundle.split(values, field.ragged)}
        return arrays | encoder_inputs(bundle, dims[0]) if dims else arrays

    def output_cells(self, bundle: Bundle) -> list[Array]:
        return bundle.owners(str(bundle.fields[self._roles(bundle.fields)[1]].axes[0]))

    def collate(self, bundle: Bundle) -> Batches:
        inputs, name = self._roles(bundle.fields)
        pad_id = self._pad_id(bundle)
        arrays = self._inputs(bundle, inputs, pad_id)
        labels = token_field(bundle, name, IGNORED)
        dim = str(bundle.fields[name].axes[0])
        arrays["labels"] = bundle.split(labels, (dim,))
        if self.decoder_start is not None:
            arrays["decoder_input_ids"] = [_shifted(rows, self.decoder_start, pad_id) for rows in arrays["labels"]]
        arrays["example_mask"] = bundle.split(bundle.example_mask(), ())
        if self.count:
            rule = TargetRule(dim, (name,), labels=name, keeps_end=bundle.keeps_end)
            own = rule.runs_in(bundle).counts(len(bundle.lengths))
            arrays |= loss_weights(bundle, own, rule.step_totals(bundle, own, "Seq2Seq"))
        return self._with_kept(bundle, arrays)


def _shifted(labels: Array, start: int, pad_id: int) -> Array:
    shifted = np.full_like(labels, start)
    shifted[:, 1:] = np.where(labels == IGNORED, pad_id, labels)[:, :-1]
    return shifted
