"""Batches of `CausalLM(count=False)`, whose step's targets are counted by one all-reduce once a loss asks for them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from infeed.collate.marks import IGNORED
from infeed.feed.ranks import Job, TorchJob


class StepTargets:
    """Of one step, given this process's batches of it. `job` is None if it has them all."""

    def __init__(self, batches: list[Any], job: Callable[[], Job | None] | None) -> None:
        self._labels, self._job = [batch["labels"] for batch in batches], job

    @cached_property
    def total(self) -> Any:
        """A tensor, which is at least 1. Every rank must ask."""
        total: Any = sum((labels != IGNORED).sum() for labels in self._labels)
        if self._job:
            if not isinstance(job := self._job(), TorchJob):
                raise ValueError(
                    "With count=False, the ranks add up their targets, but no torch.distributed job is running. Start "
                    "one, or leave out count=False."
                )
            total = job.sum(total)
        return total.clamp(min=1)


class Uncounted(dict[str, Any]):
    """A batch of tensors that knows its step. A copy or a pickle of it is a plain dict."""

    targets: StepTargets

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def with_targets(job: Callable[[], Job | None] | None, batches: list[Any]) -> list[Any]:
    """All this process's batches of a step, each of which then knows it."""
    targets, known = StepTargets(batches, job), list(map(Uncounted, batches))
    for batch in known:
        batch.targets = targets
    return known
