"""What can be told of a Transformers model, or of its trainer, without running it."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from infeed.collate.marks import ATTENTION
from infeed.integrations.hooks import transformers as hooks

_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)
# How the names of a model's inputs start that hold images, video or audio, or describe them.
_MEDIA = (
    *("pixel_", "image", "video", "audio", "input_features", "feature_attention_mask", "spatial_shapes"),
    *("batch_num_images", "second_per_grid", "mm_encoder_outputs"),
)


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of distributed training, the compiler and PEFT."""
    while not isinstance(model, PreTrainedModel):
        if (inner := hooks.inside_compiled(model)) is not None:
            model = inner
        elif hasattr(model, "module"):
            model = model.module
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
    """Whether the unwrapped `model` runs Transformers' own code, or Liger's copy of that."""
    return isinstance(model, PreTrainedModel) and type(model).forward.__module__.startswith(
        ("transformers.", "liger_kernel.")
    )


def parameters_of(module: Any) -> tuple[str, ...]:
    """The names of the arguments that the class of `module` takes in `forward`, in their order."""
    return _parameters(type(module).forward)


@cache
def _parameters(method: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))


def language_model_of(model: Any) -> Any:
    """The one inside `model`, if that puts images or audio among its embeddings. Otherwise None."""
    children = dict(model.named_children()) if isinstance(model, PreTrainedModel) else {}
    inner = children.get("language_model", children.get("text_model"))
    return inner if inner is not None and "inputs_embeds" in parameters_of(model) else None


def is_packed(batch: Any) -> bool:
    """Whether its rows are examples end to end, as padding-free collators make them."""
    return isinstance(batch, Mapping) and "position_ids" in batch and ATTENTION not in batch


def media_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name.startswith(_MEDIA) and value is not None}


def text_positions(positions: Any) -> Any:
    """Of four planes of positions, the first tells the examples of a row apart, and the others are for images."""
    return positions[0] if positions is not None and positions.ndim == 3 and len(positions) == 4 else positions


def marks_blocks(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether `inputs` mark the tokens of images for a model that lets those see each other, as Gemma 3 does.

    Transformers misplaces those blocks in a row that it knows to be packed. So we must keep the examples apart.
    """
    holder = getattr(model, "base_model", model)
    has_types = any(inputs.get(name) is not None for name in ("token_type_ids", "mm_token_type_ids"))
    return has_types and bool(media_in(inputs) and language_model_of(holder)) and not hasattr(holder, "get_rope_index")


def hiding_examples(inputs: dict[str, Any]) -> dict[str, Any]:
    """Transformers does not look for packed examples under a mask."""
    if inputs.get("attention_mask") is not None:
        return inputs
    return inputs | {"attention_mask": torch.ones_like(inputs["position_ids"])}


def is_sharded(model: Any) -> bool:
    """Whether FSDP or DeepSpeed's third stage gathers the weights of any part of `model` when that runs."""
    return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))


def scales_by_place(model: Any) -> bool:
    """Whether attention depends on a token's place in its row, whatever its position is, as in Llama 4."""
    return bool(getattr(model.config.get_text_config(), "attn_temperature_tuning", False))


def has_shared_loss(model: Any) -> bool:
    """Whether the unwrapped `model` leaves its loss to Transformers' functions, which heed `num_items_in_batch`."""
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    return code is not None and "loss_function" in code.co_names


def defined_beside(model: Any) -> list[Any]:
    """All that the modules hold which define the class of `model` and its bases."""
    kinds = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel) and kind is not PreTrainedModel]
    return [value for kind in kinds for value in getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()]


def shares_attention(model: Any) -> bool:
    """Whether its layers look their attention up by name. A model of other models leaves that to them."""
    return bool(model.config.sub_configs) or any(
        isinstance(value, AttentionInterface) for value in defined_beside(model)
    )


def mixing_of_rows(config: Any, layers: Any) -> str | None:
    """Why the tokens of one row may depend on the other rows of a batch, in these `layers` of a model."""
    if any("capacity" in name and value for name, value in vars(config).items()):
        return "its experts drop tokens by how many the batch has"
    if any(isinstance(module, _BATCH_NORMS) for module in layers.modules()):
        return "its layers normalise over the batch"
    return None


def ctc_reduction(model: Any) -> str | None:
    """How `model` reduces its CTC loss over examples, if it has one."""
    inner = next((module for module in model.modules() if type(module).__name__.endswith("ForCTC")), None)
    return None if inner is None else str(inner.config.ctc_loss_reduction)


def embeds_sentences(trainer: Any) -> bool:
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(trainer).__mro__)
