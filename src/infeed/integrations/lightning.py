"""Loaders for Lightning's Trainer."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from lightning.pytorch import LightningDataModule

from infeed.feed.device import TorchHost
from infeed.feed.loader import Loader
from infeed.integrations.hooks import lightning as hooks
from infeed.integrations.trainers import accumulation_for, check_deepspeed, check_ranks, in_turns, logged, restart

__all__ = ["DataModule"]


class DataModule(LightningDataModule):
    """Makes Loaders once Lightning has started its processes, and keeps the training one's place in checkpoints.

    Gradients are accumulated over the loader's steps. Lightning averages over a step's shards, so multiply a loss
    that is a share of the step's by `shards`.

    Args:
        train, val, test: Functions that return a Loader over a source with a length.
    """

    def __init__(
        self,
        train: Callable[[], Loader] | None = None,
        *,
        val: Callable[[], Loader] | None = None,
        test: Callable[[], Loader] | None = None,
    ) -> None:
        super().__init__()
        self._makers = {"train": train, "val": val, "test": test}
        for name, maker in self._makers.items():
            if not (maker is None or callable(maker)):
                raise TypeError(
                    f"{name} must be a function that returns a Loader, as in {name}=lambda: infeed.Loader(...), "
                    "because Lightning starts its processes later."
                )
        self._training: _Training | None = None
        self._saved: dict[str, Any] | None = None

    def _make(self, name: str) -> Loader:
        if (maker := self._makers[name]) is None:
            raise ValueError(f"Lightning asks for {name} data, and this DataModule has none. Pass {name}= to it.")
        # Under tensor parallelism, several processes share each part of the data.
        division = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
        ranks = division.get("num_replicas", self.trainer.world_size)
        check_ranks(loader := maker(), ranks, f"What {name}= returns")
        if ranks < self.trainer.world_size and loader.rank_slice.own != (division["rank"],):
            raise ValueError(
                f"What {name}= returns gives this process shard {loader.rank_slice.own[0]}, but its tensor-parallel "
                f'group needs shard {division["rank"]}. Use Shards(group=device_mesh["data_parallel"].get_group()).'
            )
        if not loader.has_length:
            raise TypeError("Lightning's DataModule needs the whole data, and a stream has no known length.")
        return loader

    def train_dataloader(self) -> "_Training":
        loader, trainer, name = self._make("train"), self.trainer, "accumulate_grad_batches"
        if trainer.strategy.handles_gradient_accumulation:
            check_deepspeed(loader, trainer.accumulate_grad_batches, name)
        trainer.accumulate_grad_batches = accumulation_for(loader, trainer.accumulate_grad_batches, name)
        self._training = _Training(loader, trainer)
        self._hand_over(self._training)
        return self._training

    def _hand_over(self, training: "_Training") -> None:
        saved, self._saved = self._saved, None
        if saved is not None:
            training.restore(saved)

    def val_dataloader(self) -> "_Whole | list[Any]":
        return [] if self._makers["val"] is None else _Whole(self._make("val"))

    def test_dataloader(self) -> "_Whole":
        return _Whole(self._make("test"))

    def state_dict(self) -> dict[str, Any]:
        return self._saved or (self._training.loader.state_dict() if self._training else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning also loads a checkpoint to validate or test, which must not move a later fit.
        self._saved = state_dict if self.trainer.state.fn == "fit" else None
        # Strategies that shard the model restore after `configure_optimizers`, which may have asked for the data.
        if self._training is not None and hooks.is_training_on(self.trainer, self._training):
            self._hand_over(self._training)


class _Whole:
    """The whole first epoch at every pass, even after one that stopped early, as the sanity check does."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._length = loader, len(loader)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        restart(self._loader)
        yield from map(TorchHost().send, self._loader)


class _Training:
    """Lightning takes the length once, and counts batches itself. A restore sets its count to suit the rest."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        self.loader, self._trainer, self._restored, self._epoch = loader, trainer, False, 0
        self._turns = loader.rank_slice.accumulation
        self._length = loader.step_count * self._turns
        if loader.settings.per_step is not None:
            if not trainer.lightning_module.automatic_optimization:
                raise ValueError(
                    "per_step needs automatic optimisation. Otherwise, iterate over loader.steps() yourself."
                )
            hooks.accept_turns(trainer)

    def restore(self, saved: dict[str, Any]) -> None:
        self.loader.load_state_dict(saved)
        self._restored = True

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        if loader.epoch != self._epoch:
            return
        if loader.settings.per_step is None:
            yield from map(self._sent, loader)
        else:
            for step in map(self._sent, loader.steps()):
                yield from map(hooks.Turn, in_turns(step, self._turns))

    def _sent(self, batches: Any) -> Any:
        """The loader's stats are logged on the way, at the steps at which Lightning logs."""
        trainer, every = self._trainer, self._trainer.log_every_n_steps
        if every and not (trainer.global_step + 1) % every and self.loader.is_between_steps:
            for logger in trainer.loggers:
                logger.log_metrics(logged(self.loader), trainer.global_step)
        return TorchHost().send(batches)

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        loader, self._epoch = self.loader, epoch
        restored, self._restored = self._restored, False
        if not restored or loader.epoch < epoch:
            restart(loader, epoch)
        left = (loader.step_count - loader.steps_done) * self._turns if loader.epoch == epoch else 0
        if left > self._length or (left < self._length and not restored):
            # The epochs of a mixture differ in length, and so may the rest of one that was saved under other settings.
            length, self._length = self._length, left
            hooks.resize_epoch(self._trainer, length, left)
        if restored:
            hooks.set_batches_done(self._trainer, self._length - left, self._length)

    # The DataModule holds the state, as Lightning restores that in every case. These tell it that there is one.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
