"""Who takes which shards of a step.

A step has `count` shards. The processes take them in `accumulation` rounds of `width` shards, and a process's
*item* is its own shards of one round. So item `i` belongs to step `i // accumulation`.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Ints, whole
from infeed.feed.device import Device
from infeed.feed.jobs import refuse_unstarted_job, running_job


@dataclass(frozen=True)
class Shards:
    """How steps are divided among processes and their devices.

    Args:
        count: Shards in a step; by default one for each device. A multiple of that gives gradient accumulation.
        rank: This process, of `world_size`. Both default to the running `torch.distributed` or `jax.distributed` job.
        devices: In each process. An item holds a shard for each.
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
        """The shards, counted through all steps, of items `first` up to `end`."""
        return (np.arange(first, end)[:, None] * self.width + self.own).ravel()


def _rank_and_size(shards: Shards) -> tuple[int, int]:
    rank, size = shards.rank, shards.world_size
    if rank is None and size == 1:
        rank = 0
    if rank is None or size is None:
        job = running_job(shards.group)
        if job is None:
            refuse_unstarted_job()
        if size not in (None, job.size if job else 1):
            raise ValueError(f"world_size={size} is not that of a running job, so Shards needs rank= too.")
        rank, size = (job.rank if job else 0) if rank is None else rank, job.size if job else 1
    if rank >= size:
        raise ValueError(f"rank={rank} is not below world_size={size}. Ranks count from 0.")
    return int(rank), int(size)


def resolve(shards: Shards, placement: Device) -> RankSlice:
    devices, blocks = int(shards.devices), placement.row_blocks()
    if blocks and devices not in (1, len(blocks.own)):
        raise ValueError(f"devices={devices}, but the sharding gives this process {len(blocks.own)} shards. Omit it.")
    if blocks and blocks.spans_processes:
        if shards.rank is not None or shards.world_size is not None:
            raise ValueError("A sharding across processes decides who owns what. Omit rank and world_size.")
        width, own, same_shape = blocks.count, blocks.own, blocks.count > 1
    else:
        devices = blocks.count if blocks else devices
        rank, size = _rank_and_size(shards)
        width, own, same_shape = size * devices, tuple(range(rank * devices, (rank + 1) * devices)), devices > 1
    count = int(shards.count or width)
    if count % width:
        raise ValueError(
            f"A step of {count} shard(s) cannot be divided evenly among {width} data-parallel devices. "
            f"Make shards a multiple of {width}."
        )
    return RankSlice(count, width, own, same_shape)
