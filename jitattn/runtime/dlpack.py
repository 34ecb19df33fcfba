"""Another framework's tensors and streams, as torch's. Nothing is copied, and nothing is kept alive."""

import contextlib
import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from jitattn.runtime.launcher import address, tvm_ffi

# DLPack's device types: pinned memory is the host's, and managed memory its GPU's.
_DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}

# The null stream and cudaStreamLegacy. torch would take the first for "any new stream", and the second for an id.
_DEFAULT_STREAMS = (0, 1)


def borrowed(name: str, given: Any) -> Tensor:
    """A view that is valid while the caller's memory is.

    `torch.from_dlpack` would not do: it needs an owner, which a `DLTensor*` from C++ lacks, and it ends the process on
    a negative stride.
    """
    if isinstance(given, Tensor):
        return given
    device, shape, strides = device_of(name, given), given.shape, given.strides
    if (dtype := _dtype(given.dtype)) is None:
        raise TypeError(f"{name} has dtype {given.dtype}, which jitattn does not serve.")
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    if min(strides, default=0) < 0:
        if any(stride < 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
            raise ValueError(f"{name} has strides {strides}, but none may be negative. Pass a contiguous copy.")
        strides = tuple(map(abs, strides))
    if (start := address(given)) % dtype.itemsize:
        raise ValueError(f"{name} starts at address {start:#x}, which is not a multiple of its elements' size.")
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(start, device, elements * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def device_of(name: str, given: Any) -> torch.device:
    if isinstance(given, Tensor):
        return given.device
    if not isinstance(given, tvm_ffi.Tensor):
        raise TypeError(f"{name} has type {type(given).__name__}, but must be a DLPack tensor.")
    kind, index = given.__dlpack_device__()
    if kind not in _DEVICE_KINDS:
        raise ValueError(f"{name} is on {given.device}, but must be on a CPU or an NVIDIA GPU.")
    return torch.device("cpu") if _DEVICE_KINDS[kind] == "cpu" else torch.device("cuda", index)


def on_stream(handle: object, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes a `cudaStream_t` current, whether it comes as a pointer, a number or None. A CPU ignores it."""
    number = (handle.value if isinstance(handle, ctypes.c_void_p) else handle) or 0
    if type(number) is not int or number < 0:
        raise TypeError(f"cuda_stream is {handle!r}, but must be a stream's handle, as a pointer or an int, or None.")
    if device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(_stream(number, device))


@functools.lru_cache(maxsize=256)
def _stream(handle: int, device: torch.device) -> torch.cuda.Stream:
    if handle in _DEFAULT_STREAMS:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]


@functools.cache
def _dtype(name: str) -> torch.dtype | None:
    dtype = getattr(torch, name, None)
    return dtype if isinstance(dtype, torch.dtype) else None
