"""Between NumPy's arrays and a framework's. Each framework is imported when it is first needed."""

import sys
from typing import Any

import numpy as np

from infeed.arrays.types import Array


def as_array(value: Any) -> Array:
    """`np.asarray`, also of tensors that have a gradient, lie on a device or are bfloat16."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor)):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:
        import ml_dtypes

        return np.asarray(value.detach().cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(value.numpy(force=True))


def as_tensor(array: Any) -> Any:
    """A torch tensor that shares the memory of `array`, if that may be written to."""
    import torch

    if type(array) is not np.ndarray:
        if isinstance(array, torch.Tensor):
            return array
        array = np.array(array)
    if array.dtype.kind == "V":  # bfloat16 and the float8 types, which NumPy knows only through ml_dtypes
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    try:
        return torch.from_numpy(array)
    except ValueError:  # It runs backwards, as a flipped image does.
        return torch.from_numpy(array.copy())


def narrowed_for_jax(name: str, array: Any) -> Array:
    """`array` in the dtype that JAX gives it. JAX itself would let large integers wrap around."""
    import jax

    values = as_array(array)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype != values.dtype and dtype.kind in "iu":
        for extreme in (values.min(initial=0), values.max(initial=0)):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise ValueError(
                    f"{name!r} holds {extreme}, which JAX would wrap around to fit {dtype}. Leave the field "
                    'out, or call jax.config.update("jax_enable_x64", True).'
                )
    return values.astype(dtype, copy=False)
