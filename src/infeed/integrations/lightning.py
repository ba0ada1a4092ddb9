"""Loaders for Lightning's Trainer."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from lightning.pytorch import LightningDataModule

from infeed.collate.base import Item
from infeed.feed.loader import Loader
from infeed.feed.to_torch import TorchHost
from infeed.integrations.trainers import accumulation_for, check_ranks, restart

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
        self._training: Loader | None = None
        self._saved: dict[str, Any] | None = None

    def _make(self, name: str) -> Loader:
        if (maker := self._makers[name]) is None:
            raise ValueError(f"Lightning asks for {name} data, and this DataModule has none. Pass {name}= to it.")
        check_ranks(loader := maker(), self.trainer.world_size, f"What {name}= returns")
        if not loader.has_length:
            raise TypeError("Lightning's DataModule needs the whole data, and a stream has no known length.")
        return loader

    def train_dataloader(self) -> "_Training":
        self._training = loader = self._make("train")
        given = self.trainer.accumulate_grad_batches
        self.trainer.accumulate_grad_batches = accumulation_for(loader, given, "accumulate_grad_batches")
        saved, self._saved = self._saved, None
        return _Training(loader, self.trainer, saved)

    def val_dataloader(self) -> "_Whole | list[Any]":
        return [] if self._makers["val"] is None else _Whole(self._make("val"))

    def test_dataloader(self) -> "_Whole":
        return _Whole(self._make("test"))

    def state_dict(self) -> dict[str, Any]:
        return self._saved or (self._training.state_dict() if self._training else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning also loads a checkpoint to validate or test, which must not move a later fit.
        self._saved = state_dict if self.trainer.state.fn == "fit" else None


class _Whole:
    """The whole first epoch at every pass, even after one that stopped early, as the sanity check does."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._length = loader, len(loader)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        restart(self._loader)
        yield from map(TorchHost().send, self._loader)


class _Training(_Whole):
    """Lightning takes the length once, and counts items itself. After a restore, its count is set to suit the rest."""

    def __init__(self, loader: Loader, trainer: Any, saved: dict[str, Any] | None) -> None:
        super().__init__(loader)
        self._trainer, self._restored, self._epoch = trainer, saved is not None, 0
        if saved is not None:
            loader.load_state_dict(saved)

    def __iter__(self) -> Iterator[Item]:
        if self._loader.epoch == self._epoch:
            yield from map(TorchHost().send, self._loader)

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        loader, self._epoch = self._loader, epoch
        restored, self._restored = self._restored, False
        if not restored or loader.epoch < epoch:
            restart(loader, epoch)
        if restored:
            left = len(loader) - loader.handed_out if loader.epoch == epoch else 0
            if left > self._length:
                raise ValueError(
                    f"The rest of epoch {epoch} takes {left} items with these settings, and a whole epoch only "
                    f"{self._length}, which Lightning cannot count. Resume with the settings of the checkpoint."
                )
            progress = self._trainer.fit_loop.epoch_loop.batch_progress
            progress.current.increment_by(self._length - left - progress.current.ready)
            progress.is_last_batch = not left

    # The DataModule holds the state, as Lightning restores that in every case. These tell it that there is one.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
