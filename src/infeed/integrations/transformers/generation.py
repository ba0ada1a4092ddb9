"""Generating for every example of a Loader."""

import inspect
from typing import Any

import numpy as np
import torch

from infeed.arrays.types import Ints
from infeed.collate.base import Batch
from infeed.collate.marks import ATTENTION
from infeed.feed.device import TorchDevice
from infeed.feed.loader import Loader
from infeed.integrations.transformers.loss import real_rows
from infeed.integrations.transformers.models import evaluating, unwrapped

_ANSWERS = ("labels", "decoder_input_ids", "decoder_attention_mask")


def generate(model: Any, loader: Loader, **options: Any) -> list[Any]:
    """For each example, in source order, the ids that `model.generate(**options)` adds before its end token.

    With `num_return_sequences` above 1, each example has a list of such arrays. The model gets those of a batch's
    arrays that it takes, on its own device, and never the labels or filler. Every rank must call this.
    """
    inner, model = unwrapped(model), model if hasattr(model, "generate") else unwrapped(model)
    config, device = options.get("generation_config") or inner.generation_config, TorchDevice(inner.device)
    taken = inspect.signature(inner.forward).parameters.keys() - _ANSWERS
    ends, start = (
        options.get(name, getattr(config, name) or getattr(inner.generation_config, name))
        for name in ("eos_token_id", "decoder_start_token_id")
    )

    def written(ids: Ints, prompt: int) -> Ints:
        ids = ids[prompt or int(ids[:1].tolist() == [start]) :]  # Whisper has removed its start token itself.
        return ids[: np.append(np.isin(ids, [] if ends is None else ends), True).argmax()]

    def run(batch: Batch) -> list[Any]:
        batch = device.receive(dict(batch))
        _check_padding(batch, inner.config.is_encoder_decoder)
        rows = len(batch[inner.main_input_name])
        real = batch.setdefault("example_mask", torch.ones(rows, dtype=torch.bool))
        inputs = {key: value for key, value in real_rows(batch).items() if key in taken}
        inputs |= {key: inputs[key].long() for key in inputs.keys() & {"input_ids", ATTENTION}}
        prompt = 0 if inner.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        found = model.generate(**inputs, **options | {"return_dict_in_generate": False}).cpu().numpy()
        outputs: list[Any] = [None] * rows
        each = np.split(found, len(inputs[inner.main_input_name]))
        for row, sequences in zip(real.nonzero()[:, 0].tolist(), each, strict=False):
            trimmed = [written(ids, prompt) for ids in sequences]
            outputs[row] = trimmed if len(trimmed) > 1 else trimmed[0]
        return outputs

    with evaluating(model):
        return loader.map(run)


def _check_padding(batch: Batch, has_encoder: bool) -> None:
    real, mask = batch.get("example_mask"), batch.get(ATTENTION)
    is_packed = real.ndim > 1 if real is not None else mask is None and "position_ids" in batch
    if is_packed:
        raise ValueError("A model cannot generate from packed rows. Pad instead, with Dynamic or Buckets.")
    if not has_encoder and mask is not None and (mask.bool().any(1) & ~mask[:, -1].bool()).any():
        raise ValueError('This model would go on from the padding after its prompts. Use collate=Arrays(side="left").')
