"""Attention over a whole batch, and segment by segment. Tensors are `[rows, heads, length, features]`."""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention

from infeed.integrations.torch.attention.reach import Reach, Segments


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
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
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


def variable_length_kernel(query: Any, value: Any) -> Any:
    """torch's own, if it runs on such tensors. It is FlashAttention 2, and has that one's limits."""
    features = query.shape[-1]
    if not (query.is_cuda and query.itemsize == 2 and features == value.shape[-1] <= 256 and features % 8 == 0):
        return None
    if torch.__version__ < "2.13" or not torch.backends.cuda.is_flash_attention_available():
        return None
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn if torch.cuda.get_device_capability(query.device) >= (8, 0) else None


def _by_segment(query: Any, key: Any, value: Any, segments: Segments, scoring: Scoring) -> Any:
    tokens = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    plain = not scoring.dropout and scoring.softcap is None and scoring.sinks is None
    if plain and (kernel := variable_length_kernel(query, value)) and (window := segments.window):
        where = segments.bounds, segments.bounds, segments.longest, segments.longest
        shared = query.shape[1] != key.shape[1]
        output = kernel(*tokens, *where, scale=scoring.scale, window_size=window, enable_gqa=shared)
    else:
        if segments.orders:
            tokens = [tensor.index_select(0, segments.orders[0]) for tensor in tokens]
        # The gradient of a split is one concatenation, whereas that of each slice would be as large as the whole.
        sizes, outputs = [group.segments * group.length for group in segments.groups], []
        for group, *parts in zip(segments.groups, *(tensor.split(sizes) for tensor in tokens), strict=True):
            queries, keys, values = (part.unflatten(0, (-1, group.length)).transpose(1, 2) for part in parts)
            found = attend_whole(queries, keys, values, group.mask, group.causal, scoring)
            outputs.append(found.transpose(1, 2).flatten(0, 1))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        if segments.orders:
            output = output.index_select(0, segments.orders[1])
    return output.unflatten(0, (len(query), -1)).transpose(1, 2)


def _eagerly(query: Any, key: Any, value: Any, reach: Reach, scoring: Scoring) -> Any:
    return _by_segment(query, key, value, reach.segments, scoring)


def attend(query: Any, key: Any, value: Any, reach: Reach, scoring: Scoring) -> Any:
    """Self-attention, segment by segment. Sinks may differ by head only."""
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:  # Rotary embeddings leave float32 behind.
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    if not torch.compiler.is_compiling():
        return _eagerly(query, key, value, reach, scoring)
    if scoring.dropout:  # The operator's backward pass could not draw the same numbers again.
        return torch.compiler.disable(_eagerly)(query, key, value, reach, scoring)
    tensors = [query, key, value] + ([] if scoring.sinks is None else [scoring.sinks])
    pattern = reach.first, reach.last, reach.keep, scoring.scale, scoring.softcap
    return torch.ops.infeed.attend(tensors, *pattern).transpose(1, 2)


# To the compiler all this is one operator, so a graph does not depend on the lengths of the examples.
_ARGUMENTS = "Tensor[] tensors, Tensor first, Tensor last, Tensor? keep, float? scale, float? softcap"
_TAGS = [tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"]  # It reads the lengths.
torch.library.define("infeed::attend", f"({_ARGUMENTS}) -> Tensor", tags=_TAGS)
torch.library.define("infeed::attend_backward", f"(Tensor gradient, {_ARGUMENTS}) -> Tensor[]", tags=_TAGS)


def _function_of_tensors(first: Any, last: Any, keep: Any, scale: float | None, softcap: float | None) -> Any:
    segments = Reach(first, last, keep).segments

    def function(query: Any, key: Any, value: Any, sinks: Any = None) -> Any:
        output = _by_segment(query, key, value, segments, Scoring(scale, 0.0, softcap, sinks))
        return output.transpose(1, 2).contiguous()

    return function


def _forward(tensors: list[Any], *pattern: Any) -> Any:
    return _function_of_tensors(*pattern)(*tensors)


def _backward(gradient: Any, tensors: list[Any], *pattern: Any) -> list[Any]:
    return [found.contiguous() for found in torch.func.vjp(_function_of_tensors(*pattern), *tensors)[1](gradient)]


def _like_output(tensors: list[Any], *_: Any) -> Any:
    rows, heads, length, _features = tensors[0].shape
    return tensors[0].new_empty(rows, length, heads, tensors[2].shape[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1:4])
    ctx.numbers = inputs[4:]


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    *tensors, first, last, keep = ctx.saved_tensors
    return torch.ops.infeed.attend_backward(gradient, tensors, first, last, keep, *ctx.numbers), *[None] * 5


torch.library.impl("infeed::attend", "default", _forward)
torch.library.impl("infeed::attend_backward", "default", _backward)
torch.library.register_fake("infeed::attend", _like_output)
torch.library.register_fake("infeed::attend_backward", lambda _, tensors, *__: [t.new_empty(t.shape) for t in tensors])
torch.library.register_autograd("infeed::attend", _gradients, setup_context=_save)
