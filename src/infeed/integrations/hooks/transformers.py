"""The private names of Transformers, from 5.12 and tested up to 5.27."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import transformers

from infeed.errors import require
from infeed.integrations.hooks import Method, setting, wrap

require(transformers, "5.12", "infeed.integrations.transformers")

# The methods of a Trainer that decide what the loss of a step is.
LOSS_METHODS = ("get_batch_samples", "_get_num_items_in_batch", "training_step", "_prepare_inputs", "compute_loss")


def attention_of(model: Any) -> str | None:
    """The name of the attention implementation that `model` uses, if it is a model of Transformers."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def register_attention(name: str, attention: Method, make_mask: Method, adopt: Callable[[Any], None]) -> None:
    """Register an attention implementation, and call `adopt(model)` for each model that chooses it.

    Transformers tells an implementation nothing of the models that choose it, whether as they are built or through
    `set_attn_implementation`. But each looks for its choice in the registry's list of names. So in that list this name
    is a string that notices being found, and by whom. Models and their classes are left as they are. The registry
    itself holds a plain string, since the compiler reads it.
    """

    class Noticing(str):
        __hash__ = str.__hash__

        def __eq__(self, other: object) -> bool:
            if other != name:
                return False
            frame = inspect.currentframe()
            if (caller := frame and frame.f_back) and caller.f_code.co_name == "get_correct_attn_implementation":
                adopt(caller.f_locals["self"])
            return True

    def names(valid_keys: Method) -> list[str]:
        return [Noticing(key) if key == name else key for key in valid_keys()]

    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, make_mask)
    wrap(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, valid_keys=names)


def inside_compiled(model: Any) -> Any:
    """The module that `torch.compile` made `model` of, or None. That name is torch's, and Transformers uses it too."""
    return getattr(model, "_orig_mod", None)


def steps_in_backward(model: Any) -> bool:
    """Whether a hook acts on each pass's own gradient, as those of layerwise optimisers do. The names are torch's."""
    return any(weight._post_accumulate_grad_hooks or weight._backward_hooks for weight in model.parameters())


def on_device(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)


def with_num_items(trainer: Any, count: Any) -> AbstractContextManager[None]:
    """A context in which the trainer takes `count` as `num_items_in_batch`."""
    # In the form that `wrap` gives, so that it is not taken for a method of the user's own.
    return setting(trainer, _get_num_items_in_batch=partial(lambda *_: count, trainer._get_num_items_in_batch))


def output_folder(trainer: Any, trial: Any) -> str:
    return str(trainer._get_output_dir(trial))


def wrap_token_counter(trainer: Any, wrapper: Method) -> None:
    wrap(trainer, _track_num_input_tokens=wrapper)


def wrap_loop(
    trainer: Any, *, get_dataloader: Method, train: Method, init_state: Method, run_epoch: Method, save: Method
) -> None:
    """Wrap the steps of the training loop at which it makes its data, counts batches or saves its place."""
    require(transformers, "5.25", "Feeding a Trainer from a Loader")
    wrap(
        trainer,
        _get_dataloader=get_dataloader,
        _inner_training_loop=train,
        _init_training_state=init_state,
        _run_epoch=run_epoch,
        _save_checkpoint=save,
    )


def without_skipping(data: Any) -> AbstractContextManager[None]:
    """A context in which a resumed loop takes `data` as it is. Only from 5.25 does it have a method for that."""
    skip = transformers.trainer.skip_first_batches
    return setting(transformers.trainer, skip_first_batches=lambda one, *args: one if one is data else skip(one, *args))


class PadsGenerated:
    """What a plain Trainer lacks to run `Seq2SeqTrainer.prediction_step`."""

    def _pad_tensors_to_max_len(self, *args: Any) -> Any:
        return transformers.Seq2SeqTrainer._pad_tensors_to_max_len(self, *args)
