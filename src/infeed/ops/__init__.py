"""Batching for plain iterators, under the names that gfsa, Trax and TensorFlow gave it."""

from infeed.arrays.sparse import Sparse
from infeed.ops.inputs import Inputs, batch_fn, batcher
from infeed.ops.keyed import BatchRemainderBehavior, batch, batch_bucketed
from infeed.ops.nested import pad_example
from infeed.ops.queue import InfeedQueue
from infeed.ops.records import Record, fold_in, pad_and_batch_with_rng
from infeed.ops.sharding import ShardingPolicy
from infeed.ops.streams import add_loss_weights, batch_data, bucket_by_length, pad_to_max_dims, shuffle_data
from infeed.ops.tasks import (
    addition_inputs,
    lower_endian_to_number,
    number_to_lower_endian,
    random_inputs,
    random_number_lower_endian,
    sequence_copy_inputs,
)
from infeed.ops.windows import batch_window, dense_to_sparse_batch, padded_batch_window, unbatch
from infeed.parallel.threads import Closed

__all__ = [
    "BatchRemainderBehavior",
    "Closed",
    "InfeedQueue",
    "Inputs",
    "Record",
    "ShardingPolicy",
    "Sparse",
    "add_loss_weights",
    "addition_inputs",
    "batch",
    "batch_bucketed",
    "batch_data",
    "batch_fn",
    "batch_window",
    "batcher",
    "bucket_by_length",
    "dense_to_sparse_batch",
    "fold_in",
    "lower_endian_to_number",
    "number_to_lower_endian",
    "pad_and_batch_with_rng",
    "pad_example",
    "pad_to_max_dims",
    "padded_batch_window",
    "random_inputs",
    "random_number_lower_endian",
    "sequence_copy_inputs",
    "shuffle_data",
    "unbatch",
]
