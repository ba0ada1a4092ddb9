"""batch, batch_bucketed, pad_example and pad_and_batch_with_rng."""

import dataclasses
import itertools
import math
import pickle
import subprocess
import sys
from collections import UserDict, namedtuple

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infeed import ops
from infeed.ops import BatchRemainderBehavior as Remainder
from infeed.ops import Record

WORDS = st.integers(0, 2**32 - 1)


@dataclasses.dataclass(frozen=True, slots=True)
class Graph:
    nodes: np.ndarray
    edges: np.ndarray
    label: object = None

    def __post_init__(self):
        assert self.nodes.ndim == 1


@dataclasses.dataclass
class Sizes:
    nodes: int
    edges: int


def graph(nodes, edges):
    return Graph(np.arange(1, nodes + 1, dtype=np.int16), np.ones((edges, 2), np.float32), 7)


def test_buckets_come_as_they_fill_and_leftovers_in_dict_order():
    source = zip(itertools.cycle("abc"), ((i,) for i in range(1, 13)))
    batches = ops.batch_bucketed(source, {"a": (2,), "b": (3,), "c": (5,)}, Remainder.PAD_ZERO)
    assert [(key, values.tolist()) for key, (values,) in batches] == [
        ("a", [1, 4]),
        ("b", [2, 5, 8]),
        ("a", [7, 10]),
        ("b", [11, 0, 0]),
        ("c", [3, 6, 9, 12, 0]),
    ]


def test_batches_keep_structure_and_dtypes_and_fill_row_major():
    examples = [{"g": graph(3, 2), "rest": [np.uint8(i), None, (str(i), True)]} for i in range(1, 6)]
    (batch,) = ops.batch(examples, (2, 3), Remainder.PAD_ZERO)
    assert list(batch) == ["g", "rest"]
    assert (batch["g"].nodes.shape, batch["g"].nodes.dtype) == ((2, 3, 3), np.int16)
    assert batch["g"].edges[1, 2].tolist() == [[0, 0], [0, 0]]
    number, nothing, (text, flag) = batch["rest"]
    assert (number.tolist(), number.dtype, nothing) == ([[1, 2, 3], [4, 5, 0]], np.uint8, None)
    assert (text[1].tolist(), flag[1].tolist()) == (["4", "5", ""], [True, True, False])


def test_any_mapping_is_structure_whatever_its_key_order():
    (batch,) = ops.batch([UserDict(a=1, b=2), UserDict(b=4, a=3)], [2])
    assert {key: value.tolist() for key, value in batch.items()} == {"a": [1, 3], "b": [2, 4]}


def test_no_more_is_read_than_a_batch_needs():
    source = itertools.count()
    assert next(ops.batch(source, [3])).tolist() == [0, 1, 2]
    assert next(source) == 3


def test_leftovers_are_reported_with_their_own_buckets_size():
    source, dims = [("a", 1)], {"a": (2,), "b": (50,)}
    with pytest.raises(ValueError, match=r"bucket 'a' .* size 2: 1 left"):
        list(ops.batch_bucketed(source, dims))
    with pytest.warns(UserWarning, match=r"bucket 'a' .* size 2: 1 left"):
        assert list(ops.batch_bucketed(source, dims, Remainder.DROP)) == []


@pytest.mark.parametrize("dims", [(2, 1), [2, 1], np.array([2, 1]), range(2, 0, -1)])
def test_dims_are_any_sequence(dims):
    assert next(ops.batch(range(2), dims)).tolist() == [[0], [1]]


@pytest.mark.parametrize("dims", [(0,), (2, -1)])
def test_dims_below_one_are_refused_before_reading(dims):
    with pytest.raises(ValueError, match="at least 1"):
        ops.batch([], dims)


def test_an_unknown_key_is_a_key_error():
    with pytest.raises(KeyError, match="Example 1 has the key 'z'"):
        list(ops.batch_bucketed([("a", 1), ("z", 2)], {"a": [1]}))


@pytest.mark.parametrize(
    "odd", [{"y": np.zeros(2)}, {"x": None}, {"x": np.zeros(3)}, {"x": 0.0}, {"x": ops.Sparse([], [], [2])}]
)
def test_an_example_of_another_structure_or_shape_is_named(odd):
    with pytest.raises(ValueError, match="example 3"):
        list(ops.batch([{"x": np.zeros(2)}] * 3 + [odd], [2]))


@pytest.mark.parametrize("values", [[1, "a"], [np.uint64(2**63 + 1), np.int64(-1)]])
def test_values_that_no_dtype_holds_are_refused(values):
    with pytest.raises(TypeError, match="No dtype holds"):
        list(ops.batch(values, [2]))


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3))
def test_unbatch_inverts_batch(dims, count):
    ids = range(count * math.prod(dims))
    rows = ops.batch(({"x": [np.full(2, i)], "s": ops.Sparse([[i % 3]], [i], [3])} for i in ids), dims)
    for _ in dims:
        rows = ops.unbatch()(rows)
    found = [(row["x"][0].tolist(), [part.tolist() for part in row["s"]]) for row in rows]
    assert found == [([i, i], [[[i % 3]], [i], [3]]) for i in ids]


@pytest.mark.parametrize(
    "config", [{"nodes": 4, "edges": [3, None]}, Sizes(4, 3), namedtuple("Sizes", "edges nodes")((3, 2), 4)]
)
def test_pad_example_grows_the_leaves_that_the_config_names(config):
    padded = ops.pad_example(graph(2, 1), config)
    assert (padded.nodes.tolist(), padded.nodes.dtype) == ([1, 2, 0, 0], np.int16)
    assert (padded.edges.tolist(), padded.label) == ([[1, 1], [0, 0], [0, 0]], 7)


def test_one_size_pads_every_array_and_tuples_go_by_position():
    example = ([1, 2], {"words": np.array(["a"]), "name": "x"}, np.ones((1, 1)))
    ids, rest, image = ops.pad_example(example, 3)
    assert (ids.tolist(), rest["words"].tolist(), rest["name"]) == ([1, 2, 0], ["a", "", ""], "x")
    assert image.shape == (3, 1)
    ids, rest, image = ops.pad_example(example, (2, None, (-1, 2)))
    assert (ids.tolist(), rest, image.tolist()) == ([1, 2], example[1], [[1, 0]])


def test_a_sparse_leaf_only_gets_a_larger_shape():
    assert ops.pad_example(ops.Sparse([[1]], [5], [2]), 4).to_dense().tolist() == [0, 5, 0, 0]


def test_too_large_an_example_is_an_error_or_none():
    with pytest.raises(ValueError, match=r"\['edges'\] has the shape \[4, 2\]"):
        ops.pad_example(graph(2, 4), Sizes(4, 3))
    assert ops.pad_example(graph(2, 4), Sizes(4, 3), allow_failure=True) is None


@pytest.mark.parametrize("config", [{"nodez": 4}, {"nodes": [4, 4]}, [4, 4, 4], {"nodes": -2}])
def test_a_wrong_config_is_an_error_even_when_failure_is_allowed(config):
    with pytest.raises(ValueError, match="config"):
        ops.pad_example(graph(2, 1), config, allow_failure=True)


def test_fold_in_gives_the_known_answer_for_every_kind_of_key():
    for key in [(0, 42), jax.random.PRNGKey(42), jax.random.key(42)]:
        assert ops.fold_in(key, 7).tolist() == [2547012911, 1371500959]


@given(WORDS, WORDS, WORDS)
def test_fold_in_equals_jax_bit_for_bit(first, second, data):
    key = np.array([first, second], np.uint32)
    np.testing.assert_array_equal(ops.fold_in(key, data), jax.random.fold_in(key, data), strict=True)


@pytest.mark.parametrize("key", [42, (1, 2, 3), (0.0, 1.0), (-1, 0), (0, 2**32)])
def test_a_key_that_is_no_uint32_pair_is_refused(key):
    with pytest.raises(ValueError, match="two uint32"):
        ops.pad_and_batch_with_rng([], 1, [(4, 1)], key)


@pytest.mark.parametrize("configs", [[(2, 2), (5, 1)], [(5, 3)]])
def test_records_take_the_first_fit_and_a_key_from_their_position(configs, caplog):
    lengths = [2, 9, 4, 0, 1, 5, 3]  # Bare arrays, empty or all zero: none has a truth value to test.
    records = [Record(3, 100 + n, np.zeros(length, np.int32)) for n, length in enumerate(lengths)]
    seen = {}
    for batch in ops.pad_and_batch_with_rng(records, 2, configs, (0, 42)):
        padded, keys = batch.example
        assert padded.shape == (2, dict(configs)[batch.static_metadata], batch.static_metadata)
        assert batch.epoch.tolist() == (3 * batch.mask).tolist()
        assert not keys[~batch.mask].any()
        for id_, key in zip(batch.example_id[batch.mask], keys[batch.mask], strict=True):
            seen[id_ - 100] = (batch.static_metadata, key.tolist())
    assert seen == {
        n: (next(size for size, _ in configs if size >= length), ops.fold_in((0, 42), n).tolist())
        for n, length in enumerate(lengths)
        if length <= 5
    }
    assert ["example 101" in record.getMessage() for record in caplog.records] == [True]


def test_a_batch_feeds_pmap_as_it_is():
    records = [(0, i, {"x": np.ones(i % 4, np.float32)}, i != 5) for i in range(11)]
    (batch,) = ops.pad_and_batch_with_rng(records, 8, [({"x": 3}, 2)], jax.random.key(0))

    def step(record):
        example, keys = record.example
        assert record.static_metadata == {"x": 3}
        return (example["x"].sum(axis=1) * record.mask).sum(), jax.vmap(jax.random.uniform)(keys)

    totals, draws = jax.pmap(step)(pickle.loads(pickle.dumps(batch)))
    assert totals.sum() == sum(i % 4 for i in range(11) if i != 5)
    assert np.asarray(draws)[1, 1] == jax.random.uniform(jax.random.fold_in(jax.random.key(0), 3))


def test_the_toolkit_works_without_importing_a_framework():
    script = """
import sys, numba, numpy as np
numba.njit(lambda: 0)()  # Some releases of Numba import SciPy themselves.
before = set(sys.modules)
from infeed import ops
next(ops.pad_and_batch_with_rng([ops.Record(0, 0, np.ones(2))], 1, [(4, 1)], (0, 1)))
queue = ops.InfeedQueue(1)
queue.generate_enqueue_ops([[np.ones(2)]])[0]()
queue.generate_dequeue_op()()
print(sorted({"jax", "torch", "scipy.sparse", "tensorflow"} & (sys.modules.keys() - before)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
