"""The private names of torch, from 2.11 and tested up to 2.13: the halves of its fused attention kernels.

Each forward half gives the output, and the logarithm of each softmax's sum. With those, the backward half needs nothing
that autograd would have kept. Older versions do without them.
"""

from typing import Any

import torch

# Before that, the kernel for CPUs might read past the end of keys that have fewer heads than the queries.
HAS_CPU_ATTENTION = torch.__version__ >= "2.11"
# Before that, ROCm lays out the sums of `varlen_attn` in another way.
HAS_VARLEN_SUMS = not torch.version.hip or torch.__version__ >= "2.13"


def cpu_attention(tensors: list[Any], mask: Any, causal: bool, scale: float) -> Any:
    """Of query, key and value. The mask is added to the logits."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *tensors, 0.0, causal, attn_mask=mask, scale=scale
    )


def cpu_attention_backward(tensors: list[Any], mask: Any, causal: bool, scale: float) -> Any:
    """Of the output's gradient, query, key, value, and the two results of the forward half."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *tensors, 0.0, causal, attn_mask=mask, scale=scale
    )


def varlen_attention_backward(tensors: list[Any], where: tuple[Any, ...], window: tuple[int, int], scale: float) -> Any:
    """The same for `varlen_attn`, which was given these bounds and longest lengths."""
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=tensors[0].device)
    return torch.ops.torch_attn._varlen_attn_backward(
        *tensors, *where, window == (-1, 0), no_dropout, scale, list(window)
    )
