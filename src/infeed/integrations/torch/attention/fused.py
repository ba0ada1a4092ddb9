"""Attention by segment on fused kernels, with a backward pass of its own. Tensors are `[tokens, heads, features]`.

Each kernel also gives the logarithm of each softmax's sum, `[tokens, heads]`. By those *sums*, outputs for parts of the
keys are merged, and sinks are added. The backward pass takes the keys of each segment again, so that however many
segments see a prefix, no copy of it is kept.
"""

import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from infeed.integrations.hooks import torch as hooks
from infeed.integrations.torch.attention.segments import Group, Ragged, Tokens


@cache
def parameters_of(kernel: Any) -> set[str]:
    return set(inspect.signature(kernel).parameters)


class OnCpu(NamedTuple):
    """A call of the kernel that is behind SDPA on a CPU."""

    queries: Tokens
    keys: Tokens
    group: Group
    adds: bool  # to the output of an earlier call

    def forward(self, tensors: list[Any], scale: float) -> list[Any]:
        return self._run(hooks.cpu_attention, tensors, scale)

    def backward(self, tensors: list[Any], scale: float) -> list[Any]:
        return self._run(hooks.cpu_attention_backward, tensors, scale)

    def _run(self, half: Any, tensors: list[Any], scale: float) -> list[Any]:
        batched = [tensor.unflatten(0, (len(self.group.queries), -1)).transpose(1, 2) for tensor in tensors]
        if (mask := self.group.mask()) is not None:
            mask = tensors[0].new_full(mask.shape, -torch.inf).masked_fill_(mask, 0)
        return [found.transpose(1, 2).flatten(0, 1) for found in half(batched, mask, self.group.causal, scale)]


class VariableLength(NamedTuple):
    """A call of torch's `varlen_attn`."""

    queries: Tokens
    keys: Tokens
    ragged: Ragged
    kernel: Any
    adds: bool = False

    def forward(self, tensors: list[Any], scale: float) -> list[Any]:
        from torch.nn.attention.varlen import AuxRequest

        options = {"return_aux": AuxRequest(lse=True), "scale": scale, "window_size": self.ragged.window}
        if "enable_gqa" in parameters_of(self.kernel):  # Without that parameter it shares heads unasked.
            options["enable_gqa"] = tensors[0].shape[1] != tensors[1].shape[1]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # which the backward half is
            output, sums = self.kernel(*tensors, *self.ragged.bounds, *self.ragged.longest, **options)
        return [output, sums.T]

    def backward(self, tensors: list[Any], scale: float) -> list[Any]:
        where = *self.ragged.bounds, *self.ragged.longest
        tensors = [*tensors[:-1], tensors[-1].T.contiguous()]
        return list(hooks.varlen_attention_backward(tensors, where, self.ragged.window, scale))


class Lone(NamedTuple):
    """Segments of one query and one key, which would cost a variable-length kernel as much as long ones."""

    queries: Tokens
    keys: Tokens
    adds: bool = False

    def forward(self, tensors: list[Any], scale: float) -> list[Any]:
        query, key, value = self._by_shared_head(tensors, tensors[1].shape[1])
        return [value.repeat(1, 1, query.shape[2], 1).flatten(1, 2), self._logits(query, key, scale).flatten(1)]

    def backward(self, tensors: list[Any], scale: float) -> list[Any]:
        *others, sums = tensors
        gradient, query, key, value, output, sums = self._by_shared_head([*others, sums[..., None]], others[2].shape[1])
        weights = (self._logits(query, key, scale) - sums).exp()  # 1, unless there are sinks
        change = scale * weights * (gradient * (value - output)).sum(-1, keepdim=True)
        return [(change * key).flatten(1, 2), (change * query).sum(2), (weights * gradient).sum(2)]

    @staticmethod
    def _by_shared_head(tensors: list[Any], heads: int) -> list[Any]:
        return [tensor.unflatten(1, (heads, -1)) for tensor in tensors]

    @staticmethod
    def _logits(query: Any, key: Any, scale: float) -> Any:
        return scale * (query * key).sum(-1, keepdim=True, dtype=wide(query))


Call = OnCpu | VariableLength | Lone


def wide(tensor: Any) -> Any:
    """The dtype in which to add such numbers up."""
    return torch.promote_types(tensor.dtype, torch.float32)


def _with_dense_features(*tensors: Any) -> list[Any]:
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]


def _is_one_for_all(calls: list[Call], query: Any, key: Any) -> bool:
    return len(calls) == 1 and calls[0].queries.are_all_of(query) and calls[0].keys.are_all_of(key)


def forward(calls: list[Call], scale: float, query: Any, key: Any, value: Any, sinks: Any = None) -> tuple[Any, Any]:
    """The output and the sums."""
    query, key, value = _with_dense_features(query, key, value)
    if _is_one_for_all(calls, query, key):
        output, sums = calls[0].forward([query, key, value], scale)
    else:
        output = value.new_zeros(*query.shape[:2], value.shape[2])
        sums = query.new_full(query.shape[:2], -torch.inf, dtype=wide(query))
        for call in calls:
            part, total = call.forward([call.queries.take(query), call.keys.take(key), call.keys.take(value)], scale)
            if call.adds:
                earlier = call.queries.take(sums)
                part = call.queries.take(output).lerp(part, (total - earlier).sigmoid()[..., None].to(part.dtype))
                total = total.logaddexp(earlier)
            call.queries.put(output, part)
            call.queries.put(sums, total)
    if sinks is None:
        return output, sums
    sinks = sinks.flatten().to(sums.dtype)
    return (output * (sums - sinks).sigmoid()[..., None]).to(output.dtype), sums.logaddexp(sinks)


def backward(calls: list[Call], scale: float, gradient: Any, output: Any, sums: Any, inputs: list[Any]) -> list[Any]:
    """The gradients of the `inputs` of `forward`."""
    gradient, query, key, value = _with_dense_features(gradient, *inputs[:3])
    if _is_one_for_all(calls, query, key):
        totals = calls[0].backward([gradient, query, key, value, output, sums], scale)
    else:
        totals = [tensor.new_zeros(tensor.shape, dtype=wide(tensor)) for tensor in (query, key, value)]
        for call in calls:
            queries, keys = call.queries, call.keys
            given = [queries.take(gradient), queries.take(query), keys.take(key), keys.take(value)]
            parts = call.backward([*given, queries.take(output), queries.take(sums)], scale)
            for tokens, total, part in zip((queries, keys, keys), totals, parts, strict=True):
                tokens.add(total, part)
    for sinks in inputs[3:]:
        change = (sinks.flatten() - sums).exp() * (gradient * output).sum(-1, dtype=sums.dtype)
        totals.append(-change.sum(0).view(sinks.shape))
    return [total.to(tensor.dtype) for total, tensor in zip(totals, inputs, strict=True)]
