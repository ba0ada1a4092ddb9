"""Sizes and examples for the tests, and ways to read batches back."""

import struct

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

import infeed

ARROW_SORTS_KEYS = pa.array([{"b": 1, "a": 1}]).type.names == ["a", "b"]  # as pyarrow 21 does


def heavy_tailed(count, seed=0, most=200):
    return np.minimum(np.random.default_rng(seed).lognormal(2.5, 1, count).astype(int), most)


def examples(sizes):
    """Token j of example i is 1000 * i + j + 1, so every cell tells where it came from."""
    return [{"input_ids": 1000 * i + 1 + np.arange(size), "label": i} for i, size in enumerate(sizes)]


def policies(length=200, **options):
    return [
        infeed.Fixed(4, max_length=length, **options),
        infeed.Dynamic(2 * length, max_length=length, **options),
        infeed.Buckets(2 * length, shapes=4, max_length=length, **options),
        infeed.Pack(length, rows=2, **options),
    ]


def name_of(value):
    return type(value).__name__ if hasattr(value, "oversize") else None


def size_lists(most=60):
    """Zeros, one example, few, all equal, and heavy tails."""
    return st.one_of(
        st.lists(st.integers(0, most), min_size=1, max_size=80),
        st.lists(st.sampled_from([0, 0, 0, 1, most]), min_size=1, max_size=30),
        st.builds(lambda size, count: [size] * count, st.integers(0, most), st.integers(1, 100)),
        st.builds(
            lambda count, seed: heavy_tailed(count, seed, most).tolist(), st.integers(1, 300), st.integers(0, 99)
        ),
    )


def planned_ids(plan):
    return [i for step in plan for shard in step for i in shard.ids.ravel().tolist() if i >= 0]


def tokens_of(items):
    return [token for item in items for token in np.asarray(item["input_ids"]).ravel().tolist() if token]


def all_tokens(data):
    return sorted(token for example in data for token in example["input_ids"].tolist())


def assert_same_items(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert list(one) == list(other)
        for key in one:
            np.testing.assert_array_equal(one[key], other[key], strict=True)


class OnDemand:
    """A dataset that can only be indexed, so infeed reads its examples one by one."""

    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


def megatron(sequences, dtype="<u2", code=8):
    """The content of the `.idx` file."""
    lengths = np.array([len(ids) for ids in sequences], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    return header + lengths.tobytes() + pointers.tobytes() + np.arange(len(lengths) + 1, dtype="<i8").tobytes()
