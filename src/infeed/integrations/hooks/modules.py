"""The private names of torch and Transformers that running a model's layers in another way needs.

They are those of torch 2.11 to 2.13, and of Transformers 5.12 to 5.27.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator

from infeed.integrations.hooks import Method, setting

# Where Transformers' layers and torch's `checkpoint_wrapper` keep the function that checkpoints.
CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")
_FRAMEWORKS = ("torch", "transformers", "accelerate", "peft", "deepspeed", "infeed")

as_plain_tensors = torch._C.DisableTorchFunctionSubclass  # a context in which subclasses of Tensor have no say


def attending_with(config: Any, name: str) -> AbstractContextManager[None]:
    """A context in which the modules that read `config` use this attention. Those of its sub-configs do not."""
    return setting(config, _attn_implementation_internal=name)


def _origin(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def has_hooks_of(model: Any, package: str) -> bool:
    """Whether a function of `package` runs before any module of `model`."""
    return any(_origin(hook).startswith(package) for one in model.modules() for hook in one._forward_pre_hooks.values())


@contextmanager
def without_users_hooks(model: Any) -> Iterator[None]:
    """A context in which only those forward hooks run by which a framework shards, moves or records."""
    with ExitStack() as undo:
        for module in model.modules():
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in hooks.items():
                    if not _origin(hook).startswith(_FRAMEWORKS):
                        hooks[key] = lambda *_: None
                        undo.callback(hooks.__setitem__, key, hook)
        yield


def expect_any_size(tensor: Any, axis: int) -> None:
    """Have the compiler make one graph for all sizes of this axis from the start."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def must_be_one_graph() -> bool:
    """Whether the compiler, which is tracing the caller, allows no break in its graph."""
    return bool(InstructionTranslator.current_tx().output.root_tx.one_graph)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def outside_compiler(function: Method, *args: Any) -> Any:
    """Call `function(compiler, *args)` uncompiled. `compiler` is that of a `torch.compile` around this, or None."""
    compiler = set_eval_frame(None)
    try:
        return function(compiler, *args)
    finally:
        set_eval_frame(compiler)


def inside_compiler(compiler: Any, function: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as if `outside_compiler` had not come between."""
    before = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(before)
