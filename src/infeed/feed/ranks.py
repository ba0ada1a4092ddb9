"""The processes of a distributed job: which shards of a step each takes, and how they reach each other.

A step has `count` shards. The processes take them in `accumulation` rounds of `width` shards, and a process's
*batch* is its own shards of one round. So batch `i` belongs to step `i // accumulation`.

JAX has no public way to its job's key-value store, so this uses one private name of JAX 0.6 to 0.10.
"""

import json
import os
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Ints, whole
from infeed.feed.device import Device

# Set by torchrun and similar launchers, by Open MPI, by MPICH and Intel MPI, by MVAPICH, and by srun.
_LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Shards:
    """How steps are divided among processes and their devices.

    Args:
        count: Shards in a step; by default one for each device. A multiple of that gives gradient accumulation.
        rank: This process, of `world_size`. Both default to the running `torch.distributed` or `jax.distributed` job.
        devices: In each process. A batch holds a shard for each.
        stack: Whether those shards lie along a new leading axis, as `jax.pmap` wants, and not along the rows.
        group: The `torch.distributed` group whose members get different data, if that is not all of them.
    """

    count: int | None = None
    _: KW_ONLY
    rank: int | None = None
    world_size: int | None = None
    devices: int = 1
    stack: bool = False
    group: Any = None

    def __post_init__(self) -> None:
        whole("devices", self.devices)
        for name, least in (("count", 1), ("rank", 0), ("world_size", 1)):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name), least)


@dataclass(frozen=True)
class RankSlice:
    """This process's part of every step."""

    count: int
    width: int
    own: tuple[int, ...]  # ascending, among the `width` shards of a round
    same_shape: bool  # whether the shards of a round end up in one array

    @property
    def accumulation(self) -> int:
        return self.count // self.width

    @property
    def lanes(self) -> list[int]:
        """Its shards of a step."""
        return [turn * self.width + shard for turn in range(self.accumulation) for shard in self.own]

    def alone(self) -> "RankSlice":
        """Of steps that have only those."""
        return RankSlice(len(self.lanes), len(self.own), tuple(range(len(self.own))), self.same_shape)

    def shards(self, first: int, end: int) -> Ints:
        """The shards, counted through all steps, of the batches from `first` up to `end`."""
        return (np.arange(first, end)[:, None] * self.width + self.own).ravel()


class Job(ABC):
    """Its key-value store is apart from its collectives. Without one, the methods that use it raise RuntimeError."""

    rank: int
    size: int
    handle: Any  # the same object for as long as the job lasts

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, by a collective. Under JAX it goes as JSON."""

    @abstractmethod
    def new_prefix(self) -> str:
        """For keys that no earlier job has left in the store. Each process gets the same from its first call."""

    @abstractmethod
    def post(self, key: str, text: str) -> None:
        """Store `text`, unless the key has one."""

    @abstractmethod
    def read(self, key: str) -> str | None:
        """None if nothing has been posted."""


class TorchJob(Job):
    def __init__(self, group: Any, device: Device) -> None:
        self._distributed, self._device = sys.modules["torch.distributed"], device
        self.rank, self.size = self._distributed.get_rank(group), self._distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This process is not in the group given to Shards. Pass its own data-parallel group.")
        self.handle = self._distributed.group.WORLD if group is None else group

    def gather(self, value: Any) -> list[Any]:
        """torch takes the CPU if the group has a backend for it, and else the current device."""
        everyone = [None] * self.size
        with self._device.as_current():
            self._distributed.all_gather_object(everyone, value, self.handle)
        return everyone

    def sum(self, tensor: Any) -> Any:
        """Over all processes, by a collective. A tensor on the CPU goes by way of the GPU if the group needs that."""
        summed = tensor.cuda() if tensor.is_cpu and self._distributed.get_backend(self.handle) == "nccl" else tensor
        self._distributed.all_reduce(summed, group=self.handle)
        return summed.to(tensor.device)

    def new_prefix(self) -> str:
        """torchrun's store outlives the processes that it restarts, so each rank counts its starts there."""
        group = f"infeed/{self._distributed.get_global_rank(self.handle, 0)}/{self.size}"
        return f"{group}/{self.handle.get_group_store().add(f'{group}/starts/{self.rank}', 1)}"

    def post(self, key: str, text: str) -> None:
        self.handle.get_group_store().compare_set(key, "", text)

    def read(self, key: str) -> str | None:
        store = self.handle.get_group_store()
        return store.get(key).decode() if store.check([key]) else None


class JaxJob(Job):
    def __init__(self) -> None:
        self.handle = jax = sys.modules["jax"]
        self.rank, self.size = jax.process_index(), jax.process_count()

    @property
    def _store(self) -> Any:
        from jax._src.distributed import global_state

        if global_state.client is None:
            raise RuntimeError("jax.distributed is not initialised.")
        return global_state.client

    def gather(self, value: Any) -> list[Any]:
        from jax.experimental.multihost_utils import process_allgather

        text = json.dumps(value).encode()
        padded = np.frombuffer(text.ljust(process_allgather(np.int32(len(text))).max()), np.uint8)
        return [json.loads(row.tobytes()) for row in np.asarray(process_allgather(padded)).reshape(self.size, -1)]

    def new_prefix(self) -> str:
        return "infeed"  # The store is part of process 0.

    def post(self, key: str, text: str) -> None:
        store = self._store
        with suppress(RuntimeError):
            store.key_value_set(key, text)

    def read(self, key: str) -> str | None:
        store = self._store
        with suppress(RuntimeError):
            return str(store.key_value_try_get(key))
        return None


def running_job(group: Any = None, device: Device | None = None) -> Job | None:
    """The job that this process is part of. A framework that is not imported has none.

    `device` is where this process works, for a group that can only communicate there.
    """
    distributed, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return TorchJob(group, device or Device())
    if group is not None:
        raise ValueError("Shards has a group, but torch.distributed is not initialised.")
    # On Cloud TPUs, JAX has several processes without `jax.distributed.initialize`.
    return JaxJob() if jax and (jax.distributed.is_initialized() or "TPU_WORKER_ID" in os.environ) else None


def _refuse_unstarted_job() -> None:
    """Raise if a launcher started several processes, given that they have not formed a job."""
    for name in _LAUNCHER_SIZES:
        if (size := os.environ.get(name, "")).isdecimal() and int(size) > 1:
            raise RuntimeError(
                f"{name} is {size}, but no distributed job is running, so every process would get all the data. Call "
                "torch.distributed.init_process_group() or jax.distributed.initialize() before making the Loader, "
                "or say who this process is: shards=Shards(rank=..., world_size=...)."
            )


def _rank_and_size(shards: Shards) -> tuple[int, int]:
    rank, size = shards.rank, shards.world_size
    if rank is None and size == 1:
        rank = 0
    if rank is None or size is None:
        job = running_job(shards.group)
        if job is None:
            _refuse_unstarted_job()
        if size not in (None, job.size if job else 1):
            raise ValueError(f"world_size={size} is not that of a running job, so Shards needs rank= too.")
        rank, size = (job.rank if job else 0) if rank is None else rank, job.size if job else 1
    if rank >= size:
        raise ValueError(f"rank={rank} is not below world_size={size}. Ranks count from 0.")
    return int(rank), int(size)


def rank_slice_of(shards: Shards, placement: Device) -> RankSlice:
    devices, rows = int(shards.devices), placement.row_shards()
    if rows and devices not in (1, len(rows.own)):
        raise ValueError(f"devices={devices}, but the sharding gives this process {len(rows.own)} shards. Omit it.")
    if rows and rows.spans_processes:
        if shards.rank is not None or shards.world_size is not None:
            raise ValueError("A sharding across processes decides who owns what. Omit rank and world_size.")
        width, own, same_shape = rows.count, rows.own, rows.count > 1
    else:
        devices = rows.count if rows else devices
        rank, size = _rank_and_size(shards)
        width, own, same_shape = size * devices, tuple(range(rank * devices, (rank + 1) * devices)), devices > 1
    count = int(shards.count or width)
    if count % width:
        raise ValueError(
            f"A step of {count} shard(s) cannot be divided evenly among {width} data-parallel devices. "
            f"Make shards a multiple of {width}."
        )
    return RankSlice(count, width, own, same_shape)
