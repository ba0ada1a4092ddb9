"""Evaluating on a Loader: the loss over all targets, and predictions in the order of the source."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from transformers.trainer_pt_utils import find_batch_size

from infeed.collate.base import Batch
from infeed.collate.causal_lm import CausalLM
from infeed.collate.marks import IGNORED
from infeed.feed.device import TorchHost
from infeed.feed.loader import Loader
from infeed.integrations.hooks import Method, setting
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.trainers import restart
from infeed.integrations.transformers.loss import real_rows


class Evaluation:
    """A Loader in the form that the evaluation loop takes, and what that loop has found in it.

    `weighed` and `scoring` are those of `FromLoader`, so that the loss is taken as in training.
    """

    def __init__(self, trainer: Any, loader: Loader, weighed: Method, scoring: Method) -> None:
        self._trainer, self._loader, self._weighed, self._scoring = trainer, loader, weighed, scoring
        self.dataset = loader.source if loader.has_length else None
        self._ids: Any = None  # of the rows of the batch handed out last, if each is an example
        self._found: list[tuple[Any, Any, Any]] = []  # each batch's weighed loss, its count, and all processes' ids

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        restart(self._loader)
        for ids, batch in self._loader.with_ids():
            batch, self._ids = TorchHost().send(batch), None
            if ids.ndim == 1 and "cu_seq_lens_q" not in batch and find_batch_size(batch) == len(ids):
                self._ids = torch.from_numpy(ids[ids >= 0]).to(self._trainer.args.device)
                batch = batch if (ids >= 0).all() else real_rows(batch | {"example_mask": torch.from_numpy(ids >= 0)})
            yield batch

    def run(self, loop: Method, *args: Any, **kwargs: Any) -> Any:
        trainer, self._found = self._trainer, []
        if getattr(trainer.args, "predict_with_generate", False) and isinstance(self._loader.collate, CausalLM):
            raise ValueError('CausalLM pads on the right or packs, so it cannot generate. Use Arrays(side="left").')
        with setting(
            trainer,
            prediction_step=partial(self._predict, trainer.prediction_step),
            compute_metrics=trainer.compute_metrics and partial(self._measure, trainer.compute_metrics),
            gather_function=self._gather,
        ):
            output = loop(self, *args, **kwargs)
        losses, counts, _ = zip(*self._found, strict=True)
        if (name := f"{kwargs.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
            own = torch.tensor([sum(losses), sum(counts)], dtype=torch.float32, device=trainer.args.device)
            loss, count = trainer.accelerator.reduce(own, "sum").tolist()
            output.metrics[name] = loss * trainer.get_cp_size() / max(count, 1)
        return output._replace(predictions=self._ordered(output.predictions), label_ids=self._ordered(output.label_ids))

    def _predict(self, step: Method, model: Any, inputs: Batch, prediction_loss_only: bool, **kwargs: Any) -> Any:
        trainer = self._trainer
        inputs, count, factor = self._weighed(inputs)
        own = count.clamp(min=1).to(trainer.args.device)
        with self._scoring(model, inputs, self._loader), hooks.with_num_items(trainer, own):
            loss, logits, labels = step(model, inputs, prediction_loss_only, **kwargs)
        ids = None if logits is None else self._gather(own.new_zeros(0) if self._ids is None else self._ids)
        self._found.append((loss.float() * factor.to(loss.device) if loss is not None and factor else 0, count, ids))
        return (
            loss,
            logits,
            torch.where(count.to(labels.device) > 0, labels, IGNORED) if torch.is_tensor(labels) else labels,
        )

    def _measure(self, compute_metrics: Method, found: Any) -> Any:
        predictions, labels, inputs = map(self._ordered, (found.predictions, found.label_ids, found.inputs))
        return compute_metrics(type(found)(predictions, labels, inputs, found.losses))

    def _ordered(self, arrays: Any) -> Any:
        """Arrays that do not have a row for each example stay as they are."""
        ids = [ids for _, _, ids in self._found if ids is not None]
        if not ids or not self._trainer.args.eval_do_concat_batches:
            return arrays
        order = np.argsort(torch.cat(ids).cpu().numpy(), kind="stable")

        def by_example(array: Any) -> bool:
            return isinstance(array, np.ndarray) and len(array) == len(order)

        return recursively_apply(lambda array: array[order], arrays, test_type=by_example)

    def _gather(self, tensors: Any) -> Any:
        """Join all processes' tensors, which may have different numbers of rows. Filler's are left out."""
        accelerator = self._trainer.accelerator

        def gather(tensor: Any) -> Any:
            tensor = tensor if self._ids is None else tensor[: len(self._ids)]
            rows = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
            padded = torch.cat([tensor, tensor.new_zeros(max(1, *rows) - len(tensor), *tensor.shape[1:])])
            parts = accelerator.gather(padded).chunk(len(rows))
            return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

        return recursively_apply(gather, tensors)


def evaluation_loop(loop: Method, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(dataloader, Evaluation):
        return dataloader.run(loop, *args, **kwargs)
    return loop(dataloader, *args, **kwargs)
