"""The decorator for compiled loops, and the raw memory operations that they can call.

Kernels that move data work on bytes at addresses, so one compiled version serves every dtype and any number
of Arrow buffers. Nothing checks an address: callers validate first, and keep the memory's owner alive.

This is the one file that uses private parts of Numba, and only in the versions of `_KNOWN_NUMBA`.
"""

import gc
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from infeed.arrays.types import Array

F = TypeVar("F", bound=Callable[..., Any])

# For kernels: an address as a signed number, or a constant that Numba would otherwise compile a callee anew for.
int64 = cast(Callable[[Any], int], np.int64)
# For kernels: an index that is not negative. Numba otherwise tests each one, to count from the end if it is.
index = cast(Callable[[Any], int], np.uint64)

_KNOWN_NUMBA = (0, 60) <= numba.version_info.short <= (0, 68)
_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


if _KNOWN_NUMBA:
    from numba.core.caching import FunctionCache
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler
    from numba.core.runtime import rtsys
    from numba.core.typed_passes import NopythonRewrites
    from numba.core.untyped_passes import InlineClosureLikes

    class _Library(JITCodeLibrary):  # type: ignore[misc]
        def _optimize_functions(self, module: Any) -> None:
            """Leave the functions as they are, since they are optimised with the whole module."""
            module.data_layout = self._codegen._data_layout

    class _InlinedLibrary(_Library):
        """Code that is optimised and turned into machine code only as part of its callers."""

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True
            self._get_module_for_linking()  # This keeps the copy that callers get.
            for function in self._final_module.functions:
                if not function.is_declaration:
                    function.linkage = "available_externally"
            super()._finalize_final_module()

    class _Compiler(Compiler):  # type: ignore[misc]
        """Numba's own, less the work that does nothing for a kernel, and which a first run would wait for."""

        def define_pipelines(self) -> Any:
            (pipeline,) = super().define_pipelines()
            needless = InlineClosureLikes, NopythonRewrites  # They serve closures and expressions on whole arrays.
            pipeline.passes[:] = [each for each in pipeline.passes if each[0] not in needless]
            return [pipeline]

        def compile_extra(self, function: Any) -> Any:
            library = _InlinedLibrary if self.state.flags.forceinline else _Library
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            collects = gc.isenabled()
            gc.disable()  # Compiling makes so many objects that looking for garbage takes a tenth of its time.
            try:
                return super().compile_extra(function)
            finally:
                if collects:
                    gc.enable()

    class _Cache(FunctionCache):  # type: ignore[misc]
        """What `njit(cache=True)` gives, with two differences.

        Before it loads anything, Numba's own imports all that it could compile, which makes the first batch of a
        process nearly half as late again. And it raises if a file is damaged or the disk is full, where here that only
        costs compiling again.
        """

        def load_overload(self, signature: Any, context: Any) -> Any:
            try:
                rtsys.initialize(context)
                return self._load_overload(signature, context)
            except Exception:  # Half a file can fail in any way.
                return self._forget()

        def save_overload(self, *args: Any) -> None:
            try:
                super().save_overload(*args)
            except Exception:  # The index is written first, and might lead to the code of an older source.
                self._forget()

        def _forget(self) -> None:
            with suppress(OSError):
                os.unlink(self._cache_file._index_path)


def _refuse_to_interpret(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "infeed's kernels work on raw memory and run only compiled, but NUMBA_DISABLE_JIT is set. Unset it."
    )


def kernel(function: F, inline: bool = False) -> F:
    """Compile `function` on first use, to run without the GIL.

    It cannot allocate, so pass in the arrays that it needs. Nor can it hold closures or comprehensions.
    """
    if numba.config.DISABLE_JIT:
        return cast(F, _refuse_to_interpret)
    options = {"nogil": True, "error_model": "numpy", "forceinline": inline}
    # Leaving out unused wrappers, and the reference counting that allocation needs, shortens the first run's compiling.
    shortcuts: dict[str, Any] = {}
    if _KNOWN_NUMBA:
        shortcuts = {"no_cfunc_wrapper": True, "no_cpython_wrapper": inline, "_nrt": False, "pipeline_class": _Compiler}
    compiled = numba.njit(**options, **shortcuts)(function)
    if inline:  # Its code is cached as part of its callers'.
        return cast(F, compiled)
    with suppress(RuntimeError):  # Numba found no folder that it may write to, so each process compiles anew.
        if _KNOWN_NUMBA:
            vars(compiled).update(_cache=_Cache(function))
        else:
            compiled = numba.njit(**options, cache=True)(function)
    return cast(F, compiled)


def inlined(function: F) -> F:
    """A kernel that only other kernels may call, and never Python.

    A real call passes every array as seven words, which can outweigh the work. This is quicker to compile, too.
    """
    return kernel(function, inline=True)


def address_of(array: Array) -> int:
    """Where the first element of `array` lies."""
    return array.ctypes.data


def _operation(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function for kernels out of one that takes an LLVM builder and the arguments' values."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        typers = {
            1: lambda _, a: (signature, generate),
            3: lambda _, a, b, c: (signature, generate),
        }
        return cast(Callable[..., Any], intrinsic(typers[len(signature.args)]))

    return define


@_operation(types.void(types.int64, types.int64, types.int64))
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    """memcpy."""
    cgutils.raw_memcpy(builder, builder.inttoptr(target, _BYTES), builder.inttoptr(source, _BYTES), count, 1)


@_operation(types.uint16(types.int64))
def read_uint16(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.IntType(16).as_pointer()), align=1)


@_operation(types.int32(types.int64))
def read_int32(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _INT32.as_pointer()), align=1)


@_operation(types.int64(types.int64))
def read_int64(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.IntType(64).as_pointer()), align=1)


@_operation(types.void(types.int64))
def prefetch(builder: Any, address: Any) -> None:
    """Start loading the cache line at `address`, which need not be valid."""
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, keep_close, is_data = _INT32(0), _INT32(3), _INT32(1)
    builder.call(function, [builder.inttoptr(address, _BYTES), for_reading, keep_close, is_data])


@_operation(types.void(types.int64, types.int64, types.int32))
def madvise(builder: Any, address: Any, count: Any, advice: Any) -> None:
    """The system call, whose result is ignored. A kernel that uses it compiles only where the C library has it."""
    kind = ir.FunctionType(_INT32, [_BYTES, count.type, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "madvise")
    builder.call(function, [builder.inttoptr(address, _BYTES), count, advice])
