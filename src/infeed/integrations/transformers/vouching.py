"""Whether a trainer's loss is a sum over examples, and so the same however a step is divided."""

import inspect
import re
import warnings
from typing import Any

import torch

from infeed.integrations.transformers.models import is_built_in, unwrapped
from infeed.integrations.transformers.trl import KNOWN, trl_class

# `aot` sorts a batch's rewards, and `sft` mixes a mean over tokens into a mean over pairs.
_WHOLE_BATCH_LOSSES = {"aot", "aot_unpaired", "sft"}

_PLAIN_HEADS = re.compile("LM|MT|Generation|SpeechTo|EncoderDecoder|Classification|QuestionAnswering|Choice|CTC")


class UnvouchedLoss(UserWarning):
    """The loss may depend on which examples share a batch."""


def own_methods(trainer: Any) -> list[str]:
    """Those that decide the loss and are neither Transformers' nor TRL's."""
    names = [
        name
        for name in ("compute_loss", "_compute_loss", "training_step", "get_batch_samples")
        if hasattr(trainer, name)
    ]
    modules = {name: getattr(getattr(trainer, name), "__module__", "") for name in names}
    return [name for name, module in modules.items() if not str(module).startswith(("transformers.", "trl."))]


def embeds_sentences(trainer: Any) -> bool:
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(trainer).__mro__)


def check_loss_can_be_split(trainer: Any) -> None:
    """Raise if it is known that it cannot, and warn if it is not known that it can."""
    name, model = type(trainer).__name__, unwrapped(trainer.model)
    mates = "depends on which examples share a batch, so a step cannot be arranged anew. Train it without attach."
    if trl_class(trainer) not in (None, *KNOWN):
        raise ValueError(
            f"{name} makes its own batches, or has a loss that may depend on which examples share one. Of TRL's "
            f"trainers, attach takes {', '.join(KNOWN)}."
        )
    if embeds_sentences(trainer):
        raise ValueError(
            f"The loss of {name} may take its negatives from the batch, so a step cannot be arranged anew. Attach a "
            "Loader with collate=Encoder() instead."
        )
    if losses := sorted(_WHOLE_BATCH_LOSSES.intersection(getattr(trainer, "loss_types", ()))):
        raise ValueError(f'The loss "{losses[0]}" {mates}')
    if "return_loss" in inspect.signature(model.forward).parameters:
        raise ValueError(f"The contrastive loss of {type(model).__name__} {mates}")
    doubts = [f"{name} has its own {method}" for method in own_methods(trainer)]
    if trainer.compute_loss_func is not None:
        doubts.append("the trainer has a compute_loss_func")
    if not is_built_in(model):
        doubts.append(f"{type(model).__name__} is not one of Transformers' own models")
    elif not _PLAIN_HEADS.search(type(model).__name__):
        doubts.append(f"the loss of {type(model).__name__} may be no plain mean")
    elif getattr(trainer, "aux_loss_enabled", getattr(model.config.get_text_config(), "output_router_logits", False)):
        doubts.append("the router's auxiliary loss is taken over each batch")
    if any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        doubts.append("the model normalises over each batch")
    if doubts:
        warnings.warn(
            f"infeed cannot vouch that the loss stays the same: {', and '.join(doubts)}. It does if it is a mean over "
            "the batch's labels, or over its examples if there are none. A loss that depends on its batch-mates, as "
            "with in-batch negatives or class weights, changes when a step is arranged anew.",
            UnvouchedLoss,
            stacklevel=3,
        )
