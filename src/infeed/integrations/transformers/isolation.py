"""Keeping the examples of a packed row apart in a model, and checking that they are.

Importing this registers `attn_implementation="infeed"`. A model that chooses it gets hooks of its own, which show its
layers where the examples begin, and refuse packed rows where no attention could keep them apart.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from infeed.collate.base import Batch
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.transformers.attention import NAME, TOLD, attention, make_mask
from infeed.integrations.transformers.compaction.inputs import BOUNDARIES
from infeed.integrations.transformers.compaction.model import compact, compaction_of, switched, uncompact
from infeed.integrations.transformers.models import (
    defined_beside,
    hiding_examples,
    is_built_in,
    language_model_of,
    marks_blocks,
    media_in,
    parameters_of,
    scales_by_place,
    shares_attention,
    text_positions,
    unwrapped,
)
from infeed.integrations.transformers.trial import Trial, on_trial, random_tokens

_LENGTH = 8  # of each example of the trial
_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid", "recurrent", "compressed")

# For each model, the cases in which `require_isolation` has passed it.
_PASSED: WeakKeyDictionary[Any, set[tuple[Any, ...]]] = WeakKeyDictionary()


def check_isolation(model: Any, *, rows: int = 2, flat: bool = False, length: int | None = None) -> None:
    """Raise ValueError unless `model` gives each example of a packed batch the logits that it has alone.

    Some models, such as Bloom, attend across examples without any error. It also depends on the attention
    implementation, so check the model as you will train it. This takes four forward passes over a few tokens. A
    model that passes on text, but would misplace packed images, raises from then on when it gets those.

    Args:
        rows: As in `Pack`. FlashAttention finds the examples by itself only if there is one row.
        flat: As in `CausalLM`.
        length: Of the longest row, if there is a limit. Llama 4 treats the late tokens of long rows differently.
    """
    _check_isolation(model, rows, flat, length, in_planes=False)
    inner = unwrapped(model)
    if language_model_of(getattr(inner, "base_model", inner)) and not vars(inner).get("has_infeed_guard"):
        inner.has_infeed_guard = True
        inner.register_forward_pre_hook(_refuse_packed_blocks, with_kwargs=True)


def _refuse_packed_blocks(model: Any, args: Any, inputs: dict[str, Any]) -> None:
    """A trial on text cannot show this, and text alone must not be refused for it."""
    if marks_blocks(model, inputs) and compaction_of(model) is None and hooks.attention_of(model) != NAME:
        positions = inputs.get("position_ids")
        if inputs.get("attention_mask") is None and positions is not None and ((positions == 0).sum(-1) > 1).any():
            raise ValueError(
                f"{type(model).__name__} lets the wrong tokens of a packed row see each other where it has images. Use "
                "compact(model) or step_loss, or pad instead, with Dynamic or Buckets."
            )


def _check_isolation(model: Any, rows: int, flat: bool, length: int | None, in_planes: bool) -> None:
    inner = unwrapped(model)
    _check_length(inner, length)
    config = getattr(inner, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{type(inner).__name__} has an encoder, which leaks between packed examples. Use Seq2Seq.")
    tokens = random_tokens(model, 2 * rows, _LENGTH)
    positions = torch.arange(_LENGTH, device=tokens.device).repeat(2 * rows).view(1 if flat else rows, -1)
    packing = {"position_ids": positions.repeat(4, 1, 1) if in_planes else positions, "use_cache": False}
    if flat:
        bounds = _LENGTH * torch.arange(2 * rows + 1, dtype=torch.int32, device=tokens.device)
        packing |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": _LENGTH, "max_length_k": _LENGTH}

    def logits(**inputs: Any) -> Any:
        output = model(**inputs)
        output = output if torch.is_tensor(output) else output["logits"] if "logits" in output else output[0]
        return output.reshape(2 * rows, _LENGTH, -1)

    with on_trial(model):
        trial = Trial(lambda ids: logits(input_ids=ids, use_cache=False), tokens)
        # In mixed precision or TF32, other shapes round more than the dtype of the logits shows.
        fault = trial.fault_of(lambda ids: logits(input_ids=ids.view_as(positions), **packing), tokens >= 0, 0.1)
    if fault is not None:
        or_else = "" if compaction_of(inner) else ", or try compact(model)"
        cause = "attends across the examples" if fault.leaks else "does not restart its positions at each example"
        raise ValueError(
            f"{type(inner).__name__} {cause} of a packed row: logits of up to {fault.scale:.3g} change by "
            f"{fault.size:.3g}. Pad instead, with Dynamic or Buckets{or_else}."
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def require_isolation(model: Any, inputs: Batch, *, may_switch: bool) -> None:
    """What the integrations call before `model` gets the packed `inputs`, whose positions this may change.

    If it `may_switch`, a model with dense attention first gets attention by segment, if it passes with that. A model
    that lets examples run together is compacted, if it then passes. The trials run once for each form and attention.
    """
    inner, (rows, length), flat = unwrapped(model), inputs["position_ids"].shape[-2:], "cu_seq_lens_q" in inputs
    _check_length(inner, length)
    _fit_positions(inner, inputs, passed := _PASSED.setdefault(inner, set()))
    if marks_blocks(inner, inputs) and not getattr(compaction_of(inner), "must_isolate", False):
        _isolate_by_compacting(model, partial(_check_isolation, model, min(rows, 2), flat, length, False))
    rows, in_planes = min(rows, 2), inputs["position_ids"] is not text_positions(inputs["position_ids"])

    def case() -> tuple[Any, ...]:
        return hooks.attention_of(inner), compaction_of(inner) is None, rows, flat, in_planes, may_switch

    if case() not in passed:
        _isolate(model, partial(_check_isolation, model, rows, flat, length, in_planes), may_switch)
        passed.add(case())


def _isolate(model: Any, check: Callable[[], None], may_switch: bool) -> None:
    inner = unwrapped(model)
    dense, was_plain = hooks.attention_of(inner), compaction_of(inner) is None
    if was_plain and may_switch and is_built_in(inner) and dense in ("sdpa", "eager"):
        try:
            inner.set_attn_implementation(NAME)
            return check()
        except ValueError:
            inner.set_attn_implementation(dense)
    with suppress(ValueError), switched(model, on=False):
        return check()
    _isolate_by_compacting(model, check)


def _isolate_by_compacting(model: Any, check: Callable[[], None]) -> None:
    was_plain = compaction_of(unwrapped(model)) is None
    try:
        with switched(model, on=True):
            check()
    except ValueError:
        if was_plain:
            uncompact(model)
        raise
    if (compaction := compaction_of(compact(model))) is not None:
        compaction.must_isolate = True


def _fit_positions(model: Any, inputs: Batch, passed: set[tuple[Any, ...]]) -> None:
    """Raise unless the positions of images are those that the unwrapped `model` gives them. Once will do for that."""
    owner = next((one for one in (model, getattr(model, "base_model", None)) if hasattr(one, "get_rope_index")), None)
    positions, grids = inputs["position_ids"], tuple(key for key in media_in(inputs) if key.endswith("grid_thw"))
    if owner is None:  # It numbers all tokens alike.
        inputs["position_ids"] = text_positions(positions)
    elif grids and (grids, positions.ndim) not in passed:
        with suppress(TypeError, KeyError, IndexError, RuntimeError, StopIteration):  # Its rule may want other inputs.
            if positions is not text_positions(positions) and _follow_rule(owner.get_rope_index, inputs):
                passed.add((grids, positions.ndim))
                return
        raise ValueError(
            f"{type(model).__name__} numbers the tokens of images by row and column, and the position_ids of these "
            f"packed rows have {grids[0]} numbered otherwise. Pad instead, with Dynamic or Buckets."
        )


def _follow_rule(rule: Callable[..., Any], inputs: Batch) -> bool:
    """Whether a model's `rule` gives the same positions to the examples, when each has a row of its own."""
    planes = inputs["position_ids"].flatten(1)
    starts = (planes[0] == 0).nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([planes.shape[1]]))
    real = torch.arange(int(lengths.max()), device=planes.device) < lengths[:, None]
    ids, types = (real.long().masked_scatter(real, inputs[key]) for key in ("input_ids", "mm_token_type_ids"))
    expected, _ = rule(
        ids, mm_token_type_ids=types, image_grid_thw=inputs["image_grid_thw"], attention_mask=real.long()
    )
    return bool(torch.equal(expected[:, real], planes[1:]))


def _check_length(model: Any, length: int | None) -> None:
    """Raise if the unwrapped `model` is known to misplace the tokens of packed rows this long, or of any length."""
    if isinstance(model, PreTrainedModel) and (reason := _place_dependence(model, length)):
        raise ValueError(f"{type(model).__name__} {reason}. Pad instead, with Dynamic or Buckets.")


def _obstacle_to_packing(model: Any, length: int | None) -> str | None:
    """Why no attention could keep the examples apart in rows of `length` tokens, or of any length."""
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if any(word in str(layer) for layer in layers for word in _RECURRENT):
        return "has recurrent or convolutional layers, which carry one example of a packed row into the next"
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "takes no position_ids, so it cannot start each example of a packed row at position 0"
    return _place_dependence(model, length)


def _place_dependence(model: Any, length: int | None) -> str | None:
    """Why the model misplaces the tokens of such rows, which a trial on a few tokens might not show."""
    if any(
        isinstance(value, type) and hasattr(value, "create_position_ids_from_input_ids")
        for value in defined_beside(model)
    ):
        return "counts positions from its padding id, as RoBERTa does, and those of a packed row count from 0"
    config = model.config.get_text_config()
    if scales_by_place(model) and (length is None or length >= config.floor_scale):
        return (
            f"scales attention by a token's place in the row from place {config.floor_scale:,} on, so packed rows must "
            "be shorter than that"
        )
    return None


def _is_packed(model: Any, inputs: dict[str, Any]) -> bool:
    positions, padding = text_positions(inputs.get("position_ids")), inputs.get("attention_mask")
    if hooks.attention_of(model) != NAME or positions is None or positions.ndim != 2:
        return False
    starts = positions == 0
    if isinstance(padding, torch.Tensor) and padding.shape == starts.shape:
        starts = starts & padding.bool()
    return bool((starts.sum(1) > 1).any())


def _refuse_packed(model: Any, args: Any, inputs: dict[str, Any]) -> None:
    if not _is_packed(model, inputs):
        return
    length = inputs["position_ids"].shape[-1]
    if (compaction := compaction_of(model)) is not None:
        _check_length(model, length)
        compaction.must_isolate |= _obstacle_to_packing(model, length) is not None
    elif obstacle := _obstacle_to_packing(model, length):
        raise ValueError(f"{type(model).__name__} {obstacle}. Pad instead, with Dynamic or Buckets.")


def _tell_layers(model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """Some models, such as ModernBERT, keep these inputs to themselves, but hand on those that they do not know."""
    told = {name: inputs[name] for name in ("position_ids", "output_attentions") if inputs.get(name) is not None}
    told |= {"position_ids": text_positions(told["position_ids"])} if "position_ids" in told else {}
    return (args, inputs | {TOLD: told}) if told and hooks.attention_of(model) == NAME else None


def _keep_from_tower(model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """A model hands its further inputs to its vision tower too, whose rows are not those that they describe."""
    return args, {name: value for name, value in inputs.items() if name not in (TOLD, *BOUNDARIES)}


def _tell_mask_builder(model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """A cache or a mask of ones would hide the examples from the mask builder, and packed rows need neither."""
    padding = inputs.get("attention_mask")
    if marks_blocks(model, inputs):
        return (args, hiding_examples(inputs)) if _is_packed(model, inputs) else None
    if torch.compiler.is_compiling() or (inputs.get("use_cache") is False and padding is None):
        return None
    if inputs.get("cache") is not None or inputs.get("past_key_values") is not None or not _is_packed(model, inputs):
        return None
    is_idle = isinstance(padding, torch.Tensor) and padding.ndim == 2 and padding.all()
    has_cache = inputs.get("use_cache") or getattr(model.config.get_text_config(), "use_cache", False)
    return args, inputs | ({"attention_mask": None} if is_idle else {}) | ({"use_cache": False} if has_cache else {})


def _adopt(model: Any) -> None:
    """Refuse a model that has chosen attention by segment in vain, or give it the hooks that this needs."""
    if not shares_attention(model):
        raise ValueError(
            f'{type(model).__name__} does not take its attention from Transformers\' registry, so "{NAME}" would '
            "have no effect. Leave out attn_implementation."
        )
    if vars(model).get("has_infeed_hooks"):
        return
    model.has_infeed_hooks = True
    if "input_ids" not in parameters_of(model) and "inputs_embeds" not in parameters_of(model):
        model.register_forward_pre_hook(_keep_from_tower, with_kwargs=True)
    model.register_forward_pre_hook(_tell_mask_builder, with_kwargs=True)
    if inspect.getfullargspec(inspect.unwrap(type(model).forward)).varkw:
        model.register_forward_pre_hook(_tell_layers, with_kwargs=True)
    if _obstacle_to_packing(model, None):
        model.register_forward_pre_hook(_refuse_packed, with_kwargs=True)


hooks.register_attention(NAME, attention, make_mask, _adopt)
