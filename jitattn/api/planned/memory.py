"""The device memory of a wrapper, and the way of host values into it."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

_MOST_CONSTANTS = 1024


def send(source: Tensor, target: Tensor) -> None:
    """Copies in the order of the current stream, and does not wait for it. The source may change at once.

    Each copy has pinned memory of its own. torch's allocator hands that out again only when the copy has finished.
    """
    if target.is_cuda and source.is_cpu:
        source = torch.empty(source.shape, dtype=target.dtype, device="cpu", pin_memory=True).copy_(source)
    target.copy_(source, non_blocking=target.is_cuda)


def to_device(source: Tensor, device: torch.device) -> Tensor:
    if source.device == device:
        return source
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    send(source, target)
    return target


class Memory:
    """Each plan gets new tensors, unless they are `fixed`: then it writes to those that a CUDA graph points to."""

    def __init__(self, device: torch.device, fixed: bool) -> None:
        self.device, self.fixed, self._on_gpu = device, fixed, device.type == "cuda"
        self.unused: list[Tensor] = []  # what the latest plan allocated, until its first run
        self._kept: dict[str, Tensor] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def is_capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def store(self, name: str, source: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.fixed:
            target = torch.empty(source.shape, dtype=dtype, device=self.device)
            if self._on_gpu:
                self.unused.append(target)
        elif name in self._kept:
            target = self._kept[name]
        else:
            with torch.inference_mode(False):  # or only plans in inference mode could write to it
                target = self._kept[name] = torch.empty(source.shape, dtype=dtype, device=self.device)
        send(source, target)
        return target

    def upload(self, name: str, values: npt.NDArray[Any]) -> Tensor:
        source = torch.from_numpy(values)
        return self.store(name, source, source.dtype)

    def note_first_run(self) -> None:
        """A server may plan on one stream and run on another. The next plan must not get this memory too early."""
        stream = torch.cuda.current_stream(self.device)
        while self.unused:
            self.unused.pop().record_stream(stream)

    def constant(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """None is ever dropped, as a graph may point to it. One made in a capture has no value before a replay."""
        if (tensor := self._constants.get(key)) is None:
            tensor = make()
            if len(self._constants) < _MOST_CONSTANTS and not self.is_capturing():
                self._constants[key] = tensor
        return tensor
