"""`attach`, and a Trainer that is made with Loaders."""

from typing import Any, TypeVar

import transformers
from transformers import Seq2SeqTrainer

from infeed.feed.loader import Loader
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.hooks.trl import trl_class
from infeed.integrations.transformers.attaching.own_batches import OwnBatches
from infeed.integrations.transformers.from_loader import FromLoader
from infeed.planning.policy import Policy

T = TypeVar("T", bound=transformers.Trainer)


def attach(trainer: T, batches: Policy | Loader | None = None) -> T:
    """Make `trainer` compute no padding and each common prefix once, and return it. It keeps its class.

    The trainer keeps its dataset, collator, batch size and loss, and so takes the same steps. Its models are compacted.
    Where its loss is known to be a sum, each process also regroups its examples of a step, so that those with a common
    prefix share a pass. Such a pass needs no more memory than the step's largest batch would.

    Args:
        batches: A policy, which then bounds those passes instead. Or a Loader, which becomes the training data, as for
            `Trainer`.
    """
    if not isinstance(trainer, transformers.Trainer) or not isinstance(batches, Policy | Loader | None):
        raise TypeError(
            "attach takes a transformers.Trainer, and perhaps a policy such as infeed.Dynamic(8192) or an "
            f"infeed.Loader; got {type(trainer).__name__} and {type(batches).__name__}."
        )
    if hasattr(trainer, "infeed"):
        raise ValueError("infeed is already attached to this trainer. Make a new trainer for other batches.")
    if not isinstance(batches, Loader):
        trainer.infeed = OwnBatches(trainer, batches)
    elif trl_class(trainer) in (None, "SFTTrainer"):
        trainer.infeed = FromLoader(trainer, batches)
    else:
        raise ValueError(f"{type(trainer).__name__} needs batches of its own making. Call attach(trainer) alone.")
    return trainer


class Trainer(transformers.Trainer, hooks.PadsGenerated):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` are Loaders, made after the arguments.

    The loader decides the batches, their order and, through `shards`, the gradient accumulation. Training and
    evaluation losses are exact means over the targets, filler left out. Checkpoints hold the loader's state, and
    resume on any number of processes. The model is compacted, and one that still leaks between packed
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
