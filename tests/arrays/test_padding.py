import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infeed.arrays.padding import Places, fill_value, pad, pad_and_stack
from infeed.arrays.ragged import Ragged


@given(
    st.integers(1, 3).flatmap(lambda rank: st.lists(st.tuples(*[st.integers(0, 4)] * rank), min_size=1, max_size=12)),
    st.sampled_from(["int8", "int32", "float16", "float64", "complex64"]),
    st.sampled_from([0, -1, 7]),
)
def test_padding_equals_numpys(shapes, dtype, fill):
    arrays = [np.arange(np.prod(shape)).reshape(shape).astype(dtype) for shape in shapes]
    expected = np.stack([np.pad(a, [(0, 5 - size) for size in a.shape], constant_values=fill) for a in arrays])
    np.testing.assert_array_equal(pad_and_stack(Ragged.of(arrays), expected.shape[1:], fill), expected, strict=True)


def test_a_long_gap_gets_the_whole_pattern():
    assert pad_and_stack(Ragged.of([np.arange(2)]), [5000], -100).tolist() == [[0, 1] + [-100] * 4998]


@pytest.mark.parametrize(
    ("origins", "extents"), [([0, 1], [2, 2]), ([0, 3], [2, 2]), ([0, 2], [2, 3]), ([-1, 2], [1, 1])]
)
def test_the_kernel_never_reads_or_writes_outside_its_arrays(origins, extents):
    extents = np.array(extents)[:, None]
    with pytest.raises(IndexError):
        pad(Ragged.of([np.ones(2), np.ones(2)]), Places(4, np.array(origins), extents, extents))


@pytest.mark.parametrize(("value", "dtype"), [(-100, "uint8"), (0.5, "int32"), (2**40, "int32"), (1e9, "float16")])
def test_a_padding_value_that_would_change_is_refused(value, dtype):
    with pytest.raises(ValueError, match="cannot be stored"):
        fill_value(value, np.dtype(dtype))
