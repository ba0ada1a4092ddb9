"""`compact`: what it puts into a model, and what then happens in a call."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import DynamicCache, PreTrainedModel

from infeed.integrations.hooks import Method, setting
from infeed.integrations.hooks.modules import (
    has_hooks_of,
    inside_compiler,
    must_be_one_graph,
    outside_compiler,
    without_users_hooks,
)
from infeed.integrations.transformers.compaction.head import FusedHead, Scored, run_head
from infeed.integrations.transformers.compaction.inputs import CACHES, Inputs, Reader, uses_cache
from infeed.integrations.transformers.compaction.layers import FlatRun, Stack, StandIn, shadowing
from infeed.integrations.transformers.compaction.layout import Layout
from infeed.integrations.transformers.compaction.pending import can_wait
from infeed.integrations.transformers.compaction.probe import Findings, probe
from infeed.integrations.transformers.models import is_built_in, parameters_of, unwrapped
from infeed.integrations.transformers.trial import ON_TRIAL, on_trial, random_tokens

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


@dataclass
class _Call:
    """What the outermost module of a call leaves for those inside it."""

    reader: Reader
    compiler: Any
    layout: Layout | None = None  # of the backbone that ran last
    is_planned: bool = False  # A backbone is running, and has decided for those inside it.


@dataclass
class Compaction:
    """What the modules of one compacted model share. The counts are those of all calls without a cache."""

    cells: int = 0
    tokens: int = 0  # the cells that are no padding
    computed: int = 0
    is_on: bool = True
    must_isolate: bool = False  # A packed call that cannot be compacted would leak, and is refused.
    scored: Scored | None = None
    call: _Call | None = None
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


class _Forward:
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
        if torch.jit.is_tracing() or (torch.compiler.is_compiling() and uses_cache(given)):
            return self.plain(*args, **kwargs)
        if torch.compiler.is_compiling() and not self.compaction.must_isolate and _is_left_to_one_graph():
            return self.plain(*args, **kwargs)
        return outside_compiler(self._run, given)

    def _run(self, compiler: Any, given: dict[str, Any]) -> Any:
        compaction = self.compaction
        with compaction.lock, ExitStack() as undo:
            if (call := compaction.call) is None:
                call = _Call(Reader.of(self.module, given), compiler)
                undo.enter_context(setting(compaction, call=call))
                if compaction.scored is not None:
                    call.reader = Reader(self.module, compaction.scored.targets)
            call.compiler = compiler or call.compiler
            if call.is_planned:
                return self.plain(**given)
            return self._run_backbone(call, given) if self.is_backbone else self._run_with_head(call, given)

    def _run_with_head(self, call: _Call, given: dict[str, Any]) -> Any:
        module, forward = self.module, self.plain
        if given.get("fused_lm_head"):
            if not FusedHead.takes(given) or module.base_model is module:
                return forward(**given)
            fused = FusedHead(given)
            backbone = StandIn(module.base_model, lambda inner, **inputs: fused.pick(inner(**inputs), call.layout))
            with shadowing(module, module.base_model_prefix, backbone):
                return fused.in_cells(forward(**fused.inputs))
        if uses_cache(given) or call.reader.model is not module or (place := _place_of_head(module)) is None:
            return forward(**given)

        def run(head: Any, states: Any, *more: Any) -> Any:
            return (
                head(states, *more)
                if more
                else run_head(head, states, call.layout, call.reader.labels, self.compaction.scored)
            )

        with shadowing(*place, StandIn(getattr(*place), run)):
            return forward(**given)

    def _run_backbone(self, call: _Call, given: dict[str, Any]) -> Any:
        compaction, inputs, call.layout = self.compaction, Inputs(self.module, given, call.reader), None
        is_innermost = self.stack is None or self.stack.model is self.module
        with setting(call, is_planned=True):
            found = Findings() if uses_cache(given) else self._findings(inputs)
            if found.recipe is not None and inputs.are_understood and (layout := self._layout(inputs, found)):
                run = FlatRun(found.recipe, inputs, layout, call.compiler)
                output = self._run_flat(run, inputs, found)
                call.layout = run.layout
            elif is_innermost:
                if compaction.must_isolate and inputs.starts is not None:
                    raise ValueError(
                        f"{type(self.module).__name__} keeps packed examples apart only where it is compacted, and a "
                        "call with a cache or with output_attentions is not. Leave those out, or pad."
                    )
                output = inside_compiler(call.compiler, self.plain, **given)
        if call.layout is None and not is_innermost:  # The language model inside may still be spared its padding.
            return self.plain(**given)
        if not uses_cache(given) and not ON_TRIAL.get():
            compaction.cells += inputs.real.size
            compaction.tokens += int(inputs.real.sum())
            compaction.computed += inputs.real.size if call.layout is None else call.layout.index.size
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

    def _layout(self, inputs: Inputs, found: Findings) -> Layout | None:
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
        shares = found.is_causal and (found.recipe.flat_attention or not inputs.may_change_the_mask)
        layout = Layout(real, read, starts, inputs.keys if shares else None)
        return None if layout.index.is_reshape and starts is None else layout

    def _run_flat(self, run: FlatRun, inputs: Inputs, found: Findings) -> Any:
        config, given = self.module.config, inputs.given
        run.on_padding = self.compaction.note_padding
        output = run.call(self.plain)
        if found.is_causal and "use_cache" not in given and getattr(config.get_text_config(), "use_cache", False):
            for name in CACHES.intersection(one.name for one in fields(output)):
                output[name] = _LateCache(partial(self._cache_for, given, name))
        return output if given.get("return_dict", config.return_dict) else output.to_tuple()

    def _cache_for(self, given: dict[str, Any], name: str) -> Any:
        with torch.no_grad():
            return self.module(**given | {"use_cache": True, "return_dict": True})[name]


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


def _models_in(module: Any) -> list[Any]:
    """The outermost Transformers models below `module`."""
    found = ([child] if isinstance(child, PreTrainedModel) else _models_in(child) for child in module.children())
    return [model for models in found for model in models]


def _roots(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.DataParallel):
        return []  # The replicas of DataParallel would all run the `forward` of the original.
    return [model] if isinstance(model, PreTrainedModel) else _models_in(model)


def _install(model: Any, compaction: Compaction, is_root: bool) -> list[Stack]:
    """Give a `_Forward` to `model` and the models inside it that take text, and return their stacks."""
    inside = [stack for inner in _models_in(model) for stack in _install(inner, compaction, False)]
    if _FORWARD in vars(model):
        vars(model)[_FORWARD].compaction = compaction
    stacks = inside or [stack for stack in [Stack.of(model)] if stack is not None]
    # A model of images and text makes the masks for its language model, so it counts as the backbone.
    is_backbone = not inside or (len(inside) == 1 and is_built_in(model) and _is_bare_wrapper(model))
    if stacks or is_root:
        forward = _Forward(model, compaction, stacks[0] if stacks and is_backbone else None, is_backbone)
        vars(model).update({"forward": forward, _FORWARD: forward})
    return stacks


def _is_bare_wrapper(model: Any) -> bool:
    return hasattr(model, "language_model") and type(model).__name__.endswith("Model")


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
        elif vars(root).get("forward") is not forward:  # TRL's fused head, for one, must be inside.
            again = _Forward(root, forward.compaction, forward.stack, forward.is_backbone)
            vars(root).update({"forward": again, _FORWARD: again} if not forward.is_backbone else {})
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
        sparse_head=can_wait(root.get_output_embeddings()),
    )
