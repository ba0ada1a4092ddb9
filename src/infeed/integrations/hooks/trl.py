"""The private names of TRL, from 1.0 and tested up to 1.21: its losses, its rollouts, and its logs of a step's passes.

TRL itself is never imported here.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from infeed.collate.base import Batch
from infeed.integrations.hooks import Method, setting, wrap

# Beside those of Transformers, the methods in which a subclass could make an example's loss depend on its batch.
LOSS_METHODS = (
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
    "_get_last_hidden_state",
    "get_off_policy_mask",
    "get_gamma_weights",
)
GENERATING = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")
_LOGGING = ("_metrics", "_total_train_tokens")
_BUFFERING = ("_metrics", "_step", "_buffered_inputs", "_current_train_step_time")


def trl_class(trainer: Any) -> str | None:
    """The name of the class of TRL's that `trainer` is or derives from. An experimental one has its module in front."""
    kind = next((kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")), None)
    if kind is None:
        return None
    return kind.__name__ if kind.__module__.startswith("trl.trainer.") else f"{kind.__module__}.{kind.__name__}"


def has_known_names(trainer: Any) -> bool:
    """Whether this trainer of TRL's has all that is used here."""
    return all(hasattr(trainer, name) for name in (_BUFFERING if trl_class(trainer) in GENERATING else _LOGGING))


def has_fused_head() -> bool:
    """Whether TRL's trainers score labels themselves, a few cells at a time. Earlier ones made all logits."""
    return hasattr(sys.modules.get("trl.trainer.utils"), "add_fused_lm_head")


def rewards_entropy(trainer: Any) -> bool:
    """Whether GRPO adds the mean entropy of each batch to its loss, or may."""
    return bool(getattr(trainer, "_entropy_bonus_enabled", hasattr(trainer.args, "entropy_coef")))


def rollouts_of(trainer: Any, prompts: list[Any]) -> list[Batch]:
    """The batches that the next turns of a generating trainer would train on. This uses those turns up."""
    started, batches = time.perf_counter(), []
    for batch in prompts:
        batches.append(trainer._prepare_inputs(batch))
        trainer._step += 1
    trainer._current_train_step_time += time.perf_counter() - started
    return batches


def latest_rollouts(trainer: Any) -> Any:
    """The batch that a generating trainer has just trained on, unless a subclass keeps that elsewhere."""
    buffer = trainer._buffered_inputs
    return buffer and buffer[(trainer._step - 1) % len(buffer)]


def given_rollouts(trainer: Any, is_last: bool) -> AbstractContextManager[None]:
    """A context in which `training_step` takes rollouts in place of prompts. The step's last pass logs its time."""
    return setting(trainer, _prepare_inputs=dict, _step=-1 if is_last else 0)


def wrap_scoring(trainer: Any, wrapper: Method) -> None:
    """Wrap the method, if there is one, that gives the log-probabilities of rollouts in chunks of `batch_size`."""
    if hasattr(trainer, "_get_per_token_logps_and_entropies"):
        wrap(trainer, _get_per_token_logps_and_entropies=wrapper)


def _weight_of(name: str, trainer: Any, inputs: Batch, weight: Any, targets: Any) -> Any:
    """How much a pass counts in a metric: by the tokens or rollouts that it is a mean over, or else as in the loss."""
    if trl_class(trainer) in GENERATING:
        by_rollout = getattr(trainer, "importance_sampling_level", "sequence") == "sequence"
        if name == "vespo/phi_seq_mean" or (by_rollout and "clip_ratio" in name):
            return len(inputs["completion_mask"])
        return (inputs["completion_mask"] * inputs.get("tool_mask", 1)).sum()
    if "completion_mask" not in inputs:
        return targets if name in ("entropy", "mean_token_accuracy") else weight
    chosen, rejected = (side.sum() for side in inputs["completion_mask"][:, 1:].chunk(2))
    sides = {"logits/chosen": chosen, "logits/rejected": rejected, "mean_token_accuracy": chosen}
    return chosen + rejected if name == "entropy" else sides.get(name, weight)


def _combined(name: str, entries: list[tuple[float, float]]) -> float:
    """The step's value of a metric, from each pass's value and weight."""
    entries = [entry for entry in entries if not math.isnan(entry[0])] or entries
    words = name.replace("/", "_").split("_")
    if "min" in words or "max" in words:
        return (min if "min" in words else max)(value for value, _ in entries)
    return sum(value * weight for value, weight in entries) / (sum(weight for _, weight in entries) or 1)


def _own(tensors: Any, **_: Any) -> Any:
    return recursively_apply(torch.atleast_1d, tensors)


class StepMetrics:
    """TRL gathers equally many rows from each process, and logs the plain mean of its passes.

    Here each pass is measured on its own process, and the step's are weighed together at its end.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._applies = trainer, trl_class(trainer) is not None and has_known_names(trainer)
        self._found: list[tuple[str, float, float]] = []  # name, value and weight

    @contextmanager
    def of_pass(self, inputs: Batch, weight: Any, targets: Any) -> Iterator[None]:
        if not self._applies:
            yield
            return
        trainer, own = self._trainer, defaultdict[str, list[float]](list)
        counter = {} if trl_class(trainer) in GENERATING else {"_total_train_tokens": 0}
        with (
            setting(trainer, _metrics=trainer._metrics | {"train": own}, **counter),
            setting(trainer.accelerator, gather=_own, gather_for_metrics=_own, reduce=_own),
        ):
            yield
        for name, values in own.items():
            self._found += [
                (name, value, float(_weight_of(name, trainer, inputs, weight, targets))) for value in values
            ]

    def end_step(self, turns: int) -> None:
        if not self._applies:
            return
        trainer, by_name = self._trainer, defaultdict(list)
        for name, value, weight in gather_object(self._found):
            by_name[name].append((value, weight))
        self._found, logged = [], trainer._metrics["train"]
        for name, entries in by_name.items():
            total = sum(value for value, _ in entries)
            if name == "num_tokens":
                trainer._total_train_tokens += total
                logged[name] = [trainer._total_train_tokens]
            elif name == "step_time":
                logged[name].append(total / trainer.accelerator.num_processes)
            else:
                logged[name] += [_combined(name, entries)] * turns
