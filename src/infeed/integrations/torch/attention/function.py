"""Attention by segment for a model of one's own."""

from typing import Any

import torch

from infeed.integrations.torch.attention.kernels import Scoring, attend
from infeed.integrations.torch.attention.reach import Reach


def segment_attention(
    query: Any,
    key: Any,
    value: Any,
    segment_ids: Any,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Any = None,
) -> Any:
    """What `scaled_dot_product_attention` gives each example alone, with no work between examples.

    Args:
        query, key, value: `[rows, heads, length, features]`. Keys and values may have a divisor of the heads.
        segment_ids: `[rows, length]`. A run of one id is an example. 0 is padding, where a token sees only itself.
        causal: Whether a token sees only itself and those before it.
        window: A token sees those that are fewer than so many places away.
        scale: Of the logits. By default 1 / sqrt(features).
        dropout: The share of weights to drop, whether training or not.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        sinks: `[heads]`: one more logit in each softmax, which has no value.
    """
    ids = torch.as_tensor(segment_ids, device=query.device)
    if any(tensor.ndim != 4 or (len(tensor), tensor.shape[2]) != ids.shape for tensor in (query, key, value)):
        raise ValueError(
            "query, key and value must be [rows, heads, length, features] and segment_ids [rows, length], got "
            f"{list(query.shape)}, {list(key.shape)}, {list(value.shape)} and {list(ids.shape)}. For "
            "cross-attention, use flex_mask."
        )
    if query.shape[1] % key.shape[1]:
        raise ValueError(f"{query.shape[1]} heads of queries cannot share {key.shape[1]} heads of keys evenly.")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, for the token itself, got {window}.")
    reach = Reach.whole(len(ids), ids.shape[1], causal, ids.device, window).cut_at((ids != ids.roll(1, 1)) | (ids == 0))
    scoring = Scoring(scale, dropout, softcap, None if sinks is None else sinks.reshape(-1, 1, 1))
    return attend(query, key, value, reach, scoring)
