"""Running steps of any number of weighed passes in a Trainer, whose loop takes equally many turns for each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from infeed.collate.base import Batch
from infeed.integrations.hooks import Method, setting, wrap
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.hooks.trl import StepMetrics
from infeed.integrations.trainers import in_turns
from infeed.integrations.transformers.loss import Weighed, shifts_labels, weigh
from infeed.integrations.transformers.models import ctc_reduction


class ForwardPass(NamedTuple):
    """One forward and backward pass."""

    inputs: Batch
    weight: Any  # of what `compute_loss` returns
    num_items: Any  # which that gets as `num_items_in_batch`
    targets: Any


class Turn(list[ForwardPass]):
    """The passes that take the place of one batch in the loop."""


def has_static_graph(model: Any) -> bool:
    """DistributedDataParallel then fails if its first pass holds the gradients back."""
    return bool(getattr(model, "static_graph", False))


class Runner:
    """Runs the passes of a turn through the trainer's own `training_step`, each in the context `running` gives."""

    def __init__(self, trainer: Any, running: Callable[[Any, Batch], AbstractContextManager[Any]]) -> None:
        self._trainer, self._running, self._metrics = trainer, running, StepMetrics(trainer)

    def run(self, training_step: Method, model: Any, turn: Turn, turns: int) -> Any:
        """The sum of the passes' losses. The step has so many `turns`."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        # In all turns but a step's last, the loop holds the gradients back itself.
        is_last, loss = accelerator.sync_gradients, torch.zeros((), device=trainer.args.device)
        for one in turn:
            holds_back = is_last and one is not turn[-1] and self._may_hold_back(model)
            with accelerator.no_sync(model) if holds_back else nullcontext():
                loss = loss + self._run(training_step, model, one)
        if is_last:
            self._metrics.end_step(turns)
        return loss

    def _may_hold_back(self, model: Any) -> bool:
        """FSDP would keep whole gradients meanwhile, for which a run without accumulation has no room."""
        trainer = self._trainer
        syncs = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        return not (syncs or trainer.is_fsdp_enabled or has_static_graph(model))

    def _run(self, training_step: Method, model: Any, one: ForwardPass) -> Any:
        compute_loss = self._trainer.compute_loss

        def weighed_loss(*args: Any, **kwargs: Any) -> Any:
            found = compute_loss(*args, **kwargs)
            loss = found[0] if isinstance(found, tuple) else found
            weight = torch.as_tensor(one.weight, device=loss.device)
            loss = torch.where(weight > 0, loss, 0) * weight  # A mean over no targets is NaN.
            return (loss, *found[1:]) if isinstance(found, tuple) else loss

        with (
            self._running(model, one.inputs),
            self._metrics.of_pass(one.inputs, one.weight, one.targets),
            setting(self._trainer, compute_loss=weighed_loss),
        ):
            return training_step(model, dict(one.inputs), one.num_items)


class Passes(ABC):
    """Gives a trainer's loop turns in place of batches. Each wrapper gets the method that it replaces first."""

    def __init__(self, trainer: Any) -> None:
        if trainer.args.n_gpu > 1:
            raise ValueError("DataParallel would cut batches apart. Start a process for each GPU, with torchrun.")
        if trainer.get_sp_size() > 1:
            raise ValueError("DeepSpeed's sequence parallelism deals out a DataLoader's batches itself. Turn it off.")
        self.trainer, self._runner, self._turns = trainer, Runner(trainer, self.running), 1
        self.ctc = ctc_reduction(trainer.model)
        self.shifts: bool | None = None  # The first batch shows it.
        wrap(
            trainer, get_batch_samples=self._take_step, training_step=self.take_turn, floating_point_ops=_for_each_pass
        )
        hooks.wrap_token_counter(trainer, _for_each_pass)

    @abstractmethod
    def next_step(self, batches: Iterator[Any], turns: int) -> tuple[list[ForwardPass], int]:
        """The passes of the next step, equally many in all processes, and the turns that it has of those asked for."""

    def running(self, model: Any, inputs: Batch) -> AbstractContextManager[Any]:
        """The context of a pass."""
        return nullcontext()

    def weighed(self, batch: Any) -> Weighed:
        if self.shifts is None:
            inputs = hooks.on_device(self.trainer, weigh(batch, self.ctc).inputs)
            self.shifts = shifts_labels(self.trainer.model, inputs)
        return weigh(batch, self.ctc, self.shifts)

    def _take_step(self, _: Method, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[Any, None]:
        passes, self._turns = self.next_step(epoch_iterator, num_batches)
        if len(passes) > self._turns and hooks.steps_in_backward(self.trainer.model):
            raise ValueError(
                f"The optimiser steps in each backward pass, and this step has {len(passes)}. Leave per_step out of "
                "the Loader, or use an optimiser that accumulates gradients."
            )
        return list(map(Turn, in_turns(passes, self._turns))), None

    def take_turn(self, training_step: Method, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, Turn):
            return training_step(model, inputs, num_items_in_batch)
        return self._runner.run(training_step, model, inputs, self._turns)


def _for_each_pass(count: Method, inputs: Any) -> Any:
    return sum(count(one.inputs) or 0 for one in inputs) if isinstance(inputs, Turn) else count(inputs)
