"""Batches a second, beside the peers and a memory copy. A round is a whole epoch, and ours includes its shuffle.

Peers that can take ready-made batches get those of our plan for nothing. The slowest run on a part of the data.
"""

import gzip
import json
import os

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", JAX_PLATFORMS="cpu")

import datasets
import grain
import jraph
import numpy as np
import pyarrow as pa
import tensorflow as tf
import torch
from common import compare_rates, data_folder, drain, lists_of, sizes_of, tiled, token_table
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening

import infeed

CELLS, EXAMPLES, PART, ROUNDS = 16_384, 200_000, 10_000, 9


def batches_of(sizes, policy):
    return [shard.ids[shard.ids >= 0].tolist() for (shard,) in infeed.plan(sizes, policy)]


def epochs_of(table, policy, **options):
    loader = infeed.Loader(table, policy, **options)
    return lambda: drain(loader)


def memory_copy(values):
    target = values.copy()
    return lambda: np.copyto(target, values)


def torch_loader(values, sizes, batches):
    def collate(rows):
        padded, lengths = pad_sequence(rows, batch_first=True), torch.tensor([row.shape[0] for row in rows])
        return padded, torch.arange(padded.shape[1]) < lengths[:, None]

    rows = torch.from_numpy(values.copy()).split(sizes.tolist())
    loader = torch.utils.data.DataLoader(rows, batch_sampler=batches, collate_fn=collate)
    return lambda: drain(loader)


def tf_buckets(values, sizes, shapes):
    rows = tf.data.Dataset.from_tensor_slices(tf.RaggedTensor.from_row_lengths(values, sizes)).map(lambda x: x).cache()
    counts, lengths = map(list, zip(*shapes, strict=True))
    data = rows.shuffle(PART).bucket_by_sequence_length(tf.size, [n + 1 for n in lengths], [*counts, 1])
    data = data.map(lambda ids: (ids, ids != 0)).prefetch(tf.data.AUTOTUNE)
    return lambda: drain(data)


def tf_gather(values, sizes, batches):
    rows = tf.RaggedTensor.from_row_lengths(values, sizes.astype(np.int64))

    def collate(ids):
        chosen = tf.gather(rows, ids)
        return chosen.to_tensor(), tf.sequence_mask(chosen.row_lengths())

    ids = tf.RaggedTensor.from_row_lengths(np.concatenate(batches), list(map(len, batches)))
    data = tf.data.Dataset.from_tensor_slices(ids).map(collate, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return lambda: drain(data)


def grain_packing(values, sizes):
    rows = [{"input_ids": row} for row in np.split(values, np.cumsum(sizes)[:-1])]
    data = grain.MapDataset.source(rows).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
    data = grain.experimental.FirstFitPackIterDataset(data, length_struct={"input_ids": 4096}, num_packing_bins=128)
    return lambda: drain(data.batch(4))


def flattening(table, batches):
    collate = DataCollatorWithFlattening()
    loader = torch.utils.data.DataLoader(datasets.Dataset(table), batch_sampler=batches, collate_fn=collate)
    return lambda: drain(loader)


def text(name):
    sizes = np.minimum(tiled(sizes_of(name), EXAMPLES), 4096)
    table, policy, part = token_table(sizes), infeed.Buckets(CELLS), sizes[:PART]
    values, batches = table["input_ids"].chunk(0).values.to_numpy(), batches_of(sizes, policy)
    tokens, some = sizes.sum() / 1e6, part.sum() / 1e6
    jobs = {
        "infeed, Buckets": (tokens, epochs_of(table, policy)),
        'infeed, Buckets, to="torch"': (tokens, epochs_of(table, policy, to="torch")),
        "infeed, Dynamic": (tokens, epochs_of(table, infeed.Dynamic(CELLS))),
        "torch DataLoader, pad_sequence, ready-made batches": (tokens, torch_loader(values, sizes, batches)),
        "tf.data, ragged gather of ready-made batches": (tokens, tf_gather(values, sizes, batches)),
        "tf.data, bucket_by_sequence_length, cached": (
            some,
            tf_buckets(values[: part.sum()], part, infeed.plan(sizes, policy).shapes),
        ),
        "memory copy": (tokens, memory_copy(values)),
    }
    compare_rates(f"Padded ids and mask, {name}: million real tokens a second", jobs, ROUNDS)
    policy = infeed.Pack(4096, rows=4)
    jobs = {
        "infeed, Pack with CausalLM": (tokens, epochs_of(table, policy, collate=infeed.CausalLM(), to="torch")),
        "infeed, Pack with Arrays": (tokens, epochs_of(table, policy)),
        "Grain, first fit": (some, grain_packing(values[: part.sum()], part)),
        "datasets, DataCollatorWithFlattening": (some, flattening(table[:PART], batches_of(part, policy))),
    }
    compare_rates(f"Packed, {name}: million real tokens a second", jobs, ROUNDS)


def speech():
    sizes = sizes_of("ljspeech:0")[:6000]
    values = np.random.default_rng(0).random((sizes.sum(), 80), np.float32)
    table = pa.table({"audio": lists_of(sizes, pa.FixedSizeListArray.from_arrays(values.ravel(), 80))})
    policy, gigabytes = infeed.Buckets(CELLS), values.nbytes / 1e9
    jobs = {
        "infeed, Buckets": (gigabytes, epochs_of(table, policy)),
        "torch DataLoader, pad_sequence, ready-made batches": (
            gigabytes,
            torch_loader(values, sizes, batches_of(sizes, policy)),
        ),
        "memory copy": (gigabytes, memory_copy(values)),
    }
    compare_rates("Float32 [frames, 80], ljspeech sizes: real gigabytes a second", jobs, ROUNDS)


def graphs():
    with gzip.open(data_folder() / "hiv.jsonl.gz", "rt") as lines:
        records = list(map(json.loads, lines))
    tuples = []
    for record in records[:PART]:
        senders, receivers = np.array(record["edges"], np.int32).reshape(-1, 2).T.copy()
        counts = np.array([record["num_nodes"]]), np.array([len(senders)])
        tuples.append(
            jraph.GraphsTuple(
                np.array(record["node_labels"]), None, receivers, senders, np.array([record["label"]]), *counts
            )
        )
    policy = infeed.Pack((1024, 1104), max_segments=128)
    jobs = {
        "infeed, Pack with Graphs": (
            len(records) / 1e3,
            epochs_of(pa.Table.from_pylist(records), policy, collate=infeed.Graphs()),
        ),
        "jraph.dynamically_batch": (PART / 1e3, lambda: drain(jraph.dynamically_batch(iter(tuples), 1024, 1104, 128))),
    }
    compare_rates("Graph batches, hiv: thousand graphs a second", jobs, ROUNDS)


def main():
    text("kyoto:1")
    text("medquad:sum")
    speech()
    graphs()


if __name__ == "__main__":
    main()
