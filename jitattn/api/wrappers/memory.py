"""The device memory of a wrapper, and the way of host values into it."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, empty_strided
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from jitattn.runtime.launcher import copy

_MOST_CONSTANTS = 1024


def _send_through_torch(source: Tensor, target: Tensor) -> None:
    if target.is_cuda and source.is_cpu:
        # torch's allocator hands the memory out again only when the copy from it has finished.
        source = torch.empty(source.shape, dtype=target.dtype, device="cpu", pin_memory=True).copy_(source)
    target.copy_(source, non_blocking=target.is_cuda)


class Memory:
    """Each plan gets new tensors, unless they are `fixed`: then it writes to those that a CUDA graph points to.

    Copies go in the order of the current stream, and do not wait for it. Their source may change at once.
    """

    def __init__(self, device: torch.device, fixed: bool) -> None:
        self.device, self.fixed, self._on_gpu = device, fixed, device.type == "cuda"
        self._launcher_copies = device.type == "cpu" or (self._on_gpu and not torch.version.hip)
        self.unused: list[Tensor] = []  # what the latest plan allocated on a GPU, until its first run
        self._kept: dict[str, Tensor] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def is_capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def send(self, source: Tensor, target: Tensor, count: int) -> None:
        """Copies the first `count` entries."""
        is_at_hand = self._launcher_copies and (source.is_cpu or source.device == self.device)
        if is_at_hand and source.dtype is target.dtype and source.is_contiguous():
            copy(target, 0, count * target.itemsize, source)
            increment_version((target,))
        elif count == source.numel() == target.numel():  # a slice costs as much as a small copy
            _send_through_torch(source, target)
        else:
            _send_through_torch(source[:count], target[:count])

    def write(self, source: bytes, *places: Any) -> None:
        """Each three `places` are a target, and the offset and the number of the bytes that fill it."""
        if self._launcher_copies:
            copy(*places, source)
            return
        for target, offset, size in zip(places[::3], places[1::3], places[2::3], strict=True):
            if size:
                part = torch.frombuffer(bytearray(source[offset : offset + size]), dtype=target.dtype)
                _send_through_torch(part, target)

    def store(self, name: str, source: Tensor, dtype: torch.dtype) -> Tensor:
        target = self.target(name, count := source.numel(), dtype)
        self.send(source, target, count)
        return target

    def target(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        if not self.fixed:
            target = empty_strided((size,), (1,), dtype=dtype, device=self.device)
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
