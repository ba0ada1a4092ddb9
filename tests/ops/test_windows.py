"""Window batching, unbatch and Sparse."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from infeed import ops
from infeed.ops import Sparse

DTYPES = st.sampled_from(["i4", "f4", "?", "U2"])


def lists(sparse):
    assert sparse.indices.dtype == sparse.dense_shape.dtype == np.int64
    return tuple(part.tolist() for part in sparse)


def sparse_of(array):
    listed = np.asarray(array != np.zeros((), array.dtype))
    return Sparse(np.argwhere(listed), array[listed], array.shape)


@st.composite
def windows(draw, equal=False):
    rank, dtype = draw(st.integers(0, 3)), draw(DTYPES)
    shapes = arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
    return draw(st.lists(arrays.arrays(dtype, draw(shapes) if equal else shapes), min_size=1, max_size=5))


@given(windows(equal=True))
def test_unbatch_inverts_batch_window_dense_and_sparse(window):
    dense, sparse = ops.batch_window(iter(window)), ops.batch_window(map(sparse_of, window))
    np.testing.assert_array_equal(dense, np.stack(window), strict=True)
    np.testing.assert_array_equal(sparse.to_dense(), dense, strict=True)
    for (row, sparse_row), element in zip(ops.unbatch()([(dense, sparse)]), window, strict=True):
        np.testing.assert_array_equal(row, element)
        np.testing.assert_array_equal(sparse_row.to_dense(), element, strict=True)


@given(windows())
def test_padded_dense_and_sparse_batches_hold_the_same_cells(window):
    shape = [None, 4, -1][: window[0].ndim]
    dense = ops.padded_batch_window(iter(window), shape)
    np.testing.assert_array_equal(ops.padded_batch_window(map(sparse_of, window), shape).to_dense(), dense)
    (every,) = ops.dense_to_sparse_batch(5, shape)(window)
    np.testing.assert_array_equal(every.to_dense(), dense, strict=True)
    assert every.indices.tolist() == [[i, *at] for i, array in enumerate(window) for at in np.ndindex(array.shape)]


def test_padding_takes_the_fill():
    assert ops.padded_batch_window([[1], [2, 3]], [-1], 9).tolist() == [[1, 9], [2, 3]]


@pytest.mark.parametrize(
    ("element", "fill", "expected"),
    [
        ([True], None, [True, False]),
        (["a"], None, ["a", ""]),
        (["a"], "<pad>", ["a", "<pad>"]),
        ([b"a"], "<pad>", [b"a", b"<pad>"]),
        (np.array([b"a"], object), None, [b"a", b""]),
        (np.array(["a"], getattr(np.dtypes, "StringDType", str)), None, ["a", ""]),  # new in NumPy 2
        (np.array([{1}], object), {2}, [{1}, {2}]),
        (torch.ones(1, requires_grad=True), -np.inf, [1, -np.inf]),
    ],
)
def test_every_kind_of_value_can_be_padded(element, fill, expected):
    assert ops.padded_batch_window([element], [2], fill).tolist() == [expected]


def test_dense_to_sparse_lists_zeros_and_keeps_the_short_last_batch():
    batches = list(ops.dense_to_sparse_batch(2, [None])([[7, 0], [], [5]]))
    assert list(map(lists, batches)) == [([[0, 0], [0, 1]], [7, 0], [2, 2]), ([[0, 0]], [5], [1, 1])]
    assert batches[0].values.dtype == np.int64


def to_sparse(size, shape, rows):
    return list(ops.dense_to_sparse_batch(size, shape)(rows))


def unbatched(element):
    return list(ops.unbatch()([element]))


ONE = Sparse([[0]], [1], [2])


@pytest.mark.parametrize(
    ("call", "arguments", "error", "message"),
    [
        (ops.batch_window, ([],), ValueError, "empty"),
        (ops.batch_window, ([[1], [1, 2]],), ValueError, "element 1 has"),
        (ops.batch_window, ([ONE, Sparse([[0]], [1], [3])],), ValueError, "element 1 has"),
        (ops.batch_window, ([(1, 2)],), TypeError, "is a tuple"),
        (ops.batch_window, ([{"x": 1}],), TypeError, "is a dict"),
        (ops.batch_window, ([scipy.sparse.eye_array(2)],), TypeError, "wrap sparse ones"),
        (ops.batch_window, ([[1, 2], ONE],), TypeError, "Kinds differ"),
        (ops.batch_window, ([ONE, Sparse([[2]], [1], [2])],), ValueError, "element 1 does not lie within"),
        (ops.batch_window, ([Sparse([[0]], [1, 2], [2])],), ValueError, "Malformed"),
        (ops.batch_window, ([Sparse([[0.5]], [1], [2])],), ValueError, "Malformed"),
        (ops.padded_batch_window, ([], [1]), ValueError, "empty"),
        (ops.padded_batch_window, ([[1]], [1, 1]), ValueError, "rank 2"),
        (ops.padded_batch_window, ([[1], [1, 2]], [1]), ValueError, "too small for element 1"),
        (ops.padded_batch_window, ([ONE], [1]), ValueError, "too small for element 0"),
        (ops.padded_batch_window, ([ONE], [3], 0), ValueError, "padding_value"),
        (ops.padded_batch_window, ([[1]], [1], 0.5), ValueError, "cannot be stored"),
        (ops.padded_batch_window, ([np.array([{1}], object)], [2]), TypeError, "no default padding"),
        (ops.padded_batch_window, ([np.zeros(1, "i4,i4")], [2]), TypeError, "no default padding"),
        (ops.dense_to_sparse_batch, (0, [1]), ValueError, "batch_size"),
        (ops.dense_to_sparse_batch, (1, [-2]), ValueError, "row_shape"),
        (to_sparse, (1, [1, 1], [[1]]), ValueError, "rank 2"),
        (to_sparse, (2, [1], [[1], [1], [1, 2]]), ValueError, "too small for example 2"),
        (to_sparse, (1, [2], [(1, 2)]), TypeError, "is a tuple"),
        (to_sparse, (1, [2], [ONE]), TypeError, "Sparse already"),
        (unbatched, ({"x": np.ones(2), "y": 1},), ValueError, r"\['y'\], which is a scalar"),
        (unbatched, ((np.ones(3), ONE),), ValueError, "has 2 rows"),
        (unbatched, (None,), ValueError, "no array"),
    ],
)
def test_bad_input_is_refused_and_named(call, arguments, error, message):
    with pytest.raises(error, match=message):
        call(*arguments)


def test_unbatch_takes_unsorted_cells_empty_rows_and_plain_lists():
    rows = unbatched({"s": Sparse([[2, 1], [0, 1], [2, 0]], [5, 6, 7], [3, 2]), "n": [1, 2, 3], "no": None})
    assert [lists(row["s"]) for row in rows] == [([[1]], [6], [2]), ([], [], [2]), ([[1], [0]], [5, 7], [2])]
    assert [(row["n"], row["no"]) for row in rows] == [(1, None), (2, None), (3, None)]
    assert unbatched(np.zeros((0, 2))) == unbatched([]) == []


def test_a_window_is_stacked_in_one_allocation():
    window = [np.ones(4096)] * 200
    tracemalloc.start()
    batch = ops.batch_window(iter(window))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * batch.nbytes


@pytest.mark.parametrize("shape", [(6,), (2, 3), (1, 2, 3)])
def test_sparse_values_convert_both_ways_at_any_rank(shape):
    dense = np.array([0, 2, 0, 0, 5, 6], np.float32).reshape(shape)
    sparse = ops.Sparse(*map(np.asarray, sparse_of(dense)))
    for found in (sparse.to_scipy().toarray(), sparse.to_torch().to_dense(), sparse.to_jax().todense()):
        np.testing.assert_array_equal(np.asarray(found), dense, strict=True)
    assert lists(Sparse.from_scipy(sparse.to_scipy())) == lists(sparse)
    assert lists(Sparse.from_torch(sparse.to_torch())) == lists(sparse)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_other_layouts_and_repeated_cells_keep_their_values():
    dense = torch.tensor([[0, 0], [3, 4]])
    for sparse in (
        Sparse.from_scipy(scipy.sparse.csc_matrix(dense.numpy())),
        Sparse.from_torch(dense.to_sparse_csr()),
        Sparse.from_torch(dense.to_sparse(1)),
        Sparse([[1, 1], [1, 0], [1, 1]], [1, 3, 3], [2, 2]),
    ):
        assert sparse.to_dense().tolist() == sparse.to_torch().to_dense().tolist() == dense.tolist()
    with pytest.raises(TypeError, match="no sparse arrays of <U1"):
        Sparse([[0]], ["a"], [1]).to_torch()
