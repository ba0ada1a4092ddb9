"""What happens in a call of a compacted model."""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import partial
from types import MethodType
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from infeed.arrays.types import Ints
from infeed.integrations.hooks import Method, setting
from infeed.integrations.hooks.modules import (
    has_hooks_of,
    inside_compiler,
    must_be_one_graph,
    outside_compiler,
)
from infeed.integrations.transformers.compaction.flat_row import FlatRow
from infeed.integrations.transformers.compaction.head import FusedHead, Scored, run_head
from infeed.integrations.transformers.compaction.inputs import BOUNDARIES, CACHES, Call, Inputs, Reader, uses_cache
from infeed.integrations.transformers.compaction.layers import FlatRun, Stack, StandIn, shadowing
from infeed.integrations.transformers.compaction.probe import Findings, probe
from infeed.integrations.transformers.models import is_built_in, parameters_of
from infeed.integrations.transformers.trial import ON_TRIAL


@dataclass
class Compaction:
    """What the modules of one compacted model share. The counts are those of all calls without a cache."""

    cells: int = 0
    tokens: int = 0  # the cells that are no padding
    computed: int = 0
    is_on: bool = True
    must_isolate: bool = False  # A packed call that cannot be compacted would leak, and is refused.
    scored: Scored | None = None
    call: Call | None = None
    said: set[str] = field(default_factory=set)
    lock: Any = field(default_factory=threading.RLock)  # A call changes the modules while it lasts.
    _padding_gradient: Any = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None, "_padding_gradient": self.padding_was_read}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    @property
    def padding_was_read(self) -> bool:
        """Whether a gradient has reached a padded cell that was not computed. Padding is computed from then on."""
        self._padding_gradient = bool(self._padding_gradient)
        return bool(self._padding_gradient)

    def note_padding(self, gradient: Any) -> None:
        self._padding_gradient = (gradient.abs() > 0).any() | self._padding_gradient

    def say(self, message: str) -> None:
        if message not in self.said and not ON_TRIAL.get():
            self.said.add(message)
            warnings.warn(message, stacklevel=2)


class CompactForward:
    """The `forward` of a Transformers model inside a compacted one. If it has a `stack`, the model is a backbone."""

    def __init__(self, module: Any, compaction: Compaction, stack: Stack | None, is_backbone: bool) -> None:
        self.module, self.compaction, self.stack, self.is_backbone = module, compaction, stack, is_backbone
        self.before = vars(module).get("forward")  # Libraries such as TRL and Accelerate set their own.

    @property
    def __wrapped__(self) -> Method:
        """For `inspect.signature`, by which trainers choose their columns."""
        return self.before or MethodType(type(self.module).forward, self.module)

    def plain(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.before is not None:
            return self.before(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = parameters_of(self.module)[: len(args)] if args else ()
        if not self.compaction.is_on or len(names) < len(args):
            return self.plain(*args, **kwargs)
        given = dict(zip(names, args, strict=True)) | kwargs
        if torch.jit.is_tracing() or (
            torch.compiler.is_compiling()
            and (uses_cache(given) or (not self.compaction.must_isolate and _is_left_to_one_graph()))
        ):
            return self.plain(*args, **kwargs)
        return outside_compiler(self._run, given)

    def _run(self, compiler: Any, given: dict[str, Any]) -> Any:
        compaction = self.compaction
        with compaction.lock, ExitStack() as undo:
            if (call := compaction.call) is None:
                scored, wants_cache = compaction.scored, uses_cache(given) if is_built_in(self.module) else None
                call = Call(Reader.of(self.module, given | ({"labels": scored.targets} if scored else {})), wants_cache)
                undo.enter_context(setting(compaction, call=call))
                undo.callback(setattr, call, "is_running", False)
            call.compiler = compiler or call.compiler
            if call.is_planned:
                return self.plain(**given)
            return self._run_backbone(call, given) if self.is_backbone else self._run_with_head(call, given)

    def _run_with_head(self, call: Call, given: dict[str, Any]) -> Any:
        module, forward = self.module, self.plain
        if given.get("fused_lm_head"):
            if not FusedHead.takes(given) or module.base_model is module:
                return forward(**given)
            fused = FusedHead(given)
            backbone = StandIn(module.base_model, lambda inner, **inputs: fused.pick(inner(**inputs), call.row))
            with shadowing(module, module.base_model_prefix, backbone):
                return fused.in_cells(forward(**fused.inputs))
        if uses_cache(given) or call.reader.model is not module or (place := _place_of_head(module)) is None:
            return forward(**given)

        def run(head: Any, states: Any, *more: Any) -> Any:
            return head(states, *more) if more else run_head(head, states, call, self.compaction.scored)

        with shadowing(*place, StandIn(getattr(*place), run)):
            return forward(**given)

    def _run_backbone(self, call: Call, given: dict[str, Any]) -> Any:
        compaction, inputs, call.row = self.compaction, Inputs(self.module, given, call.reader), None
        is_innermost = self.stack is None or self.stack.model is self.module
        # Some of Transformers' heads fill in `use_cache` from the config.
        is_cached = uses_cache(given | ({"use_cache": None} if call.wants_cache is False else {}))
        with setting(call, is_planned=True):
            found = Findings() if is_cached else self._findings(inputs)
            if found.recipe is not None and inputs.are_understood and (row := self._row(inputs, found)):
                run = FlatRun(found.recipe, inputs, row, call.compiler, _keys(inputs, found) if inputs.media else None)
                output = self._run_flat(run, inputs, found)
                call.row = run.row
            elif is_innermost:
                if compaction.must_isolate and inputs.starts is not None:
                    raise ValueError(
                        f"{type(self.module).__name__} keeps packed examples apart only where it is compacted, and a "
                        "call with a cache or with output_attentions is not. Leave those out, or pad."
                    )
                is_one = inputs.shape[0] == 1 and inputs.are_understood and inputs.starts is None and not is_cached
                # A recurrent layer without its kernel refuses boundaries, even those of a single example.
                own = {name: value for name, value in given.items() if not (is_one and name in BOUNDARIES)}
                output = inside_compiler(call.compiler, self.plain, **own)
        if call.row is None and not is_innermost:  # The language model inside may still be spared its padding.
            return self.plain(**given)
        if not is_cached and not ON_TRIAL.get():
            compaction.cells += inputs.real.size
            compaction.tokens += int(inputs.real.sum())
            compaction.computed += inputs.real.size if call.row is None else call.row.index.size
        return output

    def _findings(self, inputs: Inputs) -> Findings:
        if self.stack is None:
            found = Findings(reason="it has no list of layers that takes text")
        else:
            if inputs.attends_across not in self.stack.findings:
                if _has_adapters_by_row(self.stack):
                    return Findings()
                found = probe(self.module, self.plain, self.stack, inputs.given)
                self.stack.findings[inputs.attends_across] = found
            found = self.stack.findings[inputs.attends_across]
        if found.recipe is None:
            self._say_left(f"as it is, since {found.reason}")
        return found

    def _say_left(self, how: str) -> None:
        self.compaction.say(f"compact leaves {type(self.module).__name__} {how}. It is right, but no faster.")

    def _row(self, inputs: Inputs, found: Findings) -> FlatRow | None:
        """None if the call is to run as it is."""
        real, starts = inputs.real, inputs.starts
        if starts is not None and (not found.isolates or inputs.are_ambiguous):
            return None
        if not real.any() or (starts is None and len(real) == 1 and real.all()):
            return None
        read, is_certain = inputs.read(found.is_causal)
        if self.compaction.padding_was_read and not real.all():
            self._say_left("as it is on padded batches from now on, since a loss has read its outputs on padding")
            return None
        if inputs.have_gaps and not found.takes_gaps:
            self._say_left("as it is where padding comes before tokens, since that padding changes its outputs")
            return None
        if is_certain and not found.computes_padding:
            self._say_left("as it is where the loss reads padded cells, which it cannot compute alike")
            return None
        assert found.recipe is not None
        if _has_adapters_by_row(found.recipe.stack):
            return None
        row = FlatRow(real, read & found.computes_padding, starts, None if inputs.media else _keys(inputs, found))
        return None if row.index.is_reshape and starts is None and not inputs.media else row

    def _run_flat(self, run: FlatRun, inputs: Inputs, found: Findings) -> Any:
        config, given = self.module.config, inputs.given
        run.on_padding = self.compaction.note_padding
        output = run.call(self.plain)
        if found.is_causal and given.get("use_cache", getattr(config.get_text_config(), "use_cache", False)):
            for name in CACHES.intersection(one.name for one in fields(output)):
                output[name] = _LateCache(partial(self._cache_for, given, name, torch.is_grad_enabled()))
        return output if given.get("return_dict", config.return_dict) else output.to_tuple()

    def _cache_for(self, given: dict[str, Any], name: str, with_gradient: bool) -> Any:
        with torch.set_grad_enabled(with_gradient):
            return self.module(**given | {"use_cache": True, "return_dict": True})[name]


def _keys(inputs: Inputs, found: Findings) -> list[Ints] | None:
    """None if no tokens may be shared."""
    assert found.recipe is not None
    return inputs.keys if found.is_causal and (found.recipe.flat_attention or not inputs.may_change_the_mask) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_left_to_one_graph() -> bool:
    if is_left := must_be_one_graph():
        warnings.warn(
            "compact saves nothing under fullgraph=True. Leave that out, or compile each layer.", stacklevel=1
        )
    return is_left


class _LateCache(DynamicCache):
    """The cache of a call that did not ask for one. If it is used after all, the call runs again to make it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        if name not in ("layers", "layer_class_to_replicate", "offloading", "self_attention_cache"):
            raise AttributeError(name)
        cache = self._make()
        self.__class__, self.__dict__ = type(cache), vars(cache)
        return getattr(self, name)


def _has_adapters_by_row(stack: Stack) -> bool:
    """For a call in which rows differ in their adapters, as with `adapter_names`, PEFT hooks its layers."""
    return has_hooks_of(stack.layers, "peft")


def _place_of_head(model: Any) -> tuple[Any, str] | None:
    """The module that has the output embeddings as an attribute, and its name."""
    head = model.get_output_embeddings()
    pending = [model] if head is not None else []
    for module in pending:
        for name, child in module.named_children():
            if child is head:
                return module, name
            pending += [] if isinstance(child, PreTrainedModel) else [child]
    return None
