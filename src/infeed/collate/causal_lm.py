"""The collate for models that predict the next token."""

import warnings
from collections.abc import Container, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from infeed.arrays.types import Array
from infeed.collate.base import Batches, as_batches
from infeed.collate.bundle import Bundle
from infeed.collate.chat_media import check_not_split, for_chats
from infeed.collate.marks import (
    BOUNDS,
    IGNORED,
    LAYOUT,
    LOSS_MASKS,
    TURN_MASKS,
    Marks,
    check_no_masks,
    check_no_weights,
    has_word,
    is_single,
    others,
)
from infeed.collate.media import (
    TYPES,
    for_placeholders,
    media_fields,
    positions_in_images,
    token_types,
    unmask_empty_rows,
)
from infeed.collate.next_tokens import LABELS, NextTokens
from infeed.collate.tokens import (
    TokenCollate,
    boundaries,
    by_tokens,
    check_no_padding,
    distinct_pad_id,
    is_token_list,
    require_targets,
    token_field,
    without_cache,
)
from infeed.planning.plan import Plan
from infeed.planning.policy import Policy
from infeed.planning.sizes import UNFIT
from infeed.sources.source import Source
from infeed.store.dimensions import KIN, TARGETS, TOKENS
from infeed.store.table import Record, Table

TrainOn: TypeAlias = Literal["assistant", "last", "all"]

_MARKING = frozenset({*LABELS, *LOSS_MASKS, *TURN_MASKS, TARGETS})
_READ = _MARKING | {TOKENS, *LAYOUT}
# A list with an entry for each token and one of these words in its name is taken to say what is learnt, or where the
# documents of a packed row lie.
_TELLING = {"label", "labels", "target", "targets", "weight", "weights", "train", "trainable", "supervised", "learn"}
_TELLING |= {"segment", "segments", "segmentation", "seq", "sequence", "doc", "document"}
_PROMPT_LENGTHS = ("prompt_length", "prompt_len", "prompt_ids_len", "prefix_length", "prefix_len", "answer_start_idx")
_JOIN_THEM = "Use Pack, or CausalLM(flat=True)."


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
    targets in its whole step. Padded, it adds `attention_mask`; packed, `position_ids` and `use_cache=False`. Images
    and audio come as the model's processor gives them.

    Args:
        train_on: Every response or assistant's turn, only the `"last"`, or `"all"` tokens. Plain text counts whole.
            The data's own `labels`, `loss_mask` and `attention_mask`, and their like, always hold.
        pad: The id on padding. By default the tokenizer's pad token, else its end token, else 0.
        shift: Put each label at the token that predicts it, for loops that do not shift. They come under the key
            `shift_labels` too, which tells the models of Transformers not to shift again.
        flat: One row, with `cu_seq_lens_*` and `max_length_*`, for FlashAttention. Under `Pack` it has one shape, and
            otherwise no padding.
        segment_ids: Add `segment_ids`, from 1 in each row and 0 on padding, to make your own attention mask from.
        keep: Other fields to pass on.
        count: If False there is no `num_items_in_batch`, so no rank needs to know another's examples, and a transform
            is free to change the number of targets.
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

    @property
    def counts_steps(self) -> bool:
        return self.count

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

    def _rule(self, dim: str, keeps_end: bool) -> NextTokens:
        turns, last = self.train_on != "all", self.train_on == "last"
        return NextTokens(dim=dim, turns=turns, last=last, weighed=tuple(self.keep), framed=True, keeps_end=keeps_end)

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        policy, dim = by_tokens(policy, source, LABELS), source.schema.dimensions.of_tokens
        check_not_split(policy, source)
        if len(source) and policy.oversize == "truncate" and dim in source.dims:
            _check_truncation(self._rule(dim, policy.keep == "end"), source, policy)
        return policy

    def check(self, source: Source, tables: Iterable[Table], stored: bool) -> None:
        def rule_for(table: Table) -> NextTokens | None:
            is_language = is_token_list(table.fields.get(TOKENS))
            return self._rule(str(table.fields[TOKENS].axes[0]), False) if is_language else None

        require_targets(
            tables,
            rule_for,
            "A chat needs a turn of the assistant, a text two tokens, and labels or a mask a token that they let "
            "through. A chat template without generation markers gives assistant_masks of zeros: load the messages "
            'themselves, with tokenizer=. To learn prompts too, pass train_on="all".',
        )

    def complete(self, examples: Iterable[Record], source: Source) -> None:
        """The sources of a mixture may differ in their marks. Those that an example gets change nothing of it."""
        super().complete(examples := list(examples), source)
        schema = source.schema
        names = {name for name in (*schema.fields, *schema.unheld) if name in KIN & _READ and name != TARGETS}
        for example in (one for one in examples if not names <= one.keys() and np.ndim(one.get(TOKENS, 0)) == 1):
            tokens = np.asarray(example[TOKENS], np.int64)
            turns = np.asarray(example.get(TARGETS, 1) if self.train_on != "all" else 1)
            if turns.shape in ((), tokens.shape):  # Otherwise a transform has lost them, which is refused later.
                usual = {"labels": np.where(turns != 0, tokens, IGNORED), "position_ids": np.arange(len(tokens))}
                example.update({name: usual.get(name, np.ones_like(tokens)) for name in sorted(names - example.keys())})

    def output_cells(self, bundle: Bundle) -> list[Array]:
        cells = bundle.owners(bundle.main_dim)
        if self.flat and bundle.packed:
            return [one.reshape(1, -1) for one in cells]
        return [one[one >= 0][None] if (one >= 0).any() else one[:1, :1] for one in cells] if self.flat else cells

    def collate(self, bundle: Bundle) -> Batches:
        fields = bundle.fields
        if TOKENS not in fields:
            raise ValueError(
                f"CausalLM needs the field {TOKENS!r}, but the fields are {list(fields)}. For text, pass tokenizer= "
                f"to load; for ids under another name, columns={{{TOKENS!r}: ...}}."
            )
        tokens = token_field(bundle, TOKENS, self._pad_id(bundle))
        dim = str(fields[TOKENS].axes[0])
        rule, starts = self._rule(dim, bundle.keeps_end), bundle.starts((dim,))
        marks, media = rule.marks_in(bundle), media_fields(bundle, self.keep)
        if len(fields) > 1:
            self._check_other_fields(bundle, marks, media)
        runs, given = rule.targets(marks, bundle, tokens)
        check_no_padding(bundle, dim, given, runs, distinct_pad_id(bundle), "give it an attention_mask")
        joined = bundle.packed or self.flat or bool(marks.lists(BOUNDS))
        flat = {TOKENS: tokens, "labels": runs.labels(given, starts, self.shift)}
        flat |= boundaries(bundle, marks, joined=joined, segment_ids=self.segment_ids, remedy=_JOIN_THEM)
        arrays: dict[str, Sequence[Any]] = {name: bundle.split(array, dim) for name, array in flat.items()}
        if media or bundle.text.media:
            unmask_empty_rows(arrays)
        images = for_placeholders(bundle, media, self.keep, joined)
        arrays = self._with_kept(bundle, arrays, images | token_types(bundle, marks, self.keep) if media else images)
        if self.flat:
            arrays = _flattened(bundle, dim, arrays)
        arrays |= for_chats(bundle, arrays[TOKENS], [dim], joined) if bundle.text.media else {}
        arrays |= positions_in_images(arrays) if joined else {}
        if self.shift:
            arrays["shift_labels"] = arrays["labels"]
        if self.count:
            totals = rule.step_totals(bundle, runs.counts(len(starts)), "CausalLM", read=True)
            arrays["num_items_in_batch"] = list(totals)
        return {**arrays, **without_cache(bundle)} if joined else arrays

    def _check_other_fields(self, bundle: Bundle, marks: Marks, media: Sequence[str]) -> None:
        """Refuse a field that says what is learnt in a way that is not read."""
        unused = others(bundle, {*self.keep, *media})
        is_kto = bundle.has_targets and "label" in unused and unused["label"].dtype == bool  # false for a bad response
        check_no_weights(bundle, unused, ["weight", *["label"] * is_kto])
        unused = {name: field for name, field in unused.items() if name not in _READ}
        check_no_masks(unused, "If it is 1 on those, load it with columns={'loss_mask': ..., 'input_ids': ...}. ")
        for name, field in unused.items():
            if field.axes and has_word(name, _TELLING) and marks.is_for_each_token(name):
                raise ValueError(
                    f"The field {name!r} has an entry for each token, and may say what is learnt or how the row is "
                    "packed. Rename it with columns=: to 'labels', to 'loss_mask', or to 'attention_mask' if it "
                    f"numbers the documents from 1. Or pass it on with keep={name!r}, or leave it out with columns=."
                )
        # Beside a text that `load` tokenised, a length cannot count its tokens.
        if self.train_on != "all" and bundle.text.ends_with_eos is None and _MARKING.isdisjoint(bundle.fields):
            for name in (name for name in _PROMPT_LENGTHS if name in unused and is_single(unused[name])):
                raise ValueError(
                    f"The field {name!r} says where a prompt ends, but all tokens would be learnt. To learn the rest "
                    f"alone, use data.assign(loss_mask=[np.arange(len(x['input_ids'])) >= x[{name!r}] for x in data]). "
                    'To learn all, pass train_on="all".'
                )


def _fields_of(source: Source) -> Container[str]:
    """If examples are read on demand, only reading one shows them."""
    schema = source.schema
    return schema.fields if schema.complete else {*source.first_example(), *[TARGETS] * schema.has_targets}


def _check_truncation(rule: NextTokens, source: Source, policy: Policy) -> None:
    """Truncation was asked for, so it may cost some examples all their targets, but not the data."""
    d, read = source.dims.index(rule.dim), _fields_of(source)
    sizes, room = source.sizes_of(None)[:, d], policy.clip(source.sizes_of(None).astype(np.int64))[:, d]
    cut = np.flatnonzero((room < sizes) & (room != UNFIT))
    idle = cut[rule.count(source, d, cut, None, room[cut], read) == 0]
    if not len(emptied := idle[rule.count(source, d, idle, None, sizes[idle], read) > 0]):
        return
    uncut, first = np.flatnonzero(room == sizes), source.columns_of(emptied[:1]).place(0)
    told = f"Truncation leaves {len(emptied):,} of {len(source):,} examples without targets"
    remedy = 'Allow longer ones, or cut their start with keep="end".'
    if len(idle) == len(cut) and not any(rule.count(source, d, one, None, room[one], read) for one in uncut[:, None]):
        raise ValueError(f"{told}, so there is nothing to learn. {first} is one. {remedy}")
    warnings.warn(f"{told}. {first} is one. {remedy} CausalLM.report(source, plan) counts what is lost.", stacklevel=4)


def _flattened(bundle: Bundle, dim: str, arrays: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Each batch as one row. Packed rows keep their padding, and get empty segments at the end, to have one shape.

    Other rows lose it. A batch that has no token then gets a padding token, as models need one.
    """
    if bundle.joined > 1:
        raise ValueError(
            "flat=True gives each shard its own shape, so it cannot join the shards of several devices. Run a "
            "process for each device, or leave out flat."
        )
    kept = (name for name, field in bundle.fields.items() if field.ragged == (dim,) or name in TYPES)
    along = {"labels", "position_ids", "segment_ids", *kept}
    batches = []
    for batch, real in zip(as_batches(arrays), bundle.split(bundle.mask(dim), (dim,)), strict=True):
        (rows, length), opens, taken = real.shape, batch["position_ids"] == 0, real | bundle.packed
        taken[0, 0] |= not taken.any()
        opens &= real | ((opens & ~real).cumsum(axis=1) == 1)  # The padding at a row's end is one segment.
        batch |= {name: array[taken][None] for name, array in batch.items() if name in along}
        opens = opens[taken][None]
        if "segment_ids" in batch:
            is_real = batch["segment_ids"] > 0
            batch["segment_ids"] = np.cumsum(opens & is_real, axis=1, dtype=np.int32) * is_real
        bounds = np.append(np.flatnonzero(opens), opens.size).astype(np.int32)
        if bundle.packed:  # The documents of examples that were packed already may need more than the usual places.
            bounds = np.pad(bounds, (0, (1 - len(bounds)) % (rows * (bundle.pieces.segments + 1))), mode="edge")
        longest = length if bundle.packed else int(np.diff(bounds).max())
        for side in "qk":
            batch |= {f"cu_seq_lens_{side}": bounds.copy(), f"max_length_{side}": longest}
        batches.append(batch)
    changed = [key for key in batches[0] if key in along or key not in arrays]
    return arrays | {key: [batch[key] for batch in batches] for key in changed}
