"""A plan as the `batch_sampler` of a DataLoader."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from infeed.arrays.id_sets import NOTHING
from infeed.feed.agreement import Agreement, Intent
from infeed.feed.device import Device
from infeed.feed.ranks import Shards, running_job
from infeed.planning.plan import Plan, Planner, Settings
from infeed.planning.policy import Policy, Remainder
from infeed.planning.sizes import bounded
from infeed.sources.source import Source


class BatchSampler:
    """This process's shards as lists of indices, for a dataset and a `collate_fn` of your own.

    Each pass is the next epoch. No list is empty, and no example is repeated: a shard that the plan leaves without
    examples takes one from the fullest.

    Args:
        sizes: The size of each example, or a Source.
        policy: As for `Loader`. With `oversize="truncate"`, it is your `collate_fn` that must cut.
        shards, seed, shuffle, remainder: As for `Loader`. For Accelerate to deal out the batches, give every process
            all of them: `shards=Shards(processes, rank=0, world_size=1)`.
        per_step: As for `Loader`. The number of batches then varies between steps, which `batches_per_step` tells,
            and between epochs: `len` is that of the pass under way, or else of the next.
    """

    def __init__(
        self,
        sizes: Any,
        policy: Policy,
        *,
        shards: int | Shards | None = None,
        seed: int = 0,
        shuffle: bool = True,
        remainder: Remainder = "pad",
        per_step: int | None = None,
    ) -> None:
        shards = shards if isinstance(shards, Shards) else Shards(shards)
        self._agreement = Agreement(shards, Device())
        self._share, self._epoch = self._agreement.rank_slice, 0
        self._is_dealt = False  # whether Accelerate divides the batches among processes
        if shards.devices > 1 or (isinstance(policy, Policy) and policy.oversize == "split"):
            raise ValueError('A list of indices cannot express devices= or oversize="split". Use infeed.Loader.')
        sizes, left_out = (sizes.sizes, sizes.left_out) if isinstance(sizes, Source) else (sizes, NOTHING)
        settings = Settings(policy, self._share.count, seed, shuffle, remainder, filler=False, per_step=per_step)
        self._planner = Planner.create(sizes, settings, None, left_out)
        self._passing: int | None = None  # the epoch of the pass under way
        self._counted = 0, self._planner.deal(0).steps

    def batches_per_step(self) -> list[int]:
        """How many of this process's batches make each step, in the pass under way or else the next."""
        epoch = self._epoch if self._passing is None else self._passing
        if self._planner.settings.per_step and epoch != self._counted[0]:
            self._counted = epoch, self._planner.deal(epoch).steps
        counts: list[int] = (np.diff(self._counted[1]) // self._share.width).tolist()
        return counts

    def __len__(self) -> int:
        return sum(self.batches_per_step())

    def __iter__(self) -> Iterator[list[int]]:
        self._agreement.check_process("BatchSampler")
        plan = Plan(self._planner, self._epoch)
        layout = plan.layout

        def intent() -> Intent:
            facts = {"examples": layout.pieces.examples, "the plan's fingerprint": plan.fingerprint}
            return Intent(plan.settings, {"epoch": self._epoch}, facts)

        self._agreement.meet(self._epoch, intent, self._is_dealt)
        self._counted, self._passing, self._epoch = (self._epoch, layout.steps), self._epoch, self._epoch + 1
        try:
            for shard in self._share.shards(0, len(layout.firsts) // self._share.width):
                yield layout.order[layout.firsts[shard] : layout.ends[shard]].tolist()
        finally:
            self._passing = None

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch."""
        self._epoch, self._passing = bounded("epoch", epoch, 0), None

    @property
    def sampler(self) -> Self:
        """Where Lightning and Accelerate look for `set_epoch`."""
        return self

    @property
    def drop_last(self) -> bool:
        """A DataLoader never reads this. Accelerate does when it is about to divide the batches among processes."""
        job = running_job()
        processes = job.size if job else 1
        if self._share.width > 1 or self._share.count % processes:
            raise RuntimeError(
                f"These batches would be sharded twice: the BatchSampler has {self._share.count} a step for "
                f"{self._share.width} process(es), and dealing them out again among {processes} would lose or repeat "
                "examples. Keep the DataLoader out of accelerator.prepare, or give the BatchSampler "
                f"shards=Shards({processes}, rank=0, world_size=1)."
            )
        self._is_dealt = True
        return False
