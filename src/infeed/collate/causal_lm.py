"""The collate for models that predict the next token."""

import warnings
from collections.abc import Container, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from infeed.arrays.kernels import address_of
from infeed.arrays.padding import CopyMap, pad
from infeed.arrays.ragged import Ragged
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints, whole
from infeed.collate.base import Batches, Collate, as_batches
from infeed.collate.block import Block
from infeed.collate.fields import ATTENTION, attention_mask, pad_token, token_field
from infeed.collate.passing import kept_fields
from infeed.collate.targets import IGNORED, Rule, Runs
from infeed.planning.plan import Plan
from infeed.planning.policy import UNFIT, Policy
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS, as_list

TrainOn: TypeAlias = Literal["assistant", "last", "all"]

_ALWAYS = ("labels", "loss_mask", ATTENTION)
_TURNS = ("assistant_masks", "completion_mask")
_SAMPLE = 256  # examples looked at to see whether there are targets at all


@dataclass(frozen=True)
class TargetReport:
    """What one epoch learns from."""

    targets: int
    lost_targets: int  # to truncating, dropping and splitting, which leaves a part's first token unpredicted
    examples_without_targets: int  # that take up room in the plan and teach nothing
    emptied: int  # those of them that had targets before they were cut


@dataclass(frozen=True)
class CausalLM(Collate):
    """Arrays for which `model(**item)` is right, padded or packed: no attention or target crosses a boundary.

    Every item has `input_ids`, `labels` (unshifted; -100 where nothing is learnt) and `num_items_in_batch`, the
    targets in its whole step. Padded, it adds `attention_mask`; packed, `position_ids` and `use_cache=False`.

    Args:
        train_on: Every response or assistant's turn, only the `"last"`, or `"all"` tokens. Plain text counts whole.
            The data's own `labels`, `loss_mask` and `attention_mask` always hold.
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
        if self.pad is not None:
            whole("pad", self.pad, 0)
        object.__setattr__(self, "keep", tuple(as_list(self.keep)))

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

    def _rule(self, dim: str, keeps_end: bool) -> Rule:
        turns, last = self.train_on != "all", self.train_on == "last"
        marks = _ALWAYS + _TURNS if turns else _ALWAYS
        return Rule(dim, marks, turns=turns, last=last, context=1, framed=True, keeps_end=keeps_end)

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        dim = source.schema.dimensions.of_tokens
        if (
            source.schema.complete
            and dim in source.dims
            and any(dim in field.axes for field in source.schema.fields.values())
        ):
            _warn_if_nothing_is_marked(self._rule(dim, False), source)
        if policy.oversize == "truncate" and dim in source.dims:
            _warn_of_emptied(self._rule(dim, policy.keep == "end"), source, policy)
        return policy

    def output_cells(self, block: Block) -> list[Array]:
        cells = block.owners(block.main_dim)
        return [one[one >= 0][None] if (one >= 0).any() else one[:1, :1] for one in cells] if self.flat else cells

    def collate(self, block: Block) -> Batches:
        fields = block.fields
        if TOKENS not in fields:
            raise ValueError(
                f"CausalLM needs the field {TOKENS!r}, but the fields are {list(fields)}. For text, pass tokenizer= "
                f"to load; for ids under another name, columns={{{TOKENS!r}: ...}}."
            )
        pad_id = pad_token(block, self.pad)
        tokens = token_field(block, TOKENS, pad_id)
        dim = str(fields[TOKENS].axes[0])
        rule, starts = self._rule(dim, block.keeps_end), block.starts((dim,))
        runs = rule.runs(block.table, rule.parts_of(block))
        given = token_field(block, "labels", 0) if "labels" in fields else tokens
        flat = {TOKENS: tokens, "labels": _labels(given, starts, runs, self.shift)}
        _check_positions(block, dim)
        joined = block.packed or self.flat
        if joined:
            _check_nothing_hidden(block, dim)
            flat["position_ids"] = block.positions(dim, dtype=np.int64)
        else:
            flat[ATTENTION] = attention_mask(block, dim)
        if self.segment_ids:
            flat["segment_ids"] = block.segment_ids(dim)
        arrays: dict[str, Sequence[Any]] = {name: block.split(array, (dim,)) for name, array in flat.items()}
        arrays |= kept_fields(block, self.keep, arrays)
        if self.flat:
            arrays = _flattened(block, dim, arrays)
        if self.shift:
            arrays["shift_labels"] = arrays["labels"]
        if self.count:
            arrays["num_items_in_batch"] = list(
                rule.step_totals(block, runs.counts(len(starts)), "CausalLM", read=True)
            )
        if joined:  # Transformers tells examples apart by their positions only if there is no cache and no mask.
            arrays["use_cache"] = [False] * len(block)
        return arrays


def _fields_of(source: Source) -> Container[str]:
    return source.schema.fields if source.schema.complete else source[0]


def _warn_if_nothing_is_marked(rule: Rule, source: Source) -> None:
    d, ids = source.dims.index(rule.dim), np.arange(0, len(source), 1 + len(source) // _SAMPLE)
    sizes = source.columns_of(ids).sizes[:, d]
    if (sizes > 1).any() and not rule.count(source, d, ids, None, sizes).any():
        warnings.warn(
            f"None of the {len(ids)} examples looked at has a target, so there may be nothing to learn. A chat "
            "template without generation markers gives assistant_masks of zeros: load the messages themselves, with "
            'tokenizer=, or pass train_on="all".',
            stacklevel=4,
        )


def _warn_of_emptied(rule: Rule, source: Source, policy: Policy) -> None:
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


def _labels(values: Array, starts: Ints, runs: Runs, shift: bool) -> Array:
    """`values` in the runs of targets, or one place earlier, and -100 elsewhere."""
    runs = Runs(*(column[runs.lengths > 0] for column in runs)) if shift else runs
    at, lengths = starts[runs.parts] + runs.starts, runs.lengths[:, None]
    ragged = Ragged(address_of(values) + at * values.itemsize, lengths, (), values.dtype, values)
    return pad(ragged, CopyMap(len(values), at - shift, lengths, lengths), IGNORED)


def _owner(block: Block, dim: str, cell: int) -> str:
    return block.place(int(np.searchsorted(block.starts((dim,)), cell, side="right")) - 1)


def _check_positions(block: Block, dim: str) -> None:
    field = block.fields.get("position_ids")
    if field and field.axes == (dim,):
        jumps = (np.diff(block.field("position_ids").astype(np.int64)) != 1) & (block.positions(dim)[1:] > 0)
        if jumps.any():
            raise ValueError(
                f"{_owner(block, dim, int(jumps.argmax()))} has position_ids that do not count up, so it is packed or "
                "padded already. Load the separate examples, or leave the field out with columns=."
            )


def _check_nothing_hidden(block: Block, dim: str) -> None:
    """Masked tokens at an example's end are harmless, since nothing before them attends to them."""
    if ATTENTION in block.fields:
        mask = block.field(ATTENTION) != 0
        if (hidden := mask[1:] & ~mask[:-1] & (block.positions(dim)[1:] > 0)).any():
            raise ValueError(
                f"{_owner(block, dim, int(hidden.argmax()))} has an attention_mask that hides tokens from later ones, "
                "which a packed row cannot express. Tokenise without padding, or use Dynamic or Buckets."
            )


def _flattened(block: Block, dim: str, arrays: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Each item as one row without padding. One that has no token gets a padding token, as models need one."""
    if block.joined > 1:
        raise ValueError(
            "flat=True gives each shard its own shape, so it cannot join the shards of several devices. Run a "
            "process for each device, or leave out flat."
        )
    fields, lengths = block.fields, block.lengths[:, block.dims.index(dim)]
    along = {"labels", "position_ids", "segment_ids", *(name for name in fields if fields[name].ragged == (dim,))}
    each = np.split(lengths, np.cumsum(block.pieces.counts)[:-1])
    items = []
    for item, real, sizes in zip(as_batches(arrays), block.split(block.mask(dim), (dim,)), each, strict=True):
        sizes = sizes[sizes > 0]
        if not len(sizes):
            real[0, 0], sizes = True, np.ones(1, np.int64)
        item |= {name: array[real][None] for name, array in item.items() if name in along}
        if "segment_ids" in item:
            item["segment_ids"] = np.cumsum(item["position_ids"] == 0, axis=1, dtype=np.int32)
        for side in "qk":
            item |= {f"cu_seq_lens_{side}": starts_of(sizes).astype(np.int32), f"max_length_{side}": int(sizes.max())}
        items.append(item)
    return {key: [item[key] for item in items] for key in items[0]}
