"""The collate for models that read one sequence and write another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Array, whole
from infeed.collate.arrays import AUDIO, check_whole_clips, cut_clip
from infeed.collate.base import Batches
from infeed.collate.bundle import Bundle
from infeed.collate.marks import ATTENTION, IGNORED, Marks, check_no_masks, check_no_weights, others
from infeed.collate.media import for_rows, media_fields
from infeed.collate.targets import TargetRule, loss_weights
from infeed.collate.tokens import (
    TokenCollate,
    check_no_padding,
    distinct_pad_id,
    encoder_inputs,
    is_token_list,
    require_targets,
    token_field,
)
from infeed.planning.policy import Policy
from infeed.planning.sizes import UNFIT
from infeed.sources.source import Source
from infeed.store.dimensions import KIN, TOKENS
from infeed.store.table import Field, Table

_INPUTS = (TOKENS, "input_values", "input_features")
_LABELS = ("labels", "target", "targets", "target_ids", "tgt")
_DECODER = "decoder_input_ids"
_LABEL_MASKS = ("decoder_attention_mask", "labels_attention_mask", "target_attention_mask")  # 0 on the labels' padding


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
        if policy.oversize in ("truncate", "split") and len(source) and any(dim in AUDIO for dim in source.dims):
            sizes = source.sizes_of(None).astype(np.int64)
            room = policy.clip(sizes)
            if (cut := ((room < sizes) & (room != UNFIT)).any(axis=1)).any():
                raise cut_clip(source.columns_of(np.flatnonzero(cut)[:1]).place(0))
        return policy

    def check(self, source: Source, tables: Iterable[Table], stored: bool) -> None:
        def rule_for(table: Table) -> TargetRule | None:
            name = self._roles(table.fields)[1]
            return self._rule(table.fields, name) if is_token_list(table.fields[name]) else None

        require_targets(
            tables,
            rule_for,
            "Give them labels that are not -100. To generate, leave the field out with columns=, and use no collate.",
        )

    def _rule(self, fields: Mapping[str, Field], name: str, keeps_end: bool = False) -> TargetRule:
        """For the labels in the field `name`. A transcript has no end token, unless a decoder is known to write it."""
        inputs = self._roles(fields)[0]
        return TargetRule(
            dim=str(fields[name].axes[0]),
            labels=name,
            masks=(ATTENTION,) if name == TOKENS else _LABEL_MASKS,
            keeps_end=keeps_end,
            has_end_token=_is_text(inputs, fields) or self.decoder_start is not None,
        )

    def _roles(self, fields: Mapping[str, Field]) -> tuple[str, str]:
        """The fields of the inputs and of the labels."""
        inputs = self.inputs or next((name for name in _INPUTS if name in fields and name != self.labels), None)
        labels = self.labels or next((name for name in _LABELS if name in fields and name != inputs), None)
        aside = {inputs, labels, *_LABEL_MASKS, _DECODER, *KIN, *self.keep}
        rest = [name for name, field in fields.items() if field.ragged and name not in aside]
        floats = [name for name in rest if fields[name].dtype.kind == "f"]
        if inputs == TOKENS and not (self.inputs or labels) and len(floats) == len(rest) == 1:
            return floats[0], TOKENS  # speech, with its transcript tokenised as text
        if len(rest) == (inputs is None) + (labels is None):
            rest.sort(key=lambda name: fields[name].dtype.kind != "f")  # Labels are never floats.
            inputs = inputs or rest.pop(0)
            labels = labels or rest.pop(0)
        if inputs is None or labels is None or not {inputs, labels} <= fields.keys():
            raise ValueError(
                f"Seq2Seq needs a sequence of inputs and one of labels, and cannot find them among {list(fields)}. "
                "Name them, as in Seq2Seq(inputs='source', labels='target'). To tokenise two fields of text apart, "
                "pass tokenize=['source', 'target'] to load."
            )
        return inputs, labels

    def _inputs(self, bundle: Bundle, name: str, pad_id: int) -> tuple[dict[str, Sequence[Any]], int | None]:
        """The encoder's arrays, and the id that the data is padded with if its attention mask shows one."""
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
        if not dims:
            return arrays, None
        marks, hidden = TargetRule(dim=dims[0], keeps_end=bundle.keeps_end).marks_in(bundle), None
        if tokens and marks.shown is not None:
            hidden = int(values[marks.cells(bundle)[marks.shown.argmin()]])
        return arrays | encoder_inputs(bundle, marks, "Load the separate examples."), hidden

    def _texts(self, bundle: Bundle) -> Bundle:
        """With an end token only where a decoder writes it."""
        fields = bundle.fields
        inputs, labels = self._roles(fields)
        is_written = not fields[labels].axes or self._rule(fields, labels).has_end_token
        names = [inputs] if is_written else [inputs, labels]
        return bundle.without_end_token(*(str(axis) for name in names for axis in fields[name].ragged))

    def output_cells(self, bundle: Bundle) -> list[Array]:
        return self._texts(bundle).owners(str(bundle.fields[self._roles(bundle.fields)[1]].axes[0]))

    def collate(self, bundle: Bundle) -> Batches:
        inputs, name = self._roles(fields := bundle.fields)
        is_text, pad_id = _is_text(inputs, fields), self._pad_id(bundle)
        if not is_text or bundle.pieces.offsets is not None:
            check_whole_clips(bundle, fields[inputs].ragged + fields[name].ragged)
        media = media_fields(bundle, self.keep, None if is_text else inputs)
        unused = others(bundle, {inputs, name, *self.keep, *media})
        check_no_weights(bundle, unused)
        check_no_masks(unused, "Make the labels -100 where nothing is learnt. ")
        bundle = self._texts(bundle)
        arrays, hidden = self._inputs(bundle, inputs, pad_id)
        given = token_field(bundle, name, IGNORED)
        rule = self._rule(fields, name, bundle.keeps_end)
        runs = rule.runs(marks := rule.marks_in(bundle))
        padding = distinct_pad_id(bundle) if hidden is None else hidden
        check_no_padding(bundle, rule.dim, given, runs, padding, "make the labels -100 there")
        arrays["labels"] = bundle.split(runs.labels(given, bundle.starts((rule.dim,))), rule.dim)
        arrays |= self._decoder_inputs(bundle, marks, arrays["labels"], pad_id)
        arrays["example_mask"] = bundle.split(bundle.example_mask(), ())
        if self.count:
            own = runs.counts(len(bundle.lengths))
            arrays |= loss_weights(bundle, own, rule.step_totals(bundle, own, "Seq2Seq"))
        return self._with_kept(bundle, arrays, for_rows(bundle, media, self.keep))

    def _decoder_inputs(self, bundle: Bundle, marks: Marks, labels: Sequence[Array], pad_id: int) -> Batches:
        """Without any, a model makes them from the labels."""
        if self.decoder_start is not None:
            return {_DECODER: [_shifted(rows, self.decoder_start, pad_id) for rows in labels]}
        if _DECODER in bundle.fields and _DECODER not in self.keep:
            return {_DECODER: bundle.split(marks.placed(bundle, _DECODER, pad_id), marks.dim)}
        return {}


def _is_text(name: str, fields: Mapping[str, Field]) -> bool:
    """Whether these inputs are tokens. The samples of a clip may be integers too."""
    return fields[name].dtype.kind in "iu" and len(fields[name].axes) == 1 and name not in AUDIO


def _shifted(labels: Array, start: int, pad_id: int) -> Array:
    shifted = np.full_like(labels, start)
    shifted[:, 1:] = np.where(labels == IGNORED, pad_id, labels)[:, :-1]
    return shifted
