"""`attach`, for any of Transformers' trainers, and a Trainer that is made with Loaders."""

from typing import Any, TypeVar

import transformers
from transformers import Seq2SeqTrainer

from infeed.feed.loader import Loader
from infeed.integrations.transformers.from_loader import FromLoader
from infeed.integrations.transformers.from_policy import FromPolicy
from infeed.integrations.transformers.vouching import check_loss_can_be_split, embeds_sentences
from infeed.planning.policy import Policy

T = TypeVar("T", bound=transformers.Trainer)


def attach(trainer: T, batches: Policy | Loader) -> T:
    """Change how `trainer` makes its training batches, and return it. It keeps its class.

    Given a policy, the trainer keeps its dataset, collator, batch size and loss, and so takes the same steps. Each
    process arranges its examples of a step into the fewest passes that fit the policy. Given a Loader, that is the
    training data, as for `Trainer`.

    A loss that depends on which examples share a batch is refused, and one that might gets a warning. Only a
    trainer of sentence-transformers may have one, with a Loader: each item is then a batch.
    """
    if not isinstance(trainer, transformers.Trainer) or not isinstance(batches, Policy | Loader):
        raise TypeError(
            "attach takes a transformers.Trainer, and a policy such as infeed.Dynamic(8192) or an infeed.Loader; got "
            f"{type(trainer).__name__} and {type(batches).__name__}."
        )
    if hasattr(trainer, "infeed"):
        raise ValueError("infeed already makes this trainer's batches. Make a new trainer for other ones.")
    if not (isinstance(batches, Loader) and embeds_sentences(trainer)):
        check_loss_can_be_split(trainer)
    if isinstance(batches, Policy):
        trainer.infeed = FromPolicy(trainer, batches)
    else:
        trainer.infeed = FromLoader(trainer, batches)
    return trainer


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` are Loaders, made after the arguments.

    The loader decides the batches, their order and, through `shards`, the gradient accumulation. Training and
    evaluation losses are exact means over the targets, filler left out. Checkpoints hold the loader's state, and
    resume on any number of processes. Packed items get attention by segment, and a model that leaks between packed
    examples is refused. `Seq2SeqTrainingArguments` can ask it to generate.

    An overridden `compute_loss`, or a `compute_loss_func`, must return the mean over its own item's targets, whose
    number it gets as `num_items_in_batch`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.args, "generation_config", None) is not None:
            self.model.generation_config = Seq2SeqTrainer.load_generation_config(self.args.generation_config)
        self.infeed = FromLoader(self, self.train_dataset)

    _pad_tensors_to_max_len = Seq2SeqTrainer._pad_tensors_to_max_len

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if not generates or isinstance(self, Seq2SeqTrainer):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        options = {"max_length": self.args.generation_max_length, "num_beams": self.args.generation_num_beams}
        return Seq2SeqTrainer.prediction_step(self, model, inputs, False, ignore_keys, **options)
