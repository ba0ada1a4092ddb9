"""The collate for models that predict the next token."""

import warnings
from collections.abc import Container, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array
from infeed.collate.base import Batches, as_batches
from infeed.collate.bundle import Bundle
from infeed.collate.targets import ATTENTION, TargetRule
from infeed.collate.tokens import TokenCollate, boundaries, token_field, without_cache
from infeed.planning.plan import Plan
from infeed.planning.policy import Policy
from infeed.planning.sizes import UNFIT
from infeed.sources.source import Source
from infeed.store.dimensions import TARGETS, TOKENS

TrainOn: TypeAlias = Literal["assistant", "last", "all"]

# Fields that mark the targets. TRL's tool_mask is 0 on what a tool returned, which the model does not write.
_ALWAYS = ("labels", "loss_mask", "tool_mask", ATTENTION)
_TURNS = ("assistant_masks", "completion_mask")  # unless all tokens are learnt
_SAMPLE = 256  # examples looked at to see whether there are targets at all


@dataclass(frozen=True)
class TargetReport:
    """What one epoch learns from."""

    targets: int
    lost_targets: int  # to truncating, dropping and splitting, which leaves a part's first token unpredicted
    examples_without_targets: int  # that take up room in the plan and teach nothing
    emptied: int  # those of them that had targets before they were cut


@dataclass(frozen=True)
class CausalLM(TokenCollate):
    """Arrays for which `model(**batch)` is right, padded or packed: no attention or target crosses a boundary.

    Every batch has `input_ids`, `labels` (unshifted; -100 where nothing is learnt) and `num_items_in_batch`, the
    targets in its whole step. Padded, it adds `attention_mask`; packed, `position_ids` and `use_cache=False`.

    Args:
        train_on: Every response or assistant's turn, only the `"last"`, or `"all"` tokens. Plain text counts whole.
            The data's own `labels`, `loss_mask`, `tool_mask` and `attention_mask` always hold.
        pad: The id on padding. By default the tokenizer's pad token, else its end token, else 0.
        shift: Put each label at the token that predicts it, for loops that do not shift. They come under the key
            `shift_labels` too, which tells the models of Transformers not to shift again.
        flat: One row without padding, with `cu_seq_lens_*` and `max_length_*`, for FlashAttention.
        segment_ids: Add `segment_ids`, from 1 in each row and 0 on padding, to make your own attention mask from.
        keep: Other fields to pass on.
        count: If False there is no `num_items_in_batch`, and a transform is free to change the number of targets.
    """

    train_on: TrainOn = "assistant"
    _: KW_ONLY
    pad: int | None = None
    shift: bool = False
    flat: bool = False
    segment_ids: bool = False
    keep: str | Sequence[str] = ()
    count: bool = True

    def __post_init__(self) -> None:
        if self.train_on not in get_args(TrainOn):
            raise ValueError(f"train_on must be one of {get_args(TrainOn)}, got {self.train_on!r}.")
        super().__post_init__()

    def report(self, source: Source, plan: Plan) -> TargetReport:
        """Count the targets that `plan` keeps of `source` and those it loses, before any transform."""
        dim, layout = source.schema.dimensions.of_tokens, plan.layout
        if dim not in source.dims or layout.pieces.examples != len(source):
            raise ValueError(f"report needs a source with {TOKENS!r}, and a plan that was made from that source.")
        rule, d = self._rule(dim, layout.pieces.oversized.keeps_end), source.dims.index(dim)
        pieces = layout.held_by(slice(None))
        read = _fields_of(source)
        ids, offsets = layout.pieces.origins(pieces)
        kept = np.bincount(
            ids, rule.count(source, d, ids, offsets, layout.pieces.sizes(pieces)[:, d], read), len(source)
        )
        had = rule.count(source, d, np.arange(len(source)), None, source.sizes_of(None)[:, d], read)
        idle = (kept == 0) & (np.bincount(ids, minlength=len(source)) > 0)
        return TargetReport(int(kept.sum()), int(had.sum() - kept.sum()), int(idle.sum()), int((had[idle] > 0).sum()))

    def _rule(self, dim: str, keeps_end: bool) -> TargetRule:
        turns, last = self.train_on != "all", self.train_on == "last"
        marks = _ALWAYS + _TURNS if turns else _ALWAYS
        return TargetRule(dim, marks, turns=turns, last=last, context=1, framed=True, keeps_end=keeps_end)

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        schema, dim = source.schema, source.schema.dimensions.of_tokens
        if not len(source):
            return policy
        if schema.complete and dim in source.dims and any(dim in field.axes for field in schema.fields.values()):
            _warn_if_nothing_is_marked(self._rule(dim, False), source)
        if policy.oversize == "truncate" and dim in source.dims:
            _warn_of_emptied(self._rule(dim, policy.keep == "end"), source, policy)
        return policy

    def output_cells(self, bundle: Bundle) -> list[Array]:
        cells = bundle.owners(bundle.main_dim)
        return [one[one >= 0][None] if (one >= 0).any() else one[:1, :1] for one in cells] if self.flat else cells

    def collate(self, bundle: Bundle) -> Batches:
        fields = bundle.fields
        if TOKENS not in fields:
            raise ValueError(
                f"CausalLM needs the field {TOKENS!r}, but the fields are {list(fields)}. For text, pass tokenizer= "
                f"to load; for ids under another name, columns={{{TOKENS!r}: ...}}."
            )
        tokens = token_field(bundle, TOKENS, self._pad_id(bundle))
        dim, joined = str(fields[TOKENS].axes[0]), bundle.packed or self.flat
        rule, starts = self._rule(dim, bundle.keeps_end), bundle.starts((dim,))
        runs = rule.runs_in(bundle)
        _check_no_weights(bundle, dim, [name for name in rule.marks if name not in ("labels", ATTENTION, *self.keep)])
        _check_positions(bundle, dim)
        given = token_field(bundle, "labels", 0) if "labels" in fields else tokens
        flat = {TOKENS: tokens, "labels": runs.labels(given, starts, self.shift)}
        flat |= boundaries(bundle, dim, joined=joined, causal=True, segment_ids=self.segment_ids)
        arrays = self._with_kept(bundle, {name: bundle.split(array, dim) for name, array in flat.items()})
        if self.flat:
            arrays = _flattened(bundle, dim, arrays)
        if self.shift:
            arrays["shift_labels"] = arrays["labels"]
        if self.count:
            totals = rule.step_totals(bundle, runs.counts(len(starts)), "CausalLM", read=True)
            arrays["num_items_in_batch"] = list(totals)
        return {**arrays, **without_cache(bundle)} if joined else arrays


def _fields_of(source: Source) -> Container[str]:
    """If examples are read on demand, only reading one shows them."""
    schema = source.schema
    return schema.fields if schema.complete else {*source.first_example(), *[TARGETS] * schema.has_targets}


def _warn_if_nothing_is_marked(rule: TargetRule, source: Source) -> None:
    d, ids = source.dims.index(rule.dim), np.arange(0, len(source), 1 + len(source) // _SAMPLE)
    sizes = source.columns_of(ids).sizes[:, d]
    if (sizes > 1).any() and not rule.count(source, d, ids, None, sizes).any():
        warnings.warn(
            f"None of the {len(ids)} examples looked at has a target, so there may be nothing to learn. A chat "
            "template without generation markers gives assistant_masks of zeros: load the messages themselves, with "
            'tokenizer=, or pass train_on="all".',
            stacklevel=4,
        )


def _warn_of_emptied(rule: TargetRule, source: Source, policy: Policy) -> None:
    d, read = source.dims.index(rule.dim), _fields_of(source)
    sizes, room = source.sizes_of(None)[:, d], policy.clip(source.sizes_of(None).astype(np.int64))[:, d]
    cut = np.flatnonzero((room < sizes) & (room != UNFIT))
    idle = cut[rule.count(source, d, cut, None, room[cut], read) == 0]
    if len(emptied := idle[rule.count(source, d, idle, None, sizes[idle], read) > 0]):
        first = source.columns_of(emptied[:1]).place(0)
        warnings.warn(
            f"Truncation leaves {len(emptied):,} of {len(source):,} examples without targets, so they cost time and "
            f'teach nothing. {first} is one. Allow longer ones, or pass oversize="drop". CausalLM.report(source, '
            "plan) counts what is lost.",
            stacklevel=4,
        )


def _check_no_weights(bundle: Bundle, dim: str, masks: list[str]) -> None:
    """A label is a target or it is none, so any other weight than 0 or 1 would be lost."""
    for name in masks:
        if name in bundle.fields and bundle.fields[name].dtype != bool:
            values = bundle.field(name)
            is_weight = (values != 0) & (values != 1)
            if is_weight.any():
                cell = int(is_weight.argmax())
                raise bundle.bad_example(
                    bundle.piece_at(dim, cell),
                    f"a weight in {name!r}",
                    f"has the weight {values[cell]} in {name!r}, but labels can only say whether a token is learnt",
                    f"Give it only 0 and 1, or pass CausalLM(keep={name!r}) and weigh the tokens in your own loss.",
                )


def _check_positions(bundle: Bundle, dim: str) -> None:
    field = bundle.fields.get("position_ids")
    if field and field.axes == (dim,):
        jumps = (np.diff(bundle.field("position_ids").astype(np.int64)) != 1) & (bundle.positions(dim)[1:] > 0)
        if jumps.any():
            raise bundle.bad_example(
                bundle.piece_at(dim, int(jumps.argmax())),
                "position_ids that do not count up",
                "has position_ids that do not count up, so it is packed or padded already",
                "Load the separate examples, or leave the field out with columns=.",
            )


def _flattened(bundle: Bundle, dim: str, arrays: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Each batch as one row without padding. One that has no token gets a padding token, as models need one."""
    if bundle.joined > 1:
        raise ValueError(
            "flat=True gives each shard its own shape, so it cannot join the shards of several devices. Run a "
            "process for each device, or leave out flat."
        )
    fields, lengths = bundle.fields, bundle.lengths[:, bundle.dims.index(dim)]
    along = {"labels", "position_ids", "segment_ids", *(name for name in fields if fields[name].ragged == (dim,))}
    each = np.split(lengths, np.cumsum(bundle.pieces.counts)[:-1])
    batches = []
    for batch, real, sizes in zip(as_batches(arrays), bundle.split(bundle.mask(dim), (dim,)), each, strict=True):
        sizes = sizes[sizes > 0]
        if not len(sizes):
            real[0, 0], sizes = True, np.ones(1, np.int64)
        batch |= {name: array[real][None] for name, array in batch.items() if name in along}
        if "segment_ids" in batch:
            batch["segment_ids"] = np.cumsum(batch["position_ids"] == 0, axis=1, dtype=np.int32)
        for side in "qk":
            batch |= {f"cu_seq_lens_{side}": starts_of(sizes).astype(np.int32), f"max_length_{side}": int(sizes.max())}
        batches.append(batch)
    return {key: [batch[key] for batch in batches] for key in batches[0]}
