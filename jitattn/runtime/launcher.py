"""The functions of the C++ library in csrc/."""

from collections.abc import Callable
from pathlib import Path

import tvm_ffi

from jitattn import runtime
from jitattn.errors import LaunchError


def _library_path() -> Path:
    # An editable install spreads the package over two folders.
    for folder in runtime.__path__:
        if (path := Path(folder, "liblauncher.so")).is_file():
            return path
    raise LaunchError(
        f"jitattn's launcher is not in {runtime.__path__[0]}. If that is a source checkout, "
        "install it with `pip install -e .`, or start Python from another folder."
    )


tvm_ffi.register_error("JitAttnLaunchError", LaunchError)
_library = tvm_ffi.load_module(str(_library_path()))

load: Callable[..., int] = _library.load
launch: Callable[..., None] = _library.launch
signature: Callable[..., bytes] = _library.signature

# It never blocks, and handing over the GIL would cost more than the call.
_library.signature.release_gil = False
