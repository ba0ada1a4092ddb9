"""Reading the arguments of a call: which cells are real, which are read, and what makes two tokens the same."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from infeed.arrays.types import Ints
from infeed.collate.marks import IGNORED
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.transformers.attention import NAME
from infeed.integrations.transformers.compaction.flat_row import Flags, FlatRow
from infeed.integrations.transformers.models import is_built_in, language_model_of, media_in, parameters_of

CACHES = frozenset({"cache", "past_key_values", "past_key_value", "cache_params", "layer_past", "state", "mems"})
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # for kernels
_UNDERSTOOD = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", *BOUNDARIES}
_UNDERSTOOD |= {"encoder_hidden_states", "encoder_attention_mask"}


def uses_cache(inputs: dict[str, Any]) -> bool:
    return bool(inputs.get("use_cache")) or any(inputs.get(name) is not None for name in CACHES)


def wraps_language_model(model: Any) -> bool:
    """Whether it is one of Transformers' models of images or audio, without a head."""
    return language_model_of(model) is not None and is_built_in(model) and type(model).__name__.endswith("Model")


class Reader(NamedTuple):
    """What the model around a backbone knows of a call, and may keep to itself."""

    model: Any
    labels: Any  # `[rows, length]`, if it has one for each cell
    positions: Any = None  # A recurrent backbone is given none, but they say where packed examples begin.

    @staticmethod
    def of(model: Any, inputs: dict[str, Any]) -> "Reader":
        labels: Any = inputs.get("labels") if inputs.get("shift_labels") is None else inputs["shift_labels"]
        by_cell = torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()
        return Reader(model, labels if by_cell else None, inputs.get("position_ids"))


@dataclass
class Call:
    """What the outermost module of a call shares with those inside it."""

    reader: Reader
    wants_cache: bool | None  # None if the module is the user's own, and may want one for itself
    compiler: Any = None
    row: FlatRow | None = None  # of the backbone that ran last
    is_planned: bool = False  # A backbone is running, and has decided for those inside it.
    is_running: bool = True


class Inputs:
    """The arguments of one call of `backbone`. Its arrays are `[rows, length]`, and are on the host."""

    def __init__(self, backbone: Any, given: dict[str, Any], reader: Reader) -> None:
        self.backbone, self._reader = backbone, reader
        self.given = {name: value for name, value in given.items() if value is not None}
        self.ids, self.embeddings = given.get("input_ids"), given.get("inputs_embeds")
        self.attends_across = "encoder_hidden_states" in self.given
        self.media = media_in(given) if wraps_language_model(backbone) else {}  # They become some of the embeddings.
        tokens: Any = self.embeddings if self.ids is None else self.ids
        has_rows = torch.is_tensor(tokens) and tokens.ndim == (3 if self.ids is None else 2) and tokens.numel() > 0
        self.shape = tuple(tokens.shape[:2]) if has_rows else (0, 0)

    def _by_cell(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.shape in (self.shape, (1, self.shape[1]))

    def _on_host(self, tensor: Any) -> Any:
        return np.broadcast_to(tensor.cpu().numpy(), (*tensor.shape[:-2], *self.shape))

    @cached_property
    def _others(self) -> list[Any]:
        """The data that the backbone takes by name beside the usual and the media, such as token types."""
        names = set(parameters_of(self.backbone)) - _UNDERSTOOD - self.media.keys()
        return [value for name, value in self.given.items() if name in names and not isinstance(value, int | str)]

    @property
    def are_understood(self) -> bool:
        """Whether all that differs between cells is known."""
        mask, positions = self.given.get("attention_mask"), self.given.get("position_ids")
        return (
            self.shape != (0, 0)
            and (mask is None or (torch.is_tensor(mask) and mask.shape == self.shape))
            and (positions is None or self._by_cell(positions if positions.ndim < 3 else positions[0]))
            and all(self._by_cell(value) and not value.is_floating_point() for value in self._others)
            and not self.given.get("output_attentions", getattr(self.backbone.config, "output_attentions", False))
        )

    @property
    def may_change_the_mask(self) -> bool:
        return bool(self._others) or "is_causal" in self.given

    @cached_property
    def real(self) -> Flags:
        mask, labels = self.given.get("attention_mask"), self._reader.labels
        if self._by_cell(mask):
            return np.array(self._on_host(mask != 0))
        pad = getattr(self.backbone.config, "pad_token_id", None)
        if self.attends_across and self._by_cell(labels) and self.ids is not None and pad is not None:
            # A decoder is seldom given a mask. Its padding is what follows the last label.
            in_use = self._on_host((self.ids != pad) | (labels.to(self.ids.device) != IGNORED))
            return np.array(np.logical_or.accumulate(in_use[:, ::-1], axis=1)[:, ::-1])
        return np.ones(self.shape, bool)

    @cached_property
    def _positions(self) -> Any:
        """`[planes, rows, length]`, as images have positions by time, row and column too."""
        takes_them = "position_ids" in parameters_of(self.backbone)
        positions: Any = self.given.get("position_ids", None if takes_them else self._reader.positions)
        if not torch.is_tensor(positions) or not self._by_cell(positions if positions.ndim < 3 else positions[0]):
            return None
        return self._on_host(positions).reshape(-1, *self.shape)

    @cached_property
    def starts(self) -> Flags | None:
        """Where examples begin, if a row has several. This is the rule of infeed's attention."""
        if "attention_mask" in self.given and not self._by_cell(self.given["attention_mask"]):
            return None
        if (bounds := self.given.get("cu_seq_lens_q")) is not None:
            starts = np.isin(np.arange(self.real.size), bounds.cpu().numpy()).reshape(self.shape)
        elif self._positions is not None and len(self._positions) != 3:  # Of four planes, the first is the text's.
            starts = (self._positions[0] == 0) & self.real
        else:
            return None
        return starts if (starts & (self.real.cumsum(1) > 1)).any() else None

    @property
    def are_ambiguous(self) -> bool:
        """Whether positions restart under a mask, where Transformers' own attention goes by the mask."""
        return self.starts is not None and not self.real.all() and hooks.attention_of(self.backbone) != NAME

    @property
    def have_gaps(self) -> bool:
        """Whether any padding comes before a real token."""
        return bool((self.real[:, 1:] > self.real[:, :-1]).any())

    def read(self, is_causal: bool) -> tuple[Flags, bool]:
        """The padded cells whose outputs may reach the loss, and whether they are known to."""
        model, labels = self._reader.model, self._reader.labels
        read, padding = np.zeros(self.shape, bool), ~self.real
        if not padding.any():
            return read, False
        pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        is_encoder_of_two = model.config.is_encoder_decoder and not self.attends_across
        has_labels = labels is not None and len(labels) == len(read) and not is_encoder_of_two
        if has_labels:
            labelled = (labels != IGNORED).cpu().numpy()[:, -self.shape[1] :]
            read[:, self.shape[1] - labelled.shape[1] :] = labelled
            if is_causal and not self.attends_across:
                read[:, :-1] |= read[:, 1:].copy()
        if "start_positions" in parameters_of(model):  # The loss of answer spans has a softmax over all cells.
            read[:] = True
        if not is_causal:
            read[:, 0] = True  # A pooler takes this one.
            fill: Any = () if self.ids is None or pad is None else np.unique(self._on_host(self.ids)[padding])
            if len(fill) == 1 and fill[0] != pad:  # as when ColBERT fills its queries with masks, and uses them
                read[:] = True
        elif type(model).__name__.endswith("ForSequenceClassification"):  # It takes the last that is no pad token.
            in_use = np.ones(self.shape, bool) if self.ids is None or pad is None else self._on_host(self.ids) != pad
            read[np.arange(len(read)), (in_use * np.arange(self.shape[1])).argmax(1)] = True
        elif not has_labels:  # A loss of the caller's may predict a row's first token from the cell before it.
            read[:, :-1] = self.real[:, 1:]
            return read & padding, False
        return read & padding, bool((read & padding).any())

    @property
    def keys(self) -> list[Ints] | None:
        """What must agree for two tokens to be the same, apart from their media, or None if nothing can tell.

        Equal embeddings are not enough if they want a gradient, as each cell must then get its own.
        """
        if self.attends_across or (self.embeddings is not None and self.embeddings.requires_grad):
            return None
        bits = None if self.embeddings is None else self.embeddings.contiguous().view(torch.int16).sum(-1)
        is_heeded = "position_ids" in self.given and "position_ids" in parameters_of(self.backbone)
        positions = self._positions if is_heeded else [np.broadcast_to(np.arange(self.shape[1]), self.shape)]
        return [*positions, *(self._on_host(value) for value in (self.ids, bits, *self._others) if value is not None)]
