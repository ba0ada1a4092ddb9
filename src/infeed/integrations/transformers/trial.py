"""Trying a model on a few random tokens, to see whether two ways of running them give the same outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from infeed.integrations.transformers.models import evaluating

Way = Callable[[Any], Any]  # from tokens `[examples, length]` to outputs `[examples, length, features]`

ON_TRIAL = ContextVar("on_trial", default=False)


class Fault(NamedTuple):
    """Outputs of up to `scale` are off by `size`."""

    leaks: bool  # from other examples; otherwise they are just not the reference's
    size: float
    scale: float


@contextmanager
def on_trial(model: Any) -> Iterator[None]:
    """A context for passes that leave no trace in gradients, the random state, compiled graphs or infeed's counts."""
    device, token = next(model.parameters()).device, ON_TRIAL.set(True)
    generators = (
        {"devices": []} if device.type in ("cpu", "meta") else {"devices": [device], "device_type": device.type}
    )
    try:
        with (
            evaluating(model),
            torch.no_grad(),
            torch.random.fork_rng(**generators),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        ON_TRIAL.reset(token)


def random_tokens(model: Any, examples: int, length: int) -> Any:
    """They avoid both ends of the vocabulary, where special tokens are. The last example also sorts last."""
    config = getattr(model, "config", None)
    half = max(getattr(getattr(config, "text_config", config), "vocab_size", 8) // 2, 2)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(half // 2, half, (examples, length), generator=generator, device="cpu")
    tokens[-1, 0] = half + 1
    return tokens.to(next(model.parameters()).device)


class Trial:
    """What `reference` gives for `tokens`, to compare other ways with.

    Comparing values alone would miss much in half precision, where two kernels already differ by percents. But an
    output that does not depend on a token stays the same to the last bit when that token changes. The exception is a
    mixture of experts, which rounds by how full each expert is. So the reference's own noise is allowed for.
    """

    def __init__(self, reference: Way, tokens: Any) -> None:
        self._reference, self._tokens = reference, tokens
        self._others = torch.ones_like(tokens)
        self._others[-1] = 0
        self.expected = reference(tokens)
        self.scale = float(self.expected.abs().max())

    def fault_of(self, way: Way, cells: Any, tolerance: float) -> Fault | None:
        """How `way` differs at the bool `cells`, if it does. `tolerance` is a share of the largest output."""
        found = way(self._tokens)
        leak = _largest((way(self._tokens + self._others) - found)[-1, cells[-1]])
        if not self._is_rounding(leak):
            return Fault(True, leak, self.scale)
        difference = _largest((found - self.expected)[cells])
        return None if difference <= tolerance * self.scale else Fault(False, difference, self.scale)

    def sees_ahead(self, place: int) -> bool:
        """Whether the reference's outputs before `place` depend on the tokens from there on."""
        later = torch.arange(self._tokens.shape[1], device=self._tokens.device) >= place
        return not self._is_rounding(_largest((self._reference(self._tokens + later) - self.expected)[:, :place]))

    def _is_rounding(self, change: float) -> bool:
        if change <= 1e-4 * self.scale:
            return True
        noise = _largest((self._reference(self._tokens + self._others) - self.expected)[-1])
        return change <= min(4 * noise, 8 * torch.finfo(torch.bfloat16).eps * self.scale)


def _largest(differences: Any) -> float:
    return float(differences.abs().max())
