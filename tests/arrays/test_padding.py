from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infeed.arrays.padding import CopyMap, Ragged, fill_value, mask, pad, pad_and_stack, pad_wider


@given(
    st.integers(1, 3).flatmap(lambda rank: st.lists(st.tuples(*[st.integers(0, 4)] * rank), min_size=1, max_size=12)),
    st.sampled_from(["int8", "int32", "float16", "float64", "complex64"]),
    st.sampled_from([0, -1, 7]),
)
def test_padding_equals_numpys(shapes, dtype, fill):
    arrays = [np.arange(np.prod(shape)).reshape(shape).astype(dtype) for shape in shapes]
    expected = np.stack([np.pad(a, [(0, 5 - size) for size in a.shape], constant_values=fill) for a in arrays])
    np.testing.assert_array_equal(pad_and_stack(Ragged.of(arrays), expected.shape[1:], fill), expected, strict=True)


# Around the sizes at which the kernel changes its way of copying, in cells of one byte or of several.
_SIZES = st.sampled_from([0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 511, 512, 2047, 2048, 2049, 9000])


@given(st.lists(st.tuples(_SIZES, _SIZES), min_size=1, max_size=40), _SIZES, st.sampled_from(["u1", "i4", "S3", "U20"]))
def test_runs_and_gaps_of_any_size_are_exact_and_nothing_beyond_is_touched(runs, tail, dtype):
    gaps, sizes = np.array(runs).T
    arrays = [((np.arange(size) + i) % 199).astype(dtype) for i, size in enumerate(sizes)]
    fill = np.array(201).astype(dtype)[()]
    parts = [part for gap, array in zip(gaps, arrays, strict=True) for part in (np.full(gap, fill, dtype), array)]
    expected, memory = np.concatenate([*parts, np.full(tail, fill, dtype)]), []

    def fenced(shape, dtype):
        memory.append(np.zeros(shape[0] + 256, dtype))
        return memory[0][128:-128]

    places = CopyMap(len(expected), np.cumsum(gaps + sizes) - sizes, None, sizes[:, None])
    with mock.patch("infeed.arrays.padding.empty", fenced):
        np.testing.assert_array_equal(pad(Ragged.of(arrays), places, fill), expected, strict=True)
    assert not any(memory[0][:128].tobytes() + memory[0][-128:].tobytes())


@given(st.lists(st.tuples(_SIZES, _SIZES), max_size=40), _SIZES)
def test_a_mask_is_true_on_its_runs_alone(runs, tail):
    gaps, sizes = np.array(runs, int).reshape(-1, 2).T
    expected = np.repeat([False, True] * len(runs) + [False], [*np.ravel(runs).astype(int), tail])
    np.testing.assert_array_equal(mask(len(expected), np.cumsum(gaps + sizes) - sizes, sizes), expected, strict=True)


@pytest.mark.parametrize(
    ("targets", "counts"), [([0, 1], [2, 2]), ([0, 3], [2, 2]), ([-1], [1]), ([2], [-1]), ([99], [0])]
)
def test_a_mask_refuses_runs_that_overlap_or_lie_outside(targets, counts):
    with pytest.raises(IndexError):
        mask(4, np.array(targets), np.array(counts))


def test_a_long_gap_gets_the_whole_pattern():
    assert pad_and_stack(Ragged.of([np.arange(2)]), [5000], -100).tolist() == [[0, 1] + [-100] * 4998]


@pytest.mark.parametrize(
    ("origins", "extents"), [([0, 1], [2, 2]), ([0, 3], [2, 2]), ([0, 2], [2, 3]), ([-1, 2], [1, 1])]
)
def test_the_kernel_never_reads_or_writes_outside_its_arrays(origins, extents):
    extents = np.array(extents)[:, None]
    with pytest.raises(IndexError):
        pad(Ragged.of([np.ones(2), np.ones(2)]), CopyMap(4, np.array(origins), extents, extents))


@pytest.mark.parametrize(("value", "dtype"), [(-100, "uint8"), (0.5, "int32"), (2**40, "int32"), (1e9, "float16")])
def test_a_padding_value_that_would_change_is_refused(value, dtype):
    with pytest.raises(ValueError, match="cannot be stored"):
        fill_value(value, np.dtype(dtype))


@given(st.lists(st.tuples(_SIZES, _SIZES), min_size=1, max_size=40), _SIZES)
def test_int32_is_widened_exactly(runs, tail):
    gaps, sizes = np.array(runs).T
    arrays = [(np.arange(size) * 1_000_003 - 2**31 + i).astype(np.int32) for i, size in enumerate(sizes)]
    places = CopyMap(int((gaps + sizes).sum()) + tail, np.cumsum(gaps + sizes) - sizes, None, sizes[:, None])
    expected = np.full(places.cells, 2**40)
    for start, array in zip(places.origins, arrays, strict=True):
        expected[start : start + len(array)] = array
    np.testing.assert_array_equal(pad_wider(Ragged.of(arrays), places, 2**40), expected, strict=True)


@pytest.mark.parametrize("origins", [[0, 1], [0, 3], [-1, 2]])
def test_widened_runs_may_not_overlap_or_overflow(origins):
    ragged = Ragged.of([np.ones(2, np.int32)] * 2)
    with pytest.raises(IndexError, match="overlap, or reach beyond"):
        pad_wider(ragged, CopyMap(4, np.array(origins), None, ragged.sizes), 0)
