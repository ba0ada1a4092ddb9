"""Moving data through an InfeedQueue."""

from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

from infeed.ops import Closed, InfeedQueue

WHOLE = np.arange(12, dtype=np.float32).reshape(4, 3)
PATIENCE = 30


def opened(shards, inputs=(WHOLE,), choices=(), **options):
    queue = InfeedQueue(len(inputs), **options)
    queue.set_number_of_shards(shards)
    return queue, queue.split_inputs_and_generate_enqueue_ops(inputs, *choices), queue.generate_dequeue_op()


def assert_empty(dequeue, *shards):
    for shard in shards:
        with pytest.raises(TimeoutError):
            dequeue(shard, timeout=0)


def test_threads_carry_every_step_in_order_to_eight_jax_devices():
    steps = [(np.arange(16, dtype=np.int32) + 100 * s, np.full((3, 8), s, np.float32)) for s in range(20)]
    queue, _, dequeue = opened(8, steps[0], shard_dimensions=[0, 1], to="jax", capacity=2)
    with ThreadPoolExecutor(8) as pool, queue:
        taken = [pool.submit(lambda i: [dequeue(i, timeout=PATIENCE) for _ in steps], i) for i in range(8)]
        for step in steps:
            queue.enqueue(step, timeout=PATIENCE)
        for shard, future in enumerate(taken):
            for s, (ids, marks) in enumerate(future.result()):
                assert ids.devices() == marks.devices() == {jax.devices()[shard]}
                assert ids.tolist() == [100 * s + 2 * shard, 100 * s + 2 * shard + 1]
                assert marks.tolist() == [[s]] * 3


def test_several_producers_keep_the_shards_in_step():
    queue, _, dequeue = opened(4, capacity=3)
    with ThreadPoolExecutor(4) as pool, queue:
        for step in range(60):
            pool.submit(queue.enqueue, [np.full_like(WHOLE, step)], timeout=PATIENCE)
        seen = [{dequeue(shard, timeout=PATIENCE)[0][0, 0] for shard in range(4)} for _ in range(60)]
    assert sorted(map(list, seen)) == [[step] for step in range(60)]


@pytest.mark.parametrize(("inputs", "to"), [(torch.from_numpy(WHOLE), None), (WHOLE, "torch")])
def test_torch_tensors_come_out_when_they_go_in_or_are_asked_for(inputs, to):
    _, enqueues, dequeue = opened(2, [inputs], to=to)
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(dequeue, 1, timeout=PATIENCE)
        enqueues[1]()
    assert torch.equal(taken.result()[0], torch.from_numpy(WHOLE[2:]))


def test_ops_are_reusable_with_their_own_or_new_arrays_and_share_no_memory():
    first, second = np.array([1, 2]), np.array([3, 4])
    queue = InfeedQueue(2)
    enqueue = queue.generate_enqueue_ops(zip([second, first], np.array([["b"], ["a"]]), strict=True))[1]
    dequeue = queue.generate_dequeue_op(tpu_device=1)
    first[:] = 0
    enqueue()
    dequeue()[0][:] = 0
    enqueue([second, ["longer"]])
    enqueue(second + 2, ["c"])
    enqueue()
    second[:] = 0
    found = [[array.tolist() for array in dequeue()] for _ in range(3)]
    assert found == [[[3, 4], ["longer"]], [[5, 6], ["c"]], [[1, 2], ["a"]]]


def test_each_side_is_generated_once():
    queue, _, _ = opened(2)
    with pytest.raises(ValueError, match="enqueue ops already"):
        queue.generate_enqueue_ops([[WHOLE[:2]]] * 2)
    with pytest.raises(ValueError, match="enqueue ops already"):
        queue.split_inputs_and_generate_enqueue_ops([WHOLE])
    with pytest.raises(ValueError, match="dequeue op already"):
        queue.generate_dequeue_op()


def test_shards_default_to_eight_a_host():
    _, enqueues, _ = opened(10, [jax.numpy.zeros(10)])
    assert [(op.host, op.ordinal, op.device.id) for op in enqueues] == [(i // 8, i % 8, i % 8) for i in range(10)]


@pytest.mark.parametrize(
    "choices",
    [
        (jax.devices()[7:5:-1],),
        (jax.devices(), lambda shard: jax.devices()[7 - shard]),
        (None, lambda shard: "/job:worker/task:0", lambda shard: 7 - shard),
        (SimpleNamespace(host_device=lambda replica: "/task:0", tpu_ordinal=lambda replica: 7 - replica),),
    ],
)
def test_the_caller_can_choose_each_shards_device(choices):
    queue, _, dequeue = opened(2, choices=choices, to="jax")
    queue.enqueue([WHOLE])
    assert [dequeue(shard)[0].device.id for shard in range(2)] == [7, 6]


@pytest.mark.parametrize("choices", [(jax.devices()[:1],), (None, None, lambda shard: 8)])
def test_a_device_that_is_not_there_is_refused_and_can_be_corrected(choices):
    queue = InfeedQueue(1, to="jax")
    queue.set_number_of_shards(2)
    with pytest.raises(ValueError, match="devices"):
        queue.split_inputs_and_generate_enqueue_ops([WHOLE], *choices)
    assert queue.tuple_shapes is None
    assert len(queue.split_inputs_and_generate_enqueue_ops([WHOLE])) == 2


def test_a_tuple_that_breaks_the_frozen_form_queues_no_shard():
    ids = np.arange(4)
    queue, enqueues, dequeue = opened(2, [WHOLE, ids], to="jax")
    with pytest.raises(ValueError, match=r"shape \[6\] as element 1"):
        queue.enqueue([WHOLE, np.arange(6)])
    with pytest.raises(TypeError, match="float64 as element 1"):
        enqueues[0](WHOLE[:2], np.zeros(2))
    with pytest.raises(ValueError, match="has 1 entries"):
        enqueues[0](WHOLE[:2])
    with pytest.raises(ValueError, match="wrap around"):  # Only the last shard fails, on its way to the device.
        queue.enqueue([WHOLE, np.array([0, 0, 0, 2**40])])
    assert_empty(dequeue, 0, 1)


def test_unknown_sizes_may_vary_between_tuples():
    queue = InfeedQueue(tuple_types=[np.float32], tuple_shapes=[[4, None]])
    queue.set_number_of_shards(2)
    dequeue = queue.generate_dequeue_op()
    queue.split_inputs_and_generate_enqueue_ops([WHOLE])[0]()
    queue.enqueue([WHOLE[:, :1]])
    assert (dequeue.shapes, dequeue()[0].shape, dequeue()[0].shape) == ([[2, None]], (2, 3), (2, 1))


def test_a_full_queue_blocks_and_a_time_out_queues_no_shard():
    queue, enqueues, dequeue = opened(2, capacity=1)
    enqueues[1]()
    with pytest.raises(TimeoutError, match="full"):
        queue.enqueue([WHOLE], timeout=0.01)
    assert_empty(dequeue, 0)
    with ThreadPoolExecutor(1) as pool, queue:
        blocked = pool.submit(queue.enqueue, [WHOLE + 1])
        assert not wait([blocked], 0.05).done
        dequeue(1)
        blocked.result(PATIENCE)
    assert dequeue()[0].tolist() == (WHOLE[:2] + 1).tolist()


def test_close_wakes_everyone_and_keeps_what_was_queued():
    queue, enqueues, dequeue = opened(2, capacity=1)
    enqueues[0]()
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(enqueues[0]), pool.submit(enqueues[0]), pool.submit(dequeue, 1), pool.submit(dequeue, 1)]
        wait(waiting, 0.05)
        queue.close()
        assert [type(future.exception(PATIENCE)) for future in waiting] == [Closed] * 4
    assert dequeue()[0].tolist() == WHOLE[:2].tolist()
    with pytest.raises(Closed):
        dequeue()


def test_partitions_come_out_joined_and_survive_a_time_out():
    _, enqueues, dequeue = opened(2, number_of_partitions=2, to="jax")
    enqueues[0]()
    assert_empty(dequeue, 0)
    enqueues[1]()
    assert (dequeue.shapes, dequeue()[0].tolist()) == ([[4, 3]], WHOLE.tolist())


def test_one_shard_supplies_its_partitions_in_turn():
    queue, _, dequeue = opened(1, [WHOLE, np.int32(7)], number_of_partitions=2)
    queue.enqueue([WHOLE, np.int32(7)])
    queue.enqueue([WHOLE + 12, np.int32(7)])
    joined, scalar = dequeue()
    assert (dequeue.shapes, joined.ravel().tolist(), scalar) == ([[8, 3], []], list(range(24)), 7)
