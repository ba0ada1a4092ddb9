"""Attention masks for packed rows in JAX."""

from typing import Any

import jax.numpy as jnp

__all__ = ["attention_mask"]


def attention_mask(segment_ids: Any, key_segment_ids: Any = None, *, causal: bool = True) -> Any:
    """Bool `[rows, 1, queries, keys]` for `jax.nn.dot_product_attention`: True inside each example.

    Padding attends to padding, so in self-attention no softmax is over nothing.

    Args:
        segment_ids: `[rows, queries]`; 0 on padding.
        key_segment_ids: `[rows, keys]`, for cross-attention, which is never causal.
        causal: Whether a token sees only itself and those before it.
    """
    queries = jnp.asarray(segment_ids)
    keys = queries if key_segment_ids is None else jnp.asarray(key_segment_ids)
    mask = queries[..., None, :, None] == keys[..., None, None, :]
    return jnp.tril(mask) if causal and key_segment_ids is None else mask
