"""A Loader in a loop that uses Hugging Face Accelerate."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from infeed.feed.loader import Loader
from infeed.feed.state import STATE_FILE
from infeed.integrations import trainers
from infeed.integrations.hooks import wrap
from infeed.integrations.hooks.accelerate import end_steps_when

__all__ = ["attach"]


class _Pace:
    """Makes `accelerator.accumulate` end a step where the loader does, and not after a fixed number of batches."""

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self._loader = loader
        self._left = 0  # batches of a step that was handed out whole, which the loader is past already
        wrap(loader, steps=self._steps)
        end_steps_when(accelerator, self._ends_step)

    def _steps(self, steps: Callable[[], Iterator[list[Any]]]) -> Iterator[list[Any]]:
        for step in steps():
            self._left = len(step)
            yield step

    def _ends_step(self) -> bool:
        self._left = max(0, self._left - 1)
        return not self._left and self._loader.is_between_steps


def attach(accelerator: Any, loader: Loader) -> Loader:
    """Make `loader` the training data of `accelerator`, and return it. Call this before `accelerator.prepare`.

    The accelerator then accumulates gradients over the loader's steps, and `save_state` and `load_state` include the
    loader. Accelerate averages over a step's shards, so multiply a loss that is a share of the step's by `shards`.
    """
    parallelism = accelerator.parallelism_config
    trainers.check_ranks(loader, parallelism.data_parallel_size if parallelism else accelerator.num_processes, "loader")
    name = "gradient_accumulation_steps"
    if (deepspeed := getattr(accelerator.state, "deepspeed_plugin", None)) is not None:
        trainers.check_deepspeed(loader, deepspeed.get_value(name), f"{name} in DeepSpeed's configuration")
    steps = trainers.accumulation_for(loader, accelerator.gradient_accumulation_steps, name)
    accelerator.gradient_accumulation_steps = steps
    if loader.settings.per_step is not None:
        _Pace(accelerator, loader)

    def save(models: Any, weights: Any, folder: str) -> None:
        if not loader.is_between_steps:
            raise RuntimeError(
                "save_state was called inside a step, whose gradients a checkpoint does not hold. Call it when "
                "accelerator.sync_gradients is true."
            )
        accelerator.step = 0  # It is saved too, and must start a step whatever the next run accumulates.
        each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if each_node else accelerator.is_main_process:
            trainers.save_state(loader, Path(folder, STATE_FILE))

    def load(models: Any, folder: str) -> None:
        remedy = "Call attach after load_state to start the data afresh."
        trainers.load_state(loader, Path(folder, STATE_FILE), remedy)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return loader
