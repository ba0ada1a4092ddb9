"""`attach`, with its check of the trainer's loss, and a Trainer that is made with Loaders."""

import inspect
import re
import warnings
from typing import Any, TypeVar

import torch
import transformers
from transformers import Seq2SeqTrainer

from infeed.feed.loader import Loader
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.hooks.trl import KNOWN, trl_class
from infeed.integrations.transformers.from_loader import FromLoader
from infeed.integrations.transformers.from_policy import FromPolicy
from infeed.integrations.transformers.models import embeds_sentences, is_built_in, own_loss_methods, unwrapped
from infeed.planning.policy import Policy

# `aot` sorts a batch's rewards, and `sft` mixes a mean over tokens into a mean over pairs.
_WHOLE_BATCH_LOSSES = {"aot", "aot_unpaired", "sft"}

_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)
_PLAIN_HEADS = re.compile("LM|MT|Generation|SpeechTo|EncoderDecoder|Classification|QuestionAnswering|Choice|CTC")
T = TypeVar("T", bound=transformers.Trainer)


class UnvouchedLoss(UserWarning):
    """The loss may depend on which examples share a batch."""


def _check_loss_can_be_split(trainer: Any) -> None:
    """Raise if the loss is known to depend on how a step is divided, and warn unless it is known not to."""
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
    doubts = [f"{name} has its own {method}" for method in own_loss_methods(trainer)]
    if trainer.compute_loss_func is not None:
        doubts.append("the trainer has a compute_loss_func")
    if not is_built_in(model):
        doubts.append(f"{type(model).__name__} is not one of Transformers' own models")
    elif not _PLAIN_HEADS.search(type(model).__name__):
        doubts.append(f"the loss of {type(model).__name__} may be no plain mean")
    elif getattr(trainer, "aux_loss_enabled", getattr(model.config.get_text_config(), "output_router_logits", False)):
        doubts.append("the router's auxiliary loss is taken over each batch")
    if any(isinstance(module, _BATCH_NORMS) for module in model.modules()):
        doubts.append("the model normalises over each batch")
    if doubts:
        warnings.warn(
            f"infeed cannot vouch that the loss stays the same: {', and '.join(doubts)}. It does if it is a mean over "
            "the batch's labels, or over its examples if there are none. A loss that depends on its batch-mates, as "
            "with in-batch negatives or class weights, changes when a step is arranged anew.",
            UnvouchedLoss,
            stacklevel=3,
        )


def attach(trainer: T, batches: Policy | Loader) -> T:
    """Change how `trainer` makes its training batches, and return it. It keeps its class.

    Given a policy, the trainer keeps its dataset, collator, batch size and loss, and so takes the same steps. Each
    process arranges its examples of a step into the fewest passes that fit the policy. Given a Loader, that is the
    training data, as for `Trainer`.

    A loss that depends on which examples share a batch is refused, and one that might gets a warning. Only a
    trainer of sentence-transformers may have one, with a Loader: each batch is then a batch.
    """
    if not isinstance(trainer, transformers.Trainer) or not isinstance(batches, Policy | Loader):
        raise TypeError(
            "attach takes a transformers.Trainer, and a policy such as infeed.Dynamic(8192) or an infeed.Loader; got "
            f"{type(trainer).__name__} and {type(batches).__name__}."
        )
    if hasattr(trainer, "infeed"):
        raise ValueError("infeed already makes this trainer's batches. Make a new trainer for other ones.")
    if not (isinstance(batches, Loader) and embeds_sentences(trainer)):
        _check_loss_can_be_split(trainer)
    if isinstance(batches, Policy):
        trainer.infeed = FromPolicy(trainer, batches)
    else:
        trainer.infeed = FromLoader(trainer, batches)
    return trainer


class Trainer(transformers.Trainer, hooks.PadsGenerated):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` are Loaders, made after the arguments.

    The loader decides the batches, their order and, through `shards`, the gradient accumulation. Training and
    evaluation losses are exact means over the targets, filler left out. Checkpoints hold the loader's state, and
    resume on any number of processes. Packed batches get attention by segment, and a model that leaks between packed
    examples is refused. `Seq2SeqTrainingArguments` can ask it to generate.

    An overridden `compute_loss`, or a `compute_loss_func`, must return the mean over its own batch's targets, whose
    number it gets as `num_items_in_batch`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.args, "generation_config", None) is not None:
            self.model.generation_config = Seq2SeqTrainer.load_generation_config(self.args.generation_config)
        self.infeed = FromLoader(self, self.train_dataset)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if not generates or isinstance(self, Seq2SeqTrainer):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        options = {"max_length": self.args.generation_max_length, "num_beams": self.args.generation_num_beams}
        return Seq2SeqTrainer.prediction_step(self, model, inputs, False, ignore_keys, **options)
