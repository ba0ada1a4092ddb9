"""Attention masks for packed rows."""

from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask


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
