"""Samplers and batches for PyTorch's DataLoader, and attention for packed rows."""

from infeed.integrations.torch.batch_cache import get_batches
from infeed.integrations.torch.batch_sampler import BatchSampler
from infeed.integrations.torch.functional import answer_logps, flex_mask, segment_attention
from infeed.integrations.torch.token_pairs import BucketSampler, PadBatch, TokenDataset, produce_batches

__all__ = [
    "BatchSampler",
    "BucketSampler",
    "PadBatch",
    "TokenDataset",
    "answer_logps",
    "flex_mask",
    "get_batches",
    "produce_batches",
    "segment_attention",
]
