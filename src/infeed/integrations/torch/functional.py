"""Attention and log-probabilities on packed rows, for a model or a loss of one's own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask

from infeed.collate.marks import IGNORED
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
            If they are on the CPU, the call does not wait for the device.
        causal: Whether a token sees only itself and those before it.
        window: A token sees those that are fewer than so many places away.
        scale: Of the logits. By default 1 / sqrt(features).
        dropout: The share of weights to drop, whether training or not.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        sinks: `[heads]`: one more logit in each softmax, which has no value.
    """
    ids = torch.as_tensor(segment_ids)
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


def flex_mask(segment_ids: Any, key_segment_ids: Any = None, *, causal: bool = True) -> Any:
    """A `BlockMask` for `flex_attention` that keeps attention inside each example. Padding attends to padding.

    Args:
        segment_ids: `[rows, queries]`, on the device of the attention; 0 on padding.
        key_segment_ids: `[rows, keys]`, for cross-attention, which is never causal.
        causal: Whether a token sees only itself and those before it.
    """
    queries = torch.as_tensor(segment_ids)
    keys = queries if key_segment_ids is None else torch.as_tensor(key_segment_ids)
    if queries.ndim != 2 or keys.ndim != 2 or len(queries) != len(keys):
        raise ValueError(f"Segment ids must be [rows, length], got {list(queries.shape)} and {list(keys.shape)}.")
    ordered = causal and key_segment_ids is None

    def allowed(row: Any, head: Any, query: Any, key: Any) -> Any:
        together = queries[row, query] == keys[row, key]
        return together & (key <= query) if ordered else together

    return create_block_mask(allowed, len(queries), None, queries.shape[1], keys.shape[1], device=queries.device)


def answer_logps(logits: torch.Tensor, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed log-probabilities of the chosen answers and of the rejected ones, in float32 or wider.

    Args:
        logits: The model's, for a batch of `Preference`.
        batch: That batch. Both results have the shape of its `example_mask`, and 0 for filler.
    """
    labels, segments, pairs = (
        torch.as_tensor(batch[key], device=logits.device) for key in ("labels", "segment_ids", "example_mask")
    )
    if logits.shape[:-1] != labels.shape:
        raise ValueError(f"The logits are {list(logits.shape)}, but must be those of all {list(labels.shape)} tokens.")
    labels, segments = labels.flatten(0, -2), segments.flatten(0, -2)
    rows, places = torch.nonzero(labels != IGNORED, as_tuple=True)
    predictions = logits.flatten(0, -3)[rows, places - 1].to(torch.promote_types(logits.dtype, torch.float32))
    each = -torch.nn.functional.cross_entropy(predictions, labels[rows, places], reduction="none")
    sums = each.new_zeros(len(labels), 2 * pairs.numel() // len(labels))
    sums = sums.index_put((rows, segments[rows, places].long() - 1), each, accumulate=True)
    return sums[0::2].reshape(pairs.shape), sums[1::2].reshape(pairs.shape)
