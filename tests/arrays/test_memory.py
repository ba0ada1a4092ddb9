import jax
import numpy as np
import pyarrow as pa
import pytest
import torch

from infeed.arrays import memory
from infeed.arrays.memory import cut, empty

HOLDERS = {
    "view": lambda array: array[5:][::2].view(np.uint32),
    "part": lambda array: cut(array, np.array([0, 6, len(array)]), np.array([[6], [len(array) - 6]]))[1],
    "memoryview": memoryview,
    "torch": lambda array: torch.from_numpy(array[1:])[1:],
    "dlpack": torch.from_dlpack,
    "jax": jax.device_put,
    "arrow": pa.array,
}


@pytest.fixture(autouse=True)
def no_spare_blocks():
    for buffers in memory._spare.values():
        buffers.clear()


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_is_not_used_again_while_anything_refers_to_it(hold):
    array = empty((100_000,), np.int32)
    array[:] = 7
    held = hold(array)
    del array
    for other in [empty((100_000,), np.int32) for _ in range(3)]:
        other[:] = 0
    assert (np.asarray(held) == 7).all()


def test_freed_memory_is_used_again_and_only_so_much_is_kept():
    empty((100_000,), np.int32).fill(7)
    assert (empty((90_000,), np.int32) == 7).all()
    before = pa.total_allocated_bytes()
    arrays = [empty((1 << 22,), np.uint8) for _ in range(40)]
    assert len({array.ctypes.data for array in arrays}) == 40
    del arrays
    assert pa.total_allocated_bytes() - before <= 64 << 20
