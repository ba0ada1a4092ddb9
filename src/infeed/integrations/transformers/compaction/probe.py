"""Finding out, on a few tokens, how much of a batch a backbone can be spared without another result."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from infeed.integrations.hooks.modules import without_users_hooks
from infeed.integrations.transformers.compaction.flat_row import FlatRow
from infeed.integrations.transformers.compaction.inputs import Inputs, Reader
from infeed.integrations.transformers.compaction.layers import FlatRun, Recipe, Stack, attends_by_name
from infeed.integrations.transformers.models import mixing_of_rows, parameters_of, scales_by_place
from infeed.integrations.transformers.trial import Trial, on_trial, random_tokens

# The real cells of the rows that are tried. All but the last begin with the same tokens.
_PADDED = ("11111111111", "11111111100", "11110000000", "11111110000")
_WITH_GAPS = ("11111111111", "00011111111", "11001111100", "01110111111")
_COMMON = 6


class Findings(NamedTuple):
    recipe: Recipe | None = None  # None if the backbone must be left as it is
    reason: str = ""  # for that
    is_causal: bool = False
    takes_gaps: bool = False  # padding on the left or in the middle
    computes_padding: bool = False  # A padded cell that is read gets the value that it has in the plain model.
    isolates: bool = False  # the examples of a packed row


def probe(backbone: Any, forward: Callable[..., Any], stack: Stack, given: dict[str, Any]) -> Findings:
    """Try `forward`, which is the plain one of `backbone`. All ranks of a sharded model make the same calls."""
    if reason := mixing_of_rows(stack.model.config, stack.layers):
        return Findings(reason=reason)
    with on_trial(backbone), without_users_hooks(backbone):
        try:
            return _Probe(backbone, forward, stack, given.get("encoder_hidden_states")).findings()
        except Exception as error:  # The code is the model's, so it may raise anything.
            return Findings(reason=f"it could not be tried on text alone ({type(error).__name__}: {error})")


class _Probe:
    def __init__(self, backbone: Any, forward: Callable[..., Any], stack: Stack, encoded: Any) -> None:
        self._backbone, self._forward, self._stack = backbone, forward, stack
        self._tokens = random_tokens(backbone, len(_PADDED), len(_PADDED[0]))
        self._constants: dict[str, Any] = {"use_cache": False} if "use_cache" in parameters_of(backbone) else {}
        if encoded is not None:
            states = torch.randn(len(_PADDED), 3, encoded.shape[-1], generator=torch.Generator().manual_seed(0))
            self._constants["encoder_hidden_states"] = states.to(encoded)
        self._dtypes = {weight.dtype for weight in stack.layers.parameters()}
        if self._tokens.device.type != "cpu":  # TF32 rounds as this does.
            self._dtypes.add(torch.float16)

    def findings(self) -> Findings:
        first = next(module for module in self._stack.layers[0].modules() if not list(module.children()))
        with first.register_forward_pre_hook(self._note_precision):
            trial, inputs = self._trial(_PADDED)
        is_causal = not trial.sees_ahead(_COMMON)
        for flat_attention in (True, False)[scales_by_place(self._backbone) :]:
            found = Findings(Recipe(self._stack, flat_attention), is_causal=is_causal)
            if self._agrees(found, trial, inputs):
                break
        else:
            return Findings(reason="its layers gave other values on a flat row")
        trial, inputs = self._trial(_WITH_GAPS)
        exact = self._agrees(found, trial, inputs, reads_padding=True)
        found = found._replace(computes_padding=exact, takes_gaps=exact or self._agrees(found, trial, inputs))
        return found._replace(isolates=flat_attention and self._isolates(found))

    def _note_precision(self, module: Any, args: Any) -> None:
        """Autocast may be entered anywhere on the way to the layers."""
        device = self._tokens.device.type
        self._dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
        self._dtypes |= {weight.dtype for weight in module.parameters()}

    @property
    def _tolerance(self) -> float:
        return max([3e-4, *(16 * torch.finfo(kind).eps for kind in self._dtypes & {torch.float16, torch.bfloat16})])

    def _trial(self, pattern: tuple[str, ...]) -> tuple[Trial, dict[str, Any]]:
        real = torch.tensor([[cell == "1" for cell in row] for row in pattern], device=self._tokens.device)
        positions, tokens = (real.cumsum(1) - 1).clamp(min=0), self._tokens.clone()
        tokens[:-1, :_COMMON] = tokens[0, :_COMMON].clone()
        inputs = {"attention_mask": real.long()}
        if pattern is _WITH_GAPS:
            inputs["position_ids"] = positions
        return Trial(lambda ids: self._run(inputs | {"input_ids": ids}), tokens.gather(1, positions)), inputs

    def _agrees(self, found: Findings, trial: Trial, inputs: dict[str, Any], reads_padding: bool = False) -> bool:
        real = inputs["attention_mask"] > 0
        cells = real | real.roll(1, 1) | real.roll(-1, 1) if reads_padding else real
        cells[:, 0] |= reads_padding and not found.is_causal
        with suppress(Exception):
            return not trial.fault_of(
                lambda ids: self._run(inputs | {"input_ids": ids}, found, cells), cells, self._tolerance
            )
        return False

    def _isolates(self, found: Findings) -> bool:
        """Rows of two examples each, against each example in a row of its own."""
        tokens = self._tokens.clone()
        tokens[:-1, :_COMMON] = tokens[0, :_COMMON].clone()
        positions = {"position_ids": torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens) // 2, 2)}
        if "position_ids" not in parameters_of(self._backbone) and attends_by_name(self._stack.layers):
            return False

        def packed(ids: Any) -> Any:
            return self._run(positions | {"input_ids": ids.view(len(ids) // 2, -1)}, found).reshape(*ids.shape, -1)

        with suppress(Exception):
            alone = Trial(lambda ids: self._run({"input_ids": ids}), tokens)
            return not alone.fault_of(packed, tokens >= 0, self._tolerance)
        return False

    def _run(self, given: dict[str, Any], found: Findings | None = None, cells: Any = None) -> Any:
        """The last hidden states, and beside each of them the row's pooled output, if there is one."""
        reader = Reader(self._backbone, None, given.get("position_ids"))
        if "position_ids" not in parameters_of(self._backbone):
            given = {name: value for name, value in given.items() if name != "position_ids"}
        inputs = Inputs(self._backbone, given | self._constants, reader)
        if found is None or found.recipe is None:
            output = self._forward(**inputs.given)
        else:
            keys = inputs.keys if found.is_causal else None
            read = ~inputs.real & (cells is not None and cells.cpu().numpy())
            run = FlatRun(found.recipe, inputs, FlatRow(inputs.real, read, inputs.starts, keys))
            output = run.call(self._forward)
            if not run.has_run:
                raise ValueError("The layers were not given the flat row.")
        states, pooled = output[0], getattr(output, "pooler_output", None)
        if pooled is None or "attention_mask" not in given:
            return states
        return torch.cat([states, pooled[:, None].expand(-1, states.shape[1], -1)], -1)
