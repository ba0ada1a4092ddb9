"""Weighing the loss of a batch so that those of a step add up to its mean, whatever the model does with counts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.trainer_pt_utils import find_batch_size

from infeed.collate.base import Batch
from infeed.collate.marks import ATTENTION, IGNORED
from infeed.feed.uncounted import Uncounted
from infeed.integrations.transformers.compaction.head import Scored
from infeed.integrations.transformers.compaction.inputs import BOUNDARIES
from infeed.integrations.transformers.compaction.model import switched
from infeed.integrations.transformers.compaction.pending import log_probabilities
from infeed.integrations.transformers.isolation import require_isolation
from infeed.integrations.transformers.models import (
    ctc_reduction,
    has_shared_loss,
    is_built_in,
    is_packed,
    parameters_of,
    unwrapped,
)
from infeed.integrations.transformers.towers import with_towers
from infeed.integrations.transformers.trial import on_trial
from infeed.store.dimensions import TOKENS

_OURS = ("example_mask", "labels_mask", "loss_weight", "num_items_in_batch")
_SHIFTS: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # by model, for those that were tried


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
        if classes and not tokens and not real.any():
            batch["labels"] = torch.full_like(batch["labels"], IGNORED)
    inputs = {key: value for key, value in batch.items() if key not in _OURS}
    if ctc == "mean" or not classes:
        rows = torch.tensor(find_batch_size(inputs) or 1) if real is None else real.sum()
        return Weighed(inputs, rows, rows)
    count = (inputs["labels"][..., int(shifts and tokens) :] != IGNORED).sum()
    if ctc:
        return Weighed(inputs, count, torch.ones_like(count) if real is None else real.any())
    inputs["labels"] = torch.where(count > 0, inputs["labels"], 0)  # A mean over no labels would be NaN.
    return Weighed(inputs, count, count)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def shifts_labels(model: Any, inputs: Batch) -> bool:
    """Whether `model` compares each label with the logits at the place before, so that a row's first is no target.

    A model with a loss of its own is tried once, on `inputs`. BartForCausalLM does not shift, and Qwen2-Audio does.
    """
    inner, labels = unwrapped(model), inputs.get("labels")
    if not isinstance(inner, PreTrainedModel) or inner.config.is_encoder_decoder or getattr(labels, "ndim", 0) != 2:
        return False
    if has_shared_loss(inner):
        return inner.loss_function is ForCausalLMLoss
    if inner not in _SHIFTS and "labels" in parameters_of(inner) and inner.get_output_embeddings() is not None:
        first_only = torch.full_like(labels, IGNORED)
        first_only[:, 0] = 1
        plain = {key: value for key, value in inputs.items() if key not in ("fused_lm_head", "shift_labels", *_OURS)}
        with on_trial(model):
            _SHIFTS[inner] = not model(**plain | {"labels": first_only})[0] > 0
    return _SHIFTS.get(inner, False)


def _scores_in_place(model: Any, inputs: Batch) -> bool:
    """Whether `model` is known to compare each label with the logits at that label's own place."""
    inner = unwrapped(model)
    return not shifts_labels(model, inputs) and inner in _SHIFTS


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
    batch, a model is checked for leaks between examples. One that leaks is compacted if that mends it, or is refused.
    With `CausalLM(count=False)`, the ranks add up the step's targets in one all-reduce, so all of them must call this.
    """
    if isinstance(batch, Uncounted) and "num_items_in_batch" not in batch:
        batch = batch | {"num_items_in_batch": batch.targets.total}
    if "num_items_in_batch" not in batch:
        raise ValueError(
            "step_loss needs num_items_in_batch. Use CausalLM, Seq2Seq or Encoder, without count=False. Or with "
            "CausalLM(count=False), pass the very batches of loader.steps(), and let the Loader's to= move them."
        )
    if (ctc := ctc_reduction(model)) not in (None, "sum"):
        raise ValueError(f'ctc_loss_reduction is "{ctc}". Set it to "sum": step_loss divides by the step\'s labels.')
    inputs, _, factor = weigh(batch, ctc)
    if TOKENS not in inputs and (texts := _texts(inputs)):
        return model(texts, inputs.get("label")) * factor / batch["num_items_in_batch"]
    _isolate_if_packed(model, inputs)
    with predicting_next(model, inputs) if "loss_weight" not in batch else nullcontext(), with_towers(model, inputs):
        loss = getattr(model(**inputs), "loss", None)
    if loss is None:
        raise ValueError("The model gave no loss. If the batch lacks labels, name their field: Encoder(labels=...).")
    # A row of one cell has no label after the shift, and the mean over none is NaN.
    return torch.where(factor.to(loss.device) > 0, loss, 0) * factor / batch["num_items_in_batch"]


def token_logps(model: Any, batch: Batch) -> Any:
    """The log-probability of each label, in the shape of `batch["labels"]`, and 0 where there is none.

    `model` is a causal language model or an encoder-decoder, and `batch` has tensors, padded or packed. Padding is not
    computed, a common prefix is computed once, and the head runs only where there is a label, whether or not the model
    was given to `compact`. The result is float32 or wider, and has a gradient. Keys that the model does not take, such
    as advantages, are left out. If the batch has `shift_labels`, those are scored, each at its own place.
    """
    inner = unwrapped(model)
    if (labels := batch.get("shift_labels", batch.get("labels"))) is None or not torch.is_tensor(labels):
        raise ValueError('token_logps needs a batch with "labels" as a tensor, such as CausalLM gives with to="torch".')
    names = {*parameters_of(inner), "position_ids", *BOUNDARIES} - {"labels", "logits_to_keep"}
    inputs = {key: value for key, value in batch.items() if key in names} | {"use_cache": False}
    in_place = "shift_labels" in batch or inner.config.is_encoder_decoder
    if inner.config.is_encoder_decoder and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = inner.prepare_decoder_input_ids_from_labels(labels=labels)
    targets = labels if in_place else torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    _isolate_if_packed(model, inputs)
    scored, labelled = Scored(targets), targets != IGNORED
    with switched(model, on=True, scored=scored), with_towers(model, inputs):
        logits = model(**inputs, return_dict=True).logits
    if scored.rows is None:  # The head is not where it usually is. Prompt tuning adds cells at the start.
        logits, scored.rows = logits[:, -labels.shape[1] :][labelled][None], torch.arange(int(labelled.sum()))
    found = log_probabilities(logits[0], scored.rows, targets[labelled]).to(labels.device)
    logps = found.new_zeros(labels.shape).masked_scatter(labelled, found)
    return logps if in_place else logps.roll(1, dims=1)


def _isolate_if_packed(model: Any, inputs: Batch) -> None:
    """A model of the user's own is not tried if it goes by segment ids, or needs more than tokens to run."""
    inner = unwrapped(model)
    if not is_packed(inputs) or not isinstance(inner, PreTrainedModel):
        return
    if "segment_ids" in inputs and "segment_ids" in parameters_of(inner):
        return
    with nullcontext() if is_built_in(inner) else suppress(TypeError, KeyError, AttributeError):
        require_isolation(model, inputs, may_switch=False)
