"""What must not depend on how a Loader divides a step into batches: class weights, NEFTune's noise, and any loss."""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from infeed.collate.base import Batch
from infeed.integrations.hooks import setting
from infeed.integrations.transformers.loss import real_rows
from infeed.integrations.transformers.models import is_packed, unwrapped
from infeed.store.dimensions import TOKENS

_ROUNDING = 0.02  # of a loss, by which half precision may differ between shapes


def _classes_in(labels: Any) -> Any:
    """How many of `labels` are of each class."""
    if not torch.is_tensor(labels) or labels.is_floating_point():
        return torch.zeros(1, dtype=torch.int64)
    return torch.bincount(labels[labels >= 0].long().cpu(), minlength=1)


class ClassWeights:
    """A mean with class weights divides by the weights of its batch's labels. This makes that the step's labels.

    Otherwise a batch of one class would lose its weight altogether. Such a mean shows only in the call to torch.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._in_step: Any = None  # the labels of each class, in all processes
        self._is_used: bool | None = None  # The first step shows it.
        self._was_seen = False

    def begin_step(self, labels: list[Any]) -> None:
        """`labels` are those of this process's batches. All processes must call this."""
        accelerator, device = self._accelerator, self._accelerator.device
        if self._is_used is None and self._in_step is not None:
            self._is_used = bool(accelerator.reduce(torch.tensor(int(self._was_seen), device=device), "sum"))
        if self._is_used is not False:
            own = torch.nn.utils.rnn.pad_sequence([*map(_classes_in, [None, *labels])]).sum(1).to(device)
            self._in_step = accelerator.reduce(accelerator.pad_across_processes(own), "sum")

    def applied(self, labels: Any) -> AbstractContextManager[Any]:
        """The context of a batch with these `labels`."""
        return nullcontext() if self._is_used is False else _Intercepting(lambda *call: self._loss(labels, *call))

    def _loss(self, labels: Any, criterion: Any, given: dict[str, Any]) -> Any:
        weight, own = given.get("weight"), _classes_in(labels)
        if weight is None or given.get("reduction", "mean") != "mean":
            return criterion(**given)
        self._was_seen = True
        if not own.any() or len(self._in_step) > len(weight) or not torch.equal(_classes_in(given["target"]), own):
            return criterion(**given)  # It is of other labels than the batch's.
        in_step = self._in_step.to(weight.device)
        usual = (weight[: len(in_step)].float() * in_step).sum() / in_step.sum().clamp(min=1)
        return criterion(**given | {"reduction": "sum"}) / (int(own.sum()) * torch.where(usual > 0, usual, 1))


class _Intercepting(TorchFunctionMode):
    def __init__(self, loss: Callable[[Any, dict[str, Any]], Any]) -> None:
        self._loss = loss

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.cross_entropy or func is functional.nll_loss:
            return self._loss(func, inspect.signature(func).bind(*args, **kwargs or {}).arguments)
        return func(*args, **kwargs or {})


def padded_length(inputs: Batch) -> int:
    """The length of a batch's rows, or that of its longest example if they are packed."""
    if is_packed(inputs):
        return int(inputs["position_ids"].max()) + 1
    return int(inputs[TOKENS].shape[1])


def noise_as_for(length: int, model: Any, inputs: Batch) -> AbstractContextManager[None]:
    """NEFTune divides its noise by the root of the rows' length. In this context it takes `length` for that."""
    embeddings = unwrapped(model).get_input_embeddings()
    alpha = embeddings.neftune_noise_alpha * math.sqrt(inputs[TOKENS].shape[1] / length)
    return setting(embeddings, neftune_noise_alpha=alpha)


def depends_on_batch_mates(total_loss: Callable[[Batch], float], inputs: Batch) -> bool:
    """Whether the loss of a batch is other than that of its two halves. It always makes four passes.

    `total_loss` is the mean loss of a batch times its targets. One that is random shows nothing.
    """
    rows = {len(value) for value in inputs.values() if torch.is_tensor(value) and value.ndim}
    count = rows.pop() if len(rows) == 1 else 1
    is_first = torch.arange(count) < count // 2
    halves = [real_rows(inputs | {"example_mask": half}) if count > 1 else inputs for half in (is_first, ~is_first)]
    whole, again, *parts = (
        total_loss({key: value for key, value in batch.items() if key != "example_mask"})
        for batch in (inputs, inputs, *halves)
    )
    is_steady = math.isclose(whole, again, rel_tol=_ROUNDING / 100)
    return count > 1 and is_steady and not math.isclose(whole, sum(parts), rel_tol=_ROUNDING)
