"""The examples of a trainer's collated batches, from which other batches can be made.

A token keeps its column, so its position stays what it was. Only padding on the right is cut off or added.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from infeed.arrays.prefixes import Prefixes, sort_by_prefix
from infeed.arrays.types import Ints
from infeed.collate.base import Batch
from infeed.collate.marks import ATTENTION, IGNORED
from infeed.integrations.transformers.attaching.media import RowMedia, joined_media, media_by_row
from infeed.integrations.transformers.attaching.sums import Sum
from infeed.integrations.transformers.models import is_packed, media_in
from infeed.store.dimensions import TOKENS

# The fields that are known, by what they run along. The output is a decoder's text, or a rollout's completion.
_TYPES = {"token_type_ids", "mm_token_type_ids"}
_INPUT = {TOKENS, ATTENTION, "position_ids", "completion_mask", *_TYPES}
_OUTPUT = {
    *("decoder_input_ids", "decoder_attention_mask", "completion_ids", "tool_mask", "sampling_mask"),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
}
_FEATURES = ("input_values", "input_features", "pixel_values")  # of a model that reads no tokens
_WHOLE = {"prompt_ids", "prompt_mask", "advantages", "old_logps", "margin", "ref_chosen_logps", "ref_rejected_logps"}
_BOUNDS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}  # of packed examples

_FILLS = {"labels": IGNORED, "sampling_mask": -1}
_MARKS = (ATTENTION, "decoder_attention_mask", "completion_mask", "labels")  # They show how long an example is.


@dataclass(frozen=True)
class Rows:
    fields: Batch  # each with an entry for each example
    axes: dict[str, str]  # "input" or "output", for the fields whose width may change
    loss: Sum
    pad: int  # the token
    num_items: Any  # the batch's own `num_items_in_batch`, or None
    bounds: frozenset[str] | None  # the keys that describe the batch, if it was packed
    media: list[tuple[RowMedia, ...]] | None = None  # of each side of each example, if any has some
    image_token: int | None = None

    @classmethod
    def of(cls, batch: Any, loss: Sum, pad: int, may_cut: set[str], image_token: int | None) -> Self | None:
        """The examples of `batch`, or None if it has something of unknown meaning. `may_cut` names axes."""
        if not isinstance(batch, Mapping):
            return None
        fields, bounds = dict(batch), None
        num_items = fields.pop("num_items_in_batch", None)
        media = None
        if loss.is_causal and (found := media_in(fields)):
            fields = {name: value for name, value in fields.items() if name not in found}
            by_row = None if image_token is None or is_packed(batch) else media_by_row(found, fields, image_token)
            if by_row is None:
                return None
            count = len(by_row) // loss.sides
            media = [tuple(by_row[example::count]) for example in range(count)]
        if not all(torch.is_tensor(value) and value.ndim for name, value in fields.items() if name not in _BOUNDS):
            return None
        if is_packed(batch):
            fields = _unpacked(fields) if loss.is_causal and "input" in may_cut else {}
            bounds = frozenset(_BOUNDS & set(batch))
        along = dict.fromkeys(_INPUT, "input") | dict.fromkeys(_OUTPUT, "output") | {"labels": loss.labels}
        along |= {"completion_mask": "output"} if "completion_ids" in fields else {}
        main = next((name for name in (TOKENS, "completion_ids", *_FEATURES) if name in fields), None)
        if main is None or fields.keys() - along.keys() - _WHOLE - {main}:
            return None
        if loss.divisor == "labels" and "labels" not in fields:
            return None
        if loss.sides > 1:
            fields = {name: _paired(value, loss.sides) if value.ndim > 1 else value for name, value in fields.items()}
        if len({len(value) for value in fields.values()}) > 1 or not len(fields[main]):
            return None
        if main == TOKENS and len({value.shape for name, value in fields.items() if along.get(name) == "input"}) > 1:
            return None
        if main != TOKENS or ATTENTION not in fields or _reads_padding(fields, loss, pad):
            may_cut = may_cut - {"input"}
        axes = {name: along[name] for name in fields if along.get(name) in may_cut}
        widths = {(axis, fields[name].shape[_axis_of(name)]) for name, axis in axes.items()}
        if len(widths) != len(set(axes.values())):
            return None
        return cls(fields, axes, loss, pad, num_items, bounds, media, image_token)

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    @property
    def form(self) -> Hashable:
        """What batches must have in common to exchange examples."""
        shapes = {name: list(value.shape) for name, value in self.fields.items()}
        for name in self.axes:
            shapes[name][_axis_of(name)] = 0
        num_items = None if self.num_items is None else float(self.num_items)
        return frozenset((name, *shape[1:]) for name, shape in shapes.items()), num_items, self.bounds

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        first, fields = parts[0], {}
        for name in first.fields:
            values = [part.fields[name] for part in parts]
            if name in first.axes:
                width = max(value.shape[_axis_of(name)] for value in values)
                fill = first.pad if name in (TOKENS, "completion_ids") else _FILLS.get(name, 0)
                values = [_widened(value, _axis_of(name), width, fill) for value in values]
            fields[name] = torch.cat(values)
        if all(part.media is None for part in parts):
            return replace(first, fields=fields)
        none = (RowMedia({}, 0),) * first.loss.sides
        return replace(first, fields=fields, media=[one for part in parts for one in part.media or [none] * len(part)])

    def take(self, examples: Ints) -> Batch:
        """A batch of these examples, in the collator's form."""
        batch = {}
        for name, value in self.fields.items():
            if name in self.axes:
                value = value.narrow(_axis_of(name), 0, int(self._lengths[self.axes[name]][examples].max()))
            value = value[torch.from_numpy(examples)]
            batch[name] = value.transpose(0, 1).flatten(0, 1) if self.loss.sides > 1 and value.ndim > 1 else value
        batch = batch if self.bounds is None else _packed(batch, self.bounds)
        if self.media is not None:
            batch |= joined_media([self.media[one][side] for side in range(self.loss.sides) for one in examples])
        return batch if self.num_items is None else batch | {"num_items_in_batch": self.num_items}

    @cached_property
    def _lengths(self) -> dict[str, Ints]:
        """For each axis that may be cut, the columns that each example needs."""
        lengths: dict[str, Ints] = {}
        for name in self.axes.keys() & set(_MARKS):
            marks, width = self.fields[name] != _FILLS.get(name, 0), self.fields[name].shape[-1]
            ends = (marks * torch.arange(1, width + 1, device=marks.device)).flatten(1).amax(1).cpu().numpy()
            # Losses that shift their labels cannot all take a single column.
            lengths[self.axes[name]] = np.maximum(ends, lengths.get(self.axes[name], min(2, width)))
        return lengths

    @cached_property
    def sizes(self) -> Ints:
        """`[examples, dimensions]`: the cells of each example's input, over all of its rows, and of its decoder's."""
        fields = self.fields

        def width(name: str) -> Ints:
            return self._lengths[self.axes[name]] if name in self.axes else np.full(len(self), fields[name].shape[-1])

        if "completion_ids" in fields:
            return np.stack([width("prompt_ids") + width("completion_ids")], 1)
        if TOKENS in fields:
            cells = fields[TOKENS].shape[1:-1].numel() * width(TOKENS)
        else:
            cells = np.full(len(self), max(next(fields[name] for name in _FEATURES if name in fields).shape[1:]))
        return np.stack([cells, width("labels")] if self.loss.labels == "output" else [cells], 1)

    def cells(self, examples: Ints | None = None) -> int:
        """Of the batch that `take` gives, or without `examples` of the collator's own."""
        if examples is None:
            return (replace(self, axes={}) if self.bounds is None else self).cells(np.arange(len(self)))
        sizes = self.sizes[examples]
        return int(len(sizes) * sizes.max(0).sum() if self.bounds is None else sizes.sum())

    @cached_property
    def _text(self) -> tuple[Ints, Any]:
        """`[examples, rows, width]`: a key for each token with its position, and whether it is real."""
        fields = self.fields
        if "completion_ids" in fields:
            tokens, real = (torch.cat([fields[f"prompt_{x}"], fields[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        else:
            tokens, real = fields[TOKENS], fields.get(ATTENTION, torch.ones_like(fields[TOKENS]))
        if self.media is not None:  # Tokens that stand for different images differ.
            keys = tokens.new_tensor([[side.key for side in sides] for sides in self.media])
            tokens = torch.where(tokens == self.image_token, keys.view(*tokens.shape[:-1], 1) + (1 << 31), tokens)
        positions = fields.get("position_ids", torch.arange(tokens.shape[-1], device=tokens.device))
        shape = len(self), -1, tokens.shape[-1]
        return (tokens + (positions.long() << 32)).cpu().numpy().reshape(shape), real.bool().cpu().numpy().reshape(
            shape
        )

    @cached_property
    def needs_no_padding(self) -> bool:
        return self.fields.keys().isdisjoint(_FEATURES) and not _reads_padding(self.fields, self.loss, self.pad)

    @property
    def is_plain_text(self) -> bool:
        """Whether the model gets tokens and nothing else. Types of tokens may change what they attend to."""
        return self.media is None and not (self.loss.is_causal and self.fields.keys() & _TYPES)

    @cached_property
    def has_gaps(self) -> bool:
        """Whether any padding comes before a token."""
        return bool((self._text[1][..., 1:] > self._text[1][..., :-1]).any())

    def tokens(self, examples: Ints) -> int:
        """The cells of these examples that are no padding."""
        return int(self._text[1][examples].sum() + self.sizes[examples, 1:].sum())

    def distinct(self, examples: Ints) -> int:
        """Their tokens, with each common prefix counted once."""
        return _sorted(*(array[examples] for array in self._text)).distinct

    def prefixes(self) -> Prefixes:
        """The examples by the prefixes of their first rows. What their other rows add to that is in their lengths."""
        keys, real = self._text
        order, shared, lengths = _sorted(keys[:, 0], real[:, 0])
        agrees = np.logical_and.accumulate((keys == keys[:, :1]) & (real == real[:, :1]), axis=-1)
        return Prefixes(order, shared, lengths + (real & ~agrees).sum((1, 2))[order])


def _sorted(keys: Ints, real: Any) -> Prefixes:
    return sort_by_prefix(keys[real], np.append(0, real.sum(-1).cumsum()))


def _axis_of(name: str) -> int:
    return -2 if name == "sampling_mask" else -1


def _paired(value: Any, sides: int) -> Any:
    return value.unflatten(0, (sides, -1)).transpose(0, 1)


def _widened(value: Any, axis: int, width: int, fill: int) -> Any:
    return torch.nn.functional.pad(value, (0, 0) * (-1 - axis) + (0, width - value.shape[axis]), value=fill)


def _reads_padding(fields: Batch, loss: Sum, pad: int) -> bool:
    """Whether the loss may depend on a padded cell, and so on the width: one that sees no token may see all cells."""
    if TOKENS not in fields or ATTENTION not in fields or fields[ATTENTION].all():
        return False
    padded = ~fields[ATTENTION].bool()
    # A classifier reads a row's first cell, or the last that is not the model's own padding token.
    if not loss.is_causal and ((padded[..., :-1] > padded[..., 1:]).any() or (fields[TOKENS][padded] != pad).any()):
        return True
    if loss.labels != "input":
        return False
    labelled = fields["labels"] != IGNORED
    return bool((labelled & padded).any() or (loss.shifts and (labelled[..., 1:] & padded[..., :-1]).any()))


def _unpacked(batch: Batch) -> Batch:
    """A row for each example of a packed batch, or nothing if the examples are not plainly apart."""
    if (
        batch.keys() - _BOUNDS != {TOKENS, "position_ids", "labels"}
        or batch[TOKENS].shape != batch["position_ids"].shape
    ):
        return {}
    positions = batch["position_ids"].flatten()
    starts = (positions == 0).nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(positions)]))
    if (batch["position_ids"][:, 0] != 0).any() or (batch["labels"].flatten()[starts] != IGNORED).any():
        return {}
    columns = torch.arange(int(lengths.max()), device=positions.device).expand(len(starts), -1)
    real = columns < lengths[:, None]
    if not torch.equal(columns[real], positions.long()):
        return {}
    return {ATTENTION: real} | {
        name: batch[name].new_full(real.shape, _FILLS.get(name, 0)).masked_scatter(real, batch[name])
        for name in (TOKENS, "position_ids", "labels")
    }


def _packed(batch: Batch, keys: frozenset[str]) -> Batch:
    """One row of the examples, with those `keys` that describe it."""
    real = batch.pop(ATTENTION)
    lengths = real.sum(1)
    bounds, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    described = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    described["seq_idx"] = torch.repeat_interleave(lengths).int()[None]
    return {name: value[real][None] for name, value in batch.items()} | {key: described[key] for key in keys}
