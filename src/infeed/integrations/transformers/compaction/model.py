"""Compacting a model, undoing that, and asking what it gains."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import PreTrainedModel

from infeed.integrations.hooks import setting
from infeed.integrations.hooks.modules import (
    without_users_hooks,
)
from infeed.integrations.transformers.compaction.forward import CompactForward, Compaction
from infeed.integrations.transformers.compaction.head import Scored
from infeed.integrations.transformers.compaction.inputs import wraps_language_model
from infeed.integrations.transformers.compaction.layers import Stack
from infeed.integrations.transformers.compaction.pending import can_wait
from infeed.integrations.transformers.models import unwrapped
from infeed.integrations.transformers.trial import on_trial, random_tokens

T = TypeVar("T")
_FORWARD = "infeed_forward"  # the attribute of each module that has one


class Abilities(NamedTuple):
    """What `compact` does for a model."""

    padding: bool = False  # is not computed
    prefixes: bool = False  # are computed once
    packing: bool = False  # The examples of a packed row are kept apart.
    gaps: bool = False  # Padding on the left or in the middle is not computed either.
    whole_sequences: bool = False  # Some parts of its layers get them, so their memory goes by cells.
    sparse_head: bool = False  # Given labels, it makes logits only for the distinct tokens that have one.
    media: bool = False  # All this holds for calls with images too.


def _models_in(module: Any) -> list[Any]:
    """The outermost Transformers models below `module`."""
    found = ([child] if isinstance(child, PreTrainedModel) else _models_in(child) for child in module.children())
    return [model for models in found for model in models]


def _roots(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.DataParallel):
        return []  # The replicas of DataParallel would all run the `forward` of the original.
    return [model] if isinstance(model, PreTrainedModel) else _models_in(model)


def _install(model: Any, compaction: Compaction, is_root: bool) -> list[Stack]:
    """Give a `CompactForward` to `model` and the models inside it that take text, and return their stacks."""
    inside = [stack for inner in _models_in(model) for stack in _install(inner, compaction, False)]
    if _FORWARD in vars(model):
        vars(model)[_FORWARD].compaction = compaction
    stacks = inside or [stack for stack in [Stack.of(model)] if stack is not None]
    # A model of images and text makes the masks for its language model, so it counts as the backbone.
    is_backbone = not inside or (len(inside) == 1 and wraps_language_model(model))
    if stacks or is_root:
        _put(CompactForward(model, compaction, stacks[0] if stacks and is_backbone else None, is_backbone))
    return stacks


def _put(forward: CompactForward) -> None:
    vars(forward.module).update({"forward": forward, _FORWARD: forward})


def compact(model: T) -> T:
    """Make `model` compute no padding, and each distinct prefix once, in every call without a cache. Return it.

    Its outputs keep their shapes and their values on real tokens, and its gradient stays the same. Given labels, its
    head runs only on the tokens that have one, and the other logits are computed if they are read. With dropout,
    examples that share a prefix share its draws.

    At its first call the model is tried on a few tokens. What cannot be done exactly is left as it was, with a warning.
    `model` may be wrapped for PEFT, DDP, FSDP2 or `torch.compile`, or be any module that holds Transformers models.
    """
    for root in _roots(model):
        if (forward := vars(root).get(_FORWARD)) is None:
            _install(root, Compaction(), True)
        elif vars(root).get("forward") is not forward and not forward.is_backbone:  # TRL's fused head must be inside.
            _put(CompactForward(root, forward.compaction, None, False))
        vars(root)[_FORWARD].compaction.is_on = True
    return model


def uncompact(model: T) -> T:
    """Undo `compact`, and return `model`."""
    for module in (module for root in _roots(model) for module in root.modules()):
        if (forward := vars(module).pop(_FORWARD, None)) is not None:
            forward.compaction.is_on = False  # Another library may have wrapped it.
            if vars(module).get("forward") is forward:
                del module.forward
                vars(module).update({} if forward.before is None else {"forward": forward.before})
    return model


def compaction_of(model: Any) -> Compaction | None:
    """The state of a compacted model, or of the first in a module that holds several."""
    forwards = (vars(root).get(_FORWARD) for root in _roots(model))
    return next((one.compaction for one in forwards if one is not None and one.compaction.is_on), None)


@contextmanager
def switched(model: Any, *, on: bool, scored: Scored | None = None) -> Iterator[None]:
    """A context in which `model` is compacted, or is not. What was found out about it is kept for the next time."""
    root = next(iter(_roots(model)), None)
    if root is not None and on and _FORWARD not in vars(root):
        _install(root, Compaction(is_on=False), True)
    if root is None or _FORWARD not in vars(root):
        yield
        return
    compaction = vars(root)[_FORWARD].compaction
    with compaction.lock, setting(compaction, is_on=on, scored=scored):
        yield


def abilities_of(model: Any) -> Abilities:
    """If the model has not been tried yet, that happens now. So all ranks of a sharded model must ask at once."""
    if compaction_of(model) is None:
        return Abilities()
    root = _roots(model)[0]
    forwards = [vars(module)[_FORWARD] for module in root.modules() if _FORWARD in vars(module)]
    stacks = [forward.stack for forward in forwards if forward.stack is not None]
    # FSDP's outermost module must be the first to be called, and DDP's must not be.
    outer = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    for called in (outer if unwrapped(outer) is root else root, root.base_model):
        if stacks and not any(stack.findings for stack in stacks):
            tokens = random_tokens(root, 1, 2)
            inputs = {"decoder_input_ids": tokens} if root.config.is_encoder_decoder else {}
            # A head may need other inputs, such as several choices.
            with on_trial(model), without_users_hooks(model), suppress(Exception):
                called(input_ids=tokens, **inputs)
    found = [one for stack in stacks for one in stack.findings.values() if one.recipe is not None]
    is_one = len({id(stack) for stack in stacks}) == 1
    return Abilities(
        padding=bool(found),
        prefixes=is_one and any(one.is_causal for one in found),
        packing=is_one and any(one.isolates for one in found),
        gaps=bool(found) and all(one.takes_gaps for one in found),
        whole_sequences=any(any(one.recipe.mixers) for one in found),
        media=any(wraps_language_model(forward.module) for forward in forwards if forward.stack is not None),
        sparse_head=can_wait(root.get_output_embeddings()),
    )
