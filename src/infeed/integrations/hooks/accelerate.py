"""The private names of Accelerate, from 1.10 and tested up to 1.16."""

from collections.abc import Callable
from typing import Any

import accelerate

from infeed.errors import require

require(accelerate, "1.10", "infeed.integrations.accelerate")


def end_steps_when(accelerator: Any, ends_step: Callable[[], bool]) -> None:
    """Make `accelerator.accumulate` ask for each batch whether it ends a step, in place of counting batches."""

    def decide() -> None:
        accelerator.sync_gradients = ends_step()

    accelerator._do_sync = decide
