"""The private names of TRL, from 1.0 and tested up to 1.20: its loss, and its logs when a step's passes differ in size.

TRL itself is never imported here.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from infeed.collate.base import Batch
from infeed.integrations.hooks import require, setting

KNOWN = ("SFTTrainer", "DPOTrainer", "RewardTrainer")
LOSS_METHODS = ("_compute_loss",)  # beside those of Transformers
_EXTREMES = {"min_reward": min, "max_reward": max}


def trl_class(trainer: Any) -> str | None:
    """The name of the class of TRL's that `trainer` is or derives from."""
    return next((kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")), None)


def _tokens_behind(inputs: Batch, targets: Any) -> dict[str, Any]:
    """For the metrics that are means over tokens, how many."""
    if "completion_mask" not in inputs:
        return {"entropy": targets, "mean_token_accuracy": targets}
    chosen, rejected = (side.sum() for side in inputs["completion_mask"][:, 1:].chunk(2))
    sides = {"logits/chosen": chosen, "logits/rejected": rejected}
    return sides | {"entropy": chosen + rejected, "mean_token_accuracy": chosen}


def _own(tensors: Any, **_: Any) -> Any:
    return recursively_apply(torch.atleast_1d, tensors)


class StepMetrics:
    """TRL gathers equally many rows from each process, and logs the plain mean of its passes.

    Here each pass is measured on its own process, and the step's are weighed together at its end.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._applies = trainer, trl_class(trainer) in KNOWN
        if self._applies:
            require(sys.modules["trl"], "1.0", f"attach for {trl_class(trainer)}")
        self._found: list[tuple[str, float, float]] = []  # name, value and weight

    @contextmanager
    def of_pass(self, inputs: Batch, weight: Any, targets: Any) -> Iterator[None]:
        if not self._applies:
            yield
            return
        trainer, own = self._trainer, defaultdict[str, list[float]](list)
        with (
            setting(trainer, _metrics=trainer._metrics | {"train": own}, _total_train_tokens=0),
            setting(trainer.accelerator, gather=_own, gather_for_metrics=_own),
        ):
            yield
        weights = _tokens_behind(inputs, targets)
        self._found += [(name, value, float(weights.get(name, weight))) for name in own for value in own[name]]

    def end_step(self, turns: int) -> None:
        if not self._applies:
            return
        trainer, by_name = self._trainer, defaultdict(list)
        for name, *entry in gather_object(self._found):
            by_name[name].append(entry)
        self._found, logged = [], trainer._metrics["train"]
        for name, entries in by_name.items():
            values, weights = zip(*entries, strict=True)
            if name == "num_tokens":
                trainer._total_train_tokens += sum(values)
                logged[name] = [trainer._total_train_tokens]
            else:
                mean = sum(value * weight for value, weight in entries) / (sum(weights) or 1)
                logged[name] += [_EXTREMES[name](values) if name in _EXTREMES else mean] * turns
