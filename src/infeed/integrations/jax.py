"""Attention for packed rows in JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from infeed.arrays.types import whole

__all__ = ["attention_mask", "segment_attention"]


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


def segment_attention(
    query: Any,
    key: Any,
    value: Any,
    segment_ids: Any,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    max_length: int | None = None,
) -> Any:
    """What `jax.nn.dot_product_attention` gives each example alone. Padding attends to padding.

    A compiled shape cannot follow the examples, so the work is the row's length times the whole row, or times two
    (three if not causal) of `window` or `max_length`, if that is less.

    Args:
        query, key, value: `[rows, length, heads, features]`. Keys and values may have a divisor of the heads.
        segment_ids: `[rows, length]`; 0 on padding.
        causal: Whether a token sees only itself and those before it.
        window: A token sees those that are fewer than so many places away.
        scale: Of the logits. By default 1 / sqrt(features).
        max_length: No example is longer. Compiled code cannot raise, so a row with one that is gives NaN.
    """
    ids = jnp.asarray(segment_ids)
    if any(array.ndim != 4 or array.shape[:2] != ids.shape for array in (query, key, value)):
        raise ValueError(
            "query, key and value must be [rows, length, heads, features] and segment_ids [rows, length], got "
            f"{list(query.shape)}, {list(key.shape)}, {list(value.shape)} and {list(ids.shape)}."
        )
    rows, length = ids.shape
    limits = {"window": window, "max_length": max_length}
    reach = min([length] + [whole(name, limit) for name, limit in limits.items() if limit is not None])
    before, after = 1, 0 if causal else 1  # blocks of keys beside a block of queries
    block, before, after = (reach, before, after) if (before + 1 + after) * reach < length else (length, 0, 0)
    blocks = -(-length // block)

    def in_blocks(array: Any, before: int, after: int, fill: int = 0) -> Any:
        """`[rows * blocks, a block with so many neighbours, ...]`."""
        padding = [(0, 0), (before * block, (blocks + after) * block - length)] + [(0, 0)] * (array.ndim - 2)
        array = jnp.pad(array, padding, constant_values=fill).reshape(rows, -1, block, *array.shape[2:])
        near = jnp.concatenate([array[:, first : first + blocks] for first in range(before + 1 + after)], axis=2)
        return near.reshape(rows * blocks, *near.shape[2:])

    behind = jnp.arange(block)[:, None] - jnp.arange(-before * block, (1 + after) * block)
    mask = attention_mask(in_blocks(ids, 0, 0, -1), in_blocks(ids, before, after, -1))
    mask &= (behind < reach) & (behind >= 0 if causal else behind > -reach)
    keys, values = in_blocks(key, before, after), in_blocks(value, before, after)
    output = jax.nn.dot_product_attention(in_blocks(query, 0, 0), keys, values, mask=mask, scale=scale)
    output = output.reshape(rows, -1, *output.shape[2:])[:, :length]
    if max_length is None or max_length >= length:
        return output
    too_long = ((ids[:, max_length:] == ids[:, :-max_length]) & (ids[:, max_length:] != 0)).any(axis=1)
    return jnp.where(too_long[:, None, None, None], jnp.nan, output)
