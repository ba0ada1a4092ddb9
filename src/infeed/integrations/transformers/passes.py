"""Running steps of any number of weighed passes in a Trainer, whose loop takes equally many turns for each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from infeed.collate.base import Batch
from infeed.integrations.hooks import Method, setting, wrap
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.hooks.trl import StepMetrics
from infeed.integrations.trainers import in_turns
from infeed.integrations.transformers.loss import Weighed, weigh
from infeed.integrations.transformers.models import ctc_reduction, has_shared_loss, unwrapped


class ForwardPass(NamedTuple):
    """One forward and backward pass."""

    inputs: Batch
    weight: Any  # of what `compute_loss` returns
    num_items: Any  # which that gets as `num_items_in_batch`
    targets: Any


class Turn(list[ForwardPass]):
    """What the loop takes for one batch."""


class Passes(ABC):
    """Wraps methods of one trainer. Each wrapper gets the method that it replaces first."""

    def __init__(self, trainer: Any) -> None:
        if trainer.args.n_gpu > 1:
            raise ValueError("DataParallel would cut batches apart. Start a process for each GPU, with torchrun.")
        if trainer.get_sp_size() > 1:
            raise ValueError("DeepSpeed's sequence parallelism deals out a DataLoader's batches itself. Turn it off.")
        self.trainer, self._metrics, self._turns = trainer, StepMetrics(trainer), 1
        self.ctc = ctc_reduction(trainer.model)
        self.shifts = hooks.has_causal_loss(trainer) and has_shared_loss(unwrapped(trainer.model))
        wrap(
            trainer, get_batch_samples=self._take_step, training_step=self._take_turn, floating_point_ops=_for_each_pass
        )
        hooks.wrap_token_counter(trainer, _for_each_pass)

    @abstractmethod
    def next_step(self, batches: Iterator[Any], turns: int) -> tuple[list[ForwardPass], int]:
        """The passes of the next step, equally many in all processes, and the turns that it has of those asked for."""

    def running(self, model: Any, inputs: Batch) -> AbstractContextManager[Any]:
        """The context of a pass."""
        return nullcontext()

    def weighed(self, batch: Any) -> Weighed:
        return weigh(batch, self.ctc, self.shifts)

    def _take_step(self, _: Method, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[Any, None]:
        passes, self._turns = self.next_step(epoch_iterator, num_batches)
        return list(map(Turn, in_turns(passes, self._turns))), None

    def _take_turn(self, training_step: Method, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, Turn):
            return training_step(model, inputs, num_items_in_batch)
        accelerator, loss = self.trainer.accelerator, torch.zeros((), device=self.trainer.args.device)
        # In all turns but a step's last, the loop holds the gradients back itself.
        is_last = accelerator.sync_gradients
        holds_back = is_last and not accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        for one in inputs:
            with accelerator.no_sync(model) if holds_back and one is not inputs[-1] else nullcontext():
                loss = loss + self._run(training_step, model, one)
        if is_last:
            self._metrics.end_step(self._turns)
        return loss

    def _run(self, training_step: Method, model: Any, one: ForwardPass) -> Any:
        compute_loss = self.trainer.compute_loss

        def weighed_loss(*args: Any, **kwargs: Any) -> Any:
            found = compute_loss(*args, **kwargs)
            return (found[0] * one.weight, *found[1:]) if isinstance(found, tuple) else found * one.weight

        with (
            self.running(model, one.inputs),
            self._metrics.of_pass(one.inputs, one.weight, one.targets),
            setting(self.trainer, compute_loss=weighed_loss),
        ):
            return training_step(model, dict(one.inputs), one.num_items)


def _for_each_pass(count: Method, inputs: Any) -> Any:
    return sum(count(one.inputs) or 0 for one in inputs) if isinstance(inputs, Turn) else count(inputs)
