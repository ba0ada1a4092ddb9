"""A trainer that is fed by a Loader, which decides the steps and keeps its place in the checkpoints."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import transformers

from infeed.collate.base import Batch
from infeed.collate.causal_lm import CausalLM
from infeed.collate.encoder import Encoder
from infeed.feed.device import TorchHost
from infeed.feed.loader import Loader
from infeed.integrations import trainers
from infeed.integrations.hooks import Method, setting, wrap
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.transformers.evaluation import Evaluation, evaluation_loop
from infeed.integrations.transformers.isolation import require_isolation
from infeed.integrations.transformers.loss import predicting_next
from infeed.integrations.transformers.models import embeds_sentences
from infeed.integrations.transformers.passes import ForwardPass, Passes
from infeed.sources.mixture import Mixture


class _Steps:
    """A Loader in the form that the training loop takes. It is no DataLoader, so nothing shards it again."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        self.loader, self._trainer = loader, trainer
        self.dataset = loader.source if loader.has_length else None

    def __len__(self) -> int:
        return self.loader.step_count * int(self._trainer.args.gradient_accumulation_steps)

    def __iter__(self) -> Iterator[Any]:
        """Steps for the loop, and batches for anyone else who looks."""
        return map(TorchHost().send, self.loader.steps() if self._trainer.is_in_train else self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class FromLoader(Passes):
    """The Loader is the trainer's `train_dataset`. Data to evaluate may be Loaders too."""

    def __init__(self, trainer: Any, loader: Loader | None) -> None:
        if trainer.args.batch_eval_metrics or trainer.args.auto_find_batch_size:
            raise ValueError("batch_eval_metrics and auto_find_batch_size need a DataLoader. Leave them out.")
        self.trainer = trainer
        self._ranks = trainer.args.world_size // (trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size())
        if loader is not None:
            self._steps(loader)
        super().__init__(trainer)
        trainer.train_dataset = loader
        trainer.current_gradient_accumulation_steps = 1  # Transformers sets it only when it trains.
        self._checkpoint: str | None = None
        hooks.wrap_loop(
            trainer,
            get_dataloader=self._dataloader,
            train=self._train,
            init_state=self._first_step,
            run_epoch=self._run_epoch,
            save=self._save,
        )
        wrap(
            trainer,
            get_resumed_dataloader=self._resumed,
            set_initial_training_values=self._count_steps,
            evaluation_loop=evaluation_loop,
        )
        if embeds_sentences(trainer):  # Its trainer makes a DataLoader in a way of its own.
            wrap(trainer, get_train_dataloader=lambda _: self._steps(trainer.train_dataset))

    def _steps(self, loader: Loader) -> _Steps:
        args, name = self.trainer.args, "gradient_accumulation_steps"
        trainers.check_ranks(loader, self._ranks, "train_dataset")
        if self.trainer.is_deepspeed_enabled:
            trainers.check_deepspeed(loader, args.gradient_accumulation_steps, name)
        if not loader.settings.per_step:
            args.gradient_accumulation_steps = trainers.accumulation_for(loader, args.gradient_accumulation_steps, name)
        return _Steps(loader, self.trainer)

    def _dataloader(self, get_dataloader: Method, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_training"):
            return self._steps(dataset)
        if not isinstance(dataset, Loader):
            return get_dataloader(dataset, *args, **kwargs)
        trainers.check_ranks(dataset, self._ranks, "The data to evaluate")
        if dataset is self.trainer.train_dataset and self.trainer.is_in_train:
            raise ValueError("Evaluating the training Loader would lose its place. Make a second one for that.")
        return Evaluation(self.trainer, dataset, self.weighed, self.scoring)

    def _resumed(self, _: Method, dataloader: _Steps, num_batches: int) -> _Steps:
        return dataloader

    def _train(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        return train(*args, **kwargs)

    def _count_steps(self, count_steps: Method, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Restore the loader. Under other settings the rest of its epoch takes other steps, so count them anew."""
        if not isinstance(dataloader, _Steps):
            raise TypeError(f"{type(self.trainer).__name__} makes its own DataLoader, so a Loader cannot feed it.")
        loader = dataloader.loader
        trainers.restart(loader)
        epochs, per_epoch, *counts, max_steps = count_steps(args, dataloader)
        done = 0
        if self._checkpoint:
            done = transformers.TrainerState.load_from_json(Path(self._checkpoint, "trainer_state.json")).global_step
            if args.ignore_data_skip:
                trainers.restart(loader, done // per_epoch)
            else:
                remedy = "Pass ignore_data_skip=True to start the epoch afresh."
                trainers.load_state(loader, Path(self._checkpoint, trainers.STATE_FILE), remedy)
            if loader.has_length:
                left = loader.step_count - loader.steps_done
                if args.max_steps > 0:
                    epochs = loader.epoch + 1 + math.ceil(max(0, max_steps - done - left) / per_epoch)
                else:
                    max_steps = done + max(0, left + max_steps - (loader.epoch + 1) * per_epoch)
        if max_steps <= done:
            epochs = loader.epoch
        elif args.max_steps > 0 and isinstance(loader.source, Mixture):  # Later epochs may be shorter.
            epochs = loader.epoch + max_steps
        return epochs, per_epoch, *counts, max_steps

    def _first_step(self, init_state: Method, *args: Any, **kwargs: Any) -> tuple[int, int]:
        init_state(*args, **kwargs)
        loader, turns = self.trainer.train_dataset, self.trainer.args.gradient_accumulation_steps
        return loader.epoch, loader.steps_done * turns if loader.has_length else 0

    def _run_epoch(self, run_epoch: Method, *, train_dataloader: _Steps, **kwargs: Any) -> None:
        loader = train_dataloader.loader
        loader.set_epoch(kwargs["epoch"])
        if loader.has_length:
            kwargs |= {"steps_in_epoch": len(train_dataloader), "num_update_steps_per_epoch": loader.step_count}
        run_epoch(train_dataloader=train_dataloader, **kwargs)

    def _save(self, save: Method, model: Any, trial: Any) -> None:
        trainer = self.trainer
        if trainer.args.should_save and not trainer.args.save_only_model:
            folder = Path(hooks.output_folder(trainer, trial), f"checkpoint-{trainer.state.global_step}")
            trainers.save_state(trainer.train_dataset, folder / trainers.STATE_FILE)
        save(model, trial)

    def next_step(self, batches: Iterator[Any], turns: int) -> tuple[list[ForwardPass], int]:
        trainer, device = self.trainer, self.trainer.args.device
        if not (weighed := list(map(self.weighed, next(batches, ())))):
            return [], 0
        own = sum(one.count.to(device) for one in weighed)
        # Gradients are averaged over processes, so each weighs its batches against the mean of their counts. Under
        # context parallelism a process counts whole batches, but has the loss of its slice of them only.
        mean = trainer.accelerator.gather(own).sum().clamp(min=1) / trainer.args.world_size / trainer.get_cp_size()
        passes = [
            ForwardPass(x, factor.to(device) / mean, count.clamp(min=1).to(device), count)
            for x, count, factor in weighed
        ]
        return passes, turns

    def running(self, model: Any, inputs: Batch) -> Any:
        return self.scoring(model, inputs, self.trainer.train_dataset)

    @contextmanager
    def scoring(self, model: Any, inputs: Batch, loader: Loader) -> Iterator[None]:
        """A context in which the trainer's loss is the mean over the targets of this batch of `loader`."""
        trainer, is_causal = self.trainer, isinstance(loader.collate, CausalLM)
        if isinstance(loader.collate, CausalLM | Encoder) and "position_ids" in inputs:
            self._check_packing(model, inputs)
        with (
            predicting_next(model, hooks.on_device(trainer, inputs)) if is_causal else nullcontext(),
            setting(trainer, loss_is_scaled_for_ga=True, current_gradient_accumulation_steps=1),
            setting(trainer.args, average_tokens_across_devices=False),
        ):
            yield

    def _check_packing(self, model: Any, inputs: Batch) -> None:
        if self.trainer.get_cp_size() > 1:
            raise ValueError("Context parallelism attends across the examples of a packed row. Pad, with Buckets.")
        rows, length = inputs["position_ids"].shape
        require_isolation(model, rows=rows, flat="cu_seq_lens_q" in inputs, length=length, may_switch=True)
