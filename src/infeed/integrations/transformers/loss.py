"""Weighing the loss of an item so that those of a step add up to its mean, whatever the model does with counts."""

from typing import Any, NamedTuple

import torch

from infeed.collate.base import Item
from infeed.collate.fields import ATTENTION
from infeed.collate.targets import IGNORED

_OURS = ("example_mask", "labels_mask", "loss_weight", "num_items_in_batch")


class Weighed(NamedTuple):
    """The item's share of the step's mean loss is `model(**inputs).loss * factor / (the step's total count)`."""

    inputs: Item
    count: Any  # tokens or examples
    factor: Any


def ctc_reduction(model: Any) -> str | None:
    """How `model` reduces its CTC loss over examples, if it has one."""
    inner = next((module for module in model.modules() if type(module).__name__.endswith("ForCTC")), None)
    return None if inner is None else str(inner.config.ctc_loss_reduction)


def real_rows(item: Item) -> Item:
    """`item` without its filler rows. If it has no others, one stays, as every rank must run the model."""
    real = item["example_mask"]
    if real.all():
        return item
    rows = real.nonzero()[:, 0].tolist() or [0]
    by_row = {key for key, value in item.items() if torch.is_tensor(value) and value.shape[:1] == real.shape}
    item = item | {key: item[key][rows] for key in by_row - {"loss_weight"}}
    if not real.any() and ATTENTION in item:
        item[ATTENTION] = torch.ones_like(item[ATTENTION])
    return item


def weigh(item: Item, ctc: str | None) -> Weighed:
    """`item` holds tensors. `ctc` is the model's `ctc_reduction`."""
    labels, real = item.get("labels"), item.get("example_mask")
    if real is not None and real.ndim > 1:
        raise ValueError("Transformers models ignore segment ids, so packed Arrays would leak. Use CausalLM, or pad.")
    inside = item.get("labels_mask", item.get(ATTENTION))
    tokens = labels is not None and labels.ndim > 1 and not labels.is_floating_point()
    if (
        labels is not None
        and tokens
        and inside is not None
        and inside.dtype == torch.bool
        and inside.shape == labels.shape
    ):
        item = item | {"labels": torch.where(inside, labels, IGNORED)}  # Arrays pads labels like any field.
    if real is not None and (ctc or not tokens):  # A filler row would count: CTC learns silence from it.
        item = real_rows(item)
    inputs = {key: value for key, value in item.items() if key not in _OURS}
    if real is not None and (ctc == "mean" or not tokens):
        return Weighed(inputs, real.sum(), real.sum())
    count = (inputs["labels"] != IGNORED).sum()
    if ctc:
        return Weighed(inputs, count, torch.ones_like(count) if real is None else real.any())
    inputs["labels"] = torch.where(count > 0, inputs["labels"], 0)  # A mean over no labels would be NaN.
    return Weighed(inputs, count, count)


def step_loss(model: Any, item: Item) -> Any:
    """Run `model` on a `CausalLM` or `Seq2Seq` item of tensors, and return its share of the step's loss per label.

    The shares of all of a step's items add up to that loss, also for models that ignore `num_items_in_batch`, such as
    T5, BART and Whisper, and for CTC. Filler adds exactly 0.
    """
    if "num_items_in_batch" not in item:
        raise ValueError("step_loss needs num_items_in_batch. Use CausalLM or Seq2Seq, without count=False.")
    if (ctc := ctc_reduction(model)) not in (None, "sum"):
        raise ValueError(f'ctc_loss_reduction is "{ctc}". Set it to "sum": step_loss divides by the step\'s labels.')
    inputs, _, factor = weigh(item, ctc)
    return model(**inputs).loss * factor / item["num_items_in_batch"]
