"""The private names of Lightning, and the insides of its loops, from 2.5 and tested up to 2.6."""

from functools import partial
from typing import Any

import lightning
from lightning.pytorch.loops import utilities

from infeed.errors import require
from infeed.integrations.hooks import Method, wrap

require(lightning, "2.5", "infeed.integrations.lightning")


class Turn(list[Any]):
    """Batches that Lightning takes for one, since it counts on equally many in every step."""


def accept_turns(trainer: Any) -> None:
    """Make the trainer run `training_step` and go backward for each batch of a Turn."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    if "_make_closure" not in vars(loop):
        wrap(loop, _make_closure=partial(_closure_for_turn, trainer.strategy))


def _closure_for_turn(strategy: Any, make: Method, inputs: dict[str, Any], *args: Any) -> Any:
    """Lightning's closure runs `training_step`, clears the gradients if a step begins, and goes backward."""
    if not isinstance(inputs.get("batch"), Turn):
        return make(inputs, *args)
    closures = [make(inputs | {"batch": batch}, *args) for batch in inputs["batch"]]
    for closure in closures[1:]:
        closure._zero_grad_fn = None

    def after_the_others(step: Method) -> Any:
        with utilities._block_parallel_sync_behavior(strategy):
            for closure in closures[:-1]:
                closure()
        return step()

    wrap(closures[-1], _step_fn=after_the_others)
    return closures[-1]


def is_training_on(trainer: Any, data: Any) -> bool:
    """Whether the trainer has taken `data` for its fit."""
    in_use = trainer.fit_loop._combined_loader
    return in_use is not None and data in in_use.flattened


def resize_epoch(trainer: Any, old: int, new: int) -> None:
    """Tell the trainer that its data, whose length it took as `old`, has the length `new`."""
    loop = trainer.fit_loop
    if loop.max_batches == old:  # Otherwise the user has limited it.
        loop.max_batches = loop._combined_loader.limits = loop._data_fetcher.length = new
    if trainer.val_check_batch == old:
        trainer.val_check_batch = new
    iter(loop._data_fetcher)


def set_batches_done(trainer: Any, done: int, length: int) -> None:
    """Set the trainer's count of the batches of this epoch, which has `length` of them."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.current.increment_by(done - progress.current.ready)
    progress.is_last_batch = done == length
