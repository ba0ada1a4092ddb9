"""A trainer that is fed by a Loader, which decides the steps and keeps its place in the checkpoints."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import is_fsdp_managed_module

from infeed.collate.base import Batch
from infeed.collate.causal_lm import CausalLM
from infeed.collate.encoder import Encoder
from infeed.collate.marks import IGNORED
from infeed.feed.device import TorchHost
from infeed.feed.loader import Loader
from infeed.feed.state import STATE_FILE
from infeed.integrations import trainers
from infeed.integrations.hooks import Method, setting, wrap
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.transformers.attaching.sums import known_sum, own_loss
from infeed.integrations.transformers.attaching.trainer_models import TrainerModels
from infeed.integrations.transformers.dividing import ClassWeights, depends_on_batch_mates, noise_as_for, padded_length
from infeed.integrations.transformers.evaluation import Evaluation, evaluation_loop
from infeed.integrations.transformers.isolation import require_isolation
from infeed.integrations.transformers.loss import Weighed, predicting_next
from infeed.integrations.transformers.models import embeds_sentences, unwrapped
from infeed.integrations.transformers.passes import ForwardPass, Passes, Turn, has_static_graph
from infeed.integrations.transformers.towers import with_towers
from infeed.integrations.transformers.trial import on_trial
from infeed.store.dimensions import TOKENS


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


def _decoder_inputs(model: Any, labels: Any) -> Any:
    """What the unwrapped `model` makes of its labels for its decoder. Whisper and NLLB have no method for that."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    before = torch.where(labels == IGNORED, model.config.pad_token_id, labels)[:, :-1]
    return torch.nn.functional.pad(before, (1, 0), value=model.config.decoder_start_token_id)


def _steps_left(loader: Loader, epochs: float) -> int:
    """Until the loader has had so many `epochs`, which may differ in length."""
    counts = list(islice(loader.step_counts(), max(0, math.ceil(epochs) - loader.epoch)))
    return max(0, sum(counts[:-1]) - loader.steps_done + math.ceil((epochs % 1 or 1) * counts[-1])) if counts else 0


class FromLoader(Passes):
    """The Loader is the trainer's `train_dataset`. Data to evaluate may be Loaders too."""

    def __init__(self, trainer: Any, loader: Loader | None) -> None:
        if trainer.args.batch_eval_metrics or trainer.args.auto_find_batch_size:
            raise ValueError("batch_eval_metrics and auto_find_batch_size need a DataLoader. Leave them out.")
        self.trainer = trainer
        self._ranks = trainer.args.world_size // (trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size())
        self._accumulates = trainer.args.gradient_accumulation_steps > 1  # by the user's own choice
        if loader is not None:
            self._steps(loader)
        super().__init__(trainer)
        self._models = TrainerModels(trainer)
        self._state: Any = None  # the trainer's, which each run makes anew
        self._class_weights: ClassWeights | None = None
        self._passes: list[ForwardPass] = []  # of the step under way
        self._losses: list[Any] = []  # of its turns so far
        trainer.train_dataset = loader
        trainer.current_gradient_accumulation_steps = 1  # Transformers sets it only when it trains.
        self._checkpoint: str | None = None
        self._epochs = 0  # as Transformers has counted them, for its progress bars
        hooks.wrap_loop(
            trainer,
            get_dataloader=self._dataloader,
            train=self._train,
            init_state=self._first_step,
            run_epoch=self._run_epoch,
            save=self._save,
        )
        wrap(trainer, set_initial_training_values=self._count_steps, evaluation_loop=evaluation_loop, log=self._log)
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
                trainers.load_state(loader, Path(self._checkpoint, STATE_FILE), remedy)
        if args.max_steps <= 0:
            max_steps = done + _steps_left(loader, args.num_train_epochs)
        self._epochs = epochs
        if max_steps <= done:
            epochs = loader.epoch
        elif args.max_steps > 0:  # Later epochs may be shorter, and the loop ends with the last step anyway.
            epochs = loader.epoch + max_steps
        return epochs, per_epoch, *counts, max_steps

    def _first_step(self, init_state: Method, *args: Any, **kwargs: Any) -> tuple[int, int]:
        init_state(*args, **kwargs)
        self.trainer.state.num_train_epochs = self._epochs
        loader, turns = self.trainer.train_dataset, self.trainer.args.gradient_accumulation_steps
        return loader.epoch, loader.steps_done * turns if loader.has_length else 0

    def _run_epoch(self, run_epoch: Method, *, train_dataloader: _Steps, **kwargs: Any) -> None:
        trainer, loader = self.trainer, train_dataloader.loader
        loader.set_epoch(kwargs["epoch"])
        if loader.has_length:
            kwargs |= {"steps_in_epoch": len(train_dataloader), "num_update_steps_per_epoch": loader.step_count}
        # Holding gradients back fails with a static graph, and under FSDP it keeps them whole, which takes memory.
        is_sharded = trainer.is_fsdp_enabled or is_fsdp_managed_module(trainer.model)
        syncs = has_static_graph(trainer.model_wrapped) or (is_sharded and not self._accumulates)
        gradients = trainer.accelerator.gradient_state
        options = gradients.plugin_kwargs | ({"sync_each_batch": True} if syncs else {})
        with setting(gradients, plugin_kwargs=options), hooks.without_skipping(train_dataloader):
            run_epoch(train_dataloader=train_dataloader, **kwargs)

    def _log(self, log: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs and isinstance(loader := self.trainer.train_dataset, Loader):
            logs.update(trainers.logged(loader))
        return log(logs, *args, **kwargs)

    def _save(self, save: Method, model: Any, trial: Any) -> None:
        trainer = self.trainer
        if trainer.args.should_save and not trainer.args.save_only_model:
            folder = Path(hooks.output_folder(trainer, trial), f"checkpoint-{trainer.state.global_step}")
            trainers.save_state(trainer.train_dataset, folder / STATE_FILE)
        save(model, trial)

    def weighed(self, batch: Any) -> Weighed:
        """Label smoothing and a loss of the user's own take the labels away, which a decoder's inputs are made of."""
        found, trainer, model = super().weighed(batch), self.trainer, unwrapped(self.trainer.model)
        inputs, config = found.inputs, getattr(model, "config", None)
        writes = getattr(config, "is_encoder_decoder", False) and model.get_output_embeddings() is not None
        lacks = writes and "labels" in inputs and "decoder_input_ids" not in inputs
        if lacks and (trainer.label_smoother is not None or own_loss(trainer)):
            inputs["decoder_input_ids"] = _decoder_inputs(model, inputs["labels"])
        return found

    def next_step(self, batches: Iterator[Any], turns: int) -> tuple[list[ForwardPass], int]:
        trainer, device = self.trainer, self.trainer.args.device
        if not (weighed := list(map(self.weighed, next(batches, ())))):
            return [], 0
        own = sum(one.count.to(device) for one in weighed)
        # Gradients are averaged over processes, so each weighs its batches against the mean of their counts. Under
        # context parallelism a process counts whole batches, but has the loss of its slice of them only.
        mean = trainer.accelerator.gather(own).sum().clamp(min=1) / trainer.args.world_size / trainer.get_cp_size()
        self._losses, self._passes = (
            [],
            [
                ForwardPass(x, factor.to(device) / mean, count.clamp(min=1).to(device), count)
                for x, count, factor in weighed
            ],
        )
        if is_first := self._state is not trainer.state:
            self._begin_run(turns)
        if self._class_weights:
            self._class_weights.begin_step([self._targets(one.inputs) for one in weighed if one.count])
        if is_first and trainer.train_dataset.settings.per_step and not embeds_sentences(trainer):
            self._check_loss_can_be_divided()
        return self._passes, turns

    def _begin_run(self, turns: int) -> None:
        """By the first step, the model is wrapped and has its optimiser."""
        trainer = self.trainer
        steps_in_backward = hooks.steps_in_backward(trainer.model)
        if steps_in_backward and turns > 1 and not self._accumulates:
            raise ValueError(
                f"The optimiser steps in each backward pass, and a step of the Loader has {turns} in each process. "
                "Leave shards out of the Loader, or use an optimiser that accumulates gradients."
            )
        self._models.begin_run(may_repeat_steps=not (steps_in_backward or trainer.is_deepspeed_enabled))
        self._state = trainer.state
        self._class_weights = ClassWeights(trainer.accelerator) if own_loss(trainer) else None

    def _targets(self, inputs: Batch) -> Any:
        return inputs["labels"][:, 1:] if self.shifts else inputs.get("labels")

    def _check_loss_can_be_divided(self) -> None:
        """`per_step` promises the loss of the whole step as one batch. One that is not known to keep that is tried."""
        trainer, model = self.trainer, self.trainer.model_wrapped
        if not isinstance(reason := known_sum(trainer), str):
            return

        def total_loss(batch: Batch) -> float:
            inputs, count, factor = self.weighed(batch)
            with self.running(model, inputs), trainer.compute_loss_context_manager():
                on_device, count = hooks.on_device(trainer, inputs), count.clamp(min=1).to(trainer.args.device)
                return float(trainer.compute_loss(model, on_device, num_items_in_batch=count)) * float(factor)

        fullest = max(self._passes, key=lambda one: transformers.trainer_pt_utils.find_batch_size(one.inputs) or 1)
        with on_trial(model):
            depends = depends_on_batch_mates(total_loss, fullest.inputs) and bool(fullest.targets)
        if trainer.accelerator.gather(torch.tensor([int(depends)], device=trainer.args.device)).any():
            raise ValueError(
                f"The loss depends on which examples share a batch ({reason}), so per_step cannot divide a step "
                "without changing it. Use Fixed(n) without per_step, or make the loss a mean over its batch's targets."
            )

    def take_turn(self, training_step: Method, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """A step whose loss turns out to read padding is run again, with that computed."""
        if not isinstance(inputs, Turn):
            return training_step(model, inputs, num_items_in_batch)
        with self._models.counting():
            loss = super().take_turn(training_step, model, inputs)
        if self.trainer.accelerator.sync_gradients and self._models.end_step():
            earlier = sum(self._losses)
            model.zero_grad()
            loss = self.take_turn(training_step, model, Turn(self._passes)) - earlier
        self._losses.append(loss)
        return loss

    @contextmanager
    def running(self, model: Any, inputs: Batch) -> Iterator[None]:
        loader = self.trainer.train_dataset
        with self.scoring(model, inputs, loader), ExitStack() as undo:
            if self._class_weights:
                undo.enter_context(self._class_weights.applied(self._targets(inputs)))
            if self.trainer.neftune_noise_alpha and TOKENS in inputs:
                mates = [one.inputs for one in self._passes] if loader.settings.per_step else [inputs]
                undo.enter_context(noise_as_for(max(map(padded_length, mates)), model, inputs))
            yield

    @contextmanager
    def scoring(self, model: Any, inputs: Batch, loader: Loader) -> Iterator[None]:
        """A context in which the trainer's loss is the mean over the targets of this batch of `loader`."""
        trainer, smoother = self.trainer, self.trainer.label_smoother
        if isinstance(loader.collate, CausalLM | Encoder) and "position_ids" in inputs:
            self._check_packing(model, inputs)
        with ExitStack() as undo:
            undo.enter_context(setting(trainer, current_gradient_accumulation_steps=1))
            undo.enter_context(setting(trainer.args, average_tokens_across_devices=False))
            if isinstance(loader.collate, CausalLM):
                undo.enter_context(predicting_next(model, hooks.on_device(trainer, inputs)))
                if smoother is not None:  # Transformers shifts its labels only for the classes that it has listed.
                    undo.enter_context(setting(trainer, label_smoother=partial(smoother, shift_labels=True)))
            undo.enter_context(with_towers(model, inputs))
            yield

    def _check_packing(self, model: Any, inputs: Batch) -> None:
        if self.trainer.get_cp_size() > 1:
            raise ValueError("Context parallelism attends across the examples of a packed row. Pad, with Buckets.")
        require_isolation(model, inputs, may_switch=True)
