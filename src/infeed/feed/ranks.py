"""The processes of a distributed job: which shards of a step each takes, and whether all mean to do the same.

A step has `count` shards. The processes take them in `accumulation` rounds of `width` shards, and a process's
*batch* is its own shards of one round. So batch `i` belongs to step `i // accumulation`.
"""

import json
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints, whole
from infeed.feed.device import Device

# Set by torchrun and similar launchers, by Open MPI, by MPICH and Intel MPI, by MVAPICH, and by srun.
_LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_REPORT_BYTES = 4096  # in which one process tells the others its settings
_SETTING_LENGTH = 200  # characters of one setting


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

    def shards(self, first: int, end: int) -> Ints:
        """The shards, counted through all steps, of the batches from `first` up to `end`."""
        return (np.arange(first, end)[:, None] * self.width + self.own).ravel()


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


def describe(setting: object) -> str:
    """Its `repr`, less the addresses of functions, which differ between processes."""
    return re.sub(r" at 0x\w+", "", ascii(setting))


def check_agreement(job: Job, settings: Mapping[str, object], share: RankSlice) -> None:
    """Raise, on every rank alike, unless all have these `settings` and their shares make up whole steps."""
    report = {name: describe(value)[:_SETTING_LENGTH] for name, value in settings.items()}
    mine = json.dumps([report, share.width, share.own[:_SETTING_LENGTH]]).encode().ljust(_REPORT_BYTES)
    reports, widths, shares = zip(
        *(json.loads(row.tobytes()) for row in job.gather(np.frombuffer(mine, np.uint8))), strict=True
    )
    differences = []
    for name in report:
        if (odd := next((r for r, other in enumerate(reports) if other.get(name) != reports[0].get(name)), 0)) > 0:
            differences.append(f"{name} is {reports[0].get(name)} on rank 0 but {reports[odd].get(name)} on rank {odd}")
    if len(set(widths)) > 1:
        differences.append(f"world_size * devices is variously {sorted(set(widths))}")
    elif len(share.own) <= _SETTING_LENGTH and (missing := set(range(share.width)).difference(*shares)):
        differences.append(f"no rank takes shard {min(missing)} of {share.width}, so check rank and world_size")
    if differences:
        raise RuntimeError(
            "The ranks' loaders disagree, so examples would be lost or repeated: " + "; ".join(differences) + ". "
            "Give every rank the same data, settings and state."
        )
