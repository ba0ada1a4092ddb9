"""The distributed job that this process is part of. A framework that is not imported has no job."""

import os
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from infeed.arrays.types import Array
from infeed.feed.device import Device

# Set by torchrun and its kin, by Open MPI, by MPICH and Intel MPI, by MVAPICH, and by srun.
_LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class Job(ABC):
    rank: int
    size: int

    @abstractmethod
    def gather(self, data: Array) -> Array:
        """Every process's `data`, bytes of one length, stacked."""


class TorchJob(Job):
    def __init__(self, group: Any, device: Device) -> None:
        self._torch, self._group, self._device = sys.modules["torch"], group, device
        self.rank, self.size = self._torch.distributed.get_rank(group), self._torch.distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This process is not in the group given to Shards. Pass its own data-parallel group.")

    def gather(self, data: Array) -> Array:
        return np.stack(self.gather_objects(data))

    def gather_objects(self, value: Any) -> list[Any]:
        """torch takes the CPU if the group has a backend for it, and else the current device."""
        everyone = [None] * self.size
        with self._device.as_current():
            self._torch.distributed.all_gather_object(everyone, value, self._group)
        return everyone


class JaxJob(Job):
    def __init__(self) -> None:
        self.rank, self.size = sys.modules["jax"].process_index(), sys.modules["jax"].process_count()

    def gather(self, data: Array) -> Array:
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(data)).reshape(self.size, -1)


def running_job(group: Any = None, device: Device | None = None) -> Job | None:
    """`device` is where this process works, for a group that can only communicate there."""
    distributed, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return TorchJob(group, device or Device())
    if group is not None:
        raise ValueError("Shards has a group, but torch.distributed is not initialised.")
    # On Cloud TPUs, JAX has several processes without `jax.distributed.initialize`.
    return JaxJob() if jax and (jax.distributed.is_initialized() or "TPU_WORKER_ID" in os.environ) else None


def refuse_unstarted_job() -> None:
    """Raise if a launcher started several processes, given that they have not formed a job."""
    for name in _LAUNCHER_SIZES:
        if (size := os.environ.get(name, "")).isdecimal() and int(size) > 1:
            raise RuntimeError(
                f"{name} is {size}, but no distributed job is running, so every process would get all the data. Call "
                "torch.distributed.init_process_group() or jax.distributed.initialize() before making the Loader, "
                "or say who this process is: shards=Shards(rank=..., world_size=...)."
            )
