"""A pass without an image, in a job whose other processes may have one.

DDP waits for a gradient of every weight, and FSDP for every process to run every layer. So the vision or audio *tower*
gets a part in such a pass that adds nothing to it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import optree
import torch
from torch import distributed

from infeed.collate.base import Batch
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.transformers.models import is_sharded, language_model_of, media_in, unwrapped
from infeed.integrations.transformers.trial import ON_TRIAL

_TOWERS = ("get_image_features", "get_audio_features")
_MOST_SENT = 4096  # whole numbers of an input, such as the sizes of its images. Of a larger one, the shape will do.


@contextmanager
def with_towers(model: Any, inputs: Batch) -> Iterator[None]:
    """The context of a pass of `model` on `inputs`. If the model is sharded, all processes must enter it."""
    inner = unwrapped(model)
    holder = next((one for one in (getattr(inner, "base_model", inner), inner) if language_model_of(one)), None)
    media = media_in(inputs)
    if holder is None or ON_TRIAL.get():
        parts = None
    elif distributed.is_initialized() and is_sharded(model):
        parts = _as_on_another_rank(holder, media)
    else:
        parts = None if media else _idle_weights(model, holder)
    if parts is None:
        yield
        return

    def add_nothing(module: Any, args: Any, given: Batch) -> Any:
        if ON_TRIAL.get() or (embeddings := given.get("inputs_embeds")) is None:
            return None
        nothing = sum(part.flatten()[:1].sum().to(embeddings) for part in parts()) * 0
        return args, given | {"inputs_embeds": embeddings + nothing}

    with language_model_of(holder).register_forward_pre_hook(add_nothing, with_kwargs=True, prepend=True):
        yield


def _idle_weights(model: Any, holder: Any) -> Callable[[], list[Any]] | None:
    """Those of the towers, if DDP would wait for them, or if the loss would otherwise have no gradient at all."""
    own = set(language_model_of(holder).parameters())
    wrappers = (one for one in (model, hooks.inside_compiled(model)) if hasattr(one, "find_unused_parameters"))
    waits = any(not wrapper.find_unused_parameters for wrapper in wrappers)
    if not torch.is_grad_enabled() or not (waits or not any(weight.requires_grad for weight in own)):
        return None
    own |= set(getattr(holder, "lm_head", torch.nn.Module()).parameters())
    weights = [weight for weight in holder.parameters() if weight.requires_grad and weight not in own]
    return weights.copy if weights else None


def _as_on_another_rank(holder: Any, media: Batch) -> Callable[[], list[Any]] | None:
    """For a process that has no `media` while another has: what runs the towers on blanks in the shapes of those."""
    device = next(holder.parameters()).device
    flags = torch.tensor([(1 + distributed.get_rank()) * bool(media), not media], device=device)
    distributed.all_reduce(flags, distributed.ReduceOp.MAX)
    sender, is_lacking = flags.tolist()
    if not (sender and is_lacking):
        return None
    are_sent = {name: not one.is_floating_point() and one.numel() <= _MOST_SENT for name, one in media.items()}
    sent: list[Batch] = [{name: one.cpu() if are_sent[name] else (one.shape, one.dtype) for name, one in media.items()}]
    distributed.broadcast_object_list(sent, sender - 1)
    calls = {tower: inspect.signature(tower).parameters for name in _TOWERS if (tower := getattr(holder, name, None))}
    if not (calls := {tower: names for tower, names in calls.items() if next(iter(names)) in sent[0]}):
        raise ValueError(
            f"Some processes have {list(sent[0])} and others do not, and {type(holder).__name__} has no tower that can "
            "be run alone, as sharding then needs. Keep the text out of the mixture, or use DDP."
        )
    if media:
        return None
    blanks = {
        name: one.to(device) if torch.is_tensor(one) else torch.ones(one[0], dtype=one[1], device=device)
        for name, one in sent[0].items()
    }
    return partial(
        _features, [partial(tower, **{n: blanks[n] for n in names if n in blanks}) for tower, names in calls.items()]
    )


def _features(towers: list[Callable[[], Any]]) -> list[Any]:
    outputs = (tower() for tower in towers)
    features: Any = [[one.pooler_output, getattr(one, "deepstack_features", None)] for one in outputs]
    return optree.tree_leaves(features)
