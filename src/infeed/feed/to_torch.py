"""Placement on PyTorch devices."""

from typing import Any

import torch

from infeed.arrays.frameworks import as_tensor
from infeed.feed.device import Device, Spec, is_numeric
from infeed.feed.nested import map_arrays


def _as_it_is(value: Any) -> Any:
    return value


class TorchHost(Device):
    def send(self, item: Any) -> Any:
        return map_arrays(item, self._move, self._move_itself)

    def spec(self, name: str, array: Any) -> Any:
        return Spec(array.shape, as_tensor(array).dtype) if is_numeric(array) else super().spec(name, array)

    def _move(self, array: Any, name: Any) -> Any:
        return as_tensor(array)

    def _move_itself(self, value: Any) -> Any:
        return value


class TorchDevice(TorchHost):
    """Copies on the thread that uses the arrays: each thread has its own current device, and MPS wants only one."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def as_current(self) -> Any:
        is_one_of_several = self._device.type in ("cuda", "xpu") and self._device.index is not None
        return getattr(torch, self._device.type).device(self._device) if is_one_of_several else super().as_current()

    def send(self, item: Any) -> Any:
        return item

    def receive(self, sent: Any) -> Any:
        return super().send(sent)

    def spec(self, name: str, array: Any) -> Any:
        return super().spec(name, array) if not is_numeric(array) else Spec(array.shape, self._held(array).dtype)

    def _held(self, array: Any) -> Any:
        """As a tensor of a dtype that the device has."""
        tensor = as_tensor(array)
        return tensor.float() if self._device.type == "mps" and tensor.dtype == torch.float64 else tensor

    def _move(self, array: Any, name: Any) -> Any:
        return self._held(array).to(self._device)

    def _move_itself(self, value: Any) -> Any:
        return value.to(self._device)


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

    def send(self, item: Any) -> Any:
        with self.as_current(), torch.cuda.stream(self._stream):
            return map_arrays(item, self._move, _as_it_is), self._stream.record_event()

    def receive(self, sent: Any) -> Any:
        """An object that moves itself does so only here, as its tensors cannot be recorded."""
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(sent[1])

        def recorded(tensor: Any, _: Any) -> Any:
            tensor.record_stream(consumer)
            return tensor

        return map_arrays(sent[0], recorded, self._move_itself)

    def _move(self, array: Any, name: Any) -> Any:
        tensor = as_tensor(array)
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(self._device, non_blocking=True)


def torch_device(to: Any) -> Device:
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
