"""Trax's stream stages, Inputs and the synthetic tasks."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from infeed import ops


def pairs(*lengths):
    return [(np.full(length, i + 1), np.full(length, i + 1)) for i, length in enumerate(lengths)]


def shapes(batches):
    return [batch[0].shape for batch in batches]


@pytest.mark.parametrize(
    ("given_shapes", "boundary", "strict", "expected"),
    [
        ([(2, 10), (3, 9)], None, False, (2, 3, 10)),
        ([(8, 10), (8, 9)], 12, False, (2, 8, 12)),
        ([(2, 10), (3, 9)], 12, False, (2, 4, 12)),
        ([(6, 15, 1), (5, 9, 0)], 12, False, (2, 12, 15, 1)),
        ([(2, 10, 3), (3, 9, 3)], [4, None, 0], False, (2, 4, 10, 3)),
        ([(2, 10), (3, 9)], (3, 4), False, (2, 3, 12)),
        ([(5, 10), (5, 9)], 4, True, (2, 8, 10)),
        ([(5,), (2,)], None, True, (2, 5)),
        ([(), ()], 4, True, (2,)),
    ],
)
def test_axes_are_padded_as_the_boundary_says(given_shapes, boundary, strict, expected):
    assert ops.pad_to_max_dims(map(np.ones, given_shapes), boundary, strict).shape == expected


@given(st.data(), st.integers(1, 4), st.sampled_from(["i1", "u8", "f2", "c8", "?", "U3", "S2"]))
def test_padding_equals_copying_into_zeros(data, rank, dtype):
    shape = arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
    tensors = data.draw(st.lists(arrays.arrays(dtype, shape), min_size=1, max_size=4))
    expected = np.zeros((len(tensors), *np.max([tensor.T.shape for tensor in tensors], axis=0)), dtype)
    for row, tensor in zip(expected, tensors, strict=True):
        row[tuple(map(slice, tensor.T.shape))] = tensor.T
    np.testing.assert_array_equal(ops.pad_to_max_dims([tensor.T for tensor in tensors]), expected, strict=True)


@pytest.mark.parametrize(
    ("tensors", "boundary", "message"),
    [
        ([], None, "no tensors"),
        ([[1], [[1]]], None, "tensor 1 has the shape"),
        ([[1], 1], None, "tensor 1 has the shape"),
        ([[1], [[1], [1, 2]]], None, "Cannot read tensor 1"),
        ([[1]], [2, 2], "1 axes"),
        ([[1]], -1, "at least 0"),
    ],
)
def test_what_cannot_be_padded_is_refused(tensors, boundary, message):
    with pytest.raises(ValueError, match=message):
        ops.pad_to_max_dims(tensors, boundary)


@pytest.mark.parametrize("dtype", [str, object])
def test_strings_are_padded_with_the_empty_string(dtype):
    padded = ops.pad_to_max_dims([np.array(["a"], dtype), np.array(["bcd", "e"], dtype), []])
    assert padded.tolist() == [["a", ""], ["bcd", "e"], ["", ""]]


def test_batch_data_pads_and_keeps_the_tail_unless_asked():
    examples = [([1], 5), ([2, 3], 6), ([], 7), ([4], 8), ([9], 9)]
    batches = list(ops.batch_data(examples, 2))
    assert [[field.tolist() for field in batch] for batch in batches] == [
        [[[1, 0], [2, 3]], [5, 6]],
        [[[0], [4]], [7, 8]],
        [[[9]], [9]],
    ]
    assert {(type(batch), batch[0].dtype.kind) for batch in batches} == {(tuple, "i")}
    assert len(list(ops.batch_data(examples, 2, drop_remainder=True))) == 2


def test_batch_data_refuses_what_would_lose_fields():
    with pytest.raises(ValueError, match="batch_size"):
        ops.batch_data([], 0)
    with pytest.raises(ValueError, match="example 1 has 1"):
        list(ops.batch_data([(1, 2), (3,)], 2))
    with pytest.raises(TypeError, match="example 0 is a dict"):
        list(ops.batch_data([{"x": 1}], 1))


def first_length(example):
    return len(example[0])


def test_buckets_pad_to_their_boundary_and_tails_follow_in_bucket_order():
    options = (pairs(12, 5, 3, 2, 4, 6, 1), first_length, (5, 9), (3, 4, 2))
    batches = list(ops.bucket_by_length(*options))
    assert [batch[0][:, 0].tolist() for batch in batches] == [[3, 4, 5], [7], [2, 6], [1]]
    assert shapes(batches) == [(3, 4), (1, 1), (2, 8), (1, 12)]
    assert shapes(ops.bucket_by_length(*options, strict_pad_on_len=True)) == [(3, 4), (1, 4), (2, 8), (1, 12)]
    assert shapes(ops.bucket_by_length(*options, drop_remainder=True)) == [(3, 4)]


@given(st.lists(st.integers(1, 12)), st.lists(st.integers(1, 12), max_size=4))
def test_each_example_comes_once_from_the_first_bucket_that_takes_it(lengths, boundaries):
    def bucket(i):
        return next((b for b, end in enumerate(boundaries) if lengths[i] < end), None)

    batches = ops.bucket_by_length(pairs(*lengths), first_length, boundaries, [3] * (len(boundaries) + 1))
    members = [(batch[0][:, 0] - 1).tolist() for batch in batches]
    assert sorted(itertools.chain(*members)) == list(range(len(lengths)))
    assert all(len(set(map(bucket, ids))) == 1 for ids in members)


def test_the_overflow_size_is_needed_only_when_reached():
    assert shapes(ops.bucket_by_length(pairs(2, 3), first_length, [4], [2])) == [(2, 3)]
    with pytest.raises(ValueError, match="Example 1 has the length 4"):
        list(ops.bucket_by_length(pairs(2, 4), first_length, [4], [2]))
    with pytest.raises(ValueError, match="2 boundaries and 1 batch_sizes"):
        ops.bucket_by_length([], first_length, [4, 8], [2])


def test_shuffling_is_a_seeded_permutation_within_the_buffers_reach():
    order = list(ops.shuffle_data(list(range(200)), 10, seed=1))
    assert sorted(order) == list(range(200)) != order
    assert all(value < place + 10 for place, value in enumerate(order))
    assert order == list(ops.shuffle_data(range(200), 10, seed=1))
    assert order != list(ops.shuffle_data(range(200), 10, seed=2))
    assert list(ops.shuffle_data(range(50), 50, None)) != list(ops.shuffle_data(range(50), 50, None))


def test_a_buffer_that_cannot_work_is_refused_or_warned_of():
    with pytest.raises(ValueError, match="queue_size"):
        ops.shuffle_data([], 0)
    with pytest.warns(UserWarning, match="does not shuffle"):
        assert list(ops.shuffle_data(range(5), 1)) == [0, 1, 2, 3, 4]
    with pytest.warns(UserWarning, match="20 items"):
        order = list(ops.shuffle_data(range(20), 100))
    assert sorted(order) == list(range(20)) != order


def test_loss_weights_are_float32_and_mask_only_the_id():
    targets, own = np.array([[3, 0, 1]]), np.array([[2, 2, 2]], np.float32)

    def weights(*example, **options):
        return next(ops.add_loss_weights([example], **options))[2]

    assert weights("x", targets).tolist() == [[1, 1, 1]]
    assert weights("x", targets, id_to_mask=0).tolist() == [[1, 0, 1]]
    assert weights("x", targets, own, id_to_mask=3).tolist() == [[0, 2, 2]]
    assert weights("x", targets).dtype == weights("x", targets, [[1, 1, 1]], id_to_mask=3).dtype == np.float32
    assert not np.shares_memory(weights("x", targets, own), own)
    assert own.tolist() == [[2, 2, 2]]
    with pytest.raises(ValueError, match="a weight for each target"):
        weights("x", targets, np.ones(3), id_to_mask=0)


def test_other_tuples_pass_through_unless_an_id_is_to_be_masked():
    assert list(ops.add_loss_weights([(1,), (1, 2, 3, 4)])) == [(1,), (1, 2, 3, 4)]
    with pytest.raises(ValueError, match="Batch 0 has 1 fields"):
        list(ops.add_loss_weights([(1,)], id_to_mask=0))


def full_shape(length, training, n_devices=1, **options):
    endless = itertools.cycle(pairs(length))
    return next(ops.batch_fn(endless, training, n_devices, True, strict_pad_on_len=True, **options))[0].shape


def test_evaluation_buckets_end_at_the_maximum_length():
    found = [full_shape(length, False, max_eval_length=100) for length in (8, 9, 17, 33, 65, 100, 101)]
    assert found == [(128, 8), (64, 16), (32, 32), (16, 64), (8, 100), (8, 100), (1, 101)]
    assert [full_shape(length, False, max_eval_length=64) for length in (33, 65)] == [(16, 64), (1, 65)]
    assert [full_shape(length, False) for length in (512, 513, 1025)] == [(2, 512), (1, 1024), (1, 1025)]


def test_training_buckets_halve_in_size_and_divide_among_devices():
    found = [full_shape(length, True, 3, batch_size=20) for length in (1, 16, 32, 64, 128, 256, 512, 513)]
    assert found == [(72, 8), (36, 16), (18, 32), (9, 64), (3, 128), (3, 256), (3, 512), (3, 513)]


def test_without_buckets_the_batch_size_follows_the_mode():
    def rows(training, n_devices, **options):
        return len(next(ops.batch_fn(itertools.cycle(pairs(2, 3)), training, n_devices, False, **options))[2])

    assert [rows(True, 2), rows(True, 9, batch_size=10), rows(False, 5), rows(False, 40)] == [64, 9, 30, 40]


def test_given_buckets_are_used_as_they_are_and_measure_the_targets():
    examples, buckets = [(np.ones(9), np.ones(2))] * 15, ((5,), (3, 5))
    assert shapes(ops.batch_fn(examples, True, 2, False, buckets=buckets)) == [(3, 9)] * 5
    both = ops.batch_fn(examples, True, 2, True, buckets=buckets, buckets_include_inputs_in_length=True)
    assert shapes(both) == [(5, 9)] * 3
    with pytest.raises(ValueError, match="example 0 has no sequence"):
        list(ops.batch_fn([([1], 0)], True, 1, True))


def test_only_training_batches_are_shuffled():
    def order(training):
        options = {"batch_size": 1, "eval_batch_size": 1, "batch_shuffle_size": 8, "id_to_mask": 4}
        batches = ops.batch_fn(pairs(*[1] * 20), training, 1, False, **options)
        return [(x.item(), weight.item()) for x, _, weight in batches]

    assert sorted(order(True)) == order(False) == [(i, i != 4) for i in range(1, 21)] != order(True)


def test_each_stream_of_inputs_is_its_own_or_else_the_training_one():
    def stream(tag):
        return lambda n: [(np.full((2 * n, 3), tag, np.int8), np.zeros(2 * n), np.zeros((2 * n, 5), np.float32))]

    def tags(inputs):
        return [next(f(4))[0].sum() // 24 for f in (inputs.train_stream, inputs.eval_stream, inputs.train_eval_stream)]

    assert tags(ops.Inputs(stream(1), stream(2), stream(3))) == [1, 2, 3]
    assert tags(inputs := ops.Inputs(stream(1), stream(2))) == [1, 2, 1]
    assert tags(ops.Inputs(stream(1))) == [1, 1, 1]
    assert (inputs.input_shape, inputs.input_dtype) == ((3,), np.int8)
    assert (inputs.target_shape, inputs.target_dtype) == ((5,), np.float32)
    assert inputs.example_shape_dtype == ([(2, 3), (2,), (2, 5)], [np.int8, np.float64, np.float32])


@pytest.mark.parametrize("train", [[(1, 2)], lambda n: []])
def test_a_training_stream_must_be_a_function_with_a_batch(train):
    with pytest.raises(ValueError, match="train_stream"):
        ops.Inputs(train)


@pytest.mark.parametrize(
    "make", [lambda once: ops.batcher((lambda: once, list), False, 1), lambda once: ops.Inputs(lambda _: once)]
)
def test_a_stream_that_cannot_restart_loses_nothing_to_the_look_at_its_shapes(make):
    inputs = make(iter(pairs(1, 1, 1)))
    assert len(list(inputs.train_stream(1))) == 3
    with pytest.warns(UserWarning, match="same iterator"):
        inputs.train_stream(1)


@pytest.mark.parametrize("wrap", [lambda pair: pair, lambda pair: lambda: pair])
def test_batcher_evaluates_on_training_data_in_evaluation_mode(wrap):
    inputs = ops.batcher(wrap((lambda: pairs(*[2] * 6), pairs(3))), False, batch_size=2, eval_batch_size=3)
    assert shapes(inputs.train_stream(1)) == [(2, 2)] * 3
    assert shapes(inputs.train_eval_stream(1)) == [(3, 2)] * 2
    assert shapes(inputs.eval_stream(1)) == [(1, 3)]


def test_random_inputs_cover_their_ranges_each_by_its_own_dtype():
    inputs = ops.random_inputs((6, 200), np.uint8, (253, 255), (6, 9), np.float32, (0, 1))
    x, y = next(inputs.train_stream(3))
    assert (x.dtype, np.unique(x).tolist()) == (np.uint8, [253, 254, 255])
    assert (y.dtype, y.shape) == (np.float32, (6, 9))
    assert ((y > 0) & (y < 1)).all()
    with pytest.raises(ValueError, match="n_devices=4"):
        inputs.train_stream(4)
    with pytest.raises(TypeError, match="output_shape"):
        ops.random_inputs((6, 2))
    with pytest.raises(ValueError, match="does not fit in int8"):
        ops.random_inputs((6, 2), np.int8, output_shape=(6,))


def task_rows(stream, multiple):
    """Each batch's rows, as the unweighted start and the weighted end."""
    for x, y, weights in itertools.islice(stream(1), 40):
        assert (x.tolist(), weights.dtype, weights.shape) == (y.tolist(), np.float32, x.shape)
        assert x.shape[1] % multiple == 0
        spans = [np.flatnonzero(row) for row in weights]
        assert not any(row[span[-1] + 1 :].any() for row, span in zip(x, spans, strict=True))
        yield [(row[: span[0]].tolist(), row[span].tolist()) for row, span in zip(x, spans, strict=True)]


@pytest.mark.parametrize("reverse", [False, True])
def test_copying_uses_every_symbol_and_length(reverse):
    inputs = ops.sequence_copy_inputs(4, 3, 3, 5, 6, reverse, pad_to_multiple=8)
    for stream, lengths in [(inputs.train_stream, {1, 2, 3}), (inputs.eval_stream, {5, 6})]:
        batches = list(task_rows(stream, 8))
        rows = list(itertools.chain(*batches))
        assert all(start == [0, *(end[::-1] if reverse else end), 0] for start, end in rows)
        assert all(len({len(end) for _, end in batch}) == 1 for batch in batches)
        assert {len(end) for _, end in rows} == lengths
        assert {symbol for _, end in rows for symbol in end} == {1, 2, 3}


def test_sums_are_right_and_keep_to_their_lengths():
    def number(digits):
        assert len(digits) == 1 or digits[-1] != 1
        return int("".join(str(digit - 1) for digit in reversed(digits)))

    inputs = ops.addition_inputs(13, 4, 5, 44, 45)
    for stream, lengths in [(inputs.train_stream, {3, 4, 5}), (inputs.eval_stream, {44, 45})]:
        rows = list(itertools.chain(*task_rows(stream, 32)))
        assert {len(start) - 2 for start, _ in rows} == lengths
        for start, end in rows:
            assert start[0] == start[-1] == 12
            assert number(start[1 : start.index(11)]) + number(start[start.index(11) + 1 : -1]) == number(end)


def test_seven_plus_five_is_written_low_digit_first():
    x, _, _ = next(ops.addition_inputs(13, 1000, 3, 3, 3, pad_to_multiple=7).train_stream(1))
    assert [12, 8, 11, 6, 12, 3, 2] in x.tolist()


@pytest.mark.parametrize("lengths", [(2, 3, 3), (3, 1, 2), (3, 5, 4)])
def test_addition_refuses_lengths_that_hold_no_sum(lengths):
    with pytest.raises(ValueError, match="length must be at least"):
        ops.addition_inputs(13, 1, *lengths)


@given(st.integers(0, 10**30), st.integers(2, 40))
def test_digits_and_numbers_are_inverses(number, base):
    assert ops.lower_endian_to_number(np.array(ops.number_to_lower_endian(number, base)), base) == number


def test_digits_come_lowest_first_without_a_leading_zero():
    assert (ops.number_to_lower_endian(6, 2), ops.number_to_lower_endian(0, 2)) == ([0, 1, 1], [0])
    assert {tuple(ops.random_number_lower_endian(1, 2, seed)) for seed in range(30)} == {(0,), (1,)}
    assert {tuple(ops.random_number_lower_endian(2, 2, seed)) for seed in range(30)} == {(0, 1), (1, 1)}


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: ops.random_inputs((4, 9), output_shape=(4,), seed=seed),
        lambda seed: ops.sequence_copy_inputs(9, 4, 9, 1, 9, seed=seed),
        lambda seed: ops.addition_inputs(9, 4, 9, 3, 9, seed=seed),
    ],
)
def test_tasks_follow_their_seed_and_leave_global_generators_alone(make):
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    first, again, other = (next(make(seed).train_stream(1))[0].tolist() for seed in (1, 1, 2))
    assert other != first == again != next(make(1).eval_stream(1))[0].tolist()
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before
