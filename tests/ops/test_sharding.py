"""ShardingPolicy, and configuring an InfeedQueue."""

import numpy as np
import pytest
import torch

from infeed.ops import InfeedQueue, ShardingPolicy


def policy(shards=None, axis=None, partitions=None, frozen=False):
    made = ShardingPolicy()
    setters = (made.set_number_of_shards, made.set_shard_dimension, made.set_number_of_partitions)
    for setter, value in zip(setters, (shards, axis, partitions), strict=True):
        if value is not None:
            setter(value)
    if frozen:
        made.freeze()
    return made


def settings(p):
    return p.number_of_shards, p.shard_dimension, p.number_of_partitions


def layout(queue):
    return queue.tuple_types, queue.tuple_shapes, list(map(settings, queue.sharding_policies))


def test_freezing_fills_defaults_and_keeps_what_was_set():
    assert settings(policy()) == (None, None, 1)
    assert settings(policy(17, 23, frozen=True)) == (17, 23, 1)
    frozen = policy(frozen=True)
    assert settings(frozen) == (1, 0, 1)
    assert frozen.get_sharded_shape([]) == frozen.get_unsharded_shape([[]]) == []
    assert frozen.get_sharded_shape(None) is None


def test_a_policy_prints_as_unset_until_both_are_set():
    assert [str(policy(17)), str(policy(17, 8))] == ["ShardingPolicy(unset)", "ShardingPolicy(17 shards dimension 8)"]


def test_merge_takes_what_is_set_partitions_included():
    merged = policy()
    merged.merge(policy(17, 23, 4))
    assert settings(merged) == (17, 23, 4)
    merged.merge(policy(None, 12))
    merged.freeze()
    merged.merge(policy(None, 12))
    merged.merge(policy(17))
    assert settings(merged) == (17, 12, 4)


def test_shapes_are_divided_and_multiplied_along_the_axis():
    assert policy(3, 1).get_sharded_shape([4, 9]) == policy(3, 1).get_sharded_shape((4, 9), 2) == [4, 3]
    assert policy(3).get_sharded_shape([4, 9]) is policy(3).get_unpartitioned_shape([4, 9]) is None
    assert policy(3, 1, 4).get_unpartitioned_shape([3, 5]) == [3, 20]
    assert policy(3, 1, 4).get_unpartitioned_shape([]) == []
    assert policy(2, 1).get_unsharded_shape([[4, 3]] * 2) == policy(2, 1).get_unsharded_shape([[None, 3], [4, 3]])
    assert policy(2, 1).get_unsharded_shape([[4, 3]] * 2) == [4, 6]


def test_unsharding_stores_the_defaults_without_freezing():
    unset = policy(2)
    assert (unset.get_unsharded_shape([[1], [1]]), settings(unset)) == ([2], (2, 0, 1))
    unset.set_shard_dimension(1)
    assert unset.shard_dimension == 1


FROZEN = (17, 12, None, True)


@pytest.mark.parametrize(
    ("state", "method", "arguments", "error"),
    [
        ((), "set_number_of_shards", [0], ValueError),
        ((), "set_number_of_shards", [2.5], TypeError),
        ((), "set_number_of_partitions", [0], ValueError),
        ((), "set_shard_dimension", [-1], ValueError),
        ((), "set_shard_dimension", ["0"], TypeError),
        ((None, None, None, True), "set_number_of_shards", [17], ValueError),
        ((None, None, None, True), "set_shard_dimension", [22], ValueError),
        ((3, 1, None, True), "set_shard_dimension", [0], ValueError),
        (FROZEN, "set_number_of_partitions", [2], ValueError),
        (FROZEN, "merge", [policy(1, 12)], ValueError),
        (FROZEN, "merge", [policy(17, 2)], ValueError),
        *[((3, 1), "get_sharded_shape", [[4, 9], index], ValueError) for index in (4, 3, -1)],
        *[((3, 1), "get_sharded_shape", [shape], ValueError) for shape in (None, [4, 10], [4], [4, None], [-1, 3])],
        ((3, 1), "get_sharded_shape", ["not_a_shape"], TypeError),
        *[((3, 1, 4), "get_unpartitioned_shape", [shape], ValueError) for shape in ([3, None], [3], None)],
        *[((2, 1), "get_unsharded_shape", [[[4, 3]] * count], ValueError) for count in (1, 3)],
        *[((2, 1), "get_unsharded_shape", [[[4, 3], odd]], ValueError) for odd in ([4, 2], None, [2], [4, 3, 1])],
        ((2, 1), "get_unsharded_shape", [[[4, 3], "not_a_shape"]], TypeError),
        ((3,), "get_unsharded_shape", [[[2, 3], [2, 4], [2, None]]], ValueError),
    ],
)
def test_a_refused_policy_call_changes_nothing(state, method, arguments, error):
    tried = policy(*state)
    with pytest.raises(error):
        getattr(tried, method)(*arguments)
    assert settings(tried) == settings(policy(*state))


def test_the_count_comes_from_the_first_list():
    queue = InfeedQueue(shard_dimensions=[1, 0, 7])
    assert (queue.number_of_tuple_elements, queue.shard_dimensions, queue.name) == (3, [1, 0, 7], "InfeedQueue")
    assert queue.tuple_types is queue.tuple_shapes is queue.number_of_shards is None
    assert InfeedQueue(tuple_types=["int8", torch.float32]).tuple_types == [np.int8, np.float32]
    assert InfeedQueue(1, None, None, None, "older").name == "older"


@pytest.mark.parametrize(
    "arguments", [(), (0,), (None, []), (2, ["int8"]), (None, ["int8"], [[1], [1]]), (1, None, None, [0, 0])]
)
def test_a_queue_needs_one_count(arguments):
    with pytest.raises(ValueError, match="tuple"):
        InfeedQueue(*arguments)


def test_partitions_reach_the_policies_without_a_shard_count():
    assert settings(InfeedQueue(1, number_of_partitions=2).sharding_policies[0]) == (None, None, 2)


def test_a_queue_adopts_whole_or_sharded_arrays_and_forgets_the_old_shapes():
    queue, vector, matrix = InfeedQueue(2), np.zeros(6, np.int32), np.zeros((3, 18), np.float32)
    held = queue.sharding_policies[0]
    queue.set_number_of_shards(3)
    queue.set_configuration_from_input_tensors([vector, matrix])
    assert layout(queue) == ([np.int32, np.float32], [[6], [3, 18]], [(3, None, 1)] * 2)
    queue.set_configuration_from_sharded_input_tensors([[matrix, vector]] * 5)
    assert layout(queue) == ([np.float32, np.int32], [[15, 18], [30]], [(5, 0, 1)] * 2)
    assert settings(held) == (5, 0, 1)


def configured():
    queue = InfeedQueue(tuple_types=[np.float64], tuple_shapes=[[4, 3]], shard_dimensions=[0])
    queue.set_number_of_shards(2)
    return queue


HALF = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("method", "argument", "error"),
    [
        ("set_tuple_types", ["no_such_type"], TypeError),
        ("set_tuple_types", [None], TypeError),
        ("set_tuple_types", ["int8", "int8"], ValueError),
        ("set_tuple_shapes", ["not_a_shape"], TypeError),
        ("set_tuple_shapes", [[-1]], TypeError),
        ("set_tuple_shapes", [[3, 3]], ValueError),
        ("set_shard_dimensions", [1], ValueError),
        ("set_shard_dimensions", [2], ValueError),
        ("set_number_of_shards", 3, ValueError),
        ("set_number_of_shards", 2.5, TypeError),
        ("set_configuration_from_input_tensors", [np.zeros(3, np.int8)], ValueError),
        ("set_configuration_from_sharded_input_tensors", [], ValueError),
        ("set_configuration_from_sharded_input_tensors", [[HALF], [HALF], [HALF.T]], ValueError),
        ("generate_enqueue_ops", [[HALF], [HALF.astype(np.int8)], [HALF]], TypeError),
        ("split_inputs_and_generate_enqueue_ops", [np.zeros(3)], ValueError),
        ("split_inputs_and_generate_enqueue_ops", np.zeros((1, 4)), TypeError),
        ("generate_dequeue_op", 2, ValueError),
    ],
)
def test_a_refused_queue_call_changes_nothing_and_freezes_nothing(method, argument, error):
    queue = configured()
    with pytest.raises(error):
        getattr(queue, method)(argument)
    assert layout(queue) == layout(configured())
    queue.set_number_of_shards(4)


@pytest.mark.parametrize(
    ("method", "same", "other"),
    [
        ("set_tuple_types", ["float64"], ["int8"]),
        ("set_tuple_shapes", [(4, 3)], [[6, 3]]),
        ("set_shard_dimensions", [0], [1]),
        ("set_number_of_shards", 2, 4),
        ("set_configuration_from_input_tensors", [np.zeros((4, 3))], [HALF]),
        ("set_configuration_from_sharded_input_tensors", [[HALF]] * 2, [[HALF.T]] * 2),
    ],
)
def test_a_frozen_queue_takes_equal_values_only(method, same, other):
    queue = configured()
    queue.freeze()
    getattr(queue, method)(same)
    with pytest.raises(ValueError, match="frozen"):
        getattr(queue, method)(other)
    assert layout(queue) == layout(configured())


@pytest.mark.parametrize(("types", "shapes"), [(None, [[2]]), (["int8"], None), (["int8"], [None]), (["int8"], [[3]])])
def test_a_failed_freeze_leaves_the_queue_open(types, shapes):
    queue = InfeedQueue(1, types, shapes)
    queue.set_number_of_shards(2)
    with pytest.raises(ValueError, match=r"cannot be (frozen|cut)"):
        queue.freeze()
    assert queue.shard_dimensions == [None]
    queue.set_configuration_from_sharded_input_tensors([[HALF]] * 3)
    queue.freeze()
    assert queue.tuple_shapes == [[6, 3]]
