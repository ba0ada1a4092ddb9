"""Samplers and batches for PyTorch's DataLoader."""

from infeed.integrations.torch.batch_cache import get_batches
from infeed.integrations.torch.bucket_sampler import BucketSampler
from infeed.integrations.torch.token_batches import PadBatch, produce_batches
from infeed.integrations.torch.token_dataset import TokenDataset

__all__ = ["BucketSampler", "PadBatch", "TokenDataset", "get_batches", "produce_batches"]
