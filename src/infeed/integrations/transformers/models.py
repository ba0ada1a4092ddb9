"""What can be told of a Transformers model without running it."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from transformers import AttentionInterface, PreTrainedModel

_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid", "recurrent", "compressed")


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of distributed training, the compiler and PEFT."""
    while not isinstance(model, PreTrainedModel):
        if hasattr(model, "_orig_mod") or hasattr(model, "module"):
            model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
        elif hasattr(model, "get_base_model"):
            return model.get_base_model()
        else:
            break
    return model


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Afterwards, each module is in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def is_built_in(model: Any) -> bool:
    """Whether the unwrapped `model` runs Transformers' own code."""
    return isinstance(model, PreTrainedModel) and type(model).forward.__module__.startswith("transformers.")


@cache
def _source_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def has_shared_loss(model: Any) -> bool:
    """Whether the unwrapped `model` leaves its loss to Transformers' functions, which heed `num_items_in_batch`."""
    return "self.loss_function(" in _source_of(type(model).forward)


def _code_of(model: Any) -> list[Any]:
    """What the modules that define its class and its bases hold."""
    kinds = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel) and kind is not PreTrainedModel]
    return [value for kind in kinds for value in getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()]


def shares_attention(model: Any) -> bool:
    """Whether its layers look their attention up by name. A model of other models leaves that to them."""
    return bool(model.config.sub_configs) or any(isinstance(value, AttentionInterface) for value in _code_of(model))


def obstacle_to_packing(model: Any, length: int | None) -> str | None:
    """Why no attention could keep the examples apart in rows of `length` tokens, or of any length."""
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if any(word in str(layer) for layer in layers for word in _RECURRENT):
        return "has recurrent or convolutional layers, which carry one example of a packed row into the next"
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "takes no position_ids, so it cannot start each example of a packed row at position 0"
    return place_dependence(model, length)


def place_dependence(model: Any, length: int | None) -> str | None:
    """What a trial on a few tokens might not show."""
    if any(
        isinstance(value, type) and hasattr(value, "create_position_ids_from_input_ids") for value in _code_of(model)
    ):
        return "counts positions from its padding id, as RoBERTa does, and those of a packed row count from 0"
    config = model.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False) and (length is None or length >= config.floor_scale):
        return (
            f"scales attention by a token's place in the row from place {config.floor_scale:,} on, so packed rows must "
            "be shorter than that"
        )
    return None
