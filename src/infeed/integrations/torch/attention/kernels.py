"""Attention over a whole batch, and segment by segment. Tensors are `[rows, heads, length, features]`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

from infeed.integrations.hooks import torch as hooks
from infeed.integrations.torch.attention import fused
from infeed.integrations.torch.attention.reach import Reach
from infeed.integrations.torch.attention.segments import Segments, segments_of


class Scoring(NamedTuple):
    """How products of queries and keys become weights."""

    scale: float | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Any = None  # one more logit in each softmax; broadcasts to `[rows, heads, queries, 1]`


def _repeated(tensor: Any, query: Any) -> Any:
    """With a head for each of the query's."""
    return (
        tensor if tensor.shape[1] >= query.shape[1] else tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1)
    )


def by_formula(query: Any, key: Any, value: Any, mask: Any, causal: bool, scoring: Scoring) -> tuple[Any, Any]:
    """The output and the weights. `mask` is bool, or is added to the logits."""
    logits = query @ _repeated(key, query).mT * (query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale)
    logits = logits.to(fused.wide(logits))
    if scoring.softcap is not None:
        logits = torch.tanh(logits / scoring.softcap) * scoring.softcap
    if causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if mask is not None:
        logits = logits.masked_fill(~mask, torch.finfo(logits.dtype).min) if mask.dtype == torch.bool else logits + mask
    if scoring.sinks is not None:
        logits = torch.cat([logits, scoring.sinks.to(logits.dtype).expand(*logits.shape[:-1], 1)], -1)
    weights = dropout(logits.softmax(-1)[..., : key.shape[2]], scoring.dropout).to(value.dtype)
    return weights @ _repeated(value, query), weights


def attend_whole(query: Any, key: Any, value: Any, mask: Any, causal: bool, scoring: Scoring) -> Any:
    """SDPA, or where that lacks a feature, its formula."""
    if scoring.softcap is not None or scoring.sinks is not None:
        return by_formula(query, key, value, mask, causal, scoring)[0]
    if not query.is_cpu:  # Few of SDPA's kernels for GPUs share heads, and it would fall back on the formula.
        key, value = _repeated(key, query), _repeated(value, query)
    shared = key.shape[1] < query.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, scoring.dropout, causal, scale=scoring.scale, enable_gqa=bool(shared)
    )


def attend(query: Any, key: Any, value: Any, reach: Reach, scoring: Scoring) -> Any:
    """Attention segment by segment. Sinks may differ by head only, and a query that sees no key gets zeros."""
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:  # Rotary embeddings leave float32 behind.
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    tensors = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    tensors += [] if scoring.sinks is None else [scoring.sinks]
    scale = query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    arguments = tensors, reach.describe(), scale, scoring.softcap
    if not torch.compiler.is_compiling():
        output = _eagerly(*arguments, scoring.dropout)
    elif scoring.dropout:  # The operator's backward pass could not draw the same numbers again.
        output = torch.compiler.disable(_eagerly)(*arguments, scoring.dropout)
    else:
        output = torch.ops.infeed.attend(*arguments)[0]
    return output.unflatten(0, (len(query), -1)).transpose(1, 2)


# From here on, tensors are `[tokens, heads, features]`, and `tensors` are the query, key and value, and any sinks.


def variable_length_kernel(query: Any, value: Any) -> Any:
    """torch's own, if it has one that runs on such tensors. It is FlashAttention 2, and has that one's limits."""
    if not (query.is_cuda and query.itemsize == 2 and value.shape[-1] <= 256 and value.shape[-1] % 8 == 0):
        return None
    if not torch.backends.cuda.is_flash_attention_available() or torch.cuda.get_device_capability(query.device) < (8,):
        return None
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return (
        varlen_attn if hooks.HAS_VARLEN_SUMS and {"scale", "window_size"} <= fused.parameters_of(varlen_attn) else None
    )


def _fused_calls(segments: Segments, tensors: list[Any], softcap: float | None) -> list[fused.Call] | None:
    """None if no fused kernel can do it."""
    query, _, value = tensors[:3]
    if not segments.seeing:
        return []
    if softcap is not None or query.shape[-1] != value.shape[-1]:
        return None
    if (kernel := variable_length_kernel(query, value)) and segments.ragged is not None:
        calls: list[fused.Call] = [fused.VariableLength(one.queries, one.keys, one, kernel) for one in segments.ragged]
        return calls if segments.lone is None else [*calls, fused.Lone(*segments.lone)]
    return (
        [fused.OnCpu(*group) for group in segments.split_groups] if query.is_cpu and hooks.HAS_CPU_ATTENTION else None
    )


def _without_cudnn() -> Any:
    """A context for SDPA. It prefers cuDNN on recent GPUs, which takes up to half a second for each new shape."""
    flash, efficient = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()
    backends = {SDPBackend.FLASH_ATTENTION: flash, SDPBackend.EFFICIENT_ATTENTION: efficient, SDPBackend.MATH: True}
    return sdpa_kernel([backend for backend, is_enabled in backends.items() if is_enabled])


def _by_groups(segments: Segments, scoring: Scoring, query: Any, key: Any, value: Any, sinks: Any = None) -> Any:
    """With SDPA or its formula, under autograd."""
    (queries, keys, back), groups, scoring = segments.tokens_of_groups, segments.groups, scoring._replace(sinks=sinks)
    # The gradient of a split is one concatenation, whereas that of each slice would be as large as the whole.
    split = [queries.take(query).split([group.queries.size for group in groups])]
    split += [keys.take(tensor).split([group.keys.size for group in groups]) for tensor in (key, value)]
    outputs = []
    with _without_cudnn():
        for group, *parts in zip(groups, *split, strict=True):
            query_part, key_part, value_part = (
                part.unflatten(0, (len(group.keys), -1)).transpose(1, 2) for part in parts
            )
            arguments = query_part, key_part, value_part, group.mask(), group.causal, scoring
            # On a GPU, SDPA would round one key up to 128.
            found = by_formula(*arguments)[0] if group.keys.shape[1] == 1 else attend_whole(*arguments)
            outputs.append(found.transpose(1, 2).flatten(0, 1))
    if segments.seeing < len(query):
        outputs.append(torch.zeros_like(outputs[0][:1]))
    return back.take(torch.cat(outputs) if len(outputs) > 1 else outputs[0])


def _eagerly(tensors: list[Any], description: Any, scale: float, softcap: float | None, dropout: float) -> Any:
    segments = segments_of(description, *tensors[:2])
    may_fuse = not dropout and torch.backends.cuda.flash_sdp_enabled()  # That switch is for CPUs too.
    if not segments.seeing or (may_fuse and _fused_calls(segments, tensors, softcap)):
        return torch.ops.infeed.attend(tensors, description, scale, softcap)[0]
    return _by_groups(segments, Scoring(scale, dropout, softcap), *tensors)


# To the compiler all this is one operator, so a graph does not depend on the lengths of the examples.
_ARGUMENTS = "Tensor[] tensors, Tensor description, float scale, float? softcap"
_RESULTS = "Tensor gradient, Tensor output, Tensor sums"
_TAGS = [tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"]  # It reads the lengths.
torch.library.define("infeed::attend", f"({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
torch.library.define("infeed::attend_backward", f"({_RESULTS}, {_ARGUMENTS}) -> Tensor[]", tags=_TAGS)


def _forward(tensors: list[Any], description: Any, scale: float, softcap: float | None) -> tuple[Any, Any]:
    segments = segments_of(description, *tensors[:2])
    if (calls := _fused_calls(segments, tensors, softcap)) is None:
        output = _by_groups(segments, Scoring(scale, 0.0, softcap), *tensors)
        sums = output.new_zeros(output.shape[:2], dtype=fused.wide(output))
    else:
        output, sums = fused.forward(calls, scale, *tensors)
    return output.contiguous(), sums.contiguous()


def _backward(
    gradient: Any, output: Any, sums: Any, tensors: list[Any], description: Any, scale: float, softcap: float | None
) -> list[Any]:
    segments = segments_of(description, *tensors[:2])
    if (calls := _fused_calls(segments, tensors, softcap)) is None:
        gradients = torch.func.vjp(partial(_by_groups, segments, Scoring(scale, 0.0, softcap)), *tensors)[1](gradient)
    else:
        gradients = fused.backward(calls, scale, gradient, output, sums, tensors)
    return [found.contiguous() for found in gradients]


def _like_results(tensors: list[Any], *_: Any) -> tuple[Any, Any]:
    query, value = tensors[0], tensors[2]
    return query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2], dtype=fused.wide(query))


def _like_inputs(gradient: Any, output: Any, sums: Any, tensors: list[Any], *_: Any) -> list[Any]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.save_for_backward(*output, inputs[1], *inputs[0])
    ctx.numbers = inputs[2:]


def _gradients(ctx: Any, gradient: Any, _: Any) -> tuple[Any, ...]:
    output, sums, description, *tensors = ctx.saved_tensors
    return torch.ops.infeed.attend_backward(gradient, output, sums, tensors, description, *ctx.numbers), *[None] * 3


torch.library.impl("infeed::attend", "default", _forward)
torch.library.impl("infeed::attend_backward", "default", _backward)
torch.library.register_fake("infeed::attend", _like_results)
torch.library.register_fake("infeed::attend_backward", _like_inputs)
torch.library.register_autograd("infeed::attend", _gradients, setup_context=_save)
