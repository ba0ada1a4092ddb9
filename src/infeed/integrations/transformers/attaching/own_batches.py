"""A trainer that keeps its own batches, and computes each of their tokens once.

Its DataLoader, its collator and its loop are untouched, so the order, the processes' shares and resuming are its own.
The loop hands each batch of a step to `training_step`. Where the step is regrouped, that runs some of the step's passes
in place of the batch.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from infeed.arrays.types import Ints
from infeed.collate.base import Batch, check_function_can
from infeed.collate.marks import ATTENTION
from infeed.integrations.hooks import Method, trl, wrap
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.trainers import in_turns
from infeed.integrations.transformers.attaching.media import IMAGES
from infeed.integrations.transformers.attaching.regrouping import Regrouping
from infeed.integrations.transformers.attaching.sums import known_sum
from infeed.integrations.transformers.attaching.trainer_models import TrainerModels, obstacle_to_compacting
from infeed.integrations.transformers.passes import Runner, Turn, has_static_graph
from infeed.integrations.transformers.towers import with_towers
from infeed.planning.policy import Policy
from infeed.store.dimensions import TOKENS

_LOG = logging.getLogger("infeed")


def _counts_passes(trainer: Any) -> str | None:
    """What would notice if a step had more or fewer backward passes."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed counts on equally many passes in every step"
    if hooks.steps_in_backward(trainer.model):
        return "the optimiser or a hook acts on the gradient of each pass"
    return None


class OwnBatches:
    """What `attach` leaves as `trainer.infeed`.

    Attributes:
        batches: This process's batches of the latest step, as the trainer made them.
        reason: Why the latest run could not regroup its steps, or None.
    """

    def __init__(self, trainer: Any, policy: Policy | None) -> None:
        if policy is not None:
            check_function_can(policy, joins_shards=False)
            if policy.oversize != "error":
                raise ValueError(
                    'oversize="drop" would change the steps. An example over the limit gets a pass of its own.'
                )
        self.batches: list[Any] = []
        self.reason: str | None = None
        self._trainer, self._policy = trainer, policy
        self._models, self._runner = TrainerModels(trainer), Runner(trainer, self._running)
        self._generates = trl.trl_class(trainer) in trl.GENERATING and trl.has_known_names(trainer)
        self._state: Any = None  # the trainer's, which each run makes anew
        self._regrouping: Regrouping | None = None
        self._losses: list[Any] = []  # of the step's batches that the loop has handed over
        self._has_rollouts = False  # in `batches`, in place of the prompts
        self._turns: list[Turn] = []  # what runs in place of the batches, if anything does
        self._stretch = 1.0  # the cells of the batches for each cell of those passes
        wrap(trainer, get_batch_samples=self._take_step, training_step=self._take_turn)
        trl.wrap_scoring(trainer, self._score)

    def _take_step(self, get_batch_samples: Method, *args: Any, **kwargs: Any) -> Any:
        batches, num_items = get_batch_samples(*args, **kwargs)
        if batches:
            self.batches, self._losses, self._has_rollouts, self._turns = list(batches), [], False, []
        return batches, num_items

    def _take_turn(self, training_step: Method, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if (at := len(self._losses)) == len(self.batches):  # The call is not the loop's.
            return training_step(model, inputs, num_items_in_batch)
        if self._state is not self._trainer.state:
            self._begin_run()
        if at == 0:
            self._arrange(num_items_in_batch)
        if self._turns:
            with self._models.counting(self._stretch):
                loss = self._runner.run(training_step, model, self._turns[at], len(self._turns))
        else:
            loss = self._train_on(training_step, model, at, inputs, num_items_in_batch)
        if at == len(self.batches) - 1 and self._models.end_step():
            loss = self._repeat_step(training_step, model, num_items_in_batch) - sum(self._losses)
        self._losses.append(loss)
        return loss

    def _begin_run(self) -> None:
        """By the first step, the model is wrapped and has its optimiser."""
        trainer = self._trainer
        self._state, self._regrouping, self.reason = trainer.state, None, None
        obstacle = _counts_passes(trainer)
        self._models.begin_run(may_repeat_steps=obstacle is None)
        if has_static_graph(trainer.model_wrapped):
            obstacle = "the graph is static"
        if isinstance(loss := obstacle or obstacle_to_compacting(trainer) or known_sum(trainer), str):
            self._leave_batches(loss)
        else:
            self._regrouping = Regrouping(trainer, loss, self._policy)

    def _leave_batches(self, reason: str) -> None:
        if self._policy is not None and self.reason is None and self._trainer.is_world_process_zero():
            _LOG.warning("%r does not apply, and the trainer's batches stay as they are: %s.", self._policy, reason)
        self.reason = reason

    def _arrange(self, num_items: Any) -> None:
        """This waits for the step's first turn, since a resumed loop restores the random state only just before it."""
        trainer, regrouping = self._trainer, self._regrouping
        if regrouping is None or not regrouping.may_gain(len(self.batches)):
            return
        if self._generates:
            trainer.model_wrapped.train()
            if callable(getattr(trainer.optimizer, "train", None)):  # A schedule-free one changes the weights.
                trainer.optimizer.train()
            with self._models.counting():
                self.batches, self._has_rollouts = trl.rollouts_of(trainer, self.batches), True
        if (found := regrouping.passes(self.batches, num_items)) is not None:
            self._turns, self._stretch = list(map(Turn, in_turns(found[0], len(self.batches)))), found[1]
        elif self._policy is not None:
            self._leave_batches("a step has fields that cannot be divided by example")

    @contextmanager
    def _running(self, model: Any, inputs: Batch) -> Iterator[None]:
        is_last = inputs is self._turns[-1][-1].inputs
        with (
            trl.given_rollouts(self._trainer, is_last) if self._has_rollouts else nullcontext(),
            with_towers(model, inputs),
        ):
            yield

    def _train_on(self, training_step: Method, model: Any, at: int, inputs: Any, num_items: Any) -> Any:
        """Train on one of the trainer's own batches."""
        with self._models.counting():
            if self._has_rollouts:
                with trl.given_rollouts(self._trainer, is_last=at == len(self.batches) - 1):
                    return training_step(model, self.batches[at], num_items)
            loss = training_step(model, inputs, num_items)
        self.batches[at] = (self._generates and trl.latest_rollouts(self._trainer)) or inputs
        return loss

    def _repeat_step(self, training_step: Method, model: Any, num_items: Any) -> Any:
        model.zero_grad()
        self._has_rollouts = self._generates
        loss = sum(self._train_on(training_step, model, *batch, num_items) for batch in enumerate(self.batches))
        self._models.end_step()
        return loss

    def _score(self, score: Method, model: Any, tokens: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        """GRPO and RLOO score all rollouts with the old and the reference model, a batch at a time."""
        size, regrouping = kwargs.get("batch_size"), self._regrouping
        if (
            not size
            or torch.is_grad_enabled()
            or regrouping is None
            or not regrouping.may_gain(-(-len(tokens) // size))
        ):
            return score(model, tokens, mask, *args, **kwargs)
        batches = [{TOKENS: x, ATTENTION: y} for x, y in zip(tokens.split(size), mask.split(size), strict=True)]
        images = kwargs.get(IMAGES) or []
        for number, batch in enumerate(batches if images else ()):
            batch[IMAGES] = images[number * size :][:size]
        is_known = all(value is None for name, value in kwargs.items() if name not in ("batch_size", IMAGES))
        if (groups := regrouping.rows_to_score(batches if is_known else [])) is None:
            return score(model, tokens, mask, *args, **kwargs)

        def scores(rows: Ints) -> Any:
            own = {IMAGES: [images[row] for row in rows]} if images else {}
            return score(model, tokens[rows], mask[rows], *args, **kwargs | own | {"batch_size": None})

        parts = list(map(scores, groups))
        back = np.argsort(np.concatenate(groups))
        return tuple(None if values[0] is None else torch.cat(values)[back] for values in zip(*parts, strict=True))
