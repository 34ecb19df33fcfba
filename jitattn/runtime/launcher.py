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
signature: Callable[..., int] = _library.signature
eager_signature: Callable[..., int | None] = _library.eager_signature
address: Callable[..., int] = _library.address
tabulate: Callable[..., bytes] = _library.tabulate
copy: Callable[..., None] = _library.copy

# They never block, and handing over the GIL would cost more than the call.
for _function in (_library.signature, _library.eager_signature, _library.tabulate):
    _function.release_gil = False
