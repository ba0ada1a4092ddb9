"""Placement on PyTorch devices."""

from typing import Any

import numpy as np
import torch

from infeed.feed.placement import Placement, Spec, is_numeric


def _tensor(array: Any) -> Any:
    """A tensor that shares the memory of `array`."""
    array = np.asarray(array)
    if array.dtype.kind == "V":  # bfloat16 and the float8 types, which NumPy knows only through ml_dtypes
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


class TorchHost(Placement):
    def send(self, item: dict[Any, Any]) -> Any:
        return {name: self._move(value) if is_numeric(value) else value for name, value in item.items()}

    def spec(self, name: str, array: Any) -> Any:
        return Spec(array.shape, _tensor(array).dtype) if is_numeric(array) else super().spec(name, array)

    def _move(self, array: Any) -> Any:
        return _tensor(array)


class TorchDevice(TorchHost):
    def __init__(self, device: Any) -> None:
        self._device = device

    def _move(self, array: Any) -> Any:
        return _tensor(array).to(self._device)


class Cuda(TorchDevice):
    """Copies from pinned memory on a side stream, so that transfers overlap compute.

    Memory is not reused too early on either side. PyTorch's pinned allocator holds a freed buffer back until the
    copy from it has finished, and `record_stream` makes its device allocator wait for the consumer's work.
    """

    def __init__(self, device: Any) -> None:
        # The current device is per thread, so a bare "cuda" is settled here, on the caller's.
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = torch.cuda.Stream(self._device)

    def send(self, item: dict[Any, Any]) -> Any:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return super().send(item), self._stream.record_event()

    def receive(self, sent: Any) -> dict[Any, Any]:
        item: dict[Any, Any] = sent[0]
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(sent[1])
        for value in item.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(consumer)
        return item

    def _move(self, array: Any) -> Any:
        return _tensor(array).pin_memory().to(self._device, non_blocking=True)


def torch_placement(to: Any) -> Placement:
    try:
        device = torch.device("cpu" if to == "torch" else to)
    except RuntimeError as error:
        raise ValueError(f'to={to!r} is not "torch", "jax" or the name of a torch device: {error}') from None
    if device.type == "cpu":
        return TorchHost()
    if device.type != "cuda":
        return TorchDevice(device)
    if not torch.cuda.is_available():
        raise ValueError(f'to={to!r} needs a GPU, and PyTorch finds none. Use to="torch" for the CPU.')
    return Cuda(device)
