"""The device memory of a wrapper, and the way of host values into it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.compiler import is_compiling

_MOST_CONSTANTS = 1024


def _pinned(shape: Any, dtype: torch.dtype) -> Tensor:
    """Each upload has its own. torch's allocator hands the memory out again only when the copy from it has finished."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def send(source: Tensor, target: Tensor) -> None:
    """Copies in the order of the current stream, and does not wait for it. The source may change at once."""
    if target.is_cuda and source.is_cpu:
        source = _pinned(source.shape, target.dtype).copy_(source)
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
        self.unused: list[Tensor] = []  # what the latest plan allocated on a GPU, until its first run
        self._kept: dict[str, Tensor] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def is_capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def store(self, name: str, source: Tensor, dtype: torch.dtype) -> Tensor:
        target = self._target(name, source.numel(), dtype)
        send(source, target)
        return target

    def upload(self, name: str, parts: Sequence[npt.NDArray[Any]], size: int, dtype: torch.dtype) -> Tensor:
        """Joins the parts in one tensor. As `store`, but NumPy writes straight to the pinned memory."""
        target = self._target(name, size, dtype)
        staging = _pinned(size, dtype) if self._on_gpu else torch.empty(size, dtype=dtype, device="cpu")
        np.concatenate(parts, out=staging.numpy())
        return target.copy_(staging, non_blocking=self._on_gpu)

    def _target(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        if not self.fixed:
            target = torch.empty_strided((size,), (1,), dtype=dtype, device=self.device)
            if self._on_gpu:
                self.unused.append(target)
            return target
        if name not in self._kept:
            with torch.inference_mode(False):  # or only plans in inference mode could write to it
                self._kept[name] = torch.empty(size, dtype=dtype, device=self.device)
        return self._kept[name]

    def note_first_run(self) -> None:
        """A server may plan on one stream and run on another. The next plan must not get this memory too early."""
        stream = torch.cuda.current_stream(self.device)
        while self.unused:
            self.unused.pop().record_stream(stream)

    def constant(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Ask at each run: one that is made in a capture has a value only in that graph, and is not kept."""
        if is_compiling():
            return make()
        if (tensor := self._constants.get(key)) is None:
            tensor = make()
            if len(self._constants) < _MOST_CONSTANTS and not self.is_capturing():
                self._constants[key] = tensor
        return tensor
