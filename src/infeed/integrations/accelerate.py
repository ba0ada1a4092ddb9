"""A Loader in a loop that uses Hugging Face Accelerate."""

from pathlib import Path
from typing import Any

from infeed.feed.loader import Loader
from infeed.integrations.trainers import STATE_FILE, accumulation_for, check_ranks, load_state, save_state

__all__ = ["attach"]


def attach(accelerator: Any, loader: Loader) -> Loader:
    """Make `loader` the training data of `accelerator`, and return it. Call this before `accelerator.prepare`.

    The accelerator then accumulates gradients over the loader's steps, and `save_state` and `load_state` include the
    loader. Accelerate averages over a step's shards, so multiply a loss that is a share of the step's by `shards`.
    """
    parallelism = accelerator.parallelism_config
    check_ranks(loader, parallelism.data_parallel_size if parallelism else accelerator.num_processes, "loader")
    steps = accumulation_for(loader, accelerator.gradient_accumulation_steps, "gradient_accumulation_steps")
    accelerator.gradient_accumulation_steps = steps

    def save(models: Any, weights: Any, folder: str) -> None:
        if loader.handed_out % steps:
            raise RuntimeError(
                "save_state was called inside a step, whose gradients a checkpoint does not hold. Call it when "
                "accelerator.sync_gradients is true."
            )
        accelerator.step = 0  # It is saved too, and must start a step whatever the next run accumulates.
        each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if each_node else accelerator.is_main_process:
            save_state(loader, Path(folder, STATE_FILE))

    def load(models: Any, folder: str) -> None:
        load_state(loader, Path(folder, STATE_FILE), "Call attach after load_state to start the data afresh.")

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return loader
