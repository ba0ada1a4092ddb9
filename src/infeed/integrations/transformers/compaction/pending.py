"""Logits that are not computed until they are read."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from infeed.collate.marks import IGNORED
from infeed.integrations.hooks import Method
from infeed.integrations.hooks.modules import as_plain_tensors
from infeed.integrations.transformers.compaction.flat_row import Index

_T = torch.Tensor
# What a model does to its logits one by one, such as a soft cap, and what the libraries around it do to all outputs.
_ONE_BY_ONE = {_T.mul, _T.__mul__, _T.__rmul__, _T.div, _T.__truediv__, _T.tanh, torch.tanh}
_ONE_BY_ONE |= {_T.add, _T.__add__, _T.float, _T.to, _T.contiguous, _T.clone, _T.detach}
_WITHOUT_VALUES = {_T.size, _T.dim, _T.numel, _T.is_floating_point, _T.__len__, _T.__hash__, _T.register_hook}
_WITHOUT_VALUES |= {
    getattr(_T, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad_fn")
}


def log_probabilities(logits: Any, rows: Any, labels: Any) -> Any:
    """Of each label, by its row of `logits`, in float32 or wider."""
    if (labels < 0).any():
        raise ValueError(f"A label is {int(labels.min())}. Labels are token ids, or {IGNORED} where there is none.")
    logps = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    return logps[rows.to(logps.device), labels.to(logps.device)]


def can_wait(head: Any) -> bool:
    """Whether a copy of the head's weights is all that it takes to run it later."""
    return (
        type(head) is torch.nn.Linear
        and type(head.weight) in (torch.nn.Parameter, torch.Tensor)
        and head.weight.shape == (head.out_features, head.in_features)
        and not head.weight.is_meta
    )


class PendingLogits(torch.Tensor):
    """Logits in the caller's shape, which are computed when something first reads their values.

    Cross-entropy does not: it runs the head on the tokens that have a label. To autograd this is an ordinary tensor.
    """

    compute: Callable[[], Any]  # all values, without a gradient
    of_tokens: Method  # the logits of some distinct tokens
    tokens: Any  # the distinct token of each cell
    values: Any = None

    @staticmethod
    def of(head: Any, states: Any, index: Index, is_in_call: Callable[[], bool]) -> "PendingLogits":
        """Weights are copied if they may be updated, or sharded again, between the call and the reading."""
        may_be_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
        names, own = zip(*head.named_parameters(), strict=True)
        weights = [weight.clone() if weight.requires_grad or may_be_sharded else weight for weight in own]
        device, flat = states.device.type, index.gather(states)[0]
        autocast = {"dtype": torch.get_autocast_dtype(device), "enabled": torch.is_autocast_enabled(device)}

        def run(tokens: Any, *weights: Any) -> Any:
            with torch.autocast(device, **autocast):
                return torch.func.functional_call(head, dict(zip(names, weights, strict=True)), tokens[None])

        pending: PendingLogits = _Postponed.apply(
            lambda *inputs: index.spread(run(*inputs)),
            torch.nn.functional.linear(flat.detach()[:0].to(weights[0].dtype), weights[0].detach()),
            (*index.shape, head.out_features),
            flat,
            *weights,
        )
        pending.of_tokens = lambda some: run(flat[some], *own if is_in_call() else weights)[0]
        pending.tokens = index.places_on(flat.device)
        return pending

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _WITHOUT_VALUES:
            with as_plain_tensors():
                return function(*args, **kwargs)
        if args and isinstance(logits := args[0], PendingLogits) and logits.values is None:
            if function is cross_entropy and (loss := logits.sparse_cross_entropy(*args[1:], **kwargs)) is not None:
                return loss
            if function in _ONE_BY_ONE and all(map(_is_constant, (*args[1:], *kwargs.values()))):
                return logits.followed_by(lambda values: function(values, *args[1:], **kwargs))
            if function in (_T.view, _T.reshape) and args[1:] == (-1, logits.shape[-1]):
                return logits.followed_by(lambda values: values.flatten(0, -2), logits.tokens.flatten())
        return function(*_read(args), **_read(kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _read(self).__reduce_ex__(protocol)

    def followed_by(self, step: Method, tokens: Any = None) -> "PendingLogits":
        tokens, before = self.tokens if tokens is None else tokens, self.of_tokens
        like = step(torch.zeros(1, 1, dtype=self.dtype, device=self.device, requires_grad=self.requires_grad))
        with torch.set_grad_enabled(like.requires_grad):
            pending: PendingLogits = _Postponed.apply(step, like.detach(), (*tokens.shape, self.shape[-1]), self)
        pending.of_tokens, pending.tokens = lambda some: step(before(some)), tokens
        return pending

    def sparse_cross_entropy(
        self, target: Any, ignore_index: int = IGNORED, reduction: str = "mean", **options: Any
    ) -> Any:
        is_plain = all(value is None or (isinstance(value, float) and not value) for value in options.values())
        if not (is_plain and reduction != "none" and self.ndim == 2 and target.shape == self.tokens.shape):
            return None
        labelled = target != ignore_index
        tokens, rows = self.tokens[labelled.to(self.tokens.device)].unique(return_inverse=True)
        losses = -log_probabilities(self.of_tokens(tokens), rows, target[labelled])
        return losses.sum() if reduction == "sum" else losses.mean()


class _Postponed(torch.autograd.Function):
    """`function(*inputs)`, of a known shape and with the dtype and device of `like`. The backward pass runs it anew."""

    @staticmethod
    def forward(ctx: Any, function: Method, like: Any, shape: tuple[int, ...], *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.function, ctx.inputs = function, inputs
        pending = like.new_empty_strided(shape, [0] * len(shape)).as_subclass(PendingLogits)
        pending.compute = lambda: function(*map(_bare_values, inputs))
        return pending

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if gradient is None:
            return (None,) * (3 + len(ctx.inputs))
        inputs = [_bare_values(tensor).requires_grad_() for tensor in ctx.inputs]
        with torch.enable_grad():
            return None, None, None, *torch.autograd.grad(ctx.function(*inputs), inputs, gradient)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: PendingLogits) -> Any:
        return pending.compute().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


def _is_constant(value: Any) -> bool:
    """Whether it is the same for all cells, as a number or BART's bias is, and needs no gradient."""
    return not torch.is_tensor(value) or (value.ndim < 3 and value.shape[:-1].numel() == 1 and not value.requires_grad)


def _bare_values(tensor: Any) -> Any:
    return (tensor.compute() if isinstance(tensor, PendingLogits) else tensor).detach()


def _read(value: Any) -> Any:
    """`value` with an ordinary tensor for each pending one. That is made once, so changes in place last."""
    if isinstance(value, PendingLogits):
        if value.values is None:
            with torch.enable_grad():
                value.values = _Read.apply(value)
        return value.values
    if type(value) is dict:
        return {name: _read(part) for name, part in value.items()}
    return type(value)(map(_read, value)) if type(value) in (tuple, list) else value
