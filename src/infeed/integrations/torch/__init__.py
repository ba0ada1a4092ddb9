"""Samplers and batches for PyTorch's DataLoader, and attention for packed rows."""

from infeed.integrations.torch.attention.function import segment_attention
from infeed.integrations.torch.batch_cache import get_batches
from infeed.integrations.torch.batch_sampler import BatchSampler
from infeed.integrations.torch.bucket_sampler import BucketSampler
from infeed.integrations.torch.masks import flex_mask
from infeed.integrations.torch.preferences import answer_logps
from infeed.integrations.torch.token_batches import PadBatch, produce_batches
from infeed.integrations.torch.token_dataset import TokenDataset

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
