"""The compacted models of a trainer: what they save, and whether its loss reads the padding that they leave out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from infeed.integrations.hooks import Method, wrap
from infeed.integrations.transformers.attaching.sums import models_of, own_loss
from infeed.integrations.transformers.compaction.forward import Compaction
from infeed.integrations.transformers.compaction.model import compact, compaction_of, switched, uncompact

_LOGGED = ("tokens_computed", "tokens_saved")


def obstacle_to_compacting(trainer: Any) -> str | None:
    if trainer.args.n_gpu > 1:
        return "DataParallel copies the model for each batch"
    if trainer.get_cp_size() * trainer.get_sp_size() > 1:
        return "each process has only a part of a row"
    if trainer.args.device.type == "xla" or trainer.accelerator.mixed_precision == "fp8":
        return "the device or the precision needs the shapes that the collator makes"
    return None


class TrainerModels:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._compactions: list[Compaction] = []  # of this run
        self._counted = np.zeros(3)  # of this step in this process: cells, tokens, and those computed
        self._totals = np.zeros(2, np.int64)  # as they are logged
        self._is_padding_read: bool | None = None  # It is not known until there has been some in a step.
        for model in models_of(trainer):
            self._compact(model)
        wrap(trainer, call_model_init=self._new_model, prediction_step=self._predict, log=self._log)

    def _compact(self, model: Any) -> Any:
        return model if obstacle_to_compacting(self._trainer) else compact(model)

    def _new_model(self, call_model_init: Method, *args: Any, **kwargs: Any) -> Any:
        self._is_padding_read = None
        return self._compact(call_model_init(*args, **kwargs))

    def begin_run(self, may_repeat_steps: bool) -> None:
        """The totals of a resumed run go on from its last log."""
        trainer = self._trainer
        if not may_repeat_steps and own_loss(trainer):
            for model in models_of(trainer):
                uncompact(model)
        self._compactions = list({id(one): one for one in map(compaction_of, models_of(trainer)) if one}.values())
        last: dict[str, int] = next((log for log in reversed(trainer.state.log_history) if _LOGGED[0] in log), {})
        self._totals = np.array([last.get(name, 0) for name in _LOGGED], np.int64)

    @contextmanager
    def counting(self, stretch: float = 1.0) -> Iterator[None]:
        """A context of training. The trainer alone would have given the models `stretch` times their cells."""

        def counts() -> Any:
            return np.sum([[one.cells * stretch, one.tokens, one.computed] for one in self._compactions], axis=0)

        before = counts()
        yield
        self._counted += counts() - before

    def end_step(self) -> bool:
        """Whether the step must be repeated, since its loss has read padding. From then on that is computed."""
        if not self._compactions:
            return False
        trainer, was_read = self._trainer, any(one.padding_was_read for one in self._compactions)
        own = torch.tensor([*map(round, self._counted), was_read], device=trainer.args.device)
        cells, tokens, computed, readers = trainer.accelerator.reduce(own, "sum").tolist()
        self._counted[:] = 0
        if readers and not self._is_padding_read:
            self._is_padding_read = True
            for one in self._compactions:  # A teacher gets no gradient, but its padding is read with the student's.
                one.note_padding(torch.ones(()))
            return True
        if self._is_padding_read is None and cells > tokens:
            self._is_padding_read = False
        self._totals += np.array([computed, cells - computed]) // trainer.get_tp_size()
        return False

    def _predict(self, prediction_step: Method, *args: Any, **kwargs: Any) -> Any:
        """Only a gradient shows what a loss reads. Until one has, a loss of the user's own gets plain models."""
        with ExitStack() as undo:
            if self._is_padding_read is None and own_loss(self._trainer):
                for model in models_of(self._trainer):
                    undo.enter_context(switched(model, on=False))
            return prediction_step(*args, **kwargs)

    def _log(self, log: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._compactions and logs.keys() & {"loss", "train_loss"}:
            logs.update(zip(_LOGGED, self._totals.tolist(), strict=True))
        return log(logs, *args, **kwargs)
