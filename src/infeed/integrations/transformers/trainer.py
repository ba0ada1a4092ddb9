"""Transformers' Trainer, fed by Loaders."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import recursively_apply

from infeed.collate.base import Item
from infeed.collate.causal_lm import CausalLM
from infeed.feed.loader import Loader
from infeed.feed.to_torch import TorchHost
from infeed.integrations import trainers
from infeed.integrations.transformers.isolation import check_isolation
from infeed.integrations.transformers.loss import Weighed, ctc_reduction, real_rows, weigh
from infeed.planning.pack.policy import Pack


class _Feed:
    """A Loader in the form that the Trainer's loops take. It is no DataLoader, so nothing shards it again."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.dataset = loader.source if loader.has_length else None
        self.ids: Any = None  # of the item handed out last

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Item]:
        for ids, item in self.loader.with_ids():
            self.ids = ids
            yield TorchHost().send(item)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` are Loaders, made after the arguments.

    The loader decides the batches, their order and, through `shards`, the gradient accumulation. Training and
    evaluation losses are exact means over the targets, filler left out. Checkpoints hold the loader's state, and
    resume on any number of processes. A model that leaks between packed examples is refused.

    An overridden `compute_loss`, or a `compute_loss_func`, must return the mean over its own item's targets, whose
    number it gets as `num_items_in_batch`.
    """

    # `training_step` then divides each loss by `current_gradient_accumulation_steps`, which is where it is weighed.
    loss_is_scaled_for_ga = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1:
            raise ValueError("DataParallel would cut items apart. Start a process for each GPU, with torchrun.")
        if self.args.batch_eval_metrics or self.args.auto_find_batch_size:
            raise ValueError("batch_eval_metrics and auto_find_batch_size need a DataLoader. Leave them out.")
        self._ranks = self.args.world_size // (self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        self._ctc, self._checkpoint = ctc_reduction(self.model), None
        self._isolated: set[tuple[int, bool]] = set()
        self._evaluated: list[tuple[Any, Any, Any]] = []  # each item's weighted loss, count and ids
        self.args.average_tokens_across_devices = False  # `training_step` does it, for every kind of model.
        if self.train_dataset is not None:
            self.get_train_dataloader()

    def get_train_dataloader(self) -> _Feed:
        trainers.check_ranks(self.train_dataset, self._ranks, "train_dataset")
        steps = self.args.gradient_accumulation_steps
        steps = trainers.accumulation_for(self.train_dataset, steps, "gradient_accumulation_steps")
        self.args.gradient_accumulation_steps = steps
        return _Feed(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> _Feed:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> _Feed:
        trainers.check_ranks(test_dataset, self._ranks, "The data to evaluate")
        if test_dataset is self.train_dataset and self.is_in_train:
            raise ValueError("Evaluating the training Loader would lose its place. Make a second one for that.")
        trainers.restart(test_dataset)
        return _Feed(test_dataset)

    def get_resumed_dataloader(self, dataloader: _Feed, num_batches: int) -> _Feed:
        return dataloader

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        return super()._inner_training_loop(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: _Feed) -> tuple[Any, ...]:
        """Restore the loader. Under other settings the rest of its epoch takes other steps, so count them anew."""
        loader = dataloader.loader
        trainers.restart(loader)
        epochs, per_epoch, *counts, max_steps = super().set_initial_training_values(args, dataloader)
        if self._checkpoint:
            done = transformers.TrainerState.load_from_json(Path(self._checkpoint, "trainer_state.json")).global_step
            if args.ignore_data_skip:
                trainers.restart(loader, done // per_epoch)
            else:
                remedy = "Pass ignore_data_skip=True to start the epoch afresh."
                trainers.load_state(loader, Path(self._checkpoint, trainers.STATE_FILE), remedy)
            if dataloader.dataset is not None:
                left = (len(loader) - loader.handed_out) // loader.accumulation
                if args.max_steps > 0:
                    epochs = loader.epoch + 1 + math.ceil(max(0, max_steps - done - left) / per_epoch)
                else:
                    max_steps = done + max(0, left + max_steps - (loader.epoch + 1) * per_epoch)
            if max_steps <= done:
                epochs = loader.epoch
        return epochs, per_epoch, *counts, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        loader = self.train_dataset
        return loader.epoch, loader.handed_out if loader.has_length else 0

    def _run_epoch(self, *, model: Any, train_dataloader: _Feed, **kwargs: Any) -> None:
        loader = train_dataloader.loader
        self._check_isolation(model, loader)
        loader.set_epoch(kwargs["epoch"])
        if train_dataloader.dataset is not None:
            kwargs |= {"steps_in_epoch": len(loader), "num_update_steps_per_epoch": len(loader.plan)}
        super()._run_epoch(model=model, train_dataloader=train_dataloader, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save and not self.args.save_only_model:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            trainers.save_state(self.train_dataset, folder / trainers.STATE_FILE)
        super()._save_checkpoint(model, trial)

    def _check_isolation(self, model: Any, loader: Loader) -> None:
        collate = loader.collate
        if isinstance(collate, CausalLM):
            policy = loader.settings.policy
            form = min(policy.rows, 2) if isinstance(policy, Pack) else 1, collate.flat
            if (isinstance(policy, Pack) or collate.flat) and form not in self._isolated:
                check_isolation(model, rows=form[0], flat=form[1])
                self._isolated.add(form)

    def _weighed(self, item: Item) -> Weighed:
        inputs, count, factor = weigh(item, self._ctc)
        return Weighed(inputs, count.to(self.args.device), factor.to(self.args.device))

    def _get_num_items_in_batch(self, batch_samples: list[Item], device: Any) -> Any:
        """The targets of each item's own mean. `get_batch_samples` counts those of a step."""
        if batch_samples and "labels" in batch_samples[0]:
            return (batch_samples[0]["labels"] != -100).sum().clamp(min=1).to(device)
        return None

    def get_batch_samples(self, epoch_iterator: Iterator[Item], num_batches: int, device: Any) -> tuple[Any, Any]:
        items = [item for _, item in zip(range(num_batches), epoch_iterator, strict=False)]
        if not items:
            return items, None
        own = sum(self._weighed(item).count for item in items)
        # Gradients are averaged over processes, so each weighs its items against the mean of their counts.
        return items, self.accelerator.gather(own).sum().clamp(min=1) / self.args.world_size

    def training_step(self, model: Any, inputs: Item, num_items_in_batch: Any = None) -> Any:
        inputs, _, factor = self._weighed(inputs)
        self.current_gradient_accumulation_steps = num_items_in_batch / factor  # infinite for filler
        return super().training_step(model, inputs, self._get_num_items_in_batch([inputs], self.args.device))

    def evaluation_loop(self, dataloader: _Feed, description: str, *args: Any, **kwargs: Any) -> Any:
        """The loss is the mean over all targets. Unless packed, predictions are in the order of the source."""
        self._evaluating, self._evaluated, self.gather_function = dataloader, [], self._gather_rows
        output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        losses, counts, ids = zip(*self._evaluated, strict=True)
        if (name := f"{kwargs.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
            own = torch.tensor([sum(losses), sum(counts)], dtype=torch.float32, device=self.args.device)
            loss, count = self.accelerator.reduce(own, "sum").tolist()
            output.metrics[name] = loss / max(count, 1)
        if output.predictions is None or ids[0] is None or not self.args.eval_do_concat_batches:
            return output
        order = np.argsort(torch.cat(ids).cpu().numpy(), kind="stable")

        def ordered(arrays: Any) -> Any:
            return recursively_apply(lambda array: array[order], arrays, test_type=lambda a: isinstance(a, np.ndarray))

        return output._replace(predictions=ordered(output.predictions), label_ids=ordered(output.label_ids))

    def prediction_step(self, model: Any, inputs: Item, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        feed, ids = self._evaluating, None
        self._check_isolation(model, feed.loader)
        if feed.ids.ndim == 1 and "cu_seq_lens_q" not in inputs:  # a row for each example
            ids = torch.from_numpy(feed.ids[feed.ids >= 0]).to(self.args.device)
            inputs = real_rows(inputs | {"example_mask": torch.from_numpy(feed.ids >= 0)})
        inputs, count, factor = self._weighed(inputs)
        loss, *outputs = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if ids is not None and outputs[0] is not None:
            outputs, ids = recursively_apply(lambda array: array[: len(ids)], outputs), self._gather_rows(ids)
        elif outputs[1] is not None and torch.is_tensor(outputs[1]):
            outputs[1] = torch.where(count > 0, outputs[1], -100)
        self._evaluated.append((0 if loss is None else loss.float() * factor, count, ids))
        return loss, *outputs

    def _gather_rows(self, tensors: Any) -> Any:
        """Join all processes' tensors, which may have different numbers of rows."""

        def gather(tensor: Any) -> Any:
            rows = self.accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
            padded = torch.cat([tensor, tensor.new_zeros(max(1, *rows) - len(tensor), *tensor.shape[1:])])
            parts = self.accelerator.gather(padded).chunk(len(rows))
            return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

        return recursively_apply(gather, tensors)
