"""The functions of the C++ library in csrc/."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from jitattn import runtime
from jitattn.core.errors import LaunchError


def _import_tvm_ffi() -> ModuleType:
    """Its import asks torch whether there is a GPU. Unless torch asks NVML, no forked child can use CUDA after that."""
    ask_nvml = "PYTORCH_NVML_BASED_CUDA_CHECK"
    if ask_nvml in os.environ or torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return importlib.import_module("tvm_ffi")
    os.environ[ask_nvml] = "1"
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        del os.environ[ask_nvml]


def _library_path() -> Path:
    # An editable install spreads the package over two folders.
    for folder in runtime.__path__:
        if (path := Path(folder, "liblauncher.so")).is_file():
            return path
    raise LaunchError(
        f"jitattn's launcher is not in {runtime.__path__[0]}. If that is a source checkout, "
        "install it with `pip install -e .`, or start Python from another folder."
    )


tvm_ffi = _import_tvm_ffi()
tvm_ffi.register_error("JitAttnLaunchError", LaunchError)
_library = tvm_ffi.load_module(str(_library_path()))

load: Callable[..., int] = _library.load
launch: Callable[..., None] = _library.launch
relaunch: Callable[..., bool] = _library.relaunch
signature: Callable[..., int] = _library.signature
note: Callable[..., int] = _library.note
eager_signature: Callable[..., int | None] = _library.eager_signature
outline: Callable[..., int] = _library.outline
address: Callable[..., int] = _library.address
tabulate: Callable[..., bytes] = _library.tabulate
copy: Callable[..., None] = _library.copy

SERIAL_BITS = 16  # of the ticket that `note` gives, below the signature: see csrc/noted.h

# What the keys raise for an argument that is no plain tensor, number or None.
ODD_TYPE = (AttributeError, OverflowError, TypeError, RuntimeError)

# They never block, and handing over the GIL would cost more than the call.
for _function in (_library.signature, _library.note, _library.eager_signature, _library.outline, _library.tabulate):
    _function.release_gil = False


def held(data: bytes) -> bytes:
    """Equal bytes that come with a copy in tvm-ffi's memory, so that no later call has to make one."""
    return tvm_ffi.Array([data])[0]  # type: ignore[no-any-return]
