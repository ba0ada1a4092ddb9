"""Weighing the loss of a batch so that those of a step add up to its mean, whatever the model does with counts."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel
from transformers.trainer_pt_utils import find_batch_size

from infeed.collate.base import Batch
from infeed.collate.targets import ATTENTION, IGNORED
from infeed.integrations.transformers.isolation import require_isolation
from infeed.integrations.transformers.models import ctc_reduction, evaluating, has_shared_loss, is_built_in, unwrapped
from infeed.store.dimensions import TOKENS

_OURS = ("example_mask", "labels_mask", "loss_weight", "num_items_in_batch")
_SCORES_IN_PLACE: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # by model


class Weighed(NamedTuple):
    """The batch's share of the step's mean loss is `model(**inputs).loss * factor / (the step's total count)`."""

    inputs: Batch
    count: Any  # tokens or examples
    factor: Any


def real_rows(batch: Batch) -> Batch:
    """`batch` without its filler rows. If it has no others, one stays, as every rank must run the model."""
    real = batch["example_mask"]
    if real.all():
        return batch
    rows = real.nonzero()[:, 0].tolist() or [0]
    by_row = {key for key, value in batch.items() if torch.is_tensor(value) and value.shape[:1] == real.shape}
    batch = batch | {key: batch[key][rows] for key in by_row - {"loss_weight"}}
    if not real.any() and ATTENTION in batch:
        batch[ATTENTION] = torch.ones_like(batch[ATTENTION])
    return batch


def weigh(batch: Any, ctc: str | None, shifts: bool = False) -> Weighed:
    """`batch` holds tensors. `ctc` is the model's `ctc_reduction`; if it `shifts`, a row's first label is no target."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"Transformers takes a dict of a model's arguments, but the collate gave {type(batch).__name__}."
        )
    batch = dict(batch)
    if "shift_labels" in batch and "labels" in batch and torch.equal(batch["shift_labels"], batch["labels"]):
        # As from `CausalLM(shift=True)`. Not every model or loss heeds that key, but all know unshifted labels.
        batch["labels"] = torch.nn.functional.pad(batch.pop("shift_labels")[:, :-1], (1, 0), value=IGNORED)
    labels, real = batch.get("labels"), batch.get("example_mask")
    if real is not None and labels is not None and len(labels) == 2 * len(real):
        raise ValueError(
            "This batch has two rows for each example, as those of Preference do, and a model's own loss would learn "
            "both sides. Compute the loss in a loop of your own, or attach a policy to TRL's DPOTrainer."
        )
    if real is not None and real.ndim > 1:
        raise ValueError("Transformers models ignore segment ids, so packed Arrays would leak. Use CausalLM, or pad.")
    classes = labels is not None and torch.is_tensor(labels) and not labels.is_floating_point()
    tokens, inside = classes and batch["labels"].ndim > 1, batch.get("labels_mask", batch.get(ATTENTION))
    if tokens and inside is not None and inside.dtype == torch.bool and inside.shape == batch["labels"].shape:
        batch["labels"] = torch.where(inside, labels, IGNORED)  # Arrays pads labels like any field.
    if real is not None and (ctc or not tokens):  # A filler row would count: CTC learns silence from it.
        batch = real_rows(batch)
        if classes and not tokens and not real.any():  # A mean over no labels would be NaN.
            batch["labels"] = torch.zeros_like(batch["labels"])
    inputs = {key: value for key, value in batch.items() if key not in _OURS}
    if ctc == "mean" or not (tokens or (classes and real is None)):
        rows = torch.tensor(find_batch_size(inputs) or 1) if real is None else real.sum()
        return Weighed(inputs, rows, rows)
    count = (inputs["labels"][..., int(shifts and tokens) :] != IGNORED).sum()
    if ctc:
        return Weighed(inputs, count, torch.ones_like(count) if real is None else real.any())
    inputs["labels"] = torch.where(count > 0, inputs["labels"], 0)  # A mean over no labels would be NaN.
    return Weighed(inputs, count, count)


def _scores_in_place(model: Any, inputs: Batch) -> bool:
    """Whether `model` compares each label with the logits at that label's own place, as BartForCausalLM does."""
    inner = unwrapped(model)
    if not isinstance(inner, PreTrainedModel) or has_shared_loss(inner) or inner.config.is_encoder_decoder:
        return False
    if inner not in _SCORES_IN_PLACE and "labels" in inspect.signature(type(inner).forward).parameters:
        labels = torch.full_like(inputs["labels"], IGNORED)
        labels[:, 0] = 1  # which a model that shifts never looks at
        with evaluating(model), torch.no_grad():
            _SCORES_IN_PLACE[inner] = bool(model(**inputs | {"labels": labels})[0] > 0)
    return _SCORES_IN_PLACE.get(inner, False)


def _shift_labels(model: Any, args: Any, inputs: Batch) -> Any:
    if inputs.get("labels") is None or inputs.get("fused_lm_head"):  # That head of TRL's shifts by itself.
        return None
    return args, inputs | {"labels": torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)}


@contextmanager
def predicting_next(model: Any, inputs: Batch) -> Iterator[None]:
    """A context in which `model` scores the labels of a `CausalLM` batch as next tokens, even if it does not shift."""
    with (
        model.register_forward_pre_hook(_shift_labels, with_kwargs=True)
        if _scores_in_place(model, inputs)
        else nullcontext()
    ):
        yield


def _texts(inputs: Batch) -> list[Batch]:
    """The arguments for each text of an `Encoder` batch that has several."""
    names = [key.removesuffix(TOKENS) for key in inputs if key.endswith(f"_{TOKENS}") and key != "decoder_input_ids"]
    return [{key: inputs[name + key] for key in (TOKENS, ATTENTION)} for name in names]


def step_loss(model: Any, batch: Batch) -> Any:
    """Run `model` on a `CausalLM`, `Seq2Seq` or `Encoder` batch of tensors, and return its share of the step's loss.

    The shares of all of a step's batches add up to that loss, also for models that ignore `num_items_in_batch`, such as
    T5, BART and Whisper, that do not shift their labels or that add an auxiliary loss, and for CTC. Filler adds 0.
    For a batch of several texts, `model` is a loss of sentence-transformers, which gets no filler. At its first packed
    batch, an encoder is checked for leaks between examples.
    """
    if "num_items_in_batch" not in batch:
        raise ValueError("step_loss needs num_items_in_batch. Use CausalLM, Seq2Seq or Encoder, without count=False.")
    if (ctc := ctc_reduction(model)) not in (None, "sum"):
        raise ValueError(f'ctc_loss_reduction is "{ctc}". Set it to "sum": step_loss divides by the step\'s labels.')
    inputs, _, factor = weigh(batch, ctc)
    if TOKENS not in inputs and (texts := _texts(inputs)):
        return model(texts, inputs.get("label")) * factor / batch["num_items_in_batch"]
    is_causal = "loss_weight" not in batch
    if not is_causal and "position_ids" in batch and ATTENTION not in batch and is_built_in(unwrapped(model)):
        rows, length = batch[TOKENS].shape  # Common encoders, such as DistilBERT, leak without an error.
        require_isolation(model, rows=rows, flat=False, length=length, may_switch=False)
    with predicting_next(model, inputs) if is_causal else nullcontext():
        return model(**inputs).loss * factor / batch["num_items_in_batch"]
