"""Importing this registers `attn_implementation="infeed"`, and keeps it from models for which it would be wrong."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from infeed.integrations.transformers.attention import NAME, TOLD, attention, make_mask
from infeed.integrations.transformers.models import obstacle_to_packing, shares_attention


def _is_packed(model: Any, inputs: dict[str, Any]) -> bool:
    positions, padding = inputs.get("position_ids"), inputs.get("attention_mask")
    if model.config._attn_implementation != NAME or positions is None or positions.ndim != 2:
        return False
    starts = positions == 0
    if isinstance(padding, torch.Tensor) and padding.shape == starts.shape:
        starts = starts & padding.bool()
    return bool((starts.sum(1) > 1).any())


def _refuse_packed(model: Any, args: Any, inputs: dict[str, Any]) -> None:
    if _is_packed(model, inputs) and (obstacle := obstacle_to_packing(model, inputs["position_ids"].shape[1])):
        raise ValueError(f"{type(model).__name__} {obstacle}. Pad instead, with Dynamic or Buckets.")


def _tell_layers(model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """Some models, such as ModernBERT, keep these inputs to themselves, but hand on those that they do not know."""
    told = {name: inputs[name] for name in ("position_ids", "output_attentions") if inputs.get(name) is not None}
    return (args, inputs | {TOLD: told}) if told and model.config._attn_implementation == NAME else None


def _tell_mask_builder(model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """Either a cache or a mask of ones would hide the examples from it, and neither is of use to packed rows."""
    padding = inputs.get("attention_mask")
    if torch.compiler.is_compiling() or (inputs.get("use_cache") is False and padding is None):
        return None
    if inputs.get("cache") is not None or inputs.get("past_key_values") is not None or not _is_packed(model, inputs):
        return None
    is_idle = isinstance(padding, torch.Tensor) and padding.ndim == 2 and padding.all()
    has_cache = inputs.get("use_cache") or getattr(model.config.get_text_config(), "use_cache", False)
    return args, inputs | ({"attention_mask": None} if is_idle else {}) | ({"use_cache": False} if has_cache else {})


def _vetting(choose: Callable[..., str]) -> Callable[..., str]:
    """Transformers lets any model ask for any registered name, and offers no place to say that it would not work."""

    @wraps(choose)
    def vetted(model: Any, *args: Any, **kwargs: Any) -> str:
        if (chosen := choose(model, *args, **kwargs)) != NAME:
            return chosen
        if not shares_attention(model):
            raise ValueError(
                f'{type(model).__name__} does not take its attention from Transformers\' registry, so "{NAME}" would '
                "have no effect. Leave out attn_implementation."
            )
        if _tell_mask_builder not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_tell_mask_builder, with_kwargs=True)
            if inspect.getfullargspec(inspect.unwrap(type(model).forward)).varkw:
                model.register_forward_pre_hook(_tell_layers, with_kwargs=True)
            if obstacle_to_packing(model, None):
                model.register_forward_pre_hook(_refuse_packed, with_kwargs=True)
        return chosen

    return vetted


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
PreTrainedModel.get_correct_attn_implementation = _vetting(PreTrainedModel.get_correct_attn_implementation)
