"""The decorator for compiled loops, and the raw memory operations that they can call.

Kernels that move data work on bytes at addresses, so one compiled version serves every dtype and any number
of Arrow buffers. Nothing checks an address: callers validate first, and keep the memory's owner alive.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from infeed.arrays.types import Array

F = TypeVar("F", bound=Callable[..., Any])

# For kernels: an address as a signed number, or a constant that Numba would otherwise compile a callee anew for.
int64 = cast(Callable[[Any], int], np.int64)
# For kernels: an index that is not negative. Numba otherwise tests each one, to count from the end if it is.
index = cast(Callable[[Any], int], np.uint64)

_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's own raises if a file is damaged or the disk is full. Here that only costs compiling again."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first imports all that it could compile, which takes half a second, and loading needs none."""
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


def kernel(function: F, inline: bool = False) -> F:
    """Compile `function` on first use, to run without the GIL. It cannot allocate: pass in the arrays it needs.

    Leaving out Numba's reference counting, which allocation needs, shortens the first run's compiling.
    """
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, forceinline=inline)(
        function
    )
    with suppress(RuntimeError):  # Numba found no folder that it may write to, so each process compiles anew.
        vars(compiled).update(_cache=_Cache(function))  # where `cache=True` would put Numba's own
    return cast(F, compiled)


def inlined(function: F) -> F:
    """A small kernel for an inner loop. A call passes every array as seven words, which can outweigh the work."""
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
